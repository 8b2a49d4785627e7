//! Why a pool does not serve its healthy backends.

use std::net::IpAddr;

use evpulse_engine::Family;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::status::display_as_serialized;

/// A pool has too few healthy backends, so that `when_empty` or `when_stale` decides.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Shortage {
    /// It is absent if the pool has addresses of only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<FamilyName>,
    pub cause: ShortageCause,
    /// Whether new connections are refused. Otherwise the policy serves some backends.
    pub refuses: bool,
    /// The same in a sentence.
    pub problem: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Family")]
pub enum FamilyName {
    Ipv4,
    Ipv6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ShortageCause {
    /// No backend is up.
    Down,
    /// Some are, but fewer than `min_healthy`.
    TooFew,
    /// All that are enabled are drained.
    Drained,
    Disabled,
    /// The pool lists none, or none of a frontend's family.
    NoBackend,
    /// This host has no current results.
    Stale,
    /// The backends await their verdicts.
    Pending,
}

impl ShortageCause {
    pub const ALL: [Self; 7] = [
        Self::Down,
        Self::TooFew,
        Self::Drained,
        Self::Disabled,
        Self::NoBackend,
        Self::Stale,
        Self::Pending,
    ];
}

impl From<Family> for FamilyName {
    fn from(family: Family) -> Self {
        match family {
            Family::V4 => Self::Ipv4,
            Family::V6 => Self::Ipv6,
        }
    }
}

impl Shortage {
    pub fn refuses_at(&self, frontend: IpAddr) -> bool {
        self.refuses && (self.family).is_none_or(|it| it == Family::of(frontend).into())
    }
}

display_as_serialized!(ShortageCause);
