//! What Octavia has been told, and what it is still owed. Its socket cannot be read back.

use std::collections::BTreeMap;
use std::time::Duration;

use evpulse_engine::Time;

use super::status::{Object, Status, Wanted};

/// The agent takes about 4 ms for each, and a request is small enough to leave in one piece.
pub const BATCH: usize = 100;
/// A request that was given up, or a former writer's, may be applied this much later than ours.
const ECHO: Duration = Duration::from_secs(10);

pub type Batch = Vec<(Object, Status)>;

#[derive(Default)]
pub struct Ledger {
    entries: BTreeMap<Object, Entry>,
    /// Another host may have written any object before.
    succeeds: bool,
}

struct Entry {
    status: Status,
    /// What the agent last acknowledged and when, unless something else may have been sent since.
    told: Option<(Status, Time)>,
    /// Its status has changed since it was last sent or first wanted, so Octavia is surely wrong.
    changed: bool,
    /// An older request may yet overwrite the next one, which is therefore sent twice.
    contested: bool,
    echo_at: Option<Time>,
    /// It is no longer labelled, and is forgotten once it has this status.
    leaving: bool,
    not_found: bool,
}

impl Entry {
    fn want(&mut self, status: Status) {
        self.changed |= std::mem::replace(&mut self.status, status) != status;
    }

    fn is_owed(&self) -> bool {
        self.told.is_none_or(|(told, _)| told != self.status)
    }
}

impl Ledger {
    pub fn new(succeeds: bool) -> Self {
        Self {
            entries: BTreeMap::new(),
            succeeds,
        }
    }

    pub fn want(&mut self, wanted: &Wanted) {
        self.entries.retain(|object, entry| {
            if wanted.contains_key(object) {
                // One that is labelled again owes no farewell.
                return !entry.leaving;
            }
            entry.want(entry.status.released(object.level));
            entry.leaving = true;
            entry.is_owed() && !entry.not_found
        });
        for (object, status) in wanted {
            let Some(status) = *status else { continue };
            if let Some(entry) = self.entries.get_mut(object) {
                entry.want(status);
                continue;
            }
            let entry = Entry {
                status,
                told: None,
                changed: false,
                contested: self.succeeds,
                echo_at: None,
                leaving: false,
                not_found: false,
            };
            self.entries.insert(object.clone(), entry);
        }
    }

    /// How many statuses Octavia has yet to acknowledge.
    pub fn owed(&self) -> usize {
        self.entries.values().filter(|it| it.is_owed()).count()
    }

    /// The next of those: changes, then failures, then the rest. In each, load balancers go before
    /// their parts, in case a stop leaves no time for all.
    pub fn next_owed(&self) -> Batch {
        let entries = self.entries.iter().rev();
        let mut owed: Vec<_> = entries.filter(|(_, entry)| entry.is_owed()).collect();
        let failing = |entry: &Entry| matches!(entry.status, Status::Error | Status::Degraded);
        owed.sort_by_key(|(_, entry)| (!entry.changed, !failing(entry)));
        batch(owed.into_iter())
    }

    /// The statuses that are to be sent again, the longest due first.
    pub fn next_repeats(&self, resend: Duration, now: Time) -> Batch {
        let due_at = |entry: &Entry| {
            let regular = entry.told.map(|(_, at)| at + resend);
            regular.into_iter().chain(entry.echo_at).min()
        };
        let entries = self.entries.iter();
        let due = entries.filter(|(_, entry)| due_at(entry).is_some_and(|at| at <= now));
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|(_, entry)| due_at(entry));
        batch(due.into_iter())
    }

    pub fn acknowledged(&mut self, updates: &[(Object, Status)], found: bool, now: Time) {
        for (object, status) in updates {
            let Some(entry) = self.entries.get_mut(object) else {
                continue;
            };
            (entry.told, entry.changed) = (Some((*status, now)), false);
            entry.not_found = !found;
            entry.echo_at.take_if(|at| *at <= now);
            if std::mem::take(&mut entry.contested) {
                entry.echo_at = Some(now + ECHO);
            }
            if entry.leaving {
                self.entries.remove(object);
            }
        }
    }

    /// Any part of a request that failed may have been applied, or may be yet.
    pub fn failed(&mut self, updates: &[(Object, Status)]) {
        for (object, _) in updates {
            if let Some(entry) = self.entries.get_mut(object) {
                (entry.told, entry.contested) = (None, true);
            }
        }
    }

    pub fn not_found(&self) -> impl Iterator<Item = &Object> {
        let entries = self.entries.iter();
        entries.filter_map(|(object, entry)| entry.not_found.then_some(object))
    }
}

fn batch<'a>(entries: impl Iterator<Item = (&'a Object, &'a Entry)>) -> Batch {
    let updates = entries.map(|(object, entry)| (object.clone(), entry.status));
    let mut batch: Batch = updates.take(BATCH).collect();
    batch.sort();
    batch
}
