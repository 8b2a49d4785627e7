//! Matching replies to probes.

use std::net::{IpAddr, SocketAddr};

use super::Prober;
use super::origin::{Arrival, check_origin};
use super::outbox::Outbox;
use super::sessions::{Activity, Probe, ProbeSession};
use super::tenant::ProberTenant;
use super::tuples::Slot;
use super::wire::{Sender, Wire};
use crate::message::{Notice, Reject, Rejection};
use crate::packet::{Checksum, Discovery, Envelope, Flags, Message, TcpSegment, destination};
use crate::{CheckKind, Reason, Time, Vni};

/// What became of a genuine frame that is not rejected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    Counted,
    /// A check draws it beside the reply that counts.
    Expected,
}

/// A SYN-ACK that the filter has checked, and answered with its RST.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResetReply {
    pub at: Time,
    pub vni: Vni,
    pub vtep: IpAddr,
    /// It lacks the backend's own sequence number.
    pub segment: TcpSegment,
}

impl Prober {
    /// Takes a VXLAN frame that the filter let through at the time `stamp`.
    pub fn receive_from_nic(&mut self, frame: &[u8], stamp: Time, now: Time, wire: &mut impl Wire) {
        let Some(envelope) = Envelope::parse(frame) else {
            self.tally.rejected[Reject::Malformed as usize] += 1;
            return;
        };
        let (frame, vtep) = (envelope.inner, envelope.from);
        let (vni, carrier) = (self.routed_sources).tenant_of(envelope.vni, || destination(frame));
        match self.reply(vni, frame, Arrival::Nic(vtep, stamp, carrier), now, wire) {
            Ok(taken) => self.tally.nic_replies += u64::from(taken == Taken::Counted),
            Err(reason) => match Discovery::parse(frame) {
                Some(message) => self.overhear(vni, (message, frame), Some(vtep), now, wire),
                None => self.reject(reason, vni, frame, Some(vtep), now),
            },
        }
    }

    /// The filter knows only that the token is genuine, so the reply is checked as any other.
    pub fn receive_reset(&mut self, reply: &ResetReply, now: Time, wire: &mut impl Wire) {
        let ResetReply {
            vtep, ref segment, ..
        } = *reply;
        let to = || Some(segment.ends.to());
        let (vni, carrier) = self.routed_sources.tenant_of(reply.vni, to);
        let arrival = Arrival::Nic(vtep, reply.at, carrier);
        match self.answer(vni, (segment, None), arrival, now, wire) {
            Ok(_) => {
                self.tally.nic_replies += 1;
                self.tally.resets_in_xdp += 1;
            }
            Err(reason) => self.reject(reason, vni, &segment.frame(), Some(vtep), now),
        }
    }

    /// Takes an Ethernet frame that has just been read from a tenant's monitor port.
    pub fn receive_from_port(&mut self, vni: Vni, frame: &[u8], now: Time, wire: &mut impl Wire) {
        if let Some(message) = Discovery::parse(frame) {
            return self.overhear(vni, (message, frame), None, now, wire);
        }
        match self.reply(vni, frame, Arrival::Port, now, wire) {
            Ok(taken) => self.tally.port_replies += u64::from(taken == Taken::Counted),
            Err(reason) => self.reject(reason, vni, frame, None, now),
        }
    }

    /// Parses the frame again, so that a good reply pays nothing for the record of a bad one.
    #[cold]
    fn reject(&mut self, reason: Reject, vni: Vni, frame: &[u8], vtep: Option<IpAddr>, at: Time) {
        let sender = match (TcpSegment::parse(frame), Message::parse(frame)) {
            (_, Some((it, _))) if self.is_service_answer(vni, &it) => return,
            (_, Some((it, _))) => Some((it.from_mac, it.ends.from(), it.from_port)),
            (segment, None) => segment.map(|(it, _)| (it.from_mac, it.ends.from(), it.from_port)),
        };
        self.tally.rejected[reason as usize] += 1;
        let Some((mac, ip, port)) = sender.filter(|_| reason != Reject::Malformed) else {
            return;
        };
        let backend = SocketAddr::new(ip, port);
        if self.sessions.to(vni, backend).next().is_some() {
            self.outbox.rejection(Rejection {
                vni,
                backend,
                reason,
                mac,
                vtep,
                at,
            });
        }
    }

    fn reply(
        &mut self,
        vni: Vni,
        frame: &[u8],
        arrival: Arrival,
        now: Time,
        wire: &mut impl Wire,
    ) -> Result<Taken, Reject> {
        if !self.data.streams.is_empty()
            && let Some(taken) = self.stream_frame(vni, frame, arrival, now)
        {
            return taken;
        }
        let is_answer =
            |(it, _): &(TcpSegment, _)| matches!(it.flags, Flags::SynAck | Flags::RstAck);
        let Some((segment, checksum)) = TcpSegment::parse(frame).filter(is_answer) else {
            return self.message(vni, frame, arrival, now, wire);
        };
        self.answer(vni, (&segment, Some((frame, checksum))), arrival, now, wire)
    }

    /// Takes a SYN-ACK or an RST-ACK. It comes with no `frame` if the filter has made that its RST.
    #[inline]
    fn answer(
        &mut self,
        vni: Vni,
        (segment, frame): (&TcpSegment, Option<(&[u8], Checksum)>),
        arrival: Arrival,
        now: Time,
        wire: &mut impl Wire,
    ) -> Result<Taken, Reject> {
        let tenant = self.tenants.get_mut(&vni).ok_or(Reject::Malformed)?;
        tenant.check_destination(segment.to_mac, segment.ends.to(), arrival)?;
        if let Some((_, checksum)) = frame {
            arrival.check_checksum(checksum)?;
        }
        let result = match segment.flags {
            Flags::SynAck => Reason::Ok,
            _ => Reason::Refused,
        };

        let backend = SocketAddr::new(segment.ends.from(), segment.from_port);
        let attempt = Probe {
            port: segment.to_port,
            sequence: segment.acknowledgement.wrapping_sub(1),
        };
        let awaiting = self.sessions.awaiting((vni, backend), attempt);
        let in_flight = awaiting.is_some();
        let any = || self.sessions.to(vni, backend).next();
        let (id, session) = awaiting.or_else(any).ok_or(Reject::UnknownBackend)?;
        check_origin(tenant, session, segment.from_mac, arrival)?;
        let is_latest = in_flight || {
            let was_sent = |&slot: &Slot| {
                (self.sessions)
                    .sequences_in((vni, backend), slot, &self.tuples)
                    .any(|sequence| sequence == attempt.sequence)
            };
            let slot = self.tuples.slot_of(attempt.port, now).filter(was_sent);
            slot.ok_or(Reject::Acknowledgement)? == session.slot(&self.tuples)
        };

        let timer = self.deadlines.get(id).filter(|_| in_flight);
        let session = &mut self.sessions[id];
        session.answers = (session.answers).saturating_add(is_latest.into());
        let at = arrived(tenant, session, &mut self.outbox, timer, arrival, now);
        if let (Reason::Ok, CheckKind::Data(_), Ok(at)) = (result, &session.check.kind, at) {
            let (frame, _) = frame.ok_or(Reject::Malformed)?;
            return self.connected(id, frame, (arrival, at), now, wire);
        }

        let mut sender = Sender::new(tenant, &self.routes, wire);
        // A SYN-ACK that comes again may show that the filter's RST was lost.
        let needs_reset = result == Reason::Ok && (frame.is_some() || !in_flight);
        let may_be_tracked = match needs_reset {
            true => sender.close(session, attempt, arrival.vtep(), !in_flight),
            false => in_flight && sender.uses_port(session) && arrival.vtep().is_some(),
        };
        if may_be_tracked {
            self.untrack(id, attempt, wire);
        }
        let at = at?;
        if result == Reason::Refused {
            self.sessions[id].outcome.detail = None;
        }
        self.complete(id, result, at, now);
        Ok(Taken::Counted)
    }
}

/// When a genuine reply came, if it counts. There is a `timer` only while its probe is in flight.
#[inline]
pub fn arrived(
    tenant: &mut ProberTenant,
    session: &mut ProbeSession,
    outbox: &mut Outbox,
    timer: Option<Time>,
    arrival: Arrival,
    now: Time,
) -> Result<Time, Reject> {
    let deadline = timer.ok_or(Reject::Late)? + session.time_after_timer();
    let at = match arrival {
        Arrival::Nic(_, stamp, _) if stamp > deadline => return Err(Reject::Late),
        Arrival::Nic(_, stamp, _) => stamp,
        Arrival::Port if !session.path.vteps.is_empty() && tenant.settings.filtered => {
            session.activity = Activity::LocalFault;
            outbox.notice(Notice::Bypassed);
            return Err(Reject::Bypassed);
        }
        // It may have waited unread for long, and must not look fresher than it can be.
        Arrival::Port => now.min(deadline),
    };
    if tenant.is_spreading(now) {
        tenant.reached.extend(session.path.vteps.iter());
    }
    Ok(at)
}
