//! A bridged tenant's pair in its bridge, and the FDB rows from which a routing daemon advertises
//! the MACs of VIPs.

mod rows;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;

use evpulse_engine::{DevicesError, Interface, Mac, Prefix, Tenant, VniDevices};
use netlink_packet_route::RouteNetlinkMessage::{NewLink, SetLink};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecUnspec, BridgeMulticastRouterType, InetDevConf, LinkAttribute,
};
use rtnetlink::{LinkBridgePort, LinkUnspec};

pub use self::rows::{Listing, MacPlace, Sight};
use super::{VipDevice, VipRows};
use crate::error::{Context, Result};
use crate::host_devices::{DomainError, HostDevices, RoutingDomain};
use crate::kernel::set_only_vlan;
use crate::wire::Kind;

/// The first bytes of a holder device's MAC. The rest is random, even on cloned machines, where udev
/// would give every host the same.
pub const HOLDER_MAC_PREFIX: [u8; 2] = [0x0e, 0x77];
const MAX_MTU: u32 = 65_535;
const LOOSE_RP_FILTER: i32 = 2;
const ANSWER_FOR_OWN_ADDRESSES: i32 = 1;

/// A bridged tenant's devices on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub devices: VniDevices,
    pub domain: RoutingDomain,
    pub pair: VipDevice,
    pub svi: Interface,
    pub svi_mac: Mac,
    /// The SVI and the macvlans on it. Each speaks ARP for every address of the host.
    pub gateways: Vec<Interface>,
    /// The subnets of the operator's addresses on those.
    pub subnets: Vec<Prefix>,
    /// The MAC that this host asks from. It is advertised, so that answers find their way back.
    pub holder_mac: Mac,
    /// Whether the kernel shows the pair as [`VipRows::join`] leaves it.
    pub has_joined: bool,
}

impl HostDevices {
    /// The segment of each of these tenants, in their order.
    pub fn segments<'a>(
        &self,
        tenants: impl Iterator<Item = (&'a Tenant, &'a RoutingDomain, &'a VipDevice)>,
    ) -> Vec<std::result::Result<Segment, DomainError>> {
        let domains = self.domains();
        let segment = |(tenant, domain, pair)| {
            let devices = domains.devices(tenant).map_err(DomainError::Devices)?;
            self.segment(devices, domain, pair)
        };
        tenants.map(segment).collect()
    }

    fn segment(
        &self,
        devices: VniDevices,
        domain: &RoutingDomain,
        pair: &VipDevice,
    ) -> std::result::Result<Segment, DomainError> {
        let topology = &self.0;
        let svi = (devices.svi.as_ref()).and_then(|it| topology.devices.get(&it.index));
        let svi = svi.and_then(|it| Some((it, it.mac?)));
        let (svi, svi_mac) = svi.ok_or(DomainError::NoSvi(devices.vni))?;
        if !svi.up {
            return Err(DomainError::Devices(DevicesError::Down(svi.name.clone())));
        }
        let macvlans = topology.all().filter(|it| {
            (it.kind, it.lower) == (Kind::Macvlan, Some(svi.index))
                && topology.table(it) == domain.table
        });
        let gateways = Vec::from_iter([svi].into_iter().chain(macvlans).map(|it| it.interface()));
        let is_gateway = |index| gateways.iter().any(|it| it.index == index);
        let addresses = (topology.addresses.iter())
            .filter(|it| it.is_global && !it.is_marked && is_gateway(it.device));

        let holder = topology.devices.get(&pair.holder.index);
        let holder_mac = (holder.and_then(|it| it.mac)).filter(|it| it.0[..2] == HOLDER_MAC_PREFIX);
        let port = topology.devices.get(&pair.port.index);
        let pvid = topology.vlans.get(&pair.port.index).and_then(|it| it.pvid);
        let is_in_bridge = port.is_some_and(|it| {
            it.master == Some(devices.bridge.index) && it.mtu == devices.port_mtu.min(MAX_MTU)
        });
        Ok(Segment {
            has_joined: holder_mac.is_some()
                && is_in_bridge
                && devices.vlan.is_none_or(|it| Some(it) == pvid),
            holder_mac: holder_mac.unwrap_or_else(random_holder_mac),
            subnets: addresses.map(|it| Prefix::new(it.ip, it.prefix)).collect(),
            svi: svi.interface(),
            domain: domain.clone(),
            pair: pair.clone(),
            svi_mac,
            gateways,
            devices,
        })
    }
}

fn random_holder_mac() -> Mac {
    let [.., c, d, e, f] = RandomState::new().hash_one(0).to_be_bytes();
    let [a, b] = HOLDER_MAC_PREFIX;
    Mac([a, b, c, d, e, f])
}

impl VipRows {
    /// Puts the pair's port in the bridge, and has the holder answer ARP and ND. The port keeps only
    /// the rows of these `vips`. Repeating it disturbs nothing.
    pub fn join(&mut self, segment: &Segment, vips: &BTreeSet<Mac>) -> Result<()> {
        let mut join = || {
            // The holder's MAC is set last, so a pair that has joined has every setting.
            if !segment.has_joined {
                self.add_port(segment)?;
                self.set_up_holder(segment)?;
            }
            self.remove_other_rows(segment, vips)
        };
        let (port, bridge) = (&segment.pair.port.name, &segment.devices.bridge.name);
        join().to(|| format!("add {port} to bridge {bridge}"))?;
        self.pin_holder(segment)
    }

    fn add_port(&mut self, segment: &Segment) -> io::Result<()> {
        let (port, devices) = (segment.pair.port.index, &segment.devices);
        let link = || LinkUnspec::new_with_index(port);
        // The MTU comes first, since a bridge follows its smallest port.
        for settings in [
            link().mtu(devices.port_mtu.min(MAX_MTU)),
            link().controller(devices.bridge.index),
        ] {
            self.requests.change(SetLink(settings.build()), 0)?;
        }
        let options = LinkBridgePort::new(port)
            .learning(false)
            .flood(false)
            .mcast_flood(true)
            .bcast_flood(true)
            // A snooping bridge must pass on solicitations before it has seen a report.
            .mcast_router(BridgeMulticastRouterType::Permanent);
        self.requests.change(NewLink(options.build()), 0)?;
        devices.vlan.map_or(Ok(()), |vlan| {
            set_only_vlan(&mut self.requests, &mut self.tables, port, vlan)
        })
    }

    fn set_up_holder(&mut self, segment: &Segment) -> io::Result<()> {
        let holder = segment.pair.holder.index;
        // The route back to whoever asks is the SVI's, which a strict filter would hold against it.
        let mut ipv4 = InetDevConf::default();
        (ipv4.rp_filter, ipv4.arp_ignore) = (LOOSE_RP_FILTER, ANSWER_FOR_OWN_ADDRESSES);
        let ipv4 = AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(ipv4)]);
        let mut settings = LinkUnspec::new_with_index(holder)
            .arp(true)
            .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![ipv4]));
        if self.tables.device(holder)?.and_then(|it| it.mac) != Some(segment.holder_mac) {
            settings = settings.address(segment.holder_mac.0.into());
        }
        self.requests.change(SetLink(settings.build()), 0)
    }
}
