//! The host routes that evpulse writes for a routing daemon to redistribute.
//!
//! An IPv4 route has a spare: a blackhole with a higher metric, which the kernel does not use. Whenever
//! any interface goes down, FRR 10.7 forgets each IPv4 kernel route whose interface has no IPv4 address,
//! as an L3VNI's SVI has not. It then goes on redistributing the spare.

use std::net::IpAddr;
use std::{fmt, io};

use evpulse_engine::{Prefix, VniDevices};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRoute, NewRoute};
use netlink_packet_route::route::{RouteMessage, RouteScope, RouteType};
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

    const fn spare_metric(self) -> u32 {
        self.metric() + 2
    }

    /// `None` if the route is neither one of ours nor a spare.
    pub fn of(metric: u32, action: &Action) -> Option<Self> {
        let mut purposes = [Self::Source, Self::Snat].into_iter();
        let is_spare = action.delivery == Delivery::Refused(libc::RTN_BLACKHOLE);
        let metric_of = if is_spare {
            Self::spare_metric
        } else {
            Self::metric
        };
        purposes.find(|&it| action.protocol == PROTOCOL && metric_of(it) == metric)
    }
}

/// `IP dev DEVICE table TABLE proto 229`, with the purpose's metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OwnRoute {
    pub ip: IpAddr,
    pub table: u32,
    /// [`Self::NO_DEVICE`] if only the spare is left, as after its device has gone down.
    pub device: u32,
    pub purpose: Purpose,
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
    pub const NO_DEVICE: u32 = 0;

    fn of(route: &Route) -> Option<Self> {
        let own = Self {
            ip: route.destination,
            table: route.table,
            device: match &route.action.delivery {
                Delivery::Hops(hops) => hops.first()?.device,
                Delivery::Refused(libc::RTN_BLACKHOLE) => Self::NO_DEVICE,
                _ => return None,
            },
            purpose: Purpose::of(route.metric, &route.action)?,
        };
        (route.prefix_len == Prefix::host(own.ip).length()).then_some(own)
    }

    fn builder(self) -> io::Result<RouteMessageBuilder<IpAddr>> {
        Ok(RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(self.ip, Prefix::host(self.ip).length())
            .map_err(io::Error::other)?
            .table_id(self.table)
            .protocol(PROTOCOL.into()))
    }

    fn message(self) -> io::Result<RouteMessage> {
        let route = self.builder()?.output_interface(self.device);
        let route = route.scope(RouteScope::Link);
        Ok(route.priority(self.purpose.metric()).build())
    }

    fn spare(self) -> io::Result<Option<RouteMessage>> {
        let spare = self.builder()?.kind(RouteType::BlackHole);
        let spare = spare.priority(self.purpose.spare_metric());
        Ok(self.ip.is_ipv4().then(|| spare.build()))
    }
}

impl fmt::Display for OwnRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the route to {} in table {}", self.ip, self.table)
    }
}

impl Requests {
    /// It fails with `AlreadyExists` only for a route with the same metric, so look for a holder first.
    /// A missing spare is added even then.
    pub fn add_own_route(&mut self, route: OwnRoute) -> io::Result<()> {
        let mut add = |message| match self.change(NewRoute(message), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(Err(error)),
            result => result.map(Ok),
        };
        let outcome = add(route.message()?)?;
        route.spare()?.map(add).transpose()?;
        outcome
    }

    /// It may be gone already. No route with another protocol, metric or device is touched.
    pub fn delete_own_route(&mut self, route: OwnRoute) -> io::Result<()> {
        (route.spare()?).map_or(Ok(()), |spare| self.delete_route(spare))?;
        self.delete_own_route_but_spare(route)
    }

    /// The same, for a route whose spare now belongs to one out of another device.
    pub fn delete_own_route_but_spare(&mut self, route: OwnRoute) -> io::Result<()> {
        match route.device {
            OwnRoute::NO_DEVICE => Ok(()),
            _ => self.delete_route(route.message()?),
        }
    }

    fn delete_route(&mut self, message: RouteMessage) -> io::Result<()> {
        match self.delete(DelRoute(message)) {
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
        let mut own: Vec<OwnRoute> = own.filter(|it| it.purpose == purpose).collect();
        // A spare comes straight after its route.
        own.dedup_by(|next, route| {
            next.device == OwnRoute::NO_DEVICE && (next.ip, next.table) == (route.ip, route.table)
        });
        Ok(own)
    }
}
