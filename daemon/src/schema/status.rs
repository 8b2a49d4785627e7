//! What the daemon reports about itself: the body of `GET /v1/status` and `evpulse status --json`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use evpulse_engine::dataplane::NicState;
use evpulse_engine::{Mac, PoolStatus, Reason, SendMode, State, Vni, Vteps};
use evpulse_engine::{Policy, Protocol, Receive, SourceState, selection};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::checks::{Certificate, CheckNumber, StepTimes};
use super::fleet::FleetBackend;
use super::route::RouteStatus;
use super::shortage::Shortage;
use super::vips::VipSummary;

/// This host's view, at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// Of this format.
    pub version: u32,
    pub host: String,
    /// Differs each time the daemon starts; in hexadecimal.
    pub instance: String,
    /// Counts the configs that this instance has applied.
    pub generation: u64,
    /// `evpulse drain --host` is in force.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_drained: bool,
    pub tenants: Vec<TenantStatus>,
    /// The addresses of pools that have `announce`. Only the first page has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vips: Vec<VipSummary>,
    pub pools: Vec<PoolReport>,
    pub nics: Vec<NicState>,
    /// Sent since the daemon started.
    pub probes: u64,
    /// Probes that were sent once more, for want of an answer. They are not among `probes`.
    #[serde(default)]
    pub resends: u64,
    pub lag: Lag,
    /// The tenants whose checks cannot be sent in time, with the factor by which that lengthens their intervals.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stretch: BTreeMap<String, f64>,
    pub replies: Replies,
    /// Frames that were not taken as replies, by reason.
    pub rejected: BTreeMap<String, u64>,
    /// Checks that failed for want of an answer, whether or not they changed a state.
    pub timeouts: u64,
    /// Faults of this host's own, which count against no backend.
    pub local_faults: u64,
    /// What is losing probes or replies on this host now. Each is among the warnings too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_faults: Vec<HostFaultStatus>,
    pub outputs: Vec<OutputStatus>,
    pub warnings: Vec<String>,
    /// The cursor of the next page, if a limit cut this one short.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

impl Status {
    pub const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Tenant")]
pub struct TenantStatus {
    pub name: String,
    /// Its L2VNI, or its L3VNI if it has no other.
    pub vni: Vni,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub l3vni: Option<Vni>,
    /// The L3VNI's. It is absent if the routes are in the main table, and until the devices are found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vrf: Option<String>,
    /// The L3VNI's routing table; 254 is the main one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    /// This host's, in the L3VNI.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub router_mac: Option<Mac>,
    /// What the connections that this host balances come from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snat: Vec<IpAddr>,
    pub source: SourceState,
    pub receive: Receive,
    pub send: SendMode,
    /// What it waits for, or who holds its source.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "HostFault")]
pub struct HostFaultStatus {
    pub cause: HostFaultCause,
    /// The one in which it was seen.
    pub tenant: Option<String>,
    pub problem: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostFaultCause {
    ConntrackFull,
    BridgeFirewall,
    OutputFirewall,
    InputFirewall,
    FilterMissed,
    StrayClaims,
    ConnectionLimit,
    NotForwarded,
}

impl HostFaultCause {
    pub const ALL: [Self; 8] = [
        Self::ConntrackFull,
        Self::BridgeFirewall,
        Self::OutputFirewall,
        Self::InputFirewall,
        Self::FilterMissed,
        Self::StrayClaims,
        Self::ConnectionLimit,
        Self::NotForwarded,
    ];
}

impl std::fmt::Display for HostFaultStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {}", self.problem, self.remedy)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Pool")]
pub struct PoolReport {
    pub name: String,
    pub tenant: String,
    /// The addresses at which clients reach it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frontends: Vec<SocketAddr>,
    /// That of its frontends, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    pub status: PoolStatus,
    pub serving: Serving,
    /// One for each family that takes connections and has too few healthy backends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shortages: Vec<Shortage>,
    pub backends: Vec<BackendStatus>,
}

impl PoolReport {
    pub fn refuses_at(&self, frontend: IpAddr) -> bool {
        self.shortages.iter().any(|it| it.refuses_at(frontend))
    }
}

/// What a pool's selection rests on: its results, or the policy for having none that qualify.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Serving {
    Healthy,
    Reject,
    All,
    Last,
}

impl From<selection::Serving> for Serving {
    fn from(serving: selection::Serving) -> Self {
        match serving {
            selection::Serving::Healthy => Self::Healthy,
            selection::Serving::Policy(Policy::Reject) => Self::Reject,
            selection::Serving::Policy(Policy::All) => Self::All,
            selection::Serving::Policy(Policy::Last) => Self::Last,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Backend")]
pub struct BackendStatus {
    pub address: SocketAddr,
    pub state: State,
    pub reason: Reason,
    /// More about the reason, in words, such as `HTTP 503` or `ICMP administratively prohibited`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The check that has taken it down, if its pool has a list of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_check: Option<CheckNumber>,
    pub selected: bool,
    /// An operator has taken it out of the selection.
    pub drained: bool,
    /// It is selected only while fewer than `min_healthy` of the others are.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub backup: bool,
    pub weight: u16,
    /// Those that this host balances to it, as last counted. Events leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connections: Option<u64>,
    /// Null for a backend behind a route.
    pub mac: Option<Mac>,
    /// Only for a backend that is reached by one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route: Option<Box<RouteStatus>>,
    /// Empty for a backend on this host, and for one with no path.
    #[serde(with = "vteps")]
    #[schemars(with = "Vec<IpAddr>")]
    pub vteps: Vteps,
    /// The network's round trip. With a list of checks, this, `loss` and `age_ms` are those of the check that gives the reason, which is the first while all pass.
    pub rtt_us: Option<u64>,
    /// Only for checks that carry data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps_us: Option<StepTimes>,
    /// With a list of checks, the one that expires first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Certificate>,
    /// The share of about its last hundred probes that had no answer, from 0 to 1. It is absent before its second check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// Since the last completed check.
    pub age_ms: Option<u64>,
    /// Completed since the monitor was made. With a list of checks, this and `transitions` are sums.
    pub checks: u64,
    /// Changes of state since the monitor was made.
    pub transitions: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetBackend>,
}

impl BackendStatus {
    /// Whether it is a backup that could serve, and does not.
    pub fn is_idle_backup(&self) -> bool {
        let is_healthy = matches!(self.reason, Reason::Ok | Reason::Unmonitored);
        self.backup && is_healthy && !self.selected && !self.drained
    }
}

/// A backend's health by way of one of its VTEPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Path")]
pub struct PathStatus {
    pub vtep: IpAddr,
    pub state: State,
    pub reason: Reason,
}

/// How long after their due time probes were sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lag {
    pub bounds_ms: Vec<u64>,
    /// How many were within each bound and not the one before, and last how many beyond all.
    pub counts: Vec<u64>,
}

/// Valid replies, by where they were taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Replies {
    pub xdp: u64,
    /// Those among `xdp` whose RST the filter sent by itself. A daemon of the first release does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset_in_xdp: Option<u64>,
    pub port: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Output")]
pub struct OutputStatus {
    pub name: String,
    /// Why its last reconciliation failed.
    pub error: Option<String>,
}

/// Spells these keywords in tables and logs as they are spelled in JSON.
macro_rules! display_as_serialized {
    ($($name:ty),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    )+};
}

pub(super) use display_as_serialized;

display_as_serialized!(Serving, HostFaultCause);

mod vteps {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{IpAddr, Vteps};

    pub fn serialize<S: Serializer>(vteps: &Vteps, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(vteps.iter())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vteps, D::Error> {
        Vec::<IpAddr>::deserialize(input).map(Vteps::from_iter)
    }
}
