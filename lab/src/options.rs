//! The ways in which one lab can differ from another.

use std::str::FromStr;

use anyhow::{Result, bail};

use crate::plan::Family;

/// A builder's choices, with the defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub routing: Routing,
    pub simulate_bgp: bool,
    pub vtep_family: Family,
    pub backend_offload: bool,
    pub queues: u16,
    pub mtu: u16,
    pub bfd: bool,
    pub uplinks: u8,
    pub vm_nics: Vec<u8>,
    pub unnumbered: bool,
    pub bond: bool,
    pub uplink_vlan: Option<u16>,
    pub bridging: Bridging,
    pub udp_port: u16,
    pub hosts: u8,
    pub routed: Option<Tables>,
}

impl Options {
    pub fn tenant_mtu(&self) -> u16 {
        self.mtu.saturating_sub(match self.vtep_family {
            Family::V4 => 50,
            Family::V6 => 70,
        })
    }
}

/// How tenants map to devices. All but the default need a kernel with bridge VLAN filtering.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bridging {
    /// A bridge and a VXLAN device for each tenant.
    #[default]
    PerTenant,
    /// One VLAN-aware bridge, and a VXLAN device for each tenant.
    VlanAware,
    /// One VLAN-aware bridge, and one `external vnifilter` VXLAN device. FRR 8 lacks this.
    SingleVxlan,
}

/// Where the hosts of a routed lab keep their tenants' routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    /// In the main table, beside the underlay's. Any kernel can do that, for one L3VNI.
    Main,
    /// In a VRF for each L3VNI.
    Vrfs,
}

/// The routing daemons that a lab can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// The FRR that is installed on this machine.
    Frr,
    /// Debian sid's FRR, which `scripts/sid` unpacks.
    Frr10,
    /// The zebra-rs on `PATH`, or in the folder `ZEBRA_RS_DIR`.
    ZebraRs,
}

impl Routing {
    /// The daemon that the environment's `ROUTING` names; FRR if it names none.
    pub fn from_env() -> Result<Self> {
        Self::name_in_env().map_or(Ok(Self::Frr), |name| name.parse())
    }

    pub(crate) fn name_in_env() -> Option<String> {
        std::env::var("ROUTING")
            .ok()
            .filter(|name| !name.is_empty())
    }

    /// Whether its Type-2 routes carry addresses, which then appear as neighbours on other hosts.
    pub fn advertises_ips(self) -> bool {
        match self {
            Self::Frr | Self::Frr10 => true,
            Self::ZebraRs => false,
        }
    }

    /// Whether a MAC's FDB row outlives the withdrawal of one of its two routes, as in a move.
    pub fn moves_without_a_gap(self) -> bool {
        self != Self::ZebraRs
    }

    pub(crate) fn vtep_family(self) -> Family {
        match self {
            Self::Frr => Family::V4,
            Self::Frr10 | Self::ZebraRs => Family::V6,
        }
    }
}

impl FromStr for Routing {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "frr" => Ok(Self::Frr),
            "frr10" => Ok(Self::Frr10),
            "zebra-rs" => Ok(Self::ZebraRs),
            _ => bail!(
                "the lab knows no routing daemon {name:?}; set ROUTING to frr, frr10 or zebra-rs"
            ),
        }
    }
}
