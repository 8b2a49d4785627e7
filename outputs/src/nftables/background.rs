//! Work that may wait for the kernel or for a child process, and so must not run on the thread
//! that renews leases.

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

/// One job at a time. Its thread is in the network namespace of the one that starts it.
pub struct Background<T>(Option<Result<JoinHandle<Result<T>>>>);

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Background<T> {
    pub fn is_running(&self) -> bool {
        self.0.is_some()
    }

    pub fn start(&mut self, name: &str, job: impl FnOnce() -> Result<T> + Send + 'static) {
        let thread = thread::Builder::new().name(name.into()).spawn(job);
        self.0 = Some(thread.with_context(|| format!("cannot start the {name} thread")));
    }

    /// The job's result, once, when it has finished.
    pub fn finished(&mut self) -> Option<Result<T>> {
        let is_running =
            |job: &mut Result<JoinHandle<_>>| job.as_ref().is_ok_and(|it| !it.is_finished());
        self.0.take_if(|job| !is_running(job)).map(join)
    }

    /// Blocks until no job is running.
    pub fn wait(&mut self) {
        self.0.take().map(join);
    }
}

fn join<T>(job: Result<JoinHandle<Result<T>>>) -> Result<T> {
    job?.join().map_err(|_| anyhow!("a thread has panicked"))?
}
