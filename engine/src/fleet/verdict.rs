//! What the fleet has decided of one pool.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::record::PoolRecord;
use crate::drains::DrainHolder;
use crate::selection::{Selection, Serving};
use crate::{Drained, PoolStatus, Reason, State};

#[derive(Debug, PartialEq)]
pub struct PoolVerdict {
    pub record: Arc<PoolRecord>,
    pub observers: Vec<Observer>,
    /// One for each backend; `None` is no quorum.
    pub reasons: Vec<Option<Reason>>,
    pub selection: Selection,
    pub drains: BTreeMap<DrainHolder, Drained>,
    /// This host is to check the pool and vote.
    pub assigned_here: bool,
}

impl PoolVerdict {
    pub fn drain_holders(&self, backend: SocketAddr) -> impl Iterator<Item = &DrainHolder> {
        let drains = self.drains.iter();
        drains.filter_map(move |(holder, drained)| drained.contains(&backend).then_some(holder))
    }

    /// Whether it has as many observers as it asks for.
    pub fn is_fully_observed(&self) -> bool {
        self.observers.len() == usize::from(self.record.observers)
    }

    /// Whether some backend has had no verdict yet.
    pub fn is_pending(&self) -> bool {
        (self.selection.members.iter()).any(|member| member.reason == Reason::Pending)
    }

    /// Whether one observer calls the backend at `index` up, and another down.
    pub fn is_disputed(&self, index: usize) -> bool {
        let votes = || self.observers.iter().filter_map(|it| it.vote(index));
        let says = |state| votes().any(|vote| vote.state() == state);
        says(State::Up) && says(State::Down)
    }

    pub fn status(&self) -> PoolStatus {
        let reasons = self.reasons.iter();
        let reasons = reasons.filter(|&&reason| reason != Some(Reason::Disabled));
        PoolStatus::of(reasons.map(|reason| reason.map_or(State::Unknown, Reason::state)))
    }

    pub fn serving(&self) -> Serving {
        let (members, pool) = (|| self.selection.members.iter(), &self.record.pool);
        let is_decided = |reason: Reason| {
            reason.state() != State::Unknown
                || matches!(reason, Reason::Disabled | Reason::Unmonitored)
        };
        if members().any(|member| member.is_selected()) {
            Serving::Healthy
        } else if members().all(|it| it.drained || is_decided(it.reason)) {
            Serving::Policy(pool.when_empty)
        } else {
            Serving::Policy(pool.when_stale)
        }
    }
}

/// A host whose votes on a pool count.
#[derive(Debug, PartialEq)]
pub struct Observer {
    pub host: Arc<str>,
    /// `None` until it has voted under this definition.
    pub votes: Option<Vec<Reason>>,
}

impl Observer {
    pub fn vote(&self, index: usize) -> Option<Reason> {
        self.votes.as_ref()?.get(index).copied()
    }
}
