//! Making events of what changes. It exists only while someone reads them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::health_table::{BackendView, PoolView};
use evpulse_engine::node::{Node, RunningPool};
use evpulse_engine::{
    DataFailure, Detail, Mac, Path, Pool, PoolName, PoolStatus, Reason, Time, Vteps,
};
use evpulse_netlink::View;
use tokio::sync::broadcast;

use super::pools;
use super::reporter::Reporter;
use crate::message::Subscription;
use crate::schema::{CheckNumber, Event, EventBody, Serving, Shortage, Status, TenantStatus};

/// A reader may be this many batches behind, each of up to `BATCH` events.
const BACKLOG: usize = 1024;
const BATCH: usize = 32;
/// Tenants are compared at most once in this time for each of them, so that a reader does not slow
/// the start of thousands of sources.
const DEBOUNCE_PER_TENANT: Duration = Duration::from_micros(50);

/// What readers have been told, and what may have changed since.
pub struct Feed {
    events: broadcast::Sender<Arc<[Event]>>,
    sequence: u64,
    generation: u64,
    tenants: BTreeMap<String, TenantStatus>,
    tenants_changed: bool,
    tenants_not_before: Time,
    pools: HashMap<PoolName, ToldPool>,
    changed_pools: BTreeSet<PoolName>,
}

struct ToldPool {
    definition: Arc<Pool>,
    state: (PoolStatus, Serving, Vec<Shortage>),
    backends: Vec<ToldBackend>,
}

/// All that makes an event when it changes. A round trip does not.
#[derive(PartialEq)]
struct ToldBackend {
    reason: Reason,
    detail: Option<Detail>,
    failure: Option<DataFailure>,
    failed_check: Option<CheckNumber>,
    selected: bool,
    drained: bool,
    mac: Option<Mac>,
    vteps: Vteps,
    /// Its path, if that follows a route.
    route: Option<Path>,
}

impl ToldPool {
    fn of(running: &RunningPool, view: &PoolView, daemon: &Reporter<'_>) -> Self {
        let shortages = daemon.supply(running).map(|it| it.shortages());
        let backend = |view: &BackendView| ToldBackend {
            reason: view.reason,
            detail: view.detail_of_verdict(),
            failure: view.failure_of_verdict(),
            failed_check: pools::failed_check(&running.pool, view),
            selected: view.selected,
            drained: view.drained,
            mac: view.mac,
            vteps: view.vteps.clone(),
            route: view.path.clone().filter(|it| it.prefix_len().is_some()),
        };
        Self {
            definition: running.pool.clone(),
            state: (
                view.status,
                view.serving.into(),
                shortages.unwrap_or_default(),
            ),
            backends: view.backends.iter().map(backend).collect(),
        }
    }
}

impl Feed {
    pub fn new(daemon: &Reporter<'_>) -> Self {
        let (node, fabric, now) = (daemon.node, daemon.fabric, daemon.now);
        let told = |it: &RunningPool| {
            Some((
                it.pool.name.clone(),
                ToldPool::of(it, &node.pool_view(it, now)?, daemon),
            ))
        };
        Self {
            events: broadcast::Sender::new(BACKLOG),
            sequence: 0,
            generation: daemon.run.generation,
            tenants: pools::tenants(node, fabric)
                .map(|it| (it.name.clone(), it))
                .collect(),
            tenants_changed: false,
            tenants_not_before: now,
            pools: node.pools(None).filter_map(told).collect(),
            changed_pools: BTreeSet::new(),
        }
    }

    /// Adds a reader, who starts with the `status` that `daemon` has given.
    pub fn subscribe(&mut self, status: Status, daemon: &Reporter<'_>) -> Subscription {
        // Events go on from the snapshot only if everything is looked at as of the same moment.
        self.changed_pools.extend(self.pools.keys().cloned());
        (self.tenants_changed, self.tenants_not_before) = (true, daemon.now);
        self.send(daemon);
        let status = Box::new(status);
        Subscription {
            snapshot: Event::now(self.sequence, EventBody::Snapshot { status }),
            changes: self.events.subscribe(),
        }
    }

    pub fn has_readers(&self) -> bool {
        self.events.receiver_count() > 0
    }

    pub fn pool_changed(&mut self, name: PoolName) {
        self.changed_pools.insert(name);
    }

    pub fn tenants_changed(&mut self) {
        self.tenants_changed = true;
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.tenants_changed.then_some(self.tenants_not_before)
    }

    /// Tells readers what has changed.
    pub fn send(&mut self, daemon: &Reporter<'_>) {
        let (node, generation, now) = (daemon.node, daemon.run.generation, daemon.now);
        let mut bodies = Vec::new();
        let reconfigured = mem::replace(&mut self.generation, generation) != generation;
        if reconfigured {
            bodies.push(EventBody::Config { generation });
        }
        if self
            .next_wake()
            .is_some_and(|due| reconfigured || due <= now)
        {
            self.compare_tenants(node, daemon.fabric, &mut bodies);
            self.tenants_not_before = now + DEBOUNCE_PER_TENANT * self.tenants.len() as u32;
            self.tenants_changed = false;
        }
        // Pools come in the order of the status, and the removed ones last.
        let mut names = Vec::from_iter(mem::take(&mut self.changed_pools));
        names.sort_by_cached_key(|name| node.pool(name).map(|it| it.listing).ok_or(()));
        for name in names {
            self.compare_pool(name, daemon, &mut bodies);
        }
        let mut bodies = bodies.into_iter().peekable();
        while bodies.peek().is_some() {
            let batch = bodies.by_ref().take(BATCH).map(|body| {
                self.sequence += 1;
                Event::now(self.sequence, body)
            });
            // It never waits: a reader that is too far behind loses the oldest batch.
            let _ = self.events.send(batch.collect());
        }
    }

    fn compare_tenants(&mut self, node: &Node, fabric: &View, bodies: &mut Vec<EventBody>) {
        let mut old = mem::take(&mut self.tenants);
        for tenant in pools::tenants(node, fabric) {
            if old.remove(&tenant.name).as_ref() != Some(&tenant) {
                let tenant = tenant.clone();
                bodies.push(EventBody::Tenant { tenant });
            }
            self.tenants.insert(tenant.name.clone(), tenant);
        }
        bodies.extend(
            old.into_keys()
                .map(|name| EventBody::TenantRemoved { name }),
        );
    }

    fn compare_pool(&mut self, name: PoolName, daemon: &Reporter<'_>, bodies: &mut Vec<EventBody>) {
        let (node, fabric, now) = (daemon.node, daemon.fabric, daemon.now);
        let old = self.pools.remove(&name);
        let Some((running, view)) = node
            .pool(&name)
            .and_then(|it| Some((it, node.pool_view(it, now)?)))
        else {
            return bodies.extend(old.map(|_| EventBody::PoolRemoved {
                name: name.to_string(),
            }));
        };
        let new = ToldPool::of(running, &view, daemon);
        match old.filter(|old| old.definition == new.definition) {
            None => bodies.push(EventBody::PoolDefined {
                pool: pools::pool(running, (view, new.state.2.clone()), fabric, now),
            }),
            Some(old) => {
                let backends = view.backends.into_iter().enumerate();
                let changed =
                    backends.filter(|&(index, _)| old.backends[index] != new.backends[index]);
                bodies.extend(changed.map(|(index, view)| EventBody::Backend {
                    pool: name.to_string(),
                    was: old.backends[index].reason,
                    backend: pools::backend(running, index, view, fabric, now),
                }));
                if old.state != new.state {
                    let (name, (status, serving, shortages)) =
                        (name.to_string(), new.state.clone());
                    bodies.push(EventBody::Pool {
                        name,
                        status,
                        serving,
                        shortages,
                    });
                }
            }
        }
        self.pools.insert(name, new);
    }
}
