//! What checks leave behind on a backend: a line in its access log, and nothing else.

use std::fs;

use anyhow::{Result, ensure};
use evpulse_lab::servers::{self, Nginx};
use evpulse_lab::{Backend, WAIT_TIMEOUT, wait_for};
use evpulse_tests::add_firewall;

use crate::rig::{Rig, tcp, tls};

/// A check that timed out would be reset, so the timeout is longer than the machine's stalls.
const PATIENT: &str = "interval = '3s', timeout = '3s', rise = 1, fall = 1";

/// A rig whose backend counts the RSTs that it receives. Those that it sends say nothing: nginx
/// closes without waiting for the answer to its `close_notify`.
fn rig_that_counts_resets() -> Result<Rig> {
    let mut rig = Rig::new()?;
    rig.timing = PATIENT;
    add_firewall(
        rig.backend().netns(),
        "inet",
        "input",
        "tcp flags rst counter",
    )?;
    Ok(rig)
}

/// The deadline is before Linux or nginx would give up a forgotten connection by themselves.
fn wait_only_time_wait(rig: &Rig) -> Result<()> {
    wait_for("every connection to be closed", WAIT_TIMEOUT / 2, || {
        let open = rig.open_connections()?;
        ensure!(open.is_empty(), "there are {open:#?}");
        Ok(())
    })
}

fn ensure_no_reset(backend: &Backend) -> Result<()> {
    let rules = backend.netns().nft("list table inet firewall")?;
    ensure!(rules.contains("counter packets 0 "), "it got RSTs: {rules}");
    Ok(())
}

#[test]
fn nginx_logs_no_error_and_nothing_but_time_wait_is_left() -> Result<()> {
    let mut rig = rig_that_counts_resets()?;
    let old = Nginx::listen(1302, "ssl") + &Nginx::present(&rig.certificates, "server");
    let sites = rig.site("location /failing { return 503; }")
        + &format!("server {{ {old} ssl_protocols TLSv1.2; }}");
    let nginx = Nginx::start(rig.backend().netns(), &sites)?;
    // A check has its verdict long before the end of the second.
    for (file, text) in [("short", "ready".into()), ("long", "ready".repeat(3000))] {
        fs::write(nginx.server.dir().join(file), text)?;
    }
    let _redis = servers::redis(rig.backend().netns(), "")?;
    let _dnsmasq = servers::dnsmasq(rig.backend().netns(), "")?;
    let mut cases = vec![
        tcp(80, "type = 'http', path = '/failing'").down("status", "HTTP 503"),
        tcp(
            6379,
            r#"type = 'expect', send = "PING\r\n", expect = 'PONG'"#,
        ),
        tcp(53, "type = 'dns', rcode = 'REFUSED'"),
    ];
    for page in [
        "path = '/short'",
        "path = '/long'",
        "path = '/long', body = 'ready'",
    ] {
        cases.extend([
            tcp(80, &format!("type = 'http', {page}")),
            tcp(81, &format!("type = 'http', http2 = true, {page}")),
            tls(443, &format!("type = 'https', {page}")),
            tls(443, &format!("type = 'https', http2 = true, {page}")),
            tls(1302, &format!("type = 'https', {page}")),
        ]);
    }
    rig.check(&cases)?;
    rig.wait_checks(1)?;
    assert_eq!(nginx.complaints(), [""; 0]);
    ensure_no_reset(rig.backend())?;
    wait_only_time_wait(&rig)?;

    let agent = concat!("evpulse/", env!("CARGO_PKG_VERSION"));
    let requests = nginx.requests()?;
    let others: Vec<_> = requests
        .iter()
        .filter(|it| it.user_agent != agent)
        .collect();
    ensure!(!requests.is_empty() && others.is_empty(), "{others:#?}");
    Ok(())
}

#[test]
fn a_bare_handshake_ends_with_close_notify() -> Result<()> {
    let mut rig = rig_that_counts_resets()?;
    let certificate = Nginx::present(&rig.certificates, "server");
    let sites = [2, 3].map(|minor| {
        let listen = Nginx::listen(1300 + minor, "ssl");
        format!("server {{ {listen} {certificate} ssl_protocols TLSv1.{minor}; }}")
    });
    let nginx = Nginx::start(rig.backend().netns(), &sites.concat())?;
    rig.check(&[1302, 1303].map(|port| tls(port, "type = 'tls'")))?;
    rig.wait_checks(1)?;
    wait_only_time_wait(&rig)?;
    ensure_no_reset(rig.backend())?;
    // nginx notes every connection that makes no request, however it ends.
    let mut complaints = nginx.complaints();
    complaints.retain(|line| !line.contains("client closed connection while waiting for request"));
    assert_eq!(complaints, [""; 0]);
    Ok(())
}

/// Has evpulse keep a connection of each HTTP version, in both families.
fn keep_connections(rig: &mut Rig) -> Result<Nginx> {
    let nginx = Nginx::start(rig.backend().netns(), &rig.site("return 200;"))?;
    rig.check(&[
        tcp(80, "type = 'http', reuse = true"),
        tls(443, "type = 'https', http2 = true, reuse = true"),
    ])?;
    assert_eq!(rig.open_connections()?.len(), 4);
    Ok(nginx)
}

#[test]
fn kept_connections_are_closed_when_the_daemon_stops() -> Result<()> {
    let mut rig = rig_that_counts_resets()?;
    let _nginx = keep_connections(&mut rig)?;
    rig.daemon.stop()?;
    wait_only_time_wait(&rig)
}

#[test]
fn kept_connections_are_closed_without_a_reset_when_their_pool_goes() -> Result<()> {
    let mut rig = rig_that_counts_resets()?;
    let _nginx = keep_connections(&mut rig)?;
    // The tenant keeps a pool, and so its source.
    rig.daemon
        .reload(&rig.config(&[tcp(80, "type = 'icmp'")]))?;
    wait_only_time_wait(&rig)?;
    ensure_no_reset(rig.backend())
}
