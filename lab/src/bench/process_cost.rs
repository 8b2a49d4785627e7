//! The CPU time and the writes of a process, together with those of its children.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// The unit of the times in /proc.
const USER_TICK: Duration = Duration::from_millis(10);
// Places in /proc/PID/stat, counted from the field after the name.
const PARENT: usize = 1;
const CHILDREN_USER_TICKS: usize = 13;
const CHILDREN_SYSTEM_TICKS: usize = 14;

/// All the CPU time of a process since it started, that of threads that have ended included.
///
/// It is exact, except that the sum for children that have ended is rounded down to 10 ms.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let children = children_cpu_time(pid)?;
    let own = clock_getcpuclockid(Pid::from_raw(pid.try_into()?))?.now()?;
    Ok(Duration::from(own) + children)
}

/// The CPU time of the process's running thread with this name.
pub fn thread_cpu_time(pid: u32, name: &str) -> Result<Duration> {
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let thread = thread?.path();
        if fs::read_to_string(thread.join("comm")).is_ok_and(|it| it.trim_end() == name) {
            let times = fs::read_to_string(thread.join("schedstat"))?;
            let nanos = times.split(' ').next().unwrap_or_default();
            return Ok(Duration::from_nanos(nanos.parse()?));
        }
    }
    bail!("process {pid} has no thread {name}")
}

pub fn children_cpu_time(pid: u32) -> Result<Duration> {
    let children = running_children(pid)?.into_iter();
    // A child that has ended meanwhile is in its parent's sum, which is read afterwards.
    let running: Duration = children.filter_map(|child| cpu_time(child).ok()).sum();
    let ended = stat_field(pid, CHILDREN_USER_TICKS)? + stat_field(pid, CHILDREN_SYSTEM_TICKS)?;
    Ok(running + USER_TICK * ended)
}

fn running_children(pid: u32) -> Result<Vec<u32>> {
    let entries = fs::read_dir("/proc")?;
    let all = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_child = |&other: &u32| stat_field(other, PARENT).is_ok_and(|parent| parent == pid);
    Ok(all.filter(is_child).collect())
}

fn stat_field(pid: u32, place: usize) -> Result<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit_once(") ").map(|(_, fields)| fields);
    let field = fields.and_then(|fields| fields.split(' ').nth(place));
    Ok(field.context("/proc/PID/stat is short")?.parse()?)
}

/// What a process and its ended children have written since it started.
pub struct BytesWritten {
    /// By `write` calls of any kind: to files, the log, pipes and sockets.
    pub by_calls: u64,
    /// To a block device, which takes whole pages.
    pub to_disk: u64,
}

impl BytesWritten {
    pub fn by(pid: u32) -> Result<Self> {
        let counters = fs::read_to_string(format!("/proc/{pid}/io"))?;
        let counter = |name: &str| -> Result<u64> {
            let value = counters.lines().find_map(|line| line.strip_prefix(name));
            let value = value.with_context(|| format!("/proc/PID/io has no {name}"))?;
            Ok(value.trim().parse()?)
        };
        Ok(Self {
            by_calls: counter("wchar:")?,
            to_disk: counter("write_bytes:")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    /// Uses 200 ms of CPU by its own account, says so, and waits until its input ends.
    const BUSY_CHILD: &str = "until [ $(cut -d' ' -f1 /proc/$$/schedstat) -gt 200000000 ]; do
        i=0; while [ $i -lt 5000 ]; do i=$((i + 1)); done; done; echo; read line";

    #[test]
    fn a_child_counts_both_while_it_runs_and_after_it_has_ended() -> Result<()> {
        for parent_script in [
            r#"sh -c "$0"; :"#,
            r#"sh -c "$0" >/dev/null </dev/null; echo; read line"#,
        ] {
            let mut parent = Command::new("sh");
            parent.args(["-c", parent_script, BUSY_CHILD]);
            let mut parent = parent
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let output = parent.stdout.take().context("it has no output")?;
            BufReader::new(output).read_line(&mut String::new())?;
            let used = cpu_time(parent.id())?;
            parent.wait()?;
            assert!(used > Duration::from_millis(180), "{used:?}");
        }
        Ok(())
    }
}
