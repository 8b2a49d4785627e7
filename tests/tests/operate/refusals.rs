//! A pool that refuses connections, in the metrics, the log, the status and `explain`.

use anyhow::{Result, ensure};
use evpulse_lab::{Lab, WAIT_TIMEOUT, config, pool_config, wait_for};

use crate::api::call;
use crate::metrics::{scrape, value};
use crate::{QUICK_CHECK, UNCHECKED, address, expect};

#[test]
fn a_pool_that_refuses_shows_at_every_detail_whatever_the_cause() -> Result<()> {
    let lab = Lab::simulated()?;
    let _backend = lab.add_backend(2, 11)?;
    let (open, closed, unchecked) = (address(11, 80), address(11, 81), address(12, 80));
    let pool = |name, backends, keys: &str| pool_config(name, "blue", backends) + keys;
    let text = [
        config("fine", &[open]) + QUICK_CHECK,
        pool("falls-back", &[closed], "when_empty = 'all'\n") + QUICK_CHECK,
        pool("down", &[closed], QUICK_CHECK),
        pool("too-few", &[open, closed], "min_healthy = 2\n") + QUICK_CHECK,
        pool("drained", &[unchecked], UNCHECKED),
        pool("no-backend", &[open], "frontends = '[2001:db8::1]:80'\n") + QUICK_CHECK,
        format!(
            "[[pool]]\nname = 'disabled'\ntenant = 'blue'\n\
             backends = [{{ address = '{open}', enabled = false }}]\n"
        ),
    ];
    let daemon = &lab.host(1).start_daemon(&text.concat())?;
    daemon.cli(&["drain", &unchecked.to_string()])?;

    // Each of these pools is named for its cause.
    let causes = ["down", "too-few", "drained", "no-backend", "disabled"];
    for detail in ["host", "pool", "backend"] {
        wait_for("each cause to count one pool", WAIT_TIMEOUT, || {
            let metrics = scrape(daemon, &format!("?detail={detail}"))?;
            for cause in causes.into_iter().chain(["pending", "stale"]) {
                let count = value(&metrics, &format!("pools_refusing{{cause=\"{cause}\"}}"))?;
                ensure!(
                    count == f64::from(causes.contains(&cause)),
                    "{cause}: {count}"
                );
            }
            Ok(())
        })?;
    }
    let metrics = scrape(daemon, "?detail=pool")?;
    for pool in causes.into_iter().chain(["fine", "falls-back"]) {
        let series = format!("pool_refusing{{tenant=\"blue\",pool=\"{pool}\"}}");
        assert_eq!(value(&metrics, &series)?, f64::from(causes.contains(&pool)));
    }

    let too_few =
        "1 of 2 backends is up and min_healthy asks for 2, so new connections are refused";
    let falls_back = "0 of 1 backend is up, so when_empty sends new connections to 1 backend";
    expect(daemon, &["status"], 0, &[too_few, falls_back])?;
    call(daemon, "GET /v1/status", "", 200)?;
    let backend = ["explain", &open.to_string(), "--pool", "too-few"];
    expect(daemon, &backend, 0, &[too_few])?;

    daemon.wait_log("pool down is down: 0 of 1 backend is up, so new connections are refused")?;
    daemon.wait_log("pool drained is down: every backend is drained, so new connections are")?;
    daemon.cli(&["undrain", &unchecked.to_string()])?;
    daemon.wait_log("pool drained takes new connections again")?;
    let log = daemon.log();
    assert!(!log.contains("pool fine") && !log.contains("pool falls-back"));
    Ok(())
}

#[test]
fn explain_follows_a_frontend_that_is_not_announced_and_is_a_backend_too() -> Result<()> {
    let lab = Lab::simulated()?;
    let (primary, standby, shared) = (address(11, 80), address(12, 80), address(13, 80));
    let db = format!(
        "[[pool]]\nname = 'db'\ntenant = 'blue'\nfrontends = '{shared}'\nbalance = 'source-ip'\n\
         backends = ['{primary}', {{ address = '{standby}', backup = true }}]\n{UNCHECKED}"
    );
    let daemon = &lab
        .host(1)
        .start_daemon(&(config("outer", &[shared]) + UNCHECKED + &db))?;
    let [primary, standby, bare] = [primary, standby, shared].map(|it| it.ip().to_string());
    let said = [
        "frontend 198.18.0.13:80 of pool db in blue: served by 1 backend",
        "has 1 backend and 1 backup for it",
        "1 of 2 serves, and no backup is needed; min_healthy asks for 1; balance is source-ip",
        "add [output.nftables] or [output.haproxy]",
        "something else must route it to this host",
        "The first broken link is outputs.",
        "198.18.0.13:80 in pool outer of blue",
    ];
    expect(daemon, &["explain", &bare], 0, &said)?;
    expect(
        daemon,
        &["explain", "198.18.0.13:81"],
        1,
        &["no pool lists"],
    )?;
    let idle = ["an idle backup", "No link is broken."];
    expect(daemon, &["explain", &standby], 0, &idle)?;
    expect(daemon, &["status"], 0, &["idle (backup)", "not by evpulse"])?;

    daemon.cli(&["drain", &primary])?;
    expect(daemon, &["explain", &bare], 0, &["including 1 backup"])?;
    expect(daemon, &["status"], 0, &["yes (backup)"])?;
    assert_eq!(value(&scrape(daemon, "")?, "pools_on_backups")?, 1.0);

    daemon.cli(&["drain", &standby])?;
    let answer = call(
        daemon,
        "GET /v1/explain?backend=198.18.0.13&pool=db",
        "",
        200,
    )?;
    let frontend = &answer["frontends"][0];
    assert!(frontend["serving"] == 0 && frontend["broken"] == "selection");
    assert_eq!(answer["backends"], serde_json::json!([]));
    Ok(())
}
