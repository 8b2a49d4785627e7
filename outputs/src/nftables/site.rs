//! What a tenant's frontends need to know of this host's devices.

use std::collections::BTreeSet;
use std::net::IpAddr;

use evpulse_engine::{Family, Tenant};
use evpulse_netlink::{HostDevices, RoutingDomain};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    /// The interfaces on which the frontends exist; when empty outside a VRF, all.
    pub ingress: BTreeSet<String>,
    /// `None` unless they are in a VRF.
    pub vrf: Option<VrfSite>,
    /// The `snat` addresses that new connections come from.
    pub snat: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VrfSite {
    /// The interfaces by which the packets of balanced connections may leave.
    pub egress: BTreeSet<String>,
    /// Those of `ingress` that have an address, in each of [`Family::BOTH`].
    pub gateways: [BTreeSet<String>; 2],
}

impl Site {
    /// The site that the config alone gives.
    pub fn as_written(tenant: &Tenant) -> Self {
        Self {
            ingress: tenant.ingress.iter().cloned().collect(),
            vrf: None,
            snat: Vec::new(),
        }
    }

    /// The same with each VRF replaced by its interfaces. Conntrack and NAT see a packet while it
    /// still has the interface on which it arrived, and nft cannot ask for that one's VRF.
    pub fn on_host(tenant: &Tenant, domain: Option<&RoutingDomain>, devices: &HostDevices) -> Self {
        let members = |name: &str| {
            let members = devices.vrf_members(name)?.into_iter();
            Some(members.filter(|it| it.chars().all(quotable)).collect())
        };
        let own_vrf: Option<BTreeSet<_>> = domain.and_then(|it| members(&it.vrf.as_ref()?.name));
        let mut is_in_vrf = tenant.l3vni.is_some() && own_vrf.is_some();
        let mut ingress = BTreeSet::new();
        for name in &tenant.ingress {
            let members = members(name);
            is_in_vrf |= members.is_some();
            ingress.extend(members.unwrap_or_else(|| [name.clone()].into()));
        }
        if is_in_vrf && tenant.ingress.is_empty() {
            ingress.extend(own_vrf.iter().flatten().cloned());
        }
        if let Some(own_vrf) = own_vrf.as_ref().filter(|_| is_confined(tenant)) {
            ingress.retain(|it| own_vrf.contains(it));
        }
        let vrf = is_in_vrf.then(|| {
            let svi = domain.and_then(|it| Some(it.svi.as_ref()?.name.clone()));
            let svi = svi.filter(|it| it.chars().all(quotable));
            let others = own_vrf.into_iter().flatten().chain(svi);
            VrfSite {
                egress: ingress.iter().cloned().chain(others).collect(),
                gateways: Family::BOTH.map(|family| {
                    let addressed = devices.addressed(family);
                    addressed
                        .filter(|&it| ingress.contains(it))
                        .cloned()
                        .collect()
                }),
            }
        });
        Self {
            ingress,
            vrf,
            snat: Vec::new(),
        }
    }

    /// Whether the frontends exist only on `ingress`, which in a VRF may be empty.
    pub fn is_scoped(&self) -> bool {
        self.vrf.is_some() || !self.ingress.is_empty()
    }

    pub fn snat_of(&self, family: Family) -> Option<IpAddr> {
        let mut addresses = self.snat.iter().copied();
        addresses.find(|&it| Family::of(it) == family)
    }
}

/// Whether the tenant's packets must stay in the VRF of its L3VNI. With a `mark`, the operator's
/// rules say where they go.
pub fn is_confined(tenant: &Tenant) -> bool {
    tenant.l3vni.is_some() && tenant.mark.is_none()
}

/// The error for an interface in `ingress` that exists, and that [`Site::on_host`] leaves out.
pub fn ingress_error(
    tenant: &Tenant,
    domain: &RoutingDomain,
    devices: &HostDevices,
) -> Option<String> {
    let vrf = &domain.vrf.as_ref()?.name;
    if !is_confined(tenant) || tenant.ingress.is_empty() {
        return None;
    }
    let members = devices.vrf_members(vrf)?;
    let outside = (tenant.ingress.iter()).find(|it| !members.contains(it) && devices.has(it))?;
    Some(format!(
        "tenant {}: it has no frontends on {outside}, which is not in its VRF {vrf}; take \
         {outside} out of `ingress`, or put it into that VRF",
        tenant.name
    ))
}

/// nft's strings have no escapes, and a star in one is a wildcard.
pub fn quotable(character: char) -> bool {
    !character.is_control() && !"\"\\*".contains(character)
}
