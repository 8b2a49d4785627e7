//! The ways in which a host's bridges and VXLAN devices carry its tenants.

use std::net::IpAddr;

use anyhow::Result;

use crate::netns::Netns;
use crate::options::{Bridging, Options, Routing};
use crate::plan;
use crate::routing::Router;

const SHARED_BRIDGE: &str = "br0";
const SHARED_VXLAN: &str = "vx0";

/// How a tenant's interface differs from that of a tenant that is only bridged.
#[derive(Clone, Copy, Default)]
pub(crate) struct Svi<'a> {
    /// The MAC to which stations or other VTEPs send what this host should route.
    pub mac: Option<plan::Mac>,
    pub vrf: Option<&'a str>,
}

impl Bridging {
    /// The interface that has a tenant's addresses and neighbours: its bridge, or its VLAN on
    /// the shared one.
    pub(crate) fn interface(vni: u32) -> String {
        format!("br{vni}")
    }

    pub(crate) fn vxlan(self, vni: u32) -> String {
        match self {
            Self::PerTenant | Self::VlanAware => format!("vx{vni}"),
            Self::SingleVxlan => SHARED_VXLAN.into(),
        }
    }

    /// Makes an interface an untagged port of a tenant, and brings it up.
    pub(crate) fn attach(self, netns: &Netns, port: &str, vni: u32) -> Result<()> {
        if self == Self::PerTenant {
            netns.ip(&format!(
                "link set {port} master {} up",
                Self::interface(vni)
            ))?;
        } else {
            netns.ip(&format!("link set {port} master {SHARED_BRIDGE} up"))?;
            netns.bridge(&access_port(port, vni))?;
        }
        Ok(())
    }
}

/// Makes the devices that all tenants of a host share.
pub(crate) fn add_shared(netns: &Netns, host: u8, options: &Options) -> Result<()> {
    if options.bridging == Bridging::PerTenant {
        return Ok(());
    }
    let filtering = "vlan_filtering 1 vlan_default_pvid 0";
    let address = format!("address {}", plan::bridge_mac(host, 0));
    let mut script = add_bridge(SHARED_BRIDGE, &address, filtering, options);
    if options.bridging == Bridging::SingleVxlan {
        let kind = "external vnifilter";
        script += &add_vxlan(SHARED_VXLAN, SHARED_BRIDGE, kind, host, options);
        script += &format!("link set {SHARED_VXLAN} type bridge_slave vlan_tunnel on\n");
    }
    netns.ip(&script).map(drop)
}

/// Makes the devices of any number of tenants, with one run of each tool.
pub(crate) fn add_tenants(
    netns: &Netns,
    host: u8,
    vnis: &[u32],
    svi: Svi<'_>,
    router: &dyn Router,
    options: &Options,
) -> Result<()> {
    let (mut links, mut vlans) = (String::new(), String::new());
    for &vni in vnis {
        let (interface, vxlan) = (Bridging::interface(vni), options.bridging.vxlan(vni));
        let (mac, vlan) = (
            svi.mac.unwrap_or(plan::bridge_mac(host, vni)),
            plan::vlan(vni),
        );
        let settings = match svi.vrf {
            Some(vrf) => format!("address {mac} master {vrf}"),
            None => format!("address {mac}"),
        };
        let fixed = |bridge| add_vxlan(&vxlan, bridge, &format!("id {vni}"), host, options);
        match options.bridging {
            Bridging::PerTenant => {
                links += &add_bridge(&interface, &settings, "", options);
                if options.routing == Routing::ZebraRs {
                    netns.ip(&std::mem::take(&mut links))?;
                }
                if !router.make_vxlan(&vxlan, &interface, vni)? {
                    links += &fixed(&interface);
                }
                continue;
            }
            Bridging::VlanAware => {
                links += &fixed(SHARED_BRIDGE);
                vlans += &access_port(&vxlan, vni);
            }
            Bridging::SingleVxlan => {
                vlans += &format!(
                    "vni add dev {vxlan} vni {vni}
                     vlan add dev {vxlan} vid {vlan}
                     vlan add dev {vxlan} vid {vlan} tunnel_info id {vni}\n"
                );
            }
        }
        links += &format!(
            "link add {interface} up {settings} link {SHARED_BRIDGE} type vlan id {vlan}\n"
        );
        vlans += &format!("vlan add dev {SHARED_BRIDGE} vid {vlan} self\n");
        if svi.mac.is_some() {
            // Without this row, the bridge would also flood every frame that the host routes.
            vlans += &format!("fdb replace {mac} dev {SHARED_BRIDGE} vlan {vlan} self local\n");
        }
    }
    netns.ip(&links)?;
    if !vlans.is_empty() {
        netns.bridge(&vlans)?;
    }
    Ok(())
}

/// The VTEPs in the rows of `bridge fdb show dev VXLAN` for a tenant's `mac`.
pub(crate) fn vteps_in(rows: &str, vni: u32, mac: plan::Mac) -> Vec<IpAddr> {
    let (prefix, own) = (format!("{mac} dst "), format!(" src_vni {vni} "));
    rows.lines()
        .filter(|row| !row.contains(" src_vni ") || row.contains(&own))
        .filter_map(|row| row.strip_prefix(&prefix)?.split(' ').next()?.parse().ok())
        .collect()
}

fn add_bridge(name: &str, settings: &str, extra: &str, options: &Options) -> String {
    format!(
        "link add {name} up {settings} mtu {} type bridge mcast_snooping 0 ageing_time 8640000 {extra}\n",
        options.tenant_mtu()
    )
}

fn add_vxlan(name: &str, bridge: &str, kind: &str, host: u8, options: &Options) -> String {
    let vtep = plan::loopback(options.vtep_family, host);
    let (mtu, port) = (options.tenant_mtu(), options.udp_port);
    format!(
        "link add {name} mtu {mtu} master {bridge} type vxlan {kind} local {vtep} dstport {port} nolearning
         link set {name} type bridge_slave learning off neigh_suppress on
         link set {name} up\n"
    )
}

fn access_port(port: &str, vni: u32) -> String {
    format!(
        "vlan add dev {port} vid {} pvid untagged\n",
        plan::vlan(vni)
    )
}
