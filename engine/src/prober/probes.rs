//! Sending a probe when it is due, and once more if it has no answer.

use std::time::Duration;

use super::queue::{Purpose, Queued};
use super::sessions::{Activity, Attempt, Turn};
use super::tuples::{RUN_AHEAD, Tuples};
use super::wire::{Sender, Wire};
use super::{Prober, schedule, udp_icmp};
use crate::message::SessionId;
use crate::packet::Form;
use crate::{CheckKind, Protocol, Time};

impl Prober {
    /// Sends up to `most` of the probes that are due, and says how many.
    pub fn transmit(&mut self, now: Time, most: usize, wire: &mut impl Wire) -> usize {
        while let Some((id, due)) = self.due.pop(now) {
            let session = &self.sessions[id];
            let purpose = match session.is_urgent {
                true => Purpose::Urgent,
                false => Purpose::Regular(session.check.interval),
            };
            let queue = match session.check.kind {
                CheckKind::Tcp | CheckKind::Udp { .. } | CheckKind::Icmp => &mut self.queue,
                CheckKind::Data(_) => &mut self.data.queue,
            };
            queue.push(session.vni, id, due, purpose);
        }
        let mut sent = 0;
        while sent < most && self.limit.ready_at() <= now {
            let is_expiring = |id| self.sessions.get(id).is_some_and(|it| it.is_expiring(now));
            // When both kinds wait they take turns, so that neither shuts the other out.
            self.data_went_last =
                self.data.may_start(now) && !(self.data_went_last && self.queue.due().is_some());
            let probe = match self.data_went_last {
                true => self.data.pop(now),
                false => self.queue.pop(now, is_expiring),
            };
            let Some(probe) = probe else {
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
        if !intact {
            for stream in std::mem::take(&mut self.streams_sent) {
                self.blame_this_host(stream);
            }
        }
        self.streams_sent.clear();
        for id in self.batch.drain(..) {
            let session = &mut self.sessions[id];
            if !intact {
                session.activity = Activity::LocalFault;
            }
            let timeout = session.check.timeout;
            let deadline = schedule::batched(now + timeout, timeout);
            let timer = deadline - session.time_after_timer();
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
        let mut spent = self.spent_slot.max(session.slot(&self.tuples));
        if session.shared {
            let siblings = self.sessions.to(session.vni, session.address());
            spent = siblings.fold(spent, |spent, (_, session)| {
                spent.max(session.slot(&self.tuples))
            });
        }
        let mut slot = clock.max(spent + 1);
        // A connection that is kept for reuse can outlast the round of source ports.
        let (streams, backend) = (&self.data.streams, session.address());
        while !streams.is_empty()
            && (streams.find(session.vni, backend, Tuples::port(slot), Protocol::Tcp)).is_some()
        {
            slot += 1;
        }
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
        let (queue, starts_with_data) = match &session.check.kind {
            CheckKind::Tcp | CheckKind::Udp { .. } | CheckKind::Icmp => {
                self.tally.lag.record(wait);
                (&mut self.queue, false)
            }
            CheckKind::Data(check) => {
                self.data.count_start(session, now);
                let is_connected = self.data.streams.ask_again(id, session.hop, now);
                let needs_no_syn = is_connected || check.transport == Protocol::Udp;
                (&mut self.data.queue, needs_no_syn)
            }
        };
        if !session.is_urgent && session.turn != Turn::Hurried {
            queue.count_sent(session.vni, wait, interval);
        }
        let was_silent = session.sent_at != Time::ZERO && session.answers == 0;
        // What this host has lost is no loss of the backend's.
        if session.attempt == Attempt::Second && tenant.has_local_fault(session) {
            session.attempt = Attempt::Uncounted;
        }
        session.count_loss();
        session.attempt = match session.check.kind {
            CheckKind::Udp { echo: false } => Attempt::Uncounted,
            // The check thread repeats what is lost.
            CheckKind::Data(_) if starts_with_data => Attempt::Uncounted,
            // Dead backends would cost twice as much, and no verdict waits for their probes.
            _ if session.outcome.health.has_failed() && !session.is_urgent => Attempt::Only,
            CheckKind::Tcp
            | CheckKind::Udp { echo: true }
            | CheckKind::Icmp
            | CheckKind::Data(_) => Attempt::First,
        };
        session.own_port = Tuples::port(slot);
        let may_reset = |vtep| (self.routes.get(&vtep)).is_some_and(|route| route.resets_in_xdp);
        session.sequence = self.tuples.sequence(&session.subject(may_reset), slot);
        session.sent_at = now;
        if was_silent && session.attempt != Attempt::Uncounted {
            (self.tracer).consider(id, session, &tenant.settings, now, wire);
        }
        let mut sender = Sender::new(tenant, &self.routes, wire);
        let sent = match session.check.kind {
            CheckKind::Data(_) if starts_with_data => {
                session.check.kind.is_over_tcp()
                    || (self.data).open_datagrams((id, session), &sender, &self.tuples)
            }
            CheckKind::Tcp | CheckKind::Data(_) => sender.syn(session),
            CheckKind::Udp { .. } => udp_icmp::send_udp(sender, &mut self.icmp_rate, id, session),
            CheckKind::Icmp => sender.message(session, Form::EchoRequest),
        };
        session.activity = if sent {
            Activity::InFlight
        } else {
            Activity::LocalFault
        };
        let sequence = session.sequence;
        self.sessions.expect_answer(id, sequence);
        self.in_flight += 1;
        self.batch.push(id);
        self.tally.probes += 1;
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
            (self.tracer).consider(id, session, &tenant.settings, now, wire);
        }
        session.hop = session.hop.wrapping_add(1);
        let mut sender = Sender::new(tenant, &self.routes, wire);
        // The first one left, so the check counts even if this one does not.
        match session.check.kind {
            CheckKind::Tcp | CheckKind::Data(_) => sender.syn(session),
            CheckKind::Udp { .. } | CheckKind::Icmp => sender.message(session, Form::EchoRequest),
        };
        self.tally.resends += 1;
        true
    }
}
