//! TCP segments without data, in an Ethernet frame.

use etherparse::{Ethernet2Header, IpNumber, TcpHeader, TcpSlice};

use super::frame::{Ends, Frame, Packet};
use crate::Mac;
use crate::stream::MAX_SEGMENT_SIZE;

const WINDOW: u16 = 64_240;
/// The maximum segment size. Firewalls often take a SYN without one for a flood's.
const SYN_OPTIONS: [u8; 4] = {
    let [high, low] = MAX_SEGMENT_SIZE.to_be_bytes();
    [2, 4, high, low]
};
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

    pub fn frame(&self) -> Frame {
        let mut frame = self.packet();
        frame.prepend_ethernet(self.from_mac, self.to_mac, self.ends.ether_type());
        frame
    }

    /// From the IP header on.
    #[inline]
    pub(super) fn packet(&self) -> Frame {
        let window = match self.flags {
            Flags::Syn | Flags::SynAck => WINDOW,
            Flags::Rst | Flags::RstAck => 0,
        };
        let mut header = TcpHeader::new(self.from_port, self.to_port, self.sequence, window);
        header.acknowledgment_number = self.acknowledgement;
        header.syn = matches!(self.flags, Flags::Syn | Flags::SynAck);
        header.rst = !header.syn;
        header.ack = matches!(self.flags, Flags::SynAck | Flags::RstAck);
        if self.flags == Flags::Syn {
            header.options = SYN_OPTIONS.into();
        }

        let mut frame = Frame::new();
        frame.prepend(&header.to_bytes());
        frame.seal(CHECKSUM_OFFSET, self.ends, IpNumber::TCP);
        frame.prepend_ip(self.ends, IpNumber::TCP, HOP_LIMIT);
        frame
    }
}
