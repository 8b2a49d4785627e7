//! What this host must write so that etcd holds what it should. Each write is conditional on the
//! record that the mirror shows, so racing hosts cannot undo each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::announcer::{AnnouncerRecord, RoutesRecord};
use super::message::Claim;
use super::mirror::Mirror;
use super::record::{
    Ballot, EncodedLength, HostRecord, Key, MAX_REQUEST_BYTES, PoolRecord, Record, Transaction,
    Write,
};
use crate::{Drained, Map, Pool, PoolName, Source, Time, Vni};

/// What this host gives the fleet.
#[derive(Default)]
pub(super) struct Declaration {
    pub host: HostRecord,
    pub pools: BTreeMap<PoolName, Arc<Pool>>,
    pub observers: u8,
    pub drains: BTreeMap<PoolName, Drained>,
    pub sources: BTreeMap<Vni, Source>,
    pub ballots: Map<PoolName, Ballot>,
    pub announcer: Option<Arc<AnnouncerRecord>>,
}

pub(super) struct RecordWriter {
    pub name: String,
    pub encoded_length: EncodedLength,
    pub declared: Declaration,
    /// Pools that this host has stopped declaring, and has not yet taken from the fleet.
    pub dropped: BTreeSet<PoolName>,
    /// Pools that etcd lost with its data.
    pub lost: Map<PoolName, Arc<PoolRecord>>,
    /// Pools that are too large for etcd.
    pub oversized: BTreeSet<PoolName>,
    /// Pools that the fleet has no room for, and why.
    pub without_room: BTreeMap<PoolName, String>,
    /// Until when it leaves each output to other hosts.
    pub resigned: BTreeMap<String, Time>,
    pub claims: BTreeMap<Vni, Claim>,
}

/// The write that makes `key` hold `wanted` under `lease`, if it does not.
fn correction(mirror: &Mirror, key: Key, wanted: Option<Record>, lease: i64) -> Option<Write> {
    let stored = mirror.get(&key);
    let held = stored.map(|it| (it.record.as_ref(), it.meta.lease));
    (held != wanted.as_ref().map(|wanted| (Some(wanted), lease))).then(|| Write {
        over: stored.map_or(0, |it| it.meta.revision),
        key,
        record: wanted,
        lease,
    })
}

/// A source is claimed by one key for its MAC and one for each address.
fn source_keys(vni: Vni, source: &Source) -> impl Iterator<Item = Key> + use<> {
    let parts = source.ips().map(|ip| ip.to_string());
    let parts = parts.chain([source.mac.to_string()]);
    parts.map(move |part| Key::Source(vni.to_string(), part))
}

impl RecordWriter {
    pub fn new(name: &str, encoded_length: EncodedLength) -> Self {
        Self {
            name: name.to_owned(),
            encoded_length,
            declared: Declaration::default(),
            dropped: BTreeSet::new(),
            lost: Map::default(),
            oversized: BTreeSet::new(),
            without_room: BTreeMap::new(),
            resigned: BTreeMap::new(),
            claims: BTreeMap::new(),
        }
    }

    pub fn declare(&mut self, name: PoolName, pool: Option<Arc<Pool>>) {
        match pool {
            Some(pool) => drop(self.declared.pools.insert(name, pool)),
            None => (self.dropped).extend(self.declared.pools.remove(&name).map(|_| name)),
        }
    }

    pub fn host_key(&self) -> Key {
        Key::Host(self.name.clone())
    }

    /// The lease of an earlier daemon of this installation, which is known to be dead.
    pub fn predecessor(&self, mirror: &Mirror, lease: i64) -> Option<i64> {
        let stored = mirror.get(&self.host_key())?;
        let installation = &self.declared.host.installation;
        let ours =
            matches!(&stored.record, Some(Record::Host(it)) if it.installation == *installation);
        (ours && stored.meta.lease != lease).then_some(stored.meta.lease)
    }

    /// The writes for this host's name, its sources and its outputs.
    pub fn host_writes(
        &mut self,
        mirror: &Mirror,
        lease: i64,
        settled: bool,
        now: Time,
    ) -> Vec<Transaction> {
        if self.predecessor(mirror, lease).is_some() {
            return Vec::new();
        }
        let holder = mirror.get(&self.host_key()).map(|it| it.meta.lease);
        let mut transactions = Vec::new();
        if holder.is_none_or(|holder| holder == lease) {
            let record = Record::Host(Arc::new(self.declared.host.clone()));
            let write = correction(mirror, self.host_key(), Some(record), lease);
            transactions.extend(write.map(|write| vec![write]));
        }
        let claims = self.claim_sources(mirror, lease, settled);
        if holder == Some(lease) {
            transactions.extend(claims);
            let announcer = self.announcer_write(mirror, self.declared.announcer.clone(), lease);
            let routes = self.declared.announcer.as_ref().and_then(|it| it.routes());
            let routes = self.routes_write(mirror, routes);
            // Just after a start it may not know its VTEPs yet, so a deletion waits.
            let routes = routes.filter(|it| settled || it.record.is_some());
            let writes = announcer.into_iter().chain(routes);
            transactions.extend(writes.map(|write| vec![write]));
            transactions.extend(
                self.claim_outputs(mirror, lease, now)
                    .map(|write| vec![write]),
            );
        }
        transactions
    }

    pub fn announcer_write(
        &self,
        mirror: &Mirror,
        record: Option<Arc<AnnouncerRecord>>,
        lease: i64,
    ) -> Option<Write> {
        let key = Key::Announcer(self.name.clone());
        correction(mirror, key, record.map(Record::Announcer), lease)
    }

    pub fn routes_write(&self, mirror: &Mirror, record: Option<RoutesRecord>) -> Option<Write> {
        let key = Key::Routes(self.name.clone());
        correction(mirror, key, record.map(Record::Routes), 0)
    }

    fn holder(&self) -> Record {
        Record::Holder(self.name.clone())
    }

    fn claim_sources(&mut self, mirror: &Mirror, lease: i64, settled: bool) -> Vec<Transaction> {
        let (mut transactions, mut kept) = (Vec::new(), BTreeSet::new());
        let mut earlier = std::mem::take(&mut self.claims);
        for (&vni, &source) in &self.declared.sources {
            let earlier = earlier.remove(&vni).filter(|it| it.source == source);
            let claim = |other_holder| Claim {
                source,
                other_holder,
            };
            let mut rows = source_keys(vni, &source).filter_map(|key| mirror.get(&key));
            if let Some(stored) = rows.find(|it| it.meta.lease != lease) {
                let holder = stored.holder().map_or("another host", |host| host);
                self.claims.insert(vni, claim(Some(holder.to_owned())));
                continue;
            }
            kept.extend(source_keys(vni, &source));
            let writes = source_keys(vni, &source)
                .filter_map(|key| correction(mirror, key, Some(self.holder()), lease));
            let writes: Transaction = writes.collect();
            if writes.is_empty() {
                self.claims.insert(vni, claim(None));
                continue;
            }
            // After an outage, the host that was using it has the first try.
            if settled || earlier.as_ref().is_none_or(|it| it.other_holder.is_none()) {
                transactions.push(writes);
            }
            self.claims.extend(earlier.map(|claim| (vni, claim)));
        }
        for (key, stored) in mirror.sources() {
            if stored.meta.lease == lease && !kept.contains(key) {
                let write = correction(mirror, key.clone(), None, lease);
                transactions.extend(write.map(|write| vec![write]));
            }
        }
        transactions
    }

    /// Whether the output fails here, and works on another host.
    pub fn works_only_elsewhere(&self, mirror: &Mirror, output: &str) -> bool {
        let mut others = mirror.live_hosts().filter(|it| *it.0 != self.name);
        self.declared.host.failing.contains(output)
            && others.any(|(_, it)| it.outputs.contains(output) && !it.failing.contains(output))
    }

    fn claim_outputs<'a>(
        &'a self,
        mirror: &'a Mirror,
        lease: i64,
        now: Time,
    ) -> impl Iterator<Item = Write> {
        let ours = &self.declared.host.outputs;
        let outputs: BTreeSet<_> = mirror.writers().map(|it| it.0).chain(ours).collect();
        outputs.into_iter().filter_map(move |output| {
            let key = Key::Writer(output.clone());
            let holder = mirror.get(&key).map(|it| it.meta.lease);
            let resigned = self.resigned.get(output).is_some_and(|&until| now < until)
                || (holder.is_none() && self.works_only_elsewhere(mirror, output));
            let wanted = (ours.contains(output) && !resigned).then(|| self.holder());
            correction(mirror, key, wanted, lease).filter(|_| holder.is_none_or(|it| it == lease))
        })
    }

    /// The writes for one pool: its definition, and this host's votes and drains.
    pub fn pool_writes(
        &mut self,
        pool: &PoolName,
        mirror: &Mirror,
        lease: i64,
        settled: bool,
    ) -> Vec<Write> {
        let definition = self.define(pool, mirror, settled);
        let ballot = self.declared.ballots.get(pool).cloned().map(Record::Ballot);
        let ballot = correction(
            mirror,
            Key::Ballot(pool.clone(), self.name.clone()),
            ballot,
            lease,
        );
        // A drain outlasts the host that was told of it.
        let drain = self.declared.drains.get(pool).cloned().map(Record::Drain);
        let drain = correction(
            mirror,
            Key::Drain(pool.clone(), self.name.clone()),
            drain,
            0,
        );
        [definition, ballot, drain].into_iter().flatten().collect()
    }

    fn define(&mut self, pool: &PoolName, mirror: &Mirror, settled: bool) -> Option<Write> {
        self.without_room.remove(pool);
        self.oversized.remove(pool);
        let key = Key::Pool(pool.clone());
        let stored = mirror.get(&key);
        let declared = self.declared.pools.get(pool);
        let observers = self.declared.observers;
        let own =
            |it: &Arc<Pool>| Arc::new(PoolRecord::new(it.clone(), Some(&self.name), observers));
        let record = match stored {
            None => {
                self.dropped.remove(pool);
                let lost = self.lost.get(pool).cloned();
                let applied = lost.clone().filter(|record| record.host.is_none());
                Some(applied.or_else(|| declared.map(own)).or(lost)?)
            }
            Some(stored) => {
                self.lost.remove(pool);
                let record = stored.pool()?;
                let author = record.host.as_ref()?;
                let mine = *author == self.name;
                let orphan = settled && !mirror.has_host(author);
                let dropped = self.dropped.contains(pool);
                match declared {
                    Some(it) if (mine || orphan) && !record.is(it, observers) => Some(own(it)),
                    // Just after a start, a pool that is missing may not have been imported yet.
                    None if (mine && (settled || dropped)) || (orphan && dropped) => None,
                    _ => {
                        self.dropped.remove(pool);
                        return None;
                    }
                }
            }
        };
        if let Some(record) = &record {
            let length = (self.encoded_length)(&key, &Record::Pool(record.clone()));
            if length > MAX_REQUEST_BYTES {
                self.oversized.insert(pool.clone());
                return None;
            }
            if let Err(cause) = mirror.check_room([(&**record, length)]) {
                self.without_room.insert(pool.clone(), cause);
                return None;
            }
        }
        Some(Write {
            key,
            over: stored.map_or(0, |it| it.meta.revision),
            record: record.map(Record::Pool),
            lease: 0,
        })
    }
}
