//! `evpulse cleanup`.

use super::{Dirs, counted, print, print_json};
use crate::control;

/// Remove what a daemon left on this host after a crash, or a stop with --retain
///
/// That is its sources, monitor ports, XDP filter, nftables table and last selection. What was
/// stored through the API stays. It refuses while the daemon runs.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  systemctl stop evpulse && evpulse cleanup
  evpulse cleanup --run-dir /run/evpulse-test --json")]
pub struct Args {
    /// Print the VNIs whose source was withdrawn as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let vnis = control::cleanup(&dirs.run_dir)?;
        if self.json {
            return print_json(&serde_json::json!({ "vnis": vnis }));
        }
        let sources = counted(vnis.len(), "source");
        print(|out| writeln!(out, "withdrew {sources}; nothing is left on this host"))
    }
}
