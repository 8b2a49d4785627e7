//! The output of `evpulse status --json`, as a user's script would read it.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde::Deserialize;

/// The documented fields. [`Daemon::status_json`](crate::Daemon::status_json) has all of them.
#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub host: String,
    pub generation: u64,
    pub tenants: Vec<TenantStatus>,
    pub pools: Vec<PoolStatus>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct TenantStatus {
    pub name: String,
    pub vni: u32,
    pub source: String,
    pub receive: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub tenant: String,
    pub status: String,
    pub backends: Vec<BackendStatus>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct BackendStatus {
    pub address: SocketAddr,
    pub state: String,
    pub reason: String,
    pub detail: Option<String>,
    pub selected: bool,
    pub mac: Option<String>,
    pub route: Option<RouteStatus>,
    #[serde(default)]
    pub vteps: Vec<IpAddr>,
    pub rtt_us: Option<u64>,
    pub age_ms: Option<u64>,
    pub checks: u64,
    pub transitions: u64,
    pub failed_check: Option<FailedCheck>,
    pub steps_us: Option<StepTimes>,
    pub certificate: Option<CertificateStatus>,
}

/// The route by which a backend is reached.
#[derive(Clone, Debug, Deserialize)]
pub struct RouteStatus {
    pub prefix: String,
    pub next_hops: Vec<NextHop>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct NextHop {
    pub vtep: IpAddr,
    pub vni: u32,
}

/// Which of a pool's list of checks has failed.
#[derive(Clone, Debug, Deserialize)]
pub struct FailedCheck {
    /// From 1.
    pub number: u8,
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct StepTimes {
    pub connect: Option<u64>,
    pub tls: Option<u64>,
    pub answer: Option<u64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct CertificateStatus {
    pub trust: String,
    pub expires: Option<String>,
}

impl Status {
    pub fn tenant(&self, name: &str) -> Result<&TenantStatus> {
        let tenant = self.tenants.iter().find(|tenant| tenant.name == name);
        tenant.with_context(|| format!("status has no tenant {name}"))
    }

    pub fn pool(&self, name: &str) -> Result<&PoolStatus> {
        let pool = self.pools.iter().find(|pool| pool.name == name);
        pool.with_context(|| format!("status has no pool {name}"))
    }

    /// The backends of all pools.
    pub fn backends(&self) -> impl Iterator<Item = &BackendStatus> {
        self.pools.iter().flat_map(|pool| &pool.backends)
    }

    /// The backend at `address` in the first pool that lists it.
    pub fn backend(&self, address: SocketAddr) -> Result<&BackendStatus> {
        find(self.backends(), address)
    }
}

impl PoolStatus {
    pub fn backend(&self, address: SocketAddr) -> Result<&BackendStatus> {
        find(self.backends.iter(), address)
    }
}

fn find<'a>(
    mut backends: impl Iterator<Item = &'a BackendStatus>,
    address: SocketAddr,
) -> Result<&'a BackendStatus> {
    let backend = backends.find(|backend| backend.address == address);
    backend.with_context(|| format!("status has no backend {address}"))
}
