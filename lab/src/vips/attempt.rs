//! One connection to a VIP, which gets a single SYN.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};

use crate::listener::NAME_AND_PEER;

/// Linux repeats a SYN after 1 s, which would hide the loss of the first. Only kernels answer a
/// SYN, so a busy machine does not delay that.
const SYN_TIMEOUT: Duration = Duration::from_millis(950);
/// A thread of the lab writes the answer, and a busy machine can delay that.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// Who served a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Such as `b11`.
    pub backend: String,
    /// What the backend saw the connection come from, which tells the host that balanced it.
    pub from: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Served(Answer),
    /// Its SYN had no answer, or was refused, for this reason.
    Lost(String),
    /// It was established, and then its request had no answer, for this reason.
    Cut(String),
}

/// Connects from the calling thread's namespace, and asks the backend who it is.
pub(super) fn attempt(to: SocketAddr) -> Outcome {
    outcome(send_syn(to))
}

fn outcome(stream: Result<TcpStream>) -> Outcome {
    match stream.and_then(wait_handshake).map(|stream| ask(&stream)) {
        Ok(Ok(answer)) => Outcome::Served(answer),
        Ok(Err(error)) => Outcome::Cut(format!("{error:#}")),
        Err(error) => Outcome::Lost(format!("{error:#}")),
    }
}

fn send_syn(to: SocketAddr) -> Result<TcpStream> {
    let family = match to {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = socket_with(family, SocketType::STREAM, flags, None)?;
    match connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// Unlike `TcpStream::connect_timeout`, it gives the same result if this thread runs late.
fn wait_handshake(stream: TcpStream) -> Result<TcpStream> {
    let timeout = Timespec::try_from(SYN_TIMEOUT)?;
    let ready =
        retry_on_intr(|| poll(&mut [PollFd::new(&stream, PollFlags::OUT)], Some(&timeout)))?;
    anyhow::ensure!(ready > 0, "its SYN had no answer");
    match sockopt::socket_error(&stream)? {
        // A reset of the SYN is `CONNREFUSED`, so this one came after the handshake.
        Ok(()) | Err(Errno::CONNRESET) => Ok(stream),
        Err(error) => Err(error.into()),
    }
}

fn ask(mut stream: &TcpStream) -> Result<Answer> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    stream.write_all(format!("{NAME_AND_PEER}\n").as_bytes())?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    let words = line.trim_end().split_once(' ');
    let (backend, from) = words.with_context(|| format!("the answer is {line:?}"))?;
    Ok(Answer {
        backend: backend.to_owned(),
        from: from.parse()?,
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_reset_after_the_handshake_is_a_cut_however_late_it_is_read_and_a_refusal_is_a_loss()
    -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let to = listener.local_addr()?;
        let stream = send_syn(to)?;
        let (accepted, _) = listener.accept()?;
        sockopt::set_socket_linger(&accepted, Some(Duration::ZERO))?;
        drop(accepted);
        let timeout = Timespec::try_from(ANSWER_TIMEOUT)?;
        poll(&mut [PollFd::new(&stream, PollFlags::ERR)], Some(&timeout))?;
        assert!(matches!(outcome(Ok(stream)), Outcome::Cut(_)));

        // A close would leave it listening in any process that another test is just starting.
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Read)?;
        assert!(matches!(attempt(to), Outcome::Lost(_)));
        Ok(())
    }
}
