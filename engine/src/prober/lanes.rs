//! The prober's lanes, and the ways to find one.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use hashbrown::HashTable;

use super::tuples::Slot;
use crate::message::{Identity, LaneId, Outcome};
use crate::{Check, Hasher, Mac, Map, Time, Vni, Vteps};

pub struct Lane {
    pub identity: Identity,
    pub vni: Vni,
    // Not a `SocketAddr`, which is 13 bytes larger.
    pub ip: IpAddr,
    pub port: u16,
    pub mac: Mac,
    pub vteps: Vteps,
    pub via: u8,
    /// Picks the next hop in direct mode. It moves on after silence, so that a broken uplink neither
    /// fails a backend several times in a row nor keeps one from rising.
    pub hop: u8,
    pub check: Arc<Check>,
    pub outcome: Outcome,
    pub activity: Activity,
    /// The slot, sequence number and time of the latest probe.
    pub slot: Slot,
    pub sequence: u32,
    pub sent_at: Time,
    /// It was brought forward, and will not be again before it has had a regular turn.
    pub hurried: bool,
    /// Another lane has, or had, the same backend and port.
    pub shared: bool,
    /// It is queued for a report.
    pub unreported: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Idle,
    /// Idle, and due early because a neighbour timed out.
    Hurried,
    /// Waiting for its tenant's source.
    Parked,
    InFlight,
    /// In flight, but known to have met a fault of this host.
    Excused,
}

impl Lane {
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }

    pub fn in_flight(&self) -> bool {
        matches!(self.activity, Activity::InFlight | Activity::Excused)
    }

    /// The VTEP that direct mode sends to; `None` for a backend on this host.
    pub fn vtep(&self) -> Option<IpAddr> {
        self.vteps.get(usize::from(self.via)).copied()
    }
}

/// The lanes whose backends are behind one VTEP.
#[derive(Default)]
pub struct Behind {
    pub lanes: BTreeSet<LaneId>,
    /// They are not brought forward again before this.
    pub calm_until: Time,
}

#[derive(Default)]
pub struct Lanes {
    by_id: Vec<Option<Lane>>,
    by_backend: HashTable<LaneId>,
    by_vtep: Map<IpAddr, Behind>,
}

fn hash(vni: Vni, ip: IpAddr, port: u16) -> u64 {
    let ip = match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    Hasher::default().hash_one((vni, ip, port))
}

impl Lanes {
    pub fn get(&self, id: LaneId) -> Option<&Lane> {
        self.by_id.get(id as usize)?.as_ref()
    }

    pub fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.by_id.get_mut(id as usize)?.as_mut()
    }

    /// Every lane that probes this port of this backend.
    pub fn to(&self, vni: Vni, backend: SocketAddr) -> impl Iterator<Item = (LaneId, &Lane)> {
        let key = (vni, backend.ip(), backend.port());
        self.by_backend
            .iter_hash(hash(key.0, key.1, key.2))
            .map(|&id| (id, &self[id]))
            .filter(move |(_, lane)| (lane.vni, lane.ip, lane.port) == key)
    }

    pub fn behind(&mut self, vtep: IpAddr) -> Option<&mut Behind> {
        self.by_vtep.get_mut(&vtep)
    }

    /// Adds a lane under an id that is free.
    pub fn insert(&mut self, id: LaneId, mut lane: Lane) {
        // If there are several others, they know already.
        let other = self.to(lane.vni, lane.address()).map(|(id, _)| id).next();
        if let Some(other) = other {
            (self[other].shared, lane.shared) = (true, true);
        }
        for &vtep in lane.vteps.iter() {
            self.by_vtep.entry(vtep).or_default().lanes.insert(id);
        }
        let key = hash(lane.vni, lane.ip, lane.port);
        if self.by_id.len() <= id as usize {
            self.by_id.resize_with(id as usize + 1, || None);
        }
        self.by_id[id as usize] = Some(lane);
        self.by_backend.insert_unique(key, id, |&id| {
            let lane = self.by_id[id as usize].as_ref();
            lane.map_or(0, |lane| hash(lane.vni, lane.ip, lane.port))
        });
    }

    pub fn remove(&mut self, id: LaneId) -> Option<Lane> {
        let lane = self.by_id.get_mut(id as usize)?.take()?;
        let key = hash(lane.vni, lane.ip, lane.port);
        if let Ok(entry) = self.by_backend.find_entry(key, |&other| other == id) {
            entry.remove();
        }
        for vtep in lane.vteps.iter() {
            let emptied = self.by_vtep.get_mut(vtep).is_some_and(|behind| {
                behind.lanes.remove(&id);
                behind.lanes.is_empty()
            });
            if emptied {
                self.by_vtep.remove(vtep);
            }
        }
        Some(lane)
    }
}

/// For ids from the prober's own tables and timers, which never outlive their lane.
impl Index<LaneId> for Lanes {
    type Output = Lane;

    fn index(&self, id: LaneId) -> &Lane {
        self.get(id).expect("a lane is unlisted when it is removed")
    }
}

impl IndexMut<LaneId> for Lanes {
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        self.get_mut(id)
            .expect("a lane is unlisted when it is removed")
    }
}
