//! Which announced frontends the table has. A reload or a repair takes none away, unless it fails.

use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::vip::FrontendsInForce;
use evpulse_engine::{PoolName, Time};

use super::layout::Layout;
use super::table::Table;
use crate::in_force::InForce;
use crate::output::Desired;

/// A load that fails is tried again within a second, so this covers a few tries.
const REPAIR_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct TableInForce {
    in_force: InForce,
    /// Whether anything may have changed since the last update.
    is_stale: bool,
    failing_since: Option<Time>,
}

impl TableInForce {
    pub fn follow(&mut self, desired: Desired<'_>) {
        self.is_stale |= self.in_force.follow(desired);
    }

    pub fn note_placed(&mut self, pool: &PoolName) {
        self.is_stale |= self.in_force.announces(pool);
    }

    /// `is_failing` says that the table cannot be written.
    pub fn update(&mut self, table: &Table, layout: &Layout, is_failing: bool, now: Time) {
        self.failing_since = is_failing.then(|| self.failing_since.unwrap_or(now));
        let has_failed = (self.failing_since).is_some_and(|it| now.since(it) >= REPAIR_TIME);
        let is_settled = table.is_settled(layout);
        let is_due = match self.in_force.frontends() {
            // An earlier run's table serves meanwhile, so an answer now would withdraw its addresses.
            None => has_failed || table.is_written(),
            Some(_) => self.is_stale || !is_settled,
        };
        if !is_due {
            return;
        }
        self.is_stale = !is_settled;
        self.in_force.update(|pool, address, was| {
            let mut laid_out = layout.pool(pool).into_iter().flat_map(|it| &it.frontends);
            let frontend = laid_out.find(|it| it.address == address);
            frontend.is_some_and(|&it| table.serves(it) || (was && !has_failed))
        });
    }

    pub fn frontends(&self) -> Option<Arc<FrontendsInForce>> {
        self.in_force.frontends()
    }
}
