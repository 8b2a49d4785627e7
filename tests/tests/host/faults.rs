//! When this host loses the probes, it says so.

use std::fmt::Write;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{
    Daemon, Family, Lab, Netns, SOURCE_MAC, WAIT_TIMEOUT, holds_for, wait_for, wait_until,
};
use evpulse_tests::{DaemonExt, QUICK, SEND_MODES, addresses, config_with};
use serde_json::Value;

use crate::{NO_XDP, add_firewall, enable_bridge_netfilter, start};

/// Waits until the status has this fault and no other. `status`, `explain` and `doctor` must then all
/// give the `remedy`.
fn wait_named(daemon: &Daemon, backend: SocketAddr, cause: &str, remedy: &str) -> Result<()> {
    wait_for(cause, WAIT_TIMEOUT, || {
        let faults = &daemon.status_json()?["host_faults"];
        let alone = faults[0]["cause"] == cause && faults[1].is_null();
        ensure!(alone, "the faults are {faults:#}");
        Ok(())
    })?;
    let series = format!("evpulse_host_faults{{cause=\"{cause}\"}}");
    ensure!(daemon.metric(&series)? == 1.0);
    daemon.wait_log(remedy)?;
    let status = daemon.cli(&["status"])?;
    ensure!(status.contains(remedy), "{status}");

    let explain = ["explain", "--json", &backend.to_string()];
    let explained: Value = serde_json::from_slice(&daemon.command(&explain).output()?.stdout)?;
    let explained = &explained["backends"][0];
    let is_named = explained["broken"] == "host" && explained.to_string().contains(remedy);
    ensure!(is_named, "{explained:#}");

    let doctor = daemon.command(&["doctor", "--json"]).output()?;
    let report: Value = serde_json::from_slice(&doctor.stdout)?;
    let mut findings = report["findings"].as_array().into_iter().flatten();
    let has_remedy = |it: &Value| it["remedy"].as_str().is_some_and(|it| it.contains(remedy));
    let is_named = findings.any(|it| it["level"] == "broken" && has_remedy(it));
    ensure!(is_named && doctor.status.code() == Some(1), "{report:#}");
    Ok(())
}

fn has_no_fault(daemon: &Daemon) -> Result<bool> {
    Ok(daemon.status_json()?["host_faults"].is_null())
}

fn wait_mended(daemon: &Daemon) -> Result<()> {
    daemon.wait_all_up()?;
    wait_until("the fault to end", WAIT_TIMEOUT, || has_no_fault(daemon))
}

#[test]
fn a_forward_policy_of_drop_is_named_for_each_family_and_kind_of_check() -> Result<()> {
    let lab = Lab::simulated()?;
    let (remote, local) = (lab.add_backend(2, 12)?, lab.add_backend(1, 11)?);
    let host = lab.host(1).netns();
    enable_bridge_netfilter(host)?;
    let icmp = QUICK.replace('{', r#"{ type = "icmp","#);
    let cases = [
        (remote.address(Family::V4, 80), SEND_MODES[0], QUICK),
        (remote.address(Family::V6, 80), SEND_MODES[0], &icmp),
        (local.address(Family::V6, 80), SEND_MODES[1], QUICK),
    ];
    // The last is how firewalld ends its chain.
    let endings = [
        "policy drop",
        "policy drop",
        "reject with icmpx admin-prohibited",
    ];
    for ((backend, send, check), ending) in cases.into_iter().zip(endings) {
        let mut daemon = start(&lab, ["", send], &[backend], check)?;
        add_firewall(host, "inet", "forward", ending)?;
        daemon.wait_backend(backend, "down", "timeout")?;
        wait_named(&daemon, backend, "bridge-firewall", "in the forward chain")?;
        host.nft("delete table inet firewall")?;
        wait_mended(&daemon)?;
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_bridge_rule_against_the_source_fails_a_port_check_and_no_probe_gets_round_it() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let web = addresses(&[&backend], 80);
    let rule = format!("ether saddr {SOURCE_MAC} ether type {{ ip, ip6 }} meta l4proto tcp drop");
    add_firewall(lab.host(1).netns(), "bridge", "forward", &rule)?;
    add_firewall(backend.netns(), "inet", "input", "tcp dport 80 counter")?;
    let daemon = lab.host(1).start_daemon(&config_with("", &web, QUICK))?;
    daemon.wait_backends(&web, "down", "timeout")?;
    wait_named(&daemon, web[0], "bridge-firewall", "rule against evp10100")?;
    let counted = backend.netns().nft("list table inet firewall")?;
    ensure!(counted.contains("packets 0 "), "{counted}");
    Ok(())
}

#[test]
fn a_firewall_that_drops_vxlan_is_named_with_its_chain() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?.address(Family::V4, 80);
    let host = lab.host(1).netns();
    // Direct mode without XDP sends by a UDP socket, which is told that it may not.
    let cases = [
        ("output", ["", ""], "timeout"),
        ("output", [NO_XDP, SEND_MODES[1]], "stale"),
        ("input", [NO_XDP, ""], "timeout"),
    ];
    for (hook, keys, reason) in cases {
        let mut daemon = start(&lab, keys, &[backend], QUICK)?;
        add_firewall(host, "inet", hook, "udp dport 4789 drop")?;
        daemon.wait_status(reason, |it| Ok(it.backend(backend)?.reason == reason))?;
        let (cause, remedy) = (format!("{hook}-firewall"), format!("in the {hook} chain"));
        wait_named(&daemon, backend, &cause, &remedy)?;
        host.nft("delete table inet firewall")?;
        wait_mended(&daemon)?;
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_backends_own_silence_is_not_put_down_to_this_host() -> Result<()> {
    let lab = Lab::simulated()?;
    let (remote, local) = (lab.add_backend(2, 12)?, lab.add_backend(1, 11)?);
    let host = lab.host(1).netns();
    enable_bridge_netfilter(host)?;
    let rules = "policy drop; meta l4proto { tcp, icmpv6 } accept";
    add_firewall(host, "inet", "forward", rules)?;
    for keys in [["", SEND_MODES[0]], ["", SEND_MODES[1]], [NO_XDP, ""]] {
        let web = addresses(&[&remote, &local], 80);
        let mut daemon = start(&lab, keys, &web, QUICK)?;
        [&remote, &local].iter().try_for_each(|it| it.filter(80))?;
        daemon.wait_backends(&web, "down", "timeout")?;
        ensure!(has_no_fault(&daemon)? && !daemon.log().contains("firewall"));
        [&remote, &local]
            .iter()
            .try_for_each(|it| it.unfilter(80))?;
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_dead_port_is_no_firewall_and_a_fault_is_not_blamed_for_a_backend_that_it_cannot_touch()
-> Result<()> {
    let lab = Lab::simulated()?;
    let (remote, local) = (lab.add_backend(2, 12)?, lab.add_backend(1, 11)?);
    let [far, near] = [&remote, &local].map(|it| it.address(Family::V4, 80));
    let host = lab.host(1).netns();
    let (mac, port) = (local.mac(), local.host_port());
    host.bridge(&format!("fdb replace {mac} dev {port} master static"))?;
    let daemon = start(&lab, ["", SEND_MODES[1]], &[far, near], QUICK)?;
    local
        .netns()
        .ip(&format!("link set {} down", local.interface()))?;
    daemon.wait_backend(near, "down", "timeout")?;
    local
        .netns()
        .ip(&format!("link set {} up", local.interface()))?;
    daemon.wait_all_up()?;
    ensure!(!daemon.log().contains("firewall"));

    // A finding outlasts the backend's return by up to a second, and this one must be another.
    holds_for("there is no fault", Duration::from_secs(3), || {
        has_no_fault(&daemon)
    })?;
    enable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", "policy drop")?;
    daemon.wait_backend(near, "down", "timeout")?;
    remote.filter(80)?;
    daemon.wait_backend(far, "down", "timeout")?;
    wait_named(&daemon, near, "bridge-firewall", "in the forward chain")?;
    let explained = daemon.cli(&["explain", &far.to_string()])?;
    ensure!(
        explained.contains("first broken link is probes"),
        "{explained}"
    );
    Ok(())
}

#[test]
fn replies_that_pass_the_filter_and_are_lost_count_against_no_backend() -> Result<()> {
    let lab = Lab::simulated()?;
    let web = addresses(&[&lab.add_backend(2, 12)?], 80);
    let host = lab.host(1).netns();
    // The filter is attached, and sees nothing.
    host.ip("link add unused up type veth peer unused-peer\nlink set unused-peer up")?;
    add_firewall(host, "inet", "input", "udp dport 4789 drop")?;
    for send in SEND_MODES {
        let config = "dataplane.interfaces = ['unused']\n".to_owned();
        let mut daemon = (lab.host(1)).start_daemon(&(config + &config_with(send, &web, QUICK)))?;
        wait_named(&daemon, web[0], "filter-missed", "list every uplink")?;
        // That is longer than a new source's route is given to spread.
        holds_for("no backend is blamed", Duration::from_secs(8), || {
            Ok(daemon.status()?.backends().all(|it| it.state == "unknown"))
        })?;
        daemon.stop()?;
    }
    Ok(())
}

/// Adds a flow to each of these numbered addresses, as far as there is room.
fn add_conntrack_entries(host: &Netns, numbers: Range<u32>) -> Result<()> {
    let mut entries = String::new();
    for to in numbers.map(|n| Ipv4Addr::from_bits(0x0a00_0000 + n)) {
        let rest = "-p udp --sport 9 --dport 9 -t 600 -u ASSURED,SEEN_REPLY";
        writeln!(entries, "-I -s 198.51.100.77 -d {to} {rest}")?;
    }
    let file = host.path("entries");
    fs::write(&file, entries)?;
    host.run(&format!("conntrack -R {} || true", file.display()))?;
    Ok(fs::remove_file(file)?)
}

#[test]
fn a_full_conntrack_table_counts_against_no_backend_that_it_tracks() -> Result<()> {
    /// Beyond this, filling the table would take too much of the machine's memory.
    const LARGEST_TABLE: u32 = 1 << 20;
    let lab = Lab::simulated()?;
    let (healthy, failing) = (lab.add_backend(2, 12)?, lab.add_backend(3, 13)?);
    let (tracked, untracked) = (addresses(&[&healthy], 80), addresses(&[&failing], 80));
    let host = lab.host(1).netns();
    enable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", "ct state invalid counter")?;
    let mut daemon = start(&lab, ["", ""], &tracked, QUICK)?;
    daemon.wait_main_path()?;

    // The limit is the whole machine's, but each namespace has its own count. Assured entries are
    // never dropped to make room.
    let limit = host.run("cat /proc/sys/net/netfilter/nf_conntrack_max")?;
    let limit: u32 = limit.trim().parse()?;
    ensure!(limit <= LARGEST_TABLE, "nf_conntrack_max is {limit}");
    add_conntrack_entries(host, 0..limit)?;
    // Entries that were there before make room for probes as they expire.
    let mut added = limit;
    wait_until("the probes to find no room", WAIT_TIMEOUT, || {
        add_conntrack_entries(host, added..added + 500)?;
        added += 500;
        Ok(daemon.status()?.backends().all(|it| it.reason == "stale"))
    })?;
    wait_named(&daemon, tracked[0], "conntrack-full", "nf_conntrack_max")?;
    ensure!(!daemon.log().contains("backend is down"));

    // Direct mode passes no conntrack, so its checks go on, and its timeouts count.
    let both = [&tracked[..], &untracked].concat();
    daemon.reload(&config_with(SEND_MODES[1], &both, QUICK))?;
    failing.filter(80)?;
    daemon.wait_backends(&tracked, "up", "ok")?;
    daemon.wait_backends(&untracked, "down", "timeout")?;

    host.run("conntrack -F")?;
    failing.unfilter(80)?;
    wait_mended(&daemon)?;
    daemon.stop()
}
