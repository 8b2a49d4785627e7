//! Who else has a `snat` address.

use std::io;
use std::net::IpAddr;

use evpulse_engine::Mac;

use super::{Form, SnatRow, SnatRows};
use crate::error::{Context, Result};
use crate::host_devices::{HostDevices, RoutingDomain};
use crate::own_route::Purpose;
use crate::topology::Topology;
use crate::wire::{Delivery, Gateway, Kind, Route, Selector};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnatHolder {
    #[error("it is an address of this host's {0}")]
    Address(String),
    #[error("it belongs to {mac} on {device}")]
    Neighbour { mac: Mac, device: String },
    /// With the route's next hop, in the words of `ip route`.
    #[error("there is another host route for it{0}")]
    Route(String),
}

fn name(topology: &Topology, index: u32) -> String {
    let device = topology.devices.get(&index);
    device.map_or_else(|| format!("#{index}"), |it| it.name.clone())
}

impl SnatRows {
    /// Whoever else has the row's address, before or after the row is written.
    pub fn holder(
        &mut self,
        row: SnatRow,
        domain: &RoutingDomain,
        devices: &HostDevices,
    ) -> Result<Option<SnatHolder>> {
        let topology = &devices.0;
        let mut addresses = topology.addresses.iter();
        let address = addresses.find(|it| {
            (it.ip == row.ip && !it.is_marked)
                && (topology.devices.get(&it.device))
                    .is_some_and(|it| topology.table(it) == row.table)
        });
        if let Some(address) = address {
            return Ok(Some(SnatHolder::Address(name(topology, address.device))));
        }
        let mut look = || match self.neighbour(row, topology)? {
            None => self.foreign_route(row, domain, topology),
            holder => Ok(holder),
        };
        look().to(|| format!("look for another holder of {}", row.ip))
    }

    fn neighbour(&mut self, row: SnatRow, topology: &Topology) -> io::Result<Option<SnatHolder>> {
        if row.form == Form::Route {
            return Ok(None);
        }
        let (device, ip) = (row.device, row.ip);
        let entry = self.requests.entry(Selector::Neighbour { device, ip })?;
        let Some((entry, mac)) = entry.and_then(|it| Some((it, it.resolved()?))) else {
            return Ok(None);
        };
        // A stale entry can outlive its station for ever, and an FDB row cannot.
        if entry.is_idle() && !self.is_bridged(mac, device, topology)? {
            return Ok(None);
        }
        let device = name(topology, device);
        Ok(Some(SnatHolder::Neighbour { mac, device }))
    }

    /// Whether the bridge below `svi` knows a station with this MAC.
    fn is_bridged(&mut self, mac: Mac, svi: u32, topology: &Topology) -> io::Result<bool> {
        let (bridge, vlan) = match topology.devices.get(&svi).map(|it| (it.kind, it.lower)) {
            Some((Kind::Vlan { id, .. }, Some(lower))) => (lower, Some(id)),
            _ => (svi, topology.vlans.get(&svi).and_then(|it| it.pvid)),
        };
        let kind = topology.devices.get(&bridge).map(|it| it.kind);
        let port = topology.all().find(|it| it.master == Some(bridge));
        let (Some(Kind::Bridge { vlan_aware }), Some(port)) = (kind, port) else {
            return Ok(false);
        };
        let (port, vlan) = (port.index, vlan.filter(|_| vlan_aware));
        let row = self.requests.entry(Selector::Bridged { port, vlan, mac })?;
        Ok(row.is_some_and(|it| !it.is_permanent()))
    }

    fn foreign_route(
        &mut self,
        row: SnatRow,
        domain: &RoutingDomain,
        topology: &Topology,
    ) -> io::Result<Option<SnatHolder>> {
        let vrf = domain.vrf.as_ref().map(|it| it.index);
        // The kernel's own routes follow from addresses, which have been looked at.
        let is_foreign = |route: &Route| {
            route.action.protocol != libc::RTPROT_KERNEL
                && Purpose::of(route.metric, &route.action) != Some(Purpose::Snat)
        };
        let route = self.tables.host_route(row.ip, row.table, vrf)?;
        let Some(route) = route.filter(is_foreign) else {
            return Ok(None);
        };
        let hop = match route.action.delivery {
            Delivery::Hops(hops) => hops.first().map(|it| (it.gateway, it.device)),
            Delivery::Object(id) => {
                let hops = self.tables.nexthop_gateways(id)?;
                hops.first().map(|&Gateway { ip, device, .. }| (ip, device))
            }
            Delivery::Local(device) => Some((None, device)),
            Delivery::Refused(_) => None,
        };
        let words = |(gateway, device): (Option<IpAddr>, u32)| {
            let via = gateway.map(|it| format!(" via {}", it.to_canonical()));
            format!(
                ",{} dev {}",
                via.unwrap_or_default(),
                name(topology, device)
            )
        };
        Ok(Some(SnatHolder::Route(hop.map(words).unwrap_or_default())))
    }
}
