//! Giving the checking host one core, and the rest of the lab the others.
//!
//! Left alone, veth runs the receiver's kernel inside the sender's system call: the checker would
//! pay for the backends' TCP stack, and the backends for the checker's XDP filter.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Result, bail};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::claim::LABS_DIR;
use crate::{Host, Netns, process};

pub struct Cores {
    pub checker: usize,
    /// Runs the kernels of the spine, the other hosts and the backends.
    fabric: usize,
}

impl Cores {
    /// Keeps the calling thread, and all that it starts, off the last core.
    pub fn divide() -> Result<Self> {
        let mut allowed = sched_getaffinity(None)?;
        let cores: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&core| allowed.is_set(core))
            .collect();
        let [fabric, .., checker] = cores[..] else {
            bail!("the benchmark needs two cores: one for the checker and one for the backends");
        };
        allowed.unset(checker);
        sched_setaffinity(None, &allowed)?;
        Ok(Self { checker, fabric })
    }

    /// Runs `start` so that the processes which it starts stay on the checker's core.
    pub fn pinned<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = sched_getaffinity(None)?;
        pin(None, self.checker)?;
        let started = start();
        sched_setaffinity(None, &before)?;
        started
    }

    /// Makes each frame change cores as it crosses the host's uplink.
    pub fn steer(&self, host: &Host, spine: &Netns, coalesce_us: u32) -> Result<()> {
        let link = &host.uplinks()[0];
        let (near, far) = (&link.name, &link.spine_port);
        let mask = format!(
            "{:x}{}",
            1_u32 << (self.fabric % 32),
            ",0".repeat(self.fabric / 32)
        );
        // A veth with GRO receives by NAPI, with XDP or without, from a peer that has no TSO.
        spine.run(&format!(
            "echo {mask} >/sys/class/net/{far}/queues/rx-0/rps_cpus
             ethtool -K {far} tso off"
        ))?;
        host.netns().run(&format!(
            "ethtool -K {near} gro on
             cd /sys/class/net/{near}
             echo {} >gro_flush_timeout
             echo {} >napi_defer_hard_irqs",
            u64::from(coalesce_us) * 1000,
            coalesce_us.min(1),
        ))?;
        receive_on(self.checker, host.netns(), near)?;
        // What leaves by XDP_TX is received by NAPI, before RPS can move it.
        receive_on(self.fabric, spine, far)
    }
}

fn pin(thread: Option<Pid>, core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(thread, &only)?)
}

/// Has a thread on this core do an interface's NAPI.
fn receive_on(core: usize, netns: &Netns, interface: &str) -> Result<()> {
    // The new thread is known only by being new, so benchmarks take turns at making theirs.
    let lock = fs::File::open(LABS_DIR)?;
    lock.lock()?;
    let others = napi_threads(interface)?;
    netns.run(&format!("echo 1 >/sys/class/net/{interface}/threaded"))?;
    let threads = napi_threads(interface)?;
    let [&thread] = threads.difference(&others).collect::<Vec<_>>()[..] else {
        bail!("cannot tell which kernel thread serves {interface}");
    };
    pin(Pid::from_raw(thread), core)?;
    // It stands in for a softirq, which does not wait its turn either.
    set_realtime_priority(thread)
}

/// Lets a thread run ahead of all ordinary ones.
pub fn set_realtime_priority(thread: i32) -> Result<()> {
    let mut chrt = Command::new("chrt");
    process::run(chrt.args(["-f", "-p", "1", &thread.to_string()]), "").map(drop)
}

fn napi_threads(interface: &str) -> Result<BTreeSet<i32>> {
    let prefix = format!("napi/{interface}-");
    let threads = fs::read_dir("/proc")?.filter_map(|entry| {
        let entry = entry.ok()?;
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        name.starts_with(&prefix).then_some(pid)
    });
    Ok(threads.collect())
}
