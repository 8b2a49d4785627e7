//! The RST that ends a probe reaches the backend, whatever this host's firewall thinks of it.

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Lab, WAIT_TIMEOUT, wait_until};
use evpulse_tests::{DaemonExt, ONLY_A_SYN_BEGINS_A_FLOW, QUICK, addresses};

use crate::{NO_XDP, add_firewall, enable_bridge_netfilter, start};

const CHECKS: u64 = 20;
/// A probe for each family may be under way, and a busy machine may be a few more behind.
const UNDER_WAY: usize = 6;

fn half_open(backend: &Backend) -> Result<usize> {
    let sockets = backend.netns().run("ss -Htn state syn-recv")?;
    Ok(sockets.lines().count())
}

/// Checks the backend on this host from behind these forward `rules`.
fn leaves_nothing_behind(backend_host: u8, dataplane: &str, rules: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(backend_host, 12)?;
    let (web, host) = (addresses(&[&backend], 80), lab.host(1).netns());
    enable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", rules)?;
    let mut daemon = start(&lab, [dataplane, ""], &web, QUICK)?;
    daemon.wait_status("many checks", |status| {
        Ok(status.backends().all(|it| it.checks > CHECKS))
    })?;
    daemon.ensure_always_up(&web)?;
    let open = half_open(&backend)?;
    ensure!(open <= UNDER_WAY, "{open} connections are half open");
    let waiting = host.run("for f in ipv4 ipv6; do conntrack -L -f $f -p tcp; done")?;
    let waiting = waiting.lines().filter(|it| !it.contains(" CLOSE "));
    ensure!(waiting.count() <= UNDER_WAY, "conntrack keeps the probes");
    daemon.stop()?;
    wait_until("the last to close", WAIT_TIMEOUT / 2, || {
        Ok(half_open(&backend)? == 0)
    })
}

#[test]
fn a_stateful_firewall_stops_no_rst() -> Result<()> {
    leaves_nothing_behind(2, "", ONLY_A_SYN_BEGINS_A_FLOW)
}

#[test]
fn a_stateful_firewall_stops_no_rst_to_a_backend_on_this_host() -> Result<()> {
    leaves_nothing_behind(1, "", ONLY_A_SYN_BEGINS_A_FLOW)
}

#[test]
fn a_rule_against_every_rst_stops_none_without_xdp_either() -> Result<()> {
    leaves_nothing_behind(2, NO_XDP, "ct state invalid drop; tcp flags rst drop")
}
