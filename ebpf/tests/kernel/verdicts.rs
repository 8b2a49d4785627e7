//! What the filter does with each kind of frame, in all four pairings of address families.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;
use evpulse_ebpf::{AttachMode, DropReason, MAX_FRAME};
use evpulse_engine::{Family, Mac, PROBE_PORTS, Source};

use crate::support::frame::{BACKEND_MAC, Reply, SOURCE, SYN_ACK, UDP_PORT, VNI, backend};
use crate::support::host::LOOPBACK;
use crate::support::rig::Verdict::{Drop, Pass, Redirect};
use crate::support::rig::{Layout, Rig, in_every_layout};
use crate::support::{now, wait_until};

pub fn in_every_pairing(mut rig: Rig, mut test: impl FnMut(&mut Rig, Reply)) {
    for outer in Family::BOTH {
        for inner in Family::BOTH {
            for vlan in [None, Some(100)] {
                test(
                    &mut rig,
                    Reply::new(outer, inner).with(|reply| reply.vlan = vlan),
                );
            }
        }
    }
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The addresses that differ from `ip` in one byte.
pub fn near_misses(ip: IpAddr) -> impl Iterator<Item = IpAddr> {
    (0..octets(ip).len()).map(move |byte| match ip {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() ^ 1 << (8 * byte)).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() ^ 1 << (8 * byte)).into()),
    })
}

/// Where the inner IP header starts.
pub fn inner_offset(reply: &Reply) -> usize {
    reply.bytes().len() - reply.inner_frame().len() + 14
}

fn a_good_reply_is_redirected_with_its_time_of_arrival(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        rig.expect(&good, Redirect);
        let before = now().nanos();
        let (_, frame) = rig.runner.run(&good.bytes());
        let stamp = u64::from_ne_bytes(*frame.first_chunk().unwrap());
        assert!((before..=now().nanos()).contains(&stamp));
    });
}

fn only_syn_ack_and_rst_are_replies(rig: Rig) {
    const RST: u8 = 0x04;
    const RST_ACK: u8 = 0x14;
    const PSH_URG_ECE_CWR: u8 = 0xe8;
    in_every_pairing(rig, |rig, good| {
        for flags in 0..=u8::MAX {
            let verdict = match flags & !PSH_URG_ECE_CWR {
                SYN_ACK | RST | RST_ACK => Redirect,
                _ => Drop(DropReason::TcpFlags),
            };
            rig.expect(&good.with(|reply| reply.flags = flags), verdict);
        }
    });
}

fn a_wrong_mac_address_or_port_is_dropped_for_that_reason(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        for byte in 0..6 {
            let wrong = good.with(|reply| reply.from_mac.0[byte] ^= 4);
            rig.expect(&wrong, Drop(DropReason::BackendMac));
        }
        for ip in near_misses(good.inner.from) {
            rig.expect(
                &good.with(|reply| reply.inner.from = ip),
                Drop(DropReason::UnknownBackend),
            );
        }
        for ip in near_misses(good.inner.to) {
            rig.expect(
                &good.with(|reply| reply.inner.to = ip),
                Drop(DropReason::SourceAddress),
            );
        }
        rig.expect(
            &good.with(|reply| reply.from_port += 1),
            Drop(DropReason::UnknownBackend),
        );
        for (port, verdict) in [
            (PROBE_PORTS.start() - 1, Drop(DropReason::SourcePort)),
            (*PROBE_PORTS.start(), Redirect),
            (*PROBE_PORTS.end(), Redirect),
        ] {
            rig.expect(&good.with(|reply| reply.to_port = port), verdict);
        }
    });
}

fn a_source_has_no_address_in_the_family_it_lacks(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let (source, unspecified) = match Family::of(good.inner.to) {
            Family::V4 => (
                Source {
                    ipv4: None,
                    ..SOURCE
                },
                IpAddr::from([0_u8; 4]),
            ),
            Family::V6 => (
                Source {
                    ipv6: None,
                    ..SOURCE
                },
                IpAddr::from([0_u8; 16]),
            ),
        };
        rig.filter
            .entries
            .set_source(VNI, UDP_PORT, &source, 1)
            .unwrap();
        for to in [good.inner.to, unspecified] {
            rig.expect(
                &good.with(|reply| reply.inner.to = to),
                Drop(DropReason::SourceAddress),
            );
        }
    });
}

fn an_ipv6_address_does_not_pass_for_an_ipv4_backend(rig: Rig) {
    for lookalike in ["a01:b::", "::ffff:10.1.0.11"] {
        let reply = Reply::new(Family::V4, Family::V6)
            .with(|reply| reply.inner.from = lookalike.parse().unwrap());
        rig.expect(&reply, Drop(DropReason::UnknownBackend));
    }
}

fn damage_to_any_checksummed_byte_is_caught(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let good = good.with(|reply| {
            reply.inner.extensions = vec![60];
            reply.payload = vec![0xa5; 67];
        });
        let damaged = |at: usize| {
            let mut frame = good.bytes();
            frame[at] ^= 0x80;
            rig.verdict_on(&frame)
        };
        rig.expect(&good, Redirect);
        let (ip, end) = (inner_offset(&good), good.bytes().len());
        let tcp = end - good.segment().len();
        for at in tcp..end {
            assert_eq!(
                damaged(at),
                Drop(DropReason::TcpChecksum),
                "byte {}",
                at - tcp
            );
        }
        if good.inner.to.is_ipv4() {
            // All but the version, length, fragment and protocol fields, which have other reasons.
            for at in [1, 4, 5, 8].into_iter().chain(10..28) {
                assert_eq!(damaged(ip + at), Drop(DropReason::IpChecksum), "byte {at}");
            }
        }
    });
}

fn an_unfinished_checksum_is_accepted_on_software_links_only(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let pseudo_header = Sum16BitWords::new()
            .add_slice(&octets(good.inner.from))
            .add_slice(&octets(good.inner.to))
            .add_4bytes([0, 6, 0, good.segment().len() as u8]);
        let sum = !pseudo_header.ones_complement().to_be();
        let with_checksum = |sum| good.with(|reply| reply.checksum = Some(sum));
        for (software, verdict) in [(false, Drop(DropReason::TcpChecksum)), (true, Redirect)] {
            rig.filter
                .attachments
                .attach(LOOPBACK, software, AttachMode::Generic)
                .unwrap();
            rig.expect(&with_checksum(sum), verdict);
            rig.expect(&with_checksum(sum + 1), Drop(DropReason::TcpChecksum));
            rig.expect(&with_checksum(0), Drop(DropReason::TcpChecksum));
            rig.expect(&good, Redirect);
        }
    });
}

fn a_reply_cut_at_any_length_is_not_redirected(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let good = good.with(|reply| reply.tcp_options = vec![1; 12]);
        let frame = good.bytes();
        let tcp = frame.len() - good.segment().len();
        // The kernel runs nothing shorter than an Ethernet header.
        for len in 14..frame.len() {
            let verdict = if len < tcp {
                Pass
            } else {
                Drop(DropReason::Malformed)
            };
            assert_eq!(
                rig.verdict_on(&frame[..len]),
                verdict,
                "{len} bytes of {good:?}"
            );
        }
    });
}

fn impossible_versions_and_lengths_are_malformed(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let ip = inner_offset(&good);
        let data_offset = good.bytes().len() - good.segment().len() + 12;
        let in_ip = match Family::of(good.inner.to) {
            Family::V4 => [
                (ip, 0x65),
                (ip, 0x44),
                (ip, 0x4f),
                (ip + 3, 19),
                (ip + 3, 41),
            ],
            Family::V6 => [
                (ip, 0x40),
                (ip + 4, 1),
                (ip + 5, 0),
                (ip + 5, 19),
                (ip + 5, 21),
            ],
        };
        for (at, value) in in_ip
            .into_iter()
            .chain([(data_offset, 0x40), (data_offset, 0x60)])
        {
            let mut frame = good.bytes();
            frame[at] = value;
            let verdict = rig.verdict_on(&frame);
            assert_eq!(
                verdict,
                Drop(DropReason::Malformed),
                "{value:#x} at {}",
                at - ip
            );
        }
    });
}

fn inner_fragments_are_dropped_and_outer_ones_left_to_the_kernel(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        for offset in [0, 1, 8000].map(Some) {
            rig.expect(
                &good.with(|reply| reply.inner.fragment = offset),
                Drop(DropReason::Fragment),
            );
            rig.expect(&good.with(|reply| reply.outer.fragment = offset), Pass);
        }
    });
}

fn options_extension_headers_and_padding_are_stepped_over(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        for len in (4..=40).step_by(4) {
            rig.expect(
                &good.with(|reply| reply.tcp_options = vec![1; len]),
                Redirect,
            );
        }
        for extensions in [&[0][..], &[43], &[60], &[0, 60, 43, 60]] {
            let extended = good.with(|reply| reply.inner.extensions = extensions.into());
            rig.expect(&extended, Redirect);
            let forged = extended.with(|reply| reply.from_mac = Mac([2; 6]));
            rig.expect(&forged, Drop(DropReason::BackendMac));
        }
        assert_eq!(
            rig.verdict_on(&[good.bytes(), vec![0xee; 5]].concat()),
            Redirect
        );
    });
}

fn ipv6_headers_that_are_not_followed_leave_the_frame_to_the_kernel(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let unless_ipv6 = |ip: IpAddr| if ip.is_ipv6() { Pass } else { Redirect };
        let outer = good.with(|reply| reply.outer.extensions = vec![60]);
        rig.expect(&outer, unless_ipv6(good.outer.to));
        let inner = good.with(|reply| reply.inner.extensions = vec![60; 5]);
        rig.expect(&inner, unless_ipv6(good.inner.to));
    });
}

fn a_reply_may_be_any_size_up_to_the_limit(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let shortest = good.bytes().len();
        for len in (shortest..=MAX_FRAME + 1).chain([1500, 9000]) {
            let verdict = if len <= MAX_FRAME {
                Redirect
            } else {
                Drop(DropReason::Oversized)
            };
            rig.expect(
                &good.with(|reply| reply.payload = vec![0xff; len - shortest]),
                verdict,
            );
        }
    });
}

fn other_traffic_passes_byte_for_byte(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        let changes: [fn(&mut Reply); 10] = [
            |reply| reply.vni += 1,
            |reply| reply.vni += 1 << 16,
            |reply| reply.udp_port += 1,
            |reply| reply.vxlan_flags = 0,
            |reply| reply.outer.protocol = 6,
            |reply| reply.inner.protocol = 1,
            |reply| reply.inner.protocol = 17,
            |reply| reply.inner.protocol = 58,
            |reply| reply.to_mac = Mac::BROADCAST,
            |reply| (reply.to_mac, reply.payload) = (BACKEND_MAC, vec![7; 8800]),
        ];
        for change in changes {
            rig.expect(&good.with(change), Pass);
        }
        for byte in 0..6 {
            rig.expect(&good.with(|reply| reply.to_mac.0[byte] ^= 4), Pass);
        }
        // ARP, outside the tunnel and to the source's MAC inside it.
        for ether_type in [12, inner_offset(&good) - 2] {
            let mut frame = good.bytes();
            frame[ether_type..][..2].copy_from_slice(&[0x08, 0x06]);
            assert_eq!(rig.verdict_on(&frame), Pass);
        }
        assert_eq!(rig.verdict_on(&good.inner_frame()), Pass);
    });
}

fn without_a_socket_everything_passes_and_good_replies_are_counted(rig: Rig) {
    in_every_pairing(rig, |rig, good| {
        rig.socket = None;
        // Another test's child process may hold the descriptor between its fork and exec.
        wait_until("the socket is closed", || {
            rig.verdict_on(&good.bytes()) == Pass
        });
        let before = rig.filter.entries.intake().unbound();
        rig.expect(&good, Pass);
        rig.expect(&good.with(|reply| reply.flags = 0), Pass);
        assert_eq!(rig.filter.entries.intake().unbound(), before + 1);
    });
}

fn a_reply_in_several_buffers_passes_where_a_redirect_would_lose_it(rig: Rig) {
    rig.pretend_sockets_take_multi_buffer(false);
    in_every_pairing(rig, |rig, good| {
        let before = rig.filter.entries.intake().unbound();
        let (verdict, unbound) = match rig.runner.layout {
            Layout::Linear => (Redirect, 0),
            Layout::EmptyLinearPart | Layout::PartlyLinear => (Pass, 1),
        };
        rig.expect(&good, verdict);
        assert_eq!(rig.filter.entries.intake().unbound(), before + unbound);
    });
}

fn the_last_rejected_frame_is_remembered(rig: Rig) {
    assert_eq!(rig.filter.entries.last_rejected(VNI), None);
    in_every_pairing(rig, |rig, good| {
        let before = now();
        rig.expect(
            &good.with(|reply| reply.from_mac = Mac([2; 6])),
            Drop(DropReason::BackendMac),
        );
        rig.expect(&good, Redirect);
        let rejected = rig.filter.entries.last_rejected(VNI).unwrap();
        assert_eq!(rejected.backend, backend(Family::of(good.inner.from)));
        assert_eq!(rejected.reason, DropReason::BackendMac);
        assert!((before..=now()).contains(&rejected.time));
    });
}

in_every_layout!(
    a_good_reply_is_redirected_with_its_time_of_arrival,
    only_syn_ack_and_rst_are_replies,
    a_wrong_mac_address_or_port_is_dropped_for_that_reason,
    a_source_has_no_address_in_the_family_it_lacks,
    an_ipv6_address_does_not_pass_for_an_ipv4_backend,
    damage_to_any_checksummed_byte_is_caught,
    an_unfinished_checksum_is_accepted_on_software_links_only,
    a_reply_cut_at_any_length_is_not_redirected,
    impossible_versions_and_lengths_are_malformed,
    inner_fragments_are_dropped_and_outer_ones_left_to_the_kernel,
    options_extension_headers_and_padding_are_stepped_over,
    ipv6_headers_that_are_not_followed_leave_the_frame_to_the_kernel,
    a_reply_may_be_any_size_up_to_the_limit,
    other_traffic_passes_byte_for_byte,
    without_a_socket_everything_passes_and_good_replies_are_counted,
    a_reply_in_several_buffers_passes_where_a_redirect_would_lose_it,
    the_last_rejected_frame_is_remembered,
);
