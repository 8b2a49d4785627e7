//! The frontends of pools with `announce` that an output's load balancer has.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::vip::FrontendsInForce;
use evpulse_engine::{Pool, PoolName};

use crate::output::Desired;

#[derive(Default)]
pub struct InForce {
    announced: BTreeMap<PoolName, Arc<Pool>>,
    /// It is the same allocation until it changes.
    frontends: Option<Arc<FrontendsInForce>>,
}

impl InForce {
    /// Returns whether a pool with `announce` has a new definition, or is gone.
    pub fn follow(&mut self, desired: Desired<'_>) -> bool {
        let mut has_changed = false;
        for name in &desired.changes.changed {
            let pool = desired.pools.get(name).map(|it| &it.pool);
            has_changed |= match pool.filter(|it| it.announce) {
                Some(pool) => (self.announced.insert(name.clone(), pool.clone()))
                    .is_none_or(|old| !Arc::ptr_eq(&old, pool)),
                None => self.announced.remove(name).is_some(),
            };
        }
        has_changed
    }

    pub fn announces(&self, pool: &str) -> bool {
        self.announced.contains_key(pool)
    }

    /// Asks `is_in_force` of each frontend, and tells it whether it was.
    pub fn update(&mut self, is_in_force: impl Fn(&PoolName, SocketAddr, bool) -> bool) {
        let old = self.frontends.take();
        let all = (self.announced.iter())
            .flat_map(|(name, pool)| pool.frontends.iter().map(|&it| (name.clone(), it)));
        let was = |frontend: &_| old.as_ref().is_some_and(|it| it.contains(frontend));
        let new = FrontendsInForce::from_iter(all.filter(|it| is_in_force(&it.0, it.1, was(it))));
        self.frontends = old.filter(|old| **old == new).or_else(|| Some(new.into()));
    }

    /// `None` until the first update.
    pub fn frontends(&self) -> Option<Arc<FrontendsInForce>> {
        self.frontends.clone()
    }
}
