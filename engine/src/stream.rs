//! What the prober and the check thread tell each other about checks that carry data.
//!
//! A stream is one TCP connection, or one exchange of datagrams. The prober opens it, and owns its
//! addresses, its way through the fabric and the check's deadline. The check thread owns what is said.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::message::SessionId;
use crate::{DataCheck, DataFailure, Time, Vni};

/// It is used again only after [`StreamEvent::Closed`].
pub type StreamId = u32;

/// The most data in one TCP segment, either way. It fits the least MTU of IPv6.
pub const MAX_SEGMENT_SIZE: u16 = 1220;
/// From the backend, for one check. The filter allows as many, so that no answer within the limits
/// uses up what the tenant's other checks need.
pub const MAX_FRAMES_PER_CHECK: u32 = 2048;
/// After a connection's last verdict, the rest of the answer and the close may take this long. Then it is reset.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Connections that are kept for reuse or are closing count too.
pub const MAX_STREAMS_PER_TENANT: usize = 8192;
pub const MAX_STREAMS: usize = 32_768;

#[derive(Clone, Debug)]
pub enum StreamCommand {
    /// Over TCP, its bytes are the SYN-ACK.
    Open(StreamId, Box<Opening>),
    /// Its bytes are a TCP segment or a datagram's data, which arrived at this time.
    Receive(StreamId, Time),
    /// Starts a check, at this time, on a stream that is [idle](StreamEvent::Idle).
    AskAgain(StreamId, Time),
    /// The check's time is up. All that came before its deadline has been passed on.
    TimeOut(StreamId),
    /// No verdict is wanted. The stream ends as soon as it can do so politely.
    Release(StreamId),
    /// The stream ends at once, and sends nothing more.
    Discard(StreamId),
    /// The session has gone, so its TLS session will not be resumed.
    Forget(SessionId),
}

#[derive(Clone, Debug)]
pub struct Opening {
    pub session: SessionId,
    pub vni: Vni,
    pub check: Arc<DataCheck>,
    pub source: SocketAddr,
    pub backend: SocketAddr,
    /// Nobody can guess it. Over TCP, it was the SYN's sequence number.
    pub token: u32,
    pub timeout: Duration,
    pub at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEvent {
    /// Its bytes are a datagram's data, or a TCP segment that lacks its ports and checksum.
    Send(StreamId),
    /// What has waited on this host since this time is dealt with now.
    Handled(StreamId, Time),
    /// What arrived at this time ended the TLS handshake.
    HandshakeEnded(StreamId, Time),
    Verdict(StreamId, StreamVerdict),
    /// The check will have no verdict, for a cause that says nothing about the backend.
    Void(StreamId),
    /// Its answer is long, and others have taken all the memory for those. It is about to be closed.
    OutOfMemory(StreamId),
    /// The connection is kept for the session's next check.
    Idle(StreamId),
    Closed(StreamId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamVerdict {
    pub result: Result<(), DataFailure>,
    /// When the frame that decided it arrived; `None` if the check's time ran out.
    pub at: Option<Time>,
    /// As in [`crate::Findings`].
    pub certificate_expires: Option<i64>,
}

/// Items that each may have some bytes, in two allocations for all of them.
#[derive(Clone, Debug)]
pub struct Batch<T> {
    items: Vec<(T, Range<u32>)>,
    bytes: Vec<u8>,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            bytes: Vec::new(),
        }
    }
}

impl<T> Batch<T> {
    pub fn push(&mut self, item: T) {
        self.push_with(item, &[]);
    }

    pub fn push_with(&mut self, item: T, bytes: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        self.items
            .push((item, start as u32..self.bytes.len() as u32));
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.bytes.clear();
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&T, &[u8])> {
        (self.items.iter())
            .map(|(item, range)| (item, &self.bytes[range.start as usize..range.end as usize]))
    }
}

/// What the check thread hands back at one time.
#[derive(Clone, Debug, Default)]
pub struct StreamEvents {
    pub events: Batch<StreamEvent>,
    /// How many commands it has carried out since its last.
    pub commands_done: usize,
    /// The time that those took, by tenant. A tenant may be listed several times.
    pub work: Vec<(Vni, Duration)>,
}

impl StreamEvents {
    /// This many waiting commands hold up the start of further checks.
    pub const BACKLOG: usize = 256;

    /// If not, they can wait until the probe thread wakes for something else.
    pub fn are_urgent(&self) -> bool {
        (self.events.iter()).any(|(event, _)| !matches!(event, StreamEvent::Closed(_)))
    }
}
