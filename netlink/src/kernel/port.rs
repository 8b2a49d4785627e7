//! Puts the monitor port in its bridge, and takes it away.

use evpulse_engine::{Mac, Vni, VniDevices};
use netlink_packet_route::RouteNetlinkMessage::{DelLink, NewLink, SetLink};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, BridgeMulticastRouterType, BridgeVlanInfoFlags, In6AddrGenMode,
    LinkAttribute,
};
use rtnetlink::{LinkBridgePort, LinkBridgeVlan, LinkMessageBuilder, LinkUnspec};

use super::Call;
use crate::error::{Context, Error, Result};
use crate::owner::port_name;
use crate::requests::Requests;
use crate::wire::{Device, TableReader, errno};

/// A bridge with no MAC of its own takes the lowest of its ports', and no unicast MAC is higher.
const PORT_MAC: Mac = Mac([0xfe, 0xff, 0xff, 0xff, 0xff, 0xff]);
const QUEUE_LENGTH: u32 = 4096;
/// A tap's limit is 65,535 bytes with the Ethernet header.
const MAX_MTU: u32 = 65_521;

fn link(index: u32) -> LinkMessageBuilder<LinkUnspec> {
    LinkUnspec::new_with_index(index)
}

impl Call<'_> {
    /// The device that has the name of the VNI's monitor port, ours or not.
    pub(super) fn named_port(&mut self, vni: Vni) -> Result<Option<Device>> {
        let name = port_name(vni);
        self.tables
            .device_named(&name)
            .to(|| format!("find {name}"))
    }

    pub(super) fn join(&mut self, index: u32, devices: &VniDevices) -> Result<()> {
        let name = port_name(devices.vni);
        let port = self.named_port(devices.vni)?;
        let port = (port.filter(|port| port.index == index)).ok_or(Error::NoInterface(name))?;
        if !self.shared.owner.may_take(&port) {
            return Err(Error::Foreign(port.name));
        }
        let has_joined = port.master == Some(devices.bridge.index);
        let result = self.configure(&port, devices, has_joined);
        if result.is_err() && !has_joined {
            let _ = self.set(link(index).nocontroller());
        }
        result.to(|| format!("add {} to bridge {}", port.name, devices.bridge.name))
    }

    fn set<T>(&mut self, settings: LinkMessageBuilder<T>) -> std::io::Result<()> {
        self.requests.change(SetLink(settings.build()), 0)
    }

    /// The port stays down until the bridge has every setting, so no frame meets a default.
    fn configure(
        &mut self,
        port: &Device,
        devices: &VniDevices,
        has_joined: bool,
    ) -> std::io::Result<()> {
        if port.up && !has_joined {
            self.set(link(port.index).down())?;
        }
        // With neigh_suppress the bridge answers some of our solicitations itself, and it sends no ARP
        // through a port that is NOARP.
        let mut device = link(port.index)
            .arp(true)
            .alias(self.shared.owner.alias())
            .mtu(devices.port_mtu.min(MAX_MTU))
            .txqueuelen(QUEUE_LENGTH);
        if port.mac != Some(PORT_MAC) {
            device = device.address(PORT_MAC.0.into());
        }
        self.set(device)?;
        self.disable_ipv6(port)?;

        self.set(link(port.index).controller(devices.bridge.index))?;
        let options = LinkBridgePort::new(port.index)
            .learning(false)
            .flood(true)
            .mcast_flood(true)
            .bcast_flood(true)
            // We join no groups, and a snooping bridge would keep solicitations from us.
            .mcast_router(BridgeMulticastRouterType::Permanent);
        self.requests.change(NewLink(options.build()), 0)?;
        if let Some(vlan) = devices.vlan {
            set_only_vlan(&mut self.requests, &mut self.tables, port.index, vlan)?;
        }
        self.set(link(port.index).up())
    }

    fn disable_ipv6(&mut self, port: &Device) -> std::io::Result<()> {
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let no_address = LinkAttribute::AfSpecUnspec(vec![no_address]);
        match self.set(link(port.index).append_extra_attribute(no_address)) {
            // The host has no IPv6, or the MTU is too small for it.
            Err(error) if errno(&error) == Some(libc::EAFNOSUPPORT) => return Ok(()),
            result => result?,
        }
        // A router still reports its multicast groups, and netlink has no switch for that. Where
        // /proc/sys is read-only the reports reach only us.
        let _ = std::fs::write(
            format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", port.name),
            "1",
        );
        Ok(())
    }

    pub(super) fn remove_port(&mut self, vni: Vni) -> Result<()> {
        match self.named_port(vni)? {
            Some(port) if self.shared.owner.owns(&port) => (self.requests)
                .delete(DelLink(link(port.index).build()))
                .to(|| format!("delete {}", port.name)),
            _ => Ok(()),
        }
    }
}

/// Makes `vlan` the port's only VLAN, untagged.
pub(crate) fn set_only_vlan(
    requests: &mut Requests,
    tables: &mut TableReader,
    port: u32,
    vlan: u16,
) -> std::io::Result<()> {
    let access = BridgeVlanInfoFlags::Pvid | BridgeVlanInfoFlags::Untagged;
    requests.change(
        SetLink(LinkBridgeVlan::new(port).vlan(vlan, access).build()),
        0,
    )?;
    let others: Vec<u16> = (tables.vlans()?.into_iter())
        .filter(|(device, _)| *device == port)
        .flat_map(|(_, vlans)| vlans.members)
        .filter(|&member| member != vlan)
        .collect();
    if others.is_empty() {
        return Ok(());
    }
    let others = (others.into_iter()).fold(LinkBridgeVlan::new(port), |request, vlan| {
        request.vlan(vlan, BridgeVlanInfoFlags::empty())
    });
    requests.change(DelLink(others.build()), 0)
}
