//! Making events of what changes. With no reader it keeps nothing and does nothing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::health_table::BackendView;
use evpulse_engine::{Mac, PoolStatus, Reason, Time, Vteps};
use tokio::sync::broadcast;

use super::Control;
use super::report::{backend_status, serving};
use crate::api::{Event, Failure, News, StatusQuery, Subscription};
use crate::config::Config;
use crate::status::{Serving, TenantStatus};

/// A reader may be this many batches behind, each of up to `BATCH` events.
const BACKLOG: usize = 1024;
const BATCH: usize = 32;
/// Tenants are compared at most once in this time for each of them, so that a reader does not slow
/// the start of thousands of sources.
const REST_PER_TENANT: Duration = Duration::from_micros(50);

/// What readers have been told.
pub struct Feed {
    changes: broadcast::Sender<Arc<[Event]>>,
    sequence: u64,
    generation: u64,
    config: Arc<Config>,
    tenants: BTreeMap<String, TenantStatus>,
    tenants_rest_until: Time,
    /// A source has taken a step since they were compared.
    tenants_doubted: bool,
    /// One for each of `config.pools`.
    pools: Vec<Told>,
}

impl Feed {
    pub fn next_wake(&self) -> Option<Time> {
        self.tenants_doubted.then_some(self.tenants_rest_until)
    }
}

struct Told {
    /// [`evpulse_engine::health_table::HealthTable::reviewed`] at the last look; `None` calls for another.
    reviewed: Option<u32>,
    standing: (PoolStatus, Serving),
    backends: Vec<Standing>,
}

/// What is news about a backend, as its round trip is not.
#[derive(PartialEq)]
struct Standing {
    reason: Reason,
    selected: bool,
    drained: bool,
    mac: Option<Mac>,
    vteps: Vteps,
}

impl Standing {
    fn of(view: &BackendView) -> Self {
        Self {
            reason: view.reason,
            selected: view.selected,
            drained: view.drained,
            mac: view.mac,
            vteps: view.vteps.clone(),
        }
    }
}

impl Control {
    pub(super) fn subscribe(&mut self, now: Time) -> Result<Subscription, Failure> {
        let status = self.status(&StatusQuery::default(), now)?;
        let mut feed = self.feed.take().unwrap_or_else(|| {
            let tenants = status.tenants.iter();
            let pools = (0..self.config.pools.len()).filter_map(|place| self.told(place, now));
            Feed {
                changes: broadcast::Sender::new(BACKLOG),
                sequence: 0,
                generation: self.generation,
                config: self.config.clone(),
                tenants: tenants.map(|it| (it.name.clone(), it.clone())).collect(),
                tenants_rest_until: now,
                tenants_doubted: false,
                pools: pools.collect(),
            }
        });
        // Changes go on from the snapshot only if every pool is looked at as of the same moment.
        feed.pools.iter_mut().for_each(|it| it.reviewed = None);
        self.catch_up(&mut feed, true, now);
        let status = Box::new(status);
        let subscription = Subscription {
            snapshot: Event::now(feed.sequence, News::Snapshot { status }),
            changes: feed.changes.subscribe(),
        };
        self.feed = Some(feed);
        Ok(subscription)
    }

    /// Tells readers what has changed. `stepped` says that a source or an uplink may have.
    pub(super) fn announce(&mut self, stepped: bool, now: Time) {
        let read = |feed: &Feed| feed.changes.receiver_count() > 0;
        if let Some(mut feed) = self.feed.take().filter(read) {
            feed.tenants_doubted |= stepped;
            let tenants = feed.next_wake().is_some_and(|due| due <= now);
            self.catch_up(&mut feed, tenants, now);
            self.feed = Some(feed);
        }
    }

    fn catch_up(&self, feed: &mut Feed, tenants: bool, now: Time) {
        let mut news = Vec::new();
        let generation = self.generation;
        let reconfigured = std::mem::replace(&mut feed.generation, generation) != generation;
        if reconfigured {
            news.push(News::Config { generation });
        }
        if reconfigured || tenants {
            self.compare_tenants(feed, &mut news);
            feed.tenants_rest_until = now + REST_PER_TENANT * feed.tenants.len() as u32;
            feed.tenants_doubted = false;
        }
        // A fleet changes the pools within one generation.
        if reconfigured || !Arc::ptr_eq(&feed.config, &self.config) {
            self.relist(feed, &mut news, now);
        }
        for (place, told) in feed.pools.iter_mut().enumerate() {
            let reviewed = self.health_table.reviewed(place);
            if std::mem::replace(&mut told.reviewed, reviewed) != reviewed {
                self.compare_pool(place, told, &mut news, now);
            }
        }
        let mut news = news.into_iter().peekable();
        while news.peek().is_some() {
            let batch = news.by_ref().take(BATCH).map(|news| {
                feed.sequence += 1;
                Event::now(feed.sequence, news)
            });
            // It never waits: a reader that is too far behind loses the oldest batch.
            let _ = feed.changes.send(batch.collect());
        }
    }

    fn compare_tenants(&self, feed: &mut Feed, news: &mut Vec<News>) {
        let mut old = std::mem::take(&mut feed.tenants);
        for tenant in self.tenants() {
            if old.remove(&tenant.name).as_ref() != Some(&tenant) {
                let tenant = tenant.clone();
                news.push(News::Tenant { tenant });
            }
            feed.tenants.insert(tenant.name.clone(), tenant);
        }
        news.extend(old.into_keys().map(|name| News::TenantRemoved { name }));
    }

    /// Follows the pools to a new config.
    fn relist(&self, feed: &mut Feed, news: &mut Vec<News>, now: Time) {
        let before = std::mem::replace(&mut feed.config, self.config.clone());
        let old = before.pools.iter().zip(std::mem::take(&mut feed.pools));
        let mut old: HashMap<_, _> = old.map(|it| (&it.0.name, it)).collect();
        for (place, pool) in self.config.pools.iter().enumerate() {
            match old.remove(&pool.name) {
                Some((was, told)) if was.is_alike(&before, pool, &self.config) => {
                    let reviewed = None;
                    feed.pools.push(Told { reviewed, ..told });
                }
                _ => {
                    feed.pools.extend(self.told(place, now));
                    let pool = self.pool(place, now);
                    news.extend(pool.map(|pool| News::PoolDefined { pool }));
                }
            }
        }
        let gone = before.pools.iter().filter(|it| old.contains_key(&it.name));
        news.extend(gone.map(|it| News::PoolRemoved {
            name: it.name.clone(),
        }));
    }

    fn told(&self, place: usize, now: Time) -> Option<Told> {
        let view = self.health_table.pool(place, now)?;
        Some(Told {
            reviewed: self.health_table.reviewed(place),
            standing: (view.status, serving(view.serving)),
            backends: view.backends.iter().map(Standing::of).collect(),
        })
    }

    fn compare_pool(&self, place: usize, told: &mut Told, news: &mut Vec<News>, now: Time) {
        let Some(view) = self.health_table.pool(place, now) else {
            return;
        };
        let name = || self.config.pools[place].name.clone();
        for (backend, told) in view.backends.into_iter().zip(&mut told.backends) {
            let was = std::mem::replace(told, Standing::of(&backend));
            if was != *told {
                news.push(News::Backend {
                    pool: name(),
                    was: was.reason,
                    backend: backend_status(backend, now),
                });
            }
        }
        let (status, serving) = (view.status, serving(view.serving));
        if std::mem::replace(&mut told.standing, (status, serving)) != (status, serving) {
            news.push(News::Pool {
                name: name(),
                status,
                serving,
            });
        }
    }
}
