//! The filter and the engine each parse a reply, one in C and one in Rust. On generated and mutated
//! frames they must agree on what is one, but for the differences that `Difference` lists.
//!
//! `SEED=2` tries other frames.

#[path = "../../../fuzz/targets/src/checksums.rs"]
pub mod checksums;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use evpulse_ebpf::{DropReason, MAX_FRAME};
use evpulse_engine::packet::{Checksum, Ends, Envelope, Flags, Form, Message, Quoted, TcpSegment};
use evpulse_engine::{Family, IcmpCause, PROBE_PORTS};
use fastrand::Rng;

use crate::support::frame::{BACKEND_MAC, Reply, SOURCE, SYN_ACK, UDP_PORT, VNI, backend};
use crate::support::rig::{self, Rig, Verdict, in_every_layout};

const FRAMES: usize = 100_000;
const ETHERNET: usize = 14;

/// What only one of the two looks at. Whoever is inside the tunnel can cause none of those that keep
/// a reply from the engine but `Oversized`, which is dropped.
#[derive(Debug)]
enum Difference {
    // The filter leaves these to the engine.
    OuterVersionOrLength,
    ResetWithoutAck,
    MisplacedHopByHop,
    QuoteOfAnotherPacket,
    // The filter keeps these from the engine.
    OtherUdpPort,
    OuterExtensions,
    Oversized,
}

fn the_filter_redirects_what_the_engine_takes_for_a_reply(rig: Rig) {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let mut counts = BTreeMap::<String, usize>::new();
    // The other layouts differ only in how the outer headers are read, and emulation is slow.
    let is_linear = rig.runner.layout == rig::Layout::Linear;
    let frames = if is_linear { FRAMES } else { FRAMES / 5 };
    for _ in 0..frames {
        let frame = generate(&mut rng);
        let (verdict, reply) = (rig.verdict_on(&frame), engine(&frame));
        let class = match (verdict, reply) {
            (Verdict::Redirect, Some(kind)) => Some(kind.to_owned()),
            (Verdict::Redirect, None) => only_the_engine_checks(&frame).map(|it| format!("{it:?}")),
            (_, Some(_)) => only_the_filter_checks(&frame).map(|it| format!("{it:?}")),
            (Verdict::Drop(reason), None) => Some(reason.name().to_owned()),
            (Verdict::Pass, None) => Some("passed".to_owned()),
        };
        let class = class.unwrap_or_else(|| {
            panic!("seed {seed}: the filter says {verdict:?}, the engine {reply:?}: {frame:02x?}")
        });
        *counts.entry(class).or_default() += 1;
    }
    println!("{counts:#?}");
    // Agreement means little unless the frames reach every verdict.
    let drops = DropReason::ALL.into_iter();
    // This source has no rate to speak of, and takes no datagrams.
    let drops = drops.filter(|it| {
        ![
            DropReason::RateLimit,
            DropReason::DataRateLimit,
            DropReason::UdpChecksum,
        ]
        .contains(it)
    });
    let others = [
        "syn-ack",
        "rst-ack",
        "echo",
        "unreachable",
        "rejected-segment",
        "rejected-echo",
        "passed",
    ];
    for class in drops.map(DropReason::name).chain(others) {
        assert!(
            counts.get(class) >= Some(&(frames / 1000)),
            "{class}: {counts:#?}"
        );
    }
}

/// The kind of reply that the engine reads, if it is one that a probe of the rig could have drawn.
fn engine(frame: &[u8]) -> Option<&'static str> {
    let inner = Envelope::parse(frame).filter(|it| it.vni == VNI)?.inner;
    let (kind, macs, ends, ports) = match (TcpSegment::parse(inner), Message::parse(inner)) {
        (Some((it, Checksum::Right)), _) => {
            let kind = match it.flags {
                Flags::SynAck => "syn-ack",
                Flags::RstAck => "rst-ack",
                Flags::Syn | Flags::Rst => return None,
            };
            let ports = (it.from_port, it.to_port);
            (kind, (it.from_mac, it.to_mac), it.ends, ports)
        }
        (_, Some((it, Checksum::Right))) => {
            let kind = match it.form {
                Form::EchoReply => "echo",
                Form::Error(error) => match error.quoted {
                    Quoted::Datagram => "unreachable",
                    Quoted::TcpSegment => "rejected-segment",
                    Quoted::EchoRequest => "rejected-echo",
                },
                Form::Datagram | Form::EchoRequest => return None,
            };
            let ports = (it.from_port, it.to_port);
            (kind, (it.from_mac, it.to_mac), it.ends, ports)
        }
        _ => return None,
    };
    let ours = macs == (BACKEND_MAC, SOURCE.mac)
        && SocketAddr::new(ends.from(), ports.0) == backend(Family::of(ends.from()))
        && SOURCE.has(ends.to())
        && PROBE_PORTS.contains(&ports.1);
    ours.then_some(kind)
}

/// The IP packet of a frame that one of the two has read as a reply, so that all is within bounds.
struct Layout<'a> {
    header: &'a [u8],
    /// Whether the version is the EtherType's, and the length that of the rest of the frame.
    exact: bool,
    /// The type of each header after the first, ending with the transport's.
    chain: Vec<u8>,
    transport: &'a [u8],
}

impl<'a> Layout<'a> {
    fn of(frame: &'a [u8]) -> Self {
        let tag = if frame[12..14] == [0x81, 0] { 4 } else { 0 };
        let ip = &frame[ETHERNET + tag..];
        let word = |at: usize| usize::from(u16::from_be_bytes([ip[at], ip[at + 1]]));
        let (version, length, mut chain, mut start) = match frame[12 + tag] {
            0x08 => (4, word(2), vec![ip[9]], usize::from(ip[0] & 0x0f) * 4),
            _ => (6, word(4) + 40, vec![ip[6]], 40),
        };
        let header = &ip[..start];
        while matches!(chain.last(), Some(0 | 43 | 60)) {
            chain.push(ip[start]);
            start += 8 * (usize::from(ip[start + 1]) + 1);
        }
        Self {
            header,
            exact: (ip[0] >> 4, length) == (version, ip.len()),
            chain,
            transport: ip.get(start..length).unwrap_or_default(),
        }
    }

    /// Whether it is an ICMP error that does not quote a whole probe from its destination.
    fn misquotes(&self) -> bool {
        let (version, addresses, least) = match (self.chain.last(), self.transport[0]) {
            (Some(1), 3 | 11 | 12) => (4, 12..20, 20 + 8),
            // Only TCP has its token in its first eight bytes.
            (Some(58), 1 | 3 | 4) if self.transport.get(8 + 6) == Some(&6) => (6, 8..40, 40 + 8),
            (Some(58), 1 | 3 | 4) => (6, 8..40, 40 + 8 + 4),
            _ => return false,
        };
        let quote = &self.transport[8..];
        let (_, to) = self.header[addresses.clone()].split_at(addresses.len() / 2);
        quote.len() < least || quote[0] >> 4 != version || !quote[addresses].starts_with(to)
    }
}

fn only_the_engine_checks(frame: &[u8]) -> Option<Difference> {
    let outer = Layout::of(frame);
    if !outer.exact {
        return Some(Difference::OuterVersionOrLength);
    }
    let inner = Layout::of(&outer.transport[16..]);
    if inner.chain.last() == Some(&6) && inner.transport[13] & 0x17 == 0x04 {
        Some(Difference::ResetWithoutAck)
    } else if inner.chain[1..].contains(&0) {
        Some(Difference::MisplacedHopByHop)
    } else {
        inner
            .misquotes()
            .then_some(Difference::QuoteOfAnotherPacket)
    }
}

fn only_the_filter_checks(frame: &[u8]) -> Option<Difference> {
    let outer = Layout::of(frame);
    if frame.len() > MAX_FRAME {
        Some(Difference::Oversized)
    } else if outer.chain != [17] {
        Some(Difference::OuterExtensions)
    } else if outer.transport[2..4] != UDP_PORT.to_be_bytes() {
        Some(Difference::OtherUdpPort)
    } else {
        None
    }
}

fn generate(rng: &mut Rng) -> Vec<u8> {
    let family = |rng: &mut Rng| Family::BOTH[rng.usize(..2)];
    let seldom = |rng: &mut Rng| rng.u8(..8) == 0;
    let extensions = |rng: &mut Rng, most| {
        let count = if seldom(rng) { rng.usize(1..=most) } else { 0 };
        (0..count)
            .map(|_| [0, 43, 43, 60, 60, 60, 44][rng.usize(..7)])
            .collect()
    };
    let mut reply = Reply::new(family(rng), family(rng));
    reply.vlan = rng.bool().then(|| rng.u16(..));
    reply.outer.extensions = extensions(rng, 2);
    reply.inner.extensions = extensions(rng, 5);
    reply.inner.fragment = (rng.u8(..32) == 0).then(|| rng.u16(..2));
    reply.to_port = [rng.u16(..), rng.u16(1020..1028)][usize::from(seldom(rng))];
    reply.flags = [SYN_ACK, SYN_ACK, 0x14, rng.u8(..)][rng.usize(..4)];
    reply.tcp_options = vec![1; 4 * rng.usize(..3)];
    if seldom(rng) {
        reply.payload = (0..rng.usize(..160)).map(|_| rng.u8(..)).collect();
    }

    let mut inner = match rng.usize(..5) {
        0 => message(&reply, Form::EchoReply, rng),
        1 | 2 => {
            let quoted = [Quoted::Datagram, Quoted::TcpSegment, Quoted::EchoRequest];
            let causes = [
                IcmpCause::Prohibited,
                IcmpCause::TimeExceeded,
                IcmpCause::ParameterProblem,
            ];
            let form = Form::error(quoted[rng.usize(..3)], causes[rng.usize(..3)]);
            message(&reply, form, rng)
        }
        _ => reply.inner_frame(),
    };
    for _ in 0..rng.usize(..3) {
        mutate(&mut inner, rng);
    }
    if !seldom(rng) {
        checksums::mend(&mut inner);
    }
    let mut frame = reply.around(&inner);
    if seldom(rng) {
        mutate(&mut frame, rng);
    }
    frame
}

/// An ICMP message in the IP packet of `reply`, and with its payload. Some lack their token.
fn message(reply: &Reply, form: Form, rng: &mut Rng) -> Vec<u8> {
    let message = Message {
        from_mac: reply.from_mac,
        to_mac: reply.to_mac,
        ends: Ends::new(reply.inner.from, reply.inner.to).unwrap(),
        from_port: reply.from_port,
        to_port: reply.to_port,
        token: rng.u32(..),
        form,
    };
    let (frame, mut ip) = (message.frame(), reply.inner.clone());
    let header;
    (ip.protocol, header) = if ip.to.is_ipv4() { (1, 20) } else { (58, 40) };
    let cut = if rng.u8(..8) == 0 { 4 } else { 0 };
    let icmp = [&frame[ETHERNET + header..frame.len() - cut], &reply.payload].concat();
    let mut frame = [&frame[..12], &ip.around(&icmp)].concat();
    checksums::mend(&mut frame);
    frame
}

/// It leaves an Ethernet header, since the kernel runs the filter on nothing shorter.
pub fn mutate(frame: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..frame.len());
    match rng.u8(..16) {
        0 => frame.truncate(at.max(ETHERNET)),
        1 => frame.insert(at, rng.u8(..)),
        2 => frame.extend(vec![0; rng.usize(1..20)]),
        3..=6 => frame[at] = rng.u8(..),
        7..=9 => frame[at] = [0, 1, 6, 17, 43, 44, 51, 58, 60, 0x45, 0xff][rng.usize(..11)],
        _ => frame[at] ^= 1 << rng.u8(..8),
    }
}

in_every_layout!(the_filter_redirects_what_the_engine_takes_for_a_reply,);
