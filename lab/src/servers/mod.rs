//! Real applications for backends to run: nginx, dnsmasq, Redis and grpcio's health service.

mod grpc;
mod nginx;

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

pub use self::grpc::GrpcHealth;
pub use self::nginx::{Nginx, Request};
use crate::netns::Netns;
use crate::process::Process;
use crate::wait::{WAIT_TIMEOUT, wait_for};

const CONFIG_FILE: &str = "config";
/// Each of the programs writes it once its sockets are open. So the lab need not connect to see
/// that, and a server's logs hold only what a test has sent.
const PID_FILE: &str = "pid";

/// One process with a folder and a config file of its own. Dropping it kills it.
pub struct Server {
    netns: Netns,
    label: String,
    command_line: Vec<String>,
    /// The lab's own part of the config, which comes first.
    preamble: String,
    process: Option<Process>,
}

/// Starts dnsmasq on port 53 with these lines of config. It asks no other server.
pub fn dnsmasq(netns: &Netns, config: &str) -> Result<Server> {
    let mut server = Server::new(netns, "dnsmasq")?;
    let (file, pid_file) = (server.path(CONFIG_FILE), server.path(PID_FILE));
    server.command_line = vec!["dnsmasq".into(), format!("--conf-file={file}")];
    server.preamble = format!(
        "keep-in-foreground\nno-resolv\nno-hosts\nuser=root\nlog-facility=-\npid-file={pid_file}\n"
    );
    server.restart_with(config)?;
    Ok(server)
}

/// Starts Redis on port 6379 with these lines of config. It saves nothing.
pub fn redis(netns: &Netns, config: &str) -> Result<Server> {
    let mut server = Server::new(netns, "redis")?;
    server.command_line = vec!["redis-server".into(), server.path(CONFIG_FILE)];
    server.preamble = format!("protected-mode no\nsave \"\"\npidfile {PID_FILE}\n");
    server.restart_with(config)?;
    Ok(server)
}

impl Server {
    fn new(netns: &Netns, program: &str) -> Result<Self> {
        static INSTALLED: AtomicU32 = AtomicU32::new(0);
        let server = Self {
            netns: netns.clone(),
            label: format!("{program}{}", INSTALLED.fetch_add(1, Ordering::Relaxed)),
            command_line: Vec::new(),
            preamble: String::new(),
            process: None,
        };
        fs::create_dir(server.dir())?;
        Ok(server)
    }

    /// Its working directory.
    pub fn dir(&self) -> PathBuf {
        self.netns.path(&self.label)
    }

    /// Starts it after a [`stop`](Self::stop), and waits until it listens.
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "{} is running already", self.label);
        let pid_file = self.dir().join(PID_FILE);
        if pid_file.exists() {
            fs::remove_file(&pid_file)?;
        }
        let mut command = self.netns.command("env");
        command.args(&self.command_line).current_dir(self.dir());
        let mut process = self.netns.spawn(&self.label, &mut command)?;
        let exit = wait_for(&format!("{} to listen", self.label), WAIT_TIMEOUT, || {
            let exit = process.exit_status()?;
            ensure!(exit.is_some() || pid_file.exists(), process.log());
            Ok(exit)
        })?;
        ensure!(
            exit.is_none(),
            "{} ended at once; scripts/install-deps installs what the lab needs:\n{}",
            self.label,
            process.log()
        );
        self.process = Some(process);
        Ok(())
    }

    /// Sends SIGTERM and waits for the end, after which its ports are closed.
    pub fn stop(&mut self) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            process.end(Signal::TERM)?;
        }
        Ok(())
    }

    /// Freezes it with SIGSTOP, or lets it go on. The kernel still accepts connections for it.
    pub fn pause(&self, on: bool) -> Result<()> {
        self.process()?.pause(on)
    }

    /// Stops it, and starts it with another config.
    pub fn restart_with(&mut self, config: &str) -> Result<()> {
        self.stop()?;
        fs::write(self.path(CONFIG_FILE), self.preamble.clone() + config)?;
        self.start()
    }

    /// All that it has printed, over all its starts.
    pub fn log(&self) -> String {
        crate::process::read_log(&self.netns.path(&format!("{}.log", self.label)))
    }

    fn process(&self) -> Result<&Process> {
        (self.process.as_ref()).with_context(|| format!("{} is not running", self.label))
    }

    fn path(&self, file: &str) -> String {
        self.dir().join(file).display().to_string()
    }
}
