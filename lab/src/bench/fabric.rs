//! The fabrics that the suites run on, each with the backends and the same division of cores.

use anyhow::{Result, ensure};

use super::backends::{BACKEND_HOSTS, Backends, NETWORK};
use super::cores::Cores;
use super::{CHECKER, Options};
use crate::routed::{GATEWAY_MAC, L3VNI, Source, Tables, subnet_vni};
use crate::{Family, Lab, Routing, VNI, WAIT_TIMEOUT, wait_for};

/// The subnet whose L2VNI is [`VNI`], which has the backends.
const BACKEND_SUBNET: u8 = 0;
/// The subnet of the routed tenant's source. Only the checking host has it.
const SOURCE_SUBNET: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FabricKind {
    Bridged,
    /// It has an L3VNI too, in the main table, so the same backends can be reached in both ways.
    Routed,
}

impl FabricKind {
    pub(super) fn build(self, cores: &Cores, options: &Options) -> Result<(Lab, Backends)> {
        let builder = Lab::builder().routing(Routing::Frr);
        let lab = match self {
            Self::Bridged => builder.build()?,
            Self::Routed => builder.routed(Tables::Main).build()?,
        };
        let host = lab.host(CHECKER);
        match self {
            Self::Bridged => host.add_svi(VNI)?,
            Self::Routed => add_subnets(&lab)?,
        }
        cores.steer(host, lab.spine(), options.coalesce)?;
        let backends = Backends::start(&lab, options.backends)?;
        if self == Self::Routed {
            route_backends(&lab, &backends)?;
        }
        Ok((lab, backends))
    }
}

/// A `[[tenant]]` of the routed fabric, whose source is in another subnet than the backends.
pub fn routed_tenant(name: &str) -> String {
    let vni = subnet_vni(L3VNI, SOURCE_SUBNET);
    let source = Source::new(SOURCE_SUBNET, CHECKER).keys();
    format!("[[tenant]]\nname = \"{name}\"\nvni = {vni}\nl3vni = {L3VNI}\n{source}")
}

fn add_subnets(lab: &Lab) -> Result<()> {
    let hosts = [&[CHECKER][..], &BACKEND_HOSTS].concat();
    let vrf = lab.add_vrf(L3VNI, &hosts)?;
    vrf.add_subnet(BACKEND_SUBNET, &hosts)?;
    let prefix = (vrf.add_subnet(SOURCE_SUBNET, &[CHECKER])?).prefix(Family::V4);
    // Replies then have a route from a checker's first probe, before BGP has spread its source.
    vrf.advertise(CHECKER, prefix, true)?;
    vrf.wait_route(prefix, &[CHECKER])
}

/// Has each host route between the L3VNI and its backends, and waits for the checking host's routes.
fn route_backends(lab: &Lab, backends: &Backends) -> Result<()> {
    let [source, _] = Source::new(SOURCE_SUBNET, CHECKER).ips;
    for (&number, stack) in BACKEND_HOSTS.iter().zip(&backends.stacks) {
        let host = lab.host(number);
        (host.netns()).ip(&format!("route add {NETWORK}/18 dev {}", host.bridge(VNI)))?;
        stack.ip(&format!(
            "neighbour add {source} lladdr {GATEWAY_MAC} dev eth0"
        ))?;
    }
    let checker = lab.host(CHECKER);
    let show = format!("route show root {NETWORK}/18 dev {}", checker.bridge(L3VNI));
    wait_for("the backends' host routes", 3 * WAIT_TIMEOUT, || {
        let routes = checker.netns().ip(&show)?.lines().count();
        ensure!(routes == backends.ids().count(), "{routes} have come");
        Ok(())
    })
}
