//! The HTTP/JSON API on the Unix socket. It has its own thread, so that a large answer or a slow
//! client never holds up control. It reads by asking control, and writes by asking the editor.

mod answers;
mod bulk;
mod clients;
pub mod connections;
mod drains;
mod events;
mod failure;
mod handlers;
mod openapi;
mod reading;
mod route;
mod routes;
mod stream;
mod tcp;

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::runtime::{Builder, Runtime};

use self::clients::LIMITS;
pub use self::failure::{MAX_BODY_BYTES, body_too_large, cause_of};
pub use self::openapi::openapi;
pub use self::tcp::Listener;
use crate::message::Daemon;

/// The owner and the group may connect.
const SOCKET_MODE: u32 = 0o660;
/// Connections that the kernel holds until they are accepted. Beyond it, it drops a health check's too.
const BACKLOG: u16 = 4096;

pub fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("api.sock")
}

/// The running API. Dropping it closes its connections and removes the socket.
#[derive(Debug)]
pub struct Server {
    path: PathBuf,
    runtime: Option<Runtime>,
}

/// Starts the API. The caller holds the lock of `run_dir`, so a socket found there is stale.
pub fn serve(run_dir: &Path, daemon: Daemon) -> anyhow::Result<(Server, Listener)> {
    let mut server = Server {
        path: socket_path(run_dir),
        runtime: None,
    };
    let listener = listen(&server.path)
        .with_context(|| format!("cannot listen on {}", server.path.display()))?;
    let queue = bulk::Queue::default();
    let read_only = routes::read_only(daemon.clone(), queue.clone());
    let router = routes::trusted(daemon, queue);
    let mut builder = Builder::new_multi_thread();
    let runtime = builder
        .worker_threads(1)
        .thread_name("api")
        .enable_all()
        .build();
    let runtime = server
        .runtime
        .insert(runtime.context("cannot start the API")?)
        .handle()
        .clone();
    let _entered = runtime.enter();
    let listener = tokio::net::UnixListener::from_std(listener).context("cannot start the API")?;
    runtime.spawn(connections::serve(listener, router, LIMITS));
    Ok((server, Listener::new(runtime.clone(), read_only)))
}

fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    let address = SocketAddrUnix::new(path)
        .context("a socket's path has at most 107 bytes; choose a shorter --run-dir")?;
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::bind(&socket, &address)?;
    // Nobody can connect before `listen`, so the umask opens no window.
    fs::set_permissions(path, Permissions::from_mode(SOCKET_MODE))?;
    rustix::net::listen(&socket, BACKLOG.into())?;
    Ok(socket.into())
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}
