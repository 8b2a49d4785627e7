//! The fleet, and what it says of a backend.

use std::collections::BTreeMap;
use std::net::IpAddr;

use evpulse_engine::fleet::Participation;
use evpulse_engine::{Reason, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::status::display_as_serialized;

/// What the fleet says of a backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "FleetVerdict")]
pub struct FleetBackend {
    pub state: State,
    pub reason: FleetReason,
    /// In shared outputs.
    pub selected: bool,
    /// By current observer.
    pub votes: BTreeMap<String, State>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum FleetReason {
    NoQuorum,
    #[serde(untagged)]
    Agreed(Reason),
}

/// The body of `GET /v1/fleet`. Unless this host is a `member`, it is what was last seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Fleet")]
pub struct FleetReport {
    pub host: String,
    pub member: bool,
    pub hosts: Vec<FleetHost>,
    /// The host that writes each shared output.
    pub writers: BTreeMap<String, String>,
    pub pools: usize,
    pub backends: FleetTotals,
    /// Keys that this host has sent to etcd.
    pub writes: u64,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FleetHost {
    pub name: String,
    pub version: String,
    pub tenants: BTreeMap<String, Participation>,
    /// The shared outputs that it could write.
    pub outputs: Vec<String>,
    /// Those that it observes, and their backends.
    pub pools: usize,
    pub backends: usize,
    /// `evpulse drain --host` is in force there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drained: bool,
    /// The addresses that it announces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vips: Vec<FleetVip>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FleetVip {
    pub tenant: String,
    pub address: IpAddr,
}

/// The backends of all the fleet's pools, by verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FleetTotals {
    pub up: usize,
    pub down: usize,
    pub no_quorum: usize,
    pub unchecked: usize,
    /// Of all those, the ones that one observer calls up and another down.
    pub disputed: usize,
}

display_as_serialized!(FleetReason);
