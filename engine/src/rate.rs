//! A rate limit that allows bursts.

use crate::Time;

/// The generic cell rate algorithm: a token bucket that needs no refilling.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    spacing: u64,
    /// How far ahead of the steady rate a burst may run.
    tolerance: u64,
    /// When the next event would be due at the steady rate.
    due: u64,
}

impl Rate {
    pub fn new(per_second: u32, burst: u32) -> Self {
        let spacing = 1_000_000_000 / u64::from(per_second.max(1));
        Self {
            spacing,
            tolerance: spacing * u64::from(burst.saturating_sub(1)),
            due: 0,
        }
    }

    /// When [`Rate::take`] will next succeed.
    pub fn ready_at(&self) -> Time {
        Time::from_nanos(self.due.saturating_sub(self.tolerance))
    }

    pub fn take(&mut self, now: Time) -> bool {
        let allowed = self.ready_at() <= now;
        if allowed {
            self.due = self.due.max(now.nanos()) + self.spacing;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_is_followed_by_the_steady_rate() {
        let mut rate = Rate::new(100, 5);
        let mut taken_at = |millis| {
            let now = Time::ZERO + Duration::from_millis(millis);
            (0..1000).filter(|_| rate.take(now)).count()
        };
        assert_eq!(taken_at(1000), 5);
        assert_eq!(taken_at(1030), 3);
        assert_eq!(taken_at(60_000), 5);
    }
}
