//! How long a busy machine keeps evpulse waiting for a core.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(100);
// Places in /proc/PID/stat, counted from the field after the name.
const NICE: usize = 16;
const POLICY: usize = 38;

/// Reports each period with the longest wait of a thread in it, until the process is gone.
pub fn watch(pid: u32) -> Receiver<(Range<Instant>, Duration)> {
    let (sender, waits) = mpsc::channel();
    std::thread::spawn(move || -> Option<()> {
        let (mut then, mut before) = (Instant::now(), totals(pid)?);
        loop {
            std::thread::sleep(PERIOD);
            let (after, now) = (totals(pid)?, Instant::now());
            let growth = |(thread, total): (_, &Duration)| total.checked_sub(*before.get(thread)?);
            let waited = after.iter().filter_map(growth).max().unwrap_or_default();
            // If the whole machine was paused, only this thread's lateness shows it.
            let waited = waited.max((now - then).saturating_sub(2 * PERIOD));
            // The kernel counts a wait when it ends.
            sender.send((then - waited..now, waited)).ok()?;
            (then, before) = (now, after);
        }
    });
    waits
}

/// The time that each thread has spent in a run queue.
fn totals(pid: u32) -> Option<HashMap<PathBuf, Duration>> {
    let total = |task: std::io::Result<fs::DirEntry>| {
        let task = task.ok()?.path();
        let stat = fs::read_to_string(task.join("stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        // A thread that has lowered its own priority is meant to wait.
        (*fields.get(NICE)? == "0" && *fields.get(POLICY)? == "0").then_some(())?;
        let counts = fs::read_to_string(task.join("schedstat")).ok()?;
        let nanos = counts.split(' ').nth(1)?.parse().ok()?;
        Some((task, Duration::from_nanos(nanos)))
    };
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).ok()?;
    Some(tasks.filter_map(total).collect())
}
