//! One stream's life: its checks, one at a time, and its end.

use std::time::Duration;

use evpulse_engine::stream::{
    Batch, CLOSE_TIMEOUT, MAX_FRAMES_PER_CHECK, Opening, StreamEvent, StreamId, StreamVerdict,
};
use evpulse_engine::{DataFailure, Malformed, Step, Time, Vni};

use crate::conversation::{Conversation, Next, Verdict};
use crate::memory::AnswerMemory;
use crate::tcp::Stack;
use crate::transport::Transport;

/// A connection is not kept beyond this age, so that a check notices a backend which accepts no new
/// ones, or whose certificate has changed or expired.
const MAX_AGE: Duration = Duration::from_secs(300);
/// A check takes this many frames, and one more for each so many bytes. An answer may come byte by
/// byte, but only a short one.
const FREE_FRAMES: u32 = 256;
const BYTES_PER_FURTHER_FRAME: u32 = 512;

/// What a connection works with, beside its own state.
pub struct Context<'a> {
    pub stack: &'a mut Stack,
    pub events: &'a mut Batch<StreamEvent>,
    pub now: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The prober awaits a verdict. The connection has passed a check before if it `is_reused`.
    Checking {
        is_reused: bool,
    },
    /// It is reset at this time. Before that it may be kept, unless it has been released.
    Finishing {
        until: Time,
        is_released: bool,
    },
    Idle,
    /// Its FIN or its RST is the last that it sends, and no answer to that is awaited.
    Ending(Next),
}

pub struct Connection {
    id: StreamId,
    pub vni: Vni,
    transport: Transport,
    conversation: Conversation,
    phase: Phase,
    opened: Time,
    /// Received since the check began.
    frames: u32,
    bytes: u32,
    /// When the first thing happened that this connection has yet to react to.
    unanswered_since: Option<Time>,
    held_bytes: usize,
}

fn sender(id: StreamId, events: &mut Batch<StreamEvent>) -> impl FnMut(&[u8]) {
    move |bytes| events.push_with(StreamEvent::Send(id), bytes)
}

impl Connection {
    pub fn open(
        id: StreamId,
        (opening, syn_ack): (&Opening, &[u8]),
        mut conversation: Conversation,
        context: &mut Context<'_>,
    ) -> Self {
        let (stack, send) = (&mut *context.stack, sender(id, context.events));
        Self {
            id,
            vni: opening.vni,
            transport: Transport::open(
                stack,
                (opening, syn_ack),
                &mut conversation,
                context.now,
                send,
            ),
            conversation,
            phase: Phase::Checking { is_reused: false },
            opened: opening.at,
            frames: 0,
            bytes: 0,
            unanswered_since: Some(opening.at),
            held_bytes: 0,
        }
    }

    /// Takes a segment or a datagram that arrived `at` this time.
    pub fn receive(
        &mut self,
        (bytes, at): (&[u8], Time),
        memory: &mut AnswerMemory,
        context: &mut Context<'_>,
    ) {
        if matches!(self.phase, Phase::Ending(_)) {
            return;
        }
        self.unanswered_since.get_or_insert(at);
        (self.frames, self.bytes) = (self.frames + 1, self.bytes + bytes.len() as u32);
        let allowed = FREE_FRAMES + self.bytes / BYTES_PER_FURTHER_FRAME;
        if self.frames > allowed.min(MAX_FRAMES_PER_CHECK) {
            let failure = DataFailure::Malformed(Malformed::TooManySegments);
            self.report(Err(failure), Some(at), context);
            self.phase = Phase::Ending(Next::Reset);
            return;
        }
        let was_handshaking = self.conversation.is_handshaking();
        let (stack, send) = (&mut *context.stack, sender(self.id, context.events));
        (self.transport).receive(stack, bytes, &mut self.conversation, context.now, send);
        if was_handshaking && !self.conversation.is_handshaking() {
            context
                .events
                .push(StreamEvent::HandshakeEnded(self.id, at));
        }
        if let Some(verdict) = self.conversation.take_verdict() {
            self.report(verdict, Some(at), context);
        }
        let before = std::mem::replace(&mut self.held_bytes, self.conversation.held_bytes());
        if !memory.change(self.vni, before, self.held_bytes) {
            context.events.push(StreamEvent::OutOfMemory(self.id));
            self.phase = Phase::Ending(Next::Reset);
        }
    }

    pub fn ask_again(&mut self, at: Time, context: &mut Context<'_>) {
        // The backend may have closed it while the command was on its way.
        if self.phase != Phase::Idle || self.conversation.next() != Next::Keep {
            return context.events.push(StreamEvent::Void(self.id));
        }
        self.conversation.ask_again();
        self.phase = Phase::Checking { is_reused: true };
        (self.frames, self.bytes, self.unanswered_since) = (0, 0, Some(at));
    }

    /// The backend is slow or hung, so its answer to the FIN is not awaited either. If it sends
    /// anything later, the prober resets it.
    pub fn time_out(&mut self, context: &mut Context<'_>) {
        if let Phase::Checking { .. } = self.phase {
            self.report_own_time(context);
            let failure = self.conversation.time_out();
            self.report(Err(failure), None, context);
            self.phase = Phase::Ending(Next::Close);
        }
    }

    /// A request that has been sent is answered first, so that the backend sees no client give up.
    pub fn release(&mut self, now: Time) {
        let until = match self.phase {
            Phase::Checking { .. } | Phase::Idle => now + CLOSE_TIMEOUT,
            Phase::Finishing { until, .. } => until,
            Phase::Ending(_) => return,
        };
        let is_released = true;
        self.phase = Phase::Finishing { until, is_released };
    }

    /// Passes on the verdict, if the prober awaits one.
    fn report(&mut self, result: Verdict, at: Option<Time>, context: &mut Context<'_>) {
        let Phase::Checking { is_reused } = self.phase else {
            return;
        };
        context.events.push(match result {
            // A server may close an idle connection at any time (RFC 9112 9.5).
            Err(DataFailure::Closed(Step::Answer) | DataFailure::Reset(Step::Answer))
                if is_reused =>
            {
                StreamEvent::Void(self.id)
            }
            _ => {
                let verdict = StreamVerdict {
                    result,
                    at,
                    certificate_expires: self.conversation.certificate_expires(),
                };
                StreamEvent::Verdict(self.id, verdict)
            }
        });
        self.phase = Phase::Finishing {
            until: context.now + CLOSE_TIMEOUT,
            is_released: false,
        };
    }

    /// Sends what is due; false if the connection has ended.
    pub fn transmit(&mut self, context: &mut Context<'_>) -> bool {
        let next = self.advance_phase(context);
        let (stack, send) = (&mut *context.stack, sender(self.id, context.events));
        let output = (self.conversation.output(), next);
        let has_ended = self.transport.transmit(stack, output, context.now, send);
        self.report_own_time(context);
        !(has_ended || matches!(self.phase, Phase::Ending(_)))
    }

    fn report_own_time(&mut self, context: &mut Context<'_>) {
        if let Some(since) = self.unanswered_since.take()
            && let Phase::Checking { .. } = self.phase
        {
            context.events.push(StreamEvent::Handled(self.id, since));
        }
    }

    /// Says what the transport is to do.
    fn advance_phase(&mut self, context: &mut Context<'_>) -> Next {
        if let Some(verdict) = self.conversation.take_verdict() {
            self.report(verdict, Some(context.now), context);
        }
        let is_old = context.now.since(self.opened) >= MAX_AGE;
        match (self.phase, self.conversation.next()) {
            // A FIN that waits behind other bytes would never leave.
            (Phase::Ending(_), _) if self.transport.has_unacknowledged_bytes() => {
                return Next::Reset;
            }
            (Phase::Ending(next), _) => return next,
            (Phase::Finishing { until, .. }, _) if until <= context.now => return Next::Reset,
            (Phase::Finishing { is_released, .. }, Next::Keep) => match is_released || is_old {
                true => self.conversation.close(),
                false => {
                    self.phase = Phase::Idle;
                    context.events.push(StreamEvent::Idle(self.id));
                }
            },
            (Phase::Idle, Next::Close | Next::Reset) => self.release(context.now),
            _ => {}
        }
        self.conversation.next()
    }

    pub fn next_timer(&self, context: &mut Context<'_>) -> Option<Time> {
        let end = match self.phase {
            Phase::Finishing { until, .. } => Some(until),
            Phase::Checking { .. } | Phase::Idle | Phase::Ending(_) => None,
        };
        let transport = self.transport.next_timer(context.stack, context.now);
        transport.into_iter().chain(end).min()
    }

    /// Gives back the memory that it was counted for, and its socket.
    pub fn end(self, memory: &mut AnswerMemory, stack: &mut Stack) {
        self.transport.recycle(stack);
        memory.change(self.vni, self.held_bytes, 0);
    }
}
