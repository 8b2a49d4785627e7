//! Reading a host's tenants from its kernel, with `ip` and `bridge`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::l3vni::{L3vniTables, VrfConfig};
use super::reflector::{Advertised, MacAdvertisement};
use crate::netns::Netns;
use crate::routed::Prefix;

pub(super) const FLOOD_MAC: &str = "00:00:00:00:00:00";

/// What the kernel tells rows apart by. Rows are written in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RowKey {
    Flood { vxlan: String, vtep: IpAddr },
    BridgeMac { vxlan: String, mac: String },
    VxlanMac { vxlan: String, mac: String },
    Neighbour { bridge: String, ip: IpAddr },
    Nexthop(u32),
    Route(Prefix),
}

/// What a routing daemon would know of its host.
pub(super) struct HostTables {
    /// The configuration under which they were read.
    pub config: VrfConfig,
    pub l3vni: Option<L3vniTables>,
    /// By L2VNI.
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
pub(super) struct LinkJson {
    pub ifindex: u32,
    pub ifname: String,
    flags: Vec<String>,
    master: Option<String>,
    pub address: Option<String>,
    #[serde(default)]
    linkinfo: serde_json::Value,
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: IpAddr,
    prefixlen: u8,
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
    pub fn read(netns: &Netns, config: impl Fn() -> VrfConfig) -> Result<Self> {
        let script = "address show\nneighbour show nud all";
        let json = netns.tool("ip -json -details -batch -", script)?;
        let (links, neighbours) = json.split_once('\n').context("ip printed one table")?;
        let links: Vec<LinkJson> = serde_json::from_str(links)?;
        let neighbours: Vec<Neighbour> = serde_json::from_str(neighbours)?;
        let fdb: Vec<FdbRow> = serde_json::from_str(&netns.tool("bridge -json fdb show", "")?)?;

        let up = links.iter().filter(|link| has(&link.flags, "UP"));
        let up: HashMap<&str, &LinkJson> = up.map(|link| (link.ifname.as_str(), link)).collect();
        let mut vnis: BTreeMap<u32, [&LinkJson; 2]> = (up.values())
            .filter_map(|&vxlan| Some((vxlan.vni()?, [vxlan, *up.get(vxlan.master.as_deref()?)?])))
            .collect();
        // An L3VNI is configured before its devices are made, so this must come after the links.
        let config = config();
        let l3vni = (config.l3vni.and_then(|vni| vnis.remove(&vni)))
            .map(|devices| L3vniTables::read(netns, &config, devices, &links))
            .transpose()?;
        let tenant = |(vni, [vxlan, bridge]): (u32, [&LinkJson; 2])| {
            let mut tenant = TenantTables::new(vxlan, bridge, &fdb, &neighbours);
            // Unless it is routed, the lab configures FRR with `advertise-svi-ip`.
            if config.l3vni.is_none() {
                tenant.advertise_svi(bridge);
            }
            (vni, tenant)
        };
        let routes = l3vni.iter().flat_map(|it| it.remote_rows.iter().cloned());
        let remote_macs = fdb.iter().filter_map(FdbRow::remote_key);
        let remote_neighbours = neighbours.iter().filter_map(Neighbour::remote_key);
        Ok(Self {
            tenants: vnis.into_iter().map(tenant).collect(),
            remote_rows: remote_macs.chain(remote_neighbours).chain(routes).collect(),
            config,
            l3vni,
        })
    }

    pub fn advertised(&self) -> Advertised {
        let tenants = self.tenants.iter();
        Advertised {
            macs: tenants
                .map(|(&vni, tenant)| (vni, tenant.local_macs.clone()))
                .collect(),
            l3vni: self.l3vni.as_ref().map(|it| it.advertised.clone()),
        }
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
        Self {
            vxlan: vxlan.ifname.clone(),
            bridge: bridge.ifname.clone(),
            bridge_index: bridge.ifindex,
            local_macs,
        }
    }

    fn advertise_svi(&mut self, bridge: &LinkJson) {
        if let Some(mac) = &bridge.address {
            for address in &bridge.addr_info {
                let route = self.local_macs.entry(mac.clone()).or_default();
                route.ips.insert(address.local, false);
            }
        }
    }
}

impl LinkJson {
    /// Its addresses, each with the length of its network.
    pub fn prefixes(&self) -> impl Iterator<Item = Prefix> {
        self.addr_info.iter().map(|address| Prefix {
            network: address.local,
            length: address.prefixlen,
        })
    }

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
