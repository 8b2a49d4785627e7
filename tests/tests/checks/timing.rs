//! How long a result lasts, and how many probes a host may send in a second.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evpulse_lab::{Family, Lab, WAIT_TIMEOUT, holds_for, wait_until};
use evpulse_tests::{
    DaemonExt, Flags, FrozenThread, QUICK_MAX_AGE, Tunnelled, config_with, sleep_past, tap_uplink,
};

use crate::{lab_with_backend, quick, start_healthy};

#[test]
fn a_result_lasts_while_checks_renew_it_and_expires_when_they_stop() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let daemon = start_healthy(&lab, &quick(&web))?;
    sleep_past(Instant::now(), QUICK_MAX_AGE);
    daemon.ensure_always_up(&web)?;

    let stalled = FrozenThread::new(&daemon, "probe")?;
    sleep_past(Instant::now(), QUICK_MAX_AGE);
    for address in &web {
        let backend = daemon.backend(*address)?;
        let expired = backend.state == "unknown" && backend.reason == "stale";
        assert!(expired && !backend.selected, "{backend:?}");
    }
    drop(stalled);
    daemon.wait_backends(&web, "up", "ok")
}

#[test]
fn retries_stay_within_max_rate_until_a_reload_raises_it() -> Result<()> {
    const MAX_RATE: u16 = 20;
    const LIMITED_PERIOD: Duration = Duration::from_secs(3);
    /// The first probe needs no waiting, and one may have been queued before the clock started.
    const BURST: f64 = 2.0;
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    // The intervals fit the limit. The ports are closed, so retries ask for a hundred times more.
    let closed = (1000..1000 + MAX_RATE).map(|port| backend.address(Family::V4, port));
    let closed: Vec<_> = closed.collect();
    let check = r#"{ interval = "1s", retry = "10ms", fall = 255 }"#;
    let config = |max_rate: u16| {
        format!("[dataplane]\nmax_rate = {max_rate}\n") + &config_with("", &closed, check)
    };
    let daemon = lab.host(1).start_daemon(&config(MAX_RATE))?;
    daemon.wait_status("a check of every port", |status| {
        Ok(status.backends().all(|backend| backend.checks > 0))
    })?;

    // The clock starts before the capture and is read after it, so load only raises the allowance.
    let started = Instant::now();
    let allowed = || f64::from(MAX_RATE) * started.elapsed().as_secs_f64() + BURST;
    let (uplink, mut total) = (tap_uplink(&lab, 1)?, 0.0);
    let mut probes_sent = || {
        let frames = uplink.frames()?;
        let segments = frames.iter().filter_map(|frame| Tunnelled::parse(frame));
        total += segments.filter(|it| it.inner.flags == Flags::SYN).count() as f64;
        anyhow::Ok(total)
    };
    wait_until("probes to be sent under the limit", WAIT_TIMEOUT, || {
        Ok(probes_sent()? >= f64::from(MAX_RATE))
    })?;
    holds_for("max_rate holds", LIMITED_PERIOD, || {
        let (sent, allowed) = (probes_sent()?, allowed());
        ensure!(sent <= allowed, "{sent} probes were sent, of {allowed:.0}");
        Ok(true)
    })?;

    daemon.reload(&config(100 * MAX_RATE))?;
    wait_until("probes to exceed the old limit", WAIT_TIMEOUT, || {
        Ok(probes_sent()? > 2.0 * allowed())
    })
}
