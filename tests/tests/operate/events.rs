//! The event stream, and the log beside it.

use anyhow::{Result, ensure};
use evpulse_lab::{Family, Lab, WAIT_TIMEOUT, config, pool_config, wait_until};
use serde_json::Value;

use crate::api::{self, Answer, call};
use crate::{QUICK_CHECK, UNCHECKED, address};

/// A reader that checks the numbering of all it reads.
struct Follower(Answer, u64);

impl Follower {
    fn until(&mut self, kind: &str, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        let started = std::time::Instant::now();
        loop {
            let event = self.0.json()?;
            self.1 += u64::from(event["type"] != "heartbeat");
            assert_eq!(event["sequence"], self.1, "{event}");
            if event["type"] == kind && wanted(&event) {
                return Ok(event);
            }
            ensure!(
                started.elapsed() < WAIT_TIMEOUT,
                "no such {kind} event came"
            );
        }
    }
}

#[test]
fn a_snapshot_is_followed_by_numbered_changes_and_heartbeats() -> Result<()> {
    let lab = Lab::simulated_builder().vtep_family(Family::V4).build()?;
    let (backend, web) = (lab.add_backend(2, 11)?, address(11, 80));
    let mut daemon = lab.host(1).start_daemon("version = 1")?;
    let mut events = api::open(&daemon, "GET /v1/events", "")?;
    assert_eq!(events.json()?["status"]["generation"], 1);
    let mut events = Follower(events, 0);
    let netns = lab.host(1).netns();
    let mut command = netns.spawn("events", &mut daemon.command(&["events"]))?;
    wait_until("a snapshot", WAIT_TIMEOUT, || {
        Ok(command.log().contains("snapshot: 0 pools"))
    })?;

    call(
        &daemon,
        "POST /v1/apply",
        &(config("web", &[web]) + QUICK_CHECK),
        200,
    )?;
    events.until("config", |it| it["generation"] == 2)?;
    events.until("pool-defined", |it| it["pool"]["name"] == "web")?;
    events.until("tenant", |it| it["tenant"]["source"] == "advertised")?;
    events.until("backend", |it| it["backend"]["selected"] == true)?;
    backend.stop(web)?;
    let down = events.until("backend", |it| it["backend"]["reason"] == "refused")?;
    assert!(down["was"] == "ok" && down["backend"]["selected"] == false);
    events.until("pool", |it| it["status"] == "error")?;
    events.until("heartbeat", |it| it["healthy"] == true)?;

    let second = api::open(&daemon, "GET /v1/events", "")?.json()?;
    assert_eq!(second["sequence"], events.1);
    call(&daemon, "POST /v1/drain?backend=198.18.0.11", "", 200)?;
    events.until("backend", |it| it["backend"]["drained"] == true)?;
    call(&daemon, "DELETE /v1/pools/web", "", 200)?;
    events.until("pool-removed", |it| it["name"] == "web")?;
    call(&daemon, "DELETE /v1/tenants/blue", "", 200)?;
    events.until("tenant-removed", |it| it["name"] == "blue")?;

    daemon.stop()?;
    assert_eq!(command.wait()?.code(), Some(1));
    let line = "pool web: 198.18.0.11:80 at 192.0.2.2 is down/refused, not selected (was up/ok)";
    assert!(command.log().contains(line), "{}", command.log());
    Ok(())
}

#[test]
fn a_reader_that_stalls_delays_nobody_and_is_told_that_it_lagged() -> Result<()> {
    let lab = Lab::simulated()?;
    let many: Vec<_> = (1..=4000).map(|port| address(11, port)).collect();
    let daemon = lab
        .host(1)
        .start_daemon(&(config("web", &many) + UNCHECKED))?;
    let mut stalled = api::open(&daemon, "GET /v1/events", "")?;
    for verb in ["drain", "undrain"].repeat(6) {
        daemon.cli(&[verb, "198.18.0.11"])?;
    }
    let is_change = |line: &str| !line.contains("snapshot") && !line.contains("heartbeat");
    let mut read = 0;
    let lagged = loop {
        let line = stalled.line()?;
        if line.contains("\"lagged\"") {
            break serde_json::from_str::<Value>(&line)?;
        }
        read += u64::from(is_change(&line));
        assert!(read < 48_000, "the daemon kept every event");
    };
    crate::openapi::check("GET /v1/events", 200, &stalled.media_type, &lagged)?;
    assert_eq!(lagged["sequence"], read);
    let snapshot = stalled.json()?;
    let total = read + lagged["missed"].as_u64().unwrap();
    assert!(snapshot["sequence"] == total && total > 48_000);

    call(
        &daemon,
        "POST /v1/apply",
        &pool_config("db", "blue", &[]),
        200,
    )?;
    Follower(stalled, total).until("pool-defined", |_| true)?;
    Ok(())
}

#[test]
fn the_log_stays_short_when_ten_thousand_backends_fail_at_once() -> Result<()> {
    let lab = Lab::simulated()?;
    let _backend = lab.add_backend(2, 11)?;
    let closed: Vec<_> = (1000..11_000).map(|port| address(11, port)).collect();
    let check = "check = { interval = \"1m\", timeout = \"10s\", fall = 1 }";
    let daemon = lab
        .host(1)
        .start_daemon(&(config("web", &closed) + check))?;
    // Every failure is accounted for, by a line of its own or in a total.
    wait_until("the log to count all failures", WAIT_TIMEOUT, || {
        let log = daemon.log();
        let totals = log.split(" total=").skip(1);
        let totals = totals.filter_map(|rest| rest.split(' ').next()?.parse::<usize>().ok());
        Ok(totals.sum::<usize>() + log.matches("backend is down").count() >= closed.len())
    })?;
    let log = daemon.log();
    // A slow machine spreads them over several windows of 51 lines each.
    assert!(log.lines().count() < 300, "{log}");
    Ok(())
}
