//! The benchmark: evpulse and HAProxy in turn, on one fabric and the same backends.
//!
//! docs/performance.md gives the method.

pub(crate) mod backends;
mod bpf;
mod checker;
mod cores;
pub mod docs;
mod drops;
pub(crate) mod events;
mod evpulse;
mod fabric;
mod figures;
mod haproxy;
mod meter;
mod nftables;
mod plot;
mod process_cost;
mod results;
mod suites;
mod trial;

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::backends::{Backends, MAX_BACKENDS};
use self::checker::CheckerKind;
use self::cores::Cores;
use self::fabric::FabricKind;
use self::figures::{Figures, figure};
use self::meter::Meter;
use self::results::Results;
use self::suites::Suite;
use crate::{Lab, evpulse_binary, process};

/// The host that checks.
pub(crate) const CHECKER: u8 = 1;

#[derive(Args)]
pub struct Options {
    /// What to measure
    #[arg(value_name = "SUITE", default_value = "cpu")]
    suites: Vec<Suite>,
    /// Run every suite
    #[arg(long, conflicts_with = "suites")]
    all: bool,
    /// Run only these checkers
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<CheckerKind>,
    /// How often each measurement is made [default: 4, and 1 in the suites changes and limit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
    /// The length of each measurement. In the suite limit it is four times this
    #[arg(long, value_name = "S", default_value_t = 15, value_parser = value_parser!(u64).range(2..=3600))]
    seconds: u64,
    /// The number of backends, from which the suites' sizes follow
    #[arg(long, value_name = "N", default_value_t = 4096)]
    #[arg(value_parser = value_parser!(u32).range(16..=i64::from(MAX_BACKENDS)))]
    backends: u32,
    /// For the suite changes: the numbers of backends to compare. Beyond --backends they are further ports
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        default_value = "4096,40960,200000"
    )]
    #[arg(value_parser = value_parser!(u32).range(16..=500_000))]
    sizes: Vec<u32>,
    /// For the suite changes: how often each kind of change is made at each size
    #[arg(long, value_name = "N", default_value_t = 150, value_parser = value_parser!(u32).range(2..=10_000))]
    changes: u32,
    /// For the suite changes: how many pools are added one by one
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = value_parser!(u16).range(1..=20_000))]
    pools: u16,
    /// Moderate the checking host's receive interrupts, as a NIC's rx-usecs does
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    coalesce: u32,
    /// Where the results go. They replace earlier ones of the same suite
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    /// Save a perf profile of the checker's core after each measurement
    #[arg(long)]
    perf: bool,
}

impl Options {
    /// The suite `changes` repeats each change many times within one round, and `limit` has a long one.
    fn rounds(&self, suite: Suite) -> u32 {
        let default = match suite {
            Suite::Changes | Suite::Limit => 1,
            _ => 4,
        };
        self.rounds.unwrap_or(default)
    }

    fn window(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    /// The window in which a suite measures CPU.
    fn window_of(&self, suite: Suite) -> Duration {
        self.window() * if suite == Suite::Limit { 4 } else { 1 }
    }
}

/// The lab, with all that the suites share.
struct Bench {
    options: Options,
    cores: Cores,
    meter: Meter,
    backends: Backends,
    lab: Lab,
    progress: ProgressBar,
    /// The suite that is running.
    suite: Suite,
}

/// Runs the chosen suites. A suite that fails does not stop the others, but fails the whole.
pub fn run(options: Options) -> Result<()> {
    let mut suites = Suite::value_variants().to_vec();
    suites.retain(|suite| options.all || options.suites.contains(suite));
    let out = options.out.clone();
    make_folder(&out).with_context(|| format!("cannot make {}", out.display()))?;
    let mut results = Results::load(&out)?;
    // The cores are counted before the benchmark leaves one of them.
    let machine = describe_machine()?;
    let mut bench = Bench::build(options, &suites)?;

    let mut suites = suites.into_iter();
    // A suite that fails may leave anything behind in the lab, so none runs after it.
    let outcome = suites.try_for_each(|suite| {
        let mut figures = Figures {
            conditions: conditions(&bench.options, suite, &machine),
            backends: bench.options.backends,
            rows: Vec::new(),
        };
        let outcome = bench.run(suite, &mut figures);
        if !figures.rows.is_empty() {
            (bench.progress).suspend(|| println!("{}", figures.markdown(&suite.title())));
        }
        outcome.with_context(|| format!("the suite {} failed", suite.name()))?;
        if !figures.rows.is_empty() {
            results.0.insert(suite, figures);
            results.save(&out)?;
        }
        anyhow::Ok(())
    });
    bench.progress.finish_and_clear();
    let skipped: Vec<_> = suites.map(|suite| suite.name()).collect();
    if !skipped.is_empty() {
        bench.note(&format!("not run: {}", skipped.join(" ")));
    }
    outcome.and(bench.lab.close())?;
    println!("The results are in {}", out.display());
    Ok(())
}

impl Bench {
    fn build(options: Options, suites: &[Suite]) -> Result<Self> {
        let cores = Cores::divide()?;
        let style = "{bar:24} {elapsed:>4} {prefix:.bold} {wide_msg}";
        let rounds = suites.iter().map(|&suite| u64::from(options.rounds(suite)));
        let progress = ProgressBar::new(rounds.sum())
            .with_style(ProgressStyle::with_template(style)?)
            .with_message("building the fabric and its backends")
            .with_finish(ProgressFinish::AndClear);
        progress.enable_steady_tick(Duration::from_secs(1));
        let suite = suites[0];
        let (lab, backends) = suite.fabric().build(&cores, &options)?;
        Ok(Self {
            meter: Meter::start(cores.checker, &lab.dir())?,
            backends,
            options,
            cores,
            lab,
            progress,
            suite,
        })
    }

    fn run(&mut self, suite: Suite, figures: &mut Figures) -> Result<()> {
        if suite.fabric() != self.suite.fabric() {
            self.replace_fabric(suite.fabric())?;
        }
        self.suite = suite;
        self.backends
            .use_responder(&self.lab, suite.uses_responder())?;
        let rounds = self.options.rounds(suite);
        for round in 1..=rounds {
            (self.progress).set_prefix(format!("{} {round}/{rounds}", suite.name()));
            suite.round(self, figures)?;
            self.progress.inc(1);
        }
        Ok(())
    }

    fn replace_fabric(&mut self, kind: FabricKind) -> Result<()> {
        self.show("building another fabric and its backends");
        let (lab, backends) = kind.build(&self.cores, &self.options)?;
        self.backends = backends;
        std::mem::replace(&mut self.lab, lab).close()
    }

    /// Runs `work` for each of a suite's checkers that the user wants.
    fn each(
        &self,
        kinds: &[CheckerKind],
        mut work: impl FnMut(CheckerKind) -> Result<()>,
    ) -> Result<()> {
        let only = &self.options.only;
        let wanted = |kind: &&CheckerKind| only.is_empty() || only.contains(kind);
        kinds.iter().filter(wanted).try_for_each(|&kind| {
            self.show(kind.name());
            work(kind).context(kind.name())
        })
    }

    /// Prints a line that stays above the progress bar.
    fn note(&self, line: &str) {
        self.progress.suspend(|| eprintln!("{line}"));
    }

    fn show(&self, activity: &str) {
        self.progress.set_message(activity.to_owned());
    }
}

fn conditions(options: &Options, suite: Suite, machine: &str) -> String {
    let round = match suite {
        Suite::Failover => return format!("Rounds: {}. {machine}", options.rounds(suite)),
        Suite::Changes => format!("{} changes of each kind", options.changes),
        _ => format!("{} s", options.window_of(suite).as_secs()),
    };
    format!(
        "{} backends, {} × {round}, coalescing {} µs. {machine}",
        figure(options.backends.into()),
        options.rounds(suite),
        options.coalesce,
    )
}

fn describe_machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find(|line| line.starts_with("model name"));
    let model = model.and_then(|line| line.split_once(": "));
    let haproxy = process::run(Command::new("haproxy").arg("-v"), "")?;
    let binary = evpulse_binary()?;
    let build = binary.parent().and_then(Path::file_name);
    Ok(format!(
        "{} cores of {}, Linux {}, HAProxy {}, evpulse {}.",
        std::thread::available_parallelism()?,
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        rustix::system::uname().release().to_string_lossy(),
        haproxy.split(' ').nth(2).unwrap_or_default(),
        build.unwrap_or_default().display(),
    ))
}

/// Makes the folder for the results. After sudo it is the user's, who can then remove it.
fn make_folder(out: &Path) -> Result<()> {
    if !out.is_dir() {
        fs::create_dir_all(out)?;
        let id = |name| std::env::var(name).ok()?.parse().ok();
        chown(out, id("SUDO_UID"), id("SUDO_GID"))?;
    }
    Ok(())
}
