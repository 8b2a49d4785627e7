//! Finds the devices that carry a VNI on this host.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use evpulse_engine::{DevicesError, Interface, L3vni, Mac, Routing, Vni, VniDevices};

use crate::topology::Topology;
use crate::wire::{Device, Kind, Selector, Vxlan};

/// A VXLAN device that has some VNI.
struct Carrier<'a> {
    device: &'a Device,
    vxlan: Vxlan,
    vlan: Option<u16>,
}

/// A topology, indexed for finding the devices of many VNIs.
pub(crate) struct VniIndex<'a> {
    topology: &'a Topology,
    carriers: BTreeMap<Vni, Vec<Carrier<'a>>>,
    /// VLAN devices, by the device below and their VLAN.
    vlan_devices: BTreeMap<(u32, u16), &'a Device>,
}

impl<'a> VniIndex<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let mut index = Self {
            topology,
            carriers: BTreeMap::new(),
            vlan_devices: BTreeMap::new(),
        };
        for device in topology.all() {
            match (device.kind, device.lower) {
                (Kind::Vxlan(vxlan), _) => index.add_carrier(device, vxlan),
                (Kind::Vlan { id, .. }, Some(lower)) => {
                    index.vlan_devices.insert((lower, id), device);
                }
                _ => {}
            }
        }
        index
    }

    fn add_carrier(&mut self, device: &'a Device, vxlan: Vxlan) {
        let vlans = self.topology.vlans.get(&device.index);
        let mut add = |vni, vlan| {
            if let Ok(vni) = Vni::new(vni) {
                let carriers = self.carriers.entry(vni).or_default();
                carriers.push(Carrier {
                    device,
                    vxlan,
                    vlan,
                });
            }
        };
        match vxlan.vni {
            Some(vni) => add(vni, vlans.and_then(|vlans| vlans.pvid)),
            None => {
                for &(vlan, vni) in vlans.iter().flat_map(|vlans| &vlans.tunnels) {
                    add(vni, Some(vlan));
                }
            }
        }
    }

    /// The first of the VNI's devices that is usable, or what is wrong with the first.
    pub fn find(&self, vni: Vni) -> Result<VniDevices, DevicesError> {
        let usable = self
            .candidates(vni)
            .map(|devices| self.require_up(devices?));
        usable.min_by_key(Result::is_err).unwrap_or_else(|| {
            let found = self.carriers.keys().copied().collect();
            Err(DevicesError::NoDevice { vni, found })
        })
    }

    /// The same for a tenant, which also needs the devices of its L3VNI if it has one.
    pub fn find_tenant(&self, vni: Vni, l3vni: Option<Vni>) -> Result<VniDevices, DevicesError> {
        let mut devices = self.find(vni)?;
        if let Some(l3vni) = l3vni {
            devices.routing = Some(self.routing(&devices, &self.find(l3vni)?)?);
        }
        Ok(devices)
    }

    fn routing(&self, own: &VniDevices, l3: &VniDevices) -> Result<Routing, DevicesError> {
        let ((own_svi, gateway), (svi, router_mac)) = (self.routed_svi(own)?, self.routed_svi(l3)?);
        let (own_vrf, vrf) = (self.topology.vrf(own_svi), self.topology.vrf(svi));
        if own_vrf != vrf {
            let name = |vrf: Option<&Device>| vrf.map(|vrf| vrf.name.clone());
            return Err(DevicesError::OtherVrf {
                svi: own_svi.name.clone(),
                vrf: name(own_vrf),
                l3vni: l3.vni,
                l3_vrf: name(vrf),
            });
        }
        if let Some(vrf) = vrf.filter(|vrf| !vrf.up) {
            return Err(DevicesError::Down(vrf.name.clone()));
        }
        Ok(Routing {
            l3vni: L3vni {
                vni: l3.vni,
                router_mac,
                udp_port: l3.udp_port,
                local: l3.local,
            },
            svi: svi.interface(),
            vrf: vrf.map(Device::interface),
            table: self.topology.table(svi),
            gateway,
        })
    }

    /// The VNI's SVI, which must be up, and its MAC.
    fn routed_svi(&self, devices: &VniDevices) -> Result<(&'a Device, Mac), DevicesError> {
        let svi = (devices.svi.as_ref()).and_then(|svi| self.topology.devices.get(&svi.index));
        match svi.and_then(|svi| Some((svi, svi.mac?))) {
            Some((svi, mac)) if svi.up => Ok((svi, mac)),
            Some((svi, _)) => Err(DevicesError::Down(svi.name.clone())),
            None => Err(DevicesError::NoSvi {
                vni: devices.vni,
                bridge: devices.bridge.name.clone(),
                vlan: devices.vlan.unwrap_or_default(),
            }),
        }
    }

    /// The devices through which a route enters some VNI: SVIs, macvlans on those, and VXLAN devices.
    pub fn overlay(&self) -> BTreeSet<u32> {
        let svis: BTreeSet<u32> = (self.carriers.keys().flat_map(|&vni| self.svis(vni))).collect();
        let others = self.topology.all().filter(|device| match device.kind {
            Kind::Macvlan => device.lower.is_some_and(|lower| svis.contains(&lower)),
            kind => matches!(kind, Kind::Vxlan(_)),
        });
        &others.map(|device| device.index).collect() | &svis
    }

    /// The devices on which the VNI can have neighbours, up or not.
    pub fn svis(&self, vni: Vni) -> impl Iterator<Item = u32> {
        self.candidates(vni)
            .filter_map(|devices| Some(devices.ok()?.svi?.index))
    }

    fn candidates(&self, vni: Vni) -> impl Iterator<Item = Result<VniDevices, DevicesError>> {
        let carriers = self.carriers.get(&vni).into_iter().flatten();
        carriers.map(move |carrier| self.devices(vni, carrier))
    }

    fn require_up(&self, devices: VniDevices) -> Result<VniDevices, DevicesError> {
        for link in [&devices.bridge, &devices.vxlan] {
            let device = self.topology.devices.get(&link.index);
            if !device.is_some_and(|device| device.up) {
                return Err(DevicesError::Down(link.name.clone()));
            }
        }
        Ok(devices)
    }

    fn devices(&self, vni: Vni, carrier: &Carrier) -> Result<VniDevices, DevicesError> {
        let device = carrier.device;
        let master = self.topology.master(device);
        let Some((bridge, Kind::Bridge { vlan_aware })) = master.map(|m| (m, m.kind)) else {
            return Err(DevicesError::NoBridge(device.name.clone()));
        };
        let (vlan, svi) = match carrier.vlan {
            _ if !vlan_aware => (None, Some(bridge)),
            Some(vlan) => (Some(vlan), self.svi(bridge, vlan)),
            None => {
                return Err(DevicesError::NoVlan {
                    vxlan: device.name.clone(),
                    bridge: bridge.name.clone(),
                });
            }
        };
        Ok(VniDevices {
            vni,
            bridge: bridge.interface(),
            vxlan: device.interface(),
            external: carrier.vxlan.vni.is_none(),
            vlan,
            svi: svi.map(Device::interface),
            mtu: bridge.mtu,
            port_mtu: bridge.mtu.max(device.mtu),
            udp_port: carrier.vxlan.udp_port,
            local: carrier.vxlan.local,
            routing: None,
        })
    }

    fn svi(&self, bridge: &'a Device, vlan: u16) -> Option<&'a Device> {
        let vlans = self.topology.vlans.get(&bridge.index);
        let native = vlans.is_some_and(|vlans| vlans.pvid == Some(vlan));
        let tagged = self.vlan_devices.get(&(bridge.index, vlan)).copied();
        tagged.or(native.then_some(bridge))
    }
}

impl Device {
    pub(crate) fn interface(&self) -> Interface {
        Interface {
            index: self.index,
            name: self.name.clone(),
        }
    }
}

/// Names the kernel's rows on a VNI's devices.
pub(crate) trait RowSelectors {
    fn bridged(&self, mac: Mac) -> Selector;
    fn tunnelled(&self, mac: Mac) -> Selector;
    fn neighbour(&self, ip: IpAddr) -> Option<Selector>;
}

impl RowSelectors for VniDevices {
    fn bridged(&self, mac: Mac) -> Selector {
        let (port, vlan) = (self.vxlan.index, self.vlan);
        Selector::Bridged { port, vlan, mac }
    }

    fn tunnelled(&self, mac: Mac) -> Selector {
        let (vxlan, vni) = (self.vxlan.index, self.vni.get());
        Selector::Tunnelled { vxlan, vni, mac }
    }

    fn neighbour(&self, ip: IpAddr) -> Option<Selector> {
        let device = self.svi.as_ref()?.index;
        Some(Selector::Neighbour { device, ip })
    }
}
