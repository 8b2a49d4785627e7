//! A capture, on all interfaces, of the frames between a source and one backend.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use evpulse_engine::prober::CapturedFrame;
use evpulse_engine::{Family, Source};
use libc::{BPF_W, sock_filter, sockaddr_ll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::classic::{self, Field};
use crate::error::{Context, Result, checked};

/// Where the tenant's frame starts: bare, and in VXLAN over IPv4 and IPv6. A capture sees no VLAN tag.
const FRAME_OFFSETS: [u32; 3] = [0, 50, 70];
const ANY_INTERFACE: u32 = 0;
const MAX_FRAMES: usize = 512;
const MAX_FRAME_LEN: usize = 2048;

/// It sees what the kernel's stack sends and receives, so nothing that XDP or AF_XDP takes or sends.
/// Dropping it waits for the kernel.
pub struct Capture(OwnedFd);

impl Capture {
    pub fn start(source: &Source, backend: IpAddr) -> Result<Self> {
        let rules = rules(source, backend);
        let rules = Vec::from_iter(rules.iter().map(|it| &it[..]));
        let socket = packet_socket(ANY_INTERFACE, classic::any_of(&rules, &[]));
        socket.map(Self).doing("capture a probe")
    }

    /// The frames so far, oldest first.
    pub fn frames(&self) -> Vec<CapturedFrame> {
        let mut buffer = [0; MAX_FRAME_LEN];
        let next = || {
            let (mut from, fd) = (link_address(ANY_INTERFACE), self.0.as_raw_fd());
            let mut from_len = size_of_val(&from) as _;
            let (into, place) = (buffer.as_mut_ptr().cast(), (&raw mut from).cast());
            // SAFETY: the kernel writes at most the given lengths, into the buffer and the address.
            let len = unsafe { libc::recvfrom(fd, into, MAX_FRAME_LEN, 0, place, &mut from_len) };
            Some(CapturedFrame {
                bytes: buffer[..usize::try_from(len).ok()?].to_vec(),
                is_outgoing: from.sll_pkttype == libc::PACKET_OUTGOING,
            })
        };
        std::iter::from_fn(next).take(MAX_FRAMES).collect()
    }
}

/// A socket that does not block, and receives the frames of an interface that `filter` keeps.
pub(crate) fn packet_socket(interface: u32, mut filter: Vec<sock_filter>) -> io::Result<OwnedFd> {
    // With no protocol it receives nothing until it is bound, and by then it has its filter.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    let (fd, level, name) = (socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
    let (program, len) = ((&raw const program).cast(), size_of_val(&program) as _);
    // SAFETY: the kernel copies the program, which points at its `len` live instructions.
    checked(unsafe { libc::setsockopt(fd, level, name, program, len) })?;
    let address = link_address(interface);
    let (address, len) = ((&raw const address).cast(), size_of_val(&address) as _);
    // SAFETY: the kernel reads `len` bytes of a live address.
    checked(unsafe { libc::bind(fd, address, len) })?;
    Ok(socket)
}

fn link_address(interface: u32) -> sockaddr_ll {
    sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: interface.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

/// Matches the backend's address with the source's MAC or address, in both directions. Routing
/// rewrites the MAC, and NAT on a bridge the address. Only an address's last word is compared.
fn rules(source: &Source, backend: IpAddr) -> Vec<Vec<Field>> {
    let ip_at = |offset, ip| match ip {
        IpAddr::V4(ip) => (BPF_W, offset, ip.to_bits()),
        IpAddr::V6(ip) => (BPF_W, offset, ip.to_bits() as u32),
    };
    let (as_sender, as_receiver) = match Family::of(backend) {
        Family::V4 => (26, 30),
        Family::V6 => (34, 50),
    };
    let source_ip = source.ip(Family::of(backend));
    let mut rules = Vec::new();
    for start in FRAME_OFFSETS {
        for (of_backend, of_source, of_mac) in
            [(as_sender, as_receiver, 0), (as_receiver, as_sender, 6)]
        {
            let backend = ip_at(start + of_backend, backend);
            let [high, low] = classic::mac_at(start + of_mac, source.mac);
            rules.push(vec![backend, high, low]);
            rules.extend(source_ip.map(|ip| vec![backend, ip_at(start + of_source, ip)]));
        }
    }
    rules
}
