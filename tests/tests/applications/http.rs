//! `http` and `https` against nginx. What is special to TLS is in `tls.rs`.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use evpulse_lab::servers::{Nginx, Request};
use evpulse_lab::{SOURCE_IPS, WAIT_TIMEOUT, wait_until};

use crate::rig::{Case, Rig, Verdict, tcp, tls};

const READY: &str = "return 200 'ready';";

/// The same `keys` over HTTP/1.1 and HTTP/2, with TLS and without.
fn in_every_version(keys: &str) -> [Case; 4] {
    [
        tcp(80, &format!("type = 'http', {keys}")),
        tcp(81, &format!("type = 'http', http2 = true, {keys}")),
        tls(443, &format!("type = 'https', {keys}")),
        tls(443, &format!("type = 'https', http2 = true, {keys}")),
    ]
}

fn requests_for(nginx: &Nginx, uri: &str) -> Result<Vec<Request>> {
    let mut requests = nginx.requests()?;
    requests.retain(|it| it.uri == uri);
    ensure!(!requests.is_empty(), "nginx had no request for {uri}");
    Ok(requests)
}

#[test]
fn http_goes_down_for_a_status_or_a_body_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut nginx = Nginx::start(rig.backend().netns(), &rig.site(READY))?;
    let keys = ["body = 'ready'", "body = 'ready', reuse = true"];
    rig.check(&keys.map(in_every_version).concat())?;
    let steps = rig.statuses(2)?[0].steps_us;
    let timed = steps.is_some_and(|it| [it.connect, it.tls, it.answer].iter().all(Option::is_some));
    ensure!(timed, "the steps of HTTPS took {steps:?}");

    nginx.set_failing(true)?;
    rig.wait_all_down("status", "HTTP 503")?;
    nginx.set_failing(false)?;
    rig.wait_as_at_first()?;

    nginx.restart_with(&rig.site("return 200 'starting';"))?;
    rig.wait_all_down("body", "the body lacks \"ready\"")?;
    nginx.restart_with(&rig.site(READY))?;
    rig.wait_as_at_first()?;

    for port in [80, 81, 443] {
        rig.backend().filter(port)?;
    }
    rig.wait_all_down("timeout", "")?;
    for port in [80, 81, 443] {
        rig.backend().unfilter(port)?;
    }
    rig.wait_as_at_first()
}

#[test]
fn http_goes_down_when_nginx_hangs_or_ends_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut nginx = Nginx::start(rig.backend().netns(), &rig.site(READY))?;
    rig.check(
        &["reuse = false", "reuse = true"]
            .map(in_every_version)
            .concat(),
    )?;
    rig.survive_outages(&mut nginx.server)
}

#[test]
fn each_key_of_a_request_reaches_nginx_in_every_version() -> Result<()> {
    let mut rig = Rig::new()?;
    let site = rig.site(
        "location /echo { return 200 '$request_method $host $http_x_token $args'; }
         location /head { return 200 'a body that HEAD does not get'; }
         location /moved { return 302 /failing; }
         location /failing { return 500; }",
    );
    let nginx = Nginx::start(rig.backend().netns(), &site)?;
    let echo = "path = '/echo?a=1', method = 'POST', host = 'web.example', \
                headers = { X-Token = 'sesame' }, body = 'POST web.example sesame a=1'";
    let cases = [
        in_every_version(echo),
        in_every_version("path = '/head', method = 'HEAD'"),
        in_every_version("path = '/moved'"),
    ];
    rig.check(&cases.concat())?;

    let versions: BTreeSet<_> = (requests_for(&nginx, "/head")?.into_iter())
        .map(|it| (it.port, it.method, it.protocol))
        .collect();
    let wanted = [(80, "1.1"), (81, "2.0"), (443, "1.1"), (443, "2.0")];
    let wanted = wanted.map(|(port, version)| (port, "HEAD".into(), format!("HTTP/{version}")));
    assert_eq!(versions, wanted.into());

    let at_80 = requests_for(&nginx, "/moved")?
        .into_iter()
        .filter(|it| it.port == 80);
    let hosts: BTreeSet<_> = at_80
        .map(|it| it.host.replace("]:80", "]").replace(".12:80", ".12"))
        .collect();
    assert_eq!(
        hosts,
        ["198.18.0.12".into(), "[2001:db8:100::12]".into()].into()
    );
    let followed = nginx.requests()?.iter().any(|it| it.uri == "/failing");
    ensure!(!followed, "a redirect was followed");
    Ok(())
}

#[test]
fn status_and_body_are_judged_however_nginx_frames_its_answer() -> Result<()> {
    let mut rig = Rig::new()?;
    // With SSI on, nginx does not know the length beforehand.
    let site = rig.site(
        "default_type text/html;
         location /empty { return 204; }
         location /moved { return 302 /; }
         location /chunked { ssi on; try_files /long =404; }
         location /until-close { ssi on; chunked_transfer_encoding off; try_files /long =404; }",
    );
    let nginx = Nginx::start(rig.backend().netns(), &site)?;
    for (file, kib) in [("long", 60), ("too-long", 70)] {
        fs::write(
            nginx.server.dir().join(file),
            "x".repeat(kib << 10) + "ready: 3",
        )?;
    }
    let http = |keys: &str| tcp(80, &format!("type = 'http', {keys}"));
    let mut cases = vec![
        http("path = '/absent'").down("status", "HTTP 404"),
        http("path = '/absent', status = 404"),
        http("path = '/empty', status = '200, 204'"),
        http("path = '/empty', status = 200").down("status", "HTTP 204"),
        http("path = '/moved', status = '2xx'").down("status", "HTTP 302"),
        http("path = '/moved', status = ['200-299', 302]"),
        http("path = '/chunked', body = 'ready'"),
        http("path = '/until-close', body_regex = 'ready: [1-9]'"),
        http("path = '/until-close', body_regex = 'ready: 0'")
            .down("body", "the body does not match \"ready: 0\""),
        http("path = '/too-long'"),
        http("path = '/too-long', body = 'ready'").down("body", "the body lacks \"ready\""),
        http("http2 = true").down("protocol", "the backend does not speak HTTP/2"),
        tcp(81, "type = 'http'").down("protocol", "the answer is not HTTP"),
    ];
    cases.extend(in_every_version("path = '/long', body = 'ready'"));
    rig.timing = "interval = '2s', retry = '50ms', rise = 1, fall = 1";
    rig.check(&cases)
}

#[test]
fn http_1_0_is_understood_and_can_be_spoken() -> Result<()> {
    let mut rig = Rig::new()?;
    let netns = rig.backend().netns().clone();
    let nginx = Nginx::start(&netns, &rig.site(READY))?;
    // nginx says HTTP/1.1 to every request, so the answers in 1.0 are from Python's server.
    fs::write(nginx.server.dir().join("state"), "ready")?;
    let mut python = netns.command("/usr/bin/python3");
    python.args("-m http.server --bind :: 8000".split(' '));
    let _python = netns.spawn("python", python.current_dir(nginx.server.dir()))?;
    let ask = r#"type = 'expect', send = "GET /old HTTP/1.0\r\n\r\n""#;
    rig.check(&[
        tcp(80, &format!("{ask}, expect = '(?s)^HTTP/1.1 200 .*ready'")),
        tcp(8000, &format!("{ask}, expect = '^HTTP/1.0 404 '")),
        tcp(8000, "type = 'http', path = '/state', body = 'ready'"),
        tcp(
            8000,
            "type = 'http', path = '/state', body = 'ready', reuse = true",
        ),
        tcp(8000, "type = 'http', path = '/absent'").down("status", "HTTP 404"),
    ])?;
    assert_eq!(requests_for(&nginx, "/old")?[0].protocol, "HTTP/1.0");
    Ok(())
}

#[test]
fn the_proxy_protocol_goes_before_tls_or_http() -> Result<()> {
    let mut rig = Rig::new()?;
    let plain = Nginx::listen(80, "proxy_protocol");
    let secure = Nginx::listen(443, "ssl proxy_protocol");
    let certificate = Nginx::present(&rig.certificates, "server");
    let site = format!("server {{ {plain} {secure} {certificate} {READY} }}");
    let nginx = Nginx::start(rig.backend().netns(), &site)?;
    let mut cases = Vec::new();
    for version in ["v1", "v2"] {
        let keys = format!("proxy_protocol = '{version}', path = '/{version}'");
        cases.push(tcp(80, &format!("type = 'http', {keys}")));
        cases.push(tls(443, &format!("type = 'https', {keys}")));
    }
    cases.push(
        tcp(80, "type = 'http'").down("protocol", "the connection was closed before any answer"),
    );
    rig.check(&cases)?;
    // Version 2 has a command for health checks, LOCAL, which names no client.
    let sources = SOURCE_IPS.map(|ip| ip.to_string());
    for (uri, wanted) in [("/v1", sources.into()), ("/v2", [String::new()].into())] {
        let requests = requests_for(&nginx, uri)?.into_iter();
        let named: BTreeSet<_> = requests.map(|it| it.proxied_client).collect();
        assert_eq!(named, wanted, "{uri}");
    }
    Ok(())
}

#[test]
fn reuse_keeps_a_connection_until_nginx_ends_it_and_that_is_no_failure() -> Result<()> {
    const REQUESTS_PER_CONNECTION: usize = 3;
    let mut rig = Rig::new()?;
    let site = rig.site(&format!(
        "keepalive_requests {REQUESTS_PER_CONNECTION}; {READY}"
    ));
    let nginx = Nginx::start(rig.backend().netns(), &site)?;
    let cases = ["path = '/kept', reuse = true", "path = '/fresh'"].map(in_every_version);
    // One failure would show. A timeout is the machine's doing, and is allowed for below.
    rig.timing = "interval = '1s', rise = 1, fall = 1, max_age = '20s'";
    rig.check(&cases.concat())?;

    let connections_of = |uri| -> Result<Vec<Vec<Request>>> {
        let mut requests = requests_for(&nginx, uri)?;
        requests.sort_by_key(|it| it.connection);
        let connections = requests.chunk_by(|a, b| a.connection == b.connection);
        Ok(connections.map(<[_]>::to_vec).collect())
    };
    let monitors = 2 * cases[0].len();
    wait_until("each monitor to use up a connection", WAIT_TIMEOUT, || {
        let full = connections_of("/kept")?
            .into_iter()
            .filter(|it| it.len() == REQUESTS_PER_CONNECTION);
        let kinds = full.map(|it| (it[0].port, it[0].client.clone(), it[0].protocol.clone()));
        Ok(kinds.collect::<BTreeSet<_>>().len() == monitors)
    })?;
    rig.wait_checks(2)?;
    ensure!(connections_of("/fresh")?.iter().all(|it| it.len() == 1));

    let timeouts = rig.daemon.status_json()?["timeouts"].as_u64();
    let status = rig.daemon.status()?;
    let changed = status
        .backends()
        .filter(|it| it.transitions > 1 || Verdict::of(it) != Some(Verdict::Up));
    ensure!(Some(changed.count() as u64) <= timeouts, "{status:#?}");
    Ok(())
}
