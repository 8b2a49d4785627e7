//! Whether a reload, a status or a scrape delays probes, by the daemon's histogram of their lateness.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::SCALES;
use crate::bench::Bench;
use crate::bench::backends::OPEN_PORT;
use crate::bench::checker::{Checker, CheckerKind, Job};
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::{Figures, figure};
use crate::bench::trial::warm_up;
use crate::{WAIT_TIMEOUT, wait_until};

/// More monitors get a longer interval: on a core that is overloaded, every probe is late anyway.
const MAX_CHECKS_A_SECOND: u32 = 65_536;
const TOO_LATE_MS: u64 = 20;
/// Long enough for the probe loop to have reported what it did.
const REPORTING_TIME: Duration = Duration::from_millis(500);

pub fn under_disturbance(bench: &Bench, figures: &mut Figures) -> Result<()> {
    bench.each(&[CheckerKind::Direct], |kind| {
        [SCALES[0], SCALES[2]]
            .into_iter()
            .try_for_each(|scale| disturb(bench, figures, kind, scale * bench.options.backends))
    })
}

fn scrape(evpulse: &Evpulse) -> Result<()> {
    let answer = evpulse.daemon.get("/metrics", 2 * WAIT_TIMEOUT)?;
    ensure!(
        answer.contains("evpulse_probes_total"),
        "a scrape gave: {answer}"
    );
    Ok(())
}

fn disturb(bench: &Bench, figures: &mut Figures, kind: CheckerKind, monitors: u32) -> Result<()> {
    let mut job = Job::new(bench.backends.targets(monitors, OPEN_PORT));
    job.interval *= monitors.div_ceil(MAX_CHECKS_A_SECOND);
    let size = format!("{} monitors at {:?}", figure(monitors.into()), job.interval);
    let mut evpulse = Evpulse::start(bench, &Evpulse::config(kind, &job))?;
    warm_up(&evpulse, &job)?;
    job.targets.pop();
    let changed = Evpulse::config(kind, &job);

    let window = bench.options.window();
    let rest = || {
        sleep(window);
        Ok(())
    };
    let reload = || {
        let generation = evpulse.totals()?.generation;
        evpulse.daemon.reload(&changed)?;
        wait_until("the reload", WAIT_TIMEOUT, || {
            sleep(REPORTING_TIME);
            Ok(evpulse.totals()?.generation > generation)
        })
    };
    let repeat = |ask: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        while start.elapsed() < window {
            ask()?;
        }
        Ok(())
    };
    let status = || repeat(&|| evpulse.daemon.cli(&["status", "--json"]).map(drop));
    let scrapes = || repeat(&|| scrape(&evpulse));
    let disturbances: [(_, &dyn Fn() -> Result<()>); 4] = [
        ("undisturbed", &rest),
        ("one pool changed", &reload),
        ("status upon status", &status),
        ("scrape upon scrape", &scrapes),
    ];
    for (name, disturbance) in disturbances {
        let label = format!("{size}, {name}");
        bench.show(&label);
        record_during(figures, &label, &evpulse, disturbance)?;
    }
    let false_results = evpulse.false_results(&job)?;
    ensure!(false_results == 0, "{size}: {false_results} false results");
    evpulse.stop()
}

/// Records how late the probes are that are sent while `disturbance` runs.
pub fn record_during(
    figures: &mut Figures,
    label: &str,
    evpulse: &Evpulse,
    disturbance: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let before = evpulse.totals()?.lag;
    disturbance()?;
    sleep(REPORTING_TIME);
    let after = evpulse.totals()?.lag;

    // The last bucket has no bound, but no probe is later than the daemon is old.
    let age = evpulse.started.elapsed().as_millis() as u64;
    let bounds = after.bounds_ms.into_iter().chain([age]);
    let counts = (after.counts.iter().zip(before.counts)).map(|(after, before)| after - before);
    let (mut sent, mut late, mut worst) = (0, 0, 0);
    for (bound, count) in bounds.zip(counts).filter(|&(_, count)| count > 0) {
        sent += count;
        late += if bound > TOO_LATE_MS { count } else { 0 };
        worst = bound;
    }
    ensure!(sent > 0, "{label}: no probe was sent");
    let too_late = format!("Probes late by over {TOO_LATE_MS} ms");
    figures.record(label, ("No probe later than", "ms"), worst as f64);
    figures.record(label, (&too_late, ""), late as f64);
    figures.record(label, ("Probes", ""), sent as f64);
    Ok(())
}
