//! Octavia's real driver agent, on an SQLite database that tests fill and read.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::netns::Netns;
use crate::process::{self, Process};
use crate::wait::{WAIT_TIMEOUT, expect_statuses, wait_for};

const TABLES: [&str; 4] = ["member", "pool", "listener", "load_balancer"];

/// What the rows below refer to.
const LOOKUPS: &str = "
    INSERT INTO provisioning_status (name) VALUES ('ACTIVE');
    INSERT INTO protocol (name) VALUES ('TCP');
    INSERT INTO algorithm (name) VALUES ('SOURCE_IP_PORT');
    INSERT INTO client_authentication_mode (name) VALUES ('NONE');";

/// An Octavia with no API. Objects start OFFLINE, as new ones do, and all their ids must differ.
pub struct Octavia {
    netns: Netns,
    installation: PathBuf,
    agent: Option<Process>,
}

impl Octavia {
    /// Starts it, and waits until it answers. Every host of the lab can reach its socket.
    pub fn new(netns: &Netns) -> Result<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/octavia");
        let installation = process::run(&mut Command::new(script), "")?;
        let mut octavia = Self {
            netns: netns.clone(),
            installation: installation.trim().into(),
            agent: None,
        };
        fs::copy(octavia.installation.join("empty.db"), octavia.path("db"))?;
        octavia.sql(LOOKUPS)?;
        let [db, status, stats, get] =
            ["db", "sock", "stats.sock", "get.sock"].map(|it| octavia.path(it));
        let [db, status, stats, get] = [&db, &status, &stats, &get].map(|it| it.display());
        // SQLite's pool takes no timeout.
        let config = format!(
            "[database]\nconnection = sqlite:///{db}\npool_timeout =\n[driver_agent]\n\
             status_socket_path = {status}\nstats_socket_path = {stats}\nget_socket_path = {get}\n"
        );
        fs::write(octavia.path("conf"), config)?;
        octavia.start()?;
        Ok(octavia)
    }

    /// The status socket.
    pub fn socket(&self) -> PathBuf {
        self.path("sock")
    }

    /// The `[output.octavia]` for it. Keys that are appended to it join the table.
    pub fn output_config(&self) -> String {
        format!("[output.octavia]\nsocket = {:?}\n", self.socket())
    }

    /// Starts the agent again after a [`kill`](Self::kill).
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.agent.is_none(), "the driver agent is running already");
        let program = self.installation.join("bin/octavia-driver-agent");
        let mut command = self.netns.command(program);
        command.arg("--config-file").arg(self.path("conf"));
        // Without cached bytecode, each start spends seconds on compiling the installation.
        command.env_remove("PYTHONDONTWRITEBYTECODE");
        self.agent = Some(self.netns.spawn("octavia", &mut command)?);
        wait_for("Octavia's driver agent to answer", 2 * WAIT_TIMEOUT, || {
            send_empty_update(&self.socket())
        })
    }

    /// Kills the agent. Its database and its socket's file stay.
    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.agent = None;
        Ok(())
    }

    /// Freezes the agent, or lets it go on.
    pub fn pause(&self, on: bool) -> Result<()> {
        self.signal(if on { Signal::STOP } else { Signal::CONT })
    }

    /// Adds a load balancer with one listener, its pool, and that pool's members, by their ids.
    pub fn add(&self, balancer: &str, listener: &str, pool: &str, members: &[&str]) -> Result<()> {
        const COMMON: &str = "id, provisioning_status, operating_status, enabled";
        const NEW: &str = "'ACTIVE', 'OFFLINE', 1";
        let mut script = format!(
            "BEGIN;
             INSERT OR IGNORE INTO load_balancer ({COMMON}) VALUES ('{balancer}', {NEW});
             INSERT INTO pool ({COMMON}, load_balancer_id, protocol, lb_algorithm, tls_enabled)
             VALUES ('{pool}', {NEW}, '{balancer}', 'TCP', 'SOURCE_IP_PORT', 0);
             INSERT INTO listener ({COMMON}, load_balancer_id, default_pool_id, protocol,
                                   client_authentication, protocol_port)
             VALUES ('{listener}', {NEW}, '{balancer}', '{pool}', 'TCP', 'NONE',
                     80 + (SELECT count(*) FROM listener));"
        );
        // The status socket knows a member by its id alone, so any distinct address will do.
        for (port, member) in (1..).zip(members) {
            script += &format!(
                "INSERT INTO member ({COMMON}, pool_id, ip_address, protocol_port, backup)
                 VALUES ('{member}', {NEW}, '{pool}', '198.18.0.1', {port}, 0);\n"
            );
        }
        self.sql(&(script + "COMMIT;")).map(drop)
    }

    /// Runs SQL on its database, and returns the rows, one a line, with `|` between columns.
    pub fn sql(&self, script: &str) -> Result<String> {
        let mut command = Command::new("sqlite3");
        command.args(["-batch", "-bail", "-init", "/dev/null"]);
        let script = format!(".timeout 30000\n{script}");
        process::run(command.arg(self.path("db")), &script)
    }

    /// The operating status of every member, pool, listener and load balancer, by id.
    pub fn statuses(&self) -> Result<BTreeMap<String, String>> {
        let select = |table| format!("SELECT id, operating_status FROM {table}");
        let rows = self.sql(&TABLES.map(select).join(" UNION ALL "))?;
        let pairs = rows.lines().filter_map(|row| row.split_once('|'));
        Ok(pairs
            .map(|(id, status)| (id.into(), status.into()))
            .collect())
    }

    /// Overwrites an operating status, as another writer would.
    pub fn set_status(&self, id: &str, status: &str) -> Result<()> {
        let update =
            |table| format!("UPDATE {table} SET operating_status = '{status}' WHERE id = '{id}';");
        self.sql(&TABLES.map(update).concat()).map(drop)
    }

    /// Fails unless each id has its status.
    pub fn expect(&self, wanted: &[(&str, &str)]) -> Result<()> {
        expect_statuses(&self.statuses()?, wanted)
    }

    /// Waits until each id has its status, all at once.
    pub fn wait(&self, wanted: &[(&str, &str)]) -> Result<()> {
        wait_for("Octavia's statuses", WAIT_TIMEOUT, || self.expect(wanted))
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.netns.path(&format!("octavia.{extension}"))
    }

    /// The agent is several processes, in a group of their own.
    fn signal(&self, signal: Signal) -> Result<()> {
        let agent = self.agent.as_ref().context("the agent is not running")?;
        agent.signal_group(signal)
    }
}

impl Drop for Octavia {
    fn drop(&mut self) {
        if let Some(Ok(None)) = self.agent.as_mut().map(Process::exit_status) {
            let _ = self.kill();
        }
    }
}

/// Sends an update of nothing: the agent spins on a connection that ends with no request.
fn send_empty_update(socket: &Path) -> Result<()> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
    stream.write_all(b"2\n{}")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    ensure!(answer.contains(": 200"), "it answered {answer:?}");
    Ok(())
}
