//! The rows of the README's table, whose columns are port mode, direct mode and HAProxy.

use anyhow::{Context, Result};

use super::tables::{WITHDRAWAL_TAIL, is_of, median};
use crate::bench::checker::CheckerKind;
use crate::bench::figures::{Figures, Measure, Row, figure};
use crate::bench::suites::{ALL_CHECKERS, CPU_PER_CHECK, RATE_ABOVE, Suite, TOP_RATE};

pub struct Headline {
    pub suite: Suite,
    /// `{backends}` stands for their number.
    title: &'static str,
    measure: Measure<'static>,
    checkers: &'static [CheckerKind],
}

pub const ALL: [Headline; 5] = [
    Headline {
        suite: Suite::Cpu,
        title: "CPU per TCP check, with {backends} backends checked each second",
        measure: CPU_PER_CHECK,
        checkers: ALL_CHECKERS,
    },
    Headline {
        suite: Suite::Http,
        title: "CPU per HTTP check",
        measure: CPU_PER_CHECK,
        checkers: ALL_CHECKERS,
    },
    Headline {
        suite: Suite::Https,
        title: "CPU per HTTPS check",
        measure: CPU_PER_CHECK,
        checkers: ALL_CHECKERS,
    },
    Headline {
        suite: Suite::Rate,
        title: "Highest rate of TCP checks on one core",
        measure: TOP_RATE,
        checkers: ALL_CHECKERS,
    },
    Headline {
        suite: Suite::Withdraw,
        title: "A withdrawn backend is out of nftables, 99th percentile",
        measure: WITHDRAWAL_TAIL,
        checkers: &[CheckerKind::Port],
    },
];

impl Headline {
    /// The row's cells, without its outer bars.
    pub fn render(&self, figures: &Figures) -> Result<String> {
        let backends = figure(figures.backends.into());
        let mut cells = vec![self.title.replace("{backends}", &backends)];
        for kind in ALL_CHECKERS {
            cells.push(match self.checkers.contains(kind) {
                true => self.cell(figures, kind.name())?,
                false => String::new(),
            });
        }
        Ok(cells.join(" | "))
    }

    fn cell(&self, figures: &Figures, label: &str) -> Result<String> {
        let wanted = |row: &&Row| row.label == label && is_of(row, self.measure);
        let row = figures.rows.iter().find(wanted);
        let row = row.with_context(|| format!("it has no {:?} for {label}", self.measure.0))?;
        Ok(match figures.row(label, RATE_ABOVE) {
            Some(_) => format!("At least {}", median(row)),
            None => median(row),
        })
    }
}
