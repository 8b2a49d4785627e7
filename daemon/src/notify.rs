//! Telling systemd how the daemon is doing: sd_notify(3). Without `NOTIFY_SOCKET` it does nothing.
//!
//! The sd-notify crate sends on a blocking socket, and the watchdog is fed from the thread that
//! renews leases. It does not take an abstract address either.

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use evpulse_engine::Time;
use rustix::time::{ClockId, clock_gettime};

pub fn ready() {
    send("READY=1");
}

pub fn reloading() {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    send(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
}

pub fn stopping() {
    send("STOPPING=1");
}

fn send(message: &str) {
    let Some(path) = env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let send = || {
        let address = match path.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&path)?,
        };
        let socket = UnixDatagram::unbound()?;
        // A manager that does not read must not stop control.
        socket.set_nonblocking(true)?;
        socket.send_to_addr(message.as_bytes(), &address)
    };
    if let Err(error) = send() {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}

/// The service manager's watchdog.
pub struct Watchdog {
    /// `None` if there is no watchdog.
    period: Option<Duration>,
    next: Time,
}

impl Watchdog {
    pub fn from_environment() -> Self {
        let number = |name| env::var(name).ok()?.parse::<u64>().ok();
        let ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let limit = number("WATCHDOG_USEC").filter(|_| ours);
        Self {
            period: limit.map(|limit| Duration::from_micros(limit / 4)),
            next: Time::ZERO,
        }
    }

    /// The probe loop made progress at this time. Nothing else feeds the watchdog.
    pub fn feed(&mut self, progress: Time) {
        if let Some(period) = self.period.filter(|_| progress >= self.next) {
            self.next = progress + period;
            send("WATCHDOG=1");
        }
    }
}
