//! Advertises a source and withdraws it, without ever writing over somebody else's rows.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use evpulse_engine::{Mac, Source, SourceHolder, Vni, VniDevices, Vteps};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourState};

use super::source_routes::source_routes;
use super::{Call, lock};
use crate::error::{Context, Error, Result};
use crate::owner::monitored_vni;
use crate::topology::Topology;
use crate::view::{Binding, Origin};
use crate::vni_devices::{RowSelectors, VniIndex};
use crate::wire::{Entry, Kind, PROTOCOL, Selector};

const EXCLUSIVE: u16 = NLM_F_CREATE | NLM_F_EXCL;
const REPLACE: u16 = NLM_F_CREATE | NLM_F_REPLACE;

fn selector(entry: &Entry) -> Option<Selector> {
    let (device, vlan) = (entry.device, entry.vlan);
    Some(match entry.is_fdb {
        true => Selector::Bridged {
            port: device,
            vlan,
            mac: entry.mac?,
        },
        false => Selector::Neighbour {
            device,
            ip: entry.ip?,
        },
    })
}

fn usable_vteps(row: Option<Entry>) -> Vteps {
    let vtep = row.and_then(|row| row.ip);
    vtep.into_iter().filter(|ip| !ip.is_unspecified()).collect()
}

impl Call<'_> {
    fn look_up(&mut self, row: Selector) -> Result<Option<Entry>> {
        self.requests.entry(row).to(|| format!("look up {row}"))
    }

    fn delete(&mut self, row: Selector) -> Result<()> {
        (self.requests.delete(DelNeighbour(row.message()))).to(|| format!("delete {row}"))
    }

    fn put_neighbour(
        &mut self,
        row: Selector,
        mac: Mac,
        protocol: u8,
        flags: u16,
    ) -> io::Result<()> {
        let mut message = row.message();
        message.header.state = NeighbourState::Permanent;
        message.attributes.extend([
            NeighbourAttribute::LinkLayerAddress(mac.0.into()),
            NeighbourAttribute::Protocol(protocol.into()),
        ]);
        self.requests.change(NewNeighbour(message), flags)
    }

    pub(super) fn advertise(
        &mut self,
        port: u32,
        devices: VniDevices,
        source: Source,
    ) -> Result<()> {
        let svi = devices.svi.as_ref().map(|svi| svi.index);
        let previous = lock(&self.shared.advertised).insert(devices.vni, (devices.clone(), source));
        let had_routes = previous.as_ref().is_some_and(|(old, _)| old.is_l3vni());
        let old_svi = previous.and_then(|(old, _)| Some(old.svi?.index));
        let svis: BTreeSet<u32> = svi.into_iter().chain(old_svi).collect();
        let routes = source_routes(&devices, &source);
        let kept = match had_routes || devices.is_l3vni() {
            true => self.remove_routes(|it| svis.contains(&it.device) && !routes.contains(it))?,
            false => Vec::new(),
        };
        let neighbours = self.marked_on(&svis)?;
        self.remove_rows(Some(port), neighbours, |row| {
            row.mac == Some(source.mac)
                && match row.is_fdb {
                    true => devices.vlan.is_none() || row.vlan == devices.vlan,
                    false => Some(row.device) == svi && row.ip.is_some_and(|ip| source.has(ip)),
                }
        })?;

        // Looking first means that a known conflict causes no route, not even for an instant.
        let mut missing = Vec::new();
        let has_mac = self.check_mac(port, &devices, source.mac)?;
        for ip in source.ips() {
            missing.extend(self.check_address(&devices, ip, source.mac)?);
        }
        self.check_vrf(&devices, &source)?;
        let mut added = Vec::new();
        let result = self.add_rows(port, &devices, source.mac, has_mac, &missing, &mut added);
        // The routes come last, since they are what other hosts act on.
        let result = result.and_then(|()| self.add_routes(&routes, &kept));
        if result.is_err() {
            for &row in added.iter().rev() {
                if let Err(error) = self.delete(row) {
                    tracing::warn!(%error, "a failed advertisement left a row behind");
                }
            }
        }
        result
    }

    fn add_rows(
        &mut self,
        port: u32,
        devices: &VniDevices,
        mac: Mac,
        has_mac: bool,
        neighbours: &[(IpAddr, Selector, u16)],
        added: &mut Vec<Selector>,
    ) -> Result<()> {
        let lost_race = |result: &io::Result<()>| {
            (result.as_ref()).is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
        };
        if !has_mac {
            let vlan = devices.vlan;
            let row = Selector::Bridged { port, vlan, mac };
            let mut message = row.message();
            message.header.state = NeighbourState::Noarp;
            message.header.flags |= NeighbourFlags::Sticky;
            let result = self.requests.change(NewNeighbour(message), EXCLUSIVE);
            if lost_race(&result) {
                self.check_mac(port, devices, mac)?;
            }
            result.to(|| format!("add {row} to {}", devices.bridge.name))?;
            added.push(row);
        }
        for &(ip, row, flags) in neighbours {
            let result = self.put_neighbour(row, mac, PROTOCOL, flags);
            if lost_race(&result) {
                self.check_address(devices, ip, mac)?;
            }
            result.to(|| format!("add {row} to {}", devices.bridge.name))?;
            added.push(row);
        }
        Ok(())
    }

    /// Whether our port has the MAC already. It is a conflict if another place has.
    fn check_mac(&mut self, port: u32, devices: &VniDevices, mac: Mac) -> Result<bool> {
        let holder = match self.look_up(devices.bridged(mac))? {
            Some(row) if row.device == port && Binding::of(&row) == Binding::Pinned => {
                return Ok(true);
            }
            Some(row) if row.device == port && Binding::of(&row) == Binding::Learnt => {
                let vlan = devices.vlan;
                self.delete(Selector::Bridged { port, vlan, mac })?;
                return Ok(false);
            }
            Some(row) if Binding::of(&row) == Binding::Own => {
                let device = self.device_name(row.device);
                SourceHolder::HostMac { mac, device }
            }
            Some(row) if row.device != devices.vxlan.index => {
                let port = self.device_name(row.device);
                SourceHolder::Port { mac, port }
            }
            bridged => match self.look_up(devices.tunnelled(mac))? {
                None if bridged.is_none() => return Ok(false),
                tunnelled => {
                    let vteps = usable_vteps(tunnelled);
                    SourceHolder::Remote { mac, vteps }
                }
            },
        };
        Err(Error::Conflict(holder))
    }

    pub(super) fn device_name(&mut self, index: u32) -> String {
        let device = self.tables.device(index).ok().flatten();
        device.map_or_else(|| format!("#{index}"), |device| device.name)
    }

    /// The neighbour to write and the flags to write it with, unless it is in place.
    fn check_address(
        &mut self,
        devices: &VniDevices,
        ip: IpAddr,
        ours: Mac,
    ) -> Result<Option<(IpAddr, Selector, u16)>> {
        let Some(row) = devices.neighbour(ip) else {
            return Ok(None);
        };
        let addresses = self.tables.addresses().to(|| "list the addresses".into())?;
        let svi = devices.svi.as_ref();
        if let Some(svi) = svi.filter(|svi| {
            addresses
                .iter()
                .any(|own| (own.device, own.ip) == (svi.index, ip))
        }) {
            let device = svi.name.clone();
            return Err(Error::Conflict(SourceHolder::HostAddress { ip, device }));
        }
        let Some(entry) = self.look_up(row)? else {
            return Ok(Some((ip, row, EXCLUSIVE)));
        };
        match (entry.resolved(), Origin::of(&entry)) {
            (Some(mac), Origin::Marked | Origin::Permanent) if mac == ours => Ok(None),
            (Some(mac), origin) if mac != ours => {
                let tunnelled = self.look_up(devices.tunnelled(mac))?;
                let is_present =
                    tunnelled.is_some() || self.look_up(devices.bridged(mac))?.is_some();
                if origin == Origin::Learnt && !is_present {
                    return Ok(Some((ip, row, REPLACE)));
                }
                let vteps = usable_vteps(tunnelled);
                Err(Error::Conflict(SourceHolder::Neighbour { ip, mac, vteps }))
            }
            // The kernel's failed attempt to resolve the address, or what it learnt from us.
            _ => Ok(Some((ip, row, REPLACE))),
        }
    }

    fn marked_on(&mut self, devices: &BTreeSet<u32>) -> Result<Vec<Entry>> {
        let mut marked = Vec::new();
        for &device in devices {
            marked.extend(self.marked(Some(device))?);
        }
        Ok(marked)
    }

    fn marked(&mut self, device: Option<u32>) -> Result<Vec<Entry>> {
        (self.tables.marked_neighbours(device)).to(|| "list the neighbours".into())
    }

    /// Removes these marked neighbours and then the port's static rows, except those to `keep`.
    fn remove_rows(
        &mut self,
        port: Option<u32>,
        neighbours: Vec<Entry>,
        keep: impl Fn(&Entry) -> bool,
    ) -> Result<()> {
        let pinned = port.map(|port| self.tables.static_rows(port)).transpose();
        let pinned = pinned
            .to(|| "list the monitor port's FDB rows".into())?
            .unwrap_or_default();
        for entry in neighbours
            .iter()
            .chain(&pinned)
            .filter(|entry| !keep(entry))
        {
            let Some(row) = selector(entry) else { continue };
            let is_overwritten =
                !pinned.is_empty() && pinned.iter().all(|ours| ours.mac != entry.mac);
            match entry.mac {
                // `ip neigh replace` keeps our mark. Take it off, or the entry would pass for an
                // orphan of ours once the port's row is gone.
                Some(mac) if is_overwritten => self
                    .put_neighbour(row, mac, libc::RTPROT_STATIC, NLM_F_REPLACE)
                    .to(|| format!("give up {row}"))?,
                _ => self.delete(row)?,
            }
        }
        Ok(())
    }

    pub(super) fn withdraw(&mut self, vni: Vni) -> Result<()> {
        let port = self.named_port(vni)?;
        let is_ours = port
            .as_ref()
            .is_some_and(|port| self.shared.owner.owns(port));
        if !is_ours && port.as_ref().and_then(monitored_vni).is_some() {
            // Another daemon checks this VNI, and the marked neighbours are its own.
            return Ok(());
        }
        let advertised = lock(&self.shared.advertised).get(&vni).cloned();
        let neighbours = match advertised {
            // Asking for each is quicker than a dump, and cannot skip one.
            Some((devices, source)) => {
                for route in source_routes(&devices, &source) {
                    self.delete_route(route)?;
                }
                let rows = source.ips().filter_map(|ip| devices.neighbour(ip));
                let found: Result<Vec<_>> = rows.map(|row| self.look_up(row)).collect();
                found?
                    .into_iter()
                    .flatten()
                    .filter(Entry::is_marked)
                    .collect()
            }
            None => {
                let topology = Topology::read()?;
                let mut svis: BTreeSet<u32> = VniIndex::new(&topology).svis(vni).collect();
                let bridge = port
                    .as_ref()
                    .filter(|_| is_ours)
                    .and_then(|port| topology.master(port));
                let bridge =
                    bridge.filter(|bridge| bridge.kind == Kind::Bridge { vlan_aware: false });
                svis.extend(bridge.map(|bridge| bridge.index));
                self.remove_routes(|route| svis.contains(&route.device))?;
                self.marked_on(&svis)?
            }
        };
        let port = port.filter(|_| is_ours).map(|port| port.index);
        self.remove_rows(port, neighbours, |_| false)?;
        lock(&self.shared.advertised).remove(&vni);
        Ok(())
    }

    pub(super) fn cleanup(&mut self) -> Result<Vec<Vni>> {
        let topology = Topology::read()?;
        let by_vni = VniIndex::new(&topology);
        let others = topology.all().filter(|it| !self.shared.owner.owns(it));
        let others = others.filter_map(monitored_vni);
        let of_others: BTreeSet<u32> = others.flat_map(|vni| by_vni.svis(vni)).collect();
        self.remove_routes(|route| !of_others.contains(&route.device))?;
        let mut neighbours = self.marked(None)?;
        let mut removed = Vec::new();
        for (port, vni) in topology
            .all()
            .filter_map(|port| Some((port, monitored_vni(port)?)))
        {
            let svis: BTreeSet<u32> = by_vni.svis(vni).collect();
            let its_own = neighbours
                .extract_if(.., |entry| svis.contains(&entry.device))
                .collect();
            if self.shared.owner.owns(port) {
                self.remove_rows(Some(port.index), its_own, |_| false)?;
                self.remove_port(vni)?;
                removed.push(vni);
            }
        }
        // No daemon has a port for the rest.
        self.remove_rows(None, neighbours, |_| false)?;
        lock(&self.shared.advertised).clear();
        Ok(removed)
    }
}
