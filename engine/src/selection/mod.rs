//! Which backends of a pool take new connections, and until when.
//!
//! A [`Selector`] turns the results of a pool's members into a [`Selection`]. The health table has
//! one for each pool that this host checks, and the fleet one for each pool whose votes it counts.

pub mod buckets;
mod candidate;
mod choice;
mod family;
mod headcount;
mod members;
mod saved;
mod selector;
mod targets;
#[cfg(test)]
mod tests;
mod wait;

use std::collections::BTreeSet;
use std::net::SocketAddr;

pub use self::choice::{Choice, Overdue};
pub use self::family::Serving;
pub use self::members::{MemberState, Members, Service};
pub use self::saved::{PoolHandover, SavedSelection};
pub use self::selector::{MemberResult, SelectionChange, Selector, Timing};
pub use self::targets::{Target, Targets};
pub use self::wait::{Wait, WaitCause};
use crate::{Family, Time};

/// A pool's selection. A frontend uses the backends of its own family, so each is chosen apart.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    pub v4: Choice,
    pub v6: Choice,
    pub members: Members,
}

/// The [`Choice::lease`] of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leases {
    pub v4: Option<Time>,
    pub v6: Option<Time>,
}

impl Leases {
    pub fn earliest(self) -> Option<Time> {
        self.v4.into_iter().chain(self.v6).min()
    }
}

impl Selection {
    pub fn of(&self, family: Family) -> &Choice {
        match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        }
    }

    pub fn leases(&self) -> Leases {
        Leases {
            v4: self.v4.lease,
            v6: self.v6.lease,
        }
    }

    pub fn renew(&mut self, leases: Leases) {
        (self.v4.lease, self.v6.lease) = (leases.v4, leases.v6);
    }

    /// The backends of both families that take new connections at `now`, by policy or by health.
    pub fn served(&self, now: Time) -> BTreeSet<SocketAddr> {
        let targets = [&self.v4, &self.v6].map(|choice| choice.at(now).iter());
        targets.into_iter().flatten().map(|it| it.address).collect()
    }

    pub(crate) fn awaits_verdict(&self, now: Time) -> bool {
        self.members.waits().any(|wait| wait.until > now)
    }

    /// When a lease or a wait next ends after `now`.
    pub fn next_change(&self, now: Time) -> Option<Time> {
        let choices = [&self.v4, &self.v6].into_iter();
        let ends = choices.flat_map(Choice::ends);
        let ends = ends.chain(self.members.waits().map(|wait| wait.until));
        ends.filter(|&end| end > now).min()
    }
}
