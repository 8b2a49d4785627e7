//! OVN's interconnect: its two databases, and an ovn-ic for each availability zone.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Central, Shell, Suite};
use crate::netns::Netns;
use crate::process::Process;
use crate::wait::{WAIT_TIMEOUT, wait_for};

pub struct Interconnect {
    shell: Shell,
    /// `None` while it is stopped.
    southbound: Option<Process>,
    daemons: Vec<Process>,
}

impl Interconnect {
    /// Starts the databases in a namespace that has no [`Central`].
    pub fn start(netns: &Netns) -> Result<Self> {
        Self::of_suite(netns, Suite::usual()?)
    }

    /// As [`start`](Self::start), whatever `OVN_SUITE` says.
    pub fn of_suite(netns: &Netns, suite: Suite) -> Result<Self> {
        let shell = Shell::new(netns, suite)?;
        shell.run(
            "for db in ic-nb ic-sb; do ovsdb-tool create $db.db $USR/share/ovn/ovn-$db.ovsschema; done",
        )?;
        let northbound = "ovsdb-server ic-nb.db --remote=punix:$PWD/ic-nb.sock";
        let mut interconnect = Self {
            daemons: vec![shell.daemon("ic-nb", northbound)?],
            southbound: None,
            shell,
        };
        interconnect.start_southbound()?;
        Ok(interconnect)
    }

    /// Makes `central` the availability zone `name`, and waits until its ovn-ic has registered that.
    pub fn join(&mut self, central: &Central, name: &str) -> Result<()> {
        central.run(&format!("ovn-nbctl set NB_Global . name={name}"))?;
        let command = format!(
            "ovn-ic --ovnnb-db=$OVN_NB_DB --ovnsb-db=$OVN_SB_DB --ic-nb-db=unix:{} --ic-sb-db={}",
            self.path("ic-nb.sock").display(),
            self.unix()
        );
        self.daemons.push(central.shell.daemon("ic", &command)?);
        wait_for(&format!("the zone {name} to join"), WAIT_TIMEOUT, || {
            let zones = self.sbctl("--bare --columns=name list Availability_Zone")?;
            ensure!(zones.lines().any(|it| it == name), "there are {zones:?}");
            Ok(())
        })
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.shell.dir.join(file)
    }

    /// The Unix socket of the interconnect's Southbound database, which every namespace can reach.
    pub fn unix(&self) -> String {
        format!("unix:{}", self.path("ic-sb.sock").display())
    }

    /// Runs `ovn-ic-sbctl` with these arguments, as bash reads them.
    pub fn sbctl(&self, arguments: &str) -> Result<String> {
        (self.shell).run(&format!("ovn-ic-sbctl --db={} {arguments}", self.unix()))
    }

    pub fn start_southbound(&mut self) -> Result<()> {
        self.start_southbound_with("")
    }

    /// Starts the Southbound server with further `options` of ovsdb-server.
    pub fn start_southbound_with(&mut self, options: &str) -> Result<()> {
        let command = format!("ovsdb-server ic-sb.db --remote=punix:$PWD/ic-sb.sock {options}");
        self.southbound = Some(self.shell.daemon("ic-sb", &command)?);
        Ok(())
    }

    pub fn kill_southbound(&mut self) {
        self.southbound = None;
    }

    /// Freezes the Southbound server, or lets it go on.
    pub fn pause_southbound(&self, on: bool) -> Result<()> {
        let server = self.southbound.as_ref();
        server.context("the server is stopped")?.pause(on)
    }
}
