//! Carrying out the health table's plans.

use super::conntrack::Tracking;
use super::sessions::{Activity, Attempt, ProbeSession, SessionPath, Turn};
use super::tenant::ProberTenant;
use super::wire::{Sender, Wire};
use super::{Prober, schedule};
use crate::message::{
    Health, Outcome, ProberCommand, Seed, SessionId, SessionSpec, TenantSettings,
};
use crate::rate::Rate;
use crate::{CheckKind, LARGE_BATCH, Time, Vni, first_round};

/// The limit on probes, with a burst of 25 ms' worth. The rest of a larger batch follows at the limit.
pub fn limit(per_second: u32) -> Rate {
    Rate::new(per_second, (per_second / 40).max(1))
}

impl Prober {
    pub fn apply(&mut self, settings: ProberCommand, now: Time, wire: &mut impl Wire) {
        match settings {
            ProberCommand::Tenant(vni, settings) => self.set_tenant(vni, *settings, now, wire),
            ProberCommand::Suspend(vni) => {
                self.abandon_tenant(vni, wire);
                self.tenants.remove(&vni);
                self.routed_sources.set(vni, None);
            }
            ProberCommand::Session(id, settings) => self.set_session(id, settings, now, wire),
            ProberCommand::RouteLost(id) => self.avoid_gateway(id),
            ProberCommand::Retire(id) => self.retire(id, wire),
            ProberCommand::Resolve(vni, ip) => self.resolve(vni, ip, wire),
            ProberCommand::AddressProbe(vni) => self.probe_own_addresses(vni, wire),
            ProberCommand::Announce(vni) => self.announce_source(vni, now, wire),
            ProberCommand::Route(vtep, Some(route)) => drop(self.routes.insert(vtep, route)),
            ProberCommand::Route(vtep, None) => drop(self.routes.remove(&vtep)),
            ProberCommand::LocalFault => {
                for tenant in self.tenants.values_mut() {
                    tenant.local_fault_until = now;
                }
            }
            ProberCommand::Limit(per_second) => self.limit = limit(per_second),
        }
    }

    /// Resets every probe in flight, so that no backend is left with a half-open connection, and has
    /// the streams closed. Until those have ended, go on passing frames and stream events.
    pub fn stop(&mut self, wire: &mut impl Wire) {
        for id in self.busy_sessions() {
            self.abandon(id, wire);
        }
    }

    /// Those that have a probe in flight or a stream. Some may be listed twice.
    fn busy_sessions(&self) -> Vec<SessionId> {
        let with_stream = self.data.streams.sessions();
        self.deadlines.ids().chain(with_stream).collect()
    }

    fn set_tenant(&mut self, vni: Vni, settings: TenantSettings, now: Time, wire: &mut impl Wire) {
        self.routed_sources.set(vni, Some(&settings));
        let continues = |old: &ProberTenant| {
            (old.settings.source, old.settings.stage) == (settings.source, settings.stage)
        };
        if let Some(tenant) = self.tenants.get_mut(&vni).filter(|old| continues(old)) {
            if tenant.settings.impaired || tenant.settings.filtered != settings.filtered {
                tenant.local_fault_until = now;
            }
            tenant.settings = settings;
            return;
        }
        self.abandon_tenant(vni, wire);
        let tenant = ProberTenant::new(settings);
        if tenant.is_probing() {
            let parked = self.parked.remove(&vni).unwrap_or_default();
            let window = first_round(parked.len());
            for id in parked {
                let session = self.sessions.get_mut(id);
                if let Some(session) =
                    session.filter(|session| session.activity == Activity::Parked)
                {
                    session.activity = Activity::Idle;
                    let due = schedule::turn_within(id, session.check.interval, window, now);
                    self.due.set(id, due);
                }
            }
        }
        self.tenants.insert(vni, tenant);
    }

    /// Ends the tenant's probes in flight. Its other sessions are parked as they fall due.
    fn abandon_tenant(&mut self, vni: Vni, wire: &mut impl Wire) {
        if !self.tenants.get(&vni).is_some_and(ProberTenant::is_probing) {
            return;
        }
        for id in self.busy_sessions() {
            if self.sessions[id].vni == vni {
                self.abandon(id, wire);
                self.park(id);
            }
        }
        self.discard_streams(vni, wire);
    }

    pub(super) fn park(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        if std::mem::replace(&mut session.activity, Activity::Parked) == Activity::Parked {
            return;
        }
        self.due.cancel(id);
        let (vni, sessions) = (session.vni, &self.sessions);
        let parked = self.parked.entry(vni).or_default();
        // Retired sessions stay listed until the list would grow.
        if parked.len() == parked.capacity() {
            parked.sort_unstable();
            parked.dedup();
            parked.retain(|&id| sessions.get(id).is_some_and(|session| session.vni == vni));
            parked.reserve(parked.len());
        }
        parked.push(id);
    }

    fn set_session(
        &mut self,
        id: SessionId,
        settings: SessionSpec,
        now: Time,
        wire: &mut impl Wire,
    ) {
        let current = self.sessions.get(id);
        if current.is_some_and(|session| session.identity == settings.identity) {
            return self.set_vteps(id, settings, now);
        }
        let outcome = match settings.seed {
            Seed::Fresh(health) => Outcome::fresh(health),
            Seed::Session(replaced) => match self.sessions.get(replaced) {
                Some(replaced) => replaced.outcome.retimed(settings.check.max_age, now),
                None => Outcome::fresh(Health::PENDING),
            },
        };
        self.retire(id, wire);
        let mut due = schedule::turn_within(id, settings.check.interval, settings.within, now);
        // A session that replaces another probes no later than the old one would have.
        if let Seed::Session(replaced) = settings.seed {
            let replaced = self
                .sessions
                .get(replaced)
                .map(|it| (replaced, it.activity));
            // Without a timer, its probe is in the queue or in flight.
            let old_due = replaced.and_then(|(id, activity)| {
                (self.due.get(id)).or((activity != Activity::Parked).then_some(now))
            });
            due = old_due.map_or(due, |old_due| old_due.min(due));
        }
        let mut session = ProbeSession {
            identity: settings.identity,
            vni: settings.vni,
            ip: settings.address.ip(),
            port: settings.address.port(),
            mac: settings.to_mac,
            path: SessionPath::of(&settings).into(),
            hop: id as u8,
            check: settings.check,
            outcome,
            activity: Activity::Idle,
            own_port: 0,
            sequence: 0,
            sent_at: Time::ZERO,
            turn: Turn::OnTime,
            attempt: Attempt::Uncounted,
            answers: 0,
            is_urgent: settings.within <= first_round(LARGE_BATCH),
            // It was down, and has a path again.
            awaits_vtep: matches!(settings.seed, Seed::Fresh(health) if health.has_failed()),
            shared: false,
            unreported: false,
            tracking: Tracking::default(),
        };
        if let Seed::Session(replaced) = settings.seed {
            self.data.inherit_findings(id, replaced);
            // The replaced session's last report may have been on its way, and is void now.
            self.outbox.report(id, &mut session, true);
        }
        if matches!(session.check.kind, CheckKind::Udp { .. }) {
            self.icmp_rate.insert(id, &session);
        }
        self.data.streams.follow(&session);
        self.sessions.insert(id, session);
        self.due.set(id, due);
    }

    fn set_vteps(&mut self, id: SessionId, settings: SessionSpec, now: Time) {
        // A stream knows only the VTEPs that it began with.
        if self.data.streams.checking(id).is_some() {
            self.repeat(id, now);
        }
        self.data.streams.release(id);
        let Some(mut session) = self.sessions.remove(id) else {
            return;
        };
        // The probe may have gone to a VTEP that has just been withdrawn.
        if session.in_flight() {
            session.activity = Activity::LocalFault;
        }
        (session.mac, session.path) = (settings.to_mac, SessionPath::of(&settings).into());
        self.data.streams.follow(&session);
        self.sessions.insert(id, session);
    }

    /// The bridge drops a frame that is addressed to the source's own MAC. What goes straight to a
    /// VTEP gets the router MACs as before.
    fn avoid_gateway(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get_mut(id)
            && let Some(tenant) = self.tenants.get(&session.vni)
        {
            session.mac = tenant.settings.source.mac;
            self.data.streams.readdress(id, session);
        }
    }

    fn retire(&mut self, id: SessionId, wire: &mut impl Wire) {
        self.abandon(id, wire);
        self.due.cancel(id);
        if let Some(session) = self.sessions.remove(id) {
            self.spent_slot = self.spent_slot.max(session.slot(&self.tuples));
            self.icmp_rate.remove(id, &session);
            if session.check.kind.data().is_some() {
                self.data.forget(id);
            }
        }
    }

    /// Gives up on the session's probe, if one is in flight, and on its stream.
    fn abandon(&mut self, id: SessionId, wire: &mut impl Wire) {
        let is_connected = self.data.streams.checking(id).is_some();
        self.data.streams.release(id);
        if !self.sessions.get(id).is_some_and(ProbeSession::in_flight) {
            return;
        }
        self.land(id).attempt = Attempt::Uncounted;
        let session = &self.sessions[id];
        if !is_connected && let Some(tenant) = self.tenants.get(&session.vni) {
            Sender::new(tenant, &self.routes, wire).abandon(session);
        }
    }
}
