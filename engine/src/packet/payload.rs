//! The TCP segments and UDP datagrams of checks that carry data, in an Ethernet frame.

use etherparse::{Ethernet2Header, IpNumber, TcpSlice, UdpHeader, UdpSlice};

use super::frame::{Ends, Frame, Packet};
use super::{Checksum, tcp, udp_icmp};
use crate::stream::MAX_SEGMENT_SIZE;
use crate::{Mac, Protocol};

const HOP_LIMIT: u8 = 64;
/// The most data, behind the longest TCP header.
const MAX_BYTES: usize = MAX_SEGMENT_SIZE as usize + 60;
/// That in IPv6, inside VXLAN over tagged IPv6.
const CAPACITY: usize = MAX_BYTES + 128;

pub type LongFrame = Frame<CAPACITY>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Payload<'a> {
    pub from_mac: Mac,
    pub to_mac: Mac,
    pub ends: Ends,
    pub protocol: Protocol,
    pub from_port: u16,
    pub to_port: u16,
    /// A whole TCP segment, or the data of a datagram.
    pub bytes: &'a [u8],
}

impl<'a> Payload<'a> {
    /// `None` unless `frame` holds a whole TCP segment or UDP datagram.
    pub fn parse(frame: &'a [u8]) -> Option<(Self, Checksum)> {
        let (ethernet, rest) = Ethernet2Header::from_slice(frame).ok()?;
        let packet = Packet::parse_any(ethernet.ether_type, rest)?;
        let (protocol, ports, bytes, checksum) = match packet.protocol {
            IpNumber::TCP => {
                let tcp = TcpSlice::from_slice(packet.payload).ok()?;
                let ports = (tcp.source_port(), tcp.destination_port());
                let checksum = packet.checksum(tcp.checksum());
                (Protocol::Tcp, ports, packet.payload, checksum)
            }
            IpNumber::UDP => {
                let udp = UdpSlice::from_slice(packet.payload).ok()?;
                let ports = (udp.source_port(), udp.destination_port());
                let checksum = match (udp.checksum(), packet.ends) {
                    // Only over IPv4 may a sender leave it out (RFC 8200 8.1).
                    (0, Ends::V4(..)) if packet.intact => Checksum::Right,
                    (field, _) => packet.checksum(field),
                };
                (Protocol::Udp, ports, udp.payload(), checksum)
            }
            _ => return None,
        };
        let payload = Self {
            from_mac: Mac(ethernet.source),
            to_mac: Mac(ethernet.destination),
            ends: packet.ends,
            protocol,
            from_port: ports.0,
            to_port: ports.1,
            bytes,
        };
        Some((payload, checksum))
    }

    pub fn tcp(&self) -> Option<TcpSlice<'a>> {
        let is_tcp = self.protocol == Protocol::Tcp;
        TcpSlice::from_slice(self.bytes).ok().filter(|_| is_tcp)
    }

    /// `None` as for [`Self::write`].
    pub fn frame(&self) -> Option<LongFrame> {
        let mut frame = Frame::new();
        self.write(&mut frame)?;
        Some(frame)
    }

    /// Replaces what `frame` holds, which costs less than a new one. A TCP segment gets its ports
    /// and its checksum here. `None` if it is too long, or is no segment.
    pub fn write<'f>(&self, frame: &'f mut LongFrame) -> Option<&'f mut LongFrame> {
        if self.bytes.len() > MAX_BYTES {
            return None;
        }
        frame.clear();
        let (protocol, checksum_offset) = match self.protocol {
            Protocol::Tcp => {
                self.tcp()?;
                frame.prepend(&self.bytes[size_of::<[u16; 2]>()..]);
                (IpNumber::TCP, tcp::CHECKSUM_OFFSET)
            }
            Protocol::Udp => {
                frame.prepend(self.bytes);
                let length = UdpHeader::LEN_U16 + frame.length();
                frame.prepend([length, 0].map(u16::to_be_bytes).as_flattened());
                (IpNumber::UDP, udp_icmp::UDP_CHECKSUM_OFFSET)
            }
        };
        let ports = [self.from_port, self.to_port];
        frame.prepend(ports.map(u16::to_be_bytes).as_flattened());
        frame.seal(checksum_offset, self.ends, protocol);
        frame.prepend_ip(self.ends, protocol, HOP_LIMIT);
        frame.prepend_ethernet(self.from_mac, self.to_mac, self.ends.ether_type());
        Some(frame)
    }
}
