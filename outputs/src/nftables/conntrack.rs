//! Listing and deleting the UDP flows and the unanswered TCP SYNs that conntrack follows, and
//! listing the connections that were translated or that come from `snat` addresses.
//!
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use evpulse_engine::{Family, Protocol};

use super::netlink::{DUMP, Request, Socket, array, attribute, attributes};
use super::sets::Frontend;

const SUBSYSTEM: u16 = 1;
const GET: u16 = SUBSYSTEM << 8 | 1;
const DELETE: u16 = SUBSYSTEM << 8 | 2;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const FILTER_ORIGINAL: u16 = 1;
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PORTS: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const PROTOCOL: u16 = 1;
const DESTINATION_PORT: u16 = 3;
const SEEN_REPLY: u32 = 1 << 1;
const DESTINATION_NAT: u32 = 1 << 5;
const TCP_INFO: u16 = 1;
const TCP_STATE: u16 = 1;
const SYN_SENT: u8 = 1;
const TIME_WAIT: u8 = 7;
const CLOSE: u8 = 8;

/// The attributes of one end of a tuple: its IPv4 address, IPv6 address and port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, DESTINATION_PORT];

/// Which entries the kernel lists. It walks its whole table whatever this says, but copies only these.
#[derive(Clone, Copy)]
pub struct Filter {
    pub family: Family,
    pub protocol: Protocol,
    /// The port that the client sent to.
    pub port: Option<u16>,
}

/// A UDP flow or a TCP connection.
pub struct Entry {
    /// Where the client sent it.
    pub frontend: Frontend,
    /// Where it goes. That is the frontend's address if it was not translated.
    pub backend: SocketAddr,
    /// The address that the backend sees.
    pub source: IpAddr,
    pub is_answered: bool,
}

/// How many TCP connections have had an answer, and how many have not.
#[derive(Clone, Copy, Default)]
pub struct ConnectionCounts {
    pub answered: usize,
    pub unanswered: usize,
}

fn header(family: Family) -> [u8; 4] {
    match family {
        Family::V4 => [2, 0, 0, 0],
        Family::V6 => [10, 0, 0, 0],
    }
}

/// Hands `each` the source and the attributes of every entry that its backend sees come from one of
/// `addresses`, among those that `filter` has the kernel list.
fn list_from(
    addresses: &BTreeSet<IpAddr>,
    filter: impl Fn(&mut Request),
    mut each: impl FnMut(IpAddr, &[u8]),
) -> io::Result<()> {
    let families: BTreeSet<_> = addresses.iter().map(|&it| Family::of(it)).collect();
    for header in families.into_iter().map(header) {
        let mut dump = Request::default();
        dump.message(GET, DUMP, &header, &filter);
        Socket::open()?.query(&dump, |body| {
            let listed = body.get(header.len()..).unwrap_or_default();
            let source = attribute(listed, REPLY).and_then(|it| end(it, DESTINATION));
            if let Some(source) = source.filter(|it| addresses.contains(&it.ip())) {
                each(source.ip(), listed);
            }
        })?;
    }
    Ok(())
}

/// Those of `addresses` that open, translated connections come from, each with the connection's zone.
pub fn sources_in_use(addresses: &BTreeSet<IpAddr>) -> io::Result<BTreeSet<(IpAddr, Option<u16>)>> {
    let mut in_use = BTreeSet::new();
    list_from(addresses, only_translated, |source, listed| {
        if !is_closed(tcp_state(listed)) {
            in_use.insert((source, attribute(listed, ORIGINAL).and_then(zone)));
        }
    })?;
    Ok(in_use)
}

/// Hands `each` the frontend and the backend of every open TCP connection and every UDP flow whose
/// destination was translated. A zone in both directions is another program's.
pub fn list_translated(each: &mut dyn FnMut(Frontend, SocketAddr)) -> io::Result<()> {
    // With no family, one walk of the table lists both.
    let (header, mut dump) = ([0; 4], Request::default());
    dump.message(GET, DUMP, &header, only_translated);
    Socket::open()?.query(&dump, |body| {
        let listed = body.get(header.len()..).unwrap_or_default();
        // There may be a million of these, so each is gone through once.
        let (mut original, mut reply) = (&[][..], &[][..]);
        for (kind, value) in attributes(listed) {
            match kind {
                ORIGINAL => original = value,
                REPLY => reply = value,
                PROTOCOL_INFO if is_closed(state_in(value)) => return,
                ZONE => return,
                _ => {}
            }
        }
        if let Some((frontend, backend)) = frontend_of(original).zip(end(reply, SOURCE)) {
            each(frontend, backend);
        }
    })
}

/// `None` for a protocol that no frontend has.
fn frontend_of(original: &[u8]) -> Option<Frontend> {
    let [found] = array(attribute(original, TUPLE_PORTS)?, PROTOCOL)?;
    let mut protocols = [Protocol::Tcp, Protocol::Udp].into_iter();
    Some(Frontend {
        protocol: protocols.find(|&it| number(it) == found)?,
        zone: zone(original),
        address: end(original, DESTINATION)?,
    })
}

fn only_translated(request: &mut Request) {
    request.bytes(STATUS, &DESTINATION_NAT.to_be_bytes());
    request.bytes(STATUS_MASK, &DESTINATION_NAT.to_be_bytes());
}

fn is_closed(tcp_state: Option<u8>) -> bool {
    matches!(tcp_state, Some(TIME_WAIT | CLOSE))
}

/// The TCP connections from `addresses`, by that address and the backend's. It takes `CAP_NET_ADMIN`.
pub fn count_connections(
    addresses: &BTreeSet<IpAddr>,
) -> io::Result<BTreeMap<(IpAddr, IpAddr), ConnectionCounts>> {
    let mut counts = BTreeMap::<_, ConnectionCounts>::new();
    let count = |source, listed: &[u8]| {
        if let Some(entry) = parse(listed, Protocol::Tcp) {
            let counts = counts.entry((source, entry.backend.ip())).or_default();
            match entry.is_answered {
                true => counts.answered += 1,
                false => counts.unanswered += 1,
            }
        }
    };
    list_from(addresses, |_| {}, count)?;
    Ok(counts)
}

/// Deletes the entries that `unwanted` picks, and says how many there were.
pub fn delete(filter: Filter, unwanted: impl Fn(&Entry) -> bool) -> io::Result<usize> {
    let (mut lister, mut deleter) = (Socket::open()?, Socket::open()?);
    let header = header(filter.family);
    let mut dump = Request::default();
    dump.message(GET, DUMP, &header, |request| filter.put(request));
    let (mut deleted, mut failure) = (0, None);
    // Each goes as soon as it is listed, so that it has no time to change, and no list grows.
    lister.query(&dump, |body| {
        let listed = body.get(header.len()..).unwrap_or_default();
        let entry = parse(listed, filter.protocol).filter(|it| may_delete(it, listed));
        if failure.is_some() || !entry.is_some_and(|it| unwanted(&it)) {
            return;
        }
        let Some((tuple, id)) = attribute(listed, ORIGINAL).zip(attribute(listed, ID)) else {
            return;
        };
        // The id spares a newer entry that has the same tuple.
        let name = |request: &mut Request| {
            request.nested(ORIGINAL, |nest| nest.copy(tuple));
            request.bytes(ID, id);
        };
        match deleter.command(Request::default().message(DELETE, 0, &header, name)) {
            Ok(()) => deleted += 1,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => failure = Some(error),
        }
    })?;
    failure.map_or(Ok(deleted), Err)
}

impl Filter {
    fn put(self, request: &mut Request) {
        request.nested(ORIGINAL, |tuple| {
            tuple.nested(TUPLE_PORTS, |ports| {
                ports.bytes(PROTOCOL, &[number(self.protocol)]);
                if let Some(port) = self.port {
                    ports.bytes(DESTINATION_PORT, &port.to_be_bytes());
                }
            });
        });
        let fields = BY_PROTOCOL | self.port.map_or(0, |_| BY_DESTINATION_PORT);
        request.nested(FILTER, |filter| {
            filter.bytes(FILTER_ORIGINAL, &fields.to_ne_bytes())
        });
        if self.protocol == Protocol::Tcp {
            request.bytes(STATUS, &0_u32.to_be_bytes());
            request.bytes(STATUS_MASK, &SEEN_REPLY.to_be_bytes());
        }
    }
}

fn number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
    }
}

/// `None` for an entry of another protocol.
fn parse(listed: &[u8], protocol: Protocol) -> Option<Entry> {
    let (original, reply) = (attribute(listed, ORIGINAL)?, attribute(listed, REPLY)?);
    let entry = Entry {
        frontend: frontend_of(original)?,
        backend: end(reply, SOURCE)?,
        source: end(reply, DESTINATION)?.ip(),
        is_answered: u32::from_be_bytes(array(listed, STATUS)?) & SEEN_REPLY != 0,
    };
    (entry.frontend.protocol == protocol).then_some(entry)
}

/// False for a TCP connection that is past its SYN, and for a zone in both directions, which is
/// someone else's.
fn may_delete(entry: &Entry, listed: &[u8]) -> bool {
    let is_unanswered_syn = || !entry.is_answered && tcp_state(listed) == Some(SYN_SENT);
    attribute(listed, ZONE).is_none()
        && (entry.frontend.protocol == Protocol::Udp || is_unanswered_syn())
}

fn tcp_state(listed: &[u8]) -> Option<u8> {
    state_in(attribute(listed, PROTOCOL_INFO)?)
}

fn state_in(protocol_info: &[u8]) -> Option<u8> {
    array(attribute(protocol_info, TCP_INFO)?, TCP_STATE).map(u8::from_be_bytes)
}

fn zone(tuple: &[u8]) -> Option<u16> {
    array(tuple, TUPLE_ZONE).map(u16::from_be_bytes)
}

fn end(tuple: &[u8], [ipv4, ipv6, port]: [u16; 3]) -> Option<SocketAddr> {
    let addresses = attribute(tuple, TUPLE_ADDRESSES)?;
    let ip = array::<4>(addresses, ipv4).map(IpAddr::from);
    let ip = ip.or_else(|| array::<16>(addresses, ipv6).map(IpAddr::from))?;
    let port = array(attribute(tuple, TUPLE_PORTS)?, port)?;
    Some(SocketAddr::new(ip, u16::from_be_bytes(port)))
}
