//! This host's copy of the fleet's records.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::record::{Ballot, Drain, Entry, Holder, Host, Key, decode};

/// What etcd knows of a key besides its value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meta {
    pub revision: i64,
    pub lease: i64,
}

#[derive(Clone, Debug)]
pub struct Row<T> {
    pub meta: Meta,
    /// `None` if it cannot be read.
    pub value: Option<T>,
}

/// By pool, and then by host.
type Nested<T> = HashMap<String, BTreeMap<String, Row<T>>>;

#[derive(Default)]
pub struct Mirror {
    pub hosts: BTreeMap<String, Row<Arc<Host>>>,
    pub sources: BTreeMap<(String, String), Row<Holder>>,
    pub writers: BTreeMap<String, Row<Holder>>,
    pub pools: BTreeMap<String, Row<Arc<Entry>>>,
    pub ballots: Nested<Ballot>,
    pub drains: Nested<Drain>,
    /// Why, by key.
    pub unreadable: BTreeMap<String, String>,
}

/// A key's new value, or `None` if it was deleted.
pub type Change<'a> = Option<(Meta, &'a [u8])>;

impl Mirror {
    pub fn apply(&mut self, key: Key, change: Change<'_>) {
        let name = key.to_string();
        let outcome = match key {
            Key::Epoch => Ok(()),
            Key::Host(host) => set(&mut self.hosts, host, change, |it| decode(it).map(Arc::new)),
            Key::Source(vni, part) => set(&mut self.sources, (vni, part), change, decode),
            Key::Writer(output) => set(&mut self.writers, output, change, decode),
            Key::Pool(pool) => set(&mut self.pools, pool.clone(), change, |it| {
                Entry::decode(&pool, it).map(Arc::new)
            }),
            Key::Ballot(pool, host) => set_nested(&mut self.ballots, pool, host, change),
            Key::Drain(pool, host) => set_nested(&mut self.drains, pool, host, change),
        };
        match outcome {
            Ok(()) => self.unreadable.remove(&name),
            Err(error) => self.unreadable.insert(name, format!("{error:#}")),
        };
    }

    pub fn live_hosts(&self) -> impl Iterator<Item = (&String, &Arc<Host>)> {
        let rows = self.hosts.iter();
        rows.filter_map(|(name, row)| Some((name, row.value.as_ref()?)))
    }

    /// Every pool that some key is about.
    pub fn pool_names(&self) -> BTreeSet<String> {
        let names = self.pools.keys().chain(self.ballots.keys());
        names.chain(self.drains.keys()).cloned().collect()
    }
}

fn set<K: Ord, T>(
    rows: &mut BTreeMap<K, Row<T>>,
    key: K,
    change: Change<'_>,
    read: impl FnOnce(&[u8]) -> anyhow::Result<T>,
) -> anyhow::Result<()> {
    let Some((meta, bytes)) = change else {
        rows.remove(&key);
        return Ok(());
    };
    let (value, outcome) = match read(bytes) {
        Ok(value) => (Some(value), Ok(())),
        Err(error) => (None, Err(error)),
    };
    rows.insert(key, Row { meta, value });
    outcome
}

fn set_nested<T: serde::de::DeserializeOwned>(
    pools: &mut Nested<T>,
    pool: String,
    host: String,
    change: Change<'_>,
) -> anyhow::Result<()> {
    let rows = pools.entry(pool.clone()).or_default();
    let outcome = set(rows, host, change, decode);
    if rows.is_empty() {
        pools.remove(&pool);
    }
    outcome
}
