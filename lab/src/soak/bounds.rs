//! How soon evpulse must follow a change, with the default check. docs/health.md derives these.

use std::time::Duration;

use super::lab_state::Condition;

pub const INTERVAL: Duration = Duration::from_secs(1);
pub const TIMEOUT: Duration = Duration::from_millis(500);
pub const MAX_AGE: Duration = Duration::from_secs(5);
pub const FALL: u32 = 3;
/// Six waits may each run 20 ms late. The rest is for round trips, and the error in our own times.
pub const MARGIN: Duration = Duration::from_millis(250);

/// How soon evpulse must agree with a condition. `None` if any result may be right.
pub fn bound(condition: Condition) -> Option<Duration> {
    Some(match condition {
        Condition::Withdrawn => Duration::ZERO,
        Condition::Closed => Duration::from_millis(1400),
        Condition::Silent | Condition::Moved | Condition::HostCut => Duration::from_millis(2900),
        Condition::CheckerCut => MAX_AGE,
        Condition::Healthy => Duration::from_millis(3500),
        Condition::Unsettled => return None,
    })
}
