//! Checks whose defaults come from somewhere else, as those of an OVN load balancer do.

use std::collections::BTreeSet;
use std::time::Duration;

use evpulse_engine::{Check, CheckKind, CheckType, Protocol};

use super::{read_list, tls_section};
use crate::document::Document;
use crate::error::{ConfigErrors, Problems};
use crate::table::Reader;
use crate::tls;

/// What a check has for each key that it leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inherited {
    /// What the backends speak.
    pub protocol: Protocol,
    pub check_type: CheckType,
    pub interval: Duration,
    /// This and `retry` are cut to the interval that the check ends up with.
    pub timeout: Duration,
    pub retry: Duration,
    pub rise: u8,
    pub fall: u8,
    pub echo: bool,
}

impl Inherited {
    /// The check that has no key of its own.
    pub fn check(&self) -> Check {
        self.check_at(self.check_type.into(), self.interval)
    }

    pub(super) fn check_at(&self, kind: CheckKind, interval: Duration) -> Check {
        let timeout = self.timeout.min(interval);
        Check {
            kind: match kind {
                CheckKind::Udp { .. } => CheckKind::Udp { echo: self.echo },
                other => other,
            },
            port: None,
            interval,
            timeout,
            retry: self.retry.min(interval),
            rise: self.rise,
            fall: self.fall,
            max_age: Check::default_max_age(interval, timeout),
        }
    }

    /// Reads one check or a list of them from JSON. There are none for `type = "none"`.
    pub fn read(
        &self,
        json: &str,
        tls_sections: &BTreeSet<String>,
    ) -> Result<Vec<Check>, ConfigErrors> {
        // The name's ending has the text read as JSON, also where it starts with a bracket.
        let document = Document::new("check.json", json.into())?;
        let problems = Problems::default();
        let reader = Reader::new(&document, &problems);
        let checks = document.parse(&problems, |top| {
            Some(read_list(&reader, top, Some(self.protocol), Some(self)).0)
        });
        for check in checks.iter().flatten() {
            if let Some(name) = tls_section(&check.value).filter(|it| !tls_sections.contains(*it)) {
                reader.report(check.span, tls::no_section(name, tls_sections.iter()));
            }
        }
        problems.finish(checks.map(|list| list.into_iter().map(|it| it.value).collect()))
    }
}
