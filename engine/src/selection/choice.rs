//! What the frontends of one family serve, now and when results expire.

use super::Targets;
use crate::Time;

/// Lists are in the pool's order, and an empty one means reject. A list that has not changed keeps
/// its allocation, so comparing two is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// Serve these until `lease`, or until `overdue` says.
    pub serving: Targets,
    pub overdue: Option<Overdue>,
    /// When the results behind `serving` start to expire; `None` if it rests on no result.
    pub lease: Option<Time>,
    /// Serve these once `lease` has passed.
    pub fallback: Targets,
}

/// Some of the served members have a result or a wait that ends before the lease of the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overdue {
    /// When the first of them ends.
    pub until: Time,
    /// Serve these from then until the lease ends. There is at least one.
    pub remaining: Targets,
}

impl Choice {
    pub fn has_lapsed(&self, now: Time) -> bool {
        self.lease.is_some_and(|lease| lease <= now)
    }

    /// What to serve, for a load balancer that cannot keep the lease by itself.
    pub fn at(&self, now: Time) -> &Targets {
        match &self.overdue {
            _ if self.has_lapsed(now) => &self.fallback,
            Some(overdue) if overdue.until <= now => &overdue.remaining,
            _ => &self.serving,
        }
    }

    /// The times at which [`Self::at`] changes.
    pub(crate) fn ends(&self) -> impl Iterator<Item = Time> {
        let overdue = self.overdue.iter().map(|overdue| overdue.until);
        overdue.chain(self.lease)
    }
}
