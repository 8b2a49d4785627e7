//! Puts the monitor port in its bridge, and takes it away.

use evpulse_engine::{Mac, Vni, VniDevices};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelLink, NewLink, SetLink};
use netlink_packet_route::link::{
    AfSpecBridge, AfSpecInet6, AfSpecUnspec, BridgeMulticastRouterType, BridgeVlanInfo,
    BridgeVlanInfoFlags, In6AddrGenMode, InfoBridgePort, InfoPortData, InfoPortKind, LinkAttribute,
    LinkFlags, LinkInfo, LinkMessage,
};

use super::Call;
use crate::error::{Context, Error, Result};
use crate::port_name;
use crate::wire::{Device, errno, link_message};

/// A bridge with no MAC of its own takes the lowest of its ports', and no unicast MAC is higher.
const PORT_MAC: Mac = Mac([0xfe, 0xff, 0xff, 0xff, 0xff, 0xff]);
const QUEUE_LENGTH: u32 = 4096;
/// A tap's limit is 65,535 bytes with the Ethernet header.
const MAX_MTU: u32 = 65_521;

fn flag_message(port: u32, flag: LinkFlags, on: bool) -> LinkMessage {
    let mut message = link_message(port, []);
    message.header.change_mask = flag;
    message.header.flags.set(flag, on);
    message
}

fn vlan_message(port: u32, vlans: &[u16], flags: BridgeVlanInfoFlags) -> LinkMessage {
    let vlans = (vlans.iter()).map(|&vid| AfSpecBridge::VlanInfo(BridgeVlanInfo { flags, vid }));
    let mut message = link_message(port, [LinkAttribute::AfSpecBridge(vlans.collect())]);
    message.header.interface_family = AddressFamily::Bridge;
    message
}

impl Call<'_> {
    /// The device that has the name of the VNI's monitor port, ours or not.
    pub(super) fn named_port(&mut self, vni: Vni) -> Result<Option<Device>> {
        let name = port_name(vni);
        self.socket
            .device_named(&name)
            .to(|| format!("find {name}"))
    }

    pub(super) fn join(&mut self, index: u32, segment: &VniDevices) -> Result<()> {
        let name = port_name(segment.vni);
        let port = self.named_port(segment.vni)?;
        let port = (port.filter(|port| port.index == index)).ok_or(Error::NoInterface(name))?;
        if !self.shared.owner.may_take(&port) {
            return Err(Error::Foreign(port.name));
        }
        let has_joined = port.master == Some(segment.bridge.index);
        let result = self.configure(&port, segment, has_joined);
        if result.is_err() && !has_joined {
            let _ = self.set(link_message(index, [LinkAttribute::Controller(0)]));
        }
        result.to(|| format!("add {} to bridge {}", port.name, segment.bridge.name))
    }

    fn set(&mut self, message: LinkMessage) -> std::io::Result<()> {
        self.socket.change(SetLink(message), 0)
    }

    /// The port stays down until the bridge has every setting, so no frame meets a default.
    fn configure(
        &mut self,
        port: &Device,
        segment: &VniDevices,
        has_joined: bool,
    ) -> std::io::Result<()> {
        if port.up && !has_joined {
            self.set(flag_message(port.index, LinkFlags::Up, false))?;
        }
        // With neigh_suppress the bridge answers some of our questions itself, and it sends no ARP
        // through a port that is NOARP.
        let mut device = flag_message(port.index, LinkFlags::Noarp, false);
        device.attributes = vec![
            LinkAttribute::IfAlias(self.shared.owner.alias().to_owned()),
            LinkAttribute::Mtu(segment.port_mtu.min(MAX_MTU)),
            LinkAttribute::TxQueueLen(QUEUE_LENGTH),
        ];
        if port.mac != Some(PORT_MAC) {
            device
                .attributes
                .push(LinkAttribute::Address(PORT_MAC.0.into()));
        }
        self.set(device)?;
        self.silence_ipv6(port)?;

        let bridge = LinkAttribute::Controller(segment.bridge.index);
        self.set(link_message(port.index, [bridge]))?;
        let options = LinkAttribute::LinkInfo(vec![
            LinkInfo::PortKind(InfoPortKind::Bridge),
            LinkInfo::PortData(InfoPortData::BridgePort(vec![
                InfoBridgePort::Learning(false),
                InfoBridgePort::UnicastFlood(true),
                InfoBridgePort::MulticastFlood(true),
                InfoBridgePort::BroadcastFlood(true),
                // We join no groups, and a snooping bridge would keep solicitations from us.
                InfoBridgePort::MulticastRouter(BridgeMulticastRouterType::Permanent),
            ])),
        ]);
        self.socket
            .change(NewLink(link_message(port.index, [options])), 0)?;
        if let Some(vlan) = segment.vlan {
            self.confine(port.index, vlan)?;
        }
        self.set(flag_message(port.index, LinkFlags::Up, true))
    }

    fn silence_ipv6(&mut self, port: &Device) -> std::io::Result<()> {
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let request = link_message(port.index, [LinkAttribute::AfSpecUnspec(vec![no_address])]);
        match self.set(request) {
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

    /// Makes `vlan` the port's only VLAN, untagged.
    fn confine(&mut self, port: u32, vlan: u16) -> std::io::Result<()> {
        let access = BridgeVlanInfoFlags::Pvid | BridgeVlanInfoFlags::Untagged;
        self.set(vlan_message(port, &[vlan], access))?;
        let others: Vec<u16> = (self.socket.vlans()?.into_iter())
            .filter(|(device, _)| *device == port)
            .flat_map(|(_, vlans)| vlans.members)
            .filter(|&member| member != vlan)
            .collect();
        if others.is_empty() {
            return Ok(());
        }
        let request = vlan_message(port, &others, BridgeVlanInfoFlags::empty());
        self.socket.change(DelLink(request), 0)
    }

    pub(super) fn remove_port(&mut self, vni: Vni) -> Result<()> {
        match self.named_port(vni)? {
            Some(port) if self.shared.owner.owns(&port) => (self.socket)
                .delete(DelLink(link_message(port.index, [])))
                .to(|| format!("delete {}", port.name)),
            _ => Ok(()),
        }
    }
}
