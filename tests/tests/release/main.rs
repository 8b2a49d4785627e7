//! Today's evpulse takes over from the released one: its files, its records and its traffic.
//!
//! The ignored tests run a build of the release, which `scripts/matrix` gives them.

mod announcing;
mod drains;
mod fixtures;
mod mixed_fleet;
mod ovn_mixed_fleet;
mod record;
mod reports;
mod stored;
mod traffic;
mod upgrade;

use std::path::PathBuf;

use anyhow::{Context, Result};
use evpulse_lab::{Daemon, Netns};

fn release_binary() -> Result<PathBuf> {
    let path = std::env::var_os("EVPULSE_RELEASE_BIN");
    let path = path.context("set EVPULSE_RELEASE_BIN to what scripts/build-release prints")?;
    Ok(path.into())
}

/// An installation of the release, not yet started.
fn install_release(netns: &Netns, config: &str) -> Result<Daemon> {
    let mut daemon = Daemon::new(netns, config)?;
    daemon.set_binary(release_binary()?);
    Ok(daemon)
}

/// Runs `evpulse apply` with `flags` on `text`.
fn apply(daemon: &Daemon, flags: &[&str], text: &str) -> Result<()> {
    let file = daemon.config_path().with_extension("applied");
    std::fs::write(&file, text)?;
    let file = file.to_string_lossy();
    daemon.cli(&[&["apply", &file], flags].concat()).map(drop)
}
