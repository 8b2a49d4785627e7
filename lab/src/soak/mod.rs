//! The soak: evpulse under seeded faults, judged against a record of the truth.
//!
//! docs/soak.md gives the method.

mod census;
mod claims;
mod faults;
mod herd;
mod referee;
mod report;
mod rows;
mod stage;
mod stalls;
mod subject;
mod truth;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use self::census::Census;
use self::stage::Stage;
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

/// Runs the soak and prints its report. A false result or growth is an error.
pub fn run(options: &Options) -> Result<()> {
    let binary = evpulse_binary()?;
    let lab = Lab::frr()?.build()?;
    let mut stage = Stage::set(&lab, options)?;
    let mut censuses = Vec::new();
    let started = Instant::now();
    let outcome = play(&mut stage, options, &mut censuses);

    println!(
        "{} monitors, seed {}, {} faults in {:.0?}. Linux {}, {}.\n",
        options.backends,
        options.seed,
        stage.faults,
        started.elapsed(),
        rustix::system::uname().release().to_string_lossy(),
        binary.display(),
    );
    let (score, trends) = (stage.referee.score(), census::trends(&censuses));
    print!("{}", report::markdown(score, &trends));
    outcome?;
    let (ups, downs) = (score.false_ups, score.false_downs);
    ensure!(ups + downs == 0, "{ups} false ups and {downs} false downs");
    let grown = trends.iter().filter(|trend| trend.grew == Some(true));
    let grown: Vec<_> = grown.map(|trend| trend.name).collect();
    ensure!(grown.is_empty(), "these grew: {}", grown.join(", "));
    drop(stage);
    lab.close()
}

fn play(stage: &mut Stage<'_>, options: &Options, censuses: &mut Vec<Census>) -> Result<()> {
    let (started, length) = (Instant::now(), Duration::from_secs(options.seconds));
    let mut random = fastrand::Rng::with_seed(options.seed);
    censuses.push(stage.rest()?);
    for round in 1.. {
        // Only a process that lives long can show a leak.
        let kills = round == 1 || started.elapsed() < length / 3;
        let pace = Duration::from_millis(options.pace);
        stage.play(&faults::deal(&mut random, options.backends, pace, kills))?;
        let census = stage.rest()?;
        let score = stage.referee.score();
        eprintln!(
            "round {round}, {:.0?}: {} false ups, {} false downs; {census}",
            started.elapsed(),
            score.false_ups,
            score.false_downs
        );
        for example in stage.referee.examples.drain(..) {
            eprintln!("  {example}");
        }
        censuses.push(census);
        if started.elapsed() >= length {
            break;
        }
    }
    Ok(())
}
