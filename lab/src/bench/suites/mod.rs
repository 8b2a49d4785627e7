//! The suites: what each measures in one round.

mod changes;
mod cost;
mod failover;
mod fleet;
mod http;
mod lateness;
mod limit;
mod rate;
mod reaction;
mod round_trip;
mod routed;
mod routes;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Bench;
use super::checker::{Answer, CheckType, CheckerKind};
use super::fabric::FabricKind;
use super::figures::{Figures, Measure};

pub const CPU_PER_CHECK: Measure<'_> = ("CPU per check", "µs");
pub const MEMORY: Measure<'_> = ("Memory", "MB");

pub const TOP_RATE: Measure<'_> = ("Highest rate on one core", "checks/s");
/// Recorded beside [`TOP_RATE`] when the search ended before the checker fell behind.
pub const RATE_ABOVE: Measure<'_> = ("Limit not found; it is above", TOP_RATE.1);
pub const CORE_BUSY: Measure<'_> = ("Core busy", "%");

/// Monitors for each backend: 4,096, 40,960 and 262,144 in all, at the default size.
const SCALES: [u32; 3] = [1, 10, 64];

const EVPULSE: &[CheckerKind] = &[CheckerKind::Port, CheckerKind::Direct];
pub const ALL_CHECKERS: &[CheckerKind] =
    &[CheckerKind::Port, CheckerKind::Direct, CheckerKind::Haproxy];

/// Suites run in this order, whichever they are named in. `Tenants` is the last on the bridged
/// fabric, since its tenants stay.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// CPU and memory for healthy backends with real listeners, checked each second
    Cpu,
    /// The same with every port closed
    Closed,
    /// The same with every backend silent
    Silent,
    /// CPU and memory for HTTP checks of nginx each second, and how late SYN probes are meanwhile
    Http,
    /// The same over TLS 1.3 with resumed sessions, for a quarter of the backends
    Https,
    /// CPU with no monitor, and with ten
    Idle,
    /// From the start until every backend is in the nftables selection
    Start,
    /// From a route's withdrawal in the kernel until its backend is out of the selection
    Withdraw,
    /// From a host's death until its backends, checked every 100 ms, are out of the selection
    Death,
    /// Reported round trips against a capture
    Rtt,
    /// The highest rate on one core with no false result
    Rate,
    /// CPU, memory and descriptors at 1, 10 and 64 monitors for each backend
    Scale,
    /// How late probes are during a reload and during status requests
    Lateness,
    /// CPU, memory and the first round at the limit of 256 monitors for each backend, checked every 5 s
    Limit,
    /// What a change, a withdrawal and a start cost with nftables, at each of --sizes
    Changes,
    /// Three observers with 10 monitors for each backend, of which a tenth go silent at once
    Fleet,
    /// CPU and memory for an L3VNI's table of 100,000 routes, with 1,000 changes a second
    Routes,
    /// From the loss of a VIP's host until new connections succeed again, beside keepalived
    Failover,
    /// Memory for many tenants
    Tenants,
    /// CPU for backends that are reached through an L3VNI, beside the same ones bridged
    Routed,
}

impl Suite {
    pub fn name(self) -> String {
        let value = self.to_possible_value();
        value.map_or_else(String::new, |value| value.get_name().to_owned())
    }

    pub fn title(self) -> String {
        format!("{}: {}", self.name(), self.about())
    }

    pub fn about(self) -> String {
        let help = (self.to_possible_value()).and_then(|value| Some(value.get_help()?.to_string()));
        let note = " (answered by the lab's XDP responder)";
        help.unwrap_or_default() + if self.uses_responder() { note } else { "" }
    }

    pub(super) fn uses_responder(self) -> bool {
        matches!(
            self,
            Self::Rate | Self::Scale | Self::Lateness | Self::Limit | Self::Changes | Self::Tenants
        )
    }

    pub(super) fn fabric(self) -> FabricKind {
        match self {
            Self::Routed => FabricKind::Routed,
            _ => FabricKind::Bridged,
        }
    }

    pub(super) fn round(self, bench: &Bench, figures: &mut Figures) -> Result<()> {
        match self {
            Self::Cpu => cost::of_checks(bench, figures, Answer::Accept),
            Self::Closed => cost::of_checks(bench, figures, Answer::Refuse),
            Self::Silent => cost::of_checks(bench, figures, Answer::Ignore),
            Self::Http => http::of_checks(bench, figures, CheckType::Http),
            Self::Https => http::of_checks(bench, figures, CheckType::Https),
            Self::Idle => cost::at_rest(bench, figures),
            Self::Start => reaction::start(bench, figures),
            Self::Withdraw => reaction::withdrawal(bench, figures),
            Self::Death => reaction::death(bench, figures),
            Self::Rtt => round_trip::against_capture(bench, figures),
            Self::Rate => rate::highest(bench, figures),
            Self::Scale => cost::at_scale(bench, figures),
            Self::Lateness => lateness::under_disturbance(bench, figures),
            Self::Limit => limit::of_monitors(bench, figures),
            Self::Changes => changes::at_every_size(bench, figures),
            Self::Fleet => fleet::mass_failure(bench, figures),
            Self::Routes => routes::under_churn(bench, figures),
            Self::Failover => failover::beside_keepalived(bench, figures),
            Self::Tenants => cost::of_tenants(bench, figures),
            Self::Routed => routed::beside_bridged(bench, figures),
        }
    }
}
