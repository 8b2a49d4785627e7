//! Logging changes of health, so that the log stays readable when thousands change at once.

use std::collections::BTreeMap;
use std::time::Duration;

use evpulse_config::HostSettings;
use evpulse_engine::health_table::Transition;
use evpulse_engine::node::Node;
use evpulse_engine::{PoolName, State, Time};

use super::detail;
use super::pool_log::{PoolNews, RefusingPools};
use super::probes_link::request;
use crate::schema::Shortage;

/// In each window this many changes get a line each, and the rest share one.
const WINDOW: Duration = Duration::from_secs(5);
const LINES: usize = 50;

#[derive(Default)]
pub struct TransitionLog {
    window_ends: Time,
    lines: usize,
    /// Changes that got no line, by their state and reason.
    skipped: BTreeMap<String, usize>,
    pools: RefusingPools,
    changed_pools: Vec<PoolName>,
    /// Pools have lines of their own, so that their backends' do not crowd them out.
    pool_lines: usize,
    /// The pools that got no line: those that began to refuse, and those that serve again.
    skipped_pools: (usize, usize),
    is_stopping: bool,
}

impl TransitionLog {
    pub fn next_wake(&self) -> Option<Time> {
        (!self.skipped.is_empty() || self.skipped_pools != (0, 0)).then_some(self.window_ends)
    }

    pub fn pool_changed(&mut self, name: PoolName) {
        if !self.is_stopping {
            self.changed_pools.push(name);
        }
    }

    /// A stop ends every lease, which is no news of any one pool.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn record(
        &mut self,
        transitions: Vec<Transition>,
        (node, host): (&Node, &HostSettings),
        now: Time,
    ) {
        if now >= self.window_ends {
            self.summarise();
            (self.window_ends, self.lines, self.pool_lines) = (now + WINDOW, 0, 0);
        }
        // One kind of unknown turning into another is not worth a line.
        let is_logged = |change: &Transition| {
            [change.from, change.to].map(|r| r.state()) != [State::Unknown; 2]
        };
        for change in transitions.into_iter().filter(is_logged) {
            let (state, reason) = (change.to.state(), change.to);
            self.lines += 1;
            if self.lines > LINES {
                *self.skipped.entry(format!("{state}/{reason}")).or_default() += 1;
                continue;
            }
            let tenant = node.tenant_with_vni(change.vni).map_or("", |it| &it.name);
            let backend = change.address;
            // Pools share the monitor, so its check has no one number.
            let (kind, is_in_list) = (&change.check.kind, change.is_in_list);
            let check = (is_in_list || kind.data().is_some()).then(|| kind.check_type().word());
            let request = kind.data().map(|it| request(it));
            let failure = (change.failure).map(|it| detail::failure_words(it, &change.check));
            let detail = failure.or(change.detail.map(detail::words));
            let good_news = if is_in_list {
                "passes a check"
            } else {
                "is up"
            };
            match state {
                State::Up => tracing::info!(
                    tenant, %backend, %state, %reason, check, request, "backend {good_news}"
                ),
                _ => tracing::warn!(
                    tenant, %backend, %state, %reason, check, request, detail, "backend is {state}"
                ),
            }
        }
        for name in std::mem::take(&mut self.changed_pools) {
            if let Some(news) = self.pools.update(&name, (node, host), now) {
                self.log_pool(&name, news, node);
            }
        }
    }

    fn log_pool(&mut self, pool: &str, news: PoolNews, node: &Node) {
        self.pool_lines += 1;
        let tenant = node.pool(pool).map(|it| &*it.pool.tenant);
        match (news, self.pool_lines > LINES) {
            (PoolNews::Refuses(_), true) => self.skipped_pools.0 += 1,
            (PoolNews::ServesAgain, true) => self.skipped_pools.1 += 1,
            (PoolNews::Refuses(refusals), false) => {
                for Shortage { cause, problem, .. } in refusals {
                    tracing::warn!(tenant, pool, %cause, "pool {pool} is down: {problem}");
                }
            }
            (PoolNews::ServesAgain, false) => {
                tracing::info!(tenant, pool, "pool {pool} takes new connections again");
            }
        }
    }

    fn summarise(&mut self) {
        let (refusing, serving) = std::mem::take(&mut self.skipped_pools);
        if refusing + serving > 0 {
            tracing::warn!(
                refusing,
                serving,
                "more pools began or ceased to refuse new connections than are logged one by one"
            );
        }
        let skipped = std::mem::take(&mut self.skipped);
        let total: usize = skipped.values().sum();
        let counts = skipped
            .iter()
            .map(|(what, count)| format!("{count} {what}"));
        if total > 0 {
            let changes = counts.collect::<Vec<_>>().join(", ");
            tracing::warn!(
                total,
                changes,
                "more backends changed than are logged one by one"
            );
        }
    }
}
