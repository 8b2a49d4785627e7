//! Finding out whether someone else has changed the table.
//!
//! It is read only after others' commits, and on a thread of its own, since the kernel's dump of a
//! set takes time that grows with the square of its size. We go on writing meanwhile, so whatever
//! differs there is looked up again before it counts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_engine::Time;

use super::background::Background;
use super::contents::Contents;
use super::elements;
use super::kernel::{Definition, Element, Kernel};
use super::lease::Lease;
use super::sets::{Frontend, Part, SetId, endpoint_bytes};
use crate::output::Clock;

/// While others keep committing to their own tables, audits take about 1 part in this of a core.
const AUDIT_SHARE: u32 = 50;
/// But the rules, frontends and leases are audited this often, however large the table.
const LONGEST_QUICK_PAUSE: Duration = Duration::from_millis(900);

/// An audit of the slots, or of all else. They run apart, since the first can take long.
#[derive(Default)]
struct Reader {
    /// Someone else has committed since the last one began.
    is_due: bool,
    not_before: Time,
    job: Background<Option<Findings>>,
}

/// The keys that differed, and how long it took to read them.
struct Findings {
    suspects: Vec<(SetId, Vec<u8>)>,
    time: Duration,
}

pub struct Audit {
    clock: Clock,
    /// What the last load left.
    definition: Arc<Definition>,
    sets: Vec<SetId>,
    /// The ruleset's generation, if nobody else has committed since it was last read.
    generation: u32,
    quick: Reader,
    slots: Reader,
}

impl Audit {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            definition: Arc::default(),
            sets: Vec::new(),
            generation: 0,
            quick: Reader::default(),
            slots: Reader::default(),
        }
    }

    /// A new table is about to be loaded, when the ruleset has this generation.
    pub fn restart(&mut self, generation: u32) {
        *self = Self {
            generation,
            ..Self::new(self.clock)
        };
    }

    /// We have committed a transaction.
    pub fn committed(&mut self) {
        self.generation = self.generation.wrapping_add(1);
    }

    /// We have changed the rules, which voids an audit that is running.
    pub fn loaded(&mut self, definition: Definition, sets: Vec<SetId>) {
        (self.definition, self.sets) = (Arc::new(definition), sets);
        for reader in [&mut self.quick, &mut self.slots] {
            reader.is_due |= std::mem::take(&mut reader.job).is_running();
        }
    }

    pub fn is_running(&self) -> bool {
        self.quick.job.is_running() || self.slots.job.is_running()
    }

    /// Takes the audit a step further. It fails if someone else has changed the table.
    pub fn step(&mut self, contents: &Contents, kernel: &mut Kernel) -> Result<()> {
        let (clock, now) = (self.clock, (self.clock)());
        let generation = kernel.generation()?;
        let others_committed = std::mem::replace(&mut self.generation, generation) != generation;
        let readers = [
            (&mut self.quick, false, LONGEST_QUICK_PAUSE),
            (&mut self.slots, true, Duration::MAX),
        ];
        for (reader, of_slots, longest_pause) in readers {
            if let Some(findings) = reader.job.finished() {
                let agrees =
                    |(set, key): &(_, Vec<_>)| look_up(contents, kernel, (*set, key), clock);
                let findings = findings.ok().flatten();
                let intact = findings.filter(|it| it.suspects.iter().all(agrees));
                let time = intact.context("someone else changed it")?.time;
                reader.not_before = now + (time * AUDIT_SHARE).min(longest_pause);
            }
            reader.is_due |= others_committed;
            if reader.is_due && now >= reader.not_before && !reader.job.is_running() {
                reader.is_due = false;
                let is_slots = |set: &SetId| matches!(set, SetId::Of(_, Part::Slots(_)));
                let sets = self.sets.iter().copied();
                let sets: Vec<_> = sets.filter(|it| is_slots(it) == of_slots).collect();
                let (definition, contents) = (self.definition.clone(), contents.clone());
                let audit = move || read(&definition, &sets, &contents, clock);
                reader.job.start("nft-audit", audit);
            }
        }
        Ok(())
    }
}

/// `None` if the rules differ.
fn read(
    definition: &Definition,
    sets: &[SetId],
    contents: &Contents,
    clock: Clock,
) -> Result<Option<Findings>> {
    let (mut kernel, start) = (Kernel::open()?, clock());
    // A dump can skip entries while others commit, so one mismatch proves nothing.
    if kernel.definition()? != *definition && kernel.definition()? != *definition {
        return Ok(None);
    }
    let mut suspects = Vec::new();
    for &set in sets {
        let (from, seen, to) = (clock(), kernel.elements(&set.name())?, clock());
        let wrong = seen
            .iter()
            .filter(|it| !agrees(contents, (set, &it.key), Some(it), [from, to]));
        suspects.extend(wrong.map(|it| (set, it.key.clone())));
        let is_missing = |key: &Vec<u8>| seen.binary_search_by_key(&key, |it| &it.key).is_err();
        let missing = keys(contents, set).into_iter().filter(is_missing);
        suspects.extend(missing.map(|key| (set, key)));
    }
    let time = clock().since(start);
    Ok(Some(Findings { suspects, time }))
}

/// The keys that we have written to `set`.
fn keys(contents: &Contents, set: SetId) -> Vec<Vec<u8>> {
    let of_group = |group| {
        contents
            .frontends
            .iter()
            .filter(move |it| it.0.group() == group)
    };
    match set {
        SetId::Of(group, Part::Slots(tier)) => of_group(group)
            .flat_map(|(&frontend, held)| {
                (held.slots[tier as usize].iter())
                    .map(move |it| elements::slot(frontend, it.0, None).key)
            })
            .collect(),
        SetId::Of(group, Part::Leases(tier)) => of_group(group)
            .filter(|(_, held)| held.leases[tier as usize] != Lease::Absent)
            .map(|(frontend, _)| frontend.key())
            .collect(),
        _ => contents.fixed_keys(set).cloned().collect(),
    }
}

/// Whether the kernel now has what it should under one key.
fn look_up(
    contents: &Contents,
    kernel: &mut Kernel,
    (set, key): (SetId, &[u8]),
    clock: Clock,
) -> bool {
    let (from, seen, to) = (clock(), kernel.element(&set.name(), key), clock());
    seen.is_ok_and(|seen| agrees(contents, (set, key), seen.as_ref(), [from, to]))
}

/// Whether `contents` explains what was `seen` under a key between two times.
fn agrees(
    contents: &Contents,
    (set, key): (SetId, &[u8]),
    seen: Option<&Element>,
    [from, to]: [Time; 2],
) -> bool {
    let held = |group| {
        let (frontend, rest) = Frontend::of_key(group, key)?;
        Some((contents.frontends.get(&frontend)?, rest))
    };
    let seen_data = seen.map(|it| &it.data);
    match set {
        SetId::Of(group, Part::Slots(tier)) => {
            let backend = held(group).and_then(|(held, slot)| {
                held.slots[tier as usize].get(u32::from_ne_bytes(slot.try_into().ok()?))
            });
            seen_data == backend.map(|it| Some(endpoint_bytes(it))).as_ref()
        }
        SetId::Of(group, Part::Leases(tier)) => {
            let lease = held(group).map_or(Lease::Absent, |it| it.0.leases[tier as usize]);
            lease.explains(seen.map(|it| it.timeout), from, to)
        }
        _ => seen_data == contents.fixed_element(set, key).map(|it| &it.data),
    }
}
