//! Pools with a list of checks. The second check is a UDP or an ICMP one, since the simulated
//! backends can fail those while their TCP port stays open.

use std::time::Duration;

use evpulse_engine::Reason::{Ok, Pending, Refused, Stale, Timeout};
use evpulse_engine::{Check, CheckKind, SendMode};

use crate::network::{Backend, Listener};
use crate::world::{World, ms, pool};

const HOUR: Duration = Duration::from_secs(3600);

fn fast_tcp() -> Check {
    Check::tcp(ms(100))
}

fn icmp(interval: Duration) -> Check {
    Check::new(CheckKind::Icmp, interval)
}

/// It succeeds after 20 s of silence, which is far beyond the `max_age` of [`fast_tcp`].
fn slow_udp() -> Check {
    Check {
        timeout: ms(20_000),
        ..Check::new(CheckKind::Udp { echo: true }, HOUR)
    }
}

/// Four backends, which have passed these checks.
fn running(checks: &[Check]) -> World {
    let backends: Vec<_> = (0..4)
        .map(|it| Backend::new(it, 2 + it as u8 % 2))
        .collect();
    let mut web = pool(&backends, fast_tcp(), SendMode::Port);
    web.pool.checks = checks.to_vec();
    let mut world = World::new(1, backends, vec![web]);
    // It leaves time for two rounds of `slow_udp`, whose first after a start gives no verdict.
    world.run(ms(45_000));
    assert_eq!(world.reasons(), [Ok; 4]);
    world
}

fn redefine(world: &mut World, checks: &[Check]) {
    world.pools[0].pool.checks = checks.to_vec();
    world.reload();
}

fn served(world: &World) -> usize {
    world.published[0].served(world.now()).len()
}

/// Fails if an output would serve another number of backends at any moment.
fn run_serving(world: &mut World, span: Duration, count: usize) {
    let end = world.now() + span;
    while world.now() < end {
        let published = world.published[0].clone();
        world.step(end);
        assert_eq!(published.served(world.now()).len(), count);
        assert_eq!(served(world), count);
    }
}

/// The reason of the first backend, and the index of the check that has it.
fn verdict(world: &World) -> (evpulse_engine::Reason, usize) {
    let view = &world.backends()[0];
    (view.reason, view.check)
}

#[test]
fn a_backend_is_down_while_either_check_fails() {
    let mut world = running(&[fast_tcp(), icmp(ms(1000))]);
    world.network.backends[0].ignores_echoes = true;
    world.run(ms(4000));
    assert_eq!((verdict(&world), served(&world)), ((Timeout, 1), 3));

    world.network.backends[0].listener = Listener::Closed;
    run_serving(&mut world, ms(1000), 3);
    assert_eq!(verdict(&world), (Refused, 0));

    world.network.backends[0].ignores_echoes = false;
    run_serving(&mut world, ms(5000), 3);
    world.network.backends[0].listener = Listener::Open;
    world.run(ms(500));
    assert_eq!((verdict(&world), served(&world)), ((Ok, 0), 4));
}

#[test]
fn a_fast_check_finds_a_dead_host_beside_a_slow_one() {
    let mut world = running(&[icmp(HOUR), fast_tcp()]);
    world.network.backends[0].listener = Listener::Silent;
    world.run(ms(800));
    assert_eq!((verdict(&world), served(&world)), ((Timeout, 1), 3));
}

#[test]
fn no_lease_lapses_however_the_intervals_differ() {
    let tight = Check {
        max_age: Check::min_max_age(ms(5000), ms(500)),
        ..icmp(ms(5000))
    };
    let lasting = Check {
        max_age: ms(60_000),
        ..fast_tcp()
    };
    for checks in [
        [fast_tcp(), icmp(ms(5000))],
        [icmp(HOUR), fast_tcp()],
        [fast_tcp(), tight.clone()],
        [lasting, tight],
    ] {
        let mut world = running(&checks);
        for _ in 0..60 {
            run_serving(&mut world, ms(1000), 4);
            let selection = &world.published[0];
            assert_eq!([&selection.v4.overdue, &selection.v6.overdue], [&None; 2]);
        }
    }
}

#[test]
fn the_shortest_max_age_ends_the_service_when_either_thread_freezes() {
    for freezes_control in [false, true] {
        let mut world = running(&[icmp(HOUR), fast_tcp()]);
        match freezes_control {
            true => world.control_frozen_until = world.now() + HOUR,
            false => world.prober_frozen_until = world.now() + HOUR,
        }
        world.run(fast_tcp().max_age);
        assert_eq!((verdict(&world), served(&world)), ((Stale, 1), 0));
    }
}

#[test]
fn adding_reordering_and_removing_checks_costs_no_request() {
    let mut world = running(&[fast_tcp()]);
    redefine(&mut world, &[fast_tcp(), slow_udp()]);
    run_serving(&mut world, ms(15_000), 4);
    assert_eq!(verdict(&world), (Pending, 1));
    for checks in [
        &[slow_udp(), fast_tcp()][..],
        &[icmp(ms(1000)), slow_udp()],
        &[fast_tcp()],
    ] {
        redefine(&mut world, checks);
        run_serving(&mut world, ms(10_000), 4);
        assert_eq!(world.reasons(), [Ok; 4]);
        assert_eq!(world.health_table.monitor_count(), 4 * checks.len());
    }
}

#[test]
fn a_restart_costs_no_request_though_one_verdict_takes_longer_than_the_old_lease() {
    let mut world = running(&[fast_tcp(), slow_udp()]);
    world.restart();
    run_serving(&mut world, ms(45_000), 4);
    assert_eq!(world.reasons(), [Ok; 4]);
}

#[test]
fn a_backend_that_awaits_a_slow_check_leaves_when_the_fast_one_fails_or_expires() {
    let mut world = running(&[fast_tcp()]);
    redefine(&mut world, &[slow_udp(), fast_tcp()]);
    world.network.backends[0].listener = Listener::Silent;
    world.run(ms(800));
    assert_eq!((verdict(&world), served(&world)), ((Timeout, 1), 3));
    world.prober_frozen_until = world.now() + HOUR;
    world.run(fast_tcp().max_age);
    assert_eq!(served(&world), 0);
}

#[test]
fn a_new_check_is_awaited_for_its_own_max_age_and_not_for_that_of_another() {
    let mut world = running(&[icmp(ms(1000))]);
    world.prober_frozen_until = world.now() + HOUR;
    redefine(&mut world, &[slow_udp(), fast_tcp()]);
    run_serving(&mut world, ms(4500), 4);
    world.run(ms(500));
    assert_eq!((verdict(&world), served(&world)), ((Pending, 1), 0));
}

#[test]
fn a_new_backend_is_not_served_until_it_has_passed_every_check() {
    let mut world = running(&[fast_tcp(), slow_udp()]);
    let last = world.pools[0].pool.backends.pop().unwrap();
    world.reload();
    world.pools[0].pool.backends.push(last);
    world.reload();
    run_serving(&mut world, ms(19_000), 3);
    world.run(ms(3000));
    assert_eq!(served(&world), 4);
}

#[test]
fn identical_checks_share_a_monitor_across_pools_and_within_a_list() {
    let mut world = running(&[fast_tcp(), icmp(ms(1000)), fast_tcp()]);
    let mut other = world.pools[0].clone();
    (other.pool.name, other.pool.checks) = ("other".into(), vec![icmp(ms(1000))]);
    world.pools.push(other);
    world.reload();
    assert_eq!(world.health_table.monitor_count(), 8);
    assert_eq!(world.published[1].served(world.now()).len(), 4);
    world.pools.remove(0);
    world.reload();
    assert_eq!(world.health_table.monitor_count(), 4);
}
