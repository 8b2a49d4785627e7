//! Frames from the backends of checks that carry data.

use std::net::SocketAddr;

use super::Prober;
use super::origin::{Arrival, ReplyOrigin};
use super::replies::Taken;
use super::sessions::Activity;
use super::streams::StreamState;
use super::wire::{Sender, Wire};
use crate::message::{Notice, Reject, SessionId};
use crate::packet::{Checksum, IcmpError, Message, Payload};
use crate::stream::{MAX_SEGMENT_SIZE, StreamId};
use crate::{Protocol, Time, Vni};

impl Prober {
    /// Takes a frame of a stream; `None` if it is of none.
    pub(super) fn stream_frame(
        &mut self,
        vni: Vni,
        frame: &[u8],
        arrival: Arrival,
        now: Time,
    ) -> Option<Result<Taken, Reject>> {
        let (payload, checksum) = Payload::parse(frame)?;
        let backend = SocketAddr::new(payload.ends.from(), payload.from_port);
        let id = (self.data.streams).find(vni, backend, payload.to_port, payload.protocol)?;
        Some(self.forward(id, (payload, checksum), arrival, now))
    }

    fn forward(
        &mut self,
        id: StreamId,
        (payload, checksum): (Payload<'_>, Checksum),
        arrival: Arrival,
        now: Time,
    ) -> Result<Taken, Reject> {
        let stream = self.data.streams.get_mut(id).ok_or(Reject::Late)?;
        let tenant = self.tenants.get(&stream.flow.vni).ok_or(Reject::Late)?;
        tenant.check_destination(payload.to_mac, payload.ends.to(), arrival)?;
        arrival.check_checksum(checksum)?;
        stream.origin.check(tenant, payload.from_mac, arrival)?;
        // The filter passes on what is too long for its sockets. TCP has its sequence numbers to
        // show that such a frame is genuine, and so takes any from the port.
        let should_be_filtered = tenant.settings.filtered
            && stream.origin.is_remote()
            && payload.protocol == Protocol::Udp
            && payload.bytes.len() <= MAX_SEGMENT_SIZE.into();
        let at = match arrival {
            Arrival::Nic(_, stamp, _) => stamp,
            Arrival::Port if should_be_filtered => {
                self.blame_this_host(id);
                self.outbox.notice(Notice::Bypassed);
                return Err(Reject::Bypassed);
            }
            Arrival::Port => now,
        };

        let mut taken = Taken::Expected;
        if let Some((session, progress)) = self.check_on(id) {
            // The SYN may have been sent twice.
            let is_first = progress.rtt_us == 0;
            if is_first || payload.tcp().is_some_and(|tcp| tcp.syn()) {
                session.answers = session.answers.saturating_add(1);
            }
            if is_first {
                (progress.rtt_us, taken) = (session.round_trip(at), Taken::Counted);
            }
        }
        if !self.data.streams.forward(id, payload.bytes, at) {
            self.blame_this_host(id);
        }
        Ok(taken)
    }

    /// Takes the SYN-ACK that answers the session's latest SYN, and arrived in time `at` this time.
    pub(super) fn connected(
        &mut self,
        id: SessionId,
        frame: &[u8],
        (arrival, at): (Arrival, Time),
        now: Time,
        wire: &mut impl Wire,
    ) -> Result<Taken, Reject> {
        let (syn_ack, _) = Payload::parse(frame).ok_or(Reject::Malformed)?;
        let session = &self.sessions[id];
        let tenant = self.tenants.get(&session.vni).ok_or(Reject::Malformed)?;
        let mut sender = Sender::new(tenant, &self.routes, wire);
        let attempt = session.latest();
        let flow = sender.flow(session, Protocol::Tcp, syn_ack.to_port, arrival.vtep());
        let Some(flow) = flow.filter(|_| self.data.admit(session.vni, now)) else {
            if sender.close(session, attempt, arrival.vtep(), false) {
                self.untrack(id, attempt, wire);
            }
            self.repeat(id, now);
            return Ok(Taken::Expected);
        };
        if sender.uses_port(session) && flow.peer.is_some() && !flow.holds_conntrack_entry {
            self.untrack(id, attempt, wire);
        }
        self.data
            .open((id, &self.sessions[id]), flow, (syn_ack.bytes, at));
        // Whatever this host may have lost, it was not the SYN.
        self.sessions[id].activity = Activity::InFlight;
        Ok(Taken::Counted)
    }

    /// Takes an ICMP error about a datagram of a stream; `None` if it is about none.
    pub(super) fn datagram_rejected(
        &mut self,
        vni: Vni,
        (message, error): (&Message, IcmpError),
        arrival: Arrival,
        now: Time,
        wire: &mut impl Wire,
    ) -> Option<Result<Taken, Reject>> {
        let backend = SocketAddr::new(message.ends.from(), message.from_port);
        let stream = (self.data.streams).find(vni, backend, message.to_port, Protocol::Udp)?;
        let stream = self.data.streams.get_mut(stream)?;
        let StreamState::Checking(id, _) = stream.state else {
            return Some(Err(Reject::Late));
        };
        let origin = (stream.origin).check(self.tenants.get(&vni)?, message.from_mac, arrival);
        Some(origin.and_then(|()| self.probe_rejected(id, error, arrival, now, wire)))
    }

    /// Takes a frame of a stream that has ended; `None` if it cannot be one. As a kernel would, it
    /// resets a backend that still has something to send (RFC 9293 3.10.7.1).
    #[cold]
    pub(super) fn stray_frame(
        &mut self,
        vni: Vni,
        frame: &[u8],
        arrival: Arrival,
        wire: &mut impl Wire,
    ) -> Option<Result<Taken, Reject>> {
        let (payload, checksum) = Payload::parse(frame)?;
        let backend = SocketAddr::new(payload.ends.from(), payload.from_port);
        let (_, session) = self.sessions.to(vni, backend).find(|(_, session)| {
            (session.check.kind.data()).is_some_and(|check| check.transport == payload.protocol)
        })?;
        let tenant = self.tenants.get(&vni).filter(|it| it.is_probing())?;
        let genuine = (tenant.check_destination(payload.to_mac, payload.ends.to(), arrival))
            .and(arrival.check_checksum(checksum))
            .and(ReplyOrigin::of(session).check(tenant, payload.from_mac, arrival));
        if let Err(reason) = genuine {
            return Some(Err(reason));
        }
        let Some(tcp) = payload.tcp().filter(|tcp| tcp.ack() && !tcp.rst()) else {
            return Some(Ok(Taken::Expected));
        };
        // A bare ACK for a SYN comes from an earlier connection that is in TIME-WAIT there.
        let answers_syn = session.in_flight() && session.own_port == payload.to_port;
        if !(tcp.fin() || !tcp.payload().is_empty() || answers_syn) {
            return Some(Ok(Taken::Expected));
        }
        let mut sender = Sender::new(tenant, &self.routes, wire);
        let flow = sender.flow(session, Protocol::Tcp, payload.to_port, arrival.vtep())?;
        sender.reset_flow(&flow, tcp.acknowledgment_number());
        Some(Ok(Taken::Expected))
    }
}
