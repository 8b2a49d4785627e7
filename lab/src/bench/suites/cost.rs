//! What checking costs in CPU, memory and descriptors.

use anyhow::{Result, ensure};

use super::{CPU_PER_CHECK, EVERYONE, MEMORY};
use crate::bench::Bench;
use crate::bench::checker::{Answer, Job};
use crate::bench::farm::{CLOSED_PORT, OPEN_PORT, SILENT_PORT};
use crate::bench::results::{Measure, Sheet};
use crate::bench::trial::{Trial, Window};

const MEGABYTE: f64 = 1e6;
const CORE_BUSY: Measure<'_> = ("Core busy", "%");
const CORE_BY_STAT: Measure<'_> = ("Core busy by /proc/stat", "%");

pub fn of_checks(bench: &Bench, sheet: &mut Sheet, answer: Answer) -> Result<()> {
    let port = match answer {
        Answer::Accept => OPEN_PORT,
        Answer::Refuse => CLOSED_PORT,
        Answer::Ignore => SILENT_PORT,
    };
    let job = Job {
        answer,
        ..Job::new(bench.farm.targets(bench.options.backends, port))
    };
    bench.each(EVERYONE, |contender| {
        let trial = Trial::run(bench, contender, &job)?.flawless()?;
        ensure!(trial.rate > 0.0, "the backends saw no check");
        let (window, footprint) = (&trial.window, trial.footprint);
        for (measure, value) in [
            (CPU_PER_CHECK, trial.micros_per_check()),
            (CORE_BUSY, 100.0 * window.busy),
            (CORE_BY_STAT, 100.0 * window.busy_by_stat),
            (("Process time", "%"), 100.0 * window.process),
            (("Checks at the backends", "/s"), trial.rate),
            (("Checks by its own count", "/s"), trial.own_rate),
            (("RSS", "MB"), footprint.resident as f64 / MEGABYTE),
            (MEMORY, footprint.bytes() / MEGABYTE),
            (("Descriptors", ""), footprint.descriptors as f64),
        ] {
            sheet.record(contender.name(), measure, value);
        }
        Ok(())
    })?;
    if answer == Answer::Accept {
        let window = baseline(bench)?;
        sheet.record("no checker", CORE_BUSY, 100.0 * window.busy);
        sheet.record("no checker", CORE_BY_STAT, 100.0 * window.busy_by_stat);
    }
    Ok(())
}

/// The core with no checker on it. This is reported, and subtracted from nothing.
fn baseline(bench: &Bench) -> Result<Window> {
    bench.show("the core with no checker");
    Window::measure(bench, None)
}
