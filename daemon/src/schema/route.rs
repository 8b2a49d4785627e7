//! The route that leads to a backend.

use std::net::IpAddr;

use evpulse_engine::{Mac, Vni};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The longest match for a backend in its tenant's routing table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Route")]
pub struct RouteStatus {
    /// Such as `198.19.0.0/24`.
    pub prefix: String,
    /// Empty if the route ends on this host.
    pub next_hops: Vec<NextHopStatus>,
    /// Where a route that ends on this host leads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "NextHop")]
pub struct NextHopStatus {
    pub vtep: IpAddr,
    pub router_mac: Mac,
    pub vni: Vni,
}
