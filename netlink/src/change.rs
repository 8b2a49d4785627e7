//! What the view tells its reader to look at again.

use std::collections::{HashSet, VecDeque};

use evpulse_engine::FabricChange;

/// Changes that the reader has yet to take, oldest first and each once.
#[derive(Default)]
pub(crate) struct Changes {
    order: VecDeque<FabricChange>,
    queued: HashSet<FabricChange>,
}

impl Changes {
    const BATCH: usize = 1024;

    pub fn push(&mut self, change: FabricChange) {
        if self.queued.insert(change) {
            self.order.push_back(change);
        }
    }

    pub fn cancel(&mut self, change: FabricChange) {
        if self.queued.remove(&change) {
            self.order.retain(|queued| *queued != change);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn take_batch(&mut self) -> Vec<FabricChange> {
        let count = self.order.len().min(Self::BATCH);
        let batch: Vec<FabricChange> = self.order.drain(..count).collect();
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
