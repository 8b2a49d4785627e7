//! Route events and nexthop objects.

use std::io;
use std::net::IpAddr;
use std::ops::ControlFlow;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};

use super::attributes::Bytes;
use super::fib::{Encap, RTMSG, RTNH_F_DEAD, RouteHop};
use super::tables::{Query, TableReader};

pub(crate) const RTM_NEWNEXTHOP: u16 = 104;
pub(crate) const RTM_DELNEXTHOP: u16 = 105;
const RTM_GETNEXTHOP: u16 = 106;
const NHMSG: usize = 8;
const NEXTHOP_GRP: usize = 8;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_ENCAP_TYPE: u16 = 7;
const NHA_ENCAP: u16 = 8;
const NHA_FDB: u16 = 11;
const RTNH_F_LINKDOWN: u32 = 16;

/// One next hop of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gateway {
    pub device: u32,
    /// `None` where the destination is on the link.
    pub ip: Option<IpAddr>,
    pub live: bool,
}

impl Gateway {
    /// `flags` are the `RTNH_F_*` of a route, of one of its next hops or of a nexthop object.
    pub fn new(device: u32, flags: u32, ip: Option<IpAddr>) -> Self {
        let live = flags & (RTNH_F_DEAD | RTNH_F_LINKDOWN) == 0;
        Self { device, ip, live }
    }
}

/// rtnetlink's builder makes routes to add, and the kernel refuses their header in a lookup.
pub(crate) fn lookup(to: IpAddr, from: Option<IpAddr>) -> RouteMessage {
    let (family, length) = match to {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    let mut message = RouteMessage::default();
    message.header.address_family = family;
    message.header.destination_prefix_length = length;
    message.attributes = vec![RouteAttribute::Destination(to.into())];
    if let Some(from) = from {
        message.header.source_prefix_length = length;
        message.attributes.push(RouteAttribute::Source(from.into()));
    }
    message
}

/// The first and last address of a route's prefix.
pub(crate) fn route_span(payload: &[u8]) -> Option<(IpAddr, IpAddr)> {
    let message = Bytes(payload);
    let length = u32::from(message.skip(1).u8()?);
    let destination = message.skip(RTMSG).get(libc::RTA_DST).unwrap_or_default().0;
    match i32::from(message.u8()?) {
        libc::AF_INET => {
            let first = destination.try_into().unwrap_or([0; 4]);
            let last = u32::from_be_bytes(first) | u32::MAX.unbounded_shr(length);
            Some((first.into(), last.to_be_bytes().into()))
        }
        libc::AF_INET6 => {
            let first = destination.try_into().unwrap_or([0; 16]);
            let last = u128::from_be_bytes(first) | u128::MAX.unbounded_shr(length);
            Some((first.into(), last.to_be_bytes().into()))
        }
        _ => None,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Nexthop {
    pub id: u32,
    /// Whether it serves FDB rows, and so names VTEPs.
    pub is_fdb: bool,
    /// A blackhole has no device, and neither has a group.
    pub gateway: Gateway,
    encap: Encap,
    /// Empty unless it is a group.
    pub members: Vec<u32>,
}

impl Nexthop {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let attributes = message.skip(NHMSG);
        let device = attributes.get(NHA_OIF).and_then(Bytes::u32).unwrap_or(0);
        let ip = attributes.get(NHA_GATEWAY).and_then(Bytes::ip);
        let group = attributes.get(NHA_GROUP).unwrap_or_default().0;
        Some(Self {
            id: attributes.get(NHA_ID)?.u32()?,
            is_fdb: attributes.get(NHA_FDB).is_some(),
            gateway: Gateway::new(device, message.skip(4).u32()?, ip),
            encap: Encap::parse(attributes.get(NHA_ENCAP_TYPE), attributes.get(NHA_ENCAP)),
            members: (group.chunks(NEXTHOP_GRP))
                .filter_map(|member| Bytes(member).u32())
                .collect(),
        })
    }

    /// An object is never dead: the kernel deletes it instead.
    pub fn hop(&self) -> RouteHop {
        RouteHop {
            device: self.gateway.device,
            gateway: self.gateway.ip,
            encap: self.encap,
            is_dead: false,
        }
    }

    fn query(id: Option<u32>) -> Query {
        let mut payload = vec![0; NHMSG];
        if let Some(id) = id {
            let attribute = DefaultNla::new(NHA_ID, id.to_ne_bytes().into());
            payload.resize(NHMSG + attribute.buffer_len(), 0);
            attribute.emit(&mut payload[NHMSG..]);
        }
        Query {
            kind: RTM_GETNEXTHOP,
            payload,
        }
    }
}

impl TableReader {
    /// The next hops of a nexthop object, or of its members if it is a group.
    pub fn nexthop_gateways(&mut self, id: u32) -> io::Result<Vec<Gateway>> {
        let members = self.nexthop_members(id)?;
        Ok(members.iter().map(|member| member.gateway).collect())
    }

    /// A nexthop object, or its members if it is a group.
    pub fn nexthop_members(&mut self, id: u32) -> io::Result<Vec<Nexthop>> {
        let mut members = Vec::new();
        let mut wanted = vec![id];
        while let Some(id) = wanted.pop() {
            match self.get(Nexthop::query(Some(id)), Nexthop::parse)? {
                Some(single) if single.members.is_empty() => members.push(single),
                Some(group) => wanted.extend(group.members.iter().rev()),
                None => {}
            }
        }
        Ok(members)
    }

    /// The kernel resumes this dump by ID, so a change meanwhile hides no other object.
    pub fn route_nexthops(&mut self) -> io::Result<Vec<Nexthop>> {
        let mut found = Vec::new();
        self.stream(&Nexthop::query(None), |payload| {
            found.extend(Nexthop::parse(payload).filter(|nexthop| !nexthop.is_fdb));
            ControlFlow::Continue(())
        })?;
        Ok(found)
    }

    pub fn fdb_nexthops(&mut self) -> io::Result<Vec<Nexthop>> {
        self.dump(Nexthop::query(None), |payload| {
            Nexthop::parse(payload).filter(|nexthop| nexthop.is_fdb)
        })
    }
}
