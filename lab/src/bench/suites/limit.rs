//! One daemon at its limit on monitors.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use super::cost;
use crate::bench::Bench;
use crate::bench::backends::OPEN_PORT;
use crate::bench::checker::{Checker, CheckerKind, Job, most_monitors};
use crate::bench::drops::Drops;
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::{Figures, figure};
use crate::bench::trial::Trial;
use crate::{Status, wait_until};

const INTERVAL: Duration = Duration::from_secs(5);
/// The daemon answers on the core that makes the checks, so it is not asked more often.
const POLL_PAUSE: Duration = Duration::from_millis(100);

pub fn of_monitors(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let monitors = most_monitors(bench.options.backends);
    let job = Job {
        interval: INTERVAL,
        ..Job::new(bench.backends.targets(monitors, OPEN_PORT))
    };
    bench.each(&[CheckerKind::Direct], |kind| {
        let label = format!("{} monitors at {INTERVAL:?}", figure(monitors.into()));
        bench.show(&label);
        let earlier_drops = Drops::read(bench)?;
        let evpulse = Evpulse::spawn(bench, &Evpulse::config(kind, &job))?;
        wait_all_checked(&evpulse, &job).with_context(|| evpulse.daemon.log())?;
        let first_round = evpulse.started.elapsed().as_secs_f64();
        let mut trial = Trial::of(
            bench,
            Box::new(evpulse),
            &job,
            &format!("{kind:?}-{monitors}"),
        )?;
        // False results count from the start, so the lab's drops do too.
        trial.drops = Drops::read(bench)?.since(earlier_drops);
        // A run that fails still prints what it measured.
        figures.record(&label, ("Start to all checked", "s"), first_round);
        cost::record(figures, &label, &trial)?;
        trial.without_false_results().map(drop)
    })
}

/// Waits until every monitor has a verdict. A scrape would tell that too, but it starts the
/// daemon's sampling of round trips, whose cost the other suites do not have.
fn wait_all_checked(evpulse: &Evpulse, job: &Job) -> Result<()> {
    wait_until("every monitor's first check", job.wait_timeout(), || {
        sleep(POLL_PAUSE);
        // The count is cheap to ask for, and the search for a monitor with no verdict is not.
        if evpulse.checks()? < job.targets.len() as u64 {
            return Ok(false);
        }
        let unknown =
            (evpulse.daemon).get("/v1/status?state=unknown&limit=1", job.wait_timeout())?;
        Ok(serde_json::from_str::<Status>(&unknown)?
            .backends()
            .next()
            .is_none())
    })
}
