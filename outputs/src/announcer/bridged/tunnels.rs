//! Sends ARP and ND straight to VTEPs. With `neigh_suppress` a bridge would keep probes and
//! announcements from them, and would answer other questions itself, from rows of any age.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_engine::packet::Discovery;
use evpulse_engine::{Time, Vni};
use evpulse_netlink::Segment;
use rustix::net::sockopt;

use crate::announcer::addresses::Addresses;

/// Datagrams for a dead VTEP count against it until the kernel gives up on their next hop.
const SEND_BUFFER: usize = 8 << 20;

struct FloodList {
    read: Time,
    vteps: Vec<(Option<Vni>, IpAddr)>,
}

#[derive(Default)]
pub struct Tunnels {
    /// By the address that each is bound to.
    sockets: BTreeMap<IpAddr, UdpSocket>,
    /// By VXLAN device. Reading one walks that device's whole FDB.
    flood_lists: BTreeMap<u32, FloodList>,
}

impl Tunnels {
    /// The other VTEPs of the segment, as they were at most `max_age` ago.
    pub fn vteps(
        &mut self,
        segment: &Segment,
        max_age: Duration,
        now: Time,
        kernel: &mut Addresses,
    ) -> Result<Vec<IpAddr>> {
        let (vxlan, vni) = (segment.devices.vxlan.index, segment.devices.vni);
        if (self.flood_lists.get(&vxlan)).is_none_or(|it| now.since(it.read) > max_age) {
            let vteps = kernel.with_rows(|it| it.flood_list(segment))?;
            (self.flood_lists).insert(vxlan, FloodList { read: now, vteps });
        }
        let vteps = self.flood_lists[&vxlan].vteps.iter();
        let vteps = vteps.filter(|it| it.0.is_none_or(|it| it == vni));
        Ok(vteps.map(|it| it.1).collect())
    }

    pub fn forget_devices_but(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.flood_lists.retain(|&vxlan, _| is_kept(vxlan));
    }

    pub fn send(&mut self, segment: &Segment, message: Discovery, vteps: &[IpAddr]) -> Result<()> {
        let devices = &segment.devices;
        let mut frame = message.frame();
        frame.prepend_vxlan(devices.vni);
        for &vtep in vteps {
            let socket = self.socket(devices.local.unwrap_or(match vtep {
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            }))?;
            match socket.send_to(&frame, (vtep, devices.udp_port)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Err(error).with_context(|| format!("cannot send to VTEP {vtep}"));
                }
                // The underlay may have no way to a VTEP, and then clients have none either.
                _ => {}
            }
        }
        Ok(())
    }

    fn socket(&mut self, from: IpAddr) -> Result<&UdpSocket> {
        let open = || {
            let socket = UdpSocket::bind((from, 0))?;
            socket.set_nonblocking(true)?;
            // Nothing is ever read from it.
            sockopt::set_socket_recv_buffer_size(&socket, 0)?;
            sockopt::set_socket_send_buffer_size_force(&socket, SEND_BUFFER)
                .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER))?;
            io::Result::Ok(socket)
        };
        Ok(match self.sockets.entry(from) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(open().with_context(|| format!("cannot send from VTEP {from}"))?)
            }
        })
    }
}
