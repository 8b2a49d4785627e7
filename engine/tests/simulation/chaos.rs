//! Seeded faults, with the invariants checked after every event.

use std::time::Duration;

use evpulse_engine::{Check, SendMode};

use crate::invariants::Invariants;
use crate::network::{Backend, Listener};
use crate::world::{World, ms, pool};

/// The first backends always answer in time; the next fail cleanly; the last lose and delay frames.
const STEADY: usize = 3;
const CLEAN: usize = 7;
const BACKENDS: usize = 9;

fn timing(random: &mut fastrand::Rng, rise: u8, fall: u8) -> Check {
    let interval = ms([100, 250, 500, 1000][random.usize(..4)]);
    let timeout = interval / random.u32(1..=2);
    Check {
        timeout,
        retry: interval / random.u32(1..=5),
        rise,
        fall,
        max_age: Check::min_max_age(interval, timeout) + ms(random.u64(..2000)),
        ..Check::tcp(interval)
    }
}

fn simulate(seed: u64, span: Duration) -> Invariants {
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut backends: Vec<_> = (0..BACKENDS as u16)
        .map(|n| Backend::new(n, random.u8(1..=4)))
        .collect();
    for (place, backend) in backends.iter_mut().enumerate() {
        backend.duplication = 0.2;
        // Half of the runs have backends in other subnets.
        backend.prefix_len = (seed % 2 == 1 && random.bool()).then_some(24);
        (backend.loss, backend.delay) = if place < CLEAN {
            (0.0, ms(40))
        } else {
            (0.3, ms(700))
        };
    }
    let (rise, fall) = (random.u8(1..=3), random.u8(1..=3));
    let send = [SendMode::Port, SendMode::Direct][random.usize(..2)];
    let pools = vec![pool(&backends, timing(&mut random, rise, fall), send)];
    let mut world = World::new(seed, backends, pools);
    let mut invariants = Invariants::new(&world, STEADY);

    let end = world.now() + span;
    while world.now() < end {
        let next = world.now().max(world.control_frozen_until) + ms(random.u64(1..600));
        while world.now() < next {
            world.step(next.min(world.now() + ms(50)));
            invariants.check(&mut world);
        }
        match random.u8(..100) {
            0..12 => disturb_daemon(&mut world, &mut invariants, &mut random),
            _ => disturb_backend(&mut world, &mut invariants, &mut random),
        }
        invariants.check(&mut world);
    }
    invariants
}

fn disturb_backend(world: &mut World, invariants: &mut Invariants, random: &mut fastrand::Rng) {
    let (now, place) = (world.now(), random.usize(..BACKENDS));
    match random.u8(..10) {
        0..2 => {
            let hop = random.u8(1..4);
            world.change(place, |backend| {
                backend.hosts = vec![(backend.hosts[0] - 1 + hop) % 4 + 1]
            });
        }
        2 if place < STEADY && world.network.backends[place].prefix_len.is_some() => return,
        2 => world.change(place, |backend| match &mut backend.prefix_len {
            Some(length) => *length -= 1,
            None => backend.mac.0[3] = backend.mac.0[3].wrapping_add(1),
        }),
        3 if place >= STEADY => world.change(place, |backend| backend.routed ^= true),
        _ if place >= STEADY => {
            let listeners = [
                Listener::Open,
                Listener::Open,
                Listener::Closed,
                Listener::Silent,
            ];
            world.network.backends[place].listener = listeners[random.usize(..4)];
            return invariants.listener_changed(place, now);
        }
        _ => return,
    }
    invariants.path_changed(place, now);
}

fn disturb_daemon(world: &mut World, invariants: &mut Invariants, random: &mut fastrand::Rng) {
    let now = world.now();
    if now < invariants.disturbed_until {
        return;
    }
    let check = world.pools[0].pool.checks[0].clone();
    let mut until = now + ms(random.u64(1..6000));
    match random.u8(..6) {
        0 => world.prober_frozen_until = until,
        1 => (world.prober_frozen_until, world.control_frozen_until) = (until, until),
        // The whole machine stands still, so replies reach it only after it has woken.
        2 => {
            until = until + check.timeout + ms(70);
            (world.prober_frozen_until, world.control_frozen_until) = (until, until);
            for arrival in std::mem::take(&mut world.network.arrivals).into_values() {
                world.network.schedule(until + ms(1), arrival);
            }
        }
        3 => {
            world.overflowing_until = until;
            // The loss is noticed within two seconds, and excuses the probes then in flight.
            until = until + ms(2100) + check.timeout;
        }
        4 => {
            let check = timing(random, check.rise, check.fall);
            world.pools[0].pool.checks = vec![check.clone()];
            world.reload();
            invariants.retimed(&check);
            until = now + ms(10);
        }
        _ => {
            world.restart();
            for place in 0..BACKENDS {
                invariants.path_changed(place, now);
            }
            until = now + ms(10);
        }
    }
    invariants.disturbed_until = until;
}

/// `SEEDS=1000` searches further.
#[test]
fn results_obey_their_invariants_under_faults() {
    let seeds =
        std::env::var("SEEDS").map_or(32, |seeds| seeds.parse().expect("SEEDS is a number"));
    let referees: Vec<_> = (0..seeds).map(|seed| simulate(seed, ms(60_000))).collect();
    let total = |count: fn(&Invariants) -> usize| referees.iter().map(count).sum::<usize>();
    assert!(total(|invariants| invariants.detections) > 1000);
    assert!(total(|invariants| invariants.recoveries) > 1000);
    assert!(total(|invariants| invariants.expiries) > 100);
}

#[test]
fn the_invariants_hold_after_source_ports_have_come_round() {
    assert!(simulate(u64::MAX, ms(300_000)).detections > 0);
}
