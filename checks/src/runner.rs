//! The check thread's state machine: all connections, and their timers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::message::SessionId;
use evpulse_engine::stream::{Opening, StreamCommand, StreamEvent, StreamEvents, StreamId};
use evpulse_engine::timetable::Timetable;
use evpulse_engine::{Time, TlsProfile, Vni};

use crate::connection::{Connection, Context};
use crate::conversation::{Conversations, Endpoints, Resumption};
use crate::memory::AnswerMemory;
use crate::tcp::Stack;

/// Timers are rounded up to this, so that many share a wake-up.
const TIMER_GRID: Duration = Duration::from_millis(5);
const PRUNE_EVERY: Duration = Duration::from_secs(5);

/// Give it each command of a batch with [`Runner::handle`], and then hand back what [`Runner::poll`]
/// gives. Poll at [`Runner::next_timer`] too.
#[derive(Default)]
pub struct Runner {
    conversations: Conversations,
    resumptions: BTreeMap<SessionId, Resumption>,
    stack: Stack,
    /// By [`StreamId`].
    connections: Vec<Option<Box<Connection>>>,
    /// A connection that has been given a command is due at once.
    timers: Timetable<StreamId>,
    memory: AnswerMemory,
    done: StreamEvents,
    /// The tenant of the last command, and when that began.
    working_for: Option<(Vni, Time)>,
    prune_at: Time,
}

impl Runner {
    /// Sets the `[tls.NAME]` sections, for the connections that are opened from now on.
    pub fn set_profiles(&mut self, profiles: BTreeMap<String, Arc<TlsProfile>>) {
        self.conversations.set_profiles(profiles);
    }

    /// The time from `now` to the next call counts as work for the command's tenant.
    pub fn handle(&mut self, command: &StreamCommand, bytes: &[u8], now: Time) {
        self.end_work(now);
        self.done.commands_done += 1;
        match *command {
            StreamCommand::Open(id, ref opening) => self.open(id, (opening, bytes), now),
            StreamCommand::Receive(id, at) => self.change(id, now, |it, memory, context| {
                it.receive((bytes, at), memory, context);
            }),
            StreamCommand::AskAgain(id, at) => {
                self.change(id, now, |it, _, context| it.ask_again(at, context));
            }
            StreamCommand::TimeOut(id) => {
                self.change(id, now, |it, _, context| it.time_out(context))
            }
            StreamCommand::Release(id) => self.change(id, now, |it, _, _| it.release(now)),
            StreamCommand::Discard(id) => self.remove(id),
            StreamCommand::Forget(session) => drop(self.resumptions.remove(&session)),
        }
    }

    fn end_work(&mut self, now: Time) {
        let Some((vni, since)) = self.working_for.take() else {
            return;
        };
        match self.done.work.last_mut() {
            Some((last, work)) if *last == vni => *work += now.since(since),
            _ => self.done.work.push((vni, now.since(since))),
        }
    }

    /// Sends what is due, and gives all that has happened since the last call, if anything has.
    pub fn poll(&mut self, now: Time) -> Option<StreamEvents> {
        self.end_work(now);
        while let Some((id, _)) = self.timers.pop(now) {
            let Some(connection) = &mut self.connections[id as usize] else {
                continue;
            };
            let mut context = Context {
                stack: &mut self.stack,
                events: &mut self.done.events,
                now,
            };
            if !connection.transmit(&mut context) {
                self.remove(id);
            } else if let Some(due) = connection.next_timer(&mut context) {
                let due = due.max(now + Duration::from_nanos(1));
                self.timers.set(id, due.rounded_up(TIMER_GRID));
            }
        }
        if self.prune_at <= now {
            self.prune_at = now + PRUNE_EVERY;
            self.conversations.prune();
        }
        let has_news = self.done.commands_done > 0 || !self.done.events.is_empty();
        has_news.then(|| std::mem::take(&mut self.done))
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.earliest()
    }

    fn open(&mut self, id: StreamId, (opening, syn_ack): (&Opening, &[u8]), now: Time) {
        self.working_for = Some((opening.vni, now));
        let mut unused = Resumption::default();
        let resumption = match opening.check.tls {
            Some(_) => self.resumptions.entry(opening.session).or_default(),
            None => &mut unused,
        };
        let endpoints = Endpoints {
            source: opening.source,
            backend: opening.backend,
        };
        let started =
            (self.conversations).start(&opening.check, endpoints, opening.token, resumption);
        // The backend will send its SYN-ACK again, and the prober then resets it.
        let Ok(conversation) = started else {
            return self.done.events.push(StreamEvent::Closed(id));
        };
        let mut context = Context {
            stack: &mut self.stack,
            events: &mut self.done.events,
            now,
        };
        let connection = Connection::open(id, (opening, syn_ack), conversation, &mut context);
        if self.connections.len() <= id as usize {
            self.connections.resize_with(id as usize + 1, || None);
        }
        self.connections[id as usize] = Some(Box::new(connection));
        self.timers.set(id, Time::ZERO);
    }

    /// Has no effect if the connection has ended, which the prober may not know yet.
    fn change(
        &mut self,
        id: StreamId,
        now: Time,
        change: impl FnOnce(&mut Connection, &mut AnswerMemory, &mut Context<'_>),
    ) {
        if let Some(Some(connection)) = self.connections.get_mut(id as usize) {
            let mut context = Context {
                stack: &mut self.stack,
                events: &mut self.done.events,
                now,
            };
            self.working_for = Some((connection.vni, now));
            change(connection, &mut self.memory, &mut context);
            self.timers.set(id, Time::ZERO);
        }
    }

    fn remove(&mut self, id: StreamId) {
        if let Some(connection) = self.connections.get_mut(id as usize).and_then(Option::take) {
            connection.end(&mut self.memory, &mut self.stack);
            self.timers.cancel(id);
            self.done.events.push(StreamEvent::Closed(id));
        }
    }
}
