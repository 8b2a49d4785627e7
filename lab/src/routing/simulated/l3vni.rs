//! An L3VNI in the main table: what a host advertises in it, and the rows for what others do.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use serde::Deserialize;

use super::reflector::{LocalPrefixes, RemotePrefixes};
use super::tables::{LinkJson, RowKey};
use crate::netns::Netns;
use crate::routed::Prefix;

/// The metric of every route that zebra installs.
pub(super) const METRIC: u32 = 20;

/// What FRR's configuration would say about the L3VNI.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct VrfConfig {
    pub l3vni: Option<u32>,
    pub redistribute: bool,
    pub networks: BTreeSet<Prefix>,
}

/// The L3VNI's VXLAN device in its bridge, both of them up, and the main table.
pub(super) struct L3vniTables {
    vxlan: String,
    bridge: String,
    pub bridge_index: u32,
    pub advertised: LocalPrefixes,
    /// The prefixes for which the host has a route or an address, which beats BGP's route.
    own: BTreeSet<Prefix>,
    /// The routes and nexthop objects of the kinds that BGP installs.
    pub remote_rows: Vec<RowKey>,
}

#[derive(Deserialize)]
struct RouteJson {
    dst: String,
    protocol: String,
    table: String,
}

#[derive(Deserialize)]
struct NexthopJson {
    id: u32,
}

impl L3vniTables {
    pub fn read(
        netns: &Netns,
        config: &VrfConfig,
        [vxlan, bridge]: [&LinkJson; 2],
        links: &[LinkJson],
    ) -> Result<Self> {
        let routes = netns.tool("ip -json -details route show table all", "")?;
        let routes: Vec<RouteJson> = serde_json::from_str(&routes)?;
        let nexthops = netns.tool("ip -json nexthop show", "")?;
        let nexthops: Vec<NexthopJson> = serde_json::from_str(&nexthops)?;

        let mut remote_rows: Vec<_> = nexthops.iter().map(|it| RowKey::Nexthop(it.id)).collect();
        let tenant_links = links.iter().filter(|link| link.ifname != "lo");
        let mut redistributed: BTreeSet<_> = tenant_links.flat_map(LinkJson::prefixes).collect();
        redistributed.retain(|prefix| prefix.is_host());
        let mut own = redistributed.clone();
        for route in routes.iter().filter(|route| route.table == "main") {
            // A default route has no prefix to parse.
            let Ok(prefix) = route.dst.parse::<Prefix>() else {
                continue;
            };
            if route.protocol == "bgp" {
                remote_rows.push(RowKey::Route(prefix));
                continue;
            }
            own.insert(prefix);
            if prefix.is_host() && !["kernel", "static"].contains(&route.protocol.as_str()) {
                redistributed.insert(prefix);
            }
        }
        let mut prefixes = config.networks.clone();
        if config.redistribute {
            prefixes.append(&mut redistributed);
        }
        Ok(Self {
            vxlan: vxlan.ifname.clone(),
            bridge: bridge.ifname.clone(),
            bridge_index: bridge.ifindex,
            advertised: LocalPrefixes {
                router_mac: bridge.address.clone().unwrap_or_default(),
                prefixes,
            },
            own,
            remote_rows,
        })
    }

    /// Each row, with the command that installs it.
    pub fn rows_for(&self, routes: &RemotePrefixes) -> BTreeMap<RowKey, String> {
        let mut rows = BTreeMap::new();
        for (&prefix, hops) in routes {
            let mut ids = Vec::new();
            for (&vtep, router_mac) in hops {
                let gateway = match (vtep, prefix.network) {
                    (IpAddr::V4(vtep), IpAddr::V6(_)) => vtep.to_ipv6_mapped().into(),
                    _ => vtep,
                };
                rows.extend(self.router_rows(vtep, gateway, router_mac));
                let (id, bridge) = (nexthop_id(gateway), &self.bridge);
                let hop = format!("via {gateway} dev {bridge} onlink");
                rows.extend([nexthop(id, &hop)]);
                ids.push(id);
            }
            if self.own.contains(&prefix) {
                continue;
            }
            // Each hop has a bit of its own, so the sum is no other set's.
            let id = ids.iter().sum();
            if ids.len() > 1 {
                let members: Vec<_> = ids.iter().map(u32::to_string).collect();
                rows.extend([nexthop(id, &format!("group {}", members.join("/")))]);
            }
            let route = format!("route replace {prefix} nhid {id} proto bgp metric {METRIC}");
            rows.insert(RowKey::Route(prefix), route);
        }
        rows
    }

    /// The rows that lead from a route's gateway to a router MAC, and from that to a VTEP.
    fn router_rows(&self, vtep: IpAddr, ip: IpAddr, mac: &str) -> [(RowKey, String); 3] {
        let (vxlan, bridge) = (|| self.vxlan.clone(), self.bridge.clone());
        let fdb = format!("fdb replace {mac} dev {} extern_learn dynamic", self.vxlan);
        let flags = "extern_learn nud noarp protocol zebra";
        let neighbour = format!("neighbour replace {ip} lladdr {mac} dev {bridge} {flags}");
        let on_bridge = RowKey::BridgeMac {
            vxlan: vxlan(),
            mac: mac.into(),
        };
        let on_vxlan = RowKey::VxlanMac {
            vxlan: vxlan(),
            mac: mac.into(),
        };
        [
            (on_bridge, format!("{fdb} master")),
            (on_vxlan, format!("{fdb} self dst {vtep}")),
            (RowKey::Neighbour { bridge, ip }, neighbour),
        ]
    }
}

fn nexthop(id: u32, what: &str) -> (RowKey, String) {
    let command = format!("nexthop replace id {id} {what} proto zebra");
    (RowKey::Nexthop(id), command)
}

/// A power of two for each host and family. A group's number is thus above those of its members.
fn nexthop_id(gateway: IpAddr) -> u32 {
    match gateway {
        IpAddr::V4(vtep) => 1 << vtep.octets()[3],
        IpAddr::V6(vtep) => 1 << (vtep.octets()[15] + 8),
    }
}
