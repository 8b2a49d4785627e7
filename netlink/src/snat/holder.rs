//! Who else has a `snat` address.

use std::io;
use std::net::IpAddr;

use evpulse_engine::{Mac, Prefix};

use super::{Form, SnatRow, SnatRows};
use crate::error::{Context, Result};
use crate::host_devices::HostDevices;
use crate::own_route::Purpose;
use crate::requests::Requests;
use crate::topology::Topology;
use crate::wire::{Address, Delivery, Gateway, Kind, MAIN_TABLE, Route, Selector};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnatHolder {
    #[error("it is an address of this host's {0}")]
    Address(String),
    #[error("it belongs to {mac} on {device}")]
    Neighbour { mac: Mac, device: String },
    /// With the route's next hop, in the words of `ip route`.
    #[error("there is another host route for it{0}")]
    Route(String),
    #[error("it is in the subnet of {0}, which is not a tenant's interface")]
    Subnet(String),
    /// `role` is "network" or "broadcast".
    #[error("it is the {role} address of the subnet {subnet} on {device}")]
    Reserved {
        role: &'static str,
        subnet: Prefix,
        device: String,
    },
}

impl SnatHolder {
    pub(crate) fn route(gateway: Option<IpAddr>, device: u32, topology: &Topology) -> Self {
        let via = gateway.map(|it| format!(" via {}", it.to_canonical()));
        let (via, device) = (via.unwrap_or_default(), topology.name(device));
        Self::Route(format!(",{via} dev {device}"))
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Subnet(_) => "take an address from outside that subnet",
            _ => "give this host an address that nobody else has",
        }
    }
}

/// The main table also has the underlay, whose stations `ip` on `device` would cut off from this host.
pub(crate) fn foreign_subnet(
    ip: IpAddr,
    table: u32,
    device: Option<u32>,
    topology: &Topology,
) -> Option<SnatHolder> {
    let is_in_main_table = |index| {
        let device = topology.devices.get(&index);
        device.is_some_and(|it| topology.table(it) == MAIN_TABLE)
    };
    let is_around =
        |it: &&Address| table == MAIN_TABLE && it.has_in_subnet(ip) && is_in_main_table(it.device);
    let subnets = topology.addresses.iter().filter(is_around);
    // Telling the underlay apart looks at every device, which is seldom needed.
    if subnets.clone().all(|it| Some(it.device) == device) {
        return None;
    }
    let longest = subnets.map(|it| it.prefix).max()?;
    let mut underlay = topology.underlay().1.into_iter().filter(is_around);
    let subnet = underlay.find(|it| it.prefix == longest)?;
    Some(SnatHolder::Subnet(topology.name(subnet.device)))
}

/// The station that has `ip` on the SVI `device`.
pub(crate) fn neighbour(
    requests: &mut Requests,
    device: u32,
    ip: IpAddr,
    topology: &Topology,
) -> io::Result<Option<SnatHolder>> {
    let entry = requests.entry(Selector::Neighbour { device, ip })?;
    let Some((entry, mac)) = entry.and_then(|it| Some((it, it.resolved()?))) else {
        return Ok(None);
    };
    // A stale entry can outlive its station for ever, and an FDB row cannot.
    if entry.is_idle() && !is_bridged(requests, mac, device, topology)? {
        return Ok(None);
    }
    let device = topology.name(device);
    Ok(Some(SnatHolder::Neighbour { mac, device }))
}

/// Whether the bridge below `svi` knows a station with this MAC.
fn is_bridged(
    requests: &mut Requests,
    mac: Mac,
    svi: u32,
    topology: &Topology,
) -> io::Result<bool> {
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
    let row = requests.entry(Selector::Bridged { port, vlan, mac })?;
    Ok(row.is_some_and(|it| !it.is_permanent()))
}

impl SnatRows {
    /// Whoever else has the row's address, before or after the row is written.
    pub fn holder(&mut self, row: SnatRow, devices: &HostDevices) -> Result<Option<SnatHolder>> {
        let topology = &devices.0;
        let mut addresses = topology.addresses.iter();
        let address = addresses.find(|it| {
            (it.ip == row.ip && !it.is_marked)
                && (topology.devices.get(&it.device))
                    .is_some_and(|it| topology.table(it) == row.table)
        });
        if let Some(address) = address {
            return Ok(Some(SnatHolder::Address(topology.name(address.device))));
        }
        if let Some(holder) = foreign_subnet(row.ip, row.table, Some(row.device), topology) {
            return Ok(Some(holder));
        }
        let mut look = || {
            let station = match row.form {
                Form::Address => neighbour(&mut self.requests, row.device, row.ip, topology)?,
                Form::Route => None,
            };
            station.map_or_else(|| self.foreign_route(row, topology), |it| Ok(Some(it)))
        };
        look().to(|| format!("look for another holder of {}", row.ip))
    }

    fn foreign_route(
        &mut self,
        row: SnatRow,
        topology: &Topology,
    ) -> io::Result<Option<SnatHolder>> {
        let kind = Kind::Vrf { table: row.table };
        let vrf = topology.all().find(|it| it.kind == kind).map(|it| it.index);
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
        Ok(Some(match hop {
            Some((gateway, device)) => SnatHolder::route(gateway, device, topology),
            None => SnatHolder::Route(String::new()),
        }))
    }
}
