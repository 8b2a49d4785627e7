//! Asks how the host itself would forward to an address.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use evpulse_engine::Family;

use crate::requests::Requests;
use crate::wire::TableReader;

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
pub struct HostRoutes {
    requests: Requests,
    /// The interfaces that have a global address, with the address's family.
    addressed: HashSet<(u32, Family)>,
}

impl HostRoutes {
    /// Reads the host's addresses, which later lookups do not read again.
    pub fn read() -> io::Result<Self> {
        let requests = Requests::open()?;
        let addressed = (TableReader::open()?.addresses()?.into_iter())
            .filter(|address| address.is_global)
            .map(|address| (address.device, Family::of(address.ip)))
            .collect();
        Ok(Self {
            requests,
            addressed,
        })
    }

    /// Looks up the route that a packet to `ip` with this firewall mark would take.
    pub fn reachability(&mut self, ip: IpAddr, mark: Option<u32>) -> Reachability {
        // The kernel answers with an error where it has no route, or one that rejects.
        let Ok(Some(route)) = self.requests.matching_route(ip, mark.unwrap_or(0)) else {
            return Reachability::NoRoute;
        };
        let lacks_address = |device| !self.addressed.contains(&(device, Family::of(ip)));
        if route.is_local {
            Reachability::Reachable
        } else if route.prefix == 0 {
            Reachability::OnlyDefaultRoute
        } else if route.device.is_some_and(lacks_address) {
            Reachability::NoSourceAddress
        } else {
            Reachability::Reachable
        }
    }
}
