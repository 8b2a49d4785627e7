//! A VRF: an L3VNI on some hosts, and the routes that they exchange in it.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::plan::{L3VNI, NO_SUBNET, Prefix, Source, type5_prefix};
use crate::bridging::Svi;
use crate::fabric::Fabric;
use crate::host::Host;
use crate::options::{Bridging, Routing, Tables};
use crate::plan::{self, Family, Mac};
use crate::routing::VrfSpec;
use crate::wait::{WAIT_TIMEOUT, wait_for};

/// The metric that ifupdown2 and Proxmox VE give a VRF's last route, which any other beats.
const UNREACHABLE_METRIC: u32 = 4_278_198_272;
const MAIN_TABLE: u32 = 254;
const MAX_VRFS: u32 = 9;

/// A handle to a VRF, or to the main table where that stands in for one.
#[derive(Clone)]
pub struct Vrf {
    pub(super) fabric: Arc<Fabric>,
    spec: VrfSpec,
    hosts: Vec<u8>,
}

impl Vrf {
    pub(crate) fn add(fabric: &Arc<Fabric>, l3vni: u32, hosts: &[u8]) -> Result<Self> {
        let tables = fabric.options.routed;
        let tables = tables.context("a VRF needs a lab that was built with `routed`")?;
        let last = L3VNI + MAX_VRFS - 1;
        ensure!(
            (L3VNI..=last).contains(&l3vni),
            "the lab's L3VNIs are {L3VNI} to {last}, not {l3vni}"
        );
        ensure!(
            tables == Tables::Vrfs || l3vni == L3VNI,
            "the main table holds only the L3VNI {L3VNI}; {l3vni} needs Tables::Vrfs"
        );
        let device = (tables == Tables::Vrfs).then(|| format!("vrf{l3vni}"));
        let vrf = Self {
            fabric: Arc::clone(fabric),
            spec: VrfSpec { l3vni, device },
            hosts: hosts.into(),
        };
        vrf.hosts().try_for_each(|host| vrf.set_up(host))?;
        Ok(vrf)
    }

    fn set_up(&self, host: &Host) -> Result<()> {
        if let Some(device) = self.device() {
            let table = self.table();
            let unreachable = format!("table {table} metric {UNREACHABLE_METRIC}");
            let made = host.netns().ip(&format!(
                "link add {device} up type vrf table {table}
                 route add unreachable 0.0.0.0/0 {unreachable}
                 route add unreachable ::/0 {unreachable}"
            ));
            made.context("cannot make a VRF; scripts/vm has a kernel that can")?;
        }
        // Told later, the routing daemon would first take the VNI for an L2VNI.
        host.router().add_vrf(&self.spec)?;
        host.router().redistribute(&self.spec, true)?;
        let svi = Svi {
            mac: Some(self.router_mac(host.number())),
            vrf: self.device(),
        };
        host.add_tenants_with(&[self.l3vni()], svi)?;
        let options = &self.fabric.options;
        if options.routing == Routing::Frr && !options.simulate_bgp {
            self.advertise_spare_prefixes(host.number())?;
        }
        Ok(())
    }

    /// Has a host advertise a prefix of each family that nothing uses, as it does from the start
    /// with FRR 8.4. When a route changes and keeps a next hop, that version removes the hop's
    /// router MAC from the kernel, unless another route of the family has the same hop.
    pub fn advertise_spare_prefixes(&self, host: u8) -> Result<()> {
        let advertise = |family| self.advertise(host, type5_prefix(family, 250 + host), true);
        Family::BOTH.into_iter().try_for_each(advertise)
    }

    pub fn l3vni(&self) -> u32 {
        self.spec.l3vni
    }

    /// The VRF device, such as `vrf5000`. The main table has none.
    pub fn device(&self) -> Option<&str> {
        self.spec.device.as_deref()
    }

    /// The number of its routing table: 1001 for the first VRF, or the main table's.
    pub fn table(&self) -> u32 {
        self.device()
            .map_or(MAIN_TABLE, |_| self.l3vni() - L3VNI + 1001)
    }

    /// The L3VNI's SVI, which has no address.
    pub fn bridge(&self) -> String {
        Bridging::interface(self.l3vni())
    }

    pub fn router_mac(&self, host: u8) -> Mac {
        plan::bridge_mac(host, self.l3vni())
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().map(|&number| self.fabric.host(number))
    }

    /// A host's source outside all subnets.
    pub fn source(&self, host: u8) -> Source {
        Source::new(NO_SUBNET, host)
    }

    /// A `[[tenant]]` with only the L3VNI, and that [`source`](Self::source). Keys that are
    /// appended to it join the table.
    pub fn tenant_config(&self, name: &str, host: u8) -> String {
        let (l3vni, source) = (self.l3vni(), self.source(host).keys());
        format!("[[tenant]]\nname = \"{name}\"\nl3vni = {l3vni}\n{source}")
    }

    /// Whether a host advertises its kernel's host routes and its /32 and /128 addresses, as
    /// `redistribute kernel` and `redistribute connected` do. At first it does.
    pub fn redistribute(&self, host: u8, on: bool) -> Result<()> {
        let router = self.fabric.host(host).router();
        router.redistribute(&self.spec, on)
    }

    /// Has a host advertise a Type-5 route, whether or not it can deliver to the prefix, or
    /// withdraw it. It does not wait; [`wait_route`](Self::wait_route) does.
    pub fn advertise(&self, host: u8, prefix: Prefix, on: bool) -> Result<()> {
        let router = self.fabric.host(host).router();
        router.advertise(&self.spec, prefix, on)
    }

    /// The VTEPs, in order, of the route that BGP has given a host for exactly this prefix.
    pub fn vteps(&self, host: u8, prefix: Prefix) -> Result<Vec<IpAddr>> {
        let family = if prefix.network.is_ipv4() { 4 } else { 6 };
        let table = self.table();
        let command = format!("ip -{family} -json route show table {table} proto bgp {prefix}");
        let json = self.fabric.host(host).netns().tool(&command, "")?;
        let routes: Vec<Value> = serde_json::from_str(&json)?;
        let hops = routes.iter().flat_map(|route| {
            let multipath = route["nexthops"].as_array();
            multipath.map_or(std::slice::from_ref(route), Vec::as_slice)
        });
        let vtep = |hop: &Value| {
            let gateway = hop["gateway"].as_str().or(hop["via"]["host"].as_str());
            let gateway = gateway.with_context(|| format!("{hop} has no gateway"))?;
            Ok(gateway.parse::<IpAddr>()?.to_canonical())
        };
        let mut vteps = hops.map(vtep).collect::<Result<Vec<_>>>()?;
        vteps.sort();
        Ok(vteps)
    }

    /// Waits until every other living host routes `prefix` to exactly the hosts `via`, and knows
    /// their router MACs. With no `via`, it waits until none has a route.
    pub fn wait_route(&self, prefix: Prefix, via: &[u8]) -> Result<()> {
        self.wait_route_except(prefix, via, None)
    }

    pub(super) fn wait_route_except(
        &self,
        prefix: Prefix,
        via: &[u8],
        except: Option<u8>,
    ) -> Result<()> {
        let owners = || via.iter().map(|&number| self.fabric.host(number));
        let mut wanted: Vec<_> = owners().map(Host::vtep).collect();
        wanted.sort();
        let others = |host: &&Host| {
            !via.contains(&host.number()) && Some(host.number()) != except && !host.is_dead()
        };
        self.hosts().filter(others).try_for_each(|host| {
            let what = format!("{} to route {prefix} to {wanted:?}", host.name());
            wait_for(&what, WAIT_TIMEOUT, || {
                let vteps = self.vteps(host.number(), prefix)?;
                ensure!(vteps == wanted, "it routes it to {vteps:?}");
                owners().try_for_each(|owner| {
                    let mac = self.router_mac(owner.number());
                    let vteps = host.vteps_of(self.l3vni(), mac)?;
                    ensure!(vteps == [owner.vtep()], "it sends {mac} to {vteps:?}");
                    Ok(())
                })
            })
        })
    }
}
