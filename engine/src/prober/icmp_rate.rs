//! Tracks each backend host's ICMP rate limit, to tell when the silence of a UDP port is success.
//!
//! Linux sends one address about one ICMP error a second, whatever the port. A probe that follows
//! any refusal by its host too closely is *inconclusive*: its silence proves nothing, and its session
//! waits for a *retest*. While any session of a host waits for one, the host is in a *retest period*:
//! the ports that are known to be closed take turns, so that they do not use up its rate limit.
//!
//! A host may also have one limit for all addresses together, which other senders use up unseen. So
//! a port that has refused must stay silent for a while, and for longer each time that it refused
//! again soon afterwards.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use super::sessions::ProbeSession;
use crate::message::SessionId;
use crate::{Check, Family, Mac, Map, Reason, State, Time, Vni};

/// By this long after a refusal, the host can send another.
const ICMP_ERROR_INTERVAL: Duration = Duration::from_millis(1100);
/// Probes this close may reach the host in either order.
const REORDER_WINDOW: Duration = Duration::from_millis(5);
/// Closed ports fall due this much after the others, so that they are in a later batch.
const CLOSED_PORT_DELAY: Duration = Duration::from_millis(20);
/// How long a port that has refused must be conclusively silent, at first and at most.
const MIN_QUIET_TIME: Duration = Duration::from_millis(900);
const MAX_QUIET_TIME: Duration = Duration::from_secs(30);
/// A refusal this soon after that wait shows that the port was never open.
const FLAP_WINDOW: Duration = Duration::from_secs(5);
/// After a refusal that is no verdict yet, inconclusive probes are ignored for this long.
const INCONCLUSIVE_TIMEOUT: Duration = Duration::from_millis(2500);
/// What it takes, beyond a retry and its timeout, to renew a result before it expires.
const RENEWAL_MARGIN: Duration = Duration::from_millis(500);

/// The rate limit belongs to a kernel, which may have many addresses behind one MAC. A route shows
/// no MAC but the router's, so there each address stands for a kernel.
#[derive(PartialEq, Eq, Hash)]
pub enum HostKey {
    Station(Vni, Mac, Family),
    Routed(Vni, IpAddr),
}

pub fn key(session: &ProbeSession) -> HostKey {
    match session.is_routed() {
        true => HostKey::Routed(session.vni, session.ip),
        false => HostKey::Station(session.vni, session.mac, Family::of(session.ip)),
    }
}

#[derive(Default)]
struct BackendHost {
    sessions: u32,
    /// The start and end of each time in which the host may have been rate limited, in order.
    limited: VecDeque<(Time, Time)>,
    /// How many sessions wait for a retest, by [`Retest`].
    retests: [u32; 2],
    /// Counts its retest periods.
    retest_period: u32,
    /// No closed port has a turn before this.
    next_turn: Time,
    /// The last conclusive probe of a closed port found it open, so the others may have opened with it.
    opening: bool,
}

#[derive(Clone, Copy)]
enum Retest {
    /// The port may be open, and then its probe draws no ICMP error. These go first.
    Open,
    Closed,
}

/// What a UDP session has beyond any other.
struct UdpPort {
    /// It has refused, and has not passed a check since.
    refused: bool,
    /// Its first conclusive silence since it last refused.
    quiet_since: Option<Time>,
    /// How long it must be silent to count as open.
    quiet_time: Duration,
    retest: Option<Retest>,
    /// The host's retest period when its last datagram went.
    retest_period: u32,
    /// The latest check sent no datagram.
    withheld: bool,
    /// When the latest check's echo came back.
    echoed: Option<Time>,
    previous_check_had_echo: bool,
}

/// What becomes of a check that drew no refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SilentCheck {
    Counts(Reason),
    /// The backend stays down, and that result is renewed.
    StillDown,
    Nothing,
}

pub struct IcmpRateTracker {
    hosts: Map<HostKey, BackendHost>,
    ports: Map<SessionId, UdpPort>,
    /// A removed session, or an earlier run, may have used up any host's rate limit until this.
    all_limited_until: Time,
}

impl BackendHost {
    fn is_limited_at(&self, sent: Time) -> bool {
        let mut recent = self.limited.iter().rev().take_while(|span| sent < span.1);
        recent.any(|span| span.0 <= sent + REORDER_WINDOW)
    }

    fn mark_limited(&mut self, mut from: Time, now: Time) {
        let mut until = now + ICMP_ERROR_INTERVAL;
        while let Some(span) = self.limited.pop_back_if(|span| from <= span.1) {
            (from, until) = (from.min(span.0), until.max(span.1));
        }
        self.limited.push_back((from, until));
        while (self
            .limited
            .pop_front_if(|span| span.1 + Check::MAX_TIMEOUT < now))
        .is_some()
        {}
    }

    /// Closed ports go one by one, or the first of a batch would make all the rest inconclusive.
    fn take_turn(&mut self, now: Time) -> bool {
        let free = self.retests[Retest::Open as usize] == 0
            && !self.is_limited_at(now)
            && self.next_turn <= now;
        if free && !self.opening {
            self.next_turn = now + 2 * REORDER_WINDOW;
        }
        free
    }

    fn set_retest(&mut self, port: &mut UdpPort, retest: Option<Retest>) {
        if let Some(retest) = retest {
            self.retest_period = self
                .retest_period
                .wrapping_add((self.retests == [0, 0]).into());
            self.retests[retest as usize] += 1;
        }
        if let Some(old) = std::mem::replace(&mut port.retest, retest) {
            self.retests[old as usize] -= 1;
        }
    }
}

impl UdpPort {
    fn seems_closed(&self, session: &ProbeSession, now: Time) -> bool {
        let down = session.outcome.reason(now).state() == State::Down;
        down && self.refused && self.quiet_since.is_none()
    }

    /// Notes a conclusive silence, and says whether there has been enough of it.
    fn proves_open(&mut self, session: &ProbeSession, state: State) -> bool {
        let since = *self.quiet_since.get_or_insert(session.sent_at);
        let trusted = state == State::Up && self.quiet_time == MIN_QUIET_TIME;
        self.refused &= !trusted && session.sent_at.since(since) < self.quiet_time;
        !self.refused
    }
}

impl IcmpRateTracker {
    pub fn new(now: Time) -> Self {
        Self {
            hosts: Map::default(),
            ports: Map::default(),
            all_limited_until: now + ICMP_ERROR_INTERVAL,
        }
    }

    pub fn insert(&mut self, id: SessionId, session: &ProbeSession) {
        let host = self
            .hosts
            .entry(key(session))
            .or_insert_with(|| BackendHost {
                limited: [(Time::ZERO, self.all_limited_until)].into(),
                ..BackendHost::default()
            });
        host.sessions += 1;
        let (health, answered) = (session.outcome.health, session.outcome.rtt_us > 0);
        let port = UdpPort {
            refused: health.reason() == Reason::Refused || (health.failures() > 0 && answered),
            quiet_since: None,
            quiet_time: MIN_QUIET_TIME,
            retest: None,
            retest_period: host.retest_period.wrapping_sub(1),
            withheld: false,
            echoed: None,
            previous_check_had_echo: false,
        };
        self.ports.insert(id, port);
    }

    pub fn remove(&mut self, id: SessionId, session: &ProbeSession) {
        let Some((host, port)) = self.of(id, session) else {
            return;
        };
        host.set_retest(port, None);
        host.sessions -= 1;
        // Its last probe may yet draw a refusal that no session receives.
        if port.refused {
            host.mark_limited(session.sent_at, session.sent_at);
        }
        self.ports.remove(&id);
        if let Some(host) = self
            .hosts
            .get(&key(session))
            .filter(|host| host.sessions == 0)
        {
            let ends = host.limited.iter().map(|span| span.1);
            self.all_limited_until = ends.fold(self.all_limited_until, Time::max);
            self.hosts.remove(&key(session));
        }
    }

    fn of(
        &mut self,
        id: SessionId,
        session: &ProbeSession,
    ) -> Option<(&mut BackendHost, &mut UdpPort)> {
        self.hosts
            .get_mut(&key(session))
            .zip(self.ports.get_mut(&id))
    }

    /// Starts a check, and says whether it may send its datagram.
    pub fn start(&mut self, id: SessionId, session: &ProbeSession, now: Time) -> bool {
        let Some((host, port)) = self.of(id, session) else {
            return true;
        };
        // A closed port has one datagram in each retest period, and more only until one is conclusive.
        let has_turn = match port.retest {
            None => {
                (host.retests == [0, 0] && host.next_turn <= now)
                    || port.retest_period != host.retest_period
            }
            Some(Retest::Open) => {
                if !host.is_limited_at(now) {
                    host.set_retest(port, None);
                    host.next_turn = now + 2 * REORDER_WINDOW;
                }
                true
            }
            Some(Retest::Closed) => host.take_turn(now),
        };
        port.withheld = !has_turn && port.seems_closed(session, now);
        port.previous_check_had_echo = port.echoed.take().is_some();
        if !port.withheld {
            port.retest_period = host.retest_period;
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

    pub fn previous_check_had_echo(&self, id: SessionId) -> bool {
        (self.ports.get(&id)).is_some_and(|port| port.previous_check_had_echo)
    }

    /// Ends a check whose echo request drew an error. No retest could make it pass.
    pub fn echo_rejected(&mut self, id: SessionId, session: &ProbeSession) {
        if let Some((host, port)) = self.of(id, session) {
            host.set_retest(port, None);
        }
    }

    /// If the session waits for a retest, when the host's rate limit next allows one.
    pub fn retest_at(&mut self, id: SessionId, session: &ProbeSession, now: Time) -> Option<Time> {
        let (host, port) = self.of(id, session)?;
        let allowed_at = host.limited.back().map_or(now, |span| span.1.max(now));
        Some(allowed_at + CLOSED_PORT_DELAY * port.retest? as u32)
    }

    pub fn refused(&mut self, id: SessionId, session: &ProbeSession, now: Time) {
        let Some((host, port)) = self.of(id, session) else {
            return;
        };
        host.mark_limited(session.sent_at, now);
        host.set_retest(port, None);
        host.opening = false;
        match port.quiet_since.take() {
            Some(since)
                if now.since(since) < port.quiet_time + FLAP_WINDOW + session.check.interval =>
            {
                port.quiet_time = (port.quiet_time * 2).min(MAX_QUIET_TIME);
            }
            Some(_) => port.quiet_time = MIN_QUIET_TIME,
            None => {}
        }
        port.refused = true;
    }

    /// Ends a check that met a fault of this host. If the probe was `sent`, a refusal may have been lost.
    pub fn end_with_local_fault(
        &mut self,
        id: SessionId,
        session: &ProbeSession,
        sent: bool,
        now: Time,
    ) {
        if let Some((host, port)) = self.of(id, session) {
            host.set_retest(port, None);
            if sent && !port.withheld {
                host.mark_limited(session.sent_at, now);
            }
        }
    }

    /// Ends a check whose deadline has passed with no refusal.
    pub fn end_silent_check(
        &mut self,
        id: SessionId,
        session: &ProbeSession,
        deadline: Time,
    ) -> SilentCheck {
        let Some((host, port)) = self.of(id, session) else {
            return SilentCheck::Nothing;
        };
        let (check, outcome) = (&session.check, &session.outcome);
        if check.kind == (crate::CheckKind::Udp { echo: true }) && port.echoed.is_none() {
            host.set_retest(port, None);
            return SilentCheck::Counts(Reason::Timeout);
        }
        let state = outcome.reason(deadline).state();
        if !port.withheld && host.is_limited_at(session.sent_at) {
            let retest = match port.seems_closed(session, deadline) {
                true => Retest::Closed,
                false => Retest::Open,
            };
            host.set_retest(port, Some(retest));
        } else if !port.withheld {
            host.set_retest(port, None);
            host.opening |= port.seems_closed(session, deadline);
            if !port.refused || port.proves_open(session, state) {
                return SilentCheck::Counts(Reason::Ok);
            }
        }
        let overdue = session.sent_at.since(outcome.checked_at) > INCONCLUSIVE_TIMEOUT
            || deadline + check.retry + check.timeout + RENEWAL_MARGIN > outcome.expires;
        match (state, port.refused) {
            (State::Down, _) => SilentCheck::StillDown,
            (State::Up, false) => SilentCheck::Counts(Reason::Ok),
            (_, true) if overdue => SilentCheck::Counts(Reason::Refused),
            _ => SilentCheck::Nothing,
        }
    }
}
