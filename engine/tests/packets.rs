//! The frames that the engine writes, read by a general parser; and its own parsers on bad input.

use std::net::IpAddr;

use etherparse::{Icmpv6Type, NetSlice, SlicedPacket, TransportSlice};
use evpulse_engine::packet::{
    Checksum, Discovery, Ends, Envelope, Flags, Form, Frame, Message, Outer, Quoted, TcpSegment,
};
use evpulse_engine::{Hop, IcmpCause, Mac, Vni};

const OURS: Mac = Mac([2, 0x65, 0x76, 0, 0, 1]);
const THEIRS: Mac = Mac([2, 0, 0, 0, 0, 0x11]);

fn ends(from: &str, to: &str) -> Ends {
    Ends::new(from.parse().unwrap(), to.parse().unwrap()).unwrap()
}

fn both_families() -> [Ends; 2] {
    [
        ends("198.18.0.250", "198.18.0.11"),
        ends("2001:db8::250", "2001:db8::11"),
    ]
}

fn segment(ends: Ends, flags: Flags) -> TcpSegment {
    TcpSegment {
        from_mac: OURS,
        to_mac: THEIRS,
        ends,
        from_port: 40_000,
        to_port: 80,
        sequence: 0xfedc_ba98,
        acknowledgement: 7,
        flags,
    }
}

const FORMS: [Form; 6] = [
    Form::Datagram,
    Form::EchoRequest,
    Form::EchoReply,
    Form::PORT_UNREACHABLE,
    Form::error(Quoted::TcpSegment, IcmpCause::Prohibited),
    Form::error(Quoted::EchoRequest, IcmpCause::HostUnreachable),
];

fn message(ends: Ends, form: Form, token: u32) -> Message {
    Message {
        from_mac: OURS,
        to_mac: THEIRS,
        ends,
        from_port: 40_000,
        to_port: 53,
        token,
        form,
    }
}

fn encapsulated(mut frame: Frame, ends: Ends, vlan: Option<u16>) -> Frame {
    let hop = Hop {
        nic: 2,
        vlan,
        source_mac: OURS,
        next_mac: THEIRS,
    };
    frame.prepend_vxlan(Vni::new(10100).unwrap());
    frame.prepend_outer(&Outer {
        hop,
        ends,
        udp_port: 4789,
        entropy: 5,
    });
    frame
}

#[test]
fn segments_carry_the_checksums_that_a_general_parser_computes() {
    for ends in both_families() {
        for flags in [Flags::Syn, Flags::SynAck, Flags::Rst, Flags::RstAck] {
            let frame = segment(ends, flags).frame();
            assert_eq!(
                TcpSegment::parse(&frame),
                Some((segment(ends, flags), Checksum::Right))
            );
            let Some(TransportSlice::Tcp(tcp)) =
                SlicedPacket::from_ethernet(&frame).unwrap().transport
            else {
                panic!("not TCP");
            };
            let expected = match ends {
                Ends::V4(from, to) => tcp.calc_checksum_ipv4(from.octets(), to.octets()),
                Ends::V6(from, to) => tcp.calc_checksum_ipv6(from.octets(), to.octets()),
            };
            assert_eq!(Ok(tcp.checksum()), expected);
        }
    }
}

#[test]
fn messages_read_back_and_carry_the_checksums_that_a_general_parser_computes() {
    for (ends, form) in both_families()
        .into_iter()
        .flat_map(|it| FORMS.map(|form| (it, form)))
    {
        let message = message(ends, form, 0xfedc_ba98);
        let frame = message.frame();
        assert_eq!(Message::parse(&frame), Some((message, Checksum::Right)));
        let transport = SlicedPacket::from_ethernet(&frame).unwrap().transport;
        let right = match (transport.unwrap(), ends) {
            (TransportSlice::Udp(udp), Ends::V4(from, to)) => {
                (udp.to_header()).calc_checksum_ipv4_raw(from.octets(), to.octets(), udp.payload())
                    == Ok(udp.checksum())
            }
            (TransportSlice::Udp(udp), Ends::V6(from, to)) => {
                (udp.to_header()).calc_checksum_ipv6_raw(from.octets(), to.octets(), udp.payload())
                    == Ok(udp.checksum())
            }
            (TransportSlice::Icmpv4(icmp), _) => {
                icmp.icmp_type().calc_checksum(icmp.payload()) == icmp.checksum()
            }
            (TransportSlice::Icmpv6(icmp), Ends::V6(from, to)) => {
                icmp.is_checksum_valid(from.octets(), to.octets())
            }
            other => panic!("{other:?}"),
        };
        assert!(right, "{message:?}");
        let mut damaged = frame.to_vec();
        damaged[frame.len() - 1] ^= 1;
        assert_eq!(Message::parse(&damaged).unwrap().1, Checksum::Wrong);
    }
}

#[test]
fn an_error_that_quotes_only_eight_bytes_still_shows_the_whole_token() {
    const UP_TO_EIGHT_BYTES: u8 = 20 + 8 + 20 + 8;
    let (ends, mut random) = (both_families()[0], fastrand::Rng::with_seed(1));
    let edges = [0, 0xfffe, 0xffff_0000, u32::MAX];
    for token in edges.into_iter().chain((0..20_000).map(|_| random.u32(..))) {
        for &form in &FORMS[3..] {
            let message = message(ends, form, token & Message::TOKEN_BITS);
            let mut frame = message.frame()[..14 + usize::from(UP_TO_EIGHT_BYTES)].to_vec();
            frame[17] = UP_TO_EIGHT_BYTES;
            assert_eq!(Message::parse(&frame).unwrap().0, message);
        }
    }
}

#[test]
fn an_error_about_another_senders_packet_is_no_message() {
    for (ends, quoted_source) in both_families().into_iter().zip([54..58, 70..86]) {
        for at in quoted_source {
            let mut frame = message(ends, Form::PORT_UNREACHABLE, 2).frame().to_vec();
            frame[at] ^= 1;
            assert_eq!(Message::parse(&frame), None, "byte {at}");
        }
    }
}

#[test]
fn an_error_stands_for_the_quoted_destination_whoever_sent_it() {
    for (ends, quoted_destination) in both_families().into_iter().zip([58..62, 86..102]) {
        for at in quoted_destination {
            let mut frame = message(ends, Form::PORT_UNREACHABLE, 2).frame().to_vec();
            frame[at] ^= 1;
            let read = Message::parse(&frame).unwrap().0;
            assert_ne!(read.ends.from(), ends.from(), "byte {at}");
            assert!(matches!(read.form, Form::Error(it) if it.sender == Some(ends.from())));
            assert_eq!(Message::parse(&read.frame()), Some((read, Checksum::Right)));
        }
    }
}

#[test]
fn each_type_and_code_of_error_has_its_cause() {
    use IcmpCause::*;
    /// Each cause with its types and codes in IPv4, and in IPv6.
    type Row = (IcmpCause, [&'static [[u8; 2]]; 2]);
    let rows: [Row; 8] = [
        (NetworkUnreachable, [&[[3, 0], [3, 6], [3, 11]], &[[1, 0]]]),
        (HostUnreachable, [&[[3, 1], [3, 7], [3, 12]], &[[1, 3]]]),
        (ProtocolUnreachable, [&[[3, 2]], &[[4, 1]]]),
        (PortUnreachable, [&[[3, 3]], &[[1, 4]]]),
        (
            Prohibited,
            [&[[3, 9], [3, 10], [3, 13]], &[[1, 1], [1, 5], [1, 6]]],
        ),
        (Unreachable, [&[[3, 4], [3, 255]], &[[1, 2], [1, 255]]]),
        (TimeExceeded, [&[[11, 0], [11, 1]], &[[3, 0], [3, 1]]]),
        (ParameterProblem, [&[[12, 0]], &[[4, 0], [4, 2]]]),
    ];
    // Source quench and redirect; packet too big and redirect.
    let no_refusals = [[[4, 0], [5, 1]], [[2, 0], [137, 0]]];
    for (family, (ends, at)) in both_families().into_iter().zip([34, 54]).enumerate() {
        let form_with = |type_and_code: &[u8; 2]| {
            let mut frame = message(ends, Form::PORT_UNREACHABLE, 2).frame().to_vec();
            frame[at..at + 2].copy_from_slice(type_and_code);
            Message::parse(&frame).map(|(message, _)| message.form)
        };
        for (cause, numbers) in rows {
            let written = message(ends, Form::error(Quoted::Datagram, cause), 2);
            assert_eq!(Message::parse(&written.frame()).unwrap().0, written);
            for numbers in numbers[family] {
                assert_eq!(form_with(numbers), Some(written.form), "{numbers:?}");
            }
        }
        assert_eq!(no_refusals[family].each_ref().map(form_with), [None; 2]);
    }
}

#[test]
fn only_the_pseudo_header_sum_passes_as_an_unfinished_checksum() {
    let mut frame = segment(both_families()[0], Flags::SynAck).frame().to_vec();
    // 198.18.0.250 + 198.18.0.11 + protocol 6 + length 20, folded.
    let sum: u32 = 0xc612 + 0x00fa + 0xc612 + 0x000b + 6 + 20;
    let sum = (sum + (sum >> 16)) as u16;
    for (field, expected) in [(sum, Checksum::Unfinished), (sum + 1, Checksum::Wrong)] {
        frame[50..52].copy_from_slice(&field.to_be_bytes());
        assert_eq!(TcpSegment::parse(&frame).unwrap().1, expected);
    }
}

#[test]
fn encapsulation_works_in_all_four_pairings_with_and_without_a_tag() {
    for inner in both_families() {
        for (outer, vlan) in both_families()
            .into_iter()
            .flat_map(|e| [(e, None), (e, Some(30))])
        {
            let payload = segment(inner, Flags::Syn).frame();
            let frame = encapsulated(payload.clone(), outer, vlan);
            let envelope = Envelope::parse(&frame).unwrap();
            assert_eq!((envelope.from, envelope.to), (outer.from(), outer.to()));
            assert_eq!((envelope.vni.get(), envelope.inner), (10100, &payload[..]));

            let sliced = SlicedPacket::from_ethernet(&frame).unwrap();
            assert_eq!(sliced.vlan_ids().first().map(|id| id.value()), vlan);
            let Some(TransportSlice::Udp(udp)) = sliced.transport else {
                panic!("not UDP");
            };
            if let Ends::V6(from, to) = outer {
                let header = udp.to_header();
                let expected =
                    header.calc_checksum_ipv6_raw(from.octets(), to.octets(), udp.payload());
                assert_eq!(Ok(udp.checksum()), expected);
            }
        }
    }
}

#[test]
fn solicitations_and_answers_read_back_as_written() {
    for ends in both_families() {
        let solicitation = Discovery::Solicitation { mac: OURS, ends };
        for message in [solicitation, Discovery::answer(OURS, ends, THEIRS)] {
            assert_eq!(Discovery::parse(&message.frame()), Some(message));
        }
    }
}

#[test]
fn only_duplicate_address_detection_gets_an_unsolicited_advertisement_to_all_nodes() {
    for (asker, destination, solicited) in
        [("::", "ff02::1", false), ("fe80::11", "fe80::11", true)]
    {
        let ends = ends("2001:db8::250", asker);
        let frame = Discovery::answer(OURS, ends, THEIRS).frame();
        let sliced = SlicedPacket::from_ethernet(&frame).unwrap();
        let (Some(NetSlice::Ipv6(ip)), Some(TransportSlice::Icmpv6(icmp))) =
            (sliced.net, sliced.transport)
        else {
            panic!("not ICMPv6");
        };
        let header = ip.header();
        assert_eq!(
            IpAddr::from(header.destination()),
            destination.parse::<IpAddr>().unwrap()
        );
        assert!(icmp.is_checksum_valid(header.source(), header.destination()));
        let Icmpv6Type::NeighborAdvertisement(flags) = icmp.icmp_type() else {
            panic!("not an advertisement");
        };
        assert_eq!(flags.solicited, solicited);
    }
}

#[test]
fn no_header_is_read_past_that_the_filter_would_stop_at() {
    const OPTIONS: u8 = 60;
    const FRAGMENT: u8 = 44;
    const AUTHENTICATION: u8 = 51;
    let [v4, v6] = both_families();
    let behind = |frame: &[u8], kinds: &[u8]| {
        let is_ipv4 = frame[12] == 0x08;
        let (next, length, start) = if is_ipv4 { (23, 17, 34) } else { (20, 19, 54) };
        let mut frame = frame.to_vec();
        for &kind in kinds {
            let mut header = vec![0; if kind == AUTHENTICATION { 16 } else { 8 }];
            header[..2].copy_from_slice(&[frame[next], 2 * u8::from(kind == AUTHENTICATION)]);
            (frame[next], frame[length]) = (kind, frame[length] + header.len() as u8);
            frame.splice(start..start, header);
        }
        frame
    };
    let reply = segment(v6, Flags::SynAck).frame();
    let solicitation = Discovery::probe(Mac([2; 6]), v6.to()).frame();
    for (kinds, taken) in [
        (&[OPTIONS; 4][..], true),
        (&[OPTIONS; 5], false),
        (&[FRAGMENT], false),
        (&[AUTHENTICATION], false),
    ] {
        assert_eq!(TcpSegment::parse(&behind(&reply, kinds)).is_some(), taken);
        assert_eq!(
            Discovery::parse(&behind(&solicitation, kinds)).is_some(),
            taken
        );
    }
    let signed = behind(&segment(v4, Flags::SynAck).frame(), &[AUTHENTICATION]);
    assert_eq!(TcpSegment::parse(&signed), None);

    let mut unmeasured = reply.to_vec();
    unmeasured[19] = 0;
    assert_eq!(TcpSegment::parse(&unmeasured), None);

    let mut optioned = message(v4, Form::PORT_UNREACHABLE, 2).frame().to_vec();
    (optioned[17], optioned[42]) = (optioned[17] + 4, 0x46);
    optioned.splice(62..62, [1; 4]);
    assert_eq!(Message::parse(&optioned), None);
}

#[test]
fn no_truncated_frame_parses_and_no_damaged_one_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let parses = |bytes: &[u8]| {
        [
            TcpSegment::parse(bytes).is_some(),
            Discovery::parse(bytes).is_some(),
            Envelope::parse(bytes).is_some(),
            Message::parse(bytes).is_some(),
        ]
    };
    for ends in both_families() {
        let reply = segment(ends, Flags::SynAck).frame();
        let solicitation = Discovery::Solicitation { mac: OURS, ends }.frame();
        let frames = [
            encapsulated(reply.clone(), ends, Some(30)),
            reply,
            solicitation,
        ];
        for frame in frames
            .into_iter()
            .chain(FORMS.map(|form| message(ends, form, 2).frame()))
        {
            assert!(parses(&frame).contains(&true));
            for length in 0..frame.len() {
                assert_eq!(parses(&frame[..length]), [false; 4], "{length} bytes");
            }
            for _ in 0..5000 {
                let mut damaged = frame.to_vec();
                for _ in 0..random.u8(1..4) {
                    damaged[random.usize(..frame.len())] = random.u8(..);
                }
                parses(&damaged);
            }
        }
    }
}
