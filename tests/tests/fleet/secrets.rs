//! Header values and `send`, from the file, the API and the fleet: where they show, and where not.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{Family, Lab, Netns, WAIT_TIMEOUT, pool_config, wait_for};
use serde_json::{Value, json};

use crate::rig::{apply, assert_refused, wait_fleet};

const LISTENER: &str = "127.0.0.1:9750";
const SECRET: &str = "s3cret";
const BINARY_SECRET: &str = "00c0ffee00";
const CHECKS: &str = "check = [
    { type = 'http', headers.Cookie = 's3cret', fall = 1 },
    { type = 'expect', send = 's3cret', expect = 'never', fall = 1 },
    { type = 'expect', send_hex = '00c0ffee00', expect = 'never', fall = 1 },
]\n";

fn request(host: &Netns, target: &str) -> Result<BufReader<TcpStream>> {
    let mut stream = host.enter(|| Ok(TcpStream::connect(LISTENER)?))?;
    stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
    write!(stream, "GET {target} HTTP/1.0\r\n\r\n")?;
    Ok(BufReader::new(stream))
}

fn body(host: &Netns, target: &str) -> Result<String> {
    let mut answer = String::new();
    request(host, target)?.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    ensure!(head.starts_with("HTTP/1.0 200"), "{target} gave {answer}");
    Ok(body.into())
}

#[track_caller]
fn assert_no_secret(place: &str, text: &str) {
    let shown = text.contains(SECRET) || text.contains(BINARY_SECRET);
    assert!(!shown, "{place} shows a secret: {text}");
}

#[test]
fn secrets_show_only_on_the_unix_socket() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let address = lab.add_backend(4, 14)?.address(Family::V4, 80);
    let pool = |name| pool_config(name, "blue", &[address]) + CHECKS;
    let config = format!(
        "{}{}[http]\nlisten = '{LISTENER}'\n{}",
        observer_config(1),
        etcd.config(),
        pool("file")
    );
    let (mut daemon, host) = (lab.host(1).start_daemon(&config)?, lab.host(1).netns());
    let events = request(host, "/v1/events")?;
    wait_fleet(&daemon, "/hosts/0/tenants/blue", json!("observing"))?;
    apply(&daemon, &pool("fleet"))?;
    let file = daemon.config_path().with_extension("api");
    let put = |text: String| {
        std::fs::write(&file, text)?;
        daemon.cli(&["apply", &file.to_string_lossy()])
    };
    put(pool("api"))?;
    wait_fleet(&daemon, "/backends/down", json!(3))?;

    // Both of these leave a warning in the status and a line in the log.
    let broken = config.replace("Cookie = 's3cret'", "Cookie = \"s3cret\\n\"");
    daemon.reload(&broken)?;
    let spec = json!({"name": "bad", "tenant": 1, "check": {"type": "expect", "send": [SECRET]}});
    let record = json!({"version": 1, "host": null, "observers": 1, "stamp": "s", "spec": spec});
    etcd.put("/evpulse/pools/bad", &record.to_string())?;
    wait_for("both warnings", WAIT_TIMEOUT, || {
        let status = body(host, "/v1/status")?;
        ensure!(
            status.contains("line break") && status.contains("pools/bad"),
            "{status}"
        );
        Ok(())
    })?;

    let explain = format!("/v1/explain?backend={address}");
    let reports = [
        "/healthz",
        "/metrics?detail=backend",
        "/v1/status",
        "/v1/fleet",
        &explain,
    ];
    let objects = ["/v1/tenants", "/v1/tenants/blue", "/v1/pools"];
    for target in reports.into_iter().chain(objects) {
        assert_no_secret(target, &body(host, target)?);
    }
    for name in ["file", "api", "fleet"] {
        let target = format!("/v1/pools/{name}");
        assert_no_secret(&target, &body(host, &target)?);
        let whole = daemon.get(&target, WAIT_TIMEOUT)?;
        assert!(
            whole.matches(SECRET).count() == 2 && whole.contains(BINARY_SECRET),
            "{whole}"
        );
    }
    let put_back = |object: String| {
        let object: Value = serde_json::from_str(&object)?;
        put(json!({"pool": [object["spec"]]}).to_string())
    };
    assert!(put_back(daemon.get("/v1/pools/api", WAIT_TIMEOUT)?)?.contains("unchanged"));
    assert_refused(put_back(body(host, "/v1/pools/api")?), "read-only listener");

    daemon.stop()?;
    let events: String = events.lines().map_while(Result::ok).collect();
    assert!(events.contains("\"down\""), "{events}");
    assert_no_secret("the events", &events);
    assert_no_secret("the log", &daemon.log());
    let refusal = format!(
        "{:#}",
        daemon.start(&[]).expect_err("its config is not valid")
    );
    assert!(refusal.contains("line break"), "{refusal}");
    assert_no_secret("a refused start", &refusal);
    Ok(())
}
