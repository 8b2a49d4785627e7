//! An array of buckets that holds nearly all the filter's backends, and grows while the filter runs.
//!
//! An entry of a kernel hash map takes 64 bytes beside its key and value, and a slot here takes one.
//! A backend has one bucket, and keeps its slot until it is removed. If that bucket is full, the
//! caller keeps the backend elsewhere.

use aya::maps::{Array, ArrayOfMaps, MapData};

use super::layout::{BUCKET_SLOTS, BackendBucket, BackendEntry, BackendKey, BackendSlot};
use crate::error::{Context, Error, Result};

/// `BPF_F_INNER_MAP`, which lets arrays of different lengths take each other's place.
const ANY_LENGTH: u32 = 1 << 12;
const FIRST_COUNT: u32 = 32;
/// How many backends a new array has for each bucket. About 1 in 19 then finds its bucket full.
const PLANNED_LOAD: usize = 6;
/// The array grows beyond this many, at which 1 in 11 does.
const MAX_LOAD: usize = 7;

type BucketArray = Array<MapData, BackendBucket>;
/// The map in which the filter finds the array.
pub type BucketHolder = ArrayOfMaps<MapData, BucketArray>;

pub struct Buckets {
    holder: BucketHolder,
    /// Its first element gives `count`, and the buckets follow.
    array: BucketArray,
    count: u32,
}

/// As `hash_backend` in bpf/backend.h. It has no secret, since keys that collide only fill a bucket.
fn hash(key: &BackendKey) -> u64 {
    let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = key.words().into_iter().map(u64::from).fold(0, mix);
    mix(hash, hash >> 32)
}

fn tag(key: &BackendKey) -> u8 {
    (hash(key) >> 24) as u8 | 1
}

/// The index in the array of the key's bucket, if there are `count`.
fn bucket_index(key: &BackendKey, count: u32) -> u32 {
    1 + (((hash(key) >> 32) * u64::from(count)) >> 32) as u32
}

impl BackendBucket {
    fn taken(&self) -> impl Iterator<Item = &BackendSlot> {
        let slots = self.slots.iter().zip(self.tags);
        slots.filter_map(|(slot, tag)| (tag != 0).then_some(slot))
    }

    fn place_of(&self, key: &BackendKey) -> Option<usize> {
        (0..BUCKET_SLOTS).find(|&place| self.tags[place] != 0 && self.slots[place].key == *key)
    }

    pub fn get(&self, key: &BackendKey) -> Option<BackendEntry> {
        Some(self.slots[self.place_of(key)?].entry)
    }

    /// Adds or changes a backend, and says whether there was room.
    pub fn set(&mut self, key: BackendKey, entry: BackendEntry) -> bool {
        let free = || self.tags.iter().position(|&tag| tag == 0);
        let Some(place) = self.place_of(&key).or_else(free) else {
            return false;
        };
        (self.tags[place], self.slots[place]) = (tag(&key), BackendSlot { key, entry });
        true
    }

    pub fn remove(&mut self, key: &BackendKey) -> Option<BackendEntry> {
        let place = self.place_of(key)?;
        self.tags[place] = 0;
        Some(self.slots[place].entry)
    }
}

fn create(count: u32, action: &str) -> Result<BucketArray> {
    let mut array = BucketArray::create(1 + count, ANY_LENGTH).doing(action)?;
    let mut heading = BackendBucket::default();
    heading.tags[..4].copy_from_slice(&count.to_ne_bytes());
    array.set(0, heading, 0).doing(action)?;
    Ok(array)
}

impl Buckets {
    pub fn new(mut holder: BucketHolder) -> Result<Self> {
        let action = "create the filter's table of backends";
        let array = create(FIRST_COUNT, action)?;
        holder.set(0, &array, 0).doing(action)?;
        Ok(Self {
            holder,
            array,
            count: FIRST_COUNT,
        })
    }

    pub fn suits(&self, backends: usize) -> bool {
        backends <= self.count as usize * MAX_LOAD
    }

    /// Grows to suit this many backends. The filter sees the old array or its whole copy.
    pub fn grow(&mut self, backends: usize) -> Result<()> {
        // With a whole multiple, each new bucket takes from only one old bucket, so it has room.
        let factor = backends.div_ceil(self.count as usize * PLANNED_LOAD) as u32;
        let count = self.count * factor;
        let action = &format!("grow the filter's table to {backends} backends");
        let mut larger = create(count, action)?;
        for old in self.array.iter().skip(1) {
            let old = old.doing(action)?;
            let mut slots =
                Vec::from_iter(old.taken().map(|it| (bucket_index(&it.key, count), it)));
            slots.sort_unstable_by_key(|&(index, _)| index);
            for together in slots.chunk_by(|one, other| one.0 == other.0) {
                let mut new = BackendBucket::default();
                for (_, slot) in together {
                    new.set(slot.key, slot.entry);
                }
                larger.set(together[0].0, new, 0).doing(action)?;
            }
        }
        self.holder.set(0, &larger, 0).doing(action)?;
        (self.array, self.count) = (larger, count);
        Ok(())
    }

    /// A copy of the bucket that `key` belongs in.
    pub fn read(&self, key: &BackendKey) -> Result<BackendBucket> {
        let bucket = self.array.get(&bucket_index(key, self.count), 0);
        bucket.doing("read the filter's table of backends")
    }

    /// Replaces the bucket that `key` belongs in, and reads it back. The kernel copies it in place,
    /// so the filter goes on finding the backends whose slots are the same.
    pub fn write(&mut self, key: &BackendKey, bucket: &BackendBucket) -> Result<()> {
        let name = || format!("backend {}", key.backend());
        let written = self.array.set(bucket_index(key, self.count), bucket, 0);
        written.map_err(|error| Error::system(format!("give the filter {}", name()), &error))?;
        match self.read(key)? == *bucket {
            true => Ok(()),
            false => Err(Error::NotAcknowledged(name())),
        }
    }

    pub fn keys_where(&self, is_wanted: impl Fn(&BackendKey) -> bool) -> Result<Vec<BackendKey>> {
        let mut found = Vec::new();
        for bucket in self.array.iter().skip(1) {
            let bucket = bucket.doing("list the filter's backends")?;
            found.extend(bucket.taken().map(|slot| slot.key).filter(&is_wanted));
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

    use super::*;

    #[test]
    fn few_backends_find_their_bucket_full_however_they_are_numbered() {
        const COUNT: u32 = 10_000;
        let ipv4 = |number| Ipv4Addr::from_bits(0x0a00_0000 + number);
        let ipv6 = |number: u32| Ipv6Addr::from_bits((0xfd << 120) + u128::from(number));
        let numberings: [&dyn Fn(u32) -> (u32, SocketAddr); 5] = [
            &|n| (0, (ipv4(n), 443).into()),
            &|n| (0, (ipv4(n << 8), 443).into()),
            &|n| (0, (ipv6(n), 443).into()),
            &|n| (0, (ipv4(n % 1000), 8000 + (n / 1000) as u16).into()),
            &|n| (n / 16, (ipv4(n % 16), 80).into()),
        ];
        for numbering in numberings {
            let mut buckets = vec![BackendBucket::default(); 1 + COUNT as usize];
            let backends = COUNT * PLANNED_LOAD as u32;
            let left_out = (0..backends).map(numbering).filter(|&(source, address)| {
                let key = BackendKey::new(source, address);
                !buckets[bucket_index(&key, COUNT) as usize].set(key, BackendEntry::default())
            });
            let left_out = left_out.count() as u32;
            assert!(left_out < backends / 16, "{left_out} of {backends}");
        }
    }
}
