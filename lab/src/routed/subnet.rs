//! A subnet of a VRF: an L2VNI on some hosts, each of which is its gateway.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use super::plan::{GATEWAY_MAC, NO_SUBNET, Prefix, Source, subnet_ip, subnet_prefix, subnet_vni};
use super::vrf::Vrf;
use crate::bridging::Svi;
use crate::host::Host;
use crate::options::Bridging;
use crate::plan::{self, Family};

const GATEWAY_ID: u8 = 1;

/// A handle to a subnet. No host advertises its prefix unless [`Vrf::advertise`] says so.
#[derive(Clone)]
pub struct Subnet {
    vrf: Vrf,
    number: u8,
    hosts: Vec<u8>,
}

impl Vrf {
    /// Adds subnet `number` to some of its hosts, and waits until each floods to the others.
    pub fn add_subnet(&self, number: u8, hosts: &[u8]) -> Result<Subnet> {
        ensure!(
            number < NO_SUBNET,
            "subnets have numbers below {NO_SUBNET}, not {number}"
        );
        let subnet = Subnet {
            vrf: self.clone(),
            number,
            hosts: hosts.into(),
        };
        subnet.hosts().try_for_each(|host| subnet.set_up(host))?;
        (subnet.hosts())
            .try_for_each(|host| host.wait_flood_list(subnet.vni(), hosts.len() - 1))?;
        Ok(subnet)
    }
}

impl Subnet {
    fn set_up(&self, host: &Host) -> Result<()> {
        ensure!(
            self.vrf.hosts().any(|it| it.number() == host.number()),
            "{} does not have the L3VNI {}",
            host.name(),
            self.vrf.l3vni()
        );
        let svi = Svi {
            mac: Some(GATEWAY_MAC),
            vrf: self.vrf.device(),
        };
        host.add_tenants_with(&[self.vni()], svi)?;
        let bridge = self.bridge();
        host.router().wait_interface(&bridge)?;
        let addresses = self.add_addresses(GATEWAY_ID, &bridge);
        host.netns().ip(&addresses).map(drop)
    }

    pub fn vrf(&self) -> &Vrf {
        &self.vrf
    }

    pub fn vni(&self) -> u32 {
        subnet_vni(self.vrf.l3vni(), self.number)
    }

    /// Its SVI, which has the gateway's addresses.
    pub fn bridge(&self) -> String {
        Bridging::interface(self.vni())
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        let host = |&number| self.vrf.fabric.host(number);
        self.hosts.iter().map(host)
    }

    pub fn prefix(&self, family: Family) -> Prefix {
        subnet_prefix(family, self.number)
    }

    /// The address of the station `id`.
    pub fn ip(&self, family: Family, id: u8) -> IpAddr {
        subnet_ip(family, self.number, id)
    }

    pub fn gateway(&self, family: Family) -> IpAddr {
        self.ip(family, GATEWAY_ID)
    }

    /// A host's source in this subnet.
    pub fn source(&self, host: u8) -> Source {
        Source::new(self.number, host)
    }

    /// A `[[tenant]]` with this L2VNI, the L3VNI and that [`source`](Self::source). Keys that are
    /// appended to it join the table.
    pub fn tenant_config(&self, name: &str, host: u8) -> String {
        let (vni, l3vni, source) = (self.vni(), self.vrf.l3vni(), self.source(host).keys());
        format!("[[tenant]]\nname = \"{name}\"\nvni = {vni}\nl3vni = {l3vni}\n{source}")
    }

    pub(crate) fn is_on(&self, host: u8) -> bool {
        self.hosts.contains(&host)
    }

    /// The `ip -batch` lines that give a station its addresses and default routes.
    pub(crate) fn configure_station(&self, id: u8, device: &str) -> String {
        let route = |family| {
            let gateway = self.gateway(family);
            format!("route replace default via {gateway} dev {device}\n")
        };
        self.add_addresses(id, device) + &Family::BOTH.map(route).concat()
    }

    fn add_addresses(&self, id: u8, device: &str) -> String {
        let add =
            |family| plan::add_lan_address(self.ip(family, id), self.prefix(family).length, device);
        Family::BOTH.map(add).concat()
    }
}
