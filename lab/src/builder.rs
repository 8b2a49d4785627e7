//! Chooses the options of a lab, and builds it.

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::options::{Bridging, Options, Routing, Tables};
use crate::plan::{Family, HOSTS, VXLAN_PORT};

/// Chooses a lab's options; see [`Lab::builder`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LabBuilder {
    name: Option<String>,
    routing: Option<Routing>,
    simulate_bgp: bool,
    vtep_family: Option<Family>,
    backend_offload: bool,
    queues: Option<u16>,
    mtu: Option<u16>,
    bfd: bool,
    uplinks: Option<u8>,
    vm_nics: Vec<u8>,
    unnumbered: bool,
    bond: bool,
    uplink_vlan: Option<u16>,
    bridging: Bridging,
    udp_port: Option<u16>,
    hosts: Option<u8>,
    routed: Option<Tables>,
}

impl Lab {
    /// Builds a lab with the default options, and waits until it has converged.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    pub fn builder() -> LabBuilder {
        LabBuilder::default()
    }

    /// As [`new`](Self::new), for a scenario that is not about BGP. The lab
    /// [simulates BGP](LabBuilder::simulate_bgp), unless `ROUTING` names a daemon.
    pub fn simulated() -> Result<Self> {
        Self::simulated_builder().build()
    }

    /// As [`simulated`](Self::simulated), with choices.
    pub fn simulated_builder() -> LabBuilder {
        Self::builder().simulate_bgp(Routing::name_in_env().is_none())
    }

    /// A builder for what only FRR can do. It runs the FRR that `ROUTING` names, else the installed one.
    pub fn frr() -> Result<LabBuilder> {
        let routing = match Routing::from_env()? {
            frr @ (Routing::Frr | Routing::Frr10) => frr,
            Routing::ZebraRs => Routing::Frr,
        };
        Ok(Self::builder().routing(routing))
    }
}

impl LabBuilder {
    /// A fixed name, by which other processes can find the lab. Default: a random one.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.to_owned());
        self
    }

    /// The routing daemon. Default: the one that the environment's `ROUTING` names, else FRR.
    pub fn routing(mut self, routing: Routing) -> Self {
        self.routing = Some(routing);
        self
    }

    /// Whether the lab itself writes the kernel rows that FRR would install, and starts no routing
    /// daemon. It then has no BGP table. Default: it does not.
    pub fn simulate_bgp(mut self, on: bool) -> Self {
        self.simulate_bgp = on;
        self
    }

    /// The family of the VTEPs and the underlay. Default: the routing daemon's choice.
    pub fn vtep_family(mut self, family: Family) -> Self {
        self.vtep_family = Some(family);
        self
    }

    /// Whether backends leave their checksums unfinished, as containers do. Default: they do not.
    pub fn backend_offload(mut self, on: bool) -> Self {
        self.backend_offload = on;
        self
    }

    /// The number of queues on each uplink. Default: 1.
    pub fn queues(mut self, queues: u16) -> Self {
        self.queues = Some(queues);
        self
    }

    /// The underlay's MTU; tenants get what VXLAN leaves of it. Default: 1500.
    pub fn mtu(mut self, mtu: u16) -> Self {
        self.mtu = Some(mtu);
        self
    }

    /// Whether BFD watches the BGP sessions, so that a dead host's routes go. Default: off.
    pub fn bfd(mut self, on: bool) -> Self {
        self.bfd = on;
        self
    }

    /// The number of links from each host to the spine, which are equal paths. Default: 1.
    pub fn uplinks(mut self, uplinks: u8) -> Self {
        self.uplinks = Some(uplinks);
        self
    }

    /// Gives `hv1` these NICs of `scripts/vm --nic` as its uplinks, by their numbers. No other lab
    /// can have them afterwards. Default: veth pairs.
    pub fn vm_nics(mut self, numbers: &[u8]) -> Self {
        self.vm_nics = numbers.into();
        self.uplinks(numbers.len() as u8)
    }

    /// Whether BGP routes the underlay over link-local addresses, which needs FRR. Default: the
    /// links have addresses and static routes.
    pub fn unnumbered(mut self, on: bool) -> Self {
        self.unnumbered = on;
        self
    }

    /// Whether a host's uplinks form one LACP bond, `bond0`. Default: they do not.
    pub fn bond(mut self, on: bool) -> Self {
        self.bond = on;
        self
    }

    /// Tags the underlay with this VLAN, on an interface such as `eth0.7`. Default: untagged.
    pub fn uplink_vlan(mut self, id: u16) -> Self {
        self.uplink_vlan = Some(id);
        self
    }

    /// Default: [`Bridging::PerTenant`].
    pub fn bridging(mut self, bridging: Bridging) -> Self {
        self.bridging = bridging;
        self
    }

    /// VXLAN's UDP port. Default: 4789.
    pub fn udp_port(mut self, port: u16) -> Self {
        self.udp_port = Some(port);
        self
    }

    /// The number of hosts, for where each costs much. Default: 4, which is the most.
    pub fn hosts(mut self, hosts: u8) -> Self {
        self.hosts = Some(hosts);
        self
    }

    /// Makes it a [routed](crate::routed) lab. That starts with no tenant, has IPv4 VTEPs unless
    /// told otherwise, advertises no SVI's address, and runs FRR in the place of zebra-rs.
    pub fn routed(mut self, tables: Tables) -> Self {
        self.routed = Some(tables);
        self
    }

    /// Builds the fabric and waits until it has converged.
    pub fn build(self) -> Result<Lab> {
        let routing = if self.simulate_bgp {
            ensure!(
                self.routing.is_none()
                    && !self.bfd
                    && !self.unnumbered
                    && self.bridging == Bridging::PerTenant,
                "a lab that simulates BGP has no routing daemon, BFD, unnumbered links or \
                 VLAN-aware bridge; use Lab::builder() for those"
            );
            Routing::Frr
        } else {
            self.routing.map_or_else(Routing::from_env, Ok)?
        };
        let (routing, vtep_family) = match (self.routed, routing) {
            (None, _) => (routing, routing.vtep_family()),
            (Some(_), Routing::ZebraRs) => (Routing::Frr, Family::V4),
            (Some(_), _) => (routing, Family::V4),
        };
        let options = Options {
            routing,
            simulate_bgp: self.simulate_bgp,
            vtep_family: self.vtep_family.unwrap_or(vtep_family),
            backend_offload: self.backend_offload,
            queues: self.queues.unwrap_or(1),
            mtu: self.mtu.unwrap_or(1500),
            bfd: self.bfd,
            uplinks: self.uplinks.unwrap_or(1),
            vm_nics: self.vm_nics,
            unnumbered: self.unnumbered,
            bond: self.bond,
            uplink_vlan: self.uplink_vlan,
            bridging: self.bridging,
            udp_port: self.udp_port.unwrap_or(VXLAN_PORT),
            hosts: self.hosts.unwrap_or(HOSTS),
            routed: self.routed,
        };
        ensure!(
            (1..=HOSTS).contains(&options.hosts),
            "a lab has 1 to {HOSTS} hosts, not {}",
            options.hosts
        );
        if let Some(tables) = options.routed {
            ensure!(
                !options.simulate_bgp
                    || (tables == Tables::Main && options.vtep_family == Family::V4),
                "a lab that simulates BGP routes only in the main table, between IPv4 VTEPs"
            );
            ensure!(
                !options.unnumbered || tables == Tables::Vrfs,
                "an unnumbered underlay cannot share the main table with an L3VNI"
            );
        }
        ensure!(
            !(options.unnumbered && routing == Routing::ZebraRs),
            "the lab runs an unnumbered underlay with FRR only"
        );
        Lab::build(self.name.as_deref(), &options)
    }
}
