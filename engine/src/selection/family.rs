//! Selecting for one address family of one pool.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::candidate::Candidate;
use super::choice::{Choice, Overdue};
use super::headcount::{Headcount, InService};
use super::targets::Targets;
use super::wait::awaits_verdict;
use crate::{Check, Family, Policy, Pool, Reason, Time};

/// How much later than its check's interval and timeout a result may come and still be on time. It
/// covers the prober's batching of reports.
const REPORT_ALLOWANCE: Duration = Duration::from_millis(500);

/// What decides the backends that a pool serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serving {
    Healthy,
    Policy(Policy),
}

/// What a choice depends on beside its candidates.
#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    pub pool: &'a Arc<Pool>,
    /// No lease lasts beyond this.
    pub horizon: Option<Time>,
    /// What ends by this time has ended.
    pub cut_off: Time,
}

/// What a family takes over from before a reload or a restart. Lists are of ascending indexes of
/// the pool's backends.
pub(super) struct InheritedFamily<'a> {
    pub last: &'a [u32],
    pub last_primaries: &'a [u32],
    pub empty_until: Option<Time>,
    pub in_service: InService,
}

#[derive(Clone, Debug)]
pub(super) struct FamilySelector {
    pub choice: Choice,
    /// `None` if the pool has no backend of this family.
    pub serving: Option<Serving>,
    /// What the policy `last` serves.
    pub last: Targets,
    /// While `last` has a backup, what it goes back to if that fails.
    pub last_primaries: Option<Targets>,
    /// Every backend was down before a reload or a restart. That stands until this time, or until
    /// they have verdicts.
    pub empty_until: Option<Time>,
    pub in_service: InService,
    /// When the first wait ends without which too few would be healthy.
    pub counted_wait_until: Option<Time>,
    needed: usize,
    has_backends: bool,
}

impl FamilySelector {
    pub fn new(family: Family, pool: &Arc<Pool>, inherited: &InheritedFamily<'_>) -> Self {
        let is_ours = |address: SocketAddr| Family::of(address.ip()) == family;
        let of_family = |indexes: &[u32]| {
            let ours = (indexes.iter().copied())
                .filter(|&it| is_ours(pool.backends[it as usize].address()));
            Targets::new(pool, &Vec::from_iter(ours))
        };
        Self {
            choice: Choice::default(),
            serving: None,
            last: of_family(inherited.last),
            last_primaries: Some(of_family(inherited.last_primaries)).filter(|it| !it.is_empty()),
            empty_until: inherited.empty_until,
            in_service: inherited.in_service,
            counted_wait_until: None,
            needed: pool.healthy_needed(family),
            has_backends: pool.backends.iter().any(|it| is_ours(it.address())),
        }
    }

    pub fn selected(&self) -> Targets {
        match self.serving {
            Some(Serving::Healthy) => self.choice.serving.clone(),
            _ => Targets::default(),
        }
    }

    /// Whether it serves `when_empty`, and that differs from `when_stale`.
    pub fn is_empty(&self) -> bool {
        self.serving != Some(Serving::Healthy) && self.choice.lease.is_some()
    }

    /// `candidates` are this family's, in the pool's order. It marks those that it selects.
    pub fn choose(&mut self, candidates: &mut [Candidate], rules: Rules<'_>) {
        if !self.has_backends {
            return;
        }
        let count = Headcount::select(candidates, self.needed, self.in_service);
        let candidates = &*candidates;
        let Choice {
            serving, fallback, ..
        } = &self.choice;
        let remaining = self.choice.overdue.as_ref().map(|it| &it.remaining);
        let known = [serving, fallback, &self.last];
        let list = |wanted: &mut dyn FnMut(&Candidate) -> bool| {
            let mut indexes = Vec::with_capacity(candidates.len());
            indexes.extend(candidates.iter().filter(|it| wanted(it)).map(|it| it.index));
            let mut known = known.into_iter().chain(remaining);
            let same = known.find(|list| list.indexes() == indexes);
            same.cloned()
                .unwrap_or_else(|| Targets::new(rules.pool, &indexes))
        };

        let selected = list(&mut |it| it.selected);
        // Results expire one by one, which must not reduce the last selection to one backend.
        let mut was_last = in_list(&self.last);
        let mut has_backup = false;
        let mut last = list(&mut |it| {
            let may_stay = (selected.is_empty() || it.is_unobserved())
                && !(it.backup && (count.has_enough_primaries || it.has_failed()));
            let is_last = it.selected || (may_stay && was_last(it.index));
            has_backup |= is_last && it.backup;
            is_last
        });
        drop(was_last);
        let earlier_primaries = || {
            let earlier = self.last_primaries.as_ref().unwrap_or(&self.last);
            let mut was_last = in_list(earlier);
            list(&mut |it| !it.backup && was_last(it.index))
        };
        let last_primaries = has_backup.then(earlier_primaries);
        if last.is_empty() && self.last_primaries.is_some() {
            last = earlier_primaries();
        }
        let under = |policy| match policy {
            Policy::Reject => Targets::default(),
            Policy::All => list(&mut |it| !(it.backup && count.has_primaries)),
            Policy::Last => last.clone(),
        };

        let reasons = || candidates.iter().map(|it| it.reason);
        self.empty_until.take_if(|until| {
            *until <= rules.cut_off
                || !selected.is_empty()
                || !reasons().any(awaits_verdict)
                || reasons().any(|reason| reason == Reason::Stale)
        });
        let all_pending = !candidates.is_empty() && reasons().all(|it| it == Reason::Pending);
        let lacks_results = all_pending || candidates.iter().any(Candidate::is_unobserved);
        let stale = (lacks_results || count.is_undecided) && self.empty_until.is_none();

        let Pool {
            when_empty,
            when_stale,
            ..
        } = **rules.pool;
        let mut choice = Choice {
            fallback: under(when_stale),
            ..Choice::default()
        };
        let serving = if !selected.is_empty() {
            choice.serving = selected;
            let lease = healthy_lease(candidates, &rules.pool.checks);
            let ends = [lease, count.enough_until, rules.horizon];
            choice.lease = ends.into_iter().flatten().min();
            let is_overdue = |it: &Candidate| it.selected && it.ends_before(choice.lease);
            let overdue = candidates.iter().filter(|it| is_overdue(it));
            let until = overdue.filter_map(|it| it.expires).min();
            choice.overdue = until.map(|until| Overdue {
                until,
                remaining: list(&mut |it| it.selected && !is_overdue(it)),
            });
            Serving::Healthy
        } else if stale || when_empty == when_stale {
            choice.serving = choice.fallback.clone();
            Serving::Policy(when_stale)
        } else {
            choice.serving = under(when_empty);
            let expiries = candidates.iter().filter_map(|it| it.expires);
            choice.lease = expiries.chain(rules.horizon).chain(self.empty_until).min();
            Serving::Policy(when_empty)
        };
        (self.choice, self.serving, self.last) = (choice, Some(serving), last);
        (self.in_service, self.counted_wait_until) = (count.in_service, count.counted_wait_until);
        self.last_primaries = last_primaries;
    }

    /// Ends the lease now.
    pub fn lapse(&mut self) {
        if self.choice.lease.take().is_some() {
            self.choice.serving = self.choice.fallback.clone();
            (self.choice.overdue, self.serving) = (None, None);
            self.in_service = InService::None;
        }
    }
}

/// The first expiry among the selected members whose results are on time. A member whose result is
/// late, or that is selected only while it waits, must not end the lease of the others.
fn healthy_lease(candidates: &[Candidate], checks: &[Check]) -> Option<Time> {
    let spread = on_time_spread(checks)?;
    let selected = candidates.iter().filter(|it| it.selected);
    let any_result = selected.clone().any(|it| it.reason == Reason::Ok);
    let deciding = selected.filter(|it| it.reason == Reason::Ok || !any_result);
    let expiries = deciding.filter_map(|it| it.expires);
    let latest = expiries.clone().max()?;
    expiries.filter(|&expiry| expiry + spread >= latest).min()
}

/// How far apart the expiries of members may be whose results are all on time. A member expires
/// with the first of its checks, so a slow check with a long `max_age` adds nothing.
fn on_time_spread(checks: &[Check]) -> Option<Duration> {
    let shortest = checks.iter().map(|check| check.max_age).min()?;
    let spreads = checks.iter().map(|check| {
        let oldest = check.interval + check.timeout + REPORT_ALLOWANCE;
        oldest.saturating_sub(check.max_age - shortest)
    });
    spreads.max()
}

/// Tests whether the backends at some indexes are in `list`. They must be asked for in ascending
/// order, so that all the tests take one pass.
pub(super) fn in_list(list: &Targets) -> impl FnMut(u32) -> bool {
    let mut rest = list.indexes().iter().peekable();
    move |wanted| {
        while rest.next_if(|&&index| index < wanted).is_some() {}
        rest.peek() == Some(&&wanted)
    }
}
