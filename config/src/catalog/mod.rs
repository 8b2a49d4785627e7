//! The objects that a daemon runs: those of the config file, of the API, and of OVN and the fleet.
//!
//! A change to the host's own objects is first checked, which gives a [`Proposal`], and then
//! committed. Either costs about as much as the pools that the change concerns.

mod imports;
mod index;
mod proposal;
mod scope;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use evpulse_engine::{ConfigChange, Listing, Origin, Pool, PoolName, Tenant, TenantName};

use self::imports::{Imports, SHOWN_WARNINGS};
use self::index::{IndexedPool, PoolIndex};
pub use self::proposal::Proposal;
use crate::document::Document;
use crate::load::Loaded;
use crate::model::{Config, HostSettings};
use crate::pool::PoolSpec;
use crate::settings::Settings;
use crate::spec::{Kind, Spec};
use crate::tenant::TenantSpec;

pub struct Catalog {
    settings: Settings,
    host: Arc<HostSettings>,
    tenants: BTreeMap<TenantName, TenantEntry>,
    pools: PoolIndex,
    imports: Imports,
    /// Where messages place the objects of the config file, and those of the API.
    file: Arc<Document>,
    store: Arc<Document>,
    /// The rank of the next object that the API creates.
    next_rank: u64,
}

struct TenantEntry {
    spec: TenantSpec,
    tenant: Arc<Tenant>,
    listing: Listing,
}

impl Catalog {
    /// A catalog with the settings of `loaded`, and no object yet. Messages place what the API
    /// stores in `store`.
    pub fn new(loaded: &Loaded, store: Arc<Document>) -> Self {
        Self {
            settings: loaded.settings.clone(),
            host: loaded.config.host.clone(),
            tenants: BTreeMap::new(),
            pools: PoolIndex::default(),
            imports: Imports::default(),
            file: loaded.origin.clone(),
            store,
            next_rank: 0,
        }
    }

    /// It is the same allocation until the settings change.
    pub fn host(&self) -> &Arc<HostSettings> {
        &self.host
    }

    /// Why some imported pools are not running, and the settings that have no effect.
    pub fn warnings(&self) -> Vec<String> {
        let own = self
            .pools
            .output_dependent()
            .filter(|it| !is_imported(it.listing));
        let idle = own.flat_map(|it| self.host.pool_warnings(&it.pool));
        let mut warnings = self.import_warnings();
        warnings.extend(idle.take(SHOWN_WARNINGS));
        warnings
    }

    pub fn config(&self) -> Config {
        Config {
            host: self.host.clone(),
            tenants: self
                .listed_tenants()
                .iter()
                .map(|it| it.tenant.clone())
                .collect(),
            pools: self.pools().cloned().collect(),
        }
    }

    fn listed_tenants(&self) -> Vec<&TenantEntry> {
        let mut tenants: Vec<_> = self.tenants.values().collect();
        tenants.sort_by_key(|it| it.listing);
        tenants
    }

    /// In the order of the status.
    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        listed(self.pools.all()).into_iter().map(|it| &it.pool)
    }

    /// Every pool that has a backend at `ip`, and some that do not, in the order of the status.
    pub fn pools_near(&self, ip: IpAddr) -> impl Iterator<Item = &Arc<Pool>> {
        listed(self.pools.near(ip)).into_iter().map(|it| &it.pool)
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<Pool>> {
        self.pools.get(name).map(|it| &it.pool)
    }

    /// In the order of the status.
    pub fn names(&self, kind: Kind) -> Vec<&str> {
        match kind {
            Kind::Tenant => self
                .listed_tenants()
                .iter()
                .map(|it| &*it.tenant.name)
                .collect(),
            Kind::Pool => self.pools().map(|it| &*it.name).collect(),
        }
    }

    fn listing(&self, kind: Kind, name: &str) -> Option<Listing> {
        match kind {
            Kind::Tenant => self.tenants.get(name).map(|it| it.listing),
            Kind::Pool => self.pools.get(name).map(|it| it.listing),
        }
    }

    pub fn origin(&self, kind: Kind, name: &str) -> Option<Origin> {
        self.listing(kind, name).map(|listing| listing.origin)
    }

    pub fn spec(&self, kind: Kind, name: &str) -> Option<Spec> {
        Some(match kind {
            Kind::Tenant => Spec::Tenant(self.tenants.get(name)?.spec.clone()),
            Kind::Pool => Spec::Pool(self.pool_spec(self.pools.get(name)?)),
        })
    }

    /// What the API has stored, in order.
    pub fn stored(&self) -> impl Iterator<Item = Spec> {
        let tenants = self.listed_tenants().into_iter();
        let tenants = tenants.filter(|it| it.listing.origin == Origin::Api);
        let pools = listed(
            self.pools
                .all()
                .filter(|it| it.listing.origin == Origin::Api),
        );
        let pools = pools.into_iter().map(|it| Spec::Pool(self.pool_spec(it)));
        tenants.map(|it| Spec::Tenant(it.spec.clone())).chain(pools)
    }

    fn document(&self, origin: Origin) -> Arc<Document> {
        match origin {
            Origin::File => self.file.clone(),
            Origin::Api => self.store.clone(),
            Origin::Ovn | Origin::Fleet => Document::label(origin.to_string()),
        }
    }

    fn pool_spec(&self, entry: &IndexedPool) -> PoolSpec {
        PoolSpec::of(&entry.pool, &self.document(entry.listing.origin))
    }

    /// Gives the change, unless the pool is running just so.
    fn put_pool(&mut self, pool: Arc<Pool>, listing: Listing) -> Option<ConfigChange> {
        let old = self.pools.get(&pool.name).filter(|old| old.pool == pool);
        if old.is_some_and(|old| old.listing == listing) {
            return None;
        }
        let pool = old.map_or(pool, |old| old.pool.clone());
        self.pools.remove(&pool.name);
        self.pools.insert(pool.clone(), listing);
        Some(ConfigChange::PutPool(pool, listing))
    }

    fn remove_pool(&mut self, name: &PoolName) -> Option<ConfigChange> {
        (self.pools.remove(name)).map(|_| ConfigChange::RemovePool(name.clone()))
    }
}

fn listed<'a>(entries: impl Iterator<Item = &'a IndexedPool>) -> Vec<&'a IndexedPool> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_unstable_by_key(|it| (it.listing, &it.pool.name));
    entries.dedup_by_key(|it| &it.pool.name);
    entries
}

fn is_imported(listing: Listing) -> bool {
    matches!(listing.origin, Origin::Ovn | Origin::Fleet)
}
