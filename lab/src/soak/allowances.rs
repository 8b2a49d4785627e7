//! What may rightly make evpulse late, and the most that each such thing adds to a bound.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::bounds::{FALL, INTERVAL, MARGIN, MAX_AGE, TIMEOUT};
use super::lab_state::Condition;

/// The most that all delays together add to one bound.
const MAX_DELAY_ALLOWANCE: Duration = Duration::from_secs(2);
/// What docs/health.md promises for a dead backend, however many local faults there are.
pub const MAX_BOUND_WITH_LOCAL_FAULTS: Duration = MAX_AGE.saturating_mul(FALL);

/// The lists are in order of time.
#[derive(Default)]
pub struct Allowances {
    /// In this period, evpulse lost this long: waiting for a core, or to a change of `send`.
    pub delays: Vec<(Range<Instant>, Duration)>,
    /// In this period, `local_faults` went up.
    pub local_faults: Vec<Range<Instant>>,
    /// The sum of the waits for a core that were so long that nothing was checked in them.
    pub long_stalls: Duration,
}

impl Allowances {
    /// When evpulse must agree with a condition that began at `since` and has this `bound`.
    pub fn deadline(&self, condition: Condition, since: Instant, bound: Duration) -> Instant {
        use Condition::*;

        let mut bound = bound;
        if matches!(condition, Silent | Moved | HostCut | CheckerCut) {
            // A local fault makes evpulse repeat one check.
            for period in self.local_faults_after(since) {
                if period.start >= since + bound {
                    break;
                }
                bound = MAX_BOUND_WITH_LOCAL_FAULTS.min(bound + INTERVAL + TIMEOUT);
            }
        }
        let deadline = since + bound + MARGIN;
        let mut added = Duration::ZERO;
        for (period, delay) in self.delays_after(since) {
            if period.start > deadline + added {
                break;
            }
            added = MAX_DELAY_ALLOWANCE.min(added + *delay);
        }
        deadline + added
    }

    /// How much further back than `window` an effect at its end may have had its cause.
    pub fn delay_before(&self, window: &Range<Instant>) -> Duration {
        let delays = self.delays_after(window.start - MAX_DELAY_ALLOWANCE).iter();
        let delays = delays.take_while(|(period, _)| period.start <= window.end);
        MAX_DELAY_ALLOWANCE.min(delays.map(|(_, delay)| *delay).sum())
    }

    pub fn has_local_fault(&self, window: &Range<Instant>) -> bool {
        let next = self.local_faults_after(window.start).first();
        next.is_some_and(|period| period.start <= window.end)
    }

    fn delays_after(&self, time: Instant) -> &[(Range<Instant>, Duration)] {
        &self.delays[self.delays.partition_point(|(period, _)| period.end < time)..]
    }

    fn local_faults_after(&self, time: Instant) -> &[Range<Instant>] {
        &self.local_faults[self
            .local_faults
            .partition_point(|period| period.end < time)..]
    }
}
