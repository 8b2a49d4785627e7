//! The stream of `GET /v1/events`, for one reader.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use serde::Serialize;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::{Instant, sleep_until};

use super::answers::Read;
use super::bulk::rows;
use super::reading::Reading;
use crate::failure::Failure;
use crate::message::{Request, Subscription};
use crate::schema::{Event, EventBody};

const HEARTBEAT: Duration = Duration::from_secs(2);

/// One reader's place in the events. It moves only as fast as that reader takes them.
pub(super) struct Reader {
    reading: Reading,
    /// The snapshot that is to follow a notice of lost changes.
    snapshot: Option<Bytes>,
    changes: broadcast::Receiver<Arc<[Event]>>,
    sequence: u64,
    heartbeat: Instant,
}

impl Reader {
    /// A reader, and the line of the snapshot that it goes on from.
    pub async fn start(reading: Reading) -> Result<(Self, Bytes), Failure> {
        let _room = reading.answers.turn(Read::Events, &reading.clients).await?;
        let turn = reading.queue.turn().await?;
        let Subscription { snapshot, changes } = reading.daemon.ask(Request::Subscribe).await?;
        let sequence = snapshot.sequence;
        let line = turn.write(rows_of(&snapshot), || lines(&[snapshot]));
        let line = reading.answers.count(line.await?);
        let reader = Self {
            reading,
            snapshot: None,
            changes,
            sequence,
            heartbeat: Instant::now() + HEARTBEAT,
        };
        Ok((reader, line))
    }

    /// The next lines; `None` when the daemon stops.
    pub async fn next(&mut self) -> Option<Bytes> {
        if let Some(snapshot) = self.snapshot.take() {
            return Some(snapshot);
        }
        let received = tokio::select! {
            biased;
            () = sleep_until(self.heartbeat) => {
                let health = self.reading.daemon.ask(Request::Health).await;
                self.heartbeat = Instant::now() + HEARTBEAT;
                let healthy = health.is_ok_and(|health| health.healthy);
                let heartbeat = Event::now(self.sequence, EventBody::Heartbeat { healthy });
                return Some(lines(&[heartbeat]).into());
            }
            received = self.changes.recv() => received,
        };
        match received {
            Ok(events) => {
                self.sequence = events.last()?.sequence;
                let rows = events.iter().map(rows_of).sum();
                let text = self.reading.queue.write(rows, move || lines(&events));
                Some(self.reading.answers.count(text.await.ok()?))
            }
            Err(RecvError::Lagged(_)) => {
                let (reader, snapshot) = Self::start(self.reading.clone()).await.ok()?;
                let missed = reader.sequence - self.sequence;
                let notice = Event::now(self.sequence, EventBody::Lagged { missed });
                *self = reader;
                self.snapshot = Some(snapshot);
                Some(lines(&[notice]).into())
            }
            Err(RecvError::Closed) => None,
        }
    }
}

fn rows_of(event: &Event) -> usize {
    match &event.body {
        EventBody::Snapshot { status } => rows(status),
        EventBody::PoolDefined { pool } => 1 + pool.backends.len(),
        _ => 1,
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
