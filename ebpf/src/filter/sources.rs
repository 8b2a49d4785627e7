//! The table of sources, and the bitmaps that spare other traffic a lookup in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::{Bitmap, SourceEntry, SourceKey};
use super::shared::Shared;
use super::table::{self, Table};
use crate::error::Result;

/// bpf/source.h computes the same digests.
const DIGEST_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bit {
    bitmap: Bitmap,
    digest: u16,
}

impl Bit {
    fn new(bitmap: Bitmap, vni: u32, words: impl IntoIterator<Item = u32>) -> Self {
        let mix = |digest: u64, word| (digest ^ u64::from(word)).wrapping_mul(DIGEST_FACTOR);
        let digest = (words.into_iter().fold(u64::from(vni) << 32, mix) >> 48) as u16;
        Self { bitmap, digest }
    }

    /// Those that a frame must find set to be looked up by `key`.
    fn all_of(key: &SourceKey) -> Vec<Self> {
        let half = |at: usize| u32::from(u16::from_ne_bytes([key.mac[at], key.mac[at + 1]]));
        let of_mac = |bitmap| Self::new(bitmap, key.vni, [half(0), half(2) << 16 | half(4)]);
        if key.routed_address().is_none() {
            return vec![of_mac(Bitmap::SourceMacs)];
        }
        let words = key.address.as_chunks().0.iter().copied();
        let words = words.map(u32::from_ne_bytes);
        let of_address = Self::new(Bitmap::SourceAddresses, key.vni, words);
        vec![of_mac(Bitmap::RouterMacs), of_address]
    }

    /// Its word, and its mask there.
    fn place(self, shared: &Shared) -> (&AtomicU64, u64) {
        let words = &shared.globals().bitmaps[self.bitmap as usize];
        (
            &words[usize::from(self.digest / 64)],
            1 << (self.digest % 64),
        )
    }
}

pub struct Sources {
    table: Table<SourceKey, SourceEntry>,
    shared: Arc<Shared>,
    /// How many keys need each bit that is set.
    keys_per_bit: BTreeMap<Bit, u32>,
}

impl Sources {
    pub fn new(table: Table<SourceKey, SourceEntry>, shared: Arc<Shared>) -> Self {
        Self {
            table,
            shared,
            keys_per_bit: BTreeMap::new(),
        }
    }

    pub fn get(&self, key: &SourceKey) -> Option<SourceEntry> {
        self.table.get(key, 0).ok()
    }

    /// `name` is called only on failure.
    pub fn set(
        &mut self,
        key: SourceKey,
        entry: SourceEntry,
        name: impl Fn() -> String,
    ) -> Result<()> {
        let is_new = self.get(&key).is_none();
        let written = table::write(&mut self.table, key, entry, name);
        if is_new && (written.is_ok() || self.get(&key).is_some()) {
            for bit in Bit::all_of(&key) {
                *self.keys_per_bit.entry(bit).or_default() += 1;
                let (word, mask) = bit.place(&self.shared);
                word.fetch_or(mask, Relaxed);
            }
        }
        written
    }

    /// Removes an entry, if it is there.
    pub fn remove(&mut self, key: &SourceKey) -> Result<()> {
        if !table::remove(&mut self.table, key)? {
            return Ok(());
        }
        for bit in Bit::all_of(key) {
            match self.keys_per_bit.get_mut(&bit) {
                Some(keys @ 2..) => *keys -= 1,
                _ => {
                    self.keys_per_bit.remove(&bit);
                    let (word, mask) = bit.place(&self.shared);
                    word.fetch_and(!mask, Relaxed);
                }
            }
        }
        Ok(())
    }
}
