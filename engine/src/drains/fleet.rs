//! This host's copy of the drains that hold on every host of its fleet. It is stored, so that a host
//! that starts while etcd is down serves none of those backends.

use std::sync::Arc;

use super::DrainsByPool;
use crate::PoolName;
use crate::fleet::FleetStatus;

#[derive(Default)]
pub(crate) struct FleetDrains {
    /// It is the same allocation until they change.
    in_force: Arc<DrainsByPool>,
    /// Those of them that are from an earlier run or session, and that etcd has not shown since.
    unconfirmed: DrainsByPool,
    reported: Arc<DrainsByPool>,
}

impl FleetDrains {
    pub fn in_force(&self) -> &Arc<DrainsByPool> {
        &self.in_force
    }

    /// These stand until the fleet has been read.
    pub fn inherit(&mut self, drains: Arc<DrainsByPool>) {
        self.unconfirmed = DrainsByPool::clone(&drains);
        (self.in_force, self.reported) = (drains, Arc::default());
    }

    /// Gives the pools whose drains have changed.
    pub fn follow(&mut self, status: &FleetStatus) -> Vec<PoolName> {
        let unconfirmed_before = self.unconfirmed.len();
        // Until the fleet has settled, another host may yet give etcd back a drain that it lost.
        (self.unconfirmed).retain(|pool, _| !status.settled && !status.drains.contains_key(pool));
        let reported_before = std::mem::replace(&mut self.reported, status.drains.clone());
        if Arc::ptr_eq(&reported_before, &self.reported)
            && unconfirmed_before == self.unconfirmed.len()
        {
            return Vec::new();
        }
        let mut new = self.unconfirmed.clone();
        new.extend(DrainsByPool::clone(&self.reported));
        let old = &self.in_force;
        let ended = old.keys().filter(|pool| !new.contains_key(*pool));
        let put = new.keys().filter(|pool| old.get(*pool) != new.get(*pool));
        let changed: Vec<_> = ended.chain(put).cloned().collect();
        if !changed.is_empty() {
            self.in_force = Arc::new(new);
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drains(pools: &[&str]) -> Arc<DrainsByPool> {
        let drained = |&pool: &&str| (pool.into(), [([198, 18, 0, 1], 80).into()].into());
        Arc::new(pools.iter().map(drained).collect())
    }

    #[test]
    fn an_inherited_drain_ends_when_etcd_ends_it_or_the_fleet_settles_without_it() {
        let mut known = FleetDrains::default();
        known.inherit(drains(&["db", "web"]));
        let mut follow = |pools, settled| {
            let status = FleetStatus {
                drains: drains(pools),
                settled,
                ..FleetStatus::default()
            };
            known.follow(&status).join(" ")
        };
        assert_eq!(follow(&[], false), "");
        assert_eq!(follow(&["web"], false), "");
        assert_eq!(follow(&[], false), "web");
        assert_eq!(follow(&[], true), "db");
        assert!(known.in_force().is_empty());
    }
}
