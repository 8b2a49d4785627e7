//! The parameters of requests.

use std::net::SocketAddr;

use evpulse_config::{BackendPattern, parse_endpoint};
use evpulse_engine::{Pool, State, Vni};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatusQuery {
    /// Only this pool.
    pub pool: Option<String>,
    /// Only this tenant.
    pub tenant: Option<String>,
    /// Only backends in this state.
    #[serde(default, deserialize_with = "any_case")]
    pub state: Option<State>,
    /// Only this ADDRESS:PORT, or all ports of this ADDRESS.
    pub backend: Option<BackendPattern>,
    /// The most backends in a page.
    pub limit: Option<std::num::NonZeroUsize>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProbeQuery {
    /// The tenant's.
    pub vni: Vni,
    /// ADDRESS:PORT. With `icmp`, any port will do.
    #[serde(deserialize_with = "endpoint")]
    pub backend: SocketAddr,
    /// By default TCP.
    #[serde(rename = "type")]
    pub kind: Option<evpulse_engine::CheckType>,
    /// By default 3.
    pub count: Option<std::num::NonZeroU32>,
    /// 500 to 60000; by default 1000.
    pub interval_ms: Option<u64>,
    /// At most the interval; by default at most 1000.
    pub timeout_ms: Option<u64>,
}

/// Reads a keyword however it is capitalised.
pub fn any_case<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: DeserializeOwned,
{
    let word = String::deserialize(input)?.trim().to_lowercase();
    serde_json::from_value(word.into()).map_err(serde::de::Error::custom)
}

fn endpoint<'de, D: serde::Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    parse_endpoint(&String::deserialize(input)?).map_err(serde::de::Error::custom)
}

/// Which backends are meant.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    /// ADDRESS:PORT, or ADDRESS for all its ports.
    pub backend: BackendPattern,
    /// Only in this pool.
    pub pool: Option<String>,
    /// Only in this tenant.
    pub tenant: Option<String>,
}

impl Selector {
    /// The indexes of the pool's backends that are meant.
    pub fn backends_in(&self, pool: &Pool) -> Vec<usize> {
        if !is_named(pool, &self.pool, &self.tenant) {
            return Vec::new();
        }
        let backends = pool.backends.iter().enumerate();
        let meant = backends.filter(|(_, it)| self.backend.matches(it.address));
        meant.map(|(index, _)| index).collect()
    }
}

impl StatusQuery {
    pub fn includes(&self, pool: &Pool) -> bool {
        is_named(pool, &self.pool, &self.tenant)
    }
}

/// Whether the pool has this name and this tenant, as far as either is given.
fn is_named(pool: &Pool, name: &Option<String>, tenant: &Option<String>) -> bool {
    name.iter().all(|it| *it == *pool.name) && tenant.iter().all(|it| *it == *pool.tenant)
}
