//! The control thread: it owns the health table, and connects it to the kernel, the probe thread, the
//! outputs and the API.
//!
//! ```text
//! netlink events --+                      +--> filter entries, then plans --> probe thread
//! report batches -------+--> health table --> orders -+
//! editor, API -----+      \--> selection --> handover file, then outputs
//!                  \--> uplinks, sources: one slow step in each turn of the loop
//! ```

mod backoff;
mod cleanup;
pub mod desired;
mod editor;
mod explain;
mod feed;
mod fleet;
mod journal;
mod lifecycle;
mod ping;
mod rejections;
mod report;
mod source;
mod sources;
mod uplinks;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::health_table::{self, HealthTable, Order};
use evpulse_engine::message::{Instance, Notice, ProberCommand, Tally};
use evpulse_engine::{FabricChange, Location, Mac, Time, Vni};
use evpulse_netlink::{Fabric, View};
use tokio::sync::mpsc;

pub use self::cleanup::{cleanup, probe_dir};
use self::feed::Feed;
use self::fleet::Member;
use self::journal::Journal;
use self::lifecycle::Signals;
pub use self::lifecycle::{run, run_alone};
use self::ping::Pings;
use self::rejections::Rejections;
use self::source::Parts;
use self::sources::Sources;
use self::uplinks::Uplinks;
use crate::api::{Given, Request};
use crate::clock;
use crate::config::Config;
use crate::imports::Importer;
use crate::metrics::Meter;
use crate::notify::Watchdog;
use crate::output::{Mandate, Publisher, Snapshot};
use crate::probe::Probe;
use crate::run_dir::{Handover, RunDir};

/// By then the probe thread has taken the plans of a change, and reported their first results.
const TIDY_AFTER: Duration = Duration::from_secs(2);
const MANY_ORDERS: usize = 1000;

#[derive(Clone, Debug)]
pub struct RunOptions {
    pub config_path: PathBuf,
    pub run_dir: PathBuf,
    pub state_dir: PathBuf,
    /// On SIGTERM, leave everything for the next start to adopt.
    pub retain: bool,
}

struct Control {
    instance: Instance,
    given: Given,
    /// What runs. In a fleet, that is `given` with the fleet's share of the work.
    config: Arc<Config>,
    /// Counts the configs applied.
    generation: u64,
    /// Why the config file is not the running one.
    refusal: Option<String>,
    run_dir: RunDir,
    handover: Handover,
    handover_error: Option<String>,

    fabric: Fabric,
    health_table: HealthTable,
    sources: Sources,
    uplinks: Uplinks,
    probe: Probe,
    publisher: Publisher,
    importer: Importer,
    member: Option<Member>,
    journal: Journal,
    /// Only while someone reads events.
    feed: Option<Feed>,
    pings: Pings,
    rejections: Rejections,
    meter: Meter,
    watchdog: Watchdog,
    /// When to give back the memory that a large change worked in.
    tidy_at: Option<Time>,

    /// The probe thread's last heartbeat, and its totals.
    progress: Time,
    tally: Tally,
}

/// The kernel's tables, as the health table asks for them.
struct Tables<'a>(&'a View);

impl health_table::Fabric for Tables<'_> {
    fn neighbour(&self, vni: Vni, ip: IpAddr) -> Option<Mac> {
        self.0.neighbour(vni, ip)
    }

    fn locate(&self, vni: Vni, mac: Mac) -> Option<Location> {
        self.0.locate(vni, mac)
    }
}

impl Control {
    /// Runs until a signal says to stop, or nobody is left to make requests.
    async fn serve(&mut self, mut signals: Signals, mut requests: mpsc::Receiver<Request>) {
        loop {
            self.settle();
            let stepped = self.maintain().await;
            if stepped {
                self.settle();
            }
            let now = clock::now();
            if self.tidy_at.take_if(|at| *at <= now).is_some() {
                evpulse_ebpf::release_free_memory();
            }
            self.tend_fleet(now);
            self.tend_pings(now);
            self.announce(stepped, now);
            let wake = self.next_wake();
            tokio::select! {
                _ = signals.terminate.recv() => return,
                _ = signals.interrupt.recv() => return,
                changes = self.fabric.changed() => self.follow(changes),
                request = requests.recv() => match request {
                    Some(request) => self.answer(request),
                    None => return,
                },
                () = self.probe.news() => {}
                () = fleet::news(&mut self.member) => {}
                () = sleep_until(wake) => {}
            }
            self.read_report_batches();
        }
    }

    fn next_wake(&self) -> Option<Time> {
        let wakes = [
            self.health_table.next_wake(),
            self.sources.next_wake(),
            self.uplinks.next_wake(),
            self.journal.next_wake(),
            self.member.as_ref().and_then(Member::next_wake),
            self.feed.as_ref().and_then(Feed::next_wake),
        ];
        wakes.into_iter().flatten().min()
    }

    /// Runs what the editor has given.
    fn apply(&mut self, given: Given) {
        let dataplane = &given.config.dataplane;
        let new_filter = self.config.dataplane.differs_in_filter(dataplane);
        self.given = given;
        self.generation += 1;
        self.enrol();
        self.configure(&[], clock::now());
        if new_filter {
            let (sources, mut parts) = self.parts();
            sources.pause(None, &mut parts);
        }
    }

    /// Brings every part to `self.config`. `inherited` names the outputs of an earlier run.
    fn configure(&mut self, inherited: &[String], now: Time) {
        let config = self.pings.added_to(&self.config);
        let wanted = desired::sources(&config);
        self.fabric.watch(wanted.keys().copied());
        self.probe
            .command(ProberCommand::Limit(config.dataplane.max_rate));
        self.uplinks
            .configure(&config.dataplane, &wanted, &mut self.probe);
        self.sources.configure(wanted, self.fabric.view());
        // Only a start has any: within one run, the health table remembers for itself.
        let memories = std::mem::take(&mut self.handover.pools);
        let tables = Tables(self.fabric.view());
        self.health_table.configure(
            desired::pools(&config, &self.given.drains),
            &memories,
            &tables,
            now,
        );
        self.uplinks.reserve(self.health_table.monitor_count());
        if let Err(error) = self.publisher.configure(&config, inherited, &memories) {
            tracing::error!("{error:#}");
        }
        if self.publisher.is_empty() {
            self.leave_handover();
        }
        self.settle();
        self.publish_shared(false);
        self.tidy_at = Some(clock::now() + TIDY_AFTER);
    }

    fn follow(&mut self, changes: Vec<FabricChange>) {
        let now = clock::now();
        for change in changes {
            // Without its devices, a tenant's paths are unknown rather than withdrawn.
            if let FabricChange::Devices(vni) = change
                && self.fabric.view().segment(vni).is_err()
            {
                let (sources, mut parts) = self.parts();
                sources.pause(Some(vni), &mut parts);
            }
            let tables = Tables(self.fabric.view());
            self.sources.notice(&change);
            self.uplinks.notice(&change);
            match change {
                FabricChange::Devices(vni) => {
                    self.health_table.tenant_changed(vni, &tables, now);
                }
                FabricChange::Neighbour(vni, ip) => {
                    self.health_table.neighbour_changed(vni, ip, &tables, now)
                }
                FabricChange::Mac(vni, mac) => {
                    self.health_table.mac_changed(vni, mac, &tables, now)
                }
                FabricChange::Lost => self.health_table.suspect(),
                FabricChange::Resynced => self.health_table.resynced(&tables, now),
                FabricChange::Vteps(_) | FabricChange::Underlay => {}
            }
        }
    }

    fn read_report_batches(&mut self) {
        while let Some(report_batch) = self.probe.report_batch() {
            let now = clock::now();
            self.health_table.read(&report_batch, now);
            if let Some(progress) = report_batch.progress {
                self.progress = progress;
                self.watchdog.feed(progress);
            }
            self.meter.time(&report_batch.reports);
            self.rejections.record(&report_batch.rejections);
            self.tally = report_batch.tally;
            for notice in report_batch.notices {
                match notice {
                    Notice::Heard(news) => {
                        let tables = Tables(self.fabric.view());
                        self.health_table.heard(news, &tables, now);
                    }
                    Notice::AddressConflict(vni, ip, mac) => self.sources.rival(vni, ip, mac),
                    Notice::Bypassed => self.uplinks.bypassed(),
                }
            }
        }
    }

    /// Lets the health table act on what it has been told, and passes on the outcome.
    fn settle(&mut self) {
        let now = clock::now();
        if self.health_table.settle(now) {
            self.publish();
        }
        let orders = self.health_table.orders(now);
        if orders.len() > MANY_ORDERS {
            self.tidy_at = Some(now + TIDY_AFTER);
        }
        for order in orders {
            self.carry_out(order);
        }
        self.probe.flush();
        let mut transitions = self.health_table.transitions();
        transitions.retain(|transition| !self.pings.own(&transition.check));
        self.meter.count(&transitions);
        self.journal.record(transitions, &self.config, now);
    }

    fn carry_out(&mut self, order: Order) {
        let failure = match &order {
            Order::ProberCommand(ProberCommand::Session(_, session)) => {
                let admitted = self
                    .uplinks
                    .admit(session.vni, session.address, session.mac);
                admitted.err().map(|error| (session.vni, error))
            }
            &Order::Forget(vni, address) => {
                let forgotten = self.uplinks.forget(vni, address);
                forgotten.err().map(|error| (vni, error))
            }
            Order::ProberCommand(_) => None,
        };
        if let Some((vni, error)) = failure {
            let (sources, mut parts) = self.parts();
            sources.fail(vni, &error, &mut parts);
        }
        if let Order::ProberCommand(plan) = order {
            self.probe.command(plan);
        }
    }

    fn publish(&mut self) {
        if self.publisher.is_empty() {
            return;
        }
        // The file comes first: after a crash, it must not select what an output has dropped.
        self.handover.pools = self.health_table.memories();
        // The pools of pings come last.
        let configured = self.config.pools.len();
        self.handover.pools.truncate(configured);
        self.leave_handover();
        self.handover.pools = Vec::new();
        let mut pools = self.health_table.selections();
        pools.truncate(configured);
        let snapshot = self.local_snapshot(&pools).unwrap_or_else(|| Snapshot {
            config: self.config.clone(),
            pools,
            mandate: Mandate::Alone,
        });
        self.publisher.publish(snapshot);
    }

    fn leave_handover(&mut self) {
        self.handover.outputs = self.publisher.names();
        let error = self.run_dir.leave(&self.handover).err();
        let error = error.map(|error| format!("{error:#}; a restart will interrupt service"));
        if let Some(error) = error.as_ref().filter(|_| self.handover_error.is_none()) {
            tracing::error!("{error}");
        }
        self.handover_error = error;
    }

    /// Takes one step towards working uplinks or sources, if one is due. Steps wait for the kernel,
    /// so results are settled between any two.
    async fn maintain(&mut self) -> bool {
        if self
            .uplinks
            .next_wake()
            .is_some_and(|due| due <= clock::now())
        {
            if self.uplinks.step(&self.fabric, &mut self.probe).await {
                self.sources.touch_all();
            }
            return true;
        }
        let (sources, mut parts) = self.parts();
        sources.step(&mut parts).await
    }

    fn parts(&mut self) -> (&mut Sources, Parts<'_>) {
        let parts = Parts {
            fabric: &mut self.fabric,
            health_table: &mut self.health_table,
            uplinks: &mut self.uplinks,
            probe: &mut self.probe,
        };
        (&mut self.sources, parts)
    }
}

async fn sleep_until(wake: Option<Time>) {
    match wake.map(|wake| wake.since(clock::now())) {
        None => std::future::pending().await,
        Some(wait) if wait.is_zero() => tokio::task::yield_now().await,
        Some(wait) => tokio::time::sleep(wait).await,
    }
}
