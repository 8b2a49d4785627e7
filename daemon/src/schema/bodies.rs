//! The bodies of the API's answers, but for the status and events.

use std::net::{IpAddr, SocketAddr};

use evpulse_config::{ConfigErrors, Kind};
use evpulse_engine::{Mac, Origin, Reason, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::check_keys::{Checks, require_nothing};
use super::checks::{Certificate, CheckNumber, StepTimes};
use super::drains::Reach;
use super::route::RouteStatus;
use super::status::display_as_serialized;
use super::vips::FrontendExplanation;

/// The body of every answer that is not a success.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody {
    pub error: String,
    /// What is wrong with a config.
    #[serde(flatten)]
    pub details: Option<ConfigErrors>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub healthy: bool,
    /// Since the probe loop last made progress.
    pub progress_age_ms: u64,
}

/// A tenant or a pool, as it is configured.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Object {
    pub name: String,
    pub origin: Origin,
    /// Null for an object of the config file.
    pub generation: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Spec>")]
    pub spec: Option<Box<RawValue>>,
}

/// The keys of a tenant or a pool, as configuration.md lists them.
#[derive(JsonSchema)]
#[schemars(transform = require_nothing)]
pub struct Spec {
    /// A pool's checks, all of which must pass.
    pub check: Option<Checks>,
    #[serde(flatten)]
    pub other_keys: Map<String, Value>,
}

/// What a write did. It is on disk, and in force in every local output that is not `pending`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    /// The status shows the write from this generation on.
    pub generation: u64,
    pub changes: Vec<Change>,
    /// The outputs on this host that do not have the write yet. They keep trying.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<String>,
    /// Of a drain in a fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reach: Option<Reach>,
    /// What a drain or an undrain does that may not be meant, each a sentence.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Outcome {
    pub fn new(generation: u64, changes: Vec<Change>) -> Self {
        Self {
            generation,
            changes,
            pending: Vec::new(),
            reach: None,
            warnings: Vec::new(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub kind: Kind,
    pub name: String,
    pub action: Action,
    /// The object's own, after a put.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<u64>,
    /// The pool's backend that a drain concerns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<SocketAddr>,
    /// After an undrain, the hosts that still hold a drain of that backend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_by: Vec<String>,
    /// After an undrain, it is still drained on every host of the fleet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held_by_fleet: bool,
}

impl Change {
    pub fn new(kind: Kind, name: &str, action: Action) -> Self {
        Self {
            kind,
            name: name.to_owned(),
            action,
            generation: None,
            backend: None,
            held_by: Vec::new(),
            held_by_fleet: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Created,
    Updated,
    Unchanged,
    Deleted,
    Drained,
    Undrained,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Explanations {
    pub backends: Vec<Explanation>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frontends: Vec<FrontendExplanation>,
    /// How many more matched.
    pub omitted: usize,
}

/// Why one backend of one pool is in service, or is not.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub backend: SocketAddr,
    pub pool: String,
    pub tenant: String,
    pub state: State,
    pub reason: Reason,
    /// More about the reason, as in a backend's status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// As in a backend's status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_check: Option<CheckNumber>,
    pub selected: bool,
    /// The name of the first link that is broken.
    pub broken: Option<String>,
    pub chain: Vec<ChainLink>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Link")]
pub struct ChainLink {
    #[schemars(extend("enum" = [
        "l3vni", "source", "mac", "route", "vtep", "underlay", "host", "replies", "probes", "fleet",
        "selection", "outputs", "pool", "announce", "frr",
    ]))]
    pub name: String,
    /// A pool with a list of checks has a `probes` link for each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<CheckNumber>,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Ok,
    Broken,
    /// It has not been reached, or does not apply.
    Unused,
}

/// A line of the answer to `POST /v1/probe`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum ProbeLine {
    Result {
        sequence: u64,
        /// `ok`, or a reason for being down.
        reason: Reason,
        /// More about the reason, as in a backend's status.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        detail: Option<String>,
        rtt_us: Option<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        steps_us: Option<StepTimes>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        certificate: Option<Certificate>,
        mac: Option<Mac>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        route: Option<RouteStatus>,
        vteps: Vec<IpAddr>,
        /// What was wrong with a reply that did not count.
        rejected: Option<String>,
    },
    /// No more probes can be sent.
    Failed { cause: String },
}

display_as_serialized!(Action, Verdict);
