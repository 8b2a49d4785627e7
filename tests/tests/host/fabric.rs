//! A fabric that loses packets, or all of them for a moment.

use anyhow::{Result, ensure};
use evpulse_lab::{Lab, WAIT_TIMEOUT, wait_for};
use evpulse_tests::{DaemonExt, SEND_MODES, addresses};

use crate::{add_firewall, start};

#[test]
fn a_backend_that_gets_only_every_other_probe_stays_up_and_shows_its_loss() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let web = addresses(&[&backend], 80);
    let every_other = |probe| format!("{probe} numgen inc mod 2 == 0 drop");
    let rules = [
        every_other("meta nfproto ipv4 tcp flags syn / syn,rst"),
        every_other("meta nfproto ipv6 tcp flags syn / syn,rst"),
        every_other("icmp type echo-request"),
        every_other("icmpv6 type echo-request"),
    ];
    add_firewall(backend.netns(), "inet", "input", &rules.join("; "))?;
    // One failure would take it down.
    for (send, kind) in SEND_MODES.into_iter().zip(["tcp", "icmp"]) {
        let timing = r#"interval = "2s", timeout = "2s", fall = 1, max_age = "20s""#;
        let check = format!(r#"{{ type = "{kind}", {timing} }}"#);
        let mut daemon = start(&lab, ["", send], &web, &check)?;
        wait_for("the loss to show", WAIT_TIMEOUT, || {
            let status = daemon.status_json()?;
            for backend in status["pools"][0]["backends"].as_array().unwrap() {
                let loss = backend["loss"].as_f64().unwrap_or(0.0);
                ensure!((0.3..=0.5).contains(&loss), "{backend:#}");
            }
            Ok(())
        })?;
        daemon.ensure_always_up(&web)?;
        ensure!(daemon.metric("evpulse_resends_total")? >= 2.0);
        ensure!(daemon.cli(&["status"])?.contains("LOSS"));
        let explained = daemon.cli(&["explain", &web[0].to_string()])?;
        ensure!(explained.contains("% of recent probes were lost"));
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn backends_return_with_their_vtep_long_before_their_interval() -> Result<()> {
    let lab = Lab::simulated()?;
    let backends = [lab.add_backend(2, 11)?, lab.add_backend(2, 12)?];
    let (watched, slow) = (
        addresses(&[&backends[0]], 80),
        addresses(&[&backends[1]], 80),
    );
    // Only the first pool can notice anything within the test, and the second must follow it.
    let hourly = evpulse_lab::pool_config("slow", "blue", &slow) + "check.interval = '1h'\n";
    for send in SEND_MODES {
        let check = format!("{}\n{hourly}", evpulse_tests::QUICK);
        let mut daemon = start(&lab, ["", send], &watched, &check)?;
        add_firewall(lab.host(2).netns(), "inet", "input", "udp dport 4789 drop")?;
        daemon.wait_backends(&slow, "down", "timeout")?;
        lab.host(2).netns().nft("delete table inet firewall")?;
        daemon.wait_backends(&slow, "up", "ok")?;
        daemon.stop()?;
    }
    Ok(())
}
