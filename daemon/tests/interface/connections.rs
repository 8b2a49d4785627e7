//! Clients that hold a connection and do nothing.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use evpulse::api::connections::{Limits, serve};
use futures_util::stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const SHORT: Duration = Duration::from_millis(300);

#[tokio::test]
async fn an_idle_or_stalled_client_gives_its_place_to_one_that_waits() {
    let dir = tempfile::TempDir::new().unwrap();
    let path = dir.path().join("socket");
    let endless = async || Body::from_stream(stream::repeat(Ok::<_, Infallible>(vec![0; 4096])));
    let router = Router::new().route("/endless", get(endless));
    let limits = Limits {
        connections: 1,
        idle: SHORT,
        stall: SHORT,
    };
    tokio::spawn(serve(UnixListener::bind(&path).unwrap(), router, limits));
    let send = async |text: &str| {
        let mut stream = UnixStream::connect(&path).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    };
    for said in [
        "",
        "GET /end",
        "GET / HTTP/1.1\r\n\r\n",
        "GET /endless HTTP/1.1\r\n\r\n",
    ] {
        let started = Instant::now();
        let _holder = send(said).await;
        let (mut next, mut answer) = (send("GET / HTTP/1.0\r\n\r\n").await, String::new());
        let read = tokio::time::timeout(Duration::from_secs(20), next.read_to_string(&mut answer));
        assert!(read.await.is_ok(), "{said:?} kept its place");
        assert!(answer.contains("404"), "{answer}");
        assert!(started.elapsed() >= SHORT, "{said:?} took no place");
    }
}
