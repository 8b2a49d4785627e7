//! Symmetric IRB in Proxmox VE's layout: VRFs with an L3VNI, subnets with an anycast gateway, and
//! backends behind Type-5 routes.
//!
//! ```no_run
//! use evpulse_lab::routed::RoutedLab;
//! use evpulse_lab::{Family, pool_config};
//!
//! # fn main() -> anyhow::Result<()> {
//! let lab = RoutedLab::simulated()?;
//! let address = lab.backend(3, 13).subnet(&lab.far).start()?.address(Family::V4, 80);
//! let config = lab.near.tenant_config("blue", 1) + &pool_config("web", "blue", &[address]);
//! lab.host(1).start_daemon(&config)?.wait_backend(address, "up", "ok")?;
//! # Ok(())
//! # }
//! ```

mod plan;
mod prefix_backend;
mod subnet;
mod vrf;

use std::borrow::Borrow;
use std::ops::Deref;

use anyhow::Result;

pub use self::plan::{
    GATEWAY_MAC, L3VNI, NO_SUBNET, Prefix, Source, subnet_ip, subnet_prefix, subnet_vni, type5_ip,
    type5_prefix,
};
pub use self::prefix_backend::PrefixBackend;
pub use self::subnet::Subnet;
pub use self::vrf::Vrf;
use crate::builder::LabBuilder;
use crate::lab::Lab;
pub use crate::options::Tables;

/// The usual routed lab: one VRF on all four hosts, with two subnets. hv4 has only the L3VNI.
pub struct RoutedLab {
    pub vrf: Vrf,
    /// Subnet 0, on hv1 and hv2.
    pub near: Subnet,
    /// Subnet 1, on hv2 and hv3.
    pub far: Subnet,
    pub lab: Lab,
}

impl RoutedLab {
    /// In the main table, with simulated BGP unless `ROUTING` names a daemon.
    pub fn simulated() -> Result<Self> {
        Self::build(Lab::simulated_builder().routed(Tables::Main))
    }

    /// In the main table, with FRR.
    pub fn frr() -> Result<Self> {
        Self::build(Lab::frr()?.routed(Tables::Main))
    }

    /// From a builder on which [`routed`](LabBuilder::routed) was called.
    pub fn build(builder: LabBuilder) -> Result<Self> {
        let lab = builder.build()?;
        let vrf = lab.add_vrf(L3VNI, &[1, 2, 3, 4])?;
        Ok(Self {
            near: vrf.add_subnet(0, &[1, 2])?,
            far: vrf.add_subnet(1, &[2, 3])?,
            vrf,
            lab,
        })
    }
}

impl Borrow<Lab> for RoutedLab {
    fn borrow(&self) -> &Lab {
        &self.lab
    }
}

impl Deref for RoutedLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}
