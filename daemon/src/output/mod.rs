//! Outputs: each applies the selection to one kind of load balancer.

pub mod nftables;

use std::sync::Arc;

use evpulse_engine::selection::Selection;

use crate::config::Config;

/// What every output should be doing now.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub config: Arc<Config>,
    /// One for each of `config.pools`, in the same order.
    pub pools: Vec<Selection>,
}

/// A load balancer that follows the selection. Each runs on a thread of its own, so it may block.
pub trait Output: Send {
    /// Brings the load balancer to `snapshot`, whatever it held before.
    ///
    /// It is called for each new snapshot and at least once a second, so that an output which was
    /// flushed, restarted or unreachable is repaired. When nothing differs it should cost little.
    fn reconcile(&mut self, snapshot: &Snapshot) -> anyhow::Result<()>;

    /// What the operator must put right before this output can carry traffic.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
