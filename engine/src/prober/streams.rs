//! The prober's table of streams, and the commands that wait for the check thread.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::origin::ReplyOrigin;
use super::sessions::ProbeSession;
use super::wire::Flow;
use crate::message::SessionId;
use crate::stream::{
    Batch, MAX_STREAMS, MAX_STREAMS_PER_TENANT, Opening, StreamCommand, StreamEvents, StreamId,
};
use crate::tables::Arena;
use crate::{Map, Protocol, StepTimes, Time, Vni};

/// Beyond this many waiting commands, the check thread has stalled and frames for it are dropped.
const MAX_BACKLOG: usize = 16_384;

pub struct Stream {
    pub flow: Flow,
    pub origin: ReplyOrigin,
    pub state: StreamState,
    /// Over TCP, the sequence number that an RST would need.
    pub next_sequence: u32,
}

pub enum StreamState {
    /// The session's check is in flight on it.
    Checking(SessionId, Progress),
    /// The check has its verdict. The rest of the answer is read, or the connection is closing.
    Finishing(SessionId),
    Idle(SessionId),
    /// It is closing, and belongs to no session.
    Released,
    /// Its tenant's source has gone, so nothing of it may be sent.
    Discarded,
}

/// The times of a check that is in flight on a stream.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// To the first frame from the backend; zero until that has come.
    pub rtt_us: u32,
    pub steps: StepTimes,
    /// When this host sent the first bytes of the step that is under way.
    pub step_began: Option<Time>,
    /// How much longer it has taken to answer the backend than a host with CPU to spare would.
    pub delay: Duration,
}

type Key = (Vni, IpAddr, u16, u16, Protocol);

fn key(flow: &Flow) -> Key {
    let backend = flow.ends.to();
    (
        flow.vni,
        backend,
        flow.to_port,
        flow.from_port,
        flow.protocol,
    )
}

/// Those of the `released` streams that lead to the session's backend.
fn closing(
    released: &BTreeSet<(Vni, IpAddr, StreamId)>,
    session: &ProbeSession,
) -> impl Iterator<Item = StreamId> {
    let [first, last] = [0, StreamId::MAX].map(|id| (session.vni, session.ip, id));
    released.range(first..=last).map(|&(.., id)| id)
}

#[derive(Default)]
pub struct Streams {
    by_id: Arena<StreamId, Stream>,
    by_key: Map<Key, StreamId>,
    by_session: Map<SessionId, StreamId>,
    /// Those that are closing, by their backend.
    released: BTreeSet<(Vni, IpAddr, StreamId)>,
    tenant_counts: Map<Vni, usize>,
    idle: usize,
    commands: Batch<StreamCommand>,
    /// Commands that were taken, and are not known to be done.
    handed_over: usize,
}

impl Streams {
    pub fn is_empty(&self) -> bool {
        self.by_id.len() == 0
    }

    /// Those on which frames are expected.
    pub fn active(&self) -> usize {
        self.by_id.len() - self.idle
    }

    pub fn get_mut(&mut self, id: StreamId) -> Option<&mut Stream> {
        self.by_id.get_mut(id)
    }

    pub fn find(
        &self,
        vni: Vni,
        backend: SocketAddr,
        own_port: u16,
        protocol: Protocol,
    ) -> Option<StreamId> {
        let key = (vni, backend.ip(), backend.port(), own_port, protocol);
        self.by_key.get(&key).copied()
    }

    /// The stream on which the session's check is in flight.
    pub fn checking(&self, session: SessionId) -> Option<StreamId> {
        let id = self.by_session.get(&session).copied();
        id.filter(|&id| matches!(self.by_id[id].state, StreamState::Checking(..)))
    }

    /// Whether the tenant's streams, and the host's, are below this many quarters of their limits.
    fn are_below(&self, vni: Vni, quarters: usize) -> bool {
        let count = self.tenant_counts.get(&vni).copied().unwrap_or(0);
        count < MAX_STREAMS_PER_TENANT / 4 * quarters
            && self.by_id.len() < MAX_STREAMS / 4 * quarters
    }

    pub fn has_room(&self, vni: Vni) -> bool {
        self.are_below(vni, 4)
    }

    /// `bytes` are those of [`StreamCommand::Open`].
    pub fn open(&mut self, stream: Stream, opening: Opening, bytes: &[u8]) {
        let key = key(&stream.flow);
        let id = self.by_id.insert(stream);
        self.by_key.insert(key, id);
        self.by_session.insert(opening.session, id);
        *self.tenant_counts.entry(opening.vni).or_default() += 1;
        self.commands
            .push_with(StreamCommand::Open(id, opening.into()), bytes);
    }

    fn set_state(&mut self, id: StreamId, state: StreamState) {
        let is_idle = |state: &StreamState| usize::from(matches!(state, StreamState::Idle(_)));
        self.idle += is_idle(&state);
        self.idle -= is_idle(&std::mem::replace(&mut self.by_id[id].state, state));
    }

    /// Starts the session's check on the connection that it has kept, which uses the uplink `hop`
    /// from now on. Without one, it lets go of any that is still finishing.
    pub fn ask_again(&mut self, session: SessionId, hop: u8, now: Time) -> bool {
        let id = self.by_session.get(&session).copied();
        let Some(id) = id.filter(|&id| matches!(self.by_id[id].state, StreamState::Idle(_))) else {
            self.release(session);
            return false;
        };
        self.by_id[id].flow.hop = hop;
        self.set_state(id, StreamState::Checking(session, Progress::default()));
        self.commands.push(StreamCommand::AskAgain(id, now));
        true
    }

    /// Keeps a connection for reuse, unless that would leave too few for the checks that have none.
    pub fn keep(&mut self, id: StreamId) {
        let Stream { flow, state, .. } = &self.by_id[id];
        match *state {
            StreamState::Finishing(session) if self.are_below(flow.vni, 3) => {
                self.set_state(id, StreamState::Idle(session));
            }
            StreamState::Finishing(session) => self.release(session),
            _ => {}
        }
    }

    /// Has the session's stream closed, if it has one.
    pub fn release(&mut self, session: SessionId) {
        if let Some(id) = self.by_session.remove(&session) {
            self.set_state(id, StreamState::Released);
            self.commands.push(StreamCommand::Release(id));
            let flow = &self.by_id[id].flow;
            self.released.insert((flow.vni, flow.ends.to(), id));
        }
    }

    /// Sends what is left of the backend's closing connections to where `session` finds it, since
    /// they may have been released because it moved.
    pub fn follow(&mut self, session: &ProbeSession) {
        for id in closing(&self.released, session) {
            let Stream { flow, origin, .. } = &mut self.by_id[id];
            if flow.to_mac == session.mac {
                let vtep = flow.peer.and_then(|peer| {
                    (Some(peer.vtep()).filter(|it| session.path.vteps.contains(it)))
                        .or(session.vtep())
                });
                flow.peer = vtep.map(|vtep| session.peer(vtep));
                *origin = ReplyOrigin::of(session);
            }
        }
    }

    /// Gives the session's stream, and its backend's closing ones, the MAC that it has now.
    pub fn readdress(&mut self, id: SessionId, session: &ProbeSession) {
        let own = self.by_session.get(&id).copied();
        for id in closing(&self.released, session).chain(own) {
            self.by_id[id].flow.to_mac = session.mac;
        }
    }

    /// The sessions that have a stream, in order.
    pub fn sessions(&self) -> Vec<SessionId> {
        let mut sessions = Vec::from_iter(self.by_session.keys().copied());
        sessions.sort_unstable();
        sessions
    }

    /// Ends the tenant's streams, which must all have been released, and calls `reset` for each.
    pub fn discard(&mut self, vni: Vni, mut reset: impl FnMut(&Stream)) {
        for (_, id) in self.by_key.extract_if(|key, _| key.0 == vni) {
            reset(&self.by_id[id]);
            self.by_id[id].state = StreamState::Discarded;
            self.commands.push(StreamCommand::Discard(id));
        }
    }

    /// The check thread has forgotten the stream. Gives its flow, unless it was discarded.
    pub fn remove(&mut self, id: StreamId) -> Option<Flow> {
        if let StreamState::Checking(session, _)
        | StreamState::Finishing(session)
        | StreamState::Idle(session) = self.by_id[id].state
        {
            self.by_session.remove(&session);
            self.set_state(id, StreamState::Released);
        }
        let Stream { flow, state, .. } = self.by_id.remove(id);
        self.released.remove(&(flow.vni, flow.ends.to(), id));
        match self.tenant_counts.get_mut(&flow.vni) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.tenant_counts.remove(&flow.vni)),
        }
        if matches!(state, StreamState::Discarded) {
            return None;
        }
        self.by_key.remove(&key(&flow));
        Some(flow)
    }

    pub fn command(&mut self, command: StreamCommand) {
        self.commands.push(command);
    }

    /// Passes on what arrived `at` this time; false if it is dropped.
    pub fn forward(&mut self, id: StreamId, bytes: &[u8], at: Time) -> bool {
        let has_room = self.backlog() < MAX_BACKLOG;
        if has_room {
            self.commands
                .push_with(StreamCommand::Receive(id, at), bytes);
        }
        has_room
    }

    fn backlog(&self) -> usize {
        self.handed_over + self.commands.len()
    }

    /// Whether the check thread has so much to do that further checks should wait.
    pub fn is_behind(&self) -> bool {
        self.handed_over >= StreamEvents::BACKLOG
    }

    pub fn take_commands(&mut self) -> Option<Batch<StreamCommand>> {
        self.handed_over = self.backlog();
        (!self.commands.is_empty()).then(|| std::mem::take(&mut self.commands))
    }

    pub fn commands_done(&mut self, count: usize) {
        self.handed_over -= count;
    }
}
