//! Reading a host's tenants from its kernel, with `ip` and `bridge`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::reflector::{LocalRoutes, MacAdvertisement};
use crate::netns::Netns;

pub(super) const FLOOD_MAC: &str = "00:00:00:00:00:00";

/// What the kernel tells rows apart by. Rows are written in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RowKey {
    Flood { vxlan: String, vtep: IpAddr },
    BridgeMac { vxlan: String, mac: String },
    VxlanMac { vxlan: String, mac: String },
    Neighbour { bridge: String, ip: IpAddr },
}

/// What a routing daemon would know of its host.
pub(super) struct HostTables {
    /// By VNI.
    pub tenants: BTreeMap<u32, TenantTables>,
    /// The rows of the kinds that routes install, whoever installed them.
    pub remote_rows: BTreeSet<RowKey>,
}

/// A VXLAN device in a bridge, both of them up.
pub(super) struct TenantTables {
    pub vxlan: String,
    pub bridge: String,
    pub bridge_index: u32,
    /// The MACs on the bridge's other ports, and the bridge's own if it has an address.
    pub local_macs: BTreeMap<String, MacAdvertisement>,
}

#[derive(Deserialize)]
struct LinkJson {
    ifindex: u32,
    ifname: String,
    flags: Vec<String>,
    master: Option<String>,
    address: Option<String>,
    #[serde(default)]
    linkinfo: serde_json::Value,
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: IpAddr,
}

#[derive(Deserialize)]
struct Neighbour {
    dst: IpAddr,
    dev: String,
    lladdr: Option<String>,
    /// `ip` prints each flag as a key whose value is null.
    #[serde(flatten)]
    other_keys: HashMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
struct FdbRow {
    mac: String,
    ifname: String,
    master: Option<String>,
    dst: Option<IpAddr>,
    flags: Vec<String>,
    state: String,
}

impl HostTables {
    pub fn read(netns: &Netns) -> Result<Self> {
        let script = "address show\nneighbour show nud all";
        let json = netns.tool("ip -json -details -batch -", script)?;
        let (links, neighbours) = json.split_once('\n').context("ip printed one table")?;
        let links: Vec<LinkJson> = serde_json::from_str(links)?;
        let neighbours: Vec<Neighbour> = serde_json::from_str(neighbours)?;
        let fdb: Vec<FdbRow> = serde_json::from_str(&netns.tool("bridge -json fdb show", "")?)?;

        let up = links.iter().filter(|link| has(&link.flags, "UP"));
        let up: HashMap<&str, &LinkJson> = up.map(|link| (link.ifname.as_str(), link)).collect();
        let tenant = |vxlan: &&LinkJson| {
            let bridge = up.get(vxlan.master.as_deref()?)?;
            let vni = vxlan.vni()?;
            Some((vni, TenantTables::new(vxlan, bridge, &fdb, &neighbours)))
        };
        let remote_macs = fdb.iter().filter_map(FdbRow::remote_key);
        let remote_neighbours = neighbours.iter().filter_map(Neighbour::remote_key);
        Ok(Self {
            tenants: up.values().filter_map(tenant).collect(),
            remote_rows: remote_macs.chain(remote_neighbours).collect(),
        })
    }

    pub fn local_routes(&self) -> LocalRoutes {
        let tenants = self.tenants.iter();
        tenants
            .map(|(&vni, tenant)| (vni, tenant.local_macs.clone()))
            .collect()
    }
}

impl TenantTables {
    fn new(vxlan: &LinkJson, bridge: &LinkJson, fdb: &[FdbRow], neighbours: &[Neighbour]) -> Self {
        let mut local_macs = BTreeMap::<_, MacAdvertisement>::new();
        for row in fdb {
            // A permanent row is the address of a port, and not of a station behind it.
            if row.master.as_ref() == Some(&bridge.ifname)
                && row.ifname != vxlan.ifname
                && row.state != "permanent"
            {
                local_macs.entry(row.mac.clone()).or_default().sticky = has(&row.flags, "sticky");
            }
        }
        for neighbour in neighbours {
            if neighbour.dev == bridge.ifname
                && neighbour.remote_key().is_none()
                && let Some(route) =
                    (neighbour.lladdr.as_ref()).and_then(|it| local_macs.get_mut(it))
            {
                let is_router = neighbour.other_keys.contains_key("router");
                route.ips.insert(neighbour.dst, is_router);
            }
        }
        // The lab configures FRR with `advertise-svi-ip`.
        if let Some(mac) = &bridge.address {
            for Address { local } in &bridge.addr_info {
                let route = local_macs.entry(mac.clone()).or_default();
                route.ips.insert(*local, false);
            }
        }
        Self {
            vxlan: vxlan.ifname.clone(),
            bridge: bridge.ifname.clone(),
            bridge_index: bridge.ifindex,
            local_macs,
        }
    }
}

impl LinkJson {
    fn vni(&self) -> Option<u32> {
        let vni = self.linkinfo["info_data"]["id"].as_u64();
        let vni = vni.filter(|_| self.linkinfo["info_kind"] == "vxlan");
        vni?.try_into().ok()
    }
}

impl Neighbour {
    fn remote_key(&self) -> Option<RowKey> {
        let (bridge, ip) = (self.dev.clone(), self.dst);
        (self.other_keys.contains_key("extern_learn")).then_some(RowKey::Neighbour { bridge, ip })
    }
}

impl FdbRow {
    fn remote_key(&self) -> Option<RowKey> {
        let (vxlan, mac) = (self.ifname.clone(), self.mac.clone());
        match self.dst {
            Some(vtep) if mac == FLOOD_MAC => Some(RowKey::Flood { vxlan, vtep }),
            _ if !has(&self.flags, "extern_learn") && !has(&self.flags, "sticky") => None,
            Some(_) => Some(RowKey::VxlanMac { vxlan, mac }),
            None => Some(RowKey::BridgeMac { vxlan, mac }),
        }
    }
}

fn has(flags: &[String], flag: &str) -> bool {
    flags.iter().any(|it| it == flag)
}
