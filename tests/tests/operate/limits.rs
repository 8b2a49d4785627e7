//! Requests beyond the API's limits, to a daemon that has little memory to spare.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Daemon, Lab, tenant_config};

use crate::api::{call, refused};

const MIB: usize = 1 << 20;

/// The daemon aborts if it asks for more than `bytes` beyond what it has now.
fn leave_spare(daemon: &Daemon, bytes: usize) -> Result<()> {
    let pid = daemon.pid()?;
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let data = status.lines().find_map(|line| line.strip_prefix("VmData:"));
    let kibibytes: usize = data
        .context("no VmData")?
        .replace("kB", "")
        .trim()
        .parse()?;
    let mut prlimit = Command::new("prlimit");
    prlimit.args([
        format!("--pid={pid}"),
        format!("--data={}", kibibytes * 1024 + bytes),
    ]);
    ensure!(prlimit.arg("--core=0").status()?.success());
    Ok(())
}

#[test]
fn a_body_that_is_too_large_or_too_costly_is_refused_in_little_memory() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = lab.host(1).start_daemon(&tenant_config("green", 7))?;
    leave_spare(&daemon, 64 * MIB)?;
    let dotted = format!("k{} = 1\n", ".a".repeat(70)).repeat(14_000);
    for request in [
        "POST /v1/apply",
        "POST /v1/fleet/apply",
        "PUT /v1/pools/web",
    ] {
        for size in [8 * MIB + 1, 80 * MIB] {
            refused(&daemon, request, &" ".repeat(size), 413, "at most 8 MiB")?;
        }
        refused(&daemon, request, &dotted, 422, "1 GiB of memory")?;
    }
    let objects = r#"{"pool": {"name": "web", "tenant": "green", "backends": []}}"#;
    let largest = " ".repeat(8 * MIB - objects.len()) + objects;
    call(&daemon, "POST /v1/apply", &largest, 200)?;
    assert_eq!(daemon.status()?.pools[0].name, "web");
    Ok(())
}
