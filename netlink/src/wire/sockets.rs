//! Listening TCP sockets. The layouts are those of `linux/inet_diag.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::attributes::Bytes;
use super::framing::MAX_DATAGRAM;
use super::tables::{Query, TableReader};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u32 = 10;
const INET_DIAG_REQ_V2: usize = 56;
const INET_DIAG_MSG: usize = 72;
const INET_DIAG_SKV6ONLY: u16 = 11;

pub(crate) struct ListeningSocket {
    pub address: SocketAddr,
    /// The device that it is bound to.
    pub device: Option<u32>,
    pub is_ipv6_only: bool,
}

impl ListeningSocket {
    fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let ip = match i32::from(message.u8()?) {
            libc::AF_INET => IpAddr::from(*message.skip(8).0.first_chunk::<4>()?),
            _ => IpAddr::from(*message.skip(8).0.first_chunk::<16>()?),
        };
        let ipv6_only = message.skip(INET_DIAG_MSG).get(INET_DIAG_SKV6ONLY);
        Some(Self {
            address: SocketAddr::new(ip, u16::from_be(message.skip(4).u16()?)),
            device: Some(message.skip(40).u32()?).filter(|&it| it != 0),
            is_ipv6_only: ipv6_only.and_then(Bytes::u8) == Some(1),
        })
    }
}

impl TableReader {
    pub fn listening_sockets() -> io::Result<Vec<ListeningSocket>> {
        let mut reader = Self::of_protocol(NETLINK_SOCK_DIAG, MAX_DATAGRAM)?;
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut payload = vec![family as u8, libc::IPPROTO_TCP as u8, 0, 0];
            payload.extend((1_u32 << TCP_LISTEN).to_ne_bytes());
            payload.resize(INET_DIAG_REQ_V2, 0);
            let kind = SOCK_DIAG_BY_FAMILY;
            sockets.extend(reader.dump(Query { kind, payload }, ListeningSocket::parse)?);
        }
        Ok(sockets)
    }
}
