//! The source of a routed tenant.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::routed::{Prefix, RoutedLab};
use evpulse_lab::{Daemon, pool_config};
use evpulse_tests::{DaemonExt, QUICK, addresses};

use crate::support::{start, web_pool};

fn lab_with_backend() -> Result<(RoutedLab, Vec<SocketAddr>)> {
    let lab = RoutedLab::simulated()?;
    let web = addresses(&[&lab.backend(3, 13).subnet(&lab.far).start()?], 80);
    Ok((lab, web))
}

/// Waits until the other hosts route hv4's source to exactly these hosts.
fn wait_routed_to(lab: &RoutedLab, hosts: &[u8]) -> Result<()> {
    let mut ips = lab.vrf.source(4).ips.into_iter();
    ips.try_for_each(|ip| lab.vrf.wait_route(Prefix::host(ip), hosts))
}

#[test]
fn a_host_route_outlasts_a_crash_and_goes_with_a_stop_or_a_cleanup() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let mut daemon = start(&lab, 4, "", &web)?;
    daemon.kill()?;
    wait_routed_to(&lab, &[4])?;
    daemon.start(&[])?;
    daemon.wait_all_up()?;
    ensure!(daemon.log().contains("adopted=true"), "{}", daemon.log());
    daemon.stop()?;
    wait_routed_to(&lab, &[])?;

    daemon.start(&[])?;
    wait_routed_to(&lab, &[4])?;
    daemon.kill()?;
    daemon.cli(&["cleanup"])?;
    wait_routed_to(&lab, &[])
}

#[test]
fn a_host_route_is_not_taken_from_another_holder() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let config = lab.vrf.tenant_config("blue", 4) + &web_pool(&web);
    let mut holder = lab.host(2).start_daemon(&config)?;
    wait_routed_to(&lab, &[2])?;
    let daemon = lab.host(4).start_daemon(&config)?;
    daemon.wait_source("conflict", &lab.host(2).vtep().to_string())?;
    holder.wait_growth("/replies/xdp")?;
    wait_routed_to(&lab, &[2])?;
    ensure!(daemon.count("/probes")? == 0);

    holder.stop()?;
    daemon.wait_all_up()?;
    wait_routed_to(&lab, &[4])
}

#[test]
fn a_host_route_that_someone_deletes_is_restored() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let daemon = start(&lab, 4, "", &web)?;
    let [ipv4, ipv6] = lab.vrf.source(4).ips;
    (lab.host(4).netns()).ip(&format!("route delete {ipv4}\nroute delete {ipv6}"))?;
    daemon.wait_log("restoring them")?;
    wait_routed_to(&lab, &[4])?;
    wait_checks(&daemon)?;
    daemon.ensure_always_up(&web)
}

#[test]
fn a_monitor_port_that_is_taken_out_of_its_bridge_returns_with_no_backend_lost() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    for (host, vni) in [(1, lab.near.vni()), (4, lab.vrf.l3vni())] {
        let daemon = start(&lab, host, "", &web)?;
        (lab.host(host).netns()).ip(&format!("link set evp{vni} nomaster down"))?;
        wait_checks(&daemon)?;
        daemon.ensure_always_up(&web)?;
    }
    Ok(())
}

#[test]
fn tenants_that_share_an_l3vni_each_take_their_own_replies() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let mut config = String::new();
    for (name, tenant) in [
        ("near", lab.near.tenant_config("near", 1)),
        ("routed", lab.vrf.tenant_config("routed", 1)),
    ] {
        config += &format!("{tenant}{}check = {QUICK}\n", pool_config(name, name, &web));
    }
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_all_up()?;
    ensure!(daemon.count("/replies/port")? == 0);
    daemon.reload(&config[..config.rfind("[[tenant]]").unwrap_or_default()])?;
    daemon.wait_status("one tenant", |status| Ok(status.tenants.len() == 1))?;
    wait_checks(&daemon)?;
    daemon.ensure_always_up(&web)
}

/// Waits until every backend has had more checks than could fail it.
fn wait_checks(daemon: &Daemon) -> Result<()> {
    let before = daemon.status()?;
    let checked = daemon.wait_status("more checks", |status| {
        let mut pairs = before.backends().zip(status.backends());
        Ok(pairs.all(|(before, now)| now.checks > before.checks + 10))
    });
    checked.map(drop)
}
