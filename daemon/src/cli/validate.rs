//! `evpulse validate`.

use std::path::PathBuf;

use super::{counted, print, print_json};
use crate::config::Draft;

/// Check a config, without privileges and without touching the host
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse validate --config /etc/evpulse/evpulse.toml
  evpulse validate --config /etc/evpulse/evpulse.toml --json | jq '.pool[].check'")]
pub struct Args {
    /// The config file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Print the config with its defaults filled in, or its problems, as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<()> {
        let loaded = Draft::load(&self.config);
        if self.json {
            match &loaded {
                Ok((draft, _)) => return print_json(draft),
                Err(errors) => print_json(errors)?,
            }
        }
        let (_, config) = loaded?;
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
                    config.name,
                    counted(count, "tenant"),
                ),
            }
        })
    }
}
