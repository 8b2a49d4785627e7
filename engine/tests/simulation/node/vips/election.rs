//! Which host of a fleet holds a bridged VIP.

use evpulse_engine::ConfigChange;
use evpulse_engine::fleet::Key;
use evpulse_engine::node::Input;
use evpulse_engine::vip::{VipRole, VipState, VipStatus};
use evpulse_engine::{Policy, Pool};

use super::rig::*;
use crate::network::Listener;
use crate::node::cluster::LEASE;
use crate::node::host::*;
use crate::world::ms;

fn holders(fleet: &VipFleet, count: u8) -> Vec<usize> {
    let holder = |number| fleet.holder(number).expect("a host serves it");
    (0..count).map(holder).collect()
}

fn shares(fleet: &VipFleet, count: u8) -> [usize; 3] {
    [0, 1, 2].map(|host| {
        holders(fleet, count)
            .iter()
            .filter(|&&it| it == host)
            .count()
    })
}

fn set_backends(host: &mut Host, listener: Listener) {
    (host.kernel.network.backends.iter_mut()).for_each(|it| it.listener = listener);
}

#[test]
fn vips_are_spread_each_is_taken_once_and_a_quiet_fleet_writes_nothing() {
    for seed in 0..5 {
        let mut fleet = VipFleet::running(seed, 3, 9);
        let writes = fleet.cluster.history().count();
        fleet.run_checking(seconds(10), |it| assert_eq!(shares(it, 9), [3, 3, 3]));
        assert_eq!(
            (fleet.takings, fleet.cluster.history().count()),
            (9, writes)
        );
    }
}

#[test]
fn every_host_names_the_holder_and_the_standbys() {
    let mut fleet = VipFleet::running(1, 3, 1);
    let holder = fleet.holder(0).unwrap();
    for index in 0..3 {
        let host = fleet.host(index);
        let view = host.node.vip(&vip(0), host.now()).unwrap();
        assert_eq!(view.announcers, [format!("hv{}", holder + 1)]);
        let expected = match index == holder {
            true => (VipStatus::Announced, 2),
            false => (VipStatus::Standby, 1),
        };
        assert_eq!((view.status, view.standbys.len()), expected);
    }
}

#[test]
fn a_frozen_holders_vips_move_within_its_lease_and_do_not_move_back() {
    let mut fleet = VipFleet::running(1, 3, 6);
    let before = holders(&fleet, 6);
    fleet.cluster.members[1].alive = false;
    fleet.run(LEASE + ms(300));
    let after = holders(&fleet, 6);
    assert_eq!(shares(&fleet, 6), [3, 0, 3]);
    assert!(
        before
            .iter()
            .zip(&after)
            .all(|(was, is)| was == is || *was == 1)
    );
    let takings = fleet.takings;
    fleet.cluster.members[1].alive = true;
    fleet.run_checking(seconds(20), |it| assert_eq!(holders(it, 6), after));
    assert_eq!(fleet.takings, takings);
    assert!((0..6).all(|number| fleet.announcers(number).len() == 1));
}

#[test]
fn a_frozen_holder_lets_go_even_if_when_stale_serves_unless_it_is_the_only_host() {
    for (hosts, keeps) in [(1, true), (2, false)] {
        let pool = Pool {
            when_stale: Policy::All,
            ..announced(0)
        };
        let mut fleet = VipFleet::new(1, hosts, [pool]);
        fleet.run(seconds(8));
        let holder = fleet.holder(0).unwrap();
        fleet.cluster.members[holder].alive = false;
        fleet.run(seconds(8));
        assert_eq!(fleet.announcers(0).contains(&holder), keeps);
        assert!(fleet.holder(0).is_some());
    }
}

#[test]
fn a_holder_that_loses_its_backends_gives_way() {
    let mut fleet = VipFleet::running(1, 3, 1);
    let holder = fleet.holder(0).unwrap();
    set_backends(fleet.host(holder), Listener::Silent);
    fleet.run(seconds(4));
    assert!(fleet.holder(0).is_some_and(|it| it != holder));
    assert_eq!(status(fleet.host(holder), 0), VipStatus::NoBackend);
}

#[test]
fn vips_are_spread_again_after_all_backends_were_down() {
    let mut fleet = VipFleet::running(1, 3, 6);
    (0..3).for_each(|it| set_backends(fleet.host(it), Listener::Silent));
    fleet.run(seconds(6));
    assert!((0..6).all(|number| fleet.announcers(number).is_empty()));
    (0..3).for_each(|it| set_backends(fleet.host(it), Listener::Open));
    fleet.run(seconds(6));
    assert_eq!(shares(&fleet, 6), [2, 2, 2]);
}

#[test]
fn a_host_with_a_conflict_is_not_elected() {
    let mut fleet = VipFleet::new(1, 2, [announced(0)]);
    for index in 0..2 {
        report(
            fleet.host(index),
            &vip(0),
            VipState::Conflict("taken".into()),
        );
    }
    fleet.cluster.run_checking(seconds(10), |_| {});
    assert!(!fleet.cluster.history().any(|it| matches!(it, Key::Vip(_))));
    assert_eq!(fleet.host(0).vip_orders[&vip(0)].role, VipRole::Standby);
    assert_eq!(status(fleet.host(0), 0), VipStatus::Conflict);
}

#[test]
fn an_isolated_holder_hands_over_without_a_gap() {
    let mut fleet = VipFleet::running(1, 3, 1);
    let holder = fleet.holder(0).unwrap();
    (0..3).for_each(|it| fleet.host(it).set_vteps(6));
    fleet.run(seconds(1));
    fleet.host(holder).set_vteps(1);
    fleet.run_checking(seconds(5), |it| assert!(it.holder(0).is_some()));
    assert_ne!(fleet.holder(0), Some(holder));
    assert_eq!(fleet.takings, 2);
}

#[test]
fn a_holder_that_clients_cannot_reach_hands_over_unless_no_host_is_better() {
    let mut fleet = VipFleet::running(1, 2, 1);
    let holder = fleet.holder(0).unwrap();
    for (impaired, expected) in [(vec![holder], 1 - holder), (vec![0, 1], 1 - holder)] {
        fleet.impaired = impaired;
        fleet.run_checking(seconds(5), |it| assert!(it.holder(0).is_some()));
        assert_eq!(fleet.holder(0), Some(expected));
    }
}

#[test]
fn a_holder_whose_backends_are_replaced_stays_elected_for_a_while() {
    for (listener, stays) in [(Listener::Open, true), (Listener::Silent, false)] {
        let only = |number| Pool {
            backends: pool("", [number]).backends,
            ..announced(0)
        };
        let mut fleet = VipFleet::new(1, 2, [only(0)]);
        fleet.run(seconds(8));
        let holder = fleet.holder(0).unwrap();
        let backend = &mut fleet.host(holder).kernel.network.backends[2];
        (backend.listener, backend.delay) = (listener, ms(150));
        fleet.host(holder).configure([put(only(2))]);
        fleet.run(seconds(4));
        assert_eq!(fleet.holder(0).unwrap() == holder, stays);
    }
}

#[test]
fn a_drained_holder_keeps_its_vip_until_etcd_can_elect_another() {
    let mut fleet = VipFleet::running(1, 2, 1);
    let holder = fleet.holder(0).unwrap();
    for reaches_etcd in [false, true] {
        (fleet.cluster.members.iter_mut()).for_each(|it| it.reaches_etcd = reaches_etcd);
        fleet.run_checking(seconds(6), |it| assert!(it.holder(0).is_some()));
        fleet
            .host(holder)
            .configure([ConfigChange::SetHostDrained(true)]);
        fleet.run_checking(seconds(10), |it| assert!(it.holder(0).is_some()));
        let expected = match reaches_etcd {
            false => (Some(holder), VipStatus::HandingOver),
            true => (Some(1 - holder), VipStatus::Drained),
        };
        assert_eq!((fleet.holder(0), status(fleet.host(holder), 0)), expected);
    }
}

#[test]
fn a_holder_that_is_drained_as_etcd_fails_keeps_its_vip() {
    for delay in (0..1000).step_by(250) {
        let mut fleet = VipFleet::running(1, 2, 1);
        let holder = fleet.holder(0).unwrap();
        fleet.run(ms(delay));
        (fleet.cluster.members.iter_mut()).for_each(|it| it.reaches_etcd = false);
        (fleet.host(holder)).configure([ConfigChange::SetHostDrained(true)]);
        fleet.run_checking(seconds(15), |it| assert_eq!(it.holder(0), Some(holder)));
        assert_eq!(status(fleet.host(holder), 0), VipStatus::HandingOver);
    }
}

#[test]
fn a_drained_host_hands_over_without_a_gap_and_gets_nothing_back() {
    let mut fleet = VipFleet::running(1, 3, 6);
    fleet
        .host(0)
        .configure([ConfigChange::SetHostDrained(true)]);
    fleet.run_checking(seconds(1), |it| drop(holders(it, 6)));
    assert_eq!(shares(&fleet, 6), [0, 3, 3]);
    let drained = &fleet.host(1).node.fleet().unwrap().status().drained_hosts;
    assert_eq!(Vec::from_iter(drained), ["hv1"]);
    fleet
        .host(0)
        .configure([ConfigChange::SetHostDrained(false)]);
    fleet.run(seconds(10));
    assert_eq!((shares(&fleet, 6), fleet.takings), ([0, 3, 3], 8));
}

#[test]
fn a_hand_over_to_a_successor_that_is_frozen_is_bounded() {
    let mut fleet = VipFleet::running(1, 2, 1);
    let holder = fleet.holder(0).unwrap();
    fleet.cluster.members[1 - holder].alive = false;
    fleet.host(holder).handle(Input::HandOver);
    fleet.run(seconds(3));
    assert_eq!(status(fleet.host(holder), 0), VipStatus::HandingOver);
    fleet.run(seconds(3));
    let host = fleet.host(holder);
    assert!(host.node.hand_over_end().unwrap() <= host.now());
    assert_eq!(fleet.holder(0), None);
}

#[test]
fn a_restart_moves_nothing_whether_or_not_the_daemon_was_killed() {
    for is_killed in [false, true] {
        let mut fleet = VipFleet::running(1, 3, 6);
        let before = holders(&fleet, 6);
        let unmoved = |it: &VipFleet| assert_eq!(holders(it, 6), before);
        if !is_killed {
            fleet.host(0).handle(Input::Stop(Some(seconds(30))));
            fleet.carry_out(0);
            fleet.cluster.leave(0);
        }
        fleet.cluster.members[0].alive = false;
        fleet.run_checking(seconds(1), unmoved);
        fleet.cluster.restart(0);
        fleet.run_checking(ms(500), unmoved);
        put_in_force(fleet.host(0));
        fleet.run_checking(seconds(15), unmoved);
        assert_eq!(fleet.takings, 6);
    }
}

#[test]
fn a_retained_vip_moves_if_its_daemon_does_not_return() {
    let mut fleet = VipFleet::running(1, 2, 1);
    let holder = fleet.holder(0).unwrap();
    fleet.host(holder).handle(Input::Stop(Some(seconds(30))));
    fleet.carry_out(holder);
    fleet.cluster.leave(holder);
    fleet.run_checking(LEASE + ms(300), |it| assert!(it.holder(0).is_some()));
    assert_eq!(fleet.holder(0), Some(1 - holder));
}

#[test]
fn with_etcd_down_each_holder_keeps_its_vips_also_across_a_restart_and_afterwards() {
    let mut fleet = VipFleet::running(1, 3, 6);
    let before = holders(&fleet, 6);
    let unmoved = |it: &VipFleet| assert_eq!(holders(it, 6), before);
    (fleet.cluster.members.iter_mut()).for_each(|it| it.reaches_etcd = false);
    fleet.run_checking(seconds(20), unmoved);
    fleet.cluster.restart(0);
    put_in_force(fleet.host(0));
    fleet.run_checking(seconds(20), unmoved);
    for index in [2, 1, 0] {
        fleet.cluster.members[index].reaches_etcd = true;
        fleet.run_checking(seconds(1), unmoved);
    }
    fleet.run_checking(seconds(20), unmoved);
    assert_eq!(fleet.takings, 6);
}

#[test]
fn a_holder_that_alone_loses_etcd_gives_way_and_does_not_take_it_back() {
    let mut fleet = VipFleet::running(1, 3, 1);
    let holder = fleet.holder(0).unwrap();
    let served = |it: &VipFleet| assert!(it.holder(0).is_some());
    for reaches_etcd in [false, true] {
        fleet.cluster.members[holder].reaches_etcd = reaches_etcd;
        fleet.run_checking(seconds(15), served);
        assert!(matches!(fleet.announcers(0)[..], [it] if it != holder));
    }
    assert_eq!(fleet.takings, 2);
}

#[test]
fn the_key_goes_with_the_last_host_that_has_the_address() {
    let mut fleet = VipFleet::running(1, 2, 1);
    for (index, keys) in [(0, 1), (1, 0)] {
        fleet
            .host(index)
            .configure([ConfigChange::RemovePool("web0".into())]);
        fleet.run(seconds(1));
        let status = fleet.host(0).node.fleet().unwrap().status();
        assert_eq!(status.vips.len(), keys);
    }
}

#[test]
fn after_any_run_of_faults_each_vip_has_one_holder_which_the_fleet_names() {
    for seed in 0..6 {
        let (mut fleet, mut random) = (
            VipFleet::running(seed, 3, 3),
            fastrand::Rng::with_seed(seed),
        );
        for _ in 0..20 {
            let (index, is_well) = (random.usize(0..3), random.bool());
            let member = &mut fleet.cluster.members[index];
            match random.u8(0..5) {
                0 => member.alive = is_well,
                1 => member.reaches_etcd = is_well,
                2 => member
                    .host
                    .configure([ConfigChange::SetHostDrained(!is_well)]),
                3 if is_well => set_backends(&mut member.host, Listener::Open),
                3 => set_backends(&mut member.host, Listener::Silent),
                _ => {
                    fleet.cluster.restart(index);
                    put_in_force(fleet.host(index));
                }
            }
            fleet.run(ms(random.u64(50..4000)));
        }
        for member in &mut fleet.cluster.members {
            (member.alive, member.reaches_etcd) = (true, true);
            member.host.configure([ConfigChange::SetHostDrained(false)]);
            set_backends(&mut member.host, Listener::Open);
        }
        fleet.run(seconds(15));
        let takings = fleet.takings;
        fleet.run(seconds(10));
        assert_eq!(fleet.takings, takings, "seed {seed}");
        for number in 0..3 {
            let announcers = fleet.announcers(number);
            let status = fleet.host(0).node.fleet().unwrap().status();
            let named = Vec::from_iter(status.vips[&vip(number)].holder().cloned());
            let names = Vec::from_iter(announcers.iter().map(|it| format!("hv{}", it + 1)));
            assert_eq!((announcers.len(), names), (1, named), "seed {seed}");
        }
    }
}
