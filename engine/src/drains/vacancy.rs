//! What new connections get once a drain leaves a pool too few backends.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::DrainScope;
use crate::selection::Selection;
use crate::{Backend, Family, Pool, Reason, Time};

/// A family of a pool in which no backend like a drained one is selected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vacancy {
    /// What `min_healthy` comes to, if healthy backends are left and are too few.
    too_few_for: Option<usize>,
    pub(crate) fate: Fate,
    /// The addresses that this host cannot announce because of it.
    pub(crate) withdrawn: BTreeSet<IpAddr>,
    /// Whether the family has no frontend but at those.
    pub(crate) is_all_withdrawn: bool,
    /// Whether this host serves the fleet's verdict, and so shares the vacancy with all that do.
    pub(crate) follows_fleet: bool,
}

/// What becomes of new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Refused,
    /// `when_empty` or `when_stale` serves this many.
    Unhealthy(usize),
    Backups(usize),
    /// HAProxy serves this family in its place.
    Crossed(Family),
}

impl Vacancy {
    /// `None` while the pool selects another backend of the family that is no more of a backup.
    pub fn after(drained: &Backend, pool: &Pool, selection: &Selection, now: Time) -> Option<Self> {
        let family = Family::of(drained.address().ip());
        let choice = selection.of(family);
        let served: BTreeSet<SocketAddr> = choice.at(now).iter().map(|it| it.address).collect();
        let backends = pool.backends.iter().enumerate();
        let members = backends
            .filter(|(_, it)| Family::of(it.address().ip()) == family)
            .map(|(index, it)| (it, selection.members.at(index, choice, now)));
        let mut selected = (members.clone())
            .filter(|(it, member)| served.contains(&it.address()) && member.is_selected())
            .peekable();
        let fate = if served.is_empty() {
            Fate::Refused
        } else if selected.peek().is_none() {
            Fate::Unhealthy(served.len())
        } else if !drained.backup && selected.all(|it| it.0.backup) {
            Fate::Backups(served.len())
        } else {
            return None;
        };
        let mut left = members.filter(|(_, it)| !it.drained && !it.is_selected());
        let has_healthy = left.any(|(_, it)| matches!(it.reason, Reason::Ok | Reason::Unmonitored));
        Some(Self {
            too_few_for: Some(pool.healthy_needed(family)).filter(|&it| has_healthy && it > 1),
            fate,
            withdrawn: BTreeSet::new(),
            is_all_withdrawn: false,
            follows_fleet: false,
        })
    }

    /// `place` says whose selection it is, if not this host's.
    pub fn warning(
        &self,
        (pool, backend): (&str, SocketAddr),
        place: &str,
        scope: DrainScope,
    ) -> String {
        let family = Family::of(backend.ip());
        let lack = match self.too_few_for {
            Some(needed) => format!(
                "too few healthy {family} backends left{place} (min_healthy asks for {needed})"
            ),
            None => format!("no other {family} backend in service{place}"),
        };
        let option = match scope {
            DrainScope::Host => "",
            DrainScope::Fleet => " --fleet",
        };
        let effect = self.effect(scope);
        format!(
            "pool {pool} has {lack}, so {effect}; `evpulse undrain{option}` puts {backend} back"
        )
    }

    fn effect(&self, scope: DrainScope) -> String {
        let fate = match self.fate {
            Fate::Refused => "are refused".to_owned(),
            Fate::Unhealthy(1) => "go to a backend that is not known to be healthy".to_owned(),
            Fate::Unhealthy(count) => {
                format!("go to {count} backends that are not known to be healthy")
            }
            Fate::Backups(1) => "go to its backup".to_owned(),
            Fate::Backups(count) => format!("go to {count} of its backups"),
            Fate::Crossed(family) => format!("go to its {family} backends"),
        };
        if self.withdrawn.is_empty() {
            return format!("new connections {fate}");
        }
        let addresses = Vec::from_iter(self.withdrawn.iter().map(IpAddr::to_string)).join(" or ");
        let (who, which) = match scope {
            DrainScope::Fleet => ("no host can", ""),
            DrainScope::Host if self.follows_fleet => ("no host that follows the fleet can", ""),
            DrainScope::Host => ("this host cannot", " that came to it"),
        };
        let others = match self.is_all_withdrawn {
            true => String::new(),
            false => format!(", and new connections to the pool's other frontends {fate}"),
        };
        format!("{who} announce {addresses}, which ends established connections{which}{others}")
    }
}
