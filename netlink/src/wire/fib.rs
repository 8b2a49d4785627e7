//! The routes of a routing table, with all that says where they lead.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::ControlFlow;

use evpulse_engine::Prefix;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::GetRoute;
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage};

use super::attributes::Bytes;
use super::framing::{errno, unless_absent};
use super::neighbour::PROTOCOL;
use super::route::lookup;
use super::tables::{Query, TableReader};

pub(crate) const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;

pub(super) const RTMSG: usize = 12;
const RTNEXTHOP: usize = 8;
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTA_ENCAP: u16 = 22;
const RTA_NH_ID: u16 = 30;
pub(super) const RTNH_F_DEAD: u32 = 1;
const LWTUNNEL_ENCAP_IP: u16 = 2;
const LWTUNNEL_ENCAP_IP6: u16 = 4;
/// These two have the same numbers for IPv4 and IPv6 tunnels.
const LWTUNNEL_IP_ID: u16 = 1;
const LWTUNNEL_IP_DST: u16 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub table: u32,
    pub destination: IpAddr,
    pub prefix_len: u8,
    pub metric: u32,
    pub action: Action,
}

/// What a route does with a packet. Many routes have the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Action {
    pub protocol: u8,
    /// An IPv4 route's `src`. The route goes when that address does.
    pub source: Option<IpAddr>,
    pub delivery: Delivery,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Delivery {
    Hops(Vec<RouteHop>),
    /// A nexthop object or group. The copy of its hops that a route may also have is ignored.
    Object(u32),
    /// To this host, on this device.
    Local(u32),
    /// No unicast packet gets through. It has the route's `RTN_*` type.
    Refused(u8),
}

/// One next hop of a route, or what a nexthop object has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RouteHop {
    pub device: u32,
    /// `None` where the destination is on the link.
    pub gateway: Option<IpAddr>,
    pub encap: Encap,
    /// The kernel passes it over.
    pub is_dead: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Encap {
    None,
    /// `encap ip` or `encap ip6`, which an `external` VXLAN device carries out.
    Tunnel {
        vni: u32,
        vtep: IpAddr,
    },
    Other,
}

impl Encap {
    pub(super) fn parse(kind: Option<Bytes>, settings: Option<Bytes>) -> Self {
        let tunnel = || {
            let settings = settings?;
            let id = u64::from_be_bytes(*settings.get(LWTUNNEL_IP_ID)?.0.first_chunk()?);
            Some(Self::Tunnel {
                vni: id.try_into().ok()?,
                vtep: settings.get(LWTUNNEL_IP_DST)?.ip()?,
            })
        };
        match kind.and_then(Bytes::u16) {
            None => Self::None,
            Some(LWTUNNEL_ENCAP_IP | LWTUNNEL_ENCAP_IP6) => tunnel().unwrap_or(Self::Other),
            Some(_) => Self::Other,
        }
    }
}

/// The attributes that describe one hop, whether a route has them or one of its next hops does.
#[derive(Default)]
struct HopAttributes<'a> {
    gateway: Option<IpAddr>,
    encap_kind: Option<Bytes<'a>>,
    encap: Option<Bytes<'a>>,
}

impl<'a> HopAttributes<'a> {
    fn take(&mut self, kind: u16, value: Bytes<'a>) {
        match kind {
            libc::RTA_GATEWAY => self.gateway = value.ip(),
            // An IPv4 route's IPv6 next hop (RFC 8950), after its family.
            RTA_VIA => self.gateway = value.skip(2).ip(),
            RTA_ENCAP_TYPE => self.encap_kind = Some(value),
            RTA_ENCAP => self.encap = Some(value),
            _ => {}
        }
    }

    fn hop(self, device: u32, flags: u32) -> RouteHop {
        RouteHop {
            device,
            gateway: self.gateway,
            encap: Encap::parse(self.encap_kind, self.encap),
            is_dead: flags & RTNH_F_DEAD != 0,
        }
    }
}

fn multipath(mut rest: Bytes) -> Vec<RouteHop> {
    let hops = std::iter::from_fn(|| {
        let length = usize::from(rest.u16()?);
        let hop = Bytes(rest.0.get(..length)?);
        let (flags, device) = (hop.skip(2).u8()?, hop.skip(4).u32()?);
        rest = rest.skip(length.next_multiple_of(4));
        let mut attributes = HopAttributes::default();
        for (kind, value) in hop.skip(RTNEXTHOP).attributes() {
            attributes.take(kind, value);
        }
        Some(attributes.hop(device, flags.into()))
    });
    hops.collect()
}

/// The table of a route, without a look at the rest of it.
pub(crate) fn route_table(payload: &[u8]) -> Option<u32> {
    let message = Bytes(payload);
    match message.skip(4).u8()? {
        // The header has room for one byte.
        libc::RT_TABLE_COMPAT => message.skip(RTMSG).get(libc::RTA_TABLE)?.u32(),
        table => Some(table.into()),
    }
}

impl Route {
    /// `None` also for what no probe can match: a route for some sources or some TOS, and a cached one.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let [family, prefix_len, source_len, tos, _, protocol, _, kind] = *payload.first_chunk()?;
        let flags = message.skip(8).u32()?;
        let (mut destination, bits) = match i32::from(family) {
            libc::AF_INET => (IpAddr::from(Ipv4Addr::UNSPECIFIED), 32),
            libc::AF_INET6 => (IpAddr::from(Ipv6Addr::UNSPECIFIED), 128),
            _ => return None,
        };
        if prefix_len > bits || source_len != 0 || tos != 0 || flags & libc::RTM_F_CLONED != 0 {
            return None;
        }
        let (mut metric, mut device, mut source, mut object, mut hops) = (0, 0, None, None, None);
        let mut only_hop = HopAttributes::default();
        for (kind, value) in message.skip(RTMSG).attributes() {
            match kind {
                libc::RTA_DST => {
                    destination =
                        (value.ip()).filter(|ip| ip.is_ipv4() == destination.is_ipv4())?;
                }
                libc::RTA_PRIORITY => metric = value.u32()?,
                libc::RTA_OIF => device = value.u32()?,
                libc::RTA_PREFSRC => source = value.ip().filter(IpAddr::is_ipv4),
                libc::RTA_MULTIPATH => hops = Some(value),
                RTA_NH_ID => object = value.u32(),
                _ => only_hop.take(kind, value),
            }
        }
        let delivery = match (kind, object, hops) {
            // A route is shown as a blackhole while its nexthop object is one.
            (libc::RTN_UNICAST | libc::RTN_BLACKHOLE, Some(id), _) => Delivery::Object(id),
            (libc::RTN_UNICAST, None, Some(hops)) => Delivery::Hops(multipath(hops)),
            (libc::RTN_UNICAST, None, None) => Delivery::Hops(vec![only_hop.hop(device, flags)]),
            (libc::RTN_LOCAL, ..) => Delivery::Local(device),
            _ => Delivery::Refused(kind),
        };
        Some(Self {
            table: route_table(payload)?,
            destination,
            prefix_len,
            metric,
            action: Action {
                protocol,
                source,
                delivery,
            },
        })
    }
}

const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];

fn route_dump(family: AddressFamily, filter: impl FnOnce(&mut RouteMessage)) -> Query {
    let mut message = RouteMessage::default();
    message.header.address_family = family;
    message.header.table = libc::RT_TABLE_UNSPEC;
    filter(&mut message);
    GetRoute(message).into()
}

impl TableReader {
    /// Hands over the routes of a table, which need not exist. One that is deleted meanwhile can make
    /// the kernel leave out another.
    pub fn stream_routes(&mut self, table: u32, mut each: impl FnMut(Route)) -> io::Result<()> {
        (FAMILIES.into_iter()).try_for_each(|family| self.stream_family(family, table, &mut each))
    }

    fn stream_family(
        &mut self,
        family: AddressFamily,
        table: u32,
        mut each: impl FnMut(Route),
    ) -> io::Result<()> {
        let query = route_dump(family, |it| {
            it.attributes.push(RouteAttribute::Table(table))
        });
        let dumped = self.stream(&query, |payload| {
            // Where a family is missing from the kernel, it answers with all the others.
            let of_family = payload.first() == Some(&family.into());
            let route = Route::parse(payload).filter(|it| of_family && it.table == table);
            route.into_iter().for_each(&mut each);
            ControlFlow::Continue(())
        });
        unless_absent(dumped).map(drop)
    }

    /// The routes of every table that have our protocol number.
    pub fn marked_routes(&mut self) -> io::Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in FAMILIES {
            let query = route_dump(family, |it| it.header.protocol = PROTOCOL.into());
            self.stream(&query, |payload| {
                let of_family = payload.first() == Some(&family.into());
                routes.extend(
                    Route::parse(payload).filter(|it| of_family && it.action.protocol == PROTOCOL),
                );
                ControlFlow::Continue(())
            })?;
        }
        Ok(routes)
    }

    /// The host route that takes packets to `ip` in `table`, whoever wrote it. Any other holder's comes
    /// before ours. One that refuses packets may not be found. `vrf` is the VRF that has the table.
    pub fn host_route(
        &mut self,
        ip: IpAddr,
        table: u32,
        vrf: Option<u32>,
    ) -> io::Result<Option<Route>> {
        let is_wanted = |route: &Route| {
            route.destination == ip && route.prefix_len == Prefix::host(ip).length()
        };
        let found = self.matching_route(ip, table, vrf)?;
        let is_shared =
            |it: &Route| ip.is_ipv6() && matches!(it.action.delivery, Delivery::Object(_));
        if !found.as_ref().is_some_and(is_shared) {
            return Ok(found.filter(is_wanted));
        }
        // IPv6 caches a lookup in the nexthop object, and answers with whichever route last used that.
        let mut first = None;
        self.stream_family(AddressFamily::Inet6, table, |route| {
            if first.is_none() && is_wanted(&route) {
                first = Some(route);
            }
        })?;
        Ok(first)
    }

    /// The route of `table` that takes packets to `ip`, unless it refuses them or the kernel's rules
    /// lead to another table first.
    pub fn matching_route(
        &mut self,
        ip: IpAddr,
        table: u32,
        vrf: Option<u32>,
    ) -> io::Result<Option<Route>> {
        let mut request = lookup(ip, None);
        request.header.flags = RouteFlags::FibMatch;
        if ip.is_ipv4() {
            // Otherwise the answer always names the main table.
            request.header.flags |= RouteFlags::LookupTable;
        }
        request.attributes.extend(vrf.map(RouteAttribute::Oif));
        match self.get(GetRoute(request), Route::parse) {
            Err(error) if errno(&error).is_some_and(|it| REFUSALS.contains(&it)) => Ok(None),
            found => Ok(found?.filter(|route| route.table == table)),
        }
    }
}

/// A lookup's errors for no route, and for `unreachable`, `blackhole` and `prohibit`.
const REFUSALS: [i32; 4] = [
    libc::ENETUNREACH,
    libc::EHOSTUNREACH,
    libc::EINVAL,
    libc::EACCES,
];
