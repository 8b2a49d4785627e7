//! Starting and stopping the daemon.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use evpulse_engine::health_table::HealthTable;
use evpulse_engine::message::{Instance, Tally};
use evpulse_engine::prober::Setup;
use evpulse_netlink::{Fabric, port_name};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::editor::{Editor, Imports};
use super::journal::Journal;
use super::sources::Sources;
use super::uplinks::Uplinks;
use super::{Control, RunOptions};
use crate::api::{self, Daemon, Edit, Given, Request};
use crate::clock;
use crate::config::{Config, Outline, XdpMode};
use crate::imports::Importer;
use crate::notify::{self, Watchdog};
use crate::output::Publisher;
use crate::probe::{Command, Probe};
use crate::run_dir::RunDir;

pub struct Signals {
    pub terminate: Signal,
    pub interrupt: Signal,
}

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }
}

/// Runs the daemon until SIGTERM or SIGINT.
pub fn run(options: &RunOptions, loaded: (Outline, Config)) -> anyhow::Result<()> {
    let mode = loaded.1.dataplane.xdp_mode;
    if !loaded.1.only_writes() {
        require_capabilities(matches!(mode, XdpMode::Native | XdpMode::Generic))?;
    }
    abort_on_panic();
    raise_descriptor_limit();
    let run_dir = RunDir::lock(&options.run_dir)?;
    let runtime = runtime()?;
    let (signals, mut hangup) = {
        let _entered = runtime.enter();
        (Signals::catch()?, signal(SignalKind::hangup())?)
    };
    let ((control, inbox), (editor, jobs)) = (mpsc::channel(16), mpsc::channel(16));
    let importer = Importer::new(editor.clone());
    let imports = Imports::open(importer.clone(), run_dir.imports_path());
    let daemon = Daemon { control, editor };
    let (api, listener) = api::serve(run_dir.path(), daemon.clone())?;
    let paths = (&*options.config_path, &*options.state_dir);
    let editor = Editor::open(paths, loaded, imports, listener, daemon.control.clone())?;
    let given = editor.start(jobs)?;
    runtime.block_on(async {
        let mut control = Control::start(given, run_dir, importer).await?;
        notify::ready();
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                // The editor logs the outcome.
                let _ = daemon.edit(Edit::Reload).await;
            }
        });
        control.serve(signals, inbox).await;
        notify::stopping();
        drop(api);
        control.stop(options.retain).await
    })
}

/// Runs control for one command, with no API, until its `requests` end or a signal comes. It
/// leaves nothing behind, not even `path`, its run directory.
pub fn run_alone(
    path: &Path,
    config: Config,
    requests: mpsc::Receiver<Request>,
) -> anyhow::Result<()> {
    require_capabilities(false)?;
    let run_dir = RunDir::lock(path)?;
    runtime()?.block_on(async {
        let (signals, mut hangup) = (Signals::catch()?, signal(SignalKind::hangup())?);
        let mut control =
            Control::start(Given::of(Arc::new(config)), run_dir, Importer::default()).await?;
        let view = control.fabric.view();
        let mut vnis = control.config.tenants.iter().map(|tenant| tenant.vni);
        let taken =
            vnis.find(|&vni| view.link(&port_name(vni)).is_some() && view.port(vni).is_none());
        if taken.is_none() {
            tokio::select! {
                () = control.serve(signals, requests) => {}
                _ = hangup.recv() => {}
            }
        }
        control.stop(false).await?;
        std::fs::remove_dir_all(path)?;
        match taken {
            Some(vni) => bail!(
                "another evpulse has the monitor port {}; probe through it, with no source, or \
                 run `evpulse cleanup` if it has stopped",
                port_name(vni)
            ),
            None => Ok(()),
        }
    })
}

pub fn require_capabilities(for_xdp: bool) -> anyhow::Result<()> {
    let missing = evpulse_ebpf::missing_capabilities(for_xdp);
    ensure!(
        missing.is_empty(),
        "evpulse needs {}; run it as root, or grant that",
        missing.join(", ")
    );
    Ok(())
}

pub fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// A daemon with a dead thread would look alive and do nothing.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Each tenant and each receive queue takes a descriptor. If this fails, running out is reported
/// where it happens.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot get random numbers")?;
    Ok(bytes)
}

impl Control {
    async fn start(given: Given, run_dir: RunDir, importer: Importer) -> anyhow::Result<Self> {
        let config = given.config.clone();
        let mut handover = run_dir.take_over();
        let inherited = std::mem::take(&mut handover.outputs);
        let instance = Instance(u64::from_ne_bytes(random()?));
        let setup = Setup {
            instance,
            key: random()?,
            epoch: handover.epoch,
        };
        let mut control = Self {
            instance,
            generation: 1,
            given,
            member: None,
            refusal: None,
            handover,
            handover_error: None,
            fabric: Fabric::open(&run_dir.owner()).await?,
            health_table: HealthTable::new(instance),
            sources: Sources::default(),
            uplinks: Uplinks::new(&config.dataplane, evpulse_ebpf::pin_dir(&run_dir.owner())),
            probe: Probe::start(setup)?,
            publisher: Publisher::new(importer.clone()),
            importer,
            journal: Journal::default(),
            feed: None,
            pings: Default::default(),
            rejections: Default::default(),
            meter: Default::default(),
            watchdog: Watchdog::from_environment(),
            tidy_at: None,
            progress: clock::now(),
            tally: Tally::default(),
            config,
            run_dir,
        };
        control.enrol();
        control.configure(&inherited, clock::now());
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            host = control.config.name,
            monitors = control.health_table.monitor_count(),
            "started"
        );
        Ok(control)
    }

    /// Undoes the start, backwards: outputs, probes, advertisements, filter, ports.
    async fn stop(mut self, retain: bool) -> anyhow::Result<()> {
        tracing::info!(retain, "stopping");
        self.read_report_batches();
        let grace = retain.then_some(self.config.restart_grace);
        self.stand_down(retain);
        self.health_table.hand_over(grace, clock::now());
        self.publish();
        if self.publisher.is_empty() {
            self.leave_handover();
        }
        self.publisher.stop().await;
        self.probe.ask(Command::Stop).await;
        if retain {
            super::fleet::leave(self.member).await;
            self.uplinks.retain();
            return Ok(());
        }
        let kernel = self.fabric.kernel();
        for vni in self.sources.vnis() {
            // The cleanup below tries again, and reports.
            let _ = kernel.withdraw(vni).await;
        }
        // Another host may take a source as soon as its claim has gone.
        super::fleet::leave(self.member).await;
        let detached = self.uplinks.remove();
        kernel.cleanup().await?;
        detached
    }
}
