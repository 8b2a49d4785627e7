//! A listener's answers to reads: the memory that they take until they are sent, and their sharing.
//!
//! Requests that are alike and wait together get one answer, so a crowd of scrapers costs control, and
//! whoever waits behind them, no more than one does.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};

use super::bulk::{Queue, Turn, busy};
use super::clients::{Clients, ROOM_POLL};
use crate::failure::{Cause, Failure};
use crate::message::{EDIT_TIMEOUT, REQUEST_TIMEOUT};

/// While unsent answers take this much, no further one is made.
const UNSENT_BYTES: usize = 32 << 20;

/// Each kind has a queue of its own, so a crowd at one route leaves the others their turn, and a health
/// check has only a few requests ahead of it in control.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Read {
    /// They have the same small size in every config, and wait for no room.
    HostMetrics,
    DetailedMetrics,
    Status,
    Explanations,
    Fleet,
    Objects,
    Events,
}

/// A failure of a read has no details.
type Made = Result<Bytes, (Cause, String)>;

#[derive(Default)]
struct Waiting {
    queues: HashMap<Read, Queue>,
    /// The answers that have not been begun, by what they depend on.
    answers: HashMap<String, WeakShared<BoxFuture<'static, Made>>>,
}

#[derive(Clone, Default)]
pub(super) struct Answers {
    waiting: Arc<Mutex<Waiting>>,
    unsent_bytes: Arc<AtomicUsize>,
}

impl Answers {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The result of `make`, or of that of another request with the same `key`. An answer that has
    /// been begun is not shared, since it may lack a write that this client has made.
    pub async fn shared(
        &self,
        (read, key): (Read, String),
        clients: Clients,
        make: impl Future<Output = Result<Vec<u8>, Failure>> + Send + 'static,
    ) -> Result<Bytes, Failure> {
        let (answers, own_key) = (self.clone(), key.clone());
        let own = async move {
            let turn = answers.turn(read, &clients).await;
            answers.waiting().answers.remove(&own_key);
            let _turn = turn?;
            Ok(answers.count(make.await?))
        };
        let own = own.map(|made| made.map_err(|it: Failure| (it.cause, it.body.error)));
        let answer = {
            let answers = &mut self.waiting().answers;
            // The clients of some have left.
            answers.retain(|_, it| it.upgrade().is_some());
            let joined = answers.get(&key).and_then(WeakShared::upgrade);
            joined.unwrap_or_else(|| {
                let own = own.boxed().shared();
                answers.extend(own.downgrade().map(|it| (key, it)));
                own
            })
        };
        (answer.await).map_err(|(cause, message)| Failure::new(cause, message))
    }

    /// Waits for the other answers of this kind, and for memory, which slow readers must give up.
    pub async fn turn(&self, read: Read, clients: &Clients) -> Result<Turn, Failure> {
        let queue = self.waiting().queues.entry(read).or_default().clone();
        let timeout = match read {
            Read::Objects => EDIT_TIMEOUT,
            _ => REQUEST_TIMEOUT,
        };
        let turn = queue.turn_within(timeout).await?;
        let room = async {
            while self.unsent_bytes.load(Ordering::Relaxed) >= UNSENT_BYTES {
                match clients.close_slowest() {
                    true => tokio::task::yield_now().await,
                    false => tokio::time::sleep(ROOM_POLL).await,
                }
            }
        };
        if read != Read::HostMetrics {
            let room = tokio::time::timeout(REQUEST_TIMEOUT, room).await;
            room.map_err(|_| busy())?;
        }
        Ok(turn)
    }

    /// Counts `text` as unsent until the last connection has let go of it.
    pub fn count(&self, mut text: Vec<u8>) -> Bytes {
        text.shrink_to_fit();
        self.unsent_bytes.fetch_add(text.len(), Ordering::Relaxed);
        let total = self.unsent_bytes.clone();
        Bytes::from_owner(Unsent { text, total })
    }
}

struct Unsent {
    text: Vec<u8>,
    total: Arc<AtomicUsize>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.total.fetch_sub(self.text.len(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::super::clients::LIMITS;
    use super::*;

    #[tokio::test]
    async fn requests_that_wait_together_share_an_answer_that_is_newer_than_them_all() {
        let (answers, clients) = (Answers::default(), Clients::new(LIMITS));
        let ask = |key: &str, text: &'static str, ready: Option<oneshot::Receiver<()>>| {
            let make = async move {
                if let Some(ready) = ready {
                    ready.await.unwrap();
                }
                Ok(text.into())
            };
            Box::pin(answers.shared((Read::Status, key.into()), clients.clone(), make))
        };
        let (finish, ready) = oneshot::channel();
        let mut requests = [
            ask("all", "begun", Some(ready)),
            ask("all", "next", None),
            ask("one pool", "other", None),
            ask("all", "never made", None),
        ];
        for request in &mut requests {
            assert!(request.now_or_never().is_none());
        }
        finish.send(()).unwrap();
        let texts = futures_util::future::try_join_all(requests).await.unwrap();
        assert_eq!(texts, ["begun", "next", "other", "next"]);

        let unsent = || answers.unsent_bytes.load(Ordering::Relaxed);
        assert_eq!(unsent(), "begun".len() + "next".len() + "other".len());
        drop(texts);
        assert_eq!(unsent(), 0);
    }
}
