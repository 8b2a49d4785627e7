//! Writing tenants, pools and drains through the API, and what becomes of them.

use std::fs;

use anyhow::Result;
use evpulse_lab::{Daemon, Lab, VNI, config, pool_config, tenant_config};
use serde_json::{Value, json};

use crate::api::{call, get, refused};
use crate::{UNCHECKED, address, expect};

pub fn pool(name: &str, ports: impl IntoIterator<Item = u16>) -> String {
    let backends = ports.into_iter().map(|port| address(11, port));
    let backends: Vec<_> = backends.collect();
    json!({"name": name, "tenant": "blue", "backends": backends, "check": {"type": "none"}})
        .to_string()
}

pub fn pool_names(daemon: &Daemon) -> Result<Vec<String>> {
    let pools = daemon.status()?.pools.into_iter();
    Ok(pools.map(|pool| pool.name).collect())
}

pub fn file_with_web() -> String {
    config("web", &[address(11, 80)]) + UNCHECKED
}

#[test]
fn a_controller_builds_a_service_that_survives_kill_and_takes_it_down() -> Result<()> {
    let lab = Lab::simulated()?;
    let _backend = lab.add_backend(2, 11)?;
    let mut daemon = lab.host(1).start_daemon("version = 1")?;
    let file = lab.dir().join("objects.toml");
    let (name, web) = ("a/b c+é?", address(11, 80));
    fs::write(&file, config(name, &[web]))?;
    let apply = ["apply", file.to_str().unwrap()];
    expect(&daemon, &apply, 0, &["tenant blue: created (generation 1)"])?;
    daemon.wait_backend(web, "up", "ok")?;
    expect(&daemon, &apply, 0, &["é?: unchanged (generation 1)"])?;

    expect(&daemon, &["drain", " 198.18.0.11 "], 0, &[": drained"])?;
    daemon.kill()?;
    daemon.start(&[])?;
    assert!(!daemon.wait_backend(web, "up", "ok")?.selected);
    let status = get(&daemon, "/v1/status")?;
    assert_eq!(status["pools"][0]["backends"][0]["drained"], true);
    expect(&daemon, &["status"], 0, &["drained"])?;
    call(&daemon, &format!("POST /v1/undrain?backend={web}"), "", 200)?;
    assert!(daemon.backend(web)?.selected);

    expect(
        &daemon,
        &["delete", "tenant", "blue"],
        1,
        &["still has pools"],
    )?;
    let stale = ["delete", "pool", name, "--generation", "9"];
    expect(&daemon, &stale, 1, &["has generation 1, not 9"])?;
    expect(&daemon, &["delete", "pool", name], 0, &["deleted"])?;
    call(&daemon, "DELETE /v1/tenants/blue?generation=1", "", 200)?;
    daemon.kill()?;
    daemon.start(&[])?;
    assert_eq!(get(&daemon, "/v1/tenants")?, json!([]));
    Ok(())
}

#[test]
fn writes_compare_generations_and_refused_ones_change_nothing() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &lab.host(1).start_daemon(&file_with_web())?;
    let put = |query: &str, body: &str| -> Result<Value> {
        let outcome = call(daemon, &format!("PUT /v1/pools/db{query}"), body, 200)?;
        Ok(outcome["changes"][0]["generation"].clone())
    };
    let first = put("?generation=0", &pool("db", [1]))?;
    let racers = std::thread::scope(|scope| {
        let query = format!("?generation={first}");
        let race = |port| {
            let query = query.clone();
            scope.spawn(move || put(&query, &pool("db", [port])).is_ok())
        };
        [2, 3, 4, 5].map(race).map(|racer| racer.join().unwrap())
    });
    assert_eq!(racers.iter().filter(|won| **won).count(), 1);

    // What is read can be written back, and is then no change.
    let object = get(daemon, "/v1/pools/db")?;
    assert_eq!(put("", &object["spec"].to_string())?, object["generation"]);
    assert_eq!(get(daemon, "/v1/tenants/blue")?["spec"]["vni"], VNI);
    assert_eq!(get(daemon, "/v1/pools")?[0]["origin"], "file");

    let before = daemon.status()?.generation;
    let half_good = pool_config("good", "blue", &[]) + &pool_config("bad", "bleu", &[]);
    let twice = pool_config("db", "blue", &[]).repeat(2);
    let same_vni = tenant_config("green", VNI).replace("[[tenant]]", "");
    for (request, body, code, cause) in [
        (
            "PUT /v1/pools/db?generation=0",
            pool("db", [9]),
            409,
            "not 0",
        ),
        (
            "PUT /v1/pools/x?generation=1",
            pool("x", [9]),
            409,
            "not exist",
        ),
        ("PUT /v1/pools/x", pool("y", [9]), 400, "the path names"),
        ("PUT /v1/pools/web", pool("web", [9]), 403, "config file"),
        ("PUT /v1/pools/db", pool("db", [9, 9]), 422, "listed twice"),
        ("PUT /v1/pools/db", pool("d\x1bb", [9]), 422, "control"),
        ("PUT /v1/pools/db", "{".into(), 422, "invalid JSON"),
        ("PUT /v1/pools/db", " ".repeat((8 << 20) + 1), 413, "8 MiB"),
        ("PUT /v1/tenants/green", same_vni, 422, "already belongs"),
        ("POST /v1/apply", half_good, 422, "did you mean"),
        ("POST /v1/apply", twice, 422, "used twice"),
        ("POST /v1/apply", file_with_web(), 403, "config file"),
        ("POST /v1/apply", "[dataplane]".into(), 422, "unknown key"),
    ] {
        refused(daemon, request, &body, code, cause)?;
    }
    for (request, code, cause) in [
        ("POST /v1/apply", 400, "no tenant and no pool"),
        ("DELETE /v1/pools/web", 403, "config file"),
        ("DELETE /v1/pools/none", 404, "no pool"),
        ("GET /v1/tenants/none", 404, "no tenant"),
        ("POST /v1/drain?backend=198.18.0.99", 404, "no pool lists"),
        ("POST /v1/drain?backend=web", 400, "host names"),
    ] {
        refused(daemon, request, "", code, cause)?;
    }
    assert_eq!(daemon.status()?.generation, before);
    assert_eq!(pool_names(daemon)?, ["web", "db"]);

    call(daemon, "DELETE /v1/pools/db", "", 200)?;
    assert!(put("", &pool("db", [1]))?.as_u64() > object["generation"].as_u64());

    let green = tenant_config("green", 7) + &pool_config("other", "green", &[address(11, 80)]);
    call(daemon, "POST /v1/apply", &green, 200)?;
    let drain = "POST /v1/drain?backend=198.18.0.11:80";
    refused(daemon, drain, "", 409, "name the tenant or the pool")?;
    let drained = call(daemon, &format!("{drain}&tenant=green"), "", 200)?;
    assert_eq!(drained["changes"][0]["name"], "other");
    assert!(daemon.backend(address(11, 80))?.selected);
    Ok(())
}

#[test]
fn reload_reports_its_outcome_and_keeps_what_was_stored() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    // A write must not pick up an edit that nobody has asked to load.
    daemon.write_config(&(file_with_web() + &pool_config("db", "blue", &[])))?;
    call(daemon, "PUT /v1/pools/db", &pool("db", [1]), 200)?;
    let clash = ["clashes with what was put", "pool \"db\"", "objects.json"];
    expect(daemon, &["reload"], 2, &clash)?;
    daemon.write_config("version = 1")?;
    refused(daemon, "POST /v1/reload", "", 422, "there is no tenant")?;
    daemon.write_config("\nverson = 1")?;
    expect(
        daemon,
        &["reload", "--json"],
        2,
        &["\"line\": 2", ".toml:2:1"],
    )?;
    expect(daemon, &["status"], 0, &["the last reload was refused"])?;
    assert_eq!(pool_names(daemon)?, ["web", "db"]);

    // A drain outlasts a reload, but not its backend.
    expect(daemon, &["drain", "198.18.0.11:80"], 0, &[])?;
    daemon.write_config(&(file_with_web() + &pool_config("new", "blue", &[])))?;
    let said = expect(daemon, &["reload"], 0, &["pool new: created"])?;
    assert!(!said.contains("web") && !said.contains("db"), "{said}");
    assert!(!daemon.backend(address(11, 80))?.selected);
    assert_eq!(get(daemon, "/v1/status")?["warnings"], json!([]));
    daemon.write_config(&config("web", &[]))?;
    expect(daemon, &["reload"], 0, &["web: updated", "new: deleted"])?;
    daemon.write_config(&file_with_web())?;
    daemon.kill()?;
    daemon.start(&[])?;
    assert!(daemon.backend(address(11, 80))?.selected);
    assert_eq!(pool_names(daemon)?, ["web", "db"]);
    Ok(())
}

#[test]
fn pages_of_the_status_add_up_to_the_whole() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &lab.host(1).start_daemon(&file_with_web())?;
    for (name, ports) in [("a", 1..6), ("empty", 1..1), ("b", 1..4)] {
        let request = format!("PUT /v1/pools/{name}");
        call(daemon, &request, &pool(name, ports), 200)?;
    }
    let listed = |status: &Value| -> Vec<String> {
        let pools = status["pools"].as_array().unwrap().iter();
        let backends = pools.flat_map(|pool| {
            let backends = pool["backends"].as_array().unwrap().iter();
            backends.map(|it| format!("{} {}", pool["name"], it["address"]))
        });
        backends.collect()
    };
    let whole = listed(&get(daemon, "/v1/status")?);
    assert_eq!(whole.len(), 9);
    for limit in 1..=10 {
        let (mut seen, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(from) = cursor {
            let page = get(daemon, &format!("/v1/status?limit={limit}{from}"))?;
            cursor = page["next"].as_str().map(|next| format!("&cursor={next}"));
            assert_eq!(listed(&page).len(), limit.min(9 - seen.len()));
            seen.extend(listed(&page));
        }
        assert_eq!(seen, whole);
    }
    for (query, count) in [
        ("pool=a", 5),
        ("tenant=blue&backend=198.18.0.11:2", 2),
        ("state=unknown&pool=b", 3),
        ("state=up", 0),
    ] {
        let status = get(daemon, &format!("/v1/status?{query}"))?;
        assert_eq!(listed(&status).len(), count, "{query}");
    }
    refused(
        daemon,
        "GET /v1/status?cursor=1:gone",
        "",
        409,
        "first page",
    )?;
    refused(daemon, "GET /v1/status?cursor=x", "", 400, "a cursor is")?;
    refused(daemon, "GET /v1/status?tenant=red", "", 404, "no tenant")
}

#[test]
fn a_clash_with_stored_objects_is_found_with_no_daemon() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &mut lab.host(1).start_daemon(&file_with_web())?;
    call(daemon, "PUT /v1/pools/db", &pool("db", [1]), 200)?;
    daemon.stop()?;
    let file = daemon.config_path();
    let file = file.to_str().unwrap();
    let check = ["validate", "--config", file, "--stored"];
    expect(daemon, &check, 0, &["2 pools"])?;

    daemon.write_config(&(file_with_web() + &pool_config("db", "blue", &[])))?;
    let stored = daemon.state_dir().join("objects.json");
    let said = ["pool \"db\"", &format!("moving {} away", stored.display())];
    expect(daemon, &check[..3], 0, &["is valid"])?;
    expect(daemon, &check, 2, &said)?;
    expect(daemon, &["doctor", "--config", file], 1, &said)?;
    expect(daemon, &["run", "--config", file], 2, &said)?;
    fs::rename(&stored, stored.with_extension("old"))?;
    daemon.start(&[])
}

#[test]
fn a_write_reports_wrong_values_and_clashes_at_once() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = &lab.host(1).start_daemon(&file_with_web())?;
    let bad = json!({"name": "db", "tenant": "red", "backends": [], "when_empty": "perhaps"});
    let several = json!({ "pool": [bad] });
    for (request, body) in [("PUT /v1/pools/db", bad), ("POST /v1/apply", several)] {
        for cause in ["when_empty", "there is no tenant"] {
            refused(daemon, request, &body.to_string(), 422, cause)?;
        }
    }
    Ok(())
}
