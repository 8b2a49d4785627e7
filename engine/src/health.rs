//! Rise and fall: from the results of single probes to a verdict.

use crate::{Check, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    reason: Reason,
    successes: u8,
    failures: u8,
    /// Probes last found the backend down, so it must earn its way back whatever happened since.
    failed: bool,
}

impl Health {
    pub const PENDING: Self = Self {
        reason: Reason::Pending,
        successes: 0,
        failures: 0,
        failed: false,
    };

    pub fn reason(self) -> Reason {
        self.reason
    }

    /// Failures since the last success.
    pub fn failures(self) -> u8 {
        self.failures
    }

    /// Whether it needs `rise` successes to be up.
    pub fn has_failed(self) -> bool {
        self.failed
    }

    /// Whether it has failed, but not yet often enough for a verdict.
    pub fn is_changing(self) -> bool {
        self.failures > 0 && !self.failed
    }

    /// Counts one probe, whose `result` is `Ok`, `Refused` or `Timeout`.
    pub fn record(&mut self, result: Reason, check: &Check) {
        if result == Reason::Ok {
            self.failures = 0;
            self.successes = self.successes.saturating_add(1);
            self.failed &= self.successes < check.rise;
            if !self.failed {
                self.reason = result;
            }
        } else {
            self.successes = 0;
            self.failures = self.failures.saturating_add(1);
            self.failed |= self.failures >= check.fall;
            if self.failed {
                self.reason = result;
            }
        }
    }

    /// The same counts, with no verdict.
    #[must_use]
    pub fn stale(self) -> Self {
        let reason = Reason::Stale;
        Self { reason, ..self }
    }

    /// Forgets the probes so far, because they no longer say anything.
    #[must_use]
    pub fn voided(self, reason: Reason) -> Self {
        Self {
            reason,
            failed: self.failed,
            ..Self::PENDING
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays successes (`+`), failures (`-`) and path changes (`>`); gives each state's initial.
    fn play(script: &str) -> String {
        let mut health = Health::PENDING;
        let step = |event| {
            match event {
                '+' => health.record(Reason::Ok, &Check::default()),
                '-' => health.record(Reason::Timeout, &Check::default()),
                _ => health = health.voided(Reason::PathChanged),
            }
            match health.reason().state() {
                crate::State::Up => 'U',
                crate::State::Down => 'D',
                crate::State::Unknown => '?',
            }
        };
        script.chars().map(step).collect()
    }

    #[test]
    fn the_first_success_is_enough() {
        assert_eq!(play("-+"), "?U");
    }

    #[test]
    fn it_takes_fall_failures_to_go_down_and_rise_successes_to_return() {
        assert_eq!(play("+---+-++"), "UUUDDDDU");
        assert_eq!(play("---++"), "??DDU");
    }

    #[test]
    fn failures_count_only_in_a_row() {
        assert_eq!(play("+--+--+-+"), "UUUUUUUUU");
    }

    #[test]
    fn one_success_on_a_new_path_restores_only_a_backend_that_was_up() {
        assert_eq!(play("+>+"), "U?U");
        assert_eq!(play("---+>++"), "??DD??U");
    }
}
