//! A backend's service: real sockets that answer each line or datagram with the backend's name.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rustix::net::{RecvFlags, SendFlags};

use crate::lock;
use crate::netns::Netns;

/// The request whose answer also has the address that it came from, after a space.
pub(crate) const NAME_AND_PEER: &str = "name and peer";

/// With a full queue the kernel drops SYNs, and on a busy machine the accepting thread runs late.
const BACKLOG: i32 = 4096;

pub(crate) struct Service {
    name: String,
    listeners: Mutex<HashMap<SocketAddr, Arc<TcpListener>>>,
    udp: Mutex<HashMap<SocketAddr, UdpPort>>,
    connections: Mutex<Vec<Weak<TcpStream>>>,
    accepted: AtomicUsize,
}

/// Dropping it closes the port.
struct UdpPort {
    socket: Arc<UdpSocket>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for UdpPort {
    fn drop(&mut self) {
        // It reports that the socket is not connected, and wakes the thread all the same.
        let _ = rustix::net::shutdown(&*self.socket, rustix::net::Shutdown::Read);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl Service {
    pub fn new(name: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            listeners: Mutex::default(),
            udp: Mutex::default(),
            connections: Mutex::default(),
            accepted: AtomicUsize::new(0),
        })
    }

    pub fn listen(self: &Arc<Self>, netns: &Netns, address: SocketAddr) -> Result<()> {
        let listener = netns
            .enter(|| Ok(Arc::new(TcpListener::bind(address)?)))
            .with_context(|| format!("{} cannot listen on {address}", self.name))?;
        rustix::net::listen(&*listener, BACKLOG)?;
        lock(&self.listeners).insert(address, Arc::clone(&listener));
        let service = Arc::clone(self);
        std::thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                service.serve(Arc::new(stream));
            }
        });
        Ok(())
    }

    /// Refuses new connections from now on. Established ones live on.
    pub fn stop(&self, address: SocketAddr) -> Result<()> {
        let listener = lock(&self.listeners).remove(&address);
        close(&*listener.with_context(|| format!("{} is not listening on {address}", self.name))?)
    }

    pub fn listen_udp(&self, netns: &Netns, address: SocketAddr) -> Result<()> {
        let socket = netns
            .enter(|| Ok(Arc::new(UdpSocket::bind(address)?)))
            .with_context(|| format!("{} cannot bind UDP {address}", self.name))?;
        let (served, name) = (Arc::clone(&socket), self.name.clone());
        let thread = Some(std::thread::spawn(move || {
            // Once it is shut down, what is read has no sender.
            let receive = || rustix::net::recvfrom(&*served, &mut [0; 64], RecvFlags::empty());
            while let Ok((_, _, Some(from))) = rustix::io::retry_on_intr(receive) {
                let _ = rustix::net::sendto(&*served, name.as_bytes(), SendFlags::empty(), &from);
            }
        }));
        lock(&self.udp).insert(address, UdpPort { socket, thread });
        Ok(())
    }

    pub fn stop_udp(&self, address: SocketAddr) -> Result<()> {
        let port = lock(&self.udp).remove(&address).map(drop);
        port.with_context(|| format!("{} has not bound UDP {address}", self.name))
    }

    /// Stops every listener and ends every connection.
    pub fn close_sockets(&self) {
        lock(&self.udp).clear();
        for (_, listener) in lock(&self.listeners).drain() {
            let _ = close(&listener);
        }
        for stream in lock(&self.connections)
            .drain(..)
            .filter_map(|stream| stream.upgrade())
        {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }

    fn serve(&self, stream: Arc<TcpStream>) {
        self.accepted.fetch_add(1, Ordering::Relaxed);
        let mut connections = lock(&self.connections);
        connections.retain(|stream| stream.strong_count() > 0);
        connections.push(Arc::downgrade(&stream));
        let name = self.name.clone();
        std::thread::spawn(move || {
            let mut requests = BufReader::new(&*stream).split(b'\n');
            requests.try_for_each(|request| {
                let answer = match request? == NAME_AND_PEER.as_bytes() {
                    true => format!("{name} {}\n", stream.peer_addr()?.ip()),
                    false => format!("{name}\n"),
                };
                (&*stream).write_all(answer.as_bytes())
            })
        });
    }
}

/// Unlike dropping it, this closes the port at once and wakes the thread that waits in `accept`.
fn close(listener: &TcpListener) -> Result<()> {
    Ok(rustix::net::shutdown(
        listener,
        rustix::net::Shutdown::Read,
    )?)
}
