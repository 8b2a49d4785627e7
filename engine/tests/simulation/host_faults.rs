//! This host's firewall and conntrack: what is put down to them, and how RSTs get past.

use evpulse_engine::Reason::{Ok, Stale, Timeout};
use evpulse_engine::message::{DropPoint, HostFault};
use evpulse_engine::packet::{Discovery, Ends};
use evpulse_engine::prober::Egress;
use evpulse_engine::{Check, CheckKind, Mac, SendMode};

use crate::network::{Arrival, Listener, SOURCE, VNI};
use crate::scripts::world;
use crate::world::{World, ms};

#[test]
fn a_full_conntrack_table_fails_no_check_of_any_kind() {
    for kind in [
        CheckKind::Tcp,
        CheckKind::Icmp,
        CheckKind::Udp { echo: true },
    ] {
        let checks = vec![Check {
            kind,
            ..Check::default()
        }];
        let mut world = world(2, |_, spec| spec.pool.checks = checks.clone());
        world.run(ms(5000));
        world.network.conntrack_full = true;
        world.run(ms(20_000));
        assert_eq!((world.reasons(), world.tally.timeouts), (vec![Stale; 2], 0));
        assert_eq!(world.host_faults, [HostFault::ConntrackFull]);

        world.network.conntrack_full = false;
        world.run(ms(3000));
        assert_eq!((world.reasons(), world.host_faults), (vec![Ok; 2], vec![]));
    }
}

/// A healthy UDP backend and a silent TCP one, in a pool each.
fn udp_beside_dead_tcp(echo: bool) -> World {
    let mut world = world(2, |_, _| {});
    let mut udp = world.pools[0].clone();
    udp.pool.name = "udp".into();
    udp.pool.backends.truncate(1);
    udp.pool.checks[0].kind = CheckKind::Udp { echo };
    world.pools[0].pool.backends.remove(0);
    world.pools.insert(0, udp);
    world.reload();
    world.run(ms(5000));
    world.network.backends[1].listener = Listener::Silent;
    world
}

#[test]
fn a_udp_backend_stays_up_beside_a_table_that_is_full_and_drops_nothing() {
    for echo in [true, false] {
        let mut world = udp_beside_dead_tcp(echo);
        world.network.conntrack_nearly_full = true;
        world.run(ms(20_000));
        assert_eq!(
            (world.reasons(), world.backends()[0].transitions),
            (vec![Ok], 1)
        );
        assert_eq!(world.tally.timeouts, 0);
    }
}

#[test]
fn frequent_stray_packets_are_named_and_take_no_udp_backend_out() {
    const STRANGER: Mac = Mac([2, 0, 0, 0, 0x99, 0x99]);
    let mut world = udp_beside_dead_tcp(true);
    let ip = SOURCE.ipv4.expect("an address");
    let stray = Discovery::Solicitation {
        mac: STRANGER,
        ends: Ends::V4(ip, ip),
    };
    for sent in 1..=20 {
        let arrival = Arrival {
            frame: stray.frame(),
            at_nic: false,
            answers: None,
        };
        world.network.schedule(world.now(), arrival);
        world.run(ms(950));
        assert!(sent > 1 || world.host_faults.is_empty());
    }
    assert_eq!(
        (world.reasons(), world.backends()[0].transitions),
        (vec![Ok], 1)
    );
    assert_eq!(world.host_faults, [HostFault::StrayClaims(VNI, STRANGER)]);
    world.run(ms(5000));
    assert_eq!(world.host_faults, []);
}

#[test]
fn a_dropped_probe_is_named_by_the_time_of_its_verdict_and_until_it_gets_through() {
    for (fall, listener) in [
        (3, Listener::Open),
        (1, Listener::Open),
        (3, Listener::Silent),
    ] {
        let checks = vec![Check {
            fall,
            ..Check::default()
        }];
        let mut world = world(1, |_, spec| spec.pool.checks = checks.clone());
        world.run(ms(5000));
        world.network.blocked_ports.insert(80);
        while world.reasons() != [Timeout] {
            world.run(ms(1));
        }
        let fault = HostFault::Dropped {
            vni: VNI,
            backend: world.network.backends[0].address,
            mac: world.network.backends[0].mac,
            point: DropPoint::Bridge,
        };
        for _ in 0..100 {
            assert_eq!(world.host_faults, [fault]);
            world.run(ms(1000));
        }
        world.network.backends[0].listener = listener;
        world.network.blocked_ports.clear();
        world.run(ms(if listener == Listener::Open {
            3000
        } else {
            12_000
        }));
        assert_eq!(world.host_faults, []);
    }
}

#[test]
fn replies_that_miss_the_filter_are_excused_until_they_no_longer_do() {
    for fall in [1, 3] {
        let checks = vec![Check {
            fall,
            ..Check::default()
        }];
        let mut world = world(2, |_, spec| spec.pool.checks = checks.clone());
        world.run(ms(5000));
        world.network.replies_miss_filter = true;
        for _ in 0..1000 {
            world.run(ms(100));
            assert!(!world.reasons().contains(&Timeout), "fall = {fall}");
        }
        assert_eq!(
            (world.reasons(), world.host_faults.len()),
            (vec![Stale; 2], 1)
        );

        // The backends have died meanwhile, so no answer shows that the way is mended.
        (world.network.backends.iter_mut()).for_each(|it| it.listener = Listener::Silent);
        world.network.replies_miss_filter = false;
        world.run(ms(15_000));
        assert_eq!(
            (world.reasons(), world.host_faults),
            (vec![Timeout; 2], vec![])
        );
    }
}

#[test]
fn captures_are_few_however_many_backends_fail_and_none_while_all_answer() {
    let mut world = world(200, |_, _| {});
    world.run(ms(10_000));
    assert_eq!(world.network.captures, []);

    (world.network.backends.iter_mut()).for_each(|it| it.loss = 0.5);
    world.run(ms(30_000));
    assert!((20..=35).contains(&world.network.captures.len()));

    world.network.black_hole = Some(2);
    world.run(ms(10_000));
    world.network.captures.clear();
    world.run(ms(95_000));
    assert!((3..=4).contains(&world.network.captures.len()));
    assert_eq!(world.host_faults, []);
}

#[test]
fn a_backend_gets_one_rst_that_has_not_crossed_the_bridge() {
    for send in [SendMode::Port, SendMode::Direct] {
        let mut world = world(1, |_, spec| spec.send = send);
        world.run(ms(100));
        let ways = world.network.resets.iter();
        let ways = ways.map(|&(egress, to_backend)| (egress == Egress::Port(VNI), to_backend));
        let for_conntrack = (send == SendMode::Port).then_some((true, false));
        let expected = [(false, true)].into_iter().chain(for_conntrack);
        assert_eq!(Vec::from_iter(ways), Vec::from_iter(expected));
    }
}

#[test]
fn a_repeated_syn_ack_is_reset_both_ways() {
    let mut world = world(1, |backends, _| backends[0].duplication = 1.0);
    world.run(ms(100));
    assert_eq!(world.network.resets.len(), 4);
    assert_eq!(world.network.resets[3], (Egress::Port(VNI), true));
}
