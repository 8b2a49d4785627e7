//! One checker, one job, one measured window.

use std::ops::Range;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::checker::{Answer, Checker, CheckerKind, Job, Reach};
use super::drops::Drops;
use super::evpulse::Evpulse;
use super::haproxy::HaproxyChecker;
use super::meter::{ResourceUse, process_time};
use crate::{process, wait_until};

/// Lets the core come to rest after it has been asked something.
const SETTLE_TIME: Duration = Duration::from_millis(200);

/// What happened in a window, for each second of it.
pub struct Window {
    /// The share of the time for which the checker's core was busy.
    pub busy: f64,
    /// The same by /proc/stat.
    pub busy_by_stat: f64,
    /// The share for which the checker's own threads ran.
    pub process: f64,
    pub syns: f64,
    pub answers: f64,
    /// Its two ends, by the clock that servers' logs use.
    pub span: Range<SystemTime>,
}

impl Window {
    /// Looks at nothing between its two ends, and at nothing that runs on the checker's core.
    pub fn measure(bench: &Bench, pid: Option<u32>) -> Result<Self> {
        let read = || {
            let counts = bench.backends.counts()?;
            let process = pid.map(process_time).transpose()?.unwrap_or_default();
            let times = [bench.meter.busy()?, bench.meter.rest()?, process];
            let [busy, rest, process] = times.map(|time| time.as_secs_f64());
            let totals = [
                busy,
                rest,
                process,
                counts.syns as f64,
                counts.answers as f64,
            ];
            anyhow::Ok((Instant::now(), totals))
        };
        sleep(SETTLE_TIME);
        let (start, before) = read()?;
        let began = SystemTime::now();
        sleep(bench.options.window_of(bench.suite));
        let span = began..SystemTime::now();
        let (end, after) = read()?;
        let [busy, rest, process, syns, answers] =
            std::array::from_fn(|i| (after[i] - before[i]).max(0.0) / (end - start).as_secs_f64());
        Ok(Self {
            busy,
            busy_by_stat: (1.0 - rest).max(0.0),
            process,
            syns,
            answers,
            span,
        })
    }
}

pub struct Trial {
    pub window: Window,
    /// Checks a second, as the backends saw them completed.
    pub rate: f64,
    /// The same by the checker's own count, over a slightly longer time.
    pub own_rate: f64,
    pub resources: ResourceUse,
    pub false_results: u64,
    /// What the lab lost meanwhile, which may be the cause of false results.
    pub drops: Drops,
}

impl Trial {
    pub fn run(bench: &Bench, kind: CheckerKind, job: &Job) -> Result<Self> {
        let size = job.targets.len();
        bench.show(&format!("{}, {size} monitors", kind.name()));
        let checker = start_checker(kind, bench, job)?;
        let name = match job.reach {
            Reach::Bridged => format!("{kind:?}-{size}"),
            Reach::Routed => format!("{kind:?}-{size}-l3vni"),
        };
        Self::of(bench, checker, job, &name)
    }

    /// Measures a checker that has just been started on `job`, and stops it.
    pub fn of(bench: &Bench, mut checker: Box<dyn Checker>, job: &Job, name: &str) -> Result<Self> {
        let earlier_drops = Drops::read(bench)?;
        warm_up(&*checker, job)?;
        checker.warmed_up(job)?;
        let pid = checker.pid()?;
        let (start, before) = (Instant::now(), checker.checks()?);
        let window = Window::measure(bench, Some(pid))?;
        let (span, after) = (start.elapsed(), checker.checks()?);
        // The whole status takes memory of its own, so it comes last.
        let resources = ResourceUse::of(pid)?;
        if bench.options.perf {
            profile(bench, name)?;
        }
        let false_results = checker.false_results(job)?;
        let drops = Drops::read(bench)?.since(earlier_drops);
        checker.stop()?;
        Ok(Self {
            rate: match job.answer {
                Answer::Ignore => window.syns,
                _ => window.answers.min(window.syns),
            },
            own_rate: after.saturating_sub(before) as f64 / span.as_secs_f64(),
            window,
            resources,
            false_results,
            drops,
        })
    }

    /// Refuses a trial in which the checker got any result wrong.
    pub fn without_false_results(self) -> Result<Self> {
        let (false_results, drops) = (self.false_results, self.drops);
        ensure!(false_results == 0, "{false_results} false results; {drops}");
        Ok(self)
    }

    pub fn micros_per_check(&self) -> f64 {
        1e6 * self.window.busy / self.rate
    }
}

/// Waits until every target has been checked often enough to have its verdict.
pub fn warm_up(checker: &dyn Checker, job: &Job) -> Result<()> {
    let rounds = match job.answer {
        Answer::Accept => 2,
        _ => 4,
    };
    wait_until("the first rounds of checks", job.wait_timeout(), || {
        sleep(SETTLE_TIME);
        Ok(checker.checks()? >= rounds * job.targets.len() as u64)
    })
}

/// Profiles the checker's core in a window of its own, since sampling costs time.
fn profile(bench: &Bench, name: &str) -> Result<()> {
    let name = format!("{}-{name}.perf", bench.suite.name()).to_lowercase();
    let file = bench.options.out.join(name);
    let mut perf = Command::new("perf");
    perf.args(["record", "-g", "-F", "4999", "-C"])
        .arg(bench.cores.checker.to_string())
        .arg("-o")
        .arg(file)
        .args(["sleep", &bench.options.seconds.min(5).to_string()]);
    process::run(&mut perf, "").context("--perf needs the package linux-perf")?;
    Ok(())
}

/// Starts a checker on its core.
fn start_checker(kind: CheckerKind, bench: &Bench, job: &Job) -> Result<Box<dyn Checker>> {
    Ok(match kind {
        CheckerKind::Haproxy => Box::new(HaproxyChecker::start(bench, job)?),
        _ => Box::new(Evpulse::start(bench, &Evpulse::config(kind, job))?),
    })
}
