//! What the API asks of control and of the editor.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::StatusCode;
use evpulse_engine::{State, Vni};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, mpsc, oneshot};

use super::bodies::{Explanations, Health, Object, Outcome, ProbeLine};
use super::events::Event;
use super::failure::Failure;
use crate::config::{BackendPattern, Config, Definition, Kind};
use crate::fleet::Order;
use crate::metrics::{Detail, Readings};
use crate::status::{FleetReport, Status};
use crate::store::Drains;

pub type Reply<T> = oneshot::Sender<Result<T, Failure>>;

/// For control, which answers at once.
#[derive(Debug)]
pub enum Request {
    Status(StatusQuery, Reply<Status>),
    Subscribe(Reply<Subscription>),
    Explain(Selector, Reply<Explanations>),
    /// The probes end when the receiver is dropped.
    Probe(ProbeQuery, Reply<mpsc::Receiver<ProbeLine>>),
    Metrics(Detail, Reply<Readings>),
    Health(Reply<Health>),
    Fleet(Reply<FleetReport>),
    /// For the fleet's thread, which answers when etcd has.
    Order(Order, Reply<Outcome>),
    /// From the editor: run this, and answer with its generation.
    Configure(Given, Reply<u64>),
    /// From the editor: why the config file is not the running one, or `None` if it is.
    Refusal(Option<String>),
}

/// What the editor gives control to run.
#[derive(Debug)]
pub struct Given {
    pub config: Arc<Config>,
    pub drains: Drains,
    /// The pools of `config` that it has from the fleet.
    pub from_fleet: HashSet<String>,
    /// Imported pools of tenants that this host lacks, for the fleet to check.
    pub foreign: Vec<Definition>,
}

impl Given {
    pub fn of(config: Arc<Config>) -> Self {
        Self {
            config,
            drains: Drains::new(),
            from_fleet: HashSet::new(),
            foreign: Vec::new(),
        }
    }
}

/// For the editor, which takes one at a time and may wait for the disk.
#[derive(Debug)]
pub enum Job {
    Edit(Edit, Reply<Outcome>),
    List(Kind, Reply<Vec<Object>>),
    Get(Kind, String, Reply<Object>),
    /// A provider has offered other pools.
    Import,
}

#[derive(Debug)]
pub enum Edit {
    Reload,
    Put(Named, Vec<u8>),
    Delete(Named),
    /// Several objects, and what messages call their text.
    Apply(String, Vec<u8>),
    /// Drains, or with `false` undrains.
    Drain(Selector, bool),
}

/// An object to be written.
#[derive(Debug)]
pub struct Named {
    pub kind: Kind,
    pub name: String,
    /// The generation that it must have now; 0 if it must not exist.
    pub expected: Option<u64>,
}

/// A snapshot, and every change after it.
#[derive(Debug)]
pub struct Subscription {
    pub snapshot: Event,
    pub changes: broadcast::Receiver<Arc<[Event]>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatusQuery {
    pub pool: Option<String>,
    pub tenant: Option<String>,
    #[serde(default, deserialize_with = "any_case")]
    pub state: Option<State>,
    pub backend: Option<BackendPattern>,
    pub limit: Option<std::num::NonZeroUsize>,
    pub cursor: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProbeQuery {
    pub vni: Vni,
    #[serde(deserialize_with = "endpoint")]
    pub backend: SocketAddr,
    /// By default TCP.
    #[serde(rename = "type")]
    pub kind: Option<evpulse_engine::CheckType>,
    pub count: Option<std::num::NonZeroU32>,
    pub interval_ms: Option<u64>,
    pub timeout_ms: Option<u64>,
}

/// Reads a keyword however it is capitalised.
pub(super) fn any_case<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: DeserializeOwned,
{
    let word = String::deserialize(input)?.trim().to_lowercase();
    serde_json::from_value(word.into()).map_err(serde::de::Error::custom)
}

fn endpoint<'de, D: serde::Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    crate::config::parse_endpoint(&String::deserialize(input)?).map_err(serde::de::Error::custom)
}

// Which backends are meant. clap would take a doc comment for the help of a command.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    /// ADDRESS:PORT, or ADDRESS for all its ports
    pub backend: BackendPattern,
    /// Only in this pool
    #[arg(long)]
    pub pool: Option<String>,
    /// Only in this tenant
    #[arg(long)]
    pub tenant: Option<String>,
}

impl Selector {
    /// The places of the pool and of the backend in it, for each of at least one.
    pub fn find(&self, config: &Config) -> Result<Vec<(usize, usize)>, Failure> {
        let mut found = Vec::new();
        for place in pools_named(config, self.pool.as_deref(), self.tenant.as_deref())? {
            let backends = config.pools[place].backends.iter().enumerate();
            let backends = backends.filter(|(_, it)| self.backend.matches(it.address));
            found.extend(backends.map(|(backend, _)| (place, backend)));
        }
        if found.is_empty() {
            let scope = match (&self.pool, &self.tenant) {
                (Some(pool), _) => format!("pool {pool:?} does not list"),
                (None, Some(tenant)) => format!("no pool of tenant {tenant:?} lists"),
                (None, None) => "no pool lists".to_owned(),
            };
            let message = format!("{scope} {}", self.backend);
            return Err(Failure::new(StatusCode::NOT_FOUND, message));
        }
        Ok(found)
    }
}

/// The places of the pools that have this name and this tenant, as far as either is given.
pub fn pools_named(
    config: &Config,
    pool: Option<&str>,
    tenant: Option<&str>,
) -> Result<Vec<usize>, Failure> {
    if let Some(name) = pool.filter(|name| config.pools.iter().all(|it| it.name != *name)) {
        return Err(Failure::missing(Kind::Pool, name));
    }
    if let Some(name) = tenant.filter(|name| config.tenants.iter().all(|it| it.name != *name)) {
        return Err(Failure::missing(Kind::Tenant, name));
    }
    let places = config.pools.iter().enumerate().filter(|(_, it)| {
        pool.is_none_or(|name| name == it.name)
            && tenant.is_none_or(|name| name == config.tenants[it.tenant].name)
    });
    Ok(places.map(|(place, _)| place).collect())
}
