//! The order in which hosts are asked for, when more are due than the rate allows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use super::HostId;
use crate::{Time, Vni};

/// A host's place in a [`FairQueue`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// Hosts that were added or lost together have the same.
    pub batch: Time,
    pub due: Time,
    pub host: HostId,
}

/// Round robin over tenants. Every other turn of a tenant goes to its newest batch, and the rest go
/// round all its batches. A batch is served in the order in which its hosts fell due.
#[derive(Default)]
pub(super) struct FairQueue {
    /// Only tenants that have a host waiting.
    tenants: BTreeMap<Vni, TenantQueue>,
    last_served: Option<Vni>,
}

#[derive(Default)]
struct TenantQueue {
    places: BTreeSet<Place>,
    newest_had_last_turn: bool,
    /// The batch that the round has reached.
    last_served: Time,
}

impl FairQueue {
    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }

    pub fn push(&mut self, vni: Vni, place: Place) {
        self.tenants.entry(vni).or_default().places.insert(place);
    }

    pub fn remove(&mut self, vni: Vni, place: Place) {
        if let Some(tenant) = self.tenants.get_mut(&vni) {
            tenant.places.remove(&place);
            if tenant.places.is_empty() {
                self.tenants.remove(&vni);
            }
        }
    }

    pub fn pop(&mut self) -> Option<HostId> {
        let after = self.last_served.map_or(Unbounded, Excluded);
        let later = self.tenants.range((after, Unbounded));
        let vni = *later.chain(&self.tenants).next()?.0;
        self.last_served = Some(vni);
        let place = self.tenants.get_mut(&vni)?.take_turn()?;
        self.remove(vni, place);
        Some(place.host)
    }
}

impl TenantQueue {
    fn take_turn(&mut self) -> Option<Place> {
        let start_of = |batch| Place {
            batch,
            due: Time::ZERO,
            host: HostId::from(0),
        };
        let mut batch = self.places.last()?.batch;
        self.newest_had_last_turn = !self.newest_had_last_turn;
        if !self.newest_had_last_turn {
            let older = self.places.range(..start_of(self.last_served)).next_back();
            batch = older.map_or(batch, |place| place.batch);
            self.last_served = batch;
        }
        self.places.range(start_of(batch)..).next().copied()
    }
}
