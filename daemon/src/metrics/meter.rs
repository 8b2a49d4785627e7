//! The counts that are kept for the metrics alone.

use evpulse_engine::health_table::{BackendView, Transition};
use evpulse_engine::message::ReportBatch;
use evpulse_engine::{Findings, Path, Reason, State};

pub(super) const REASONS: [Reason; 16] = [
    Reason::Ok,
    Reason::Refused,
    Reason::Timeout,
    Reason::NoRoute,
    Reason::Status,
    Reason::Body,
    Reason::Tls,
    Reason::Protocol,
    Reason::NotServing,
    Reason::Rcode,
    Reason::Pending,
    Reason::PathChanged,
    Reason::Stale,
    Reason::SourceNotReady,
    Reason::Unmonitored,
    Reason::Disabled,
];
pub(super) const STATES: [State; 3] = [State::Up, State::Down, State::Unknown];
pub(super) const RTT_BOUNDS_US: [u32; 12] = [
    50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 100_000, 250_000, 1_000_000,
];
pub(super) const STEPS: [&str; 3] = ["connect", "tls", "answer"];
pub(super) const STEP_BOUNDS_US: [u32; 15] = [
    100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 10_000_000,
];

/// The times that one of [`STEPS`] has taken.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepHistogram {
    pub counts: [u64; STEP_BOUNDS_US.len() + 1],
    pub sum_us: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// By the [`State`] that they led to.
    pub(super) transitions: [u64; STATES.len()],
    /// Round trips cost something for each probe, so they are counted only once someone has asked.
    scraped: bool,
    pub(super) rtt_counts: [u64; RTT_BOUNDS_US.len() + 1],
    pub(super) rtt_sum_us: u64,
    pub(super) steps: [StepHistogram; STEPS.len()],
}

impl Meter {
    pub fn read(&mut self) -> Self {
        self.scraped = true;
        *self
    }

    pub fn time(&mut self, batch: &ReportBatch) {
        if !self.scraped {
            return;
        }
        for rtt in batch.reports.iter().map(|report| report.outcome.rtt_us) {
            if rtt > 0 {
                self.rtt_counts[RTT_BOUNDS_US.partition_point(|&bound| bound < rtt)] += 1;
                self.rtt_sum_us += u64::from(rtt);
            }
        }
        for (_, Findings { steps, .. }) in &batch.findings {
            let times = [steps.connect, steps.tls, steps.answer];
            for (step, time) in self.steps.iter_mut().zip(times).filter(|it| it.1 > 0) {
                step.counts[STEP_BOUNDS_US.partition_point(|&bound| bound < time)] += 1;
                step.sum_us += u64::from(time);
            }
        }
    }

    pub fn count(&mut self, transitions: &[Transition]) {
        for Transition { from, to, .. } in transitions {
            self.transitions[to.state() as usize] += u64::from(from.state() != to.state());
        }
    }
}

/// A pool's backends, counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackendCounts {
    /// Indexed by [`Reason`].
    pub(super) reasons: [usize; REASONS.len()],
    pub(super) selected: usize,
    pub(super) drained: usize,
    pub(super) routed: usize,
    pub(super) serves_backups: bool,
    /// `None` if no backend's are counted.
    pub(super) connections: Option<u64>,
    /// When the first of their certificates expires, in seconds since 1970.
    pub(super) certificate_expires: Option<i64>,
}

impl BackendCounts {
    pub fn of(backends: &[BackendView], serves_backups: bool, connections: Option<u64>) -> Self {
        let mut counts = Self {
            serves_backups,
            connections,
            ..Self::default()
        };
        for backend in backends {
            counts.reasons[backend.reason as usize] += 1;
            counts.selected += usize::from(backend.selected);
            counts.drained += usize::from(backend.drained);
            counts.routed +=
                usize::from(backend.path.as_ref().and_then(Path::prefix_len).is_some());
        }
        let expiries = backends.iter().filter_map(|it| it.certificate?.expires);
        counts.certificate_expires = expiries.min();
        counts
    }

    pub(super) fn in_state(&self, state: State) -> usize {
        let reasons = REASONS.iter().filter(|reason| reason.state() == state);
        reasons.map(|&reason| self.reasons[reason as usize]).sum()
    }
}
