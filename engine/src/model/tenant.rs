//! A tenant, as it applies to this host.

use std::net::IpAddr;

use super::{SendMode, Source, TenantName, Vni};

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub name: TenantName,
    /// Its L2VNI, or its L3VNI if it has no other. No two tenants have the same.
    pub vni: Vni,
    /// Tenants in one VRF share it.
    pub l3vni: Option<Vni>,
    /// This host's source; `None` if `owner` or `sources` gives the tenant to other hosts.
    pub source: Option<Source>,
    pub send: SendMode,
    /// When `None`, the VXLAN device's.
    pub udp_port: Option<u16>,
    /// Take a reply from any VTEP of the VNI, not only from the backend's own.
    pub any_vtep: bool,
    /// Take a reply from any MAC, not only from the backend's own.
    pub any_mac: bool,
    /// The interfaces whose traffic may reach this tenant's frontends; when empty, all.
    pub ingress: Vec<String>,
    /// The packet mark that selects this tenant's routing table.
    pub mark: Option<u32>,
    /// What the connections that this host balances come from, at most one in each family.
    pub snat: Vec<IpAddr>,
}

impl Tenant {
    /// Whether it has no L2VNI, so that its source is a host route.
    pub fn has_only_l3vni(&self) -> bool {
        self.l3vni == Some(self.vni)
    }
}
