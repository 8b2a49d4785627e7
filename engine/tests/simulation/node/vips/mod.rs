//! When a host announces an address, and until when.

mod election;
mod rig;
mod routed;

use std::net::SocketAddr;

use evpulse_engine::node::{Action, Input};
use evpulse_engine::vip::{FrontendsInForce, VipRole, VipState, VipStatus};
use evpulse_engine::{ConfigChange, Family, Policy, Pool, Time};

use self::rig::*;
use super::host::*;
use crate::network::Listener;
use crate::world::ms;

fn announcing(pools: impl IntoIterator<Item = Pool>) -> Host {
    let mut host = Host::running(1, backends(8), pools);
    put_in_force(&mut host);
    report(&mut host, &vip(1), VipState::Announced);
    host
}

fn role(host: &Host) -> VipRole {
    host.vip_orders[&vip(1)].role
}

fn end(host: &Host) -> Option<Time> {
    match role(host) {
        VipRole::Announce { until, .. } => until,
        other => panic!("it is {other:?}"),
    }
}

fn set_listeners(host: &mut Host, numbers: &[usize], listener: Listener) {
    for &number in numbers {
        host.kernel.network.backends[number].listener = listener;
    }
    host.run(seconds(6));
}

#[test]
fn an_announcement_ends_with_the_selections_lease_and_is_renewed_in_time() {
    let mut host = announcing([announced(1)]);
    host.run_checking(seconds(20), |host| {
        let lease = host.local["web1"].selection.of(Family::V4).lease;
        assert_eq!(end(host), lease);
        assert!(lease.is_some_and(|it| it > host.now() + seconds(1)));
    });
}

#[test]
fn it_has_no_end_while_when_stale_would_serve() {
    let pool = Pool {
        when_stale: Policy::Last,
        ..announced(1)
    };
    assert_eq!(end(&announcing([pool])), None);
}

#[test]
fn it_needs_the_output_to_have_the_frontend() {
    let mut host = Host::running(1, backends(8), [announced(1)]);
    assert_eq!(role(&host), VipRole::Undecided);
    host.handle(Input::InForce(FrontendsInForce::new()));
    assert_eq!(role(&host), VipRole::Standby);
    assert_eq!(status(&host, 1), VipStatus::NoOutput);
    put_in_force(&mut host);
    assert!(end(&host).is_some());
}

#[test]
fn it_lasts_while_any_pool_at_the_address_serves_its_family() {
    let other = |port, numbers: [u16; 1]| Pool {
        frontends: vec![SocketAddr::new(vip(1).address, port)],
        ..pool(&format!("other{port}"), numbers)
    };
    // Odd backends have IPv6 addresses.
    let mut host = announcing([announced(1), other(443, [4]), other(53, [1])]);
    set_listeners(&mut host, &[0, 2], Listener::Silent);
    assert_eq!(status(&host, 1), VipStatus::Announced);
    set_listeners(&mut host, &[4], Listener::Silent);
    assert_eq!(host.served("other53"), [1]);
    assert_eq!(role(&host), VipRole::Standby);
    assert_eq!(status(&host, 1), VipStatus::NoBackend);
    set_listeners(&mut host, &[2], Listener::Open);
    assert!(end(&host).is_some());
}

#[test]
fn backends_of_the_other_family_count_only_for_a_proxy() {
    let mut host = announcing([Pool {
        backends: pool("", [1]).backends,
        ..announced(1)
    }]);
    assert_eq!(status(&host, 1), VipStatus::NoBackend);
    host.reload(|it| it.crosses_families = true);
    assert_eq!(end(&host), host.local["web1"].selection.v6.lease);
}

#[test]
fn it_outlasts_the_renaming_of_its_pool_if_the_output_follows() {
    for follows in [true, false] {
        let mut host = announcing([announced(1)]);
        let renamed = Pool {
            name: "site".into(),
            ..announced(1)
        };
        host.configure([ConfigChange::RemovePool("web1".into()), put(renamed)]);
        host.run_checking(seconds(1), |it| assert!(end(it).is_some()));
        if follows {
            put_in_force(&mut host);
        }
        host.run(seconds(2));
        assert_eq!(role(&host) == VipRole::Standby, !follows);
    }
}

#[test]
fn it_goes_with_the_last_pool_that_asks_for_it() {
    let mut host = announcing([announced(1)]);
    host.configure([put(Pool {
        announce: false,
        ..announced(1)
    })]);
    assert!(host.vip_orders.is_empty());
    assert_eq!(host.node.vips(host.now()).count(), 0);
}

#[test]
fn a_change_to_another_pool_orders_nothing() {
    let mut host = announcing([announced(1)]);
    host.actions.clear();
    host.configure([put(announced(2)), put(pool("db", [4]))]);
    let ordered = host.actions.iter().filter_map(|it| match it {
        Action::Vip(id, _) => Some(id.clone()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(ordered), [vip(2)]);
}

#[test]
fn a_drained_host_withdraws_until_it_is_undrained() {
    let mut host = announcing([announced(1)]);
    host.configure([ConfigChange::SetHostDrained(true)]);
    assert_eq!(role(&host), VipRole::Standby);
    host.restart();
    assert_eq!(role(&host), VipRole::Standby);
    put_in_force(&mut host);
    assert_eq!(status(&host, 1), VipStatus::Drained);
    host.configure([ConfigChange::SetHostDrained(false)]);
    assert!(end(&host).is_some());
}

#[test]
fn a_stop_waits_until_the_fabric_has_had_time_to_follow_the_withdrawal() {
    let mut host = announcing([announced(1)]);
    host.handle(Input::HandOver);
    assert_eq!(role(&host), VipRole::Standby);
    host.run(ms(300));
    assert!(host.node.hand_over_end().unwrap() > host.now() + seconds(1));
    report(&mut host, &vip(1), VipState::Ready);
    assert_eq!(host.node.hand_over_end(), Some(host.now() + seconds(1)));
    assert_eq!(host.served("web1"), [0, 2]);
}

#[test]
fn a_host_with_nothing_announced_stops_at_once() {
    let mut host = Host::running(1, backends(8), [pool("web", [0])]);
    host.handle(Input::HandOver);
    assert!(host.node.hand_over_end().unwrap() <= host.now());
}

#[test]
fn a_retaining_stop_adds_the_grace_and_the_next_run_withdraws_nothing() {
    let mut host = announcing([announced(1)]);
    host.handle(Input::Stop(Some(seconds(30))));
    assert!(end(&host).unwrap() > host.now() + seconds(30));
    host.actions.clear();
    host.restart();
    host.run(ms(500));
    put_in_force(&mut host);
    host.run(seconds(8));
    assert!(end(&host).unwrap() < host.now() + seconds(6));
    for action in &host.actions {
        if let Action::Vip(_, order) = action {
            assert_ne!(order.as_ref().unwrap().role, VipRole::Standby);
        }
    }
}
