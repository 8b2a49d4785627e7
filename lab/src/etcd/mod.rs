//! A three-member etcd on the spine, which hosts reach over the underlay.

mod security;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::Signal;

pub use self::security::{PASSWORD, USER};
use crate::lab::Lab;
use crate::netns::Netns;
use crate::plan::{self, Family, Mac, SPINE};
use crate::process::{self, Process};
use crate::wait::{WAIT_TIMEOUT, wait_for};

pub const MEMBERS: usize = 3;
/// Of the first member; the others follow.
pub const CLIENT_PORT: u16 = 23790;
const PEER_PORT: u16 = 23800;

/// Dropping it kills its members, which are numbered from 0.
pub struct Etcd {
    netns: Netns,
    family: Family,
    secure: bool,
    /// Of each member's database, in bytes; 0 is etcd's default.
    quota: usize,
    members: [Option<Process>; MEMBERS],
}

/// The start of a config for `hv<host>`: its name, and the tenant `blue` with a source of its own.
pub fn observer_config(host: u8) -> String {
    let mac = Mac([0x02, 0x65, 0x76, 0, 0, host]);
    let [ipv4, ipv6] = Family::BOTH.map(|family| plan::backend_ip(family, 240 + host));
    format!(
        "name = \"hv{host}\"\n[[tenant]]\nname = \"blue\"\nvni = {}\n\
         source_mac = \"{mac}\"\nsource_ips = [\"{ipv4}\", \"{ipv6}\"]\n",
        plan::VNI
    )
}

impl Etcd {
    pub fn start(lab: &Lab) -> Result<Self> {
        let mut etcd = Self::new(lab, false);
        etcd.start_all()?;
        Ok(etcd)
    }

    /// As [`start`](Self::start), but a client needs a certificate, and [`USER`] with its
    /// [`PASSWORD`], who may use only the keys under `/evpulse/`.
    pub fn start_secure(lab: &Lab) -> Result<Self> {
        let mut etcd = Self::new(lab, true);
        etcd.make_certificates()?;
        etcd.start_all()?;
        etcd.require_users()?;
        Ok(etcd)
    }

    /// As [`start`](Self::start), but it takes no more writes once it holds `quota` bytes.
    pub fn start_small(lab: &Lab, quota: usize) -> Result<Self> {
        let mut etcd = Self::new(lab, false);
        etcd.quota = quota;
        etcd.start_all()?;
        Ok(etcd)
    }

    fn new(lab: &Lab, secure: bool) -> Self {
        Self {
            netns: lab.spine().clone(),
            family: Family::BOTH[usize::from(lab.host(1).vtep().is_ipv6())],
            secure,
            quota: 0,
            members: Default::default(),
        }
    }

    /// One of its files, such as `ca.pem`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.netns.path(&format!("etcd-{name}"))
    }

    pub fn address(&self, member: usize) -> SocketAddr {
        let ip = plan::loopback(self.family, SPINE);
        SocketAddr::new(ip, CLIENT_PORT + member as u16)
    }

    pub fn url(&self, member: usize) -> String {
        let address = self.address(member);
        format!("http{}://{address}", if self.secure { "s" } else { "" })
    }

    /// A `[fleet]` for this etcd. Keys that are appended to it join the table.
    pub fn config(&self) -> String {
        let urls: Vec<_> = (0..MEMBERS).map(|member| self.url(member)).collect();
        let credentials = self.secure.then(|| self.credentials());
        format!(
            "\n[fleet]\netcd = {urls:?}\n{}",
            credentials.unwrap_or_default()
        )
    }

    /// Starts the members that are not running, and waits until all of them serve.
    pub fn start_all(&mut self) -> Result<()> {
        let peer = |member| format!("http://127.0.0.1:{}", PEER_PORT + member as u16);
        let cluster: Vec<_> = (0..MEMBERS)
            .map(|it| format!("m{it}={}", peer(it)))
            .collect();
        for member in 0..MEMBERS {
            if self.members[member].is_some() {
                continue;
            }
            let mut command = self.netns.command("etcd");
            command.args(["--name", &format!("m{member}"), "--logger", "zap"]);
            command.args(["--log-level", "warn", "--bcrypt-cost", "4"]);
            command.args(["--quota-backend-bytes", &self.quota.to_string()]);
            command
                .arg("--data-dir")
                .arg(self.file(&format!("data{member}")));
            command.args(["--initial-cluster", &cluster.join(",")]);
            for (flag, url) in [
                ("--listen-peer-urls", peer(member)),
                ("--initial-advertise-peer-urls", peer(member)),
                ("--listen-client-urls", self.url(member)),
                ("--advertise-client-urls", self.url(member)),
            ] {
                command.args([flag, &url]);
            }
            if self.secure {
                self.require_certificates(&mut command);
            }
            self.members[member] = Some(self.netns.spawn(&format!("etcd{member}"), &mut command)?);
        }
        for member in 0..MEMBERS {
            let read = || process::run(&mut self.etcdctl(member, &["get", "/"]), "");
            wait_for("etcd to serve", WAIT_TIMEOUT, read)?;
        }
        Ok(())
    }

    pub fn kill(&mut self, member: usize) -> Result<()> {
        let mut process = self.members[member].take().context("it is not running")?;
        process.end(Signal::KILL).map(drop)
    }

    /// Freezes a member, or lets it go on.
    pub fn pause(&self, member: usize, on: bool) -> Result<()> {
        let process = self.members[member].as_ref();
        process.context("it is not running")?.pause(on)
    }

    /// Kills every member, and deletes its data.
    pub fn wipe(&mut self) -> Result<()> {
        self.members = Default::default();
        let remove = |member| fs::remove_dir_all(self.file(&format!("data{member}")));
        Ok((0..MEMBERS).try_for_each(remove)?)
    }

    fn etcdctl(&self, member: usize, args: &[&str]) -> Command {
        let mut command = self.netns.command("etcdctl");
        command.args(["--endpoints", &self.url(member)]);
        if self.secure {
            self.present_root(&mut command);
        }
        command.args(args);
        command
    }

    /// Runs `etcdctl`, with every right, against the first member that is running.
    pub fn ctl(&self, args: &[&str]) -> Result<String> {
        process::run(&mut self.etcdctl(self.running()?, args), "")
    }

    fn running(&self) -> Result<usize> {
        let member = self.members.iter().position(Option::is_some);
        member.context("no member is running")
    }

    /// Writes a value that may be too long for a command line.
    pub fn put(&self, key: &str, value: &str) -> Result<()> {
        process::run(&mut self.etcdctl(self.running()?, &["put", key]), value).map(drop)
    }

    /// It rises with each write.
    pub fn revision(&self) -> Result<u64> {
        let answer: serde_json::Value = serde_json::from_str(&self.ctl(&["get", "/", "-wjson"])?)?;
        let revision = answer["header"]["revision"].as_u64();
        revision.context("etcd gave no revision")
    }

    /// The member that leads.
    pub fn leader(&self) -> Result<usize> {
        let leads = |&member: &usize| {
            let status = process::run(&mut self.etcdctl(member, &["endpoint", "status"]), "");
            status.is_ok_and(|status| status.split(", ").nth(4) == Some("true"))
        };
        wait_for("etcd to have a leader", WAIT_TIMEOUT, || {
            (0..MEMBERS).find(leads).context("it has none")
        })
    }
}
