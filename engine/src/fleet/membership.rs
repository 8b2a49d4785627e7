//! This host's place in the fleet: what it knows of etcd, and what is left to count and to write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::announcer::AnnouncerRecord;
use super::batch::Batch;
use super::counter::VoteCounter;
use super::drains::DrainRecords;
use super::election::Election;
use super::isolation::PeerVteps;
use super::message::{Abilities, FleetCommand, FleetStatus, FleetUpdate};
use super::mirror::{Mirror, Overfull, Stored};
use super::record::{EncodedLength, Key, Participation, Transaction, Write};
use super::shortfalls::{self, Shortfalls};
use super::writer::RecordWriter;
use crate::message::HEARTBEAT_TIMEOUT;
use crate::{Map, PoolName, Time};

/// A write is not repeated until the watch has told of its key, or this has passed.
const WRITE_ECHO_TIMEOUT: Duration = Duration::from_secs(2);
/// Of each kind of warning.
const SHOWN_WARNINGS: usize = 3;

#[derive(Clone, Copy)]
pub struct Lease {
    pub id: i64,
    pub until: Time,
}

pub struct Membership {
    pub lease: Option<Lease>,
    lease_time: Duration,
    /// The probe loop's last heartbeat.
    progress: Time,
    epoch: Option<u64>,
    mirror: Mirror,
    counter: VoteCounter,
    drains: DrainRecords,
    shortfalls: Shortfalls,
    writer: RecordWriter,
    election: Election,
    status: FleetStatus,
    /// The status has changed since it was last taken.
    changed: bool,
    /// etcd has held this host's record under its lease, without a break.
    member: bool,
    settled: bool,
    /// The last failure of each member of etcd, since this host last got through.
    failures: BTreeMap<String, String>,
    /// Since when each output has not worked.
    failing: BTreeMap<&'static str, Time>,
    in_flight: Map<Key, Time>,
    uncounted: BTreeSet<PoolName>,
    unwritten: BTreeSet<PoolName>,
    hosts_changed: bool,
    host_writes_due: bool,
    vips_changed: bool,
    vip_writes_due: bool,
}

impl Membership {
    /// `installation` and `release` are those of [`super::HostRecord`].
    pub fn new(
        host: &str,
        (installation, release): (String, &str),
        lease_time: Duration,
        encoded_length: EncodedLength,
        now: Time,
    ) -> Self {
        let mut writer = RecordWriter::new(host, encoded_length);
        writer.declared.host.installation = installation;
        writer.declared.host.release = release.to_owned();
        Self {
            lease: None,
            lease_time,
            progress: now,
            epoch: None,
            mirror: Mirror::default(),
            counter: VoteCounter::new(host),
            drains: DrainRecords::default(),
            shortfalls: Shortfalls::default(),
            writer,
            election: Election::default(),
            status: FleetStatus::default(),
            changed: false,
            member: false,
            settled: false,
            failures: BTreeMap::new(),
            failing: BTreeMap::new(),
            in_flight: Map::default(),
            uncounted: BTreeSet::new(),
            unwritten: BTreeSet::new(),
            hosts_changed: false,
            host_writes_due: false,
            vips_changed: false,
            vip_writes_due: false,
        }
    }

    pub fn name(&self) -> &str {
        &self.writer.name
    }

    pub fn mirror(&self) -> &Mirror {
        &self.mirror
    }

    /// How many hosts are to check a pool that comes from this one.
    pub fn observers(&self) -> u8 {
        self.writer.declared.observers
    }

    /// The lease of an earlier daemon of this installation, which is to be revoked.
    pub fn predecessor(&self) -> Option<i64> {
        self.writer.predecessor(&self.mirror, self.lease?.id)
    }

    /// The write that puts this host's announcements under its own lease, so that they outlast the
    /// [`Self::predecessor`]'s.
    pub fn adopt_announcements(&self) -> Option<Write> {
        let record = self.writer.declared.announcer.clone();
        (self.writer).announcer_write(&self.mirror, record, self.lease?.id)
    }

    /// The write by which a daemon that leaves keeps its VIPs for the next. It is to be given a lease
    /// of its own.
    pub fn retain_announcements(&self) -> Option<Write> {
        let record = Arc::new(self.retained().filter(|_| self.member)?);
        self.writer.announcer_write(&self.mirror, Some(record), 0)
    }

    /// The write by which a daemon that leaves says that it leaves no route behind.
    pub fn forget_routes(&self) -> Option<Write> {
        let write = self.writer.routes_write(&self.mirror, None);
        write.filter(|_| self.member && self.retained().is_none())
    }

    fn retained(&self) -> Option<AnnouncerRecord> {
        self.writer.declared.announcer.as_ref()?.for_restart()
    }

    pub fn fail(&mut self, endpoint: &str, problem: String, members: usize) {
        let earlier = self.failures.insert(endpoint.into(), problem.clone());
        if earlier.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        self.status.unreachable = self.failures.len() == members;
        let problems: Vec<_> = self.failures.values().map(String::as_str).collect();
        (self.status.problem, self.changed) = (Some(problems.join("; ")), true);
    }

    pub fn hold(&mut self, lease: Lease, now: Time) {
        let old = self.lease.replace(lease);
        self.member &= old.is_some_and(|old| old.id == lease.id && now < old.until);
        (self.host_writes_due, self.changed) = (true, true);
    }

    /// Takes all that etcd holds, read anew.
    pub fn load(&mut self, mirror: Mirror, epoch: u64) {
        let has_lost_data = self.epoch.replace(epoch).is_some_and(|old| old != epoch);
        self.drains.load(&mirror, has_lost_data);
        if has_lost_data {
            tracing::warn!("etcd has lost the fleet's records; writing them again");
            let verdicts = self.counter.verdicts().iter();
            (self.writer.lost).extend(verdicts.map(|(name, it)| (name.clone(), it.record.clone())));
            self.member = false;
        }
        self.mirror = mirror;
        self.in_flight.clear();
        self.take_hosts();
        self.revisit_all();
    }

    /// Takes a key's new value, or with `None` its deletion.
    pub fn take(&mut self, key: Key, change: Option<Stored>) -> Result<(), Overfull> {
        self.in_flight.remove(&key);
        self.drains.take(&key, change.as_ref());
        if matches!(key, Key::Pool(_)) && change.is_none() {
            let without_room = std::mem::take(&mut self.writer.without_room);
            self.unwritten.extend(without_room.into_keys());
        }
        match &key {
            Key::Host(_) => self.hosts_changed = true,
            Key::Epoch | Key::Source(..) | Key::Writer(_) => self.host_writes_due = true,
            Key::Announcer(_) | Key::Routes(_) => {
                (self.vips_changed, self.host_writes_due) = (true, true)
            }
            Key::Vip(_) => self.vips_changed = true,
            // Nothing would empty these lists, and a host that joins looks at every pool.
            _ if !self.member => {}
            Key::Pool(pool) | Key::Ballot(pool, _) | Key::Drain(pool, _) => {
                self.uncounted.insert(pool.clone());
                self.unwritten.insert(pool.clone());
            }
        }
        self.mirror.apply(key, change);
        self.mirror.check_size()
    }

    pub fn command(&mut self, command: FleetCommand, now: Time) {
        let declared = &mut self.writer.declared;
        match command {
            FleetCommand::SetObservers(observers) => {
                declared.observers = observers;
                self.unwritten.extend(declared.pools.keys().cloned());
            }
            FleetCommand::Declare(name, pool) => {
                self.unwritten.insert(name.clone());
                self.writer.declare(name, pool);
            }
            FleetCommand::SetDrains(name, drained) => {
                self.unwritten.insert(name.clone());
                match drained.is_empty() {
                    true => declared.drains.remove(&name),
                    false => declared.drains.insert(name, drained),
                };
            }
            FleetCommand::SetIdle(idle) => {
                (declared.host.idle, self.host_writes_due) = (idle, true)
            }
            FleetCommand::Vote(name, ballot) => {
                self.unwritten.insert(name.clone());
                match ballot {
                    Some(ballot) => declared.ballots.insert(name, ballot),
                    None => declared.ballots.remove(&name),
                };
            }
            FleetCommand::SetSources(sources) => {
                (declared.sources, self.host_writes_due) = (sources, true);
            }
            FleetCommand::SetAbilities(abilities) => self.set_abilities(abilities, now),
            FleetCommand::SetAnnouncer(record) => {
                (declared.announcer, self.host_writes_due) = (record, true);
            }
            FleetCommand::Progress(at) => self.progress = at,
        }
    }

    /// Whether the probe loop has stopped, so that this host must let its lease run out.
    pub fn is_stalled(&self, now: Time) -> bool {
        now.since(self.progress) > HEARTBEAT_TIMEOUT
    }

    fn set_abilities(&mut self, abilities: Abilities, now: Time) {
        let outputs = abilities.outputs;
        self.writer.declared.host.tenants = abilities.tenants;
        self.writer.declared.host.checks = abilities.checks;
        self.writer.declared.host.follows_fleet = Some(abilities.follows_fleet);
        self.writer.declared.host.balancing = Some(abilities.balancing);
        self.writer.declared.host.outputs = outputs.keys().map(|&it| it.to_owned()).collect();
        let since = |output| self.failing.get(output).copied().unwrap_or(now);
        let failing = outputs.iter().filter(|(_, works)| !**works);
        self.writer.declared.host.failing = failing.clone().map(|it| it.0.to_string()).collect();
        self.failing = failing.map(|(&it, _)| (it, since(it))).collect();
        self.host_writes_due = true;
    }

    pub fn count_votes(&mut self, now: Time) {
        let lease = self.lease.filter(|it| now < it.until).map(|it| it.id);
        let holder = self
            .mirror
            .get(&self.writer.host_key())
            .map(|it| it.meta.lease);
        let member = lease.is_some() && holder == lease;
        let joined = member && !self.member;
        if joined {
            tracing::info!("joined the fleet");
            self.counter.joined(now + self.lease_time);
        }
        let taken = holder.is_some() && holder != self.lease.map(|it| it.id);
        let problem = match (member, taken && self.predecessor().is_none()) {
            (true, _) => None,
            (false, true) => Some(format!("another host has the name {:?}", self.name())),
            (false, false) => self.status.problem.clone(),
        };
        self.changed |= member != self.member || problem != self.status.problem;
        (self.member, self.status.problem) = (member, problem);
        let settled = member && self.counter.is_settled(now);
        let turned = std::mem::replace(&mut self.settled, settled) != settled;
        let regrouped = std::mem::take(&mut self.hosts_changed) && self.take_hosts();
        if regrouped || joined || turned {
            self.revisit_all();
        }
        if std::mem::take(&mut self.vips_changed) {
            self.election.review(&self.mirror, now);
            self.status.vips = self.election.vips.clone();
            self.status.drained_hosts = self.election.drained_hosts.clone();
            (self.vip_writes_due, self.changed) = (true, true);
        }
        if !member {
            return;
        }
        self.failures.clear();
        self.status.unreachable = false;
        self.uncounted.extend(self.counter.take_due(now));
        for pool in std::mem::take(&mut self.uncounted) {
            self.counter.count(&pool, &self.mirror, now);
            self.shortfalls.review(&pool, &self.mirror);
            self.changed = true;
        }
    }

    fn revisit_all(&mut self) {
        let mut pools = self.mirror.pool_names();
        pools.extend(self.drains.all().keys().cloned());
        let declared = &self.writer.declared;
        pools.extend(declared.pools.keys().chain(declared.drains.keys()).cloned());
        pools.extend(
            self.counter
                .verdicts()
                .keys()
                .chain(self.writer.lost.keys())
                .cloned(),
        );
        self.uncounted.extend(pools.iter().cloned());
        self.unwritten.extend(pools);
        self.vips_changed = true;
        (self.host_writes_due, self.changed) = (true, true);
    }

    /// True if the change bears on the pools, as a count of VTEPs does not.
    fn take_hosts(&mut self) -> bool {
        let moved = !self
            .mirror
            .hosts()
            .map(|it| it.0)
            .eq(self.status.hosts.keys());
        let retooled = self.mirror.live_hosts().any(|(name, new)| {
            (self.status.hosts.get(name)).is_some_and(|old| !shortfalls::are_alike(old, new))
        });
        let hosts = self.mirror.live_hosts();
        self.status.hosts = Arc::new(hosts.map(|(name, it)| (name.clone(), it.clone())).collect());
        let mut counts = BTreeMap::<_, Vec<_>>::new();
        let peers = self
            .status
            .hosts
            .iter()
            .filter(|it| *it.0 != self.writer.name);
        for (tenant, it) in peers.flat_map(|(_, host)| &host.tenants) {
            // One that waits and knows only itself may not have the tenant's devices.
            if it.part != Participation::Waiting || it.vteps > 1 {
                counts.entry(tenant).or_default().push(it.vteps);
            }
        }
        let peer_vteps = (counts.into_iter())
            .filter_map(|(tenant, counts)| Some((tenant.clone(), PeerVteps::of(counts)?)));
        self.status.peer_vteps = Arc::new(peer_vteps.collect());
        (self.host_writes_due, self.changed) = (true, true);
        self.counter.take_hosts(&self.mirror) || moved || retooled
    }

    /// A writer that cannot reach its output lets another host try.
    fn resign(&mut self, now: Time) {
        for (&output, since) in &mut self.failing {
            let works_elsewhere = self.writer.works_only_elsewhere(&self.mirror, output);
            let writer = self
                .mirror
                .get(&Key::Writer(output.into()))
                .map(|it| it.meta.lease);
            if !works_elsewhere || writer != self.lease.map(|it| it.id) {
                *since = now;
            } else if now.since(*since) > self.lease_time {
                tracing::warn!(
                    output,
                    "leaving the output to another host, since it fails here"
                );
                self.writer
                    .resigned
                    .insert(output.into(), now + self.lease_time);
                *since = now;
            }
        }
    }

    /// As much of what is to be written as fits in one request.
    pub fn writes(&mut self, now: Time) -> Vec<Transaction> {
        let Some(lease) = self.lease.filter(|it| now < it.until).map(|it| it.id) else {
            return Vec::new();
        };
        self.in_flight
            .retain(|_, sent| now.since(*sent) < WRITE_ECHO_TIMEOUT);
        let mut batch = Batch::new(self.writer.encoded_length);
        if std::mem::take(&mut self.host_writes_due) {
            self.resign(now);
            for transaction in self
                .writer
                .host_writes(&self.mirror, lease, self.settled, now)
            {
                self.host_writes_due = true;
                batch.add(transaction, &mut self.in_flight, now);
            }
            self.changed = true;
        }
        if self.member && self.vip_writes_due {
            let name = &self.writer.name;
            let (writes, is_waiting) = self.election.writes(&self.mirror, name, self.settled, now);
            self.vip_writes_due = is_waiting || !writes.is_empty();
            for write in writes {
                batch.add(vec![write], &mut self.in_flight, now);
            }
        }
        let mut done = Vec::new();
        for pool in self.unwritten.iter().take_while(|_| self.member) {
            if batch.full {
                break;
            }
            let mut writes = self
                .writer
                .pool_writes(pool, &self.mirror, lease, self.settled);
            writes.extend(self.drains.restoration(pool));
            done.extend(writes.is_empty().then(|| pool.clone()));
            for write in writes {
                batch.add(vec![write], &mut self.in_flight, now);
            }
        }
        for pool in done {
            self.unwritten.remove(&pool);
        }
        self.status.writes += batch.transactions.iter().map(Vec::len).sum::<usize>() as u64;
        batch.transactions
    }

    /// `None` if nothing has changed.
    pub fn take_update(&mut self) -> Option<FleetUpdate> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let status = &mut self.status;
        status.settled = self.settled;
        status.has_joined |= self.member;
        status.until = self.lease.filter(|_| self.member).map(|lease| lease.until);
        if *status.claims != self.writer.claims {
            status.claims = Arc::new(self.writer.claims.clone());
        }
        let writers = self.mirror.writers().filter_map(|(output, row)| {
            // The epoch keeps terms rising when etcd starts counting again.
            let term = self.epoch?.saturating_add_signed(row.meta.revision);
            Some((output.clone(), (row.holder()?.clone(), term)))
        });
        status.writers = writers.collect();
        status.drains = self.drains.all().clone();
        status.newer_pools = self.mirror.newer_pools();
        let unreadable = self
            .mirror
            .warnings()
            .take(SHOWN_WARNINGS)
            .map(str::to_owned);
        let oversized = self.writer.oversized.iter().take(SHOWN_WARNINGS);
        let oversized = oversized.map(|it| format!("pool {it:?} is too large for etcd; split it"));
        let without_room = self.writer.without_room.iter().take(SHOWN_WARNINGS);
        let without_room =
            without_room.map(|(pool, why)| format!("pool {pool:?} is not written: {why}"));
        status.warnings = unreadable.chain(oversized).chain(without_room).collect();
        status.warnings.extend(self.shortfalls.warnings());
        Some(FleetUpdate {
            status: status.clone(),
            verdicts: self.counter.take_changes(),
        })
    }
}
