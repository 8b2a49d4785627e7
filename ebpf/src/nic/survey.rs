//! What can be learnt about a NIC's XDP without attaching anything to it.

use std::io;
use std::os::fd::AsRawFd;

use netlink_packet_core::{DefaultNla, Emitable};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::{control_socket, name, netlink, receive_queues, request, xdp_program};
use crate::error::checked;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicSurvey {
    pub driver: Option<String>,
    pub queues: u32,
    /// The id of the attached XDP program, and its name if we may see that.
    pub program: Option<(u32, Option<String>)>,
    /// `None` before Linux 6.3, which is the first to tell.
    pub features: Option<XdpFeatures>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XdpFeatures {
    /// Native XDP, with the redirection that AF_XDP needs.
    pub native: bool,
    pub zero_copy: bool,
}

impl NicSurvey {
    pub fn of(nic: u32) -> io::Result<Self> {
        Ok(Self {
            driver: driver(nic).ok(),
            queues: receive_queues(nic)?,
            program: xdp_program(nic)?.map(|id| (id, program_name(id))),
            features: features(nic),
        })
    }
}

/// Only CAP_SYS_ADMIN may look at someone else's program.
pub fn program_name(id: u32) -> Option<String> {
    let mut programs = aya::programs::loaded_programs().flatten();
    let program = programs.find(|program| program.id() == id)?;
    program
        .name_as_str()
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
}

fn driver(nic: u32) -> io::Result<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    let (socket, mut request) = (control_socket()?, request(&name(nic)?)?);
    let mut answer = [0_u32; 64];
    answer[0] = ETHTOOL_GDRVINFO;
    request.ifr_ifru.ifru_data = (&raw mut answer).cast();
    // SAFETY: `answer` outlives the call and is larger than ethtool_drvinfo.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })?;
    let name = answer[1..9].iter().flat_map(|word| word.to_ne_bytes());
    Ok(name.take_while(|&byte| byte != 0).map(char::from).collect())
}

/// The numbers are those of `linux/genetlink.h` and `linux/netdev.h`.
fn features(nic: u32) -> Option<XdpFeatures> {
    const CONTROL: u16 = 0x10;
    const GET_FAMILY: u8 = 3;
    const FAMILY_ID: u16 = 1;
    const FAMILY_NAME: u16 = 2;
    const GET_DEVICE: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const BASIC_AND_REDIRECT: u64 = 0b11;
    const ZERO_COPY: u64 = 0b1000;

    let key = (FAMILY_NAME, &b"netdev\0"[..]);
    let netdev = u16::from_ne_bytes(generic_query(CONTROL, GET_FAMILY, key, FAMILY_ID)?);
    let key = (IFINDEX, &nic.to_ne_bytes()[..]);
    let bits = u64::from_ne_bytes(generic_query(netdev, GET_DEVICE, key, XDP_FEATURES)?);
    Some(XdpFeatures {
        native: bits & BASIC_AND_REDIRECT == BASIC_AND_REDIRECT,
        zero_copy: bits & ZERO_COPY != 0,
    })
}

/// Sends a generic netlink command with one attribute, and gives one attribute of the answer.
fn generic_query<const N: usize>(
    family: u16,
    command: u8,
    (key, value): (u16, &[u8]),
    wanted: u16,
) -> Option<[u8; N]> {
    // A genlmsghdr: the command and its version.
    let header = [command, 1, 0, 0];
    let attribute = DefaultNla::new(key, value.to_vec());
    let mut payload = [&header[..], &vec![0; attribute.buffer_len()]].concat();
    attribute.emit(&mut payload[header.len()..]);
    let reply = netlink::query(NETLINK_GENERIC, family, &payload).ok()?;
    netlink::attribute(&reply, header.len(), wanted)?
        .try_into()
        .ok()
}
