//! A blocking netlink socket to netfilter, and the requests that nftables and conntrack take.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use evpulse_netlink::framing;
pub use evpulse_netlink::framing::attributes;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

pub const CREATE: u16 = 0x400;
pub const DUMP: u16 = 0x300;
const REQUEST: u16 = 1;
const NESTED: u16 = 0x8000;
/// The kernel puts at most 32 KiB of a dump in one datagram.
const DATAGRAM: usize = 64 << 10;
const DUMP_ATTEMPTS: usize = 3;

/// Messages to be sent in one datagram.
#[derive(Default)]
pub struct Request(Vec<u8>);

impl Request {
    /// Adds a message with the protocol's own `header`, then whatever `attributes` adds.
    pub fn message(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: impl FnOnce(&mut Self),
    ) -> &mut Self {
        let start = self.0.len();
        self.0.extend([0; 4]);
        self.0.extend(kind.to_ne_bytes());
        self.0.extend((flags | REQUEST).to_ne_bytes());
        self.0.extend([0; 8]);
        self.0.extend(header);
        attributes(self);
        let length = (self.0.len() - start) as u32;
        self.0[start..][..4].copy_from_slice(&length.to_ne_bytes());
        self
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |request| request.0.extend_from_slice(value));
    }

    /// Adds attributes as the kernel gave them.
    pub fn copy(&mut self, attributes: &[u8]) {
        self.0.extend_from_slice(attributes);
    }

    pub fn text(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |request| request.0.extend(value.bytes().chain([0])));
    }

    /// Adds an attribute that holds others, of less than 64 KiB together.
    pub fn nested(&mut self, kind: u16, attributes: impl FnOnce(&mut Self)) {
        self.attribute(kind | NESTED, attributes);
    }

    fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 2]);
        self.0.extend(kind.to_ne_bytes());
        value(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..][..2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }
}

pub struct Socket {
    fd: OwnedFd,
    buffer: Vec<u8>,
    /// The kernel's table changed during the last dump, which may have skipped or repeated rows.
    interrupted: bool,
}

impl Socket {
    pub fn open() -> io::Result<Self> {
        framing::open_netfilter().map(Self::new)
    }

    fn new(fd: OwnedFd) -> Self {
        Self {
            fd,
            buffer: vec![0; DATAGRAM],
            interrupted: false,
        }
    }

    /// Sends messages that the kernel answers only if they fail.
    pub fn command(&mut self, request: &Request) -> io::Result<()> {
        self.send(request)?;
        // The kernel works within the send, so any error is queued by now.
        match self.receive(RecvFlags::DONTWAIT, &mut |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            result => result.map(drop),
        }
    }

    /// Sends one message and hands the body of each answer to `each`.
    pub fn query(&mut self, request: &Request, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.send(request)?;
        self.interrupted = false;
        while self.receive(RecvFlags::empty(), &mut each)? {}
        Ok(())
    }

    /// The bodies of all answers. An interrupted dump is repeated, but where others never stop
    /// committing, the last one must do.
    pub fn answers(&mut self, request: &Request) -> io::Result<Vec<Vec<u8>>> {
        let mut bodies = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            bodies.clear();
            self.query(request, |body| bodies.push(body.to_vec()))?;
            if !self.interrupted {
                break;
            }
        }
        Ok(bodies)
    }

    fn send(&self, request: &Request) -> io::Result<()> {
        let send = || net::send(&self.fd, &request.0, SendFlags::empty());
        match send() {
            // A transaction cannot be split, so the buffer grows to hold it.
            Err(Errno::MSGSIZE) => {
                net::sockopt::set_socket_send_buffer_size_force(&self.fd, request.0.len())?;
                send()?
            }
            result => result?,
        };
        Ok(())
    }

    /// Reads one datagram, and says whether more are to come.
    fn receive(&mut self, flags: RecvFlags, each: &mut impl FnMut(&[u8])) -> io::Result<bool> {
        let (length, _) =
            rustix::io::retry_on_intr(|| net::recv(&self.fd, &mut self.buffer[..], flags))?;
        let mut more = None;
        for message in framing::messages(&self.buffer[..length]) {
            self.interrupted |= message.is_interrupted();
            if message.is_last() {
                return message.verdict().map(|()| false);
            }
            each(message.payload);
            more = Some(message.is_part());
        }
        more.ok_or_else(|| Errno::BADMSG.into())
    }
}

pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

/// The value of an attribute of a fixed size.
pub fn array<const N: usize>(bytes: &[u8], wanted: u16) -> Option<[u8; N]> {
    attribute(bytes, wanted)?.try_into().ok()
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn an_interrupted_dump_is_repeated_a_few_times() -> io::Result<()> {
        const MULTIPART: u16 = 2;
        const DONE: u16 = 3;
        const BAD: u16 = 0x10;
        // The flags of each dump's row and of its end, and which dump is taken.
        for (dumps, taken) in [
            ([(0, 0), (0, 0), (0, 0)], 0),
            ([(BAD, 0), (0, 0), (0, 0)], 1),
            ([(0, BAD), (0, 0), (0, 0)], 1),
            ([(BAD, 0), (BAD, 0), (BAD, 0)], 2),
        ] {
            let (ours, kernel) = UnixDatagram::pair()?;
            ours.set_nonblocking(true)?;
            for (number, (row, end)) in (0..).zip(dumps) {
                let mut dump = Request::default();
                dump.message(16, MULTIPART | row, &[number; 4], |_| {});
                kernel.send(&dump.message(DONE, MULTIPART | end, &[], |_| {}).0)?;
            }
            let answers = Socket::new(ours.into()).answers(&Request::default())?;
            assert_eq!(answers, [[taken; 4]]);
        }
        Ok(())
    }
}
