//! What the filter does with the segments, datagrams and long frames of checks that carry data.

use etherparse::checksum::Sum16BitWords;
use evpulse_ebpf::{AttachMode, DropReason, LONG_FRAME, MAX_FRAME};
use evpulse_engine::packet::{Ends, Form, Message, Quoted};
use evpulse_engine::{Family, IcmpCause, Mac, PROBE_PORTS};

use crate::agreement::checksums;
use crate::support::frame::{Reply, SOURCE, SYN_ACK, UDP_PORT, VNI, backend};
use crate::support::good_reply;
use crate::support::host::{LONG, LOOPBACK, SMALL};
use crate::support::rig::Verdict::{Drop, Pass, Redirect};
use crate::support::rig::{Rig, in_every_layout};
use crate::verdicts::{in_every_pairing, near_misses, octets};

fn set_carries_data(rig: &mut Rig, carries_data: bool) {
    let entries = &mut rig.filter.entries;
    entries.set_carries_data(VNI, carries_data).unwrap();
}

/// Gives the source checks that carry data, and the queue a socket for long frames.
fn carrying_data(mut rig: Rig) -> Rig {
    set_carries_data(&mut rig, true);
    rig.rebind(LONG);
    rig
}

/// Runs `test` on a short and a longest segment and datagram, with the reason for a wrong checksum.
fn with_every_kind(rig: Rig, mut test: impl FnMut(&mut Rig, Reply, DropReason)) {
    in_every_pairing(carrying_data(rig), |rig, reply| {
        for len in [201, LONG_FRAME] {
            test(
                rig,
                reply.as_data_segment().of_len(len),
                DropReason::TcpChecksum,
            );
            test(
                rig,
                reply.as_datagram().of_len(len),
                DropReason::UdpChecksum,
            );
        }
    });
}

fn every_segment_of_a_connection_is_taken_and_no_other(rig: Rig) {
    const RST: u8 = 0x04;
    const ACK: u8 = 0x10;
    const FIN_ACK: u8 = 0x11;
    const RST_ACK: u8 = 0x14;
    const PSH_URG_ECE_CWR: u8 = 0xe8;
    in_every_pairing(carrying_data(rig), |rig, good| {
        for flags in 0..=u8::MAX {
            let verdict = match flags & !PSH_URG_ECE_CWR {
                SYN_ACK | RST | RST_ACK | ACK | FIN_ACK => Redirect,
                _ => Drop(DropReason::TcpFlags),
            };
            rig.expect(&good.with(|reply| reply.flags = flags), verdict);
        }
    });
}

fn the_flag_outlasts_other_changes_of_the_source_and_can_be_cleared(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        let replies = [
            good.as_data_segment(),
            good.as_datagram(),
            good.of_len(MAX_FRAME + 1),
        ];
        let verdicts = |rig: &Rig| replies.each_ref().map(|it| rig.verdict_on(&it.bytes()));
        set_carries_data(rig, true);
        let entries = &mut rig.filter.entries;
        entries.set_source(VNI, UDP_PORT, &SOURCE, 100_000).unwrap();
        entries.set_discovery(VNI, good.vlan.is_some()).unwrap();
        assert_eq!(verdicts(rig), [Redirect; 3]);
        set_carries_data(rig, false);
        assert_eq!(
            verdicts(rig),
            [
                Drop(DropReason::TcpFlags),
                Pass,
                Drop(DropReason::Oversized)
            ]
        );
    });
}

fn a_wrong_mac_or_destination_is_dropped_for_that_reason(rig: Rig) {
    with_every_kind(rig, |rig, good, _| {
        rig.expect(&good, Redirect);
        let forged = good.with(|reply| reply.from_mac = Mac([2; 6]));
        rig.expect(&forged, Drop(DropReason::BackendMac));
        let rejected = rig.filter.entries.last_rejected(VNI).unwrap();
        assert_eq!(rejected.backend, backend(Family::of(good.inner.from)));
        for ip in near_misses(good.inner.to) {
            let wrong = good.with(|reply| reply.inner.to = ip);
            rig.expect(&wrong, Drop(DropReason::SourceAddress));
        }
        let to_port = |port| good.with(|reply| reply.to_port = port);
        rig.expect(&to_port(*PROBE_PORTS.start()), Redirect);
        rig.expect(
            &to_port(PROBE_PORTS.start() - 1),
            Drop(DropReason::SourcePort),
        );
    });
}

fn from_a_stranger_a_segment_is_dropped_and_a_datagram_passes(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        let addresses = near_misses(good.inner.from);
        let strangers = addresses.map(|ip| good.with(|reply| reply.inner.from = ip));
        for stranger in strangers.chain([good.with(|reply| reply.from_port += 1)]) {
            rig.expect(
                &stranger.as_data_segment(),
                Drop(DropReason::UnknownBackend),
            );
            let datagram = stranger.as_datagram();
            rig.expect(&datagram, Pass);
            rig.expect(&datagram.with(|reply| reply.to_port = 68), Pass);
            rig.expect(&datagram.with(|reply| reply.checksum = Some(1)), Pass);
        }
    });
}

fn a_fragment_of_a_segment_is_dropped_and_one_of_a_datagram_passes(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        for offset in [0, 1, 8000].map(Some) {
            let fragment = good.with(|reply| reply.inner.fragment = offset);
            rig.expect(&fragment.as_data_segment(), Drop(DropReason::Fragment));
            rig.expect(&fragment.as_datagram(), Pass);
        }
    });
}

fn damage_to_any_byte_of_the_payload_is_caught(rig: Rig) {
    with_every_kind(rig, |rig, good, reason| {
        let frame = good.bytes();
        for at in frame.len() - good.payload.len()..frame.len() {
            let mut damaged = frame.clone();
            damaged[at] ^= 0x80;
            assert_eq!(rig.verdict_on(&damaged), Drop(reason), "byte {at}");
        }
    });
}

fn an_unfinished_checksum_is_accepted_on_software_links_only(rig: Rig) {
    with_every_kind(rig, |rig, good, reason| {
        let [high, low] = (good.segment().len() as u16).to_be_bytes();
        let pseudo_header = Sum16BitWords::new()
            .add_slice(&octets(good.inner.from))
            .add_slice(&octets(good.inner.to))
            .add_4bytes([0, good.inner.protocol, high, low]);
        let sum = !pseudo_header.ones_complement().to_be();
        let with_checksum = |sum| good.with(|reply| reply.checksum = Some(sum));
        for (software, verdict) in [(false, Drop(reason)), (true, Redirect)] {
            let attachments = &mut rig.filter.attachments;
            (attachments.attach(LOOPBACK, software, AttachMode::Generic)).unwrap();
            rig.expect(&with_checksum(sum), verdict);
            rig.expect(&with_checksum(sum + 1), Drop(reason));
        }
    });
}

fn a_datagram_may_lack_a_checksum_over_ipv4_only(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        let verdict = match Family::of(good.inner.to) {
            Family::V4 => Redirect,
            Family::V6 => Drop(DropReason::UdpChecksum),
        };
        let datagram = good.as_datagram().with(|reply| reply.checksum = Some(0));
        rig.expect(&datagram, verdict);
    });
}

fn a_datagram_ends_where_its_own_length_says(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        let good = good.as_datagram().of_len(600);
        let around = |datagram: &[u8]| {
            let macs = [good.to_mac.0, good.from_mac.0].concat();
            good.around(&[macs, good.inner.around(datagram)].concat())
        };
        let padded = [good.segment(), vec![0xee; 5]].concat();
        assert_eq!(rig.verdict_on(&around(&padded)), Redirect);
        for len in [0, 7, good.segment().len() as u16 + 1, u16::MAX] {
            let mut datagram = good.segment();
            datagram[4..6].copy_from_slice(&len.to_be_bytes());
            let verdict = rig.verdict_on(&around(&datagram));
            assert_eq!(verdict, Drop(DropReason::Malformed), "a length of {len}");
        }
    });
}

fn a_frame_cut_at_any_length_is_not_redirected(rig: Rig) {
    with_every_kind(rig, |rig, good, _| {
        let frame = good.bytes();
        for len in 14..frame.len() {
            let verdict = rig.verdict_on(&frame[..len]);
            let is_expected = matches!(verdict, Pass | Drop(DropReason::Malformed));
            assert!(is_expected, "{verdict:?} for {len} bytes");
        }
    });
}

fn a_frame_of_any_length_is_redirected_if_its_socket_can_take_it_and_else_passes(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        for options in [SMALL, LONG] {
            rig.rebind(options);
            let limit = options.frame_size.bytes();
            for kind in [good.as_data_segment(), good.as_datagram()] {
                for len in (kind.bytes().len()..=limit + 1).chain([LONG_FRAME, 1500, 9000]) {
                    let verdict = if len <= limit { Redirect } else { Pass };
                    let frame = kind.of_len(len).bytes();
                    assert_eq!(rig.verdict_on(&frame), verdict, "{len} bytes");
                }
                let forged = kind.with(|reply| reply.from_mac = Mac([2; 6]));
                rig.expect(&forged.of_len(limit + 1), Pass);
            }
        }
        // That count would excuse the timeouts of every tenant.
        assert_eq!(rig.filter.entries.intake().unbound(), 0);
    });
}

/// An ICMP error from the backend, whose quote fills an IP packet of 1,280 bytes.
fn longest_error(reply: &Reply, quoted: Quoted) -> Vec<u8> {
    let message = Message {
        from_mac: reply.from_mac,
        to_mac: reply.to_mac,
        ends: Ends::new(reply.inner.from, reply.inner.to).unwrap(),
        from_port: reply.from_port,
        to_port: reply.to_port,
        token: 1,
        form: Form::error(quoted, IcmpCause::Prohibited),
    };
    let (short, mut ip) = (message.frame(), reply.inner.clone());
    let header;
    (ip.protocol, header) = if ip.to.is_ipv4() { (1, 20) } else { (58, 40) };
    let mut icmp = short[14 + header..].to_vec();
    icmp.resize(1280 - header, 0xa5);
    let mut inner = [&short[..12], &ip.around(&icmp)].concat();
    checksums::mend(&mut inner);
    reply.around(&inner)
}

fn an_icmp_error_may_quote_as_much_as_ipv6_allows(rig: Rig) {
    in_every_pairing(carrying_data(rig), |rig, good| {
        for quoted in [Quoted::TcpSegment, Quoted::Datagram] {
            let mut frame = longest_error(&good, quoted);
            set_carries_data(rig, false);
            assert_eq!(rig.verdict_on(&frame), Drop(DropReason::Oversized));
            set_carries_data(rig, true);
            assert_eq!(rig.verdict_on(&frame), Redirect);
            *frame.last_mut().unwrap() ^= 1;
            assert_eq!(rig.verdict_on(&frame), Drop(DropReason::IcmpChecksum));
        }
    });
}

fn segments_and_datagrams_leave_a_quarter_of_the_share_of_a_ring_to_replies(rig: Rig) {
    let rig = carrying_data(rig);
    let (segment, datagram) = (good_reply().as_data_segment(), good_reply().as_datagram());
    let data = [segment.of_len(LONG_FRAME), datagram, segment];
    let intake = rig.filter.entries.intake();
    for last in &data {
        intake.begin_reading(4);
        data.iter().for_each(|it| rig.expect(it, Redirect));
        rig.expect(last, Drop(DropReason::DataRateLimit));
        rig.expect(&good_reply(), Redirect);
        rig.expect(&good_reply(), Drop(DropReason::RateLimit));
    }
}

in_every_layout!(
    every_segment_of_a_connection_is_taken_and_no_other,
    the_flag_outlasts_other_changes_of_the_source_and_can_be_cleared,
    a_wrong_mac_or_destination_is_dropped_for_that_reason,
    from_a_stranger_a_segment_is_dropped_and_a_datagram_passes,
    a_fragment_of_a_segment_is_dropped_and_one_of_a_datagram_passes,
    damage_to_any_byte_of_the_payload_is_caught,
    an_unfinished_checksum_is_accepted_on_software_links_only,
    a_datagram_may_lack_a_checksum_over_ipv4_only,
    a_datagram_ends_where_its_own_length_says,
    a_frame_cut_at_any_length_is_not_redirected,
    a_frame_of_any_length_is_redirected_if_its_socket_can_take_it_and_else_passes,
    an_icmp_error_may_quote_as_much_as_ipv6_allows,
    segments_and_datagrams_leave_a_quarter_of_the_share_of_a_ring_to_replies,
);
