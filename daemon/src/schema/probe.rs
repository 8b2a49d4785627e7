//! The parameters of `POST /v1/probe`.

use std::net::SocketAddr;

use evpulse_config::parse_endpoint;
use evpulse_engine::{CheckType, Protocol, Vni};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// It has no `Debug`, since `check` may hold a password.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProbeQuery {
    /// The tenant's L2VNI or L3VNI.
    pub vni: Vni,
    /// ADDRESS:PORT. With `icmp`, any port will do.
    #[serde(deserialize_with = "endpoint")]
    pub backend: SocketAddr,
    /// A check of this type, with its defaults. By default it is the `protocol`.
    #[serde(rename = "type")]
    pub kind: Option<CheckType>,
    /// In place of `type`: one check as JSON, with the keys of a pool's check but for its port, times, `rise` and `fall`.
    pub check: Option<String>,
    /// What `expect` and `dns` go over; by default TCP.
    pub protocol: Option<Protocol>,
    /// By default 3.
    pub count: Option<std::num::NonZeroU32>,
    /// 500 to 60000; by default 1000.
    pub interval_ms: Option<u64>,
    /// At most the interval; by default at most 1000, or 2000 for a check that carries data.
    pub timeout_ms: Option<u64>,
}

fn endpoint<'de, D: serde::Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    parse_endpoint(&String::deserialize(input)?).map_err(serde::de::Error::custom)
}
