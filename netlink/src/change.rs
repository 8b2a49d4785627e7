//! What the view tells its reader to look at again.

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;

use evpulse_engine::{Mac, Vni};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    /// Its devices, their addresses or its monitor port changed, or its rows are now read.
    /// Anything about this VNI may differ, with no further change to say so.
    Segment(Vni),
    Neighbour(Vni, IpAddr),
    /// Its rows changed, or the nexthop group that they name.
    Mac(Vni, Mac),
    /// The flood list or the set of known VTEPs changed.
    Vteps(Vni),
    /// An earlier answer of [`Kernel::route`](crate::Kernel::route) or `nics` may be out of date.
    Underlay,
    /// Events were dropped, and the view is suspect until `Resynced`.
    Lost,
    /// The view is true again. Look at everything.
    Resynced,
}

/// Changes that the reader has yet to take, oldest first and each once.
#[derive(Default)]
pub(crate) struct Changes {
    order: VecDeque<Change>,
    queued: HashSet<Change>,
}

impl Changes {
    const BATCH: usize = 1024;

    pub fn push(&mut self, change: Change) {
        if self.queued.insert(change) {
            self.order.push_back(change);
        }
    }

    pub fn cancel(&mut self, change: Change) {
        if self.queued.remove(&change) {
            self.order.retain(|queued| *queued != change);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn take_batch(&mut self) -> Vec<Change> {
        let count = self.order.len().min(Self::BATCH);
        let batch: Vec<Change> = self.order.drain(..count).collect();
        for change in &batch {
            self.queued.remove(change);
        }
        if self.is_empty() {
            self.order.shrink_to(Self::BATCH);
            self.queued.shrink_to(Self::BATCH);
        }
        batch
    }
}
