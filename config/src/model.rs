//! A valid config, as it applies to this host, with every default filled in.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::{Balance, DataplaneSettings, Pool, Tenant, TlsProfile};
use serde::Serialize;

use crate::backups;
use crate::fleet::Fleet;
use crate::outputs::Outputs;
use crate::ovn::Ovn;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub host: Arc<HostSettings>,
    pub tenants: Vec<Arc<Tenant>>,
    pub pools: Vec<Arc<Pool>>,
}

impl Config {
    /// Whether this host is in a fleet only to write outputs, which takes no privileges.
    pub fn only_writes(&self) -> bool {
        let probes = self.tenants.iter().any(|tenant| tenant.source.is_some());
        self.host.fleet.is_some() && !probes && self.host.outputs.nftables.is_none()
    }

    pub fn tenant_of(&self, pool: &Pool) -> Option<&Arc<Tenant>> {
        self.tenants.iter().find(|it| it.name == pool.tenant)
    }
}

/// All of a config but its tenants and pools.
#[derive(Clone, Debug, PartialEq)]
pub struct HostSettings {
    /// This host's name, which `owner` and `sources` refer to.
    pub name: String,
    pub restart_grace: Duration,
    pub dataplane: DataplaneSettings,
    pub http: Http,
    /// The `[tls.NAME]` sections, with their files as they were when the config was read.
    pub tls: BTreeMap<String, Arc<TlsProfile>>,
    pub outputs: Outputs,
    pub ovn: Vec<Ovn>,
    pub fleet: Option<Fleet>,
}

impl HostSettings {
    /// What this host's outputs would not do as one of its own pools asks.
    pub fn pool_warnings(&self, pool: &Pool) -> impl Iterator<Item = String> + use<> {
        let crosses = backups::crosses_families(&self.outputs, !pool.frontends.is_empty());
        let stray = backups::stray(pool.backends.iter()).filter(|_| crosses);
        let stray = stray.map(|place| {
            let problem = backups::problem(&pool.backends[place]);
            format!("pool {:?}: {problem}; {}", pool.name, backups::REMEDY)
        });
        stray.into_iter().chain(self.balance_warning(pool))
    }

    /// Why no output of this host does what the `balance` of one of its own pools asks, if so.
    pub fn balance_warning(&self, pool: &Pool) -> Option<String> {
        let Outputs {
            nftables, haproxy, ..
        } = &self.outputs;
        let in_haproxy = "evpulse sets only the health of HAProxy's servers, so remove it and give \
            HAProxy's backend `hash-type consistent` with";
        let cause = match (pool.balance, nftables, haproxy) {
            (Balance::Random, ..) => return None,
            (_, Some(_), _) if !pool.frontends.is_empty() => return None,
            (Balance::SourceIp, _, Some(_)) => format!("{in_haproxy} `balance source`"),
            (Balance::SourceIpPort, _, Some(_)) => format!("{in_haproxy} `balance hash`"),
            (_, _, None) => "it needs frontends and [output.nftables]".to_owned(),
        };
        let (name, balance) = (&pool.name, pool.balance);
        Some(format!(
            "pool {name:?}: balance = \"{balance}\" has no effect: {cause}"
        ))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Http {
    /// Where the API is served read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen: Option<SocketAddr>,
}
