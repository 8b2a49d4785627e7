//! Compact tables of small integer ids. Each monitor has an entry in several, so every byte counts.

use std::ops::{Deref, Index, IndexMut};

use slab::Slab;
use smallvec::SmallVec;

const NONE: u32 = u32::MAX;
const PAGE: usize = 8;

/// A map that takes memory only around the keys that it has. The pages that it frees are the next
/// to be used, so a few keys that come and go stay in the cache.
#[derive(Debug)]
pub struct Sparse<T> {
    directory: Vec<u32>,
    pages: Slab<Page<T>>,
}

#[derive(Debug)]
struct Page<T> {
    values: [T; PAGE],
    /// A bit for each value that is present.
    present: u8,
}

impl<T> Default for Sparse<T> {
    fn default() -> Self {
        Self {
            directory: Vec::new(),
            pages: Slab::new(),
        }
    }
}

fn split(key: u32) -> (usize, usize) {
    (key as usize / PAGE, key as usize % PAGE)
}

impl<T: Copy> Sparse<T> {
    pub fn get(&self, key: u32) -> Option<&T> {
        let (number, offset) = split(key);
        let page = self.pages.get(*self.directory.get(number)? as usize)?;
        (page.present & 1 << offset != 0).then(|| &page.values[offset])
    }

    pub fn insert(&mut self, key: u32, value: T) {
        let (number, offset) = split(key);
        if self.directory.len() <= number {
            self.directory.resize(number + 1, NONE);
        }
        if self.directory[number] == NONE {
            let (values, present) = ([value; PAGE], 0);
            self.directory[number] = self.pages.insert(Page { values, present }) as u32;
        }
        let page = &mut self.pages[self.directory[number] as usize];
        page.values[offset] = value;
        page.present |= 1 << offset;
    }

    pub fn remove(&mut self, key: u32) -> Option<T> {
        let value = *self.get(key)?;
        let (number, offset) = split(key);
        let place = self.directory[number] as usize;
        self.pages[place].present &= !(1 << offset);
        if self.pages[place].present == 0 {
            self.pages.remove(place);
            self.directory[number] = NONE;
        }
        Some(value)
    }
}

/// For keys that are present.
impl<T> Index<u32> for Sparse<T> {
    type Output = T;

    fn index(&self, key: u32) -> &T {
        let (number, offset) = split(key);
        &self.pages[self.directory[number] as usize].values[offset]
    }
}

impl<T> IndexMut<u32> for Sparse<T> {
    fn index_mut(&mut self, key: u32) -> &mut T {
        let (number, offset) = split(key);
        &mut self.pages[self.directory[number] as usize].values[offset]
    }
}

/// Hands out ids and says whose each is, in a quarter of the room that a [`Slab`] would take.
#[derive(Debug, Default)]
pub struct Owners {
    owners: Vec<u32>,
    free: Vec<u32>,
}

impl Owners {
    pub fn get(&self, id: u32) -> Option<u32> {
        let owner = *self.owners.get(id as usize)?;
        (owner != NONE).then_some(owner)
    }

    pub fn insert(&mut self, owner: u32) -> u32 {
        let id = self.free.pop().unwrap_or_else(|| {
            self.owners.push(NONE);
            self.owners.len() as u32 - 1
        });
        self.owners[id as usize] = owner;
        id
    }

    pub fn remove(&mut self, id: u32) {
        if std::mem::replace(&mut self.owners[id as usize], NONE) != NONE {
            self.free.push(id);
        }
    }
}

/// A list of ids that nearly always has one, in two words.
#[derive(Clone, Debug)]
pub enum Few {
    One(u32),
    Other(Box<[u32]>),
}

impl FromIterator<u32> for Few {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        let ids: SmallVec<[u32; 4]> = ids.into_iter().collect();
        match *ids {
            [id] => Self::One(id),
            _ => Self::Other(ids.into_boxed_slice()),
        }
    }
}

impl Deref for Few {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match self {
            Self::One(id) => std::slice::from_ref(id),
            Self::Other(ids) => ids,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_come_and_go_use_one_page() {
        let mut sparse = Sparse::default();
        for key in (0..10_000).step_by(7) {
            sparse.insert(key, key);
            assert_eq!(sparse.get(key ^ 1), None);
            assert_eq!(sparse.remove(key), Some(key));
        }
        assert!(sparse.pages.is_empty() && sparse.pages.capacity() < 8);
    }

    #[test]
    fn a_freed_id_has_no_owner_and_is_handed_out_once() {
        let mut owners = Owners::default();
        let [first, second] = [7, 8].map(|owner| owners.insert(owner));
        owners.remove(first);
        owners.remove(first);
        assert_eq!([first, second].map(|id| owners.get(id)), [None, Some(8)]);
        assert_eq!([9, 10].map(|owner| owners.insert(owner)), [first, 2]);
    }
}
