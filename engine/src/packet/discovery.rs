//! ARP (RFC 826, RFC 5227) and neighbour discovery (RFC 4861), as one kind of message.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, ArpPacketSlice, EtherType, Ethernet2Header, IpNumber,
};

use super::frame::{Ends, Frame, Packet};
use crate::Mac;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_ADDRESS_OPTION: u8 = 1;
const TARGET_ADDRESS_OPTION: u8 = 2;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// A router would have lowered it, so it shows that the sender is on the link.
const HOP_LIMIT: u8 = 255;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discovery {
    /// `mac` asks who has `ends.to()`. Its own address is unspecified if it asks in order to take
    /// that address: an ARP probe, or Duplicate Address Detection.
    Solicitation { mac: Mac, ends: Ends },
    /// `mac` has `ends.from()`, and says so to `to`, which may be everyone.
    Advertisement {
        mac: Mac,
        ends: Ends,
        to: Mac,
        /// It may replace a MAC that is known, as that of a proxy or an anycast host may not
        /// (RFC 4861 7.2.5). ARP always does.
        overrides: bool,
    },
}

impl Discovery {
    /// Asks who has `ip` without claiming any address of the tenant.
    pub fn probe(mac: Mac, ip: IpAddr) -> Self {
        let ends = match ip {
            IpAddr::V4(ip) => Ends::V4(Ipv4Addr::UNSPECIFIED, ip),
            // Not from `::`, since a bridge with neigh_suppress swallows the multicast answer.
            IpAddr::V6(ip) => Ends::V6(link_local(mac), ip),
        };
        Self::Solicitation { mac, ends }
    }

    /// The answer of the address's owner.
    pub fn answer(mac: Mac, ends: Ends, to: Mac) -> Self {
        let overrides = true;
        Self::Advertisement {
            mac,
            ends,
            to,
            overrides,
        }
    }

    /// The MAC that speaks, and the address that it speaks from.
    pub fn speaker(self) -> (Mac, IpAddr) {
        let (Self::Solicitation { mac, ends } | Self::Advertisement { mac, ends, .. }) = self;
        (mac, ends.from())
    }

    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (ethernet, rest) = Ethernet2Header::from_slice(frame).ok()?;
        let message = match ethernet.ether_type {
            EtherType::ARP => parse_arp(&ethernet, rest),
            _ => parse_neighbour_discovery(&ethernet, rest),
        }?;
        message.speaker().0.is_unicast().then_some(message)
    }

    pub fn frame(self) -> Frame {
        match self {
            Self::Solicitation { mac, ends } => match ends {
                Ends::V4(from, target) => arp(ArpOperation::REQUEST, mac, from, None, target),
                Ends::V6(from, target) => {
                    let group = solicited_node(target);
                    let head = [SOLICITATION, 0, 0, 0, 0, 0, 0, 0];
                    let option = (!from.is_unspecified()).then_some(SOURCE_ADDRESS_OPTION);
                    let ends = Ends::V6(from, group);
                    neighbour_discovery(head, target, option, ends, mac, multicast_mac(group))
                }
            },
            Self::Advertisement {
                mac,
                ends,
                to,
                overrides,
            } => match ends {
                Ends::V4(from, asker) => arp(ArpOperation::REPLY, mac, from, Some(to), asker),
                Ends::V6(target, asker) => {
                    // RFC 4861 7.2.4.
                    let (flags, asker, to) = if asker.is_unspecified() || !to.is_unicast() {
                        (0, ALL_NODES, multicast_mac(ALL_NODES))
                    } else {
                        (SOLICITED, asker, to)
                    };
                    let flags = if overrides { flags | OVERRIDE } else { flags };
                    let head = [ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
                    let ends = Ends::V6(target, asker);
                    neighbour_discovery(head, target, Some(TARGET_ADDRESS_OPTION), ends, mac, to)
                }
            },
        }
    }
}

fn parse_arp(ethernet: &Ethernet2Header, bytes: &[u8]) -> Option<Discovery> {
    let arp = ArpPacketSlice::from_slice(bytes).ok()?;
    let arp = ArpEthIpv4Packet::try_from(arp.to_packet()).ok()?;
    let mac = Mac(arp.sender_mac);
    let ends = Ends::V4(arp.sender_ipv4_addr(), arp.target_ipv4_addr());
    let to = Mac(ethernet.destination);
    match arp.operation {
        // A request for the sender's own address is an announcement (RFC 5227 2.3).
        ArpOperation::REQUEST if arp.sender_ipv4 != arp.target_ipv4 => {
            Some(Discovery::Solicitation { mac, ends })
        }
        ArpOperation::REQUEST | ArpOperation::REPLY => Some(Discovery::answer(mac, ends, to)),
        _ => None,
    }
}

/// Applies the validity checks of RFC 4861 7.1.
fn parse_neighbour_discovery(ethernet: &Ethernet2Header, bytes: &[u8]) -> Option<Discovery> {
    let packet = Packet::parse(ethernet.ether_type, bytes, IpNumber::IPV6_ICMP)?;
    let Ends::V6(from, to) = packet.ends else {
        return None;
    };
    let (&[kind, code, _, _, flags, ..], rest) = packet.payload.split_first_chunk::<8>()?;
    let (&target, options) = rest.split_first_chunk::<16>()?;
    let target = Ipv6Addr::from(target);
    let valid = code == 0
        && packet.hop_limit == HOP_LIMIT
        && !target.is_multicast()
        && !from.is_multicast()
        && packet.verifies(IpNumber::IPV6_ICMP);
    let sender = Mac(ethernet.source);
    match kind {
        SOLICITATION if valid => {
            let stated = link_address(options, SOURCE_ADDRESS_OPTION)?;
            let well_formed =
                !from.is_unspecified() || (stated.is_none() && to == solicited_node(target));
            well_formed.then_some(Discovery::Solicitation {
                mac: stated.unwrap_or(sender),
                ends: Ends::V6(from, target),
            })
        }
        ADVERTISEMENT if valid && !(to.is_multicast() && flags & SOLICITED != 0) => {
            let stated = link_address(options, TARGET_ADDRESS_OPTION)?;
            Some(Discovery::Advertisement {
                mac: stated.unwrap_or(sender),
                overrides: stated.is_some() && flags & OVERRIDE != 0,
                ends: Ends::V6(target, to),
                to: Mac(ethernet.destination),
            })
        }
        _ => None,
    }
}

/// The address in the option of type `wanted`; the outer `None` means that an option is malformed.
fn link_address(mut options: &[u8], wanted: u8) -> Option<Option<Mac>> {
    let mut found = None;
    while let [kind, units, ..] = *options {
        let (option, rest) = options.split_at_checked(usize::from(units) * 8)?;
        let address = option.get(2..)?;
        if kind == wanted {
            found = Some(Mac(address.try_into().ok()?));
        }
        options = rest;
    }
    Some(found)
}

fn arp(
    operation: ArpOperation,
    mac: Mac,
    from: Ipv4Addr,
    to: Option<Mac>,
    target: Ipv4Addr,
) -> Frame {
    let packet = ArpEthIpv4Packet {
        operation,
        sender_mac: mac.0,
        sender_ipv4: from.octets(),
        target_mac: to.filter(|to| to.is_unicast()).unwrap_or(Mac::ZERO).0,
        target_ipv4: target.octets(),
    };
    let mut frame = Frame::new();
    frame.prepend(&packet.to_bytes());
    frame.prepend_ethernet(mac, to.unwrap_or(Mac::BROADCAST), EtherType::ARP);
    frame
}

fn neighbour_discovery(
    head: [u8; 8],
    target: Ipv6Addr,
    option: Option<u8>,
    ends: Ends,
    from: Mac,
    to: Mac,
) -> Frame {
    let mut frame = Frame::new();
    if let Some(kind) = option {
        frame.prepend(&from.0);
        frame.prepend(&[kind, 1]);
    }
    frame.prepend(&target.octets());
    frame.prepend(&head);
    frame.seal(2, ends, IpNumber::IPV6_ICMP);
    frame.prepend_ip(ends, IpNumber::IPV6_ICMP, HOP_LIMIT);
    frame.prepend_ethernet(from, to, EtherType::IPV6);
    frame
}

/// RFC 4291 2.7.1.
fn solicited_node(ip: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | (ip.to_bits() & 0x00ff_ffff))
}

/// RFC 2464 7.
fn multicast_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    Mac([0x33, 0x33, a, b, c, d])
}

/// RFC 2464 5.
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    let identifier = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(identifier))
}
