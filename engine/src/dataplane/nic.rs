//! One NIC that faces the fabric, and how far the filter covers it.

use std::time::Duration;

use super::FilterOutcome;
use super::backoff::Backoff;
use crate::{Nic, Receive, Time};

pub(super) const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A daemon that has just died holds its program and queues for a moment: these tries span 1.6 s.
const TRIES_WHILE_TAKEN: u32 = 6;

/// What an operator is told of a NIC.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
#[schemars(rename = "Nic")]
pub struct NicState {
    pub name: String,
    pub receive: Receive,
    /// The receive queues that have a socket.
    pub queues: u32,
    pub problem: Option<String>,
}

pub(super) struct Uplink {
    pub nic: Nic,
    /// The queues that have a registered socket; none if the filter is not attached.
    pub queues: u32,
    pub problem: Option<String>,
    /// The problem may yet prove to be the last daemon's leaving.
    pub settling: bool,
    /// It may have more queues than when they were last counted.
    pub recount: bool,
    backoff: Backoff,
}

impl Uplink {
    pub fn new(nic: Nic) -> Self {
        Self {
            nic,
            queues: 0,
            problem: None,
            settling: true,
            recount: true,
            backoff: Backoff::default(),
        }
    }

    pub fn is_covered(&self) -> bool {
        self.queues > 0 && self.problem.is_none()
    }

    /// When the filter should next be attached to it.
    pub fn due(&self) -> Option<Time> {
        (self.recount || self.problem.is_some()).then(|| self.backoff.until())
    }

    /// Takes the outcome of attaching, and says whether more queues are covered.
    pub fn attached(&mut self, outcome: FilterOutcome, now: Time) -> bool {
        let more = std::mem::replace(&mut self.queues, outcome.queues) < outcome.queues;
        let nic = &self.nic.name;
        let Some(failure) = outcome.failure else {
            (self.problem, self.settling, self.backoff) = Default::default();
            if more {
                tracing::info!(nic, queues = self.queues, "filter attached");
            }
            return more;
        };
        let was_settling = self.settling;
        self.settling &= failure.taken && self.backoff.failures() < TRIES_WHILE_TAKEN;
        let mut problem = failure.cause;
        let is_known = (self.problem.as_ref()).is_some_and(|old| old.starts_with(&problem));
        if self.settling {
            self.problem = Some(problem);
        } else if was_settling || !is_known {
            if !failure.users.is_empty() {
                problem += &format!("; AF_XDP is in use by {}", failure.users.join(", "));
            }
            tracing::warn!(nic, "no XDP: {problem}");
            self.problem = Some(problem);
        }
        self.backoff.fail(now, LONGEST_RETRY);
        more
    }
}
