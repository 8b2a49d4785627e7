//! `evpulse cleanup`.

use evpulse_netlink::port_name;

use super::columns::printable;
use super::dirs::Dirs;
use super::output::counted;
use super::output::print;
use super::output::print_json;
use crate::cleanup::cleanup;

/// Remove what a daemon left on this host after a crash, or a stop with --retain
///
/// That is its sources, monitor ports, XDP filter, nftables table and last selection. What was
/// stored through the API stays. It refuses while the daemon runs, and only lists what belongs to
/// another run directory.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  systemctl stop evpulse && evpulse cleanup
  evpulse cleanup --run-dir /run/evpulse-test --json")]
pub struct Args {
    /// Print what was removed, and what others have, as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let cleaned = cleanup(&dirs.run_dir)?;
        if self.json {
            return print_json(&cleaned);
        }
        let sources = counted(cleaned.vnis.len(), "source");
        let table = match cleaned.table {
            true => "removed its nftables table",
            false => "touched no nftables table",
        };
        print(|out| {
            let run_dir = dirs.run_dir.display();
            writeln!(out, "withdrew {sources} of {run_dir}, and {table}")?;
            for (other, vnis) in &cleaned.others {
                let other = printable(other.clone());
                let ports: Vec<_> = vnis.iter().copied().map(port_name).collect();
                writeln!(out, "the run directory {other} has {}", ports.join(", "))?;
                writeln!(
                    out,
                    "  if its daemon has stopped: evpulse cleanup --run-dir {other}"
                )?;
            }
            Ok(())
        })
    }
}
