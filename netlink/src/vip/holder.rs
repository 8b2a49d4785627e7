//! Who else has a routed tenant's VIP.

use std::io;
use std::net::IpAddr;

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
        ip: IpAddr,
        domain: &RoutingDomain,
        subnet: Option<VipPlace>,
        devices: &HostDevices,
    ) -> Result<VipSighting> {
        let (topology, svi) = (&devices.0, subnet.map(|it| it.device));
        let mut look = || {
            let station = svi.map(|svi| neighbour(&mut self.requests, svi, ip, topology));
            // Other hosts that announce it answer with the anycast gateway's MAC.
            let gateway = svi.and_then(|it| topology.devices.get(&it)?.mac);
            let station = (station.transpose()?.flatten()).filter(
                |it| !matches!(it, SnatHolder::Neighbour { mac, .. } if Some(*mac) == gateway),
            );
            let routed = self.host_route(ip, domain, devices)?;
            let address = devices.operators_address(ip, domain);
            Ok(VipSighting {
                holder: (address.map(|it| SnatHolder::Address(it.into())))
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
