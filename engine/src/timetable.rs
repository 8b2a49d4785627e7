//! Timers for many small integer ids, where many share an instant.

use std::collections::VecDeque;

use crate::Time;

const NONE: u32 = u32::MAX;

/// At most one timer for each id. Ids due at the same instant form a linked list, so the cost of an
/// operation follows the number of distinct instants, which callers keep small by rounding. Nothing
/// is allocated once it has grown to its working size.
#[derive(Debug, Default)]
pub struct Timetable {
    links: Vec<Link>,
    /// Sorted by time, and none is empty.
    instants: VecDeque<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    /// Zero when no timer is set.
    at: Time,
    before: u32,
    after: u32,
}

#[derive(Clone, Copy, Debug)]
struct Instant {
    at: Time,
    first: u32,
    last: u32,
}

const UNSET: Link = Link {
    at: Time::ZERO,
    before: NONE,
    after: NONE,
};

impl Timetable {
    pub fn earliest(&self) -> Option<Time> {
        self.instants.front().map(|instant| instant.at)
    }

    pub fn get(&self, id: u32) -> Option<Time> {
        let at = self.links.get(id as usize)?.at;
        (at != Time::ZERO).then_some(at)
    }

    /// Every id that has a timer.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        let after = |&id: &u32| Some(self.links[id as usize].after).filter(|&id| id != NONE);
        (self.instants.iter())
            .flat_map(move |instant| std::iter::successors(Some(instant.first), after))
    }

    pub fn set(&mut self, id: u32, at: Time) {
        self.cancel(id);
        let at = at.max(Time::from_nanos(1));
        if self.links.len() <= id as usize {
            self.links.resize(id as usize + 1, UNSET);
        }
        let before = match self.find(at) {
            Ok(place) => {
                let before = std::mem::replace(&mut self.instants[place].last, id);
                self.links[before as usize].after = id;
                before
            }
            Err(place) => {
                let (first, last) = (id, id);
                self.instants.insert(place, Instant { at, first, last });
                NONE
            }
        };
        let after = NONE;
        self.links[id as usize] = Link { at, before, after };
    }

    pub fn cancel(&mut self, id: u32) {
        if self.get(id).is_none() {
            return;
        }
        let Link { at, before, after } = std::mem::replace(&mut self.links[id as usize], UNSET);
        if before != NONE {
            self.links[before as usize].after = after;
        }
        if after != NONE {
            self.links[after as usize].before = before;
        }
        if before != NONE && after != NONE {
            return;
        }
        let Ok(place) = self.find(at) else { return };
        match (before, after) {
            (NONE, NONE) => drop(self.instants.remove(place)),
            (NONE, _) => self.instants[place].first = after,
            _ => self.instants[place].last = before,
        }
    }

    /// Takes the earliest timer that is due by `now`; those of one instant come in the order set.
    pub fn pop(&mut self, now: Time) -> Option<(u32, Time)> {
        let &Instant { at, first, .. } = self.instants.front().filter(|next| next.at <= now)?;
        self.cancel(first);
        Some((first, at))
    }

    fn find(&self, at: Time) -> Result<usize, usize> {
        match self.instants.front() {
            Some(front) if front.at == at => Ok(0),
            _ => self
                .instants
                .binary_search_by_key(&at, |instant| instant.at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_list_under_random_use() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut timetable = Timetable::default();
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
