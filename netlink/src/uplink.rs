//! From a routed interface down to the NICs that carry its frames.

use evpulse_engine::Nic;

use crate::error::{Context, Error, Result};
use crate::topology::{MAX_STACK, Topology};
use crate::wire::{Device, Kind, TableReader};

/// A NIC as seen from an interface above it.
pub(crate) struct Leg {
    pub nic: Nic,
    pub vlan: Option<u16>,
    /// Whether the interface can send on it now.
    pub active: bool,
}

impl Device {
    pub fn nic(&self) -> Nic {
        Nic {
            index: self.index,
            name: self.name.clone(),
            software: self.kind != Kind::Hardware,
            mtu: self.mtu,
        }
    }
}

impl Topology {
    /// Reads just one interface and what is below it.
    pub fn below(tables: &mut TableReader, top: Device) -> Result<Self> {
        let mut topology = Self::default();
        let mut unexplored = vec![top];
        while let Some(device) = unexplored.pop() {
            let below = match (device.kind, device.lower) {
                (Kind::Bond, _) => tables.devices(Some(device.index)),
                (_, Some(lower)) => tables.device(lower).map(Vec::from_iter),
                _ => Ok(Vec::new()),
            };
            let below = below.to(|| format!("find the devices below {}", device.name))?;
            topology.add([device]);
            let is_new = |device: &Device| !topology.devices.contains_key(&device.index);
            unexplored.extend(below.into_iter().filter(is_new));
        }
        Ok(topology)
    }

    pub fn nics(&self, name: &str) -> Result<Vec<Nic>> {
        let device = (self.named(name)).ok_or_else(|| Error::NoInterface(name.to_owned()))?;
        Ok(self.legs(device)?.into_iter().map(|leg| leg.nic).collect())
    }

    pub fn legs(&self, device: &Device) -> Result<Vec<Leg>> {
        self.descend(device, MAX_STACK)
    }

    fn descend(&self, device: &Device, depth: usize) -> Result<Vec<Leg>> {
        let refuse = |reason| {
            let name = device.name.clone();
            Err(Error::Uplink { name, reason })
        };
        let Some(depth) = depth.checked_sub(1) else {
            return refuse("it is below too many devices");
        };
        let mut legs = Vec::new();
        match (device.kind, self.lower(device)) {
            _ if device.mac.is_none() => return refuse("it is not an Ethernet device"),
            (Kind::Bridge { .. }, _) => {
                return refuse("it is a bridge; name the NIC in `dataplane.interfaces`");
            }
            (Kind::Bond, _) => {
                for member in self.all().filter(|d| d.master == Some(device.index)) {
                    legs.extend(self.descend(member, depth)?);
                }
            }
            (Kind::Vlan { id, dot1q }, Some(lower)) => {
                legs = self.descend(lower, depth)?;
                for leg in &mut legs {
                    if leg.vlan.replace(id).is_some() || !dot1q {
                        return refuse("only a single 802.1Q tag is supported");
                    }
                }
            }
            (_, Some(lower)) => legs = self.descend(lower, depth)?,
            (_, None) => legs.push(Leg {
                nic: device.nic(),
                vlan: None,
                active: true,
            }),
        }
        for leg in &mut legs {
            leg.active &= device.up && device.carrier && !device.standby;
        }
        Ok(legs)
    }
}
