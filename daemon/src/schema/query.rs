//! The parameters of requests.

use std::net::SocketAddr;

use evpulse_config::BackendPattern;
use evpulse_engine::{Pool, State};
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

/// Reads a keyword however it is capitalised.
pub fn any_case<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: DeserializeOwned,
{
    let word = String::deserialize(input)?.trim().to_lowercase();
    serde_json::from_value(word.into()).map_err(serde::de::Error::custom)
}

/// Which backends are meant. In an explanation, frontends match too.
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
        let meant = backends.filter(|(_, it)| self.backend.matches(it.address()));
        meant.map(|(index, _)| index).collect()
    }

    pub fn frontends_in(&self, pool: &Pool) -> impl Iterator<Item = SocketAddr> {
        let is_named = is_named(pool, &self.pool, &self.tenant);
        let frontends = pool.frontends.iter().copied();
        frontends.filter(move |&it| is_named && self.backend.matches(it))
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
