//! A network namespace, and the ways to run things in it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::process::{self, Process};
use crate::shutdown::delay_shutdown;
use crate::wire::Wire;

pub(crate) const NETNS_DIR: &str = "/run/netns";

/// One of a lab's namespaces. The lab deletes it; this is only a handle.
#[derive(Clone, Debug)]
pub struct Netns {
    name: String,
    role: String,
    lab_dir: PathBuf,
}

impl Netns {
    pub(crate) fn full_name(lab: &str, role: &str) -> String {
        format!("evl-{lab}-{role}")
    }

    pub(crate) fn existing(lab: &str, role: &str, lab_dir: PathBuf) -> Self {
        Self {
            name: Self::full_name(lab, role),
            role: role.to_owned(),
            lab_dir,
        }
    }

    pub(crate) fn create(lab: &str, role: &str, lab_dir: PathBuf) -> Result<Self> {
        let netns = Self::existing(lab, role, lab_dir);
        process::run(Command::new("ip").args(["netns", "add", &netns.name]), "")?;
        netns.sysctl(&[
            // Interfaces say nothing unasked: no made-up address, no router solicitation.
            ("ipv6/conf/default/addr_gen_mode", "1"),
            ("ipv6/conf/default/accept_ra", "0"),
            // A new namespace inherits these from the machine.
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv4/ip_forward", "0"),
        ])?;
        netns.ip("link set lo up")?;
        Ok(netns)
    }

    /// The name that `ip netns` knows.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What this namespace is in its lab, such as `hv1` or `b11`.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// A path for a file of this namespace's. It is deleted with the lab.
    pub fn path(&self, file: &str) -> PathBuf {
        self.lab_dir.join(format!("{}-{file}", self.role))
    }

    /// Runs `work` on a thread inside the namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let file = File::open(Path::new(NETNS_DIR).join(&self.name))
            .with_context(|| format!("the namespace {} is gone", self.name))?;
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?;
                work()
            });
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// A command that will run in the namespace, with a `/sys` to match.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).arg(program);
        command
    }

    /// Runs a shell script, which stops at its first error, and returns what it printed.
    pub fn run(&self, script: &str) -> Result<String> {
        process::run(self.command("sh").args(["-ec", script]), "")
    }

    /// Starts a [`command`](Self::command) in the background. `label` names its log.
    pub fn spawn(&self, label: &str, command: &mut Command) -> Result<Process> {
        let _no_shutdown = delay_shutdown();
        // Born inside the namespace, the process can never be missed by the lab's clean-up.
        self.enter(|| Process::start(command, &self.path(&format!("{label}.log"))))
    }

    /// Runs `ip` commands, one a line, without the word `ip`.
    pub fn ip(&self, lines: &str) -> Result<String> {
        self.tool("ip -batch -", lines)
    }

    /// Runs `bridge` commands, one a line, without the word `bridge`.
    pub fn bridge(&self, lines: &str) -> Result<String> {
        self.tool("bridge -batch -", lines)
    }

    /// Runs an nftables script as one transaction.
    pub fn nft(&self, script: &str) -> Result<String> {
        self.tool("nft -f -", script)
    }

    /// Sets kernel parameters, named by their paths below `/proc/sys/net`.
    pub fn sysctl(&self, settings: &[(&str, &str)]) -> Result<()> {
        self.enter(|| {
            settings.iter().try_for_each(|(key, value)| {
                fs::write(Path::new("/proc/sys/net").join(key), value)
                    .with_context(|| format!("{}: cannot set net/{key} to {value}", self.role))
            })
        })
    }

    /// Opens an interface for capture and injection.
    pub fn wire(&self, interface: &str) -> Result<Wire> {
        self.enter(|| Wire::open(interface))
            .with_context(|| format!("{}: cannot open {interface}", self.role))
    }

    /// A kernel that has it turns it on in each new namespace.
    pub fn disable_bridge_netfilter(&self) -> Result<()> {
        let script = "for key in /proc/sys/net/bridge/bridge-nf-call-ip*; do [ ! -e $key ] || echo 0 >$key; done";
        self.run(script).map(drop)
    }

    pub(crate) fn enable_forwarding(&self) -> Result<()> {
        self.sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")])
    }

    /// Runs a program that needs no `/sys`, which saves the mounts of `ip netns exec`.
    pub(crate) fn tool(&self, command_line: &str, input: &str) -> Result<String> {
        let mut words = command_line.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        self.enter(|| process::run(&mut command, input))
            .with_context(|| format!("in {}", self.role))
    }
}
