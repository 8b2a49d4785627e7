//! One netlink query about a NIC.
//!
//! rtnetlink does not serve here: it has no generic netlink, and it drops the whole message of a
//! link that has one attribute that it cannot decode, such as an alias that is not UTF-8.

use std::io;

use netlink_packet_core::{ErrorBuffer, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NlasIterator};
use netlink_sys::Socket;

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
