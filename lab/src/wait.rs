//! Waiting for a condition, with a deadline and a message that says what was seen last.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// How long to wait for a condition. Only a real failure takes this long, even on a loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
/// The released name of [`WAIT_TIMEOUT`], which programs outside this repository use.
pub const PATIENCE: Duration = WAIT_TIMEOUT;

const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Retries `attempt` until it succeeds. After the deadline, fails with `what` and the last error.
pub fn wait_for<T>(
    what: &str,
    deadline: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    let mut pause = FIRST_POLL_INTERVAL;
    loop {
        // The clock is read first, so that the last attempt starts after the deadline.
        let late = start.elapsed() >= deadline;
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if late => {
                return Err(error.context(format!("waited {deadline:?} in vain for: {what}")));
            }
            Err(_) => sleep(pause),
        }
        pause = MAX_POLL_INTERVAL.min(pause * 3 / 2);
    }
}

/// Retries `condition` until it is true. An error counts as false, and the last one is reported.
pub fn wait_until(
    what: &str,
    deadline: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<()> {
    wait_for(what, deadline, || {
        ensure!(condition()?, "it is still not so");
        Ok(())
    })
}

/// Fails as soon as `condition` is not true, looking again and again for all of `period`.
pub fn holds_for(
    what: &str,
    period: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        let broken = || format!("after {elapsed:.1?} it was not so that: {what}");
        ensure!(condition().with_context(broken)?, broken());
        if elapsed >= period {
            return Ok(());
        }
        sleep(MAX_POLL_INTERVAL / 2);
    }
}

/// Fails unless each name has its status. The error names the first that does not.
pub(crate) fn expect_statuses(
    statuses: &BTreeMap<String, String>,
    wanted: &[(&str, &str)],
) -> Result<()> {
    wanted.iter().try_for_each(|&(name, status)| {
        let found = statuses.get(name).map_or("absent", String::as_str);
        ensure!(found == status, "{name} is {found}, not {status}");
        Ok(())
    })
}
