//! `evpulse explain` and `evpulse probe`.

use std::io::Write;
use std::net::SocketAddr;
use std::process::Stdio;

use anyhow::{Result, ensure};
use evpulse_lab::{
    Daemon, Family, Lab, Routing, SOURCE_MAC, Signal, VNI, WAIT_TIMEOUT, config, pool_config,
    tenant_config, wait_for, wait_until,
};
use serde_json::Value;

use crate::api::{self, get, refused};
use crate::metrics::{scrape, value};
use crate::{QUICK_CHECK, UNCHECKED, address, expect};

/// Waits until `link` is the first that is broken, and says `cause`.
pub fn wait_broken(daemon: &Daemon, backend: SocketAddr, link: &str, cause: &str) -> Result<()> {
    wait_for(&format!("{link} to break by {cause}"), WAIT_TIMEOUT, || {
        let it = &get(daemon, &format!("/v1/explain?backend={backend}"))?["backends"][0];
        let mut chain = it["chain"].as_array().unwrap().iter();
        let named = chain.find(|it| it["name"] == link);
        let said = named.is_some_and(|it| it["detail"].as_str().unwrap().contains(cause));
        ensure!(it["broken"] == link && said, "it is {it:#}");
        Ok(())
    })
}

#[test]
fn explain_names_the_first_broken_link() -> Result<()> {
    let lab = Lab::builder().routing(Routing::Frr).build()?;
    let first = lab.backend(2, 11).ports(&[80, 82, 83, 84]).start()?;
    let (_disguised, leaving) = (lab.add_backend(3, 12)?, lab.add_backend(2, 13)?);
    first.filter(82)?;
    first.netns().nft(
        "table ip t { chain c { type filter hook output priority 0; \
         tcp sport 83 tcp dport set 7; }; }",
    )?;
    let ports = [80, 81, 82, 83, 84].map(|port| address(11, port));
    let others = [12, 13, 99].map(|id| address(id, 80));
    let text = config("web", &[&ports[..], &others].concat()) + QUICK_CHECK;
    let text = text + &tenant_config("red", 7) + &pool_config("far", "red", &[address(1, 1)]);
    let daemon = &lab.host(1).start_daemon(&text)?;
    for backend in [ports[0], ports[4], others[0], others[1]] {
        daemon.wait_backend(backend, "up", "ok")?;
    }
    let sound = [
        "from a Type-2 route",
        "behind 192.0.2.2",
        "No link is broken",
    ];
    expect(daemon, &["explain", "198.18.0.11:80"], 0, &sound)?;

    daemon.cli(&["drain", "198.18.0.11:84"])?;
    leaving.remove()?;
    lab.host(3).netns().nft(
        "table ip t { chain c { type filter hook postrouting priority 0; \
         udp dport 4789 ip saddr set 192.0.2.4; }; }",
    )?;
    for (backend, link, cause) in [
        (address(1, 1), "source", "no VXLAN device has VNI 7"),
        (others[2], "mac", "nothing answers ARP;"),
        (others[1], "vtep", "withdrawn"),
        (others[0], "replies", "it came from 192.0.2.4"),
        (ports[3], "replies", "source-port"),
        (ports[1], "probes", "refused"),
        (ports[2], "probes", "did not answer"),
        (ports[4], "selection", "drained"),
    ] {
        wait_broken(daemon, backend, link, cause)?;
    }
    let verdict = ["BROKEN", "The first broken link is probes."];
    expect(daemon, &["explain", "198.18.0.11:81"], 0, &verdict)?;
    expect(daemon, &["explain", "198.18.0.77"], 1, &["no pool lists"])?;
    expect(daemon, &["explain", "198.18.0.1:x"], 2, &["port"]).map(drop)
}

#[test]
fn an_output_that_cannot_be_written_breaks_the_chain_and_lags() -> Result<()> {
    let lab = Lab::simulated()?;
    let (netns, web) = (lab.host(1).netns(), address(11, 80));
    // The kernel lets only its owner change such a table, and removes it with that process.
    let mut nft = netns.command("nft");
    let mut owner = nft
        .arg("-i")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()?;
    let mut input = owner.stdin.take().unwrap();
    writeln!(input, "add table inet evpulse {{ flags owner; }}")?;
    wait_for("the table", WAIT_TIMEOUT, || {
        netns.run("nft list table inet evpulse")
    })?;
    let text = config("web", &[web]) + UNCHECKED + "[output.nftables]\n";
    let daemon = &lab.host(1).start_daemon(&text)?;
    wait_broken(daemon, web, "outputs", "nftables: table inet evpulse")?;
    let reading = |name| {
        value(
            &scrape(daemon, "")?,
            &format!("{name}{{output=\"nftables\"}}"),
        )
    };
    assert_eq!(reading("output_up")?, 0.0);
    wait_until("lag", WAIT_TIMEOUT, || {
        Ok(reading("output_lag_seconds")? > 1.5)
    })?;
    drop(input);
    owner.wait()?;
    wait_until("the output to catch up", WAIT_TIMEOUT, || {
        let explained = daemon.cli(&["explain", "198.18.0.11"])?;
        Ok(reading("output_up")? == 1.0 && explained.contains("No link is broken"))
    })
}

fn probe<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&["probe", "--vni", "10100", "-i", "500ms"], more].concat()
}

#[test]
fn probe_through_the_daemon_reports_each_result_and_changes_no_status() -> Result<()> {
    let lab = Lab::simulated_builder().vtep_family(Family::V4).build()?;
    let backend = lab.add_backend(2, 11)?;
    backend.filter(82)?;
    let text = tenant_config("blue", VNI) + "[output.nftables]\n";
    let daemon = &lab.host(1).start_daemon(&text)?;
    // A tenant that no pool uses is advertised for as long as a probe runs.
    let mut endless = api::open(
        daemon,
        "POST /v1/probe?vni=10100&backend=198.18.0.11:80&count=9999",
        "",
    )?;
    assert_eq!(endless.json()?["reason"], "ok");

    let six = backend.address(Family::V6, 80).to_string();
    let open = ["2: ok in ", "behind 192.0.2.2", "accepted 2 of 2"];
    expect(daemon, &probe(&["-c", "2", &six]), 0, &open)?;
    let closed = probe(&["-c", "1", "198.18.0.11:81", "--json"]);
    expect(daemon, &closed, 1, &["\"reason\":\"refused\""])?;
    let silent = probe(&["-c", "1", "198.18.0.11:82"]);
    expect(daemon, &silent, 1, &["1: timeout"])?;
    let absent = "POST /v1/probe?vni=10100&backend=198.18.0.99:80";
    let failed = api::call(daemon, absent, "", 200)?;
    assert!(failed["cause"].to_string().contains("nothing answers ARP"));
    expect(daemon, &probe(&["198.18.0.250:80"]), 1, &["for its source"])?;
    refused(daemon, &absent.replace("10100", "7"), "", 404, "no tenant")?;
    refused(
        daemon,
        &format!("{absent}&interval_ms=1"),
        "",
        400,
        "500 ms",
    )?;

    let hasty = probe(&["--timeout", "2s", "198.18.0.11:80"]);
    expect(daemon, &hasty, 2, &["at most the interval"])?;

    let status = get(daemon, "/v1/status")?;
    assert!(status["generation"] == 1 && status["pools"][0].is_null());
    assert_eq!(status["outputs"][0]["error"], Value::Null);
    assert!(!daemon.log().contains("backend is"), "{}", daemon.log());
    assert_eq!(backend.accepted(), 0);
    drop(endless);
    daemon.wait_status("the source to go", |it| Ok(it.tenants[0].source == "idle"))?;
    Ok(())
}

#[test]
fn probe_with_a_source_needs_no_daemon_and_leaves_nothing() -> Result<()> {
    let lab = Lab::simulated()?;
    let (_backend, netns) = (lab.add_backend(2, 11)?, lab.host(1).netns());
    let daemon = &mut Daemon::new(netns, &config("web", &[address(11, 80)]))?;
    let mac = SOURCE_MAC.to_string();
    let from = |ip, count| {
        let source = ["--source-mac", &mac, "--source-ip", ip];
        probe(&[&source[..], &["-c", count, "198.18.0.11:80"]].concat())
    };
    let tables = || netns.run("ip link; ip neighbour; bridge fdb");
    let is_clean = || anyhow::Ok(!tables()?.contains("evp") && !tables()?.contains(&mac));

    expect(daemon, &probe(&["198.18.0.11:80"]), 1, &["no daemon"])?;
    expect(daemon, &from("198.18.0.250", "1"), 0, &["1: ok in "])?;
    assert!(is_clean()? && daemon.run_dir().read_dir()?.count() == 0);
    expect(daemon, &from("224.0.0.1", "1"), 2, &["multicast"])?;

    for (label, signal) in [("interrupted", Signal::INT), ("killed", Signal::KILL)] {
        let mut endless = netns.spawn(label, &mut daemon.command(&from("198.18.0.250", "9999")))?;
        wait_until("a result", WAIT_TIMEOUT, || {
            Ok(endless.log().contains(": ok"))
        })?;
        assert!(!is_clean()? && !tables()?.contains("xdp"));
        endless.end(signal)?;
        if signal == Signal::KILL {
            expect(daemon, &["cleanup"], 0, &["withdrew 1 source"])?;
        } else {
            assert!(endless.log().contains("cut short"), "{}", endless.log());
        }
        assert!(is_clean()?, "{label}: {}", tables()?);
    }

    // The port that a stopped daemon left for its successor is not a probe's to take.
    daemon.start(&["--retain"])?;
    daemon.wait_all_up()?;
    // Cleaning up after a probe in another VNI takes nothing of the daemon's.
    let mut elsewhere = from("198.18.0.249", "1");
    elsewhere[2] = "7";
    expect(daemon, &elsewhere, 1, &["no VXLAN device has VNI 7"])?;
    assert!(netns.run("ip neighbour")?.contains("198.18.0.250"));
    assert!(!daemon.log().contains("restoring"), "{}", daemon.log());
    daemon.stop()?;
    expect(
        daemon,
        &from("198.18.0.249", "1"),
        1,
        &["another evpulse has"],
    )?;
    assert!(netns.run("ip neighbour")?.contains("198.18.0.250"));
    Ok(())
}
