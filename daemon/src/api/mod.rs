//! The HTTP/JSON API on the Unix socket. It has its own thread, so that a large answer or a slow
//! client never holds up control, which it asks for everything by [`Request`].

mod routes;

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::Context;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::status::Status;

/// The owner and the group may connect.
const SOCKET_MODE: u32 = 0o660;
const BACKLOG: i32 = 128;

/// What the API asks of control.
#[derive(Debug)]
pub enum Request {
    /// The status with every pool, or with one. The reply is `None` if there is no such pool.
    Status {
        pool: Option<String>,
        reply: oneshot::Sender<Option<Status>>,
    },
}

/// The body of every answer that is not a success.
#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

pub fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("api.sock")
}

/// The running API. Dropping it closes its connections and removes the socket.
#[derive(Debug)]
pub struct Server {
    path: PathBuf,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// Starts the API. The caller holds the lock of `run_dir`, so a socket found there is stale.
pub fn serve(run_dir: &Path, requests: mpsc::Sender<Request>) -> anyhow::Result<Server> {
    let mut server = Server {
        path: socket_path(run_dir),
        running: None,
    };
    let listener = listen(&server.path)
        .with_context(|| format!("cannot listen on {}", server.path.display()))?;
    let (stop, stopped) = oneshot::channel();
    let (ready, started) = std::sync::mpsc::channel();
    // The runtime is made on its thread, since one cannot be dropped inside the caller's.
    let thread = thread::Builder::new().name("api".into()).spawn(move || {
        let start = || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let listener =
                runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
            runtime.spawn(async { axum::serve(listener, routes::router(requests)).await });
            std::io::Result::Ok(runtime)
        };
        match start() {
            Ok(runtime) => {
                let _ = ready.send(Ok(()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => drop(ready.send(Err(error))),
        }
    })?;
    server.running = Some((stop, thread));
    started.recv()?.context("cannot start the API")?;
    Ok(server)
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
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
