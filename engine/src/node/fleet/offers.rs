//! The fleet's pools that this host asks to run. The editor holds them to this host's limits, and
//! keeps them across a restart.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::fleet::PoolVerdict;
use crate::node::desired::DesiredState;
use crate::node::message::Balancing;
use crate::{Map, Pool, PoolName, PoolOffer};

/// How a pool of the fleet is run here.
#[derive(Clone, PartialEq)]
struct Offer {
    pool: Arc<Pool>,
    /// It has another name if this host's own pool of that name differs from the fleet's.
    runs_as: PoolName,
    /// Otherwise it is run without its frontends.
    balanced: bool,
}

#[derive(Default)]
pub struct Offers {
    /// By their name in the fleet.
    offered: Map<PoolName, Offer>,
    /// The fleet's name for each pool that runs under another.
    renamed: Map<PoolName, PoolName>,
    review_due: bool,
}

impl Offers {
    pub fn fleet_name<'a>(&'a self, running_name: &'a PoolName) -> &'a PoolName {
        self.renamed.get(running_name).unwrap_or(running_name)
    }

    pub fn running_name(&self, fleet_name: &PoolName) -> Option<&PoolName> {
        self.offered.get(fleet_name).map(|offer| &offer.runs_as)
    }

    /// What an earlier run offered is to be compared with what the fleet has now.
    pub fn review_inherited(&mut self) {
        self.review_due = true;
    }

    /// Withdraws what an earlier run offered and this one does not. Of `newer_pools`, the
    /// definition that it understood goes on running.
    pub fn withdraw_inherited(&mut self, newer_pools: &BTreeSet<PoolName>) -> Option<PoolOffer> {
        let offered = self.offered.values().map(|it| it.runs_as.clone());
        let kept = offered.chain(newer_pools.iter().cloned());
        std::mem::take(&mut self.review_due).then(|| PoolOffer::KeepOnly(kept.collect()))
    }

    /// Decides anew on the fleet's pool `name`. `differs` says that this host defines it otherwise.
    pub fn update(
        &mut self,
        (name, verdict): (&PoolName, Option<&PoolVerdict>),
        differs: bool,
        desired: &DesiredState,
        balancing: Balancing,
    ) -> Vec<PoolOffer> {
        let wanted = match verdict {
            // The last definition that this host understood goes on running.
            Some(verdict) if !verdict.record.check_is_known() => return Vec::new(),
            Some(verdict) => Offer::wanted(verdict, differs, desired, balancing),
            None => None,
        };
        if self.offered.get(name) == wanted.as_ref() {
            return Vec::new();
        }
        let mut offers = Vec::new();
        if let Some(old) = self.offered.remove(name) {
            self.renamed.remove(&old.runs_as);
            if wanted.as_ref().is_none_or(|new| new.runs_as != old.runs_as) {
                offers.push(PoolOffer::Withdraw(old.runs_as));
            }
        }
        if let Some(new) = wanted {
            offers.push(PoolOffer::Put(new.to_run()));
            if new.runs_as != *name {
                self.renamed.insert(new.runs_as.clone(), name.clone());
            }
            self.offered.insert(name.clone(), new);
        }
        offers
    }
}

impl Offer {
    fn wanted(
        verdict: &PoolVerdict,
        differs: bool,
        desired: &DesiredState,
        balancing: Balancing,
    ) -> Option<Self> {
        let pool = verdict.record.pool.clone();
        desired.tenant(&pool.tenant)?;
        let own = desired.own_pool(&pool.name);
        if own.is_some_and(|own| desired.tenant(&own.tenant).is_some()) {
            return (differs && verdict.assigned_here).then(|| Self {
                runs_as: format!("{} (fleet)", pool.name).into(),
                balanced: false,
                pool,
            });
        }
        let balanced = verdict.record.host.is_none() && balancing.covers(&pool);
        // A drained pool must stay for `evpulse undrain` to find it.
        let wanted = verdict.assigned_here || balanced || desired.drains(&pool.name).is_some();
        wanted.then(|| Self {
            runs_as: pool.name.clone(),
            balanced,
            pool,
        })
    }

    fn to_run(&self) -> Arc<Pool> {
        if self.runs_as == self.pool.name && (self.balanced || self.pool.frontends.is_empty()) {
            return self.pool.clone();
        }
        Arc::new(Pool {
            name: self.runs_as.clone(),
            frontends: Vec::new(),
            announce: false,
            ..Pool::clone(&self.pool)
        })
    }
}
