//! What a host must have to run a pool's checks.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{CheckType, Pool};

const LIST: &str = "list";
const TLS_SECTION: &str = "tls.";
const DATA_TYPES: [CheckType; 6] = [
    CheckType::Http,
    CheckType::Https,
    CheckType::Grpc,
    CheckType::Tls,
    CheckType::Expect,
    CheckType::Dns,
];

/// What a host has, or a pool needs, beyond the one `tcp`, `udp` or `icmp` check that every release
/// can run: a type of check, `list`, or `tls.NAME` for a section of the config file.
///
/// They are words, so that a host chooses the same observers as the others for a pool whose check
/// it does not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CheckFeatures(BTreeSet<String>);

impl CheckFeatures {
    /// Those of a host of this release that has these `[tls.NAME]` sections.
    pub fn of_host<'a>(tls_sections: impl IntoIterator<Item = &'a str>) -> Self {
        let types = DATA_TYPES.iter().map(|it| it.word()).chain([LIST]);
        let sections = tls_sections.into_iter().map(tls_section);
        Self(types.map(str::to_owned).chain(sections).collect())
    }

    pub fn needed_by(pool: &Pool) -> Self {
        let mut words = BTreeSet::from_iter((pool.checks.len() > 1).then(|| LIST.to_owned()));
        for check in pool.checks.iter().filter_map(|it| it.kind.data()) {
            words.insert(check.check_type().to_string());
            let section = check.tls.as_ref().and_then(|it| it.profile.as_deref());
            words.extend(section.map(tls_section));
        }
        Self(words)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn cover(&self, needed: &Self) -> bool {
        needed.0.is_subset(&self.0)
    }

    #[must_use]
    pub fn with(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    /// Those that only an upgrade gives a host.
    #[must_use]
    pub fn without_sections(&self) -> Self {
        let words = self.0.iter().filter(|it| !it.starts_with(TLS_SECTION));
        Self(words.cloned().collect())
    }
}

fn tls_section(name: &str) -> String {
    format!("{TLS_SECTION}{name}")
}

/// For a message: `https checks and the section [tls.internal]`.
impl fmt::Display for CheckFeatures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let phrases = self.0.iter().map(|word| match word.as_str() {
            LIST => "lists of checks".to_owned(),
            _ if word.starts_with(TLS_SECTION) => format!("the section [{word}]"),
            _ => format!("{word} checks"),
        });
        f.write_str(&crate::excerpt(&Vec::from_iter(phrases).join(" and ")))
    }
}
