//! A snapshot of the host's devices. It is small, so any change has it read again whole, which
//! also picks up the changes that the kernel does not announce.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Context, Result, opened};
use crate::wire::{Address, Device, Kind, MAIN_TABLE, TableReader, Vlans};

#[derive(Default)]
pub(crate) struct Topology {
    pub devices: BTreeMap<u32, Device>,
    pub vlans: BTreeMap<u32, Vlans>,
    /// All but the announced ones, which say nothing of how the host is set up.
    pub addresses: Vec<Address>,
    pub vip_addresses: Vec<Address>,
}

impl Topology {
    pub fn read() -> Result<Self> {
        let mut tables = opened(TableReader::open())?;
        let mut topology = Self::default();
        topology.add(tables.devices(None).to(|| "list the interfaces".into())?);
        let vlan_aware = Kind::Bridge { vlan_aware: true };
        if topology.all().any(|device| device.kind == vlan_aware) {
            let vlans = tables.vlans().to(|| "list the bridge VLANs".into())?;
            // A NIC with its own switch is listed again, after the bridge's account of it.
            topology.vlans.extend(vlans.into_iter().rev());
        }
        let addresses = tables.addresses().to(|| "list the addresses".into())?;
        (topology.vip_addresses, topology.addresses) =
            addresses.into_iter().partition(|it| it.is_vip);
        Ok(topology)
    }

    pub fn add(&mut self, devices: impl IntoIterator<Item = Device>) {
        self.devices
            .extend(devices.into_iter().map(|device| (device.index, device)));
    }

    pub fn all(&self) -> impl Iterator<Item = &Device> {
        self.devices.values()
    }

    pub fn named(&self, name: &str) -> Option<&Device> {
        self.all().find(|device| device.name == name)
    }

    /// The name of the device with this index, or the index if it has gone.
    pub fn name(&self, index: u32) -> String {
        let device = self.devices.get(&index);
        device.map_or_else(|| format!("#{index}"), |device| device.name.clone())
    }

    pub fn master(&self, device: &Device) -> Option<&Device> {
        self.devices.get(&device.master?)
    }

    pub fn lower(&self, device: &Device) -> Option<&Device> {
        self.devices.get(&device.lower?)
    }

    /// The VRF that a device is in, or is. `None` stands for the default VRF.
    pub fn vrf<'a>(&'a self, device: &'a Device) -> Option<&'a Device> {
        let is_vrf = |it: &&Device| matches!(it.kind, Kind::Vrf { .. });
        [Some(device), self.master(device)]
            .into_iter()
            .flatten()
            .find(is_vrf)
    }

    /// The routing table for what arrives on a device.
    pub fn table(&self, device: &Device) -> u32 {
        match self.vrf(device).map(|vrf| vrf.kind) {
            Some(Kind::Vrf { table }) => table,
            _ => MAIN_TABLE,
        }
    }

    /// The devices and addresses that can lie on the way to a VTEP.
    pub fn underlay(&self) -> (Vec<&Device>, Vec<&Address>) {
        let is_vxlan = |device: &Device| matches!(device.kind, Kind::Vxlan(_));
        let vxlans = self.all().filter(|device| is_vxlan(device));
        let bridges: BTreeSet<u32> = vxlans.filter_map(|vxlan| vxlan.master).collect();
        let is_tenants = |device: &Device| {
            is_vxlan(device)
                || device.is_for_vips()
                || (device.kind == Kind::Tun && device.name.starts_with(crate::owner::NAME_PREFIX))
                || device
                    .master
                    .is_some_and(|master| bridges.contains(&master))
                || std::iter::successors(Some(device), |upper| self.lower(upper))
                    .take(MAX_STACK)
                    .any(|layer| bridges.contains(&layer.index))
        };
        let devices: Vec<&Device> = self.all().filter(|device| !is_tenants(device)).collect();
        let addresses = self.addresses.iter().filter(|address| {
            let by_index = devices.binary_search_by_key(&address.device, |device| device.index);
            by_index.is_ok()
        });
        let addresses = addresses.collect();
        (devices, addresses)
    }
}

/// The kernel stacks devices no deeper than this.
pub(crate) const MAX_STACK: usize = 8;
