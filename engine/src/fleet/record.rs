//! What a fleet keeps in etcd. The `fleet` crate spells the keys and encodes the records.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::de::value::StringDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use siphasher::sip::SipHasher13;

use super::announcer::{AnnouncerRecord, RoutesRecord};
use super::features::CheckFeatures;
use crate::drains::DrainsByPool;
use crate::keywords::keywords;
use crate::vip::VipId;
use crate::{Balancing, Drained, Pool, PoolName, Reason, TenantName};

/// Of one request, and so of one record. etcd takes 1.5 MiB unless it is told otherwise.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
/// Of one transaction. etcd takes 128, which includes those of a transaction inside it.
pub const MAX_OPERATIONS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Key {
    /// Tells this life of etcd's data from an earlier one.
    Epoch,
    Host(String),
    /// A VNI, and a MAC or an address.
    Source(String, String),
    Writer(String),
    Pool(PoolName),
    /// A pool and a host.
    Ballot(PoolName, String),
    Drain(PoolName, String),
    Announcer(String),
    Vip(VipId),
    Routes(String),
}

impl Key {
    /// The pool that it is about.
    pub(super) fn pool(&self) -> Option<&PoolName> {
        match self {
            Self::Pool(pool) | Self::Ballot(pool, _) | Self::Drain(pool, _) => Some(pool),
            Self::Epoch | Self::Host(_) | Self::Source(..) | Self::Writer(_) => None,
            Self::Announcer(_) | Self::Vip(_) | Self::Routes(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Host(Arc<HostRecord>),
    /// The host that holds a source, a VIP, or the right to write an output.
    Holder(String),
    Pool(Arc<PoolRecord>),
    Ballot(Ballot),
    Drain(Drained),
    Announcer(Arc<AnnouncerRecord>),
    Routes(RoutesRecord),
}

/// The bytes that etcd would keep for a key and its record.
pub type EncodedLength = fn(&Key, &Record) -> usize;

#[derive(Clone, Debug)]
pub struct Write {
    pub key: Key,
    /// The revision that the key must still have; 0 if it must not exist.
    pub over: i64,
    /// `None` deletes it.
    pub record: Option<Record>,
    /// The lease that it ends with; 0 for none.
    pub lease: i64,
}

/// Writes that happen together or not at all.
pub type Transaction = Vec<Write>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    /// The same for every daemon of one boot and one run directory, of which only one can run.
    pub installation: String,
    pub release: String,
    /// Those in which it has a source.
    pub tenants: BTreeMap<TenantName, Presence>,
    /// The shared outputs that it could write.
    pub outputs: BTreeSet<String>,
    /// Those of them that do not work now.
    #[serde(default)]
    pub failing: BTreeSet<String>,
    /// The checks that it can run. A release that writes none has none.
    #[serde(default)]
    pub checks: CheckFeatures,
    /// What its local outputs serve. A release that does not say may serve any pool.
    #[serde(default)]
    pub balancing: Option<Balancing>,
    /// Whether its local outputs follow the verdicts. A release that does not say does not take a
    /// drain of the whole fleet into its own view either.
    #[serde(default)]
    pub follows_fleet: Option<bool>,
    /// The backends that are drained on every host, and to which it has no connection left.
    #[serde(default, skip_serializing_if = "DrainsByPool::is_empty")]
    pub idle: DrainsByPool,
}

impl HostRecord {
    /// Whether it has a source for each of the pool's backends, and can run each of its checks.
    pub fn can_observe(&self, record: &PoolRecord) -> bool {
        let presence = self.tenants.get(&record.pool.tenant);
        presence.is_some_and(|it| it.can_check(&record.pool)) && self.checks.cover(&record.needs)
    }

    /// Whether its local outputs would serve the pool, if it has it.
    pub fn may_balance(&self, pool: &Pool) -> bool {
        self.tenants.contains_key(&pool.tenant) && self.balancing.is_none_or(|it| it.covers(pool))
    }

    /// What it lacks to put the pool into an output of its own. To balance the pool it must run the
    /// checks, and to write the fleet's verdicts it must read the definition.
    pub fn lacks_for_outputs(&self, record: &PoolRecord) -> CheckFeatures {
        let lacking = record.needs.without(&self.checks);
        if self.may_balance(&record.pool) && record.host.is_none() {
            lacking
        } else if self.outputs.is_empty() {
            CheckFeatures::default()
        } else {
            lacking.without_sections()
        }
    }
}

/// A host in a tenant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    #[serde(deserialize_with = "known_or_waiting")]
    pub part: Participation,
    pub ipv4: bool,
    pub ipv6: bool,
    /// How many it knows, its own included.
    pub vteps: u32,
}

/// A word of a newer release must not cost the host its votes in other tenants.
fn known_or_waiting<'de, D: Deserializer<'de>>(word: D) -> Result<Participation, D::Error> {
    let word = StringDeserializer::<D::Error>::new(String::deserialize(word)?);
    Ok(Participation::deserialize(word).unwrap_or(Participation::Waiting))
}

impl Presence {
    /// Whether its source has an address in the family of each of the pool's backends.
    pub fn can_check(&self, pool: &Pool) -> bool {
        (pool.backends.iter()).all(|it| {
            if it.address().is_ipv4() {
                self.ipv4
            } else {
                self.ipv6
            }
        })
    }
}

keywords! {
    /// What a host does for the fleet in one tenant, from best to worst.
    Participation {
        Observing = "observing",
        /// Its source is not advertised.
        Waiting = "waiting",
        /// It has lost most of the VTEPs, and abstains.
        Isolated = "isolated",
    }
}

/// A pool of the fleet.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolRecord {
    pub pool: Arc<Pool>,
    /// Whose config it follows; `None` if it was applied to the fleet.
    pub host: Option<String>,
    pub observers: u8,
    /// What a ballot must name. The record's author chooses it, so releases need not agree on how.
    pub stamp: String,
    /// What a host must have to observe it.
    pub needs: CheckFeatures,
    /// Set if a newer release wrote more than this one understands.
    pub newer: Option<NewerSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewerSpec {
    /// The definition as it was read, so that writing it again loses nothing.
    pub text: Arc<str>,
    /// If not, this host counts the votes of others, and neither checks nor balances the pool anew.
    pub check_is_known: bool,
}

impl PoolRecord {
    pub fn new(pool: Arc<Pool>, host: Option<&str>, observers: u8) -> Self {
        // It stays the same for as long as [`Pool::is_checked_like`] holds.
        let mut hasher = SipHasher13::new();
        (&pool.tenant, &pool.checks).hash(&mut hasher);
        for backend in &pool.backends {
            (backend.address(), backend.mac, backend.enabled).hash(&mut hasher);
        }
        Self {
            stamp: format!("{:016x}", hasher.finish()),
            needs: CheckFeatures::needed_by(&pool),
            pool,
            host: host.map(str::to_owned),
            observers,
            newer: None,
        }
    }

    pub fn is(&self, pool: &Pool, observers: u8) -> bool {
        *self.pool == *pool && self.observers == observers
    }

    pub fn check_is_known(&self) -> bool {
        self.newer.as_ref().is_none_or(|it| it.check_is_known)
    }
}

/// One host's votes on one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Ballot {
    pub stamp: String,
    /// The backends' reasons in the pool's order, each with how many in a row have it.
    pub runs: Vec<(Reason, u32)>,
}

impl Ballot {
    pub fn new(stamp: &str, reasons: &[Reason]) -> Self {
        let runs = reasons.chunk_by(|one, next| one == next);
        Self {
            stamp: stamp.to_owned(),
            runs: runs.map(|run| (run[0], run.len() as u32)).collect(),
        }
    }

    /// A vote for each backend, unless it was made under another definition.
    pub fn votes(&self, record: &PoolRecord) -> Option<Vec<Reason>> {
        let count: u64 = self.runs.iter().map(|&(_, count)| u64::from(count)).sum();
        let fits = self.stamp == record.stamp && count == record.pool.backends.len() as u64;
        let runs = self.runs.iter();
        let votes = runs.flat_map(|&(reason, count)| std::iter::repeat_n(reason, count as usize));
        fits.then(|| votes.collect())
    }
}
