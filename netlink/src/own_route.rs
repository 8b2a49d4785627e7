//! The host routes that evpulse writes for a routing daemon to redistribute.

use std::net::IpAddr;
use std::{fmt, io};

use evpulse_engine::VniDevices;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRoute, NewRoute};
use netlink_packet_route::route::{RouteMessage, RouteScope};
use rtnetlink::RouteMessageBuilder;

use crate::requests::Requests;
use crate::wire::{Action, Delivery, PROTOCOL, Route, RouteHop, TableReader, errno};

/// What the address is for. The route's metric says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Source,
    Snat,
}

impl Purpose {
    /// FRR reads the top byte of a kernel route's metric as its administrative distance. With one
    /// above iBGP's 200, another holder's route wins in zebra as well as in the kernel.
    const DISTANCE: u32 = 250 << 24;

    pub const fn metric(self) -> u32 {
        match self {
            Self::Source => Self::DISTANCE + 1000,
            Self::Snat => Self::DISTANCE + 1001,
        }
    }

    /// `None` if the route is not one of ours.
    pub fn of(metric: u32, action: &Action) -> Option<Self> {
        let mut purposes = [Self::Source, Self::Snat].into_iter();
        purposes.find(|it| action.protocol == PROTOCOL && it.metric() == metric)
    }
}

/// `IP dev DEVICE table TABLE proto 229`, with the purpose's metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OwnRoute {
    pub ip: IpAddr,
    pub table: u32,
    pub device: u32,
    pub purpose: Purpose,
}

pub(crate) fn host_prefix_len(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 32 } else { 128 }
}

/// Whether the hop of another program's host route only repeats what the source's Type-2 route says.
/// Such a route is made from the SVI's neighbours, or is this host's own, reflected back to it.
pub(crate) fn leads_to_source(hop: RouteHop, devices: &VniDevices) -> bool {
    match hop.gateway {
        Some(gateway) => Some(gateway.to_canonical()) == devices.local,
        None => {
            !devices.is_l3vni() && (devices.svi.as_ref()).is_some_and(|it| it.index == hop.device)
        }
    }
}

impl OwnRoute {
    pub fn of(route: &Route) -> Option<Self> {
        let Delivery::Hops(hops) = &route.action.delivery else {
            return None;
        };
        let own = Self {
            ip: route.destination,
            table: route.table,
            device: hops.first()?.device,
            purpose: Purpose::of(route.metric, &route.action)?,
        };
        (route.prefix_len == host_prefix_len(own.ip)).then_some(own)
    }

    fn message(self) -> io::Result<RouteMessage> {
        Ok(RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(self.ip, host_prefix_len(self.ip))
            .map_err(io::Error::other)?
            .table_id(self.table)
            .output_interface(self.device)
            .scope(RouteScope::Link)
            .protocol(PROTOCOL.into())
            .priority(self.purpose.metric())
            .build())
    }
}

impl fmt::Display for OwnRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the route to {} in table {}", self.ip, self.table)
    }
}

impl Requests {
    /// It fails with `AlreadyExists` only for a route with the same metric, so look for a holder first.
    pub fn add_own_route(&mut self, route: OwnRoute) -> io::Result<()> {
        self.change(NewRoute(route.message()?), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// It may be gone already. No route with another protocol, metric or device is touched.
    pub fn delete_own_route(&mut self, route: OwnRoute) -> io::Result<()> {
        match self.delete(DelRoute(route.message()?)) {
            Err(error) if errno(&error) == Some(libc::ESRCH) => Ok(()),
            result => result,
        }
    }
}

impl TableReader {
    /// Those of every table, and of every daemon on this host.
    pub fn own_routes(&mut self, purpose: Purpose) -> io::Result<Vec<OwnRoute>> {
        let routes = self.marked_routes()?;
        let own = routes.iter().filter_map(OwnRoute::of);
        Ok(own.filter(|it| it.purpose == purpose).collect())
    }
}
