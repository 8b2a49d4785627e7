//! The status that each labelled object should have, kept up to date pool by pool.

use std::collections::{BTreeMap, BTreeSet};

use evpulse_engine::{Pool, PoolName, Time};

use super::status::{Level, Object, Wanted};
use super::tree::Tree;
use crate::pools::Pools;

#[derive(Default)]
pub struct Statuses {
    last: Wanted,
    objects_of: BTreeMap<PoolName, Vec<Object>>,
    pools_of: BTreeMap<Object, Vec<PoolName>>,
}

/// What a change to some pools means for Octavia's objects.
#[derive(Default)]
pub struct StatusChanges {
    pub wanted: Wanted,
    /// No pool is labelled with these any more.
    pub released: Vec<Object>,
}

fn objects(pool: &Pool) -> Vec<Object> {
    let labels = pool.backends.iter().filter_map(|it| it.labels.as_deref());
    let members = labels.filter_map(|labels| Level::Member.named_in(labels));
    let parents = Level::OF_POOL.map(|level| level.named_in(&pool.labels));
    members.chain(parents.into_iter().flatten()).collect()
}

impl Statuses {
    /// Decides anew on the objects of the `changed` pools, and on all that share a label with them.
    pub fn update(
        &mut self,
        changed: &BTreeSet<PoolName>,
        pools: &Pools,
        now: Time,
    ) -> StatusChanges {
        let mut unvisited = Vec::new();
        for name in changed {
            for object in self.objects_of.remove(name).into_iter().flatten() {
                self.pools_of
                    .entry(object.clone())
                    .or_default()
                    .retain(|it| it != name);
                unvisited.push(object);
            }
            if let Some(state) = pools.get(name) {
                let objects = objects(&state.pool);
                for object in &objects {
                    self.pools_of
                        .entry(object.clone())
                        .or_default()
                        .push(name.clone());
                }
                unvisited.extend_from_slice(&objects);
                self.objects_of.insert(name.clone(), objects);
            }
        }
        let (mut tree, mut released) = (Tree::default(), Vec::new());
        let (mut seen_objects, mut seen_pools) = (BTreeSet::new(), BTreeSet::new());
        while let Some(object) = unvisited.pop() {
            if !seen_objects.insert(object.clone()) {
                continue;
            }
            let names = &self.pools_of[&object];
            for name in names.iter().filter(|&name| seen_pools.insert(name.clone())) {
                unvisited.extend_from_slice(&self.objects_of[name]);
                pools
                    .get(name)
                    .inspect(|state| tree.add(state, &self.last, now));
            }
            released.extend(names.is_empty().then_some(object));
        }
        let wanted = tree.roll_up(&self.last);
        self.last.extend(wanted.clone());
        for object in &released {
            self.last.remove(object);
            self.pools_of.remove(object);
        }
        StatusChanges { wanted, released }
    }

    pub fn release_all(&mut self) -> StatusChanges {
        StatusChanges {
            released: std::mem::take(self).last.into_keys().collect(),
            ..StatusChanges::default()
        }
    }
}
