//! What a core and a process have used.
//!
//! The kernel's own figures for a core will not do. Busy time is sampled at the tick, which beats
//! against a checker's batches, and idle time may include the interrupts that an idle core serves.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::RawTracePoint;
use rustix::time::{ClockId, clock_gettime};

use super::bpf;

/// Every architecture has these tracepoints.
const INTERRUPTS: [&str; 2] = ["irq_handler_entry", "softirq_entry"];
const X86_INTERRUPTS: [&str; 4] = [
    "local_timer_entry",
    "reschedule_entry",
    "call_function_entry",
    "call_function_single_entry",
];
/// The unit of /proc/stat.
const USER_TICK: Duration = Duration::from_millis(10);

pub struct Meter {
    object: Ebpf,
    core: usize,
}

impl Meter {
    pub fn start(core: usize, dir: &Path) -> Result<Self> {
        let mut object = bpf::compile(include_str!("meter.c"), &dir.join("meter.o"))?;
        let further = if cfg!(target_arch = "x86_64") {
            &X86_INTERRUPTS[..]
        } else {
            &[]
        };
        let interrupts = [&INTERRUPTS, further].concat();
        for (name, tracepoints) in [("idle", &["cpu_idle"][..]), ("interrupt", &interrupts)] {
            let program: &mut RawTracePoint = bpf::program(&mut object, name)?;
            program.load()?;
            for tracepoint in tracepoints {
                (program.attach(tracepoint))
                    .with_context(|| format!("cannot attach to the tracepoint {tracepoint}"))?;
            }
        }
        Ok(Self { object, core })
    }

    /// For how long the core has not been halted.
    pub fn busy(&self) -> Result<Duration> {
        let [total, since] = bpf::read::<[u64; 2]>(&self.object, "awake", 0)?[self.core];
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic))?;
        let open = (since != 0).then(|| now.saturating_sub(Duration::from_nanos(since)));
        Ok(Duration::from_nanos(total) + open.unwrap_or_default())
    }

    /// The time that /proc/stat counts as idle, waiting for I/O or stolen: a cross-check.
    pub fn rest(&self) -> Result<Duration> {
        let stat = fs::read_to_string("/proc/stat")?;
        let prefix = format!("cpu{} ", self.core);
        let line = stat.lines().find_map(|line| line.strip_prefix(&prefix));
        let columns: Vec<_> = line.unwrap_or_default().split(' ').collect();
        let ticks = [3, 4, 7].map(|column| columns.get(column)?.parse::<u32>().ok());
        let ticks: Option<u32> = ticks.into_iter().sum();
        Ok(USER_TICK * ticks.context("cannot read /proc/stat")?)
    }
}

/// The time for which the scheduler has run a process's present threads.
pub fn process_time(pid: u32) -> Result<Duration> {
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        // A thread may end at any moment.
        if let Ok(text) = fs::read_to_string(thread?.path().join("schedstat")) {
            nanos += number_after(&text, "").context("cannot read schedstat")?;
        }
    }
    Ok(Duration::from_nanos(nanos))
}

/// What a process holds.
#[derive(Clone, Copy)]
pub struct ResourceUse {
    /// In bytes. An AF_XDP socket's UMEM is part of it.
    pub resident: u64,
    /// The bytes of its BPF maps and programs.
    pub bpf: u64,
    pub descriptors: usize,
}

impl ResourceUse {
    pub fn of(pid: u32) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let mut objects = HashMap::new();
        let mut descriptors = 0;
        for descriptor in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
            descriptors += 1;
            let info = fs::read_to_string(descriptor?.path()).unwrap_or_default();
            if let Some(bytes) = number_after(&info, "memlock:") {
                let id = ["map_id:", "prog_id:"].map(|key| number_after(&info, key));
                objects.insert(id, bytes);
            }
        }
        Ok(Self {
            resident: 1024 * number_after(&status, "VmRSS:").context("the checker has ended")?,
            bpf: objects.values().sum(),
            descriptors,
        })
    }

    pub fn bytes(self) -> f64 {
        (self.resident + self.bpf) as f64
    }
}

/// The highest RSS of a process since [`reset_peak_resident`], in bytes.
pub fn peak_resident(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    Ok(1024 * number_after(&status, "VmHWM:").context("the checker has ended")?)
}

pub fn reset_peak_resident(pid: u32) -> Result<()> {
    Ok(fs::write(format!("/proc/{pid}/clear_refs"), "5")?)
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}
