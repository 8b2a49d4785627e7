//! What Octavia has been told, and what is still to be sent. Its socket cannot be read back.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evpulse_engine::Time;

use super::status::{Object, Status};
use super::statuses::StatusChanges;

/// The agent takes about 4 ms for each, and a request is small enough to leave in one piece.
pub const BATCH: usize = 100;
/// A request that was given up, or a former writer's, may be applied this much later than ours.
const REPEAT_DELAY: Duration = Duration::from_secs(10);

pub type Batch = Vec<(Object, Status)>;

#[derive(Default)]
pub struct SentStatuses {
    entries: BTreeMap<Object, Entry>,
    /// Another host may have written any object before.
    succeeds: bool,
    /// The entries that are unsent, in the order of [`Entry::priority`].
    unsent: BTreeSet<([bool; 2], Reverse<Object>)>,
    /// The entries by when they were last acknowledged, and by when they are to be repeated.
    told: BTreeSet<(Time, Object)>,
    repeats: BTreeSet<(Time, Object)>,
    not_found: BTreeSet<Object>,
}

struct Entry {
    status: Status,
    /// What the agent last acknowledged and when, unless something else may have been sent since.
    told: Option<(Status, Time)>,
    /// Its status has changed since it was last sent or first wanted, so Octavia is surely wrong.
    changed: bool,
    /// An older request may yet overwrite the next one, which is therefore sent twice.
    contested: bool,
    repeat_at: Option<Time>,
    /// It is no longer labelled, and is forgotten once it has this status.
    leaving: bool,
    not_found: bool,
}

impl Entry {
    fn want(&mut self, status: Status) {
        self.changed |= std::mem::replace(&mut self.status, status) != status;
    }

    /// The lowest goes first.
    fn priority(&self) -> [bool; 2] {
        let failing = matches!(self.status, Status::Error | Status::Degraded);
        [!self.changed, !failing]
    }

    fn is_unsent(&self) -> bool {
        self.told.is_none_or(|(told, _)| told != self.status)
    }
}

/// Adds `key` to `index` or removes it, if there is one.
fn set<K: Ord>(index: &mut BTreeSet<K>, key: Option<K>, present: bool) {
    if let Some(key) = key {
        match present {
            true => index.insert(key),
            false => index.remove(&key),
        };
    }
}

impl SentStatuses {
    pub fn new(succeeds: bool) -> Self {
        Self {
            succeeds,
            ..Self::default()
        }
    }

    /// Replaces the object's entry by what `edit` makes of it, and keeps the indexes true.
    fn edit(&mut self, object: &Object, edit: impl FnOnce(Option<Entry>) -> Option<Entry>) {
        let old = self.entries.remove(object);
        old.iter().for_each(|old| self.index(object, old, false));
        if let Some(new) = edit(old) {
            self.index(object, &new, true);
            self.entries.insert(object.clone(), new);
        }
    }

    fn index(&mut self, object: &Object, entry: &Entry, present: bool) {
        let unsent = entry
            .is_unsent()
            .then(|| (entry.priority(), Reverse(object.clone())));
        set(&mut self.unsent, unsent, present);
        set(
            &mut self.told,
            entry.told.map(|it| (it.1, object.clone())),
            present,
        );
        set(
            &mut self.repeats,
            entry.repeat_at.map(|at| (at, object.clone())),
            present,
        );
        set(
            &mut self.not_found,
            entry.not_found.then(|| object.clone()),
            present,
        );
    }

    pub fn want(&mut self, changes: StatusChanges) {
        for object in &changes.released {
            self.edit(object, |entry| {
                let mut entry = entry?;
                entry.want(entry.status.released(object.level));
                entry.leaving = true;
                (entry.is_unsent() && !entry.not_found).then_some(entry)
            });
        }
        let contested = self.succeeds;
        for (object, status) in changes.wanted {
            // One that is labelled again need not be reset first.
            self.edit(&object, |entry| {
                match (entry.filter(|it| !it.leaving), status) {
                    (entry, None) => entry,
                    (Some(mut entry), Some(status)) => {
                        entry.want(status);
                        Some(entry)
                    }
                    (None, Some(status)) => Some(Entry {
                        status,
                        told: None,
                        changed: false,
                        contested,
                        repeat_at: None,
                        leaving: false,
                        not_found: false,
                    }),
                }
            });
        }
    }

    /// How many statuses Octavia has yet to acknowledge.
    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    /// The next of those: changes, then failures, then the rest. In each, load balancers go before
    /// their parts, in case a stop leaves no time for all.
    pub fn next_unsent(&self) -> Batch {
        self.batch(self.unsent.iter().map(|(_, Reverse(object))| object))
    }

    /// The statuses that are to be sent again, the longest due first.
    pub fn next_repeats(&self, resend: Duration, now: Time) -> Batch {
        let regular = self.told.iter().map(|(at, object)| (*at + resend, object));
        let repeats = self.repeats.iter().map(|(at, object)| (*at, object));
        let mut due: Vec<_> = regular.take(BATCH).chain(repeats.take(BATCH)).collect();
        due.retain(|it| it.0 <= now);
        due.sort();
        self.batch(due.into_iter().map(|it| it.1))
    }

    fn batch<'a>(&self, objects: impl Iterator<Item = &'a Object>) -> Batch {
        let updates = objects.map(|object| (object.clone(), self.entries[object].status));
        let mut batch: Batch = updates.take(BATCH).collect();
        batch.sort();
        batch.dedup();
        batch
    }

    pub fn acknowledged(&mut self, updates: &[(Object, Status)], found: bool, now: Time) {
        for (object, status) in updates {
            self.edit(object, |entry| {
                let mut entry = entry.filter(|it| !it.leaving)?;
                (entry.told, entry.changed) = (Some((*status, now)), false);
                entry.not_found = !found;
                entry.repeat_at.take_if(|at| *at <= now);
                if std::mem::take(&mut entry.contested) {
                    entry.repeat_at = Some(now + REPEAT_DELAY);
                }
                Some(entry)
            });
        }
    }

    /// Any part of a request that failed may have been applied, or may be yet.
    pub fn failed(&mut self, updates: &[(Object, Status)]) {
        for (object, _) in updates {
            self.edit(object, |entry| {
                Some(Entry {
                    told: None,
                    contested: true,
                    ..entry?
                })
            });
        }
    }

    pub fn not_found(&self) -> impl Iterator<Item = &Object> {
        self.not_found.iter()
    }
}
