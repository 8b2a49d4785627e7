//! Single behaviours, each played out in virtual time.

use std::collections::{BTreeMap, BTreeSet};

use evpulse_engine::Reason::{self, NoRoute, Ok, PathChanged, Pending, Refused, Stale, Timeout};
use evpulse_engine::packet::Flags;
use evpulse_engine::{Check, Policy, SendMode};

use crate::network::{Backend, Listener, VNI, vtep};
use crate::world::{TestPool, World, ms, pool};

/// Backends on host 2, with a pool of them that `edit` adjusts.
pub fn world(count: u16, edit: impl FnOnce(&mut [Backend], &mut TestPool)) -> World {
    let mut backends: Vec<_> = (0..count).map(|number| Backend::new(number, 2)).collect();
    let mut spec = pool(&backends, Check::default(), SendMode::Port);
    edit(&mut backends, &mut spec);
    World::new(1, backends, vec![spec])
}

pub fn sent(world: &World, flags: Flags) -> usize {
    world
        .network
        .sent
        .iter()
        .filter(|sent| sent.2.flags == flags)
        .count()
}

/// The places of the IPv4 backends that an output serves now.
fn served(world: &World) -> Vec<usize> {
    let targets = world.published[0].v4.at(world.now()).iter();
    targets
        .filter_map(|it| world.pools[0].index_of(&it))
        .collect()
}

#[test]
fn probes_are_spread_from_the_first_round_on() {
    let mut world = world(4096, |_, _| {});
    world.run(ms(1030));
    assert!(world.reasons().iter().all(|&reason| reason == Ok));
    world.run(ms(1000));
    let (mut first, mut later) = (BTreeMap::new(), BTreeMap::new());
    let mut probed = BTreeSet::new();
    let syns = world.network.sent.iter();
    for (at, place, _) in syns.filter(|sent| sent.2.flags == Flags::Syn) {
        let batches = if probed.insert(place) {
            &mut first
        } else {
            &mut later
        };
        *batches.entry(at).or_insert(0) += 1;
    }
    assert!(first.values().all(|&size| size <= 100), "{first:?}");
    assert!(later.values().all(|&size| size <= 512), "{later:?}");
    let wake_ups = first.len() + later.len();
    assert!(wake_ups < 75, "{wake_ups} wake-ups");
}

#[test]
fn a_timeout_is_counted_though_it_changes_no_state() {
    let mut world = world(1, |_, _| {});
    world.run(ms(10_000));
    let before = sent(&world, Flags::Syn);
    world.network.backends[0].listener = Listener::Silent;
    while sent(&world, Flags::Syn) == before {
        world.run(ms(10));
    }
    // The SYN and its repetition both go unanswered.
    world.run(ms(400));
    world.network.backends[0].listener = Listener::Open;
    world.run(ms(3000));
    assert_eq!((world.tally.timeouts, world.reasons()), (1, vec![Ok]));
}

#[test]
fn a_backend_in_a_hundred_pools_has_one_probe_stream() {
    let mut world = world(1, |_, _| {});
    let named = |n| {
        let mut spec = world.pools[0].clone();
        spec.pool.name = format!("pool{n}").into();
        spec
    };
    world.pools = (0..100).map(named).collect();
    world.reload();
    world.run(ms(10_000));
    assert!((10..=11).contains(&sent(&world, Flags::Syn)));
    assert!(
        world
            .published
            .iter()
            .all(|pool| pool.v4.serving.len() == 1)
    );
}

#[test]
fn monitors_that_share_a_backend_never_share_a_source_port() {
    let mut world = world(1, |_, _| {});
    let timed = |n: u64| {
        let mut spec = world.pools[0].clone();
        spec.pool.name = format!("pool{n}").into();
        spec.pool.checks = vec![Check::tcp(ms(100 + n))];
        spec
    };
    world.pools = (0..20).map(timed).collect();
    world.reload();
    world.run(ms(5000));
    let syns = world
        .network
        .sent
        .iter()
        .filter(|sent| sent.2.flags == Flags::Syn);
    let ports: std::collections::BTreeSet<_> = syns.map(|sent| sent.2.from_port).collect();
    assert!(ports.len() > 800);
    assert_eq!(ports.len(), sent(&world, Flags::Syn));
}

#[test]
fn a_late_syn_ack_is_reset_and_counts_for_nothing() {
    let mut world = world(1, |backends, spec| {
        backends[0].listener = Listener::Silent;
        spec.send = SendMode::Direct;
    });
    world.run(ms(5000));
    assert_eq!(
        (world.reasons(), sent(&world, Flags::Rst)),
        (vec![Timeout], 0)
    );

    let (_, _, syn) = world.network.sent[0];
    let mut reply = syn;
    (reply.from_mac, reply.to_mac, reply.ends) = (syn.to_mac, syn.from_mac, syn.ends.reversed());
    (reply.from_port, reply.to_port, reply.flags) = (syn.to_port, syn.from_port, Flags::SynAck);
    for acknowledgement in [syn.sequence, syn.sequence.wrapping_add(1)] {
        reply.acknowledgement = acknowledgement;
        world
            .network
            .schedule(world.now(), crate::network::arrival(0, reply, 2));
    }
    world.run(ms(1));
    let resets = world
        .network
        .sent
        .iter()
        .filter(|sent| sent.2.flags == Flags::Rst);
    let resets: Vec<_> = resets
        .map(|sent| (sent.2.from_port, sent.2.sequence))
        .collect();
    assert_eq!(resets, [(syn.from_port, syn.sequence.wrapping_add(1))]);
    assert_eq!(world.reasons(), [Timeout]);
}

#[test]
fn a_dead_host_leaves_in_one_go_and_others_are_not_hurried() {
    let mut world = world(40, |backends, spec| {
        backends[39].hosts = vec![3];
        spec.pool.checks = vec![Check::tcp(ms(60_000))];
    });
    world.run(ms(61_000));
    world.network.black_hole = Some(2);
    while !world.reasons().contains(&Timeout) {
        world.run(ms(10));
    }
    let checks = world.backends()[39].checks;
    world.run(ms(600));
    assert_eq!(world.reasons()[..39], [Timeout; 39]);
    assert!(world.backends()[39].checks <= checks + 1 && world.reasons()[39] == Ok);
}

#[test]
fn a_backend_without_a_route_is_pending_until_resolution_fails() {
    let mut world = world(2, |backends, _| {
        backends[0].announced = false;
        backends[1].routed = false;
    });
    world.run(ms(2500));
    assert_eq!(world.reasons(), [Ok, Pending]);
    world.run(ms(1000));
    assert_eq!(world.reasons(), [Ok, NoRoute]);
    world.network.solicitations = 0;
    world.run(ms(60_000));
    assert!((5..=12).contains(&world.network.solicitations));
}

#[test]
fn a_new_mac_is_followed_when_only_arp_tells_of_it() {
    let mut world = world(2, |backends, _| {
        backends.iter_mut().for_each(|b| b.announced = false)
    });
    world.run(ms(2000));
    for backend in &mut world.network.backends {
        backend.mac.0[3] = 9;
    }
    world.run(ms(3000));
    assert_eq!(world.reasons(), [Ok, Ok]);
    assert!(
        world
            .backends()
            .iter()
            .all(|view| view.mac.is_some_and(|mac| mac.0[3] == 9))
    );
}

#[test]
fn losing_a_neighbour_entry_or_one_vtep_changes_nothing() {
    for send in [SendMode::Port, SendMode::Direct] {
        let mut world = world(1, |backends, spec| {
            (backends[0].hosts, spec.send) = (vec![2, 3], send)
        });
        world.run(ms(2000));
        world.change(0, |backend| backend.announced = false);
        world.change(0, |backend| backend.hosts = vec![3]);
        world.run(ms(6000));
        world.change(0, |backend| backend.hosts = vec![3, 4]);
        world.run(ms(6000));
        assert_eq!(
            (world.reasons(), world.backends()[0].transitions),
            (vec![Ok], 1)
        );

        world.change(0, |backend| backend.hosts = vec![2]);
        assert_eq!(world.reasons(), [PathChanged]);
        world.run(ms(10));
        assert_eq!(world.reasons(), [Ok]);
        world.change(0, |backend| backend.routed = false);
        assert_eq!((world.reasons(), served(&world)), (vec![NoRoute], vec![]));
    }
}

#[test]
fn direct_mode_names_the_vtep_that_drops_frames() {
    let mut world = world(1, |backends, spec| {
        (backends[0].hosts, spec.send) = (vec![2, 3], SendMode::Direct)
    });
    world.run(ms(2000));
    world.network.black_hole = Some(2);
    world.run(ms(5000));
    let view = &world.backends()[0];
    assert_eq!((view.reason, view.transitions), (Ok, 1));
    assert_eq!(view.paths, [(vtep(2), Timeout), (vtep(3), Ok)]);
}

#[test]
fn silence_counts_only_where_the_source_route_has_spread() {
    let mut world = world(3, |backends, _| {
        (backends[1].listener, backends[2].listener) = (Listener::Silent, Listener::Silent);
        backends[2].hosts = vec![3];
    });
    world.advertise(world.now() + ms(6000));
    world.run(ms(5000));
    assert_eq!(world.reasons(), [Ok, Timeout, Pending]);
    world.run(ms(4000));
    assert_eq!(world.reasons(), [Ok, Timeout, Timeout]);
}

#[test]
fn a_route_is_not_taken_as_withdrawn_while_events_are_lost() {
    let mut world = world(1, |_, _| {});
    world.run(ms(100));
    world.health_table.suspect();
    world.change(0, |backend| backend.routed = false);
    assert_eq!(world.reasons(), [Ok]);
    world
        .health_table
        .resynced(&world.network, world.network.now);
    assert_eq!(world.reasons(), [NoRoute]);
}

#[test]
fn each_policy_applies_to_its_own_cause() {
    let cases = [
        (Policy::Reject, vec![]),
        (Policy::All, vec![0, 2, 4]),
        (Policy::Last, vec![0, 2]),
    ];
    for (policy, expected) in cases {
        let mut world = world(6, |backends, spec| {
            backends[4].listener = Listener::Closed;
            spec.pool.when_stale = policy;
        });
        world.run(ms(3000));
        assert_eq!(served(&world), [0, 2]);
        world.prober_frozen_until = world.now() + ms(10_000);
        world.run(ms(5000));
        assert_eq!(
            (world.reasons(), served(&world)),
            (vec![Stale; 6], expected.clone())
        );

        world
            .network
            .backends
            .iter_mut()
            .for_each(|backend| backend.listener = Listener::Closed);
        world.run(ms(8000));
        assert_eq!(
            (world.reasons(), served(&world)),
            (vec![Refused; 6], vec![])
        );
        (
            world.pools[0].pool.when_empty,
            world.pools[0].pool.when_stale,
        ) = (policy, Policy::Reject);
        world.reload();
        assert_eq!(served(&world), expected);
        // With the whole daemon frozen, it is the lease that gives way to when_stale.
        (world.control_frozen_until, world.prober_frozen_until) =
            (world.now() + ms(9000), world.now() + ms(9000));
        world.run(ms(5000));
        assert_eq!(served(&world), [0_usize; 0]);
    }
}

#[test]
fn a_first_check_drops_a_backend_only_on_its_verdict_or_at_max_age() {
    let mut world = world(3, |backends, spec| {
        backends[2].listener = Listener::Closed;
        spec.pool.checks = Vec::new();
    });
    assert_eq!(
        (world.reasons(), served(&world)),
        (vec![Reason::Unmonitored; 3], vec![0, 2])
    );
    world.pools[0].pool.checks = vec![Check::default()];
    world.reload();
    assert_eq!(served(&world), [0, 2]);
    world.run(ms(1000));
    assert_eq!(served(&world), [0]);

    world.prober_frozen_until = world.now() + ms(60_000);
    for port in 81..86 {
        world.pools[0].pool.checks = vec![Check {
            port: Some(port),
            ..Check::default()
        }];
        world.reload();
        assert_eq!((world.reasons()[0], served(&world)), (Pending, vec![0]));
        world.run(ms(1000));
    }
    assert_eq!(served(&world), [0_usize; 0]);
}

#[test]
fn a_much_shorter_interval_does_not_expire_the_old_result() {
    let mut world = world(1, |_, spec| {
        spec.pool.checks = vec![Check::tcp(ms(600_000))]
    });
    world.run(ms(100_000));
    world.pools[0].pool.checks = vec![Check::default()];
    world.reload();
    assert_eq!(served(&world), [0]);
    world.run(ms(10_000));
    assert_eq!(
        (world.reasons(), world.backends()[0].transitions),
        (vec![Ok], 1)
    );
}

#[test]
fn a_reload_that_changes_a_monitor_does_not_put_its_verdict_off() {
    for reload_after in [100, 500, 900, 1300] {
        let mut world = world(4096, |_, _| {});
        world.run(ms(2000));
        for backend in &mut world.network.backends {
            backend.listener = Listener::Closed;
        }
        world.run(ms(reload_after));
        world.pools[0].send = SendMode::Direct;
        world.reload();
        world.run(ms(1500 - reload_after));
        let late = world.reasons().into_iter().filter(|&it| it != Refused);
        assert_eq!(late.count(), 0, "{reload_after}");
    }
}

#[test]
fn a_planned_stop_extends_the_selection_once_and_a_crash_not_at_all() {
    let mut world = world(1, |_, _| {});
    world.run(ms(2000));
    world.prober_frozen_until = world.now() + ms(600_000);
    let lease = |world: &World| {
        world
            .health_table
            .selection("web")
            .expect("a pool")
            .v4
            .lease
            .expect("a lease")
    };
    let before = lease(&world);
    world.restart();
    assert_eq!((lease(&world), served(&world)), (before, vec![0]));

    world.prober_frozen_until = world.now();
    world.run(ms(2000));
    world.prober_frozen_until = world.now() + ms(600_000);
    let stopped = world.now();
    for _ in 0..3 {
        world.health_table.hand_over(Some(ms(30_000)), world.now());
        world.restart();
        world.run(ms(9000));
        assert_eq!(served(&world), [0]);
    }
    world.run((stopped + ms(35_000)).since(world.now()));
    assert_eq!(served(&world), [0_usize; 0]);
}

#[test]
fn results_outlive_the_source_only_until_they_expire() {
    let mut world = world(1, |_, _| {});
    world.run(ms(2000));
    world.prober_frozen_until = world.now() + ms(60_000);
    world.health_table.set_ready(VNI, false, world.now());
    world.run(ms(1000));
    assert_eq!(served(&world), [0]);
    world.run(ms(4000));
    assert_eq!(
        (world.reasons(), served(&world)),
        (vec![Reason::SourceNotReady], vec![])
    );
}

#[test]
fn a_report_of_an_earlier_run_is_void() {
    let mut world = world(1, |_, _| {});
    while world.delivered.is_empty() {
        world.step(world.now() + ms(10));
    }
    // The success is on its way to the health table, and the new run numbers its sessions the same way.
    world.restart();
    world.prober_frozen_until = world.now() + ms(1000);
    world.run(ms(100));
    assert_eq!(world.reasons(), [Pending]);
}

#[test]
fn a_failure_never_brings_back_a_backend_whose_result_has_expired() {
    for stall in (3000..5000).step_by(50) {
        let mut world = world(1, |_, _| {});
        // It stalls between two probes, with every success reported.
        world.run(ms(3500));
        world.network.backends[0].listener = Listener::Silent;
        world.prober_frozen_until = world.now() + ms(stall);
        while world.reasons() == [Ok] {
            world.run(ms(10));
        }
        for _ in 0..300 {
            world.run(ms(10));
            assert_ne!(world.reasons(), [Ok], "after a stall of {stall} ms");
        }
    }
}

#[test]
fn a_restart_leaves_when_empty_in_force_until_a_verdict_or_the_old_lease_ends() {
    for (when_empty, when_stale) in [(Policy::All, Policy::Reject), (Policy::Reject, Policy::All)] {
        let mut world = world(1, |backends, spec| {
            backends[0].listener = Listener::Silent;
            (spec.pool.when_empty, spec.pool.when_stale) = (when_empty, when_stale);
        });
        world.run(ms(10_000));
        let before = served(&world);
        world.restart();
        for _ in 0..1000 {
            assert_eq!(served(&world), before);
            world.run(ms(10));
        }
        world.prober_frozen_until = world.now() + ms(60_000);
        for _ in 0..5 {
            world.restart();
            world.run(ms(1000));
        }
        assert_ne!(served(&world), before);
    }
}

#[test]
fn a_silently_broken_uplink_neither_fails_a_backend_nor_keeps_one_down_and_is_used_once_mended() {
    let mut world = world(8, |backends, spec| {
        backends[4..]
            .iter_mut()
            .for_each(|b| b.listener = Listener::Closed);
        spec.send = SendMode::Direct;
    });
    world.run(ms(3000));
    world.network.broken_nic = Some(3);
    world
        .network
        .backends
        .iter_mut()
        .for_each(|b| b.listener = Listener::Open);
    world.run(ms(5000));
    assert_eq!(world.reasons(), [Ok; 8]);
    assert!(
        world.backends()[..4]
            .iter()
            .all(|view| view.transitions == 1)
    );

    world.network.broken_nic = None;
    world.network.nics_used.clear();
    world.run(ms(10_000));
    assert_eq!(world.network.nics_used.len(), 2);
}

#[test]
fn a_disabled_backend_is_not_probed_and_no_policy_serves_it() {
    let mut world = world(3, |_, spec| {
        spec.pool.when_empty = Policy::All;
        spec.pool.backends[0].enabled = false;
    });
    world.run(ms(3000));
    assert_eq!(
        (world.reasons(), served(&world)),
        (vec![Reason::Disabled, Ok, Ok], vec![2])
    );
    let status = world
        .health_table
        .pool("web", world.now())
        .map(|pool| pool.status);
    assert_eq!(status, Some(evpulse_engine::PoolStatus::Online));

    world.network.backends[2].listener = Listener::Closed;
    world.run(ms(3000));
    assert_eq!((world.reasons()[2], served(&world)), (Refused, vec![2]));
    assert!(world.network.sent.iter().all(|sent| sent.1 != 0));

    world.pools[0].pool.backends[0].enabled = true;
    world.reload();
    world.run(ms(1000));
    assert_eq!(served(&world), [0]);
    world.pools[0].pool.checks = Vec::new();
    world.pools[0].pool.backends[0].enabled = false;
    world.reload();
    assert_eq!(
        (world.health_table.monitor_count(), served(&world)),
        (0, vec![2])
    );
}
