//! What we have put in the sets of one copy, and the changes that bring a frontend up to date.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::selection::{Choice, Targets};
use evpulse_engine::{Balance, Time};

use super::elements;
use super::kernel::{Batch, Element};
use super::layout::Service;
use super::lease::Lease;
use super::sets::{Frontend, Part, SetId, TableCopy, Tier};
use super::shape::Shape;
use super::slots::{Arrangement, Slots};

/// A pool's frontends share the slots of its hash, of which this many are kept at hand.
const RECENT_HASHES: usize = 16;

/// What the kernel holds for one frontend.
#[derive(Clone)]
pub struct InstalledFrontend {
    service: Arc<Service>,
    /// One for each of [`Tier::ALL`], and of [`Tier::LEASED`].
    pub slots: [Slots; 3],
    pub leases: [Lease; 2],
    /// Until when each of the leases should last.
    wanted: [Option<Time>; 2],
}

/// A key of one set.
type SetKey = (SetId, Vec<u8>);

/// After a commit has failed, it is wrong about the frontends that the commit was to change.
#[derive(Clone)]
pub struct Contents {
    pub copy: TableCopy,
    pub shape: Shape,
    pub frontends: HashMap<Frontend, InstalledFrontend>,
    /// The elements that frontends want for each key, and how many want each. The kernel has the first.
    fixed: HashMap<SetKey, Vec<(Element, u32)>>,
    /// What the kernel has for the keys of `fixed` that have changed since the last commit.
    uncommitted: HashMap<SetKey, Option<Element>>,
    recent_hashes: VecDeque<Slots>,
}

fn wanted_leases(choice: &Choice) -> [Option<Time>; 2] {
    match &choice.overdue {
        Some(overdue) => [Some(overdue.until), choice.lease],
        None => [choice.lease, Some(Time::ZERO)],
    }
}

impl Contents {
    pub fn empty(copy: TableCopy, shape: Shape) -> Self {
        Self {
            copy,
            shape,
            frontends: HashMap::new(),
            fixed: HashMap::new(),
            uncommitted: HashMap::new(),
            recent_hashes: VecDeque::new(),
        }
    }

    /// The same contents under new rules.
    pub fn with_shape(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    pub fn service(&self, frontend: Frontend) -> Option<&Arc<Service>> {
        self.frontends.get(&frontend).map(|held| &held.service)
    }

    /// Adds to `batch` what gives the frontend this service and these backends. Its leases follow in
    /// [`Self::write_leases`].
    pub fn put(
        &mut self,
        (frontend, service): (Frontend, &Arc<Service>),
        choice: &Choice,
        max_depth: u32,
        batch: &mut Batch,
    ) {
        let old = self.frontends.remove(&frontend);
        if old.as_ref().is_none_or(|old| old.service != *service) {
            self.count_fixed(frontend, service, true);
            old.iter()
                .for_each(|old| self.count_fixed(frontend, &old.service, false));
        }
        let (mut slots, leases) = old.map_or((Default::default(), [Lease::Absent; 2]), |it| {
            (it.slots, it.leases)
        });
        let remaining = choice.overdue.as_ref().map(|it| it.remaining.clone());
        let lists = [
            &choice.serving,
            &remaining.unwrap_or_default(),
            &choice.fallback,
        ];
        let arrangement = service.arrangement(frontend, max_depth);
        let is_hashed = arrangement.balance != Balance::Random;
        let serving_changes = !slots[Tier::Serving as usize].holds(&choice.serving, arrangement);
        for (tier, targets) in Tier::ALL.into_iter().zip(lists) {
            // The rules go on from a hash's `remaining` to its `serving`, so that one late result
            // costs that backend's slots and not the whole pool's.
            let is_overlay = is_hashed && tier == Tier::Remaining;
            let old: &Slots = &slots[tier as usize];
            if old.holds(targets, arrangement) && !(is_overlay && serving_changes) {
                slots[tier as usize].share(targets);
                continue;
            }
            let mut new = match is_hashed {
                true => self.hashed(targets, arrangement),
                false => old.rearranged(targets, max_depth),
            };
            if is_overlay {
                new = new.differing_from(&slots[Tier::Serving as usize]);
            }
            self.change_slots(frontend, tier, [old, &new], batch);
            slots[tier as usize] = new;
        }
        let held = InstalledFrontend {
            service: service.clone(),
            slots,
            leases,
            wanted: wanted_leases(choice),
        };
        self.frontends.insert(frontend, held);
    }

    fn hashed(&mut self, targets: &Targets, arrangement: Arrangement) -> Slots {
        let known = (self.recent_hashes.iter()).find(|it| it.holds(targets, arrangement));
        known.cloned().unwrap_or_else(|| {
            let slots = Slots::hashed(targets, arrangement);
            self.recent_hashes.truncate(RECENT_HASHES - 1);
            self.recent_hashes.push_front(slots.clone());
            slots
        })
    }

    /// False if the copy does not have the frontend.
    pub fn renew(&mut self, frontend: Frontend, choice: &Choice) -> bool {
        let held = self.frontends.get_mut(&frontend);
        held.map(|held| held.wanted = wanted_leases(choice))
            .is_some()
    }

    pub fn remove(&mut self, frontend: Frontend, batch: &mut Batch) {
        let Some(held) = self.frontends.remove(&frontend) else {
            return;
        };
        self.count_fixed(frontend, &held.service, false);
        for (tier, old) in Tier::ALL.into_iter().zip(&held.slots) {
            self.change_slots(frontend, tier, [old, &Slots::default()], batch);
        }
        for (tier, old) in Tier::LEASED.into_iter().zip(held.leases) {
            change_lease(self.copy, (frontend, tier), [old, Lease::Absent], batch);
        }
    }

    fn change_slots(
        &self,
        frontend: Frontend,
        tier: Tier,
        [old, new]: [&Slots; 2],
        batch: &mut Batch,
    ) {
        let changes = batch.set(self.copy, frontend.set(Part::Slots(tier)));
        let gone = old
            .iter()
            .filter(|&(slot, backend)| new.get(slot) != Some(backend));
        (changes.delete).extend(gone.map(|(slot, _)| elements::slot(frontend, slot, None)));
        let come = new
            .iter()
            .filter(|&(slot, backend)| old.get(slot) != Some(backend));
        (changes.add)
            .extend(come.map(|(slot, backend)| elements::slot(frontend, slot, Some(backend))));
    }

    fn count_fixed(&mut self, frontend: Frontend, service: &Service, wanted: bool) {
        for (set, element) in elements::fixed(frontend, service) {
            let key = (set, element.key.clone());
            let known = self.fixed.entry(key.clone()).or_default();
            (self.uncommitted.entry(key)).or_insert_with(|| known.first().map(|it| it.0.clone()));
            match known.iter_mut().find(|it| it.0 == element) {
                Some((_, count)) if wanted => *count += 1,
                Some((_, count)) => *count -= 1,
                None => known.push((element, 1)),
            }
            known.retain(|it| it.1 > 0);
        }
    }

    /// How many fixed elements [`Self::write_fixed`] may have to change.
    pub fn uncommitted(&self) -> usize {
        self.uncommitted.len()
    }

    /// Adds to `batch` the fixed elements that differ, now that every frontend of it has been counted.
    pub fn write_fixed(&mut self, batch: &mut Batch) {
        for (key, old) in std::mem::take(&mut self.uncommitted) {
            let new = self.fixed_element(key.0, &key.1).cloned();
            if new.is_none() {
                self.fixed.remove(&key);
            }
            if old != new {
                let changes = batch.set(self.copy, key.0);
                changes
                    .delete
                    .extend(old.map(|old| Element::new(old.key, None)));
                changes.add.extend(new);
            }
        }
    }

    pub fn fixed_element(&self, set: SetId, key: &[u8]) -> Option<&Element> {
        Some(&self.fixed.get(&(set, key.to_vec()))?.first()?.0)
    }

    pub fn fixed_keys(&self, set: SetId) -> impl Iterator<Item = &Vec<u8>> {
        self.fixed
            .keys()
            .filter(move |it| it.0 == set)
            .map(|it| &it.1)
    }

    /// Adds to `batch` those leases of `frontends` that are due, cut short by `margin`.
    pub fn write_leases(
        &mut self,
        frontends: &[Frontend],
        margin: Duration,
        batch: &mut Batch,
        now: Time,
    ) {
        for frontend in frontends {
            let Some(held) = self.frontends.get_mut(frontend) else {
                continue;
            };
            for (tier, lease) in Tier::LEASED.into_iter().zip(&mut held.leases) {
                let wanted = held.wanted[tier as usize];
                if lease.is_due(wanted, now) {
                    let old = std::mem::replace(lease, Lease::new(wanted, now, margin));
                    change_lease(self.copy, (*frontend, tier), [old, *lease], batch);
                }
            }
        }
    }

    /// The kernel had the leases of `frontends` by `now`. Keeps those that may outlast their result.
    pub fn confirm_leases(&mut self, frontends: &mut Vec<Frontend>, now: Time) {
        frontends.retain(|frontend| {
            self.frontends.get_mut(frontend).is_some_and(|held| {
                held.leases.iter_mut().for_each(|lease| lease.confirm(now));
                (held.leases.iter().zip(held.wanted)).any(|(lease, wanted)| lease.overruns(wanted))
            })
        });
    }
}

fn change_lease(
    copy: TableCopy,
    (frontend, tier): (Frontend, Tier),
    [old, new]: [Lease; 2],
    batch: &mut Batch,
) {
    if old == new {
        return;
    }
    let changes = batch.set(copy, frontend.set(Part::Leases(tier)));
    let element = |timeout| Element {
        timeout,
        ..Element::new(frontend.key(), None)
    };
    (changes.revive).extend((old != Lease::Absent).then(|| element(None)));
    (changes.add).extend((new != Lease::Absent).then(|| element(new.timeout())));
}
