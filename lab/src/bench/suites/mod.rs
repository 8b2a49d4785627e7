//! The suites: what each measures in one round.

mod cost;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Bench;
use super::checker::{Answer, Contender};
use super::results::{Measure, Sheet};

pub const CPU_PER_CHECK: Measure<'_> = ("CPU per check", "µs");
pub const MEMORY: Measure<'_> = ("Memory", "MB");

const EVERYONE: &[Contender] = &[Contender::Port, Contender::Direct, Contender::Haproxy];

/// Suites run in this order, whichever they are named in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// CPU and memory for healthy backends with real listeners, checked each second
    Cpu,
    /// The same with every port closed
    Closed,
    /// The same with every backend silent
    Silent,
}

impl Suite {
    pub fn name(self) -> String {
        let value = self.to_possible_value();
        value.map_or_else(String::new, |value| value.get_name().to_owned())
    }

    pub fn about(self) -> String {
        let help = (self.to_possible_value()).and_then(|value| Some(value.get_help()?.to_string()));
        let note = " (answered by the lab's XDP responder)";
        help.unwrap_or_default() + if self.uses_responder() { note } else { "" }
    }

    pub(super) fn uses_responder(self) -> bool {
        false
    }

    pub(super) fn round(self, bench: &Bench, sheet: &mut Sheet) -> Result<()> {
        match self {
            Self::Cpu => cost::of_checks(bench, sheet, Answer::Accept),
            Self::Closed => cost::of_checks(bench, sheet, Answer::Refuse),
            Self::Silent => cost::of_checks(bench, sheet, Answer::Ignore),
        }
    }
}
