//! The fleet as this host last saw it, and what follows from that for a pool or an output.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::fleet::{FleetStatus, HostRecord, PoolVerdict};
use crate::node::message::{Balancing, FleetSettings, Follow};
use crate::node::pools::{Roles, RunningPool};
use crate::output::WriterRole;
use crate::{Listing, Origin, Pool, PoolName, Time};

/// Local outputs go back to this host's own view this long before its place in the fleet ends, so
/// that their lease is renewed in time.
const FOLLOW_MARGIN: Duration = Duration::from_millis(200);
/// Of the pools that differ from the fleet's, this many get a warning each.
const SHOWN_WARNINGS: usize = 3;
/// A host that has left the fleet for this long is taken to be gone for good.
const ABSENCE_MEMORY: Duration = Duration::from_secs(600);

pub struct FleetView {
    settings: FleetSettings,
    status: FleetStatus,
    /// The last record of each host that has left, and when it is forgotten.
    absent: BTreeMap<String, (Arc<HostRecord>, Time)>,
    verdicts: BTreeMap<PoolName, Arc<PoolVerdict>>,
    /// The pools that have a backend with no verdict yet.
    pending: BTreeSet<PoolName>,
    /// This host's pools that the fleet defines otherwise.
    differing: BTreeSet<PoolName>,
    /// Until when local outputs follow the fleet.
    follows_until: Option<Time>,
    stopping: bool,
}

impl FleetView {
    pub(in crate::node) fn new(settings: FleetSettings) -> Self {
        Self {
            settings,
            status: FleetStatus::default(),
            absent: BTreeMap::new(),
            verdicts: BTreeMap::new(),
            pending: BTreeSet::new(),
            differing: BTreeSet::new(),
            follows_until: None,
            stopping: false,
        }
    }

    pub fn status(&self) -> &FleetStatus {
        &self.status
    }

    pub fn verdicts(&self) -> &BTreeMap<PoolName, Arc<PoolVerdict>> {
        &self.verdicts
    }

    pub(in crate::node) fn settings(&self) -> FleetSettings {
        self.settings
    }

    pub(in crate::node) fn set_settings(&mut self, settings: FleetSettings) {
        self.settings = settings;
    }

    /// Gives the status that it replaces.
    pub(in crate::node) fn set_status(&mut self, status: FleetStatus, now: Time) -> FleetStatus {
        if !Arc::ptr_eq(&self.status.hosts, &status.hosts) {
            let is_absent = |name: &String| !status.hosts.contains_key(name);
            self.absent.retain(|name, it| is_absent(name) && now < it.1);
            for (name, host) in self.status.hosts.iter().filter(|it| is_absent(it.0)) {
                (self.absent).insert(name.clone(), (host.clone(), now + ABSENCE_MEMORY));
            }
        }
        std::mem::replace(&mut self.status, status)
    }

    /// The hosts that were in the fleet lately, and are not now.
    pub(in crate::node) fn absent_hosts(
        &self,
        now: Time,
    ) -> impl Iterator<Item = (&String, &HostRecord)> {
        let remembered = self.absent.iter().filter(move |(_, it)| now < it.1);
        remembered.map(|(name, it)| (name, &*it.0))
    }

    pub(in crate::node) fn set_verdict(
        &mut self,
        name: &PoolName,
        verdict: Option<Arc<PoolVerdict>>,
    ) {
        match verdict.as_ref().is_some_and(|it| it.is_pending()) {
            true => self.pending.insert(name.clone()),
            false => self.pending.remove(name),
        };
        match verdict {
            Some(verdict) => self.verdicts.insert(name.clone(), verdict),
            None => self.verdicts.remove(name),
        };
    }

    pub(in crate::node) fn stop(&mut self) {
        self.stopping = true;
    }

    /// This host's roles for a pool that it runs, which the fleet knows as `name`, and the fleet's
    /// verdict if that holds for it.
    pub(in crate::node) fn roles(
        &self,
        name: &PoolName,
        (pool, listing): (&Pool, Listing),
        balancing: Balancing,
    ) -> (Roles, Option<Arc<PoolVerdict>>) {
        let found = self.verdicts.get(name);
        // Before the fleet has been read, only its frontends tell that it was applied to the fleet.
        let applied = !pool.frontends.is_empty()
            || found.is_some_and(|it| *name == pool.name && it.record.host.is_none());
        let local = applied || listing.origin != Origin::Fleet;
        let alike =
            found.filter(|it| it.record.check_is_known() && it.record.pool.is_checked_like(pool));
        let vote = alike.is_some_and(|it| it.assigned_here);
        let needed_here = vote || (local && balancing.covers(pool)) || !pool.is_checked();
        let left_to_others = !needed_here && alike.is_some_and(|it| it.is_fully_observed());
        let roles = Roles {
            probe: !left_to_others,
            balance: local && !left_to_others,
            vote,
        };
        (roles, alike.cloned())
    }

    /// Notes whether the fleet defines this host's own pool of that name otherwise.
    pub(in crate::node) fn compare(
        &mut self,
        name: &PoolName,
        running: Option<&RunningPool>,
    ) -> bool {
        let own = running.filter(|it| it.listing.origin != Origin::Fleet);
        let differs =
            own.is_some_and(|it| it.verdict.is_none()) && self.verdicts.contains_key(name);
        match differs {
            true => self.differing.insert(name.clone()),
            false => self.differing.remove(name),
        };
        differs
    }

    /// Brings `follows_until` up to date. True if it has changed, so that local outputs need new
    /// leases or another selection.
    pub(in crate::node) fn update_following(&mut self, now: Time) -> bool {
        let follows = self.settings.local_outputs == Follow::Fleet && !self.stopping;
        let until = (self.status.until).filter(|&until| follows && now + FOLLOW_MARGIN < until);
        std::mem::replace(&mut self.follows_until, until) != until
    }

    pub(in crate::node) fn next_wake(&self) -> Option<Time> {
        Some(self.follows_until? - FOLLOW_MARGIN)
    }

    /// The verdict that local outputs take for a pool, in place of this host's own view. They fall
    /// back to that wherever the fleet has nothing to say.
    pub(in crate::node) fn followed<'a>(
        &self,
        running: &'a RunningPool,
    ) -> Option<&'a Arc<PoolVerdict>> {
        let verdict = running
            .verdict
            .as_ref()
            .filter(|_| self.follows_until.is_some())?;
        let (ours, theirs) = (&running.pool, &verdict.record.pool);
        let same = (&ours.backends, ours.when_empty, ours.when_stale)
            == (&theirs.backends, theirs.when_empty, theirs.when_stale)
            && ours.min_healthy == theirs.min_healthy;
        let observed = !theirs.is_checked() || !verdict.observers.is_empty();
        (same && observed && !self.pending.contains(&theirs.name)).then_some(verdict)
    }

    /// Whether another host could take over a shared output.
    pub(in crate::node) fn has_successor(&self, host: &str, output: &str) -> bool {
        let mut others = self.status.hosts.iter().filter(|it| it.0 != host);
        others.any(|it| it.1.outputs.contains(output))
    }

    pub(in crate::node) fn role(&self, host: &str, output: &str) -> WriterRole {
        // An output would not wait as long for the first verdicts as this host may have to.
        let ready = self.status.settled || self.pending.is_empty();
        match (self.status.writers.get(output), self.status.until) {
            (Some(&(ref writer, term)), Some(until)) if writer == host && ready => {
                WriterRole::Writer { term, until }
            }
            _ => WriterRole::Standby,
        }
    }

    /// Why this host is not in the fleet, if it is not.
    pub fn absence(&self, now: Time) -> Option<String> {
        let cause = self.status.problem.as_deref();
        let cause = cause.unwrap_or("it has yet to get or renew its lease");
        (!self.status.is_member(now)).then(|| format!("this host is not in the fleet: {cause}"))
    }

    pub(in crate::node) fn pool_warnings(&self) -> impl Iterator<Item = String> {
        let differing = self.differing.iter().take(SHOWN_WARNINGS).map(|pool| {
            let author = self
                .verdicts
                .get(pool)
                .and_then(|it| it.record.host.as_deref());
            let author = author.unwrap_or("`evpulse apply --fleet`");
            format!("pool {pool:?} has other backends or another check in the fleet, by {author}")
        });
        differing.chain(self.status.warnings.iter().cloned())
    }
}
