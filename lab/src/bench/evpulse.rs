//! evpulse as a checker.

use std::collections::BTreeMap;
use std::io::{Write, read_to_string};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::checker::{Answer, CheckType, Checker, CheckerKind, HOST_NAME, Job, POOL_SIZE, Reach};
use super::fabric::routed_tenant;
use super::{Bench, CHECKER};
use crate::routed::L3VNI;
use crate::{BackendStatus, Daemon, VNI, WAIT_TIMEOUT, pool_config, tenant_config, wait_for};

/// The pool that every config has. The status of one pool is cheap, however many others there are.
const FIRST_POOL: &str = "p0";
const DEFAULT_MAX_RATE: f64 = 500_000.0;

/// The totals in a status.
#[derive(Deserialize)]
pub struct Totals {
    pub generation: u64,
    pub probes: u64,
    pub lag: Lag,
    pub timeouts: u64,
    pub local_faults: u64,
    pub replies: Replies,
}

#[derive(Deserialize)]
pub struct Replies {
    pub port: u64,
}

#[derive(Deserialize)]
pub struct Lag {
    pub bounds_ms: Vec<u64>,
    pub counts: Vec<u64>,
}

pub struct Evpulse {
    pub daemon: Daemon,
    pub started: Instant,
}

impl Evpulse {
    pub fn tenant(kind: CheckerKind, name: &str, vni: u32) -> String {
        tenant_config(name, vni) + send_key(kind)
    }

    pub fn config(kind: CheckerKind, job: &Job) -> String {
        let mut config = match job.reach {
            Reach::Bridged => Self::tenant(kind, "blue", VNI),
            Reach::Routed => routed_tenant("blue") + send_key(kind),
        };
        let keys = match job.check {
            CheckType::Tcp => String::new(),
            CheckType::Http => format!(", type = 'http', host = '{HOST_NAME}'"),
            CheckType::Https => {
                format!(", type = 'https', host = '{HOST_NAME}', server_name = '{HOST_NAME}'")
            }
        };
        let interval = job.interval.as_millis();
        let check = format!("check = {{ interval = '{interval}ms'{keys} }}\n");
        if job.rate() > DEFAULT_MAX_RATE {
            config += &format!("[dataplane]\nmax_rate = {:.0}\n", 2.0 * job.rate());
        }
        if job.targets.is_empty() {
            config += &pool_config(FIRST_POOL, "blue", &[]);
        }
        for (index, targets) in job.targets.chunks(POOL_SIZE).enumerate() {
            config += &(pool_config(&format!("p{index}"), "blue", targets) + &check);
        }
        config
    }

    pub fn spawn(bench: &Bench, config: &str) -> Result<Self> {
        Self::launch(bench, Daemon::new(bench.lab.host(CHECKER).netns(), config)?)
    }

    /// Starts an installation on the checker's core, and does not wait for it.
    pub fn launch(bench: &Bench, mut daemon: Daemon) -> Result<Self> {
        let started = Instant::now();
        bench.cores.pinned(|| daemon.spawn(&[]))?;
        Ok(Self { daemon, started })
    }

    /// Starts it, and waits until it answers.
    pub fn start(bench: &Bench, config: &str) -> Result<Self> {
        let evpulse = Self::spawn(bench, config)?;
        wait_for("evpulse to answer", WAIT_TIMEOUT, || evpulse.totals())
            .with_context(|| evpulse.daemon.log())?;
        Ok(evpulse)
    }

    /// Makes a request to the API, which must succeed. It costs the lab less than a command does.
    pub fn request(&self, method: &str, path: &str, body: &str) -> Result<()> {
        let mut api = UnixStream::connect(self.daemon.run_dir().join("api.sock"))?;
        api.set_read_timeout(Some(2 * WAIT_TIMEOUT))?;
        let length = body.len();
        let request = format!("{method} {path} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}");
        api.write_all(request.as_bytes())?;
        let answer = read_to_string(api)?;
        ensure!(
            answer.starts_with("HTTP/1.0 2"),
            "{method} {path} gave: {answer}"
        );
        Ok(())
    }

    pub fn totals(&self) -> Result<Totals> {
        let json = self.daemon.cli(&["status", "--json", FIRST_POOL])?;
        Ok(serde_json::from_str(&json)?)
    }
}

impl Checker for Evpulse {
    fn pid(&self) -> Result<u32> {
        self.daemon.pid()
    }

    fn checks(&self) -> Result<u64> {
        let totals = self.totals()?;
        Ok(totals.probes - totals.local_faults)
    }

    fn false_results(&self, job: &Job) -> Result<u64> {
        // A command would give up: this yields to the probes, and they may fill the daemon's core.
        let json = self.daemon.get("/v1/status", job.wait_timeout())?;
        let status: crate::Status = serde_json::from_str(&json)?;
        let totals: Totals = serde_json::from_str(&json)?;
        let native = |tenant: &crate::TenantStatus| {
            tenant.source == "idle" || tenant.receive.as_deref() == Some("xdp-native")
        };
        ensure!(
            totals.replies.port == 0 && status.tenants.iter().all(native),
            "replies did not all come by native XDP: {} were taken at the monitor port\n{}",
            totals.replies.port,
            self.daemon.log()
        );
        if job.reach == Reach::Routed {
            let routed = status.backends().filter(|it| is_behind_l3vni(it)).count();
            let all = job.targets.len();
            ensure!(
                routed == all,
                "only {routed} of {all} backends are reached through the L3VNI"
            );
        }
        let reason = match job.answer {
            Answer::Accept => "ok",
            Answer::Refuse => "refused",
            Answer::Ignore => "timeout",
        };
        let wrong = |backend: &&BackendStatus| backend.reason != reason || backend.transitions > 1;
        let timeouts = match job.answer {
            Answer::Ignore => 0,
            _ => totals.timeouts,
        };
        let mut reasons = BTreeMap::new();
        for backend in status.backends().filter(wrong) {
            *reasons.entry(&backend.reason).or_default() += 1;
        }
        let false_results = timeouts.max(reasons.values().sum());
        if false_results > 0 {
            eprintln!("{timeouts} timeouts; wrong or changed backends, by reason: {reasons:?}");
            let metrics = self.daemon.get("/metrics", job.wait_timeout())?;
            let changes = |line: &&str| line.starts_with("evpulse_transitions_total");
            (metrics.lines().filter(changes)).for_each(|line| eprintln!("{line}"));
        }
        Ok(false_results)
    }

    fn stop(&mut self) -> Result<()> {
        self.daemon.stop()
    }
}

fn send_key(kind: CheckerKind) -> &'static str {
    match kind {
        CheckerKind::Direct => "send = \"direct\"\n",
        _ => "",
    }
}

fn is_behind_l3vni(backend: &BackendStatus) -> bool {
    let mut next_hops = backend.route.iter().flat_map(|route| &route.next_hops);
    next_hops.any(|hop| hop.vni == L3VNI)
}
