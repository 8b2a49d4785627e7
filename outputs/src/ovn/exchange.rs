//! What the output and a database's thread tell each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use evpulse_engine::output::{PoolState, WriterRole};
use evpulse_engine::{PoolName, Time};

use super::interconnect::InterconnectExchange;
use crate::mailbox::Mailbox;
use crate::output::Desired;

/// What has been posted and not yet taken.
#[derive(Default)]
struct Posted {
    /// Counts the posts.
    number: u64,
    role: Option<WriterRole>,
    states: BTreeMap<PoolName, Option<PoolState>>,
    changed: BTreeSet<PoolName>,
}

/// The thread's copy of what the output should be doing.
pub struct Selections {
    pub(super) number: u64,
    pub(super) role: WriterRole,
    pub(super) pools: BTreeMap<PoolName, PoolState>,
}

impl Default for Selections {
    fn default() -> Self {
        Self {
            number: 0,
            role: WriterRole::Standby,
            pools: BTreeMap::new(),
        }
    }
}

#[derive(Default)]
pub(super) struct Report {
    /// The number of the last post that was dealt with.
    pub done: u64,
    pub behind_since: Option<Instant>,
    /// No server will have us, so there is nothing to wait for.
    pub down: bool,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    /// Where the session has posted its statuses too, if it has an interconnect.
    pub interconnect: Option<Arc<InterconnectExchange>>,
}

#[derive(Default)]
pub struct LinkExchange {
    posted: Mailbox<Posted>,
    pub(super) report: Mailbox<Report>,
}

impl LinkExchange {
    /// With `whole`, every pool is posted, and otherwise those that have changed.
    pub fn post(&self, desired: Desired<'_>, whole: bool) {
        (self.report.lock().behind_since).get_or_insert_with(Instant::now);
        let all = desired
            .pools
            .iter()
            .take_while(|_| whole)
            .map(|it| &it.pool.name);
        let changed: Vec<_> = desired.changes.changed.iter().chain(all).collect();
        self.posted.post(|posted| {
            (posted.number, posted.role) = (posted.number + 1, Some(desired.role));
            for name in changed.iter().copied().chain(&desired.changes.renewed) {
                (posted.states).insert(name.clone(), desired.pools.get(name).cloned());
            }
            posted.changed.extend(changed.into_iter().cloned());
        });
    }

    pub(super) fn last_number(&self) -> u64 {
        self.posted.lock().number
    }

    /// Brings `selections` up to date, and gives the pools that have changed. So has one whose
    /// lease ended in `selections` before its renewal was taken.
    pub(super) fn take(&self, selections: &mut Selections, now: Time) -> BTreeSet<PoolName> {
        let mut posted = self.posted.lock();
        selections.number = posted.number;
        selections.role = posted.role.unwrap_or(selections.role);
        for (name, state) in std::mem::take(&mut posted.states) {
            let old = match state {
                Some(state) => selections.pools.insert(name.clone(), state),
                None => selections.pools.remove(&name),
            };
            let lease = old.and_then(|it| it.selection.leases().earliest());
            (posted.changed).extend(lease.is_some_and(|end| end <= now).then_some(name));
        }
        std::mem::take(&mut posted.changed)
    }

    pub(super) async fn posted(&self) {
        self.posted.posted().await;
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::Reason;

    use super::*;
    use crate::testing::{Script, at};

    #[test]
    fn a_renewal_that_is_taken_late_is_a_change() {
        let (exchange, mut selections) = (LinkExchange::default(), Selections::default());
        let mut script = Script::new("web", 1);
        let mut renew = |now| {
            let state = Some(script.select(&[Reason::Ok], now));
            (exchange.posted).post(|it| drop(it.states.insert("web".into(), state)));
            exchange.take(&mut selections, at(now)).len()
        };
        assert_eq!([0, 1, 60, 61].map(&mut renew), [0, 0, 1, 0]);
    }
}
