//! This host's copy of the fleet's records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::announcer::{AnnouncerRecord, RoutesRecord};
use super::record::{HostRecord, Key, PoolRecord, Record};
use crate::PoolName;
use crate::vip::VipId;

/// A fleet may have as many backends as a host may check, in pools of 8, each with its votes.
const MAX_BACKENDS: usize = 1 << 20;
const MAX_POOLS: usize = MAX_BACKENDS / 8;
const MAX_KEYS: usize = MAX_POOLS * 8;
const MAX_MIB: usize = 128;
/// In the order of [`Mirror::size`], each with its unit and what it counts.
const LIMITS: [(usize, usize, &str); 4] = [
    (MAX_KEYS, 1, "records"),
    (MAX_POOLS, 1, "pools"),
    (MAX_BACKENDS, 1, "backends"),
    (MAX_MIB, 1 << 20, "MiB of records"),
];

/// The records are more than a host will hold.
#[derive(Debug, thiserror::Error)]
#[error("the fleet has over {0} {1}; delete some from etcd, or split the fleet")]
pub struct Overfull(usize, &'static str);

/// What etcd knows of a key besides its value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meta {
    pub revision: i64,
    pub lease: i64,
}

/// A key's value, as etcd has it.
#[derive(Clone, Debug)]
pub struct Stored {
    pub meta: Meta,
    /// `None` if it cannot be read.
    pub record: Option<Record>,
    /// Of its key and its value.
    pub bytes: usize,
    /// What an operator should know, if not all of it was understood.
    pub warning: Option<Box<str>>,
}

#[derive(Default)]
pub struct Mirror {
    rows: BTreeMap<Key, Stored>,
    /// The keys that have a warning.
    flagged: BTreeSet<Key>,
    pools: usize,
    backends: usize,
    bytes: usize,
}

impl Mirror {
    /// Takes a key's new value, or with `None` its deletion.
    pub fn apply(&mut self, key: Key, stored: Option<Stored>) {
        let size = |stored: &Stored| {
            let backends = match &stored.record {
                Some(Record::Pool(record)) => record.pool.backends.len(),
                _ => 0,
            };
            [matches!(key, Key::Pool(_)).into(), backends, stored.bytes]
        };
        let gone = self.rows.remove(&key).as_ref().map_or([0; 3], size);
        let come = stored.as_ref().map_or([0; 3], size);
        let totals = [&mut self.pools, &mut self.backends, &mut self.bytes];
        for (index, total) in totals.into_iter().enumerate() {
            *total = *total + come[index] - gone[index];
        }
        self.flagged.remove(&key);
        if let Some(stored) = stored {
            (self.flagged).extend(stored.warning.is_some().then(|| key.clone()));
            self.rows.insert(key, stored);
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Stored> {
        self.rows.get(key)
    }

    /// The rows from `first` on, for as long as `part` finds something in their keys.
    fn rows<'a, T>(
        &'a self,
        first: Key,
        part: impl Fn(&'a Key) -> Option<T>,
    ) -> impl Iterator<Item = (T, &'a Stored)> {
        let rows = self.rows.range(first..);
        rows.map_while(move |(key, stored)| Some((part(key)?, stored)))
    }

    /// Every host that has a record, whether or not that can be read.
    pub(super) fn hosts(&self) -> impl Iterator<Item = (&String, &Stored)> {
        self.rows(Key::Host(String::new()), |key| match key {
            Key::Host(name) => Some(name),
            _ => None,
        })
    }

    pub fn has_host(&self, name: &str) -> bool {
        self.rows.contains_key(&Key::Host(name.to_owned()))
    }

    pub fn live_hosts(&self) -> impl Iterator<Item = (&String, &Arc<HostRecord>)> {
        self.hosts()
            .filter_map(|(name, stored)| match &stored.record {
                Some(Record::Host(host)) => Some((name, host)),
                _ => None,
            })
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = (&Key, &Stored)> {
        let first = Key::Source(String::new(), String::new());
        self.rows(first, |key| matches!(key, Key::Source(..)).then_some(key))
    }

    /// By output.
    pub(super) fn writers(&self) -> impl Iterator<Item = (&String, &Stored)> {
        self.rows(Key::Writer(String::new()), |key| match key {
            Key::Writer(output) => Some(output),
            _ => None,
        })
    }

    /// By host.
    pub(super) fn announcers(&self) -> impl Iterator<Item = (&String, &AnnouncerRecord)> {
        let rows = self.rows(Key::Announcer(String::new()), |key| match key {
            Key::Announcer(host) => Some(host),
            _ => None,
        });
        rows.filter_map(|(host, stored)| match &stored.record {
            Some(Record::Announcer(record)) => Some((host, &**record)),
            _ => None,
        })
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &RoutesRecord> {
        let rows = self.rows(Key::Routes(String::new()), |key| match key {
            Key::Routes(host) => Some(host),
            _ => None,
        });
        rows.filter_map(|(_, stored)| match &stored.record {
            Some(Record::Routes(record)) => Some(record),
            _ => None,
        })
    }

    pub(super) fn vips(&self) -> impl Iterator<Item = (&VipId, &Stored)> {
        let first = VipId {
            tenant: "".into(),
            address: [0; 4].into(),
        };
        self.rows(Key::Vip(first), |key| match key {
            Key::Vip(id) => Some(id),
            _ => None,
        })
    }

    /// The pool's ballots, by host.
    pub(super) fn ballots(&self, pool: &PoolName) -> impl Iterator<Item = (&String, &Stored)> {
        self.rows(
            Key::Ballot(pool.clone(), String::new()),
            move |key| match key {
                Key::Ballot(name, host) if name == pool => Some(host),
                _ => None,
            },
        )
    }

    /// The pool's drains, by host.
    pub(super) fn drains(&self, pool: &PoolName) -> impl Iterator<Item = (&String, &Stored)> {
        self.rows(
            Key::Drain(pool.clone(), String::new()),
            move |key| match key {
                Key::Drain(name, host) if name == pool => Some(host),
                _ => None,
            },
        )
    }

    /// Every pool that some key is about.
    pub(super) fn pool_names(&self) -> BTreeSet<PoolName> {
        self.rows.keys().filter_map(Key::pool).cloned().collect()
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = &str> {
        (self.flagged.iter()).filter_map(|key| self.rows[key].warning.as_deref())
    }

    /// The pools that this host cannot check, because it does not understand their record.
    pub(super) fn newer_pools(&self) -> BTreeSet<PoolName> {
        let is_known = |key: &Key| self.rows[key].pool().is_some_and(|it| it.check_is_known());
        let pools = self
            .flagged
            .iter()
            .filter(|key| matches!(key, Key::Pool(_)));
        (pools.filter(|key| !is_known(key)).filter_map(Key::pool))
            .cloned()
            .collect()
    }

    fn size(&self) -> [usize; 4] {
        [self.rows.len(), self.pools, self.backends, self.bytes]
    }

    /// Nothing more may be applied once this fails.
    pub fn check_size(&self) -> Result<(), Overfull> {
        for (count, (limit, unit, what)) in self.size().into_iter().zip(LIMITS) {
            if count > limit * unit {
                return Err(Overfull(limit, what));
            }
        }
        Ok(())
    }

    /// Fails if writing these pools, each with its encoded length, would grow the fleet into the
    /// last eighth of a limit. That is kept for votes, and for what other hosts write meanwhile.
    pub fn check_room<'a>(
        &self,
        pools: impl IntoIterator<Item = (&'a PoolRecord, usize)>,
    ) -> Result<(), String> {
        let mut after = self.size();
        for (record, length) in pools {
            let old = self.get(&Key::Pool(record.pool.name.clone()));
            let old_backends = old.and_then(Stored::pool).map(|it| it.pool.backends.len());
            let new = usize::from(old.is_none());
            let come = [new, new, record.pool.backends.len(), length];
            let go = [
                0,
                0,
                old_backends.unwrap_or(0),
                old.map_or(0, |it| it.bytes),
            ];
            after = std::array::from_fn(|it| (after[it] + come[it]).saturating_sub(go[it]));
        }
        for ((before, after), (limit, unit, what)) in self.size().into_iter().zip(after).zip(LIMITS)
        {
            let room = limit / 8 * 7;
            if after > before.max(room * unit) {
                return Err(format!(
                    "the fleet would have over {room} {what}; delete some pools, or split the fleet"
                ));
            }
        }
        Ok(())
    }
}

impl Stored {
    pub fn pool(&self) -> Option<&Arc<PoolRecord>> {
        match &self.record {
            Some(Record::Pool(record)) => Some(record),
            _ => None,
        }
    }

    pub(super) fn holder(&self) -> Option<&String> {
        match &self.record {
            Some(Record::Holder(host)) => Some(host),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::tests::{record, stored, unreadable};

    #[test]
    fn records_just_past_a_limit_are_too_many_until_they_are_deleted() {
        let (key, pool) = (
            Key::Pool("web".into()),
            stored(Record::Pool(record(|_| {})), 0),
        );
        let bytes = (MAX_MIB << 20) - pool.bytes;
        for over in [0, 1] {
            let cases = [
                ([MAX_KEYS - 1 + over, 0, 0, 0], "1048576 records"),
                ([0, MAX_POOLS - 1 + over, 0, 0], "131072 pools"),
                ([0, 0, MAX_BACKENDS - 2 + over, 0], "1048576 backends"),
                ([0, 0, 0, bytes + over], "128 MiB"),
            ];
            for (size @ [keys, pools, backends, bytes], cause) in cases {
                let rows = (0..keys).map(|it| (Key::Host(format!("{it:07}")), unreadable(0)));
                let mut mirror = Mirror {
                    rows: rows.collect(),
                    pools,
                    backends,
                    bytes,
                    ..Mirror::default()
                };
                // What it replaces must not count.
                for _ in 0..2 {
                    mirror.apply(key.clone(), Some(pool.clone()));
                }
                let error = mirror.check_size().err().map(|it| it.to_string());
                let named = error.map(|it| it.contains(cause));
                assert_eq!(named, (over > 0).then_some(true), "{cause}");
                mirror.apply(key.clone(), None);
                assert_eq!(mirror.size(), size);
            }
        }
    }

    #[test]
    fn a_pool_may_not_grow_the_fleet_into_its_reserve() {
        let (record, mut mirror) = (record(|_| {}), Mirror::default());
        let pool = stored(Record::Pool(record.clone()), 0);
        let length = pool.bytes;
        mirror.backends = MAX_BACKENDS / 8 * 7 - 2;
        assert!(mirror.check_room([(&*record, length)]).is_ok());
        mirror.backends += 1;
        let error = mirror.check_room([(&*record, length)]).unwrap_err();
        assert!(error.contains("over 917504 backends"));
        // One that is there already may change, as long as it does not grow.
        mirror.apply(Key::Pool("web".into()), Some(pool));
        mirror.bytes = MAX_MIB << 20;
        assert!(mirror.check_room([(&*record, length)]).is_ok());
        let error = mirror.check_room([(&*record, length + 1)]).unwrap_err();
        assert!(error.contains("over 112 MiB"));
    }
}
