//! evpulse installs the filter first, then advertises the source, and only then sends probes.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::{
    Daemon, Lab, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, Wire, holds_for, wait_until,
};
use evpulse_tests::{DaemonExt, Flags, Recorder, Tunnelled, addresses, tap_uplink};

use crate::{bgp_lab_with_backend, quick, start_healthy, with_xdp_mode};

/// This covers several attempts to start, and ten rounds of probes if there were any.
const NO_PROBE_PERIOD: Duration = Duration::from_secs(1);

#[test]
fn other_hosts_have_the_sources_mac_and_ip_routes_while_it_runs() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let web = addresses(&[&lab.add_backend(2, 12)?], 80);
    let mut daemon = start_healthy(&lab, &quick(&web))?;

    let far = lab.host(3);
    let source_routes = || -> Result<Vec<_>> {
        let routes = far.router().mac_routes()?.into_iter();
        Ok(routes
            .filter(|route| route.mac == SOURCE_MAC.to_string())
            .collect())
    };
    for ip in SOURCE_IPS {
        far.wait_route(SOURCE_MAC, Some(ip))?;
    }
    for route in source_routes()? {
        assert_eq!(route.vtep, lab.host(1).vtep());
    }
    let own = lab.host(1).netns().ip("address show")?;
    assert!(
        !SOURCE_IPS.iter().any(|ip| own.contains(&ip.to_string())),
        "{own}"
    );

    daemon.stop()?;
    wait_until("the routes to go", WAIT_TIMEOUT, || {
        Ok(source_routes()?.is_empty())
    })
}

#[test]
fn nothing_is_advertised_until_a_native_filter_can_be_installed() -> Result<()> {
    let (lab, web) = bgp_lab_with_backend()?;
    // A veth refuses XDP while its peer sends on more queues than it receives on.
    let peer = &lab.host(1).uplinks()[0].spine_port;
    lab.spine().run(&format!("ethtool -L {peer} tx 2"))?;
    let (mut recorder, wire) = (Recorder::start(lab.host(1))?, tap_uplink(&lab, 1)?);
    let source_mac = SOURCE_MAC.to_string();

    let daemon = lab
        .host(1)
        .start_daemon(&with_xdp_mode("native", &quick(&web)))?;
    daemon.wait_source("waiting", "eth0")?;
    ensure_held_back(&daemon, &wire)?;
    assert_eq!(recorder.changes(&[&source_mac])?, [""; 0]);
    let routes = lab.host(3).router().mac_routes()?;
    assert!(
        routes.iter().all(|route| route.mac != source_mac),
        "{routes:?}"
    );

    lab.spine().run(&format!("ethtool -L {peer} tx 1"))?;
    ensure_starts(&lab, &daemon, &wire)?;
    assert!(!recorder.changes(&[&source_mac])?.is_empty());
    Ok(())
}

#[test]
fn no_probe_is_sent_until_the_kernel_has_taken_the_advertisement() -> Result<()> {
    let (lab, web) = bgp_lab_with_backend()?;
    // With IPv6 off on the bridge, the kernel refuses the last of the source's rows.
    let host = lab.host(1);
    let switch = format!("ipv6/conf/{}/disable_ipv6", host.bridge(VNI));
    host.netns().sysctl(&[(&switch, "1")])?;
    let wire = tap_uplink(&lab, 1)?;

    let daemon = host.start_daemon(&quick(&web))?;
    daemon.wait_source("waiting", &SOURCE_IPS[1].to_string())?;
    ensure_held_back(&daemon, &wire)?;

    host.netns().sysctl(&[(&switch, "0")])?;
    ensure_starts(&lab, &daemon, &wire)
}

fn saw_probe(wire: &Wire) -> Result<bool> {
    let frames = wire.frames()?;
    let mut segments = frames.iter().filter_map(|frame| Tunnelled::parse(frame));
    Ok(segments.any(|frame| frame.inner.flags == Flags::SYN))
}

fn ensure_held_back(daemon: &Daemon, wire: &Wire) -> Result<()> {
    holds_for("no probe is sent", NO_PROBE_PERIOD, || {
        Ok(!saw_probe(wire)?)
    })?;
    for backend in daemon.status()?.backends() {
        assert_eq!(backend.reason, "source-not-ready");
        assert_eq!((backend.checks, backend.selected), (0, false));
    }
    Ok(())
}

fn ensure_starts(lab: &Lab, daemon: &Daemon, wire: &Wire) -> Result<()> {
    daemon.wait_all_up()?;
    assert!(saw_probe(wire)?);
    daemon.wait_main_path()?;
    wait_until("the source's route to spread", WAIT_TIMEOUT, || {
        Ok(lab.host(3).vteps_of(VNI, SOURCE_MAC)? == [lab.host(1).vtep()])
    })
}
