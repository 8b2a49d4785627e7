//! What the node and the fleet's thread tell each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::announcer::AnnouncerRecord;
use super::election::VipHosts;
use super::features::CheckFeatures;
use super::isolation::PeerVteps;
use super::record::{Ballot, HostRecord, Presence};
use super::verdict::PoolVerdict;
use crate::drains::DrainsByPool;
use crate::vip::VipId;
use crate::{Balancing, Drained, Pool, PoolName, Source, TenantName, Time, Vni};

/// Commands come in batches, and the first has all that this host's config gives the fleet.
#[derive(Clone, Debug)]
pub enum FleetCommand {
    /// How many hosts are to check each pool that this host declares.
    SetObservers(u8),
    /// With `None`, this host no longer has the pool.
    Declare(PoolName, Option<Arc<Pool>>),
    SetDrains(PoolName, Drained),
    /// See [`HostRecord::idle`].
    SetIdle(DrainsByPool),
    SetSources(BTreeMap<Vni, Source>),
    SetAbilities(Abilities),
    /// `None` if this host has no announced address, and is not drained.
    SetAnnouncer(Option<Arc<AnnouncerRecord>>),
    /// `None` withdraws the ballot.
    Vote(PoolName, Option<Ballot>),
    /// The probe loop's heartbeat.
    Progress(Time),
}

/// What this host can do now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Abilities {
    pub tenants: BTreeMap<TenantName, Presence>,
    /// The shared outputs, and whether each works.
    pub outputs: BTreeMap<&'static str, bool>,
    pub checks: CheckFeatures,
    pub balancing: Balancing,
    pub follows_fleet: bool,
}

#[derive(Clone, Debug, Default)]
pub struct FleetUpdate {
    pub status: FleetStatus,
    /// The pools that have changed. `None` is one that has left the fleet.
    pub verdicts: BTreeMap<PoolName, Option<Arc<PoolVerdict>>>,
}

impl FleetUpdate {
    /// Adds a later update to one that has not been read yet.
    pub fn merge(&mut self, later: Self) {
        self.status = later.status;
        self.verdicts.extend(later.verdicts);
    }
}

/// While etcd is out of reach, it stays as it was last seen.
#[derive(Clone, Debug, Default)]
pub struct FleetStatus {
    /// When this host's place in the fleet ends, unless it is renewed.
    pub until: Option<Time>,
    /// It has been there for long enough that every other live host is too.
    pub settled: bool,
    /// It has been a member at some time, and so has told of every pool.
    pub has_joined: bool,
    /// Why this host is not in the fleet, or was last turned away by etcd.
    pub problem: Option<String>,
    /// Every member of etcd has failed it.
    pub unreachable: bool,
    pub warnings: Vec<String>,
    /// The pools whose record, or whose check, this host does not understand.
    pub newer_pools: BTreeSet<PoolName>,
    pub hosts: Arc<BTreeMap<String, Arc<HostRecord>>>,
    /// The drains that hold on every host. It is the same allocation until they change.
    pub drains: Arc<DrainsByPool>,
    /// For each tenant that has other hosts.
    pub peer_vteps: Arc<BTreeMap<TenantName, PeerVteps>>,
    /// The host and its term, by output.
    pub writers: BTreeMap<String, (String, u64)>,
    /// This host's sources that etcd has answered for.
    pub claims: Arc<BTreeMap<Vni, Claim>>,
    /// Every address that some host is to announce.
    pub vips: Arc<BTreeMap<VipId, VipHosts>>,
    /// Those on which `evpulse drain --host` is in force.
    pub drained_hosts: BTreeSet<String>,
    /// Keys that this host has put or deleted.
    pub writes: u64,
}

impl FleetStatus {
    pub fn is_member(&self, now: Time) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub source: Source,
    /// The host that holds it, if that is not this one.
    pub other_holder: Option<String>,
}
