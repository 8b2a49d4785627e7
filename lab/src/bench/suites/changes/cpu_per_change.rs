//! The CPU that one change costs: that of many, less what the daemon uses in as long a time at rest.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::balancer::Balancer;
use super::pools::{Pools, VERDICT_PORT};
use crate::bench::Bench;

/// Work that a change puts off for up to this long still counts as its cost, and not as idle cost.
pub const SETTLE_TIME: Duration = Duration::from_millis(2500);
const IDLE_WINDOW: Duration = Duration::from_secs(3);
/// This is longer than the daemon collects changes for, so no two share their work.
const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_millis(25);

#[derive(Clone, Copy)]
pub enum ChangeKind {
    /// A backend's port closes, or opens again.
    Verdict,
    /// A backend is drained by its address alone, or undrained again.
    Drain,
    /// `evpulse probe` sends one probe through the daemon.
    Probe,
    /// A pool is put through the API, and its backends get their first verdicts.
    NewPool,
}

impl ChangeKind {
    pub const ALL: [Self; 4] = [Self::Verdict, Self::Drain, Self::Probe, Self::NewPool];

    pub fn measure(self) -> String {
        let name = match self {
            Self::Verdict => "verdict",
            Self::Drain => "drain",
            Self::Probe => "probe",
            Self::NewPool => "new pool",
        };
        format!("CPU for a {name}")
    }

    /// Makes the change with this number, and waits until it has taken effect.
    fn make(
        self,
        bench: &Bench,
        balancer: &mut Balancer<'_>,
        pools: &Pools,
        number: u32,
    ) -> Result<()> {
        let takes_out = number.is_multiple_of(2);
        let (backends, served) = match self {
            Self::Verdict => {
                bench
                    .backends
                    .refuse_port(takes_out.then_some(VERDICT_PORT))?;
                (vec![pools.verdict_backend()], !takes_out)
            }
            Self::Drain => {
                let backend = pools.to_drain(number / 2);
                let verb = if takes_out { "drain" } else { "undrain" };
                let path = format!("/v1/{verb}?backend={}", backend.ip());
                balancer.evpulse.request("POST", &path, "")?;
                (vec![backend], !takes_out)
            }
            Self::Probe => {
                let (vni, address) = (crate::VNI.to_string(), pools.probed_address().to_string());
                let command = ["probe", "--vni", &vni, "--count", "1", &address];
                return balancer.evpulse.daemon.cli(&command).map(drop);
            }
            Self::NewPool => (balancer.put_pool(pools, number.try_into()?)?, true),
        };
        balancer.table.wait("a change to reach nftables", |table| {
            backends.iter().all(|&it| table.contains(it) == served)
        })?;
        Ok(())
    }
}

/// In microseconds of CPU for each change.
pub struct ChangeCost {
    /// It has no floor, so noise can make it negative.
    pub net: f64,
    /// What was subtracted, at the mean rate of the idle windows before and after.
    pub idle: f64,
    /// How much either of those windows alone would have subtracted more or less.
    pub idle_uncertainty: f64,
}

pub struct CostMeter {
    /// The share of a core that the daemon used in the last idle window.
    idle_share: f64,
}

impl CostMeter {
    pub fn start(balancer: &Balancer<'_>) -> Result<Self> {
        sleep(SETTLE_TIME);
        let idle_share = idle_share(balancer)?;
        Ok(Self { idle_share })
    }

    pub fn measure(
        &mut self,
        bench: &Bench,
        balancer: &mut Balancer<'_>,
        pools: &Pools,
        kind: ChangeKind,
    ) -> Result<ChangeCost> {
        // With an even number, every backend that was taken out is back at the end.
        let count = bench.options.changes.next_multiple_of(2);
        let (cpu_before, started) = (balancer.cpu_time()?, Instant::now());
        for number in 0..count {
            balancer.table.catch_up()?;
            kind.make(bench, balancer, pools, number)?;
            sleep(PAUSE_BETWEEN_CHANGES);
        }
        sleep(SETTLE_TIME);
        let (cpu, window) = (balancer.cpu_time()? - cpu_before, started.elapsed());

        let after = idle_share(balancer)?;
        let before = std::mem::replace(&mut self.idle_share, after);
        let per_change = |time: Duration| 1e6 * time.as_secs_f64() / f64::from(count);
        let idle = per_change(window) * before.midpoint(after);
        Ok(ChangeCost {
            net: per_change(cpu) - idle,
            idle,
            idle_uncertainty: per_change(window) * (before - after).abs() / 2.0,
        })
    }
}

fn idle_share(balancer: &Balancer<'_>) -> Result<f64> {
    let (before, started) = (balancer.cpu_time()?, Instant::now());
    sleep(IDLE_WINDOW);
    Ok((balancer.cpu_time()? - before).div_duration_f64(started.elapsed()))
}
