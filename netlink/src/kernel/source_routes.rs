//! A source's place in its tenant's routing table: its host routes, and other holders there.

use std::io;
use std::net::IpAddr;

use evpulse_engine::{Routing, Source, SourceHolder, VniDevices, Vteps};

use super::Call;
use crate::error::{Context, Error, Result};
use crate::own_route::{OwnRoute, Purpose, leads_to_source};
use crate::topology::Topology;
use crate::wire::{Delivery, Encap, Route, RouteHop};

/// There are none unless the tenant has only an L3VNI.
pub(super) fn source_routes(devices: &VniDevices, source: &Source) -> Vec<OwnRoute> {
    let Some(routing) = devices.routing.as_ref().filter(|_| devices.is_l3vni()) else {
        return Vec::new();
    };
    let route = |ip| OwnRoute {
        ip,
        table: routing.table,
        device: routing.svi.index,
        purpose: Purpose::Source,
    };
    source.ips().map(route).collect()
}

impl Call<'_> {
    /// It is a conflict if an address of the source is this host's in the tenant's VRF, or has somebody
    /// else's host route there.
    pub(super) fn check_vrf(&mut self, devices: &VniDevices, source: &Source) -> Result<()> {
        let Some(routing) = &devices.routing else {
            return Ok(());
        };
        self.check_own_addresses(routing, source)?;
        let vrf = routing.vrf.as_ref().map(|vrf| vrf.index);
        for ip in source.ips() {
            let route = self.tables.host_route(ip, routing.table, vrf);
            let route = route.to(|| format!("look up the route to {ip}"))?;
            let is_ours = |it: &Route| Purpose::of(it.metric, &it.action) == Some(Purpose::Source);
            let Some(route) = route.filter(|route| !is_ours(route)) else {
                continue;
            };
            let hops = self.hops(route)?;
            if hops.is_empty() || !hops.iter().all(|&hop| leads_to_source(hop, devices)) {
                return Err(Error::Conflict(self.route_holder(ip, routing, &hops)));
            }
        }
        Ok(())
    }

    fn check_own_addresses(&mut self, routing: &Routing, source: &Source) -> Result<()> {
        let addresses = self.tables.addresses().to(|| "list the addresses".into())?;
        if !addresses.iter().any(|address| source.has(address.ip)) {
            return Ok(());
        }
        let topology = Topology::read()?;
        for address in addresses.iter().filter(|address| source.has(address.ip)) {
            let device = topology.devices.get(&address.device);
            if let Some(device) = device.filter(|it| topology.table(it) == routing.table) {
                let (ip, device) = (address.ip, device.name.clone());
                return Err(Error::Conflict(SourceHolder::HostAddress { ip, device }));
            }
        }
        Ok(())
    }

    fn hops(&mut self, route: Route) -> Result<Vec<RouteHop>> {
        Ok(match route.action.delivery {
            Delivery::Hops(hops) => hops,
            Delivery::Object(id) => {
                let members = self.tables.nexthop_members(id);
                let members = members.to(|| format!("look up nexthop {id}"))?;
                members.iter().map(|member| member.hop()).collect()
            }
            Delivery::Local(_) | Delivery::Refused(_) => Vec::new(),
        })
    }

    /// A routing daemon gives the VTEP as the gateway.
    fn route_holder(&mut self, ip: IpAddr, routing: &Routing, hops: &[RouteHop]) -> SourceHolder {
        let vtep = |hop: &RouteHop| match hop.encap {
            Encap::Tunnel { vtep, .. } => Some(vtep),
            _ => hop.gateway.filter(|_| hop.device == routing.svi.index),
        };
        let vteps = hops.iter().filter_map(vtep).map(|ip| ip.to_canonical());
        let vteps: Vteps = vteps.collect();
        let hop = hops.first().filter(|_| vteps.is_empty());
        let device = hop.map(|hop| self.device_name(hop.device));
        SourceHolder::HostRoute { ip, vteps, device }
    }

    /// Those that are `kept` are there already, but may lack their spares. A failure leaves no other behind.
    pub(super) fn add_routes(&mut self, routes: &[OwnRoute], kept: &[OwnRoute]) -> Result<()> {
        for (place, &route) in routes.iter().enumerate() {
            let result = match self.requests.add_own_route(route) {
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists && kept.contains(&route) =>
                {
                    Ok(())
                }
                result => result,
            };
            if result.is_err() {
                for &added in routes[..=place].iter().filter(|it| !kept.contains(it)) {
                    if let Err(error) = self.delete_route(added) {
                        tracing::warn!(%error, "a failed advertisement left a route behind");
                    }
                }
            }
            result.to(|| format!("add {route}"))?;
        }
        Ok(())
    }

    pub(super) fn delete_route(&mut self, route: OwnRoute) -> Result<()> {
        (self.requests.delete_own_route(route)).to(|| format!("delete {route}"))
    }

    /// Removes some of the sources' host routes on this host, and returns the others. A spare that has
    /// lost its route goes too, since nothing says whose it was.
    pub(super) fn remove_routes(
        &mut self,
        is_unwanted: impl Fn(&OwnRoute) -> bool,
    ) -> Result<Vec<OwnRoute>> {
        let routes = self.tables.own_routes(Purpose::Source);
        let mut routes = routes.to(|| "list the sources' host routes".into())?;
        let goes = |route: &mut OwnRoute| route.device == OwnRoute::NO_DEVICE || is_unwanted(route);
        for route in routes.extract_if(.., goes) {
            self.delete_route(route)?;
        }
        Ok(routes)
    }
}
