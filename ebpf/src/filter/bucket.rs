//! Which bucket a backend belongs in, and how it is written there. bpf/backend.h reads the same.

use super::layout::{BUCKET_SLOTS, BackendBucket, BackendEntry, BackendKey, BackendSlot};

/// The tags of slots that start no backend.
const FREE: u8 = 0;
const SECOND_SLOT: u8 = 1;
/// The bits of any other tag that are half the IP version.
const VERSION_BITS: u8 = 3;

/// The index in the array of the key's bucket, if there are `count`.
pub fn bucket_index(key: &BackendKey, count: u32) -> u32 {
    1 + (((key.hash() >> 32) * u64::from(count)) >> 32) as u32
}

impl BackendKey {
    /// How many slots it takes.
    pub fn width(&self) -> usize {
        1 + usize::from(self.ip_version == 6)
    }

    /// It has no secret, since keys that collide only fill a bucket.
    fn hash(&self) -> u64 {
        let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let address = self.address.as_chunks().0.iter();
        let port = u32::from(u16::from_ne_bytes(self.port));
        let rest = [self.source, port << 16 | u32::from(self.ip_version)];
        let words = address.copied().map(u32::from_ne_bytes).chain(rest);
        let hash = words.map(u64::from).fold(0, mix);
        mix(hash, hash >> 32)
    }

    fn tag(&self) -> u8 {
        ((self.hash() >> 24) as u8 & !VERSION_BITS) | (self.ip_version / 2) as u8
    }
}

impl BackendBucket {
    /// The key of the backend whose first slot is at `place`.
    fn key_at(&self, place: usize) -> BackendKey {
        let [a, b, c, d, source @ .., port_high, port_low] = self.slots[place].key;
        let mut key = BackendKey {
            source: u16::from_ne_bytes(source).into(),
            port: [port_high, port_low],
            ip_version: u16::from(self.tags[place] & VERSION_BITS) * 2,
            ..BackendKey::default()
        };
        key.address[..4].copy_from_slice(&[a, b, c, d]);
        if key.width() == 2 {
            let second = &self.slots[place + 1];
            key.address[4..12].copy_from_slice(&second.key);
            key.address[12..].copy_from_slice(&second.entry.mac[..4]);
        }
        key
    }

    fn write_at(&mut self, place: usize, key: &BackendKey, entry: BackendEntry) {
        let mut first = BackendSlot { key: [0; 8], entry };
        first.key[..4].copy_from_slice(&key.address[..4]);
        first.key[4..6].copy_from_slice(&(key.source as u16).to_ne_bytes());
        first.key[6..].copy_from_slice(&key.port);
        (self.tags[place], self.slots[place]) = (key.tag(), first);
        if key.width() == 2 {
            let mut second = BackendSlot::default();
            second.key.copy_from_slice(&key.address[4..12]);
            second.entry.mac[..4].copy_from_slice(&key.address[12..]);
            (self.tags[place + 1], self.slots[place + 1]) = (SECOND_SLOT, second);
        }
    }

    fn place_of(&self, key: &BackendKey) -> Option<usize> {
        let tag = key.tag();
        (0..BUCKET_SLOTS).find(|&place| self.tags[place] == tag && self.key_at(place) == *key)
    }

    /// It is the first, so a bucket that has only been added to has no gap that wastes a pair.
    fn free_place(&self, width: usize) -> Option<usize> {
        let is_free = |tags: &[u8]| tags.iter().all(|&tag| tag == FREE);
        Some(width * self.tags.chunks(width).position(is_free)?)
    }

    pub fn taken(&self) -> impl Iterator<Item = (BackendKey, BackendEntry)> {
        let places = (0..BUCKET_SLOTS).filter(|&place| self.tags[place] > SECOND_SLOT);
        places.map(|place| (self.key_at(place), self.slots[place].entry))
    }

    pub fn get(&self, key: &BackendKey) -> Option<BackendEntry> {
        Some(self.slots[self.place_of(key)?].entry)
    }

    /// Adds or changes a backend, and says whether there was room.
    pub fn set(&mut self, key: &BackendKey, entry: BackendEntry) -> bool {
        let place = self.place_of(key).or_else(|| self.free_place(key.width()));
        place.map(|it| self.write_at(it, key, entry)).is_some()
    }

    pub fn remove(&mut self, key: &BackendKey) -> Option<BackendEntry> {
        let place = self.place_of(key)?;
        self.tags[place..][..key.width()].fill(FREE);
        Some(self.slots[place].entry)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

    use super::*;
    use crate::filter::buckets::PLANNED_LOAD;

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
            let width = BackendKey::new(0, numbering(0).1).width();
            let backends = COUNT * (PLANNED_LOAD / width) as u32;
            let left_out = (0..backends).map(numbering).filter(|&(source, address)| {
                let key = BackendKey::new(source, address);
                !buckets[bucket_index(&key, COUNT) as usize].set(&key, BackendEntry::default())
            });
            let left_out = left_out.count() as u32;
            assert!(left_out < backends / 16, "{left_out} of {backends}");
        }
    }

    #[test]
    fn a_bucket_holds_any_mix_of_families_that_it_has_slots_for() {
        for ipv6_count in 0..=BUCKET_SLOTS as u16 / 2 {
            let ipv4 = (0..BUCKET_SLOTS as u16 - 2 * ipv6_count).map(|n| ([10, 0, 0, 1], n).into());
            let ipv6 = (0..ipv6_count).map(|n| ([0xfd00, 0, 1, 2, 3, 4, 5, n], 80).into());
            let backends = ipv4.chain(ipv6).zip(0..).map(|(address, number)| {
                let (mac, sender) = ([number; 6], 1);
                (BackendKey::new(4095, address), BackendEntry { mac, sender })
            });
            let (backends, mut bucket) = (Vec::from_iter(backends), BackendBucket::default());
            assert!(backends.iter().all(|(key, entry)| bucket.set(key, *entry)));
            assert!(!bucket.tags.contains(&FREE));
            assert_eq!(bucket.taken().count(), backends.len());
            assert!(bucket.taken().all(|it| backends.contains(&it)));
            assert!((backends.iter()).all(|(key, entry)| bucket.remove(key) == Some(*entry)));
            assert_eq!(bucket.tags, [FREE; BUCKET_SLOTS]);
        }
    }
}
