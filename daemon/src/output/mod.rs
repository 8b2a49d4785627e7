//! Outputs: each applies the selection to one kind of load balancer.

pub mod nftables;
mod publisher;
mod runner;

use std::sync::Arc;

use evpulse_engine::selection::Selection;

pub(crate) use self::publisher::Publisher;
use crate::config::Config;

/// One kind of load balancer.
struct Kind {
    name: &'static str,
    configured: fn(&Config) -> bool,
    make: fn() -> Box<dyn Output>,
}

const KINDS: &[Kind] = &[Kind {
    name: "nftables",
    configured: |config| config.outputs.nftables.is_some(),
    make: || Box::new(nftables::Nftables::new()),
}];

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

    /// Undoes what it wrote, because it is no longer configured.
    fn remove(&mut self) -> anyhow::Result<()>;

    /// What the operator must put right before this output can carry traffic.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
