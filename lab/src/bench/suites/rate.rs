//! The most checks a second that one core completes with no false result.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{ALL_CHECKERS, CORE_BUSY, CPU_PER_CHECK, RATE_ABOVE, TOP_RATE};
use crate::bench::Bench;
use crate::bench::backends::OPEN_PORT;
use crate::bench::checker::{CheckerKind, Job, most_monitors};
use crate::bench::figures::Figures;
use crate::bench::trial::Trial;

/// The shortest that leaves the timeout at its default.
const INTERVAL: Duration = Duration::from_millis(500);
const MAX_TRIALS: usize = 10;
/// What is left of a rate with false results, while no lower one is known to have none.
const BACK_OFF: f64 = 0.75;
/// The search ends when its bounds are within this factor.
const PRECISION: f64 = 1.15;
/// A checker that completes less than this share of its checks has reached its limit, if its core
/// is also this busy. HAProxy's interval runs from the end of a check, so it is always a little short.
const MIN_COMPLETED_SHARE: f64 = 0.95;
const SATURATED_BUSY_SHARE: f64 = 0.9;

pub fn highest(bench: &Bench, figures: &mut Figures) -> Result<()> {
    bench.each(ALL_CHECKERS, |kind| {
        let name = kind.name();
        let first = match figures.row(name, TOP_RATE) {
            Some(earlier) => earlier.most * PRECISION,
            None => first_rate_per_backend(kind) * f64::from(bench.options.backends),
        };
        let (best, limited) = search(bench, kind, first)?;
        if !limited {
            figures.record(name, RATE_ABOVE, best.rate);
        }
        figures.record(name, TOP_RATE, best.rate);
        figures.record(name, CORE_BUSY, 100.0 * best.window.busy);
        figures.record(name, CPU_PER_CHECK, best.micros_per_check());
        Ok(())
    })
}

/// Where the first search starts. Nearer to a checker's limit, it needs fewer trials.
fn first_rate_per_backend(kind: CheckerKind) -> f64 {
    match kind {
        CheckerKind::Haproxy => 4.0,
        CheckerKind::Port => 16.0,
        CheckerKind::Direct => 48.0,
    }
}

/// Adds monitors until the checker falls behind, and takes some away again if it errs. Gives
/// the best trial, and whether any met the limit.
fn search(bench: &Bench, kind: CheckerKind, mut asked: f64) -> Result<(Trial, bool)> {
    let mut limited = false;
    let mut best: Option<Trial> = None;
    let ceiling = f64::from(most_monitors(bench.options.backends)) / INTERVAL.as_secs_f64();
    let (mut good, mut bad) = (0.0, f64::INFINITY);
    for _ in 0..MAX_TRIALS {
        asked = asked.min(ceiling);
        let monitors = (asked * INTERVAL.as_secs_f64()).ceil() as u32;
        let job = Job {
            interval: INTERVAL,
            ..Job::new(bench.backends.targets(monitors, OPEN_PORT))
        };
        let mut trial = Trial::run(bench, kind, &job)?;
        // The backends' count decides this. In a short window evpulse's own can be several percent
        // too low, which would end the search below the limit.
        let behind = trial.rate < MIN_COMPLETED_SHARE * job.rate()
            && trial.window.busy > SATURATED_BUSY_SHARE;
        // A reply that evpulse lost on its own host completed no check, and was no false result.
        if kind != CheckerKind::Haproxy {
            trial.rate = trial.rate.min(trial.own_rate);
        }
        bench.note(&format!(
            "{}: asked for {:.0}/s, made {:.0}/s on {:.0}% of the core, {} false; {}",
            kind.name(),
            job.rate(),
            trial.rate,
            100.0 * trial.window.busy,
            trial.false_results,
            trial.drops,
        ));
        limited |= behind || trial.false_results > 0;
        if trial.false_results > 0 {
            bad = asked;
            asked = match best {
                Some(_) => f64::midpoint(good, bad),
                None => BACK_OFF * bad,
            };
        } else {
            good = asked;
            asked *= trial.window.busy.recip().clamp(1.25, 8.0);
            if asked >= bad {
                asked = f64::midpoint(good, bad);
            }
            best = best.filter(|best| best.rate > trial.rate).or(Some(trial));
            if behind || good >= ceiling {
                break;
            }
        }
        if bad < good * PRECISION {
            break;
        }
    }
    let best = best.context("there were false results at every rate")?;
    Ok((best, limited))
}
