//! Starting the daemon's threads, and stopping them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use evpulse_config::{Config, Loaded};
use evpulse_engine::{ConfigChange, FabricView, Listing, Origin, XdpMode};
use evpulse_netlink::port_name;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use crate::control::Control;
use crate::editor::{Editor, Objects};
use crate::message::{Configuration, Daemon, Edit, Importer, Job, Request};
use crate::state::RunDir;
use crate::{api, notify, process};

const QUEUED_MESSAGES: usize = 16;
/// How long a stopping daemon waits for the editor to compact its files.
const EDITOR_STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct RunOptions {
    pub config_path: PathBuf,
    pub run_dir: PathBuf,
    pub state_dir: PathBuf,
    /// On SIGTERM, leave everything for the next start to adopt.
    pub retain: bool,
}

/// Resolves at SIGTERM or SIGINT. They are caught from the call on.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Runs the daemon until SIGTERM or SIGINT.
pub fn run(options: RunOptions, loaded: Loaded) -> anyhow::Result<()> {
    if !loaded.config.only_writes() {
        let mode = loaded.config.host.dataplane.xdp_mode;
        process::require_capabilities(matches!(mode, XdpMode::Native | XdpMode::Generic))?;
    }
    process::abort_on_panic();
    process::raise_descriptor_limit();
    let run_dir = RunDir::lock(&options.run_dir)?;
    let runtime = process::runtime()?;
    let (stop, mut hangup) = {
        let _entered = runtime.enter();
        (stop_signal()?, signal(SignalKind::hangup())?)
    };
    let (control, mut requests) = mpsc::channel(QUEUED_MESSAGES);
    let (editor, jobs) = mpsc::channel(QUEUED_MESSAGES);
    let (offers, offered) = std::sync::mpsc::channel();
    let importer = Importer {
        offers,
        editor: editor.clone(),
    };
    let daemon = Daemon {
        control: control.clone(),
        editor: editor.clone(),
    };

    let (api, mut listener) = api::serve(run_dir.path(), daemon.clone())?;
    let mut objects = Objects::open(loaded, &options.state_dir, run_dir.imports_path())?;
    listener.move_to(objects.catalog().host().http.listen)?;
    let first = objects.take_configuration().context("there is no config")?;
    let ovn_pools = objects.ovn_pools();
    let config_path = options.config_path;
    Editor {
        config_path,
        objects,
        listener,
        offers: offered,
        control,
    }
    .start(jobs)?;

    runtime.block_on(async {
        let mut control = Control::start(first, ovn_pools, &run_dir, Some(importer)).await?;
        notify::ready();
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                // The editor logs the outcome.
                let _ = daemon.submit(|reply| Job::Edit(Edit::Reload, reply)).await;
            }
        });
        control.serve(&mut requests, stop).await;
        notify::stopping();
        if !options.retain {
            control.hand_over(&mut requests).await;
        }
        drop(requests);
        drop(api);
        tokio::join!(control.stop(options.retain), stop_editor(editor)).0
    })
}

async fn stop_editor(editor: mpsc::Sender<Job>) {
    let (done, stopped) = oneshot::channel();
    let stop = async {
        let _ = editor.send(Job::Stop(done)).await;
        let _ = stopped.await;
    };
    let _ = tokio::time::timeout(EDITOR_STOP_TIMEOUT, stop).await;
}

/// Runs control for one command, with the tenants of `config` and no API, until its `requests` end
/// or a signal comes. It leaves nothing behind, not even `path`, its run directory.
pub fn run_alone(
    path: &Path,
    config: Config,
    mut requests: mpsc::Receiver<Request>,
) -> anyhow::Result<()> {
    process::require_capabilities(false)?;
    let run_dir = RunDir::lock(path)?;
    let listing = Listing {
        origin: Origin::File,
        rank: 0,
    };
    let tenants = config
        .tenants
        .iter()
        .map(|it| ConfigChange::PutTenant(it.clone(), listing));
    let first = Configuration {
        generation: 1,
        host: config.host.clone(),
        changes: tenants.collect(),
        import_warnings: Vec::new(),
    };
    process::runtime()?.block_on(async {
        let (stop, mut hangup) = (stop_signal()?, signal(SignalKind::hangup())?);
        let mut control = Control::start(first, Vec::new(), &run_dir, None).await?;
        let view = control.view();
        let mut vnis = config.tenants.iter().map(|tenant| tenant.vni);
        let taken = vnis.find(|&vni| view.port_obstacle(vni).is_some());
        if taken.is_none() {
            tokio::select! {
                () = control.serve(&mut requests, stop) => {}
                _ = hangup.recv() => {}
            }
        }
        drop(requests);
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
