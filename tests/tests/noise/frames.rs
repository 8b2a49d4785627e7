//! What a noisy station sends to the source, and what the source may send back.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Result, bail};
use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use evpulse_lab::plan::VXLAN_PORT;
use evpulse_lab::{Backend, Family, Mac, SOURCE_IPS, SOURCE_MAC, VNI};

pub const NOBODY: Mac = Mac([2, 0x6e, 0x6f, 0x6e, 0x65, 0]);
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

/// Frames that differ with `turn`, so that keeping anything of each would cost memory.
pub struct Noise {
    /// The source must not answer these.
    pub junk: Vec<Vec<u8>>,
    /// The source answers each of these.
    pub requests: Vec<Vec<u8>>,
    /// Duplicate Address Detection, which calls for an answer to every host.
    pub dad_probe: Vec<u8>,
    /// An ARP request in the name of a MAC that nobody has, whose answer the bridge would flood.
    pub spoofed_request: Vec<u8>,
}

impl Noise {
    /// `port` is one that is probed, so that the replies get past the filter.
    pub fn new(station: &Backend, port: u16, turn: u32) -> Result<Self> {
        let (mac, random) = (station.mac(), turn.wrapping_mul(0x9e37_79b9));
        let [a, b, c, d] = random.to_be_bytes();
        let to_port = 1024.max(random as u16);
        let arp_from = |ip: [u8; 4]| arp_request(mac, ip);
        let mut junk = Vec::new();
        for (family, source) in Family::BOTH.into_iter().zip(SOURCE_IPS) {
            let ip = || headers(mac, station.ip(family), source);
            let reply = |from_port| anyhow::Ok(ip()?.tcp(from_port, to_port, 0, 1024).ack(random));
            let mut frames: [Vec<u8>; 4] = Default::default();
            reply(port)?.syn().write(&mut frames[0], &[])?;
            reply(port)?.rst().write(&mut frames[1], &[])?;
            reply(to_port)?.syn().write(&mut frames[2], &[])?;
            // A tunnel of the station's own, with an ARP request for the other tenant's source.
            let [_, x, y, z] = VNI.to_be_bytes();
            let tunnelled = [&[8, 0, 0, 0, x, y, z, 0][..], &arp_from([198, 18, 0, 99])].concat();
            (ip()?.udp(VXLAN_PORT, VXLAN_PORT)).write(&mut frames[3], &tunnelled)?;

            let mut damaged = frames[0].clone();
            let place = 14 + random as usize % (damaged.len() - 14);
            damaged[place] ^= a | 1;
            let cut = frames[0][..place].to_vec();
            junk.extend(frames.into_iter().chain([damaged, cut]));
        }
        let stranger = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(random) << 8 | 1);
        let mut spoofed_request = arp_from([10, b, c, d]);
        spoofed_request[22..28].copy_from_slice(&NOBODY.0);
        Ok(Self {
            junk,
            spoofed_request,
            requests: vec![arp_from([10, b, c, d]), solicitation(mac, stranger)?],
            dad_probe: solicitation(mac, Ipv6Addr::UNSPECIFIED)?,
        })
    }
}

/// Whether this is an ARP reply or a neighbour advertisement.
pub fn is_answer(frame: &[u8]) -> bool {
    let has = |at: usize, bytes: &[u8]| frame.get(at..).is_some_and(|it| it.starts_with(bytes));
    (has(12, &ARP) && has(20, &[0, 2]))
        || (has(12, &IPV6) && has(20, &[ICMPV6]) && has(54, &[ADVERTISEMENT]))
}

/// A gratuitous ARP, or an unsolicited neighbour advertisement that overrides.
pub fn announcement(mac: Mac, ip: IpAddr) -> Result<Vec<u8>> {
    const OVERRIDE: u8 = 0x20;
    let mut frame = Vec::new();
    match ip {
        IpAddr::V4(ip) => {
            frame = arp_request(mac, ip.octets());
            frame[..6].fill(0xff);
            frame[38..].copy_from_slice(&ip.octets());
        }
        IpAddr::V6(ip) => {
            let all_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
            PacketBuilder::ethernet2(mac.0, [0x33, 0x33, 0, 0, 0, 1])
                .ipv6(ip.octets(), all_nodes.octets(), 255)
                .icmpv6_raw(ADVERTISEMENT, 0, [OVERRIDE, 0, 0, 0])
                .write(&mut frame, &[&ip.octets()[..], &[2, 1], &mac.0].concat())?;
        }
    }
    Ok(frame)
}

fn headers(mac: Mac, from: IpAddr, to: IpAddr) -> Result<PacketBuilderStep<IpHeaders>> {
    let link = PacketBuilder::ethernet2(mac.0, SOURCE_MAC.0);
    Ok(match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => bail!("{from} and {to} are of different families"),
    })
}

fn source() -> ([u8; 4], [u8; 16]) {
    let [IpAddr::V4(v4), IpAddr::V6(v6)] = SOURCE_IPS else {
        unreachable!("the lab's source has IPv4, then IPv6");
    };
    (v4.octets(), v6.octets())
}

fn arp_request(mac: Mac, from: [u8; 4]) -> Vec<u8> {
    let link = [&SOURCE_MAC.0[..], &mac.0, &ARP].concat();
    let fixed = [0, 1, 8, 0, 6, 4, 0, 1];
    [&link[..], &fixed, &mac.0, &from, &[0; 6], &source().0].concat()
}

fn solicitation(mac: Mac, from: Ipv6Addr) -> Result<Vec<u8>> {
    let target = source().1;
    let [.., a, b, c] = target;
    let group = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c];
    let mut body = target.to_vec();
    if !from.is_unspecified() {
        body.extend([1, 1].into_iter().chain(mac.0));
    }
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac.0, [0x33, 0x33, 0xff, a, b, c])
        .ipv6(from.octets(), group, 255)
        .icmpv6_raw(SOLICITATION, 0, [0; 4])
        .write(&mut frame, &body)?;
    Ok(frame)
}
