//! The devices by which the host itself routes a tenant's packets, for a caller that may block.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use evpulse_engine::{DevicesError, Family, Interface, Tenant, Vni, VniDevices};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::error::Result;
use crate::topology::Topology;
use crate::vni_devices::VniIndex;
use crate::wire::framing::MAX_DATAGRAM;
use crate::wire::{Device, Kind, MAIN_TABLE, Message, messages};

/// Room for a renewal of every announced address, a few times over.
const EVENT_BUFFER: usize = 4 << 20;

/// Where the host routes a tenant's packets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutingDomain {
    /// `None` stands for the default VRF.
    pub vrf: Option<Interface>,
    pub(crate) table: u32,
    /// The SVI of the tenant's L2VNI, if this host has one.
    pub svi: Option<Interface>,
    pub(crate) l3_svi: Option<Interface>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DomainError {
    #[error(transparent)]
    Devices(DevicesError),
    #[error("VNI {0} has no SVI on this host")]
    NoSvi(Vni),
    #[error("{0} and {1} are in different VRFs")]
    DifferentVrfs(String, String),
}

/// A snapshot of the host's devices and addresses.
pub struct HostDevices(pub(crate) Topology);

/// Finds the routing domains of many tenants in one snapshot.
pub struct Domains<'a> {
    topology: &'a Topology,
    index: VniIndex<'a>,
}

impl HostDevices {
    /// It blocks, for seconds if another process holds the kernel's routing lock.
    pub fn read() -> Result<Self> {
        Topology::read().map(Self)
    }

    pub fn domains(&self) -> Domains<'_> {
        Domains {
            topology: &self.0,
            index: VniIndex::new(&self.0),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.named(name).is_some()
    }

    /// The names of a VRF's device and of those in it that carry packets. `None` if no VRF has this name.
    pub fn vrf_members(&self, name: &str) -> Option<Vec<String>> {
        let vrf = (self.0.named(name)).filter(|it| matches!(it.kind, Kind::Vrf { .. }))?;
        let is_member = |it: &&Device| it.index == vrf.index || it.master == Some(vrf.index);
        let members = (self.0.all().filter(is_member)).filter(|it| !it.is_for_vips());
        Some(members.map(|it| it.name.clone()).collect())
    }

    /// The names of the devices that have a global address of the operator's in this family.
    pub fn addressed(&self, family: Family) -> impl Iterator<Item = &String> {
        let addresses = self.0.addresses.iter();
        addresses
            .filter(move |it| it.is_global && !it.is_marked && Family::of(it.ip) == family)
            .filter_map(|it| Some(&self.0.devices.get(&it.device)?.name))
    }
}

impl Domains<'_> {
    /// It is that of the L3VNI's SVI, or without an L3VNI that of the tenant's own. They may be down.
    pub fn of(&self, tenant: &Tenant) -> std::result::Result<RoutingDomain, DomainError> {
        let l3_svi = tenant.l3vni.map(|vni| self.svi(vni)).transpose()?;
        let own = self.svi(tenant.vni);
        let routed_by = l3_svi.map_or_else(|| own.clone(), Ok)?;
        let own = own.ok().filter(|_| !tenant.has_only_l3vni());
        let table = self.topology.table(routed_by);
        if let Some(own) = own.filter(|it| self.topology.table(it) != table) {
            let (own, l3_svi) = (own.name.clone(), routed_by.name.clone());
            return Err(DomainError::DifferentVrfs(own, l3_svi));
        }
        Ok(RoutingDomain {
            vrf: self.topology.vrf(routed_by).map(Device::interface),
            table,
            svi: own.map(Device::interface),
            l3_svi: l3_svi.map(Device::interface),
        })
    }

    /// The tenant's devices, if they are all there and up.
    pub fn devices(&self, tenant: &Tenant) -> std::result::Result<VniDevices, DevicesError> {
        self.index.find_tenant(tenant.vni, tenant.l3vni)
    }

    fn svi(&self, vni: Vni) -> std::result::Result<&Device, DomainError> {
        let svi = (self.index.svis(vni)).find_map(|it| self.topology.devices.get(&it));
        svi.ok_or_else(|| match self.index.find(vni) {
            Err(error) => DomainError::Devices(error),
            Ok(_) => DomainError::NoSvi(vni),
        })
    }
}

impl RoutingDomain {
    /// Whether tenants can be reached by `device`. In the main table that takes a VXLAN device's
    /// bridge or a VLAN on one, since the underlay is there too.
    pub(crate) fn includes(&self, device: &Device, topology: &Topology) -> bool {
        let has_vxlan = |bridge: u32| {
            let mut ports = topology.all().filter(|it| it.master == Some(bridge));
            ports.any(|it| matches!(it.kind, Kind::Vxlan(_)))
        };
        topology.table(device) == self.table
            && (self.table != MAIN_TABLE || has_vxlan(device.lower.unwrap_or(device.index)))
    }

    /// The device with the longest subnet that has `ip`. It is never the L3VNI's SVI, since removing
    /// the last address of that would flush its router MACs.
    pub(crate) fn svi_around(&self, ip: IpAddr, topology: &Topology) -> Option<u32> {
        let l3_svi = self.l3_svi.as_ref().map(|it| it.index);
        let subnets = topology.addresses.iter().filter(|it| {
            Some(it.device) != l3_svi
                && it.has_in_subnet(ip)
                && (topology.devices.get(&it.device)).is_some_and(|it| self.includes(it, topology))
        });
        Some(subnets.max_by_key(|it| it.prefix)?.device)
    }
}

/// Readable when a device or an address may have changed.
pub struct DeviceEvents {
    socket: netlink_sys::Socket,
    buffer: Vec<u8>,
    follows_vips: bool,
    has_changed: bool,
}

impl DeviceEvents {
    /// Announced addresses do not count.
    pub fn open() -> io::Result<Self> {
        let mut socket = netlink_sys::Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        // Without the privilege it keeps the default, and lost events only cost another look.
        let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, EVENT_BUFFER);
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(MAX_DATAGRAM),
            follows_vips: false,
            has_changed: false,
        })
    }

    /// The end of an announced address counts too.
    pub fn with_vips() -> io::Result<Self> {
        let mut events = Self::open()?;
        events.follows_vips = true;
        Ok(events)
    }

    /// Reads the events that have come, and says whether any counts since the last [`Self::take`].
    /// Lost ones do.
    pub fn has_changed(&mut self) -> bool {
        let follows_vips = self.follows_vips;
        let counts =
            |it: Message<'_>| !it.is_about_vip() || (follows_vips && it.kind == libc::RTM_DELADDR);
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Ok(_) => self.has_changed |= messages(&self.buffer).any(counts),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return self.has_changed,
                Err(error) => {
                    self.has_changed = true;
                    if error.raw_os_error() != Some(libc::ENOBUFS) {
                        return true;
                    }
                }
            }
        }
    }

    /// The same, and forgets them.
    pub fn take(&mut self) -> bool {
        self.has_changed();
        std::mem::take(&mut self.has_changed)
    }
}

impl AsFd for DeviceEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
