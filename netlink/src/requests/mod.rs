//! Changes and lookups, through rtnetlink.

mod routes;

use std::io;

use futures_util::StreamExt;
use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage::{self, GetNeighbour, NewNeighbour};
use netlink_sys::AsyncSocket;
use tokio::runtime::{self, Runtime};

pub(crate) use self::routes::NextHops;
use crate::wire::framing::{HEADER, configure, refusal, unless_absent};
use crate::wire::{Entry, Selector};

/// An rtnetlink connection with a runtime of its own. The kernel serves a request inside the
/// sender's system call, so each call blocks, and a shared runtime would be blocked with it.
pub(crate) struct Requests {
    handle: rtnetlink::Handle,
    runtime: Runtime,
}

impl Requests {
    pub fn open() -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        let (mut connection, handle, _) =
            runtime.block_on(async { rtnetlink::new_connection() })?;
        configure(connection.socket_mut().socket_mut())?;
        connection.set_forward_ack(true);
        runtime.spawn(connection);
        Ok(Self { handle, runtime })
    }

    /// Waits for the kernel's acknowledgement, and returns the reply that came before it.
    fn exchange(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Option<RouteNetlinkMessage>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        let mut responses = self.handle.request(request).map_err(io::Error::other)?;
        let mut reply = None;
        while let Some(response) = self.runtime.block_on(responses.next()) {
            match response.payload {
                NetlinkPayload::InnerMessage(message) => reply = Some(message),
                NetlinkPayload::Error(ack) if ack.code.is_none() => return Ok(reply),
                NetlinkPayload::Error(error) => {
                    let details = error.header.get(HEADER..).unwrap_or_default();
                    return Err(refusal(error.raw_code(), response.header.flags, details));
                }
                _ => {}
            }
        }
        Err(io::Error::other("the kernel sent no acknowledgement"))
    }

    /// `flags` are those of `NLM_F_CREATE`, `NLM_F_EXCL` and `NLM_F_REPLACE` that apply.
    pub fn change(&mut self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(message, flags).map(drop)
    }

    /// Deletes an object, which may be gone already.
    pub fn delete(&mut self, message: RouteNetlinkMessage) -> io::Result<()> {
        unless_absent(self.exchange(message, 0)).map(drop)
    }

    /// Asks for one object, which may not exist.
    fn get(&mut self, message: RouteNetlinkMessage) -> io::Result<Option<RouteNetlinkMessage>> {
        // rtnetlink drops a reply that it cannot decode, which must not pass for an absent object.
        let undecodable = || io::Error::other("the kernel's reply cannot be decoded");
        let reply = unless_absent(self.exchange(message, 0))?;
        reply.map(|reply| reply.ok_or_else(undecodable)).transpose()
    }

    /// Looks up one neighbour or FDB row.
    pub fn entry(&mut self, row: Selector) -> io::Result<Option<Entry>> {
        Ok(match self.get(GetNeighbour(row.message()))? {
            Some(NewNeighbour(message)) => Some(message.into()),
            _ => None,
        })
    }
}
