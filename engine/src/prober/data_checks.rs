//! Checks that carry data: handing them to the check thread, and counting what comes back.
//!
//! One over TCP starts as a SYN probe, and has a stream only once the backend has accepted it. So a
//! dead backend costs no more than it does a port check, and is judged by the same rules.

use std::net::SocketAddr;
use std::time::Duration;

use etherparse::TcpSlice;

use super::origin::ReplyOrigin;
use super::pace::Pace;
use super::queue::{Queued, SendQueue};
use super::sessions::{Activity, ProbeSession};
use super::streams::{Progress, Stream, StreamState, Streams};
use super::tuples::Tuples;
use super::wire::{Flow, Sender, Wire};
use super::{Prober, schedule};
use crate::message::{HostFault, Report, SessionId};
use crate::packet::LongFrame;
use crate::stream::{
    Batch, Opening, StreamCommand, StreamEvent, StreamEvents, StreamId, StreamVerdict,
};
use crate::{DataFailure, Findings, Map, Protocol, Reason, StepTimes, Time, Vni};

/// A frame may wait in its ring for this part of its check's timeout, and at most this long.
const PATIENCE_DIVISOR: u32 = 200;
const MAX_PATIENCE: Duration = Duration::from_millis(5);
/// With fewer checks in flight, waiting for more frames would save no wake-up.
const FEW_CHECKS: usize = 8;
/// What this host takes beyond this to answer a frame is a delay of its own making.
const USUAL_ANSWER_TIME: Duration = Duration::from_millis(15);
/// How long a tenant is said to be at its limit of connections after a check has found it so.
const LIMIT_SHOWN_FOR: Duration = Duration::from_secs(5);

pub struct DataChecks {
    pub streams: Streams,
    /// Those that are due. They wait here while the check thread is behind, and hold up no other probe.
    pub queue: SendQueue,
    pace: Pace,
    frame: LongFrame,
    findings: Map<SessionId, Findings>,
    /// How many are in flight, and the shortest timeout of any since there were none.
    in_flight: usize,
    shortest_timeout: Duration,
    /// When each tenant last had no room for a stream or for a long answer.
    full_at: Map<Vni, Time>,
}

impl DataChecks {
    pub fn new() -> Self {
        Self {
            streams: Streams::default(),
            queue: SendQueue::default(),
            pace: Pace::new(),
            frame: LongFrame::default(),
            findings: Map::default(),
            in_flight: 0,
            shortest_timeout: Duration::MAX,
            full_at: Map::default(),
        }
    }

    /// When the next one that is due may start, unless they wait for the check thread.
    pub fn next_start(&self) -> Option<Time> {
        let due = self.queue.due().filter(|_| !self.streams.is_behind());
        due.map(|due| schedule::paced(due, self.pace.ready_at()))
    }

    pub fn may_start(&self, now: Time) -> bool {
        self.queue.due().is_some() && !self.streams.is_behind() && self.pace.ready_at() <= now
    }

    /// Takes the next one that is due. Tenants get equal shares of the check thread's time.
    pub fn pop(&mut self, now: Time) -> Option<Queued> {
        (self.queue).pop_in_turns(now, |vni, _| self.pace.checks_per_turn(vni))
    }

    /// Call it once a second.
    pub fn end_period(&mut self, exists: impl Fn(Vni) -> bool) {
        self.queue.end_period(&exists);
        self.pace.end_period(exists);
    }

    pub fn count_start(&mut self, session: &ProbeSession, now: Time) {
        self.pace.count_start(session.vni, now);
        self.in_flight += 1;
        self.shortest_timeout = self.shortest_timeout.min(session.check.timeout);
    }

    /// The session's check is no longer in flight. If its stream has not said so, that is closed.
    pub fn count_end(&mut self, id: SessionId, vni: Vni) {
        self.pace.count_end(vni);
        self.in_flight -= 1;
        if self.in_flight == 0 {
            self.shortest_timeout = Duration::MAX;
        }
        if self.streams.checking(id).is_some() {
            self.streams.release(id);
        }
    }

    /// The session's check has failed before it had a connection.
    pub fn clear_findings(&mut self, id: SessionId) {
        let findings = self.findings.entry(id).or_default();
        (findings.failure, findings.steps) = (None, StepTimes::default());
    }

    pub fn inherit_findings(&mut self, id: SessionId, from: SessionId) {
        let inherited = self.findings.get(&from).copied();
        self.findings.extend(inherited.map(|it| (id, it)));
    }

    pub fn forget(&mut self, id: SessionId) {
        self.findings.remove(&id);
        self.streams.release(id);
        self.streams.command(StreamCommand::Forget(id));
    }

    pub fn findings_of(&self, reports: &[Report]) -> Vec<(SessionId, Findings)> {
        let sessions = reports.iter().map(|report| report.session);
        let known = sessions.filter_map(|id| Some((id, *self.findings.get(&id)?)));
        known.collect()
    }

    pub fn faults(&mut self, now: Time) -> impl Iterator<Item = HostFault> {
        (self.full_at).retain(|_, &mut at| now.since(at) <= LIMIT_SHOWN_FOR);
        self.full_at.keys().copied().map(HostFault::ConnectionLimit)
    }

    /// Whether the tenant may have another stream. If not, the status will say so.
    pub fn admit(&mut self, vni: Vni, now: Time) -> bool {
        let has_room = self.streams.has_room(vni);
        self.full_at.extend((!has_room).then_some((vni, now)));
        has_room
    }

    /// Opens a stream for the session's check. Over TCP, `syn_ack` arrived `at` this time.
    pub fn open(
        &mut self,
        (id, session): (SessionId, &ProbeSession),
        flow: Flow,
        (syn_ack, at): (&[u8], Time),
    ) {
        let Some(check) = session.check.kind.data() else {
            return;
        };
        let mut progress = Progress::default();
        if flow.protocol == Protocol::Tcp {
            progress.rtt_us = session.round_trip(at);
            progress.steps.connect = progress.rtt_us;
        }
        let opening = Opening {
            session: id,
            vni: session.vni,
            check: check.clone(),
            source: SocketAddr::new(flow.ends.from(), flow.from_port),
            backend: session.address(),
            token: session.sequence,
            timeout: session.check.timeout,
            at,
        };
        let stream = Stream {
            flow,
            origin: ReplyOrigin::of(session),
            state: StreamState::Checking(id, progress),
            next_sequence: session.sequence.wrapping_add(1),
        };
        self.streams.open(stream, opening, syn_ack);
    }

    /// Starts a check over UDP; false if it cannot. Its answer may hold no token, so its source port
    /// is one that nobody can guess.
    pub fn open_datagrams<W: Wire>(
        &mut self,
        (id, session): (SessionId, &ProbeSession),
        sender: &Sender<'_, W>,
        tuples: &Tuples,
    ) -> bool {
        let (vni, backend) = (session.vni, session.address());
        let port = tuples.secret_port(vni, backend, session.slot(tuples));
        let is_free = (self.streams.find(vni, backend, port, Protocol::Udp)).is_none();
        let flow = sender.flow(session, Protocol::Udp, port, None);
        let Some(flow) = flow.filter(|_| is_free && self.admit(vni, session.sent_at)) else {
            return false;
        };
        self.open((id, session), flow, (&[], session.sent_at));
        true
    }
}

impl Progress {
    /// Ends the step that is under way `at` this time, and gives its microseconds.
    fn end_step(&mut self, at: Time) -> u32 {
        let taken = at.since(self.step_began.take().unwrap_or(at));
        u32::try_from(taken.as_micros().max(1)).unwrap_or(u32::MAX)
    }
}

impl Prober {
    /// What the check thread is to do. Ask after each turn of the loop.
    pub fn stream_commands(&mut self) -> Option<Batch<StreamCommand>> {
        self.data.streams.take_commands()
    }

    /// The streams on which frames are expected.
    pub fn active_streams(&self) -> usize {
        self.data.streams.active()
    }

    /// How long a frame may be left in its ring, if any check would be waiting for an answer to it.
    pub fn patience(&self) -> Option<Duration> {
        match self.data.in_flight {
            0 => None,
            1..FEW_CHECKS => Some(Duration::ZERO),
            _ => Some((self.data.shortest_timeout / PATIENCE_DIVISOR).min(MAX_PATIENCE)),
        }
    }

    /// Takes what the check thread has handed back.
    pub fn take_stream_events(&mut self, events: &StreamEvents, now: Time, wire: &mut impl Wire) {
        self.data.streams.commands_done(events.commands_done);
        for &(vni, work) in &events.work {
            self.data.pace.count_work(vni, work);
        }
        for (&event, bytes) in events.events.iter() {
            match event {
                StreamEvent::Send(stream) => self.send_on_stream(stream, bytes, now, wire),
                StreamEvent::Handled(stream, arrived) => {
                    if let Some((_, progress)) = self.check_on(stream) {
                        progress.delay += now.since(arrived + USUAL_ANSWER_TIME);
                    }
                }
                StreamEvent::HandshakeEnded(stream, at) => {
                    if let Some((_, progress)) = self.check_on(stream) {
                        progress.steps.tls = progress.end_step(at);
                    }
                }
                StreamEvent::Verdict(stream, verdict) => self.take_verdict(stream, verdict, now),
                StreamEvent::Void(stream) => self.void_check(stream, now),
                StreamEvent::OutOfMemory(stream) => {
                    let vni = self.data.streams.get_mut(stream).map(|it| it.flow.vni);
                    self.data.full_at.extend(vni.map(|vni| (vni, now)));
                }
                StreamEvent::Idle(stream) => self.data.streams.keep(stream),
                StreamEvent::Closed(stream) => {
                    self.void_check(stream, now);
                    if let Some(flow) = self.data.streams.remove(stream)
                        && let Some(tenant) = self.tenants.get(&flow.vni)
                    {
                        Sender::new(tenant, &self.routes, wire).untrack_flow(&flow);
                    }
                }
            }
        }
    }

    /// The check that is in flight on the stream.
    pub(super) fn check_on(
        &mut self,
        stream: StreamId,
    ) -> Option<(&mut ProbeSession, &mut Progress)> {
        match &mut self.data.streams.get_mut(stream)?.state {
            StreamState::Checking(id, progress) => Some((&mut self.sessions[*id], progress)),
            _ => None,
        }
    }

    fn send_on_stream(&mut self, id: StreamId, bytes: &[u8], now: Time, wire: &mut impl Wire) {
        let stream = self.data.streams.get_mut(id);
        let Some(stream) = stream.filter(|it| !matches!(it.state, StreamState::Discarded)) else {
            return;
        };
        let Some(tenant) = self.tenants.get(&stream.flow.vni) else {
            return;
        };
        let mut sender = Sender::new(tenant, &self.routes, wire);
        if let StreamState::Checking(_, progress) = &mut stream.state {
            progress.step_began.get_or_insert(now);
        }
        if let Ok(tcp) = TcpSlice::from_slice(bytes) {
            let length = tcp.payload().len() as u32 + u32::from(tcp.fin());
            stream.next_sequence = tcp.sequence_number().wrapping_add(length);
        }
        if sender.payload(&stream.flow, bytes, &mut self.data.frame) {
            self.streams_sent.push(id);
        } else {
            self.blame_this_host(id);
        }
    }

    /// Resets the tenant's connections, since their backends' answers to a FIN would not be heard.
    pub(super) fn discard_streams(&mut self, vni: Vni, wire: &mut impl Wire) {
        let Some(tenant) = self.tenants.get(&vni) else {
            return;
        };
        let mut sender = Sender::new(tenant, &self.routes, wire);
        self.data.streams.discard(vni, |stream| {
            if stream.flow.protocol == Protocol::Tcp {
                sender.reset_flow(&stream.flow, stream.next_sequence);
                sender.untrack_flow(&stream.flow);
            }
        });
    }

    /// Resets the connections that have not closed since [`Prober::stop`].
    pub fn reset_streams(&mut self, wire: &mut impl Wire) {
        for vni in Vec::from_iter(self.tenants.keys().copied()) {
            self.discard_streams(vni, wire);
        }
    }

    /// A frame of the stream was lost here, so a timeout would say nothing about the backend.
    pub(super) fn blame_this_host(&mut self, stream: StreamId) {
        if let Some((session, _)) = self.check_on(stream) {
            session.activity = Activity::LocalFault;
        }
    }

    fn void_check(&mut self, stream: StreamId, now: Time) {
        let state = self.data.streams.get_mut(stream).map(|it| &it.state);
        if let Some(&StreamState::Checking(id, _)) = state {
            self.repeat(id, now);
        }
    }

    fn take_verdict(&mut self, stream: StreamId, verdict: StreamVerdict, now: Time) {
        let Some(Stream { state, .. }) = self.data.streams.get_mut(stream) else {
            return;
        };
        let StreamState::Checking(id, mut progress) = *state else {
            return;
        };
        *state = StreamState::Finishing(id);
        let session = &mut self.sessions[id];
        let timeout = session.check.timeout;
        let at = verdict.at.unwrap_or(session.sent_at + timeout);
        if verdict.at.is_none() {
            if session.activity == Activity::LocalFault || progress.delay > timeout / 4 {
                return self.repeat(id, now);
            } else if progress.rtt_us == 0 {
                return self.complete(id, Reason::Timeout, at, now);
            }
        } else if session.check.kind.data().is_some_and(|it| it.has_answer())
            && verdict.result.err().map(DataFailure::reason) != Some(Reason::Tls)
        {
            progress.steps.answer = progress.end_step(at);
        }

        let failure = verdict.result.err();
        if failure.is_some() {
            session.outcome.detail = None;
        }
        let reason = failure.map_or(Reason::Ok, DataFailure::reason);
        self.conclude(id, Some(reason), progress.rtt_us, at, now);
        let is_up = self.sessions[id].outcome.health.reason() == Reason::Ok;
        let findings = self.data.findings.entry(id).or_default();
        *findings = Findings {
            failure: failure.or(findings.failure.filter(|_| !is_up)),
            steps: progress.steps,
            certificate_expires: (verdict.certificate_expires).or(findings.certificate_expires),
        };
    }
}
