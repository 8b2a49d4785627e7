//! The backends' listeners. Each answers a connection with its backend's number, and closes it.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use rustix::event::epoll;

use crate::lock;

struct Sockets {
    ready: OwnedFd,
    /// By backend number. A socket leaves `ready` when it is closed.
    listeners: Mutex<Vec<Option<TcpListener>>>,
}

/// One thread serves them all, until this is dropped.
pub struct Listeners(Arc<Sockets>);

impl Listeners {
    pub fn start(backends: usize) -> Result<Self> {
        let sockets = Arc::new(Sockets {
            ready: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            listeners: Mutex::new((0..backends).map(|_| None).collect()),
        });
        let (weak, timeout) = (Arc::downgrade(&sockets), Duration::from_secs(1).try_into()?);
        std::thread::spawn(move || {
            let mut events = Vec::with_capacity(64);
            while let Some(sockets) = weak.upgrade() {
                let room = rustix::buffer::spare_capacity(&mut events);
                // An interrupted wait has no events.
                let _ = epoll::wait(&sockets.ready, room, Some(&timeout));
                for id in events.drain(..).map(|event| event.data.u64() as usize) {
                    let accepted = lock(&sockets.listeners)[id]
                        .as_ref()
                        .map(TcpListener::accept);
                    if let Some(Ok((mut stream, _))) = accepted {
                        // The client records an answer that does not reach it.
                        let _ = stream.write_all(format!("{id}\n").as_bytes());
                    }
                }
            }
        });
        Ok(Self(sockets))
    }

    /// Listens in the namespace of the calling thread.
    pub fn open(&self, id: usize, address: SocketAddr) -> Result<()> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let data = epoll::EventData::new_u64(id as u64);
        epoll::add(&self.0.ready, &listener, data, epoll::EventFlags::IN)?;
        lock(&self.0.listeners)[id] = Some(listener);
        Ok(())
    }

    pub fn close(&self, ids: &[usize]) {
        for &id in ids {
            lock(&self.0.listeners)[id] = None;
        }
    }
}
