//! Clients that hold a connection and do nothing, or too little.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use evpulse::api::connections::{Limits, serve};
use futures_util::stream;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

const SHORT: Duration = Duration::from_millis(300);
const DEADLINE: Duration = Duration::from_secs(20);
const NEVER: Duration = Duration::from_secs(3600);
const LARGE_BYTES: usize = 4 << 20;

/// Room for one request, and no timeout that could make more.
const PATIENT: Limits = Limits {
    connections: 4,
    requests: 1,
    admission: SHORT,
    idle: NEVER,
    stall: NEVER,
    stall_when_crowded: NEVER,
    answer_when_crowded: NEVER,
};

const ENDLESS: &str = "GET /endless HTTP/1.1\r\n\r\n";
const IDLE: [&str; 3] = ["", "GET /end", "GET / HTTP/1.1\r\n\r\n"];

struct Server {
    dir: TempDir,
    /// Health checks wait while it is locked for writing.
    control: Arc<RwLock<()>>,
}

impl Server {
    fn start(limits: Limits) -> Self {
        let dir = TempDir::new().unwrap();
        let chunks = || stream::repeat(Ok::<_, Infallible>(vec![0; 4096]));
        let control = Arc::new(RwLock::new(()));
        let asked = control.clone();
        let health = async move || {
            drop(asked.read().await);
            "healthy"
        };
        let router = Router::new()
            .route("/endless", get(async move || Body::from_stream(chunks())))
            .route("/large", get(async || vec![b'x'; LARGE_BYTES]))
            .route("/healthz", get(health));
        let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
        tokio::spawn(serve(listener, router, limits));
        Self { dir, control }
    }

    async fn send(&self, text: &str) -> UnixStream {
        let stream = UnixStream::connect(self.dir.path().join("socket")).await;
        let mut stream = stream.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }

    /// Returns when the answer has begun.
    async fn begin(&self, text: &str) -> UnixStream {
        let mut stream = self.send(text).await;
        stream.read_exact(&mut [0]).await.unwrap();
        stream
    }

    async fn get(&self, path: &str) -> String {
        rest(self.send(&format!("GET {path} HTTP/1.0\r\n\r\n")).await).await
    }

    async fn wait_admitted(&self) {
        let admitted = async {
            while !self.get("/").await.contains("404") {
                sleep(SHORT / 10).await;
            }
        };
        timeout(DEADLINE, admitted).await.expect("no room was made");
    }
}

async fn rest(mut stream: UnixStream) -> String {
    let mut answer = String::new();
    let read = timeout(DEADLINE, stream.read_to_string(&mut answer)).await;
    read.expect("the connection stayed open").unwrap();
    answer
}

#[tokio::test]
async fn a_head_is_buffered_only_up_to_its_limit() {
    let server = Server::start(PATIENT);
    for (kibibytes, code) in [(31, "404"), (100, "431")] {
        let head = format!(
            "GET / HTTP/1.0\r\nA: {}\r\n\r\n",
            "a".repeat(kibibytes << 10)
        );
        let mut start = [0; 12];
        let mut stream = server.send(&head).await;
        stream.read_exact(&mut start).await.unwrap();
        assert!(start.ends_with(code.as_bytes()), "{start:?}");
    }
}

#[tokio::test]
async fn an_idle_client_is_disconnected() {
    let server = Server::start(Limits {
        idle: SHORT,
        ..PATIENT
    });
    for said in IDLE {
        let started = Instant::now();
        rest(server.send(said).await).await;
        assert!(started.elapsed() >= SHORT, "{said:?} was given no time");
    }
}

#[tokio::test]
async fn a_stalled_client_gives_up_its_place() {
    let stall = Limits {
        stall: SHORT,
        ..PATIENT
    };
    let crowded = Limits {
        stall_when_crowded: SHORT,
        ..PATIENT
    };
    for limits in [stall, crowded] {
        let (server, started) = (Server::start(limits), Instant::now());
        let _holder = server.begin(ENDLESS).await;
        server.wait_admitted().await;
        assert!(started.elapsed() >= SHORT, "it took no place");
    }
}

#[tokio::test]
async fn a_slow_client_gives_up_its_place_only_when_another_needs_it() {
    let server = Server::start(Limits {
        answer_when_crowded: SHORT,
        ..PATIENT
    });
    let large = "GET /large HTTP/1.0\r\n\r\n";
    let alone = server.begin(large).await;
    sleep(2 * SHORT).await;
    assert!(rest(alone).await.len() > LARGE_BYTES);

    let in_the_way = server.begin(large).await;
    server.wait_admitted().await;
    assert!(rest(in_the_way).await.len() < LARGE_BYTES);
}

#[tokio::test]
async fn a_health_check_is_answered_in_any_crowd_and_no_answer_is_cut_off_for_it() {
    let server = Server::start(PATIENT);
    let download = server.begin("GET /large HTTP/1.0\r\n\r\n").await;
    let unread_checks = "GET /healthz HTTP/1.1\r\n\r\n".repeat(4000);
    let mut crowd = Vec::new();
    for said in IDLE.into_iter().chain([ENDLESS, &unread_checks]) {
        for _ in 0..2 * PATIENT.connections {
            crowd.push(server.send(said).await);
        }
        assert!(server.get("/healthz").await.ends_with("healthy"));
    }
    let refusal = server.get("/").await;
    assert!(refusal.contains("503") && refusal.contains("try again"));
    // The first of the crowd was closed to make room.
    assert_eq!(rest(crowd.swap_remove(0)).await, "");
    assert!(rest(download).await.len() > LARGE_BYTES);
}

#[tokio::test]
async fn a_health_check_that_waits_for_its_answer_is_not_closed_for_newer_connections() {
    let server = Server::start(PATIENT);
    let busy = server.control.write().await;
    // The answer to the first request shows that the second has been read.
    let requests = "GET / HTTP/1.1\r\n\r\nGET /healthz HTTP/1.0\r\n\r\n";
    let check = server.begin(requests).await;
    let mut crowd = Vec::new();
    for _ in 0..4 * PATIENT.connections {
        crowd.push(server.send("").await);
    }
    assert_eq!(rest(crowd.swap_remove(0)).await, "");
    drop(busy);
    assert!(rest(check).await.ends_with("healthy"));
}

#[tokio::test]
async fn a_request_beyond_the_limit_waits_for_a_place() {
    let server = Server::start(Limits {
        admission: NEVER,
        ..PATIENT
    });
    let download = server.begin("GET /large HTTP/1.0\r\n\r\n").await;
    let next = server.send("GET / HTTP/1.0\r\n\r\n").await;
    server.get("/healthz").await;
    assert!(rest(download).await.len() > LARGE_BYTES);
    assert!(rest(next).await.contains("404"));
}
