//! Warnings of the pools whose checks some hosts lack, where that costs a verdict or an output.

use std::collections::BTreeMap;

use super::mirror::{Mirror, Stored};
use super::record::{HostRecord, Key, PoolRecord};
use crate::PoolName;

/// Of the pools that have a warning, this many get it shown.
const SHOWN_WARNINGS: usize = 3;

#[derive(Default)]
pub(super) struct Shortfalls(BTreeMap<PoolName, String>);

impl Shortfalls {
    pub fn review(&mut self, name: &PoolName, mirror: &Mirror) {
        let record = mirror.get(&Key::Pool(name.clone())).and_then(Stored::pool);
        let record = record.filter(|it| !it.needs.is_empty());
        match record.and_then(|it| warning(it, mirror)) {
            Some(warning) => self.0.insert(name.clone(), warning),
            None => self.0.remove(name),
        };
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.values().take(SHOWN_WARNINGS).cloned()
    }
}

/// Whether a host's new record changes no warning.
pub(super) fn are_alike(old: &HostRecord, new: &HostRecord) -> bool {
    (&old.checks, &old.outputs, old.balancing) == (&new.checks, &new.outputs, new.balancing)
        && old.tenants.keys().eq(new.tenants.keys())
}

fn warning(record: &PoolRecord, mirror: &Mirror) -> Option<String> {
    let name = &record.pool.name;
    if !mirror.live_hosts().any(|it| it.1.can_observe(record)) {
        let (tenant, needs) = (&record.pool.tenant, &record.needs);
        return Some(format!(
            "pool {name:?} has no observer: no live host with a source in tenant {tenant:?} has {needs}"
        ));
    }
    mirror.live_hosts().find_map(|(host, it)| {
        let lacking = Some(it.lacks_for_outputs(record)).filter(|it| !it.is_empty())?;
        Some(format!(
            "pool {name:?} is left out of any output of the host {host}, which lacks {lacking}"
        ))
    })
}
