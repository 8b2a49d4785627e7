//! What the API says of drains, and of the connections that they wait for.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::bodies::Action;

/// Whom a drain reaches in a fleet. Other hosts are listed if they are alive and may balance the pool.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reach {
    /// This host's.
    pub local_outputs: Vec<String>,
    pub shared_outputs: Vec<String>,
    /// The other hosts whose local outputs get it.
    pub hosts: Vec<String>,
    /// Those whose local outputs do not, or that are too old to say.
    pub unreached_hosts: Vec<String>,
}

/// What a drain or an undrain of this host did. The status shows the hand-over.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HostOutcome {
    /// The status shows the change from this generation on.
    pub generation: u64,
    pub host: String,
    pub action: Action,
}

/// The open connections of some backends.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Connections")]
pub struct ConnectionReport {
    /// How long before this request the count began. It is 0 for one that began afterwards, when the
    /// local outputs that are not `pending` had every change. It is absent if there is no count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub age_ms: Option<u64>,
    /// The local outputs that do not have every change yet.
    pub pending: Vec<String>,
    /// Why connections cannot be counted on this host.
    pub problems: Vec<String>,
    /// Why the lists of other hosts may be incomplete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet_problem: Option<String>,
    pub backends: Vec<BackendConnections>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct BackendConnections {
    pub pool: String,
    pub backend: SocketAddr,
    /// By this host, or on every host of the fleet.
    pub drained: bool,
    /// Through this host. It is absent if they were not counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connections: Option<u64>,
    /// If it is drained on every host: the others that have said that they have no connection left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub idle_hosts: Vec<String>,
    /// Those that have yet to say so.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub busy_hosts: Vec<String>,
    /// Those that may balance the pool, and have left the fleet in the last 10 minutes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub absent_hosts: Vec<String>,
}
