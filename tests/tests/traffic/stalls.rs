//! The daemon's own troubles, which count against no backend. With `fall = 1`, a single failure
//! that was counted would show.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_lab::{Family, PATIENCE, holds_for, plan, wait_until};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_millis(500);

#[test]
fn a_frozen_or_starved_daemon_lets_results_expire_and_blames_nobody() -> Result<()> {
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let (timeout, max_age) = (TIMEOUT.as_millis(), MAX_AGE.as_secs());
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
    wait_until("a warning", PATIENCE, || warns(&daemon, "no progress"))?;
    drop(stuck);
    recovers()?;

    // As under a tight CPU quota: moments of running, between pauses on either side of the timeout.
    for percent in [60, 90, 100, 105, 120, 200] {
        daemon.freeze()?;
        sleep(TIMEOUT * percent / 100);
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
fn a_reply_that_is_lost_to_a_full_ring_is_not_held_against_its_backend() -> Result<()> {
    /// Twice what a ring holds.
    const FLOOD: usize = 8192;
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let address = backend.address(Family::V4, SERVICE);
    // The filter's rate limit follows the config. These have no route, so they raise it above the
    // flood and send nothing.
    let absent = |port| SocketAddr::new(plan::backend_ip(Family::V4, 99), port);
    let absent: Vec<_> = (1..=128).map(absent).collect();
    let detour = Detour::new(&backend)?;
    let check = r#"interval = "4s", timeout = "4s", fall = 1, max_age = "1m""#;
    let daemon = rig.start(
        &(checked("web", &[address], check) + &checked("absent", &absent, r#"interval = "10ms""#)),
    )?;
    let old = detour.next()?;
    detour.deliver([&old])?;
    daemon.wait_backend(address, "up", "ok")?;

    // Copies of the old reply fill the ring while nobody reads it, and the new one finds no room.
    let new = detour.next()?;
    freeze(&daemon)?;
    detour.deliver(std::iter::repeat_n(&old, FLOOD).chain([&new]))?;
    daemon.resume()?;
    wait_until("the probe to be excused", PATIENCE, || {
        Ok(counter(&daemon, "/local_faults")? > 0)
    })?;
    let after = daemon.wait_status("the check to be repeated", |status| {
        detour.release()?;
        Ok(status.backend(address)?.checks > 1)
    })?;

    let after = after.backend(address)?;
    assert!(after.state == "up" && after.transitions == 1, "{after:?}");
    let read = counter(&daemon, "/rejected/late")?;
    assert!((1..FLOOD as u64).contains(&read), "{read} copies were read");
    assert_eq!(counter(&daemon, "/rejected/rate-limit")?, 0);
    replies_came_by_xdp(&daemon)
}
