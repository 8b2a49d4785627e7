//! The devices by which the host itself routes a tenant's packets, for a caller that may block.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use evpulse_engine::{DevicesError, Family, Interface, Tenant, Vni};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::error::Result;
use crate::topology::Topology;
use crate::vni_devices::VniIndex;
use crate::wire::{Device, Kind, MAIN_TABLE};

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

    /// The names of a VRF's device and of all that are in it. `None` if no VRF has this name.
    pub fn vrf_members(&self, name: &str) -> Option<Vec<String>> {
        let vrf = (self.0.named(name)).filter(|it| matches!(it.kind, Kind::Vrf { .. }))?;
        let is_member = |it: &&Device| it.index == vrf.index || it.master == Some(vrf.index);
        let members = self.0.all().filter(is_member);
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
}

/// Readable when a device or an address has changed.
pub struct DeviceEvents(netlink_sys::Socket);

impl DeviceEvents {
    pub fn open() -> io::Result<Self> {
        let mut socket = netlink_sys::Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Discards the events that have come, and says whether there were any. Lost ones count.
    pub fn take(&self) -> bool {
        let mut has_changed = false;
        loop {
            match self.0.recv(&mut &mut [0][..], 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return has_changed,
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return true,
                _ => has_changed = true,
            }
        }
    }
}

impl AsFd for DeviceEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
