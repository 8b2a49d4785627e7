//! What a host must have to run a pool's checks and follow its settings.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Balance, CheckType, MinHealthy, Pool};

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

/// Whether a pool has a setting at other than its default.
type UsesSetting = fn(&Pool) -> bool;

/// The keys that the release ce8c78c cannot read.
const SETTINGS: [(&str, UsesSetting); 4] = [
    ("announce", |pool| pool.announce),
    ("backup", |pool| pool.backends.iter().any(|it| it.backup)),
    ("balance", |pool| pool.balance != Balance::default()),
    ("min_healthy", |pool| {
        pool.min_healthy != MinHealthy::default()
    }),
];

/// What a host has, or a pool needs, beyond the one `tcp`, `udp` or `icmp` check that every release
/// can run: a type of check, `list`, the key of a newer setting, or `tls.NAME` for a section of the
/// config file.
///
/// They are words, so that a host chooses the same observers as the others for a pool whose check
/// it does not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CheckFeatures(BTreeSet<String>);

impl CheckFeatures {
    /// Those of a host of this release that has these `[tls.NAME]` sections.
    pub fn of_host<'a>(tls_sections: impl IntoIterator<Item = &'a str>) -> Self {
        let types = DATA_TYPES.iter().map(|it| it.word()).chain([LIST]);
        let types = types.chain(SETTINGS.map(|it| it.0));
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
        let used = SETTINGS.iter().filter(|(_, is_used)| is_used(pool));
        words.extend(used.map(|(key, _)| (*key).to_owned()));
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
            _ if SETTINGS.iter().any(|it| it.0 == word) => format!("the setting `{word}`"),
            _ => format!("{word} checks"),
        });
        f.write_str(&crate::excerpt(&Vec::from_iter(phrases).join(" and ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_newer_setting_is_needed_only_by_a_pool_that_uses_it() {
        let plain = Pool::new(
            "web".into(),
            "blue".into(),
            ["198.18.0.1:80".parse().unwrap()],
        );
        assert!(CheckFeatures::needed_by(&plain).is_empty());
        let mut pools = [(); 4].map(|()| plain.clone());
        pools[0].announce = true;
        pools[1].backends[0].backup = true;
        pools[2].balance = Balance::SourceIp;
        pools[3].min_healthy = MinHealthy::Percent(50);
        for (pool, key) in pools
            .iter()
            .zip(["announce", "backup", "balance", "min_healthy"])
        {
            let needs = CheckFeatures::needed_by(pool);
            assert_eq!(needs.to_string(), format!("the setting `{key}`"));
            assert!(CheckFeatures::of_host([]).cover(&needs));
            assert!(!CheckFeatures::default().cover(&needs));
        }
    }
}
