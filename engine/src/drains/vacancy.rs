//! What new connections get once a pool's last served backend is drained.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use crate::selection::Selection;
use crate::{Backend, Family, Pool, Time};

/// What a pool serves in a family in which it selects no backend like a drained one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vacancy {
    Refused,
    /// `when_empty` or `when_stale` serves this many.
    Unhealthy(usize),
    Backups(usize),
}

impl Vacancy {
    /// `None` while the pool selects another backend of the family that is no more of a backup.
    pub fn after(drained: &Backend, pool: &Pool, selection: &Selection, now: Time) -> Option<Self> {
        let choice = selection.of(Family::of(drained.address.ip()));
        let served: BTreeSet<SocketAddr> = choice.at(now).iter().map(|it| it.address).collect();
        let backends = pool.backends.iter().enumerate();
        let mut selected = backends
            .filter(|(_, it)| served.contains(&it.address))
            .filter(|&(index, _)| selection.members.at(index, choice, now).is_selected())
            .peekable();
        if served.is_empty() {
            Some(Self::Refused)
        } else if selected.peek().is_none() {
            Some(Self::Unhealthy(served.len()))
        } else {
            let only_backups = !drained.backup && selected.all(|(_, it)| it.backup);
            only_backups.then_some(Self::Backups(served.len()))
        }
    }
}

/// It goes on from "new connections".
impl fmt::Display for Vacancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused => write!(f, "are refused"),
            Self::Unhealthy(1) => write!(f, "go to a backend that is not known to be healthy"),
            Self::Unhealthy(count) => {
                write!(f, "go to {count} backends that are not known to be healthy")
            }
            Self::Backups(1) => write!(f, "go to its backup"),
            Self::Backups(count) => write!(f, "go to {count} of its backups"),
        }
    }
}
