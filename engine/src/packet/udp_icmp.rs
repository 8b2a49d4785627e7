//! The packets of UDP and ICMP checks (RFC 768, RFC 792, RFC 4443), in an Ethernet frame.
//!
//! Each has two ports and a token, as a TCP probe has two ports and a sequence number. An echo has
//! the backend's port for its identifier and the probe's for its sequence number, so that all of a
//! monitor's echoes are one flow to a firewall.

use etherparse::{Ethernet2Header, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};

use super::Checksum;
use super::frame::{Ends, Frame, Packet};
use crate::Mac;

const HOP_LIMIT: u8 = 64;
const UDP_CHECKSUM_OFFSET: usize = 6;
const ICMP_CHECKSUM_OFFSET: usize = 2;
/// A UDP header and the token.
const DATAGRAM_LEN: u16 = 12;

/// One family's numbers.
struct Icmp {
    protocol: IpNumber,
    echo_request: u8,
    echo_reply: u8,
    unreachable: u8,
    port_code: u8,
}

impl Icmp {
    fn of(ends: Ends) -> Self {
        match ends {
            Ends::V4(..) => Self {
                protocol: IpNumber::ICMP,
                echo_request: 8,
                echo_reply: 0,
                unreachable: 3,
                port_code: 3,
            },
            Ends::V6(..) => Self {
                protocol: IpNumber::IPV6_ICMP,
                echo_request: 128,
                echo_reply: 129,
                unreachable: 1,
                port_code: 4,
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Datagram,
    EchoRequest,
    EchoReply,
    /// "Destination unreachable", with any code, about a datagram to the host that says so. Its
    /// ports are those that an answer to the datagram would have.
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub from_mac: Mac,
    pub to_mac: Mac,
    pub ends: Ends,
    pub from_port: u16,
    pub to_port: u16,
    /// The first four bytes of data; zero if there are fewer.
    pub token: u32,
    pub form: Form,
}

impl Message {
    /// What a backend sends back to this probe.
    #[must_use]
    pub fn reply(&self, form: Form) -> Self {
        Self {
            from_mac: self.to_mac,
            to_mac: self.from_mac,
            ends: self.ends.reversed(),
            from_port: self.to_port,
            to_port: self.from_port,
            token: self.token,
            form,
        }
    }

    /// The bits that a token may have. A checksum, which may be all that is quoted of the lower
    /// half, cannot tell all ones from all zeros.
    pub const TOKEN_BITS: u32 = !1;

    /// `None` unless `frame` holds a whole packet of one of the [`Form`]s.
    pub fn parse(frame: &[u8]) -> Option<(Self, Checksum)> {
        let (ethernet, rest) = Ethernet2Header::from_slice(frame).ok()?;
        let packet = Packet::parse_any(ethernet.ether_type, rest)?;
        let (ends, icmp) = (packet.ends, Icmp::of(packet.ends));
        let (header, data) = packet.payload.split_first_chunk::<8>()?;
        let [first, second, third, fourth] = words(header);
        let token = data.first_chunk().map_or(0, |it| u32::from_be_bytes(*it));
        let (form, from_port, to_port, token) = match header[0] {
            _ if packet.protocol == IpNumber::UDP => (Form::Datagram, first, second, token),
            _ if packet.protocol != icmp.protocol => return None,
            kind if kind == icmp.echo_request => (Form::EchoRequest, fourth, third, token),
            kind if kind == icmp.echo_reply => (Form::EchoReply, third, fourth, token),
            kind if kind == icmp.unreachable => {
                let (from_port, to_port, token) = quoted(data, ends.reversed())?;
                (Form::Unreachable, to_port, from_port, token)
            }
            _ => return None,
        };
        let checksum = match packet.intact && packet.verifies(packet.protocol) {
            true => Checksum::Right,
            false => Checksum::Wrong,
        };
        let (from_mac, to_mac) = (Mac(ethernet.source), Mac(ethernet.destination));
        Some((
            Self {
                from_mac,
                to_mac,
                ends,
                from_port,
                to_port,
                token,
                form,
            },
            checksum,
        ))
    }

    pub fn frame(&self) -> Frame {
        let (icmp, mut frame) = (Icmp::of(self.ends), Frame::new());
        let (from, to) = (self.from_port, self.to_port);
        frame.prepend(&self.token.to_be_bytes());
        let header = match self.form {
            Form::Datagram => {
                self.prepend_datagram(&mut frame, self.ends, from, to);
                None
            }
            Form::EchoRequest => Some(([icmp.echo_request, 0], [to, from])),
            Form::EchoReply => Some(([icmp.echo_reply, 0], [from, to])),
            Form::Unreachable => {
                self.prepend_datagram(&mut frame, self.ends.reversed(), to, from);
                Some(([icmp.unreachable, icmp.port_code], [0, 0]))
            }
        };
        if let Some(([kind, code], rest)) = header {
            frame.prepend(rest.map(u16::to_be_bytes).as_flattened());
            frame.prepend(&[kind, code, 0, 0]);
            frame.seal(ICMP_CHECKSUM_OFFSET, self.ends, icmp.protocol);
            frame.prepend_ip(self.ends, icmp.protocol, HOP_LIMIT);
        }
        frame.prepend_ethernet(self.from_mac, self.to_mac, self.ends.ether_type());
        frame
    }

    fn prepend_datagram(&self, frame: &mut Frame, ends: Ends, from: u16, to: u16) {
        frame.prepend(
            [from, to, DATAGRAM_LEN, 0]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        frame.seal(UDP_CHECKSUM_OFFSET, ends, IpNumber::UDP);
        frame.prepend_numbered_ip(ends, IpNumber::UDP, HOP_LIMIT, (self.token >> 16) as u16);
    }
}

fn words(header: &[u8; 8]) -> [u16; 4] {
    std::array::from_fn(|word| u16::from_be_bytes([header[2 * word], header[2 * word + 1]]))
}

/// The ports and token of the datagram between `ends` that an error quotes.
fn quoted(quote: &[u8], ends: Ends) -> Option<(u16, u16, u32)> {
    let (stated, protocol, length, number) = match ends {
        Ends::V4(..) => {
            // No probe has options.
            let ip = Ipv4HeaderSlice::from_slice(quote).ok();
            let ip = ip.filter(|ip| ip.options().is_empty())?;
            let stated = Ends::V4(ip.source_addr(), ip.destination_addr());
            (
                stated,
                ip.protocol(),
                ip.slice().len(),
                Some(ip.identification()),
            )
        }
        Ends::V6(..) => {
            let ip = Ipv6HeaderSlice::from_slice(quote).ok()?;
            let stated = Ends::V6(ip.source_addr(), ip.destination_addr());
            (stated, ip.next_header(), ip.slice().len(), None)
        }
    };
    let (header, data) = quote.get(length..)?.split_first_chunk::<8>()?;
    let token = match data.first_chunk() {
        Some(token) => u32::from_be_bytes(*token),
        // RFC 792 asks for no more than the UDP header. The upper half of the token is the packet's
        // identification, and the lower half is what the checksum then lacks.
        None => {
            let upper = number?;
            let sum = ends.pseudo_header(IpNumber::UDP, DATAGRAM_LEN);
            let lower = sum.add_slice(header).add_2bytes(upper.to_be_bytes());
            u32::from(upper) << 16 | u32::from(lower.ones_complement().to_be())
        }
    };
    let [from_port, to_port, ..] = words(header);
    (stated == ends && protocol == IpNumber::UDP).then_some((from_port, to_port, token))
}
