//! How regular probes are put together, to save wake-ups.

use std::collections::BTreeMap;

use evpulse_engine::packet::Flags;
use evpulse_engine::{Check, SendMode, Time};

use crate::network::Listener;
use crate::scripts::world;
use crate::world::ms;

/// The number of SYNs at each instant, once all have settled. Each backend's are an interval apart.
fn batches(send: SendMode, backends: u16, interval_ms: u64, limit: u32) -> Vec<usize> {
    let interval = ms(interval_ms);
    let mut world = world(backends, |_, spec| {
        spec.pool.checks = vec![Check::tcp(interval)];
        spec.send = send;
    });
    world.prober.limit_batches(limit);
    world.run(ms(1000) + 2 * interval);
    // A batch that is due at this very instant has only begun.
    world.run(ms(1) / 2);
    world.network.sent.clear();
    world.run(3 * interval);
    let (mut batches, mut last) = (BTreeMap::<Time, usize>::new(), BTreeMap::new());
    let syns = world.network.sent.iter();
    for &(at, place, _) in syns.filter(|it| it.2.flags == Flags::Syn) {
        *batches.entry(at).or_default() += 1;
        assert!(
            last.insert(place, at)
                .is_none_or(|it| at.since(it) == interval)
        );
    }
    assert_eq!(last.len(), usize::from(backends));
    batches.into_values().collect()
}

#[test]
fn four_thousand_checks_a_second_go_in_ten_batches() {
    let batches = batches(SendMode::Port, 4096, 1000, u32::MAX);
    assert_eq!(batches.len(), 3 * 10);
    assert!(
        batches.iter().all(|it| (300..=512).contains(it)),
        "{batches:?}"
    );
}

#[test]
fn a_direct_batch_fits_in_the_transmit_buffers() {
    for backends in [2000, 4096, 10_000] {
        let batches = batches(SendMode::Direct, backends, 1000, u32::MAX);
        let largest = batches.iter().max();
        assert!((Some(&150)..=Some(&256)).contains(&largest), "{batches:?}");
    }
}

#[test]
fn at_a_higher_rate_batches_are_more_and_no_larger() {
    for (backends, interval_ms) in [(16_000, 1000), (20_000, 200), (4096, 1250)] {
        let batches = batches(SendMode::Port, backends, interval_ms, u32::MAX);
        let largest = batches.iter().max();
        assert!((Some(&150)..=Some(&600)).contains(&largest), "{batches:?}");
    }
}

#[test]
fn a_check_that_outlasts_its_interval_does_not_wait_for_the_next_large_batch() {
    let mut world = world(1000, |backends, spec| {
        backends[0].listener = Listener::Silent;
        // As long as the interval, and the time that sending takes on a real host.
        let timeout = ms(1000) + ms(1) / 10;
        spec.pool.checks = vec![Check {
            timeout,
            ..Check::tcp(ms(1000))
        }];
    });
    world.run(ms(8000));
    world.network.sent.clear();
    world.run(ms(6000));
    let syns = (world.network.sent.iter()).filter(|it| (it.1, it.2.flags) == (0, Flags::Syn));
    let times = Vec::from_iter(syns.map(|it| it.0));
    let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1].since(pair[0])));
    assert!(gaps.len() >= 4, "{gaps:?}");
    assert!(gaps.iter().all(|&gap| gap <= ms(1020)), "{gaps:?}");
}

#[test]
fn batches_are_smaller_where_the_rings_are() {
    for (limit, each_second) in [(256, 20), (128, 50)] {
        let batches = batches(SendMode::Port, 4096, 1000, limit);
        assert_eq!(batches.len(), 3 * each_second);
        assert!(
            batches.iter().all(|&it| it <= limit as usize),
            "{batches:?}"
        );
    }
}
