//! Announced addresses. Each has a lifetime, which is the only lease that the kernel has for one.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use evpulse_engine::Prefix;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, DelRoute, NewAddress};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressScope, CacheInfo,
};
use netlink_packet_route::route::RouteProtocol;
use rtnetlink::RouteMessageBuilder;

use super::VipRows;
use crate::error::{Context, Error, Result};
use crate::host_devices::{HostDevices, RoutingDomain};
use crate::snat::host_address;
use crate::wire::{Address, Kind, MAIN_TABLE, VIP_PROTOCOL, errno};

/// A device for an address, and the VRF that it must be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VipPlace {
    pub device: u32,
    pub vrf: Option<u32>,
}

impl VipPlace {
    pub(super) fn new(device: u32, vrf: Option<u32>) -> Self {
        Self { device, vrf }
    }

    /// Whether the device is still in that VRF.
    pub fn is_current(self, devices: &HostDevices) -> bool {
        let device = devices.0.devices.get(&self.device);
        device.is_some_and(|it| devices.0.vrf(it).map(|vrf| vrf.index) == self.vrf)
    }
}

/// An address that the kernel has, with the mark of a VIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VipAddress {
    pub device: u32,
    pub ip: IpAddr,
}

impl HostDevices {
    /// The SVI whose stations ask for `ip` by ARP or ND, since it is in their subnet.
    pub fn subnet_place(&self, ip: IpAddr, domain: &RoutingDomain) -> Option<VipPlace> {
        let vrf = domain.vrf.as_ref().map(|it| it.index);
        Some(VipPlace::new(domain.svi_around(ip, &self.0)?, vrf))
    }

    /// The device on which this host has `ip` in the domain, other than as a VIP.
    pub fn operators_address(&self, ip: IpAddr, domain: &RoutingDomain) -> Option<&str> {
        let same = self.0.addresses.iter().filter(|it| it.ip == ip);
        let mut devices = same.filter_map(|it| self.0.devices.get(&it.device));
        Some(&devices.find(|it| self.0.table(it) == domain.table)?.name)
    }

    /// The name of the device with this index, or the index if it has gone.
    pub fn name(&self, device: u32) -> String {
        self.0.name(device)
    }
}

impl VipRows {
    /// This daemon's addresses. One on an SVI bears no owner's name, so it counts unless its routing
    /// table has only other daemons' devices.
    pub fn addresses(&self, devices: &HostDevices) -> Vec<VipAddress> {
        let topology = &devices.0;
        let tables = |is_own: bool| {
            let ends = topology.all().filter(|it| it.is_for_vips());
            let ends = ends.filter(|it| self.may_take(it) == is_own);
            BTreeSet::from_iter(ends.map(|it| topology.table(it)))
        };
        let foreign_tables = &tables(false) - &tables(true);
        let is_own = |address: &&Address| match topology.devices.get(&address.device) {
            Some(device) if device.is_for_vips() => self.may_take(device),
            Some(device) => !foreign_tables.contains(&topology.table(device)),
            None => false,
        };
        let own = topology.vip_addresses.iter().filter(is_own);
        own.map(|&Address { device, ip, .. }| VipAddress { device, ip })
            .collect()
    }

    /// Adds an address for so many seconds, or for ever. It fails if the device has it already.
    pub fn add_address(&mut self, address: VipAddress, lifetime: Option<u32>) -> Result<()> {
        match self.write(address, lifetime, NLM_F_EXCL) {
            Err(error) if address.ip.is_ipv6() && errno(&error) == Some(libc::EACCES) => {
                Err(Error::NoIpv6(address.ip))
            }
            result => result.to(|| format!("add the address {}", address.ip)),
        }
    }

    /// Gives one of [`Self::addresses`] a new lifetime. A routing daemon sees no change in that.
    pub fn renew_address(&mut self, address: VipAddress, lifetime: Option<u32>) -> Result<()> {
        let written = self.write(address, lifetime, NLM_F_REPLACE);
        written.to(|| format!("renew the address {}", address.ip))
    }

    /// The host picks neither an IPv4 address of host scope nor a deprecated IPv6 one as a source.
    fn write(&mut self, address: VipAddress, lifetime: Option<u32>, flag: u16) -> io::Result<()> {
        let mut message = host_address(address.device, address.ip);
        match address.ip {
            IpAddr::V4(_) => message.header.scope = AddressScope::Host,
            IpAddr::V6(_) => message.header.flags = AddressHeaderFlags::Nodad,
        }
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = lifetime.unwrap_or(u32::MAX);
        message.attributes.extend([
            AddressAttribute::Protocol(VIP_PROTOCOL.into()),
            AddressAttribute::CacheInfo(lifetimes),
        ]);
        (self.requests).change(NewAddress(message), NLM_F_CREATE | flag)
    }

    /// Removes one of [`Self::addresses`], which may be gone already.
    pub fn remove_address(&mut self, VipAddress { device, ip }: VipAddress) -> Result<()> {
        let mut remove = || {
            match self.requests.delete(DelAddress(host_address(device, ip))) {
                Err(error) if errno(&error) == Some(libc::EADDRNOTAVAIL) => {}
                result => result?,
            }
            match ip {
                IpAddr::V4(_) => Ok(()),
                IpAddr::V6(_) => self.remove_prefix_route(device, ip),
            }
        };
        remove().to(|| format!("remove the address {ip}"))
    }

    /// Linux 6.1 keeps the route of an IPv6 address with a lifetime until that has passed.
    fn remove_prefix_route(&mut self, device: u32, ip: IpAddr) -> io::Result<()> {
        let master = self.tables.device(device)?.and_then(|it| it.master);
        let master = master.map(|it| self.tables.device(it)).transpose()?;
        let table = match master.flatten().map(|it| it.kind) {
            Some(Kind::Vrf { table }) => table,
            _ => MAIN_TABLE,
        };
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(ip, Prefix::host(ip).length())
            .map_err(io::Error::other)?
            .table_id(table)
            .protocol(RouteProtocol::Kernel)
            .output_interface(device);
        match self.requests.delete(DelRoute(route.build())) {
            Err(error) if errno(&error) == Some(libc::ESRCH) => Ok(()),
            result => result,
        }
    }
}
