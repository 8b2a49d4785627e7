//! What the silence of a UDP port means.
//!
//! A host rations its ICMP errors: Linux sends one address about one a second, whatever the port.
//! So a probe that follows any refusal by its host too closely is *blurred*: its silence proves
//! nothing, and its session is *owed* a clear probe. While a session is owed one, the host is *hushed*:
//! the ports that are known to be closed take turns, so that its ration is left to the others.
//!
//! A host may also have a ration for all addresses together, which others use up unseen. So a port
//! that has refused must stay silent for a while, and for longer each time that silence misled.

use std::collections::VecDeque;
use std::time::Duration;

use super::sessions::ProbeSession;
use crate::message::SessionId;
use crate::{Check, Family, Mac, Map, Reason, State, Time, Vni};

/// By this long after a refusal, the host can send another.
const REST: Duration = Duration::from_millis(1100);
/// Probes this close may reach the host in either order.
const REORDERING: Duration = Duration::from_millis(5);
/// Closed ports fall due this much after the others, so that they are in a later batch.
const PRECEDENCE: Duration = Duration::from_millis(20);
/// How long a port that has refused must be clearly silent, at first and at most.
const FIRST_PROOF: Duration = Duration::from_millis(900);
const LONGEST_PROOF: Duration = Duration::from_secs(30);
/// A refusal this soon after the proof shows that the silence misled.
const RELAPSE: Duration = Duration::from_secs(5);
/// After a refusal that is no verdict yet, blurred silence is passed over for this long.
const GRACE: Duration = Duration::from_millis(2500);
/// What it takes, beyond a retry and its timeout, to renew a result before it expires.
const RENEWAL: Duration = Duration::from_millis(500);

/// The ration belongs to a kernel, which may have many addresses behind one MAC.
type HostKey = (Vni, Mac, Family);

fn key(session: &ProbeSession) -> HostKey {
    (session.vni, session.mac, Family::of(session.ip))
}

#[derive(Default)]
struct Host {
    sessions: u32,
    /// When probes were blurred, from and until, in order.
    blurs: VecDeque<(Time, Time)>,
    /// How many sessions are owed a clear probe, by [`Debt`].
    owed: [u32; 2],
    /// Counts the times that it was hushed.
    hush: u32,
    /// No closed port has a turn before this.
    next_turn: Time,
    /// The last clear probe of a closed port found it open, so the others may have opened with it.
    opening: bool,
}

#[derive(Clone, Copy)]
enum Debt {
    /// The port may be open, so its probe may cost the host nothing. These go first.
    Open,
    Closed,
}

/// What a UDP session has beyond any other.
struct Port {
    /// It has refused, and has not passed a check since.
    refused: bool,
    /// Its first clear silence since it last refused.
    quiet_since: Option<Time>,
    proof: Duration,
    debt: Option<Debt>,
    /// The host's count when its last datagram went.
    hush: u32,
    /// The latest check sent no datagram.
    withheld: bool,
    /// When the latest check's echo came back.
    echoed: Option<Time>,
}

/// What becomes of a check that drew no refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Counts(Reason),
    /// The backend stays down, and that result is renewed.
    StillDown,
    Nothing,
}

pub struct Silence {
    hosts: Map<HostKey, Host>,
    ports: Map<SessionId, Port>,
    /// A forgotten session, or an earlier run, may have blurred any host's probes until this.
    unsure_until: Time,
}

impl Host {
    fn blurs(&self, sent: Time) -> bool {
        let mut recent = self.blurs.iter().rev().take_while(|blur| sent < blur.1);
        recent.any(|blur| blur.0 <= sent + REORDERING)
    }

    fn blur(&mut self, mut from: Time, now: Time) {
        let mut until = now + REST;
        while let Some(blur) = self.blurs.pop_back_if(|blur| from <= blur.1) {
            (from, until) = (from.min(blur.0), until.max(blur.1));
        }
        self.blurs.push_back((from, until));
        while (self
            .blurs
            .pop_front_if(|blur| blur.1 + Check::MAX_TIMEOUT < now))
        .is_some()
        {}
    }

    /// Closed ports go one by one, or the first of a batch would blur all the rest.
    fn take_turn(&mut self, now: Time) -> bool {
        let free = self.owed[Debt::Open as usize] == 0 && !self.blurs(now) && self.next_turn <= now;
        if free && !self.opening {
            self.next_turn = now + 2 * REORDERING;
        }
        free
    }

    fn owe(&mut self, port: &mut Port, debt: Option<Debt>) {
        if let Some(debt) = debt {
            self.hush = self.hush.wrapping_add((self.owed == [0, 0]).into());
            self.owed[debt as usize] += 1;
        }
        if let Some(old) = std::mem::replace(&mut port.debt, debt) {
            self.owed[old as usize] -= 1;
        }
    }
}

impl Port {
    fn seems_closed(&self, session: &ProbeSession, now: Time) -> bool {
        let down = session.outcome.reason(now).state() == State::Down;
        down && self.refused && self.quiet_since.is_none()
    }

    /// Notes a clear silence, and says whether there has been enough of it.
    fn proves_open(&mut self, session: &ProbeSession, state: State) -> bool {
        let since = *self.quiet_since.get_or_insert(session.sent_at);
        let trusted = state == State::Up && self.proof == FIRST_PROOF;
        self.refused &= !trusted && session.sent_at.since(since) < self.proof;
        !self.refused
    }
}

impl Silence {
    pub fn new(now: Time) -> Self {
        Self {
            hosts: Map::default(),
            ports: Map::default(),
            unsure_until: now + REST,
        }
    }

    pub fn insert(&mut self, id: SessionId, session: &ProbeSession) {
        let host = self.hosts.entry(key(session)).or_insert_with(|| Host {
            blurs: [(Time::ZERO, self.unsure_until)].into(),
            ..Host::default()
        });
        host.sessions += 1;
        let (health, answered) = (session.outcome.health, session.outcome.rtt_us > 0);
        let port = Port {
            refused: health.reason() == Reason::Refused || (health.failures() > 0 && answered),
            quiet_since: None,
            proof: FIRST_PROOF,
            debt: None,
            hush: host.hush.wrapping_sub(1),
            withheld: false,
            echoed: None,
        };
        self.ports.insert(id, port);
    }

    pub fn remove(&mut self, id: SessionId, session: &ProbeSession) {
        let Some((host, port)) = self.of(id, session) else {
            return;
        };
        host.owe(port, None);
        host.sessions -= 1;
        // Its last probe may yet draw a refusal that nobody hears of.
        if port.refused {
            host.blur(session.sent_at, session.sent_at);
        }
        self.ports.remove(&id);
        if let Some(host) = self
            .hosts
            .get(&key(session))
            .filter(|host| host.sessions == 0)
        {
            let ends = host.blurs.iter().map(|blur| blur.1);
            self.unsure_until = ends.fold(self.unsure_until, Time::max);
            self.hosts.remove(&key(session));
        }
    }

    fn of(&mut self, id: SessionId, session: &ProbeSession) -> Option<(&mut Host, &mut Port)> {
        self.hosts
            .get_mut(&key(session))
            .zip(self.ports.get_mut(&id))
    }

    /// Starts a check, and says whether it may send its datagram.
    pub fn start(&mut self, id: SessionId, session: &ProbeSession, now: Time) -> bool {
        let Some((host, port)) = self.of(id, session) else {
            return true;
        };
        // A closed port has one datagram in each hush, and more only until one is clear.
        let has_turn = match port.debt {
            None => (host.owed == [0, 0] && host.next_turn <= now) || port.hush != host.hush,
            Some(Debt::Open) => {
                if !host.blurs(now) {
                    host.owe(port, None);
                    host.next_turn = now + 2 * REORDERING;
                }
                true
            }
            Some(Debt::Closed) => host.take_turn(now),
        };
        port.withheld = !has_turn && port.seems_closed(session, now);
        port.echoed = None;
        if !port.withheld {
            port.hush = host.hush;
        }
        !port.withheld
    }

    /// Notes the reply to the latest check's echo request; false if it had one already.
    pub fn echoed(&mut self, id: SessionId, at: Time) -> bool {
        let port = self.ports.get_mut(&id).filter(|port| port.echoed.is_none());
        port.map(|port| port.echoed = Some(at)).is_some()
    }

    pub fn echo(&self, id: SessionId) -> Option<Time> {
        self.ports.get(&id)?.echoed
    }

    /// If the session is owed a clear probe, when it can next have one.
    pub fn clear_at(&mut self, id: SessionId, session: &ProbeSession, now: Time) -> Option<Time> {
        let (host, port) = self.of(id, session)?;
        let rested = host.blurs.back().map_or(now, |blur| blur.1.max(now));
        Some(rested + PRECEDENCE * port.debt? as u32)
    }

    pub fn refused(&mut self, id: SessionId, session: &ProbeSession, now: Time) {
        let Some((host, port)) = self.of(id, session) else {
            return;
        };
        host.blur(session.sent_at, now);
        host.owe(port, None);
        host.opening = false;
        match port.quiet_since.take() {
            Some(since) if now.since(since) < port.proof + RELAPSE + session.check.interval => {
                port.proof = (port.proof * 2).min(LONGEST_PROOF);
            }
            Some(_) => port.proof = FIRST_PROOF,
            None => {}
        }
        port.refused = true;
    }

    /// Ends a check that a fault of this host spoilt. If it `left`, its refusal may be what was lost.
    pub fn excused(&mut self, id: SessionId, session: &ProbeSession, left: bool, now: Time) {
        if let Some((host, port)) = self.of(id, session) {
            host.owe(port, None);
            if left && !port.withheld {
                host.blur(session.sent_at, now);
            }
        }
    }

    /// Ends a check whose deadline has passed with no refusal.
    pub fn weigh(&mut self, id: SessionId, session: &ProbeSession, deadline: Time) -> Meaning {
        let Some((host, port)) = self.of(id, session) else {
            return Meaning::Nothing;
        };
        let (check, outcome) = (&session.check, &session.outcome);
        if check.kind == (crate::CheckKind::Udp { echo: true }) && port.echoed.is_none() {
            host.owe(port, None);
            return Meaning::Counts(Reason::Timeout);
        }
        let state = outcome.reason(deadline).state();
        if !port.withheld && host.blurs(session.sent_at) {
            let debt = match port.seems_closed(session, deadline) {
                true => Debt::Closed,
                false => Debt::Open,
            };
            host.owe(port, Some(debt));
        } else if !port.withheld {
            host.owe(port, None);
            host.opening |= port.seems_closed(session, deadline);
            if !port.refused || port.proves_open(session, state) {
                return Meaning::Counts(Reason::Ok);
            }
        }
        let overdue = session.sent_at.since(outcome.checked_at) > GRACE
            || deadline + check.retry + check.timeout + RENEWAL > outcome.expires;
        match (state, port.refused) {
            (State::Down, _) => Meaning::StillDown,
            (State::Up, false) => Meaning::Counts(Reason::Ok),
            (_, true) if overdue => Meaning::Counts(Reason::Refused),
            _ => Meaning::Nothing,
        }
    }
}
