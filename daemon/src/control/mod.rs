//! The control thread: it gives the node its inputs, and passes on its actions.
//!
//! ```text
//! netlink, finished jobs, reports --+          +--> saved selection, outputs
//! editor, API ----------------------+--> Node -+--> filter entries, probe thread, jobs
//! fleet, timers --------------------+          +--> fleet, imports, events, log
//! ```
//!
//! It waits only in its one `select`. Everything that it hands on goes to a queue.

mod drains;
mod fleet;
mod fleet_drains;
mod probes;
mod trim;
mod vips;

use std::mem;
use std::pin::pin;
use std::sync::Arc;

use evpulse_engine::burst::drain_shrinking;
use evpulse_engine::message::Instance;
use evpulse_engine::node::{Action, Input, Node, NodeSettings};
use evpulse_engine::prober::Setup;
use evpulse_engine::{Origin, Pool, Time};
use evpulse_netlink::View;
use evpulse_outputs::Outputs;
use tokio::sync::mpsc;

use self::fleet::FleetSession;
use self::fleet_drains::FleetDrainWatch;
use self::probes::ProbeClients;
use self::trim::TrimTimer;
use self::vips::VipLink;
use crate::dataplane::{Event, Executor};
use crate::failure::Failure;
use crate::message::{Configuration, Importer, Request, Subscription};
use crate::metrics::Meter;
use crate::notify::Watchdog;
use crate::report::{Feed, Reporter, RunStatus, TransitionLog, explain};
use crate::schema::StatusQuery;
use crate::state::RunDir;
use crate::state::handover::{Handover, HandoverWriter};
use crate::{clock, process};

pub struct Control {
    node: Node,
    executor: Executor,
    outputs: Outputs,
    vips: VipLink,
    handover: HandoverWriter,
    fleet: FleetSession,
    fleet_drains: FleetDrainWatch,
    /// `None` if there is no editor.
    importer: Option<Importer>,
    probes: ProbeClients,
    run: RunStatus,
    feed: Option<Feed>,
    log: TransitionLog,
    meter: Meter,
    watchdog: Watchdog,
    trim: TrimTimer,
}

impl Control {
    /// `first` has the whole config. `ovn_pools` are those that OVN gave an earlier run.
    pub async fn start(
        first: Configuration,
        ovn_pools: Vec<Arc<Pool>>,
        run_dir: &RunDir,
        importer: Option<Importer>,
    ) -> anyhow::Result<Self> {
        let inherited = Handover::read(&run_dir.handover_path());
        let instance = Instance(u64::from_ne_bytes(process::random()?));
        let setup = Setup {
            instance,
            key: process::random()?,
            epoch: inherited.epoch,
        };
        let executor = Executor::start(&run_dir.owner(), setup).await?;
        let handover = HandoverWriter::start(run_dir.handover_path(), &inherited)?;
        let from_ovn = importer.clone();
        let import = move |offers| {
            if let Some(importer) = &from_ovn {
                importer.offer(Origin::Ovn, offers);
            }
        };
        let mut outputs = Outputs::new(clock::now, Arc::new(import));
        let names = inherited.pools.iter().map(|it| it.pool.clone()).collect();
        outputs.inherit(inherited.outputs, names, ovn_pools);
        let now = clock::now();
        let mut control = Self {
            node: Node::new(instance, inherited.pools, executor.view(), now),
            executor,
            outputs,
            vips: VipLink::new(&run_dir.owner()),
            handover,
            // It is the same for two daemons only if one has the other's lock, so that the other is dead.
            fleet: FleetSession::new(format!("{}:{}", inherited.boot.trim(), run_dir.owner())),
            fleet_drains: FleetDrainWatch::default(),
            importer,
            probes: ProbeClients::default(),
            run: RunStatus::new(instance, first.host.clone(), now),
            feed: None,
            log: TransitionLog::default(),
            meter: Meter::default(),
            watchdog: Watchdog::from_environment(),
            trim: TrimTimer::default(),
        };
        control.configure(first);
        control.carry_out();
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            host = control.run.host.name,
            monitors = control.node.monitor_count(),
            "started"
        );
        Ok(control)
    }

    pub fn view(&self) -> &View {
        self.executor.view()
    }

    /// Runs until `stop` resolves, a hand-over has ended, or nobody is left to make requests.
    pub async fn serve(
        &mut self,
        requests: &mut mpsc::Receiver<Request>,
        stop: impl Future<Output = ()>,
    ) {
        let mut stop = pin!(stop);
        loop {
            let hand_over_end = self.node.hand_over_end();
            if hand_over_end.is_some_and(|end| end <= clock::now()) {
                return;
            }
            let wake = self.next_wake().into_iter().chain(hand_over_end).min();
            tokio::select! {
                () = &mut stop => return,
                event = self.executor.next() => match event {
                    Event::Fabric(changes) => self.handle(Input::Fabric(changes)),
                    Event::Completed(completion) => self.handle(Input::Completed(completion)),
                    Event::Prober => {}
                },
                request = requests.recv() => match request {
                    Some(request) => self.answer(request),
                    None => return,
                },
                update = self.fleet.update() => self.handle(Input::Fleet(update)),
                reports = self.vips.reports() => self.handle(reports),
                () = self.outputs.in_force_changed() => {}
                () = sleep_until(wake) => {}
            }
            self.catch_up();
        }
    }

    /// Goes on working until other hosts have this one's announced addresses, or those are withdrawn.
    pub async fn hand_over(&mut self, requests: &mut mpsc::Receiver<Request>) {
        self.handle(Input::HandOver);
        self.carry_out();
        self.serve(requests, std::future::pending()).await;
    }

    fn next_wake(&self) -> Option<Time> {
        let feed = self.feed.as_ref().and_then(Feed::next_wake);
        let wakes = [
            self.node.next_timer(),
            self.log.next_wake(),
            feed,
            self.trim.next_wake(),
        ];
        wakes.into_iter().flatten().min()
    }

    fn handle(&mut self, input: Input<'_>) {
        self.node.handle(input, self.executor.view(), clock::now());
    }

    /// Gives the node the reports and the timers that are due, and carries out what follows.
    fn catch_up(&mut self) {
        let batches = self.executor.report_batches();
        if !batches.is_empty() {
            self.handle(Input::Reports(&batches));
        }
        for batch in batches {
            self.run.record(&batch, &self.node, self.executor.view());
            self.meter.time(&batch);
            if let Some(progress) = batch.progress {
                self.watchdog.feed(progress);
                self.report_shared_outputs();
            }
        }
        if let Some(in_force) = self.vips.take_in_force(&self.outputs) {
            self.handle(in_force);
        }
        while let Some(id) = self.probes.take_abandoned() {
            self.handle(Input::StopProbe(id));
        }
        let now = clock::now();
        if self.node.next_timer().is_some_and(|due| due <= now) {
            // A source that has entered the filter learns of a refusal before its next step.
            self.carry_out();
            while let Some(completion) = self.executor.take_completed() {
                self.handle(Input::Completed(completion));
            }
            self.handle(Input::Timer);
        }
        self.carry_out();
        let peers = (&self.fleet, self.importer.as_ref());
        (self.fleet_drains).step((&self.node, &self.outputs), peers, now);
        if self.trim.take_due(now) {
            tokio::task::spawn_blocking(evpulse_ebpf::release_free_memory);
        }
    }

    fn report_shared_outputs(&mut self) {
        if self.node.fleet().is_some() {
            self.handle(Input::SharedOutputs(self.outputs.shared()));
        }
    }

    /// Passes on the node's actions. Selections go first, so that nothing delays a lease.
    fn carry_out(&mut self) {
        let (mut saves, mut commands, mut votes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut offers, mut transitions, mut probe_events) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(action) = self.node.poll() {
            match action {
                Action::Save(pool, change) => saves.push((pool, change)),
                Action::Output(audience, update) => self.outputs.update(audience, &update),
                Action::Role(output, role) => self.outputs.set_role(output, role),
                Action::Dataplane(command) => commands.push(command),
                Action::Vip(id, order) => self.vips.order(id, order),
                Action::Fleet(command) => votes.push(command),
                Action::Offer(offer) => offers.push(offer),
                Action::Probe(id, event) => probe_events.push((id, event)),
                Action::Transition(transition) => transitions.push(transition),
                Action::PoolChanged(name) => {
                    (self.feed.iter_mut()).for_each(|it| it.pool_changed(name.clone()));
                    self.log.pool_changed(name);
                }
                Action::TenantsChanged => self.feed.iter_mut().for_each(Feed::tenants_changed),
            }
        }
        self.handover.save(saves, self.outputs.names());
        self.outputs.flush();
        self.vips.flush();
        let now = clock::now();
        self.trim.count(commands.len() + transitions.len(), now);
        drain_shrinking(commands).for_each(|it| self.executor.execute(it));
        self.executor.flush();
        self.fleet.send(votes);
        if let Some(importer) = &self.importer {
            importer.offer(Origin::Fleet, offers);
        }

        self.meter.count(&transitions);
        self.log
            .record(transitions, (&self.node, &self.run.host), now);
        for (id, event) in probe_events {
            let mut probes = mem::take(&mut self.probes);
            probes.pass_on(id, event, &self.reporter());
            self.probes = probes;
        }
        if let Some(mut feed) = self.feed.take().filter(Feed::has_readers) {
            feed.send(&self.reporter());
            self.feed = Some(feed);
        }
    }

    fn configure(&mut self, configuration: Configuration) {
        let Configuration {
            generation,
            host,
            changes,
            import_warnings,
        } = configuration;
        let is_new = self.run.generation == 0 || !Arc::ptr_eq(&host, &self.run.host);
        (self.run.generation, self.run.import_warnings) = (generation, import_warnings);
        if !is_new {
            return self.handle(Input::Configure(None, changes));
        }
        self.vips.configure(&host);
        self.executor.set_tls_profiles(host.tls.clone());
        let settings = NodeSettings {
            host: host.name.clone(),
            dataplane: host.dataplane.clone(),
            has_local_outputs: evpulse_outputs::has_local_outputs(&host),
            balancing: evpulse_outputs::balancing(&host),
            crosses_families: evpulse_outputs::crosses_families(&host),
            shared_outputs: evpulse_outputs::shared_outputs(&host),
            tls_sections: host.tls.keys().cloned().collect(),
            fleet: self.fleet.configure(&host),
        };
        self.handle(Input::Configure(Some(settings), changes));
        let now = clock::now();
        let configured = self
            .outputs
            .configure(&host, |it| self.node.pool_states(it, now));
        configured.unwrap_or_else(|error| tracing::error!("{error:#}"));
        self.report_shared_outputs();
        self.run.host = host;
        self.trim.start(now);
    }

    fn reporter(&self) -> Reporter<'_> {
        Reporter {
            node: &self.node,
            fabric: self.executor.view(),
            filter: self.executor.filter(),
            outputs: &self.outputs,
            run: &self.run,
            handover_error: self.handover.error(),
            now: clock::now(),
        }
    }

    fn answer(&mut self, request: Request) {
        self.catch_up();
        // A client that has gone needs no answer.
        match request {
            Request::Status(_, reply) if reply.is_closed() => {}
            Request::Subscribe(reply) if reply.is_closed() => {}
            Request::Status(query, reply) => drop(reply.send(self.reporter().status(&query))),
            Request::Subscribe(reply) => drop(reply.send(self.subscribe())),
            Request::Explain(selector, reply) => {
                let _ = reply.send(explain::explain(&self.reporter(), &selector));
            }
            Request::Probe(mut request, reply) => {
                request.vni = (self.reporter()).probing_vni(request.vni, request.backend.ip());
                if let Some(id) = self.probes.add(&request, &self.run.host, reply) {
                    self.handle(Input::StartProbe(id, request));
                }
            }
            Request::Metrics(detail, reply) => {
                let meter = self.meter.read();
                let _ = reply.send(Ok(self.reporter().readings(detail, meter)));
            }
            Request::Health(reply) => drop(reply.send(Ok(self.reporter().health()))),
            Request::Fleet(reply) => {
                drop(reply.send(self.reporter().fleet().ok_or_else(Failure::no_fleet)))
            }
            Request::ChangeFleet(request, reply) => {
                self.fleet
                    .change(request, self.outputs.local_names(), reply)
            }
            Request::Receipt(reply) => drop(reply.send(Ok(self.outputs.receipt()))),
            Request::Drains(it) => drains::answer(it, &self.node, &self.outputs, clock::now()),
            Request::Configure(configuration) => self.configure(configuration),
            Request::ReloadRefusal(refusal) => {
                self.run.reload_refusal = refusal;
                self.trim.start(clock::now());
            }
        }
    }

    fn subscribe(&mut self) -> Result<Subscription, Failure> {
        let feed = self.feed.take();
        let reporter = self.reporter();
        let status = reporter.status(&StatusQuery::default())?;
        let mut feed = feed.unwrap_or_else(|| Feed::new(&reporter));
        let subscription = feed.subscribe(status, &reporter);
        self.feed = Some(feed);
        Ok(subscription)
    }

    /// Undoes the start, backwards: outputs, probes, advertisements, ports, filter.
    pub async fn stop(mut self, retain: bool) -> anyhow::Result<()> {
        tracing::info!(retain, "stopping");
        self.catch_up();
        self.log.stop();
        self.handle(Input::Stop(retain.then_some(self.run.host.restart_grace)));
        self.carry_out();
        tokio::join!(
            self.handover.stop(),
            self.outputs.stop(),
            self.vips.stop(retain)
        );
        self.executor.stop().await;
        if retain {
            self.fleet.leave().await;
            let grace = self.run.host.restart_grace;
            self.executor.retain(self.node.dataplane(), grace).await;
            return Ok(());
        }
        for vni in self.node.dataplane().vnis() {
            self.executor.withdraw(vni).await;
        }
        // Another host may take a source as soon as its claim has gone.
        self.fleet.leave().await;
        self.executor.remove(self.node.dataplane()).await
    }
}

async fn sleep_until(wake: Option<Time>) {
    match wake.map(|wake| wake.since(clock::now())) {
        None => std::future::pending().await,
        Some(wait) if wait.is_zero() => tokio::task::yield_now().await,
        Some(wait) => tokio::time::sleep(wait).await,
    }
}
