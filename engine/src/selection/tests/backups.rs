//! `backup` and `min_healthy`.

use super::*;
use crate::MinHealthy::{self, Count, Percent};
use crate::Policy::{All, Last, Reject};
use crate::Reason::Disabled;

const NOBODY: [u16; 0] = [];
const UP: Reason = Reason::Ok;

/// The ports after the first `primaries` are backups. `policy` is for both empty and stale.
fn standby(primaries: u16, backups: u16, min_healthy: MinHealthy, policy: Policy) -> Arc<Pool> {
    let mut pool = Pool::clone(&pool(primaries + backups));
    for backend in &mut pool.backends[primaries.into()..] {
        backend.backup = true;
    }
    (pool.min_healthy, pool.when_empty, pool.when_stale) = (min_healthy, policy, policy);
    Arc::new(pool)
}

fn pair(policy: Policy) -> Selector {
    Selector::new(standby(1, 1, Count(1), policy), at(0))
}

/// What is served once the members have these reasons at `now`.
fn after(selector: &mut Selector, now: u64, reasons: &[Reason]) -> Vec<u16> {
    let result = |&reason| match reason {
        UP => up_until(now + MAX_AGE),
        _ => is(reason),
    };
    select(selector, now, &Vec::from_iter(reasons.iter().map(result)));
    let served = served(selector, now);
    let on_merit = selector.serving() == Serving::Healthy;
    for ((port, member), &reason) in (1..).zip(selector.members().iter()).zip(reasons) {
        assert_eq!(member.is_selected(), on_merit && served.contains(&port));
        let viewed = selector.would_select(usize::from(port) - 1, reason, at(now));
        assert_eq!(viewed, member.is_selected());
    }
    served
}

fn restarted(old: &Selector, now: u64) -> Selector {
    Selector::restored(
        old.pool().clone(),
        &old.saved(Vni::new(1).unwrap()),
        at(now),
    )
}

#[test]
fn all_healthy_backups_serve_beside_too_few_primaries() {
    let selector = &mut Selector::new(standby(3, 2, Count(2), Reject), at(0));
    assert_eq!(after(selector, 0, &[UP, UP, Refused, UP, UP]), [1, 2]);
    assert_eq!(
        after(selector, 1, &[UP, Refused, Refused, UP, UP]),
        [1, 4, 5]
    );
    assert_eq!(
        after(selector, 2, &[Refused, Refused, Refused, UP, UP]),
        [4, 5]
    );
    assert_eq!(
        after(selector, 3, &[Refused, Refused, Refused, UP, Refused]),
        NOBODY
    );
    assert_eq!(after(selector, 4, &[UP; 5]), [1, 2, 3]);
}

#[test]
fn a_share_is_of_each_familys_enabled_primaries_and_is_rounded_up() {
    let mut pool = Pool::clone(&standby(6, 1, Percent(50), Reject));
    pool.backends[3].enabled = false;
    let ipv6 = |port| SocketAddr::new("2001:db8::1".parse().unwrap(), port);
    pool.backends[4].endpoint = ipv6(5).into();
    pool.backends[5].endpoint = ipv6(6).into();
    let selector = &mut Selector::new(Arc::new(pool), at(0));
    assert_eq!(
        after(selector, 0, &[UP, UP, Refused, Disabled, UP, Refused, UP]),
        [1, 2, 5]
    );
    assert_eq!(
        after(selector, 1, &[UP, Refused, Refused, Disabled, UP, UP, UP]),
        [1, 7, 5, 6]
    );
}

#[test]
fn a_drained_or_disabled_primary_brings_in_the_backup() {
    let selector = &mut pair(Reject);
    let drained = MemberResult {
        drained: true,
        ..up_until(5)
    };
    select(selector, 0, &[drained, up_until(5)]);
    assert_eq!(served(selector, 0), [2]);
    assert_eq!(after(&mut pair(Reject), 0, &[Disabled, UP]), [2]);
}

#[test]
fn a_primary_with_no_verdict_never_brings_in_the_backup() {
    for policy in [Reject, All, Last] {
        for reason in [Pending, PathChanged, SourceNotReady, Stale] {
            let mut running = pair(policy);
            assert_eq!(after(&mut running, 0, &[UP, UP]), [1]);
            let reloaded = running.redefined(running.pool().clone(), at(1));
            for mut selector in [pair(policy), restarted(&running, 1), reloaded, running] {
                for now in [1, 60] {
                    assert!(!after(&mut selector, now, &[reason, UP]).contains(&2));
                    assert!(!served(&selector, now + 60).contains(&2));
                }
            }
        }
    }
}

#[test]
fn a_backup_in_service_stays_through_a_reload_and_a_restart_until_the_primary_is_up() {
    let mut running = pair(Reject);
    assert_eq!(after(&mut running, 0, &[Refused, UP]), [2]);
    let reloaded = running.redefined(running.pool().clone(), at(1));
    for mut selector in [restarted(&running, 1), reloaded] {
        assert_eq!(after(&mut selector, 1, &[Pending, Pending]), [2]);
        assert_eq!(after(&mut selector.clone(), 2, &[Pending, UP]), [2]);
        assert_eq!(after(&mut selector, 2, &[UP, Pending]), [1]);
    }
    // By then, the primary may have been well for long.
    assert_eq!(
        after(&mut restarted(&running, 60), 60, &[Pending, UP]),
        NOBODY
    );
}

#[test]
fn a_primary_that_is_made_a_backup_stops_serving_at_once() {
    let mut running = Selector::new(pool(2), at(0));
    after(&mut running, 0, &[Refused, UP]);
    let (new, saved) = (
        standby(1, 1, Count(1), Last),
        running.saved(Vni::new(1).unwrap()),
    );
    let reloaded = running.redefined(new.clone(), at(1));
    for mut selector in [reloaded, Selector::restored(new, &saved, at(1))] {
        assert_eq!(after(&mut selector, 1, &[Pending, Pending]), NOBODY);
    }
}

#[test]
fn all_leaves_the_backups_out_while_there_is_another_to_try() {
    let selector = &mut pair(All);
    assert_eq!(after(selector, 0, &[Refused, Refused]), [1]);
    assert_eq!(after(selector, 1, &[Refused, UP]), [2]);
    assert_eq!(served(selector, 60), [1]);
    assert_eq!(after(selector, 2, &[Disabled, Refused]), [2]);
}

#[test]
fn last_has_a_backup_only_from_when_it_serves_until_it_fails_or_is_relieved() {
    let mut running = pair(Last);
    after(&mut running, 0, &[UP, UP]);
    assert_eq!(after(&mut running, 1, &[Refused, UP]), [2]);
    assert_eq!(served(&running, 60), [2]);
    let reloaded = running.redefined(running.pool().clone(), at(2));
    for selector in [restarted(&running, 2), reloaded, running] {
        assert_eq!(after(&mut selector.clone(), 2, &[Stale, Stale]), [2]);
        assert_eq!(after(&mut selector.clone(), 2, &[Refused, Refused]), [1]);
        let mut relieved = selector.clone();
        assert_eq!(after(&mut relieved, 2, &[UP, Stale]), [1]);
        assert_eq!(served(&relieved, 60), [1]);
    }
}

#[test]
fn no_run_of_results_reloads_and_restarts_serves_a_backup_unasked_or_too_few() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (needed, policy) = (random.usize(1..=3), [Reject, All, Last][random.usize(..3)]);
        let mut selector = Selector::new(standby(3, 2, Count(needed as u32), policy), at(0));
        let mut was_asked_for = false;
        for now in 0..40 {
            match random.u8(..8) {
                0 if now > 0 => selector = restarted(&selector, now),
                1 if now > 0 => selector = selector.redefined(selector.pool().clone(), at(now)),
                _ => {}
            }
            let results = [(); 5].map(|()| match random.usize(..8) {
                number @ ..4 => is([Refused, Pending, Stale, PathChanged][number]),
                _ => up_until(now + random.u64(1..=MAX_AGE)),
            });
            select(&mut selector, now, &results);
            let primaries = |reason| results[..3].iter().filter(|it| it.reason == reason).count();
            was_asked_for |= 3 - primaries(Refused) < needed;
            was_asked_for &= primaries(UP) < needed;
            for later in now..=now + MAX_AGE {
                let served = served(&selector, later);
                assert!(
                    was_asked_for || served.iter().all(|&port| port <= 3),
                    "seed {seed}"
                );
                let is_awaited = |it: &MemberState| matches!(it.service, Service::Awaiting(wait) if !wait.selected && wait.until > at(later));
                let counted = served.len() + selector.members().iter().filter(is_awaited).count();
                assert!(
                    policy != Reject || served.is_empty() || counted >= needed,
                    "seed {seed}"
                );
            }
        }
    }
}

#[test]
fn too_few_is_empty_only_once_the_verdicts_are_in() {
    let pool = Pool {
        when_empty: All,
        ..Pool::clone(&standby(3, 0, Count(2), Reject))
    };
    let selector = &mut Selector::new(Arc::new(pool), at(0));
    assert_eq!(after(selector, 0, &[UP, Refused, Pending]), NOBODY);
    assert_eq!(after(selector, 1, &[UP, Refused, Refused]), [1, 2, 3]);
    let selector = &mut restarted(selector, 2);
    assert_eq!(after(selector, 2, &[UP, Pending, Pending]), [1, 2, 3]);
}

#[test]
fn a_late_result_ends_alone_if_enough_are_left_and_else_ends_the_lease() {
    let results = [up_until(5), up_until(8), up_until(9), up_until(9)];
    for (needed, left) in [(2, &[2, 3][..]), (3, &[])] {
        let selector = &mut Selector::new(standby(3, 1, Count(needed), Reject), at(0));
        select(selector, 4, &results);
        assert_eq!(served(selector, 4), [1, 2, 3]);
        assert_eq!(served(selector, 5), left);

        let selector = &mut restarted(selector, 4);
        assert_eq!(after(selector, 4, &[Pending; 4]), [1, 2, 3]);
        assert_eq!(served(selector, 5), left);
    }
}

#[test]
fn a_pool_in_service_goes_on_while_new_members_await_their_verdicts() {
    let mut running = Selector::new(standby(1, 0, Percent(100), Reject), at(0));
    after(&mut running, 0, &[UP]);
    let mut grown = running.redefined(standby(2, 0, Percent(100), Reject), at(1));
    assert_eq!(after(&mut grown, 3, &[UP, Pending]), [1]);
    assert_eq!(grown.inherited_until(), Some(at(1 + MAX_AGE)));
    assert_eq!(served(&grown, 1 + MAX_AGE), NOBODY);
    assert_eq!(after(&mut grown.clone(), 4, &[UP, Refused]), NOBODY);
    assert_eq!(after(&mut grown, 1 + MAX_AGE, &[UP, Pending]), NOBODY);
}
