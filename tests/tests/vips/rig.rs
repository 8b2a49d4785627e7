//! What these tests need beyond [`VipLab`]: a usual pool, and what the status says of a VIP.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use evpulse_lab::vips::{Mode, VipLab};
use evpulse_lab::{Daemon, WAIT_TIMEOUT, wait_for};
use evpulse_tests::QUICK;
use serde_json::Value;

/// The pool `web` on port 80 of VIP 1, with every backend. Keys that are appended to it join the table.
pub fn web_pool(lab: &VipLab) -> String {
    lab.pool("web", 1, 80, &lab.backend_addresses(80)) + &format!("check = {QUICK}\n")
}

/// As [`web_pool`], for a test that must lose nothing: its results outlast a stall of the machine.
pub fn lasting_pool(lab: &VipLab) -> String {
    lab.pool("web", 1, 80, &lab.backend_addresses(80)) + "check.max_age = '20s'\n"
}

/// The entry of an address in the status's `vips`.
pub fn vip_status(daemon: &Daemon, vip: IpAddr) -> Result<Value> {
    daemon.vip(vip)
}

/// Waits until an address has one of these words as its `status`, and returns its entry.
pub fn wait_vip(daemon: &Daemon, vip: IpAddr, words: &[&str]) -> Result<Value> {
    wait_for(&format!("{vip} to be {words:?}"), WAIT_TIMEOUT, || {
        let entry = vip_status(daemon, vip)?;
        let has = |word: &&str| entry["status"] == *word;
        ensure!(words.iter().any(has), "it is {entry:#}");
        Ok(entry)
    })
}

/// Puts the lab's etcd into a guide's config.
pub fn with_etcd(lab: &VipLab, config: &str) -> Result<String> {
    let (before, rest) = config.split_once("[fleet]\netcd = ").context("no fleet")?;
    let (_, after) = rest.split_once('\n').context("no end of the line")?;
    let etcd = lab.etcd.as_ref().context("the lab has no etcd")?;
    Ok(format!("{before}{}{after}", etcd.config()))
}

/// Gives the VIPs of a guide, which are bridged, the lab's addresses.
pub fn with_vips(lab: &VipLab, text: &str) -> String {
    match lab.mode {
        Mode::Bridged => text.to_owned(),
        Mode::Routed => text
            .replace("198.18.0.20", "203.0.113.")
            .replace("2001:db8:100::20", "2001:db8:f::"),
    }
}

/// Waits until `hosts` serve each frontend: all of them if it is routed, and else one. Returns
/// those that serve each.
pub fn wait_served_among(
    lab: &VipLab,
    frontends: &[SocketAddr],
    hosts: &[u8],
) -> Result<Vec<Vec<u8>>> {
    let wait = |&to: &SocketAddr| {
        wait_for(&format!("{hosts:?} to serve {to}"), WAIT_TIMEOUT, || {
            let serving = lab.served_by(to)?;
            let is_right = match lab.mode {
                Mode::Bridged => matches!(serving[..], [host] if hosts.contains(&host)),
                Mode::Routed => serving == hosts,
            };
            ensure!(is_right, "{serving:?} do");
            Ok(serving)
        })
    };
    frontends.iter().map(wait).collect()
}

/// Waits until every balancer of a fleet serves each frontend or stands by for it. Returns those
/// that serve each.
pub fn wait_all_ready(lab: &VipLab, frontends: &[SocketAddr]) -> Result<Vec<Vec<u8>>> {
    let holder = |&to: &SocketAddr| Ok(vec![lab.wait_holder_and_standbys(to)?]);
    match lab.mode {
        Mode::Bridged => frontends.iter().map(holder).collect(),
        Mode::Routed => wait_served_among(lab, frontends, &lab.balancers),
    }
}
