//! Monitors: their sessions, and the verdict that follows from those.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::definitions::{Definition, DefinitionId};
use super::reports::SessionFindings;
use super::sessions::{MonitorSession, MonitorSessions};
use super::{EXPIRY_MARGIN, HealthTable, HostId, MonitorId, PoolId, TableCommand, Transition};
use crate::message::{Health, Identity, Outcome, ProberCommand, Seed, SessionSpec};
use crate::tables::Few;
use crate::{Check, Fabric, Generation, Path, Reason, ReplyFrom, SendMode, State, Time, Vni};

pub(super) struct Monitor {
    pub host: HostId,
    pub port: u16,
    pub definition: DefinitionId,
    /// What reports give as [`Identity::definition`].
    pub generation: Generation,
    /// None without a path. In direct mode, one for each of the path's VTEPs, in their order.
    pub sessions: MonitorSessions,
    /// The verdict as last announced.
    pub reason: Reason,
    pub checks: u64,
    pub transitions: u32,
    /// See [`HealthTable::pools_of`].
    pub pools: Few,
}

const _: () = assert!(size_of::<Monitor>() <= 72);

impl Monitor {
    /// The session whose result is the monitor's: one path that works is enough.
    pub fn best(&self, now: Time) -> Option<&MonitorSession> {
        if let MonitorSessions::One(only) = &self.sessions {
            return Some(only);
        }
        self.sessions.iter().max_by_key(|session| {
            let rank = match session.outcome.reason(now + EXPIRY_MARGIN).state() {
                State::Up => 2,
                State::Unknown => 1,
                State::Down => 0,
            };
            (rank, session.outcome.expires)
        })
    }

    /// That of its best session, or what the next sessions start from.
    fn health(&self, now: Time) -> Health {
        match self.sessions {
            MonitorSessions::None(health) => health,
            _ => (self.best(now)).map_or(Health::PENDING, |it| it.outcome.health),
        }
    }
}

fn session_count(send: SendMode, path: &Path) -> u8 {
    match send {
        SendMode::Direct => u8::try_from(path.vteps().len().max(1)).unwrap_or(u8::MAX),
        SendMode::Port => 1,
    }
}

impl HealthTable {
    /// Every backend of the tenant, with who its replies come from if it has a path.
    pub fn backends(&self, vni: Vni) -> impl Iterator<Item = (SocketAddr, Option<ReplyFrom>)> {
        let hosts = self.hosts_of(vni).into_iter();
        let hosts = hosts.map(|id| &self.hosts[id]);
        hosts.flat_map(move |host| {
            let from = host.path.as_ref().map(|path| self.reply_from(vni, path));
            let ports = host.monitors.iter().map(|entry| entry.0);
            ports.map(move |port| (SocketAddr::new(host.ip, port), from.clone()))
        })
    }

    pub fn monitor_count(&self) -> usize {
        self.monitors.len()
    }

    /// The monitor's verdict at `now`, whatever was last announced.
    pub(super) fn verdict(&self, monitor: &Monitor, now: Time) -> Reason {
        let host = || &self.hosts[monitor.host];
        let reason = match monitor.best(now) {
            Some(session) => session.outcome.reason(now + EXPIRY_MARGIN),
            None if host().has_no_route() => Reason::NoRoute,
            None => monitor.health(now).reason(),
        };
        match reason {
            _ if reason.state() != State::Unknown && reason != Reason::NoRoute => reason,
            _ if !self.ready.contains(&host().vni) => Reason::SourceNotReady,
            _ => reason,
        }
    }

    /// Announces the monitor's verdict if it is new.
    pub(super) fn update_verdict(&mut self, id: MonitorId, now: Time) {
        let to = self.verdict(&self.monitors[id], now);
        let monitor = &mut self.monitors[id];
        let from = std::mem::replace(&mut monitor.reason, to);
        if from == to {
            return;
        }
        if from.state() != to.state() {
            monitor.transitions = monitor.transitions.saturating_add(1);
        }
        let monitor = &self.monitors[id];
        let definition = &self.definitions[monitor.definition];
        if definition.shared {
            let host = &self.hosts[monitor.host];
            let detail = monitor.best(now).and_then(|it| it.outcome.detail);
            let failure = self
                .findings_of(monitor, now)
                .and_then(|it| it.last.failure);
            let is_in_list = (self.pools_of(id).filter_map(|it| self.pools.get(it)))
                .any(|pool| pool.spec.pool.checks.len() > 1);
            self.transitions.push(Transition {
                vni: host.vni,
                address: SocketAddr::new(host.ip, monitor.port),
                check: definition.check.clone(),
                is_in_list,
                from,
                to,
                detail: detail.filter(|detail| detail.reason() == to),
                failure: failure.filter(|failure| failure.reason() == to),
            });
        }
        self.review_pools_soon(id, now);
    }

    /// The pools that have the monitor.
    fn pools_of(&self, id: MonitorId) -> impl Iterator<Item = PoolId> {
        self.monitor_pools.iter(id, self.monitors[id].pools)
    }

    pub(super) fn review_pools_soon(&mut self, id: MonitorId, now: Time) {
        let reason = self.monitors[id].reason;
        for pool in self.pools_of(id).collect::<SmallVec<[_; 4]>>() {
            self.review_soon(pool, reason, now);
        }
    }

    /// What the session whose result is the monitor's has found, if its check carries data.
    pub(super) fn findings_of(&self, monitor: &Monitor, now: Time) -> Option<&SessionFindings> {
        self.definitions[monitor.definition].check.kind.data()?;
        self.findings.get(&monitor.best(now)?.id)
    }

    /// The monitor with this definition, made if need be. A new one takes over the results of a
    /// monitor that the pool `predecessor` had, if only their timing differs.
    pub(super) fn monitor(
        &mut self,
        (host, port): (HostId, u16),
        definition: DefinitionId,
        predecessor: Option<PoolId>,
        now: Time,
    ) -> MonitorId {
        let Definition {
            ref check,
            send,
            shared,
        } = self.definitions[definition];
        let max_age = check.max_age;
        let mut previous = None;
        for id in self.hosts[host].monitors_of(port) {
            let other = &self.monitors[id];
            if shared && other.definition == definition {
                return id;
            }
            let inherited =
                predecessor.is_some_and(|pool| self.monitor_pools.contains(id, other.pools, pool));
            if inherited && self.definitions[other.definition].check.kind == check.kind {
                previous = Some(id);
            }
        }
        self.definitions.acquire_again(definition);
        let mut monitor = Monitor {
            host,
            port,
            definition,
            generation: self.next_generation(),
            sessions: MonitorSessions::default(),
            reason: Reason::Pending,
            checks: 0,
            transitions: 0,
            pools: Few::EMPTY,
        };
        let previous = previous.map(|id| &self.monitors[id]);
        let (best, sessions) = match previous {
            Some(previous) => {
                monitor.sessions = MonitorSessions::None(previous.health(now));
                monitor.reason = previous.reason;
                (monitor.checks, monitor.transitions) = (previous.checks, previous.transitions);
                let is_alike = self.definitions[previous.definition].send == send;
                let alike = is_alike.then(|| previous.sessions.clone());
                (previous.best(now).copied(), alike.unwrap_or_default())
            }
            None => {
                monitor.reason = self.verdict(&monitor, now);
                self.solicitations.end_back_off(host, now);
                (None, MonitorSessions::default())
            }
        };
        let id = self.monitors.insert(monitor);
        let monitors = &mut self.hosts[host].monitors;
        monitors.insert(
            monitors.partition_point(|entry| entry.0 <= port),
            (port, id),
        );

        if let Some(path) = self.hosts[host].path.clone() {
            for via in 0..session_count(send, &path) {
                let (seed, outcome) = match sessions.get(usize::from(via)).or(best.as_ref()) {
                    Some(previous) => {
                        let outcome = previous.outcome.retimed(max_age, now);
                        (Seed::Session(previous.id), outcome)
                    }
                    None => (
                        Seed::Fresh(Health::PENDING),
                        Outcome::fresh(Health::PENDING),
                    ),
                };
                let session = self.new_session(id, outcome);
                if let Seed::Session(previous) = seed
                    && let Some(&findings) = self.findings.get(&previous)
                {
                    self.findings.insert(session.id, findings);
                }
                self.start_session(id, session, &path, via, seed);
            }
        }
        self.update_verdict(id, now);
        id
    }

    /// Starts a monitor that belongs to no pool. It lasts until [`HealthTable::remove_monitor`].
    pub fn add_monitor(
        &mut self,
        (vni, address): (Vni, SocketAddr),
        check: Check,
        send: SendMode,
        fabric: &impl Fabric,
        now: Time,
    ) -> MonitorId {
        let definition = self.definitions.acquire(Definition {
            check: Arc::new(check),
            send,
            shared: false,
        });
        let host = self.host((vni, address.ip()), None, fabric, now);
        let id = self.monitor((host, address.port()), definition, None, now);
        self.definitions.release(definition);
        id
    }

    /// Takes the pool off the monitor's list, and removes the monitor with its last pool.
    pub(super) fn release(&mut self, id: MonitorId, pool: PoolId, now: Time) {
        // Two backends of a pool have one monitor if the check names a port.
        if let Some(monitor) = self.monitors.get_mut(id) {
            self.monitor_pools.remove(id, &mut monitor.pools, pool);
            if monitor.pools == Few::EMPTY {
                self.remove_monitor(id, now);
            }
        }
    }

    pub fn remove_monitor(&mut self, id: MonitorId, now: Time) {
        let monitor = self.monitors.remove(id);
        self.retire(&monitor.sessions);
        let host = &mut self.hosts[monitor.host];
        let first = host
            .monitors
            .partition_point(|entry| entry.0 < monitor.port);
        if let Some(offset) = host.monitors[first..]
            .iter()
            .position(|entry| entry.1 == id)
        {
            host.monitors.remove(first + offset);
        }
        let backend = (host.vni, SocketAddr::new(host.ip, monitor.port));
        if host.monitors.is_empty() {
            self.remove_host(monitor.host);
        }
        let check = &self.definitions[monitor.definition].check;
        if check.kind.data().is_some() {
            self.closing.add(backend, now);
        }
        self.definitions.release(monitor.definition);
        self.forget_if_unused(backend);
    }

    /// Takes the backend out of the filter, unless a monitor or a closing connection needs it.
    pub(super) fn forget_if_unused(&mut self, (vni, address): (Vni, SocketAddr)) {
        let host = self.find_host(vni, address.ip()).map(|id| &self.hosts[id]);
        let is_monitored = host.is_some_and(|it| it.monitors_of(address.port()).next().is_some());
        if !(is_monitored || self.closing.contains((vni, address))) {
            self.commands.push(TableCommand::Forget(vni, address));
        }
    }

    /// Moves the monitor from the path `old` to the one that its host has now. A session keeps its
    /// results only if it still has a next hop that it had, and its route was not withdrawn. The
    /// others have the reason `cause` until their first verdict.
    pub(super) fn follow(&mut self, id: MonitorId, old: Option<&Path>, cause: Reason, now: Time) {
        let monitor = &mut self.monitors[id];
        let new = self.hosts[monitor.host].path.clone();
        let old = old.filter(|_| cause != Reason::NoRoute);
        let health = monitor.health(now);
        let last_health = match (health.reason(), cause) {
            (Reason::Pending, Reason::PathChanged) => health.voided(Reason::Pending),
            _ => health.voided(cause),
        };
        let send = self.definitions[monitor.definition].send;
        let leaving = std::mem::replace(&mut monitor.sessions, MonitorSessions::None(last_health));
        let mut leaving = SmallVec::<[_; 2]>::from_slice(&leaving);
        let mut staying = SmallVec::<[_; 2]>::new();
        if let Some(new) = &new {
            let old_place = |index| old?.place_of(new, index);
            for via in 0..session_count(send, new) {
                let index = match send {
                    SendMode::Port => (0..new.vteps().len()).find_map(old_place).and(Some(0)),
                    SendMode::Direct => old_place(via.into()),
                };
                staying.push(index.and_then(|index| leaving.get(index).copied()));
            }
        }
        leaving.retain(|session| !staying.iter().flatten().any(|kept| kept.id == session.id));
        if new.is_none() && old.is_some_and(|old| old.prefix_len().is_some()) {
            for session in &leaving {
                self.command(ProberCommand::RouteLost(session.id));
            }
        }
        self.retire(&leaving);
        for (via, kept) in (0..=u8::MAX).zip(staying) {
            let session = kept.unwrap_or_else(|| self.new_session(id, Outcome::fresh(last_health)));
            if let Some(new) = &new {
                self.start_session(id, session, new, via, Seed::Fresh(last_health));
            }
        }
        self.update_verdict(id, now);
    }

    fn new_session(&mut self, monitor: MonitorId, outcome: Outcome) -> MonitorSession {
        MonitorSession {
            id: self.sessions.insert(monitor.into()),
            path: self.next_generation(),
            outcome,
        }
    }

    pub(super) fn start_session(
        &mut self,
        id: MonitorId,
        session: MonitorSession,
        path: &Path,
        via: u8,
        seed: Seed,
    ) {
        self.monitors[id].sessions.push(session);
        let monitor = &self.monitors[id];
        let host = &self.hosts[monitor.host];
        let spec = SessionSpec {
            identity: Identity {
                definition: monitor.generation,
                path: session.path,
            },
            vni: host.vni,
            address: SocketAddr::new(host.ip, monitor.port),
            reply_from: self.reply_from(host.vni, path),
            to_mac: path.mac(),
            vteps: path.vteps(),
            next_hops: path.next_hops(),
            via,
            check: self.definitions[monitor.definition].check.clone(),
            seed,
            // Set when the commands are taken, and their number is known.
            within: Duration::ZERO,
        };
        self.command(ProberCommand::Session(session.id, spec));
    }

    fn retire(&mut self, sessions: &[MonitorSession]) {
        for session in sessions {
            self.sessions.remove(session.id);
            self.findings.remove(&session.id);
            self.command(ProberCommand::Retire(session.id));
        }
    }
}
