//! The VTEPs and nexthop groups that a VNI's rows name, each stored and resolved once.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU32;

use evpulse_engine::Vteps;

use super::nexthops::Nexthops;
use crate::wire::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TargetId(NonZeroU32);

impl TargetId {
    fn slot(self) -> usize {
        self.0.get() as usize - 1
    }
}

struct Slot {
    target: Target,
    vteps: Vteps,
    users: u32,
}

#[derive(Default)]
pub(super) struct Targets {
    slots: Vec<Slot>,
    ids: HashMap<Target, TargetId>,
    free: Vec<TargetId>,
    /// Whether `vteps` may have changed since this was last cleared.
    pub changed: bool,
}

impl Targets {
    pub fn acquire(&mut self, target: Target, nexthops: &Nexthops) -> TargetId {
        if let Some(&id) = self.ids.get(&target) {
            self.slots[id.slot()].users += 1;
            return id;
        }
        let slot = Slot {
            target,
            vteps: nexthops.resolve(target),
            users: 1,
        };
        let next = TargetId(NonZeroU32::MIN.saturating_add(self.slots.len() as u32));
        let id = self.free.pop().unwrap_or(next);
        match self.slots.get_mut(id.slot()) {
            Some(freed) => *freed = slot,
            None => self.slots.push(slot),
        }
        self.ids.insert(target, id);
        self.changed = true;
        id
    }

    pub fn release(&mut self, id: TargetId) {
        let slot = &mut self.slots[id.slot()];
        slot.users -= 1;
        if slot.users == 0 {
            if self.ids.get(&slot.target) == Some(&id) {
                self.ids.remove(&slot.target);
            }
            self.free.push(id);
            self.changed = true;
        }
    }

    /// Parts a deleted nexthop from its rows, so that they do not follow its ID to a new one.
    pub fn retire(&mut self, nexthop: u32) -> Option<TargetId> {
        self.ids.remove(&Target::Nexthop(nexthop))
    }

    /// Whether its nexthop was deleted.
    pub fn is_retired(&self, id: TargetId) -> bool {
        self.ids.get(&self.slots[id.slot()].target) != Some(&id)
    }

    /// Resolves every group again, and returns those that changed.
    pub fn refresh(&mut self, nexthops: &Nexthops) -> BTreeSet<TargetId> {
        let mut changed = BTreeSet::new();
        for (&target, &id) in &self.ids {
            if let Target::Nexthop(_) = target {
                let (slot, vteps) = (&mut self.slots[id.slot()], nexthops.resolve(target));
                if slot.vteps != vteps {
                    slot.vteps = vteps;
                    changed.insert(id);
                    self.changed = true;
                }
            }
        }
        changed
    }

    pub fn get(&self, id: TargetId) -> &Vteps {
        &self.slots[id.slot()].vteps
    }

    pub fn vteps(&self) -> impl Iterator<Item = IpAddr> {
        (self.ids.values()).flat_map(|&id| self.get(id).iter().copied())
    }
}
