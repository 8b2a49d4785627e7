//! Adding, replacing and removing pools without a gap in service.

use std::sync::Arc;

use super::definitions::Definition;
use super::{HealthTable, MonitorId, PoolId};
use crate::selection::{PoolHandover, SavedSelection, Selection, SelectionChange, Selector};
use crate::{Check, Drained, Fabric, Map, Pool, PoolName, Reason, SendMode, Time, Vni};

/// A pool, with what the health table needs of its tenant and its drains.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolSpec {
    pub pool: Arc<Pool>,
    pub vni: Vni,
    pub send: SendMode,
    pub drained: Drained,
}

pub(super) struct CheckedPool {
    pub spec: PoolSpec,
    /// For each backend in turn, the monitor of each check.
    monitors: Vec<MonitorId>,
    pub selector: Selector,
    /// A change of verdict brings no review before this time.
    pub debounced_until: Time,
}

/// Stands in for the monitor of a disabled backend. No monitor has this id.
const NO_MONITOR: MonitorId = MonitorId(u32::MAX);

impl CheckedPool {
    /// The monitors of the backend at `index`, in the order of the checks, or why it has none.
    pub fn monitors(&self, index: usize) -> Result<&[MonitorId], Reason> {
        let count = self.spec.pool.checks.len();
        match &self.monitors[index * count..][..count] {
            monitors @ [first, ..] if *first != NO_MONITOR => Ok(monitors),
            _ if self.spec.pool.backends[index].enabled => Err(Reason::Unmonitored),
            _ => Err(Reason::Disabled),
        }
    }
}

impl HealthTable {
    /// Adds a pool, or replaces the one of that name. A new pool goes on from `saved`, which an
    /// earlier run of the daemon left.
    pub fn put_pool(
        &mut self,
        spec: PoolSpec,
        saved: Option<&SavedSelection>,
        fabric: &impl Fabric,
        now: Time,
    ) {
        let name = spec.pool.name.clone();
        let known = self.pools_by_name.get(&name).copied();
        // The same addresses in another VNI are other machines.
        let predecessor = known.filter(|&id| self.pools[id].spec.vni == spec.vni);
        let saved = saved.filter(|saved| saved.vni == spec.vni);
        let selector = match (predecessor, saved) {
            (Some(id), _) => {
                let old = &mut self.pools[id].spec;
                if (&old.pool, old.send) == (&spec.pool, spec.send) {
                    if std::mem::replace(old, spec).drained != old.drained {
                        self.review(id, now);
                    }
                    return;
                }
                self.select(id, now);
                self.pools[id].selector.redefined(spec.pool.clone(), now)
            }
            (None, Some(saved)) => Selector::restored(spec.pool.clone(), saved, now),
            (None, None) => Selector::new(spec.pool.clone(), now),
        };
        self.remove_pool(&name);
        self.add_macs(spec.vni, &spec.pool, fabric, now);
        let monitors = self.add_monitors(&spec, predecessor, saved, fabric, now);
        let id = self.pools.insert(CheckedPool {
            spec,
            monitors,
            selector,
            debounced_until: now,
        });
        self.pools_by_name.insert(name.clone(), id);
        self.select(id, now);
        self.reviews.push((name, SelectionChange::Changed));
    }

    /// The monitors of the pool that is about to be inserted.
    fn add_monitors(
        &mut self,
        spec: &PoolSpec,
        predecessor: Option<PoolId>,
        saved: Option<&SavedSelection>,
        fabric: &impl Fabric,
        now: Time,
    ) -> Vec<MonitorId> {
        let Pool {
            backends, checks, ..
        } = &*spec.pool;
        let definition = |check: &Check| Definition {
            check: Arc::new(Check {
                port: None,
                ..check.clone()
            }),
            send: spec.send,
            shared: true,
        };
        let acquire = |check| self.definitions.acquire(definition(check));
        let definitions: Vec<_> = checks.iter().map(acquire).collect();
        let saved_macs: Map<_, _> = saved.iter().flat_map(|it| &it.macs).copied().collect();
        let pool = self.pools.next_id();
        let mut monitors = Vec::with_capacity(backends.len() * checks.len());
        for backend in backends {
            for (check, &definition) in checks.iter().zip(&definitions) {
                if !backend.enabled {
                    monitors.push(NO_MONITOR);
                    continue;
                }
                let (ip, port) = (backend.address().ip(), backend.address().port());
                let host = self.host((spec.vni, ip), saved_macs.get(&ip).copied(), fabric, now);
                let port = check.port.unwrap_or(port);
                let monitor = self.monitor((host, port), definition, predecessor, now);
                let pools = &mut self.monitors[monitor].pools;
                self.monitor_pools.insert(monitor, pools, pool);
                monitors.push(monitor);
            }
        }
        for definition in definitions {
            self.definitions.release(definition);
        }
        monitors
    }

    pub fn remove_pool(&mut self, name: &PoolName) {
        self.retired.extend(self.pools_by_name.remove(name));
    }

    pub(super) fn release_retired(&mut self, fabric: &impl Fabric, now: Time) {
        for id in std::mem::take(&mut self.retired) {
            self.changes_due.cancel(id);
            self.renewals_due.cancel(id);
            let CheckedPool { spec, monitors, .. } = self.pools.remove(id);
            for monitor in monitors.into_iter().rev() {
                self.release(monitor, id, now);
            }
            self.remove_macs(spec.vni, &spec.pool, fabric, now);
        }
    }

    pub(super) fn find_pool(&self, name: &str) -> Option<&CheckedPool> {
        Some(&self.pools[*self.pools_by_name.get(name)?])
    }

    pub fn selection(&self, name: &str) -> Option<Selection> {
        Some(self.find_pool(name)?.selector.selection())
    }

    /// What the next run of the daemon needs in order to leave the pool's outputs as they are.
    pub fn handover(&self, name: &str) -> Option<PoolHandover> {
        let pool = self.find_pool(name)?;
        let first_monitors = (pool.monitors.iter()).step_by(pool.spec.pool.checks.len().max(1));
        let monitors = first_monitors.filter_map(|&id| self.monitors.get(id));
        let hosts = monitors.map(|monitor| &self.hosts[monitor.host]);
        let macs = hosts.filter_map(|host| Some((host.ip, host.discovered_mac()?)));
        Some(PoolHandover {
            selector: pool.selector.clone(),
            vni: pool.spec.vni,
            macs: macs.collect(),
        })
    }
}
