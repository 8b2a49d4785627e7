//! Which of a tenant's hosts may observe a pool.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::assign;
use super::features::CheckFeatures;
use super::isolation::lacks_most;
use super::record::{HostRecord, Participation, PoolRecord, Presence};
use crate::Pool;

#[derive(Clone, PartialEq)]
pub(super) struct Candidate {
    pub name: Arc<str>,
    pub hash: u64,
    /// Its source is not advertised. It can start no check, but the results that it has hold until
    /// they expire, so it keeps the pools that it votes on.
    pub needs_ballot: bool,
}

impl Candidate {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            hash: assign::hash(name),
            needs_ballot: false,
        }
    }
}

/// The hosts that have a source in one tenant.
#[derive(Default)]
pub(super) struct TenantHosts {
    hosts: Vec<(Presence, Arc<HostRecord>, Candidate)>,
    /// For each set of features that a pool has needed. A fleet has few different ones.
    candidates: BTreeMap<CheckFeatures, Candidates>,
}

impl TenantHosts {
    pub fn add(&mut self, presence: Presence, host: Arc<HostRecord>, candidate: Candidate) {
        self.hosts.push((presence, host, candidate));
    }

    fn having(&mut self, needs: &CheckFeatures) -> &Candidates {
        if !self.candidates.contains_key(needs) {
            let able = self.hosts.iter().filter(|it| it.1.checks.cover(needs));
            let able = Vec::from_iter(able.map(|it| (&it.0, it.2.clone())));
            (self.candidates).insert(needs.clone(), Candidates::new(&able));
        }
        &self.candidates[needs]
    }

    pub fn candidates(&mut self, record: &PoolRecord) -> &[Candidate] {
        self.having(&record.needs).of(&record.pool)
    }

    /// Whether every pool that `earlier` was asked about has the same candidates here.
    pub fn agree_with(&mut self, earlier: &Self) -> bool {
        (earlier.candidates.iter()).all(|(needs, candidates)| self.having(needs) == candidates)
    }
}

/// The candidates that can run a pool's checks, by the families that its backends use.
#[derive(PartialEq)]
struct Candidates {
    ipv4: Vec<Candidate>,
    ipv6: Vec<Candidate>,
    both: Vec<Candidate>,
}

impl Candidates {
    fn new(hosts: &[(&Presence, Candidate)]) -> Self {
        let among = |able: fn(&Presence) -> bool| {
            eligible(&Vec::from_iter(hosts.iter().filter(|it| able(it.0))))
        };
        Self {
            ipv4: among(|it| it.ipv4),
            ipv6: among(|it| it.ipv6),
            both: among(|it| it.ipv4 && it.ipv6),
        }
    }

    fn of(&self, pool: &Pool) -> &[Candidate] {
        let uses = |ipv4| {
            pool.backends
                .iter()
                .any(|it| it.address().is_ipv4() == ipv4)
        };
        match (uses(true), uses(false)) {
            (true, true) => &self.both,
            (true, false) => &self.ipv4,
            (false, true) => &self.ipv6,
            (false, false) => &[],
        }
    }
}

/// A host abstains in favour of better ones, so when none is observing the best of the rest do.
fn eligible(hosts: &[&(&Presence, Candidate)]) -> Vec<Candidate> {
    let that_are = |part| hosts.iter().filter(move |it| it.0.part == part);
    let observing = that_are(Participation::Observing).map(|it| it.1.clone());
    let observing = Vec::from_iter(observing);
    if !observing.is_empty() {
        return observing;
    }
    let isolated = || that_are(Participation::Isolated);
    let vteps = isolated().map(|it| it.0.vteps).max().unwrap_or(0);
    let best = isolated().filter(|it| it.0.vteps == vteps);
    let best = Vec::from_iter(best.map(|it| it.1.clone()));
    // Several that each know only themselves would outvote each other's backends. Nor may a host
    // that is cut off decide while a better one waits for its source.
    let all_cut_off = vteps == 1 && best.len() > 1;
    let outdone = that_are(Participation::Waiting).any(|it| lacks_most(vteps, it.0.vteps));
    if !(best.is_empty() || all_cut_off || outdone) {
        return best;
    }
    let waiting = that_are(Participation::Waiting).map(|it| Candidate {
        needs_ballot: true,
        ..it.1.clone()
    });
    waiting.collect()
}
