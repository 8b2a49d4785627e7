//! Debian's ifupdown2 on one host, as Proxmox VE uses it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::netns::Netns;
use crate::process;

/// The add-ons that a VTEP needs. Others load kernel modules or look for the machine's services.
const ADDONS: [&str; 6] = ["link", "vxlan", "bridge", "vrf", "address", "usercmds"];

/// Every folder that ifupdown2 writes is the host's own. `/run` is last, since it holds the others.
const WITH_PRIVATE_FOLDERS: &str = r#"
    mount -n --bind "$1/network" /etc/network
    [ ! -d /etc/iproute2 ] || mount -n --bind "$1/iproute2" /etc/iproute2
    mount -n --bind "$1/state" /var/tmp
    mount -n --bind "$1/run" /run
    PATH=/run/bin:$PATH exec bash -ec "$2""#;

/// An installation of ifupdown2 that sees one host's network, its own `/etc/network`, and no
/// other process.
pub struct Ifupdown2 {
    netns: Netns,
    dir: PathBuf,
}

impl Ifupdown2 {
    /// Gives the host an `/etc/network/interfaces` with this text, and applies nothing yet.
    pub fn new(netns: &Netns, interfaces: &str) -> Result<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/ifupdown2");
        let package = process::run(&mut Command::new(script), "")?;
        let (package, dir) = (Path::new(package.trim()), netns.path("ifupdown2"));
        let folders = [
            "network/ifupdown2",
            "iproute2/rt_tables.d",
            "state",
            "run/bin",
            "run/network",
        ];
        for folder in folders {
            fs::create_dir_all(dir.join(folder))?;
        }
        // The program acts by the name that it is called with.
        let program = package.join("usr/share/ifupdown2/__main__.py");
        std::os::unix::fs::symlink(program, dir.join("run/bin/ifreload"))?;
        // Without these names, ifupdown2 cannot read the output of `ip rule`.
        fs::write(dir.join("iproute2/rt_tables"), "255 local\n254 main\n")?;

        let (shipped, own) = (package.join("etc/network/ifupdown2"), dir.join(folders[0]));
        fs::copy(shipped.join("ifupdown2.conf"), own.join("ifupdown2.conf"))?;
        let steps = fs::read_to_string(shipped.join("addons.conf"))?;
        let needed = |step: &&str| step.split(',').any(|word| ADDONS.contains(&word));
        let steps: Vec<_> = steps.lines().filter(needed).collect();
        fs::write(own.join("addons.conf"), steps.join("\n") + "\n")?;
        fs::write(dir.join("network/interfaces"), interfaces)?;
        Ok(Self {
            netns: netns.clone(),
            dir,
        })
    }

    /// Runs a shell script that may call `ifreload`, and returns what it printed.
    pub fn run(&self, script: &str) -> Result<String> {
        let mut command = self.netns.command("unshare");
        // When it moves an interface into a VRF, ifupdown2 ends the SSH sessions that it finds.
        command.args(["--pid", "--kill-child", "--mount-proc"]);
        command.args(["sh", "-ec", WITH_PRIVATE_FOLDERS, "sh"]);
        process::run(command.arg(&self.dir).arg(script), "")
    }
}
