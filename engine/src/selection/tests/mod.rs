mod backups;

use std::sync::Arc;
use std::time::Duration;

use super::WaitCause::{NewCheck, NewPool, VoidResult};
use super::*;
use crate::Reason::{self, PathChanged, Pending, Refused, SourceNotReady, Stale};
use crate::output::PoolState;
use crate::{Policy, Pool, Vni};

const MAX_AGE: u64 = 5;

fn at(seconds: u64) -> Time {
    Time::ZERO + Duration::from_secs(seconds)
}

/// Its backends are the ports from 1 to `count`.
fn pool(count: u16) -> Arc<Pool> {
    let address = |port| SocketAddr::from(([198, 18, 0, 1], port));
    let backends = (1..=count).map(address);
    Arc::new(Pool::new("web".into(), "blue".into(), backends))
}

fn up_until(seconds: u64) -> MemberResult {
    MemberResult {
        expires: Some(at(seconds)),
        ..is(Reason::Ok)
    }
}

fn is(reason: Reason) -> MemberResult {
    MemberResult {
        reason,
        expires: None,
        check: None,
        is_doubted: false,
        drained: false,
    }
}

fn select(selector: &mut Selector, now: u64, results: &[MemberResult]) -> SelectionChange {
    let timing = Timing {
        cut_off: at(now),
        waits_from: at(now),
        horizon: Some(at(now + MAX_AGE)),
    };
    selector.select(results, timing)
}

fn served(selector: &Selector, now: u64) -> Vec<u16> {
    let served = selector.selection().served(at(now));
    served.iter().map(SocketAddr::port).collect()
}

fn services(selector: &Selector, now: u64) -> Vec<Service> {
    let state = PoolState {
        pool: selector.pool().clone(),
        tenant: None,
        selection: selector.selection(),
    };
    state.members(at(now)).map(|it| it.1.service).collect()
}

fn waiting(until: u64, cause: WaitCause, selected: bool) -> Service {
    Service::Awaiting(Wait {
        since: at(until - MAX_AGE),
        until: at(until),
        cause,
        selected,
    })
}

#[test]
fn a_late_result_ends_alone() {
    let mut selector = Selector::new(pool(3), at(0));
    select(&mut selector, 4, &[up_until(5), up_until(8), up_until(9)]);
    assert_eq!(served(&selector, 4), [1, 2, 3]);
    assert_eq!(served(&selector, 5), [2, 3]);
    assert_eq!(
        services(&selector, 5)[..2],
        [Service::Out, Service::Selected]
    );
    assert_eq!(served(&selector, 8), [0_u16; 0]);
}

#[test]
fn a_wait_ends_alone_also_after_a_restart() {
    let mut old = Selector::new(pool(2), at(0));
    select(&mut old, 0, &[up_until(5), up_until(5)]);
    let vni = Vni::new(1).unwrap();
    let mut new = Selector::restored(pool(2), &old.saved(vni), at(1));
    select(&mut new, 1, &[is(Pending), up_until(6)]);
    assert_eq!([4, 5].map(|now| served(&new, now)), [vec![1, 2], vec![2]]);

    let mut third = Selector::restored(pool(2), &new.saved(vni), at(2));
    select(&mut third, 2, &[is(Pending), is(Pending)]);
    select(&mut third, 5, &[is(Pending), is(Pending)]);
    assert_eq!(served(&third, 5), [2]);
}

#[test]
fn a_first_wait_lasts_through_every_reason_that_is_no_verdict() {
    let mut selector = Selector::new(pool(1), at(0));
    for (now, reason) in [(0, SourceNotReady), (1, Pending), (4, PathChanged)] {
        select(&mut selector, now, &[is(reason)]);
        assert_eq!(services(&selector, now), [waiting(5, NewPool, false)]);
    }
    select(&mut selector, 6, &[is(Pending)]);
    assert!(matches!(services(&selector, 6)[0], Service::WaitEnded(_)));
}

#[test]
fn a_wait_after_a_verdict_serves_nothing_and_an_expiry_starts_none() {
    let mut selector = Selector::new(pool(2), at(0));
    select(&mut selector, 0, &[up_until(5), up_until(5)]);
    select(&mut selector, 5, &[is(PathChanged), is(Stale)]);
    let wanted = [waiting(10, VoidResult, false), Service::Out];
    assert_eq!(services(&selector, 5), wanted);
}

#[test]
fn reloads_keep_what_was_selected_and_prolong_no_wait() {
    let mut selector = Selector::new(pool(2), at(0));
    select(&mut selector, 0, &[up_until(5), is(Refused)]);
    for now in [1, 3] {
        selector = selector.redefined(pool(3), at(now));
        select(&mut selector, now, &[is(Pending); 3]);
        let [held, new] = [true, false].map(|selected| waiting(6, NewCheck, selected));
        assert_eq!(services(&selector, now), [held, new, new]);
    }
}

#[test]
fn newer_results_only_renew_the_lease() {
    let mut selector = Selector::new(pool(1), at(0));
    let changes = [up_until(4), up_until(4), up_until(5), is(Refused)];
    let changes = changes.map(|result| select(&mut selector, 0, &[result]));
    use SelectionChange::{Changed, None, Renewed};
    assert_eq!(changes, [Changed, None, Renewed, Changed]);
}

#[test]
fn a_drain_takes_only_its_backend_from_the_last_selection() {
    let when_empty = Policy::Last;
    let pool = Pool {
        when_empty,
        ..Pool::clone(&pool(3))
    };
    let mut selector = Selector::new(Arc::new(pool), at(0));
    select(&mut selector, 0, &[up_until(5); 3]);
    let mut results = [is(Refused); 3];
    results[0].drained = true;
    select(&mut selector, 1, &results);
    assert_eq!(served(&selector, 1), [2, 3]);
}
