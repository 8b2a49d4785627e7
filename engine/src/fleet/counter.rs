//! From the records to a verdict on each pool: who observes it, what they say, and what is selected.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::candidates::{Candidate, TenantHosts};
use super::drains::EVERY_HOST;
use super::mirror::Mirror;
use super::record::{Key, PoolRecord, Record};
use super::verdict::{Observer, PoolVerdict};
use super::{assign, quorum};
use crate::drains::DrainHolder;
use crate::selection::{MemberResult, Selector, Timing};
use crate::{Drained, Map, PoolName, Reason, TenantName, Time};

/// A verdict expires this long after it has lost its quorum, or after its check's `max_age` if that
/// is longer and an observer has yet to vote.
pub(super) const VERDICT_LIFETIME: Duration = Duration::from_secs(4);
/// A pool that one host takes from the fleet stays this long, in case another still has it.
pub(super) const REMOVAL_DELAY: Duration = Duration::from_secs(2);

/// A backend's last verdict.
#[derive(Clone, Copy)]
struct LastVerdict {
    reason: Reason,
    no_quorum_since: Option<Time>,
}

impl LastVerdict {
    const fn of(reason: Reason) -> Self {
        Self {
            reason,
            no_quorum_since: None,
        }
    }
}

/// What is kept of a pool from one count to the next.
struct PoolVotes {
    record: Arc<PoolRecord>,
    selector: Selector,
    last: Vec<LastVerdict>,
    defined_at: Time,
    removed_at: Option<Time>,
}

#[derive(Default)]
pub(super) struct VoteCounter {
    host: String,
    /// The hosts that observe in each tenant.
    tenants: Map<TenantName, TenantHosts>,
    pools: Map<PoolName, PoolVotes>,
    verdicts: BTreeMap<PoolName, Arc<PoolVerdict>>,
    /// The verdicts that have changed since they were last taken.
    changed: BTreeSet<PoolName>,
    /// Until then, hosts that are missing may be on their way back from an outage of etcd.
    settles_at: Time,
    rejoined: bool,
    recounts: BTreeSet<(Time, PoolName)>,
}

impl VoteCounter {
    pub fn new(host: &str) -> Self {
        Self {
            host: host.to_owned(),
            ..Self::default()
        }
    }

    /// This host has entered the fleet, and by `settles_at` so has every other that lives.
    pub fn joined(&mut self, settles_at: Time) {
        self.rejoined = self.settles_at > Time::ZERO;
        self.settles_at = settles_at;
        // The fleet may have gone on without this host, so what it last knew is no verdict.
        let verdicts = self.pools.values_mut().flat_map(|votes| &mut votes.last);
        for last in verdicts.filter(|last| last.reason != Reason::Stale) {
            *last = LastVerdict::of(Reason::Pending);
        }
    }

    pub fn is_settled(&self, now: Time) -> bool {
        now >= self.settles_at
    }

    pub fn verdicts(&self) -> &BTreeMap<PoolName, Arc<PoolVerdict>> {
        &self.verdicts
    }

    pub fn take_changes(&mut self) -> BTreeMap<PoolName, Option<Arc<PoolVerdict>>> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed
            .map(|name| (name.clone(), self.verdicts.get(&name).cloned()))
            .collect()
    }

    /// True if any tenant has other observers to choose from.
    pub fn take_hosts(&mut self, mirror: &Mirror) -> bool {
        let earlier = std::mem::take(&mut self.tenants);
        for (name, host) in mirror.live_hosts() {
            let candidate = Candidate::new(name);
            for (tenant, presence) in &host.tenants {
                let hosts = self.tenants.entry(tenant.clone()).or_default();
                hosts.add(*presence, host.clone(), candidate.clone());
            }
        }
        let agrees = |(tenant, hosts): (&TenantName, &mut TenantHosts)| {
            earlier.get(tenant).is_some_and(|it| hosts.agree_with(it))
        };
        earlier.len() != self.tenants.len() || !self.tenants.iter_mut().all(agrees)
    }

    /// The pools that the passing of time may have changed.
    pub fn take_due(&mut self, now: Time) -> Vec<PoolName> {
        let later = self.recounts.split_off(&(now, "".into()));
        let due = std::mem::replace(&mut self.recounts, later);
        due.into_iter().map(|(_, name)| name).collect()
    }

    pub fn count(&mut self, name: &PoolName, mirror: &Mirror, now: Time) {
        let Some(mut votes) = self.take_votes(name, mirror, now) else {
            (self.changed).extend(self.verdicts.remove_entry(name).map(|it| it.0));
            return;
        };
        let (observers, mut assigned_here) = self.observers(&votes.record, mirror);
        let mut expected = observers.len();
        if !self.is_settled(now) {
            // The first host to return must neither decide alone nor be given every pool.
            expected = votes.record.observers.into();
            if let Some(earlier) = self.verdicts.get(name).filter(|_| self.rejoined) {
                assigned_here = earlier.assigned_here;
            }
            self.recounts.insert((self.settles_at, name.clone()));
        }
        let (reasons, recount) = votes.tally(&observers, expected, self.settles_at, now);
        self.recounts.extend(recount.map(|at| (at, name.clone())));
        let drains = drains_of(name, mirror);
        votes.select(&drains, self.settles_at.max(now), now);
        let verdict = PoolVerdict {
            record: votes.record.clone(),
            selection: votes.selector.selection(),
            drains,
            observers,
            reasons,
            assigned_here: assigned_here && votes.record.check_is_known(),
        };
        self.pools.insert(name.clone(), votes);
        if self.verdicts.get(name).is_none_or(|it| **it != verdict) {
            self.verdicts.insert(name.clone(), Arc::new(verdict));
            self.changed.insert(name.clone());
        }
    }

    /// Takes out what is kept of the pool, brought up to its record. `None` if the pool has gone.
    fn take_votes(&mut self, name: &PoolName, mirror: &Mirror, now: Time) -> Option<PoolVotes> {
        let earlier = self.pools.remove(name);
        let Some(stored) = mirror.get(&Key::Pool(name.clone())) else {
            let mut votes = earlier?;
            let delay = votes
                .record
                .host
                .as_ref()
                .map_or(Duration::ZERO, |_| REMOVAL_DELAY);
            let end = (self.settles_at).max(*votes.removed_at.get_or_insert(now) + delay);
            (self.recounts).extend((end > now).then(|| (end, name.clone())));
            return (end > now).then_some(votes);
        };
        let mut votes = match (earlier, stored.pool()) {
            (Some(votes), Some(record)) if votes.record == *record => votes,
            (earlier, Some(record)) => {
                PoolVotes::new(record.clone(), earlier, self.settles_at.max(now), now)
            }
            // A record that cannot be read has not removed its pool.
            (earlier, None) => earlier?,
        };
        votes.removed_at = None;
        Some(votes)
    }

    /// The pool's observers, and whether this host is one or is about to be.
    fn observers(&mut self, record: &PoolRecord, mirror: &Mirror) -> (Vec<Observer>, bool) {
        let pool = &record.pool;
        let hosts = self.tenants.get_mut(&pool.tenant);
        let Some(hosts) = hosts.filter(|_| pool.is_checked()) else {
            return (Vec::new(), false);
        };
        let votes = mirror
            .ballots(&pool.name)
            .filter_map(|(host, it)| match &it.record {
                Some(Record::Ballot(ballot)) => Some((&**host, ballot.votes(record)?)),
                _ => None,
            });
        let mut votes: BTreeMap<_, _> = votes.collect();
        let able = hosts.candidates(record).iter();
        let able = able.filter(|it| !it.needs_ballot || votes.contains_key(&*it.name));
        let able = able.map(|it| (it.hash, &it.name));
        let whole = |votes: &Vec<Reason>| !votes.contains(&Reason::Pending);
        let ready = able.clone();
        let ready = ready.filter(|(_, host)| votes.get(&***host).is_some_and(whole));

        let (hash, count) = (assign::hash(&pool.name), record.observers.into());
        let assigned = assign::choose(hash, able, count);
        let mut hosts = assign::observers(&assigned, assign::choose(hash, ready, count));
        let assigned_here = assigned.iter().chain(&hosts).any(|it| ***it == self.host);
        hosts.sort_unstable();
        let observers = hosts.into_iter().map(|host| Observer {
            votes: votes.remove(&**host),
            host: host.clone(),
        });
        (observers.collect(), assigned_here)
    }
}

fn drains_of(pool: &PoolName, mirror: &Mirror) -> BTreeMap<DrainHolder, Drained> {
    let drains = mirror.drains(pool).filter_map(|(host, stored)| {
        let holder = match host.as_str() {
            EVERY_HOST => DrainHolder::Fleet,
            _ => DrainHolder::Host(host.clone()),
        };
        match &stored.record {
            Some(Record::Drain(drained)) => Some((holder, drained.clone())),
            _ => None,
        }
    });
    drains.collect()
}

impl PoolVotes {
    /// The verdicts under an `earlier` definition stand until they expire.
    fn new(record: Arc<PoolRecord>, earlier: Option<Self>, waits_from: Time, now: Time) -> Self {
        let pool = record.pool.clone();
        let earlier = earlier.filter(|it| it.record.pool.tenant == pool.tenant);
        let known = earlier.iter().flat_map(|earlier| {
            let addresses = earlier.record.pool.backends.iter().map(|it| it.address());
            addresses.zip(earlier.last.iter().copied())
        });
        let known: Map<_, _> = known.collect();
        let last = pool
            .backends
            .iter()
            .map(|it| known.get(&it.address()).copied());
        Self {
            last: last
                .map(|it| it.unwrap_or(LastVerdict::of(Reason::Pending)))
                .collect(),
            selector: match earlier {
                Some(earlier) => earlier.selector.redefined(pool, waits_from),
                None => Selector::new(pool, waits_from),
            },
            defined_at: now,
            removed_at: None,
            record,
        }
    }

    /// Each backend's verdict, and when to count again although no vote has changed.
    fn tally(
        &mut self,
        observers: &[Observer],
        expected: usize,
        settles_at: Time,
        now: Time,
    ) -> (Vec<Option<Reason>>, Option<Time>) {
        let pool = &self.record.pool;
        let max_age = pool.longest_max_age();
        let first_vote_timeout = VERDICT_LIFETIME.max(max_age);
        // The first to vote on a new definition must not decide alone. Later, a host that joins
        // must not void a verdict, so it counts only once it has voted.
        let expected_until = settles_at.max(self.defined_at + first_vote_timeout);
        let mut recount: Option<Time> = None;
        let mut recount_at = |at: Time| recount = Some(recount.map_or(at, |it| it.min(at)));
        let reasons = self.last.iter_mut().enumerate().map(|(index, last)| {
            let votes = observers.iter().filter_map(|it| it.vote(index));
            let cast = votes.clone().filter(|&it| it != Reason::Pending).count();
            let voters = if now < expected_until { expected } else { cast };
            let verdict = match pool.is_checked() {
                _ if !pool.backends[index].enabled => Some(Reason::Disabled),
                true => quorum::verdict(votes.clone(), voters),
                false => Some(Reason::Unmonitored),
            };
            if verdict.is_none() && now < expected_until {
                recount_at(expected_until);
            }
            let lifetime = match cast < observers.len() {
                true => first_vote_timeout,
                false => VERDICT_LIFETIME,
            };
            match (verdict, last.reason) {
                (Some(reason), _) => *last = LastVerdict::of(reason),
                (None, Reason::Stale) => {}
                (None, Reason::Pending) if votes.clone().any(|it| it == Reason::Pending) => {}
                (None, _) => {
                    match settles_at.max(*last.no_quorum_since.get_or_insert(now)) + lifetime {
                        end if end <= now => last.reason = Reason::Stale,
                        end => recount_at(end),
                    }
                }
            }
            verdict
        });
        (reasons.collect(), recount)
    }

    fn select(&mut self, drains: &BTreeMap<DrainHolder, Drained>, waits_from: Time, now: Time) {
        let pool = &self.record.pool;
        // Votes end with their host's lease, and the writer's with its term, so nothing expires here.
        let results = pool
            .backends
            .iter()
            .zip(&self.last)
            .map(|(backend, last)| MemberResult {
                reason: last.reason,
                expires: None,
                check: None,
                is_doubted: false,
                drained: drains.values().any(|it| it.contains(&backend.address())),
            });
        let timing = Timing {
            cut_off: now,
            waits_from,
            horizon: None,
        };
        self.selector.select(&results.collect::<Vec<_>>(), timing);
    }
}
