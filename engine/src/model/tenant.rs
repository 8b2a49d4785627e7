//! A tenant, as it applies to this host.

use super::{SendMode, Source, TenantName, Vni};

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub name: TenantName,
    pub vni: Vni,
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
}
