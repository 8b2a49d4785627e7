//! Probes that have no answer in time: whether this host or the backend is to blame.

use std::time::Duration;

use super::queue::Purpose;
use super::sessions::{Activity, Attempt};
use super::wire::{Sender, Wire};
use super::{Prober, schedule};
use crate::message::SessionId;
use crate::stream::StreamCommand;
use crate::{CheckKind, Reason, Time, Vni};

/// A deadline noticed later than this was slept through, and the reply may have been too.
const STALL: Duration = Duration::from_millis(50);
const AUDIT_EVERY: Duration = Duration::from_secs(1);

impl Prober {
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
            self.audit(now, wire, &mut losses);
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
            // Every UDP success waits for its deadline, so excusing it would expire a healthy backend.
            // One that is up stays so through the faults that its echo has got past.
            let is_up = session.outcome.reason(deadline) == Reason::Ok;
            let stays_up = echoed && is_up;
            let needs_no_echo = is_up && session.check.kind == (CheckKind::Udp { echo: false });
            let stalled = now.since(deadline) > STALL && !stays_up;
            let mut local_fault = session.activity == Activity::LocalFault || stalled;
            let stream = self.data.streams.checking(id);
            if let Some(tenant) = self.tenants.get_mut(&session.vni) {
                tenant.count_losses(losses(wire, session.vni), now);
                local_fault |= tenant.has_local_fault(session);
                if stream.is_some() {
                    tenant.count_stream_losses(wire.stream_losses(session.vni), now);
                    local_fault |= session.sent_at <= tenant.stream_fault_until;
                }
                let mut sender = Sender::new(tenant, &self.routes, wire);
                let is_tracked = sender.uses_port(session) || !tenant.settings.filtered;
                let may_be_lost = (is_tracked && session.sent_at <= self.conntrack_full_at)
                    || tenant.strays.may_have_diverted(session.sent_at)
                    || (self.tracer.replies_miss_filter() && !session.path.vteps.is_empty());
                local_fault |= may_be_lost && !(stays_up || needs_no_echo);
                if sender.uses_port(session) && stream.is_none() {
                    sender.give_up(session);
                }
            }
            // An echo shows that this uplink works.
            if !echoed {
                self.sessions[id].hop = self.sessions[id].hop.wrapping_add(1);
            }
            // The answer may be whole, and waiting for the check thread.
            if let Some(stream) = stream {
                if local_fault {
                    self.blame_this_host(stream);
                }
                self.data.streams.command(StreamCommand::TimeOut(stream));
                continue;
            }
            match (local_fault, is_udp) {
                (true, _) => self.repeat(id, now),
                (false, true) => self.complete_silent(id, deadline, now),
                (false, false) => self.complete(id, Reason::Timeout, deadline, now),
            }
        }
    }

    /// What is done once a second.
    fn audit<W: Wire>(
        &mut self,
        now: Time,
        wire: &mut W,
        mut losses: impl FnMut(&mut W, Vni) -> u64,
    ) {
        self.audit_at = now + AUDIT_EVERY;
        for (&vni, tenant) in &mut self.tenants {
            tenant.count_losses(losses(wire, vni), now);
            tenant.count_stream_losses(wire.stream_losses(vni), now);
        }
        self.queue.end_period(|vni| self.tenants.contains_key(&vni));
        self.data.end_period(|vni| self.tenants.contains_key(&vni));
        let is_probed =
            |vni, vtep| self.tenants.contains_key(&vni) && self.sessions.behind(vtep).is_some();
        self.outages.prune(is_probed, now);
        self.review_findings(now);
    }

    /// Drops the session's probe uncounted, and sends another soon.
    pub(super) fn repeat(&mut self, id: SessionId, now: Time) {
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
}
