//! A client behind the checking host, which connects to each pool's VIP in turn.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::backends::{self, POOL_SIZE};
use super::connections::{ConnectionRecord, Outcome};
use crate::bench::CHECKER;
use crate::{Lab, Netns};

pub const CONNECTIONS_PER_SECOND: u32 = 50;
/// For connecting, and again for the answer. A SYN that is lost is sent once more within it.
const CONNECTION_TIMEOUT: Duration = Duration::from_millis(2500);
/// Each is used again only long after the kernel has forgotten its last connection.
const SOURCE_PORTS: Range<u16> = 2000..32_000;

/// A connection that fails cannot tell which backend it was sent to, so the balancer's host notes
/// that for each source port.
fn tracing_table(client_port: &str) -> String {
    format!(
        r#"table ip soak {{
            set forwarded {{ type inet_service . ipv4_addr; flags dynamic, timeout; timeout 30s; }}
            chain forward {{
                type filter hook forward priority 0;
                iifname "{client_port}" update @forwarded {{ tcp sport . ip daddr }}
            }}
        }}"#
    )
}

struct Attempt {
    time: Range<Instant>,
    pool: usize,
    source_port: u16,
    answerer: Option<usize>,
}

/// It connects until it is dropped.
pub struct VipClient {
    connections: Receiver<Result<ConnectionRecord>>,
    _running: Arc<()>,
}

impl VipClient {
    pub fn start(lab: &Lab, backends: usize) -> Result<Self> {
        let client = lab.add_client(CHECKER)?;
        let balancer = lab.host(CHECKER).netns().clone();
        balancer.nft(&tracing_table(client.host_port()))?;
        let (sender, connections) = mpsc::channel();
        let running = Arc::new(());
        let still_running = Arc::downgrade(&running);
        let pools = backends.div_ceil(POOL_SIZE);
        // A thread starts in the namespace of the thread that starts it.
        client.netns().enter(|| {
            Ok(std::thread::spawn(move || {
                let end = keep_connecting(pools, &balancer, &sender, &still_running);
                end.map_err(|error| drop(sender.send(Err(error))))
            }))
        })?;
        Ok(Self {
            connections,
            _running: running,
        })
    }

    /// The connections that have ended so far, except those of the last second.
    pub fn take(&self) -> Result<Vec<ConnectionRecord>> {
        let connections: Result<_> = self.connections.try_iter().collect();
        connections.context("the client has stopped")
    }
}

fn keep_connecting(
    pools: usize,
    balancer: &Netns,
    sender: &Sender<Result<ConnectionRecord>>,
    running: &Weak<()>,
) -> Result<()> {
    let (finished, attempts) = mpsc::channel();
    let mut targets = (0..pools).cycle().zip(SOURCE_PORTS.cycle());
    while running.strong_count() > 0 {
        for (pool, source_port) in targets.by_ref().take(CONNECTIONS_PER_SECOND as usize) {
            let (finished, socket) = (finished.clone(), open_socket(source_port)?);
            std::thread::spawn(move || {
                let started = Instant::now();
                let answerer = request(socket, backends::frontend(pool)).ok();
                let time = started..Instant::now();
                let _ = finished.send(Attempt {
                    time,
                    pool,
                    source_port,
                    answerer,
                });
            });
            sleep(Duration::from_secs(1) / CONNECTIONS_PER_SECOND);
        }
        let attempts: Vec<_> = attempts.try_iter().collect();
        let forwarded = match attempts.iter().all(|it| it.answerer.is_some()) {
            true => HashMap::new(),
            false => forwarded_to(balancer)?,
        };
        for Attempt {
            time,
            pool,
            source_port,
            answerer,
        } in attempts
        {
            let outcome = match (answerer, forwarded.get(&source_port)) {
                (Some(id), _) => Outcome::Answered(id),
                (None, Some(&id)) => Outcome::Failed(id),
                (None, None) => Outcome::NotForwarded,
            };
            let _ = sender.send(Ok(ConnectionRecord {
                time,
                pool,
                outcome,
            }));
        }
    }
    Ok(())
}

fn open_socket(source_port: u16) -> Result<TcpStream> {
    let socket = net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    net::bind(
        &socket,
        &SocketAddr::from((Ipv4Addr::UNSPECIFIED, source_port)),
    )?;
    // The timeout for sending also ends `connect`.
    for direction in [Timeout::Send, Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, direction, Some(CONNECTION_TIMEOUT))?;
    }
    // Closing with an RST ends the conntrack entry as soon as a probe's ends.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok(socket.into())
}

/// Gives the number of the backend that answers.
fn request(socket: TcpStream, frontend: SocketAddr) -> Result<usize> {
    // A connect that a signal interrupts goes on, and calling it again waits for it.
    rustix::io::retry_on_intr(|| net::connect(&socket, &frontend))?;
    let mut answer = String::new();
    BufReader::new(socket).read_line(&mut answer)?;
    Ok(answer.trim_end().parse()?)
}

/// The backend to which each recent source port was sent.
fn forwarded_to(balancer: &Netns) -> Result<HashMap<u16, usize>> {
    let listing = balancer.nft("list set ip soak forwarded")?;
    let words: Vec<_> = listing.split_whitespace().collect();
    let element = |words: &[&str]| match *words {
        [port, ".", ip] => Some((port.parse().ok()?, backends::id_at(ip.parse().ok()?)?)),
        _ => None,
    };
    Ok(words.windows(3).filter_map(element).collect())
}
