//! Reviewing a pool: expiring its old results, selecting anew, and renewing its lease.

use std::time::Duration;

use smallvec::SmallVec;

use super::lists::deciding_check;
use super::{EXPIRY_MARGIN, HealthTable, MonitorId, PoolId};
use crate::selection::{MemberResult, SelectionChange, Timing};
use crate::{Pool, Reason, Time};

/// Reviews of a large pool are this far apart for each member, which keeps them a small part of the
/// time when thousands of backends change at once.
const DEBOUNCE_PER_MEMBER: Duration = Duration::from_nanos(500);
/// When backends come up in many pools at once, as at a start, the reviews of those pools are spaced
/// by this for each member, after a burst. Each then takes in several, and no failure waits for them.
const RECOVERY_PACE_PER_MEMBER: Duration = Duration::from_micros(4);
const RECOVERY_BURST: Duration = Duration::from_millis(50);
const MAX_RECOVERY_DELAY: Duration = Duration::from_secs(1);
/// The leases of about this many members are renewed together, so that a new verdict never waits
/// for the renewals of all pools, here or in an output.
const RENEWALS_PER_TURN: usize = 4096;

impl HealthTable {
    /// A member of the pool has a new verdict, which is `reason`.
    pub(super) fn review_soon(&mut self, id: PoolId, reason: Reason, now: Time) {
        // A pool that is still being added is reviewed when it is whole.
        let Some(pool) = self.pools.get(id) else {
            return;
        };
        let (planned, mut due) = (self.changes_due.get(id), pool.debounced_until.max(now));
        if reason == Reason::Ok && planned.is_none() {
            let backlog_ends = (self.recoveries_paced_until).clamp(now, now + MAX_RECOVERY_DELAY);
            due = due.max(backlog_ends - RECOVERY_BURST);
            let members = pool.spec.pool.backends.len() as u32;
            self.recoveries_paced_until = backlog_ends + RECOVERY_PACE_PER_MEMBER * members;
        }
        if planned.is_none_or(|planned| reason != Reason::Ok && due < planned) {
            self.changes_due.set(id, due);
        }
    }

    pub(super) fn review_due(&mut self, now: Time) {
        while let Some((pool, _)) = self.changes_due.pop(now) {
            self.review(pool, now);
        }
        let mut members = 0;
        while members < RENEWALS_PER_TURN
            && let Some((pool, _)) = self.renewals_due.pop(now)
        {
            members += 1 + self.pools[pool].spec.pool.backends.len();
            self.review(pool, now);
        }
    }

    pub(super) fn review(&mut self, id: PoolId, now: Time) {
        let change = self.select(id, now);
        (self.reviews).push((self.pools[id].spec.pool.name.clone(), change));
    }

    pub(super) fn select(&mut self, id: PoolId, now: Time) -> SelectionChange {
        let count = self.pools[id].spec.pool.backends.len();
        let mut results: Vec<_> = (0..count).map(|it| self.result(id, it, now)).collect();
        let doubt_end = self.mark_doubts(id, &mut results, now);

        let pool = &mut self.pools[id];
        let max_ages = pool.spec.pool.checks.iter().map(|check| check.max_age);
        let horizon = max_ages.min().map(|max_age| now + max_age + self.grace);
        let timing = Timing {
            cut_off: now + EXPIRY_MARGIN,
            waits_from: now,
            horizon,
        };
        let change = pool.selector.select(&results, timing);

        pool.debounced_until = now + DEBOUNCE_PER_MEMBER * count as u32;
        self.changes_due.cancel(id);
        let expiries = results.iter().filter_map(|result| result.expires);
        let ends = expiries
            .chain(horizon)
            .chain(pool.selector.inherited_until());
        // Pool ids are dense, so pools of one size fill a group before the next begins.
        let group = (u32::from(id) as usize * (1 + count) / RENEWALS_PER_TURN) as u32;
        let renewal = ends.min().map(|end| next_review(end, group, now));
        match renewal.into_iter().chain(doubt_end).min() {
            Some(due) => self.renewals_due.set(id, due),
            None => self.renewals_due.cancel(id),
        }
        change
    }

    fn result(&mut self, pool: PoolId, index: usize, now: Time) -> MemberResult {
        let (reason, expires, check) = match self.pools[pool].monitors(index) {
            Ok(&[id]) => {
                let (reason, expires) = self.monitor_result(id, now);
                (reason, expires, None)
            }
            Ok(ids) => {
                let ids = SmallVec::<[_; Pool::MAX_CHECKS]>::from_slice(ids);
                let results = ids.iter().map(|&id| self.monitor_result(id, now));
                let results: SmallVec<[_; Pool::MAX_CHECKS]> = results.collect();
                let checks = &self.pools[pool].spec.pool.checks;
                let check = deciding_check(checks, results.iter().map(|it| it.0));
                let expires = results.iter().filter_map(|it| it.1).min();
                (results[check].0, expires, u8::try_from(check).ok())
            }
            Err(reason) => (reason, None, None),
        };
        let spec = &self.pools[pool].spec;
        MemberResult {
            reason,
            expires,
            check,
            is_doubted: false,
            drained: spec.drained.contains(&spec.pool.backends[index].address()),
        }
    }

    /// The monitor's verdict, and when its result expires unless it has.
    #[inline]
    fn monitor_result(&mut self, id: MonitorId, now: Time) -> (Reason, Option<Time>) {
        self.update_verdict(id, now);
        let monitor = &self.monitors[id];
        let expiry = monitor.best(now).and_then(|it| it.outcome.expiry());
        let expiry = expiry.filter(|&at| at > now + EXPIRY_MARGIN);
        (monitor.reason, expiry.map(|at| at + self.grace))
    }

    /// Ends the health table's work, and sets what outputs are left with. With a `grace`, selections
    /// stand that much longer than their results would. Waits get no longer, since one that came
    /// from the last run has had its grace. Without, each pool falls to `when_stale` now.
    pub fn hand_over(&mut self, grace: Option<Duration>, now: Time) {
        self.grace = grace.unwrap_or_default();
        for (name, id) in self.pools_by_name.clone() {
            self.select(id, now);
            if grace.is_none() {
                self.pools[id].selector.lapse();
            }
            self.reviews.push((name, SelectionChange::Changed));
        }
    }
}

/// Early enough to renew a lease that ends at `expiry`, or to expire its result in time. It is on a
/// grid, so that outputs are written once for a `group` of pools, and each group's grid is a step
/// from the last one's.
fn next_review(expiry: Time, group: u32, now: Time) -> Time {
    let step = EXPIRY_MARGIN / 2;
    let steps = (expiry.since(now).as_nanos() / step.as_nanos() / 3).clamp(1, 64) as u32;
    let shifted = now + step * group;
    let due = (shifted + Duration::from_nanos(1)).rounded_up(step * (1 << steps.ilog2()));
    now + due.since(shifted)
}
