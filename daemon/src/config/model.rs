//! A valid config, as it applies to this host, with every default filled in.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use evpulse_engine::{Check, Mac, Policy, SendMode, Source, Vni};
pub use evpulse_engine::{DataplaneSettings, XdpMode};
use serde::Serialize;

use super::{Fleet, Outputs, Ovn};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// This host's name, which `owner` and `sources` refer to.
    pub name: String,
    pub restart_grace: Duration,
    pub dataplane: DataplaneSettings,
    pub http: Http,
    pub tenants: Vec<Tenant>,
    pub pools: Vec<Pool>,
    pub outputs: Outputs,
    pub ovn: Vec<Ovn>,
    pub fleet: Option<Fleet>,
}

impl Config {
    /// Whether this host is in a fleet only to write outputs, which takes no privileges.
    pub fn only_writes(&self) -> bool {
        let probes = self.tenants.iter().any(|tenant| tenant.source.is_some());
        self.fleet.is_some() && !probes && self.outputs.nftables.is_none()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub name: String,
    pub vni: Vni,
    /// This host's source; `None` if `owner` or `sources` gives the tenant to other hosts.
    pub source: Option<Source>,
    pub send: SendMode,
    /// When `None`, the VXLAN device's.
    pub udp_port: Option<u16>,
    /// Take a reply from any VTEP of the VNI, not only from the backend's own.
    pub any_vtep: bool,
    /// The interfaces whose traffic may reach this tenant's frontends; when empty, all.
    pub ingress: Vec<String>,
    /// The packet mark that selects this tenant's routing table.
    pub mark: Option<u32>,
}

/// What a pool's frontends and backends speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    /// Its tenant's place in [`Config::tenants`].
    pub tenant: usize,
    pub protocol: Protocol,
    pub backends: Vec<Backend>,
    pub frontends: Vec<SocketAddr>,
    pub when_empty: Policy,
    pub when_stale: Policy,
    /// `None` for `type = "none"`.
    pub check: Option<Check>,
    pub labels: Labels,
}

impl Pool {
    /// Whether this pool of `config` is what `other` is in `its` config.
    pub fn is_alike(&self, config: &Config, other: &Self, its: &Config) -> bool {
        let moved = Self {
            tenant: other.tenant,
            ..self.clone()
        };
        config.tenants[self.tenant].name == its.tenants[other.tenant].name && moved == *other
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Backend {
    pub address: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    pub weight: u16,
    /// One that is not is neither probed nor selected.
    #[serde(skip_serializing_if = "is_true")]
    pub enabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<Box<Labels>>,
}

fn is_true(flag: &bool) -> bool {
    *flag
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Http {
    /// Where the API is served read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<SocketAddr>,
}
