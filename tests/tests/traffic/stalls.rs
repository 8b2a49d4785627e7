//! Faults of the daemon itself count against no backend. With `fall = 1`, a single failure
//! that was counted would show.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_lab::{
    Family, Status, WAIT_TIMEOUT, holds_for, plan, pool_config, tenant_config, wait_until,
};

use crate::support::*;

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

#[test]
fn a_frozen_or_starved_daemon_lets_results_expire_and_blames_nobody() -> Result<()> {
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let (timeout, max_age) = (PROBE_TIMEOUT.as_millis(), MAX_AGE.as_secs());
    let check = format!(
        r#"interval = "{timeout}ms", timeout = "{timeout}ms", fall = 1, max_age = "{max_age}s""#
    );
    // So many that some probe is in flight whenever the daemon is stopped.
    let many = more_listeners(&backend, 32)?;
    let daemon =
        rig.start(&(pool("web", 1, &[&backend], &check) + &checked("many", &many, &check)))?;
    let recovers = || {
        wait_checks(&daemon, &many, 2)?;
        daemon.wait_all_up()?;
        rig.vip(1).wait_serves(&[&backend])?;
        none_went_down(&daemon)
    };
    recovers()?;

    sleep_past(freeze(&daemon)?, MAX_AGE);
    rig.vip(1).serves(&[])?;
    daemon.resume()?;
    recovers()?;

    let stuck = FrozenThread::new(&daemon, "probe")?;
    sleep_past(Instant::now(), MAX_AGE);
    rig.vip(1).serves(&[])?;
    let status = daemon.status()?;
    let expired = status
        .backends()
        .all(|it| it.reason == "stale" && !it.selected);
    assert!(expired, "{status:#?}");
    wait_until("a warning", WAIT_TIMEOUT, || warns(&daemon, "no progress"))?;
    drop(stuck);
    recovers()?;

    // As under a tight CPU quota: moments of running, between pauses on either side of the timeout.
    for percent in [60, 90, 100, 105, 120, 200] {
        daemon.freeze()?;
        sleep(PROBE_TIMEOUT * percent / 100);
        daemon.resume()?;
        sleep(Duration::from_millis(5));
    }
    recovers()?;
    // The log sums up a burst of changes up to five seconds later.
    holds_for("nobody was blamed", Duration::from_secs(6), || {
        none_went_down(&daemon).map(|()| true)
    })?;
    replies_came_by_xdp(&daemon)
}

#[test]
fn one_tenant_cannot_fill_a_ring_and_a_reply_lost_to_two_is_a_local_fault() -> Result<()> {
    /// The number of frames that a receive ring holds.
    const RING_FRAMES: usize = 4096;
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let address = backend.address(Family::V4, SERVICE);
    let replies = HeldReplies::new(&backend)?;
    let check = r#"interval = "4s", timeout = "4s", fall = 1, max_age = "1m""#;
    let mut config = checked("web", &[address], check);
    let mut others = Vec::new();
    for (name, vni) in [("red", 10200), ("green", 10300)] {
        rig.lab.add_tenant(vni)?;
        others.push(HeldReplies::new(
            &rig.lab.backend(2, 11).tenant(vni).start()?,
        )?);
        // The filter's rate limit follows the config. These have no route, so they raise it above
        // the flood and send nothing.
        let absent = |port| SocketAddr::new(plan::backend_ip(Family::V4, 99), port);
        let absent: Vec<_> = (1..=128).map(absent).collect();
        config += &tenant_config(name, vni);
        config += &pool_config(&format!("{name}-absent"), name, &absent);
        config += "check.interval = \"10ms\"\n";
        config += &pool_config(name, name, &[address]);
        config += "check = { interval = \"1h\", timeout = \"30s\" }\n";
    }
    let daemon = rig.start(&config)?;
    let web = |status: &Status| anyhow::Ok(status.pool("web")?.backends[0].clone());
    let checked_times = |times| daemon.wait_status("a check", |it| Ok(web(it)?.checks == times));
    let answer = |replies: &HeldReplies| {
        let reply = replies.next()?;
        replies.deliver([&reply]).map(|()| reply)
    };
    let floods = others.iter().map(|other| Ok((other, answer(other)?)));
    let floods = floods.collect::<Result<Vec<_>>>()?;
    let mut last = answer(&replies)?;
    checked_times(1)?;

    // Copies of other tenants' old replies arrive while nobody reads the ring, and then a new one.
    let mut flood = |tenants: usize| {
        last = replies.next_after(&last)?;
        freeze(&daemon)?;
        for (other, old) in &floods[..tenants] {
            other.deliver(std::iter::repeat_n(old, 2 * RING_FRAMES))?;
        }
        replies.deliver([&last])?;
        daemon.resume()
    };
    flood(1)?;
    assert_eq!(web(&checked_times(2)?)?.state, "up");
    assert!(counter(&daemon, "/rejected/rate-limit")? >= RING_FRAMES as u64);

    let faults = counter(&daemon, "/local_faults")?;
    flood(2)?;
    wait_until("a local fault", WAIT_TIMEOUT, || {
        Ok(counter(&daemon, "/local_faults")? > faults)
    })?;
    let after = web(&daemon.wait_status("the check to be repeated", |status| {
        replies.release()?;
        Ok(web(status)?.checks > 2)
    })?)?;
    assert!(after.state == "up" && after.transitions == 1, "{after:?}");
    assert_eq!(counter(&daemon, "/timeouts")?, 0);
    replies_came_by_xdp(&daemon)
}
