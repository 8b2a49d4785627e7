//! The state of each member of a pool, for a load balancer that is told of each.

use std::sync::Arc;

use super::choice::Choice;
use super::wait::Wait;
use crate::{Reason, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberState {
    pub reason: Reason,
    pub drained: bool,
    pub service: Service,
}

/// Whether a member is in service on its own merits. `when_empty` and `when_stale` may serve others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Selected,
    Awaiting(Wait),
    /// It is out, because its wait has ended without a verdict.
    WaitEnded(Wait),
    /// The member's `reason` or its drain says why. If neither does, it is a backup that is not
    /// needed, or fewer than `min_healthy` are healthy.
    Out,
}

impl MemberState {
    pub fn is_selected(self) -> bool {
        match self.service {
            Service::Selected => true,
            Service::Awaiting(wait) => wait.selected,
            Service::WaitEnded(_) | Service::Out => false,
        }
    }

    /// What is left of it when its result has expired.
    fn expired(self) -> Self {
        match self.reason {
            Reason::Unmonitored | Reason::Disabled => self,
            _ => Self {
                reason: Reason::Stale,
                service: Service::Out,
                ..self
            },
        }
    }
}

/// A member's state without its wait, which few members have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct MemberFlags {
    pub reason: Reason,
    pub is_doubted: bool,
    pub drained: bool,
    pub selected: bool,
    /// It is not among [`super::Overdue::remaining`].
    pub overdue: bool,
}

/// One state for each of the pool's backends, in their order. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub(super) flags: Arc<[MemberFlags]>,
    /// Sorted by the member's index. A wait that has run out stays, so that it does not start again.
    pub(super) waits: Arc<[(u32, Wait)]>,
}

impl Members {
    /// The state as it was when the selection was made.
    pub fn get(&self, index: usize) -> MemberState {
        let flags = self.flags[index];
        let service = match self.wait(index) {
            Some(wait) => Service::Awaiting(wait),
            None if flags.selected => Service::Selected,
            None => Service::Out,
        };
        MemberState {
            reason: flags.reason,
            drained: flags.drained,
            service,
        }
    }

    /// See [`super::MemberResult::is_doubted`].
    pub fn is_doubted(&self, index: usize) -> bool {
        self.flags[index].is_doubted
    }

    pub fn iter(&self) -> impl Iterator<Item = MemberState> + Clone {
        (0..self.flags.len()).map(|index| self.get(index))
    }

    /// The state at `now` of a member whose family has `choice`.
    pub(crate) fn at(&self, index: usize, choice: &Choice, now: Time) -> MemberState {
        let state = self.get(index);
        let overdue = choice
            .overdue
            .as_ref()
            .filter(|_| self.flags[index].overdue);
        match state.service {
            _ if choice.has_lapsed(now) => state.expired(),
            _ if overdue.is_some_and(|overdue| overdue.until <= now) => state.expired(),
            Service::Awaiting(wait) if wait.until <= now => MemberState {
                service: Service::WaitEnded(wait),
                ..state
            },
            _ => state,
        }
    }

    pub(super) fn wait(&self, index: usize) -> Option<Wait> {
        let found = self.waits.binary_search_by_key(&(index as u32), |it| it.0);
        found.ok().map(|found| self.waits[found].1)
    }

    pub(super) fn waits(&self) -> impl Iterator<Item = Wait> {
        self.waits.iter().map(|it| it.1)
    }

    /// The same members when all their results have expired.
    pub(super) fn expired(&self) -> Self {
        let flags = self
            .iter()
            .map(MemberState::expired)
            .map(|state| MemberFlags {
                reason: state.reason,
                is_doubted: false,
                drained: state.drained,
                selected: state.is_selected(),
                overdue: false,
            });
        Self {
            flags: flags.collect(),
            waits: Arc::default(),
        }
    }
}
