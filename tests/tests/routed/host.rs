//! Probes that this host routes: its firewall, its conntrack table and its underlay.

use anyhow::{Result, ensure};
use evpulse_lab::routed::RoutedLab;
use evpulse_lab::{Family, Netns, WAIT_TIMEOUT, pool_config, wait_for, wait_until};
use evpulse_tests::{
    DaemonExt, ONLY_A_SYN_BEGINS_A_FLOW, QUICK, SEND_MODES, add_firewall, addresses,
};

use crate::support::{start, tenant, web_pool};

const CHECKS: u64 = 30;
/// A probe of each of the six monitors may be under way, and a busy machine may be a few more behind.
const UNDER_WAY: usize = 12;

/// The SYNs for which conntrack still awaits an answer.
fn unanswered(host: &Netns) -> Result<usize> {
    let entries = host.run("for f in ipv4 ipv6; do conntrack -L -f $f -p tcp; done")?;
    Ok(entries.matches("SYN_SENT").count())
}

#[test]
fn a_stateful_firewall_keeps_no_entry_and_stops_no_rst_or_connection() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    let [open, closed] = [80, 81].map(|port| addresses(&[&station], port));
    let host = lab.host(1).netns();
    add_firewall(host, "inet", "forward", ONLY_A_SYN_BEGINS_A_FLOW)?;
    let expect = QUICK.replace('{', r#"{ type = "expect", send = "\n", expect = "b13","#);
    let daemon = lab.host(1).start_daemon(&format!(
        "{}{}{}check = {expect}\n",
        tenant(&lab, 1),
        web_pool(&[&open[..], &closed].concat()),
        pool_config("app", "blue", &open),
    ))?;
    let status = daemon.wait_status("many checks", |status| {
        Ok(status.backends().all(|it| it.checks > CHECKS))
    })?;
    let reasons = status.backends().map(|it| (&*it.reason, it.transitions));
    let expected = ["ok", "ok", "refused", "refused", "ok", "ok"].map(|it| (it, 1));
    ensure!(reasons.eq(expected), "{status:#?}");

    let half_open = station.netns().run("ss -Htn state syn-recv")?;
    ensure!(half_open.lines().count() <= UNDER_WAY, "{half_open}");
    let left = unanswered(host)?;
    ensure!(left <= UNDER_WAY, "conntrack keeps {left} entries");
    Ok(())
}

#[test]
fn no_entry_is_left_when_another_cpu_routes_the_frames_of_the_bridge() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    let ports = (80..130).flat_map(|port| addresses(&[&station], port));
    let host = lab.host(1).netns();
    if host.run("taskset -c 0 true && taskset -c 1 true").is_err() {
        return Ok(());
    }
    // With it, conntrack would see a frame before the bridge receives it.
    host.disable_bridge_netfilter()?;
    let daemon = lab.host(1).start_daemon(&format!(
        "{}{}check = {{ interval = '200ms' }}\n",
        tenant(&lab, 1),
        pool_config("web", "blue", &Vec::from_iter(ports)),
    ))?;
    host.run(&format!(
        "taskset -apc 0 {} && echo 2 > /sys/class/net/{}/queues/rx-0/rps_cpus",
        daemon.pid()?,
        lab.near.bridge()
    ))?;
    add_firewall(host, "inet", "forward", ONLY_A_SYN_BEGINS_A_FLOW)?;
    daemon.wait_more_checks(CHECKS)?;
    wait_until("no entry to be left", WAIT_TIMEOUT, || {
        host.run("conntrack -F")?;
        daemon.wait_more_checks(CHECKS)?;
        Ok(unanswered(host)? <= 100)
    })
}

#[test]
fn a_host_that_does_not_forward_is_named_and_needs_direct_mode() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let web = addresses(&[&lab.backend(3, 13).subnet(&lab.far).start()?], 80);
    let mut daemon = start(&lab, 1, SEND_MODES[0], &web)?;
    let off = [("ipv4/ip_forward", "0"), ("ipv6/conf/all/forwarding", "0")];
    lab.host(1).netns().sysctl(&off)?;
    wait_for("the fault", WAIT_TIMEOUT, || {
        let faults = &daemon.status_json()?["host_faults"];
        ensure!(faults[0]["cause"] == "not-forwarded", "{faults:#}");
        Ok(())
    })?;
    daemon.stop()?;
    start(&lab, 1, SEND_MODES[1], &web).map(drop)
}

#[test]
fn a_withdrawal_sends_nothing_of_an_open_connection_by_the_default_route() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[3])?;
    let web = [behind.address(Family::V4, 80)];
    let host = lab.host(1).netns();
    let uplink = &lab.host(1).uplinks()[0].name;
    host.ip(&format!("route replace default dev {uplink}"))?;
    let bare = format!("oifname {uplink} ip daddr {} counter", web[0].ip());
    add_firewall(host, "inet", "postrouting", &bare)?;
    // It sends nothing, so the backend stays silent and the connection open.
    let check = "check = { type = 'expect', expect = 'p1', interval = '4s', timeout = '4s' }";
    let pool = pool_config("web", "blue", &web);
    let established = || behind.netns().run("ss -Htn state established");
    for xdp_mode in ["native", "off"] {
        let config = format!("[dataplane]\nxdp_mode = '{xdp_mode}'\n{}", tenant(&lab, 1));
        let known = established()?;
        let mut daemon = lab
            .host(1)
            .start_daemon(&format!("{config}{pool}{check}\n"))?;
        wait_until("the connection", WAIT_TIMEOUT, || {
            Ok(established()?.lines().any(|it| !known.contains(it)))
        })?;
        behind.withdraw(3)?;
        daemon.wait_backends(&web, "down", "no-route")?;
        daemon.stop()?;
        let rules = host.nft("list table inet firewall")?;
        ensure!(rules.contains("counter packets 0 "), "{xdp_mode}: {rules}");
        behind.announce(3)?;
    }
    Ok(())
}
