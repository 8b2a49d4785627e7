//! `evpulse doctor`. It only looks: the filter that it loads is attached to nothing.

mod backends;
mod fabric;
mod forwarding;
mod host;
mod host_routes;
mod installation;
mod nics;
mod report;
mod svi_routes;
mod tenant;
mod vips;

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use self::installation::Installation;
use self::report::{Check, Level, Report, SEE_LOG};
use super::client::Client;
use super::output::Reported;
use super::output::counted;
use super::output::print;
use super::output::print_json;
use crate::api::socket_path;
use crate::cli::dirs::Dirs;
use crate::failure::Failure;
use crate::report::host_faults::OVERLOAD_REMEDY;
use crate::schema::{HostFaultCause, Status, VipSummary};
use crate::state::{DrainFile, Store};
use evpulse_config::Config;
use evpulse_outputs::nftables::count_connections;

const PACKAGED_CONFIG: &str = "/etc/evpulse/evpulse.toml";

/// Check this host for what would stop evpulse, and say what to do
///
/// It looks at the kernel, privileges, devices, sources, routing, XDP, queues and conntrack, with or without
/// a running daemon, and changes nothing. The exit status is 1 if something is broken; a warning
/// leaves it 0.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  sudo evpulse doctor
  sudo evpulse doctor --config new.toml
  sudo evpulse doctor --json | jq '.findings[] | select(.level != \"ok\")'")]
pub struct Args {
    /// The config to check the host against [default: the running daemon's tenants, or else
    /// /etc/evpulse/evpulse.toml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let mut report = Report::default();
        let (running, status) = ask_daemon(&dirs.run_dir, &mut report);
        let packaged = Some(Path::new(PACKAGED_CONFIG));
        let packaged = packaged.filter(|path| status.is_none() && path.exists());
        let config = self.config.as_deref().or(packaged);
        let installation = Installation {
            config: load(config, &dirs.state_dir, &mut report)?,
            running,
            status,
        };
        host::examine(&installation, &mut report);
        let tenants = tenant::all(&installation);
        let snat = tenants.iter().flat_map(|it| it.snat).copied().collect();
        // Without them, the finding says that the kernel does not show it.
        let connections = count_connections(&snat).unwrap_or_default();
        give_up_net_admin()?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let uplinks = runtime.block_on(fabric::examine(
            &installation,
            &tenants,
            &connections,
            &dirs.run_dir,
            &mut report,
        ))?;
        nics::examine(&installation, &uplinks, &mut report);

        report.sort();
        match self.json {
            true => print_json(&report)?,
            false => print(|out| report.write(out))?,
        }
        let broken = report.count(Level::Broken);
        let faults = counted(broken, "fault");
        ensure!(broken == 0, Reported(format!("{faults} must be mended")));
        Ok(())
    }
}

/// The config in `file`, with what the API stored if a start could use that.
fn load(
    file: Option<&Path>,
    state_dir: &Path,
    report: &mut Report,
) -> anyhow::Result<Option<Config>> {
    let (alone, merged) = match file {
        Some(file) => {
            let loaded = evpulse_config::load(file)?;
            let alone = Some(loaded.config.clone());
            (
                alone,
                Store::open_with(state_dir, loaded).map(|it| Some(it.1.config())),
            )
        }
        None => (None, Store::open(state_dir).map(|_| None)),
    };
    let merged = merged.and_then(|config| DrainFile::open(state_dir).map(|_| config));
    merged.or_else(|error| {
        let denied = |error: &std::io::Error| error.kind() == ErrorKind::PermissionDenied;
        let refusal = error.downcast_ref::<Failure>();
        if let Some(clashes) = refusal.and_then(|it| it.body.details.as_ref()) {
            for clash in clashes.lines() {
                report.add(Check::State, Level::Broken, clash, &error.to_string());
            }
        } else if error.downcast_ref().is_some_and(denied) {
            let message = format!("cannot read {}", state_dir.display());
            report.add(
                Check::State,
                Level::Skipped,
                message,
                "run doctor with sudo",
            );
        } else {
            let message = format!("a start would fail: {}", error.root_cause());
            report.add(Check::State, Level::Broken, message, &error.to_string());
        }
        Ok(alone)
    })
}

/// Whether a daemon listens, and its status.
fn ask_daemon(run_dir: &Path, report: &mut Report) -> (bool, Option<Status>) {
    let refusal = UnixStream::connect(socket_path(run_dir)).err();
    let refusal = refusal.map(|error| error.kind());
    if let Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) = refusal {
        let message = format!("none is running in {}", run_dir.display());
        let remedy = "start it, or give its --run-dir";
        report.add(Check::Daemon, Level::Skipped, message, remedy);
        return (false, None);
    }
    let status: Status = match Client::new(run_dir).get("/v1/status", &()) {
        Ok(status) => status,
        Err(error) => {
            let (level, remedy) = match refusal {
                Some(ErrorKind::PermissionDenied) => (Level::Skipped, "run doctor with sudo"),
                _ => (Level::Broken, SEE_LOG),
            };
            report.add(Check::Daemon, level, format!("{error:#}"), remedy);
            return (true, None);
        }
    };
    let tenants = counted(status.tenants.len(), "tenant");
    let pools = counted(status.pools.len(), "pool");
    report.ok(Check::Daemon, format!("running with {tenants} and {pools}"));
    for fault in &status.host_faults {
        let check = match fault.cause {
            // It is looked at directly.
            HostFaultCause::ConntrackFull => continue,
            HostFaultCause::FilterMissed => Check::Xdp,
            HostFaultCause::StrayClaims => Check::Source,
            HostFaultCause::ConnectionLimit => Check::Daemon,
            HostFaultCause::NotForwarded => Check::Routing,
            HostFaultCause::BridgeFirewall
            | HostFaultCause::OutputFirewall
            | HostFaultCause::InputFirewall => Check::Firewall,
        };
        report.add(check, Level::Broken, &fault.problem, &fault.remedy);
    }
    let faults = Vec::from_iter(status.host_faults.iter().map(ToString::to_string));
    let has_own_finding =
        |it: &String| faults.contains(it) || it.starts_with(VipSummary::WARNING_PREFIX);
    for warning in status.warnings.iter().filter(|it| !has_own_finding(it)) {
        let (message, remedy) = match warning.strip_suffix(OVERLOAD_REMEDY) {
            Some(problem) => (problem.trim_end_matches("; "), OVERLOAD_REMEDY),
            None => (warning.as_str(), SEE_LOG),
        };
        report.add(Check::Daemon, Level::Warning, message, remedy);
    }
    for output in &status.outputs {
        match &output.error {
            Some(error) => {
                let message = format!("{}: {error}", output.name);
                report.add(Check::Outputs, Level::Broken, message, SEE_LOG);
            }
            None => report.ok(Check::Outputs, format!("{} is written", output.name)),
        }
    }
    vips::examine(&status, report);
    backends::examine(&status, time::OffsetDateTime::now_utc(), report);
    (true, Some(status))
}

/// Looking up a route would otherwise have the kernel resolve its next hop.
fn give_up_net_admin() -> anyhow::Result<()> {
    let mut held = capabilities(None)?;
    held.effective.remove(CapabilitySet::NET_ADMIN);
    Ok(set_capabilities(None, held)?)
}
