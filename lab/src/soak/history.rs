//! Each backend's recent past: what was so in the lab, and what evpulse reported of it.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::lab_state::{Causes, Fact, LabState};

/// No check looks further back than this.
const KEPT_TIME: Duration = Duration::from_secs(60);

/// Why evpulse has a backend out of the selection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Refused,
    Timeout,
    NoRoute,
    Stale,
    PathChanged,
    /// `pending` or `source-not-ready`.
    NoResultYet,
    /// One that no backend of the soak can rightly have.
    Other,
}

impl Reason {
    pub fn parse(word: &str) -> Self {
        match word {
            "refused" => Self::Refused,
            "timeout" => Self::Timeout,
            "no-route" => Self::NoRoute,
            "stale" => Self::Stale,
            "path-changed" => Self::PathChanged,
            "pending" | "source-not-ready" => Self::NoResultYet,
            _ => Self::Other,
        }
    }
}

/// What evpulse says of a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reported {
    /// It is not running, or its events were missed.
    Unknown,
    /// Its config does not list the backend.
    Unlisted,
    In,
    /// Selected with no verdict yet, on the lease of the last process.
    Held,
    Out(Reason),
}

/// A line of the soak's log.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    Fact(Fact),
    Reported(usize, Reported),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendState {
    pub reported: Reported,
    pub causes: Causes,
    /// The lab is changing the backend, and the next state tells into what.
    pub changing: bool,
    pub can_serve: bool,
}

impl BackendState {
    pub fn of(lab_state: &LabState, id: usize, reported: Reported) -> Self {
        Self {
            reported,
            causes: lab_state.causes(id),
            changing: lab_state.is_changing(id),
            can_serve: lab_state.can_serve(id),
        }
    }
}

/// For each backend, its states with the times at which they began.
pub struct History(Vec<Vec<(Instant, BackendState)>>);

impl History {
    pub fn new(backends: usize) -> Self {
        Self(vec![Vec::new(); backends])
    }

    pub fn backends(&self) -> usize {
        self.0.len()
    }

    pub fn record(&mut self, id: usize, at: Instant, state: BackendState) {
        if self.0[id].last().is_none_or(|(_, last)| *last != state) {
            self.0[id].push((at, state));
        }
    }

    pub fn of(&self, id: usize) -> &[(Instant, BackendState)] {
        &self.0[id]
    }

    /// A backend's states in `window`, and the outcome of a change that is under way at its end.
    pub fn during(&self, id: usize, window: &Range<Instant>) -> impl Iterator<Item = BackendState> {
        let states = &self.0[id];
        let first = states.partition_point(|(at, _)| *at <= window.start);
        let mut end = states.partition_point(|(at, _)| *at <= window.end);
        while (1..states.len()).contains(&end) && states[end - 1].1.changing {
            end += 1;
        }
        let states = &states[first.saturating_sub(1)..end];
        states.iter().map(|(_, state)| *state)
    }

    /// Drops what no check of a time after `time` can need.
    pub fn forget_before(&mut self, time: Instant) {
        for states in &mut self.0 {
            let old = states.partition_point(|(at, _)| *at + KEPT_TIME < time);
            states.drain(..old.saturating_sub(1));
        }
    }
}
