//! ICMP errors about probes. Each is a refusal, and so is the silence when a host holds one back.
//! Since hosts do that, a refused probe is left out of the figure for loss.

use std::hash::BuildHasher;
use std::time::Duration;

use super::Prober;
use super::icmp_rate;
use super::origin::Arrival;
use super::replies::{Taken, arrived};
use super::sessions::{Attempt, ProbeSession};
use super::tuples::Slot;
use super::wire::{Sender, Wire};
use crate::message::{Reject, SessionId};
use crate::packet::{IcmpError, Quoted};
use crate::{CheckKind, Detail, Hasher, Reason, Time};

/// A host that has sent an error this recently may be holding back others. Linux allows one a
/// second, and this covers limits that are much stricter.
const RATE_LIMIT_WINDOW: Duration = Duration::from_secs(10);
const HOST_SLOTS: usize = 4096;

/// Until when each host may be holding back errors. Hosts share slots, so that an error allocates
/// nothing. At worst, a backend that is down anyway stays `refused` when it should be `timeout`.
pub struct RecentErrors(Box<[Time]>);

impl RecentErrors {
    pub fn new() -> Self {
        Self(vec![Time::ZERO; HOST_SLOTS].into())
    }

    fn slot(session: &ProbeSession) -> usize {
        Hasher::default().hash_one(icmp_rate::key(session)) as usize % HOST_SLOTS
    }

    fn record(&mut self, session: &ProbeSession, now: Time) {
        self.0[Self::slot(session)] = now + RATE_LIMIT_WINDOW;
    }

    fn may_explain_silence(&self, session: &ProbeSession) -> bool {
        session.sent_at < self.0[Self::slot(session)]
    }
}

fn detail(error: IcmpError, kind: &CheckKind) -> Detail {
    match (error.quoted, kind, error.sender) {
        (Quoted::EchoRequest, CheckKind::Udp { .. }, _) => Detail::EchoRejected(error.cause),
        (.., Some(_)) => Detail::IcmpFromAnotherAddress(error.cause),
        (.., None) => Detail::Icmp(error.cause),
    }
}

impl Prober {
    /// Takes an error that has come the right way, with the token of the session's latest probe.
    pub(super) fn probe_rejected(
        &mut self,
        id: SessionId,
        error: IcmpError,
        arrival: Arrival,
        now: Time,
        wire: &mut impl Wire,
    ) -> Result<Taken, Reject> {
        let session = &mut self.sessions[id];
        let detail = detail(error, &session.check.kind);
        let timer = self.deadlines.get(id);
        // A UDP check is two packets, and the error about one may have ended it already.
        let is_echo = |detail| matches!(detail, Detail::EchoRejected(_));
        if timer.is_none()
            && now.since(session.sent_at) <= session.check.timeout
            && (session.outcome.detail).is_some_and(|first| is_echo(first) != is_echo(detail))
        {
            if error.quoted == Quoted::Datagram {
                self.icmp_rate.refused(id, session, now);
            }
            return Ok(Taken::Expected);
        }

        let tenant = (self.tenants.get_mut(&session.vni)).ok_or(Reject::Malformed)?;
        let mut sender = Sender::new(tenant, &self.routes, wire);
        let crossed_bridge = sender.uses_port(session);
        // An error leaves the attempt in this host's conntrack table, even if conntrack sees it.
        if crossed_bridge && timer.is_some() {
            sender.give_up(session);
        }
        let at = match (arrival, timer) {
            // This host's own firewall may have sent it, so it need not have got round the filter.
            (Arrival::Port, Some(timer)) if crossed_bridge => {
                now.min(timer + session.time_after_timer())
            }
            _ => arrived(tenant, session, &mut self.outbox, timer, arrival, now)?,
        };
        match error.quoted {
            Quoted::Datagram => self.icmp_rate.refused(id, session, now),
            Quoted::EchoRequest => self.icmp_rate.echo_rejected(id, session),
            Quoted::TcpSegment => {}
        }
        self.recent_errors.record(session, now);
        session.outcome.detail = Some(detail);
        session.attempt = Attempt::Uncounted;
        self.complete(id, Reason::Refused, at, now);
        Ok(Taken::Counted)
    }

    /// Takes an error about the RST that ended the attempt of this `slot`. RSTs can draw all the
    /// errors that the host's rate limit allows, and are then the only sign of its firewall.
    pub(super) fn reset_rejected(
        &mut self,
        id: SessionId,
        error: IcmpError,
        slot: Slot,
        now: Time,
    ) {
        let session = &mut self.sessions[id];
        // The RST left within one timeout, and its error has as long as any reply.
        let oldest = now - session.check.timeout * 2;
        let outcome = &mut session.outcome;
        if slot >= self.tuples.slot(oldest) && outcome.health.failures() > 0 && outcome.rtt_us == 0
        {
            outcome.detail = Some(detail(error, &session.check.kind));
            self.recent_errors.record(session, now);
        }
    }

    /// The result of a probe that had no answer. If the one before it drew an error, and the host
    /// still sends some, this one's was held back by its rate limit.
    pub(super) fn result_of_silence(&mut self, id: SessionId) -> Reason {
        let session = &mut self.sessions[id];
        let still_refused = session.outcome.detail.is_some()
            && session.outcome.health.failures() > 0
            && self.recent_errors.may_explain_silence(session)
            // No rate limit explains the loss of an echo that used to be answered.
            && !self.icmp_rate.previous_check_had_echo(id);
        if still_refused {
            session.attempt = Attempt::Uncounted;
            return Reason::Refused;
        }
        session.outcome.detail = None;
        Reason::Timeout
    }
}
