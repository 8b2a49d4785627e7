//! The decisions, in virtual time.

use std::sync::Arc;

use evpulse_engine::Reason::{self, Pending, Refused, SourceNotReady};
use evpulse_engine::selection::{Choice, Selection, Standing, Target};

use super::runtime::Server;
use super::*;
use crate::config::{Document, Draft};
use crate::output::Mandate;

const MAX_AGE: u64 = 5;

fn at(seconds: u64) -> Time {
    Time::ZERO + Duration::from_secs(seconds)
}

/// The pool `web`, whose backends are ports of one host from 1 up, with a lease that ends at 100 s.
fn snapshot(reasons: &[Reason]) -> Snapshot {
    let ports = 1..=reasons.len();
    let backends: Vec<_> = ports.map(|port| format!("198.18.0.1:{port}")).collect();
    let text = format!(
        "[[tenant]]\nname = 't'\nvni = 1\nsource_mac = '02:00:00:00:00:01'\n\
         source_ips = ['198.18.0.250']\n[[pool]]\nname = 'web'\ntenant = 't'\nbackends = {backends:?}"
    );
    let config = Draft::config_of(&Document::new("test", text.into()).unwrap()).unwrap();
    let standing = |&reason| Standing {
        reason,
        selected: reason == Reason::Ok,
        drained: false,
    };
    let members: Arc<[_]> = reasons.iter().map(standing).collect();
    let backends = config.pools[0].backends.iter().zip(members.iter());
    let selected = backends.filter(|(_, standing)| standing.selected);
    let serving = selected.map(|(backend, _)| Target {
        address: backend.address,
        weight: 1,
    });
    let v4 = Choice {
        serving: serving.collect(),
        lease: Some(at(100)),
        fallback: Arc::default(),
    };
    let v6 = Choice::default();
    Snapshot {
        pools: vec![Selection { v4, v6, members }],
        config: Arc::new(config),
        mandate: Mandate::Alone,
    }
}

/// What is done to servers with these ports and this health.
fn steer(steering: &mut Steering, reasons: &[Reason], now: u64, servers: &[(u16, bool)]) -> String {
    let server = |&(port, up): &(u16, bool)| Server {
        backend: "web",
        name: ["any", "a", "b", "c"][usize::from(port)],
        ip: "198.18.0.1".parse().ok(),
        port,
        up,
        in_maintenance: false,
        checked: false,
    };
    steering.follow(&snapshot(reasons), at(now));
    let plan = steering.plan(&Vec::from_iter(servers.iter().map(server)), at(now));
    let sign = |up| if up { '+' } else { '-' };
    let changes = plan.changes.iter();
    let changes = changes.map(|change| format!("{}{}", sign(change.up), &change.server[4..]));
    changes.collect()
}

const ALL_UP: [(u16, bool); 3] = [(1, true), (2, true), (3, true)];

#[test]
fn a_new_pool_leaves_its_servers_alone_until_their_verdicts_or_max_age() {
    let steering = &mut Steering::default();
    assert_eq!(steer(steering, &[SourceNotReady; 3], 0, &ALL_UP), "");
    let reasons = [Reason::Ok, Refused, Pending];
    assert_eq!(steer(steering, &reasons, MAX_AGE - 1, &ALL_UP), "-b");
    assert_eq!(steer(steering, &reasons, MAX_AGE, &ALL_UP), "-b-c");
}

#[test]
fn neither_a_restart_nor_an_added_backend_gets_that_time() {
    let steering = &mut Steering::default();
    steering.inherit(["web".into()].into_iter());
    assert_eq!(steer(steering, &[Pending], 0, &ALL_UP), "-a");

    let steering = &mut Steering::default();
    assert_eq!(steer(steering, &[Reason::Ok], 0, &ALL_UP), "");
    assert_eq!(steer(steering, &[Reason::Ok, Pending], 1, &ALL_UP), "-b");
}

#[test]
fn servers_come_up_before_others_go_down_and_none_outlasts_the_lease() {
    let (steering, reasons) = (&mut Steering::default(), [Refused, Reason::Ok]);
    let servers = [(1, true), (2, false)];
    assert_eq!(steer(steering, &reasons, 99, &servers), "+b-a");
    assert_eq!(steer(steering, &reasons, 100, &ALL_UP), "-a-b");
}

#[test]
fn a_server_with_no_port_matches_only_if_that_is_unambiguous() {
    let (steering, servers) = (&mut Steering::default(), [(0, true)]);
    assert_eq!(steer(steering, &[Refused], 0, &servers), "-any");
    assert_eq!(steer(steering, &[Refused; 2], 0, &servers), "");
}
