//! Where a tenant's routing table sends an address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use evpulse_engine::{
    Location, NextHop, NextHops, Path, Prefix, RouteMatch, Routing, Vni, VniDevices,
};

use super::nexthops::is_vtep;
use super::{Tenant, View};
use crate::own_route::Purpose;
use crate::routing::RouteTable;
use crate::wire::{Action, Delivery, Encap, RouteHop};

/// This host's own part of a routing table's VRF.
#[derive(Default, PartialEq)]
pub(super) struct Domain {
    /// Those that a probe may be forwarded to. In the main table they are only SVIs, since a tenant's
    /// packets must stay off the underlay.
    pub interfaces: BTreeSet<u32>,
    /// Each with its device.
    pub addresses: BTreeMap<IpAddr, u32>,
}

/// A tenant that has an L3VNI, with all that its routes depend on.
pub(super) struct RoutedTenant<'a> {
    pub view: &'a View,
    tenant: &'a Tenant,
    pub devices: &'a VniDevices,
    pub routing: &'a Routing,
    /// The L3VNI's own rows and devices.
    l3: &'a Tenant,
    l3_devices: &'a VniDevices,
    pub table: &'a RouteTable,
    pub domain: &'a Domain,
}

impl View {
    /// `None` unless the tenant has an L3VNI, and everything is read.
    pub(super) fn routed(&self, vni: Vni) -> Option<RoutedTenant<'_>> {
        let tenant = self.loaded(vni)?;
        let devices = tenant.site.devices.as_ref().ok()?;
        let routing = devices.routing.as_ref()?;
        let l3 = self.loaded(routing.l3vni.vni)?;
        Some(RoutedTenant {
            view: self,
            tenant,
            devices,
            routing,
            l3,
            l3_devices: l3.site.devices.as_ref().ok()?,
            table: self.routing.table(routing.table)?,
            domain: self.domains.get(&routing.table)?,
        })
    }

    pub(super) fn find_route(&self, vni: Vni, ip: IpAddr) -> RouteMatch {
        let lacks_devices = || (self.tenants.get(&vni)).is_some_and(|it| it.site.devices.is_err());
        match self.routed(vni) {
            Some(routed) => routed.find(ip),
            None if self.l3vni(vni).is_some() && lacks_devices() => RouteMatch::NoRoute,
            // Until the routes are read, the backends that ARP or ND has found keep their paths.
            None => RouteMatch::OwnVni,
        }
    }
}

impl RoutedTenant<'_> {
    fn find(&self, ip: IpAddr) -> RouteMatch {
        if let Some(&device) = self.domain.addresses.get(&ip) {
            return self.forwarded(Prefix::host(ip).length(), device);
        }
        let mut matches = self.table.matches(ip);
        let found = match matches.find(|(.., action)| self.is_alive(action)) {
            // The address is a source or for snat, and nothing answers a probe there.
            Some((_, metric, action)) if Purpose::of(metric, action).is_some() => {
                return RouteMatch::NoRoute;
            }
            Some((prefix_len, _, action)) => self.follow(prefix_len, action),
            None => RouteMatch::NoRoute,
        };
        // Without an address the SVI has no connected route, and its stations are still there.
        let mut addresses = self.tenant.site.addresses.iter();
        let has_subnet = addresses.any(|own| own.is_global && own.ip.is_ipv4() == ip.is_ipv4());
        match found {
            RouteMatch::NoRoute if !has_subnet && !self.devices.is_l3vni() => RouteMatch::OwnVni,
            found => found,
        }
    }

    fn live_hops<'a>(&'a self, action: &'a Action) -> impl Iterator<Item = RouteHop> {
        self.view.routing.hops(action).filter(|hop| !hop.is_dead)
    }

    /// The kernel passes over a route whose hops are all dead.
    fn is_alive(&self, action: &Action) -> bool {
        matches!(action.delivery, Delivery::Local(_) | Delivery::Refused(_))
            || self.live_hops(action).next().is_some()
    }

    fn follow(&self, prefix_len: u8, action: &Action) -> RouteMatch {
        if let Delivery::Local(device) = action.delivery {
            return self.forwarded(prefix_len, device);
        }
        let next_hops = self.next_hops(action);
        if !next_hops.is_empty() {
            return RouteMatch::Routed(Path::Routed {
                prefix_len,
                gateway: self.routing.gateway,
                next_hops,
            });
        }
        let mut local = self.live_hops(action).filter(|hop| {
            hop.encap == Encap::None
                && ![self.routing.svi.index, self.l3_devices.vxlan.index].contains(&hop.device)
                && self.domain.interfaces.contains(&hop.device)
        });
        match local.next() {
            Some(hop) if self.is_on_own_link(hop) => RouteMatch::OwnVni,
            Some(hop) => self.forwarded(prefix_len, hop.device),
            None => RouteMatch::NoRoute,
        }
    }

    /// Whether the kernel would ask for the destination in the tenant's own VNI.
    fn is_on_own_link(&self, hop: RouteHop) -> bool {
        hop.gateway.is_none() && self.tenant.site.interfaces.contains(&hop.device)
    }

    fn forwarded(&self, prefix_len: u8, interface: u32) -> RouteMatch {
        RouteMatch::Routed(Path::Forwarded {
            prefix_len,
            gateway: self.routing.gateway,
            interface,
        })
    }

    /// Where the kernel would send the route's packets in the L3VNI.
    pub fn next_hops(&self, action: &Action) -> NextHops {
        let mut next_hops = Vec::new();
        for hop in self.live_hops(action) {
            next_hops.extend(self.encapsulated(hop));
            next_hops.extend(self.bridged(hop).into_iter().flatten());
        }
        next_hops.into_iter().collect()
    }

    /// A hop through the SVI goes to the gateway's MAC, and so to the VTEPs of that MAC's FDB row. The
    /// bridge chooses the VNI, whatever the route says.
    fn bridged(&self, hop: RouteHop) -> Option<Vec<NextHop>> {
        let is_through_svi = hop.device == self.routing.svi.index && hop.encap != Encap::Other;
        let gateway = hop.gateway.filter(|_| is_through_svi)?;
        let router_mac = self.l3.rows.neighbours.get(&gateway)?.mac;
        let Location::Remote(vteps) = self.l3.locate(router_mac)? else {
            return None;
        };
        let vni = self.routing.l3vni.vni;
        let next_hop = |&vtep| NextHop {
            vtep,
            router_mac,
            vni,
        };
        Some(vteps.iter().map(next_hop).collect())
    }

    /// A hop straight out of an `external` device names its VTEP and VNI, and has a neighbour there.
    fn encapsulated(&self, hop: RouteHop) -> Option<NextHop> {
        let Encap::Tunnel { vni, vtep } = hop.encap else {
            return None;
        };
        let vtep = vtep.to_canonical();
        if !(self.l3_devices.external
            && hop.device == self.l3_devices.vxlan.index
            && is_vtep(&vtep))
        {
            return None;
        }
        Some(NextHop {
            vtep,
            router_mac: self.view.routing.router(hop.device, hop.gateway?)?,
            vni: Vni::new(vni).ok()?,
        })
    }

    /// The VTEPs that the L3VNI's rows name, and those that only routes do.
    pub fn vteps(&self) -> BTreeSet<IpAddr> {
        let mut vteps = BTreeSet::from_iter(self.l3.rows.known_vteps().iter().copied());
        if self.l3_devices.external {
            let hops = self.table.actions().flat_map(|it| self.live_hops(it));
            vteps.extend(hops.filter_map(|hop| Some(self.encapsulated(hop)?.vtep)));
        }
        vteps
    }
}
