//! What the checks have found so far, and whether that is a pass.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::lab_state::Condition;

/// Of each kind of failure in a round, this many are described.
const MAX_EXAMPLES: usize = 5;
const MAX_PERCENT_WITH_ALLOWANCE: u64 = 1;
const MAX_PERCENT_IN_LONG_STALLS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    FalseUp,
    FalseDown,
    WrongReason,
    LostConnection,
    MisdirectedConnection,
}

impl Failure {
    pub const ALL: [Self; 5] = [
        Self::FalseUp,
        Self::FalseDown,
        Self::WrongReason,
        Self::LostConnection,
        Self::MisdirectedConnection,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::FalseUp => "False ups",
            Self::FalseDown => "False downs",
            Self::WrongReason => "Wrong reasons",
            Self::LostConnection => "Lost connections",
            Self::MisdirectedConnection => "Misdirected connections",
        }
    }
}

#[derive(Default)]
pub struct ConnectionCounts {
    pub answered: u64,
    /// Those of `answered` whose backend was healthy throughout, so that a loss would have counted.
    pub answered_as_required: u64,
    pub failed: u64,
    pub not_forwarded: u64,
}

pub struct SoakResults {
    /// Verdicts, reasons and connections that would have been failures without an allowance.
    pub needed_allowance: u64,
    pub long_stalls: Duration,
    /// How long evpulse took to agree with each condition.
    pub delays: BTreeMap<Condition, Vec<Duration>>,
    /// Summed over all backends: all time, and the time in which only one verdict was right.
    pub backend_time: Duration,
    pub decided_backend_time: Duration,
    pub reasons_checked: u64,
    pub connections: ConnectionCounts,
    /// Both have a place for each of [`Failure::ALL`].
    failures: [u64; Failure::ALL.len()],
    examples: [Vec<String>; Failure::ALL.len()],
    origin: Instant,
}

impl SoakResults {
    pub fn new(origin: Instant) -> Self {
        Self {
            needed_allowance: 0,
            long_stalls: Duration::ZERO,
            delays: BTreeMap::new(),
            backend_time: Duration::ZERO,
            decided_backend_time: Duration::ZERO,
            reasons_checked: 0,
            connections: ConnectionCounts::default(),
            failures: Default::default(),
            examples: Default::default(),
            origin,
        }
    }

    pub fn fail(&mut self, failure: Failure, at: Instant, detail: &str) {
        self.failures[failure as usize] += 1;
        let examples = &mut self.examples[failure as usize];
        if examples.len() < MAX_EXAMPLES {
            let (name, at) = (failure.name(), at - self.origin);
            examples.push(format!("{name}: at {at:.3?}, {detail}"));
        }
    }

    pub fn count(&self, failure: Failure) -> u64 {
        self.failures[failure as usize]
    }

    /// The first failures of each kind since the last call.
    pub fn take_examples(&mut self) -> Vec<String> {
        std::mem::take(&mut self.examples).concat()
    }

    pub fn summary(&self) -> String {
        let counted = |it: Failure| format!("{} {}", self.count(it), it.name().to_lowercase());
        Failure::ALL.map(counted).join(", ")
    }

    pub fn ensure_passed(&self, backends: u32, length: Duration) -> Result<()> {
        ensure!(self.failures.iter().all(|&it| it == 0), self.summary());
        let verdicts: usize = self.delays.values().map(Vec::len).sum();
        // One stall can make every backend late, however short the run is.
        let allowed = (verdicts as u64 * MAX_PERCENT_WITH_ALLOWANCE / 100).max(backends.into());
        ensure!(
            self.needed_allowance <= allowed,
            "{} results were right only with an allowance, and at most {allowed} may be",
            self.needed_allowance
        );
        ensure!(
            self.long_stalls <= length * MAX_PERCENT_IN_LONG_STALLS / 100,
            "the machine kept evpulse from running for {:.1?}, which is over \
             {MAX_PERCENT_IN_LONG_STALLS}% of the run; use a less busy one",
            self.long_stalls
        );
        let ConnectionCounts {
            answered,
            answered_as_required,
            failed,
            not_forwarded,
        } = self.connections;
        ensure!(
            4 * answered_as_required > answered + failed + not_forwarded,
            "healthy backends answered only {answered_as_required} connections, at most a quarter of all"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run of 100 s with 32 backends, 10,000 verdicts and 100 answered connections.
    fn passes(change: impl FnOnce(&mut SoakResults)) -> bool {
        let mut results = SoakResults::new(Instant::now());
        let delays = vec![Duration::ZERO; 10_000];
        results.delays.insert(Condition::Closed, delays);
        results.connections.answered = 100;
        results.connections.answered_as_required = 100;
        change(&mut results);
        results.ensure_passed(32, Duration::from_secs(100)).is_ok()
    }

    #[test]
    fn one_failure_of_any_kind_fails_the_run() {
        for failure in Failure::ALL {
            assert!(!passes(|it| it.fail(failure, Instant::now(), "")));
        }
    }

    #[test]
    fn allowances_and_long_stalls_have_a_cap() {
        assert!(passes(|it| it.needed_allowance = 100));
        assert!(!passes(|it| it.needed_allowance = 101));
        assert!(passes(|it| it.long_stalls = Duration::from_secs(5)));
        assert!(!passes(|it| it.long_stalls = Duration::from_secs(6)));
    }

    #[test]
    fn a_run_in_which_few_connections_are_answered_fails() {
        assert!(passes(|it| it.connections.not_forwarded = 299));
        assert!(!passes(|it| it.connections.not_forwarded = 300));
    }
}
