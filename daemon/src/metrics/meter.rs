//! The counts that are kept for the metrics alone.

use evpulse_engine::health_table::{BackendView, Transition};
use evpulse_engine::message::Report;
use evpulse_engine::{Reason, State};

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

#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// By the [`State`] that they led to.
    pub(super) transitions: [u64; STATES.len()],
    /// Round trips cost something for each probe, so they are counted only once someone has asked.
    scraped: bool,
    pub(super) rtt_counts: [u64; RTT_BOUNDS_US.len() + 1],
    pub(super) rtt_sum_us: u64,
}

impl Meter {
    pub fn read(&mut self) -> Self {
        self.scraped = true;
        *self
    }

    pub fn time(&mut self, reports: &[Report]) {
        if !self.scraped {
            return;
        }
        for rtt in reports.iter().map(|report| report.outcome.rtt_us) {
            if rtt > 0 {
                self.rtt_counts[RTT_BOUNDS_US.partition_point(|&bound| bound < rtt)] += 1;
                self.rtt_sum_us += u64::from(rtt);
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
}

impl BackendCounts {
    pub fn of(backends: &[BackendView]) -> Self {
        let mut counts = Self::default();
        for backend in backends {
            counts.reasons[backend.reason as usize] += 1;
            counts.selected += usize::from(backend.selected);
            counts.drained += usize::from(backend.drained);
        }
        counts
    }

    pub(super) fn in_state(&self, state: State) -> usize {
        let reasons = REASONS.iter().filter(|reason| reason.state() == state);
        reasons.map(|&reason| self.reasons[reason as usize]).sum()
    }
}
