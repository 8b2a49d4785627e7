//! From the records to a ruling on each pool: who observes it, what they say, and what is selected.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::selection::{Member, Rules, Selector, Target};
use evpulse_engine::{Reason, Time};

use super::mirror::Mirror;
use super::record::{Entry, Presence};
use super::view::{Ruling, Seat};
use super::{assign, quorum};
use crate::status::Part;

/// A backend that loses its quorum keeps its last verdict's place in the selection for this long,
/// or for its check's `max_age` while an observer has yet to give its first vote.
pub const HOLD: Duration = Duration::from_secs(4);
/// A pool that one host takes from the fleet stays this long, in case another still has it.
const LINGER: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
struct Candidate {
    name: Arc<str>,
    hash: u64,
    ipv4: bool,
    ipv6: bool,
}

/// The hosts that may observe in a tenant.
fn eligible(mut hosts: Vec<(&Presence, Candidate)>) -> Vec<Candidate> {
    if hosts.iter().any(|it| it.0.part == Part::Observing) {
        hosts.retain(|it| it.0.part == Part::Observing);
    } else {
        // If several have lost the same, and none less, it is the fabric that has shrunk.
        hosts.retain(|it| it.0.part == Part::Isolated);
        let most = hosts.iter().map(|it| it.0.vteps).max().unwrap_or(0);
        hosts.retain(|it| it.0.vteps == most);
        if hosts.len() < 2 || most < 2 {
            hosts.clear();
        }
    }
    hosts.into_iter().map(|it| it.1).collect()
}

/// What the selection takes for a backend's reason, and since when it has had no quorum.
type Past = (Reason, Option<Time>);

struct Case {
    entry: Arc<Entry>,
    targets: Arc<[Target]>,
    selector: Selector,
    past: Vec<Past>,
    opened_at: Time,
    gone_at: Option<Time>,
}

#[derive(Default)]
pub struct Judge {
    host: String,
    /// The hosts that observe in each tenant.
    candidates: HashMap<String, Vec<Candidate>>,
    cases: HashMap<String, Case>,
    pub rulings: Arc<BTreeMap<Arc<str>, Arc<Ruling>>>,
    /// Counts the changes of which pools there are, and which of them this host is to check.
    pub roster: u64,
    /// Until then, hosts that are missing may be on their way back from an outage of etcd.
    settles_at: Time,
    rejoined: bool,
    reviews: BTreeSet<(Time, String)>,
}

impl Judge {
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
        let pasts = self.cases.values_mut().flat_map(|case| &mut case.past);
        for past in pasts.filter(|past| past.0 != Reason::Stale) {
            *past = (Reason::Pending, None);
        }
    }

    pub fn is_settled(&self, now: Time) -> bool {
        now >= self.settles_at
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.cases.keys().cloned()
    }

    /// True if any tenant has other observers to choose from.
    pub fn take_hosts(&mut self, mirror: &Mirror) -> bool {
        let mut present = HashMap::<_, Vec<_>>::new();
        for (name, host) in mirror.live_hosts() {
            let (name, hash) = (Arc::<str>::from(&**name), assign::hash(name));
            for (tenant, presence) in &host.tenants {
                let candidate = Candidate {
                    name: name.clone(),
                    hash,
                    ipv4: presence.ipv4,
                    ipv6: presence.ipv6,
                };
                let hosts = present.entry(tenant).or_default();
                hosts.push((presence, candidate));
            }
        }
        let tenants = present.into_iter();
        let candidates = tenants.map(|(tenant, hosts)| (tenant.clone(), eligible(hosts)));
        let earlier = std::mem::replace(&mut self.candidates, candidates.collect());
        earlier != self.candidates
    }

    /// The pools that the passing of time may have changed.
    pub fn due(&mut self, now: Time) -> Vec<String> {
        let later = self.reviews.split_off(&(now, String::new()));
        let due = std::mem::replace(&mut self.reviews, later);
        due.into_iter().map(|(_, name)| name).collect()
    }

    pub fn rule(&mut self, name: &str, mirror: &Mirror, now: Time) {
        let Some(mut case) = self.open(name, mirror, now) else {
            if self.rulings.contains_key(name) {
                Arc::make_mut(&mut self.rulings).remove(name);
                self.roster += 1;
            }
            return;
        };
        let earlier = self.rulings.get(name).cloned();
        let (seats, mut duty) = self.seat(&case.entry, mirror);
        let mut size = seats.len();
        if !self.is_settled(now) {
            // The first host to return must neither decide alone nor be given every pool.
            size = case.entry.observers.into();
            if let Some(earlier) = earlier.as_ref().filter(|_| self.rejoined) {
                duty = earlier.duty;
            }
            self.reviews.insert((self.settles_at, name.to_owned()));
        }
        let pool = &case.entry.definition.pool;
        let patience = pool.check.map_or(HOLD, |check| HOLD.max(check.max_age));
        // The first to vote on a new definition must not decide alone. Later, a host that joins
        // must not void a verdict, so it counts only once it has voted.
        let called_until = self.settles_at.max(case.opened_at + patience);
        let drains = mirror.drains.get(name).into_iter().flatten();
        let drains: Vec<_> = drains.filter_map(|(_, row)| row.value.as_ref()).collect();
        let (mut verdicts, mut members, mut review) = (Vec::new(), Vec::new(), None);
        for (place, (&target, past)) in case.targets.iter().zip(&mut case.past).enumerate() {
            let votes = seats.iter().filter_map(|seat| seat.vote(place));
            let cast = votes.clone().filter(|&it| it != Reason::Pending).count();
            let size = if now < called_until { size } else { cast };
            let verdict = match pool.check {
                _ if !pool.backends[place].enabled => Some(Reason::Disabled),
                Some(_) => quorum::verdict(votes.clone(), size),
                None => Some(Reason::Unmonitored),
            };
            let mut look_at = |at: Time| review = Some(review.map_or(at, |it: Time| it.min(at)));
            if verdict.is_none() && now < called_until {
                look_at(called_until);
            }
            let hold = if cast < seats.len() { patience } else { HOLD };
            match (verdict, past.0) {
                (Some(reason), _) => *past = (reason, None),
                (None, Reason::Stale) => {}
                (None, Reason::Pending) if votes.clone().any(|it| it == Reason::Pending) => {}
                (None, _) => match self.settles_at.max(*past.1.get_or_insert(now)) + hold {
                    end if end <= now => past.0 = Reason::Stale,
                    end => look_at(end),
                },
            }
            let drained = drains
                .iter()
                .any(|it| it.backends.contains(&target.address));
            verdicts.push(verdict);
            members.push(Member {
                target,
                reason: past.0,
                drained,
                selected: !drained && matches!(past.0, Reason::Ok | Reason::Unmonitored),
                expires: None,
            });
        }
        // Votes end with their host's lease, and the writer's with its mandate.
        let rules = Rules {
            when_empty: pool.when_empty,
            when_stale: pool.when_stale,
            horizon: None,
            cut_off: now,
        };
        case.selector.select(&members, &case.targets, rules);
        self.reviews.extend(review.map(|at| (at, name.to_owned())));
        let ruling = Ruling {
            entry: case.entry.clone(),
            selection: case.selector.selection(),
            seats,
            verdicts,
            duty,
        };
        self.cases.insert(name.to_owned(), case);
        let listing = |it: &Ruling| (Arc::as_ptr(&it.entry), it.duty, it.is_full());
        self.roster += u64::from(earlier.as_deref().map(listing) != Some(listing(&ruling)));
        if earlier.as_deref() != Some(&ruling) {
            Arc::make_mut(&mut self.rulings).insert(name.into(), Arc::new(ruling));
        }
    }

    /// Takes out the pool's case, brought up to its record. `None` if the pool has gone.
    fn open(&mut self, name: &str, mirror: &Mirror, now: Time) -> Option<Case> {
        let entry = mirror.pools.get(name).and_then(|row| row.value.clone());
        let mut case = match (self.cases.remove(name), entry) {
            (Some(case), Some(entry)) if case.entry == entry => case,
            (case, Some(entry)) => Case::new(entry, case, now),
            (case, None) => {
                let mut case = case?;
                let linger = case.entry.host.as_ref().map_or(Duration::ZERO, |_| LINGER);
                let end = self
                    .settles_at
                    .max(*case.gone_at.get_or_insert(now) + linger);
                self.reviews.extend((end > now).then(|| (end, name.into())));
                return (end > now).then_some(case);
            }
        };
        case.gone_at = None;
        Some(case)
    }

    /// The pool's observers, and whether this host is one or is about to be.
    fn seat(&self, entry: &Entry, mirror: &Mirror) -> (Vec<Seat>, bool) {
        let pool = &entry.definition.pool;
        let uses = |ipv4| pool.backends.iter().any(|it| it.address.is_ipv4() == ipv4);
        let (ipv4, ipv6) = (uses(true), uses(false));
        let candidates = self.candidates.get(&entry.definition.tenant);
        let Some(candidates) = candidates.filter(|_| pool.check.is_some() && (ipv4 || ipv6)) else {
            return (Vec::new(), false);
        };
        let able = candidates.iter();
        let able = able.filter(|it| (it.ipv4 || !ipv4) && (it.ipv6 || !ipv6));
        let able = able.map(|it| (it.hash, &it.name));
        let ballots = mirror.ballots.get(&pool.name).into_iter().flatten();
        let ballots = ballots.filter_map(|(host, it)| Some((&**host, it.value.as_ref()?)));
        let mut votes: BTreeMap<_, _> = ballots
            .filter_map(|(host, ballot)| Some((host, ballot.votes(entry)?)))
            .collect();
        let whole = |votes: &Vec<Reason>| !votes.contains(&Reason::Pending);
        let ready = able.clone();
        let ready = ready.filter(|(_, host)| votes.get(&***host).is_some_and(whole));

        let (hash, count) = (assign::hash(&pool.name), entry.observers.into());
        let assigned = assign::choose(hash, able, count);
        let mut panel = assign::panel(&assigned, assign::choose(hash, ready, count));
        let duty = assigned.iter().chain(&panel).any(|it| ***it == self.host);
        panel.sort_unstable();
        let seats = panel.into_iter().map(|host| Seat {
            votes: votes.remove(&**host),
            host: host.clone(),
        });
        (seats.collect(), duty)
    }
}

impl Case {
    fn new(entry: Arc<Entry>, earlier: Option<Self>, now: Time) -> Self {
        let backends = entry.definition.pool.backends.iter();
        let targets: Arc<[_]> = backends
            .map(|it| Target {
                address: it.address,
                weight: it.weight,
            })
            .collect();
        let (mut known, mut last) = (HashMap::new(), BTreeSet::new());
        let same_tenant = |it: &Self| it.entry.definition.tenant == entry.definition.tenant;
        if let Some(earlier) = earlier.filter(same_tenant) {
            known.extend(
                earlier
                    .targets
                    .iter()
                    .map(|it| it.address)
                    .zip(earlier.past),
            );
            let selection = earlier.selector.selection();
            let serving = selection.v4.serving.iter().chain(&*selection.v6.serving);
            last.extend(serving.map(|it| it.address));
        }
        let past = targets.iter().map(|it| known.get(&it.address).copied());
        let last = targets.iter().filter(|it| last.contains(&it.address));
        Self {
            past: past
                .map(|it| it.unwrap_or((Reason::Pending, None)))
                .collect(),
            selector: Selector::new(&last.copied().collect::<Vec<_>>()),
            opened_at: now,
            gone_at: None,
            targets,
            entry,
        }
    }
}

#[cfg(test)]
mod tests;
