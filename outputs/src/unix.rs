//! One exchange with a load balancer over its Unix socket, within one deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// A connection on which everything, connecting included, ends by the same deadline.
pub struct Exchange {
    stream: UnixStream,
    timeout: Duration,
    began: Instant,
}

impl Exchange {
    pub fn open(path: &Path, timeout: Duration) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let exchange = Self {
            stream: socket.into(),
            timeout,
            began: Instant::now(),
        };
        // A peer that has stopped accepting blocks `connect`, which obeys the timeout for writes.
        let address = SocketAddrUnix::new(path)?;
        exchange.within(|stream, left| {
            stream.set_write_timeout(Some(left))?;
            Ok(rustix::net::connect(stream, &address)?)
        })?;
        Ok(exchange)
    }

    fn within<T>(
        &self,
        mut step: impl FnMut(&UnixStream, Duration) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let left = self.timeout.saturating_sub(self.began.elapsed());
            if left.is_zero() {
                let message = format!("no answer came within {:?}", self.timeout);
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            let again = [ErrorKind::WouldBlock, ErrorKind::Interrupted];
            match step(&self.stream, left) {
                Err(error) if again.contains(&error.kind()) => {}
                outcome => return outcome,
            }
        }
    }
}

impl Read for Exchange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.within(|mut stream, left| {
            stream.set_read_timeout(Some(left))?;
            stream.read(buffer)
        })
    }
}

impl Write for Exchange {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.within(|mut stream, left| {
            stream.set_write_timeout(Some(left))?;
            stream.write(bytes)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Why a socket cannot be opened, and what to do. `owner` is the program that listens on it.
pub fn unreachable(error: &io::Error, owner: &str) -> anyhow::Error {
    let remedy = match error.kind() {
        ErrorKind::PermissionDenied => "let evpulse's user write to the socket".to_owned(),
        ErrorKind::TimedOut => format!("{owner} is frozen or overloaded"),
        _ => format!("check that {owner} runs, and listens there"),
    };
    anyhow::anyhow!("cannot connect: {error}; {remedy}")
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_peer_that_neither_answers_nor_accepts_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("unread.sock");
        let listener = UnixListener::bind(&path).unwrap();
        rustix::net::listen(&listener, 0).unwrap();
        let timeout = Duration::from_millis(500);

        let mut queued = Exchange::open(&path, timeout).unwrap();
        let unanswered = queued.read(&mut [0]).unwrap_err();
        assert_eq!(unanswered.kind(), ErrorKind::TimedOut);
        let unaccepted = Exchange::open(&path, timeout).err().unwrap();
        assert_eq!(unaccepted.kind(), ErrorKind::TimedOut);
    }
}
