//! The interface between the lab and its routing daemon.
//!
//! The spine reflects EVPN routes between the hosts, over iBGP sessions between loopbacks.

mod frr;
mod frr_vrf;
mod simulated;
mod zebra_rs;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, bail};

use self::simulated::{RouteReflector, SimulatedRouter};
use crate::netns::Netns;
use crate::options::{Options, Routing};
use crate::plan::{self, Family, HOSTS, SPINE};
use crate::routed::Prefix;

pub(crate) const AS_NUMBER: u32 = 65000;

/// A routing daemon that runs on one node. Dropping it ends the daemon.
pub trait Router: Send + Sync {
    /// The Type-2 routes in its BGP table, for all tenants.
    fn mac_routes(&self) -> Result<Vec<MacRoute>>;

    /// How many of its BFD sessions are up.
    fn bfd_sessions_up(&self) -> Result<usize>;

    /// The interfaces over whose unnumbered session it has been given a route.
    fn unnumbered_links(&self) -> Result<Vec<String>> {
        bail!("the lab runs an unnumbered underlay with FRR only")
    }

    /// Waits until it is safe to give a new interface its addresses.
    fn wait_interface(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Runs commands in the daemon's own language, one a line, and returns the output.
    fn command(&self, lines: &str) -> Result<String>;

    /// Freezes it, or lets it go on.
    fn pause(&self, on: bool) -> Result<()>;

    /// Tells it that its host was cut off, or is back. A real daemon needs no telling.
    fn set_cut_off(&self, _on: bool) {}

    /// Stops it with SIGTERM and starts it again. It does not wait for BGP to converge.
    fn restart(&self) -> Result<()> {
        bail!("the lab can restart only FRR")
    }

    /// Makes it install routes that arrived before their VNI's device, if it does not by itself.
    fn relearn(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the VXLAN device `name` on `bridge`, if it must be the one to do so; says if it did.
    fn make_vxlan(&self, _name: &str, _bridge: &str, _vni: u32) -> Result<bool> {
        Ok(false)
    }

    /// Adds lines of `frr.conf`. Any `vrf` sections must come first.
    fn configure(&self, _lines: &str) -> Result<()> {
        bail!("the lab can add to the configuration of FRR only")
    }

    /// Makes a VNI the L3VNI of a VRF.
    fn add_vrf(&self, _vrf: &VrfSpec) -> Result<()> {
        bail!(NO_VRFS)
    }

    /// Whether it advertises the host routes and the /32 and /128 addresses of a VRF.
    fn redistribute(&self, _vrf: &VrfSpec, _on: bool) -> Result<()> {
        bail!(NO_VRFS)
    }

    /// Whether it advertises a Type-5 route for `prefix`.
    fn advertise(&self, _vrf: &VrfSpec, _prefix: Prefix, _on: bool) -> Result<()> {
        bail!(NO_VRFS)
    }
}

const NO_VRFS: &str = "the lab routes between subnets only on a host with FRR or simulated BGP";

/// A VRF, as a routing daemon knows it.
#[derive(Clone, Debug)]
pub struct VrfSpec {
    pub l3vni: u32,
    /// `None` for the default VRF.
    pub device: Option<String>,
}

/// An EVPN Type-2 (MAC/IP advertisement) route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MacRoute {
    /// In lower case, with colons.
    pub mac: String,
    pub ip: Option<IpAddr>,
    pub vtep: IpAddr,
}

/// What a routing daemon is told about its place in the fabric.
pub(crate) struct RouterSpec<'a> {
    pub netns: &'a Netns,
    /// A host's number, or [`SPINE`].
    pub number: u8,
    pub options: &'a Options,
}

impl RouterSpec<'_> {
    fn is_spine(&self) -> bool {
        self.number == SPINE
    }

    fn router_id(&self) -> IpAddr {
        plan::loopback(Family::V4, self.number)
    }

    fn loopback(&self) -> IpAddr {
        plan::loopback(self.options.vtep_family, self.number)
    }

    fn peers(&self) -> impl Iterator<Item = IpAddr> {
        let numbers = if self.is_spine() {
            1..=HOSTS
        } else {
            SPINE..=SPINE
        };
        numbers.map(|number| plan::loopback(self.options.vtep_family, number))
    }
}

/// The spine's router, which decides what kind of router each host gets.
#[derive(Clone)]
pub(crate) enum SpineRouter {
    Daemon(Arc<dyn Router>),
    Simulated(Arc<RouteReflector>),
}

impl SpineRouter {
    pub fn start(spine: &RouterSpec<'_>) -> Result<Self> {
        Ok(if spine.options.simulate_bgp {
            Self::Simulated(Arc::default())
        } else {
            Self::Daemon(spine.options.routing.start(spine)?.into())
        })
    }

    pub fn start_peer(&self, host: &RouterSpec<'_>) -> Result<Box<dyn Router>> {
        match self {
            Self::Daemon(_) => host.options.routing.start(host),
            Self::Simulated(reflector) => Ok(Box::new(SimulatedRouter::start(host, reflector)?)),
        }
    }

    pub fn router(&self) -> &dyn Router {
        match self {
            Self::Daemon(daemon) => &**daemon,
            Self::Simulated(reflector) => &**reflector,
        }
    }
}

impl Routing {
    fn start(self, node: &RouterSpec<'_>) -> Result<Box<dyn Router>> {
        match self {
            Self::Frr | Self::Frr10 => Ok(Box::new(frr::Frr::start(node)?)),
            Self::ZebraRs => Ok(Box::new(zebra_rs::ZebraRs::start(node)?)),
        }
    }
}
