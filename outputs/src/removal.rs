//! Giving up on a removal: an output is often removed because its load balancer has gone.

use std::time::Duration;

use anyhow::Result;
use evpulse_engine::Time;

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

/// Until when a removal that has failed is tried again.
#[derive(Default)]
pub struct CleanupRetry(Option<Time>);

impl CleanupRetry {
    /// Passes on the `outcome` of a try, so that a failure is repeated, until the time is up.
    pub fn tried(&mut self, output: &str, outcome: Result<()>, now: Time) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        if now < *self.0.get_or_insert(now + REMOVAL_TIMEOUT) {
            return Err(error);
        }
        tracing::warn!(output, "what it last wrote stays: {error:#}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_that_keeps_failing_is_given_up() {
        let mut retry = CleanupRetry::default();
        let is_over = |after| {
            let outcome = retry.tried("test", Err(anyhow::anyhow!("gone")), Time::ZERO + after);
            outcome.is_ok()
        };
        let tries = [Duration::ZERO, REMOVAL_TIMEOUT / 2, REMOVAL_TIMEOUT];
        assert_eq!(tries.map(is_over), [false, false, true]);
    }
}
