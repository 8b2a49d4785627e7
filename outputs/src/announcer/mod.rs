//! Announces the addresses that the node orders, and reports what is so.
//!
//! It has a thread of its own, since each step may wait for the kernel's network lock. That thread
//! ends when there is nothing to announce or to remove.

mod addresses;
mod bridged;
mod closed_ports;
mod lifetime;
mod missing;
mod orders;
mod pass;
mod routed;
mod sites;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use evpulse_engine::vip::{VipId, VipOrder, VipReport, VipState};
use evpulse_netlink::{HostDevices, VipDevices, VipRows};
use rustix::event::{EventfdFlags, eventfd};

use crate::mailbox::Mailbox;
use crate::output::Clock;

/// How long a stopping daemon waits for the last orders to be carried out.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// The outputs that take a VIP's connections on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balancers {
    pub nftables: bool,
    pub haproxy: bool,
}

#[derive(Default)]
struct Exchange {
    /// The newest for each address, of those that the thread has not taken.
    orders: BTreeMap<VipId, Option<VipOrder>>,
    /// Those that were taken away meanwhile. If one comes back, the node needs its report again.
    forgotten: BTreeSet<VipId>,
    balancers: Balancers,
    reports: BTreeMap<VipId, VipReport>,
    /// An eventfd that wakes the thread. There is none unless it runs.
    wake: Option<Arc<OwnedFd>>,
    has_had_orders: bool,
    withdraws_all: bool,
    is_stopping: bool,
}

impl Exchange {
    fn wake(&self) {
        if let Some(wake) = &self.wake {
            // It fails only if the counter is full, and then the thread wakes anyway.
            let _ = rustix::io::write(wake, &1_u64.to_ne_bytes());
        }
    }
}

/// Its thread is in the network namespace of the thread that sends the orders. Dropping it ends that
/// thread, and leaves what is announced.
pub struct Announcer {
    clock: Clock,
    owner: Arc<str>,
    exchange: Arc<Mailbox<Exchange>>,
}

impl Announcer {
    /// `owner` is the daemon's name, as on its monitor ports.
    pub fn new(clock: Clock, owner: &str) -> Self {
        Self {
            clock,
            owner: owner.into(),
            exchange: Arc::default(),
        }
    }

    pub fn set_balancers(&self, balancers: Balancers) {
        let mut exchange = self.exchange.lock();
        if mem::replace(&mut exchange.balancers, balancers) != balancers {
            exchange.wake();
        }
    }

    /// It never waits. `None` stands for an address that is no longer configured. The first batch,
    /// which may be empty, has every address: whatever else an earlier run left is removed.
    pub fn send(&self, orders: Vec<(VipId, Option<VipOrder>)>) {
        let mut exchange = self.exchange.lock();
        if mem::replace(&mut exchange.has_had_orders, true) && orders.is_empty() {
            return;
        }
        let gone = orders.iter().filter(|it| it.1.is_none());
        exchange.forgotten.extend(gone.map(|it| it.0.clone()));
        exchange.orders.extend(orders);
        if exchange.wake.is_some() {
            return exchange.wake();
        }
        match self.start() {
            Ok(wake) => exchange.wake = Some(wake),
            // The next order tries again.
            Err(error) => {
                let report = VipReport {
                    state: VipState::Failed(format!("cannot start the announcer: {error}")),
                    ..VipReport::default()
                };
                let failed = exchange
                    .orders
                    .keys()
                    .map(|id| (id.clone(), report.clone()));
                let failed = failed.collect();
                drop(exchange);
                self.exchange.post(|it| it.reports = failed);
            }
        }
    }

    fn start(&self) -> io::Result<Arc<OwnedFd>> {
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (exchange, theirs) = (self.exchange.clone(), wake.clone());
        let (clock, owner) = (self.clock, self.owner.clone());
        let thread = thread::Builder::new().name("announcer".into());
        thread.spawn(move || worker::run(&exchange, &theirs, clock, owner))?;
        Ok(wake)
    }

    /// Waits for reports that differ from the last of their address. It is safe to cancel.
    pub async fn reports(&self) -> Vec<(VipId, VipReport)> {
        loop {
            let reports = mem::take(&mut self.exchange.lock().reports);
            if !reports.is_empty() {
                return reports.into_iter().collect();
            }
            self.exchange.posted().await;
        }
    }

    /// Carries out the last orders. With `retain`, what is still announced stays until its lifetime
    /// ends. Without, everything is removed.
    pub async fn stop(self, retain: bool) {
        self.exchange.lock().withdraws_all = !retain;
        self.ask_to_stop();
        let ended = async {
            while self.exchange.lock().wake.is_some() {
                self.exchange.posted().await;
            }
        };
        if tokio::time::timeout(STOP_TIMEOUT, ended).await.is_err() {
            tracing::warn!("the last changes to announced addresses were not made in time");
        }
    }

    fn ask_to_stop(&self) {
        let mut exchange = self.exchange.lock();
        exchange.is_stopping = true;
        exchange.wake();
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.ask_to_stop();
    }
}

/// Removes all that a daemon which is not running has announced. A step that fails stops no other.
pub fn remove(owner: &str) -> anyhow::Result<()> {
    let (devices, mut rows) = (HostDevices::read()?, VipRows::open(owner)?);
    let pairs = VipDevices::new(&devices);
    let had_pairs = !rows.owned(&pairs).is_empty();
    let removed = rows.remove_all(&devices);
    // The tables bear no owner's mark. Without a pair there may be none, and no nftables either.
    if had_pairs || pairs.is_empty() {
        let tables = [bridged::remove(), closed_ports::remove()];
        tables
            .into_iter()
            .filter(|_| had_pairs)
            .collect::<anyhow::Result<()>>()?;
    }
    Ok(removed?)
}
