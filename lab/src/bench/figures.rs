//! The figures of one suite, and their Markdown table.

use serde::{Deserialize, Serialize};

use super::checker::CheckerKind;

#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    /// The machine, the versions and the options.
    pub conditions: String,
    pub backends: u32,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub measure: String,
    pub unit: String,
    #[serde(alias = "subject")]
    pub label: String,
    pub median: f64,
    pub least: f64,
    pub most: f64,
    pub samples: Vec<f64>,
}

/// A name and a unit.
pub type Measure<'a> = (&'a str, &'a str);

impl Figures {
    /// Adds a sample. Rows of one measure stay together.
    pub fn record(&mut self, label: &str, (measure, unit): Measure<'_>, value: f64) {
        let same = |row: &Row| row.measure == measure && row.label == label;
        let old = self.rows.iter().position(same);
        let mut samples = old.map_or_else(Vec::new, |place| self.rows.remove(place).samples);
        let last = self.rows.iter().rposition(|row| row.measure == measure);
        let place = old.or(last.map(|last| last + 1));
        samples.push(value);
        let sorted = sorted(&samples);
        let count = sorted.len();
        let row = Row {
            measure: measure.into(),
            unit: unit.into(),
            label: label.into(),
            median: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            least: sorted[0],
            most: sorted[count - 1],
            samples,
        };
        self.rows.insert(place.unwrap_or(self.rows.len()), row);
    }

    pub fn row(&self, label: &str, (measure, _): Measure<'_>) -> Option<&Row> {
        (self.rows.iter()).find(|row| row.measure == measure && row.label == label)
    }

    /// How a row compares with HAProxy's for the same measure, where that says something.
    pub fn ratio(&self, row: &Row) -> Option<String> {
        let haproxy = self.row(CheckerKind::Haproxy.name(), (&row.measure, &row.unit))?;
        let ratio = row.median / haproxy.median;
        (ratio.is_normal() && (ratio - 1.0).abs() > 0.05).then(|| match ratio {
            ..1.0 => format!("{:.1}× less", ratio.recip()),
            _ => format!("{ratio:.1}× more"),
        })
    }

    /// Its columns are aligned, so that it serves on a terminal too.
    pub fn markdown(&self, title: &str) -> String {
        let mut table = vec![["Measure", "Of", "Median", "Range", "To HAProxy"].map(String::from)];
        table.extend(self.rows.iter().map(|row| {
            [
                row.measure.clone(),
                row.label.clone(),
                format!("{} {}", figure(row.median), row.unit),
                format!("{} to {}", figure(row.least), figure(row.most)),
                self.ratio(row).unwrap_or_default(),
            ]
        }));
        let widths: [usize; 5] = std::array::from_fn(|column| {
            let cells = table.iter().map(|row| row[column].chars().count());
            cells.max().unwrap_or(0)
        });
        let compares = self.rows.iter().any(|row| self.ratio(row).is_some());
        let columns = widths.len() - usize::from(!compares);
        table.insert(1, widths.map(|width| "-".repeat(width)));
        let mut text = format!("## {title}\n\n");
        for row in table {
            for (cell, width) in row.iter().zip(widths).take(columns) {
                text += &format!("| {cell:width$} ");
            }
            text += "|\n";
        }
        format!("{text}\n{}\n", self.conditions)
    }
}

/// The least of `values`, which must not be empty, that `rank` percent do not exceed.
pub fn percentile(values: &[f64], rank: usize) -> f64 {
    sorted(values)[(values.len() * rank).div_ceil(100) - 1]
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

/// Three significant digits or a whole number, with thousands set apart.
pub fn figure(value: f64) -> String {
    match value.abs() {
        _ if value.fract() == 0.0 || value.abs() >= 100.0 => {
            let mut digits = format!("{:.0}", value.abs());
            for place in (1..digits.len()).rev().skip(2).step_by(3) {
                digits.insert(place, ',');
            }
            format!("{}{digits}", if value < 0.0 { "-" } else { "" })
        }
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_99th_percentile_of_200_leaves_out_the_worst_two() {
        let values: Vec<_> = (1..=200).rev().map(f64::from).collect();
        let ranks = [50, 99, 100].map(|rank| percentile(&values, rank));
        assert_eq!(ranks, [100.0, 198.0, 200.0]);
    }

    #[test]
    fn a_row_gives_the_median_the_range_and_the_ratio_to_haproxy() {
        let mut figures = Figures::default();
        for (own, haproxy) in [(9.0, 1200.0), (5.0, 70.0), (6.0, 60.0), (8.0, 70.0)] {
            figures.record("evpulse port", ("CPU", "µs"), own);
            figures.record("HAProxy", ("CPU", "µs"), haproxy);
        }
        let table = figures.markdown("cpu");
        let rows = "| CPU     | evpulse port | 7 µs   | 5 to 9      | 10.0× less |\n\
                    | CPU     | HAProxy      | 70 µs  | 60 to 1,200 |            |\n";
        assert!(table.contains(rows), "{table}");
    }
}
