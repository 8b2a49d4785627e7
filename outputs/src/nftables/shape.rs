//! What the rules depend on. Everything else in the table is set elements.

use std::collections::{BTreeMap, BTreeSet};

use super::sets::Group;

/// Rules are made for trees of at least this depth, and grow in these steps, so that few changes
/// to a pool need new ones.
const LEAST_DEPTH: u32 = 8;
const DEPTH_STEP: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// The groups that have frontends, each with the deepest tree of slots that it can draw from.
    pub depths: BTreeMap<Group, u32>,
    /// The groups in which some tenant has a mark.
    pub marked: BTreeSet<Group>,
    pub masquerade: bool,
}

impl Shape {
    pub fn include(&mut self, group: Group, depth: u32, marked: bool) {
        let known = self.depths.entry(group).or_insert(LEAST_DEPTH);
        *known = depth.next_multiple_of(DEPTH_STEP).max(*known);
        self.marked.extend(marked.then_some(group));
    }

    /// The depth that a frontend of `group` can use. `None` if there are no rules for it.
    pub fn depth_for(&self, group: Group, marked: bool) -> Option<u32> {
        let depth = self.depths.get(&group).copied();
        depth.filter(|_| !marked || self.marked.contains(&group))
    }
}
