//! The ways from this host to a VTEP.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use evpulse_engine::{Family, Hop, Mac, Nic, UnderlayRoute};
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage::NewNeighbour;
use netlink_packet_route::neighbour::NeighbourFlags;

use super::{Call, lock};
use crate::error::{Context, Result};
use crate::requests::NextHops;
use crate::topology::Topology;
use crate::wire::{Entry, Gateway, Selector};

/// What routes have been asked for, so that other events need not disturb the asker.
#[derive(Default)]
pub(crate) struct Interest {
    vteps: BTreeSet<IpAddr>,
    next_hops: HashMap<(u32, IpAddr), Option<Mac>>,
}

impl Interest {
    pub fn has_vtep_in(&self, (first, last): (IpAddr, IpAddr)) -> bool {
        (self.vteps.range(first..).next()).is_some_and(|vtep| *vtep <= last)
    }

    /// Returns whether this neighbour is a next hop whose MAC has changed.
    pub fn update(&mut self, device: u32, ip: IpAddr, mac: Option<Mac>) -> bool {
        let known = self.next_hops.get_mut(&(device, ip));
        known.is_some_and(|known| std::mem::replace(known, mac) != mac)
    }
}

/// What one next hop of a route adds to it.
#[derive(Default)]
pub(super) struct Way {
    pub hops: Vec<Hop>,
    pub nics: Vec<Nic>,
}

impl Call<'_> {
    pub(super) fn route(&mut self, vtep: IpAddr, local: Option<IpAddr>) -> Result<UnderlayRoute> {
        // Interest comes before each lookup, so that no change falls between the two.
        lock(&self.shared.interest).vteps.insert(vtep);
        let ways = self.ways(vtep, local)?;
        let mut route = UnderlayRoute {
            source: source_for(vtep, local)
                .map_or_else(|| self.requests.source_towards(vtep), Ok)
                .to(|| finding_route(vtep))?,
            hops: Vec::new(),
            nics: Vec::new(),
        };
        for way in ways {
            route.hops.extend(way.hops);
            route.nics.extend(way.nics);
        }
        route.nics.sort_by_key(|nic| nic.index);
        route.nics.dedup();
        Ok(route)
    }

    pub(super) fn ways(&mut self, vtep: IpAddr, local: Option<IpAddr>) -> Result<Vec<Way>> {
        let action = || finding_route(vtep);
        let next_hops = self.requests.next_hops(vtep, source_for(vtep, local));
        let gateways = match next_hops.to(action)? {
            NextHops::Listed(gateways) => gateways,
            NextHops::Object(id) => self.tables.nexthop_gateways(id).to(action)?,
        };
        let gateways = gateways.into_iter();
        gateways.map(|it| self.follow(it, vtep)).collect()
    }

    fn follow(&mut self, gateway: Gateway, vtep: IpAddr) -> Result<Way> {
        let mut way = Way::default();
        let device = self.tables.device(gateway.device);
        let Some(device) = device.to(|| format!("find the interface towards VTEP {vtep}"))? else {
            return Ok(way);
        };
        let legs = Topology::below(&mut self.tables, device.clone())?.legs(&device)?;
        let active = || legs.iter().filter(|leg| leg.active && gateway.live);
        if active().next().is_some()
            && let Some(source_mac) = device.mac
            && let Some(next_mac) = self.resolve(device.index, gateway.ip.unwrap_or(vtep))?
        {
            way.hops.extend(active().map(|leg| Hop {
                nic: leg.nic.index,
                vlan: leg.vlan,
                source_mac,
                next_mac,
            }));
        }
        way.nics.extend(legs.into_iter().map(|leg| leg.nic));
        Ok(way)
    }

    /// A next hop's MAC as it is now. The kernel is told to find or confirm it if need be.
    fn resolve(&mut self, device: u32, ip: IpAddr) -> Result<Option<Mac>> {
        let row = Selector::Neighbour { device, ip };
        lock(&self.shared.interest)
            .next_hops
            .entry((device, ip))
            .or_default();
        let entry = self.requests.entry(row).to(|| format!("look up {row}"))?;
        let mac = entry.as_ref().and_then(Entry::resolved);
        lock(&self.shared.interest).update(device, ip, mac);
        if entry.as_ref().is_none_or(Entry::is_idle) {
            let mut request = row.message();
            request.header.flags = NeighbourFlags::Use;
            // The answer is true without it, and it needs a privilege that asking does not.
            if let Err(error) = self.requests.change(NewNeighbour(request), NLM_F_CREATE) {
                tracing::debug!(%error, next_hop = %ip, "cannot resolve a next hop");
            }
        }
        Ok(mac)
    }
}

fn source_for(vtep: IpAddr, local: Option<IpAddr>) -> Option<IpAddr> {
    local.filter(|&local| Family::of(local) == Family::of(vtep))
}

fn finding_route(vtep: IpAddr) -> String {
    format!("find a route to VTEP {vtep}")
}
