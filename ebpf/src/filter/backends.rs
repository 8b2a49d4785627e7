//! The table of backends, and who may send their replies.

use evpulse_engine::{Mac, ReplyFrom};

use super::buckets::{BucketHolder, Buckets};
use super::growing::{self, GrowingTable, Holder};
use super::layout::{BackendEntry, BackendKey, Sender};
use super::router_sets::RouterSets;
use crate::error::{Error, Result};

pub const MAX_BACKENDS: usize = growing::MAX_ENTRIES;

/// `buckets` leaves out fewer than one in this many of the IPv4 backends that it has grown for.
const OVERFLOW_SHARE: usize = 24;

/// The kernel's tables are the only copy, which keeps an IPv4 backend to about 25 bytes. Each is in
/// one of the two, and never moves to the other, so the filter cannot miss it between them.
pub struct Backends {
    buckets: Buckets,
    /// Those whose bucket was full when they came.
    overflow: GrowingTable<BackendKey, BackendEntry>,
    len: usize,
    /// How many slots they would take if all were in `buckets`.
    slots: usize,
    router_sets: RouterSets,
}

impl Backends {
    pub fn new(
        buckets: BucketHolder,
        overflow: Holder<BackendKey, BackendEntry>,
        router_sets: RouterSets,
    ) -> Result<Self> {
        Ok(Self {
            buckets: Buckets::new(buckets)?,
            overflow: GrowingTable::new("backends", overflow)?,
            len: 0,
            slots: 0,
            router_sets,
        })
    }

    /// It takes those that are still to come for IPv4 backends.
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        let slots = self.slots + total.saturating_sub(self.len);
        self.make_room(total, slots).map(drop)
    }

    /// Says whether `buckets` had to grow.
    fn make_room(&mut self, backends: usize, slots: usize) -> Result<bool> {
        let (what, limit) = ("backends", MAX_BACKENDS);
        if backends > limit {
            return Err(Error::TooMany { what, limit });
        }
        if self.buckets.suits(slots) {
            return Ok(false);
        }
        self.buckets.grow(slots)?;
        self.overflow.reserve(backends / OVERFLOW_SHARE)?;
        Ok(true)
    }

    /// Says whether the backend is new.
    pub fn set(&mut self, key: BackendKey, from: &ReplyFrom) -> Result<bool> {
        let entry = self.acquire(from)?;
        match self.write(key, entry) {
            Ok(Some(old)) => self.release(old).map(|()| false),
            Ok(None) => Ok(true),
            Err(error) => self.release(entry).and(Err(error)),
        }
    }

    /// Gives the entry that it replaces.
    fn write(&mut self, key: BackendKey, entry: BackendEntry) -> Result<Option<BackendEntry>> {
        let name = || format!("backend {}", key.backend());
        let mut bucket = self.buckets.read(&key)?;
        let old = bucket.get(&key);
        if old == Some(entry) {
            return Ok(old);
        }
        if old.is_none() {
            if self.overflow.get(&key).is_some() {
                return self.overflow.set(key, entry, name);
            }
            if self.make_room(self.len + 1, self.slots + key.width())? {
                bucket = self.buckets.read(&key)?;
            }
        }
        match bucket.set(&key, entry) {
            true => self.buckets.write(&key, &bucket)?,
            false => drop(self.overflow.set(key, entry, name)?),
        }
        if old.is_none() {
            (self.len, self.slots) = (self.len + 1, self.slots + key.width());
        }
        Ok(old)
    }

    /// Says whether the backend was there.
    pub fn remove(&mut self, key: &BackendKey) -> Result<bool> {
        let mut bucket = self.buckets.read(key)?;
        let old = if let Some(old) = bucket.remove(key) {
            self.buckets.write(key, &bucket)?;
            old
        } else if let Some(old) = self.overflow.get(key) {
            self.overflow.remove(key)?;
            old
        } else {
            return Ok(false);
        };
        self.len = self.len.saturating_sub(1);
        self.slots = self.slots.saturating_sub(key.width());
        self.release(old).map(|()| true)
    }

    pub fn remove_all_of(&mut self, source: u32) -> Result<()> {
        let is_wanted = |key: &BackendKey| key.source == source;
        let mut found = self.buckets.keys_where(is_wanted)?;
        found.extend(self.overflow.keys_where(is_wanted)?);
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
