//! A frame, built from the innermost header outwards, and the IP layer of a received one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, IpNumber, IpSlice, Ipv4Header, Ipv6ExtensionSlice, Ipv6Header,
    Ipv6Slice,
};

use super::Checksum;
use crate::Mac;

/// The source and destination of an IP packet, which are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ends {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, Ipv6Addr),
}

impl Ends {
    /// `None` if the families differ.
    pub fn new(from: IpAddr, to: IpAddr) -> Option<Self> {
        match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => Some(Self::V4(from, to)),
            (IpAddr::V6(from), IpAddr::V6(to)) => Some(Self::V6(from, to)),
            _ => None,
        }
    }

    pub fn from(self) -> IpAddr {
        match self {
            Self::V4(from, _) => from.into(),
            Self::V6(from, _) => from.into(),
        }
    }

    pub fn to(self) -> IpAddr {
        match self {
            Self::V4(_, to) => to.into(),
            Self::V6(_, to) => to.into(),
        }
    }

    #[must_use]
    pub fn reversed(self) -> Self {
        match self {
            Self::V4(from, to) => Self::V4(to, from),
            Self::V6(from, to) => Self::V6(to, from),
        }
    }

    pub(super) fn ether_type(self) -> EtherType {
        match self {
            Self::V4(..) => EtherType::IPV4,
            Self::V6(..) => EtherType::IPV6,
        }
    }

    /// The sum of the pseudo-header (RFC 9293 3.1, RFC 8200 8.1). ICMP over IPv4 has none.
    #[inline]
    pub(super) fn pseudo_header(self, protocol: IpNumber, length: u16) -> Sum16BitWords {
        if protocol == IpNumber::ICMP {
            return Sum16BitWords::new();
        }
        let mut sum = Sum16BitWords::new()
            .add_2bytes([0, protocol.0])
            .add_2bytes(length.to_be_bytes());
        match self {
            Self::V4(from, to) => sum.add_4bytes(from.octets()).add_4bytes(to.octets()),
            Self::V6(from, to) => sum.add_16bytes(from.octets()).add_16bytes(to.octets()),
        }
    }
}

/// The Internet checksum (RFC 1071) of `words`, and of others that have this `sum`.
#[inline]
pub(super) fn checksum(sum: u16, words: &[u32]) -> u16 {
    let sum = (words.iter()).fold(u64::from(sum), |sum, &word| sum + u64::from(word));
    // One's complement addition is addition modulo 0xffff, in which a sum is never written as zero.
    !(((sum + 0xfffe) % 0xffff + 1) as u16)
}

/// Version 4, with no options.
const PLAIN_IPV4: u8 = 0x45;
const DONT_FRAGMENT: u32 = 0x4000;

/// The largest frame without data is an ICMPv6 error about a SYN, inside VXLAN over tagged IPv6.
const SHORT: usize = 200;

#[derive(Clone)]
pub struct Frame<const CAPACITY: usize = SHORT> {
    bytes: [u8; CAPACITY],
    start: usize,
}

impl<const CAPACITY: usize> Frame<CAPACITY> {
    pub(super) fn new() -> Self {
        Self {
            bytes: [0; CAPACITY],
            start: CAPACITY,
        }
    }

    pub(super) fn clear(&mut self) {
        self.start = CAPACITY;
    }

    pub(super) fn length(&self) -> u16 {
        (CAPACITY - self.start) as u16
    }

    #[inline]
    pub(super) fn prepend_words<const N: usize>(&mut self, words: [u32; N]) {
        self.prepend(words.map(u32::to_be_bytes).as_flattened());
    }

    #[inline]
    pub(super) fn prepend(&mut self, header: &[u8]) {
        let end = self.start;
        self.start -= header.len();
        self.bytes[self.start..end].copy_from_slice(header);
    }

    /// Fills in the checksum at `offset` in the transport header that the frame now starts with.
    pub(super) fn seal(&mut self, offset: usize, ends: Ends, protocol: IpNumber) {
        self.bytes[self.start + offset..][..2].fill(0);
        let sum = ends.pseudo_header(protocol, self.length()).add_slice(self);
        // To UDP, zero means that there is no checksum (RFC 768).
        let checksum = match protocol {
            IpNumber::UDP => sum.to_ones_complement_with_no_zero(),
            _ => sum.ones_complement(),
        };
        self.bytes[self.start + offset..][..2].copy_from_slice(&checksum.to_ne_bytes());
    }

    #[inline]
    pub(super) fn prepend_ip(&mut self, ends: Ends, protocol: IpNumber, hop_limit: u8) {
        self.prepend_numbered_ip(ends, protocol, hop_limit, 0);
    }

    /// Only IPv4 has a place for the `identification`.
    #[inline]
    pub(super) fn prepend_numbered_ip(
        &mut self,
        ends: Ends,
        protocol: IpNumber,
        hop_limit: u8,
        identification: u16,
    ) {
        match ends {
            Ends::V4(from, to) => {
                // etherparse's header has room for options, and takes several times as long.
                let length = Ipv4Header::MIN_LEN_U16 + self.length();
                let mut words = [
                    u32::from(PLAIN_IPV4) << 24 | u32::from(length),
                    u32::from(identification) << 16 | DONT_FRAGMENT,
                    u32::from_be_bytes([hop_limit, protocol.0, 0, 0]),
                    from.to_bits(),
                    to.to_bits(),
                ];
                words[2] |= u32::from(checksum(0, &words));
                self.prepend_words(words);
            }
            Ends::V6(from, to) => {
                let header = Ipv6Header {
                    payload_length: self.length(),
                    next_header: protocol,
                    hop_limit,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                self.prepend(&header.to_bytes());
            }
        }
    }

    /// Gives the Ethernet frame other MACs, as a router does.
    pub fn set_macs(&mut self, from: Mac, to: Mac) {
        self.bytes[self.start..][..12].copy_from_slice([to.0, from.0].as_flattened());
    }

    #[inline]
    pub(super) fn prepend_ethernet(&mut self, from: Mac, to: Mac, ether_type: EtherType) {
        let header = Ethernet2Header {
            source: from.0,
            destination: to.0,
            ether_type,
        };
        self.prepend(&header.to_bytes());
    }
}

/// The address that the IP packet in an Ethernet frame goes to.
pub fn destination(frame: &[u8]) -> Option<IpAddr> {
    let packet = IpSlice::from_slice(frame.get(Ethernet2Header::LEN..)?).ok()?;
    Some(packet.destination_addr())
}

impl<const CAPACITY: usize> Default for Frame<CAPACITY> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const CAPACITY: usize> Deref for Frame<CAPACITY> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

/// As many as the filter looks past.
const MAX_EXTENSION_HEADERS: usize = 4;

/// Whether the filter would read the packet as we do. etherparse also takes a length of zero, an
/// authentication header, and the fragment header that RFC 6980 bars from neighbour discovery.
#[inline]
fn is_plain(ip: &Ipv6Slice<'_>) -> bool {
    use Ipv6ExtensionSlice::{DestinationOptions, HopByHop, Routing};
    let plain = |(place, header)| {
        place < MAX_EXTENSION_HEADERS
            && matches!(header, HopByHop(_) | Routing(_) | DestinationOptions(_))
    };
    let headers = ip.extensions();
    ip.header().payload_length() != 0
        && (headers.is_empty() || headers.clone().into_iter().enumerate().all(plain))
}

/// A whole IP packet.
pub(super) struct Packet<'a> {
    pub ends: Ends,
    pub protocol: IpNumber,
    pub hop_limit: u8,
    /// Whether the IPv4 header's checksum is right; always so for IPv6.
    pub intact: bool,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(ether_type: EtherType, bytes: &'a [u8], protocol: IpNumber) -> Option<Self> {
        Self::parse_any(ether_type, bytes).filter(|packet| packet.protocol == protocol)
    }

    #[inline]
    pub fn parse_any(ether_type: EtherType, bytes: &'a [u8]) -> Option<Self> {
        let ip = IpSlice::from_slice(bytes).ok()?;
        let ends = Ends::new(ip.source_addr(), ip.destination_addr())?;
        let (hop_limit, intact) = match &ip {
            IpSlice::Ipv4(ip) if ip.extensions().is_empty() => {
                let sum = Sum16BitWords::new().add_slice(ip.header().slice());
                (ip.header().ttl(), sum.ones_complement() == 0)
            }
            IpSlice::Ipv6(ip) if is_plain(ip) => (ip.header().hop_limit(), true),
            _ => return None,
        };
        let payload = ip.payload();
        (ends.ether_type() == ether_type && !payload.fragmented).then_some(Self {
            ends,
            protocol: payload.ip_number,
            hop_limit,
            intact,
            payload: payload.payload,
        })
    }

    /// Whether the transport checksum is right.
    pub fn verifies(&self, protocol: IpNumber) -> bool {
        self.pseudo_header(protocol)
            .add_slice(self.payload)
            .ones_complement()
            == 0
    }

    /// What the checksums of a TCP or UDP packet say, whose own header has this `field`.
    #[inline]
    pub fn checksum(&self, field: u16) -> Checksum {
        if !self.intact {
            Checksum::Wrong
        } else if self.verifies(self.protocol) {
            Checksum::Right
        } else if field.to_be() == !self.pseudo_header(self.protocol).ones_complement() {
            Checksum::Unfinished
        } else {
            Checksum::Wrong
        }
    }

    fn pseudo_header(&self, protocol: IpNumber) -> Sum16BitWords {
        // An IP header's length field has 16 bits.
        self.ends.pseudo_header(protocol, self.payload.len() as u16)
    }
}
