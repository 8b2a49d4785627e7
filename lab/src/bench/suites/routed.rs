//! What a check through an L3VNI costs, beside a bridged check of the same backend.

use anyhow::{Context, Result};

use super::{EVPULSE, cost};
use crate::bench::Bench;
use crate::bench::backends::OPEN_PORT;
use crate::bench::checker::{Job, Reach};
use crate::bench::figures::Figures;
use crate::bench::trial::Trial;

pub fn beside_bridged(bench: &Bench, figures: &mut Figures) -> Result<()> {
    bench.each(EVPULSE, |kind| {
        let mut measure = |reach, name: &'static str| {
            let job = Job {
                reach,
                ..Job::new(bench.backends.targets(bench.options.backends, OPEN_PORT))
            };
            let trial = Trial::run(bench, kind, &job).and_then(Trial::without_false_results);
            let trial = trial.context(name)?;
            let label = format!("{}, {name}", kind.name());
            cost::record(figures, &label, &trial)?;
            anyhow::Ok((label, trial.micros_per_check()))
        };
        let (_, bridged) = measure(Reach::Bridged, "bridged")?;
        let (label, routed) = measure(Reach::Routed, "routed")?;
        figures.record(&label, ("Routed over bridged", "times"), routed / bridged);
        Ok(())
    })?;
    cost::baseline(bench, figures)
}
