//! New connections at a steady rate, whatever becomes of the earlier ones.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::attempt::{Outcome, attempt};
use crate::client::Client;
use crate::lock;
use crate::wait::{WAIT_TIMEOUT, wait_until};

/// How many attempts [`Attempts::flow`] waits for.
const FAIR_NUMBER: usize = 40;

#[derive(Clone, Debug)]
pub struct Attempt {
    pub to: SocketAddr,
    pub started: Instant,
    pub outcome: Outcome,
}

/// Dropping it ends the attempts.
pub struct Attempts {
    ended: Arc<Mutex<Vec<Attempt>>>,
    running: mpsc::Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl Attempts {
    /// Connects to each of `frontends` once every `interval`.
    pub fn start(client: &Client, frontends: &[SocketAddr], interval: Duration) -> Self {
        let (netns, frontends) = (client.netns().clone(), frontends.to_vec());
        let (ended, (running, stopped)) = (Arc::<Mutex<Vec<_>>>::default(), mpsc::channel());
        let record = Arc::clone(&ended);
        let run = move || {
            let make = |to| {
                let (started, outcome) = (Instant::now(), attempt(to));
                lock(&record).push(Attempt {
                    to,
                    started,
                    outcome,
                });
            };
            // A thread is born in the namespace of the one that starts it.
            thread::scope(|scope| {
                let mut pause = interval;
                while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                    let woke = Instant::now();
                    for &to in &frontends {
                        scope.spawn(move || make(to));
                    }
                    pause = interval.saturating_sub(woke.elapsed());
                }
            });
            Ok(())
        };
        Self {
            ended,
            running,
            thread: thread::spawn(move || netns.enter(run)),
        }
    }

    /// Waits until the present state of things has met a fair number of attempts.
    pub fn flow(&self) -> Result<()> {
        let now = Instant::now();
        wait_until("more attempts", WAIT_TIMEOUT, || {
            let ended = lock(&self.ended);
            Ok(ended.iter().filter(|it| it.started >= now).count() >= FAIR_NUMBER)
        })
    }

    /// The attempts that have ended so far.
    pub fn so_far(&self) -> Tally {
        Tally::new(lock(&self.ended).clone())
    }

    /// Starts no more, and waits for those that are under way.
    pub fn finish(self) -> Result<Tally> {
        drop(self.running);
        let joined = self.thread.join();
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(Tally::new(std::mem::take(&mut lock(&self.ended))))
    }
}

/// Attempts that have ended, in the order of their starts.
pub struct Tally(pub Vec<Attempt>);

impl Tally {
    fn new(mut attempts: Vec<Attempt>) -> Self {
        attempts.sort_by_key(|it| it.started);
        Self(attempts)
    }

    pub fn lost(&self) -> impl Iterator<Item = &Attempt> {
        (self.0.iter()).filter(|it| matches!(it.outcome, Outcome::Lost(_)))
    }

    pub fn cut(&self) -> impl Iterator<Item = &Attempt> {
        (self.0.iter()).filter(|it| matches!(it.outcome, Outcome::Cut(_)))
    }

    /// What backends saw the connections to a frontend come from.
    pub fn sources(&self, to: SocketAddr) -> BTreeSet<IpAddr> {
        let from = |attempt: &Attempt| match &attempt.outcome {
            Outcome::Served(answer) if attempt.to == to => Some(answer.from),
            _ => None,
        };
        self.0.iter().filter_map(from).collect()
    }

    /// Fails if a SYN had no answer, or was refused.
    pub fn ensure_none_lost(&self) -> Result<()> {
        self.ensure_none(self.lost())
    }

    /// Fails if a connection was lost or cut.
    pub fn ensure_all_served(&self) -> Result<()> {
        self.ensure_none(self.lost().chain(self.cut()))
    }

    fn ensure_none<'a>(&self, failed: impl Iterator<Item = &'a Attempt>) -> Result<()> {
        let describe = |it: &Attempt| {
            let (ago, to) = (it.started.elapsed(), it.to);
            format!("\n  {ago:.2?} ago, to {to}: {:?}", it.outcome)
        };
        let failed: String = failed.take(20).map(describe).collect();
        ensure!(failed.is_empty(), "{self}:{failed}");
        Ok(())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, lost, cut) = (self.0.len(), self.lost().count(), self.cut().count());
        write!(
            f,
            "of {all} connections, {lost} were lost while new and {cut} were cut once established"
        )
    }
}
