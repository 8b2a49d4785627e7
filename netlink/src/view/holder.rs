//! Who has a source's MAC and addresses: we, or somebody else.

use std::net::IpAddr;

use evpulse_engine::{Location, Mac, Prefix, Source, SourceHolder, Vni, Vteps};

use super::routes::RoutedTenant;
use super::{Binding, Origin, Tenant, View};
use crate::own_route::{Purpose, leads_to_source};
use crate::owner::port_name;
use crate::wire::Action;

impl View {
    /// Whoever else has the source's MAC or an address of it, before or after we advertise.
    pub(super) fn find_holder(&self, vni: Vni, source: &Source) -> Option<SourceHolder> {
        let tenant = self.loaded(vni)?;
        self.mac_holder(vni, tenant, source.mac)
            .or_else(|| {
                (source.ips()).find_map(|ip| self.address_holder(vni, tenant, ip, source.mac))
            })
            .or_else(|| {
                let routed = self.routed(vni)?;
                (source.ips()).find_map(|ip| routed.holder(ip).or_else(|| routed.subnet_around(ip)))
            })
    }

    /// Whether the source's FDB row and all its neighbours are in place, and its host routes if it needs them.
    pub(super) fn has_rows_of(&self, vni: Vni, source: &Source) -> bool {
        self.loaded(vni).is_some_and(|tenant| {
            let has_svi = matches!(&tenant.site.devices, Ok(devices) if devices.svi.is_some());
            let in_place = |ip| {
                tenant.rows.neighbours.get(&ip).is_some_and(|neighbour| {
                    neighbour.mac == source.mac
                        && matches!(neighbour.origin, Origin::Marked | Origin::Permanent)
                })
            };
            self.is_pinned_here(vni, tenant, source.mac)
                && (!has_svi || source.ips().all(in_place))
                && (self.l3vni(vni) != Some(vni)
                    || (self.routed(vni))
                        .is_some_and(|it| source.ips().all(|ip| it.has_route_to(ip))))
        })
    }

    fn is_pinned_here(&self, vni: Vni, tenant: &Tenant, mac: Mac) -> bool {
        let rows = tenant.rows.macs.get(&mac);
        let pinned = rows.filter(|rows| rows.binding == Binding::Pinned);
        pinned.and_then(|rows| rows.port).is_some_and(|port| {
            // A row can arrive before the topology that has its port.
            let device = self.topology.devices.get(&port.get());
            device.is_none_or(|device| device.name == port_name(vni))
        })
    }

    fn mac_holder(&self, vni: Vni, tenant: &Tenant, mac: Mac) -> Option<SourceHolder> {
        if let Some(&(_, index)) = tenant.site.own_macs.iter().find(|(own, _)| *own == mac) {
            let device = self.topology.name(index);
            return Some(SourceHolder::HostMac { mac, device });
        }
        let rows = tenant.rows.macs.get(&mac)?;
        let vxlan = tenant.site.devices.as_ref().ok()?.vxlan.index;
        let remote = || {
            let vteps = tenant.behind(mac).cloned().unwrap_or_default();
            SourceHolder::Remote { mac, vteps }
        };
        match rows.port.map(u32::from) {
            Some(port) if rows.binding == Binding::Own => {
                let device = self.topology.name(port);
                Some(SourceHolder::HostMac { mac, device })
            }
            // A routing daemon that writes no `master` rows leaves ours in place.
            Some(port) if port != vxlan && self.is_pinned_here(vni, tenant, mac) => {
                (rows.contested && rows.target.is_some()).then(remote)
            }
            Some(port) if port != vxlan => {
                let port = self.topology.name(port);
                (port != port_name(vni)).then_some(SourceHolder::Port { mac, port })
            }
            _ => Some(remote()),
        }
    }

    fn address_holder(
        &self,
        vni: Vni,
        tenant: &Tenant,
        ip: IpAddr,
        ours: Mac,
    ) -> Option<SourceHolder> {
        if let Some(address) = tenant.site.addresses.iter().find(|own| own.ip == ip) {
            let device = self.topology.name(address.device);
            return Some(SourceHolder::HostAddress { ip, device });
        }
        let neighbour = tenant.rows.neighbours.get(&ip)?;
        let mac = neighbour.mac;
        let held = match neighbour.origin {
            _ if mac == ours => false,
            // A stale entry can outlive its station for ever, and an FDB row cannot.
            Origin::Learnt => tenant.rows.macs.contains_key(&mac),
            // An older source's, unless it was written over ours and kept the mark.
            Origin::Marked => self.is_pinned_here(vni, tenant, ours),
            Origin::Installed | Origin::Permanent => true,
        };
        held.then(|| {
            let vteps = match tenant.locate(mac) {
                Some(Location::Remote(vteps)) => vteps,
                _ => Vteps::default(),
            };
            SourceHolder::Neighbour { ip, mac, vteps }
        })
    }
}

impl RoutedTenant<'_> {
    /// Whoever else has an address in the tenant's VRF: this host, or the owner of a host route.
    fn holder(&self, ip: IpAddr) -> Option<SourceHolder> {
        if let Some(&device) = self.domain.addresses.get(&ip) {
            let device = self.view.topology.name(device);
            return Some(SourceHolder::HostAddress { ip, device });
        }
        let mut routes = self.table.routes_to(Prefix::host(ip));
        let (_, action) = routes.find(|&(metric, action)| {
            Purpose::of(metric, action) != Some(Purpose::Source) && !self.leads_here(action)
        })?;
        let vteps = self.next_hops(action).vteps().clone();
        let hop = self.view.routing.hops(action).next();
        let device = hop.filter(|hop| hop.device != 0 && vteps.is_empty());
        let device = device.map(|hop| self.view.topology.name(hop.device));
        Some(SourceHolder::HostRoute { ip, vteps, device })
    }

    /// The connected subnet that the host route of a source would cut into.
    fn subnet_around(&self, ip: IpAddr) -> Option<SourceHolder> {
        let matches = self.table.matches(ip).filter(|_| self.devices.is_l3vni());
        let mut connected = matches.filter(|(.., action)| action.protocol == libc::RTPROT_KERNEL);
        let (length, _, action) = connected.next()?;
        let hop = self.view.routing.hops(action).next()?;
        Some(SourceHolder::Subnet {
            ip,
            subnet: Prefix::new(ip, length),
            device: self.view.topology.name(hop.device),
        })
    }

    fn leads_here(&self, action: &Action) -> bool {
        let mut hops = self.view.routing.hops(action).peekable();
        hops.peek().is_some() && hops.all(|hop| leads_to_source(hop, self.devices))
    }

    /// Whether our host route is in place, with its spare if it needs one.
    fn has_route_to(&self, ip: IpAddr) -> bool {
        let (mut has_route, mut has_spare) = (false, ip.is_ipv6());
        let routes = self.table.routes_to(Prefix::host(ip));
        for (_, action) in routes.filter(|it| Purpose::of(it.0, it.1) == Some(Purpose::Source)) {
            match self.view.routing.hops(action).next() {
                Some(hop) => has_route |= hop.device == self.routing.svi.index,
                None => has_spare = true,
            }
        }
        has_route && has_spare
    }
}
