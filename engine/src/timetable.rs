//! Timers for many small integer ids, where many share an instant.

use std::collections::VecDeque;
use std::marker::PhantomData;

use slab::Slab;

use crate::Time;
use crate::tables::{Id, Sparse};

const NONE: u32 = u32::MAX;

/// At most one timer for each id. Ids due at the same instant form a linked list, so the cost of an
/// operation follows the number of distinct instants, which callers keep small by rounding. Nothing
/// is allocated once it has grown to its working size.
#[derive(Debug)]
pub struct Timetable<I = u32> {
    ids: PhantomData<I>,
    links: Sparse<Link>,
    /// None is empty.
    lists: Slab<List>,
    /// Each list's time and key, sorted.
    instants: VecDeque<(Time, u32)>,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    list: u32,
    before: u32,
    after: u32,
}

#[derive(Clone, Copy, Debug)]
struct List {
    at: Time,
    first: u32,
    last: u32,
}

impl<I> Default for Timetable<I> {
    fn default() -> Self {
        Self {
            ids: PhantomData,
            links: Sparse::default(),
            lists: Slab::new(),
            instants: VecDeque::new(),
        }
    }
}

impl<I: Id> Timetable<I> {
    pub fn earliest(&self) -> Option<Time> {
        self.instants.front().map(|&(at, _)| at)
    }

    pub fn get(&self, id: I) -> Option<Time> {
        Some(self.lists[self.links.get(id.into())?.list as usize].at)
    }

    /// Every id that has a timer.
    pub fn ids(&self) -> impl Iterator<Item = I> {
        let after = |&id: &u32| Some(self.links[id].after).filter(|&id| id != NONE);
        self.instants.iter().flat_map(move |&(_, list)| {
            std::iter::successors(Some(self.lists[list as usize].first), after).map(I::from)
        })
    }

    pub fn set(&mut self, id: I, at: Time) {
        self.cancel(id);
        let id = id.into();
        let (list, before) = match self.find(at) {
            Ok(place) => {
                let list = self.instants[place].1;
                let before = std::mem::replace(&mut self.lists[list as usize].last, id);
                self.links[before].after = id;
                (list, before)
            }
            Err(place) => {
                let (first, last) = (id, id);
                let list = self.lists.insert(List { at, first, last }) as u32;
                self.instants.insert(place, (at, list));
                (list, NONE)
            }
        };
        let after = NONE;
        self.links.insert(
            id,
            Link {
                list,
                before,
                after,
            },
        );
    }

    pub fn cancel(&mut self, id: I) {
        let Some(Link {
            list,
            before,
            after,
        }) = self.links.remove(id.into())
        else {
            return;
        };
        let list = list as usize;
        match before {
            NONE => self.lists[list].first = after,
            _ => self.links[before].after = after,
        }
        match after {
            NONE => self.lists[list].last = before,
            _ => self.links[after].before = before,
        }
        if (before, after) == (NONE, NONE) {
            let at = self.lists.remove(list).at;
            if let Ok(place) = self.find(at) {
                self.instants.remove(place);
            }
        }
    }

    /// Takes the earliest timer that is due by `now`; those of one instant come in the order set.
    pub fn pop(&mut self, now: Time) -> Option<(I, Time)> {
        let &(at, list) = self.instants.front().filter(|next| next.0 <= now)?;
        let first = I::from(self.lists[list as usize].first);
        self.cancel(first);
        Some((first, at))
    }

    fn find(&self, at: Time) -> Result<usize, usize> {
        match self.earliest() {
            Some(earliest) if earliest == at => Ok(0),
            _ => self.instants.binary_search_by_key(&at, |&(at, _)| at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_list_under_random_use() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut timetable = Timetable::<u32>::default();
        let mut model: Vec<(u32, Time)> = Vec::new();
        for _ in 0..50_000 {
            let (id, at) = (random.u32(..40), Time::from_nanos(random.u64(1..12)));
            match random.u8(..4) {
                0 => {
                    timetable.cancel(id);
                    model.retain(|timer| timer.0 != id);
                }
                1 => {
                    let due = model.first().is_some_and(|timer| timer.1 <= at);
                    assert_eq!(timetable.pop(at), due.then(|| model.remove(0)));
                }
                _ => {
                    timetable.set(id, at);
                    model.retain(|timer| timer.0 != id);
                    model.insert(model.partition_point(|timer| timer.1 <= at), (id, at));
                }
            }
            assert!(timetable.ids().eq(model.iter().map(|timer| timer.0)));
            assert_eq!(timetable.earliest(), model.first().map(|timer| timer.1));
        }
    }
}
