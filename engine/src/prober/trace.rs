//! Finds out whether it is this host that loses a probe or its reply.
//!
//! Now and then, a probe to a silent backend is followed through the host's interfaces by a short
//! capture. Nothing is sent round the host's firewall.

use std::net::SocketAddr;
use std::time::Duration;

use super::sessions::{Activity, ProbeSession};
use super::wire::{self, CapturedFrame, Wire};
use super::{Prober, schedule};
use crate::message::{DropPoint, HostFault, Outcome, SessionId, TenantSettings};
use crate::packet::{Envelope, Flags, Form, Message, TcpSegment};
use crate::rate::Rate;
use crate::{L3vni, Mac, Map, SendMode, Time, Vni};

/// Every packet of the host is offered to a capture, so it is short, and they are few.
const CAPTURE_TIME: Duration = Duration::from_millis(20);
/// The least time between two traces that no verdict waits for, on this host and in one tenant.
const HOST_PAUSE: Duration = Duration::from_secs(2);
const TENANT_PAUSE: Duration = Duration::from_millis(30_050);
/// How often a fault is confirmed.
const CONFIRM_EVERY: Duration = Duration::from_secs(10);
/// A finding that excuses timeouts ends after this long unless it is confirmed.
const EXCUSE_LIFETIME: Duration = Duration::from_secs(30);

/// The probe that is being captured.
struct Trace {
    id: SessionId,
    vni: Vni,
    backend: SocketAddr,
    mac: Mac,
    source_mac: Mac,
    l3vni: Option<L3vni>,
    port: u16,
    sequence: u32,
    ends_at: Time,
}

struct Finding {
    id: SessionId,
    backend: SocketAddr,
    mac: Mac,
    point: DropPoint,
    at: Time,
}

#[derive(Default)]
struct TenantTraces {
    next: Time,
    finding: Option<Finding>,
}

pub struct Tracer {
    running: Option<Trace>,
    tenants: Map<Vni, TenantTraces>,
    /// The limits on traces that a verdict waits for, that confirm a finding, and all others.
    urgent: Rate,
    confirmations: Rate,
    next_routine: Time,
    /// Some tenant's finding is [`DropPoint::Filter`].
    replies_miss_filter: bool,
}

/// Where the traced probe and its reply were seen.
#[derive(Default)]
struct Sightings {
    entered_bridge: bool,
    left_bridge: bool,
    left_host: bool,
    /// The kernel's stack had the reply in its VXLAN header, so the filter had let it pass.
    reply_passed_filter: bool,
    reply_arrived: bool,
    reply_delivered: bool,
}

impl Trace {
    fn is_probe(&self, frame: &[u8]) -> bool {
        let ports = (self.port, self.backend.port());
        let is_syn = |it: TcpSegment| it.flags == Flags::Syn && (it.from_port, it.to_port) == ports;
        let is_request = |it: Message| {
            matches!(it.form, Form::EchoRequest | Form::Datagram)
                && (it.from_port, it.to_port) == ports
        };
        TcpSegment::parse(frame).is_some_and(|it| is_syn(it.0))
            || Message::parse(frame).is_some_and(|it| is_request(it.0))
    }

    fn is_reply(&self, frame: &[u8]) -> bool {
        let acknowledges = |it: TcpSegment| {
            (it.to_port, it.acknowledgement) == (self.port, self.sequence.wrapping_add(1))
        };
        let has_token = |it: Message| {
            it.to_port == self.port && (it.token ^ self.sequence) & Message::TOKEN_BITS == 0
        };
        TcpSegment::parse(frame).is_some_and(|it| acknowledges(it.0))
            || Message::parse(frame).is_some_and(|it| has_token(it.0))
    }

    /// Whether a frame is addressed as the filter and the monitor port need. One that is not was
    /// misdirected elsewhere, which is no fault of this host.
    fn is_for_source(&self, frame: &[u8], vni: Option<Vni>) -> bool {
        let routed = self.l3vni.map(|it| (it.vni, it.router_mac));
        let mut ways_in = [(self.vni, self.source_mac)].into_iter().chain(routed);
        ways_in.any(|(own, mac)| vni.is_none_or(|vni| vni == own) && frame.starts_with(&mac.0))
    }

    fn sightings(&self, frames: &[CapturedFrame]) -> Sightings {
        let mut seen = Sightings::default();
        for CapturedFrame { bytes, is_outgoing } in frames {
            let envelope = Envelope::parse(bytes);
            let frame = envelope.map_or(&bytes[..], |it| it.inner);
            let is_probe = self.is_probe(frame);
            let is_reply =
                self.is_reply(frame) && self.is_for_source(frame, envelope.map(|it| it.vni));
            match (is_outgoing, envelope) {
                (false, None) if is_probe => seen.entered_bridge = true,
                (true, None) if is_probe => seen.left_bridge = true,
                (true, Some(_)) if is_probe => seen.left_host = true,
                (false, _) if is_reply => {
                    seen.reply_arrived = true;
                    seen.reply_passed_filter |= envelope.is_some();
                }
                (true, None) if is_reply => seen.reply_delivered = true,
                _ => {}
            }
        }
        seen
    }
}

impl Default for Tracer {
    fn default() -> Self {
        Self {
            running: None,
            tenants: Map::default(),
            next_routine: Time::ZERO,
            urgent: Rate::new(1, 4),
            confirmations: Rate::new(1, 1),
            replies_miss_filter: false,
        }
    }
}

impl Tracer {
    pub fn ends_at(&self) -> Option<Time> {
        self.running.as_ref().map(|trace| trace.ends_at)
    }

    /// The filter serves all tenants, so this says something about each.
    pub fn replies_miss_filter(&self) -> bool {
        self.replies_miss_filter
    }

    pub fn faults(&self) -> impl Iterator<Item = HostFault> {
        self.tenants.iter().filter_map(|(&vni, tenant)| {
            let finding = tenant.finding.as_ref()?;
            Some(HostFault::Dropped {
                vni,
                backend: finding.backend,
                mac: finding.mac,
                point: finding.point,
            })
        })
    }

    /// The session is about to send a probe, and the last had no answer. Starts a trace if one is due.
    #[cold]
    pub fn consider(
        &mut self,
        id: SessionId,
        session: &ProbeSession,
        settings: &TenantSettings,
        now: Time,
        wire: &mut impl Wire,
    ) {
        if self.running.is_some() {
            return;
        }
        let tenant = self.tenants.entry(session.vni).or_default();
        let is_due = match &tenant.finding {
            Some(finding) => finding.id == id && tenant.next <= now && self.confirmations.take(now),
            None if session.is_failing() && self.urgent.take(now) => true,
            None if tenant.next <= now && self.next_routine <= now => {
                self.next_routine = now + HOST_PAUSE;
                true
            }
            None => false,
        };
        if !is_due {
            return;
        }
        tenant.next = now + TENANT_PAUSE;
        if wire.start_capture(&settings.source, session.ip) {
            self.running = Some(Trace {
                id,
                vni: session.vni,
                backend: session.address(),
                mac: session.mac,
                source_mac: settings.source.mac,
                l3vni: settings.l3vni,
                port: session.own_port,
                sequence: session.sequence,
                ends_at: schedule::batched(now + CAPTURE_TIME, CAPTURE_TIME),
            });
        }
    }

    fn note_findings(&mut self) {
        let mut findings = self.tenants.values().filter_map(|it| it.finding.as_ref());
        self.replies_miss_filter = findings.any(|it| it.point == DropPoint::Filter);
    }
}

impl Prober {
    /// Ends the trace, if its time is up.
    pub(super) fn end_trace(&mut self, now: Time, wire: &mut impl Wire) {
        let Some(trace) = self.tracer.running.take_if(|it| it.ends_at <= now) else {
            return;
        };
        let seen = trace.sightings(&wire.end_capture());
        let point = self.drop_point(&trace, &seen, wire);
        let tenant = self.tracer.tenants.entry(trace.vni).or_default();
        tenant.finding = point.map(|point| Finding {
            id: trace.id,
            backend: trace.backend,
            mac: trace.mac,
            point,
            at: now,
        });
        if point.is_some() {
            tenant.next = now + CONFIRM_EVERY;
            self.outbox.hurry();
        }
        self.tracer.note_findings();
    }

    fn drop_point(
        &self,
        trace: &Trace,
        seen: &Sightings,
        wire: &mut impl Wire,
    ) -> Option<DropPoint> {
        let session = self.sessions.get(trace.id)?;
        let settings = &self.tenants.get(&trace.vni)?.settings;
        // A full table drops packets at any of these points, and is named by itself.
        if wire.conntrack_is_full() {
            return None;
        }
        // A rule that rejects the probe answers it too.
        if seen.entered_bridge && !seen.left_bridge {
            // This host may be waiting for a local backend's ARP reply, or have lost the route unseen.
            let is_explained =
                session.is_routed() && (session.path.vteps.is_empty() || settings.impaired);
            return (!is_explained).then_some(DropPoint::Bridge);
        }
        if seen.reply_delivered {
            return None;
        }
        if seen.reply_passed_filter && settings.filtered {
            return Some(DropPoint::Filter);
        }
        if seen.reply_arrived {
            return Some(DropPoint::Input);
        }
        // No capture sees AF_XDP's frames, and a VTEP that answers no ARP keeps frames back too.
        let by_kernel = settings.send == SendMode::Port || session.activity == Activity::LocalFault;
        let vtep = session.vtep().filter(|_| by_kernel && !seen.left_host)?;
        (wire.is_forbidden(wire::tunnel(settings, session.peer(vtep)))).then_some(DropPoint::Output)
    }

    /// Forgets the findings whose backend has answered since, or is not probed any more.
    pub(super) fn review_findings(&mut self, now: Time) {
        self.tracer.tenants.retain(|vni, tenant| {
            tenant.finding.take_if(|finding| {
                let session = self.sessions.get(finding.id);
                let session =
                    session.filter(|it| (it.vni, it.address()) == (*vni, finding.backend));
                // An ICMP error may be this host's own.
                let answered = |it: Outcome| {
                    it.rtt_us > 0 && it.detail.is_none() && it.checked_at > finding.at
                };
                let excuses = finding.point == DropPoint::Filter;
                session.is_none_or(|it| answered(it.outcome))
                    || (excuses && now.since(finding.at) > EXCUSE_LIFETIME)
            });
            self.tenants.contains_key(vni)
        });
        self.tracer.note_findings();
    }
}
