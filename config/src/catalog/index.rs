//! The running pools, indexed by what two pools can clash over.
//!
//! The index decides nothing. It finds every pool that a new one could clash with, and some more,
//! and the same code that checks a config file then checks those together.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::ops::Add;
use std::sync::Arc;

use evpulse_engine::{Balance, Check, Listing, Pool, PoolName, TenantName};
use slab::Slab;

use crate::backups;
use crate::limits::MAX_MONITORS_ON_PORT;
use crate::quota::{Load, on_any_port};

pub(super) struct IndexedPool {
    pub pool: Arc<Pool>,
    pub listing: Listing,
}

/// What pools ask for if none of them shares a monitor with another.
#[derive(Clone, Default)]
pub(super) struct Usage {
    load: Load,
    /// How many pools have each check, whatever port it names.
    checks: HashMap<Check, u32>,
}

impl Usage {
    pub fn add(&mut self, pool: &Pool) {
        self.load = self.load + load_of(pool);
        for check in pool.checks.iter().map(on_any_port) {
            *self.checks.entry(check).or_default() += 1;
        }
    }

    fn remove(&mut self, pool: &Pool) {
        self.load = self.load - load_of(pool);
        for check in pool.checks.iter().map(on_any_port) {
            match self.checks.get_mut(&check) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.checks.remove(&check)),
            }
        }
    }

    /// Whether a tenant that uses this much could be past one of its limits.
    pub fn may_exceed(&self, max_monitors: Option<u32>) -> bool {
        self.checks.len() > MAX_MONITORS_ON_PORT
            || max_monitors.is_some_and(|most| self.load.monitors > most as usize)
    }
}

pub(super) fn load_of(pool: &Pool) -> Load {
    let loads = (pool.checks.iter()).map(|check| Load::of(pool.backends.len(), check));
    loads.fold(Load::default(), Add::add)
}

#[derive(Default)]
pub(super) struct PoolIndex {
    entries: Slab<IndexedPool>,
    by_name: HashMap<PoolName, u32>,
    /// The hash of each frontend, and of each subnet that has a backend, with the pool that has it.
    by_frontend: BTreeSet<(u32, u32)>,
    by_subnet: BTreeSet<(u32, u32)>,
    /// The same for each address that is announced.
    by_announced: BTreeSet<(u32, u32)>,
    /// Those that some outputs would not balance as they ask.
    output_dependent: BTreeSet<u32>,
    hasher: RandomState,
    usage: HashMap<TenantName, Usage>,
    load: Load,
    announced: usize,
}

impl PoolIndex {
    fn hash(&self, value: impl Hash) -> u32 {
        self.hasher.hash_one(value) as u32
    }

    /// A pool's backends are mostly in a few blocks of 256 addresses, which keeps the index small.
    fn subnet(&self, ip: IpAddr) -> u32 {
        self.hash(match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits() >> 8),
            IpAddr::V6(ip) => ip.to_bits() >> 8,
        })
    }

    fn keys(&self, pool: &Pool) -> [BTreeSet<u32>; 3] {
        let frontends = pool
            .frontends
            .iter()
            .map(|it| self.hash((pool.protocol, it)));
        let subnets = pool
            .backends
            .iter()
            .map(|it| self.subnet(it.address().ip()));
        let announced = pool.announced().map(|ip| self.hash(ip));
        [frontends.collect(), subnets.collect(), announced.collect()]
    }

    /// No pool may have its name.
    pub fn insert(&mut self, pool: Arc<Pool>, listing: Listing) {
        let id = self.entries.vacant_key() as u32;
        let [frontends, subnets, announced] = self.keys(&pool);
        (self.by_announced).extend(announced.into_iter().map(|key| (key, id)));
        (self.by_frontend).extend(frontends.into_iter().map(|key| (key, id)));
        (self.by_subnet).extend(subnets.into_iter().map(|key| (key, id)));
        self.usage
            .entry(pool.tenant.clone())
            .or_default()
            .add(&pool);
        self.load = self.load + load_of(&pool);
        let depends =
            pool.balance != Balance::Random || backups::stray(pool.backends.iter()).is_some();
        (self.output_dependent).extend(depends.then_some(id));
        self.announced += pool.announced().count();
        self.by_name.insert(pool.name.clone(), id);
        self.entries.insert(IndexedPool { pool, listing });
    }

    pub fn remove(&mut self, name: &str) -> Option<IndexedPool> {
        let id = self.by_name.remove(name)?;
        let entry = self.entries.remove(id as usize);
        let keys = self.keys(&entry.pool);
        for (index, keys) in [
            &mut self.by_frontend,
            &mut self.by_subnet,
            &mut self.by_announced,
        ]
        .into_iter()
        .zip(keys)
        {
            for key in keys {
                index.remove(&(key, id));
            }
        }
        if let Some(usage) = self.usage.get_mut(&entry.pool.tenant) {
            usage.remove(&entry.pool);
            if usage.checks.is_empty() {
                self.usage.remove(&entry.pool.tenant);
            }
        }
        self.load = self.load - load_of(&entry.pool);
        self.output_dependent.remove(&id);
        self.announced -= entry.pool.announced().count();
        Some(entry)
    }

    pub fn get(&self, name: &str) -> Option<&IndexedPool> {
        Some(&self.entries[*self.by_name.get(name)? as usize])
    }

    /// In no particular order.
    pub fn all(&self) -> impl Iterator<Item = &IndexedPool> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    fn with_key<'a>(
        &'a self,
        index: &'a BTreeSet<(u32, u32)>,
        key: u32,
    ) -> impl Iterator<Item = &'a IndexedPool> {
        let found = index.range((key, 0)..=(key, u32::MAX));
        found.map(|&(_, id)| &self.entries[id as usize])
    }

    /// Every pool that has a backend at `ip`, and some that do not.
    pub fn near(&self, ip: IpAddr) -> impl Iterator<Item = &IndexedPool> {
        self.with_key(&self.by_subnet, self.subnet(ip))
    }

    /// Every pool that shares a frontend with `pool`, and some that do not.
    pub fn sharing_a_frontend(&self, pool: &Pool) -> impl Iterator<Item = &IndexedPool> + use<'_> {
        let [frontends, ..] = self.keys(pool);
        frontends
            .into_iter()
            .flat_map(|key| self.with_key(&self.by_frontend, key))
    }

    /// Every pool that shares a backend's address with `pool`, and some that do not.
    pub fn sharing_an_address(&self, pool: &Pool) -> impl Iterator<Item = &IndexedPool> + use<'_> {
        let [_, subnets, _] = self.keys(pool);
        subnets
            .into_iter()
            .flat_map(|key| self.with_key(&self.by_subnet, key))
    }

    /// Every pool that announces an address of `pool` or has a backend at one that it announces, and
    /// some that do not.
    pub fn sharing_an_announced_address(&self, pool: &Pool) -> impl Iterator<Item = &IndexedPool> {
        let backends = pool.backends.iter().map(|it| it.address().ip());
        let addresses = backends.chain(pool.announced());
        let addresses = addresses.take_while(|_| !self.by_announced.is_empty());
        let announcing = addresses.flat_map(|ip| self.with_key(&self.by_announced, self.hash(ip)));
        let with_backend = pool.announced().flat_map(|ip| {
            let has_it =
                move |it: &&IndexedPool| it.pool.backends.iter().any(|it| it.address().ip() == ip);
            self.near(ip).filter(has_it)
        });
        announcing.chain(with_backend)
    }

    /// Each pool that announces, once for each address.
    pub fn announcing(&self) -> impl Iterator<Item = &IndexedPool> {
        (self.by_announced.iter()).map(|&(_, id)| &self.entries[id as usize])
    }

    pub fn output_dependent(&self) -> impl Iterator<Item = &IndexedPool> {
        (self.output_dependent.iter()).map(|&id| &self.entries[id as usize])
    }

    /// How many addresses are announced if no two frontends share one.
    pub fn announced(&self) -> usize {
        self.announced
    }

    pub fn usage(&self, tenant: &str) -> Usage {
        self.usage.get(tenant).cloned().unwrap_or_default()
    }

    /// What all pools ask of this host if none of them shares a monitor with another.
    pub fn load(&self) -> Load {
        self.load
    }
}
