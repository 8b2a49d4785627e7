//! A backend's service: real TCP listeners that answer each line with the backend's name.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};

use crate::lock;
use crate::netns::Netns;

pub(crate) struct Service {
    name: String,
    listeners: Mutex<HashMap<SocketAddr, Arc<TcpListener>>>,
    connections: Mutex<Vec<Weak<TcpStream>>>,
    accepted: AtomicUsize,
}

impl Service {
    pub fn new(name: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            listeners: Mutex::default(),
            connections: Mutex::default(),
            accepted: AtomicUsize::new(0),
        })
    }

    pub fn listen(self: &Arc<Self>, netns: &Netns, address: SocketAddr) -> Result<()> {
        let listener = netns
            .enter(|| Ok(Arc::new(TcpListener::bind(address)?)))
            .with_context(|| format!("{} cannot listen on {address}", self.name))?;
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

    /// Stops every listener and ends every connection.
    pub fn hang_up(&self) {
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
        let answer = format!("{}\n", self.name);
        std::thread::spawn(move || {
            BufReader::new(&*stream)
                .split(b'\n')
                .try_for_each(|request| {
                    request.and_then(|_| (&*stream).write_all(answer.as_bytes()))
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
