//! An endless, trickling or malformed answer costs only its own check.

use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{WAIT_TIMEOUT, wait_for};

use crate::rig::{Rig, tcp, tls};
use crate::scripted::{ScriptedServer, repeat, reset, say};

const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";
const STATUS_LINE: &[u8] = b"HTTP/1.1 200 OK\r\n";
const HTTP: &str = "type = 'http'";
const HTTP_READY: &str = "type = 'http', body = 'ready'";
const EXPECT_READY: &str = "type = 'expect', send = 'state', expect = 'ready'";
const TIMING: &str = "interval = '2s', rise = 1, fall = 2";

#[test]
fn endless_and_trickling_answers_are_cut_off_while_a_neighbour_stays_up() -> Result<()> {
    let mut rig = Rig::new()?;
    let backend = rig.backend();
    let _nginx = Nginx::start(backend.netns(), &rig.site("return 200 'ready';"))?;
    let (at_once, slowly) = (Duration::ZERO, Duration::from_millis(100));
    let header = format!("X-Filler: {}\r\n", "x".repeat(4000));
    let informational = b"HTTP/1.1 100 Continue\r\n\r\n".repeat(200);
    let _servers = [
        ScriptedServer::start(backend, 1, repeat(HEAD, vec![b'x'; 4096], at_once))?,
        ScriptedServer::start(backend, 2, repeat(STATUS_LINE, header.into(), at_once))?,
        ScriptedServer::start(backend, 3, repeat(b"", informational, at_once))?,
        ScriptedServer::start(backend, 4, repeat(HEAD, b"x".into(), slowly))?,
        ScriptedServer::start(backend, 5, repeat(STATUS_LINE, b"x".into(), slowly))?,
    ];
    let too_long = "the HTTP headers exceed 300 KiB";
    let unfinished = "the answer began, but did not end within 2 s";
    rig.timing = TIMING;
    rig.check(&[
        tcp(80, HTTP_READY),
        tcp(1, HTTP),
        tcp(1, HTTP_READY).down("body", "the body lacks \"ready\""),
        tcp(1, EXPECT_READY).down("body", "the answer does not match \"ready\""),
        tcp(2, HTTP).down("protocol", too_long),
        tcp(3, HTTP).down("protocol", too_long),
        tcp(4, HTTP),
        tcp(4, HTTP_READY).down("timeout", unfinished),
        tcp(5, HTTP).down("timeout", unfinished),
    ])?;
    let neighbours = rig.statuses(0)?;
    let stayed_up = neighbours
        .iter()
        .all(|it| it.state == "up" && it.transitions == 1);
    ensure!(stayed_up, "{neighbours:#?}");

    // These servers never close, so only evpulse can end their connections.
    let earlier = rig.open_connections()?;
    wait_for("their connections to end", WAIT_TIMEOUT, || {
        let left = &rig.open_connections()? & &earlier;
        ensure!(left.is_empty(), "there are {left:#?}");
        Ok(())
    })
}

#[test]
fn malformed_answers_fail_and_unusual_ones_pass() -> Result<()> {
    let mut rig = Rig::new()?;
    let answers: [&[u8]; 7] = [
        b"SSH-2.0-OpenSSH_9.2\r\n\x00\xff\x1b[2J",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\nready\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nrea",
        b"\x00\x03abc",
        b"HTTP/1.0 200\nServer: old\n\nready",
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\n\r\nready",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nre\r\n3\r\nady\r\n0\r\n\r\n",
    ];
    let mut servers = vec![ScriptedServer::start(rig.backend(), 100, reset)?];
    for (port, answer) in (1..).zip(answers) {
        servers.push(ScriptedServer::start(rig.backend(), port, say(answer))?);
    }
    let bad_chunks = "the length or the chunks of the HTTP body are malformed";
    let cut_short = "the connection was closed before the end of the answer";
    rig.timing = TIMING;
    rig.check(&[
        tcp(1, HTTP).down("protocol", "the answer is not HTTP"),
        tcp(1, "type = 'grpc'").down("protocol", "the backend does not speak HTTP/2"),
        tls(1, "type = 'tls'").down("tls", "the answer is not TLS"),
        tcp(1, EXPECT_READY).down("body", "the answer does not match \"ready\""),
        tcp(2, HTTP_READY).down("protocol", bad_chunks),
        tcp(3, HTTP_READY).down("protocol", cut_short),
        tcp(4, "type = 'dns'").down("protocol", "the answer is not valid DNS"),
        tcp(5, HTTP_READY),
        tcp(6, HTTP_READY),
        tcp(7, HTTP_READY),
        tcp(100, HTTP).down("protocol", "the connection was reset before any answer"),
        tls(100, "type = 'https'").down("tls", "the connection was reset during the TLS handshake"),
    ])?;
    let shown = rig.daemon.log() + &rig.daemon.cli(&["status"])?;
    ensure!(
        !shown.contains("OpenSSH"),
        "a backend's text is in:\n{shown}"
    );
    Ok(())
}
