//! The evpulse that is changed, and the view of its nftables table.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::pools::Pools;
use crate::bench::evpulse::Evpulse;
use crate::bench::nftables::{self, TableWatch};
use crate::bench::{Bench, CHECKER, process_cost};
use crate::{Daemon, WAIT_TIMEOUT, wait_for};

/// How long the rate of checks is counted for.
const RATE_WINDOW: Duration = Duration::from_secs(1);

pub struct Balancer<'a> {
    pub evpulse: Evpulse,
    pub table: TableWatch,
    bench: &'a Bench,
    state_dir: PathBuf,
}

impl<'a> Balancer<'a> {
    /// Does not wait for it. Its state directory is beside the results, since the lab's own folder
    /// is usually in memory, where a write and its sync cost next to nothing.
    pub fn start(bench: &'a Bench, config: &str) -> Result<Self> {
        let netns = bench.lab.host(CHECKER).netns();
        let daemon = Daemon::new(netns, config)?;
        let state_dir = std::path::absolute(bench.options.out.join("changes-suite-state"))?;
        if state_dir.exists() {
            fs::remove_dir_all(&state_dir)?;
        }
        fs::create_dir(&state_dir)?;
        symlink(&state_dir, daemon.state_dir())?;
        Ok(Self {
            table: TableWatch::start(netns)?,
            evpulse: Evpulse::launch(bench, daemon)?,
            bench,
            state_dir,
        })
    }

    pub fn wait_answering(&self) -> Result<()> {
        let ask = || self.evpulse.request("GET", "/v1/tenants", "");
        wait_for("evpulse to answer", WAIT_TIMEOUT, ask).with_context(|| self.evpulse.daemon.log())
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        process_cost::cpu_time(self.evpulse.daemon.pid()?)
    }

    /// The part of it that the output's thread and `nft` have used.
    pub fn nftables_cpu_time(&self) -> Result<Duration> {
        let pid = self.evpulse.daemon.pid()?;
        Ok(process_cost::thread_cpu_time(pid, "nftables")? + process_cost::children_cpu_time(pid)?)
    }

    /// Adds a pool through the API, and gives its backends.
    pub fn put_pool(&self, pools: &Pools, number: u16) -> Result<Vec<SocketAddr>> {
        let name = format!("new{number}");
        let (pool, backends) = pools.new_pool(&name, number);
        (self.evpulse).request("PUT", &format!("/v1/pools/{name}"), &pool)?;
        Ok(backends)
    }

    /// Reloads with a `config` whose checks have this interval, and gives the checks a second once
    /// every backend has had one.
    pub fn check_every(&self, interval: Duration, config: &str) -> Result<f64> {
        self.evpulse.daemon.write_config(config)?;
        self.evpulse.request("POST", "/v1/reload", "")?;
        sleep(interval + RATE_WINDOW);
        let (before, started) = (self.evpulse.totals()?, Instant::now());
        sleep(RATE_WINDOW);
        let after = self.evpulse.totals()?;
        ensure!(
            after.replies.port == 0,
            "replies did not all come by native XDP"
        );
        Ok((after.probes - before.probes) as f64 / started.elapsed().as_secs_f64())
    }

    pub fn stop(mut self) -> Result<()> {
        drop(self.table);
        self.evpulse.daemon.stop()?;
        fs::remove_dir_all(&self.state_dir)?;
        nftables::delete_table(self.bench.lab.host(CHECKER).netns())
    }
}
