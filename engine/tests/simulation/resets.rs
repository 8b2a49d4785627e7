//! Who sends a probe's RST, and when one goes through the monitor port for conntrack.

use std::collections::BTreeSet;

use evpulse_engine::message::Reject;
use evpulse_engine::packet::Flags;
use evpulse_engine::prober::Egress;
use evpulse_engine::{Mac, Reason, SendMode};

use crate::network::{Conntrack, Listener, VNI, arrival};
use crate::scripts::{sent, world};
use crate::world::{World, ms};

const BACKENDS: u16 = 200;

/// Port mode, on a host whose conntrack has `others` entries and tracks the backends at these places.
fn with_conntrack(others: u64, tracked: impl IntoIterator<Item = usize>) -> World {
    let mut world = world(BACKENDS, |backends, _| {
        backends[1].listener = Listener::Closed;
    });
    world.network.conntrack = Some(Conntrack {
        others,
        tracked: tracked.into_iter().collect(),
        ..Conntrack::default()
    });
    world
}

fn conntrack(world: &mut World) -> &mut Conntrack {
    world.network.conntrack.as_mut().expect("a table")
}

/// The RSTs that go through the monitor port in this many seconds.
fn resets_by_port(world: &mut World, seconds: u64) -> usize {
    world.network.resets.clear();
    world.run(ms(1000 * seconds));
    let resets = world.network.resets.iter();
    resets.filter(|it| it.0 == Egress::Port(VNI)).count()
}

/// The entries that no RST will free.
fn leaked(world: &mut World) -> usize {
    let entries = conntrack(world).entries.clone();
    world.run(ms(500));
    conntrack(world).entries.intersection(&entries).count()
}

#[test]
fn with_an_empty_table_no_rst_goes_through_the_port() {
    let mut world = with_conntrack(0, []);
    assert_eq!(resets_by_port(&mut world, 30), 0);
    assert!(sent(&world, Flags::Rst) > 25 * usize::from(BACKENDS));
}

#[test]
fn beside_the_entries_of_others_only_samples_go_through_the_port() {
    let mut world = with_conntrack(1000, []);
    world.run(ms(5000));
    let resets = resets_by_port(&mut world, 100);
    assert!((1..usize::from(BACKENDS)).contains(&resets), "{resets}");
}

#[test]
fn only_the_backends_that_conntrack_tracks_get_them_and_no_entry_is_left() {
    let mut world = with_conntrack(1000, 0..10);
    world.run(ms(5000));
    let resets = resets_by_port(&mut world, 100);
    assert!((1000..1200).contains(&resets), "{resets}");
    assert_eq!(leaked(&mut world), 0);
}

#[test]
fn entries_that_come_at_the_same_moment_hide_none_of_the_probes() {
    let mut world = with_conntrack(1000, 0..BACKENDS.into());
    conntrack(&mut world).arrivals = 0.02;
    world.run(ms(100_000));
    assert_eq!(leaked(&mut world), 0);
}

#[test]
fn when_the_firewall_begins_to_track_probes_few_entries_are_left_and_then_none() {
    for others in [0, 1000] {
        let mut world = with_conntrack(others, []);
        world.run(ms(10_000));
        conntrack(&mut world).tracked = (0..BACKENDS.into()).collect();
        world.run(ms(30_000));
        let left = leaked(&mut world);
        assert!(left < 2000, "{left}");
        world.run(ms(30_000));
        assert_eq!(leaked(&mut world), left);

        conntrack(&mut world).tracked = BTreeSet::new();
        world.run(ms(2_000_000));
        assert!(resets_by_port(&mut world, 10) < usize::from(BACKENDS));
    }
}

#[test]
fn a_syn_ack_that_the_filter_has_reset_counts_and_draws_no_second_rst() {
    for send in [SendMode::Port, SendMode::Direct] {
        let mut world = world(2, |_, spec| spec.send = send);
        world.network.conntrack = Some(Conntrack::default());
        world.filter_resets = true;
        world.run(ms(5000));
        assert_eq!(world.reasons(), [Reason::Ok; 2]);
        assert_eq!(world.network.resets, []);
        assert_eq!(world.tally.resets_in_xdp, world.tally.nic_replies);
    }
}

#[test]
fn the_conntrack_entry_of_such_a_probe_is_freed_all_the_same() {
    let mut world = with_conntrack(0, 0..BACKENDS.into());
    world.filter_resets = true;
    world.run(ms(10_000));
    assert!(world.tally.resets_in_xdp > 0);
    assert_eq!(leaked(&mut world), 0);
}

#[test]
fn if_that_syn_ack_comes_again_the_prober_sends_an_rst_of_its_own() {
    let mut world = world(1, |_, spec| spec.send = SendMode::Direct);
    world.filter_resets = true;
    world.run(ms(100));
    let (_, place, reply) = world.delivered[0];
    // By then the next probe has gone.
    (world.network).schedule(world.now() + ms(3000), arrival(place, reply, 2));
    world.run(ms(4000));
    assert_eq!(sent(&world, Flags::Rst), 1);
}

#[test]
fn the_prober_checks_what_the_filter_has_reset_as_any_other_reply() {
    let mut world = world(1, |backends, _| backends[0].listener = Listener::Silent);
    world.filter_resets = true;
    world.run(ms(100));
    let good = world.network.sent[0].2.reply(Flags::SynAck, 0);
    let (mut other_mac, mut other_token) = (good, good);
    other_mac.from_mac = Mac([2; 6]);
    other_token.acknowledgement ^= 1;
    for (reply, host) in [(good, 3), (other_mac, 2), (other_token, 2)] {
        (world.network).schedule(world.now(), arrival(0, reply, host));
    }
    world.run(ms(3000));
    let reasons = [Reject::Vtep, Reject::BackendMac, Reject::Acknowledgement];
    assert_eq!(reasons.map(|it| world.tally.rejected[it as usize]), [1; 3]);
    assert_eq!(world.tally.nic_replies, 0);
}
