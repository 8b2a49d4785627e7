//! The table of backends, which grows while the filter runs.

use aya::maps::{ArrayOfMaps, MapData};

use super::layout::BackendKey;
use super::syscall::Bulk;
use super::table::{self, Table};
use crate::error::{Context, Error, Result};

pub const MAX_BACKENDS: usize = 1 << 20;
const FIRST_CAPACITY: usize = 256;

type Macs = Table<BackendKey, [u8; 6]>;

/// The kernel's table is the only copy, which keeps a backend to about 100 bytes.
pub struct Backends {
    holder: ArrayOfMaps<MapData, Macs>,
    table: Macs,
    len: usize,
    capacity: usize,
}

impl Backends {
    pub fn new(mut holder: ArrayOfMaps<MapData, Macs>) -> Result<Self> {
        let action = "create the filter's table of backends";
        let table = Macs::create(FIRST_CAPACITY as u32, 0).doing(action)?;
        holder.set(0, &table, 0).doing(action)?;
        Ok(Self {
            holder,
            table,
            len: 0,
            capacity: FIRST_CAPACITY,
        })
    }

    /// Makes room for `total` backends. The filter sees the old table or its whole copy.
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        if total <= self.capacity {
            return Ok(());
        }
        if total > MAX_BACKENDS {
            let (what, limit) = ("backends", MAX_BACKENDS);
            return Err(Error::TooMany { what, limit });
        }
        // The spare room keeps small steps from copying the table each time. It stops at a power of
        // two, past which the kernel doubles the table's buckets.
        let capacity = (total + total / 16)
            .min(total.next_power_of_two())
            .max(self.capacity * 3 / 2)
            .min(MAX_BACKENDS);
        let action = &format!("grow the filter's table to {capacity} backends");
        let larger = Macs::create(capacity as u32, 0).doing(action)?;
        Bulk(&self.table)
            .scan(|keys, macs| Bulk(&larger).insert(keys, macs))
            .doing(action)?;
        self.holder.set(0, &larger, 0).doing(action)?;
        (self.table, self.capacity) = (larger, capacity);
        Ok(())
    }

    /// Says whether the backend is new.
    pub fn set(&mut self, key: BackendKey, mac: [u8; 6]) -> Result<bool> {
        let is_new = self.table.get(&key, 0).is_err();
        let len = self.len + usize::from(is_new);
        self.reserve(len)?;
        table::write(&mut self.table, key, mac, || {
            format!("backend {}", key.backend())
        })?;
        self.len = len;
        Ok(is_new)
    }

    /// Says whether the backend was there.
    pub fn remove(&mut self, key: &BackendKey) -> Result<bool> {
        let removed = table::remove(&mut self.table, key)?;
        self.len = self.len.saturating_sub(removed.into());
        Ok(removed)
    }

    pub fn remove_all_of(&mut self, source: u32) -> Result<()> {
        let mut found = Vec::new();
        Bulk(&self.table)
            .scan(|keys, _| {
                found.extend(keys.iter().filter(|key| key.source == source));
                Ok(())
            })
            .doing("list the filter's backends")?;
        found.iter().try_for_each(|key| self.remove(key).map(drop))
    }
}
