//! TCP segments without data, in an Ethernet frame.

use etherparse::{Ethernet2Header, IpNumber, TcpHeader, TcpSlice};

use super::frame::{Ends, Frame, Packet, checksum};
use crate::Mac;
use crate::stream::MAX_SEGMENT_SIZE;

const SYN: u32 = 0x02;
const RST: u32 = 0x04;
const ACK: u32 = 0x10;
const WINDOW: u32 = 64_240;
/// The maximum segment size. Firewalls often take a SYN without one for a flood's.
const SYN_OPTIONS: u32 = 0x0204 << 16 | MAX_SEGMENT_SIZE as u32;
const HOP_LIMIT: u8 = 64;
pub(super) const CHECKSUM_OFFSET: usize = 16;

/// The combinations of flags that a check meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flags {
    Syn,
    SynAck,
    Rst,
    RstAck,
}

/// What the checksums of a received segment say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Right,
    /// The TCP field holds the pseudo-header's sum: the sender left the rest to a NIC, and the frame
    /// has met only software links.
    Unfinished,
    Wrong,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpSegment {
    pub from_mac: Mac,
    pub to_mac: Mac,
    pub ends: Ends,
    pub from_port: u16,
    pub to_port: u16,
    pub sequence: u32,
    pub acknowledgement: u32,
    pub flags: Flags,
}

impl TcpSegment {
    /// What a backend sends back to this SYN.
    #[must_use]
    pub fn reply(&self, flags: Flags, sequence: u32) -> Self {
        Self {
            from_mac: self.to_mac,
            to_mac: self.from_mac,
            ends: self.ends.reversed(),
            from_port: self.to_port,
            to_port: self.from_port,
            sequence,
            acknowledgement: self.sequence.wrapping_add(1),
            flags,
        }
    }

    /// `None` unless `frame` holds a whole TCP segment with one of the [`Flags`].
    pub fn parse(frame: &[u8]) -> Option<(Self, Checksum)> {
        let (ethernet, rest) = Ethernet2Header::from_slice(frame).ok()?;
        let packet = Packet::parse(ethernet.ether_type, rest, IpNumber::TCP)?;
        let tcp = TcpSlice::from_slice(packet.payload).ok()?;
        let flags = match (tcp.syn(), tcp.rst(), tcp.ack(), tcp.fin()) {
            (true, false, false, false) => Flags::Syn,
            (true, false, true, false) => Flags::SynAck,
            (false, true, false, false) => Flags::Rst,
            (false, true, true, false) => Flags::RstAck,
            _ => return None,
        };
        let segment = Self {
            from_mac: Mac(ethernet.source),
            to_mac: Mac(ethernet.destination),
            ends: packet.ends,
            from_port: tcp.source_port(),
            to_port: tcp.destination_port(),
            sequence: tcp.sequence_number(),
            acknowledgement: tcp.acknowledgment_number(),
            flags,
        };
        Some((segment, packet.checksum(tcp.checksum())))
    }

    #[inline]
    pub fn frame(&self) -> Frame {
        let mut frame = self.packet();
        frame.prepend_ethernet(self.from_mac, self.to_mac, self.ends.ether_type());
        frame
    }

    /// From the IP header on.
    #[inline]
    pub(super) fn packet(&self) -> Frame {
        let (flags, window) = match self.flags {
            Flags::Syn => (SYN, WINDOW),
            Flags::SynAck => (SYN | ACK, WINDOW),
            Flags::Rst => (RST, 0),
            Flags::RstAck => (RST | ACK, 0),
        };
        let mut frame = Frame::new();
        let mut options = 0;
        if self.flags == Flags::Syn {
            options = SYN_OPTIONS;
            frame.prepend_words([options]);
        }
        let length = TcpHeader::MIN_LEN as u16 + frame.length();
        let mut words = [
            u32::from(self.from_port) << 16 | u32::from(self.to_port),
            self.sequence,
            self.acknowledgement,
            u32::from(length / 4) << 28 | flags << 16 | window,
            // They are summed in the place of the checksum and the urgent pointer, which are zero.
            options,
        ];
        let pseudo_header = self.ends.pseudo_header(IpNumber::TCP, length);
        words[4] = u32::from(checksum(
            u16::from_be(!pseudo_header.ones_complement()),
            &words,
        )) << 16;
        frame.prepend_words(words);
        frame.prepend_ip(self.ends, IpNumber::TCP, HOP_LIMIT);
        frame
    }
}
