//! The pools that this host runs or shows, each with its roles.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::sources::CheckRate;
use crate::fleet::PoolVerdict;
use crate::{Listing, Map, Pool, PoolName, Tenant, TenantName};

#[derive(Clone, Debug)]
pub struct RunningPool {
    pub pool: Arc<Pool>,
    /// `None` for a pool of the fleet in a tenant that this host lacks.
    pub tenant: Option<Arc<Tenant>>,
    pub listing: Listing,
    pub roles: Roles,
    /// The fleet's verdict, if the fleet checks the same backends in the same way.
    pub verdict: Option<Arc<PoolVerdict>>,
}

/// What this host does for a pool. With no role, it only shows what it may write to shared outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// It is in the health table.
    pub probe: bool,
    /// Local outputs are told of it.
    pub balance: bool,
    /// This host's results are votes in the fleet.
    pub vote: bool,
}

impl RunningPool {
    /// Whether only other hosts check it.
    pub fn is_delegated(&self) -> bool {
        !self.roles.probe && self.pool.is_checked()
    }

    /// The probes that it sends in a second, at most. However long the interval, the first round
    /// goes within a second.
    fn probe_rate(&self) -> CheckRate {
        let checks = self.pool.checks.iter().filter(|_| self.roles.probe);
        let rates = checks.map(|check| {
            let seconds = check.interval.as_secs_f64().min(1.0);
            let per_second = (self.pool.backends.len() as f64 / seconds).ceil() as u64;
            CheckRate::of(check, per_second)
        });
        rates.sum()
    }
}

#[derive(Default)]
pub(super) struct RunningPools {
    by_name: Map<PoolName, RunningPool>,
    order: BTreeSet<(Listing, PoolName)>,
    probe_rates: Map<TenantName, CheckRate>,
}

impl RunningPools {
    pub fn get(&self, name: &str) -> Option<&RunningPool> {
        self.by_name.get(name)
    }

    /// Gives what it replaces.
    pub fn set(&mut self, name: &PoolName, new: Option<RunningPool>) -> Option<RunningPool> {
        let old = self.by_name.remove(name);
        if let Some(old) = &old {
            self.order.remove(&(old.listing, name.clone()));
            self.change_rate(&old.pool.tenant, |rate| rate - old.probe_rate());
        }
        if let Some(new) = new {
            self.order.insert((new.listing, name.clone()));
            self.change_rate(&new.pool.tenant, |rate| rate + new.probe_rate());
            self.by_name.insert(name.clone(), new);
        }
        old
    }

    fn change_rate(&mut self, tenant: &TenantName, change: impl FnOnce(CheckRate) -> CheckRate) {
        match change(self.probe_rate(tenant)) {
            rate if rate.is_zero() => self.probe_rates.remove(tenant),
            rate => self.probe_rates.insert(tenant.clone(), rate),
        };
    }

    /// Zero if no pool of the tenant probes anything.
    pub fn probe_rate(&self, tenant: &str) -> CheckRate {
        self.probe_rates.get(tenant).copied().unwrap_or_default()
    }

    /// In the order of the status, from `first` on.
    pub fn listed(
        &self,
        first: Option<&RunningPool>,
    ) -> impl Iterator<Item = &RunningPool> + use<'_> {
        let names = match first {
            Some(first) => self.order.range((first.listing, first.pool.name.clone())..),
            None => self.order.range(..),
        };
        names.map(|(_, name)| &self.by_name[name])
    }
}
