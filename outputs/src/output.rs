//! What every output does.

use std::sync::Arc;
use std::time::Duration;

use evpulse_config::HostSettings;
use evpulse_engine::output::WriterRole;
use evpulse_engine::vip::FrontendsInForce;
use evpulse_engine::{PoolOffer, Time};

use crate::pools::{Changes, Pools};
use crate::warning::Warning;

/// An output lists at most this many warnings of one kind.
pub(crate) const SHOWN_WARNINGS: usize = 10;

/// Reads the clock that leases are on.
pub type Clock = fn() -> Time;

/// Takes the pools that a load balancer defines for evpulse to check. It must not block.
pub type Importer = Arc<dyn Fn(Vec<PoolOffer>) + Send + Sync>;

/// What an output should be doing now.
#[derive(Clone, Copy)]
pub struct Desired<'a> {
    /// It is the same allocation until the settings change.
    pub host: &'a Arc<HostSettings>,
    pub pools: &'a Pools,
    /// What has happened to `pools` since the last call. It is not told again, even after an error.
    pub changes: &'a Changes,
    pub role: WriterRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The load balancer has every change.
    Done,
    /// It has refused some, as the warnings say, and has the rest.
    Incomplete,
    Working,
}

/// A load balancer that follows the selections. Each runs on a thread of its own.
pub trait Output: Send {
    /// Works on the changes, at a cost that follows from them and not from the number of pools.
    ///
    /// It is also called at least once a second, so that a load balancer which was flushed,
    /// restarted or unreachable is repaired.
    fn reconcile(&mut self, desired: Desired<'_>) -> anyhow::Result<Progress>;

    /// How soon it wants the next call, if it has work in hand.
    fn next_call(&self) -> Option<Duration> {
        None
    }

    /// Undoes what it wrote, because it is no longer configured.
    fn remove(&mut self) -> anyhow::Result<()>;

    /// The frontends of pools with `announce` that the load balancer has, as the same allocation until
    /// they change. `None` until it has tried to write them, and for an output that takes no connections.
    fn in_force(&self) -> Option<Arc<FrontendsInForce>> {
        None
    }

    /// What the operator must put right before this output can carry traffic.
    fn warnings(&self) -> Vec<Warning> {
        Vec::new()
    }
}
