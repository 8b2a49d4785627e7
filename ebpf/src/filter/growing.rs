//! A hash table of the filter's that grows while the filter runs.

use aya::Pod;
use aya::maps::{ArrayOfMaps, MapData};

use super::syscall::Bulk;
use super::table::{self, Table};
use crate::error::{Context, Error, Result};

pub const MAX_ENTRIES: usize = 1 << 20;
const FIRST_CAPACITY: usize = 256;

/// The map in which the filter finds the table.
pub type Holder<K, V> = ArrayOfMaps<MapData, Table<K, V>>;

pub struct GrowingTable<K: Pod, V: Pod> {
    /// What it holds, in the plural.
    what: &'static str,
    holder: Holder<K, V>,
    table: Table<K, V>,
    len: usize,
    capacity: usize,
}

impl<K: Pod + Default, V: Pod + Default + Eq> GrowingTable<K, V> {
    pub fn new(what: &'static str, mut holder: Holder<K, V>) -> Result<Self> {
        let action = &format!("create the filter's table of {what}");
        let table = Table::create(FIRST_CAPACITY as u32, 0).doing(action)?;
        holder.set(0, &table, 0).doing(action)?;
        Ok(Self {
            what,
            holder,
            table,
            len: 0,
            capacity: FIRST_CAPACITY,
        })
    }

    /// Makes room for `total` entries. The filter sees the old table or its whole copy.
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        if total <= self.capacity {
            return Ok(());
        }
        let (what, limit) = (self.what, MAX_ENTRIES);
        if total > limit {
            return Err(Error::TooMany { what, limit });
        }
        // The spare room keeps small steps from copying the table each time. It stops at a power of
        // two, past which the kernel doubles the table's buckets.
        let capacity = (total + total / 16)
            .min(total.next_power_of_two())
            .max(self.capacity * 3 / 2)
            .min(limit);
        let action = &format!("grow the filter's table to {capacity} {what}");
        let larger = Table::create(capacity as u32, 0).doing(action)?;
        Bulk(&self.table)
            .scan(|keys, values| Bulk(&larger).insert(keys, values))
            .doing(action)?;
        self.holder.set(0, &larger, 0).doing(action)?;
        (self.table, self.capacity) = (larger, capacity);
        Ok(())
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.table.get(key, 0).ok()
    }

    /// Gives the value that it replaces. `name` is called only on failure.
    pub fn set(&mut self, key: K, value: V, name: impl Fn() -> String) -> Result<Option<V>> {
        let old = self.get(&key);
        let len = self.len + usize::from(old.is_none());
        self.reserve(len)?;
        table::write(&mut self.table, key, value, name)?;
        self.len = len;
        Ok(old)
    }

    /// Says whether the entry was there.
    pub fn remove(&mut self, key: &K) -> Result<bool> {
        let removed = table::remove(&mut self.table, key)?;
        self.len = self.len.saturating_sub(removed.into());
        Ok(removed)
    }

    pub fn keys_where(&self, is_wanted: impl Fn(&K) -> bool) -> Result<Vec<K>> {
        let mut found = Vec::new();
        Bulk(&self.table)
            .scan(|keys, _| {
                found.extend(keys.iter().filter(|key| is_wanted(key)));
                Ok(())
            })
            .doing(&format!("list the filter's {}", self.what))?;
        Ok(found)
    }
}
