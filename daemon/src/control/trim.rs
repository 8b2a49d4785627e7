//! When to give freed heap memory back to the kernel.

use std::time::Duration;

use evpulse_engine::Time;

/// This many commands and verdicts leave much freed memory behind.
const MANY_ACTIONS: usize = 1000;
/// By then the probe thread and the outputs have done their part.
const DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct TrimTimer {
    actions: usize,
    due: Option<Time>,
}

impl TrimTimer {
    pub fn start(&mut self, now: Time) {
        (self.actions, self.due) = (0, Some(now + DELAY));
    }

    /// Actions add up over turns, since the verdicts of a start come a few at a time.
    pub fn count(&mut self, actions: usize, now: Time) {
        self.actions += actions;
        if self.actions > MANY_ACTIONS {
            self.start(now);
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.due
    }

    pub fn take_due(&mut self, now: Time) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trim_follows_the_last_of_many_small_turns() {
        let at = |millis| Time::ZERO + Duration::from_millis(millis);
        let mut timer = TrimTimer::default();
        timer.start(at(0));
        for turn in 1..=30 {
            timer.count(501, at(100 * turn));
            assert!(!timer.take_due(at(100 * turn)));
        }
        assert!(timer.take_due(at(5000)));
        timer.count(10, at(6000));
        assert_eq!(timer.next_wake(), None);
    }
}
