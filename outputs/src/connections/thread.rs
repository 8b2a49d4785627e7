//! The thread that counts connections. It sleeps until somebody asks.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_engine::{PoolName, Time};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;

use super::budget::Budget;
use super::frontends::Frontends;
use super::{ConnectionCounter, Connections, Counts, Message, Sources};
use crate::haproxy::{self, sessions};
use crate::nftables;
use crate::output::Clock;

pub(super) fn start(clock: Clock) -> Result<ConnectionCounter> {
    let (messages, inbox) = mpsc::channel();
    let (counts, last) = watch::channel(Arc::default());
    let is_wanted = Arc::new(AtomicBool::new(false));
    let thread = CountingThread {
        clock,
        is_wanted: is_wanted.clone(),
        counts,
        sources: Sources::default(),
        frontends: Frontends::default(),
        budget: Budget::default(),
        haproxy_pools: None,
    };
    let builder = std::thread::Builder::new().name("connections".into());
    (builder.spawn(move || thread.run(&inbox)))
        .context("cannot start the thread that counts connections")?;
    Ok(ConnectionCounter {
        clock,
        messages,
        is_wanted,
        last,
    })
}

struct CountingThread {
    clock: Clock,
    is_wanted: Arc<AtomicBool>,
    counts: watch::Sender<Arc<Connections>>,
    sources: Sources,
    frontends: Frontends,
    budget: Budget,
    /// The backends that HAProxy had when it last answered.
    haproxy_pools: Option<HashSet<PoolName>>,
}

impl CountingThread {
    fn run(mut self, inbox: &Receiver<Message>) {
        let mut next_allowed = Time::ZERO;
        loop {
            let is_wanted = self.is_wanted.load(Ordering::SeqCst) || self.frontends.wants_count();
            let message = match is_wanted {
                true => inbox.recv_timeout(next_allowed.since((self.clock)())),
                false => inbox.recv().map_err(RecvTimeoutError::from),
            };
            match message {
                Ok(Message::Count) => {}
                Ok(Message::Placed(name, placed)) => {
                    self.frontends.place(name, placed, (self.clock)());
                }
                Ok(Message::Sources(sources)) => self.follow(sources),
                Err(RecvTimeoutError::Timeout) => {
                    self.is_wanted.store(false, Ordering::SeqCst);
                    let count = self.count();
                    next_allowed = count.next_allowed;
                    self.publish(count);
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn follow(&mut self, sources: Sources) {
        if sources.haproxy != self.sources.haproxy {
            self.haproxy_pools = None;
        }
        if !sources.conntrack {
            self.frontends = Frontends::default();
        }
        if sources != self.sources {
            self.publish(Connections::default());
        }
        self.sources = sources;
    }

    fn publish(&self, count: Connections) {
        let count = Arc::new(count);
        let last = self.counts.send_replace(count.clone());
        for (output, failure) in &count.failures {
            if last.failures().all(|(known, _)| known != *output) {
                tracing::warn!(output, "{failure}");
            }
        }
    }

    fn count(&mut self) -> Connections {
        let (counted_at, cpu_before) = ((self.clock)(), cpu_time());
        let (mut counts, mut failures) = (Counts::new(), Vec::new());
        let from_conntrack = self.frontends.count(counted_at, nftables::list_translated);
        let has_conntrack = from_conntrack.is_ok();
        match from_conntrack {
            Ok(found) => counts = found,
            Err(error) => failures.push((
                nftables::NAME,
                format!(
                    "cannot count connections, which takes the kernel's nf_conntrack_netlink: {error}"
                ),
            )),
        }
        if let Err(error) = self.add_haproxy(&mut counts) {
            // Half of a pool's connections must not pass for all of them.
            let known = self.haproxy_pools.as_ref();
            counts.retain(|name, _| known.is_some_and(|it| !it.contains(name)));
            let failure = format!("cannot count connections: {error:#}");
            failures.push((haproxy::NAME, failure));
        }
        if !has_conntrack {
            counts.retain(|name, _| !self.frontends.has(name));
        }
        let cost = cpu_time().saturating_sub(cpu_before);
        Connections {
            counted_at,
            next_allowed: self.budget.spend(counted_at, cost),
            counts,
            failures,
        }
    }

    fn add_haproxy(&mut self, counts: &mut Counts) -> Result<()> {
        let Some(socket) = &self.sources.haproxy else {
            return Ok(());
        };
        let place = || socket.display().to_string();
        let answer = sessions::ask(socket).with_context(place)?;
        let servers = sessions::read(&answer).with_context(place)?;
        let pools = self.haproxy_pools.insert(HashSet::new());
        for servers in servers.chunk_by(|a, b| a.backend == b.backend) {
            let name = PoolName::from(servers[0].backend);
            pools.insert(name.clone());
            let pool = counts.entry(name).or_default();
            for server in servers.iter().filter(|it| it.open > 0) {
                let count = pool.entry(server.address).or_default();
                *count += u64::from(server.open);
            }
        }
        Ok(())
    }
}

/// It includes the kernel's walk of its table, and leaves out the waits of a busy host.
fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
