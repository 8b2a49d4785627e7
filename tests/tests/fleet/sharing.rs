//! How pools get into a fleet, and are shared among its hosts.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{Daemon, Family, Lab, VNI, WAIT_TIMEOUT, holds_for, plan, pool_config, wait_for};
use serde_json::json;

use crate::rig::{apply, assert_refused, backend, fleet, wait_fleet, wait_said, wait_verdict};

const POOLS: usize = 30;

/// The pools that the daemon probes.
fn checked(daemon: &Daemon) -> Result<usize> {
    let status = daemon.status()?;
    Ok(status.backends().filter(|it| it.reason == "ok").count())
}

#[test]
fn hosts_that_come_and_go_move_pools_without_a_gap() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let address = lab.add_backend(4, 14)?.address(Family::V4, 80);
    let pools = (0..POOLS).map(|it| pool_config(&format!("p{it}"), "blue", &[address]));
    let pools: String = pools.collect();
    let start = |host, pools: &str| {
        let config = observer_config(host) + &etcd.config() + "observers = 2\n" + pools;
        lab.host(host).start_daemon(&config)
    };
    let mut daemons = vec![start(1, &pools)?];
    wait_fleet(&daemons[0], "/backends/up", json!(POOLS))?;

    // One has the same file, and one only the tenant.
    daemons.extend([start(2, &pools)?, start(3, "")?]);
    let mut gaps = 0;
    wait_for("the pools to be shared", WAIT_TIMEOUT, || {
        let fleet = fleet(&daemons[0])?;
        gaps += usize::from(fleet["backends"]["up"] != POOLS);
        let loads = daemons.iter().map(checked).collect::<Result<Vec<_>>>()?;
        ensure!(
            loads.iter().sum::<usize>() == 2 * POOLS,
            "they check {loads:?}"
        );
        for (place, load) in loads.into_iter().enumerate() {
            ensure!(
                load > 0 && fleet["hosts"][place]["pools"] == load,
                "{fleet:#}"
            );
        }
        Ok(())
    })?;
    assert_eq!(gaps, 0);
    let status = daemons[0].status()?;
    assert!(status.backends().all(|it| it.selected));
    assert!(status.pools.iter().all(|it| it.status == "online"));

    // The pools outlive the host that gave them.
    daemons.remove(0).stop()?;
    daemons.remove(0).kill()?;
    wait_fleet(&daemons[0], "/hosts/0/name", json!("hv3"))?;
    wait_fleet(&daemons[0], "/backends/up", json!(POOLS))?;
    assert_eq!(checked(&daemons[0])?, POOLS);
    Ok(())
}

#[test]
fn pools_are_applied_deleted_and_redefined() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let server = lab.backend(4, 14).ports(&[80, 81]).start()?;
    let [web, db] = [80, 81].map(|port| server.address(Family::V4, port));
    let config = |host, check: &str| {
        observer_config(host) + &etcd.config() + &pool_config("web", "blue", &[web]) + check
    };
    let one = lab.host(1).start_daemon(&config(1, ""))?;
    wait_verdict(&one, web, "/state", json!("up"))?;

    // hv2 finds its own check refused, and votes under the fleet's.
    let two = lab.host(2).start_daemon(&config(2, "check.port = 9"))?;
    let votes = json!({"hv1": "up", "hv2": "up"});
    wait_verdict(&one, web, "/votes", votes.clone())?;
    two.wait_backend(web, "down", "refused")?;
    wait_said(&two, &["status"], "another check in the fleet, by hv1")?;
    one.reload(&config(1, "check.port = 9"))?;
    wait_verdict(&two, web, "/reason", json!("refused"))?;
    two.wait_status("one pool", |status| Ok(status.pools.len() == 1))?;

    let pool = pool_config("db", "blue", &[db]);
    assert!(apply(&one, &pool)?.contains("pool db: created"));
    assert!(apply(&two, &pool)?.contains("pool db: unchanged"));
    wait_verdict(&two, db, "/votes", votes)?;
    assert_eq!(backend(&two, db)?["state"], "up");

    for (text, cause) in [
        (pool_config("web", "blue", &[db]), "comes from the host hv1"),
        (
            pool_config("db", "bleu", &[db]),
            "no live host has a source",
        ),
        (pool.repeat(2), "db is listed twice"),
        (pool.clone() + "check.rise = 0", "from 1 to 255"),
        ("[[tenant]]\nname = 'x'".into(), "belongs to a host"),
        ("version = 1".into(), "no pool to apply"),
    ] {
        assert_refused(apply(&two, &text), cause);
    }
    let delete = |more: &[&str]| two.cli(&[&["delete", "pool", "db"], more].concat());
    assert_refused(delete(&[]), "imported from fleet");
    assert_refused(delete(&["--fleet", "--generation", "1"]), "has generation");
    assert!(delete(&["--fleet"])?.contains("pool db: deleted"));
    assert_refused(delete(&["--fleet"]), "there is no pool");

    // A pool goes with the last config that has it, and leaves no key behind.
    for (daemon, host) in [(&one, 1), (&two, 2)] {
        daemon.reload(&(observer_config(host) + &etcd.config()))?;
    }
    wait_for("the keys to go", WAIT_TIMEOUT, || {
        let keys = etcd.ctl(&["get", "--prefix", "--keys-only", "/evpulse/"])?;
        ensure!(!keys.contains("/pools/") && !keys.contains("/votes/"), keys);
        Ok(())
    })?;
    one.reload(&observer_config(1))?;
    wait_fleet(&two, "/hosts/0/name", json!("hv2"))?;
    assert_refused(one.cli(&["fleet"]), "in no fleet");
    Ok(())
}

#[test]
fn a_host_balances_what_was_applied_and_not_another_hosts_pools() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut etcd = Etcd::start(&lab)?;
    let server = lab.backend(4, 14).ports(&[80, 81]).start()?;
    let [private, public] = [80, 81].map(|port| server.address(Family::V4, port));
    let vip = |to: SocketAddr| SocketAddr::new(plan::vip(Family::V4, 10), to.port());
    // A result outlasts the restart below, however slow the machine is.
    let keys = |to| format!("frontends = '{}'\ncheck = {{ max_age = '1m' }}", vip(to));
    let pool = |name, to| pool_config(name, "blue", &[to]) + &keys(to);
    lab.host(1).add_svi(VNI)?;
    let client = lab.add_client(1)?;
    let config = |host, rest: &str| observer_config(host) + &etcd.config() + rest;
    let mut balancer = lab.host(1).start_daemon(&config(1, "[output.nftables]"))?;
    let other = lab
        .host(2)
        .start_daemon(&config(2, &pool("private", private)))?;
    wait_verdict(&other, private, "/votes", json!({"hv1": "up", "hv2": "up"}))?;
    apply(&other, &pool("public", public))?;
    wait_for("the VIP to answer", WAIT_TIMEOUT, || {
        client.request(vip(public))
    })?;
    assert!(client.request(vip(private)).is_err());

    // It needs no etcd to go on, even after a crash.
    etcd.wipe()?;
    balancer.kill()?;
    balancer.start(&[])?;
    holds_for("the VIP answers", Duration::from_secs(6), || {
        Ok(client.request(vip(public))? == server.name())
    })?;
    balancer.wait_backend(public, "up", "ok")?;
    assert_eq!(client.request(vip(public))?, server.name());
    Ok(())
}
