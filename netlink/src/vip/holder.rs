//! Who else has a routed tenant's VIP.

use std::io;
use std::net::IpAddr;

use evpulse_engine::vip::vip_mac;
use evpulse_engine::{Prefix, Vni};
use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage::NewNeighbour;
use netlink_packet_route::neighbour::NeighbourFlags;

use super::{VipPlace, VipRows};
use crate::error::{Context, Result};
use crate::host_devices::{HostDevices, RoutingDomain};
use crate::snat::{SnatHolder, foreign_subnet, neighbour};
use crate::wire::{Delivery, Encap, Nexthop, RouteHop, Selector};

/// What the kernel knows of an address that this host does not announce.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VipSighting {
    /// Whoever has it and cannot be another host that announces it.
    pub holder: Option<SnatHolder>,
    /// The VTEPs that a host route through the L3VNI leads to.
    pub vteps: Vec<IpAddr>,
}

impl HostDevices {
    /// The IPv4 subnet of the domain in which no station can have `ip`. A /31 has no such address.
    pub(super) fn reserving_subnet(
        &self,
        ip: IpAddr,
        domain: &RoutingDomain,
    ) -> Option<SnatHolder> {
        let mut around = (self.0.addresses.iter())
            .filter(|it| ip.is_ipv4() && it.prefix < 31 && it.has_in_subnet(ip));
        around.find_map(|address| {
            let subnet = Prefix::new(address.ip, address.prefix);
            let role = match subnet.addresses().into_inner() {
                (first, _) if first == ip => "network",
                (_, last) if last == ip => "broadcast",
                _ => return None,
            };
            let device = self.0.devices.get(&address.device)?;
            (self.0.table(device) == domain.table).then(|| SnatHolder::Reserved {
                role,
                subnet,
                device: device.name.clone(),
            })
        })
    }
}

impl VipRows {
    /// Has the kernel ask the stations of an SVI for `ip`. [`Self::sighting`] then finds one that answers.
    pub fn ask_for(&mut self, ip: IpAddr, subnet: VipPlace) -> Result<()> {
        let device = subnet.device;
        let row = Selector::Neighbour { device, ip };
        let mut ask = || {
            // The request would make a permanent entry an ordinary one.
            let entry = self.requests.entry(row)?;
            if entry.is_some_and(|it| it.resolved().is_some() && !it.is_idle()) {
                return Ok(());
            }
            let mut request = row.message();
            request.header.flags = NeighbourFlags::Use;
            self.requests.change(NewNeighbour(request), NLM_F_CREATE)
        };
        ask().to(|| format!("ask who has {ip}"))
    }

    /// `subnet` is what [`HostDevices::subnet_place`] gives.
    pub fn sighting(
        &mut self,
        (vni, ip): (Vni, IpAddr),
        domain: &RoutingDomain,
        subnet: Option<VipPlace>,
        devices: &HostDevices,
    ) -> Result<VipSighting> {
        let (topology, svi) = (&devices.0, subnet.map(|it| it.device));
        let mut look = || {
            let station = svi.map(|svi| neighbour(&mut self.requests, svi, ip, topology));
            // Other hosts that announce it answer with the anycast gateway's MAC.
            let gateway = svi.and_then(|it| topology.devices.get(&it)?.mac);
            // The VIP's own MAC is left from when the tenant was bridged.
            let ours = [gateway, Some(vip_mac(vni, ip))];
            let station = (station.transpose()?.flatten()).filter(
                |it| !matches!(it, SnatHolder::Neighbour { mac, .. } if ours.contains(&Some(*mac))),
            );
            let routed = self.host_route(ip, domain, devices)?;
            let address = devices.operators_address(ip, domain);
            Ok(VipSighting {
                holder: (address.map(|it| SnatHolder::Address(it.into())))
                    .or_else(|| devices.reserving_subnet(ip, domain))
                    .or_else(|| foreign_subnet(ip, domain.table, svi, topology))
                    .or(station)
                    .or(routed.holder),
                vteps: routed.vteps,
            })
        };
        look().to(|| format!("look for another holder of {ip}"))
    }

    fn host_route(
        &mut self,
        ip: IpAddr,
        domain: &RoutingDomain,
        devices: &HostDevices,
    ) -> io::Result<VipSighting> {
        let mut sighting = VipSighting::default();
        let vrf = domain.vrf.as_ref().map(|it| it.index);
        let route = self.tables.host_route(ip, domain.table, vrf)?;
        // The kernel's own routes follow from addresses, which are looked at apart.
        let Some(route) = route.filter(|it| it.action.protocol != libc::RTPROT_KERNEL) else {
            return Ok(sighting);
        };
        let hops = match route.action.delivery {
            Delivery::Hops(hops) => hops,
            Delivery::Object(id) => {
                let members = self.tables.nexthop_members(id)?;
                members.iter().map(Nexthop::hop).collect()
            }
            Delivery::Local(_) | Delivery::Refused(_) => Vec::new(),
        };
        if hops.is_empty() {
            sighting.holder = Some(SnatHolder::Route(String::new()));
        }
        let l3_svi = domain.l3_svi.as_ref().map(|it| it.index);
        for RouteHop {
            device,
            gateway,
            encap,
            ..
        } in hops
        {
            match (encap, gateway) {
                (Encap::Tunnel { vtep, .. }, _) => sighting.vteps.push(vtep.to_canonical()),
                (_, Some(vtep)) if Some(device) == l3_svi => {
                    sighting.vteps.push(vtep.to_canonical());
                }
                _ => sighting.holder = Some(SnatHolder::route(gateway, device, &devices.0)),
            }
        }
        Ok(sighting)
    }
}
