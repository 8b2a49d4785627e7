//! Queries about a network interface. None goes to /sys, which may show another namespace.

mod netlink;
pub mod survey;

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem};

use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netdevice};

use crate::error::checked;

/// A socket for interface ioctls.
fn control_socket() -> io::Result<OwnedFd> {
    let family = AddressFamily::NETLINK;
    Ok(net::socket_with(
        family,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

fn name(nic: u32) -> io::Result<String> {
    Ok(netdevice::index_to_name(control_socket()?, nic)?)
}

pub fn index(name: &str) -> io::Result<u32> {
    Ok(netdevice::name_to_index(control_socket()?, name)?)
}

/// What to call an interface in a message.
pub fn label(nic: u32) -> String {
    name(nic).unwrap_or_else(|_| format!("interface {nic}"))
}

/// An ioctl argument that names an interface and is otherwise zero.
pub fn request(name: &str) -> io::Result<libc::ifreq> {
    // The kernel would take a name with % as a pattern, and pick a name for an empty one.
    if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(['\0', '%']) {
        let rule = "an interface name has 1 to 15 bytes and no %";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, rule));
    }
    // SAFETY: ifreq is integers and a raw pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    Ok(request)
}

/// How many frames an interface's transmit queue holds.
pub fn transmit_queue_len(nic: u32) -> io::Result<u32> {
    let (socket, mut request) = (control_socket()?, request(&name(nic)?)?);
    // SAFETY: this ioctl writes an int within the ifreq.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFTXQLEN as _, &mut request) })?;
    // SAFETY: the kernel calls this member ifr_qlen, and has just set it.
    Ok(unsafe { request.ifr_ifru.ifru_metric }.cast_unsigned())
}

/// How many receive queues a NIC is using now. A driver that does not say has one.
pub fn receive_queues(nic: u32) -> io::Result<u32> {
    const ETHTOOL_GCHANNELS: u32 = 0x3c;
    const ETHTOOL_GRXRINGS: u32 = 0x2d;
    #[repr(C, align(8))]
    struct Answer([u32; 64]);

    let (socket, mut request) = (control_socket()?, request(&name(nic)?)?);
    // The words to add up: rx_count and combined_count of ethtool_channels, data of ethtool_rxnfc.
    for (command, words) in [(ETHTOOL_GCHANNELS, [5, 8]), (ETHTOOL_GRXRINGS, [2, 3])] {
        let mut answer = Answer([0; 64]);
        answer.0[0] = command;
        request.ifr_ifru.ifru_data = (&raw mut answer).cast();
        // SAFETY: `answer` outlives the call and is larger than either command's structure.
        let result =
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
        match checked(result).map(|_| words.iter().map(|&word| answer.0[word]).sum()) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Err(error),
            Ok(0) | Err(_) => {}
            Ok(queues) => return Ok(queues),
        }
    }
    Ok(1)
}

/// The id of the native or generic XDP program on a NIC.
pub fn xdp_program(nic: u32) -> io::Result<Option<u32>> {
    const IFLA_XDP_DRV_PROG_ID: u16 = 5;
    const IFLA_XDP_SKB_PROG_ID: u16 = 6;

    // An ifinfomsg, which has the index in its second word.
    let header = [0, nic, 0, 0].map(u32::to_ne_bytes).concat();
    let link = netlink::query(NETLINK_ROUTE, libc::RTM_GETLINK, &header)?;
    let xdp = netlink::attribute(&link, header.len(), libc::IFLA_XDP).unwrap_or_default();
    let id = [IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID]
        .into_iter()
        .find_map(|kind| netlink::attribute(&xdp, 0, kind)?.try_into().ok());
    Ok(id.map(u32::from_ne_bytes))
}
