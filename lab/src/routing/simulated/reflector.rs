//! The routes of all hosts, and the choice among those for one MAC.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;

use super::waker::Waker;
use crate::lock;

/// What a Type-2 route says about a MAC, apart from its VTEP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct MacAdvertisement {
    pub sticky: bool,
    /// Each address, and whether it is a router's.
    pub ips: BTreeMap<IpAddr, bool>,
}

/// What one host advertises: its MACs in each VNI. A VNI with none still has its Type-3 route.
pub(super) type LocalRoutes = BTreeMap<u32, BTreeMap<String, MacAdvertisement>>;

/// What one host is told about one VNI.
#[derive(Default)]
pub(super) struct RemoteRoutes {
    pub flood_list: BTreeSet<IpAddr>,
    /// The best route for each MAC, with its VTEP.
    pub macs: BTreeMap<String, (IpAddr, MacAdvertisement)>,
}

/// What the spine has in place of a routing daemon.
#[derive(Default)]
pub(crate) struct RouteReflector(Mutex<RouteTable>);

#[derive(Default)]
struct RouteTable {
    by_vtep: BTreeMap<IpAddr, LocalRoutes>,
    /// The VTEP that began to advertise a VNI's MAC most recently.
    latest_vtep: BTreeMap<(u32, String), IpAddr>,
    subscribers: Vec<Waker>,
    paused: bool,
}

impl RouteReflector {
    pub(super) fn subscribe(&self, waker: Waker) {
        lock(&self.0).subscribers.push(waker);
    }

    pub(super) fn set_paused(&self, on: bool) {
        let mut table = lock(&self.0);
        table.paused = on;
        table.subscribers.iter().for_each(Waker::wake);
    }

    /// Takes a host's routes, and returns the other hosts' by VNI. Returns `None` while paused.
    pub(super) fn exchange(
        &self,
        vtep: IpAddr,
        local: LocalRoutes,
    ) -> Option<BTreeMap<u32, RemoteRoutes>> {
        let mut table = lock(&self.0);
        if table.paused {
            return None;
        }
        let vnis: Vec<u32> = local.keys().copied().collect();
        table.replace(vtep, local);
        let routes = |vni| (vni, table.routes_for(vtep, vni));
        Some(vnis.into_iter().map(routes).collect())
    }
}

impl RouteTable {
    fn replace(&mut self, vtep: IpAddr, new: LocalRoutes) {
        let old = self.by_vtep.entry(vtep).or_default();
        if *old == new {
            return;
        }
        for (&vni, macs) in &new {
            let is_new = |mac: &&String| !old.get(&vni).is_some_and(|old| old.contains_key(*mac));
            for mac in macs.keys().filter(is_new) {
                self.latest_vtep.insert((vni, mac.clone()), vtep);
            }
        }
        *old = new;
        self.subscribers.iter().for_each(Waker::wake);
    }

    /// A sticky route wins, and otherwise the newest (RFC 7432 section 15). A host keeps a sticky
    /// MAC of its own whatever the others advertise.
    fn routes_for(&self, own: IpAddr, vni: u32) -> RemoteRoutes {
        let rank = |mac: &String, vtep: IpAddr, route: &MacAdvertisement| {
            let latest = self.latest_vtep.get(&(vni, mac.clone())) == Some(&vtep);
            (route.sticky, route.sticky && vtep == own, latest)
        };
        let mut routes = RemoteRoutes::default();
        for (&vtep, vnis) in &self.by_vtep {
            let Some(macs) = vnis.get(&vni) else { continue };
            routes.flood_list.insert(vtep);
            for (mac, route) in macs {
                let best = routes.macs.get(mac);
                if best.is_none_or(|best| rank(mac, vtep, route) > rank(mac, best.0, &best.1)) {
                    routes.macs.insert(mac.clone(), (vtep, route.clone()));
                }
            }
        }
        routes.flood_list.remove(&own);
        routes.macs.retain(|_, (vtep, _)| *vtep != own);
        routes
    }
}
