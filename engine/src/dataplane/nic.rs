//! One NIC that faces the fabric, and how far the filter covers it.

use std::time::Duration;

use super::backoff::Backoff;
use super::{FilterOutcome, LinkQuery, LinkReport};
use crate::{Nic, Receive, ResetBy, Time};

pub(super) const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How often a NIC that has refused is read. The kernel does not announce what ethtool changes.
const SETTINGS_READ_INTERVAL: Duration = Duration::from_secs(5);
/// Before each new try after a refusal that may pass. They are few, as each can drop the link.
const WAITS_AFTER_REFUSAL: [Duration; 3] = [
    Duration::from_secs(30),
    Duration::from_secs(120),
    Duration::from_secs(600),
];
const ON_A_CHANGE: &str =
    "when the NIC's settings change, or dataplane.interfaces, xdp_mode or zero_copy";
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
    /// A daemon of the first release does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset: Option<ResetBy>,
    /// The receive queues that have a socket.
    pub queues: u32,
    pub problem: Option<String>,
}

pub(super) struct Uplink {
    pub link: LinkQuery,
    /// The queues that have a registered socket; none if the filter is not attached.
    pub queues: u32,
    /// Whether those sockets take long frames.
    pub long_frames: bool,
    /// Whether the filter can send RSTs from it.
    pub transmits: bool,
    pub problem: Option<String>,
    /// The problem may yet prove to be the last daemon's leaving.
    pub settling: bool,
    /// It may have more queues than when they were last counted.
    pub recount: bool,
    /// The settings with which its driver refused. Asking again could drop the link again.
    refused_with: Option<u64>,
    /// How often it has refused with those settings, and when it is asked again all the same.
    refusals: usize,
    retry_at: Option<Time>,
    backoff: Backoff,
}

impl Uplink {
    pub fn new(nic: Nic) -> Self {
        Self {
            link: LinkQuery { nic, vteps: vec![] },
            refused_with: None,
            refusals: 0,
            retry_at: None,
            queues: 0,
            long_frames: false,
            transmits: false,
            problem: None,
            settling: true,
            recount: true,
            backoff: Backoff::default(),
        }
    }

    pub fn is_covered(&self) -> bool {
        self.queues > 0 && self.problem.is_none()
    }

    pub fn has_short_sockets(&self) -> bool {
        self.queues > 0 && !self.long_frames
    }

    /// Whether its sockets work, but must be replaced because the host `needs_long_frames`. One that
    /// has a problem gets new sockets at its next try.
    pub fn awaits_rebind(&self, needs_long_frames: bool) -> bool {
        needs_long_frames && self.is_covered() && self.has_short_sockets()
    }

    /// When its link should next be read, to see whether to attach.
    pub fn due(&self, needs_long_frames: bool) -> Option<Time> {
        let is_due =
            self.recount || self.problem.is_some() || self.awaits_rebind(needs_long_frames);
        is_due.then(|| self.backoff.until())
    }

    /// Whether to attach, now that the link has been read.
    pub fn wants_attach(&mut self, link: Option<LinkReport>, now: Time) -> bool {
        let Some(refused_with) = self.refused_with else {
            return !self.is_covered() || link.is_some_and(|it| it.receive_queues > self.queues);
        };
        self.backoff.fail(now, SETTINGS_READ_INTERVAL);
        link.is_some_and(|it| {
            it.settings != refused_with || self.retry_at.is_some_and(|at| at <= now)
        })
    }

    /// Takes the outcome of attaching to a NIC that had these `settings`, and says whether more
    /// queues are covered.
    pub fn attached(&mut self, outcome: FilterOutcome, settings: Option<u64>, now: Time) -> bool {
        let more = std::mem::replace(&mut self.queues, outcome.queues) < outcome.queues;
        self.transmits = outcome.transmits;
        let nic = &self.link.nic.name;
        let Some(failure) = outcome.failure else {
            (self.problem, self.settling, self.refused_with, self.backoff) = Default::default();
            if more {
                tracing::info!(nic, queues = self.queues, "filter attached");
            }
            return more;
        };
        let was_settling = self.settling;
        self.settling &= failure.taken && self.backoff.failures() < TRIES_WHILE_TAKEN;
        let refused_with = settings.filter(|_| outcome.asked_driver && !failure.taken);
        if std::mem::replace(&mut self.refused_with, refused_with) != refused_with {
            self.refusals = 0;
        }
        let (mut problem, mut longest_wait) = (failure.cause, LONGEST_RETRY);
        if self.refused_with.is_some() {
            let wait = (WAITS_AFTER_REFUSAL.get(self.refusals)).filter(|_| failure.may_pass);
            self.retry_at = wait.map(|&wait| now + wait);
            self.refusals += 1;
            problem += &match wait {
                Some(wait) => format!("; evpulse tries again after {} s", wait.as_secs()),
                None => format!("; evpulse tries again {ON_A_CHANGE}"),
            };
            longest_wait = SETTINGS_READ_INTERVAL;
        }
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
        self.backoff.fail(now, longest_wait);
        more
    }
}
