//! 4,096 monitors, all of them failing.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{Family, Netns, SOURCE_IPS, VNI, WAIT_TIMEOUT, wait_until};

use crate::support::*;

const MONITORS: usize = 4096;

/// The entries that probes have in the namespace's connection tracking.
fn tracked_probes(host: &Netns) -> Result<usize> {
    let entries = host.run(&format!("conntrack -L -p tcp -s {}", SOURCE_IPS[0]))?;
    Ok(entries.lines().count())
}

/// When each destination got its first SYN, in seconds after the first of all, in order.
fn first_probes(tcpdump: &str) -> Vec<f64> {
    let mut first = BTreeMap::new();
    for line in tcpdump.lines() {
        if let [time, "IP", _, ">", to, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && let Ok(time) = time.parse::<f64>()
        {
            first.entry(to).or_insert(time);
        }
    }
    let mut times: Vec<_> = first.into_values().collect();
    times.sort_by(f64::total_cmp);
    times.iter().map(|time| time - times[0]).collect()
}

#[test]
fn thousands_of_failing_checks_start_spread_out_and_do_not_fill_conntrack() -> Result<()> {
    let (rig, backends) = Rig::new([(2, 11), (3, 12), (4, 13), (2, 14)])?;
    let host = rig.host().netns();
    host.sysctl(&[("bridge/bridge-nf-call-iptables", "1")])?;
    // Of each backend's 1,024 ports, half refuse and half are silent.
    let mut monitored = Vec::new();
    for backend in &backends {
        monitored.extend((1024..2048).map(|port| backend.address(Family::V4, port)));
        backend.netns().nft(
            "table ip half {
                 chain input { type filter hook input priority 0; tcp dport 1536-2047 drop; }
             }",
        )?;
    }
    let mut capture = host.command("tcpdump");
    capture.args(["-ttnq", "-s96", "-B16384", "-i", &rig.host().vxlan(VNI)]);
    capture.args(["-c", &(2 * MONITORS).to_string(), "tcp[13] == tcp-syn"]);
    let mut capture = host.spawn("tcpdump", &mut capture)?;
    wait_until("tcpdump to listen", WAIT_TIMEOUT, || {
        Ok(capture.log().contains("listening on"))
    })?;
    let check = r#"interval = "1s", fall = 1, max_age = "1m""#;
    let daemon = rig.start(&(checked("many", &monitored, check) + &frontends(1)))?;

    // Evenly over a second would be 0.5 and 1. A loaded machine only adds to both.
    capture.wait()?;
    let times = first_probes(&capture.log());
    assert_eq!(times.len(), MONITORS);
    let (half, all) = (times[MONITORS / 2], times[MONITORS - 1]);
    println!("half of the first round took {half:.3} s, and all of it {all:.3} s");
    assert!(half > 0.2 && all > 0.5);

    // A probe has an entry while it is in flight. One left behind would stay for two minutes.
    let mut most = 0;
    for round in 2..=5 {
        wait_until("another round of checks", WAIT_TIMEOUT, || {
            // Asking is costly at this size, and would take the CPU that the checks need.
            sleep(Duration::from_secs(1));
            most = most.max(tracked_probes(host)?);
            let status = daemon.status()?;
            Ok(status.backends().all(|backend| backend.checks >= round))
        })?;
    }
    println!("conntrack held at most {most} probes");
    ensure!(most > 0, "probes are not tracked, so this shows nothing");
    ensure!(most <= MONITORS, "entries pile up");
    let status = daemon.status()?;
    for reason in ["refused", "timeout"] {
        let count = status.backends().filter(|it| it.reason == reason).count();
        assert_eq!(count, MONITORS / 2, "{reason}");
    }
    replies_came_by_xdp(&daemon)
}
