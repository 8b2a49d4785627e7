//! The cloud's networks, and what is plugged into them.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Cloud;
use crate::backend::Backend;
use crate::lab::Lab;
use crate::netns::Netns;
use crate::plan::VNI;

pub const GREEN_VNI: u32 = 10200;
/// Backends with this id or a higher one are in `green`.
const FIRST_GREEN_ID: u8 = 130;

/// Each with its network. A subnet's gateway is its first address.
const SUBNETS: [(&str, &str, &str); 8] = [
    ("public", "public", "203.0.113.0/24"),
    ("front", "front", "100.127.0.0/24"),
    ("front6", "front", "2001:db8:d::/64"),
    ("office", "office", "100.127.1.0/24"),
    ("office6", "office", "2001:db8:e::/64"),
    ("blue", "blue", "198.18.0.0/25"),
    ("blue6", "blue", "2001:db8:100::/64"),
    ("green", "green", "198.18.0.128/25"),
];

/// Neutron picks its own ports' addresses at random, and must not pick a backend's or a VIP's.
fn allocation_pool(cidr: &str) -> Result<Value> {
    let (network, _) = cidr.split_once('/').context("it has no prefix length")?;
    let network = network.parse::<Ipv4Addr>()?.to_bits();
    let [start, end] = [100, 119].map(|host| Ipv4Addr::from_bits(network + host));
    Ok(json!({"start": start, "end": end}))
}

impl Cloud {
    pub(super) fn make_networks(&self) -> Result<()> {
        let neutron = self.neutron();
        let mac = "02:00:00:00:ff:04";
        (self.vswitch).add_physical_network("physical", &self.outside, mac)?;
        self.outside.ip("address add 203.0.113.1/24 dev eth0")?;
        let public = json!({
            "name": "public",
            "router:external": true,
            "provider:network_type": "flat",
            "provider:physical_network": "physical",
        });
        let public = self.create("network", public)?;
        self.create("network", json!({"name": "front"}))?;
        self.create("network", json!({"name": "office"}))?;
        for (name, vni) in [("blue", VNI), ("green", GREEN_VNI)] {
            let id = self.create("network", json!({"name": name}))?;
            // With `ip`, northd 26.03.1 can crash on a port whose only address is `unknown`, as
            // a new router interface's is.
            self.vswitch.stretch(&format!("neutron-{id}"), vni, "fdb")?;
        }
        for (name, network, cidr) in SUBNETS {
            let gateway = cidr.strip_suffix("/64").map(|prefix| format!("{prefix}1"));
            let mut subnet = json!({
                "name": name,
                "network_id": neutron.id("networks", network)?,
                "cidr": cidr,
                "ip_version": if gateway.is_some() { 6 } else { 4 },
                "enable_dhcp": false,
            });
            if let Some(gateway) = gateway {
                subnet["gateway_ip"] = gateway.into();
            } else {
                subnet["allocation_pools"] = json!([allocation_pool(cidr)?]);
            }
            self.create("subnet", subnet)?;
        }
        let router = json!({"name": "router", "external_gateway_info": {"network_id": public}});
        let router = self.create("router", router)?;
        for subnet in ["front", "front6", "office", "office6", "blue", "blue6"] {
            let interface = json!({"subnet_id": neutron.id("subnets", subnet)?});
            let path = format!("routers/{router}/add_router_interface");
            neutron.call("PUT", &path, &interface)?;
        }
        self.add_port(&self.client, "office", &["100.127.1.2", "2001:db8:e::2"])?;
        let group = neutron.get("ports?fixed_ips=ip_address=100.127.1.2")?;
        let group = &group["ports"][0]["security_groups"][0];
        let rule = json!({"security_group_id": group, "direction": "ingress"});
        let rule = json!({"security_group_rule": rule});
        neutron.call("POST", "security-group-rules", &rule)?;
        let addresses = "address add 100.127.1.2/24 dev eth0
             address add 2001:db8:e::2/64 dev eth0 nodad
             route add default via 100.127.1.1
             route add default via 2001:db8:e::1";
        self.client.ip(addresses).map(drop)
    }

    /// Gives `netns` an `eth0` on a logical port of `network`, as an instance has. It accepts all of IPv4.
    pub fn add_port(&self, netns: &Netns, network: &str, addresses: &[&str]) -> Result<()> {
        let port = json!({"port": {
            "network_id": self.neutron().id("networks", network)?,
            "fixed_ips": Vec::from_iter(addresses.iter().map(|it| json!({"ip_address": it}))),
            "binding:host_id": "hv1",
        }});
        let port = &self.neutron().call("POST", "ports", &port)?["port"];
        let text = |key: &str| port[key].as_str().context("Neutron's port is incomplete");
        self.vswitch.bind(text("id")?, netns, text("mac_address")?)
    }

    /// A backend in the fabric, with no logical port and no listener, whose gateway is the router.
    /// It is in `blue` if `id` is below 127, and in `green` from 130.
    pub fn add_backend(&self, lab: &Lab, host: u8, id: u8) -> Result<Backend> {
        let (vni, gateways) = match id {
            FIRST_GREEN_ID.. => (GREEN_VNI, &["198.18.0.129"][..]),
            _ => (VNI, &["198.18.0.1", "2001:db8:100::1"][..]),
        };
        let backend = lab.backend(host, id).tenant(vni).name(&format!("b{id}"));
        let backend = backend.ports(&[]).start()?;
        // Open vSwitch's userspace datapath does not finish checksums that were left to an offload.
        backend.netns().run("ethtool -K eth0 tx off")?;
        for gateway in gateways {
            (backend.netns()).ip(&format!("route add default via {gateway}"))?;
        }
        Ok(backend)
    }

    /// Returns the new object's id.
    fn create(&self, kind: &str, object: Value) -> Result<String> {
        let made = (self.neutron()).call("POST", &format!("{kind}s"), &json!({kind: object}))?;
        let id = made[kind]["id"].as_str().context("Neutron gave no id")?;
        Ok(id.to_owned())
    }
}
