//! Answers that grow with the number of backends. They are made one at a time, so that control has
//! at most one ahead of a health check, and the large ones are written out at a low priority.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::failure::{Cause, Failure};
use crate::message::REQUEST_TIMEOUT;
use crate::priority;
use crate::schema::Status;

/// Up to this many rows take less time than a thread of low priority may wait for a core.
const SMALL: usize = 2000;

#[derive(Clone, Default)]
pub(super) struct Queue(Arc<Mutex<()>>);

impl Queue {
    pub async fn turn(&self) -> Result<Turn, Failure> {
        self.turn_within(REQUEST_TIMEOUT).await
    }

    /// As [`Turn::write`], but a small answer waits for no turn.
    pub async fn write<T: Send + 'static>(
        &self,
        rows: usize,
        write: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        if rows <= SMALL {
            return Ok(write());
        }
        self.turn().await?.run(write).await
    }

    pub async fn turn_within(&self, timeout: Duration) -> Result<Turn, Failure> {
        let turn = tokio::time::timeout(timeout, self.0.clone().lock_owned()).await;
        turn.map(Turn).map_err(|_| busy())
    }
}

pub(super) fn busy() -> Failure {
    let message = "the daemon is busy with other large requests; try again";
    Failure::new(Cause::Unavailable, message)
}

/// It ends before the answer is sent, so a slow client holds up no other.
pub(super) struct Turn(OwnedMutexGuard<()>);

impl Turn {
    pub async fn write<T: Send + 'static>(
        self,
        rows: usize,
        write: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        if rows <= SMALL {
            return Ok(write());
        }
        self.run(write).await
    }

    /// Does `work` on a thread of low priority.
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        // The work goes on if the client leaves, and so must the turn.
        let done = tokio::task::spawn_blocking(move || {
            let _turn = self.0;
            let _ = rustix::thread::set_name(c"answers");
            priority::lower();
            work()
        });
        done.await.map_err(|_| Failure::stopping())
    }
}

pub(super) fn rows(status: &Status) -> usize {
    let pools = status.pools.iter().map(|pool| 1 + pool.backends.len());
    status.tenants.len() + pools.sum::<usize>()
}
