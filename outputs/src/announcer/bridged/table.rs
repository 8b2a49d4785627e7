//! Keeps one table of `rules` and its elements as they are wanted, whatever others do to it.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use evpulse_engine::{Mac, Time};

use crate::nftables::kernel::{Changes, Definition, Element, Kernel};
use crate::nftables::ruleset::Ruleset;
use crate::output::Clock;

/// The rules are read back this often.
const AUDIT_INTERVAL: Duration = Duration::from_millis(900);
/// An element that is not renewed is written again after this long, in case someone has removed it.
const REWRITE_INTERVAL: Duration = Duration::from_secs(2);
/// The longest kernel tick. A shorter timeout may round to zero, which means "never".
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(10);

/// The name of a map, and a key in it.
pub type Key = (&'static str, Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub mac: Mac,
    pub until: Option<Time>,
}

pub type Elements = BTreeMap<Key, Value>;

struct Loaded {
    kernel: Kernel,
    definition: Definition,
    /// Each with the time when it was written.
    elements: BTreeMap<Key, (Value, Time)>,
    next_audit: Time,
}

pub struct Table {
    ruleset: &'static Ruleset,
    clock: Clock,
    loaded: Option<Loaded>,
}

fn element(key: &[u8], value: Value, now: Time) -> Element {
    Element {
        timeout: value.until.map(|it| it.since(now).max(SHORTEST_TIMEOUT)),
        ..Element::new(key.into(), Some(value.mac.0.into()))
    }
}

fn by_set<'a>(changes: &'a BTreeMap<&str, Changes>) -> Vec<(&'a str, &'a Changes)> {
    changes.iter().map(|(&set, it)| (set, it)).collect()
}

impl Table {
    pub fn new(ruleset: &'static Ruleset, clock: Clock) -> Self {
        Self {
            ruleset,
            clock,
            loaded: None,
        }
    }

    /// The keys that an earlier run left in a set, and when each ends.
    pub fn left_in(&self, set: &str) -> BTreeMap<Vec<u8>, Option<Time>> {
        let now = (self.clock)();
        let elements = Kernel::open_table(self.ruleset.table).and_then(|mut it| it.elements(set));
        let elements = elements.unwrap_or_default().into_iter();
        elements
            .map(|it| (it.key, it.timeout.map(|left| now + left)))
            .collect()
    }

    /// Returns whether someone else had changed the table.
    pub fn write(&mut self, wanted: &Elements) -> io::Result<bool> {
        let was_loaded = self.loaded.is_some();
        let now = (self.clock)();
        if (self.loaded.as_mut()).is_some_and(|it| it.update(wanted, now).unwrap_or(false)) {
            return Ok(false);
        }
        self.loaded = None;
        // A set or a chain of another kind under one of our names fails the first attempt.
        let loaded =
            (self.load(wanted)).or_else(|_| self.remove().and_then(|()| self.load(wanted)));
        self.loaded = Some(loaded?);
        Ok(was_loaded)
    }

    fn load(&self, wanted: &Elements) -> io::Result<Loaded> {
        let (mut kernel, now) = (Kernel::open_table(self.ruleset.table)?, (self.clock)());
        let mut changes = BTreeMap::<_, Changes>::new();
        for ((set, key), &value) in wanted {
            (changes.entry(*set).or_default().add).push(element(key, value, now));
        }
        kernel.define(self.ruleset, &by_set(&changes))?;
        Ok(Loaded {
            definition: kernel.definition()?,
            elements: (wanted.iter().map(|(key, &it)| (key.clone(), (it, now)))).collect(),
            next_audit: now + AUDIT_INTERVAL,
            kernel,
        })
    }

    pub fn remove(&mut self) -> io::Result<()> {
        self.loaded = None;
        remove(self.ruleset)
    }
}

pub fn remove(ruleset: &Ruleset) -> io::Result<()> {
    let mut kernel = Kernel::open_table(ruleset.table)?;
    match kernel.definition() {
        Ok(definition) if definition != Definition::default() => kernel.delete_table(),
        // A kernel without nftables has no table either.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        _ => Ok(()),
    }
}

impl Loaded {
    /// Returns whether the rules were still ours.
    fn update(&mut self, wanted: &Elements, now: Time) -> io::Result<bool> {
        if now >= self.next_audit {
            self.next_audit = now + AUDIT_INTERVAL;
            // A dump can skip entries while others commit, so one mismatch proves nothing.
            if self.kernel.definition()? != self.definition
                && self.kernel.definition()? != self.definition
            {
                return Ok(false);
            }
        }
        let mut changes = BTreeMap::<_, Changes>::new();
        self.elements.retain(|place, &mut (value, written)| {
            let stays = wanted.get(place) == Some(&value) && now.since(written) < REWRITE_INTERVAL;
            if !stays {
                let (set, key) = place;
                (changes.entry(*set).or_default().revive).push(element(key, value, now));
            }
            stays
        });
        for (place @ (set, key), &value) in wanted {
            if !self.elements.contains_key(place) {
                (changes.entry(*set).or_default().add).push(element(key, value, now));
                self.elements.insert(place.clone(), (value, now));
            }
        }
        if !changes.is_empty() {
            self.kernel.change_sets(&by_set(&changes))?;
        }
        Ok(true)
    }
}
