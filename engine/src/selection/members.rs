//! The state of each member of a pool, for a load balancer that is told of each.

use std::ops::Range;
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

/// Consecutive members that have the same wait, as all those of a new pool do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct WaitingRange {
    pub indexes: Range<u32>,
    pub wait: Wait,
}

impl WaitingRange {
    /// From the index and the wait of each member that has one, in ascending order.
    pub fn merged(waits: impl IntoIterator<Item = (u32, Wait)>) -> Vec<Self> {
        let mut ranges: Vec<Self> = Vec::new();
        for (index, wait) in waits {
            match ranges.last_mut() {
                Some(last) if (last.indexes.end, last.wait) == (index, wait) => {
                    last.indexes.end += 1
                }
                _ => ranges.push(Self {
                    indexes: index..index + 1,
                    wait,
                }),
            }
        }
        ranges
    }

    pub fn each(&self) -> impl Iterator<Item = (u32, Wait)> {
        self.indexes.clone().map(|index| (index, self.wait))
    }
}

/// One state for each of the pool's backends, in their order. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub(super) flags: Arc<[MemberFlags]>,
    /// Sorted by the member's index. A wait that has run out stays, so that it does not start again.
    pub(super) waits: Arc<[WaitingRange]>,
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
        let index = index as u32;
        let range = (self.waits).get(self.waits.partition_point(|it| it.indexes.end <= index))?;
        range.indexes.contains(&index).then_some(range.wait)
    }

    /// Members that have the same one may count once.
    pub(super) fn waits(&self) -> impl Iterator<Item = Wait> {
        self.waits.iter().map(|it| it.wait)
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
