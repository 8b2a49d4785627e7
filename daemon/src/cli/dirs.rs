//! The options that every command has.

use std::path::PathBuf;

/// The folders that a daemon and its commands share.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Dirs {
    /// The folder of the daemon's API socket and lock
    #[arg(long, global = true, value_name = "DIR", env = "EVPULSE_RUN_DIR")]
    #[arg(default_value = "/run/evpulse")]
    pub run_dir: PathBuf,
    /// The folder of what the daemon keeps across reboots
    #[arg(long, global = true, value_name = "DIR", env = "EVPULSE_STATE_DIR")]
    #[arg(default_value = "/var/lib/evpulse")]
    pub state_dir: PathBuf,
}
