//! A thread for netlink requests. The kernel serves one inside the caller's system call, under a
//! lock that a resetting NIC or a dying namespace can hold for seconds.

use std::pin::Pin;
use std::sync::mpsc;
use std::task::{self, Poll};
use std::{io, thread};

use tokio::sync::oneshot;

use crate::error::{Context, Result};

/// Runs jobs in the order given. The thread ends with the last clone.
#[derive(Clone)]
pub(crate) struct NetlinkThread(mpsc::Sender<Box<dyn FnOnce() + Send>>);

/// A job's result. The job runs to its end even if this is dropped.
pub(crate) struct Job<T>(oneshot::Receiver<Result<T>>);

impl NetlinkThread {
    pub fn spawn(name: &str) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || queue.into_iter().for_each(|job| job()))
            .to(|| format!("start the {name} thread"))?;
        Ok(Self(jobs))
    }

    /// A job opens its own sockets, so that none meets the rest of another's abandoned dump.
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Job<T> {
        let (reply, result) = oneshot::channel();
        // If the thread is gone, `reply` is dropped, and the `Job` reports that.
        let _ = self.0.send(Box::new(move || {
            let _ = reply.send(job());
        }));
        Job(result)
    }
}

impl<T> Future for Job<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context).map(|reply| {
            reply
                .map_err(io::Error::other)
                .to(|| "reach the netlink thread".into())?
        })
    }
}
