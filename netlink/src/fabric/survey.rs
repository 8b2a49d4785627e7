//! Reads the topology again after it has changed, one reading for any number of changes.

use std::future::pending;
use std::time::Duration;

use tokio::time::Instant;

use super::RETRY;
use crate::Result;
use crate::topology::Topology;
use crate::worker::{Job, Worker};

/// The rest after a reading is as long as the reading took, within these bounds.
const MIN_REST: Duration = Duration::from_millis(5);
const MAX_REST: Duration = Duration::from_millis(250);

pub(super) struct Survey {
    worker: Worker,
    running: Option<(Job<Topology>, Instant)>,
    not_before: Instant,
    /// Each change gets the next number. A reading covers those up to its start.
    requested: u64,
    started: u64,
    finished: u64,
}

impl Survey {
    pub async fn first() -> Result<(Self, Topology)> {
        let worker = Worker::spawn("netlink-links")?;
        let topology = worker.run(Topology::read).await?;
        let survey = Self {
            worker,
            running: None,
            not_before: Instant::now(),
            requested: 0,
            started: 0,
            finished: 0,
        };
        Ok((survey, topology))
    }

    pub fn request(&mut self) {
        self.requested += 1;
    }

    /// A ticket for every change so far.
    pub fn ticket(&self) -> u64 {
        self.requested
    }

    pub fn covers(&self, ticket: u64) -> bool {
        self.finished >= ticket
    }

    /// The next topology; never, unless one was requested. Cancel-safe.
    pub async fn next(&mut self) -> Topology {
        loop {
            let Some((job, since)) = &mut self.running else {
                if self.covers(self.requested) {
                    return pending().await;
                }
                tokio::time::sleep_until(self.not_before).await;
                self.started = self.requested;
                self.running = Some((self.worker.run(Topology::read), Instant::now()));
                continue;
            };
            let result = job.await;
            let rest = since.elapsed().clamp(MIN_REST, MAX_REST);
            self.running = None;
            match result {
                Ok(topology) => {
                    (self.finished, self.not_before) = (self.started, Instant::now() + rest);
                    return topology;
                }
                Err(error) => {
                    tracing::warn!(%error, "trying again");
                    self.not_before = Instant::now() + RETRY;
                }
            }
        }
    }
}
