//! A VNI's devices, its monitor port and this host's addresses in it.

use std::collections::HashMap;

use evpulse_engine::{DevicesError, Mac, Vni, VniDevices};

use crate::owner::{Owner, port_name};
use crate::topology::Topology;
use crate::vni_devices::VniIndex;
use crate::wire::{Address, Device, Kind};

/// All that the topology says about a VNI.
#[derive(PartialEq)]
pub(super) struct Site {
    pub devices: Result<VniDevices, DevicesError>,
    pub port: Option<u32>,
    /// Whether some device has the monitor port's name, and if so whether it is ours.
    pub port_is_ours: Option<bool>,
    /// This host's interfaces in the tenant: the bridge, the SVI and macvlans on that.
    pub own_macs: Vec<(Mac, u32)>,
    /// The SVI and the macvlans on it.
    pub interfaces: Vec<u32>,
    pub addresses: Vec<Address>,
}

impl Site {
    pub fn without(error: DevicesError) -> Self {
        Self {
            devices: Err(error),
            port: None,
            port_is_ours: None,
            own_macs: Vec::new(),
            interfaces: Vec::new(),
            addresses: Vec::new(),
        }
    }
}

/// A topology, indexed for finding many sites.
pub(super) struct Sites<'a> {
    topology: &'a Topology,
    by_vni: VniIndex<'a>,
    names: HashMap<&'a str, &'a Device>,
    macvlans: Vec<&'a Device>,
}

impl<'a> Sites<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        Self {
            topology,
            by_vni: VniIndex::new(topology),
            names: topology.all().map(|d| (d.name.as_str(), d)).collect(),
            macvlans: topology.all().filter(|d| d.kind == Kind::Macvlan).collect(),
        }
    }

    pub fn find(&self, vni: Vni, l3vni: Option<Vni>, owner: &Owner) -> Site {
        let devices = match self.by_vni.find_tenant(vni, l3vni) {
            Ok(devices) => devices,
            Err(error) => return Site::without(error),
        };
        let svi = devices.svi.as_ref().map(|svi| svi.index);
        let macvlans = (self.macvlans.iter()).filter(|d| svi.is_some() && d.lower == svi);
        let routed: Vec<u32> = svi.into_iter().chain(macvlans.map(|d| d.index)).collect();
        let named = self.names.get(port_name(vni).as_str());
        let port = named.filter(|port| owner.owns(port) && self.has_joined(port, &devices));
        Site {
            port: port.map(|port| port.index),
            port_is_ours: named.map(|port| owner.owns(port)),
            own_macs: ([devices.bridge.index].iter().chain(&routed))
                .filter_map(|index| Some((self.topology.devices.get(index)?.mac?, *index)))
                .collect(),
            addresses: (self.topology.addresses.iter().copied())
                .filter(|address| routed.contains(&address.device))
                .collect(),
            interfaces: routed,
            devices: Ok(devices),
        }
    }

    fn has_joined(&self, port: &Device, devices: &VniDevices) -> bool {
        let pvid = self.topology.vlans.get(&port.index).and_then(|v| v.pvid);
        port.up
            && port.master == Some(devices.bridge.index)
            && (devices.vlan.is_none() || devices.vlan == pvid)
    }
}
