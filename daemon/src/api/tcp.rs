//! The read-only listener of `[http]`, which follows the config.

use std::io;
use std::net::SocketAddr;

use anyhow::Context;
use axum::Router;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::clients::LIMITS;
use super::{BACKLOG, connections};

/// What the kernel takes of an answer beyond what is under way. By default that is up to 4 MiB for
/// each stalled reader.
const UNSENT_SOCKET_BYTES: u32 = 64 << 10;

#[derive(Debug)]
pub struct Listener {
    runtime: Handle,
    router: Router,
    serving: Option<(SocketAddr, JoinHandle<()>)>,
}

impl Listener {
    pub(super) fn new(runtime: Handle, router: Router) -> Self {
        Self {
            runtime,
            router,
            serving: None,
        }
    }

    /// Listens at `wanted` and nowhere else, and closes the old address's connections. On failure it
    /// listens where it did. It blocks.
    pub fn move_to(&mut self, wanted: Option<SocketAddr>) -> anyhow::Result<()> {
        let old = self.serving.as_ref().map(|(address, _)| *address);
        if old == wanted {
            return Ok(());
        }
        // The old socket goes first, since the new one may want its port.
        if let Some((_, task)) = self.serving.take() {
            task.abort();
            let _ = self.runtime.block_on(task);
        }
        self.open(wanted).inspect_err(|_| {
            if let Err(error) = self.open(old) {
                tracing::error!("{error:#}");
            }
        })
    }

    fn open(&mut self, address: Option<SocketAddr>) -> anyhow::Result<()> {
        let Some(address) = address else {
            return Ok(());
        };
        let _entered = self.runtime.enter();
        let listener =
            listen(address).with_context(|| format!("http: cannot listen on {address}"))?;
        let serve = connections::serve(listener, self.router.clone(), LIMITS);
        let task = self.runtime.spawn(serve);
        self.serving = Some((address, task));
        Ok(())
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    // Connections inherit it.
    SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_SOCKET_BYTES)?;
    socket.bind(address)?;
    socket.listen(BACKLOG.into())
}
