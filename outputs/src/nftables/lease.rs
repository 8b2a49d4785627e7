//! The lease that the kernel holds on a selection, and when to write it again.
//!
//! The kernel takes a timeout, not a deadline, and starts it at some moment during the commit.
//! So a timeout is cut short by a margin, and the clock is read on both sides of the commit.

use std::time::Duration;

use evpulse_engine::Time;

/// The margins of successive attempts; the next is tried if a commit outlasted the last.
pub const MARGINS: [Duration; 3] = [
    Duration::from_millis(20),
    Duration::from_millis(100),
    Duration::from_millis(500),
];
/// The longest kernel tick. A shorter timeout may round to zero, which means "never".
const TICK: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(24 * 3600);
/// With less than this left, any gain is written, since the next renewal may come too late.
const LOW_WATER_MARK: Duration = Duration::from_secs(2);
const LEAST_GAIN: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lease {
    /// No element: the fallback is in force.
    Absent,
    Forever,
    /// An element whose `timeout` began between `written` and `committed`.
    Timed {
        timeout: Duration,
        written: Time,
        committed: Time,
    },
}

impl Lease {
    /// What to write at `now` for a selection that holds until `wanted`.
    pub fn new(wanted: Option<Time>, now: Time, margin: Duration) -> Self {
        let Some(wanted) = wanted else {
            return Self::Forever;
        };
        match wanted.since(now).saturating_sub(margin).min(LONGEST) {
            timeout if timeout < TICK => Self::Absent,
            timeout => Self::Timed {
                timeout,
                written: now,
                committed: Time::from_nanos(u64::MAX),
            },
        }
    }

    /// Notes that the kernel had the lease by `now`. Until then it counts as overrunning.
    pub fn confirm(&mut self, now: Time) {
        if let Self::Timed { committed, .. } = self {
            *committed = now.min(*committed);
        }
    }

    pub fn timeout(self) -> Option<Duration> {
        match self {
            Self::Timed { timeout, .. } => Some(timeout),
            Self::Absent | Self::Forever => None,
        }
    }

    /// Whether the kernel may go on serving after `wanted`.
    pub fn overruns(self, wanted: Option<Time>) -> bool {
        wanted.is_some_and(|wanted| match self {
            Self::Absent => false,
            Self::Forever => true,
            Self::Timed {
                timeout, committed, ..
            } => committed + timeout > wanted,
        })
    }

    pub fn is_due(self, wanted: Option<Time>, now: Time) -> bool {
        let fresh = Self::new(wanted, now, MARGINS[0]);
        let (
            Self::Timed {
                timeout, written, ..
            },
            Some(offered),
        ) = (self, fresh.timeout())
        else {
            // This also removes a lease that should have expired: the kernel's ignore suspend.
            return self != fresh;
        };
        let left = (written + timeout).since(now);
        // What is left is how long a stall or a restart may take, so it is kept nearly full.
        let worth_it = left < LOW_WATER_MARK || offered > left + LEAST_GAIN;
        self.overruns(wanted) || (offered > left + TICK && worth_it)
    }

    /// Whether this explains what was `seen` of its element between `from` and `to`: nothing,
    /// or one with the time it had left.
    pub fn explains(self, seen: Option<Option<Duration>>, from: Time, to: Time) -> bool {
        // The kernel's clock lags by whole ticks, at the write and at the read.
        let slack = 5 * TICK;
        match (self, seen) {
            (Self::Absent, None) | (Self::Forever, Some(None)) => true,
            (
                Self::Timed {
                    timeout, written, ..
                },
                None,
            ) => written + timeout <= to + slack,
            (
                Self::Timed {
                    timeout,
                    written,
                    committed,
                },
                Some(Some(left)),
            ) => {
                written + timeout <= to + left + slack && from + left <= committed + timeout + slack
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    /// A lease until 5 s, written at 0 by a commit that took `millis`.
    fn held(millis: u64) -> Lease {
        let mut lease = Lease::new(Some(at(5000)), at(0), MARGINS[0]);
        lease.confirm(at(millis));
        lease
    }

    #[test]
    fn a_later_lease_is_written_unless_it_gains_little() {
        let due = |now| held(1).is_due(Some(at(now + 5000)), at(now));
        assert!(!due(300));
        assert!(due(800));
    }

    #[test]
    fn a_restart_grace_is_written_however_long_the_lease() {
        let mut lease = Lease::new(Some(at(180_000)), at(0), MARGINS[0]);
        lease.confirm(at(1));
        assert!(lease.is_due(Some(at(181_000)), at(10)));
    }

    #[test]
    fn an_unchanged_lease_is_left_to_run_out_and_then_removed_once() {
        let wanted = Some(at(5000));
        assert!(!held(1).is_due(wanted, at(4900)));
        assert!(held(1).is_due(wanted, at(5000)));
        assert!(!Lease::Absent.is_due(wanted, at(5001)));
    }

    #[test]
    fn an_earlier_lease_is_written_at_once() {
        assert!(held(1).is_due(Some(at(4900)), at(10)));
        assert!(Lease::Forever.is_due(Some(at(9000)), at(10)));
    }

    #[test]
    fn a_pause_before_the_commit_is_noticed_after_it() {
        assert!(!held(20).overruns(Some(at(5000))));
        assert!(held(21).overruns(Some(at(5000))));
        assert!(held(3000).is_due(Some(at(5000)), at(3000)));
    }

    #[test]
    fn a_timeout_that_the_kernel_could_round_to_never_is_not_written() {
        assert_eq!(Lease::new(Some(at(23)), at(0), MARGINS[0]), Lease::Absent);
    }
}
