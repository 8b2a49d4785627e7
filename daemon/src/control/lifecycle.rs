//! Starting and stopping the daemon.

use std::sync::Arc;

use anyhow::{Context, ensure};
use evpulse_engine::board::Board;
use evpulse_engine::message::{Instance, Tally};
use evpulse_engine::prober::Setup;
use evpulse_netlink::Fabric;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::journal::Journal;
use super::reload::Reloader;
use super::sources::Sources;
use super::uplinks::Uplinks;
use super::{Control, RunOptions};
use crate::config::{Config, XdpMode};
use crate::output::Publisher;
use crate::probe::{Command, Probe};
use crate::run_dir::RunDir;
use crate::{api, clock};

pub struct Signals {
    pub terminate: Signal,
    pub interrupt: Signal,
    pub hangup: Signal,
}

/// Runs the daemon until SIGTERM or SIGINT.
pub fn run(options: &RunOptions, config: Config) -> anyhow::Result<()> {
    let needs_xdp = matches!(
        config.dataplane.xdp_mode,
        XdpMode::Native | XdpMode::Generic
    );
    let missing = evpulse_ebpf::missing_capabilities(needs_xdp);
    ensure!(
        missing.is_empty(),
        "evpulse needs {}; run it as root, or grant that",
        missing.join(", ")
    );
    abort_on_panic();
    raise_descriptor_limit();
    let run_dir = RunDir::lock(&options.run_dir)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let signals = Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        };
        let (requests, inbox) = mpsc::channel(16);
        let api = api::serve(run_dir.path(), requests)?;
        let mut control = Control::start(options, config, run_dir).await?;
        control.serve(signals, inbox).await;
        drop(api);
        control.stop(options.retain).await
    })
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
    async fn start(options: &RunOptions, config: Config, run_dir: RunDir) -> anyhow::Result<Self> {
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
            generation: 0,
            reloader: Reloader::new(options.config_path.clone()),
            handover,
            handover_error: None,
            fabric: Fabric::open(&run_dir.owner()).await?,
            board: Board::new(instance),
            sources: Sources::default(),
            uplinks: Uplinks::new(&config.dataplane, evpulse_ebpf::pin_dir(&run_dir.owner())),
            probe: Probe::start(setup)?,
            publisher: Publisher::default(),
            journal: Journal::default(),
            progress: clock::now(),
            tally: Tally::default(),
            config: Arc::new(config),
            run_dir,
        };
        control.configure(&inherited, clock::now());
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            host = control.config.name,
            monitors = control.board.monitor_count(),
            "started"
        );
        Ok(control)
    }

    /// Undoes the start, backwards: outputs, probes, advertisements, filter, ports.
    async fn stop(mut self, retain: bool) -> anyhow::Result<()> {
        tracing::info!(retain, "stopping");
        self.read_bulletins();
        let grace = retain.then_some(self.config.restart_grace);
        self.board.hand_over(grace, clock::now());
        self.publish();
        self.publisher.stop().await;
        self.probe.ask(Command::Stop).await;
        if retain {
            self.uplinks.retain();
            return Ok(());
        }
        let kernel = self.fabric.kernel();
        for vni in self.sources.vnis() {
            // The cleanup below tries again, and reports.
            let _ = kernel.withdraw(vni).await;
        }
        let detached = self.uplinks.remove();
        kernel.cleanup().await?;
        detached
    }
}
