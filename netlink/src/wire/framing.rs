//! Reading the framing that all netlink protocols share. The daemon's nftables output uses it too.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_core::{
    NLM_F_ACK_TLVS, NLM_F_DUMP_INTR, NLM_F_MULTIPART, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};

use super::attributes::Bytes;

pub(crate) const HEADER: usize = 16;
/// Dumps come in 32 KiB pieces, but one link with many VLANs can be larger.
pub(crate) const MAX_DATAGRAM: usize = 256 << 10;
const NLMSGERR_ATTR_MSG: u16 = 1;

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    flags: u16,
    pub payload: &'a [u8],
}

/// The messages of a datagram, up to the first that is not whole.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let header = NetlinkBuffer::new_checked(datagram).ok()?;
        let length = header.length() as usize;
        let message = Message {
            kind: header.message_type(),
            flags: header.flags(),
            payload: datagram.get(HEADER..length)?,
        };
        datagram = Bytes(datagram).skip(length.next_multiple_of(4)).0;
        Some(message)
    })
}

/// The kind and value of each attribute, up to the first that is not whole.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    Bytes(bytes)
        .attributes()
        .map(|(kind, value)| (kind, value.0))
}

/// Prepares a socket for queries and changes.
pub(crate) fn configure(socket: &mut netlink_sys::Socket) -> io::Result<()> {
    socket.bind_auto()?;
    // An error then has the kernel's explanation, and does not quote the request.
    socket.set_cap_ack(true)?;
    socket.set_ext_ack(true)?;
    // Without this the kernel ignores the filters of a dump.
    socket.set_netlink_get_strict_chk(true)
}

/// Opens a blocking socket whose errors do not quote the request, and so always come whole.
pub fn open_netfilter() -> io::Result<OwnedFd> {
    let socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_NETFILTER)?;
    socket.set_cap_ack(true)?;
    socket.as_fd().try_clone_to_owned()
}

impl Message<'_> {
    pub(crate) fn flags(self) -> u16 {
        self.flags
    }

    /// It ends a reply, and has a [`verdict`](Self::verdict).
    pub fn is_last(self) -> bool {
        matches!(self.kind, NLMSG_DONE | NLMSG_ERROR)
    }

    /// It is one of several.
    pub fn is_part(self) -> bool {
        self.flags & NLM_F_MULTIPART != 0
    }

    /// The table changed during its dump, which may have skipped or repeated rows.
    pub fn is_interrupted(self) -> bool {
        self.flags & NLM_F_DUMP_INTR != 0
    }

    /// The verdict in the message that ends a reply, with the kernel's explanation if it gave one.
    pub fn verdict(self) -> io::Result<()> {
        let payload = Bytes(self.payload);
        let code = payload.u32().unwrap_or(0).cast_signed();
        if code >= 0 {
            return Ok(());
        }
        let echoed = if self.kind == NLMSG_ERROR { HEADER } else { 0 };
        Err(refusal(code, self.flags, payload.skip(4 + echoed).0))
    }
}

/// The error for a negative `code`. `details` are the attributes of an extended acknowledgement.
pub(crate) fn refusal(code: i32, flags: u16, details: &[u8]) -> io::Error {
    let error = io::Error::from_raw_os_error(code.saturating_neg());
    match Bytes(details).get(NLMSGERR_ATTR_MSG).map(Bytes::text) {
        Some(text) if flags & NLM_F_ACK_TLVS != 0 => {
            io::Error::new(error.kind(), Explained { error, text })
        }
        _ => error,
    }
}

/// An error that came with the kernel's own words for it.
#[derive(Debug, thiserror::Error)]
#[error("{error}: {text}")]
struct Explained {
    error: io::Error,
    text: String,
}

/// The kernel's error number, whether or not it was explained.
pub(crate) fn errno(error: &io::Error) -> Option<i32> {
    let explained = error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<Explained>());
    explained
        .map_or(error, |explained| &explained.error)
        .raw_os_error()
}

/// Takes "no such object" and "no such device" for a success with no result.
pub(crate) fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(errno(&error), Some(libc::ENOENT | libc::ENODEV)) => Ok(None),
        result => result.map(Some),
    }
}
