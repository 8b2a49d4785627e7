//! Waiting longer after each failure.

use std::time::Duration;

use crate::Time;

const FIRST: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failures: u32,
    until: Time,
}

impl Backoff {
    pub fn fail(&mut self, now: Time, longest: Duration) {
        self.until = now + (FIRST * (1 << self.failures.min(16))).min(longest);
        self.failures = self.failures.saturating_add(1);
    }

    pub fn failures(self) -> u32 {
        self.failures
    }

    /// When to try again; zero if nothing has failed.
    pub fn until(self) -> Time {
        self.until
    }
}
