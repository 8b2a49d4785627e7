//! The soak: evpulse under seeded faults, checked against a record of the lab's real state.
//!
//! docs/soak.md gives the method.

mod allowances;
mod backends;
mod bounds;
mod client;
mod connections;
mod daemon;
mod daemon_events;
mod faults;
mod history;
mod kernel_routes;
mod lab_state;
mod listeners;
mod reasons;
mod report;
mod resource_counts;
mod results;
mod runner;
mod stalls;
#[cfg(test)]
mod testing;
mod unit;
mod verdicts;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use self::resource_counts::ResourceCounts;
use self::runner::Runner;
use crate::bench::backends::MAX_BACKENDS;
use crate::{Lab, evpulse_binary};

#[derive(Args)]
pub struct Options {
    /// What decides the faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// No round of faults begins after this long
    #[arg(long, value_name = "S", default_value_t = 1800, value_parser = value_parser!(u64).range(1..=604_800))]
    seconds: u64,
    /// The number of backends, each with one monitor
    #[arg(long, value_name = "N", default_value_t = 4096)]
    #[arg(value_parser = value_parser!(u32).range(32..=i64::from(MAX_BACKENDS)))]
    backends: u32,
    /// The time from one fault to the next
    #[arg(long, value_name = "MS", default_value_t = 1500, value_parser = value_parser!(u64).range(100..=60_000))]
    pace: u64,
    /// Keys for evpulse's check. The bounds stay those of the defaults, so "fall = 50" must fail
    #[arg(long, value_name = "TOML", default_value = "")]
    check: String,
    /// Print each fault as it begins and ends
    #[arg(long)]
    verbose: bool,
}

/// Runs the soak and prints its report. Anything that docs/soak.md lists as a failure is an error.
pub fn run(options: &Options) -> Result<()> {
    let binary = evpulse_binary()?;
    let lab = Lab::frr()?.build()?;
    let mut runner = Runner::start(&lab, options)?;
    let mut samples = Vec::new();
    let started = Instant::now();
    let outcome = run_rounds(&mut runner, options, &mut samples);

    println!(
        "{} monitors, seed {}, {} faults in {:.0?}. Linux {}, {}.\n",
        options.backends,
        options.seed,
        runner.faults,
        started.elapsed(),
        rustix::system::uname().release().to_string_lossy(),
        binary.display(),
    );
    let trends = resource_counts::trends(&samples);
    print!("{}", report::markdown(&runner.results, &trends));
    outcome?;
    runner
        .results
        .ensure_passed(options.backends, started.elapsed())?;
    let grown = trends.iter().filter(|trend| trend.grew == Some(true));
    let grown: Vec<_> = grown.map(|trend| trend.name).collect();
    ensure!(grown.is_empty(), "these grew: {}", grown.join(", "));
    drop(runner);
    lab.close()
}

fn run_rounds(
    runner: &mut Runner<'_>,
    options: &Options,
    samples: &mut Vec<ResourceCounts>,
) -> Result<()> {
    let (started, length) = (Instant::now(), Duration::from_secs(options.seconds));
    let mut random = fastrand::Rng::with_seed(options.seed);
    samples.push(runner.rest()?);
    for round in 1.. {
        // Only a process that lives long can show a leak.
        let kills = round == 1 || started.elapsed() < length / 3;
        let pace = Duration::from_millis(options.pace);
        runner.run_round(&faults::schedule_round(
            &mut random,
            options.backends,
            pace,
            kills,
        ))?;
        let sample = runner.rest()?;
        let (elapsed, failures) = (started.elapsed(), runner.results.summary());
        eprintln!("round {round}, {elapsed:.0?}: {failures}; {sample}");
        for example in runner.results.take_examples() {
            eprintln!("  {example}");
        }
        samples.push(sample);
        if started.elapsed() >= length {
            break;
        }
    }
    Ok(())
}
