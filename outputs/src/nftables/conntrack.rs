//! Listing and deleting the UDP flows that conntrack follows.
//!
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use evpulse_engine::{Family, Protocol};

use super::netlink::{DUMP, Request, Socket, array, attribute};
use super::sets::Frontend;

const SUBSYSTEM: u16 = 1;
const GET: u16 = SUBSYSTEM << 8 | 1;
const DELETE: u16 = SUBSYSTEM << 8 | 2;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const BY_PROTOCOL: u32 = 1 << 3;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PORTS: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const PROTOCOL: u16 = 1;
const UDP: u8 = 17;

/// The attributes of one end of a tuple: its IPv4 address, IPv6 address and port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];

/// Deletes the UDP flows that `unwanted` picks, given where each was sent and who answers it.
/// Says how many there were.
pub fn delete_udp(
    family: Family,
    unwanted: impl Fn(Frontend, SocketAddr) -> bool,
) -> io::Result<usize> {
    let mut socket = Socket::open()?;
    let header = match family {
        Family::V4 => [2, 0, 0, 0],
        Family::V6 => [10, 0, 0, 0],
    };
    let only_udp = |request: &mut Request| {
        request.nested(ORIGINAL, |tuple| {
            tuple.nested(TUPLE_PORTS, |ports| ports.bytes(PROTOCOL, &[UDP]));
        });
        request.nested(FILTER, |filter| {
            filter.bytes(FILTER_ORIGINAL, &BY_PROTOCOL.to_ne_bytes())
        });
    };
    let mut found = Vec::new();
    socket.query(
        Request::default().message(GET, DUMP, &header, only_udp),
        |body| {
            let flow = body.get(header.len()..).unwrap_or_default();
            if ends(flow).is_some_and(|(to, from)| unwanted(to, from)) {
                found.extend(
                    attribute(flow, ORIGINAL)
                        .map(<[u8]>::to_vec)
                        .zip(array::<4>(flow, ID)),
                );
            }
        },
    )?;
    for (tuple, id) in &found {
        // The id spares a newer flow that has the same tuple.
        let name = |request: &mut Request| {
            request.nested(ORIGINAL, |nest| nest.copy(tuple));
            request.bytes(ID, id);
        };
        match socket.command(Request::default().message(DELETE, 0, &header, name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(found.len())
}

/// `None` for another protocol, and for a zone in both directions: that is someone else's.
fn ends(flow: &[u8]) -> Option<(Frontend, SocketAddr)> {
    let (original, reply) = (attribute(flow, ORIGINAL)?, attribute(flow, REPLY)?);
    let protocol = array(attribute(original, TUPLE_PORTS)?, PROTOCOL)?;
    let to = Frontend {
        protocol: Protocol::Udp,
        zone: array(original, TUPLE_ZONE).map(u16::from_be_bytes),
        address: end(original, DESTINATION)?,
    };
    (protocol == [UDP] && attribute(flow, ZONE).is_none()).then_some((to, end(reply, SOURCE)?))
}

fn end(tuple: &[u8], [ipv4, ipv6, port]: [u16; 3]) -> Option<SocketAddr> {
    let addresses = attribute(tuple, TUPLE_ADDRESSES)?;
    let ip = array::<4>(addresses, ipv4).map(IpAddr::from);
    let ip = ip.or_else(|| array::<16>(addresses, ipv6).map(IpAddr::from))?;
    let port = array(attribute(tuple, TUPLE_PORTS)?, port)?;
    Some(SocketAddr::new(ip, u16::from_be_bytes(port)))
}
