//! `evpulse run`.

use std::path::PathBuf;

use super::dirs::Dirs;
use crate::logging::{self, Format, Level};
use crate::service::{self, RunOptions};

/// Run the daemon in the foreground
///
/// SIGHUP reloads the config. SIGTERM withdraws the sources and removes what evpulse added.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse run --config /etc/evpulse/evpulse.toml
  evpulse run --config /etc/evpulse/evpulse.toml --retain --log-format json")]
pub struct Args {
    /// The config file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// On SIGTERM, leave everything in place for the next start to adopt
    #[arg(long)]
    retain: bool,
    /// How the log on standard error is written
    #[arg(
        long,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,
    /// The least that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        evpulse_ebpf::keep_heap_small();
        let loaded = evpulse_config::load(&self.config)?;
        let _log = logging::init(self.log_format, self.log_level)?;
        let options = RunOptions {
            config_path: self.config,
            run_dir: dirs.run_dir.clone(),
            state_dir: dirs.state_dir.clone(),
            retain: self.retain,
        };
        service::run(options, loaded)
    }
}
