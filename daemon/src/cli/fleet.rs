//! `evpulse fleet`.

use std::io::{self, Write};

use super::client::Client;
use super::columns::{BAD, Cell, Columns, FAINT, GOOD, PLAIN, STRONG, WARNING, cell, printable};
use super::dirs::Dirs;
use super::output::counted;
use super::output::print;
use super::output::print_json;
use crate::schema::FleetHost;
use crate::schema::FleetReport;
use evpulse_engine::fleet::Participation;

/// Of one host. The JSON has all.
const SHOWN_VIPS: usize = 4;

/// List the fleet's hosts, their load and VIPs, and the writer of each shared output
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  evpulse fleet
  evpulse fleet --json | jq -r .writers.ovn")]
pub struct Args {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self, dirs: &Dirs) -> anyhow::Result<()> {
        let fleet: FleetReport = Client::new(&dirs.run_dir).get("/v1/fleet", &())?;
        match self.json {
            true => print_json(&fleet),
            false => print(|out| write_fleet(out, &fleet)),
        }
    }
}

fn write_fleet(out: &mut dyn Write, fleet: &FleetReport) -> io::Result<()> {
    for host in fleet.hosts.iter().filter(|it| it.drained) {
        let name = printable(host.name.clone());
        writeln!(
            out,
            "{WARNING}drained{WARNING:#}: {name} hands its VIPs over; `evpulse undrain --host` there ends that"
        )?;
    }
    let vips = match fleet.hosts.iter().any(|it| !it.vips.is_empty()) {
        true => "VIPS",
        false => "",
    };
    let titles = [
        "HOST", "STATE", "TENANTS", "POOLS", "BACKENDS", "WRITES", "VERSION", vips,
    ];
    let rows = fleet.hosts.iter().map(|host| row(host, fleet));
    Columns::fit(titles, rows.clone()).write(out, "", rows)?;
    let (pools, it) = (counted(fleet.pools, "pool"), &fleet.backends);
    writeln!(
        out,
        "\n{pools}; backends: {} up, {} down, {} without quorum, {} disputed",
        it.up, it.down, it.no_quorum, it.disputed
    )?;
    for warning in fleet.warnings.iter().cloned().map(printable) {
        writeln!(out, "{WARNING}warning{WARNING:#}: {warning}")?;
    }
    Ok(())
}

fn row(host: &FleetHost, fleet: &FleetReport) -> [Cell; 8] {
    let vips = host.vips.iter().take(SHOWN_VIPS);
    let mut vips = Vec::from_iter(vips.map(|it| it.address.to_string())).join(",");
    if let more @ 1.. = host.vips.len().saturating_sub(SHOWN_VIPS) {
        vips += &format!(" and {more} more");
    }
    let writers = fleet.writers.iter().filter(|it| *it.1 == host.name);
    let outputs: Vec<_> = writers.map(|(output, _)| output.as_str()).collect();
    [
        cell(&host.name, STRONG),
        match host.tenants.values().max() {
            Some(part @ Participation::Observing) => cell(part, GOOD),
            Some(part @ Participation::Waiting) => cell(part, WARNING),
            Some(part @ Participation::Isolated) => cell(part, BAD),
            None => cell("-", FAINT),
        },
        cell(host.tenants.len(), PLAIN),
        cell(host.pools, PLAIN),
        cell(host.backends, PLAIN),
        match outputs.is_empty() {
            true => cell("-", FAINT),
            false => cell(outputs.join(","), PLAIN),
        },
        cell(&host.version, PLAIN),
        cell(vips, PLAIN),
    ]
}
