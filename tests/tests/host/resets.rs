//! The RST that ends a probe reaches the backend, whoever sends it and whatever this host's
//! firewall thinks of it, and no conntrack entry stays behind.

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Lab, VNI, WAIT_TIMEOUT, wait_until};
use evpulse_tests::{
    DaemonExt, ONLY_A_SYN_BEGINS_A_FLOW, QUICK, addresses, config_with, disable_bridge_netfilter,
    veth_has_xdp_tx,
};

use crate::{NO_XDP, add_firewall, enable_bridge_netfilter, start};

const CHECKS: u64 = 20;
/// A probe for each family may be under way, and a busy machine may be a few more behind.
const UNDER_WAY: usize = 6;

fn half_open(backend: &Backend) -> Result<usize> {
    let sockets = backend.netns().run("ss -Htn state syn-recv")?;
    Ok(sockets.lines().count())
}

/// The entries that hv1's conntrack keeps for TCP connections that have not been closed.
fn tracked(lab: &Lab) -> Result<usize> {
    let list = "for f in ipv4 ipv6; do conntrack -L -f $f -p tcp; done";
    let entries = lab.host(1).netns().run(list)?;
    Ok(entries.lines().filter(|it| !it.contains(" CLOSE ")).count())
}

/// Checks the backend on this host from behind these forward `rules`.
fn leaves_nothing_behind(backend_host: u8, dataplane: &str, rules: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(backend_host, 12)?;
    let (web, host) = (addresses(&[&backend], 80), lab.host(1).netns());
    enable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", rules)?;
    let mut daemon = start(&lab, [dataplane, ""], &web, QUICK)?;
    daemon.wait_more_checks(CHECKS)?;
    daemon.ensure_always_up(&web)?;
    let open = half_open(&backend)?;
    ensure!(open <= UNDER_WAY, "{open} connections are half open");
    ensure!(tracked(&lab)? <= UNDER_WAY, "conntrack keeps the probes");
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

#[test]
fn a_stateful_firewall_stops_no_rst_that_the_daemon_sends() -> Result<()> {
    leaves_nothing_behind(2, "xdp_tx = false", ONLY_A_SYN_BEGINS_A_FLOW)
}

#[test]
fn the_status_says_who_sends_the_rsts_and_a_reload_changes_that() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let web = addresses(&[&backend], 80);
    let mut daemon = start(&lab, ["", ""], &web, QUICK)?;
    let by_default = ["af-xdp", "xdp-tx"][usize::from(veth_has_xdp_tx())];
    for (dataplane, reset) in [
        ("", by_default),
        ("xdp_tx = false", "af-xdp"),
        ("xdp_mode = 'generic'", "af-xdp"),
        ("", by_default),
    ] {
        daemon.reload(&format!(
            "[dataplane]\n{dataplane}\n{}",
            config_with("", &web, QUICK)
        ))?;
        wait_until(reset, WAIT_TIMEOUT, || {
            Ok(daemon.status_json()?["nics"][0]["reset"] == reset)
        })?;
        daemon.wait_more_checks(CHECKS)?;
        let before = daemon.count("/replies/reset_in_xdp")?;
        daemon.wait_more_checks(CHECKS)?;
        let by_filter = daemon.count("/replies/reset_in_xdp")? - before;
        ensure!(
            (by_filter > 0) == (reset == "xdp-tx"),
            "{reset}: {by_filter}"
        );
        ensure!(
            half_open(&backend)? <= UNDER_WAY,
            "{reset} leaves them open"
        );
    }
    daemon.stop()
}

#[test]
fn a_veth_whose_peer_takes_no_xdp_frames_leaves_the_rsts_to_the_daemon() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let web = addresses(&[&backend], 80);
    let mut daemon = start(&lab, ["", ""], &web, QUICK)?;
    let port = &lab.host(1).uplinks()[0].spine_port;
    lab.spine().run(&format!("ethtool -K {port} gro off"))?;

    // Until it attaches again it does not know. A backend repeats its SYN-ACK after a second, and
    // would keep the connection for a minute.
    daemon.wait_more_checks(CHECKS)?;
    let peers = || {
        backend
            .netns()
            .run("ss -Htn state syn-recv | awk '{ print $4 }'")
    };
    let unanswered = peers()?;
    ensure!(unanswered.lines().count() > 0 || !veth_has_xdp_tx());
    wait_until("those to be reset", WAIT_TIMEOUT / 2, || {
        Ok((peers()?.lines()).all(|peer| unanswered.lines().all(|it| it != peer)))
    })?;
    daemon.ensure_always_up(&web)?;

    daemon.stop()?;
    daemon.start(&[])?;
    daemon.wait_all_up()?;
    daemon.wait_more_checks(CHECKS)?;
    ensure!(daemon.status_json()?["nics"][0]["reset"] == "af-xdp");
    ensure!(daemon.count("/replies/reset_in_xdp")? == 0);
    Ok(())
}

#[test]
fn rsts_go_through_the_port_only_while_conntrack_tracks_the_probes() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    // Closed ports leave the same entries as open ones.
    let ports = (80..130).flat_map(|port| addresses(&[&backend], port));
    let config = config_with("", &Vec::from_iter(ports), "{ interval = '200ms' }");
    let host = lab.host(1).netns();
    let daemon = lab.host(1).start_daemon(&config)?;
    let frames_per_check = || {
        let read = || {
            let frames = host.run(&format!(
                "cat /sys/class/net/evp{VNI}/statistics/rx_packets"
            ))?;
            anyhow::Ok((frames.trim().parse::<f64>()?, daemon.count("/probes")?))
        };
        let before = read()?;
        daemon.wait_more_checks(CHECKS)?;
        let after = read()?;
        anyhow::Ok((after.0 - before.0) / (after.1 - before.1) as f64)
    };
    let wait_frames_per_check = |frames: f64| {
        wait_until(&format!("{frames} a check"), 2 * WAIT_TIMEOUT, || {
            Ok((frames_per_check()? - frames).abs() < 0.25)
        })
    };
    daemon.wait_more_checks(CHECKS)?;
    wait_frames_per_check(1.0)?;

    // Conntrack now has entries, for the VXLAN packets, but sees no bridged frame.
    disable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", ONLY_A_SYN_BEGINS_A_FLOW)?;
    wait_frames_per_check(1.0)?;
    ensure!(host.run("conntrack -C")?.trim() != "0" && tracked(&lab)? == 0);

    enable_bridge_netfilter(host)?;
    wait_frames_per_check(2.0)?;
    host.run("conntrack -F")?;
    daemon.wait_more_checks(CHECKS)?;
    let left = tracked(&lab)?;
    ensure!(left <= 100, "{left} entries are left");
    Ok(())
}

#[test]
fn no_entry_is_left_when_another_cpu_handles_the_frames_of_the_port() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let ports = (80..130).flat_map(|port| addresses(&[&backend], port));
    let config = config_with("", &Vec::from_iter(ports), "{ interval = '200ms' }");
    let host = lab.host(1).netns();
    if host.run("taskset -c 0 true && taskset -c 1 true").is_err() {
        return Ok(());
    }
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_more_checks(CHECKS)?;
    host.run(&format!(
        "taskset -apc 0 {} && echo 2 > /sys/class/net/evp{VNI}/queues/rx-0/rps_cpus",
        daemon.pid()?
    ))?;
    enable_bridge_netfilter(host)?;
    add_firewall(host, "inet", "forward", ONLY_A_SYN_BEGINS_A_FLOW)?;
    wait_until("no entry to be left", WAIT_TIMEOUT, || {
        host.run("conntrack -F")?;
        daemon.wait_more_checks(CHECKS)?;
        Ok(tracked(&lab)? <= 100)
    })
}
