//! Restarts, planned and not, and what one daemon's results are worth to the next.

use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_lab::{Daemon, Family};

use crate::support::*;

const RETAIN: &[&str] = &["--retain"];

#[test]
fn twenty_restarts_fail_no_request_and_select_no_dead_backend() -> Result<()> {
    let (rig, [first, second, dead]) = Rig::new([(2, 11), (3, 12), (4, 13)])?;
    let (vip, live) = (rig.vip(1), [&first, &second]);
    stop(&dead, SERVICE)?;
    let config = balancer(&pool("web", 1, &[&first, &second, &dead], LASTING));
    let mut daemon = Daemon::new(rig.host().netns(), &config)?;
    daemon.start(RETAIN)?;
    vip.wait_serves(&live)?;
    let open = |family| -> Result<_> {
        let mut connection = rig.client.open(frontend(family, 1))?;
        Ok((connection.request()?, connection))
    };
    let mut established = [open(Family::V4)?, open(Family::V6)?];

    let requests = under_requests(&[vip], &live, |traffic| {
        for round in 0..20 {
            match round % 2 {
                0 => daemon.kill()?,
                _ => daemon.stop()?,
            }
            traffic.flow()?;
            daemon.start(RETAIN)?;
            daemon.wait_status("the live backends to be up", |status| {
                for address in addresses(&[&dead], SERVICE) {
                    assert!(!status.backend(address)?.selected, "{status:#?}");
                }
                Ok(status.backends().filter(|it| it.state == "up").count() == 4)
            })?;
            replies_came_by_xdp(&daemon)?;
            for (name, connection) in &mut established {
                assert_eq!(connection.request()?, *name);
            }
        }
        Ok(())
    })?;
    println!("{requests} requests over 20 restarts, none failed");

    wait_health(&daemon, &[&dead], "down/refused")?;
    listen(&dead, SERVICE)?;
    vip.wait_serves(&[&first, &second, &dead])
}

#[test]
fn retain_extends_results_once_and_a_crash_extends_nothing() -> Result<()> {
    const GRACE: Duration = Duration::from_secs(15);
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let vip = rig.vip(1);
    // While the health port is filtered, no new daemon comes to a verdict.
    let config = |max_age| {
        let check = expiring(max_age) + ", fall = 255";
        format!("restart_grace = \"{}s\"\n", GRACE.as_secs())
            + &balancer(&pool("web", 1, &[&backend], &check))
    };
    let mut daemon = Daemon::new(rig.host().netns(), &config(MAX_AGE))?;
    daemon.start(RETAIN)?;
    vip.wait_serves(&[&backend])?;
    replies_came_by_xdp(&daemon)?;

    // Neither the crash adds any time, nor the start after it.
    daemon.kill()?;
    let crashed = Instant::now();
    backend.filter(HEALTH)?;
    sleep_past(crashed, MAX_AGE / 3);
    daemon.start(RETAIN)?;
    sleep_past(crashed, MAX_AGE);
    vip.serves(&[])?;
    backend.unfilter(HEALTH)?;
    vip.wait_serves(&[&backend])?;

    daemon.stop()?;
    let stopped = Instant::now();
    backend.filter(HEALTH)?;
    sleep_past(stopped, MAX_AGE);
    vip.serves(&[&backend])?;

    // The next daemon serves the saved selection, and cannot extend its lease again.
    daemon.start(RETAIN)?;
    let waiting = daemon.backend(backend.address(Family::V4, SERVICE))?;
    assert!(
        waiting.selected && waiting.state == "unknown",
        "{waiting:?}"
    );
    daemon.stop()?;
    vip.serves(&[&backend])?;
    sleep_past(stopped, MAX_AGE + GRACE);
    vip.serves(&[])?;

    // The grace reaches the kernel even when it is a small part of the lease.
    backend.unfilter(HEALTH)?;
    daemon.write_config(&config(Duration::from_secs(3600)))?;
    daemon.start(RETAIN)?;
    vip.wait_serves(&[&backend])?;
    daemon.stop()?;
    let leases = (rig.host().netns()).nft("list set inet evpulse tcp4_leases")?;
    assert!(leases.contains("timeout 1h"), "{leases}");
    Ok(())
}

#[test]
fn an_old_result_is_not_applied_to_an_edited_port() -> Result<()> {
    let (rig, [steady, edited]) = Rig::new([(2, 11), (3, 12)])?;
    // The new port is closed, and with this `fall` no verdict hides a result that was carried over.
    let config = |port| {
        let backends = [addresses(&[&steady], SERVICE), addresses(&[&edited], port)].concat();
        balancer(&(checked("web", &backends, &format!("{LASTING}, fall = 255")) + &frontends(1)))
    };
    let mut daemon = Daemon::new(rig.host().netns(), &config(SERVICE))?;
    daemon.start(RETAIN)?;
    let (vip, closed) = (rig.vip(1), SERVICE + 10);

    for end in [Daemon::stop, Daemon::kill] {
        reload(&daemon, &config(SERVICE))?;
        vip.wait_serves(&[&steady, &edited])?;
        under_requests(&[vip], &[&steady, &edited], |_| {
            end(&mut daemon)?;
            daemon.write_config(&config(closed))?;
            daemon.start(RETAIN)?;
            let moved = addresses(&[&edited], closed);
            let status = wait_checks(&daemon, &moved, 3)?;
            for address in moved {
                let backend = status.backend(address)?;
                let untried = backend.reason == "pending" && backend.transitions == 0;
                assert!(untried && !backend.selected, "{backend:?}");
            }
            Ok(())
        })?;
        vip.wait_serves(&[&steady])?;
    }
    replies_came_by_xdp(&daemon)
}
