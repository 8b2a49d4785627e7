//! `evpulse validate`.

use std::path::PathBuf;

use super::dirs::Dirs;
use super::output::counted;
use super::output::print;
use super::output::print_json;
use crate::state::{DrainFile, Store};
use evpulse_config::Draft;
use evpulse_config::Loaded;

/// Check a config, without privileges and without touching the host
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse validate --config /etc/evpulse/evpulse.toml
  sudo -u evpulse evpulse validate --config /etc/evpulse/evpulse.toml --stored
  evpulse validate --config /etc/evpulse/evpulse.toml --json | jq '.pool[].check'")]
pub struct Args {
    /// The config file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Also check it against what the API stored in --state-dir, as a start does
    #[arg(long)]
    stored: bool,
    /// Print the config with its defaults filled in, or its problems, as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let (draft, mut config) = Draft::load(&self.config)?;
        if self.stored {
            let loaded = Loaded::new(self.config.display().to_string(), &draft, &config);
            config = Store::open_with(&dirs.state_dir, loaded)?.1.config();
            DrainFile::open(&dirs.state_dir)?;
        }
        for warning in config
            .pools
            .iter()
            .flat_map(|it| config.host.pool_warnings(it))
        {
            eprintln!("warning: {warning}");
        }
        if self.json {
            return print_json(&draft);
        }
        let backends = config.pools.iter().map(|pool| pool.backends.len()).sum();
        let elsewhere = config.tenants.iter().filter(|it| it.source.is_none());
        print(|out| {
            writeln!(
                out,
                "{} is valid: {}, {}, {}",
                self.config.display(),
                counted(config.tenants.len(), "tenant"),
                counted(config.pools.len(), "pool"),
                counted(backends, "backend"),
            )?;
            match elsewhere.count() {
                0 => Ok(()),
                count => writeln!(
                    out,
                    "this host, {:?}, leaves {} to other hosts",
                    config.host.name,
                    counted(count, "tenant"),
                ),
            }
        })
    }
}
