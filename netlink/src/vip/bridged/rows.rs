//! Where the kernel has a bridged VIP's MAC and address, and the rows that bring the MAC here.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use evpulse_engine::{Mac, Vni, Vteps};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourState};

use super::Segment;
use crate::error::{Context, Result};
use crate::host_devices::HostDevices;
use crate::vip::VipRows;
use crate::vni_devices::RowSelectors;
use crate::wire::Selector;

/// Where this host's bridge sends the frames for a VIP's MAC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum MacPlace {
    #[default]
    Nowhere,
    /// To the port of our pair.
    Ours,
    /// To these VTEPs, or to another port.
    Elsewhere(Vteps),
}

/// Somebody else whom the kernel's tables give a VIP's address, named in a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listing {
    /// Somebody has configured it so.
    Fixed(String),
    /// Another host has learnt it, and may go on advertising it long after the station has given it up.
    Advertised(String),
}

/// What the kernel's tables say of a bridged VIP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sight {
    pub place: MacPlace,
    pub listing: Option<Listing>,
}

impl Segment {
    fn row(&self, mac: Mac) -> Selector {
        let (port, vlan) = (self.pair.port.index, self.devices.vlan);
        Selector::Bridged { port, vlan, mac }
    }
}

impl VipRows {
    pub fn sight(
        &mut self,
        segment: &Segment,
        (ip, mac): (IpAddr, Mac),
        devices: &HostDevices,
    ) -> Result<Sight> {
        let mut look = || {
            let mut listing = match devices.operators_address(ip, &segment.domain) {
                Some(name) => Some(Listing::Fixed(format!(
                    "it is an address of this host's {name}"
                ))),
                None => match devices.reserving_subnet(ip, &segment.domain) {
                    Some(subnet) => Some(Listing::Fixed(subnet.to_string())),
                    None => self.neighbour_listing(segment, ip, mac)?,
                },
            };
            let place = match self.requests.entry(segment.devices.bridged(mac))? {
                None => MacPlace::Nowhere,
                Some(row) if row.device == segment.pair.port.index => MacPlace::Ours,
                Some(row) if row.device == segment.devices.vxlan.index => {
                    MacPlace::Elsewhere(self.vteps(segment, mac)?)
                }
                Some(row) => {
                    if row.is_permanent() {
                        let name = devices.name(row.device);
                        listing = Some(Listing::Fixed(format!("this host's {name} has its MAC")));
                    }
                    MacPlace::Elsewhere(Vteps::default())
                }
            };
            Ok(Sight { place, listing })
        };
        look().to(|| format!("look for another holder of {ip}"))
    }

    fn vteps(&mut self, segment: &Segment, mac: Mac) -> io::Result<Vteps> {
        let row = self.requests.entry(segment.devices.tunnelled(mac))?;
        let vtep = row.and_then(|it| it.ip).filter(|it| !it.is_unspecified());
        Ok(vtep.into_iter().collect())
    }

    /// An entry that this kernel has learnt does not count. It can be of any age, and a station that
    /// still has the address will answer.
    fn neighbour_listing(
        &mut self,
        segment: &Segment,
        ip: IpAddr,
        ours: Mac,
    ) -> io::Result<Option<Listing>> {
        let (device, svi) = (segment.svi.index, &segment.svi.name);
        let entry = self.requests.entry(Selector::Neighbour { device, ip })?;
        let entry = entry.and_then(|it| Some((it, it.resolved().filter(|&mac| mac != ours)?)));
        Ok(match entry {
            Some((entry, mac)) if entry.is_external() => {
                let vteps = self.vteps(segment, mac)?;
                let behind = vteps.first().map(|it| format!(" behind VTEP {it}"));
                let cause = format!("BGP gives it to {mac}{}", behind.unwrap_or_default());
                let row = self.requests.entry(segment.devices.bridged(mac))?;
                Some(match row.is_some_and(|it| it.is_sticky()) {
                    true => Listing::Fixed(cause),
                    false => Listing::Advertised(cause),
                })
            }
            Some((entry, mac)) if entry.is_permanent() || entry.is_static() => Some(
                Listing::Fixed(format!("a static neighbour on {svi} gives it to {mac}")),
            ),
            _ => None,
        })
    }

    /// Brings a VIP's MAC to our port. The row is not sticky, so that a later one elsewhere wins.
    pub fn take_mac(&mut self, segment: &Segment, mac: Mac) -> Result<()> {
        self.put_row(segment, mac, NeighbourFlags::empty())
    }

    /// Gives the holder's own MAC its row, unless it has one.
    pub fn pin_holder(&mut self, segment: &Segment) -> Result<()> {
        let (mac, port) = (segment.holder_mac, segment.pair.port.index);
        let row = segment.devices.bridged(mac);
        let row = self.requests.entry(row).to(|| format!("look up {row}"))?;
        match row.is_some_and(|it| it.device == port && it.is_static()) {
            true => Ok(()),
            false => self.put_row(segment, mac, NeighbourFlags::Sticky),
        }
    }

    fn put_row(&mut self, segment: &Segment, mac: Mac, flags: NeighbourFlags) -> Result<()> {
        let row = segment.row(mac);
        let mut message = row.message();
        message.header.state = NeighbourState::Noarp;
        message.header.flags |= flags;
        let added = (self.requests).change(NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE);
        added.to(|| format!("add {row} to {}", segment.devices.bridge.name))
    }

    /// Removes the row of a MAC that is on our port.
    pub fn release_mac(&mut self, segment: &Segment, mac: Mac) -> Result<()> {
        let removed = self.remove_row(segment, segment.devices.vlan, mac);
        removed.to(|| format!("delete {}", segment.row(mac)))
    }

    fn remove_row(&mut self, segment: &Segment, vlan: Option<u16>, mac: Mac) -> io::Result<()> {
        // FRR leaves the VXLAN device's row for the last holder, to which alone it would flood.
        let mut tunnelled = segment.devices.tunnelled(mac).message();
        for attribute in &mut tunnelled.attributes {
            if let NeighbourAttribute::Vni(vni) = *attribute {
                *attribute = NeighbourAttribute::SourceVni(vni);
            }
        }
        self.requests.delete(DelNeighbour(tunnelled))?;
        let port = segment.pair.port.index;
        let row = Selector::Bridged { port, vlan, mac };
        self.requests.delete(DelNeighbour(row.message()))
    }

    pub(super) fn remove_other_rows(
        &mut self,
        segment: &Segment,
        vips: &BTreeSet<Mac>,
    ) -> io::Result<()> {
        let vlan = segment.devices.vlan;
        for row in self.tables.static_rows(segment.pair.port.index)? {
            let is_kept = |mac: &Mac| {
                (*mac == segment.holder_mac || vips.contains(mac))
                    && (vlan.is_none() || row.vlan == vlan)
            };
            if let Some(mac) = row.mac.filter(|it| !is_kept(it)) {
                self.remove_row(segment, row.vlan, mac)?;
            }
        }
        Ok(())
    }

    /// The VTEPs that a VXLAN device floods to, each with its VNI if the device has several.
    pub fn flood_list(&mut self, segment: &Segment) -> Result<Vec<(Option<Vni>, IpAddr)>> {
        let vxlan = &segment.devices.vxlan;
        let rows = self.tables.flood_rows(vxlan.index);
        let rows = rows.to(|| format!("list the VTEPs of {}", vxlan.name))?;
        let vteps = rows.into_iter().filter_map(|row| {
            let vni = row.source_vni.and_then(|it| Vni::new(it).ok());
            Some((vni, row.ip.filter(|it| !it.is_unspecified())?))
        });
        Ok(vteps.collect())
    }
}
