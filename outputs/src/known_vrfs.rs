//! Remembers the VRF of each L3VNI, so that a tenant never follows its devices into the main table.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use evpulse_engine::{Tenant, Vni};
use evpulse_netlink::{Domains, RoutingDomain};

/// The VRF that each L3VNI was last seen in.
#[derive(Default)]
pub struct KnownVrfs(BTreeMap<Vni, String>);

impl KnownVrfs {
    /// Deleting a VRF leaves its devices in the main table. To follow them would open the tenant's
    /// frontends on every interface, so that counts as their absence.
    pub fn domain(&mut self, tenant: &Tenant, domains: &Domains<'_>) -> Result<RoutingDomain> {
        let domain = domains.of(tenant)?;
        let Some(l3vni) = tenant.l3vni else {
            return Ok(domain);
        };
        match (&domain.vrf, self.0.get(&l3vni)) {
            (Some(vrf), _) => drop(self.0.insert(l3vni, vrf.name.clone())),
            (None, Some(vrf)) => bail!(
                "L3VNI {l3vni} was in VRF {vrf} and is now in the main table; put it back, or \
                 restart evpulse if it belongs there"
            ),
            (None, None) => {}
        }
        Ok(domain)
    }
}
