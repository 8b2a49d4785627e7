//! A probe's life: sent when due, once more if it has no answer, then completed by a reply or by its deadline.

use std::time::Duration;

use super::queue::{Purpose, Queued};
use super::sessions::{Activity, Attempt, ProbeSession, Turn};
use super::tuples::RUN_AHEAD;
use super::wire::{Sender, Wire};
use super::{Prober, schedule, udp_icmp};
use crate::message::SessionId;
use crate::packet::Form;
use crate::{CheckKind, Reason, Time, Vni};

/// A deadline noticed later than this was slept through, and the reply may have been too.
const STALL: Duration = Duration::from_millis(50);
const CHECKS_PER_HOP: u32 = 8;
const AUDIT_EVERY: Duration = Duration::from_secs(1);

impl Prober {
    /// Sends up to `most` of the probes that are due, and says how many.
    pub fn transmit(&mut self, now: Time, most: usize, wire: &mut impl Wire) -> usize {
        while let Some((id, due)) = self.due.pop(now) {
            let session = &self.sessions[id];
            let purpose = match session.is_urgent {
                true => Purpose::Urgent,
                false => Purpose::Regular(session.check.interval),
            };
            self.queue.push(session.vni, id, due, purpose);
        }
        let mut sent = 0;
        while sent < most && self.limit.ready_at() <= now {
            let is_expiring = |id| self.sessions.get(id).is_some_and(|it| it.is_expiring(now));
            let Some(probe) = self.queue.pop(now, is_expiring) else {
                break;
            };
            if self.send_queued(probe, now, wire) {
                self.limit.take(now);
                sent += 1;
            }
        }
        if sent > 0 || self.queue.due().is_none() {
            self.progress_at = now;
        }
        sent
    }

    /// False if the probe is no longer wanted, or must wait.
    fn send_queued(&mut self, probe: Queued, now: Time, wire: &mut impl Wire) -> bool {
        let Queued { id, due, is_resend } = probe;
        match self.sessions.get(id).map(|it| (it.activity, is_resend)) {
            Some((Activity::InFlight, true)) => self.resend(id, due, now, wire),
            Some((Activity::Idle | Activity::Hurried, false)) if self.due.get(id).is_none() => {
                self.launch(id, due, now, wire)
            }
            _ => false,
        }
    }

    /// Starts the deadlines of the probes just sent. `now` is read after the wire has taken them, so
    /// that a pause in between costs no backend its time; `intact` says that it lost none.
    pub fn transmitted(&mut self, now: Time, intact: bool) {
        for id in self.batch.drain(..) {
            let session = &mut self.sessions[id];
            if !intact {
                session.activity = Activity::LocalFault;
            }
            let timeout = session.check.timeout;
            let deadline = schedule::batched(now + timeout, timeout);
            let timer = Time::ZERO + deadline.since(Time::ZERO + session.time_after_timer());
            self.deadlines.set(id, timer);
        }
    }

    fn launch(&mut self, id: SessionId, due: Time, now: Time, wire: &mut impl Wire) -> bool {
        let session = &self.sessions[id];
        let Some(tenant) = self.tenants.get(&session.vni).filter(|t| t.is_probing()) else {
            self.park(id);
            return false;
        };
        let clock = self.tuples.slot(now);
        let mut spent = self.spent_slot.max(session.slot);
        if session.shared {
            let siblings = self.sessions.to(session.vni, session.address());
            spent = siblings.fold(spent, |spent, (_, session)| spent.max(session.slot));
        }
        let slot = clock.max(spent + 1);
        if slot > clock + RUN_AHEAD {
            let pause = Duration::from_millis(2);
            self.due.set(id, schedule::batched(now + pause, pause));
            return false;
        }

        let session = &mut self.sessions[id];
        let (wait, interval) = (now.since(due), session.check.interval);
        session.turn = match session.activity {
            Activity::Hurried => Turn::Hurried,
            _ if schedule::is_late(wait, interval) => Turn::Late,
            _ => Turn::OnTime,
        };
        let is_first = session.sent_at == Time::ZERO;
        if !(is_first || session.is_urgent || session.turn == Turn::Hurried) {
            self.queue.count_sent(session.vni, wait, interval);
        }
        let was_silent = !is_first && session.answers == 0;
        session.count_loss();
        session.attempt = match session.check.kind {
            CheckKind::Udp { echo: false } => Attempt::Uncounted,
            // Dead backends would cost twice as much, and no verdict waits for their probes.
            _ if session.outcome.health.has_failed() && !session.is_urgent => Attempt::Only,
            CheckKind::Tcp | CheckKind::Udp { echo: true } | CheckKind::Icmp => Attempt::First,
        };
        session.slot = slot;
        session.sequence = self.tuples.sequence(session.vni, session.address(), slot);
        session.sent_at = now;
        if was_silent && session.attempt != Attempt::Uncounted {
            (self.tracer).consider(id, session, tenant.settings.source.mac, now, wire);
        }
        let (settings, routes) = (&tenant.settings, &self.routes);
        let mut sender = Sender {
            settings,
            routes,
            wire,
        };
        let sent = match session.check.kind {
            CheckKind::Tcp => sender.syn(session),
            CheckKind::Udp { .. } => udp_icmp::send_udp(sender, &mut self.icmp_rate, id, session),
            CheckKind::Icmp => sender.message(session, Form::EchoRequest),
        };
        session.activity = if sent {
            Activity::InFlight
        } else {
            Activity::LocalFault
        };
        self.in_flight += 1;
        self.batch.push(id);
        self.tally.probes += 1;
        self.tally.lag.record(wait);
        true
    }

    /// Sends the probe that has been unanswered since before `due` once more, as it was.
    fn resend(&mut self, id: SessionId, due: Time, now: Time, wire: &mut impl Wire) -> bool {
        let session = &mut self.sessions[id];
        let unanswered = session.attempt == Attempt::Only && session.answers == 0;
        let tenant = self.tenants.get(&session.vni);
        let Some(tenant) = tenant.filter(|_| unanswered && session.sent_at <= due) else {
            return false;
        };
        session.attempt = Attempt::Second;
        // No retry will follow that could be traced.
        if session.check.fall == 1 {
            (self.tracer).consider(id, session, tenant.settings.source.mac, now, wire);
        }
        session.hop = session.hop.wrapping_add(1);
        let (settings, routes) = (&tenant.settings, &self.routes);
        let mut sender = Sender {
            settings,
            routes,
            wire,
        };
        // The first one left, so the check counts even if this one does not.
        match session.check.kind {
            CheckKind::Tcp => sender.syn(session),
            CheckKind::Udp { .. } | CheckKind::Icmp => sender.message(session, Form::EchoRequest),
        };
        self.tally.resends += 1;
        true
    }

    /// Whether [`Prober::expire`] has anything to do.
    pub fn has_expired(&self, now: Time) -> bool {
        self.audit_at <= now || self.next_deadline().is_some_and(|deadline| deadline <= now)
    }

    /// Ends the probes whose deadline has passed.
    ///
    /// `losses` gives a count that moves whenever this host may have dropped a tenant's replies. It
    /// is asked when a backend is about to fail a check, and now and then, so that an old loss
    /// hides no new failure.
    pub fn expire<W: Wire>(
        &mut self,
        now: Time,
        wire: &mut W,
        mut losses: impl FnMut(&mut W, Vni) -> u64,
    ) {
        if !self.has_expired(now) {
            return;
        }
        self.conntrack_is_full = !self.tenants.is_empty() && wire.conntrack_is_full();
        if self.conntrack_is_full {
            self.conntrack_full_at = now;
        }
        self.end_trace(now, wire);
        self.advance_claims(now, wire);
        self.advance_cache_repairs(now, wire);
        if self.audit_at <= now {
            self.audit_at = now + AUDIT_EVERY;
            for (&vni, tenant) in &mut self.tenants {
                tenant.count_losses(losses(wire, vni), now);
            }
            self.queue.end_period(|vni| self.tenants.contains_key(&vni));
            let is_probed =
                |vni, vtep| self.tenants.contains_key(&vni) && self.sessions.behind(vtep).is_some();
            self.outages.prune(is_probed, now);
            self.review_findings();
        }
        while let Some((id, deadline)) = self.deadlines.pop(now) {
            let session = &mut self.sessions[id];
            if session.attempt == Attempt::First {
                self.deadlines
                    .set(id, deadline + session.time_after_timer());
                session.attempt = Attempt::Only;
                if session.answers == 0 {
                    self.queue.push(session.vni, id, deadline, Purpose::Resend);
                }
                continue;
            }
            let is_udp = matches!(session.check.kind, CheckKind::Udp { .. });
            let echoed = is_udp && self.icmp_rate.echo(id).is_some();
            // Every UDP success waits for its deadline, so stalls would expire a healthy backend.
            let stays_up = echoed && session.outcome.reason(deadline) == Reason::Ok;
            let stalled = now.since(deadline) > STALL && !stays_up;
            let mut local_fault = session.activity == Activity::LocalFault || stalled;
            if let Some(tenant) = self.tenants.get_mut(&session.vni) {
                tenant.count_losses(losses(wire, session.vni), now);
                local_fault |= tenant.has_local_fault(session);
                let (settings, routes) = (&tenant.settings, &self.routes);
                let mut sender = Sender {
                    settings,
                    routes,
                    wire,
                };
                let is_tracked = sender.uses_port(session) || !settings.filtered;
                local_fault |= is_tracked && session.sent_at <= self.conntrack_full_at;
                local_fault |= self.tracer.replies_miss_filter() && !session.vteps.is_empty();
                if sender.uses_port(session) {
                    sender.give_up(session);
                }
            }
            // An echo shows that this uplink works.
            if !echoed {
                self.sessions[id].hop = self.sessions[id].hop.wrapping_add(1);
            }
            match (local_fault, is_udp) {
                (true, _) => self.repeat(id, now),
                (false, true) => self.complete_silent(id, deadline, now),
                (false, false) => self.complete(id, Reason::Timeout, deadline, now),
            }
        }
    }

    /// Drops the session's probe uncounted, and sends another soon.
    fn repeat(&mut self, id: SessionId, now: Time) {
        let session = &self.sessions[id];
        let left = session.activity == Activity::InFlight;
        self.icmp_rate.end_with_local_fault(id, session, left, now);
        self.tally.local_faults += 1;
        self.sessions[id].attempt = Attempt::Uncounted;
        let session = self.land(id);
        let (interval, retry) = (session.check.interval, session.check.retry);
        self.due
            .set(id, schedule::turn_within(id, interval, retry, now));
    }

    /// Notes that the session's probe is no longer in flight.
    pub(super) fn land(&mut self, id: SessionId) -> &ProbeSession {
        let session = &mut self.sessions[id];
        session.activity = Activity::Idle;
        self.in_flight -= 1;
        session
    }

    /// Counts the session's probe, which had `result` at the time `at`.
    pub(super) fn complete(&mut self, id: SessionId, result: Reason, at: Time, now: Time) {
        let (result, rtt_us) = match result {
            Reason::Timeout => (self.result_of_silence(id), 0),
            _ => (result, self.sessions[id].round_trip(at)),
        };
        self.conclude(id, Some(result), rtt_us, at, now);
    }

    /// With no `result`, the check renews the session's verdict and moves it neither way.
    #[inline]
    pub(super) fn conclude(
        &mut self,
        id: SessionId,
        result: Option<Reason>,
        rtt_us: u32,
        at: Time,
        now: Time,
    ) {
        let session = &mut self.sessions[id];
        session.activity = Activity::Idle;
        self.in_flight -= 1;
        self.deadlines.cancel(id);
        self.tally.timeouts += u64::from(result == Some(Reason::Timeout));

        let (check, outcome) = (*session.check, &mut session.outcome);
        let before = outcome.reason(at);
        if before != outcome.health.reason() {
            outcome.health = outcome.health.voided(Reason::Stale);
        }
        if let Some(result) = result {
            outcome.health.record(result, &check);
        }
        if outcome.health.reason() == Reason::Ok && !outcome.health.is_changing() {
            outcome.detail = None;
        }
        outcome.sequence = outcome.sequence.wrapping_add(1);
        outcome.checked_at = at;
        outcome.expires = at + check.max_age;
        outcome.rtt_us = rtt_us;
        let health = outcome.health;

        // Otherwise sessions would never return to an uplink that once failed them. The other uplink may
        // still be broken, so only a backend that can afford a failure tries it.
        let settled = health.reason() == Reason::Ok && result == Some(Reason::Ok) && check.fall > 1;
        if settled && session.outcome.sequence.is_multiple_of(CHECKS_PER_HOP) {
            session.hop = session.hop.wrapping_add(1);
        }

        self.outbox.report(id, session, health.reason() != before);

        if result == Some(Reason::Timeout) && before == Reason::Ok {
            self.repair_cache(id, now);
        }
        let recheck = match result {
            Some(Reason::Timeout) => self.note_silence(id, before, now),
            _ => self.note_answer(id, result, now),
        };
        let session = &mut self.sessions[id];
        let sooner = health.is_changing().then_some(check.retry).or(recheck);
        session.is_urgent = sooner.is_some();
        let due = match (sooner, session.turn) {
            (Some(wait), _) => schedule::batched(at + wait, wait),
            (None, Turn::Late) => {
                schedule::batched((session.sent_at + check.interval).max(now), check.interval)
            }
            (None, Turn::OnTime | Turn::Hurried) => {
                let turn = schedule::next_turn(id, check.interval, session.sent_at);
                schedule::batched(turn.max(now), check.interval)
            }
        };
        self.due.set(id, due);
    }
}
