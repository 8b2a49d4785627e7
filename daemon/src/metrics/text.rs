//! Writing metrics as OpenMetrics or as Prometheus's older text, which differ in little.

use std::fmt::{Display, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    OpenMetrics,
    Prometheus,
}

impl Format {
    /// The one for a client with this `Accept` header.
    pub fn accepted(accept: &str) -> Self {
        match accept.contains("application/openmetrics-text") {
            true => Self::OpenMetrics,
            false => Self::Prometheus,
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Prometheus => "text/plain; version=0.0.4; charset=utf-8",
        }
    }
}

pub type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

/// A family is begun, and then given its samples. Every name gets the prefix `evpulse_`.
pub struct Text {
    format: Format,
    text: String,
    /// What the samples of the current family are called.
    series: String,
}

impl Text {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            text: String::new(),
            series: String::new(),
        }
    }

    pub fn gauge(&mut self, name: &str, help: &str) -> &mut Self {
        self.begin(name, "", "gauge", help)
    }

    pub fn counter(&mut self, name: &str, help: &str) -> &mut Self {
        self.begin(name, "_total", "counter", help)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> &mut Self {
        self.begin(name, "", "histogram", help)
    }

    /// The samples of one histogram of the family. `counts` has one for each of `bounds`, and last
    /// how many were beyond them.
    pub fn buckets(&mut self, labels: Labels<'_>, bounds: &[f64], counts: &[u64], sum: f64) {
        let family = self.series.clone();
        self.series = format!("{family}_bucket");
        let bounds = bounds.iter().map(|bound| format!("{bound:?}"));
        let mut total = 0;
        for (bound, count) in bounds.chain(["+Inf".to_owned()]).zip(counts) {
            total += count;
            self.sample(&[labels, &[("le", &bound)]].concat(), total);
        }
        self.series = format!("{family}_sum");
        self.sample(labels, sum);
        self.series = format!("{family}_count");
        self.sample(labels, total);
        self.series = family;
    }

    fn begin(&mut self, name: &str, suffix: &str, kind: &str, help: &str) -> &mut Self {
        self.series = format!("evpulse_{name}{suffix}");
        let family = match self.format {
            Format::OpenMetrics => &self.series[..self.series.len() - suffix.len()],
            Format::Prometheus => &self.series,
        };
        let _ = writeln!(self.text, "# HELP {family} {help}\n# TYPE {family} {kind}");
        self
    }

    pub fn sample(&mut self, labels: Labels<'_>, value: impl Display) -> &mut Self {
        self.text.push_str(&self.series);
        for (index, (name, value)) in labels.iter().enumerate() {
            let opening = if index == 0 { '{' } else { ',' };
            let _ = write!(self.text, "{opening}{name}=\"");
            let _ = write!(Escaped(&mut self.text), "{value}");
            self.text.push('"');
        }
        let closing = if labels.is_empty() { "" } else { "}" };
        let _ = writeln!(self.text, "{closing} {value}");
        self
    }

    pub fn finish(mut self) -> String {
        if self.format == Format::OpenMetrics {
            self.text.push_str("# EOF\n");
        }
        self.text
    }
}

/// Keeps a label's value from ending the label or the line.
struct Escaped<'a>(&'a mut String);

impl Write for Escaped<'_> {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        for c in text.chars() {
            match c {
                '"' | '\\' => self.0.extend(['\\', c]),
                '\n' => self.0.push_str("\\n"),
                _ => self.0.push(c),
            }
        }
        Ok(())
    }
}
