//! Replies as they arrive from the fabric, with checksums by etherparse.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, TcpHeader, UdpHeader};
use evpulse_engine::{Family, L3vni, Mac, Source, Vni};

pub const VNI: Vni = match Vni::new(10100) {
    Ok(vni) => vni,
    Err(_) => unreachable!(),
};
pub const UDP_PORT: u16 = 4789;
pub const SOURCE: Source = Source {
    mac: Mac([2, 0x65, 0x76, 0, 0, 1]),
    ipv4: Some(Ipv4Addr::new(10, 1, 0, 250)),
    ipv6: Some(Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, 0x250)),
};
pub const BACKEND_MAC: Mac = Mac([2, 0xbe, 0, 0, 0, 0x11]);
pub const L3VNI: L3vni = L3vni {
    vni: match Vni::new(5000) {
        Ok(vni) => vni,
        Err(_) => unreachable!(),
    },
    router_mac: Mac([2, 0x52, 0, 0, 0, 1]),
    udp_port: 4790,
    local: None,
};
/// The router MAC of the host that has `routed_backend`.
pub const REMOTE_ROUTER: Mac = Mac([2, 0x52, 0, 0, 0, 2]);

pub const SYN_ACK: u8 = 0x12;
pub const PSH_ACK: u8 = 0x18;

pub fn backend(family: Family) -> SocketAddr {
    let address = match family {
        Family::V4 => "10.1.0.11:8080",
        Family::V6 => "[fd00:1::11]:8080",
    };
    address.parse().unwrap()
}

pub fn routed_backend(family: Family) -> SocketAddr {
    let address = match family {
        Family::V4 => "10.2.0.21:8080",
        Family::V6 => "[fd00:2::21]:8080",
    };
    address.parse().unwrap()
}

/// An IP header, less what follows from its payload.
#[derive(Clone, Debug)]
pub struct Ip {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    /// Eight bytes of IPv4 options, or an IPv6 extension header, for each of these header types.
    pub extensions: Vec<u8>,
    /// The offset, in units of eight bytes, of a fragment that is not the last.
    pub fragment: Option<u16>,
}

impl Ip {
    fn new(from: IpAddr, to: IpAddr, protocol: IpNumber) -> Self {
        Self {
            from,
            to,
            protocol: protocol.0,
            extensions: Vec::new(),
            fragment: None,
        }
    }

    /// The EtherType, the headers and the payload.
    pub fn around(&self, payload: &[u8]) -> Vec<u8> {
        match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let protocol = self.protocol.into();
                let mut ip = Ipv4Header::new(0, 64, protocol, from.octets(), to.octets()).unwrap();
                ip.options = vec![1; 8 * self.extensions.len()][..].try_into().unwrap();
                ip.set_payload_len(payload.len()).unwrap();
                ip.more_fragments = self.fragment.is_some();
                ip.fragment_offset = self.fragment.unwrap_or(0).try_into().unwrap();
                ip.header_checksum = ip.calc_header_checksum();
                [&[0x08, 0], &ip.to_bytes()[..], payload].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (mut next, mut rest) = (self.protocol, payload.to_vec());
                let plain = self.extensions.iter().map(|&kind| (kind, 0));
                let fragment = self.fragment.map(|offset| (44, offset << 3 | 1));
                for (kind, word) in plain.chain(fragment).rev() {
                    let [high, low] = u16::to_be_bytes(word);
                    rest.splice(..0, [next, 0, high, low, 0, 0, 0, 0]);
                    next = kind;
                }
                let ip = Ipv6Header {
                    payload_length: rest.len() as u16,
                    next_header: next.into(),
                    hop_limit: 64,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                [&[0x86, 0xdd], &ip.to_bytes()[..], &rest].concat()
            }
            _ => panic!("the addresses of {self:?} are of two families"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub vlan: Option<u16>,
    pub outer: Ip,
    pub udp_port: u16,
    pub vxlan_flags: u8,
    pub vni: u32,
    pub to_mac: Mac,
    pub from_mac: Mac,
    pub inner: Ip,
    pub from_port: u16,
    pub to_port: u16,
    pub acknowledgement: u32,
    pub flags: u8,
    pub tcp_options: Vec<u8>,
    pub payload: Vec<u8>,
    /// In place of the right one.
    pub checksum: Option<u16>,
    /// It is a UDP datagram, which has no flags or options.
    is_datagram: bool,
}

impl Reply {
    /// A valid SYN-ACK from `backend(inner)` to `SOURCE`.
    pub fn new(outer: Family, inner: Family) -> Self {
        let [vtep, host] = match outer {
            Family::V4 => ["192.0.2.2", "192.0.2.1"],
            Family::V6 => ["2001:db8::2", "2001:db8::1"],
        }
        .map(|address| address.parse().unwrap());
        Self {
            vlan: None,
            outer: Ip::new(vtep, host, IpNumber::UDP),
            udp_port: UDP_PORT,
            vxlan_flags: 0x08,
            vni: VNI.get(),
            to_mac: SOURCE.mac,
            from_mac: BACKEND_MAC,
            inner: Ip::new(
                backend(inner).ip(),
                SOURCE.ip(inner).unwrap(),
                IpNumber::TCP,
            ),
            from_port: backend(inner).port(),
            to_port: 40000,
            acknowledgement: 0x8765_4321,
            flags: SYN_ACK,
            tcp_options: Vec::new(),
            payload: Vec::new(),
            checksum: None,
            is_datagram: false,
        }
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }

    /// The same, from `routed_backend` through `L3VNI`.
    pub fn as_routed(&self) -> Self {
        self.with(|reply| {
            (reply.vni, reply.udp_port) = (L3VNI.vni.get(), L3VNI.udp_port);
            (reply.from_mac, reply.to_mac) = (REMOTE_ROUTER, L3VNI.router_mac);
            reply.inner.from = routed_backend(Family::of(reply.inner.to)).ip();
        })
    }

    /// The same ends, in a TCP segment that follows the handshake.
    pub fn as_data_segment(&self) -> Self {
        self.with(|reply| reply.flags = PSH_ACK)
    }

    /// The same ends, in a UDP datagram.
    pub fn as_datagram(&self) -> Self {
        self.with(|reply| (reply.is_datagram, reply.inner.protocol) = (true, IpNumber::UDP.0))
    }

    /// With a payload that makes the whole frame `len` bytes long. No two of its words are alike.
    pub fn of_len(&self, len: usize) -> Self {
        let room = len + self.payload.len() - self.bytes().len();
        let words = (1_u16..).flat_map(|word| word.wrapping_mul(40503).to_be_bytes());
        self.with(|reply| reply.payload = words.take(room).collect())
    }

    /// The TCP or UDP header, and the payload.
    pub fn segment(&self) -> Vec<u8> {
        match self.is_datagram {
            true => self.udp_datagram(),
            false => self.tcp_segment(),
        }
    }

    fn udp_datagram(&self) -> Vec<u8> {
        let mut udp = UdpHeader {
            source_port: self.from_port,
            destination_port: self.to_port,
            length: (UdpHeader::LEN + self.payload.len()) as u16,
            checksum: 0,
        };
        let right = match (self.inner.from, self.inner.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                udp.calc_checksum_ipv4_raw(from.octets(), to.octets(), &self.payload)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                udp.calc_checksum_ipv6_raw(from.octets(), to.octets(), &self.payload)
            }
            _ => panic!("the addresses of {self:?} are of two families"),
        };
        udp.checksum = self.checksum.unwrap_or(right.unwrap());
        [&udp.to_bytes()[..], &self.payload].concat()
    }

    fn tcp_segment(&self) -> Vec<u8> {
        let mut tcp = TcpHeader::new(self.from_port, self.to_port, 0xfedc_ba98, 64240);
        tcp.acknowledgment_number = self.acknowledgement;
        [
            tcp.fin, tcp.syn, tcp.rst, tcp.psh, tcp.ack, tcp.urg, tcp.ece, tcp.cwr,
        ] = std::array::from_fn(|bit| self.flags >> bit & 1 == 1);
        tcp.set_options_raw(&self.tcp_options).unwrap();
        let right = match (self.inner.from, self.inner.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                tcp.calc_checksum_ipv4_raw(from.octets(), to.octets(), &self.payload)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                tcp.calc_checksum_ipv6_raw(from.octets(), to.octets(), &self.payload)
            }
            _ => panic!("the addresses of {self:?} are of two families"),
        };
        tcp.checksum = self.checksum.unwrap_or(right.unwrap());
        [&tcp.to_bytes()[..], &self.payload].concat()
    }

    /// The frame inside the tunnel.
    pub fn inner_frame(&self) -> Vec<u8> {
        [
            &self.to_mac.0[..],
            &self.from_mac.0,
            &self.inner.around(&self.segment()),
        ]
        .concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.around(&self.inner_frame())
    }

    /// Any Ethernet frame, in this reply's tunnel.
    pub fn around(&self, inner: &[u8]) -> Vec<u8> {
        let udp = [50000, self.udp_port, inner.len() as u16 + 16, 0].map(u16::to_be_bytes);
        let vxlan = [[self.vxlan_flags, 0, 0, 0], (self.vni << 8).to_be_bytes()];
        let datagram = [udp.as_flattened(), vxlan.as_flattened(), inner].concat();
        let mut frame = vec![2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2];
        if let Some(vlan) = self.vlan {
            frame.extend([0x8100, vlan].map(u16::to_be_bytes).as_flattened());
        }
        frame.extend(self.outer.around(&datagram));
        frame
    }
}
