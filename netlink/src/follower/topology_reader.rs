//! Reads the topology again after it has changed, one reading for any number of changes.

use std::future::pending;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::Result;
use crate::thread::{Job, NetlinkThread};
use crate::topology::Topology;

/// The wait after a reading that failed.
pub(super) const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The pause after a reading is as long as the reading took, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct TopologyReader {
    thread: NetlinkThread,
    running: Option<(Job<Topology>, Instant)>,
    not_before: Instant,
    /// Each change gets the next number. A reading includes those up to its start.
    requested: u64,
    started: u64,
    finished: u64,
}

impl TopologyReader {
    pub async fn first() -> Result<(Self, Topology)> {
        let thread = NetlinkThread::spawn("netlink-links")?;
        let topology = thread.run(Topology::read).await?;
        let reader = Self {
            thread,
            running: None,
            not_before: Instant::now(),
            requested: 0,
            started: 0,
            finished: 0,
        };
        Ok((reader, topology))
    }

    pub fn request(&mut self) {
        self.requested += 1;
    }

    /// The number of the latest change.
    pub fn last_change(&self) -> u64 {
        self.requested
    }

    pub fn has_read(&self, change: u64) -> bool {
        self.finished >= change
    }

    /// The next topology; never, unless one was requested. Cancel-safe.
    pub async fn next(&mut self) -> Topology {
        loop {
            let Some((job, since)) = &mut self.running else {
                if self.has_read(self.requested) {
                    return pending().await;
                }
                tokio::time::sleep_until(self.not_before).await;
                self.started = self.requested;
                self.running = Some((self.thread.run(Topology::read), Instant::now()));
                continue;
            };
            let result = job.await;
            let pause = since.elapsed().clamp(MIN_PAUSE, MAX_PAUSE);
            self.running = None;
            match result {
                Ok(topology) => {
                    (self.finished, self.not_before) = (self.started, Instant::now() + pause);
                    return topology;
                }
                Err(error) => {
                    tracing::warn!(%error, "the devices will be read again");
                    self.not_before = Instant::now() + RETRY_DELAY;
                }
            }
        }
    }
}
