//! Asks how the host itself would forward to an address.

use std::io;
use std::net::IpAddr;

use evpulse_engine::Family;

use crate::host_devices::{HostDevices, RoutingDomain};
use crate::requests::Requests;
use crate::wire::{Delivery, TableReader};

/// What the host's routing tables say about one destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reachability {
    /// The address is the host's own, or a route leads there from an interface with an address.
    Reachable,
    NoRoute,
    OnlyDefaultRoute,
    /// The route's interface has no global address of the destination's family.
    NoSourceAddress,
}

/// Route lookups on the caller's thread, which must not be a runtime's. Each call blocks, for seconds
/// if another process holds the kernel's routing lock.
pub struct HostRoutes<'a> {
    requests: Requests,
    tables: TableReader,
    devices: &'a HostDevices,
}

impl<'a> HostRoutes<'a> {
    pub fn open(devices: &'a HostDevices) -> io::Result<Self> {
        Ok(Self {
            requests: Requests::open()?,
            tables: TableReader::open()?,
            devices,
        })
    }

    /// Looks up the route that a packet to `ip` with this firewall mark would take.
    pub fn reachability(&mut self, ip: IpAddr, mark: Option<u32>) -> Reachability {
        // The kernel answers with an error where it has no route, or one that rejects.
        let Ok(Some(route)) = self.requests.matching_route(ip, mark.unwrap_or(0)) else {
            return Reachability::NoRoute;
        };
        if route.is_local {
            Reachability::Reachable
        } else if route.prefix == 0 {
            Reachability::OnlyDefaultRoute
        } else {
            (route.device).map_or(Reachability::Reachable, |it| self.by_device(it, ip))
        }
    }

    /// Looks `ip` up in the domain's own table. There a default route is as good as any other,
    /// unless it leads to the underlay.
    pub fn reachability_in(
        &mut self,
        domain: &RoutingDomain,
        ip: IpAddr,
    ) -> io::Result<Reachability> {
        let vrf = domain.vrf.as_ref().map(|it| it.index);
        let Some(route) = self.tables.matching_route(ip, domain.table, vrf)? else {
            // Outside a VRF, the host's own addresses are in another table.
            let is_own = vrf.is_none() && self.devices.0.addresses.iter().any(|it| it.ip == ip);
            return Ok(match is_own {
                true => Reachability::Reachable,
                false => Reachability::NoRoute,
            });
        };
        let device = match route.action.delivery {
            Delivery::Local(_) => return Ok(Reachability::Reachable),
            Delivery::Refused(_) => None,
            Delivery::Hops(hops) => hops.first().map(|it| it.device),
            Delivery::Object(id) => (self.tables.nexthop_gateways(id)?.first()).map(|it| it.device),
        };
        let topology = &self.devices.0;
        Ok(match device.and_then(|it| topology.devices.get(&it)) {
            Some(device) if domain.includes(device, topology) => self.by_device(device.index, ip),
            Some(_) if route.prefix_len == 0 => Reachability::OnlyDefaultRoute,
            _ => Reachability::NoRoute,
        })
    }

    fn by_device(&self, device: u32, to: IpAddr) -> Reachability {
        let mut addresses = self.devices.0.addresses.iter();
        match addresses
            .any(|it| it.device == device && it.is_global && Family::of(it.ip) == Family::of(to))
        {
            true => Reachability::Reachable,
            false => Reachability::NoSourceAddress,
        }
    }
}
