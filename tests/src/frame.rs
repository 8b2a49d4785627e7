//! TCP inside VXLAN, read and written with none of the product's code.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use etherparse::{
    IpHeaders, LinkSlice, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TcpHeader,
    TransportSlice,
};
use evpulse_lab::plan::VXLAN_PORT;
use evpulse_lab::{Lab, Mac, Wire};

const VXLAN_HEADER: usize = 8;
const VNI_IS_VALID: u8 = 0x08;
const HOPS: u8 = 64;

/// Opens the spine's end of a host's uplink, which sees what XDP takes on the host.
pub fn tap_uplink(lab: &Lab, host: u8) -> Result<Wire> {
    lab.spine().wire(&lab.host(host).uplinks()[0].spine_port)
}

/// The flags of a TCP header, as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags(u8);

impl Flags {
    pub const SYN: Self = Self(0x02);
    pub const RST: Self = Self(0x04);
    pub const ACK: Self = Self(0x10);
    pub const SYN_ACK: Self = Self(0x12);
    pub const RST_ACK: Self = Self(0x14);

    const OFFSET: usize = 13;

    pub fn has(self, flags: Self) -> bool {
        self.0 & flags.0 == flags.0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TcpSegment {
    pub from_mac: Mac,
    pub to_mac: Mac,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub flags: Flags,
    pub sequence: u32,
    pub acknowledgement: u32,
}

/// A segment on its way between two VTEPs.
#[derive(Clone, Copy, Debug)]
pub struct Tunnelled {
    /// The sender's and the receiver's, on one link of the underlay.
    pub link: [Mac; 2],
    pub from_vtep: IpAddr,
    pub to_vtep: IpAddr,
    pub vni: u32,
    pub inner: TcpSegment,
}

impl TcpSegment {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let ([from_mac, to_mac], [from, to], TransportSlice::Tcp(tcp)) = layers(frame)? else {
            return None;
        };
        Some(Self {
            from_mac,
            to_mac,
            from: SocketAddr::new(from, tcp.source_port()),
            to: SocketAddr::new(to, tcp.destination_port()),
            flags: Flags(tcp.slice()[Flags::OFFSET]),
            sequence: tcp.sequence_number(),
            acknowledgement: tcp.acknowledgment_number(),
        })
    }

    fn frame(&self) -> Result<Vec<u8>> {
        let mut tcp = TcpHeader::new(self.from.port(), self.to.port(), self.sequence, 1024);
        tcp.acknowledgment_number = self.acknowledgement;
        [tcp.syn, tcp.ack, tcp.rst] =
            [Flags::SYN, Flags::ACK, Flags::RST].map(|flag| self.flags.has(flag));
        let mut frame = Vec::new();
        headers([self.from_mac, self.to_mac], self.from.ip(), self.to.ip())?
            .tcp_header(tcp)
            .write(&mut frame, &[])?;
        Ok(frame)
    }
}

impl Tunnelled {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (link, [from_vtep, to_vtep], TransportSlice::Udp(udp)) = layers(frame)? else {
            return None;
        };
        let (&[.., a, b, c, _], inner) = udp.payload().split_first_chunk::<VXLAN_HEADER>()?;
        Some(Self {
            link,
            from_vtep,
            to_vtep,
            vni: u32::from_be_bytes([0, a, b, c]),
            inner: TcpSegment::parse(inner).filter(|_| udp.destination_port() == VXLAN_PORT)?,
        })
    }

    /// What the receiver of this SYN would send back.
    #[must_use]
    pub fn answer(&self, flags: Flags) -> Self {
        let syn = self.inner;
        Self {
            link: [self.link[1], self.link[0]],
            from_vtep: self.to_vtep,
            to_vtep: self.from_vtep,
            vni: self.vni,
            inner: TcpSegment {
                from_mac: syn.to_mac,
                to_mac: syn.from_mac,
                from: syn.to,
                to: syn.from,
                flags,
                sequence: 0,
                acknowledgement: syn.sequence.wrapping_add(1),
            },
        }
    }

    /// The whole frame, after `edit` has changed the finished inner frame.
    pub fn frame(&self, edit: impl FnOnce(&mut [u8])) -> Result<Vec<u8>> {
        let mut inner = self.inner.frame()?;
        edit(&mut inner);
        let [_, a, b, c] = self.vni.to_be_bytes();
        let payload = [&[VNI_IS_VALID, 0, 0, 0, a, b, c, 0], &inner[..]].concat();
        let mut frame = Vec::new();
        headers(self.link, self.from_vtep, self.to_vtep)?
            .udp(VXLAN_PORT, VXLAN_PORT)
            .write(&mut frame, &payload)?;
        Ok(frame)
    }
}

/// A frame's MACs and addresses, the sender's first, and what it carries.
fn layers(frame: &[u8]) -> Option<([Mac; 2], [IpAddr; 2], TransportSlice<'_>)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let LinkSlice::Ethernet2(link) = packet.link? else {
        return None;
    };
    let ips = match packet.net? {
        NetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].map(IpAddr::from),
        NetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].map(IpAddr::from),
        NetSlice::Arp(_) => return None,
    };
    let macs = [link.source(), link.destination()].map(Mac);
    Some((macs, ips, packet.transport?))
}

fn headers(macs: [Mac; 2], from: IpAddr, to: IpAddr) -> Result<PacketBuilderStep<IpHeaders>> {
    let link = PacketBuilder::ethernet2(macs[0].0, macs[1].0);
    Ok(match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), HOPS),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), HOPS),
        _ => bail!("{from} and {to} are of different families"),
    })
}
