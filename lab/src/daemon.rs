//! Running evpulse in a lab, through its command line and its API.

use std::fs;
use std::io::{Write, read_to_string};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use crate::netns::Netns;
use crate::plan::{SOURCE_IPS, SOURCE_MAC, VNI};
use crate::process::{self, Process};
use crate::status::{BackendStatus, Status};
use crate::wait::{WAIT_TIMEOUT, wait_for, wait_until};

/// How long the daemon may take to answer. `evpulse status` waits as long.
const STATUS_TIMEOUT: Duration = Duration::from_secs(15);

/// The program to test: `EVPULSE_BIN`, else the one that cargo built beside this executable.
pub fn evpulse_binary() -> Result<PathBuf> {
    if let Some(path) = std::env::var_os("EVPULSE_BIN") {
        return fs::canonicalize(&path)
            .with_context(|| format!("EVPULSE_BIN is {}", path.display()));
    }
    // Tests are one folder deeper than binaries.
    let this = std::env::current_exe()?;
    let mut candidates = this
        .ancestors()
        .skip(1)
        .take(2)
        .map(|dir| dir.join("evpulse"));
    candidates
        .find(|path| path.is_file())
        .context("evpulse is not built; run `cargo build -p evpulse`, or set EVPULSE_BIN")
}

/// A `[[tenant]]` with the lab's source. Keys that are appended to it join the table.
pub fn tenant_config(name: &str, vni: u32) -> String {
    let [ipv4, ipv6] = SOURCE_IPS;
    format!(
        "[[tenant]]\nname = \"{name}\"\nvni = {vni}\n\
         source_mac = \"{SOURCE_MAC}\"\nsource_ips = [\"{ipv4}\", \"{ipv6}\"]\n"
    )
}

/// A `[[pool]]`. Keys that are appended to it join the table.
pub fn pool_config(name: &str, tenant: &str, backends: &[SocketAddr]) -> String {
    let list: String = backends
        .iter()
        .map(|address| format!("  \"{address}\",\n"))
        .collect();
    format!("\n[[pool]]\nname = \"{name}\"\ntenant = \"{tenant}\"\nbackends = [\n{list}]\n")
}

/// The smallest config: the tenant `blue` in [`VNI`], then one pool.
pub fn config(pool: &str, backends: &[SocketAddr]) -> String {
    tenant_config("blue", VNI) + &pool_config(pool, "blue", backends)
}

/// An installation of evpulse on a host: a config, a run and a state directory, a log, and at
/// most one process. Dropping it kills the process.
pub struct Daemon {
    netns: Netns,
    binary: PathBuf,
    launcher: Vec<String>,
    label: String,
    environment: Vec<(String, String)>,
    process: Option<Process>,
}

impl Daemon {
    /// Writes the config, and starts nothing yet.
    pub fn new(netns: &Netns, config: &str) -> Result<Self> {
        static INSTALLED: AtomicU32 = AtomicU32::new(0);
        let label = format!("evpulse{}", INSTALLED.fetch_add(1, Ordering::Relaxed));
        let daemon = Self {
            netns: netns.clone(),
            binary: evpulse_binary()?,
            launcher: Vec::new(),
            label,
            environment: Vec::new(),
            process: None,
        };
        daemon.write_config(config)?;
        Ok(daemon)
    }

    /// Sets a variable for every later start.
    pub fn set_env(&mut self, name: &str, value: &str) {
        self.environment.push((name.to_owned(), value.to_owned()));
    }

    /// Installs another build of evpulse, for every later command and start.
    pub fn set_binary(&mut self, binary: PathBuf) {
        self.binary = binary;
    }

    /// Has every later start go through a command such as `nsenter`, which gets evpulse's command
    /// line after `words` and must `exec` it.
    pub fn set_launcher(&mut self, words: Vec<String>) {
        self.launcher = words;
    }

    pub fn config_path(&self) -> PathBuf {
        self.path("toml")
    }

    pub fn run_dir(&self) -> PathBuf {
        self.path("run")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    pub fn log_path(&self) -> PathBuf {
        self.path("log")
    }

    /// All that the daemon has printed, over all its starts.
    pub fn log(&self) -> String {
        process::read_log(&self.log_path())
    }

    pub fn write_config(&self, config: &str) -> Result<()> {
        let draft = self.path("draft");
        fs::write(&draft, config)?;
        Ok(fs::rename(draft, self.config_path())?)
    }

    /// An evpulse command on the host, with this daemon's directories.
    pub fn command(&self, args: &[&str]) -> Command {
        self.with_directories(self.netns.command(&self.binary), args)
    }

    /// Runs a [`command`](Self::command) that must succeed, and returns what it printed.
    pub fn cli(&self, args: &[&str]) -> Result<String> {
        process::run(&mut self.command(args), "")
    }

    /// Starts `evpulse run` with further `args`, and does not wait for it.
    pub fn spawn(&mut self, args: &[&str]) -> Result<()> {
        if let Some(process) = &mut self.process {
            ensure!(
                process.exit_status()?.is_some(),
                "evpulse is running already"
            );
        }
        let mut command = self.netns.command("env");
        command.args(&self.launcher).arg(&self.binary);
        let mut command = self.with_directories(command, &["run", "--config"]);
        command.arg(self.config_path()).args(args);
        command.envs(self.environment.clone());
        self.process = Some(self.netns.spawn(&self.label, &mut command)?);
        Ok(())
    }

    /// Starts `evpulse run` with further `args`, such as `--retain`, and waits until it answers.
    pub fn start(&mut self, args: &[&str]) -> Result<()> {
        self.spawn(args)?;
        let exit = wait_for("evpulse to answer", WAIT_TIMEOUT, || {
            match self.process()?.exit_status()? {
                // A whole status is written at a low priority, and may not come on a busy machine.
                None => self.get("/v1/status?limit=1", STATUS_TIMEOUT).map(|_| None),
                exit => Ok(exit),
            }
        })?;
        if let Some(exit) = exit {
            self.process = None;
            bail!("evpulse ended at once ({exit}):\n{}", self.log());
        }
        Ok(())
    }

    pub fn pid(&self) -> Result<u32> {
        Ok(self.running()?.pid())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.running()?.signal(signal)
    }

    /// Replaces the config and sends SIGHUP. It does not wait, since the config may be refused.
    pub fn reload(&self, config: &str) -> Result<()> {
        self.write_config(config)?;
        self.signal(Signal::HUP)
    }

    /// Sends SIGSTOP. Until [`resume`](Self::resume), status gets no answer.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// Sends SIGTERM and waits for the end. Any exit status but 0 is an error.
    pub fn stop(&mut self) -> Result<()> {
        let exit = self.process()?.end(Signal::TERM)?;
        self.process = None;
        ensure!(exit.success(), "evpulse did not stop cleanly ({exit})");
        Ok(())
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.wait_exit().map(drop)
    }

    /// Waits for the daemon to end by itself.
    pub fn wait_exit(&mut self) -> Result<ExitStatus> {
        let exit = self.process()?.wait()?;
        self.process = None;
        Ok(exit)
    }

    /// The body of the API's answer at `path`. Any status but 200 is an error.
    pub fn get(&self, path: &str, timeout: Duration) -> Result<String> {
        let mut api = UnixStream::connect(self.run_dir().join("api.sock"))?;
        api.set_read_timeout(Some(timeout))?;
        api.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        let answer = read_to_string(api).with_context(|| format!("no answer to GET {path}"))?;
        match answer.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.0 200") => Ok(body.to_owned()),
            _ => bail!("GET {path} gave: {answer}"),
        }
    }

    pub fn status(&self) -> Result<Status> {
        // Tests poll the status often, and a request costs far less CPU than a process.
        let status = self.get("/v1/status", STATUS_TIMEOUT)?;
        serde_json::from_str(&status).context("status is not as documented")
    }

    /// All that `evpulse status --json` prints.
    pub fn status_json(&self) -> Result<serde_json::Value> {
        serde_json::from_str(&self.status_from_command()?).context("status is not JSON")
    }

    /// The present status of the backend at `address`, in the first pool that lists it.
    pub fn backend(&self, address: SocketAddr) -> Result<BackendStatus> {
        self.status()?.backend(address).cloned()
    }

    /// The entry of an announced address in the status's `vips`.
    pub fn vip(&self, address: IpAddr) -> Result<serde_json::Value> {
        let status = self.get("/v1/status", STATUS_TIMEOUT)?;
        let vips = serde_json::from_str::<serde_json::Value>(&status)?["vips"].take();
        let mut all = vips.as_array().into_iter().flatten();
        let found = all.find(|it| it["address"] == address.to_string()).cloned();
        found.with_context(|| format!("{address} is not in {vips:#}"))
    }

    /// Waits for a status of which `condition` is true.
    pub fn wait_status(
        &self,
        what: &str,
        mut condition: impl FnMut(&Status) -> Result<bool>,
    ) -> Result<Status> {
        wait_for(what, WAIT_TIMEOUT, || {
            let status = self.status()?;
            let seen = || format!("the last status was {status:#?}");
            ensure!(condition(&status).with_context(seen)?, seen());
            Ok(status)
        })
    }

    /// Waits until the backend at `address` has this state and reason, such as `up` and `ok`.
    pub fn wait_backend(
        &self,
        address: SocketAddr,
        state: &str,
        reason: &str,
    ) -> Result<BackendStatus> {
        wait_for(
            &format!("{address} to be {state}/{reason}"),
            WAIT_TIMEOUT,
            || {
                let backend = self.backend(address)?;
                ensure!(
                    backend.state == state && backend.reason == reason,
                    "it is {backend:#?}"
                );
                Ok(backend)
            },
        )
    }

    /// Waits until there are backends, and all of them are up.
    pub fn wait_all_up(&self) -> Result<Status> {
        self.wait_status("all backends to be up", |status| {
            Ok(status.backends().next().is_some()
                && status.backends().all(|backend| backend.state == "up"))
        })
    }

    /// Waits until the log contains `text`.
    pub fn wait_log(&self, text: &str) -> Result<()> {
        wait_until(&format!("evpulse to log {text:?}"), WAIT_TIMEOUT, || {
            Ok(self.log().contains(text))
        })
    }

    /// The command needs only the socket, so it runs outside the namespace.
    fn status_from_command(&self) -> Result<String> {
        process::run(
            &mut self.with_directories(Command::new(&self.binary), &["status", "--json"]),
            "",
        )
    }

    fn with_directories(&self, mut command: Command, args: &[&str]) -> Command {
        command.arg("--run-dir").arg(self.run_dir());
        command.arg("--state-dir").arg(self.state_dir()).args(args);
        command
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.netns.path(&format!("{}.{extension}", self.label))
    }

    fn running(&self) -> Result<&Process> {
        self.process.as_ref().context("evpulse is not running")
    }

    fn process(&mut self) -> Result<&mut Process> {
        self.process.as_mut().context("evpulse is not running")
    }
}
