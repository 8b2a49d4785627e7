//! Tables of the kernel that the daemon's view leaves out, since only the doctor needs them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use evpulse_engine::Mac;
use evpulse_netlink::framing::{attributes, messages};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketType, netlink};

/// `NLM_F_REQUEST | NLM_F_DUMP`.
const DUMP_REQUEST: u16 = 0x301;
const NETLINK_HEADER_BYTES: usize = 16;
/// The kernel puts at most 32 KiB of a dump in one datagram.
const DATAGRAM_BYTES: usize = 64 << 10;

// From linux/rtnetlink.h, linux/neighbour.h and linux/if_addr.h.
const RTM_GETADDR: u16 = 22;
const RTM_GETNEIGH: u16 = 30;
const IFA_ADDRESS: u16 = 1;
const NDA_DST: u16 = 1;
const NDA_LLADDR: u16 = 2;
const NUD_REACHABLE: u16 = 0x02;
const NTF_EXT_LEARNED: u8 = 0x10;

// From linux/netfilter/nfnetlink_conntrack.h.
const CONNTRACK_GET: u16 = 0x101;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_IP_SOURCES: [u16; 2] = [1, 3];
const CTA_IP_DESTINATIONS: [u16; 2] = [2, 4];
const IPS_SEEN_REPLY: u32 = 1 << 1;
const TCP: u8 = 6;

pub struct Neighbour {
    pub ip: IpAddr,
    pub mac: Mac,
    /// A routing daemon has installed it.
    pub is_installed: bool,
    /// It has answered this host within about the last half minute.
    pub is_reachable: bool,
}

/// Counts of the TCP connections that conntrack follows.
#[derive(Clone, Copy, Default)]
pub struct Connections {
    pub answered: usize,
    pub unanswered: usize,
}

#[derive(Default)]
pub struct Dumps {
    /// By the index of their interface.
    pub neighbours: BTreeMap<u32, Vec<Neighbour>>,
    /// This host's own, on any interface.
    pub addresses: BTreeSet<IpAddr>,
    /// By `snat` address and backend. Empty if conntrack may not be read.
    pub connections: BTreeMap<(IpAddr, IpAddr), Connections>,
}

impl Dumps {
    /// Conntrack is read only for `snat` addresses, and takes `CAP_NET_ADMIN`.
    pub fn read(snat: &BTreeSet<IpAddr>) -> io::Result<Self> {
        let mut dumps = Self::default();
        dump(None, RTM_GETNEIGH, |header: &[u8; 12], rest| {
            let [_, _, _, _, a, b, c, d, e, f, flags, _] = *header;
            let neighbour = Neighbour {
                ip: ip(attribute(rest, NDA_DST)?)?,
                mac: Mac(attribute(rest, NDA_LLADDR)?.try_into().ok()?),
                is_installed: flags & NTF_EXT_LEARNED != 0,
                is_reachable: u16::from_ne_bytes([e, f]) == NUD_REACHABLE,
            };
            let interface = dumps.neighbours.entry(u32::from_ne_bytes([a, b, c, d]));
            interface.or_default().push(neighbour);
            Some(())
        })?;
        dump(None, RTM_GETADDR, |_: &[u8; 8], rest| {
            dumps.addresses.insert(ip(attribute(rest, IFA_ADDRESS)?)?);
            Some(())
        })?;
        if !snat.is_empty() {
            let count = |_: &[u8; 4], entry: &[u8]| dumps.count_connection(entry, snat);
            // Without them, the finding says that the kernel does not show it.
            let _ = dump(Some(netlink::NETFILTER), CONNTRACK_GET, count);
        }
        Ok(dumps)
    }

    fn count_connection(&mut self, entry: &[u8], snat: &BTreeSet<IpAddr>) -> Option<()> {
        let reply = attribute(entry, CTA_TUPLE_REPLY)?;
        let ends = attribute(reply, CTA_TUPLE_IP)?;
        let end = |kinds: [u16; 2]| kinds.into_iter().find_map(|it| ip(attribute(ends, it)?));
        let (own, backend) = (end(CTA_IP_DESTINATIONS)?, end(CTA_IP_SOURCES)?);
        let protocol = attribute(attribute(reply, CTA_TUPLE_PROTO)?, CTA_PROTO_NUM)?;
        let status = u32::from_be_bytes(attribute(entry, CTA_STATUS)?.try_into().ok()?);
        if protocol == [TCP] && snat.contains(&own) {
            let counts = self.connections.entry((own, backend)).or_default();
            match status & IPS_SEEN_REPLY {
                0 => counts.unanswered += 1,
                _ => counts.answered += 1,
            }
        }
        Some(())
    }
}

fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Gives `each` the fixed header and the attributes of every row, in all families. With no
/// `protocol`, it asks the routing socket.
fn dump<const HEADER: usize>(
    protocol: Option<Protocol>,
    kind: u16,
    mut each: impl FnMut(&[u8; HEADER], &[u8]) -> Option<()>,
) -> io::Result<()> {
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, protocol)?;
    let length = NETLINK_HEADER_BYTES + HEADER;
    let mut request = Vec::from((length as u32).to_ne_bytes());
    request.extend([kind, DUMP_REQUEST].into_iter().flat_map(u16::to_ne_bytes));
    request.resize(length, 0);
    net::send(&socket, &request, SendFlags::empty())?;
    let mut buffer = vec![0; DATAGRAM_BYTES];
    loop {
        let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        for message in messages(&buffer[..length]) {
            if message.is_last() {
                return message.verdict();
            }
            if let Some((header, rest)) = message.payload.split_first_chunk() {
                each(header, rest);
            }
        }
    }
}
