//! A private BPF file system, in which evpulse's filter stays pinned from one start to the next.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::netns::Netns;
use crate::process::{self, Process};
use crate::wait::{WAIT_TIMEOUT, wait_for};

/// A mount namespace with a bpffs of its own. Dropping it ends the process that keeps it alive.
pub struct Bpffs(Process);

impl Bpffs {
    pub fn mount(netns: &Netns) -> Result<Self> {
        let script = "mount -t bpf -o mode=755 bpf /sys/fs/bpf; echo mounted; exec sleep infinity";
        let holder = netns.spawn("bpffs", netns.command("sh").args(["-ec", script]))?;
        wait_for("a bpffs to be mounted", WAIT_TIMEOUT, || {
            ensure!(holder.log() == "mounted\n", "{}", holder.log());
            Ok(())
        })?;
        Ok(Self(holder))
    }

    /// The words that run a command among these mounts, for [`crate::Daemon::set_launcher`].
    pub fn launcher(&self) -> Vec<String> {
        let target = format!("--target={}", self.0.pid());
        vec!["nsenter".into(), "--mount".into(), target]
    }

    /// What evpulse has pinned, with inode numbers: a link that is made anew gets another.
    pub fn pins(&self) -> Result<String> {
        let mut find = Command::new("find");
        find.arg(format!("/proc/{}/root/sys/fs/bpf", self.0.pid()));
        find.args(["-mindepth", "2", "-type", "f", "-printf", "%i %P\\n"]);
        process::run(&mut find, "")
    }
}
