//! The tables of docs/performance.md: the main measures of each suite, and its conditions.

use anyhow::{Result, ensure};

use crate::bench::figures::{Figures, Measure, Row, figure};
use crate::bench::suites::{CORE_BUSY, CPU_PER_CHECK, MEMORY, RATE_ABOVE, Suite, TOP_RATE};

pub const WITHDRAWAL_TAIL: Measure<'_> = ("Withdrawn to out, 99th percentile of *", "ms");
const CHECKS_MADE: Measure<'_> = ("Checks at the backends", "/s");
const DESCRIPTORS: Measure<'_> = ("Descriptors", "");
const LATENESS: Measure<'_> = ("No probe later than", "ms");

/// A `*` in a measure's name stands for any text.
enum Table {
    /// A row for each measure, and a column for each checker or size.
    ByMeasure(&'static [Measure<'static>]),
    /// The other way round, for many labels or long ones.
    ByLabel(&'static [Measure<'static>]),
}

fn tables_of(suite: Suite) -> &'static [Table] {
    use Table::{ByLabel, ByMeasure};
    match suite {
        Suite::Cpu => &[ByMeasure(&[CPU_PER_CHECK, MEMORY])],
        Suite::Closed | Suite::Silent => &[ByMeasure(&[CPU_PER_CHECK])],
        Suite::Http | Suite::Https => &[
            ByMeasure(&[CPU_PER_CHECK, CHECKS_MADE, MEMORY]),
            ByMeasure(&[LATENESS]),
        ],
        Suite::Idle => &[ByMeasure(&[("Process time", "%"), CORE_BUSY])],
        Suite::Start => &[ByMeasure(&[("Start to all selected", "ms")])],
        Suite::Withdraw => &[ByMeasure(&[
            ("Withdrawn to out, median of *", "ms"),
            WITHDRAWAL_TAIL,
        ])],
        Suite::Death => &[ByMeasure(&[("Death to all * out", "ms")])],
        Suite::Rtt => &[ByMeasure(&[
            ("Excess, median", "µs"),
            ("Excess, 99th percentile", "µs"),
        ])],
        Suite::Rate => &[ByMeasure(&[TOP_RATE, RATE_ABOVE])],
        Suite::Scale => &[ByLabel(&[
            CPU_PER_CHECK,
            MEMORY,
            ("Memory for each further monitor", "B"),
            DESCRIPTORS,
        ])],
        Suite::Lateness => &[ByLabel(&[LATENESS])],
        Suite::Limit => &[ByMeasure(&[
            CPU_PER_CHECK,
            CHECKS_MADE,
            CORE_BUSY,
            MEMORY,
            DESCRIPTORS,
            ("Start to all checked", "s"),
        ])],
        Suite::Changes => &[
            ByMeasure(&[
                ("CPU for a verdict", "µs"),
                ("CPU for a drain", "µs"),
                ("CPU for a probe", "µs"),
                ("CPU for a new pool", "µs"),
                ("Withdrawn to out, idle, 99th percentile of *", "ms"),
                (
                    "Withdrawn to out, while checking, 99th percentile of *",
                    "ms",
                ),
                ("Rate of checks while checking", "/s"),
                ("Time from start to all in nftables", "s"),
                ("CPU from start to all in nftables", "s"),
                ("Of that, loading nftables", "s"),
            ]),
            ByMeasure(&[
                ("CPU to add them one by one", "s"),
                ("Written for that, *", "MB"),
            ]),
        ],
        Suite::Fleet => &[ByMeasure(&[
            ("Keys written while steady", "keys"),
            ("A tenth fail, to every verdict", "ms"),
            ("Keys written for that", "keys"),
            ("Transactions for that", "transactions"),
            ("Write rate over that time", "keys/s"),
            ("CPU to follow a key", "µs"),
            MEMORY,
        ])],
        Suite::Routes => &[ByMeasure(&[
            ("Changes made", "/s"),
            ("Further core time", "%"),
            ("Further memory", "MB"),
            ("Further memory at the peak", "MB"),
        ])],
        Suite::Failover => &[ByMeasure(&[
            ("Holder *: until all succeed again", "ms"),
            ("Holder killed, *: failed", "attempts"),
            ("Holder frozen, *: failed", "attempts"),
            ("Planned stop, *: lost while new", "attempts"),
        ])],
        Suite::Tenants => &[ByMeasure(&[MEMORY, ("Further memory", "MB"), DESCRIPTORS])],
        Suite::Routed => &[ByLabel(&[CPU_PER_CHECK, ("Routed over bridged", "times")])],
    }
}

pub fn render(suite: Suite, figures: &Figures) -> Result<String> {
    let mut text = String::from("\n\n");
    for table in tables_of(suite) {
        text += &(table.render(figures)? + "\n");
    }
    let (name, conditions) = (suite.name(), &figures.conditions);
    Ok(format!("{text}<sub>`{name}`: {conditions}</sub>\n\n"))
}

impl Table {
    fn render(&self, figures: &Figures) -> Result<String> {
        let (Self::ByMeasure(measures) | Self::ByLabel(measures)) = self;
        let mut rows = Vec::new();
        for &measure in *measures {
            let before = rows.len();
            rows.extend(figures.rows.iter().filter(|row| is_of(row, measure)));
            ensure!(
                rows.len() > before || measure == RATE_ABOVE,
                "it has no {:?}",
                measure.0
            );
        }
        let lines = distinct(rows.iter().map(|row| self.place(row).line));
        let columns = distinct(rows.iter().map(|row| self.place(row).column));
        let mut text = format!(
            "| | {} |\n|---|{}\n",
            columns.join(" | "),
            "---|".repeat(columns.len())
        );
        for line in lines {
            text += &format!("| {line} |");
            for &column in &columns {
                text += &match rows
                    .iter()
                    .find(|row| self.place(row) == Place { line, column })
                {
                    Some(row) => format!(" {} |", cell(figures, row)),
                    None => " |".into(),
                };
            }
            text += "\n";
        }
        Ok(text)
    }

    fn place<'a>(&self, row: &'a Row) -> Place<'a> {
        let (line, column) = match self {
            Self::ByMeasure(_) => (&row.measure, &row.label),
            Self::ByLabel(_) => (&row.label, &row.measure),
        };
        Place { line, column }
    }
}

/// The headings of a cell.
#[derive(PartialEq)]
struct Place<'a> {
    line: &'a str,
    column: &'a str,
}

pub fn is_of(row: &Row, (name, unit): Measure<'_>) -> bool {
    row.unit == unit
        && match name.split_once('*') {
            Some((start, end)) => row.measure.starts_with(start) && row.measure.ends_with(end),
            None => row.measure == name,
        }
}

/// A row's median, with its unit.
pub fn median(row: &Row) -> String {
    let space = if matches!(&*row.unit, "" | "%" | "/s") {
        ""
    } else {
        " "
    };
    format!("{}{space}{}", figure(row.median), row.unit)
}

fn cell(figures: &Figures, row: &Row) -> String {
    let mut cell = median(row);
    let (least, most) = (figure(row.least), figure(row.most));
    if least != most {
        cell += &format!(" ({least} to {most})");
    }
    if let Some(ratio) = figures.ratio(row) {
        cell += &format!(": {ratio}");
    }
    cell
}

/// In the order of their first appearance.
fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = Vec::new();
    for name in names {
        if !seen.contains(&name) {
            seen.push(name);
        }
    }
    seen
}
