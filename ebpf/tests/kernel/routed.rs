//! Replies that come through an L3VNI, and the other traffic that comes to the same router MAC.

use std::net::IpAddr;

use evpulse_ebpf::{DropReason, LONG_FRAME, MAX_FRAME};
use evpulse_engine::packet::{Discovery, Ends, Form, Message};
use evpulse_engine::{Family, L3vni, Mac, PROBE_PORTS, ReplyFrom, Source, Vni};
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use crate::support::frame::{
    BACKEND_MAC, L3VNI, REMOTE_ROUTER, Reply, SOURCE, UDP_PORT, VNI, routed_backend,
};
use crate::support::host::{LONG, add_routing, routers};
use crate::support::rig::Verdict::{Drop, Pass, Redirect};
use crate::support::rig::{Rig, in_every_layout};
use crate::verdicts::{self, inner_offset, near_misses};

const SECOND_VNI: Vni = match Vni::new(10200) {
    Ok(vni) => vni,
    Err(_) => unreachable!(),
};

/// Runs `test` on a valid routed reply, in every pairing of families.
fn in_every_pairing(mut rig: Rig, mut test: impl FnMut(&mut Rig, Reply)) {
    add_routing(&mut rig.filter);
    verdicts::in_every_pairing(rig, |rig, bridged| test(rig, bridged.as_routed()));
}

fn set_backend(rig: &mut Rig, vni: Vni, reply: &Reply, from: &ReplyFrom) {
    let backend = (reply.inner.from, reply.from_port).into();
    rig.filter.entries.set_backend(vni, backend, from).unwrap();
}

fn router(number: u16) -> Mac {
    let [high, low] = number.to_be_bytes();
    Mac([2, 0x52, 0x53, 0, high, low])
}

fn second_source() -> Source {
    Source {
        mac: Mac([2, 0x65, 0x76, 0, 0, 2]),
        ipv4: "10.3.0.250".parse().ok(),
        ipv6: "fd00:3::250".parse().ok(),
    }
}

/// Adds a second tenant in the first one's L3VNI.
fn add_second_tenant(rig: &mut Rig, source: &Source) -> evpulse_ebpf::Result<()> {
    let entries = &mut rig.filter.entries;
    entries.set_source(SECOND_VNI, UDP_PORT, source, u32::MAX)?;
    entries.set_routed(SECOND_VNI, Some(L3VNI))
}

/// The first value of one of the filter's maps.
fn first_value(rig: &Rig, name: &str) -> Vec<u8> {
    let map = rig.object.maps().find(|map| map.name() == name).unwrap();
    map.lookup(&[0; 4], MapFlags::ANY).unwrap().unwrap()
}

/// How many members all the sets of router MACs have.
fn members_of_router_sets(rig: &Rig) -> usize {
    let id = u32::from_ne_bytes(first_value(rig, "router_sets").try_into().unwrap());
    MapHandle::from_map_id(id).unwrap().keys().count()
}

fn bits_in_bitmaps(rig: &Rig) -> u32 {
    const OFFSET: usize = 24;
    let globals = first_value(rig, "globals");
    globals[OFFSET..].iter().map(|it| it.count_ones()).sum()
}

fn a_routed_reply_with_one_wrong_field_is_dropped_for_that_reason(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        rig.expect(&good, Redirect);
        if good.outer.to.is_ipv4() {
            // The longest options put the destination beyond the headers that the filter copies.
            rig.expect(&good.with(|it| it.outer.extensions = vec![0; 5]), Redirect);
        }
        for byte in 0..6 {
            let wrong = good.with(|it| it.from_mac.0[byte] ^= 4);
            rig.expect(&wrong, Drop(DropReason::BackendMac));
        }
        let rejected = rig.filter.entries.last_rejected(VNI).unwrap();
        assert_eq!(rejected.backend, routed_backend(Family::of(good.inner.to)));
        for ip in near_misses(good.inner.from) {
            let wrong = good.with(|it| it.inner.from = ip);
            rig.expect(&wrong, Drop(DropReason::UnknownBackend));
        }
        for (wrong, reason) in [
            (
                good.with(|it| it.from_port += 1),
                DropReason::UnknownBackend,
            ),
            (
                good.with(|it| it.to_port = PROBE_PORTS.start() - 1),
                DropReason::SourcePort,
            ),
            (good.as_data_segment(), DropReason::TcpFlags),
            (
                good.with(|it| it.checksum = Some(1)),
                DropReason::TcpChecksum,
            ),
            (
                good.with(|it| it.inner.fragment = Some(0)),
                DropReason::Fragment,
            ),
            (good.of_len(MAX_FRAME + 1), DropReason::Oversized),
        ] {
            rig.expect(&wrong, Drop(reason));
        }
        if good.inner.to.is_ipv4() {
            let mut frame = good.bytes();
            frame[inner_offset(&good) + 10] ^= 1;
            assert_eq!(rig.verdict_on(&frame), Drop(DropReason::IpChecksum));
        }
    });
}

fn a_routed_reply_cut_at_any_length_passes_until_it_shows_its_destination(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let frame = good.bytes();
        let tcp = frame.len() - good.segment().len();
        for len in 14..frame.len() {
            let verdict = match len < tcp {
                true => Pass,
                false => Drop(DropReason::Malformed),
            };
            assert_eq!(rig.verdict_on(&frame[..len]), verdict, "{len} bytes");
        }
    });
}

fn other_routed_traffic_passes_uncounted(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let changes: [fn(&mut Reply); 6] = [
            |it| it.vni += 1,
            |it| it.vni += 1 << 16,
            |it| it.vni = VNI.get(),
            |it| it.udp_port = UDP_PORT,
            |it| it.to_mac = SOURCE.mac,
            |it| it.inner.protocol = 47,
        ];
        let mut others = Vec::from(changes.map(|change| good.with(change)));
        others.extend((0..6).map(|byte| good.with(|it| it.to_mac.0[byte] ^= 4)));
        others.extend(near_misses(good.inner.to).map(|ip| good.with(|it| it.inner.to = ip)));
        for other in others {
            rig.expect(&other, Pass);
            // For a source, these would be dropped.
            rig.expect(&other.as_data_segment().of_len(1500), Pass);
            rig.expect(&other.with(|it| it.inner.fragment = Some(0)), Pass);
        }
        let mut arp = good.bytes();
        arp[inner_offset(&good) - 2..][..2].copy_from_slice(&[0x08, 0x06]);
        assert_eq!(rig.verdict_on(&arp), Pass);
        assert_eq!(rig.filter.entries.intake().unbound(), 0);
    });
}

fn the_table_decides_when_the_bitmaps_let_everything_through(mut rig: Rig) {
    add_routing(&mut rig.filter);
    let mut globals = first_value(&rig, "globals");
    globals[24..].fill(0xff);
    let map = rig.object.maps().find(|map| map.name() == "globals");
    let written = map.unwrap().update(&[0; 4], &globals, MapFlags::ANY);
    written.unwrap();
    verdicts::in_every_pairing(rig, |rig, bridged| {
        let good = bridged.as_routed();
        rig.expect(&bridged, Redirect);
        rig.expect(&good, Redirect);
        rig.expect(&good.with(|it| it.vni += 1), Pass);
        rig.expect(&good.with(|it| it.to_mac.0[0] ^= 4), Pass);
        // The source's IPv4 address, as an IPv6 one could be taken for it.
        let lookalikes = ["a01:fa::", "::ffff:10.1.0.250", "::", "0.0.0.0"];
        let lookalikes = lookalikes.map(|it| it.parse::<IpAddr>().unwrap());
        for ip in near_misses(good.inner.to).chain(lookalikes) {
            if ip.is_ipv4() == good.inner.to.is_ipv4() {
                rig.expect(&good.with(|it| it.inner.to = ip), Pass);
            }
        }
    });
}

fn routed_icmp_gets_the_same_checks_and_routed_discovery_passes(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        rig.filter.entries.set_discovery(VNI, true).unwrap();
        let verdict_on = |frame: &[u8]| rig.verdict_on(&good.around(frame));
        let ends = Ends::new(good.inner.from, good.inner.to).unwrap();
        for form in [Form::EchoReply, Form::PORT_UNREACHABLE] {
            let message = |from_mac| Message {
                from_mac,
                to_mac: good.to_mac,
                ends,
                from_port: good.from_port,
                to_port: good.to_port,
                token: 1,
                form,
            };
            let mut frame = message(REMOTE_ROUTER).frame().to_vec();
            assert_eq!(verdict_on(&frame), Redirect);
            *frame.last_mut().unwrap() ^= 1;
            assert_eq!(verdict_on(&frame), Drop(DropReason::IcmpChecksum));
            let forged = message(BACKEND_MAC).frame();
            assert_eq!(verdict_on(&forged), Drop(DropReason::BackendMac));
        }
        let answer = Discovery::answer(REMOTE_ROUTER, ends, good.to_mac);
        assert_eq!(verdict_on(&answer.frame()), Pass);
    });
}

fn routed_segments_and_datagrams_are_taken_for_checks_that_carry_data(mut rig: Rig) {
    rig.rebind(LONG);
    in_every_pairing(rig, |rig, good| {
        rig.filter.entries.set_carries_data(VNI, false).unwrap();
        rig.expect(&good.as_datagram(), Pass);
        rig.filter.entries.set_carries_data(VNI, true).unwrap();
        for (kind, checksum) in [
            (good.as_data_segment(), DropReason::TcpChecksum),
            (good.as_datagram(), DropReason::UdpChecksum),
        ] {
            let long = kind.of_len(LONG_FRAME);
            rig.expect(&long, Redirect);
            rig.expect(&long.with(|it| it.checksum = Some(1)), Drop(checksum));
            let forged = long.with(|it| it.from_mac = BACKEND_MAC);
            rig.expect(&forged, Drop(DropReason::BackendMac));
        }
        rig.expect(&good.as_datagram().with(|it| it.from_port += 1), Pass);
    });
}

fn a_reply_must_come_the_way_that_its_backend_is_reached(mut rig: Rig) {
    add_routing(&mut rig.filter);
    verdicts::in_every_pairing(rig, |rig, bridged| {
        // Both are from one address and MAC, so only the way differs.
        let routed = bridged.as_routed();
        let routed =
            routed.with(|it| (it.inner, it.from_mac) = (bridged.inner.clone(), BACKEND_MAC));
        let refused = Drop(DropReason::BackendMac);
        for (from, if_bridged, if_routed) in [
            (ReplyFrom::Station(BACKEND_MAC), Redirect, refused),
            (routers([BACKEND_MAC]), refused, Redirect),
            (routers([BACKEND_MAC, REMOTE_ROUTER]), refused, Redirect),
            (routers([]), refused, refused),
            (ReplyFrom::Any, Redirect, Redirect),
        ] {
            set_backend(rig, VNI, &bridged, &from);
            rig.expect(&bridged, if_bridged);
            rig.expect(&routed, if_routed);
        }
        rig.expect(&routed.with(|it| it.from_mac = router(1)), Redirect);
    });
}

fn with_ecmp_a_reply_may_come_from_each_router_of_its_own_route_and_no_other(rig: Rig) {
    in_every_pairing(rig, |rig, first| {
        // More than the table of router MACs starts with.
        let second = first.with(|it| it.from_port += 1);
        let routes = [(first, 0..200), (second, 150..400)];
        for (reply, numbers) in &routes {
            set_backend(rig, VNI, reply, &routers(numbers.clone().map(router)));
        }
        for (reply, numbers) in &routes {
            for number in 0..=400 {
                let verdict = match numbers.contains(&number) {
                    true => Redirect,
                    false => Drop(DropReason::BackendMac),
                };
                rig.expect(&reply.with(|it| it.from_mac = router(number)), verdict);
            }
        }
    });
}

fn backends_share_a_set_of_routers_which_goes_with_the_last_of_them(mut rig: Rig) {
    add_routing(&mut rig.filter);
    let route = |numbers: &[u16]| routers(numbers.iter().copied().map(router));
    let [first, second] = Family::BOTH.map(|family| {
        let reply = Reply::new(family, family).as_routed();
        reply.with(|it| it.from_mac = router(3))
    });
    for (reply, numbers, members) in [
        (&first, &[3, 3][..], 0),
        (&first, &[1, 2, 3], 3),
        (&first, &[1, 2, 3], 3),
        (&second, &[3, 2, 1, 2], 3),
        (&first, &[1, 2], 5),
    ] {
        set_backend(&mut rig, VNI, reply, &route(numbers));
        assert_eq!(members_of_router_sets(&rig), members, "after {numbers:?}");
    }
    rig.expect(&first, Drop(DropReason::BackendMac));
    rig.expect(&second, Redirect);

    let entries = &mut rig.filter.entries;
    (entries.remove_backend(VNI, routed_backend(Family::V6))).unwrap();
    assert_eq!(members_of_router_sets(&rig), 2);
    rig.filter.entries.remove_source(VNI).unwrap();
    assert_eq!(members_of_router_sets(&rig), 0);
}

fn tenants_of_one_l3vni_are_told_apart_by_their_addresses(rig: Rig) {
    in_every_pairing(rig, |rig, first| {
        let source = second_source();
        add_second_tenant(rig, &source).unwrap();
        let second = first.with(|it| it.inner.to = source.ip(Family::of(it.inner.to)).unwrap());
        rig.expect(&second, Drop(DropReason::UnknownBackend));
        set_backend(rig, SECOND_VNI, &second, &routers([REMOTE_ROUTER]));
        rig.expect(&first, Redirect);
        rig.expect(&second, Redirect);
        let counters = rig.filter.entries.source_counters(SECOND_VNI).unwrap();
        assert_eq!(counters.redirected, 1);

        rig.filter.entries.remove_source(SECOND_VNI).unwrap();
        rig.expect(&second, Pass);
        rig.expect(&first, Redirect);
    });
}

fn an_address_is_not_taken_from_another_tenant_of_the_l3vni(mut rig: Rig) {
    add_routing(&mut rig.filter);
    let reply = Reply::new(Family::V4, Family::V6).as_routed();
    let source = Source {
        ipv6: SOURCE.ipv6,
        ..second_source()
    };
    assert_eq!(
        (add_second_tenant(&mut rig, &source).unwrap_err()).to_string(),
        "another tenant's source has the address fd00:1::250 in L3VNI 5000"
    );
    rig.filter.entries.remove_source(SECOND_VNI).unwrap();
    rig.expect(&reply, Redirect);

    rig.filter.entries.remove_source(VNI).unwrap();
    add_second_tenant(&mut rig, &source).unwrap();
    set_backend(&mut rig, SECOND_VNI, &reply, &routers([REMOTE_ROUTER]));
    rig.expect(&reply, Redirect);
}

fn a_tenant_with_only_the_l3vni_takes_no_bridged_frames(mut rig: Rig) {
    let (vni, entries) = (L3VNI.vni, &mut rig.filter.entries);
    (entries.set_source(vni, L3VNI.udp_port, &SOURCE, u32::MAX)).unwrap();
    entries.set_routed(vni, Some(L3VNI)).unwrap();
    entries.set_discovery(vni, true).unwrap();
    verdicts::in_every_pairing(rig, |rig, bridged| {
        let good = bridged.as_routed();
        set_backend(rig, vni, &good, &ReplyFrom::Any);
        rig.expect(&good, Redirect);
        rig.expect(&good.with(|it| it.to_mac = SOURCE.mac), Pass);
        let (mac, ends) = (
            REMOTE_ROUTER,
            Ends::new(good.inner.from, good.inner.to).unwrap(),
        );
        let solicitation = Discovery::Solicitation { mac, ends }.frame();
        assert_eq!(rig.verdict_on(&good.around(&solicitation)), Pass);
    });
}

fn a_source_follows_its_router_mac_and_addresses_and_leaves_no_bit_behind(mut rig: Rig) {
    add_routing(&mut rig.filter);
    let [ipv4, ipv6] = Family::BOTH.map(|it| Reply::new(it, it).as_routed());
    let router_mac = router(7);
    let changed = L3vni {
        router_mac,
        ..L3VNI
    };
    rig.filter.entries.set_routed(VNI, Some(changed)).unwrap();
    rig.expect(&ipv4, Pass);
    let [ipv4, ipv6] = [ipv4, ipv6].map(|reply| reply.with(|it| it.to_mac = router_mac));
    rig.expect(&ipv6, Redirect);

    let source = Source {
        ipv6: None,
        ..SOURCE
    };
    (rig.filter.entries.set_source(VNI, UDP_PORT, &source, 1)).unwrap();
    rig.expect(&ipv4, Redirect);
    rig.expect(&ipv6, Pass);
    // Its own MAC, the router MAC and one address.
    assert_eq!(bits_in_bitmaps(&rig), 3);

    rig.filter.entries.set_routed(VNI, None).unwrap();
    rig.expect(&ipv4, Pass);
    rig.expect(&Reply::new(Family::V4, Family::V4), Redirect);
    rig.filter.entries.remove_source(VNI).unwrap();
    assert_eq!(bits_in_bitmaps(&rig), 0);
}

fn routed_and_bridged_replies_draw_on_one_allowance(mut rig: Rig) {
    add_routing(&mut rig.filter);
    let bridged = Reply::new(Family::V4, Family::V4);
    rig.filter.entries.intake().begin_reading(2);
    rig.expect(&bridged, Redirect);
    rig.expect(&bridged.as_routed(), Redirect);
    rig.expect(&bridged.as_routed(), Drop(DropReason::RateLimit));
}

in_every_layout!(
    a_routed_reply_with_one_wrong_field_is_dropped_for_that_reason,
    a_routed_reply_cut_at_any_length_passes_until_it_shows_its_destination,
    other_routed_traffic_passes_uncounted,
    the_table_decides_when_the_bitmaps_let_everything_through,
    routed_icmp_gets_the_same_checks_and_routed_discovery_passes,
    routed_segments_and_datagrams_are_taken_for_checks_that_carry_data,
    a_reply_must_come_the_way_that_its_backend_is_reached,
    with_ecmp_a_reply_may_come_from_each_router_of_its_own_route_and_no_other,
    backends_share_a_set_of_routers_which_goes_with_the_last_of_them,
    tenants_of_one_l3vni_are_told_apart_by_their_addresses,
    an_address_is_not_taken_from_another_tenant_of_the_l3vni,
    a_tenant_with_only_the_l3vni_takes_no_bridged_frames,
    a_source_follows_its_router_mac_and_addresses_and_leaves_no_bit_behind,
    routed_and_bridged_replies_draw_on_one_allowance,
);
