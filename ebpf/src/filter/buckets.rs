//! An array of buckets that holds nearly all the filter's backends, and grows while the filter runs.
//!
//! An entry of a kernel hash map takes 64 bytes beside its key and value, and an IPv4 backend takes
//! 17 in all here. A backend has one bucket, and keeps its place until it is removed. If that
//! bucket is full, the caller keeps the backend elsewhere.

use aya::maps::{Array, ArrayOfMaps, MapData};

use super::bucket::bucket_index;
use super::layout::{BackendBucket, BackendKey};
use crate::error::{Context, Error, Result};

/// `BPF_F_INNER_MAP`, which lets arrays of different lengths take each other's place.
const ANY_LENGTH: u32 = 1 << 12;
const FIRST_COUNT: u32 = 32;
/// How many slots a new array has to fill in each bucket. About 1 IPv4 backend in 30 then finds its
/// bucket full.
pub const PLANNED_LOAD: usize = 13;
/// The array grows beyond this many.
const MAX_LOAD: usize = 15;

type BucketArray = Array<MapData, BackendBucket>;
/// The map in which the filter finds the array.
pub type BucketHolder = ArrayOfMaps<MapData, BucketArray>;

pub struct Buckets {
    holder: BucketHolder,
    /// Its first element gives `count`, and the buckets follow.
    array: BucketArray,
    count: u32,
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

    pub fn suits(&self, slots: usize) -> bool {
        slots <= self.count as usize * MAX_LOAD
    }

    /// Grows to suit this many slots. The filter sees the old array or its whole copy.
    pub fn grow(&mut self, slots: usize) -> Result<()> {
        // With a whole multiple, each new bucket takes from only one old bucket, so it has room.
        let factor = slots.div_ceil(self.count as usize * PLANNED_LOAD) as u32;
        let count = self.count * factor;
        let action = &format!("grow the filter's table of backends to {count} buckets");
        let mut larger = create(count, action)?;
        for old in self.array.iter().skip(1) {
            let old = old.doing(action)?;
            let moved = old
                .taken()
                .map(|(key, entry)| (bucket_index(&key, count), key, entry));
            let mut moved = Vec::from_iter(moved);
            moved.sort_unstable_by_key(|&(index, ..)| index);
            for together in moved.chunk_by(|one, other| one.0 == other.0) {
                let mut new = BackendBucket::default();
                for &(_, key, entry) in together {
                    new.set(&key, entry);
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
            found.extend(bucket.taken().map(|(key, _)| key).filter(&is_wanted));
        }
        Ok(found)
    }
}
