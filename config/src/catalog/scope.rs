//! The objects that new pools must be checked against.

use std::collections::{BTreeSet, HashMap};

use evpulse_engine::{Pool, TenantName};

use super::index::{IndexedPool, load_of};
use super::{Catalog, TenantEntry, listed};
use crate::limits::MAX_ANNOUNCED;

impl Catalog {
    /// The running pools that could clash with `incoming`, or cross a limit together with them.
    pub(super) fn scope<'a>(&self, incoming: impl Iterator<Item = &'a Pool>) -> Vec<&IndexedPool> {
        let (mut load, mut usage) = (self.pools.load(), HashMap::new());
        let (mut scope, mut announced) = (HashMap::new(), 0);
        for pool in incoming {
            announced += pool.announced().count();
            load = load + load_of(pool);
            let known = usage.entry(&pool.tenant);
            known
                .or_insert_with(|| self.pools.usage(&pool.tenant))
                .add(pool);
            scope.extend(self.neighbours(pool).map(|it| (&it.pool.name, it)));
        }
        // Near a limit, only a count of the distinct monitors tells whether it is crossed.
        if load.is_too_many() || load.is_too_fast(self.settings.dataplane.max_rate) {
            return listed(self.pools.all());
        }
        if announced > 0 && announced + self.pools.announced() > MAX_ANNOUNCED {
            scope.extend(self.pools.announcing().map(|it| (&it.pool.name, it)));
        }
        usage.retain(|tenant, usage| {
            usage.may_exceed(
                self.tenants
                    .get(*tenant)
                    .and_then(|it| it.spec.max_monitors),
            )
        });
        let counted = self.pools.all().take_while(|_| !usage.is_empty());
        let counted = counted.filter(|it| usage.contains_key(&it.pool.tenant));
        listed(scope.into_values().chain(counted))
    }

    fn neighbours(&self, pool: &Pool) -> impl Iterator<Item = &IndexedPool> {
        let has_macs = |pool: &Pool| pool.backends.iter().any(|it| it.mac.is_some());
        let balanced =
            |pool: &Pool| self.settings.output.nftables.is_some() && !pool.frontends.is_empty();
        let mark = |tenant: &TenantName| self.tenants.get(tenant).and_then(|it| it.spec.mark);
        let is_scoped = |tenant: &TenantName| {
            let spec = self.tenants.get(tenant).map(|it| &it.spec);
            spec.is_some_and(|it| it.mark.is_some() || it.l3vni.is_some())
        };
        let (gives_macs, own_mark) = (has_macs(pool), mark(&pool.tenant));
        let by_address = self.pools.sharing_an_address(pool).filter(move |other| {
            let other = &other.pool;
            match other.tenant == pool.tenant {
                true => gives_macs && has_macs(other),
                false => {
                    let told_apart = is_scoped(&pool.tenant)
                        && is_scoped(&other.tenant)
                        && (own_mark.is_none() || own_mark != mark(&other.tenant));
                    balanced(pool) && balanced(other) && !told_apart
                }
            }
        });
        let by_name = self.pools.get(&pool.name);
        by_address
            .chain(self.pools.sharing_a_frontend(pool))
            .chain(self.pools.sharing_an_announced_address(pool))
            .chain(by_name)
    }

    /// The tenants with these names and those that share an L3VNI with them, in order. If one is
    /// missing it gives all, for a suggestion.
    pub(super) fn tenants_named<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
    ) -> Vec<&TenantEntry> {
        let names: BTreeSet<_> = names.collect();
        let found: Option<Vec<_>> = names.into_iter().map(|it| self.tenants.get(it)).collect();
        let mut found = found.unwrap_or_else(|| self.tenants.values().collect());
        let l3vnis: BTreeSet<_> = found.iter().filter_map(|it| it.spec.l3vni()).collect();
        if !l3vnis.is_empty() {
            found.retain(|it| it.spec.l3vni.is_none());
            let shares = |it: &&TenantEntry| it.spec.l3vni().is_some_and(|it| l3vnis.contains(&it));
            found.extend(self.tenants.values().filter(shares));
        }
        found.sort_by_key(|it| it.listing);
        found
    }
}
