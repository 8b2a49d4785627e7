//! The API's socket and routes, in front of a stand-in for control.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use evpulse::api::{self, Server};
use evpulse::failure::Failure;
use evpulse::message::{Daemon, DrainRequest, Request};
use evpulse::schema::Status;
use evpulse_config::Kind;
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::mpsc;

pub fn sample() -> Value {
    serde_json::from_str(include_str!("status.json")).unwrap()
}

/// Serves [`sample`].
pub fn serve(run_dir: &Path) -> Server {
    let (requests, mut incoming) = mpsc::channel(4);
    thread::spawn(move || {
        while let Some(request) = incoming.blocking_recv() {
            let (query, reply) = match request {
                Request::Status(query, reply) => (query, reply),
                Request::Drains(DrainRequest::Counter(reply)) => {
                    reply.send(Ok(None)).unwrap();
                    continue;
                }
                _ => return,
            };
            let mut status: Status = serde_json::from_value(sample()).unwrap();
            let mut answer = Ok(());
            if let Some(name) = &query.pool {
                status.pools.retain(|it| it.name == *name);
                if status.pools.is_empty() {
                    answer = Err(Failure::missing(Kind::Pool, name));
                }
            }
            reply.send(answer.map(|()| status)).unwrap();
        }
    });
    start(run_dir, requests).unwrap()
}

fn start(run_dir: &Path, control: mpsc::Sender<Request>) -> anyhow::Result<Server> {
    let editor = mpsc::channel(1).0;
    Ok(api::serve(run_dir, Daemon { control, editor })?.0)
}

fn request(run_dir: &Path, line: &str) -> (u16, Value) {
    let mut stream = UnixStream::connect(api::socket_path(run_dir)).unwrap();
    write!(
        stream,
        "{line} HTTP/1.1\r\nHost: evpulse\r\nConnection: close\r\n\r\n"
    )
    .unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.contains("content-type: application/json"), "{head}");
    (
        head[9..12].parse().unwrap(),
        serde_json::from_str(body).unwrap(),
    )
}

#[test]
fn status_is_served_while_another_client_stalls() {
    let dir = TempDir::new().unwrap();
    let _server = serve(dir.path());
    let mut stalled = UnixStream::connect(api::socket_path(dir.path())).unwrap();
    stalled.write_all(b"GET /v1/sta").unwrap();
    assert_eq!(request(dir.path(), "GET /v1/status"), (200, sample()));
}

#[test]
fn errors_are_json_and_name_their_cause() {
    let dir = TempDir::new().unwrap();
    let _server = serve(dir.path());
    for (line, expected, cause) in [
        ("GET /v1/status?pool=db", 404, "there is no pool \"db\""),
        ("GET /v1/status?pol=web", 400, "unknown field `pol`"),
        ("GET /v2/status", 404, "nothing at /v2/status"),
        ("DELETE /v1/status", 405, "does not take DELETE"),
    ] {
        let (code, body) = request(dir.path(), line);
        assert_eq!(code, expected, "{line}");
        assert!(body["error"].as_str().unwrap().contains(cause), "{body}");
    }
}

#[test]
fn a_request_that_control_cannot_take_is_unavailable() {
    let dir = TempDir::new().unwrap();
    let _server = start(dir.path(), mpsc::channel(1).0).unwrap();
    assert_eq!(request(dir.path(), "GET /v1/status").0, 503);
}

#[tokio::test]
async fn the_socket_replaces_a_stale_one_and_goes_with_the_server() {
    let dir = TempDir::new().unwrap();
    let path = api::socket_path(dir.path());
    drop(UnixListener::bind(&path).unwrap());
    let server = serve(dir.path());
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o660
    );
    assert_eq!(request(dir.path(), "GET /v1/status").0, 200);
    let _idle = UnixStream::connect(&path).unwrap();
    drop(server);
    assert!(!path.exists());
}

#[test]
fn a_run_directory_too_long_for_a_socket_is_explained() {
    let dir = TempDir::new().unwrap();
    let error = start(&dir.path().join("x".repeat(120)), mpsc::channel(1).0).unwrap_err();
    assert!(
        format!("{error:#}").contains("shorter --run-dir"),
        "{error:#}"
    );
}
