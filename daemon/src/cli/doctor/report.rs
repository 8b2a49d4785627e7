//! The doctor's findings, and how they are printed.

use std::io::{self, Write};

use serde::Serialize;

use crate::cli::columns::{BAD, FAINT, GOOD, STRONG, WARNING, printable};

pub const SEE_LOG: &str = "see the daemon's log: `journalctl -u evpulse`";

/// A host may have thousands of tenants. The text counts the rest of a check's like findings.
const SHOWN: usize = 8;

/// In the order of printing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Daemon,
    State,
    Kernel,
    Privileges,
    Devices,
    Source,
    Routing,
    Frr,
    Xdp,
    Queues,
    Conntrack,
    Firewall,
    Outputs,
    Vips,
    Backends,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Ok,
    /// It could not be looked at.
    Skipped,
    /// evpulse works, but less well than it could.
    Warning,
    Broken,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: Check,
    level: Level,
    message: String,
    remedy: Option<String>,
    /// What the remedy says to add to another program's config.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    lines: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    findings: Vec<Finding>,
}

impl Report {
    pub fn ok(&mut self, check: Check, message: impl ToString) {
        self.findings.push(Finding {
            check,
            level: Level::Ok,
            message: message.to_string(),
            remedy: None,
            lines: Vec::new(),
        });
    }

    pub fn add(&mut self, check: Check, level: Level, message: impl ToString, remedy: &str) {
        self.add_with_lines(check, level, message, remedy, Vec::new());
    }

    pub fn add_with_lines(
        &mut self,
        check: Check,
        level: Level,
        message: impl ToString,
        remedy: &str,
        lines: Vec<String>,
    ) {
        self.findings.push(Finding {
            check,
            level,
            message: message.to_string(),
            remedy: Some(remedy.to_owned()),
            lines,
        });
    }

    pub fn sort(&mut self) {
        self.findings.sort_by_key(|it| (it.check, it.level));
    }

    pub fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|it| it.level == level).count()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let alike = |a: &Finding, b: &Finding| (a.check, a.level) == (b.check, b.level);
        for group in self.findings.chunk_by(alike) {
            let style = match group[0].level {
                Level::Ok => GOOD,
                Level::Skipped => FAINT,
                Level::Warning => WARNING,
                Level::Broken => BAD,
            };
            let level = format!("{:?}", group[0].level).to_lowercase();
            let check = format!("{:?}", group[0].check).to_lowercase();
            let head = format!("{style}{level:9}{style:#}{check:12}");
            for finding in group.iter().take(SHOWN) {
                writeln!(out, "{head}{}", printable(finding.message.clone()))?;
                if let Some(remedy) = finding.remedy.clone().map(printable) {
                    writeln!(out, "{:21}{STRONG}remedy{STRONG:#}: {remedy}", "")?;
                }
                for line in finding.lines.iter().cloned().map(printable) {
                    writeln!(out, "{:23}{line}", "")?;
                }
            }
            if let more @ 1.. = group.len().saturating_sub(SHOWN) {
                writeln!(out, "{head}and {more} more, which --json lists")?;
            }
        }
        Ok(())
    }
}
