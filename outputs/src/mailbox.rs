//! State that one thread changes and another waits for. Neither holds it while it works.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

#[derive(Default)]
pub struct Mailbox<T> {
    state: Mutex<T>,
    for_threads: Condvar,
    for_tasks: Notify,
}

impl<T> Mailbox<T> {
    /// For a look, or for a change that nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn post(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.lock());
        self.for_threads.notify_one();
        self.for_tasks.notify_one();
    }

    /// Blocks until the state is `ready`, or for `timeout`.
    pub fn wait(&self, timeout: Duration, ready: impl Fn(&T) -> bool) -> MutexGuard<'_, T> {
        let waited = (self.for_threads).wait_timeout_while(self.lock(), timeout, |it| !ready(it));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Resolves once something has been posted since it last did. It is safe to cancel.
    pub async fn posted(&self) {
        self.for_tasks.notified().await;
    }
}
