//! The socket on which the kernel's events arrive.

use std::future::poll_fn;
use std::io;

use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{AsyncSocket, TokioSocket};
use rustix::net::sockopt;

use super::framing::{MAX_DATAGRAM, Message, messages};

/// A subscription to everything that the view is made from.
pub(crate) struct Listener {
    socket: TokioSocket,
    buffer: Vec<u8>,
    /// How the receive that ended a wait went. Its datagram is in the buffer.
    held: Option<io::Result<()>>,
}

impl Listener {
    const GROUPS: [u32; 10] = [
        libc::RTNLGRP_LINK,
        libc::RTNLGRP_BRVLAN,
        libc::RTNLGRP_NEIGH,
        libc::RTNLGRP_NEXTHOP,
        libc::RTNLGRP_IPV4_IFADDR,
        libc::RTNLGRP_IPV6_IFADDR,
        libc::RTNLGRP_IPV4_ROUTE,
        libc::RTNLGRP_IPV6_ROUTE,
        libc::RTNLGRP_IPV4_RULE,
        libc::RTNLGRP_IPV6_RULE,
    ];

    /// The kernel queues `buffer_bytes` of events, from the first one on.
    pub fn open(buffer_bytes: usize) -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind_auto()?;
        let listener = Self {
            socket,
            buffer: Vec::with_capacity(MAX_DATAGRAM),
            held: None,
        };
        listener.set_buffer(buffer_bytes)?;
        for group in Self::GROUPS {
            listener.socket.socket_ref().add_membership(group)?;
        }
        Ok(listener)
    }

    /// Going past `net.core.rmem_max` needs CAP_NET_ADMIN; without it, that is the limit.
    pub fn set_buffer(&self, bytes: usize) -> io::Result<()> {
        let socket = self.socket.socket_ref();
        sockopt::set_socket_recv_buffer_size_force(socket, bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(socket, bytes))
            .map_err(io::Error::from)
    }

    /// Waits until `receive` has something. Cancel-safe.
    pub async fn wait(&mut self) {
        if self.held.is_none() {
            self.buffer.clear();
            let received = poll_fn(|context| self.socket.poll_recv(context, &mut self.buffer));
            self.held = Some(received.await);
        }
    }

    /// Asks the socket itself, not the runtime, so `WouldBlock` proves that no event is waiting.
    pub fn receive(&mut self) -> io::Result<impl Iterator<Item = Message<'_>>> {
        self.held.take().unwrap_or_else(|| {
            self.buffer.clear();
            self.socket.socket_ref().recv(&mut self.buffer, 0).map(drop)
        })?;
        Ok(messages(&self.buffer))
    }
}
