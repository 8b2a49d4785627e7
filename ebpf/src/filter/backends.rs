//! The table of backends, and who may send their replies.

use evpulse_engine::{Mac, ReplyFrom};

use super::growing::{self, GrowingTable, Holder};
use super::layout::{BackendEntry, BackendKey, Sender};
use super::router_sets::RouterSets;
use crate::error::Result;

pub const MAX_BACKENDS: usize = growing::MAX_ENTRIES;

/// The kernel's table is the only copy, which keeps a backend to about 100 bytes.
pub struct Backends {
    table: GrowingTable<BackendKey, BackendEntry>,
    router_sets: RouterSets,
}

impl Backends {
    pub fn new(holder: Holder<BackendKey, BackendEntry>, router_sets: RouterSets) -> Result<Self> {
        let table = GrowingTable::new("backends", holder)?;
        Ok(Self { table, router_sets })
    }

    pub fn reserve(&mut self, total: usize) -> Result<()> {
        self.table.reserve(total)
    }

    /// Says whether the backend is new.
    pub fn set(&mut self, key: BackendKey, from: &ReplyFrom) -> Result<bool> {
        let entry = self.acquire(from)?;
        let name = || format!("backend {}", key.backend());
        match self.table.set(key, entry, name) {
            Ok(Some(old)) => self.release(old).map(|()| false),
            Ok(None) => Ok(true),
            Err(error) => self.release(entry).and(Err(error)),
        }
    }

    /// Says whether the backend was there.
    pub fn remove(&mut self, key: &BackendKey) -> Result<bool> {
        let old = match self.router_sets.is_empty() {
            true => None,
            false => self.table.get(key),
        };
        let removed = self.table.remove(key)?;
        old.map(|old| self.release(old)).transpose()?;
        Ok(removed)
    }

    pub fn remove_all_of(&mut self, source: u32) -> Result<()> {
        let found = self.table.keys_where(|key| key.source == source)?;
        found.iter().try_for_each(|key| self.remove(key).map(drop))
    }

    /// The entry for a backend. It must be released once it is out of the table.
    fn acquire(&mut self, from: &ReplyFrom) -> Result<BackendEntry> {
        let (sender, mac) = match from {
            ReplyFrom::Any => (Sender::Any, [0; 6]),
            ReplyFrom::Station(mac) => (Sender::Station, mac.0),
            ReplyFrom::Routers(next_hops) => {
                let mut macs = Vec::from_iter(next_hops.iter().map(|hop| hop.router_mac));
                macs.sort_unstable();
                macs.dedup();
                match macs[..] {
                    [Mac(only)] => (Sender::Router, only),
                    _ => (Sender::RouterSet, self.router_sets.acquire(&macs)?),
                }
            }
        };
        let sender = sender as u16;
        Ok(BackendEntry { mac, sender })
    }

    fn release(&mut self, entry: BackendEntry) -> Result<()> {
        match entry.sender == Sender::RouterSet as u16 {
            true => self.router_sets.release(entry.mac),
            false => Ok(()),
        }
    }
}
