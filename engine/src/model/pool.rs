//! A pool's definition, with every default filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::keywords::keywords;
use super::{Check, Endpoint, Family, Mac, Policy, PoolName, TenantName};

pub type Labels = BTreeMap<String, String>;

/// The backends of one pool that an operator has taken out of service.
pub type Drained = BTreeSet<SocketAddr>;

/// The config, the node, the fleet and the outputs all share one `Arc<Pool>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub name: PoolName,
    pub tenant: TenantName,
    pub protocol: Protocol,
    pub backends: Vec<Backend>,
    pub frontends: Vec<SocketAddr>,
    /// Whether this host announces its frontends' addresses while it can serve them.
    pub announce: bool,
    pub balance: Balance,
    pub min_healthy: MinHealthy,
    pub when_empty: Policy,
    pub when_stale: Policy,
    /// All of them must pass. There are none for `type = "none"`.
    pub checks: Vec<Check>,
    pub labels: Labels,
}

impl Pool {
    pub const MAX_CHECKS: usize = 8;

    /// A TCP pool with the default check and policies, and no frontend.
    pub fn new(
        name: PoolName,
        tenant: TenantName,
        backends: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        Self {
            name,
            tenant,
            protocol: Protocol::Tcp,
            backends: backends.into_iter().map(Backend::from).collect(),
            frontends: Vec::new(),
            announce: false,
            balance: Balance::Random,
            min_healthy: MinHealthy::default(),
            when_empty: Policy::default(),
            when_stale: Policy::default(),
            checks: vec![Check::default()],
            labels: Labels::new(),
        }
    }

    pub fn is_checked(&self) -> bool {
        !self.checks.is_empty()
    }

    pub fn carries_data(&self) -> bool {
        self.checks.iter().any(|check| check.kind.data().is_some())
    }

    /// The addresses that it announces, once for each frontend.
    pub fn announced(&self) -> impl Iterator<Item = IpAddr> {
        let frontends = self.frontends.iter().filter(|_| self.announce);
        frontends.map(SocketAddr::ip)
    }

    /// How many backends of `family` must be healthy for it to serve them. It is at least 1.
    pub fn healthy_needed(&self, family: Family) -> usize {
        match self.min_healthy {
            MinHealthy::Count(count) => count as usize,
            MinHealthy::Percent(percent) => {
                let counted = (self.backends.iter()).filter(|it| {
                    it.enabled && !it.backup && Family::of(it.address().ip()) == family
                });
                (counted.count() * usize::from(percent)).div_ceil(100)
            }
        }
        .max(1)
    }

    /// How long it may take until a backend has a result of every check; zero with no check.
    pub fn longest_max_age(&self) -> Duration {
        let ages = self.checks.iter().map(|check| check.max_age);
        ages.max().unwrap_or_default()
    }

    /// Whether each backend's result in this pool holds for the backend at the same index in `other`.
    pub fn is_checked_like(&self, other: &Self) -> bool {
        let probed = |backend: &Backend| (backend.address(), backend.mac, backend.enabled);
        let [ours, theirs] = [self, other].map(|pool| pool.backends.iter().map(probed));
        (&self.tenant, &self.checks) == (&other.tenant, &other.checks) && ours.eq(theirs)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Backend {
    #[serde(rename = "address")]
    pub endpoint: Endpoint,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    pub weight: u16,
    /// A backend that is not enabled is neither probed nor selected.
    #[serde(skip_serializing_if = "is_true")]
    pub enabled: bool,
    /// It serves only while fewer than [`Pool::min_healthy`] of the others do.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub backup: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<Box<Labels>>,
}

const _: () = assert!(size_of::<Backend>() <= 40);

impl Backend {
    #[inline]
    pub fn address(&self) -> SocketAddr {
        self.endpoint.into()
    }
}

impl From<SocketAddr> for Backend {
    /// The backend that is written as its address alone.
    fn from(address: SocketAddr) -> Self {
        Self {
            endpoint: address.into(),
            mac: None,
            weight: 1,
            enabled: true,
            backup: false,
            labels: None,
        }
    }
}

/// How many backends of a family must be healthy for a pool to serve them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MinHealthy {
    Count(u32),
    /// Of those that are enabled and not backups, rounded up.
    Percent(u8),
}

impl Default for MinHealthy {
    fn default() -> Self {
        Self::Count(1)
    }
}

impl fmt::Display for MinHealthy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// As it is written in a config: `2` or `"50%"`.
impl Serialize for MinHealthy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(serializer),
            Self::Percent(_) => serializer.collect_str(self),
        }
    }
}

/// The pools whose traffic this host steers by its own view. In a fleet, it keeps checking those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balancing {
    #[default]
    None,
    PoolsWithFrontends,
    /// A word of a newer release is read as this.
    #[serde(other)]
    AllPools,
}

impl Balancing {
    pub fn covers(self, pool: &Pool) -> bool {
        match self {
            Self::None => false,
            Self::PoolsWithFrontends => !pool.frontends.is_empty(),
            Self::AllPools => true,
        }
    }
}

fn is_true(flag: &bool) -> bool {
    *flag
}

keywords! {
    /// What a pool's frontends and backends speak.
    Protocol {
        Tcp = "tcp",
        Udp = "udp",
    }
}

keywords! {
    /// How a new connection's backend is chosen among those that are served.
    #[derive(Default)]
    Balance {
        #[default]
        Random = "random",
        SourceIp = "source-ip",
        SourceIpPort = "source-ip-port",
    }
}

keywords! {
    /// Where a pool or a tenant is defined.
    Origin {
        File = "file",
        Api = "api",
        Ovn = "ovn",
        Fleet = "fleet",
    }
}
