//! What other stations say of a backend's address, where no route gives its MAC.

use evpulse_engine::Reason::Ok;
use evpulse_engine::packet::{Discovery, Ends};
use evpulse_engine::{Check, Family, Mac, SendMode};

use crate::network::{Backend, Listener, SOURCE, carried};
use crate::world::{World, ms, pool};

const STRANGER: Mac = Mac([2, 9, 9, 9, 9, 9]);

/// Its pool has the network's second backend, which is IPv6.
fn world() -> World {
    let mut backends = vec![Backend::new(0, 2), Backend::new(1, 2)];
    backends[1].announced = false;
    let spec = pool(&backends[1..], Check::default(), SendMode::Port);
    let mut world = World::new(1, backends, vec![spec]);
    world.run(ms(2000));
    assert_eq!(world.reasons(), [Ok]);
    world
}

/// Has `mac` claim the backend's address, and gives the MAC that the backend has 10 ms later.
fn claim(world: &mut World, mac: Mac, overrides: bool) -> Option<Mac> {
    let ip = world.network.backends[1].address.ip();
    let ends = Ends::new(ip, SOURCE.ip(Family::V6).unwrap()).unwrap();
    let to = SOURCE.mac;
    let frame = Discovery::Advertisement {
        mac,
        ends,
        to,
        overrides,
    }
    .frame();
    world.network.schedule(world.now(), carried(frame, 1));
    world.run(ms(10));
    world.backends()[0].mac
}

#[test]
fn two_claimants_change_a_mac_once_a_second_and_the_one_that_stays_wins() {
    let mut world = world();
    let own = world.network.backends[1].mac;
    let macs = (0..500).map(|turn| claim(&mut world, [STRANGER, own][turn % 2], true));
    let mut macs: Vec<_> = macs.collect();
    macs.dedup();
    assert!((2..=6).contains(&macs.len()), "{} changes", macs.len());

    claim(&mut world, STRANGER, true);
    world.run(ms(3000));
    assert_eq!(
        (world.reasons(), world.backends()[0].mac),
        (vec![Ok], Some(own))
    );
}

#[test]
fn an_advertisement_replaces_a_mac_unasked_only_if_it_overrides() {
    let mut world = world();
    let own = world.network.backends[1].mac;
    assert_eq!(claim(&mut world, STRANGER, false), Some(own));
    assert_eq!(claim(&mut world, STRANGER, true), Some(STRANGER));
}

#[test]
fn of_two_answers_to_a_solicitation_the_first_stands_unless_the_second_overrides() {
    for (owner_answers, wins) in [(true, None), (false, Some(STRANGER))] {
        let mut world = world();
        let (own, asked) = (world.network.backends[1].mac, world.network.solicitations);
        world.network.backends[1].listener = Listener::Silent;
        world.network.backends[1].routed = owner_answers;
        while world.network.solicitations == asked {
            world.run(ms(10));
        }
        world.run(ms(10));
        assert_eq!(claim(&mut world, STRANGER, false), wins.or(Some(own)));
    }
}
