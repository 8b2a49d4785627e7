//! The stream of `GET /v1/events`, for one reader.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::{Instant, sleep_until};

use super::bulk::{Queue, rows};
use crate::failure::Failure;
use crate::message::{Daemon, Request, Subscription};
use crate::schema::{Event, EventBody};

const HEARTBEAT: Duration = Duration::from_secs(2);

/// One reader's place in the events. It moves only as fast as that reader takes them.
pub(super) struct Reader {
    daemon: Daemon,
    queue: Queue,
    changes: broadcast::Receiver<Arc<[Event]>>,
    sequence: u64,
    heartbeat: Instant,
}

impl Reader {
    /// A reader, and the line of the snapshot that it goes on from.
    pub async fn start(daemon: Daemon, queue: Queue) -> Result<(Self, Vec<u8>), Failure> {
        let turn = queue.turn().await?;
        let Subscription { snapshot, changes } = daemon.ask(Request::Subscribe).await?;
        let sequence = snapshot.sequence;
        let rows = match &snapshot.body {
            EventBody::Snapshot { status } => rows(status),
            _ => 0,
        };
        let line = turn.write(rows, || lines(&[snapshot])).await?;
        let reader = Self {
            daemon,
            queue,
            changes,
            sequence,
            heartbeat: Instant::now() + HEARTBEAT,
        };
        Ok((reader, line))
    }

    /// The next lines; `None` when the daemon stops.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let received = tokio::select! {
            biased;
            () = sleep_until(self.heartbeat) => {
                let health = self.daemon.ask(Request::Health).await;
                self.heartbeat = Instant::now() + HEARTBEAT;
                let healthy = health.is_ok_and(|health| health.healthy);
                return Some(lines(&[Event::now(self.sequence, EventBody::Heartbeat { healthy })]));
            }
            received = self.changes.recv() => received,
        };
        match received {
            Ok(events) => {
                self.sequence = events.last()?.sequence;
                Some(lines(&events))
            }
            Err(RecvError::Lagged(_)) => {
                let start = Self::start(self.daemon.clone(), self.queue.clone());
                let (reader, mut snapshot) = start.await.ok()?;
                let missed = reader.sequence - self.sequence;
                let notice = Event::now(self.sequence, EventBody::Lagged { missed });
                *self = reader;
                snapshot.splice(..0, lines(&[notice]));
                Some(snapshot)
            }
            Err(RecvError::Closed) => None,
        }
    }
}

/// One line of JSON for each value.
pub(super) fn lines(values: &[impl Serialize]) -> Vec<u8> {
    let mut text = Vec::new();
    for value in values {
        serde_json::to_writer(&mut text, value).expect("every key is text");
        text.push(b'\n');
    }
    text
}
