//! VXLAN encapsulation (RFC 7348 5).

use std::net::IpAddr;

use etherparse::{EtherType, Ethernet2Header, IpNumber, SingleVlanHeader, UdpHeader};

use super::frame::{Ends, Frame, Packet};
use crate::{Hop, Vni};

const VNI_IS_VALID: u8 = 0x08;
const HOP_LIMIT: u8 = 64;
const UDP_CHECKSUM_OFFSET: usize = 6;

/// The headers that carry a VXLAN packet over the underlay.
#[derive(Clone, Copy, Debug)]
pub struct Outer {
    pub hop: Hop,
    pub ends: Ends,
    pub udp_port: u16,
    /// Picks the UDP source port, by which the underlay spreads flows over its paths.
    pub entropy: u16,
}

impl Outer {
    /// UDP over tagged IPv6.
    pub const MAX_LEN: usize = 66;
}

impl<const CAPACITY: usize> Frame<CAPACITY> {
    /// Makes an Ethernet frame the payload of a VXLAN datagram.
    pub fn prepend_vxlan(&mut self, vni: Vni) {
        let [_, high, middle, low] = vni.get().to_be_bytes();
        self.prepend(&[VNI_IS_VALID, 0, 0, 0, high, middle, low, 0]);
    }

    /// Makes the payload of a VXLAN datagram a frame for the NIC.
    pub fn prepend_outer(&mut self, outer: &Outer) {
        let udp = UdpHeader {
            // The dynamic range, as the RFC recommends.
            source_port: 0xc000 | outer.entropy,
            destination_port: outer.udp_port,
            length: UdpHeader::LEN_U16 + self.length(),
            checksum: 0,
        };
        self.prepend(&udp.to_bytes());
        // Linux drops a zero checksum over IPv6 unless it is told otherwise.
        if matches!(outer.ends, Ends::V6(..)) {
            self.seal(UDP_CHECKSUM_OFFSET, outer.ends, IpNumber::UDP);
        }
        self.prepend_ip(outer.ends, IpNumber::UDP, HOP_LIMIT);

        let mut ether_type = outer.ends.ether_type();
        if let Some(vlan) = outer.hop.vlan {
            self.prepend(&ether_type.0.to_be_bytes());
            self.prepend(&vlan.to_be_bytes());
            ether_type = EtherType::VLAN_TAGGED_FRAME;
        }
        self.prepend_ethernet(outer.hop.source_mac, outer.hop.next_mac, ether_type);
    }
}

/// A received VXLAN packet. The outer checksums are not read: the inner ones cover what matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    pub vni: Vni,
    pub inner: &'a [u8],
}

impl<'a> Envelope<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let (ethernet, mut rest) = Ethernet2Header::from_slice(frame).ok()?;
        let mut ether_type = ethernet.ether_type;
        if ether_type == EtherType::VLAN_TAGGED_FRAME {
            let (tag, untagged) = SingleVlanHeader::from_slice(rest).ok()?;
            (ether_type, rest) = (tag.ether_type, untagged);
        }
        let packet = Packet::parse(ether_type, rest, IpNumber::UDP)?;
        let (_, datagram) = UdpHeader::from_slice(packet.payload).ok()?;
        let (&[flags, _, _, _, high, middle, low, _], inner) = datagram.split_first_chunk()?;
        (flags & VNI_IS_VALID != 0).then_some(Self {
            from: packet.ends.from(),
            to: packet.ends.to(),
            vni: Vni::new(u32::from_be_bytes([0, high, middle, low])).ok()?,
            inner,
        })
    }
}
