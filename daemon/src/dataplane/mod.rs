//! Carries out the node's commands to the kernel and to the probe thread.
//!
//! Whatever can wait for the kernel's network lock runs as a job on another thread, and comes back
//! from [`Executor::next`].

mod filter;
pub mod last_uplinks;
pub mod links;
mod source;

use std::collections::VecDeque;
use std::mem;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use evpulse_ebpf::{Attachments, Entries, PinnedLinks, Tap};
use evpulse_engine::dataplane::{
    Command, Completion, Dataplane, FilterJob, SourceJob, SourceOutcome, TEARDOWN_LIMIT,
    retaining_teardown_limit,
};
use evpulse_engine::message::{ProberCommand, ReportBatch};
use evpulse_engine::prober::Setup;
use evpulse_engine::{FabricChange, Vni};
use evpulse_netlink::{Follower, Kernel, Update, View};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::filter::FilterWork;
use self::links::NicRelease;
use crate::probe::{self, Probe};

pub enum Event {
    Fabric(Vec<FabricChange>),
    Completed(Completion),
    /// The probe thread may have reports, or room for commands.
    Prober,
}

/// What a job comes back with.
enum Finished {
    Source(Vni, SourceOutcome, Option<Tap>),
    Filter(Box<FilterWork>),
    Read(Completion),
}

pub struct Executor {
    follower: Follower,
    probe: Probe,
    pin_dir: Option<PathBuf>,
    run_dir: PathBuf,
    setup: Setup,
    /// The two parts of the filter, if it is loaded. A filter job takes the attachments with it.
    entries: Option<Entries>,
    attachments: Option<Attachments>,
    jobs: JoinSet<Finished>,
    /// Finished source jobs wait for the view to show what they did: some for the sync that has
    /// been requested, and the later ones for the next.
    syncing: Vec<Completion>,
    unsynced: Vec<Completion>,
    completed: VecDeque<Completion>,
}

impl Executor {
    /// `owner` is the path of the run directory. It tells this daemon's ports and pins from another's.
    pub async fn start(owner: &str, setup: Setup) -> anyhow::Result<Self> {
        Ok(Self {
            follower: Follower::open(owner).await?,
            probe: Probe::start(setup)?,
            pin_dir: evpulse_ebpf::pin_dir(owner),
            run_dir: owner.into(),
            setup,
            entries: None,
            attachments: None,
            jobs: JoinSet::new(),
            syncing: Vec::new(),
            unsynced: Vec::new(),
            completed: VecDeque::new(),
        })
    }

    pub fn view(&self) -> &View {
        self.follower.view()
    }

    pub fn filter(&self) -> Option<&Entries> {
        self.entries.as_ref()
    }

    pub fn report_batches(&self) -> Vec<ReportBatch> {
        self.probe.report_batches()
    }

    /// It never waits for the kernel's lock. [`Self::flush`] must follow a run of commands.
    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Prober(command) => {
                if let (ProberCommand::Session(_, session), Some(entries)) =
                    (&command, &mut self.entries)
                {
                    let refusal =
                        filter::admit(entries, session.vni, session.address, &session.reply_from);
                    self.completed.extend(refusal);
                }
                self.probe.command(command);
            }
            Command::Watch(vnis) => self.follower.watch(vnis),
            Command::Filter(change) => {
                let refusal = self
                    .entries
                    .as_mut()
                    .and_then(|it| filter::change(it, change));
                self.completed.extend(refusal);
            }
            Command::ClosePort(vni) => self.probe.send(probe::Command::ClosePort(vni)),
            Command::CloseNic(nic) => self.probe.send(probe::Command::CloseNic(nic)),
            Command::SourceJob(vni, job) => {
                let (done, prober_synced) = oneshot::channel();
                if job == SourceJob::Remove {
                    self.probe.send(probe::Command::Sync(done));
                }
                let kernel = self.follower.kernel();
                self.jobs.spawn(async move {
                    let (outcome, tap) = source::run(&kernel, vni, job, prober_synced).await;
                    Finished::Source(vni, outcome, tap)
                });
            }
            Command::FilterJob(job) => {
                if job == FilterJob::Unload {
                    self.entries = None;
                    self.probe.send(probe::Command::Filter(None));
                }
                let (attachments, pin_dir) = (self.attachments.take(), self.pin_dir.clone());
                let (run_dir, setup) = (self.run_dir.clone(), self.setup);
                let run =
                    move || filter::run(&job, attachments, pin_dir.as_deref(), &run_dir, &setup);
                self.jobs
                    .spawn_blocking(|| Finished::Filter(Box::new(run())));
            }
            Command::LookUpRoutes(vteps) => {
                self.jobs
                    .spawn(look_up_routes(self.follower.kernel(), vteps));
            }
            Command::ReadLink(query) => {
                let kernel = self.follower.kernel();
                self.jobs.spawn(async move {
                    Finished::Read(Completion::Link(links::read_link(&kernel, query).await))
                });
            }
        }
    }

    pub fn set_tls_profiles(&mut self, profiles: probe::TlsProfiles) {
        self.probe.send(probe::Command::TlsProfiles(profiles));
    }

    pub fn flush(&mut self) {
        self.probe.flush();
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> Event {
        loop {
            if let Some(completion) = self.take_completed() {
                return Event::Completed(completion);
            }
            if self.syncing.is_empty() && !self.unsynced.is_empty() {
                self.syncing = mem::take(&mut self.unsynced);
                self.follower.request_sync();
            }
            tokio::select! {
                update = self.follower.next() => match update {
                    Update::Changed(changes) => return Event::Fabric(changes),
                    Update::Synced => self.completed.extend(self.syncing.drain(..)),
                },
                Some(Ok(finished)) = self.jobs.join_next() => self.finish(finished),
                () = self.probe.ready() => return Event::Prober,
            }
        }
    }

    pub fn take_completed(&mut self) -> Option<Completion> {
        self.completed.pop_front()
    }

    fn finish(&mut self, finished: Finished) {
        match finished {
            Finished::Source(vni, outcome, tap) => {
                tap.into_iter()
                    .for_each(|it| self.probe.send(probe::Command::OpenPort(vni, it)));
                self.unsynced.push(Completion::SourceJob(vni, outcome));
            }
            Finished::Filter(mut work) => {
                let last = work.last_uplinks.iter();
                work.outcome.last_uplinks = last.filter_map(|&it| self.view().nic(it)).collect();
                self.attachments = work.attachments;
                if let Some((entries, resets)) = work.loaded {
                    let filter = Box::new((entries.intake(), resets));
                    self.probe.send(probe::Command::Filter(Some(filter)));
                    self.entries = Some(entries);
                }
                work.sockets.into_iter().for_each(|it| self.probe.send(it));
                let describe = |nic| links::describe_nic(self.follower.view(), nic);
                self.completed.push_back(match work.attached {
                    Some(nics) => Completion::Attached(nics.into_iter().map(describe).collect()),
                    None => Completion::FilterJob(work.outcome),
                });
            }
            Finished::Read(completion) => self.completed.push_back(completion),
        }
        self.probe.flush();
    }

    /// Lets the jobs end, and stops the probes.
    pub async fn stop(&mut self) {
        while let Some(finished) = self.jobs.join_next().await {
            finished.into_iter().for_each(|it| self.finish(it));
        }
        self.probe.stop().await;
    }

    fn release_of(&self, nics: Vec<u32>, dataplane: &Dataplane) -> NicRelease {
        let mut release = NicRelease::new(self.view(), nics, &dataplane.vnis());
        release.unfinished = dataplane.uplinks().link_wait();
        release
    }

    /// Leaves the ports, the sources and a pinned filter for the next run to adopt.
    pub async fn retain(mut self, dataplane: &Dataplane, restart_grace: Duration) {
        let Some(mut attachments) = self.attachments.take() else {
            return;
        };
        // The end of the process would do the same, but to every NIC at once.
        let is_pinned = attachments.is_pinned();
        let nics = match is_pinned {
            true => attachments.zero_copy_nics(),
            false => attachments.nics(),
        };
        let release = |nic| {
            match is_pinned {
                true => attachments.close_zero_copy_sockets(nic),
                false => attachments.detach(nic)?,
            }
            Ok(attachments.take_asked_driver())
        };
        let (kernel, limit) = (
            self.follower.kernel(),
            retaining_teardown_limit(restart_grace),
        );
        let released = self
            .release_of(nics, dataplane)
            .run(&kernel, limit, release);
        released.await.unwrap_or_else(|it| tracing::warn!("{it}"));
        attachments.retain();
    }

    /// If it fails, [`Self::remove`] tries again and reports.
    pub async fn withdraw(&self, vni: Vni) {
        let _ = self.follower.kernel().withdraw(vni).await;
    }

    /// The filter goes last, since its links may have to be waited for.
    pub async fn remove(mut self, dataplane: &Dataplane) -> anyhow::Result<()> {
        let kernel = self.follower.kernel();
        let cleaned = kernel.cleanup().await;
        if let Some(mut attachments) = self.attachments.take() {
            let release = self.release_of(attachments.nics(), dataplane);
            let detach = |nic| {
                attachments
                    .detach(nic)
                    .map(|()| attachments.take_asked_driver())
            };
            release.run(&kernel, TEARDOWN_LIMIT, detach).await?;
        } else if let Ok(mut pinned) = PinnedLinks::open(self.pin_dir.as_deref()) {
            let release = self.release_of(pinned.nics(), dataplane);
            (release.run(&kernel, TEARDOWN_LIMIT, |nic| pinned.detach(nic))).await?;
        }
        last_uplinks::forget(&self.run_dir);
        Ok(cleaned.map(drop)?)
    }
}

async fn look_up_routes(kernel: Kernel, vteps: Vec<(IpAddr, Option<IpAddr>)>) -> Finished {
    let mut routes = Vec::new();
    for (vtep, local) in vteps {
        let route = kernel.route(vtep, local).await;
        routes.push((
            vtep,
            route.inspect_err(|error| tracing::debug!("{error}")).ok(),
        ));
    }
    Finished::Read(Completion::Routes(routes))
}
