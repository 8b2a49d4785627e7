//! Route lookups.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia,
};

use super::Requests;
use crate::wire::{Gateway, lookup};

/// The route that matches a destination.
pub(crate) struct MatchingRoute {
    pub is_local: bool,
    pub prefix: u8,
    /// `None` if it has several next hops.
    pub device: Option<u32>,
}

pub(crate) enum NextHops {
    Listed(Vec<Gateway>),
    /// With `nexthop_compat_mode` off, a route only names its nexthop object.
    Object(u32),
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

fn gateway_ip(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        // An IPv4 route's IPv6 next hop (RFC 8950).
        RouteAttribute::Via(RouteVia::Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}

impl Requests {
    fn route(&mut self, lookup: RouteMessage) -> io::Result<Option<RouteMessage>> {
        Ok(match self.get(GetRoute(lookup))? {
            Some(NewRoute(route)) => Some(route),
            _ => None,
        })
    }

    pub fn matching_route(&mut self, to: IpAddr, mark: u32) -> io::Result<Option<MatchingRoute>> {
        let mut request = lookup(to, None);
        request.header.flags = RouteFlags::FibMatch;
        request.attributes.push(RouteAttribute::Mark(mark));
        Ok(self.route(request)?.map(|route| MatchingRoute {
            is_local: route.header.kind == RouteType::Local,
            prefix: route.header.destination_prefix_length,
            device: route.attributes.iter().find_map(|it| match it {
                RouteAttribute::Oif(device) => Some(*device),
                _ => None,
            }),
        }))
    }

    /// The source address that the kernel would choose.
    pub fn source_towards(&mut self, to: IpAddr) -> io::Result<IpAddr> {
        let route = self.route(lookup(to, None))?.unwrap_or_default();
        let source = route.attributes.iter().find_map(|it| match it {
            RouteAttribute::PrefSource(address) => ip(address),
            _ => None,
        });
        source.ok_or_else(|| io::Error::other("this host has no address to send from"))
    }

    /// Every next hop of the matching route, where a plain lookup would pick one.
    pub fn next_hops(&mut self, to: IpAddr, from: Option<IpAddr>) -> io::Result<NextHops> {
        let mut request = lookup(to, from);
        request.header.flags = RouteFlags::FibMatch;
        let route = self.route(request)?.unwrap_or_default();
        let (mut gateways, mut object) = (Vec::new(), None);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Oif(device) => {
                    let (flags, ip) = (route.header.flags.bits(), gateway_ip(&route.attributes));
                    gateways.push(Gateway::new(*device, flags, ip));
                }
                RouteAttribute::MultiPath(hops) => gateways.extend(hops.iter().map(|hop| {
                    let (flags, ip) = (hop.flags.bits().into(), gateway_ip(&hop.attributes));
                    Gateway::new(hop.interface_index, flags, ip)
                })),
                RouteAttribute::NhId(id) => object = Some(*id),
                _ => {}
            }
        }
        Ok(match object {
            Some(id) if gateways.is_empty() => NextHops::Object(id),
            _ => NextHops::Listed(gateways),
        })
    }
}
