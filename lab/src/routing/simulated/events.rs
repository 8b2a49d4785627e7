//! Waking a host's thread when the kernel's tables change, or when another thread asks.

use std::os::fd::OwnedFd;

use anyhow::Result;
use nix::libc::{
    AF_BRIDGE, NTF_EXT_LEARNED, RTM_DELNEIGH, RTM_DELROUTE, RTM_NEWNEIGH, RTM_NEWROUTE,
    RTMGRP_IPV4_IFADDR, RTMGRP_IPV4_ROUTE, RTMGRP_IPV6_IFADDR, RTMGRP_IPV6_ROUTE, RTMGRP_LINK,
    RTMGRP_NEIGH,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{self, Errno};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::tables::HostTables;
use super::waker::Waker;
use crate::netns::Netns;

/// A `struct nlmsghdr` and a `struct ndmsg` or `rtmsg`. The rest of an event is not read.
const EVENT_HEADERS: usize = 28;
const RTPROT_BGP: u8 = 186;

/// A subscription to changes of a namespace's links, addresses, routes, FDB and neighbours.
pub(super) struct KernelEvents {
    socket: OwnedFd,
    waker: Waker,
}

impl KernelEvents {
    pub fn subscribe(netns: &Netns, waker: Waker) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None);
        let socket = netns.enter(|| Ok(open()?))?;
        let groups = RTMGRP_LINK | RTMGRP_NEIGH | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR;
        let groups = groups | RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_ROUTE;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups.cast_unsigned()))?;
        Ok(Self { socket, waker })
    }

    /// Waits for an event or the waker. Returns whether `tables` may be out of date.
    pub fn wait_for_change(&self, tables: &HostTables) -> Result<bool> {
        let mut sources = [&self.socket, &*self.waker.0].map(|fd| PollFd::new(fd, PollFlags::IN));
        io::retry_on_intr(|| poll(&mut sources, None))?;
        let _ = io::read(&self.waker.0, &mut [0; 8]);

        let (mut changed, mut event) = (false, [0; EVENT_HEADERS]);
        loop {
            match io::read(&self.socket, &mut event) {
                Ok(_) => changed |= affects(&event, tables),
                // The socket has overflowed, so the lost events may have been of any kind.
                Err(Errno::NOBUFS) => changed = true,
                Err(Errno::AGAIN) => return Ok(changed),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// False for the rows that the lab has just installed, and for neighbours outside all tenants.
fn affects(event: &[u8; EVENT_HEADERS], tables: &HostTables) -> bool {
    let kind = u16::from_ne_bytes([event[4], event[5]]);
    if kind == RTM_NEWROUTE || kind == RTM_DELROUTE {
        return tables.l3vni.is_some() && event[21] != RTPROT_BGP;
    }
    if kind != RTM_NEWNEIGH && kind != RTM_DELNEIGH {
        return true;
    }
    let (family, flags) = (event[16], event[26]);
    let interface = u32::from_ne_bytes([event[20], event[21], event[22], event[23]]);
    let installed = kind == RTM_NEWNEIGH && flags & NTF_EXT_LEARNED != 0;
    let bridges = tables.tenants.values().map(|it| it.bridge_index);
    let mut bridges = bridges.chain(tables.l3vni.iter().map(|it| it.bridge_index));
    let of_tenant = i32::from(family) == AF_BRIDGE || bridges.any(|it| it == interface);
    of_tenant && !installed
}
