//! Routes and nexthop objects.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::GetRoute;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage};

use super::Socket;
use super::attributes::Bytes;
use super::socket::Request;

pub(crate) const RTM_NEWNEXTHOP: u16 = 104;
pub(crate) const RTM_DELNEXTHOP: u16 = 105;
const RTM_GETNEXTHOP: u16 = 106;
const RTMSG: usize = 12;
const RTNEXTHOP: usize = 8;
const NHMSG: usize = 8;
const NEXTHOP_GRP: usize = 8;
const RTA_VIA: u16 = 18;
const RTA_NH_ID: u16 = 30;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_FDB: u16 = 11;
const RTNH_F_DEAD: u32 = 1;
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
    fn new(device: u32, flags: u32, ip: Option<Bytes>) -> Self {
        Self {
            device,
            ip: ip.and_then(Bytes::ip),
            live: flags & (RTNH_F_DEAD | RTNH_F_LINKDOWN) == 0,
        }
    }

    fn of_route(device: u32, flags: u32, attributes: Bytes) -> Self {
        // RTA_VIA starts with a family, which for IPv4 over IPv6 is not the route's.
        let via = || Some(attributes.get(RTA_VIA)?.skip(2));
        Self::new(
            device,
            flags,
            attributes.get(libc::RTA_GATEWAY).or_else(via),
        )
    }
}

pub(crate) struct RouteEntry<'a>(Bytes<'a>);

impl<'a> RouteEntry<'a> {
    pub fn new(payload: &'a [u8]) -> Self {
        Self(Bytes(payload))
    }

    fn get(&self, kind: u16) -> Option<Bytes<'a>> {
        self.0.skip(RTMSG).get(kind)
    }

    /// The first and last address of its prefix.
    pub fn span(&self) -> Option<(IpAddr, IpAddr)> {
        let length = u32::from(self.0.skip(1).u8()?);
        let destination = self.get(libc::RTA_DST).unwrap_or_default().0;
        match i32::from(self.0.u8()?) {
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

    pub fn gateways(&self) -> Vec<Gateway> {
        let only = self.get(libc::RTA_OIF).and_then(|device| {
            let flags = self.0.skip(8).u32()?;
            Some(Gateway::of_route(device.u32()?, flags, self.0.skip(RTMSG)))
        });
        let mut rest = self.get(libc::RTA_MULTIPATH).unwrap_or_default();
        let several = std::iter::from_fn(|| {
            let length = usize::from(rest.u16()?);
            let attributes = Bytes(rest.0.get(RTNEXTHOP..length)?);
            let (flags, device) = (rest.skip(2).u8()?, rest.skip(4).u32()?);
            rest = rest.skip(length.next_multiple_of(4));
            Some(Gateway::of_route(device, flags.into(), attributes))
        });
        only.into_iter().chain(several).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Nexthop {
    pub id: u32,
    /// Whether it serves FDB rows, and so names VTEPs.
    pub is_fdb: bool,
    pub gateway: Gateway,
    /// Empty unless it is a group.
    pub members: Vec<u32>,
}

impl Nexthop {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let attributes = message.skip(NHMSG);
        let device = attributes.get(NHA_OIF).and_then(Bytes::u32).unwrap_or(0);
        let group = attributes.get(NHA_GROUP).unwrap_or_default().0;
        Some(Self {
            id: attributes.get(NHA_ID)?.u32()?,
            is_fdb: attributes.get(NHA_FDB).is_some(),
            gateway: Gateway::new(device, message.skip(4).u32()?, attributes.get(NHA_GATEWAY)),
            members: (group.chunks(NEXTHOP_GRP))
                .filter_map(|member| Bytes(member).u32())
                .collect(),
        })
    }

    fn request(id: Option<u32>) -> Request {
        let mut payload = vec![0; NHMSG];
        if let Some(id) = id {
            let attribute = DefaultNla::new(NHA_ID, id.to_ne_bytes().into());
            payload.resize(NHMSG + attribute.buffer_len(), 0);
            attribute.emit(&mut payload[NHMSG..]);
        }
        Request {
            kind: RTM_GETNEXTHOP,
            payload,
        }
    }
}

fn lookup(to: IpAddr, from: Option<IpAddr>) -> RouteMessage {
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

/// The route that matches a destination.
pub(crate) struct MatchingRoute {
    pub is_local: bool,
    pub prefix: u8,
    /// `None` if it has several next hops.
    pub device: Option<u32>,
}

impl Socket {
    pub fn matching_route(&mut self, to: IpAddr, mark: u32) -> io::Result<Option<MatchingRoute>> {
        let mut request = lookup(to, None);
        request.header.flags = RouteFlags::FibMatch;
        request.attributes.push(RouteAttribute::Mark(mark));
        self.get(GetRoute(request), |payload| {
            let route = RouteEntry::new(payload);
            Some(MatchingRoute {
                is_local: route.0.skip(7).u8()? == libc::RTN_LOCAL,
                prefix: route.0.skip(1).u8()?,
                device: route.get(libc::RTA_OIF).and_then(Bytes::u32),
            })
        })
    }

    /// The source address that the kernel would choose.
    pub fn source_towards(&mut self, to: IpAddr) -> io::Result<IpAddr> {
        let source = self.get(GetRoute(lookup(to, None)), |payload| {
            RouteEntry::new(payload).get(libc::RTA_PREFSRC)?.ip()
        })?;
        source.ok_or_else(|| io::Error::other("this host has no address to send from"))
    }

    /// Every next hop of the matching route, where a plain lookup would pick one.
    pub fn gateways(&mut self, to: IpAddr, from: Option<IpAddr>) -> io::Result<Vec<Gateway>> {
        let mut request = lookup(to, from);
        request.header.flags = RouteFlags::FibMatch;
        let found = self.get(GetRoute(request), |payload| {
            let route = RouteEntry::new(payload);
            Some((route.gateways(), route.get(RTA_NH_ID).and_then(Bytes::u32)))
        })?;
        match found.unwrap_or_default() {
            // With `nexthop_compat_mode` off, a route only names its nexthop object.
            (gateways, Some(id)) if gateways.is_empty() => self.nexthop_gateways(id),
            (gateways, _) => Ok(gateways),
        }
    }

    fn nexthop_gateways(&mut self, id: u32) -> io::Result<Vec<Gateway>> {
        let mut gateways = Vec::new();
        let mut wanted = vec![id];
        while let Some(id) = wanted.pop() {
            match self.get(Nexthop::request(Some(id)), Nexthop::parse)? {
                Some(single) if single.members.is_empty() => gateways.push(single.gateway),
                Some(group) => wanted.extend(group.members.iter().rev()),
                None => {}
            }
        }
        Ok(gateways)
    }

    pub fn fdb_nexthops(&mut self) -> io::Result<Vec<Nexthop>> {
        self.dump(Nexthop::request(None), |payload| {
            Nexthop::parse(payload).filter(|nexthop| nexthop.is_fdb)
        })
    }
}
