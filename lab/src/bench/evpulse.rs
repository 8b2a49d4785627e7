//! evpulse as a contender.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::checker::{Answer, Checker, Contender, Job, POOL_SIZE};
use super::{Bench, CHECKER};
use crate::{BackendStatus, Daemon, PATIENCE, VNI, pool_config, tenant_config, wait_for};

/// The pool that every config has. The status of one pool is cheap, however many others there are.
pub const FIRST_POOL: &str = "p0";

/// The totals in a status.
#[derive(Deserialize)]
pub struct Totals {
    pub probes: u64,
    pub local_faults: u64,
    pub replies: Replies,
}

#[derive(Deserialize)]
pub struct Replies {
    pub xdp: u64,
    pub port: u64,
}

pub struct Evpulse(pub Daemon);

impl Evpulse {
    pub fn tenant(contender: Contender, name: &str, vni: u32) -> String {
        let send = match contender {
            Contender::Direct => "send = \"direct\"\n",
            _ => "",
        };
        tenant_config(name, vni) + send
    }

    pub fn config(contender: Contender, job: &Job) -> String {
        let mut config = Self::tenant(contender, "blue", VNI);
        let check = format!("check.interval = \"{}ms\"\n", job.interval.as_millis());
        if job.targets.is_empty() {
            config += &pool_config(FIRST_POOL, "blue", &[]);
        }
        for (index, targets) in job.targets.chunks(POOL_SIZE).enumerate() {
            config += &(pool_config(&format!("p{index}"), "blue", targets) + &check);
        }
        config
    }

    /// Starts it, and waits until it answers.
    pub fn start(bench: &Bench, config: &str) -> Result<Self> {
        let mut evpulse = Self(Daemon::new(bench.lab.host(CHECKER).netns(), config)?);
        bench.cores.pinned(|| evpulse.0.spawn(&[]))?;
        wait_for("evpulse to answer", PATIENCE, || evpulse.totals())
            .with_context(|| evpulse.0.log())?;
        Ok(evpulse)
    }

    pub fn totals(&self) -> Result<Totals> {
        let json = self.0.cli(&["status", "--json", FIRST_POOL])?;
        Ok(serde_json::from_str(&json)?)
    }
}

impl Checker for Evpulse {
    fn pid(&self) -> Result<u32> {
        self.0.pid()
    }

    fn checks(&self) -> Result<u64> {
        let totals = self.totals()?;
        Ok(totals.probes - totals.local_faults)
    }

    fn mistakes(&self, answer: Answer) -> Result<u64> {
        let json = self.0.cli(&["status", "--json"])?;
        let status: crate::Status = serde_json::from_str(&json)?;
        let Totals { replies, .. } = serde_json::from_str(&json)?;
        let native = |tenant: &crate::TenantStatus| {
            tenant.source == "idle" || tenant.receive.as_deref() == Some("xdp-native")
        };
        ensure!(
            replies.port == 0 && status.tenants.iter().all(native),
            "replies did not all come by native XDP: {} were taken at the monitor port\n{}",
            replies.port,
            self.0.log()
        );
        let reason = match answer {
            Answer::Accept => "ok",
            Answer::Refuse => "refused",
            Answer::Ignore => "timeout",
        };
        let wrong = |backend: &&BackendStatus| backend.reason != reason || backend.transitions > 1;
        let checks: u64 = status.backends().map(|backend| backend.checks).sum();
        let timeouts = match answer {
            Answer::Ignore => 0,
            _ => checks.saturating_sub(replies.xdp),
        };
        Ok(timeouts.max(status.backends().filter(wrong).count() as u64))
    }

    fn stop(&mut self) -> Result<()> {
        self.0.stop()
    }
}
