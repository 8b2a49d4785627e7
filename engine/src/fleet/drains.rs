//! The drains that hold on every host, as etcd has them. Those that etcd loses are written again.

use std::sync::Arc;

use super::mirror::{Mirror, Stored};
use super::record::{Key, Record, Write};
use crate::PoolName;
use crate::drains::DrainsByPool;

/// Stands for the host in the key of such a drain. No host's name starts with a space.
pub(super) const EVERY_HOST: &str = " fleet";

impl Key {
    /// The key of a pool's drains that hold on every host.
    pub fn fleet_drain(pool: PoolName) -> Self {
        Self::Drain(pool, EVERY_HOST.to_owned())
    }
}

#[derive(Default)]
pub(super) struct DrainRecords {
    /// It is the same allocation until they change.
    all: Arc<DrainsByPool>,
    /// Those of them that etcd lost with its data.
    lost: DrainsByPool,
}

impl DrainRecords {
    pub fn all(&self) -> &Arc<DrainsByPool> {
        &self.all
    }

    /// Takes all that etcd holds, read anew.
    pub fn load(&mut self, mirror: &Mirror, has_lost_data: bool) {
        if has_lost_data {
            self.lost = DrainsByPool::clone(&self.all);
        }
        let mut pools = mirror.pool_names();
        pools.extend(self.all.keys().cloned());
        for pool in pools {
            let key = Key::fleet_drain(pool.clone());
            let stored = mirror.get(&key);
            if stored.is_some() || !self.lost.contains_key(&pool) {
                self.take(&key, stored);
            }
        }
    }

    /// Takes any key's new value, or with `None` its deletion.
    pub fn take(&mut self, key: &Key, stored: Option<&Stored>) {
        let pool = match key {
            Key::Drain(pool, host) if host == EVERY_HOST => pool,
            _ => return,
        };
        self.lost.remove(pool);
        let drained = match stored.map(|it| &it.record) {
            Some(Some(Record::Drain(drained))) => Some(drained),
            // A record that cannot be read has ended no drain.
            Some(_) => return,
            None => None,
        };
        if self.all.get(pool) != drained {
            let all = Arc::make_mut(&mut self.all);
            match drained {
                Some(drained) => all.insert(pool.clone(), drained.clone()),
                None => all.remove(pool),
            };
        }
    }

    /// The write that gives etcd back what it has lost of the pool's.
    pub fn restoration(&self, pool: &PoolName) -> Option<Write> {
        self.lost.get(pool).map(|drained| Write {
            key: Key::fleet_drain(pool.clone()),
            over: 0,
            record: Some(Record::Drain(drained.clone())),
            lease: 0,
        })
    }
}
