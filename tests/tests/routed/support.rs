//! Configs for routed tenants, and what the status says of routes.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::routed::{PrefixBackend, RoutedLab};
use evpulse_lab::{Daemon, Family, WAIT_TIMEOUT, pool_config, wait_for};
use evpulse_tests::QUICK;
use serde_json::{Value, json};

/// The tenant `blue` of a host: in the subnet `near` if it has that, and otherwise with only the L3VNI.
pub fn tenant(lab: &RoutedLab, host: u8) -> String {
    match lab.near.hosts().any(|it| it.number() == host) {
        true => lab.near.tenant_config("blue", host),
        false => lab.vrf.tenant_config("blue", host),
    }
}

pub fn web_pool(backends: &[SocketAddr]) -> String {
    pool_config("web", "blue", backends) + &format!("check = {QUICK}\n")
}

/// Starts evpulse on a host with further tenant `keys`, and waits until all of `backends` are up.
pub fn start(lab: &RoutedLab, host: u8, keys: &str, backends: &[SocketAddr]) -> Result<Daemon> {
    let config = format!("{}{keys}\n{}", tenant(lab, host), web_pool(backends));
    let daemon = lab.host(host).start_daemon(&config)?;
    daemon.wait_all_up()?;
    Ok(daemon)
}

pub fn both_families(backend: &PrefixBackend) -> [SocketAddr; 2] {
    Family::BOTH.map(|family| backend.address(family, 80))
}

/// Waits until `wanted` holds for the JSON of each backend of the first pool.
pub fn wait_each(daemon: &Daemon, what: &str, wanted: impl Fn(&Value) -> bool) -> Result<()> {
    wait_for(what, WAIT_TIMEOUT, || {
        let backends = &daemon.status_json()?["pools"][0]["backends"];
        let holds = backends.as_array().is_some_and(|it| it.iter().all(&wanted));
        ensure!(holds, "the backends are {backends:#}");
        Ok(())
    })
}

/// Waits until each backend of the first pool is up behind exactly these hosts.
pub fn wait_up_behind(lab: &RoutedLab, daemon: &Daemon, hosts: &[u8]) -> Result<()> {
    let vteps = json!(Vec::from_iter(hosts.iter().map(|&it| lab.host(it).vtep())));
    wait_each(daemon, &format!("up behind {vteps}"), |backend| {
        backend["state"] == "up" && backend["vteps"] == vteps
    })
}
