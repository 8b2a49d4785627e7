//! How many connections each backend has through this host's load balancers.
//!
//! A count walks the kernel's whole conntrack table, or reads all of HAProxy's servers. So it runs on
//! a thread of its own (`thread`), only when somebody asks, and within a `budget`. `frontends` tells whose a conntrack
//! entry is.

mod budget;
mod frontends;
mod thread;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use evpulse_config::HostSettings;
use evpulse_engine::{PoolName, Time};
use tokio::sync::watch;

pub(crate) use self::frontends::PlacedPool;
use crate::output::Clock;

/// Those who ask within this time of a count share it.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// A count is not shown once the next has been possible for this long.
const SHOWN_FOR: Duration = Duration::from_secs(90);
/// How long a report waits for a fresh count, and how long if the last one failed.
const REPORT_WAIT: Duration = Duration::from_secs(5);
const REPORT_WAIT_AFTER_FAILURE: Duration = Duration::from_millis(200);

/// A connection that began while a load balancer was changed may be entered this much later.
const SETTLING_TIME: Duration = Duration::from_millis(250);

/// The pools that were counted, each with those of its backends that have connections.
type Counts = HashMap<PoolName, HashMap<SocketAddr, u64>>;

/// One count of all pools.
#[derive(Debug, Default)]
pub struct Connections {
    /// When the count began.
    pub counted_at: Time,
    next_allowed: Time,
    counts: Counts,
    /// The outputs whose connections could not be counted, and why.
    failures: Vec<(&'static str, String)>,
}

impl Connections {
    /// `None` if no output of this host has the pool, or one that may have it could not be counted.
    pub fn of(&self, pool: &str, backend: SocketAddr) -> Option<u64> {
        let counts = self.counts.get(pool)?;
        // A server of HAProxy's that has no port stands for every port.
        let addresses = [backend.port(), 0].map(|port| SocketAddr::new(backend.ip(), port));
        Some(addresses.iter().filter_map(|it| counts.get(it)).sum())
    }

    /// Each output that could not be counted, with a sentence that says why.
    pub fn failures(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.failures.iter().map(|it| (it.0, it.1.as_str()))
    }
}

/// Where connections are counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Sources {
    conntrack: bool,
    haproxy: Option<PathBuf>,
}

#[derive(Debug)]
enum Message {
    Sources(Sources),
    Placed(PoolName, Option<PlacedPool>),
    Count,
}

/// The way to the thread that counts, which ends with the last clone.
#[derive(Clone, Debug)]
pub struct ConnectionCounter {
    clock: Clock,
    messages: mpsc::Sender<Message>,
    /// A count has been asked for and has not begun, so that those who ask queue only one message.
    is_wanted: Arc<AtomicBool>,
    last: watch::Receiver<Arc<Connections>>,
}

impl ConnectionCounter {
    /// Has `counter` count the outputs that `host` has. It starts with the first of them.
    pub(crate) fn configure(
        counter: &mut Option<Self>,
        host: &HostSettings,
        clock: Clock,
    ) -> anyhow::Result<()> {
        let sources = Sources {
            conntrack: host.outputs.nftables.is_some(),
            haproxy: host.outputs.haproxy.as_ref().map(|it| it.socket.clone()),
        };
        if counter.is_none() && sources != Sources::default() {
            *counter = Some(thread::start(clock)?);
        }
        if let Some(counter) = counter {
            counter.send(Message::Sources(sources));
        }
        Ok(())
    }

    /// Takes the frontends that the nftables output has given a pool.
    pub(crate) fn place(&self, name: &PoolName, placed: Option<PlacedPool>) {
        self.send(Message::Placed(name.clone(), placed));
    }

    fn send(&self, message: Message) {
        // The thread outlives every sender.
        let _ = self.messages.send(message);
    }

    fn ask(&self) {
        if !self.is_wanted.swap(true, Ordering::SeqCst) {
            self.send(Message::Count);
        }
    }

    /// The last count, unless it is too old to show. It never waits, and asks for none.
    pub fn last(&self) -> Option<Arc<Connections>> {
        let last = self.last.borrow().clone();
        let is_shown = (self.clock)() < last.next_allowed + SHOWN_FOR;
        (is_shown && last.counted_at > Time::ZERO).then_some(last)
    }

    /// The same or an empty one, and asks for another unless it is fresh.
    pub(crate) fn last_and_ask(&self) -> Arc<Connections> {
        let last = self.last().unwrap_or_default();
        if last.counted_at + FRESH_FOR <= (self.clock)() {
            self.ask();
        }
        last
    }

    /// A count that has every connection from before the changes that the outputs have now.
    pub async fn after_change(&self) -> Arc<Connections> {
        self.since((self.clock)() + SETTLING_TIME).await
    }

    /// The first count that begins at `time` or later. It is safe to cancel.
    async fn since(&self, time: Time) -> Arc<Connections> {
        let mut counts = self.last.clone();
        tokio::time::sleep(time.since((self.clock)())).await;
        loop {
            let last = counts.borrow_and_update().clone();
            if last.counted_at >= time {
                return last;
            }
            self.ask();
            (counts.changed().await).expect("the thread outlives every sender");
        }
    }

    /// Waits a short while for a fresh count, unless the thread must rest after the last.
    pub async fn refresh(&self) {
        let (last, now) = (self.last_and_ask(), (self.clock)());
        let wait = match last.failures.is_empty() {
            true => REPORT_WAIT,
            false => REPORT_WAIT_AFTER_FAILURE,
        };
        if last.counted_at + FRESH_FOR <= now && last.next_allowed <= now {
            let _ = tokio::time::timeout(wait, self.since(now - FRESH_FOR)).await;
        }
    }
}
