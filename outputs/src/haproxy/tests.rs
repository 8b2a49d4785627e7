//! The decisions, in virtual time.

use std::sync::Arc;

use evpulse_engine::Reason::{self, Pending, Refused, SourceNotReady};
use evpulse_engine::Vni;
use evpulse_engine::output::PoolState;
use evpulse_engine::selection::Selector;

use super::runtime::Server;
use super::steering::Steering;
use crate::testing::{MAX_AGE, Script, at, pool};

/// What is done at `now` to servers with these ports and this health.
fn steer(state: &PoolState, now: u64, servers: &[(u16, bool)]) -> String {
    let server = |&(port, up): &(u16, bool)| Server {
        backend: "web",
        name: ["any", "a", "b", "c"][usize::from(port)],
        ip: "198.18.0.1".parse().ok(),
        port,
        up,
        in_maintenance: false,
        checked: false,
    };
    let mut steering = Steering::default();
    steering.follow(&state.pool.name, Some(state), at(now));
    let plan = steering.plan(&Vec::from_iter(servers.iter().map(server)));
    let sign = |up| if up { '+' } else { '-' };
    let changes = plan.changes.iter();
    let changes = changes.map(|change| format!("{}{}", sign(change.up), &change.server[4..]));
    changes.collect()
}

const ALL_UP: [(u16, bool); 3] = [(1, true), (2, true), (3, true)];

#[test]
fn a_new_pool_leaves_its_servers_alone_until_their_verdicts_or_max_age() {
    let mut web = Script::new("web", 3);
    assert_eq!(steer(&web.select(&[SourceNotReady; 3], 0), 0, &ALL_UP), "");
    let state = web.select(&[Reason::Ok, Refused, Pending], MAX_AGE - 1);
    assert_eq!(steer(&state, MAX_AGE - 1, &ALL_UP), "-b");
    assert_eq!(steer(&state, MAX_AGE, &ALL_UP), "-b-c");
}

#[test]
fn neither_a_restart_nor_an_added_backend_gets_that_time() {
    let mut web = Script::new("web", 1);
    web.select(&[Refused], 0);
    let saved = web.0.saved(Vni::new(1).unwrap());
    let mut restarted = Script(Selector::restored(web.0.pool().clone(), &saved, at(0)));
    assert_eq!(steer(&restarted.select(&[Pending], 0), 0, &ALL_UP), "-a");

    assert_eq!(steer(&web.select(&[Reason::Ok], 0), 0, &ALL_UP), "");
    let mut grown = Script(web.0.redefined(Arc::new(pool("web", 2)), at(1)));
    assert_eq!(
        steer(&grown.select(&[Reason::Ok, Pending], 1), 1, &ALL_UP),
        "-b"
    );
}

#[test]
fn servers_come_up_before_others_go_down_and_none_outlasts_the_lease() {
    let state = Script::new("web", 2).select(&[Refused, Reason::Ok], 0);
    assert_eq!(steer(&state, MAX_AGE - 1, &[(1, true), (2, false)]), "+b-a");
    assert_eq!(steer(&state, MAX_AGE, &ALL_UP), "-a-b");
}

#[test]
fn a_server_with_no_port_matches_only_if_that_is_unambiguous() {
    let [one, two] = [1, 2].map(|n| Script::new("web", n).select(&[Refused; 2][..n.into()], 0));
    assert_eq!(steer(&one, 0, &[(0, true)]), "-any");
    assert_eq!(steer(&two, 0, &[(0, true)]), "");
}

#[test]
fn a_backup_goes_down_at_once_and_is_up_only_while_the_primary_has_failed() {
    let mut pool = pool("web", 2);
    pool.backends[1].backup = true;
    let mut web = Script::of(pool);
    assert_eq!(steer(&web.select(&[Pending; 2], 0), 0, &ALL_UP), "-b");
    assert_eq!(
        steer(&web.select(&[Pending, Reason::Ok], 0), 0, &ALL_UP),
        "-b"
    );
    let state = web.select(&[Refused, Reason::Ok], 1);
    assert_eq!(steer(&state, 1, &[(1, true), (2, false)]), "+b-a");
    let state = web.select(&[Reason::Ok; 2], 2);
    assert_eq!(steer(&state, 2, &[(1, false), (2, true)]), "+a-b");
}

#[test]
fn a_new_pools_healthy_server_is_left_up_while_min_healthy_awaits_the_others() {
    let mut pool = pool("web", 2);
    pool.min_healthy = evpulse_engine::MinHealthy::Count(2);
    let mut web = Script::of(pool);
    assert_eq!(
        steer(&web.select(&[Reason::Ok, Pending], 0), 0, &ALL_UP),
        ""
    );
    assert_eq!(
        steer(&web.select(&[Reason::Ok, Refused], 1), 1, &ALL_UP),
        "-a-b"
    );
}
