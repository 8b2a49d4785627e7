//! Reads the kernel's tables with the parser of its events.

use std::io;
use std::ops::ControlFlow;

use netlink_packet_core::{Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::framing::{HEADER, MAX_DATAGRAM, Message, configure, messages, unless_absent};

/// How often a dump that the kernel marks as interrupted is tried.
const DUMP_ATTEMPTS: usize = 8;

/// An `RTM_GET*` message, without its netlink header.
pub(super) struct Query {
    pub kind: u16,
    pub payload: Vec<u8>,
}

impl From<RouteNetlinkMessage> for Query {
    fn from(message: RouteNetlinkMessage) -> Self {
        let mut payload = vec![0; message.buffer_len()];
        message.emit(&mut payload);
        Self {
            kind: message.message_type(),
            payload,
        }
    }
}

/// Each call blocks, for seconds if another process holds the kernel's routing lock.
pub(crate) struct TableReader {
    socket: netlink_sys::Socket,
    buffer: Vec<u8>,
}

impl TableReader {
    pub fn open() -> io::Result<Self> {
        Self::with_pieces_of(MAX_DATAGRAM)
    }

    /// The kernel cuts a dump into pieces that fit the reader's buffer, and are at most 32 KiB unless
    /// one object is larger.
    pub fn with_pieces_of(bytes: usize) -> io::Result<Self> {
        Self::of_protocol(NETLINK_ROUTE, bytes)
    }

    pub(super) fn of_protocol(protocol: isize, bytes: usize) -> io::Result<Self> {
        let mut socket = netlink_sys::Socket::new(protocol)?;
        configure(&mut socket)?;
        let buffer = Vec::with_capacity(bytes);
        Ok(Self { socket, buffer })
    }

    fn receive(&mut self) -> io::Result<impl Iterator<Item = Message<'_>>> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, 0) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(messages(&self.buffer))
    }

    /// Returns whether the reply is whole: neither interrupted by a change nor broken off.
    fn exchange(
        &mut self,
        query: &Query,
        flags: u16,
        mut each: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<bool> {
        let mut datagram = [&[0; HEADER][..], &query.payload].concat();
        let length = datagram.len() as u32;
        let mut header = NetlinkBuffer::new(&mut datagram);
        header.set_length(length);
        header.set_message_type(query.kind);
        header.set_flags(NLM_F_REQUEST | flags);
        self.socket.send(&datagram, 0)?;

        let mut whole = true;
        loop {
            for message in self.receive()? {
                whole &= !message.is_interrupted();
                if message.is_last() {
                    return message.verdict().map(|()| whole);
                }
                if each(message.payload).is_break() {
                    return Ok(false);
                }
            }
        }
    }

    /// Asks for one object, which may not exist.
    pub(super) fn get<T>(
        &mut self,
        query: impl Into<Query>,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let mut found = None;
        unless_absent(self.exchange(&query.into(), NLM_F_ACK, |payload| {
            found = parse(payload);
            ControlFlow::Continue(())
        }))?;
        Ok(found)
    }

    /// Dumps a table of any size. After a break the reader is of no further use.
    pub(super) fn stream(
        &mut self,
        query: &Query,
        each: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<bool> {
        self.exchange(query, NLM_F_DUMP, each)
    }

    /// Dumps a table, again if it changed meanwhile, and keeps what `parse` accepts.
    pub(super) fn dump<T>(
        &mut self,
        query: impl Into<Query>,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let query = query.into();
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            let whole = self.stream(&query, |payload| {
                found.extend(parse(payload));
                ControlFlow::Continue(())
            })?;
            if whole {
                return Ok(found);
            }
        }
        Err(io::Error::other("the table keeps changing"))
    }
}
