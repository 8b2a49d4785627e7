//! UDP and ICMP checks: what they send, the replies that count, and how a UDP check ends.

use std::net::SocketAddr;
use std::time::Duration;

use super::lanes::Lane;
use super::probes::round_trip;
use super::replies::{Arrival, arrived, check_origin};
use super::silence::{Meaning, Silence};
use super::tuples::Tuples;
use super::wire::{Sender, Wire};
use super::{Prober, schedule};
use crate::message::{LaneId, Reject};
use crate::packet::{Checksum, Form, Message};
use crate::{CheckKind, Reason, Time, Vni};

/// Sends a UDP check; false if part of it was lost on this host.
pub fn send_udp<W: Wire>(
    mut sender: Sender<'_, W>,
    silence: &mut Silence,
    id: LaneId,
    lane: &Lane,
) -> bool {
    let datagram = silence.start(id, lane, lane.sent_at);
    (!lane.check.echo || sender.message(lane, Form::EchoRequest))
        && (!datagram || sender.message(lane, Form::Datagram))
}

fn expects(lane: &Lane, form: Form) -> bool {
    match (lane.check.kind, form) {
        (CheckKind::Icmp, Form::EchoReply) | (CheckKind::Udp, Form::Unreachable) => true,
        (CheckKind::Udp, Form::EchoReply) => lane.check.echo,
        _ => false,
    }
}

impl Prober {
    /// Takes a frame that is not TCP.
    #[inline(never)]
    pub(super) fn message(
        &mut self,
        vni: Vni,
        frame: &[u8],
        arrival: Arrival,
        now: Time,
    ) -> Result<(), Reject> {
        let (message, checksum) = Message::parse(frame).ok_or(Reject::Malformed)?;
        let tenant = self.tenants.get_mut(&vni).ok_or(Reject::Malformed)?;
        let source = &tenant.plan.source;
        let is_reply = matches!(message.form, Form::EchoReply | Form::Unreachable);
        if !is_reply || message.to_mac != source.mac || !source.has(message.ends.to()) {
            return Err(Reject::Malformed);
        }
        if checksum != Checksum::Right {
            return Err(Reject::Checksum);
        }

        let backend = SocketAddr::new(message.ends.from(), message.from_port);
        let lanes =
            || (self.lanes.to(vni, backend)).filter(|(_, lane)| expects(lane, message.form));
        let latest = lanes().find(|(_, lane)| {
            (lane.sequence & Message::TOKEN_BITS, Tuples::port(lane.slot))
                == (message.token, message.to_port)
                && lane.sent_at != Time::ZERO
        });
        let (id, lane) = (latest.or_else(|| lanes().next())).ok_or(Reject::UnknownBackend)?;
        check_origin(tenant, lane, message.from_mac, arrival)?;
        if latest.is_none() {
            let token = |slot| self.tuples.sequence(vni, backend, slot) & Message::TOKEN_BITS;
            return Err(match self.tuples.slot_of(message.to_port, now).map(token) {
                Some(token) if token == message.token => Reject::Late,
                _ => Reject::Acknowledgement,
            });
        }

        let lane = &mut self.lanes[id];
        let deadline = self.deadlines.get(id).filter(|_| lane.in_flight());
        if (lane.check.kind, message.form) == (CheckKind::Udp, Form::EchoReply) {
            // The refusal that ended its check may have overtaken it.
            let overtaken = deadline.is_none() && now.since(lane.sent_at) <= lane.check.timeout;
            let at = match overtaken {
                true => now,
                false => arrived(tenant, lane, &mut self.outbox, deadline, arrival, now)?,
            };
            return self
                .silence
                .echoed(id, at)
                .then_some(())
                .ok_or(Reject::Late);
        }
        let at = arrived(tenant, lane, &mut self.outbox, deadline, arrival, now)?;
        let result = match message.form {
            Form::Unreachable => {
                self.silence.refused(id, lane, now);
                Reason::Refused
            }
            _ => Reason::Ok,
        };
        self.complete(id, result, at, now);
        Ok(())
    }

    /// Whether it is a service's own answer to a UDP check. That has no token, so it does not count.
    pub(super) fn is_service_answer(&self, vni: Vni, message: &Message) -> bool {
        let backend = SocketAddr::new(message.ends.from(), message.from_port);
        let mut lanes = self.lanes.to(vni, backend);
        message.form == Form::Datagram && lanes.any(|(_, lane)| lane.check.kind == CheckKind::Udp)
    }

    /// Ends a UDP check that drew no refusal by its `deadline`.
    pub(super) fn complete_silent(&mut self, id: LaneId, deadline: Time, now: Time) {
        let lane = &self.lanes[id];
        let echo = self.silence.echo(id).map_or(0, |at| round_trip(lane, at));
        let (retry, last) = (lane.check.retry, lane.outcome.rtt_us);
        match self.silence.weigh(id, lane, deadline) {
            Meaning::Counts(Reason::Refused) => {
                self.conclude(id, Some(Reason::Refused), last.max(1), deadline, now);
            }
            Meaning::Counts(result) => self.conclude(id, Some(result), echo, deadline, now),
            Meaning::StillDown => self.conclude(id, None, last, deadline, now),
            Meaning::Nothing => {
                self.land(id);
                self.due.set(id, schedule::batched(now + retry, retry));
            }
        }
        // Its host's other ports wait for it, so it must not be idle or in flight when its time comes.
        let lane = &self.lanes[id];
        if let Some(clear) = self.silence.clear_at(id, lane, now)
            && self
                .due
                .get(id)
                .is_some_and(|due| clear < due + lane.check.timeout)
        {
            self.due
                .set(id, schedule::batched(clear, Duration::from_millis(100)));
        }
    }
}
