//! What the fleet's tests share.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::octavia::Octavia;
use evpulse_lab::{Backend, Daemon, Family, Lab, WAIT_TIMEOUT, wait_for};
use serde_json::{Value, json};

pub const OBSERVERS: [u8; 3] = [1, 2, 3];

/// The pool `web`, whose members `steady` and `failing` are two ports of a backend on hv4.
pub struct Rig {
    pub octavia: Octavia,
    pub etcd: Etcd,
    pub backend: Backend,
    pub steady: SocketAddr,
    pub failing: SocketAddr,
    pub lab: Lab,
}

impl Rig {
    pub fn new(lab: Lab) -> Result<Self> {
        let backend = lab.backend(4, 14).ports(&[80, 81]).start()?;
        let octavia = Octavia::new(lab.spine())?;
        octavia.add("lb", "listener", "web", &["steady", "failing"])?;
        // Polling could miss a status that lasts for a moment.
        octavia.sql(
            "CREATE TABLE history (id, status);
             CREATE TRIGGER record AFTER UPDATE ON member
             WHEN new.operating_status != old.operating_status
             BEGIN INSERT INTO history VALUES (new.id, new.operating_status); END;",
        )?;
        Ok(Self {
            octavia,
            etcd: Etcd::start(&lab)?,
            steady: backend.address(Family::V4, 80),
            failing: backend.address(Family::V4, 81),
            backend,
            lab,
        })
    }

    /// Keys that are appended to it join the pool.
    pub fn pool(&self) -> String {
        let (steady, failing) = (self.steady, self.failing);
        format!(
            "\n[[pool]]\nname = 'web'\ntenant = 'blue'\nbackends = [
               {{ address = '{steady}', labels.octavia_member = 'steady' }},
               {{ address = '{failing}', labels.octavia_member = 'failing' }},
             ]
             labels.octavia_loadbalancer = 'lb'
             labels.octavia_listener = 'listener'
             labels.octavia_pool = 'web'\n"
        )
    }

    /// Starts the observers with `rest` at the end of `[fleet]`.
    pub fn observers(&self, rest: &str) -> Result<Vec<Daemon>> {
        let config = |host| observer_config(host) + &self.etcd.config() + rest;
        let start = |host| self.lab.host(host).start_daemon(&config(host));
        OBSERVERS.into_iter().map(start).collect()
    }

    /// Waits until every daemon has three votes for `up` on each member, and Octavia agrees.
    pub fn wait_all_votes_up(&self, daemons: &[Daemon]) -> Result<()> {
        let votes = json!({"hv1": "up", "hv2": "up", "hv3": "up"});
        for daemon in daemons {
            wait_fleet(daemon, "/member", json!(true))?;
            wait_verdict(daemon, self.steady, "/votes", votes.clone())?;
            wait_verdict(daemon, self.failing, "/votes", votes.clone())?;
        }
        self.octavia
            .wait(&[("steady", "ONLINE"), ("failing", "ONLINE")])
    }

    /// Every status that a member has been given, in order.
    pub fn history(&self, member: &str) -> Result<Vec<String>> {
        let query = format!("SELECT status FROM history WHERE id = '{member}' ORDER BY rowid");
        Ok(self.octavia.sql(&query)?.lines().map(Into::into).collect())
    }
}

/// Polling the API costs far less CPU than starting a command each time.
fn get(daemon: &Daemon, path: &str) -> Result<Value> {
    Ok(serde_json::from_str(&daemon.get(path, WAIT_TIMEOUT)?)?)
}

pub fn fleet(daemon: &Daemon) -> Result<Value> {
    Ok(serde_json::from_str(&daemon.cli(&["fleet", "--json"])?)?)
}

/// The status of the backend at `address`, in the first pool for which the fleet has a verdict.
pub fn backend(daemon: &Daemon, address: SocketAddr) -> Result<Value> {
    let status = get(daemon, "/v1/status")?;
    let pools = status["pools"].as_array().into_iter().flatten();
    let mut backends = pools.flat_map(|pool| pool["backends"].as_array().into_iter().flatten());
    let found = backends.find(|it| it["address"] == address.to_string() && it["fleet"].is_object());
    found
        .cloned()
        .with_context(|| format!("it is not in {status:#}"))
}

fn wait_value(pointer: &str, wanted: Value, read: impl Fn() -> Result<Value>) -> Result<()> {
    wait_for(&format!("{pointer} to be {wanted}"), WAIT_TIMEOUT, || {
        let value = read()?;
        ensure!(value.pointer(pointer) == Some(&wanted), "it is {value:#}");
        Ok(())
    })
}

/// Waits for a part of what [`fleet`] returns.
pub fn wait_fleet(daemon: &Daemon, pointer: &str, wanted: Value) -> Result<()> {
    wait_value(pointer, wanted, || get(daemon, "/v1/fleet"))
}

/// Waits for a part of a backend's `fleet`.
pub fn wait_verdict(
    daemon: &Daemon,
    address: SocketAddr,
    pointer: &str,
    wanted: Value,
) -> Result<()> {
    wait_value(&format!("/fleet{pointer}"), wanted, || {
        backend(daemon, address)
    })
}

/// Waits until a command succeeds and prints `phrase`.
pub fn wait_said(daemon: &Daemon, args: &[&str], phrase: &str) -> Result<()> {
    wait_for(&format!("{args:?} to say {phrase:?}"), WAIT_TIMEOUT, || {
        let said = daemon.cli(args)?;
        ensure!(said.contains(phrase), "it said:\n{said}");
        Ok(())
    })
}

/// Runs `evpulse apply --fleet` on `text`.
pub fn apply(daemon: &Daemon, text: &str) -> Result<String> {
    let file = daemon.config_path().with_extension("applied");
    std::fs::write(&file, text)?;
    daemon.cli(&["apply", "--fleet", &file.to_string_lossy()])
}

#[track_caller]
pub fn assert_refused(outcome: Result<String>, phrase: &str) {
    let error = format!("{:#}", outcome.expect_err(phrase));
    assert!(error.contains(phrase), "no {phrase:?} in: {error}");
}
