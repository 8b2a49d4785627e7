//! The HAProxy on `PATH`, as a master with a worker, which is how systemd runs it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::netns::Netns;
use crate::process::Process;
use crate::wait::{WAIT_TIMEOUT, expect_statuses, wait_for, wait_until};

/// An installation of HAProxy on a host. Dropping it kills its processes.
pub struct Haproxy {
    netns: Netns,
    master: Option<Process>,
}

impl Haproxy {
    /// Makes its [`dir`](Self::dir), and starts nothing yet.
    pub fn new(netns: &Netns) -> Result<Self> {
        let (netns, master) = (netns.clone(), None);
        let haproxy = Self { netns, master };
        fs::create_dir(haproxy.dir())?;
        Ok(haproxy)
    }

    /// What stands for both `/etc/haproxy` and `/run/haproxy`.
    pub fn dir(&self) -> PathBuf {
        self.netns.path("haproxy")
    }

    /// Where its config must put a `stats socket` with `level admin`.
    pub fn socket(&self) -> PathBuf {
        self.dir().join("admin.sock")
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir().join("haproxy.cfg")
    }

    /// Starts it on the file at [`config_path`](Self::config_path), and waits until it answers.
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.master.is_none(), "HAProxy is running already");
        let mut command = self.netns.command("haproxy");
        command.args(["-W", "-db", "-f"]).arg(self.config_path());
        self.master = Some(self.netns.spawn("haproxy", &mut command)?);
        wait_for("HAProxy to answer", WAIT_TIMEOUT, || self.worker()).map(drop)
    }

    /// Has it read its config again, and waits until only the new worker takes connections.
    pub fn reload(&self) -> Result<()> {
        let old = self.start_new_worker()?;
        wait_until("the old worker to end", WAIT_TIMEOUT, || {
            Ok(!fs::exists(format!("/proc/{old}"))?)
        })
    }

    /// Has it read its config again, and returns the id of the old worker, which lives on while it
    /// has connections.
    pub fn start_new_worker(&self) -> Result<u32> {
        let (master, old) = (self.master()?, self.worker()?);
        // The master executes itself again after it has forked a worker, and meanwhile drops the signal.
        wait_until("HAProxy's master to take signals", WAIT_TIMEOUT, || {
            master.handles(Signal::USR2)
        })?;
        master.signal(Signal::USR2)?;
        wait_until("a new worker", WAIT_TIMEOUT, || Ok(self.worker()? != old))?;
        Ok(old)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.master = None;
        wait_until("HAProxy's worker to end", WAIT_TIMEOUT, || {
            Ok(UnixStream::connect(self.socket()).is_err())
        })
    }

    /// Freezes it, or lets it go on.
    pub fn pause(&self, on: bool) -> Result<()> {
        self.signal(if on { Signal::STOP } else { Signal::CONT })
    }

    /// Runs a line of commands on its runtime API.
    pub fn command(&self, line: &str) -> Result<String> {
        let mut stream = UnixStream::connect(self.socket())?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        stream.write_all(format!("{line}\n").as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        Ok(answer)
    }

    /// What `show stat` says of each `BACKEND/SERVER`: `no check`, `DOWN`, `MAINT` and so on.
    pub fn statuses(&self) -> Result<BTreeMap<String, String>> {
        const STATUS_COLUMN: usize = 17;
        let rows = self.command("show stat -1 4 -1")?;
        let statuses = rows.lines().skip(1).filter_map(|row| {
            let fields: Vec<_> = row.split(',').collect();
            let status = (*fields.get(STATUS_COLUMN)?).to_owned();
            Some((format!("{}/{}", fields[0], fields[1]), status))
        });
        Ok(statuses.collect())
    }

    /// Fails unless each `BACKEND/SERVER` has its status.
    pub fn expect(&self, wanted: &[(&str, &str)]) -> Result<()> {
        expect_statuses(&self.statuses()?, wanted)
    }

    /// Waits until each `BACKEND/SERVER` has its status, all at once.
    pub fn wait(&self, wanted: &[(&str, &str)]) -> Result<()> {
        wait_for("HAProxy's servers", WAIT_TIMEOUT, || self.expect(wanted))
    }

    fn worker(&self) -> Result<u32> {
        let info = self.command("show info")?;
        let pid = info.lines().find_map(|line| line.strip_prefix("Pid: "));
        Ok(pid.context("HAProxy names no process")?.parse()?)
    }

    fn master(&self) -> Result<&Process> {
        self.master.as_ref().context("HAProxy is not running")
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        let group = Pid::from_raw(self.master()?.pid().try_into()?);
        let group = group.context("HAProxy has no id")?;
        Ok(kill_process_group(group, signal)?)
    }
}

impl Drop for Haproxy {
    fn drop(&mut self) {
        if let Some(Ok(None)) = self.master.as_mut().map(Process::exit_status) {
            let _ = self.signal(Signal::KILL);
        }
    }
}
