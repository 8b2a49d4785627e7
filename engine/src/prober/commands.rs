//! Carrying out the health table's plans.

use std::time::Duration;

use super::sessions::{Activity, ProbeSession};
use super::tenant::Tenant;
use super::wire::{Sender, Wire};
use super::{Prober, schedule};
use crate::message::{
    Health, Outcome, ProberCommand, Seed, SessionId, SessionSpec, TenantSettings,
};
use crate::rate::Rate;
use crate::{CheckKind, Time, Vni, first_round};

/// The limit on probes, with a burst that covers the longest wait between batches.
pub fn limit(per_second: u32) -> Rate {
    Rate::new(per_second, (per_second / 40).max(1))
}

impl Prober {
    pub fn apply(&mut self, plan: ProberCommand, now: Time, wire: &mut impl Wire) {
        match plan {
            ProberCommand::Tenant(vni, plan) => self.set_tenant(vni, *plan, now, wire),
            ProberCommand::Suspend(vni) => {
                self.abandon_tenant(vni, wire);
                self.tenants.remove(&vni);
            }
            ProberCommand::Session(id, plan) => self.set_session(id, plan, now, wire),
            ProberCommand::Retire(id) => self.retire(id, wire),
            ProberCommand::Resolve(vni, ip) => self.resolve(vni, ip, wire),
            ProberCommand::AddressProbe(vni) => self.challenge(vni, wire),
            ProberCommand::Route(vtep, Some(route)) => drop(self.routes.insert(vtep, route)),
            ProberCommand::Route(vtep, None) => drop(self.routes.remove(&vtep)),
            ProberCommand::LocalFault => {
                for tenant in self.tenants.values_mut() {
                    tenant.excused_until = now;
                }
            }
            ProberCommand::Limit(per_second) => self.limit = limit(per_second),
        }
    }

    /// Resets every probe in flight, so that no backend is left with a half-open connection.
    pub fn stop(mut self, wire: &mut impl Wire) {
        while let Some((id, _)) = self.deadlines.pop(Time::ZERO + Duration::MAX) {
            self.abandon(id, wire);
        }
    }

    fn set_tenant(&mut self, vni: Vni, plan: TenantSettings, now: Time, wire: &mut impl Wire) {
        let continues =
            |old: &Tenant| (old.plan.source, old.plan.stage) == (plan.source, plan.stage);
        if let Some(tenant) = self.tenants.get_mut(&vni).filter(|old| continues(old)) {
            if tenant.plan.impaired || tenant.plan.filtered != plan.filtered {
                tenant.excused_until = now;
            }
            tenant.plan = plan;
            return;
        }
        self.abandon_tenant(vni, wire);
        let tenant = Tenant::new(plan);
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
        if !self.tenants.get(&vni).is_some_and(Tenant::is_probing) {
            return;
        }
        let of_tenant = self
            .deadlines
            .ids()
            .filter(|&id| self.sessions[id].vni == vni);
        for id in of_tenant.collect::<Vec<_>>() {
            self.abandon(id, wire);
            self.park(id);
        }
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

    fn set_session(&mut self, id: SessionId, plan: SessionSpec, now: Time, wire: &mut impl Wire) {
        let current = self.sessions.get(id);
        if current.is_some_and(|session| session.identity == plan.identity) {
            return self.set_vteps(id, plan);
        }
        let outcome = match plan.seed {
            Seed::Fresh(health) => Outcome::fresh(health),
            Seed::Session(model) => match self.sessions.get(model) {
                Some(model) => model.outcome.retimed(plan.check.max_age, now),
                None => Outcome::fresh(Health::PENDING),
            },
        };
        self.retire(id, wire);
        let mut due = schedule::turn_within(id, plan.check.interval, plan.within, now);
        // An heir has a turn of its own, which must not put off the check that its model owed.
        if let Seed::Session(model) = plan.seed {
            let in_flight = self
                .sessions
                .get(model)
                .is_some_and(ProbeSession::in_flight);
            let owed = self.due.get(model).or(in_flight.then_some(now));
            due = owed.map_or(due, |owed| owed.min(due));
        }
        let mut session = ProbeSession {
            identity: plan.identity,
            vni: plan.vni,
            ip: plan.address.ip(),
            port: plan.address.port(),
            mac: plan.mac,
            vteps: plan.vteps,
            via: plan.via,
            hop: id as u8,
            check: plan.check,
            outcome,
            activity: Activity::Idle,
            slot: 0,
            sequence: 0,
            sent_at: Time::ZERO,
            hurried: false,
            shared: false,
            unreported: false,
        };
        if matches!(plan.seed, Seed::Session(_)) {
            // The model's last report may have been on its way, and is void now.
            self.outbox.report(id, &mut session, true);
        }
        if matches!(session.check.kind, CheckKind::Udp { .. }) {
            self.silence.insert(id, &session);
        }
        self.sessions.insert(id, session);
        self.due.set(id, due);
    }

    fn set_vteps(&mut self, id: SessionId, plan: SessionSpec) {
        let Some(mut session) = self.sessions.remove(id) else {
            return;
        };
        // The probe may have gone to a VTEP that has just been withdrawn.
        if session.in_flight() {
            session.activity = Activity::Excused;
        }
        (session.vteps, session.via) = (plan.vteps, plan.via);
        self.sessions.insert(id, session);
    }

    fn retire(&mut self, id: SessionId, wire: &mut impl Wire) {
        self.abandon(id, wire);
        self.due.cancel(id);
        if let Some(session) = self.sessions.remove(id) {
            self.spent_slot = self.spent_slot.max(session.slot);
            self.silence.remove(id, &session);
        }
    }

    /// Gives up on the session's probe, if one is in flight.
    fn abandon(&mut self, id: SessionId, wire: &mut impl Wire) {
        let Some(session) = self
            .sessions
            .get_mut(id)
            .filter(|session| session.in_flight())
        else {
            return;
        };
        session.activity = Activity::Idle;
        self.in_flight -= 1;
        self.deadlines.cancel(id);
        if let Some(Tenant { plan, .. }) = self.tenants.get(&session.vni) {
            let routes = &self.routes;
            Sender { plan, routes, wire }.give_up(session);
        }
    }
}
