//! UDP and ICMP checks: what they send, the replies that count, and how a UDP check ends.

use std::net::SocketAddr;
use std::time::Duration;

use super::icmp_rate::{IcmpRateTracker, SilentCheck};
use super::origin::{Arrival, check_origin};
use super::replies::{Taken, arrived};
use super::sessions::ProbeSession;
use super::wire::{Sender, Wire};
use super::{Prober, schedule};
use crate::message::{Reject, SessionId};
use crate::packet::{Checksum, Form, Message, Quoted};
use crate::{CheckKind, Reason, Time, Vni};

/// Sends a UDP check; false if part of it was lost on this host.
pub fn send_udp<W: Wire>(
    mut sender: Sender<'_, W>,
    icmp_rate: &mut IcmpRateTracker,
    id: SessionId,
    session: &ProbeSession,
) -> bool {
    let datagram = icmp_rate.start(id, session, session.sent_at);
    (session.check.kind == CheckKind::Udp { echo: false }
        || sender.message(session, Form::EchoRequest))
        && (!datagram || sender.message(session, Form::Datagram))
}

fn expects(session: &ProbeSession, form: Form) -> bool {
    let sent = match form {
        Form::EchoReply => Quoted::EchoRequest,
        Form::Error(error) => error.quoted,
        Form::Datagram | Form::EchoRequest => return false,
    };
    match session.check.kind {
        CheckKind::Tcp | CheckKind::Data(_) => {
            sent == Quoted::TcpSegment && session.check.kind.is_over_tcp()
        }
        CheckKind::Udp { echo } => {
            sent == Quoted::Datagram || (echo && sent == Quoted::EchoRequest)
        }
        CheckKind::Icmp => sent == Quoted::EchoRequest,
    }
}

/// A packet that a check has sent.
enum Sent {
    Probe,
    Reset,
}

/// Which packet `message` answers, if it has the token of the check with this sequence number.
fn answered(message: &Message, sequence: u32) -> Option<Sent> {
    match message.form {
        Form::Error(error) if error.quoted == Quoted::TcpSegment => {
            match message.token.wrapping_sub(sequence) {
                0 => Some(Sent::Probe),
                1 => Some(Sent::Reset),
                _ => None,
            }
        }
        _ => (message.token == sequence & Message::TOKEN_BITS).then_some(Sent::Probe),
    }
}

impl Prober {
    /// Takes a frame that is no answer to a SYN.
    #[inline(never)]
    pub(super) fn message(
        &mut self,
        vni: Vni,
        frame: &[u8],
        arrival: Arrival,
        now: Time,
        wire: &mut impl Wire,
    ) -> Result<Taken, Reject> {
        let is_reply = |(it, _): &(Message, _)| matches!(it.form, Form::EchoReply | Form::Error(_));
        let Some((message, checksum)) = Message::parse(frame).filter(is_reply) else {
            let stray = self.stray_frame(vni, frame, arrival, wire);
            return stray.unwrap_or(Err(Reject::Malformed));
        };
        let tenant = self.tenants.get(&vni).ok_or(Reject::Malformed)?;
        tenant.check_destination(message.to_mac, message.ends.to(), arrival)?;
        if checksum != Checksum::Right {
            return Err(Reject::Checksum);
        }
        if let Form::Error(error) = message.form
            && error.quoted == Quoted::Datagram
            && let Some(taken) = self.datagram_rejected(vni, (&message, error), arrival, now, wire)
        {
            return taken;
        }
        let tenant = self.tenants.get_mut(&vni).ok_or(Reject::Malformed)?;

        let backend = SocketAddr::new(message.ends.from(), message.from_port);
        let sessions = || {
            (self.sessions.to(vni, backend)).filter(|(_, session)| expects(session, message.form))
        };
        let latest = sessions().find(|(_, session)| {
            answered(&message, session.sequence).is_some()
                && session.own_port == message.to_port
                && session.sent_at != Time::ZERO
        });
        let (id, session) = (latest.or_else(|| sessions().next())).ok_or(Reject::UnknownBackend)?;
        check_origin(tenant, session, message.from_mac, arrival)?;
        let (sent, slot) = match latest {
            Some(_) => (
                answered(&message, session.sequence),
                session.slot(&self.tuples),
            ),
            None => {
                let slot = self.tuples.slot_of(message.to_port, now);
                let slot = slot.ok_or(Reject::Acknowledgement)?;
                let mut sequences =
                    (self.sessions).sequences_in((vni, backend), slot, &self.tuples);
                (sequences.find_map(|it| answered(&message, it)), slot)
            }
        };
        match (sent.ok_or(Reject::Acknowledgement)?, message.form) {
            (Sent::Reset, Form::Error(error)) => {
                self.reset_rejected(id, error, slot, now);
                return Ok(Taken::Expected);
            }
            _ if latest.is_none() => return Err(Reject::Late),
            (_, Form::Error(error)) => return self.probe_rejected(id, error, arrival, now, wire),
            _ => {}
        }

        let timer = self.deadlines.get(id);
        let session = &mut self.sessions[id];
        session.answers = session.answers.saturating_add(1);
        if let CheckKind::Udp { .. } = session.check.kind {
            // The refusal that ended its check may have overtaken it.
            let overtaken = timer.is_none() && now.since(session.sent_at) <= session.check.timeout;
            let at = match overtaken {
                true => now,
                false => arrived(tenant, session, &mut self.outbox, timer, arrival, now)?,
            };
            let is_first = self.icmp_rate.echoed(id, at);
            return is_first.then_some(Taken::Counted).ok_or(Reject::Late);
        }
        let at = arrived(tenant, session, &mut self.outbox, timer, arrival, now)?;
        self.complete(id, Reason::Ok, at, now);
        Ok(Taken::Counted)
    }

    /// Whether it is a service's own answer to a UDP check. That has no token, so it does not count.
    pub(super) fn is_service_answer(&self, vni: Vni, message: &Message) -> bool {
        let backend = SocketAddr::new(message.ends.from(), message.from_port);
        let mut sessions = self.sessions.to(vni, backend);
        message.form == Form::Datagram
            && sessions.any(|(_, session)| matches!(session.check.kind, CheckKind::Udp { .. }))
    }

    /// Ends a UDP check that drew no refusal by its `deadline`.
    pub(super) fn complete_silent(&mut self, id: SessionId, deadline: Time, now: Time) {
        let session = &self.sessions[id];
        let echo = self
            .icmp_rate
            .echo(id)
            .map_or(0, |at| session.round_trip(at));
        let (retry, last) = (session.check.retry, session.outcome.rtt_us);
        match self.icmp_rate.end_silent_check(id, session, deadline) {
            SilentCheck::Counts(Reason::Refused) => {
                self.conclude(id, Some(Reason::Refused), last.max(1), deadline, now);
            }
            SilentCheck::Counts(Reason::Timeout) => {
                self.complete(id, Reason::Timeout, deadline, now)
            }
            SilentCheck::Counts(result) => self.conclude(id, Some(result), echo, deadline, now),
            SilentCheck::StillDown => self.conclude(id, None, last, deadline, now),
            SilentCheck::Nothing => {
                self.land(id);
                self.due.set(id, schedule::batched(now + retry, retry));
            }
        }
        // Its host's other ports wait for it, so it must not be idle or in flight when its time comes.
        let session = &self.sessions[id];
        if let Some(clear) = self.icmp_rate.retest_at(id, session, now)
            && self
                .due
                .get(id)
                .is_some_and(|due| clear < due + session.check.timeout)
        {
            self.due
                .set(id, schedule::batched(clear, Duration::from_millis(100)));
        }
    }
}
