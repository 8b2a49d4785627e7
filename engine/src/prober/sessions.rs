//! The prober's sessions, and the ways to find one.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::{HashSet, HashTable};

use super::conntrack::Tracking;
use super::interner::Interner;
use super::tuples::{Slot, Subject, Tuples};
use super::wire::Peer;
use crate::message::{Identity, Outcome, SessionId, SessionSpec};
use crate::{Check, CheckKind, Hasher, Mac, Map, NextHops, ReplyFrom, Time, Vni, Vteps};

pub struct ProbeSession {
    pub identity: Identity,
    pub vni: Vni,
    // Not a `SocketAddr`, which is 13 bytes larger.
    pub ip: IpAddr,
    pub port: u16,
    /// The backend's, or that of this host's gateway if it is behind a route.
    pub mac: Mac,
    pub path: Arc<SessionPath>,
    /// Picks the next hop in direct mode. It moves on after silence, so that a broken uplink neither
    /// fails a backend several times in a row nor keeps one from rising.
    pub hop: u8,
    pub check: Arc<Check>,
    pub outcome: Outcome,
    pub activity: Activity,
    /// The source port, sequence number and time of the latest probe. All are zero before the first.
    pub own_port: u16,
    pub sequence: u32,
    pub sent_at: Time,
    pub turn: Turn,
    pub attempt: Attempt,
    /// The replies to the latest probe, in time or not.
    pub answers: u8,
    /// A verdict waits for its next probe, which goes before the tenant's regular ones.
    pub is_urgent: bool,
    /// It timed out while its VTEP was silent, and has not been up since.
    pub awaits_vtep: bool,
    /// Another session has, or had, the same backend and port.
    pub shared: bool,
    /// It is queued for a report.
    pub unreported: bool,
    pub tracking: Tracking,
}

const _: () = assert!(size_of::<Option<ProbeSession>>() <= 112);

/// Where a session's backend is. The sessions behind one VTEP share it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SessionPath {
    pub vteps: Vteps,
    /// For a backend behind a route, one for each of `vteps`.
    pub next_hops: Option<NextHops>,
    pub via: u8,
    /// Its replies may come from another MAC.
    pub any_mac: bool,
}

impl SessionPath {
    pub fn of(spec: &SessionSpec) -> Self {
        Self {
            vteps: spec.vteps.clone(),
            next_hops: spec.next_hops.clone(),
            via: spec.via,
            any_mac: spec.reply_from == ReplyFrom::Any,
        }
    }
}

/// What tells one of a session's probes from the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    pub port: u16,
    pub sequence: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Idle,
    /// Idle, and due early because its VTEP has fallen silent or answered again.
    Hurried,
    /// Waiting for its tenant's source.
    Parked,
    InFlight,
    /// In flight, but known to have met a fault of this host.
    LocalFault,
}

/// When the latest probe went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    OnTime,
    /// It was brought forward, and will not be again before it has had a regular turn.
    Hurried,
    /// It had to wait for other probes.
    Late,
}

/// How often the latest probe has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// There has been none, or it says nothing about loss.
    Uncounted,
    /// Once. Its timer is at half of the timeout, when it is due again.
    First,
    /// Once, and its timer is at its deadline.
    Only,
    Second,
}

impl ProbeSession {
    pub fn latest(&self) -> Probe {
        Probe {
            port: self.own_port,
            sequence: self.sequence,
        }
    }

    /// The slot of its latest probe, or zero.
    #[inline]
    pub fn slot(&self, tuples: &Tuples) -> Slot {
        tuples.slot_of(self.own_port, self.sent_at).unwrap_or(0)
    }

    /// Whether its result is in the last third of its life, or beyond.
    pub fn is_expiring(&self, now: Time) -> bool {
        (self.outcome.expiry()).is_some_and(|end| end.since(now) < self.check.max_age / 3)
    }

    /// Whether silence now brings it near to a verdict.
    pub fn is_failing(&self) -> bool {
        let health = self.outcome.health;
        health.is_changing() || (self.attempt == Attempt::Second && !health.has_failed())
    }

    /// The time from its timer to its deadline, while it is in flight.
    pub fn time_after_timer(&self) -> Duration {
        match self.attempt {
            Attempt::First => self.check.timeout / 2,
            Attempt::Uncounted | Attempt::Only | Attempt::Second => Duration::ZERO,
        }
    }

    /// Adds the latest probe to the loss. That waits for the next probe, since a slow backend answers
    /// after its probe was sent again or has timed out, and nothing of that is lost.
    pub fn count_loss(&mut self) {
        let sent = match self.attempt {
            Attempt::Uncounted => 0,
            Attempt::First | Attempt::Only => 1,
            Attempt::Second => 2,
        };
        (0..sent).for_each(|nth| self.outcome.loss.record(nth < self.answers));
        self.answers = 0;
    }

    /// In microseconds, and never zero, for a reply to its latest probe that came `at` this time.
    pub fn round_trip(&self, at: Time) -> u32 {
        u32::try_from(at.since(self.sent_at).as_micros().max(1)).unwrap_or(u32::MAX)
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }

    pub fn in_flight(&self) -> bool {
        matches!(self.activity, Activity::InFlight | Activity::LocalFault)
    }

    /// The VTEP that direct mode sends to; `None` for a backend on this host.
    pub fn vtep(&self) -> Option<IpAddr> {
        self.path.vteps.get(usize::from(self.path.via)).copied()
    }

    /// How frames are addressed to one of its VTEPs.
    #[inline]
    pub fn peer(&self, vtep: IpAddr) -> Peer {
        match self
            .path
            .next_hops
            .as_ref()
            .and_then(|hops| hops.through(vtep))
        {
            Some(&next_hop) => Peer::Router(next_hop),
            None => Peer::Bridge(vtep),
        }
    }

    /// What a probe's sequence number is made from, if the filter `may_reset` it. That is the way
    /// by which the SYN-ACK is expected, which is also the way of its RST.
    #[inline]
    pub fn subject(&self, may_reset: impl FnOnce(IpAddr) -> bool) -> Subject {
        let vtep =
            (self.vtep()).filter(|&it| matches!(self.check.kind, CheckKind::Tcp) && may_reset(it));
        match vtep.map(|vtep| self.peer(vtep)) {
            Some(Peer::Bridge(vtep)) => Subject::origin(self.vni, self.address(), self.mac, vtep),
            Some(Peer::Router(hop)) => {
                Subject::origin(hop.vni, self.address(), hop.router_mac, hop.vtep)
            }
            None => Subject::backend(self.vni, self.address()),
        }
    }

    pub fn is_routed(&self) -> bool {
        self.path.next_hops.is_some()
    }
}

/// The sessions whose backends are behind one VTEP.
#[derive(Default)]
pub struct VtepSessions {
    pub sessions: HashSet<SessionId, Hasher>,
    /// They are not brought forward again before this.
    pub calm_until: Time,
}

#[derive(Default)]
pub struct Sessions {
    by_id: Vec<Option<ProbeSession>>,
    by_backend: HashTable<SessionId>,
    by_vtep: Map<IpAddr, VtepSessions>,
    /// By the low bits of a recent probe's sequence number. With many sessions `by_backend` is not
    /// in the cache, and this is.
    by_sequence: Vec<SessionId>,
    checks: Interner<Check>,
    paths: Interner<SessionPath>,
    /// In checks per [`RATE_UNIT`] seconds.
    rate: u64,
}

const RECENT_PROBES: usize = 4096;
/// Long enough for a check at the longest interval to count.
const RATE_UNIT: u64 = 1 << 16;

fn rate_of(session: &ProbeSession) -> u64 {
    Duration::from_secs(RATE_UNIT).div_duration_f64(session.check.interval) as u64
}

fn hash(vni: Vni, ip: IpAddr, port: u16) -> u64 {
    let ip = match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    Hasher::default().hash_one((vni, ip, port))
}

impl Sessions {
    pub fn get(&self, id: SessionId) -> Option<&ProbeSession> {
        self.by_id.get(id as usize)?.as_ref()
    }

    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut ProbeSession> {
        self.by_id.get_mut(id as usize)?.as_mut()
    }

    /// Every session that probes this port of this backend.
    pub fn to(
        &self,
        vni: Vni,
        backend: SocketAddr,
    ) -> impl Iterator<Item = (SessionId, &ProbeSession)> {
        let key = (vni, backend.ip(), backend.port());
        self.by_backend
            .iter_hash(hash(key.0, key.1, key.2))
            .map(|&id| (id, &self[id]))
            .filter(move |(_, session)| (session.vni, session.ip, session.port) == key)
    }

    /// Notes that the session has sent a probe with this sequence number.
    #[inline]
    pub fn expect_answer(&mut self, id: SessionId, sequence: u32) {
        self.by_sequence.resize(RECENT_PROBES, 0);
        self.by_sequence[sequence as usize % RECENT_PROBES] = id;
    }

    /// The session that has this SYN in flight.
    #[inline]
    pub fn awaiting(
        &self,
        (vni, backend): (Vni, SocketAddr),
        probe: Probe,
    ) -> Option<(SessionId, &ProbeSession)> {
        let awaits = |(_, it): &(_, &ProbeSession)| {
            it.latest() == probe
                && (it.vni, it.ip, it.port) == (vni, backend.ip(), backend.port())
                && it.in_flight()
                && it.check.kind.is_over_tcp()
        };
        let recent = (self.by_sequence).get(probe.sequence as usize % RECENT_PROBES);
        let recent = recent.and_then(|&id| Some((id, self.get(id)?)));
        (recent.filter(awaits)).or_else(|| self.to(vni, backend).find(awaits))
    }

    /// The sequence numbers that a probe of this backend can have had in `slot`.
    pub fn sequences_in(
        &self,
        (vni, backend): (Vni, SocketAddr),
        slot: Slot,
        tuples: &Tuples,
    ) -> impl Iterator<Item = u32> {
        let subjects = self.to(vni, backend).map(|(_, it)| it.subject(|_| true));
        (subjects.chain([Subject::backend(vni, backend)])).map(move |it| tuples.sequence(&it, slot))
    }

    /// The checks a second that all sessions ask for.
    pub fn rate(&self) -> u64 {
        self.rate / RATE_UNIT
    }

    pub fn behind(&mut self, vtep: IpAddr) -> Option<&mut VtepSessions> {
        self.by_vtep.get_mut(&vtep)
    }

    /// Adds a session under an id that is free.
    pub fn insert(&mut self, id: SessionId, mut session: ProbeSession) {
        session.check = self.checks.acquire(&session.check);
        session.path = self.paths.acquire(&session.path);
        self.rate += rate_of(&session);
        // If there are several others, they know already.
        let other = self
            .to(session.vni, session.address())
            .map(|(id, _)| id)
            .next();
        if let Some(other) = other {
            (self[other].shared, session.shared) = (true, true);
        }
        for &vtep in session.path.vteps.iter() {
            self.by_vtep.entry(vtep).or_default().sessions.insert(id);
        }
        let key = hash(session.vni, session.ip, session.port);
        if self.by_id.len() <= id as usize {
            self.by_id.resize_with(id as usize + 1, || None);
        }
        self.by_id[id as usize] = Some(session);
        self.by_backend.insert_unique(key, id, |&id| {
            let session = self.by_id[id as usize].as_ref();
            session.map_or(0, |session| hash(session.vni, session.ip, session.port))
        });
    }

    pub fn remove(&mut self, id: SessionId) -> Option<ProbeSession> {
        let session = self.by_id.get_mut(id as usize)?.take()?;
        self.checks.release(&session.check);
        self.paths.release(&session.path);
        self.rate -= rate_of(&session);
        let key = hash(session.vni, session.ip, session.port);
        if let Ok(entry) = self.by_backend.find_entry(key, |&other| other == id) {
            entry.remove();
        }
        for vtep in session.path.vteps.iter() {
            let emptied = self.by_vtep.get_mut(vtep).is_some_and(|behind| {
                behind.sessions.remove(&id);
                behind.sessions.is_empty()
            });
            if emptied {
                self.by_vtep.remove(vtep);
            }
        }
        Some(session)
    }
}

/// For ids from the prober's own tables and timers, which never outlive their session.
impl Index<SessionId> for Sessions {
    type Output = ProbeSession;

    fn index(&self, id: SessionId) -> &ProbeSession {
        self.get(id)
            .expect("a session is unlisted when it is removed")
    }
}

impl IndexMut<SessionId> for Sessions {
    fn index_mut(&mut self, id: SessionId) -> &mut ProbeSession {
        self.get_mut(id)
            .expect("a session is unlisted when it is removed")
    }
}
