//! What the rules depend on. Everything else in the table is set elements.

use std::collections::{BTreeMap, BTreeSet};

use evpulse_engine::Balance;

use super::sets::Group;

/// Rules are made for trees of at least this depth, and grow in these steps, so that few changes
/// to a pool need new ones.
const LEAST_DEPTH: u32 = 8;
const DEPTH_STEP: u32 = 4;

/// What takes rules of its own, which a group has only once one of its tenants needs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// A frontend of a pool with `announce`.
    Announced,
    /// An announced address of a bridged tenant.
    BridgedVip,
    Mark,
    Snat,
    Vrf,
    /// Looking up a client's hash among the buckets of one depth.
    Buckets(Balance, u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// The groups that have frontends, each with the deepest tree of slots that it can draw from.
    pub depths: BTreeMap<Group, u32>,
    pub features: BTreeSet<(Group, Feature)>,
    pub masquerade: bool,
}

impl Shape {
    pub fn include(&mut self, group: Group, depth: u32, features: &[Feature]) {
        let known = self.depths.entry(group).or_insert(LEAST_DEPTH);
        *known = depth.next_multiple_of(DEPTH_STEP).max(*known);
        self.features.extend(features.iter().map(|&it| (group, it)));
    }

    pub fn has(&self, group: Group, feature: Feature) -> bool {
        self.features.contains(&(group, feature))
    }

    /// The ways to hash that `group` has, each with every depth that it needs.
    pub fn buckets(&self, group: Group) -> impl Iterator<Item = (Balance, u32)> {
        let features = self.features.iter().filter(move |it| it.0 == group);
        features.filter_map(|it| match it.1 {
            Feature::Buckets(balance, depth) => Some((balance, depth)),
            _ => None,
        })
    }

    /// The depth that a frontend of `group` can use. `None` if there are no rules for it.
    pub fn depth_for(&self, group: Group, features: &[Feature]) -> Option<u32> {
        let depth = self.depths.get(&group).copied();
        depth.filter(|_| features.iter().all(|&it| self.has(group, it)))
    }
}
