//! Slow work elsewhere in the daemon, or beside other pools, costs a VIP no request.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Daemon, Family, VNI, WAIT_TIMEOUT, holds_for, pool_config, wait_until};
use nix::libc::O_NONBLOCK;
use serde_json::{Value, json};

use crate::support::*;

/// Twice the `max_age` of [`QUICK`], so that a lease which is not renewed ends.
const HOLD: Duration = Duration::from_secs(10);

/// The answer to a write.
fn write(daemon: &Daemon, args: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(
        &daemon.cli(&[args, &["--json"]].concat())?,
    )?)
}

pub fn apply(daemon: &Daemon, objects: &str) -> Result<Value> {
    let file = daemon.config_path().with_extension("applied");
    fs::write(&file, objects)?;
    write(daemon, &["apply", &file.to_string_lossy()])
}

/// Drains a backend in both families, and gives the outputs that are pending after that.
fn drain(daemon: &Daemon, backend: &Backend) -> Result<Value> {
    let [v4, v6] = Family::BOTH.map(|family| backend.ip(family).to_string());
    write(daemon, &["drain", &v4])?;
    Ok(write(daemon, &["drain", &v6])?["pending"].clone())
}

/// Addresses in the tenant that no backend of the lab has.
fn spare_addresses() -> impl Iterator<Item = SocketAddr> {
    (Ipv4Addr::new(198, 18, 64, 1)..).map(|ip| (ip, SERVICE).into())
}

#[test]
fn held_netlink_requests_and_a_tenant_in_conflict_cost_no_request() -> Result<()> {
    const RED: u32 = VNI + 1;
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    rig.lab.add_tenant(RED)?;
    let holder = rig.lab.backend(3, 12).tenant(RED).start()?;
    let red = format!(
        "[[tenant]]\nname = 'red'\nvni = {RED}\nsource_mac = '{}'\nsource_ips = ['198.18.0.251']\n{}",
        holder.mac(),
        pool_config("db", "red", &[holder.address(Family::V4, SERVICE)])
    );
    let daemon = rig.start(&(pool("web", 1, &[&backend], QUICK) + &red))?;
    rig.vip(1).wait_serves(&[&backend])?;
    daemon.wait_status("the conflict", |it| {
        Ok(it.tenant("red")?.source == "conflict")
    })?;

    let requests = under_requests(&[rig.vip(1)], &[&backend], |_| {
        let threads = ["netlink-links", "netlink-write", "netlink-dump"];
        let frozen = threads.map(|name| FrozenThread::new(&daemon, name));
        let frozen = frozen.into_iter().collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        // This calls for reading the devices and looking the routes up.
        (rig.host().netns())
            .ip("link add late0 type veth peer name late1\nrule add fwmark 7 table 7")?;
        sleep_past(start, HOLD);
        drop(frozen);
        Ok(())
    })?;
    println!("{requests} requests, none failed");
    ensure!(daemon.status()?.tenant("red")?.source == "conflict");
    Ok(())
}

pub const HANGS: &str = r#"while [ -e "$fault" ]; do sleep 0.1; done"#;
const IS_KILLED_ONCE: &str = r#"rm "$fault" 2>/dev/null && kill $$"#;

/// The daemon's `nft` first runs `command`, in which `$fault` is the path that this gives.
pub fn start_with_faulty_nft(rig: &Rig, pools: &str, command: &str) -> Result<(Daemon, PathBuf)> {
    let (bin, fault) = (rig.lab.dir().join("bin"), rig.lab.dir().join("fault"));
    let path = std::env::var("PATH")?;
    fs::create_dir(&bin)?;
    let script = format!(
        "#!/bin/sh\nPATH='{path}' fault='{}'\n{command}\nexec nft \"$@\"\n",
        fault.display()
    );
    fs::write(bin.join("nft"), script)?;
    fs::set_permissions(bin.join("nft"), fs::Permissions::from_mode(0o755))?;
    let mut daemon = Daemon::new(rig.host().netns(), &balancer(pools))?;
    daemon.set_env("PATH", &format!("{}:{path}", bin.display()));
    daemon.start(&[])?;
    Ok((daemon, fault))
}

/// The first UDP frontend takes new rules.
fn udp_pool(backend: &Backend) -> String {
    checked("dns", &addresses(&[backend], 53), "type = 'none'") + &frontends(2) + "protocol = 'udp'"
}

/// Repeats a write until it is in force.
fn wait_applied(daemon: &Daemon, objects: &str) -> Result<()> {
    wait_until("the load", WAIT_TIMEOUT, || {
        Ok(apply(daemon, objects)?["pending"].is_null())
    })
}

#[test]
fn leases_and_drains_go_on_while_nft_hangs_and_a_write_that_needs_it_is_pending() -> Result<()> {
    let (rig, [first, second]) = Rig::new([(2, 11), (3, 12)])?;
    let pools = pool("web", 1, &[&first, &second], QUICK);
    let (daemon, hold) = start_with_faulty_nft(&rig, &pools, HANGS)?;
    rig.vip(1).wait_serves(&[&first, &second])?;

    let dns = udp_pool(&first);
    under_requests(&[rig.vip(1)], &[&first, &second], |_| {
        fs::write(&hold, "")?;
        let start = Instant::now();
        assert_eq!(apply(&daemon, &dns)?["pending"], json!(["nftables"]));
        drain(&daemon, &second)?;
        rig.vip(1).wait_serves(&[&first])?;
        sleep_past(start, HOLD);
        fs::remove_file(&hold)?;
        wait_applied(&daemon, &dns)
    })?;
    let frontends = rig
        .host()
        .netns()
        .nft("list set inet evpulse udp4_frontends")?;
    assert!(frontends.contains("pool dns"), "{frontends}");
    Ok(())
}

#[test]
fn a_change_that_the_kernel_refuses_ends_no_other_lease_while_nft_hangs() -> Result<()> {
    let (rig, [first, second]) = Rig::new([(2, 11), (3, 12)])?;
    let pools = pool("web", 1, &[&first], QUICK) + &pool("db", 2, &[&second], QUICK);
    let (daemon, hold) = start_with_faulty_nft(&rig, &pools, HANGS)?;
    rig.vip(2).wait_serves(&[&second])?;
    rig.vip(1).wait_serves(&[&first])?;
    let drain = || write(&daemon, &["drain", &second.ip(Family::V4).to_string()]);
    wait_applied(&daemon, &udp_pool(&first))?;

    under_requests(&[rig.vip(1)], &[&first], |_| {
        fs::write(&hold, "")?;
        let (start, vip) = (Instant::now(), frontend(Family::V4, 2));
        let slot = format!("{} . {} . 0", vip.ip(), vip.port());
        (rig.host().netns()).nft(&format!(
            "delete element inet evpulse tcp4_serving {{ {slot} }}"
        ))?;
        assert_eq!(drain()?["pending"], json!(["nftables"]));
        sleep_past(start, HOLD);
        fs::remove_file(&hold)?;
        wait_until("the repair", WAIT_TIMEOUT, || {
            Ok(drain()?["pending"].is_null())
        })
    })
    .map(drop)
}

#[test]
fn a_killed_nft_is_run_again_and_the_table_stays() -> Result<()> {
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let pools = pool("web", 1, &[&backend], QUICK);
    let (daemon, fault) = start_with_faulty_nft(&rig, &pools, IS_KILLED_ONCE)?;
    rig.vip(1).wait_serves(&[&backend])?;
    let handle = || {
        let table = rig.host().netns().run("nft -a list table inet evpulse")?;
        anyhow::Ok(table.lines().next().map(str::to_owned))
    };
    let before = handle()?;
    under_requests(&[rig.vip(1)], &[&backend], |_| {
        fs::write(&fault, "")?;
        wait_applied(&daemon, &udp_pool(&backend))
    })?;
    assert!(!fault.exists());
    assert_eq!(handle()?, before);
    Ok(())
}

#[test]
fn a_log_that_nobody_reads_costs_no_request() -> Result<()> {
    let (rig, [first, second]) = Rig::new([(2, 11), (3, 12)])?;
    let pipe = rig.lab.dir().join("pipe");
    rig.host()
        .netns()
        .run(&format!("mkfifo {}", pipe.display()))?;
    let mut options = fs::File::options();
    options.read(true).write(true).custom_flags(O_NONBLOCK);
    let mut unread = options.open(&pipe)?;
    while unread.write(&[0; 4096]).is_ok() {}

    let pools = pool("web", 1, &[&first, &second], QUICK);
    let mut daemon = Daemon::new(rig.host().netns(), &balancer(&pools))?;
    let redirect = format!("exec \"$@\" 2>{}", pipe.display());
    daemon.set_launcher(["sh", "-c", &redirect, "sh"].map(String::from).into());
    daemon.start(&[])?;
    rig.vip(1).wait_serves(&[&first, &second])?;
    under_requests(&[rig.vip(1)], &[&first, &second], |_| {
        assert!(drain(&daemon, &second)?.is_null());
        rig.vip(1).wait_serves(&[&first])
    })?;
    daemon.stop()
}

#[test]
fn a_write_beside_600_weighted_pools_is_in_force_when_it_is_answered() -> Result<()> {
    let (rig, [first, second]) = Rig::new([(2, 11), (3, 12)])?;
    let (mut pools, mut spare) = (pool("web", 1, &[&first, &second], QUICK), spare_addresses());
    for port in 1..=600 {
        let weighted = [100, 100, 100, 1].into_iter().zip(&mut spare);
        let backends =
            weighted.map(|(weight, it)| format!("{{ address = '{it}', weight = {weight} }}"));
        pools += &format!(
            "[[pool]]\nname = 'p{port}'\ntenant = 'blue'\ncheck.type = 'none'\n\
             frontends = ['203.0.113.99:{port}']\nbackends = [{}]\n",
            Vec::from_iter(backends).join(", ")
        );
    }
    let daemon = rig.start(&pools)?;
    rig.vip(1).wait_serves(&[&first, &second])?;

    under_requests(&[rig.vip(1)], &[&first, &second], |traffic| {
        // A loaded machine may answer "pending", and then the same write is answered again.
        let new = pool("new", 2, &[&first], QUICK);
        wait_until("the pool", WAIT_TIMEOUT, || {
            Ok(apply(&daemon, &new)?["pending"].is_null())
        })?;
        rig.vip(2).serves(&[&first])?;
        traffic.flow()?;
        wait_until("the drain", WAIT_TIMEOUT, || {
            Ok(drain(&daemon, &second)?.is_null())
        })?;
        rig.vip(1).serves(&[&first])
    })
    .map(drop)
}

#[test]
fn a_restart_with_thousands_of_backends_that_only_arp_finds_drops_none() -> Result<()> {
    const COUNT: usize = 3000;
    let (rig, [many]) = Rig::new([(2, 11)])?;
    many.netns().ip("route add local 198.18.64.0/20 dev lo")?;
    let last = rig.lab.backend(3, 12).silent().start()?;
    let echoes = checked(
        "many",
        &Vec::from_iter(spare_addresses().take(COUNT)),
        "type = 'icmp', interval = '2s'",
    );
    let config = balancer(&(echoes + &pool("web", 1, &[&last], LASTING)));
    let mut daemon = Daemon::new(rig.host().netns(), &config)?;
    daemon.start(&["--retain"])?;
    daemon.wait_all_up()?;
    rig.vip(1).wait_serves(&[&last])?;
    let neighbours = rig.host().netns().ip("neighbour show")?;
    assert!(!neighbours.contains("198.18.64."), "{neighbours}");

    under_requests(&[rig.vip(1)], &[&last], |_| {
        daemon.stop()?;
        daemon.start(&["--retain"])?;
        holds_for("every backend is selected", Duration::from_secs(6), || {
            Ok(daemon.status()?.backends().all(|it| it.selected))
        })?;
        daemon.wait_all_up().map(drop)
    })
    .map(drop)
}
