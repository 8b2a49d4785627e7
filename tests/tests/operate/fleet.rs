//! The fleet's routes and fields. Each answer is held to the OpenAPI document.

use anyhow::{Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{Lab, WAIT_TIMEOUT, pool_config, wait_for};

use crate::{address, api};

#[test]
fn the_api_shows_and_changes_a_fleet() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut etcd = Etcd::start(&lab)?;
    lab.add_backend(2, 12)?;
    let config = observer_config(1) + &etcd.config() + "[output.nftables]\n";
    let daemon = &lab.host(1).start_daemon(&config)?;
    let pool = |name: &str| pool_config(name, "blue", &[address(12, 80)]);
    let apply = |body: &str, code| api::call(daemon, "POST /v1/fleet/apply", body, code);
    let applied = wait_for("the host to join", WAIT_TIMEOUT, || {
        apply(&pool("a/b"), 200)
    })?;

    assert_eq!(applied["pending"][0], "nftables");
    assert!(apply(&pool("a/b"), 200)?["pending"].is_null());

    wait_for("a verdict", WAIT_TIMEOUT, || {
        let status = api::call(daemon, "GET /v1/status", "", 200)?;
        let verdict = &status["pools"][0]["backends"][0]["fleet"];
        ensure!(verdict["reason"] == "ok", "{status:#}");
        Ok(())
    })?;
    let fleet = api::call(daemon, "GET /v1/fleet", "", 200)?;
    assert_eq!(fleet["hosts"][0]["backends"], 1);
    let explained = api::call(daemon, "GET /v1/explain?backend=198.18.0.12", "", 200)?;
    assert!(explained.to_string().contains("hv1 says up/ok"));
    assert_eq!(
        api::call(daemon, "GET /v1/pools", "", 200)?[0]["origin"],
        "fleet"
    );

    let many = |count| {
        (0..count)
            .map(|it| pool(&format!("p{it}")))
            .collect::<String>()
    };
    apply(&many(101), 413)?;
    apply(&many(100), 200)?;
    apply("[[pool]]", 422)?;
    let generation = &applied["changes"][0]["generation"];
    let delete = format!("DELETE /v1/fleet/pools/a%2Fb?generation={generation}");
    api::call(daemon, &delete, "", 200)?;
    api::call(daemon, &delete, "", 404)?;
    etcd.wipe()?;
    apply(&pool("late"), 503).map(drop)
}
