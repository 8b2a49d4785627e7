//! The packets of UDP and ICMP checks (RFC 768, RFC 792, RFC 4443), and ICMP errors about the
//! packets of any check, in an Ethernet frame.
//!
//! Each has two ports and a token, as a TCP probe has two ports and a sequence number. An echo has
//! the backend's port for its identifier and the probe's for its sequence number, so that all of a
//! monitor's echoes are one flow to a firewall.

use etherparse::{Ethernet2Header, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};

use super::frame::{Ends, Frame, Packet};
use super::icmp_error::{self, IcmpError, Quoted};
use super::{Checksum, Flags, TcpSegment};
use crate::{Family, IcmpCause, Mac};

const HOP_LIMIT: u8 = 64;
pub(super) const UDP_CHECKSUM_OFFSET: usize = 6;
const ICMP_CHECKSUM_OFFSET: usize = 2;
/// A UDP or ICMP header, and the token.
const PROBE_LEN: u16 = 12;

/// One family's numbers.
struct Icmp {
    protocol: IpNumber,
    echo_request: u8,
    echo_reply: u8,
}

impl Icmp {
    fn of(ends: Ends) -> Self {
        match ends {
            Ends::V4(..) => Self {
                protocol: IpNumber::ICMP,
                echo_request: 8,
                echo_reply: 0,
            },
            Ends::V6(..) => Self {
                protocol: IpNumber::IPV6_ICMP,
                echo_request: 128,
                echo_reply: 129,
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Datagram,
    EchoRequest,
    EchoReply,
    /// Its addresses and ports are those that an answer to the quoted packet would have.
    Error(IcmpError),
}

impl Form {
    /// What a host says about a datagram to a closed port.
    pub const PORT_UNREACHABLE: Self = Self::error(Quoted::Datagram, IcmpCause::PortUnreachable);

    /// An error from the host that the quoted packet was for.
    pub const fn error(quoted: Quoted, cause: IcmpCause) -> Self {
        Self::Error(IcmpError {
            quoted,
            cause,
            sender: None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub from_mac: Mac,
    pub to_mac: Mac,
    pub ends: Ends,
    pub from_port: u16,
    pub to_port: u16,
    /// The first four bytes of data; zero if there are fewer. Of TCP, the sequence number.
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

    /// The error that a firewall sends about this SYN or RST.
    pub fn rejecting(segment: &TcpSegment, cause: IcmpCause) -> Self {
        Self {
            from_mac: segment.to_mac,
            to_mac: segment.from_mac,
            ends: segment.ends.reversed(),
            from_port: segment.to_port,
            to_port: segment.from_port,
            token: segment.sequence,
            form: Form::error(Quoted::TcpSegment, cause),
        }
    }

    /// The bits that a token may have. A checksum, which may be all that is quoted of the lower
    /// half, cannot tell all ones from all zeros.
    pub const TOKEN_BITS: u32 = !1;

    /// `None` unless `frame` holds a whole packet of one of the [`Form`]s.
    pub fn parse(frame: &[u8]) -> Option<(Self, Checksum)> {
        let (ethernet, rest) = Ethernet2Header::from_slice(frame).ok()?;
        let packet = Packet::parse_any(ethernet.ether_type, rest)?;
        let (mut ends, icmp) = (packet.ends, Icmp::of(packet.ends));
        let (header, data) = packet.payload.split_first_chunk::<8>()?;
        let [first, second, third, fourth] = words(header);
        let token = data.first_chunk().map_or(0, |it| u32::from_be_bytes(*it));
        let (form, from_port, to_port, token) = match header[0] {
            _ if packet.protocol == IpNumber::UDP => (Form::Datagram, first, second, token),
            _ if packet.protocol != icmp.protocol => return None,
            kind if kind == icmp.echo_request => (Form::EchoRequest, fourth, third, token),
            kind if kind == icmp.echo_reply => (Form::EchoReply, third, fourth, token),
            kind => {
                let cause = icmp_error::cause(Family::of(ends.to()), [kind, header[1]])?;
                let quote = Quote::parse(data, ends)?;
                let error = IcmpError {
                    quoted: quote.kind,
                    cause,
                    sender: Some(ends.from()).filter(|&it| it != quote.ends.to()),
                };
                ends = quote.ends.reversed();
                (
                    Form::Error(error),
                    quote.to_port,
                    quote.from_port,
                    quote.token,
                )
            }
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
        let mut frame = self.packet();
        frame.prepend_ethernet(self.from_mac, self.to_mac, self.ends.ether_type());
        frame
    }

    /// From the IP header on.
    fn packet(&self) -> Frame {
        let (icmp, from, to) = (Icmp::of(self.ends), self.from_port, self.to_port);
        let echo = |kind, identifier, sequence| [u16::from(kind) << 8, 0, identifier, sequence];
        let (protocol, header) = match self.form {
            Form::Datagram => (IpNumber::UDP, [from, to, PROBE_LEN, 0]),
            Form::EchoRequest => (icmp.protocol, echo(icmp.echo_request, to, from)),
            Form::EchoReply => (icmp.protocol, echo(icmp.echo_reply, from, to)),
            Form::Error(error) => return self.error_packet(error),
        };
        let checksum_offset = match protocol {
            IpNumber::UDP => UDP_CHECKSUM_OFFSET,
            _ => ICMP_CHECKSUM_OFFSET,
        };
        let mut frame = Frame::new();
        frame.prepend(&self.token.to_be_bytes());
        frame.prepend(header.map(u16::to_be_bytes).as_flattened());
        frame.seal(checksum_offset, self.ends, protocol);
        frame.prepend_numbered_ip(self.ends, protocol, HOP_LIMIT, (self.token >> 16) as u16);
        frame
    }

    fn error_packet(&self, error: IcmpError) -> Frame {
        let mut frame = match error.quoted {
            Quoted::Datagram => self.reply(Form::Datagram).packet(),
            Quoted::EchoRequest => self.reply(Form::EchoRequest).packet(),
            Quoted::TcpSegment => TcpSegment {
                from_mac: self.to_mac,
                to_mac: self.from_mac,
                ends: self.ends.reversed(),
                from_port: self.to_port,
                to_port: self.from_port,
                sequence: self.token,
                acknowledgement: 0,
                flags: Flags::Syn,
            }
            .packet(),
        };
        let (source, protocol) = (self.ends.to(), Icmp::of(self.ends).protocol);
        let ends = error.sender.and_then(|sender| Ends::new(sender, source));
        let ends = ends.unwrap_or(self.ends);
        let [kind, code] = icmp_error::type_and_code(Family::of(source), error.cause);
        frame.prepend(&[kind, code, 0, 0, 0, 0, 0, 0]);
        frame.seal(ICMP_CHECKSUM_OFFSET, ends, protocol);
        frame.prepend_ip(ends, protocol, HOP_LIMIT);
        frame
    }
}

fn words(header: &[u8; 8]) -> [u16; 4] {
    std::array::from_fn(|word| u16::from_be_bytes([header[2 * word], header[2 * word + 1]]))
}

/// The packet that an error is about.
struct Quote {
    kind: Quoted,
    ends: Ends,
    from_port: u16,
    to_port: u16,
    token: u32,
}

impl Quote {
    /// `None` unless a check could have sent it, from where the error between `error_ends` goes.
    fn parse(quote: &[u8], error_ends: Ends) -> Option<Self> {
        let (ends, protocol, length, number) = match error_ends {
            Ends::V4(..) => {
                // No probe has options.
                let ip = Ipv4HeaderSlice::from_slice(quote).ok();
                let ip = ip.filter(|ip| ip.options().is_empty())?;
                let ends = Ends::V4(ip.source_addr(), ip.destination_addr());
                (
                    ends,
                    ip.protocol(),
                    ip.slice().len(),
                    Some(ip.identification()),
                )
            }
            Ends::V6(..) => {
                let ip = Ipv6HeaderSlice::from_slice(quote).ok()?;
                let ends = Ends::V6(ip.source_addr(), ip.destination_addr());
                (ends, ip.next_header(), ip.slice().len(), None)
            }
        };
        let (header, data) = quote.get(length..)?.split_first_chunk::<8>()?;
        let join = |upper: u16, lower: u16| u32::from(upper) << 16 | u32::from(lower);
        let token_in_data = || match data.first_chunk() {
            Some(token) => Some(u32::from_be_bytes(*token)),
            // RFC 792 asks for no more than the header. The upper half of the token is the packet's
            // identification, and the lower half is what the checksum then lacks.
            None => {
                let upper = number.unwrap_or(0);
                let sum = ends.pseudo_header(protocol, PROBE_LEN);
                let lower = sum.add_slice(header).add_2bytes(upper.to_be_bytes());
                Some(join(upper, lower.ones_complement().to_be()))
            }
        };
        let (icmp, [first, second, third, fourth]) = (Icmp::of(ends), words(header));
        let (kind, from_port, to_port, token) = match protocol {
            IpNumber::TCP => (Quoted::TcpSegment, first, second, join(third, fourth)),
            IpNumber::UDP => (Quoted::Datagram, first, second, token_in_data()?),
            _ if (protocol, header[0]) == (icmp.protocol, icmp.echo_request) => {
                (Quoted::EchoRequest, fourth, third, token_in_data()?)
            }
            _ => return None,
        };
        (ends.from() == error_ends.to()).then_some(Self {
            kind,
            ends,
            from_port,
            to_port,
            token,
        })
    }
}
