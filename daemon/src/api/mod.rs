//! The HTTP/JSON API on the Unix socket. It has its own thread, so that a large answer or a slow
//! client never holds up control. It reads by [`Request`] to control, and writes by [`Job`] to
//! the editor.

mod bodies;
mod bulk;
pub mod connections;
mod events;
mod request;
mod routes;
mod tcp;

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Context;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::sync::oneshot;

pub use self::bodies::*;
use self::connections::LIMITS;
pub use self::events::{Event, News};
pub use self::request::*;
pub use self::routes::Daemon;
pub use self::tcp::Listener;

/// The owner and the group may connect.
const SOCKET_MODE: u32 = 0o660;
const BACKLOG: i32 = 128;

pub const MAX_BODY_BYTES: usize = 8 << 20;
/// How long the editor may take over a job and those before it.
pub const EDIT_PATIENCE: Duration = Duration::from_secs(120);

pub fn too_large() -> String {
    let limit = MAX_BODY_BYTES >> 20;
    format!("a request has at most {limit} MiB; send the objects in several")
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
pub fn serve(run_dir: &Path, daemon: Daemon) -> anyhow::Result<(Server, Listener)> {
    let mut server = Server {
        path: socket_path(run_dir),
        running: None,
    };
    let listener = listen(&server.path)
        .with_context(|| format!("cannot listen on {}", server.path.display()))?;
    let queue = bulk::Queue::default();
    let read_only = routes::read_only(routes::router(daemon.clone(), queue.clone()));
    let router = routes::router(daemon, queue);
    let (stop, stopped) = oneshot::channel();
    let (ready, started) = std::sync::mpsc::channel();
    // The runtime is made on its thread, since one cannot be dropped inside the caller's.
    let thread = thread::Builder::new().name("api".into()).spawn(move || {
        let start = || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                // Its only other threads are those that write large answers.
                .thread_name("answers")
                .on_thread_start(crate::priority::lower)
                .build()?;
            let listener =
                runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
            runtime.spawn(connections::serve(listener, router, LIMITS));
            std::io::Result::Ok(runtime)
        };
        match start() {
            Ok(runtime) => {
                let _ = ready.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
                runtime.shutdown_background();
            }
            Err(error) => drop(ready.send(Err(error))),
        }
    })?;
    server.running = Some((stop, thread));
    let runtime = started.recv()?.context("cannot start the API")?;
    Ok((server, Listener::new(runtime, read_only)))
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
