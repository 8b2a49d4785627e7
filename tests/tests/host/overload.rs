//! A daemon that has less CPU, or a lower `max_rate`, than its checks ask for.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Backend, Daemon, Family, Lab, WAIT_TIMEOUT, holds_for, wait_until};
use evpulse_tests::{DaemonExt, QUICK_MAX_AGE, config_with};

const QUOTA_PERIOD: Duration = Duration::from_millis(100);

/// A control group that holds one process to a share of a core.
struct CpuQuota {
    dir: PathBuf,
    pid: u32,
}

impl CpuQuota {
    fn new(pid: u32, share: f64) -> Result<Self> {
        let (period, quota) = (
            QUOTA_PERIOD.as_micros(),
            QUOTA_PERIOD.mul_f64(share).as_micros(),
        );
        let (root, file, limit) = match Path::new("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists() {
            true => ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", quota.to_string()),
            false => ("/sys/fs/cgroup", "cpu.max", format!("{quota} {period}")),
        };
        let dir = Path::new(root).join(format!("evpulse-test-{pid}"));
        fs::create_dir(&dir).context("cannot make a control group")?;
        let group = Self { dir, pid };
        fs::write(group.dir.join(file), limit).context("cannot set a CPU quota")?;
        fs::write(group.dir.join("cgroup.procs"), pid.to_string())?;
        Ok(group)
    }
}

impl Drop for CpuQuota {
    fn drop(&mut self) {
        let _ = fs::write(
            self.dir.with_file_name("cgroup.procs"),
            self.pid.to_string(),
        );
        let _ = fs::remove_dir(&self.dir);
    }
}

fn cpu_time(pid: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        // A thread may have ended meanwhile.
        let stat = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        let nanos = stat.split(' ').next().and_then(|it| it.parse().ok());
        total += Duration::from_nanos(nanos.unwrap_or(0));
    }
    Ok(total)
}

/// That many ports of the backend, in both families, which its one listener answers.
fn many_ports(backend: &Backend, count: u16) -> Result<Vec<SocketAddr>> {
    backend.netns().nft(
        "table inet ports { chain to_80 { type nat hook prerouting priority 0; \
         tcp dport 1024-65535 redirect to :80; }; }",
    )?;
    let address = |n| backend.address(Family::BOTH[usize::from(n % 2)], 1024 + n);
    Ok((0..count).map(address).collect())
}

fn wait_selected(
    daemon: &Daemon,
    count: usize,
    mut also: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut failure = Ok(());
    wait_until("all to be selected", WAIT_TIMEOUT, || {
        failure = also();
        Ok(failure.is_err() || daemon.metric("evpulse_backends_selected")? == count as f64)
    })?;
    failure
}

fn is_healthy(daemon: &Daemon) -> Result<()> {
    daemon.get("/healthz", WAIT_TIMEOUT).map(drop)
}

#[test]
fn a_first_round_that_max_rate_holds_up_keeps_healthz() -> Result<()> {
    let lab = Lab::simulated()?;
    let backends = many_ports(&lab.add_backend(2, 12)?, 800)?;
    let config = config_with("", &backends, r#"{ interval = "60s" }"#);
    let daemon = (lab.host(1)).start_daemon(&format!("dataplane.max_rate = 100\n{config}"))?;
    wait_selected(&daemon, backends.len(), || is_healthy(&daemon))
}

#[test]
fn with_half_the_cpu_that_checks_need_no_backend_leaves_and_the_status_says_why() -> Result<()> {
    let lab = Lab::simulated()?;
    let backends = many_ports(&lab.add_backend(2, 12)?, 400)?;
    let config = config_with("", &backends, r#"{ interval = "250ms", max_age = "5s" }"#);
    let daemon = lab.host(1).start_daemon(&config)?;
    wait_selected(&daemon, backends.len(), || Ok(()))?;
    let (pid, start) = (daemon.pid()?, Instant::now());
    let before = cpu_time(pid)?;
    sleep(Duration::from_secs(2));
    let needed = (cpu_time(pid)? - before).div_duration_f64(start.elapsed());
    let stretch = || daemon.metric("evpulse_interval_stretch_ratio");

    let quota = CpuQuota::new(pid, needed / 2.0)?;
    holds_for("/healthz holds", 2 * QUICK_MAX_AGE, || {
        sleep(Duration::from_millis(250));
        is_healthy(&daemon).map(|()| true)
    })?;
    wait_until("the stretch to show", WAIT_TIMEOUT, || Ok(stretch()? > 1.3))?;
    println!(
        "{needed:.3} of a core is needed; with half, the stretch is {}",
        stretch()?
    );
    daemon.wait_log("cannot send checks as fast as configured, so the intervals of blue are")?;
    drop(quota);

    wait_until("the stretch to end", WAIT_TIMEOUT, || Ok(stretch()? == 1.0))?;
    for state in ["down", "unknown"] {
        let series = format!("evpulse_transitions_total{{to=\"{state}\"}}");
        ensure!(daemon.metric(&series)? == 0.0, "backends became {state}");
    }
    Ok(())
}
