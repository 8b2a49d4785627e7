//! Asking for backends that no route gives, while thousands of others are absent.

use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use evpulse_engine::Reason::{self, NoRoute, Ok, Pending};
use evpulse_engine::health_table::PoolSpec;
use evpulse_engine::message::TenantSettings;
use evpulse_engine::packet::{Discovery, Ends};
use evpulse_engine::{Check, Mac, Pool, SendMode, Time, Vni, Vteps};

use crate::network::{Backend, Listener, VNI, carried, vtep};
use crate::world::{World, ms, pool, tenant_settings};

/// One of each family.
const PAIR: Range<u16> = 0..2;
/// The network has no backend with these numbers.
const ABSENT: Range<u16> = 100..10_100;
const MINUTE: Duration = Duration::from_secs(60);

/// Its pool has the first two backends, which are absent. Only ARP and ND find its four backends.
fn world() -> World {
    let backend = |number| Backend {
        announced: false,
        routed: !PAIR.contains(&number),
        ..Backend::new(number, 2)
    };
    let backends = Vec::from_iter((0..4).map(backend));
    let spec = pool(&backends[..2], Check::default(), SendMode::Port);
    World::new(1, backends, vec![spec])
}

fn add_pool(world: &mut World, name: &str, vni: Vni, numbers: Range<u16>) {
    let addresses = numbers.map(|number| Backend::new(number, 2).address);
    let pool = Pool {
        checks: vec![Check::tcp(MINUTE)],
        ..Pool::new(name.into(), vni.to_string().as_str().into(), addresses)
    };
    let spec = PoolSpec {
        pool: pool.into(),
        vni,
        send: SendMode::Port,
        drained: Default::default(),
    };
    let now = world.now();
    world.health_table.set_ready(vni, true, now);
    world.health_table.put_pool(spec, None, &world.network, now);
    world.settle();
}

fn reasons(world: &World, pool: &str) -> Vec<Reason> {
    let view = world.health_table.pool(pool, world.now()).expect("a pool");
    view.backends.iter().map(|it| it.reason).collect()
}

/// The pair answers again, and nothing tells of that.
fn bring_back(world: &mut World) {
    for number in PAIR {
        world.network.backends[usize::from(number)].routed = true;
    }
}

fn solicitations_in(world: &mut World, span: Duration) -> usize {
    world.network.solicitations = 0;
    world.run(span);
    world.network.solicitations
}

#[test]
fn a_new_backend_does_not_wait_for_the_absent_of_any_tenant() {
    for vni in [VNI, Vni::new(10200).unwrap()] {
        for absent_for in [ms(500), ms(70_000)] {
            let mut world = world();
            add_pool(&mut world, "absent", vni, ABSENT);
            world.run(absent_for);
            add_pool(&mut world, "new", VNI, 2..4);
            world.run(ms(100));
            assert_eq!(reasons(&world, "new"), [Ok; 2], "{vni}, {absent_for:?}");
        }
    }
}

#[test]
fn a_new_backend_does_not_wait_for_many_pools_that_were_added_one_by_one() {
    let mut world = world();
    for first in ABSENT.step_by(10) {
        add_pool(&mut world, &first.to_string(), VNI, first..first + 10);
        world.run(ms(1));
    }
    add_pool(&mut world, "new", VNI, 2..4);
    world.run(ms(100));
    assert_eq!(reasons(&world, "new"), [Ok; 2]);
}

#[test]
fn a_backend_that_was_just_lost_keeps_its_timing_beside_older_and_newer_absent_ones() {
    let mut world = world();
    bring_back(&mut world);
    add_pool(&mut world, "older", VNI, ABSENT);
    world.run(ms(5000));
    assert_eq!(world.reasons(), [Ok; 2]);
    for number in PAIR {
        world.change(number.into(), |it| (it.routed, it.mac.0[3]) = (false, 9));
    }
    world.run(ms(100));
    add_pool(&mut world, "newer", VNI, 20_000..30_000);
    world.run(ms(900));
    bring_back(&mut world);
    world.run(ms(700));
    assert_eq!(world.reasons(), [Ok; 2]);
}

#[test]
fn two_tenants_with_a_backlog_get_half_of_the_rate_each() {
    let mut world = world();
    add_pool(&mut world, "red", Vni::new(10200).unwrap(), ABSENT);
    world.run(ms(1000));
    add_pool(&mut world, "blue", VNI, ABSENT);
    // The prober has only the tenant of `VNI`, so the network sees only that one's.
    let count = solicitations_in(&mut world, ms(4000));
    assert!((1980..=2020).contains(&count), "{count}");
}

#[test]
fn the_long_absent_are_asked_for_once_a_minute_and_found_within_that() {
    let mut world = world();
    world.run(10 * MINUTE);
    assert_eq!(solicitations_in(&mut world, 10 * MINUTE), 10 * PAIR.len());
    bring_back(&mut world);
    world.run(MINUTE + ms(100));
    assert_eq!(world.reasons(), [Ok; 2]);
}

#[test]
fn the_long_absent_get_a_quarter_of_the_rate_and_each_has_its_turn() {
    let mut world = world();
    add_pool(&mut world, "absent", VNI, ABSENT);
    world.run(2 * MINUTE);
    let count = solicitations_in(&mut world, ms(10_000));
    assert!((2450..=2550).contains(&count), "{count}");

    // Another tenant's new backends take nothing from that quarter.
    add_pool(&mut world, "red", Vni::new(10200).unwrap(), ABSENT);
    bring_back(&mut world);
    world.run(ms(41_000));
    assert_eq!(world.reasons(), [Ok; 2]);
}

#[test]
fn a_long_absent_backend_is_found_at_once_when_anything_tells_of_it() {
    type Says = fn(Mac, IpAddr) -> Option<Discovery>;
    let signs: [(&str, Says); 4] = [
        ("a route", |_, _| None),
        ("an announcement", |mac, ip| {
            Some(Discovery::answer(mac, Ends::new(ip, ip)?, Mac::BROADCAST))
        }),
        ("a question for another address", |mac, ip| {
            let other = Backend::new(2 + u16::from(ip.is_ipv6()), 2).address.ip();
            let ends = Ends::new(ip, other)?;
            Some(Discovery::Solicitation { mac, ends })
        }),
        ("a probe for its own address", |mac, ip| {
            let nobody = if ip.is_ipv4() { "0.0.0.0" } else { "::" };
            let ends = Ends::new(nobody.parse().ok()?, ip)?;
            Some(Discovery::Solicitation { mac, ends })
        }),
    ];
    for (sign, says) in signs {
        let mut world = world();
        world.run(20 * MINUTE);
        // The next solicitations are then a minute away.
        while solicitations_in(&mut world, ms(100)) == 0 {}
        assert_eq!(world.reasons(), [NoRoute; 2]);
        bring_back(&mut world);
        for place in PAIR.map(usize::from) {
            let backend = &world.network.backends[place];
            match says(backend.mac, backend.address.ip()) {
                Some(message) => (world.network).schedule(world.now(), carried(message.frame(), 1)),
                None => world.change(place, |it| it.announced = true),
            }
        }
        world.run(ms(100));
        assert_eq!(world.reasons(), [Ok; 2], "after {sign}");
    }
}

#[test]
fn a_long_absent_backend_is_asked_for_at_once_when_it_gets_another_check() {
    let mut world = world();
    world.run(20 * MINUTE);
    while solicitations_in(&mut world, ms(100)) == 0 {}
    bring_back(&mut world);
    add_pool(&mut world, "new", VNI, PAIR);
    world.run(ms(100));
    assert_eq!(reasons(&world, "new"), [Ok; 2]);
}

#[test]
fn solicitations_that_were_never_sent_make_no_backend_no_route() {
    let mut world = world();
    world.prober_frozen_until = world.now() + ms(10_000);
    world.run(ms(10_100));
    assert_eq!(world.reasons(), [Pending; 2]);
    world.run(ms(25_000));
    assert_eq!(world.reasons(), [NoRoute; 2]);
}

#[test]
fn checks_that_go_on_timing_out_do_not_ask_each_time() {
    let mut world = world();
    bring_back(&mut world);
    world.run(ms(1000));
    for backend in &mut world.network.backends {
        backend.listener = Listener::Silent;
    }
    world.run(ms(20_000));
    assert!((4..=8).contains(&solicitations_in(&mut world, ms(20_000))));
}

#[test]
fn a_question_counts_although_one_vtep_cannot_be_sent_to() {
    let mut world = world();
    let flood = Vteps::from_iter([vtep(2), vtep(3)]);
    world.set_tenant(TenantSettings {
        peers: Some(flood.clone()),
        flood,
        ..tenant_settings(SendMode::Direct, Time::ZERO)
    });
    world.network.unroutable = Some(3);
    world.run(ms(4000));
    assert_eq!(world.reasons(), [NoRoute; 2]);
}
