//! What the status, `explain`, `probe`, the events and the metrics say of checks that carry data.

use anyhow::{Context, Result, ensure};
use evpulse_lab::servers::{Nginx, dnsmasq, redis};
use evpulse_lab::{
    Certificates, Daemon, Lab, Netns, SOURCE_MAC, VNI, WAIT_TIMEOUT, config, tenant_config,
    wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::api::{self, get, refused};
use crate::metrics::{scrape, value};
use crate::{address, expect};

const PASSWORD: &str = "hunter2";

/// An nginx with HTTP on 8080 and HTTPS for `web.test` on 443. The files `failing` and `broken` in
/// its folder make it answer 503 and 500.
fn start_nginx(netns: &Netns) -> Result<(Nginx, Certificates)> {
    let certificates = Certificates::new(netns, "web");
    certificates.add_authority("ca")?;
    certificates.issue("server", "ca", "DNS:web.test")?;
    let server = format!(
        "server {{ {} {} {} if (-f $document_root/broken) {{ return 500; }} {} \
         return 200 \"ready $http_x_token\"; }}",
        Nginx::listen(8080, ""),
        Nginx::listen(443, "ssl"),
        Nginx::present(&certificates, "server"),
        Nginx::UNLESS_FAILING,
    );
    Ok((Nginx::start(netns, &server)?, certificates))
}

fn first_backend(daemon: &Daemon) -> Result<Value> {
    Ok(get(daemon, "/v1/status")?["pools"][0]["backends"][0].take())
}

#[test]
fn every_report_names_the_failed_check_of_a_list_and_none_shows_a_header() -> Result<()> {
    let lab = Lab::simulated()?;
    let (backend, web) = (lab.add_backend(2, 11)?, address(11, 8080));
    let (mut nginx, _) = start_nginx(backend.netns())?;
    let checks = format!(
        "[[pool.check]]\ninterval = '200ms'\n\
         [[pool.check]]\ntype = 'http'\npath = '/healthz?key={PASSWORD}'\n\
         headers = {{ X-Token = '{PASSWORD}' }}\n"
    );
    let daemon = &lab
        .host(1)
        .start_daemon(&(config("web", &[web]) + &checks))?;
    daemon.wait_all_up()?;
    let up = first_backend(daemon)?;
    assert!(up["steps_us"]["answer"].is_u64(), "{up}");
    for absent in ["detail", "failed_check", "certificate"] {
        assert!(up.get(absent).is_none(), "{up}");
    }

    let mut events = api::open(daemon, "GET /v1/events", "")?;
    let mut said = events.line()?;
    let mut event_with = |detail: &str| {
        wait_for(detail, WAIT_TIMEOUT, || {
            let event = events.json()?;
            said += &event.to_string();
            ensure!(event["backend"]["detail"] == detail, "it is {event}");
            Ok(event)
        })
    };
    nginx.set_failing(true)?;
    let failed = event_with("HTTP 503")?;
    let second = json!({"number": 2, "type": "http"});
    assert_eq!(failed["backend"]["failed_check"], second);
    std::fs::write(nginx.server.dir().join("broken"), "")?;
    assert_eq!(event_with("HTTP 500")?["was"], "status");

    let reason = "status (check 2, http: HTTP 500)";
    said += &expect(daemon, &["status"], 0, &[reason])?;
    let links = [
        reason,
        "ok      check 1, tcp: ",
        "BROKEN  check 2, http: ",
        "GET \"/healthz\" on port 8080 failed: HTTP 500",
        "; connect ",
        "look at the application's log",
    ];
    said += &expect(daemon, &["explain", "198.18.0.11"], 0, &links)?;
    let explained = get(daemon, "/v1/explain?backend=198.18.0.11")?;
    assert_eq!(explained["backends"][0]["failed_check"], second);
    let metrics = scrape(daemon, "?detail=backend")?;
    let down = value(&metrics, "backends{state=\"down\",reason=\"status\"}")?;
    assert_eq!(down, 1.0);
    let logged = r#"check="http" request="GET \"/healthz\"" detail="HTTP 503""#;
    daemon.wait_log(logged)?;
    said += &(metrics + &daemon.log());
    assert!(!said.contains(PASSWORD), "{said}");

    nginx.server.stop()?;
    daemon.wait_backend(web, "down", "refused")?;
    wait_until("the SYN check to give the reason", WAIT_TIMEOUT, || {
        Ok(first_backend(daemon)?["failed_check"] == json!({"number": 1, "type": "tcp"}))
    })
}

#[test]
fn a_certificate_shows_in_the_status_explain_and_the_metrics() -> Result<()> {
    let lab = Lab::simulated()?;
    let (backend, web) = (lab.add_backend(2, 11)?, address(11, 443));
    let (mut nginx, certificates) = start_nginx(backend.netns())?;
    let with = |keys: &str| {
        let (pool, ca) = (config("web", &[web]), certificates.certificate("ca"));
        format!("{pool}check = {{ type = 'https', {keys} }}\n[tls.own]\nca_file = {ca:?}\n")
    };
    let daemon = &lab.host(1).start_daemon(&with("host = 'web.test'"))?;
    daemon.wait_all_up()?;
    expect(daemon, &["status"], 0, &["unverified, until 2"])?;
    let notes = [", TLS ", "its certificate is unverified, and valid until 2"];
    expect(daemon, &["explain", "198.18.0.11"], 0, &notes)?;

    let mut metrics = String::new();
    wait_until("each step to be timed", WAIT_TIMEOUT, || {
        metrics = scrape(daemon, "?detail=backend")?;
        let count = |step| {
            value(
                &metrics,
                &format!("check_step_seconds_count{{step=\"{step}\"}}"),
            )
        };
        Ok(count("connect")? > 0.0 && count("tls")? > 0.0 && count("answer")? > 0.0)
    })?;
    let expiry = value(&metrics, "certificate_expiry_timestamp_seconds")?;
    let left = expiry - std::time::UNIX_EPOCH.elapsed()?.as_secs_f64();
    assert_eq!((left / 86400.0).round(), 2.0, "the lab issues for two days");
    let labels = r#"tenant="blue",pool="web""#;
    for series in [
        format!("pool_certificate_expiry_timestamp_seconds{{{labels}}}"),
        format!("backend_certificate_expiry_timestamp_seconds{{{labels},backend=\"{web}\"}}"),
    ] {
        assert_eq!(value(&metrics, &series)?, expiry);
    }
    let doctor = daemon.command(&["doctor"]).output()?.stdout;
    let doctor = String::from_utf8(doctor)?;
    assert!(doctor.contains("198.18.0.11:443 expires on"), "{doctor}");

    daemon.reload(&with("host = 'web.test', tls = 'own'"))?;
    wait_until("a verified certificate", WAIT_TIMEOUT, || {
        Ok(first_backend(daemon)?["certificate"]["trust"] == "verified")
    })?;
    daemon.reload(&with("host = 'other.test', tls = 'own'"))?;
    daemon.wait_backend(web, "down", "tls")?;
    let notes = ["the certificate is for another name", "set server_name"];
    expect(daemon, &["explain", "198.18.0.11"], 0, &notes)?;

    nginx.server.stop()?;
    certificates.issue_expired("server", "ca", "DNS:other.test")?;
    nginx.server.start()?;
    let expired = format!("the certificate expired on {}", Certificates::EXPIRED_ON);
    wait_until(&expired, WAIT_TIMEOUT, || {
        Ok(first_backend(daemon)?["detail"] == expired)
    })?;
    // A closed port does not make the certificate that was refused a verified one.
    nginx.server.stop()?;
    daemon.wait_backend(web, "down", "refused")?;
    let shown = format!("unverified, until {}", Certificates::EXPIRED_ON);
    expect(daemon, &["status"], 0, &[&shown]).map(drop)
}

/// The words of `line` are separated by single spaces.
fn probe(line: &str) -> Vec<&str> {
    let start = ["probe", "--vni", "10100", "-c", "1", "-i", "2s"];
    start.into_iter().chain(line.split(' ')).collect()
}

#[test]
fn probe_runs_a_url_through_the_daemon() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 11)?;
    let (nginx, certificates) = start_nginx(backend.netns())?;
    let _dns = dnsmasq(backend.netns(), "host-record=web.test,198.18.0.11\n")?;
    let _redis = redis(backend.netns(), "")?;
    let tls = format!(
        "[tls.own]\nca_file = {:?}\n",
        certificates.certificate("ca")
    );
    let daemon = &(lab.host(1)).start_daemon(&(tenant_config("blue", VNI) + &tls))?;
    // It keeps the source advertised.
    let request = "POST /v1/probe?vni=10100&backend=198.18.0.11:443";
    let mut endless = api::open(daemon, &format!("{request}&type=tls&count=9999"), "")?;
    let first = endless.json()?;
    assert!(first["reason"] == "ok" && first["steps_us"]["tls"].is_u64());

    for (line, code, phrase) in [
        (
            "http://198.18.0.11:8080/a?b -H X-Token:x7 --body x7",
            0,
            "1: ok, connect ",
        ),
        (
            "http://198.18.0.11:8080 --body gone",
            1,
            "1: body (the body lacks \"gone\")",
        ),
        (
            "http://198.18.0.11:8080 --status 204 --json",
            1,
            "\"detail\":\"HTTP 200\"",
        ),
        ("http://198.18.0.11:81", 1, "1: refused"),
        (
            "https://198.18.0.11",
            0,
            "; certificate unverified, until 2",
        ),
        (
            "https://198.18.0.11 --tls own --host web.test",
            0,
            "; certificate verified",
        ),
        ("tls://198.18.0.11 --tls own", 1, "for another name"),
        (
            "tls://198.18.0.11 --tls absent",
            1,
            "no section [tls.absent]",
        ),
        ("grpc://198.18.0.11:8080", 1, "1: protocol ("),
        ("dns://198.18.0.11/web.test", 0, "1: ok, answer "),
        ("dns://198.18.0.11/web.test --tcp", 0, "1: ok, connect "),
        ("dns://198.18.0.11/other.test", 1, "1: rcode (DNS REFUSED)"),
        (
            "198.18.0.11:6379 --send PING\r\n --expect PONG",
            0,
            "accepted 1 of 1",
        ),
    ] {
        expect(daemon, &probe(line), code, &[phrase])?;
    }
    let requests = nginx.requests()?;
    assert_eq!(requests.first().context("no request")?.uri, "/a?b");

    nginx.server.pause(true)?;
    let hung = ["1: timeout (connected, but no answer within 2 s), connect "];
    expect(daemon, &probe("http://198.18.0.11:8080"), 1, &hung)?;
    for (parameters, cause) in [
        ("type=http&check={}", "not both"),
        ("check=nonsense", "not valid"),
        ("check={%22type%22:%22none%22}", "can be run"),
        ("check={%22rise%22:5}", "cannot have"),
    ] {
        refused(daemon, &format!("{request}&{parameters}"), "", 400, cause)?;
    }
    Ok(())
}

#[test]
fn probe_runs_a_url_with_no_daemon() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 11)?;
    let (nginx, certificates) = start_nginx(backend.netns())?;
    let stopped = &Daemon::new(lab.host(1).netns(), "version = 1")?;
    let line = format!(
        "--source-mac {SOURCE_MAC} --source-ip 198.18.0.250 https://198.18.0.11 --host web.test"
    );
    let ca = certificates.certificate("ca");
    let verifying = format!("{line} --ca-file {}", ca.display());
    let passed = ["1: ok, connect ", "certificate verified"];
    expect(stopped, &probe(&verifying), 0, &passed)?;
    wait_for("the connection to end", WAIT_TIMEOUT, || {
        let open = backend.netns().run("ss -Htn sport = :443")?;
        ensure!(open.is_empty(), open);
        Ok(())
    })?;
    assert_eq!(nginx.complaints(), [""; 0]);
    let named = format!("{line} --tls own");
    expect(stopped, &probe(&named), 2, &["give --ca-file"]).map(drop)
}
