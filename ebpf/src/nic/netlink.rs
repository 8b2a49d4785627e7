//! One netlink query about a NIC.
//!
//! rtnetlink does not serve here: it has no generic netlink, and it drops the whole message of a
//! link that has one attribute that it cannot decode, such as an alias that is not UTF-8.

use std::io;

use netlink_packet_core::{
    DefaultNla, Emitable, ErrorBuffer, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_GENERIC;

const HEADER_LEN: usize = 16;

/// Sends a message of type `kind`, and returns the payload of the reply.
pub(super) fn query(protocol: isize, kind: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
    let mut request = [&[0; HEADER_LEN], payload].concat();
    let length = request.len() as u32;
    let mut header = NetlinkBuffer::new(&mut request);
    header.set_length(length);
    header.set_message_type(kind);
    header.set_flags(NLM_F_REQUEST);
    let socket = Socket::new(protocol)?;
    socket.send(&request, 0)?;

    let (reply, _) = socket.recv_from_full()?;
    let reply = NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?;
    if reply.message_type() == NLMSG_ERROR {
        let error = ErrorBuffer::new_checked(reply.payload()).map_err(io::Error::other)?;
        return Err(io::Error::from_raw_os_error(
            -error.code().map_or(0, i32::from),
        ));
    }
    Ok(reply.payload().to_vec())
}

/// The value of the first attribute of this kind, in the attributes that start at `offset`.
pub(super) fn attribute(bytes: &[u8], offset: usize, kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(bytes.get(offset..)?).map_while(Result::ok);
    Some(attributes.find(|it| it.kind() == kind)?.value().to_vec())
}

pub(super) fn encode(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

/// An answer of generic netlink.
pub(super) struct Generic(Vec<u8>);

impl Generic {
    /// A genlmsghdr: the command, its version and padding.
    const HEADER_LEN: usize = 4;

    /// Sends a command with one attribute. `None` if the kernel lacks the family, or refuses.
    pub fn query(family: &str, command: u8, kind: u16, value: &[u8]) -> Option<Self> {
        // The numbers are those of `linux/genetlink.h`.
        const CONTROL: u16 = 0x10;
        const GET_FAMILY: u8 = 3;
        const FAMILY_ID: u16 = 1;
        const FAMILY_NAME: u16 = 2;
        let name = [family.as_bytes(), &[0]].concat();
        let id = Self::send(CONTROL, GET_FAMILY, FAMILY_NAME, &name)?.get(FAMILY_ID)?;
        Self::send(u16::from_ne_bytes(id), command, kind, value)
    }

    fn send(family: u16, command: u8, kind: u16, value: &[u8]) -> Option<Self> {
        let payload = [&[command, 1, 0, 0], &encode(kind, value)[..]].concat();
        query(NETLINK_GENERIC, family, &payload).ok().map(Self)
    }

    pub fn get<const N: usize>(&self, kind: u16) -> Option<[u8; N]> {
        attribute(&self.0, Self::HEADER_LEN, kind)?.try_into().ok()
    }
}
