//! Monitors: their sessions, the reports that count, and the verdict that follows.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::{EXPIRY_MARGIN, HealthTable, HostId, MonitorId, Order, PoolId, Transition};
use crate::message::{
    Health, Identity, Outcome, ProberCommand, Report, ReportBatch, Seed, SessionId, SessionSpec,
};
use crate::tables::Few;
use crate::{Check, Generation, Location, Mac, Path, Reason, SendMode, State, Time, Vni, Vteps};

/// What makes two monitors of one backend the same.
#[derive(Clone, PartialEq, Eq)]
pub struct Definition {
    /// Its `port` is always `None`: the monitor has the port.
    pub check: Arc<Check>,
    pub send: SendMode,
}

pub struct Monitor {
    pub host: HostId,
    pub port: u16,
    check: Arc<Check>,
    send: SendMode,
    definition: Generation,
    /// None without a path. In direct mode, one for each of the path's VTEPs, in their order.
    pub sessions: SmallVec<[ProbeSession; 1]>,
    /// What the next sessions start from, while there are none.
    memory: Health,
    /// The verdict as last announced.
    pub reason: Reason,
    pub checks: u64,
    pub transitions: u32,
    pub pools: Few,
}

#[derive(Clone, Copy)]
pub struct ProbeSession {
    id: SessionId,
    path: Generation,
    pub outcome: Outcome,
}

impl Monitor {
    /// The session that speaks for the monitor: one path that works is enough.
    pub fn best(&self, now: Time) -> Option<&ProbeSession> {
        self.sessions.iter().max_by_key(|session| {
            let rank = match session.outcome.reason(now + EXPIRY_MARGIN).state() {
                State::Up => 2,
                State::Unknown => 1,
                State::Down => 0,
            };
            (rank, session.outcome.expires)
        })
    }

    fn session_count(&self, location: &Location) -> u8 {
        match self.send {
            SendMode::Direct => u8::try_from(location.vteps().len().max(1)).unwrap_or(u8::MAX),
            SendMode::Port => 1,
        }
    }
}

impl HealthTable {
    /// Takes in the report batch's reports, except those that are void.
    pub fn read(&mut self, report_batch: &ReportBatch, now: Time) {
        if report_batch.instance == self.instance {
            for report in &report_batch.reports {
                self.accept(report, now);
            }
        }
    }

    fn accept(&mut self, report: &Report, now: Time) {
        let Some(id) = self.sessions.get(report.session) else {
            return;
        };
        let monitor = &mut self.monitors[id as usize];
        let definition = monitor.definition;
        let current = |session: &&mut ProbeSession| {
            let path = session.path;
            session.id == report.session && report.identity == Identity { definition, path }
        };
        let Some(session) = monitor.sessions.iter_mut().find(current) else {
            return;
        };
        let mut outcome = report.outcome;
        let advance = outcome.sequence.wrapping_sub(session.outcome.sequence);
        if advance.cast_signed() <= 0 {
            return;
        }
        // The prober can count a failure just before an expiry that has been announced here.
        let let_go = session.outcome.reason(now + EXPIRY_MARGIN) == Reason::Stale;
        if let_go && outcome.health.in_doubt() {
            outcome.health = outcome.health.stale();
        }
        session.outcome = outcome;
        monitor.checks += u64::from(advance);
        let host = monitor.host;
        if outcome.health.failures() > 0 && outcome.rtt_us == 0 {
            self.doubt(host, now);
        }
        self.judge(id, now);
    }

    /// Every backend of the tenant, with its MAC if it has a path.
    pub fn backends(&self, vni: Vni) -> impl Iterator<Item = (SocketAddr, Option<Mac>)> {
        let hosts = self.hosts_of(vni).into_iter();
        let hosts = hosts.map(|id| &self.hosts[id as usize]);
        hosts.flat_map(|host| {
            let mac = host.location.as_ref().and(host.mac);
            let ports = host.monitors.iter().map(|entry| entry.0);
            ports.map(move |port| (SocketAddr::new(host.ip, port), mac))
        })
    }

    pub fn monitor_count(&self) -> usize {
        self.monitors.len()
    }

    /// The monitor's verdict at `now`, whatever was last announced.
    pub(super) fn verdict(&self, monitor: &Monitor, now: Time) -> Reason {
        let host = || &self.hosts[monitor.host as usize];
        let reason = match monitor.best(now) {
            Some(session) => session.outcome.reason(now + EXPIRY_MARGIN),
            None if host().lost => Reason::NoRoute,
            None => monitor.memory.reason(),
        };
        match reason {
            Reason::Ok | Reason::Refused | Reason::Timeout => reason,
            _ if !self.ready.contains(&host().vni) => Reason::SourceNotReady,
            _ => reason,
        }
    }

    /// Announces the monitor's verdict if it is new.
    pub(super) fn judge(&mut self, id: MonitorId, now: Time) {
        let to = self.verdict(&self.monitors[id as usize], now);
        let monitor = &mut self.monitors[id as usize];
        let from = std::mem::replace(&mut monitor.reason, to);
        if from == to {
            return;
        }
        if from.state() != to.state() {
            monitor.transitions = monitor.transitions.saturating_add(1);
        }
        let host = &self.hosts[monitor.host as usize];
        self.transitions.push(Transition {
            vni: host.vni,
            address: SocketAddr::new(host.ip, monitor.port),
            check: *monitor.check,
            from,
            to,
        });
        for pool in monitor.pools.clone().iter() {
            self.review_soon(pool, now);
        }
    }

    /// The monitor with this definition, made if need be. A new one takes over the results of the
    /// monitor that the pool `heir_to` had for the same port, since only its timing differs.
    pub(super) fn monitor(
        &mut self,
        (host, port): (HostId, u16),
        definition: &Definition,
        heir_to: Option<PoolId>,
        now: Time,
    ) -> MonitorId {
        let mut model = None;
        for id in self.hosts[host as usize].monitors_of(port) {
            let other = &self.monitors[id as usize];
            if (&other.check, other.send) == (&definition.check, definition.send) {
                return id;
            }
            let inherited = heir_to.is_some_and(|pool| other.pools.contains(pool));
            if inherited && other.check.kind.check_type() == definition.check.kind.check_type() {
                model = Some(id);
            }
        }
        let mut monitor = Monitor {
            host,
            port,
            check: definition.check.clone(),
            send: definition.send,
            definition: self.next_generation(),
            sessions: SmallVec::new(),
            memory: Health::PENDING,
            reason: Reason::Pending,
            checks: 0,
            transitions: 0,
            pools: Few::None,
        };
        let model = model.map(|id| &self.monitors[id as usize]);
        let (best, sessions) = match model {
            Some(model) => {
                (monitor.memory, monitor.reason) = (model.memory, model.reason);
                (monitor.checks, monitor.transitions) = (model.checks, model.transitions);
                let alike = (model.send == monitor.send).then(|| model.sessions.clone());
                (model.best(now).copied(), alike.unwrap_or_default())
            }
            None => {
                monitor.reason = self.verdict(&monitor, now);
                (None, SmallVec::new())
            }
        };
        let id = self.monitors.insert(monitor) as MonitorId;
        let monitors = &mut self.hosts[host as usize].monitors;
        monitors.insert(
            monitors.partition_point(|entry| entry.0 <= port),
            (port, id),
        );

        if let Some(path) = self.hosts[host as usize].path() {
            for via in 0..self.monitors[id as usize].session_count(&path.location) {
                let (seed, outcome) = match sessions.get(usize::from(via)).or(best.as_ref()) {
                    Some(model) => {
                        let outcome = model.outcome.retimed(definition.check.max_age, now);
                        (Seed::Session(model.id), outcome)
                    }
                    None => (
                        Seed::Fresh(Health::PENDING),
                        Outcome::fresh(Health::PENDING),
                    ),
                };
                let session = self.new_session(id, outcome);
                self.plan(id, session, &path, via, seed);
            }
        }
        self.judge(id, now);
        id
    }

    /// Takes the pool off the monitor's list, and removes the monitor with its last pool.
    pub(super) fn release(&mut self, id: MonitorId, pool: PoolId) {
        let Some(monitor) = self.monitors.get_mut(id as usize) else {
            return;
        };
        monitor.pools.remove(pool);
        if !monitor.pools.is_empty() {
            return;
        }
        let monitor = self.monitors.remove(id as usize);
        self.retire(&monitor.sessions);
        let host = &mut self.hosts[monitor.host as usize];
        let first = host
            .monitors
            .partition_point(|entry| entry.0 < monitor.port);
        if let Some(offset) = host.monitors[first..]
            .iter()
            .position(|entry| entry.1 == id)
        {
            host.monitors.remove(first + offset);
        }
        if host.monitors_of(monitor.port).next().is_none() {
            let address = SocketAddr::new(host.ip, monitor.port);
            self.orders.push(Order::Forget(host.vni, address));
        }
        if host.monitors.is_empty() {
            self.remove_host(monitor.host);
        }
    }

    /// Moves the monitor from the path `old` to the one that its host has now. A session keeps its
    /// results only if the MAC is the same and it still has a VTEP that it had.
    pub(super) fn follow(&mut self, id: MonitorId, old: Option<&Path>, now: Time) {
        let monitor = &mut self.monitors[id as usize];
        let new = self.hosts[monitor.host as usize].path();
        let health = monitor
            .best(now)
            .map_or(monitor.memory, |session| session.outcome.health);
        monitor.memory = match health.reason() {
            Reason::Pending => health.voided(Reason::Pending),
            _ => health.voided(Reason::PathChanged),
        };
        let (memory, send) = (monitor.memory, monitor.send);
        let mut leaving = std::mem::take(&mut monitor.sessions);
        let mut staying = SmallVec::<[_; 2]>::new();
        if let Some(new) = &new {
            let vteps = new.location.vteps();
            let old_vteps = old.filter(|old| old.mac == new.mac);
            let old_vteps = old_vteps.map_or(&[][..], |old| old.location.vteps());
            for via in 0..monitor.session_count(&new.location) {
                let place = match send {
                    SendMode::Port => old_vteps.iter().any(|old| vteps.contains(old)).then_some(0),
                    SendMode::Direct => (vteps.get(usize::from(via)))
                        .and_then(|vtep| old_vteps.iter().position(|old| old == vtep)),
                };
                staying.push(place.and_then(|place| leaving.get(place).copied()));
            }
        }
        leaving.retain(|session| !staying.iter().flatten().any(|kept| kept.id == session.id));
        self.retire(&leaving);
        for (via, kept) in (0..=u8::MAX).zip(staying) {
            let session = kept.unwrap_or_else(|| self.new_session(id, Outcome::fresh(memory)));
            if let Some(new) = &new {
                self.plan(id, session, new, via, Seed::Fresh(memory));
            }
        }
        self.judge(id, now);
    }

    fn new_session(&mut self, monitor: MonitorId, outcome: Outcome) -> ProbeSession {
        ProbeSession {
            id: self.sessions.insert(monitor),
            path: self.next_generation(),
            outcome,
        }
    }

    fn plan(&mut self, id: MonitorId, session: ProbeSession, path: &Path, via: u8, seed: Seed) {
        let monitor = &mut self.monitors[id as usize];
        let host = &self.hosts[monitor.host as usize];
        monitor.sessions.push(session);
        let plan = SessionSpec {
            identity: Identity {
                definition: monitor.definition,
                path: session.path,
            },
            vni: host.vni,
            address: SocketAddr::new(host.ip, monitor.port),
            mac: path.mac,
            vteps: match &path.location {
                Location::Local(_) => Vteps::default(),
                Location::Remote(vteps) => vteps.clone(),
            },
            via,
            check: monitor.check.clone(),
            seed,
            // Set when the orders are taken, and their number is known.
            within: Duration::ZERO,
        };
        self.orders
            .push(Order::ProberCommand(ProberCommand::Session(
                session.id, plan,
            )));
    }

    fn retire(&mut self, sessions: &[ProbeSession]) {
        for session in sessions {
            self.sessions.remove(session.id);
            self.orders
                .push(Order::ProberCommand(ProberCommand::Retire(session.id)));
        }
    }
}
