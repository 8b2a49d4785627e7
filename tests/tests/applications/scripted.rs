//! A TCP server that does what no real one would.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use evpulse_lab::Backend;

/// What it does with a connection, once the first bytes of a request have come.
pub trait Script: Fn(&mut TcpStream) -> io::Result<()> + Send + Sync + 'static {}
impl<T: Fn(&mut TcpStream) -> io::Result<()> + Send + Sync + 'static> Script for T {}

/// Sends `bytes`, and closes with a FIN.
pub fn say(bytes: &'static [u8]) -> impl Script {
    move |stream: &mut TcpStream| {
        stream.write_all(bytes)?;
        stream.shutdown(Shutdown::Write)?;
        // Closing a socket that has unread data would send an RST.
        io::copy(stream, &mut io::sink()).map(drop)
    }
}

/// Sends `first`, and then `again` with a `pause` before each time, until the connection breaks.
pub fn repeat(first: &'static [u8], again: Vec<u8>, pause: Duration) -> impl Script {
    move |stream: &mut TcpStream| {
        stream.set_nodelay(true)?;
        stream.write_all(first)?;
        loop {
            thread::sleep(pause);
            stream.write_all(&again)?;
        }
    }
}

/// Closes with an RST.
pub fn reset(stream: &mut TcpStream) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_linger(
        stream,
        Some(Duration::ZERO),
    )?)
}

/// Listens in both families until it is dropped.
pub struct ScriptedServer {
    listener: Arc<TcpListener>,
    thread: Option<JoinHandle<()>>,
}

impl ScriptedServer {
    pub fn start(backend: &Backend, port: u16, script: impl Script) -> Result<Self> {
        let bind = || Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?);
        let listener = Arc::new(backend.netns().enter(bind)?);
        let (accepting, script) = (Arc::clone(&listener), Arc::new(script));
        let thread = Some(thread::spawn(move || {
            while let Ok((mut stream, _)) = accepting.accept() {
                let script = Arc::clone(&script);
                thread::spawn(move || {
                    // The thread must end even if its lab goes while the connection is open.
                    stream.set_read_timeout(Some(evpulse_lab::WAIT_TIMEOUT))?;
                    stream.set_write_timeout(Some(evpulse_lab::WAIT_TIMEOUT))?;
                    match stream.read(&mut [0; 4096])? {
                        0 => Ok(()),
                        _ => script(&mut stream),
                    }
                });
            }
        }));
        Ok(Self { listener, thread })
    }
}

impl Drop for ScriptedServer {
    fn drop(&mut self) {
        // This wakes the thread that waits in `accept`.
        let _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Read);
        drop(self.thread.take().map(JoinHandle::join));
    }
}
