//! Sources, backends and rate limits, as the filter sees them change.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::Instant;

use evpulse_ebpf::{Counters, DropReason, Error, MAX_BACKENDS, MAX_SOURCES};
use evpulse_engine::ReplyFrom::{Any, Station};
use evpulse_engine::{Family, Mac, Source, Vni};
use libbpf_rs::{MapCore, MapFlags};

use crate::support::frame::{BACKEND_MAC, Reply, SOURCE, UDP_PORT, VNI, backend};
use crate::support::host::add_tenant;
use crate::support::rig::Verdict::{Drop, Pass, Redirect};
use crate::support::rig::{Rig, XDP_REDIRECT, in_every_layout};
use crate::support::{good_reply, wait_until};

/// Adds a tenant that differs from the first only in its VNI and rate, and gives its reply.
fn add_twin(rig: &mut Rig, vni: u32, rate: u32) -> (Vni, Reply) {
    let twin = Vni::new(vni).unwrap();
    rig.filter
        .entries
        .set_source(twin, UDP_PORT, &SOURCE, rate)
        .unwrap();
    rig.filter
        .entries
        .set_backend(twin, backend(Family::V4), &Station(BACKEND_MAC))
        .unwrap();
    (twin, good_reply().with(|reply| reply.vni = vni))
}

/// How many of `count` copies of a reply are redirected.
fn flood(rig: &Rig, reply: &Reply, count: u64) -> u64 {
    let frame = reply.bytes();
    (0..count)
        .filter(|_| rig.runner.run(&frame).0 == XDP_REDIRECT)
        .count() as u64
}

fn numbered_backend(number: u32) -> SocketAddr {
    (
        Ipv4Addr::from_bits(0x0a80_0000 + number),
        backend(Family::V4).port(),
    )
        .into()
}

fn reply_from(number: u32) -> Reply {
    good_reply().with(|reply| reply.inner.from = numbered_backend(number).ip())
}

fn a_flood_uses_up_only_its_own_sources_rate(mut rig: Rig) {
    let (noisy, noise) = add_twin(&mut rig, 1, 1);
    let (quiet, reply) = add_twin(&mut rig, 2, 1);
    let start = Instant::now();
    let redirected = flood(&rig, &noise, 2000);
    assert!(
        (1024..=1024 + start.elapsed().as_secs()).contains(&redirected),
        "{redirected}"
    );
    assert_eq!(flood(&rig, &reply, 1024), 1024);

    let intake = rig.filter.entries.intake();
    assert_eq!(intake.rate_limited(noisy), 2000 - redirected);
    assert_eq!(intake.rate_limited(quiet), 0);
    assert_eq!(
        rig.filter
            .entries
            .source_counters(noisy)
            .unwrap()
            .redirected,
        redirected
    );
    wait_until("a token has been earned", || flood(&rig, &noise, 1) == 1);
}

fn a_source_fills_only_its_share_of_a_ring_between_two_readings(mut rig: Rig) {
    let (noisy, noise) = add_twin(&mut rig, 1, 1_000_000);
    let (_, reply) = add_twin(&mut rig, 2, 1_000_000);
    let intake = rig.filter.entries.intake();
    // The filter keeps 16 bits of the count of readings.
    (0..u16::MAX - 2).for_each(|_| intake.begin_reading(100));
    for reading in 1..=5 {
        intake.begin_reading(100);
        assert_eq!(flood(&rig, &noise, 300), 100);
        assert_eq!(flood(&rig, &reply, 100), 100);
        assert_eq!(intake.rate_limited(noisy), 200 * reading);
    }
}

fn junk_spends_no_tokens(mut rig: Rig) {
    let (_, reply) = add_twin(&mut rig, 1, 1);
    assert_eq!(
        flood(
            &rig,
            &reply.with(|reply| reply.from_mac = Mac([2; 6])),
            2000
        ),
        0
    );
    assert_eq!(flood(&rig, &reply, 1024), 1024);
}

fn only_a_new_rate_refills_the_bucket_and_it_holds_a_seconds_worth(mut rig: Rig) {
    let (vni, reply) = add_twin(&mut rig, 1, 1);
    flood(&rig, &reply, 1024);
    rig.filter
        .entries
        .set_source(vni, UDP_PORT, &SOURCE, 1)
        .unwrap();
    assert!(flood(&rig, &reply, 500) < 500);
    rig.filter
        .entries
        .set_source(vni, UDP_PORT, &SOURCE, 3000)
        .unwrap();
    assert_eq!(flood(&rig, &reply, 3000), 3000);
}

fn a_changed_source_keeps_its_backends_and_lets_go_of_its_old_identity(mut rig: Rig) {
    let mac = Mac([2, 0, 0, 0, 9, 9]);
    rig.filter
        .entries
        .set_source(VNI, 8472, &Source { mac, ..SOURCE }, 1)
        .unwrap();
    rig.expect(&good_reply(), Pass);
    rig.expect(
        &good_reply().with(|reply| (reply.to_mac, reply.udp_port) = (mac, 8472)),
        Redirect,
    );
}

fn a_backend_can_move_and_leave(mut rig: Rig) {
    let (address, mac) = (backend(Family::V4), Mac([2; 6]));
    let moved = good_reply().with(|reply| reply.from_mac = mac);
    rig.filter
        .entries
        .set_backend(VNI, address, &Station(mac))
        .unwrap();
    rig.expect(&good_reply(), Drop(DropReason::BackendMac));
    rig.expect(&moved, Redirect);
    for _ in 0..2 {
        rig.filter.entries.remove_backend(VNI, address).unwrap();
        rig.expect(&moved, Drop(DropReason::UnknownBackend));
    }
}

fn a_backend_that_may_reply_from_any_mac_is_held_to_all_else(mut rig: Rig) {
    let from_elsewhere = |family| Reply::new(family, family).with(|it| it.from_mac = Mac([2; 6]));
    for family in Family::BOTH {
        let reply = from_elsewhere(family);
        rig.expect(&reply, Drop(DropReason::BackendMac));
        let entries = &mut rig.filter.entries;
        entries.set_backend(VNI, backend(family), &Any).unwrap();
        rig.expect(&reply, Redirect);
        rig.expect(&Reply::new(family, family), Redirect);
        rig.expect(
            &reply.with(|it| it.from_port += 1),
            Drop(DropReason::UnknownBackend),
        );
        rig.expect(
            &reply.with(|it| it.checksum = Some(1)),
            Drop(DropReason::TcpChecksum),
        );
    }
}

fn a_removed_source_takes_its_backends_and_no_one_elses(mut rig: Rig) {
    let (_, twin_reply) = add_twin(&mut rig, 1, 1);
    rig.expect(&good_reply(), Redirect);
    rig.expect(&reply_from(0), Drop(DropReason::UnknownBackend));
    let totals = rig.filter.entries.counters();

    rig.filter.entries.remove_source(VNI).unwrap();
    assert_eq!(rig.filter.entries.counters(), totals);
    rig.expect(&good_reply(), Pass);
    rig.expect(&twin_reply, Redirect);
    let orphan = rig
        .filter
        .entries
        .set_backend(VNI, numbered_backend(0), &Station(BACKEND_MAC));
    assert!(matches!(orphan, Err(Error::NoSource(VNI))));

    rig.filter
        .entries
        .set_source(VNI, UDP_PORT, &SOURCE, 1)
        .unwrap();
    assert_eq!(
        rig.filter.entries.source_counters(VNI),
        Some(Counters::default())
    );
    assert_eq!(rig.filter.entries.last_rejected(VNI), None);
    rig.expect(&good_reply(), Drop(DropReason::UnknownBackend));
}

fn the_backend_table_grows_without_losing_a_reply_or_an_entry(mut rig: Rig) {
    const COUNT: u32 = 6000;
    let frame = good_reply().bytes();
    thread::scope(|scope| {
        let growing = scope.spawn(|| {
            for number in 0..COUNT {
                rig.filter
                    .entries
                    .set_backend(VNI, numbered_backend(number), &Station(BACKEND_MAC))
                    .unwrap();
            }
            rig.filter.entries.reserve(50_000).unwrap();
        });
        while !growing.is_finished() {
            assert_eq!(rig.runner.run(&frame).0, XDP_REDIRECT);
        }
    });
    let known = |rig: &Rig| {
        (0..COUNT)
            .map(|number| flood(rig, &reply_from(number), 1))
            .sum::<u64>()
    };
    assert_eq!(known(&rig), u64::from(COUNT));

    rig.filter.entries.remove_source(VNI).unwrap();
    add_tenant(&mut rig.filter);
    assert_eq!(known(&rig), 0);
}

fn each_of_many_backends_can_move_and_leave_by_itself(mut rig: Rig) {
    // Enough that some find their bucket full, and that it has room again when they move.
    const COUNT: u32 = 2400;
    let numbered = |number: u32| match number % 2 {
        0 => (numbered_backend(number), reply_from(number)),
        _ => {
            let ip = Ipv6Addr::from_bits(0xfd << 120 | u128::from(number) << (number / 2 % 4 * 32));
            let reply = Reply::new(Family::V6, Family::V6).with(|it| it.inner.from = ip.into());
            ((ip, reply.from_port).into(), reply)
        }
    };
    let backends = Vec::from_iter((0..COUNT).map(numbered));
    let entries = &mut rig.filter.entries;
    for &(address, _) in &backends {
        (entries.set_backend(VNI, address, &Station(BACKEND_MAC))).unwrap();
    }
    for &[(leaving, _), (moving, _), _] in backends.as_chunks().0 {
        entries.remove_backend(VNI, leaving).unwrap();
        (entries.set_backend(VNI, moving, &Station(Mac([2; 6])))).unwrap();
    }
    let verdicts = [
        Drop(DropReason::UnknownBackend),
        Drop(DropReason::BackendMac),
        Redirect,
    ];
    for ((address, reply), verdict) in backends.iter().zip(verdicts.into_iter().cycle()) {
        rig.expect(reply, verdict);
        rig.filter.entries.remove_backend(VNI, *address).unwrap();
        rig.expect(reply, Drop(DropReason::UnknownBackend));
    }
}

fn the_limits_can_be_reached_and_are_named_when_passed(mut rig: Rig) {
    let twins: Vec<_> = (1..MAX_SOURCES as u32)
        .map(|n| add_twin(&mut rig, n * 4096, 1))
        .collect();
    let one_more = rig
        .filter
        .entries
        .set_source(Vni::new(1).unwrap(), UDP_PORT, &SOURCE, 1);
    assert_eq!(
        one_more.unwrap_err().to_string(),
        "at most 4096 sources are supported"
    );
    let too_many = rig.filter.entries.reserve(MAX_BACKENDS + 1);
    assert_eq!(
        too_many.unwrap_err().to_string(),
        "at most 1048576 backends are supported"
    );

    for (vni, reply) in &twins {
        assert_eq!(flood(&rig, reply, 1), 1);
        assert_eq!(
            rig.filter.entries.source_counters(*vni).unwrap().redirected,
            1
        );
    }
    // The last to come has the least choice of index.
    let (last, reply) = twins.last().unwrap();
    let dropped = 2000 - flood(&rig, reply, 2000);
    assert_eq!(rig.filter.entries.intake().rate_limited(*last), dropped);
}

fn counters_carry_beyond_32_bits(mut rig: Rig) {
    let (vni, reply) = add_twin(&mut rig, 1, 1);
    // A source's state starts with its drop counts, and then its count of valid replies.
    let counts = [u64::from(u32::MAX).to_ne_bytes(); DropReason::ALL.len() + 1].concat();
    let states = rig.object.maps().find(|map| map.name() == "states");
    let states = states.unwrap();
    for index in states.keys() {
        let mut state = states.lookup(&index, MapFlags::ANY).unwrap().unwrap();
        state[..counts.len()].copy_from_slice(&counts);
        states.update(&index, &state, MapFlags::ANY).unwrap();
    }

    let redirected = flood(&rig, &reply, 5000);
    let counters = rig.filter.entries.source_counters(vni).unwrap();
    assert_eq!(counters.redirected, u64::from(u32::MAX) + redirected);
    let limited = rig.filter.entries.intake().rate_limited(vni);
    assert_eq!(limited, u64::from(u32::MAX) + 5000 - redirected);
    assert!(counters.redirected > 1 << 32 && limited > 1 << 32);
}

in_every_layout!(
    a_flood_uses_up_only_its_own_sources_rate,
    a_source_fills_only_its_share_of_a_ring_between_two_readings,
    junk_spends_no_tokens,
    only_a_new_rate_refills_the_bucket_and_it_holds_a_seconds_worth,
    a_changed_source_keeps_its_backends_and_lets_go_of_its_old_identity,
    a_backend_can_move_and_leave,
    a_backend_that_may_reply_from_any_mac_is_held_to_all_else,
    a_removed_source_takes_its_backends_and_no_one_elses,
    the_backend_table_grows_without_losing_a_reply_or_an_entry,
    each_of_many_backends_can_move_and_leave_by_itself,
    the_limits_can_be_reached_and_are_named_when_passed,
    counters_carry_beyond_32_bits,
);
