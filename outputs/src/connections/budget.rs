//! How often connections may be counted.

use std::time::Duration;

use evpulse_engine::Time;

/// Counting takes 1 part in this of a core.
const CORE_SHARE: u32 = 10;
/// The share of this much idle time is saved, so that a status does not delay the drain that follows.
const SAVED_TIME: Duration = Duration::from_secs(60);
/// From the start of one count to that of the next.
const LEAST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Budget {
    /// The counts so far have used up the share of all time until then.
    spent_until: Time,
}

impl Budget {
    /// Takes a count's CPU time, and says when the next may begin.
    pub fn spend(&mut self, began: Time, cost: Duration) -> Time {
        self.spent_until = self.spent_until.max(began - SAVED_TIME) + cost * CORE_SHARE;
        self.spent_until.max(began + LEAST_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    const COST: Duration = Duration::from_secs(2);

    #[test]
    fn after_an_idle_minute_a_second_count_need_not_wait() {
        let next = Budget::default().spend(at(1000), COST);
        assert_eq!(next, at(1000) + LEAST_INTERVAL);
    }

    #[test]
    fn counts_that_are_asked_for_without_a_pause_get_their_share() {
        let mut budget = Budget::default();
        let end = (0..100).fold(at(1000), |began, _| budget.spend(began, COST));
        assert_eq!(end.since(at(1000)) + SAVED_TIME, COST * 100 * CORE_SHARE);
    }
}
