//! A VTEP that falls silent and answers again.

use evpulse_engine::Reason::{Ok, Refused, Timeout};
use evpulse_engine::packet::Flags;
use evpulse_engine::{Check, CheckKind, SendMode};

use crate::network::Listener;
use crate::scripts::{sent, world};
use crate::world::{World, ms};

/// Healthy backends behind one VTEP, with checks 10 s apart.
fn slowly_checked(count: u16, kind: CheckKind, send: SendMode) -> World {
    let mut world = world(count, |_, spec| {
        let check = Check::tcp(ms(10_000));
        (spec.pool.checks, spec.send) = (vec![Check { kind, ..check }], send);
    });
    world.run(ms(25_000));
    assert!(world.reasons().iter().all(|&it| it == Ok));
    world
}

fn set_all(world: &mut World, listener: Listener) {
    (world.network.backends.iter_mut()).for_each(|it| it.listener = listener);
}

fn run_until_one_times_out(world: &mut World) {
    while !world.reasons().contains(&Timeout) {
        world.run(ms(10));
    }
}

#[test]
fn backends_that_left_with_their_vtep_return_with_it() {
    let udp = CheckKind::Udp { echo: true };
    let cases = [
        (CheckKind::Tcp, SendMode::Port, 1500),
        (CheckKind::Tcp, SendMode::Direct, 1500),
        (CheckKind::Icmp, SendMode::Port, 1500),
        // Each of its successes takes a whole timeout.
        (udp, SendMode::Direct, 3000),
    ];
    for (kind, send, bound) in cases {
        for count in [1, 2, 40] {
            for silent_for in (0..1500).step_by(100) {
                let mut world = slowly_checked(count, kind.clone(), send);
                set_all(&mut world, Listener::Silent);
                run_until_one_times_out(&mut world);
                world.run(ms(silent_for));
                set_all(&mut world, Listener::Open);
                world.run(ms(bound));
                let case = format!("{kind:?}, {send:?}, {count} backends, {silent_for} ms");
                assert!(world.reasons().iter().all(|&it| it == Ok), "{case}");
            }
        }
    }
}

#[test]
fn a_second_outage_during_the_return_ends_as_promptly() {
    for back_for in (100..1000).step_by(50) {
        let mut world = slowly_checked(2, CheckKind::Tcp, SendMode::Port);
        set_all(&mut world, Listener::Silent);
        run_until_one_times_out(&mut world);
        for (listener, span) in [
            (Listener::Open, back_for),
            (Listener::Silent, 2000),
            (Listener::Open, 2000),
        ] {
            set_all(&mut world, listener);
            world.run(ms(span));
        }
        assert_eq!(world.reasons(), [Ok; 2], "{back_for} ms");
    }
}

#[test]
fn a_vtep_that_stays_silent_costs_few_further_probes() {
    let mut world = slowly_checked(100, CheckKind::Tcp, SendMode::Port);
    world.network.black_hole = Some(2);
    run_until_one_times_out(&mut world);
    world.run(ms(1000));
    for further in [40, 0] {
        world.network.sent.clear();
        world.run(ms(60_000));
        let syns = sent(&world, Flags::Syn);
        assert!((600..=600 + further).contains(&syns), "{syns}");
    }
}

#[test]
fn a_backend_that_failed_alone_rises_at_its_interval() {
    for (listener, reason) in [(Listener::Silent, Timeout), (Listener::Closed, Refused)] {
        let mut world = slowly_checked(8, CheckKind::Tcp, SendMode::Port);
        world.network.backends[0].listener = listener;
        while world.reasons()[0] == Ok {
            world.run(ms(10));
        }
        world.network.backends[0].listener = Listener::Open;
        world.run(ms(9900));
        assert_eq!(world.reasons()[0], reason);
    }
}

#[test]
fn a_backend_that_timed_out_before_its_route_went_returns_with_the_route() {
    let mut world = slowly_checked(1, CheckKind::Tcp, SendMode::Port);
    world.network.black_hole = Some(2);
    run_until_one_times_out(&mut world);
    world.change(0, |backend| backend.routed = false);
    world.run(ms(60_000));
    world.network.black_hole = None;
    world.change(0, |backend| backend.routed = true);
    world.run(ms(300));
    assert_eq!(world.reasons(), [Ok]);
}
