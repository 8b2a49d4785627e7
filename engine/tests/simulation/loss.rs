//! Loss in the fabric: what it costs a healthy backend, and how it is shown.

use evpulse_engine::Reason::{Ok, Timeout};
use evpulse_engine::packet::Flags;
use evpulse_engine::{Check, CheckKind, SendMode};

use crate::invariants::detection_bound;
use crate::network::Listener;
use crate::scripts::{sent, world};
use crate::world::{World, ms};

/// The chance that a probe or its reply is lost, with 5% lost each way.
const LOSS: f32 = 1.0 - 0.95 * 0.95;
const KINDS: [CheckKind; 3] = [
    CheckKind::Tcp,
    CheckKind::Icmp,
    CheckKind::Udp { echo: true },
];

fn world_of(count: u16, kind: CheckKind, send: SendMode) -> World {
    world(count, |_, spec| {
        let check = Check::default();
        (spec.pool.checks, spec.send) = (vec![Check { kind, ..check }], send);
    })
}

/// Runs that many healthy backends for an hour, and fails if they go down 0.1 times each, or more.
fn survives_an_hour_of_loss(count: u16, kind: CheckKind, send: SendMode) {
    let mut world = world_of(count, kind.clone(), send);
    world.run(ms(5000));
    (world.network.backends.iter_mut()).for_each(|it| it.loss = LOSS);
    let mut shown = Vec::new();
    for _ in 0..60 {
        world.run(ms(60_000));
        world.network.sent.clear();
        world.network.resets.clear();
        world.delivered.clear();
        shown.extend(world.backends().iter().filter_map(|it| it.loss));
    }
    let downs: u32 = world.backends().iter().map(|it| it.transitions / 2).sum();
    let shown = shown.iter().sum::<f64>() / shown.len() as f64;
    println!("{kind:?}, {send:?}: {downs} downs in {count} backend hours; loss {shown:.4}");
    assert!(f64::from(downs) < 0.1 * f64::from(count));
    assert!((shown - f64::from(LOSS)).abs() < 0.01);
}

#[test]
fn five_percent_loss_each_way_takes_no_tcp_backend_down() {
    survives_an_hour_of_loss(30, CheckKind::Tcp, SendMode::Port);
    survives_an_hour_of_loss(10, CheckKind::Tcp, SendMode::Direct);
}

#[test]
fn five_percent_loss_each_way_takes_no_udp_or_icmp_backend_down() {
    survives_an_hour_of_loss(10, CheckKind::Icmp, SendMode::Port);
    survives_an_hour_of_loss(10, CheckKind::Udp { echo: true }, SendMode::Direct);
}

#[test]
fn the_second_send_delays_no_verdict() {
    for kind in KINDS {
        for phase in (0..1000).step_by(50) {
            let mut world = world_of(2, kind.clone(), SendMode::Port);
            world.run(ms(5000 + phase));
            (world.network.backends.iter_mut()).for_each(|it| it.listener = Listener::Silent);
            world.run(detection_bound(&Check::default()));
            assert_eq!(world.reasons(), [Timeout; 2], "{kind:?} after {phase} ms");
            assert_eq!(world.tally.resends, 6);
        }
    }
}

#[test]
fn a_backend_that_is_down_is_sent_each_probe_once() {
    let mut world = world(1, |backends, _| backends[0].listener = Listener::Silent);
    world.run(ms(10_000));
    world.network.sent.clear();
    world.run(ms(10_000));
    assert_eq!(sent(&world, Flags::Syn), 10);
    assert_eq!(world.backends()[0].loss, Some(1.0));
}

#[test]
fn a_slow_backend_is_asked_twice_and_shows_no_loss() {
    let mut world = world(2, |backends, _| {
        backends.iter_mut().for_each(|it| it.delay = ms(450));
    });
    world.run(ms(100_000));
    assert!(world.tally.resends > 20);
    for view in world.backends() {
        assert_eq!((view.reason, view.loss), (Ok, Some(0.0)));
    }
}

#[test]
fn the_second_send_takes_the_other_uplink() {
    let mut world = world(8, |_, spec| spec.send = SendMode::Direct);
    world.run(ms(3000));
    world.network.broken_nic = Some(3);
    world.run(ms(30_000));
    assert!(world.tally.resends > 0);
    assert_eq!(world.tally.timeouts, 0);
}
