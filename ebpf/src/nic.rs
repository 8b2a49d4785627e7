//! Queries about a network interface. None goes to /sys, which may show another namespace.

pub mod drivers;
pub mod ethtool;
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

pub(crate) fn name(nic: u32) -> io::Result<String> {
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

/// Runs an ioctl that gives one integer about an interface.
fn integer(nic: u32, command: libc::Ioctl) -> io::Result<u32> {
    let (socket, mut request) = (control_socket()?, request(&name(nic)?)?);
    // SAFETY: both ioctls that come here write an int within the ifreq.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), command, &mut request) })?;
    // SAFETY: the kernel has just set this member, under one of its other names.
    Ok(unsafe { request.ifr_ifru.ifru_metric }.cast_unsigned())
}

/// How many frames an interface's transmit queue holds.
pub fn transmit_queue_len(nic: u32) -> io::Result<u32> {
    integer(nic, libc::SIOCGIFTXQLEN as _)
}

fn mtu(nic: u32) -> io::Result<u32> {
    integer(nic, libc::SIOCGIFMTU as _)
}

fn link(nic: u32) -> io::Result<Vec<u8>> {
    // An ifinfomsg, which has the index in its second word.
    let header = [0, nic, 0, 0].map(u32::to_ne_bytes).concat();
    netlink::query(NETLINK_ROUTE, libc::RTM_GETLINK, &header)
}

fn is_up(nic: u32) -> io::Result<bool> {
    // The flags are the third word of the ifinfomsg.
    let link = link(nic)?;
    let flags = link.get(8..).and_then(<[u8]>::first_chunk);
    Ok(flags.is_some_and(|&it| i32::from_ne_bytes(it) & libc::IFF_UP != 0))
}

/// The id of the native or generic XDP program on a NIC.
pub fn xdp_program(nic: u32) -> io::Result<Option<u32>> {
    const IFLA_XDP_DRV_PROG_ID: u16 = 5;
    const IFLA_XDP_SKB_PROG_ID: u16 = 6;
    const IFINFOMSG: usize = 16;

    let xdp = netlink::attribute(&link(nic)?, IFINFOMSG, libc::IFLA_XDP).unwrap_or_default();
    let id = [IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID]
        .into_iter()
        .find_map(|kind| netlink::attribute(&xdp, 0, kind)?.try_into().ok());
    Ok(id.map(u32::from_ne_bytes))
}
