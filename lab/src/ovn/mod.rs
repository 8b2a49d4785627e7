//! OVN in the lab: Debian sid's or Debian experimental's, which `scripts/sid` unpacks.

mod central;
mod chassis;
mod interconnect;
mod vswitch;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

pub use self::central::{Central, Monitor};
pub use self::chassis::Chassis;
pub use self::interconnect::Interconnect;
pub(crate) use self::vswitch::Vswitch;
use crate::netns::Netns;
use crate::process::{self, Process};
use crate::wait::{WAIT_TIMEOUT, wait_for};

const PACKAGES: [&str; 5] = [
    "openvswitch-switch",
    "ovn-central",
    "ovn-host",
    "ovn-ic",
    "ovn-ic-db",
];
const FOLDER_VARIABLES: [&str; 8] = [
    "OVS_RUNDIR",
    "OVS_LOGDIR",
    "OVS_DBDIR",
    "OVS_SYSCONFDIR",
    "OVN_RUNDIR",
    "OVN_LOGDIR",
    "OVN_DBDIR",
    "OVN_SYSCONFDIR",
];

/// The Debian suite that OVN comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    Sid,
    /// Its OVN is later than 26.03, so its northd makes each `Service_Monitor` row `offline`.
    Experimental,
}

impl Suite {
    /// The one that `OVN_SUITE` names, and otherwise sid.
    pub fn usual() -> Result<Self> {
        match std::env::var("OVN_SUITE").unwrap_or_default().as_str() {
            "" | "sid" => Ok(Self::Sid),
            "experimental" => Ok(Self::Experimental),
            other => bail!("OVN_SUITE is {other:?}; set it to sid or experimental"),
        }
    }
}

/// OVN's and Open vSwitch's programs in a namespace, with one folder for all their files, so that
/// none can reach an installation on the machine.
#[derive(Clone)]
struct Shell {
    netns: Netns,
    dir: PathBuf,
    /// The packages' `/usr`.
    usr: PathBuf,
    /// What `ovn-sbctl` connects to.
    southbound: String,
}

impl Shell {
    fn new(netns: &Netns, suite: Suite) -> Result<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/sid");
        let option = (suite == Suite::Experimental).then_some("--experimental");
        let sid = process::run(Command::new(script).args(option).args(PACKAGES), "")?;
        let (sid, dir) = (Path::new(sid.trim()), netns.path("ovn"));
        fs::create_dir_all(dir.join("bin"))?;
        // The rest of sid's programs, such as its `ip`, must not hide the machine's.
        for program in fs::read_dir(sid.join("bin"))? {
            let program = program?;
            if program.file_name().as_encoded_bytes().starts_with(b"ov") {
                symlink(program.path(), dir.join("bin").join(program.file_name()))?;
            }
        }
        Ok(Self {
            netns: netns.clone(),
            southbound: format!("unix:{}/sb0.sock", dir.display()),
            usr: sid.join("root/usr"),
            dir,
        })
    }

    /// A script that runs in the folder, with `$USR` set.
    fn command(&self, script: &str) -> Command {
        let (dir, path) = (
            self.dir.display(),
            std::env::var("PATH").unwrap_or_default(),
        );
        let mut command = self.netns.command("bash");
        command.args(["-euc", script]).current_dir(&self.dir);
        command.envs(FOLDER_VARIABLES.map(|name| (name, &self.dir)));
        command.env("PATH", format!("{dir}/bin:{path}"));
        command.env("USR", &self.usr);
        command.env("OVN_NB_DB", format!("unix:{dir}/nb.sock"));
        command.env("OVN_SB_DB", &self.southbound);
        command.env("OVS_CTL_TIMEOUT", WAIT_TIMEOUT.as_secs().to_string());
        command
    }

    fn run(&self, script: &str) -> Result<String> {
        process::run(&mut self.command(script), "")
    }

    /// Starts a daemon, which `ovs-appctl -t $PWD/NAME.ctl` then reaches.
    fn daemon(&self, name: &str, command_line: &str) -> Result<Process> {
        let script = format!("exec {command_line} --unixctl=$PWD/{name}.ctl");
        let mut daemon = self.netns.spawn(name, &mut self.command(&script))?;
        let ask = format!("ovs-appctl -t $PWD/{name}.ctl version");
        let exit = wait_for(&format!("{name} to start"), WAIT_TIMEOUT, || {
            match daemon.exit_status()? {
                None => self.run(&ask).map(|_| None),
                exit => Ok(exit),
            }
        })?;
        ensure!(exit.is_none(), "{name} ended: {}", daemon.log());
        Ok(daemon)
    }
}
