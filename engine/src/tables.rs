//! Compact tables of small integer ids. Each monitor has an entry in several, so every byte counts.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::Map;

const NONE: u32 = u32::MAX;
const PAGE: usize = 8;

/// A key of an [`Arena`].
pub trait Id: Copy + Ord + From<u32> + Into<u32> {}

impl<T: Copy + Ord + From<u32> + Into<u32>> Id for T {}

/// Defines a type of [`Id`], so that one table's keys cannot be used in another.
macro_rules! id {
    ($(#[$doc:meta])* $visibility:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        $visibility struct $name(u32);

        impl From<u32> for $name {
            fn from(number: u32) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u32 {
            fn from(id: $name) -> Self {
                id.0
            }
        }
    };
}

pub(crate) use id;

/// Values with ids that it hands out, and uses again once they are free.
pub struct Arena<I, T>(Slab<T>, PhantomData<I>);

impl<I, T> Default for Arena<I, T> {
    fn default() -> Self {
        Self(Slab::new(), PhantomData)
    }
}

impl<I: Id, T> Arena<I, T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The id that the next [`Arena::insert`] gives.
    pub fn next_id(&self) -> I {
        I::from(self.0.vacant_key() as u32)
    }

    pub fn insert(&mut self, value: T) -> I {
        I::from(self.0.insert(value) as u32)
    }

    pub fn remove(&mut self, id: I) -> T {
        self.0.remove(id.into() as usize)
    }

    pub fn get(&self, id: I) -> Option<&T> {
        self.0.get(id.into() as usize)
    }

    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        self.0.get_mut(id.into() as usize)
    }
}

impl<I: Id, T> Index<I> for Arena<I, T> {
    type Output = T;

    fn index(&self, id: I) -> &T {
        &self.0[id.into() as usize]
    }
}

impl<I: Id, T> IndexMut<I> for Arena<I, T> {
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.0[id.into() as usize]
    }
}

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

/// A set of ids that nearly always has one, in four bytes. A [`Sets`] reads and changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Few(u32);

impl Few {
    pub const EMPTY: Self = Self(NONE);
    const SEVERAL: Self = Self(NONE - 1);

    fn only<I: Id>(self) -> Option<I> {
        (self != Self::EMPTY && self != Self::SEVERAL).then(|| I::from(self.0))
    }
}

/// The members of each [`Few`] that has more than one, by the id of its owner.
pub struct Sets<O, I>(Map<u32, BTreeSet<I>>, PhantomData<O>);

impl<O, I> Default for Sets<O, I> {
    fn default() -> Self {
        Self(Map::default(), PhantomData)
    }
}

impl<O: Id, I: Id> Sets<O, I> {
    pub fn insert(&mut self, owner: O, few: &mut Few, id: I) {
        if *few == Few::EMPTY {
            *few = Few(id.into());
        } else if few.only() != Some(id) {
            let ids = self.0.entry(owner.into()).or_default();
            ids.extend(few.only().into_iter().chain([id]));
            *few = Few::SEVERAL;
        }
    }

    pub fn remove(&mut self, owner: O, few: &mut Few, id: I) {
        if few.only() == Some(id) {
            *few = Few::EMPTY;
        } else if *few == Few::SEVERAL
            && let Some(ids) = self.0.get_mut(&owner.into())
            && ids.remove(&id)
            && let (1, Some(&only)) = (ids.len(), ids.first())
        {
            *few = Few(only.into());
            self.0.remove(&owner.into());
            // A reload can give every owner a second member for a moment.
            if self.0.len() < self.0.capacity() / 8 {
                self.0.shrink_to_fit();
            }
        }
    }

    pub fn contains(&self, owner: O, few: Few, id: I) -> bool {
        few.only() == Some(id) || (self.several(owner, few)).is_some_and(|ids| ids.contains(&id))
    }

    pub fn iter(&self, owner: O, few: Few) -> impl Iterator<Item = I> {
        let several = self.several(owner, few).into_iter().flatten();
        few.only().into_iter().chain(several.copied())
    }

    fn several(&self, owner: O, few: Few) -> Option<&BTreeSet<I>> {
        (few == Few::SEVERAL).then(|| &self.0[&owner.into()])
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

    #[test]
    fn a_few_ids_are_a_set_however_many_they_are() {
        let mut sets = Sets::<u32, u32>::default();
        let (mut few, mut model) = (Few::EMPTY, BTreeSet::new());
        for (id, add) in [3, 3, 1, 2, 1]
            .map(|id| (id, true))
            .into_iter()
            .chain([9, 1, 3, 3, 2].map(|id| (id, false)))
        {
            if add {
                sets.insert(7, &mut few, id);
                model.insert(id);
            } else {
                sets.remove(7, &mut few, id);
                model.remove(&id);
            }
            assert!(sets.iter(7, few).eq(model.iter().copied()));
            assert_eq!(sets.contains(7, few, id), add);
            assert_eq!(few == Few::EMPTY, model.is_empty());
        }
        assert!(sets.0.is_empty());
    }

    #[test]
    fn sets_that_are_down_to_one_id_give_their_memory_back() {
        let (mut sets, mut all) = (Sets::<u32, u32>::default(), [Few::EMPTY; 1000]);
        for (owner, few) in (0..).zip(&mut all) {
            sets.insert(owner, few, 1);
            sets.insert(owner, few, 2);
        }
        for (owner, few) in (0..).zip(&mut all) {
            sets.remove(owner, few, 1);
            assert!(sets.iter(owner, *few).eq([2]));
        }
        assert!(sets.0.capacity() < 16);
    }
}
