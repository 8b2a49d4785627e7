//! Requests to VIPs that go on while daemons are replaced, and of which none may be lost.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Client, Connection, WAIT_TIMEOUT, wait_until};

/// A datagram is sent once, so this only has to outlast a stall of the machine.
const DATAGRAM_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_REQUESTS: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug)]
pub enum Frontend {
    Tcp(SocketAddr),
    Udp(SocketAddr),
}

/// A TCP connection or a UDP flow.
pub enum Flow {
    Tcp(Connection),
    Udp(UdpSocket),
}

impl Flow {
    pub fn open(client: &Client, frontend: Frontend) -> Result<Self> {
        match frontend {
            Frontend::Tcp(address) => client.open(address).map(Self::Tcp),
            Frontend::Udp(address) => Ok(Self::Udp(
                client.netns().udp_flow(address, DATAGRAM_TIMEOUT)?,
            )),
        }
    }

    /// Gives the name of the backend that answers.
    pub fn request(&mut self) -> Result<String> {
        match self {
            Self::Tcp(connection) => connection.request(),
            Self::Udp(socket) => {
                let mut answer = [0; 64];
                socket.send(b"who")?;
                let length = socket.recv(&mut answer).context("no answer came")?;
                Ok(String::from_utf8_lossy(&answer[..length]).into())
            }
        }
    }
}

/// One kind of request, which is made over and over.
pub struct Stream<'a> {
    client: &'a Client,
    frontend: Frontend,
    /// With none, each request opens a new flow.
    open_flow: Option<Flow>,
    allowed_backends: Vec<String>,
}

impl<'a> Stream<'a> {
    /// Each request opens a new flow, which one of `backends` must answer.
    pub fn of_new_flows(client: &'a Client, frontend: Frontend, backends: &[&str]) -> Self {
        Self {
            client,
            frontend,
            open_flow: None,
            allowed_backends: backends.iter().map(ToString::to_string).collect(),
        }
    }

    /// All requests use one flow, which must stay with `backend`. Opens flows until one reaches it.
    pub fn of_one_flow(client: &'a Client, frontend: Frontend, backend: &str) -> Result<Self> {
        let mut stream = Self::of_new_flows(client, frontend, &[backend]);
        let what = format!("a flow by {frontend:?} to {backend}");
        wait_until(&what, WAIT_TIMEOUT, || {
            let flow = stream.open_flow.insert(Flow::open(client, frontend)?);
            Ok(flow.request()? == backend)
        })?;
        Ok(stream)
    }

    fn request(&mut self) -> Result<()> {
        let frontend = self.frontend;
        let (kind, answer) = match &mut self.open_flow {
            Some(flow) => ("an open", flow.request()),
            None => {
                let flow = Flow::open(self.client, frontend);
                ("a new", flow.and_then(|mut flow| flow.request()))
            }
        };
        let client = self.client.netns().role();
        let described = || format!("{kind} flow from {client} to {frontend:?}");
        let backend = answer.with_context(|| described() + " failed")?;
        let allowed = self.allowed_backends.contains(&backend);
        ensure!(allowed, "{} reached {backend}", described());
        Ok(())
    }
}

/// The progress of [`without_loss`].
#[derive(Default)]
pub struct Traffic {
    /// How often every stream has made a request.
    rounds: AtomicUsize,
    ended: AtomicBool,
}

impl Traffic {
    /// Waits until every stream has made several more requests.
    pub fn wait_for_more(&self) -> Result<()> {
        let enough = self.rounds.load(Ordering::Relaxed) + 8;
        wait_until("more requests", WAIT_TIMEOUT, || {
            Ok(self.rounds.load(Ordering::Relaxed) >= enough || self.ended.load(Ordering::Relaxed))
        })
    }
}

/// Ends the traffic when either side stops, also by a panic.
struct EndOnDrop<'a>(&'a Traffic);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.ended.store(true, Ordering::Relaxed);
    }
}

/// Runs `work` while `streams` take turns at making requests. Fails if any request does.
pub fn without_loss(
    streams: &mut [Stream<'_>],
    work: impl FnOnce(&Traffic) -> Result<()>,
) -> Result<()> {
    let traffic = &Traffic::default();
    std::thread::scope(|scope| {
        let end = EndOnDrop(traffic);
        let requests = scope.spawn(|| {
            let _end = EndOnDrop(traffic);
            while !traffic.ended.load(Ordering::Relaxed) {
                for stream in &mut *streams {
                    stream.request()?;
                    sleep(PAUSE_BETWEEN_REQUESTS);
                }
                traffic.rounds.fetch_add(1, Ordering::Relaxed);
            }
            anyhow::Ok(())
        });
        let worked = (traffic.wait_for_more())
            .and_then(|()| work(traffic))
            .and_then(|()| traffic.wait_for_more());
        drop(end);
        requests.join().expect("requests do not panic").and(worked)
    })
}
