//! What the outputs are told.

use std::sync::Arc;

use crate::selection::{Leases, MemberState, Selection};
use crate::{Backend, Family, Pool, PoolName, Tenant, Time};

/// All that an output needs to know of one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolState {
    pub pool: Arc<Pool>,
    /// `None` for [`Audience::Shared`], whose pools may be in tenants that this host lacks.
    pub tenant: Option<Arc<Tenant>>,
    pub selection: Selection,
}

impl PoolState {
    /// Each backend with its state, after the leases and waits that have ended by `now`.
    pub fn members(&self, now: Time) -> impl Iterator<Item = (&Backend, MemberState)> {
        let backends = self.pool.backends.iter().enumerate();
        backends.map(move |(index, backend)| {
            let choice = self.selection.of(Family::of(backend.address().ip()));
            (backend, self.selection.members.at(index, choice, now))
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PoolUpdate {
    /// The pool is new, or its definition or its selection has changed.
    Put(PoolState),
    /// Only its leases have moved.
    Renew(PoolName, Leases),
    Remove(PoolName),
}

impl PoolUpdate {
    pub fn name(&self) -> &PoolName {
        match self {
            Self::Put(state) => &state.pool.name,
            Self::Renew(name, _) | Self::Remove(name) => name,
        }
    }
}

/// Which outputs an update is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// Those that follow this host's selection. Without a fleet, that is all of them.
    Local,
    /// Those that serve more than this host, when a fleet decides for them.
    Shared,
}

/// Whether this host may write a shared output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriterRole {
    /// There is no fleet.
    Alone,
    /// Another host writes, or none may.
    Standby,
    /// Each election has a higher `term`. After `until`, another host may have won one.
    Writer { term: u64, until: Time },
}

impl WriterRole {
    /// The term in which this host may write at `now`, which is 0 without a fleet.
    pub fn term(self, now: Time) -> Option<u64> {
        match self {
            Self::Alone => Some(0),
            Self::Standby => None,
            Self::Writer { term, until } => (now < until).then_some(term),
        }
    }
}
