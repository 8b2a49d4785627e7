//! Rise and fall: from the results of single probes to a verdict.

use std::num::NonZeroU8;

use crate::{Check, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    reason: Reason,
    failures: u8,
    /// Set if probes last found the backend down, so that it must earn its way back whatever
    /// happened since. The next success will be this one in a row.
    next_success: Option<NonZeroU8>,
}

impl Health {
    pub const PENDING: Self = Self {
        reason: Reason::Pending,
        failures: 0,
        next_success: None,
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
        self.next_success.is_some()
    }

    /// Whether it has failed, but not yet often enough for a verdict.
    pub fn is_changing(self) -> bool {
        self.failures > 0 && !self.has_failed()
    }

    /// Counts one probe, whose `result` is `Ok` or a reason for being down.
    pub fn record(&mut self, result: Reason, check: &Check) {
        if result == Reason::Ok {
            self.failures = 0;
            let too_few = self.next_success.filter(|count| count.get() < check.rise);
            self.next_success = too_few.map(|count| count.saturating_add(1));
            if !self.has_failed() {
                self.reason = result;
            }
        } else {
            self.failures = self.failures.saturating_add(1);
            if self.has_failed() || self.failures >= check.fall {
                self.next_success = Some(NonZeroU8::MIN);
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
            next_success: self.next_success.and(Some(NonZeroU8::MIN)),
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
