//! What the status, `explain` and `probe` say of lists of checks, and of checks that carry data.

use std::fmt;
use std::num::NonZeroU32;

use evpulse_engine::{Check, CheckType};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::status::display_as_serialized;

/// One of the checks in a pool's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CheckNumber {
    /// The first is 1.
    pub number: u8,
    #[serde(rename = "type")]
    pub check_type: CheckType,
}

impl CheckNumber {
    pub fn of(index: usize, check: &Check) -> Self {
        Self {
            number: index as u8 + 1,
            check_type: check.kind.check_type(),
        }
    }
}

impl fmt::Display for CheckNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "check {}, {}", self.number, self.check_type)
    }
}

/// How long each step of the last check took, in microseconds. A step that it did not have, or did not finish, is absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StepTimes {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<NonZeroU32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<NonZeroU32>,
}

impl From<evpulse_engine::StepTimes> for StepTimes {
    fn from(steps: evpulse_engine::StepTimes) -> Self {
        Self {
            connect: NonZeroU32::new(steps.connect),
            tls: NonZeroU32::new(steps.tls),
            answer: NonZeroU32::new(steps.answer),
        }
    }
}

/// As in `connect 210us, TLS 1.4ms, answer 380us`.
impl fmt::Display for StepTimes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = [
            ("connect", self.connect),
            ("TLS", self.tls),
            ("answer", self.answer),
        ];
        let steps = steps.into_iter().filter_map(|(name, micros)| {
            Some(format!("{name} {}", round_trip(micros?.get().into())))
        });
        f.write_str(&steps.collect::<Vec<_>>().join(", "))
    }
}

pub fn round_trip(micros: u64) -> String {
    match micros {
        0..1000 => format!("{micros}us"),
        _ => format!("{}.{}ms", micros / 1000, micros % 1000 / 100),
    }
}

/// The last certificate that a backend has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Certificate {
    pub trust: Trust,
    /// In RFC 3339. It is absent if the certificate's dates cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(with = "time::serde::rfc3339::option")]
    #[schemars(with = "Option<String>")]
    pub expires: Option<OffsetDateTime>,
}

/// As in `unverified, until 2027-01-31`.
impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.expires {
            Some(expires) => write!(f, "{}, until {}", self.trust, expires.date()),
            None => self.trust.fmt(f),
        }
    }
}

/// A certificate is verified if the check's `tls` names a section, and the handshake passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Trust {
    Verified,
    Unverified,
}

display_as_serialized!(Trust);
