//! The types and codes of ICMP errors (RFC 792, RFC 1812 5.2.7.1, RFC 4443 3).

use std::net::IpAddr;

use crate::{Family, IcmpCause};

/// An ICMP error about a packet that a check sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpError {
    pub quoted: Quoted,
    pub cause: IcmpCause,
    /// Who sent the error, unless it is the one that the quoted packet was for.
    pub sender: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quoted {
    /// A SYN or an RST. The quote may end before the flags.
    TcpSegment,
    Datagram,
    EchoRequest,
}

/// `None` unless the type says that the quoted packet was discarded. A redirect does not, and no
/// probe is too big for IPv6.
pub(super) fn cause(family: Family, [kind, code]: [u8; 2]) -> Option<IcmpCause> {
    use Family::{V4, V6};
    Some(match (family, kind, code) {
        (V4, 3, 0 | 6 | 11) | (V6, 1, 0) => IcmpCause::NetworkUnreachable,
        (V4, 3, 1 | 7 | 12) | (V6, 1, 3) => IcmpCause::HostUnreachable,
        (V4, 3, 2) | (V6, 4, 1) => IcmpCause::ProtocolUnreachable,
        (V4, 3, 3) | (V6, 1, 4) => IcmpCause::PortUnreachable,
        (V4, 3, 9 | 10 | 13) | (V6, 1, 1 | 5 | 6) => IcmpCause::Prohibited,
        (V4, 3, _) | (V6, 1, _) => IcmpCause::Unreachable,
        (V4, 11, _) | (V6, 3, _) => IcmpCause::TimeExceeded,
        (V4, 12, _) | (V6, 4, _) => IcmpCause::ParameterProblem,
        _ => return None,
    })
}

pub(super) fn type_and_code(family: Family, cause: IcmpCause) -> [u8; 2] {
    let (ipv4, ipv6) = match cause {
        IcmpCause::NetworkUnreachable => ([3, 0], [1, 0]),
        IcmpCause::HostUnreachable => ([3, 1], [1, 3]),
        IcmpCause::ProtocolUnreachable => ([3, 2], [4, 1]),
        IcmpCause::PortUnreachable => ([3, 3], [1, 4]),
        IcmpCause::Prohibited => ([3, 13], [1, 1]),
        IcmpCause::Unreachable => ([3, 5], [1, 2]),
        IcmpCause::TimeExceeded => ([11, 0], [3, 0]),
        IcmpCause::ParameterProblem => ([12, 0], [4, 0]),
    };
    match family {
        Family::V4 => ipv4,
        Family::V6 => ipv6,
    }
}
