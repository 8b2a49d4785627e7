//! The routes of all hosts, and the choice among those for one MAC.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;

use super::waker::Waker;
use crate::lock;
use crate::routed::Prefix;

/// What a Type-2 route says about a MAC, apart from its VTEP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct MacAdvertisement {
    pub sticky: bool,
    /// Each address, and whether it is a router's.
    pub ips: BTreeMap<IpAddr, bool>,
}

/// What one host advertises: its MACs in each VNI. A VNI with none still has its Type-3 route.
pub(super) type LocalRoutes = BTreeMap<u32, BTreeMap<String, MacAdvertisement>>;

/// A host's Type-5 routes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LocalPrefixes {
    pub router_mac: String,
    pub prefixes: BTreeSet<Prefix>,
}

/// All that one host advertises.
pub(super) struct Advertised {
    pub macs: LocalRoutes,
    /// `None` unless it has an L3VNI that is up.
    pub l3vni: Option<LocalPrefixes>,
}

/// The VTEPs of each prefix in the L3VNI, each with its router MAC.
pub(super) type RemotePrefixes = BTreeMap<Prefix, BTreeMap<IpAddr, String>>;

/// All that one host is told.
pub(super) struct Received {
    pub by_vni: BTreeMap<u32, RemoteRoutes>,
    pub prefixes: RemotePrefixes,
}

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
    l3vni_by_vtep: BTreeMap<IpAddr, Option<LocalPrefixes>>,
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

    /// Takes a host's routes, and returns the other hosts'. Returns `None` while paused.
    pub(super) fn exchange(&self, vtep: IpAddr, local: Advertised) -> Option<Received> {
        let mut table = lock(&self.0);
        if table.paused {
            return None;
        }
        let vnis: Vec<u32> = local.macs.keys().copied().collect();
        table.replace(vtep, local.macs);
        if table
            .l3vni_by_vtep
            .insert(vtep, local.l3vni.clone())
            .flatten()
            != local.l3vni
        {
            table.subscribers.iter().for_each(Waker::wake);
        }
        let routes = |vni| (vni, table.routes_for(vtep, vni));
        Some(Received {
            by_vni: vnis.into_iter().map(routes).collect(),
            prefixes: local
                .l3vni
                .map(|_| table.prefixes_for(vtep))
                .unwrap_or_default(),
        })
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

    /// The other hosts' Type-5 routes, and a host route for each address in their Type-2 routes.
    fn prefixes_for(&self, own: IpAddr) -> RemotePrefixes {
        let mut routes = RemotePrefixes::new();
        let mut add = |prefix, vtep| {
            if let Some(Some(l3vni)) = self.l3vni_by_vtep.get(&vtep) {
                let hops = routes.entry(prefix).or_default();
                hops.insert(vtep, l3vni.router_mac.clone());
            }
        };
        for (&vtep, l3vni) in self.l3vni_by_vtep.iter().filter(|it| *it.0 != own) {
            let prefixes = l3vni.iter().flat_map(|it| &it.prefixes);
            prefixes.for_each(|&prefix| add(prefix, vtep));
        }
        let vnis: BTreeSet<_> = self.by_vtep.values().flat_map(BTreeMap::keys).collect();
        for &vni in vnis {
            for (vtep, route) in self.routes_for(own, vni).macs.into_values() {
                let global =
                    |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
                let ips = route.ips.into_keys().filter(global);
                ips.for_each(|ip| add(Prefix::host(ip), vtep));
            }
        }
        // A host's own advertisement is its best path, so it installs no other.
        if let Some(Some(l3vni)) = self.l3vni_by_vtep.get(&own) {
            routes.retain(|prefix, _| !l3vni.prefixes.contains(prefix));
        }
        routes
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
