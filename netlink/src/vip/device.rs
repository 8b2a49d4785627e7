//! The veth pair that a tenant's announced addresses live on. Not every kernel has dummy devices.
//!
//! One end, the holder, is in the tenant's VRF. In a bridged tenant the other is a port of the bridge.
//! In a routed one it is in the VRF too, and dormant: an address there is local, but a routing daemon
//! does not advertise it.

use std::collections::BTreeMap;
use std::io;

use evpulse_engine::vip::VipMode;
use evpulse_engine::{Interface, Mac, Vni};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelLink, NewLink, SetLink};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkMode,
};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth};

use super::{VipPlace, VipRows};
use crate::error::{Context, Error, Result};
use crate::host_devices::{HostDevices, RoutingDomain};
use crate::owner::owner_name;
use crate::wire::{Device, Kind, errno};

const HOLDER_PREFIX: &str = "evpv";
/// Proxmox's `ifreload` takes a port out of its bridge unless its name starts with `veth`, or the like.
pub const BRIDGE_PORT_PREFIX: &str = "vethevp";
const DORMANT_PREFIX: &str = "evpw";
const PREFIXES: [&str; 3] = [HOLDER_PREFIX, BRIDGE_PORT_PREFIX, DORMANT_PREFIX];
/// A bridge with no MAC of its own takes the lowest of its ports', and no unicast MAC is higher.
const PORT_MAC: Mac = Mac([0xfe, 0xff, 0xff, 0xff, 0xff, 0xff]);

/// A tenant's pair, as the kernel has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VipDevice {
    pub vni: Vni,
    pub holder: Interface,
    /// The other end.
    pub port: Interface,
    vrf: Option<u32>,
}

impl VipDevice {
    /// The place of an announced address.
    pub fn place(&self) -> VipPlace {
        VipPlace::new(self.holder.index, self.vrf)
    }

    /// In a routed tenant, the place of an address that is local and not advertised.
    pub fn dormant_place(&self) -> VipPlace {
        VipPlace::new(self.port.index, self.vrf)
    }
}

fn vni_after(prefix: &str, device: &Device) -> Option<Vni> {
    Vni::new(device.name.strip_prefix(prefix)?.parse().ok()?).ok()
}

impl Device {
    /// Whether it is an end of any daemon's pair.
    pub(crate) fn is_for_vips(&self) -> bool {
        (owner_name(self).is_some() || self.is_new_veth())
            && PREFIXES.iter().any(|it| vni_after(it, self).is_some())
    }

    /// The kernel takes no alias with a new device, so a killed daemon can leave one without.
    fn is_new_veth(&self) -> bool {
        self.kind == Kind::OtherSoftware
            && (self.alias.is_empty() && !self.up && self.master.is_none())
    }
}

/// The devices of one snapshot that have the names of pairs, whoever made them.
pub struct VipDevices<'a>(BTreeMap<(Vni, &'static str), &'a Device>);

impl<'a> VipDevices<'a> {
    pub fn new(devices: &'a HostDevices) -> Self {
        let named = |device: &'a Device| {
            let mut prefixes = PREFIXES.into_iter();
            prefixes.find_map(|it| Some(((vni_after(it, device)?, it), device)))
        };
        Self(devices.0.all().filter_map(named).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn get(&self, vni: Vni, prefix: &'static str) -> Option<&'a Device> {
        self.0.get(&(vni, prefix)).copied()
    }

    /// The indexes of the devices with the names of this VNI's pair.
    pub fn ends(&self, vni: Vni) -> impl Iterator<Item = u32> {
        PREFIXES
            .into_iter()
            .filter_map(move |it| Some(self.get(vni, it)?.index))
    }
}

fn link(device: &Device) -> LinkMessageBuilder<LinkUnspec> {
    LinkUnspec::new_with_index(device.index)
}

impl VipRows {
    pub(super) fn may_take(&self, device: &Device) -> bool {
        device.alias == self.owner.alias() || device.is_new_veth()
    }

    /// The VNIs for which this daemon has a pair.
    pub fn owned(&self, pairs: &VipDevices<'_>) -> Vec<Vni> {
        let holders = pairs.0.iter().filter(|it| it.0.1 == HOLDER_PREFIX);
        let own = holders.filter(|it| self.may_take(it.1));
        own.map(|it| it.0.0).collect()
    }

    /// Makes, adopts or repairs a tenant's pair, and says whether that changed anything.
    pub fn ensure_device(
        &mut self,
        vni: Vni,
        mode: VipMode,
        domain: &RoutingDomain,
        pairs: &VipDevices<'_>,
    ) -> Result<(VipDevice, bool)> {
        let port_prefix = match mode {
            VipMode::Bridged => BRIDGE_PORT_PREFIX,
            VipMode::Routed => DORMANT_PREFIX,
        };
        let ends = [HOLDER_PREFIX, port_prefix].map(|it| pairs.get(vni, it));
        if let Some(foreign) = ends.iter().flatten().find(|it| !self.may_take(it)) {
            return Err(Error::ForeignDevice(foreign.name.clone()));
        }
        let [holder, port] = match ends {
            [Some(holder), Some(port)] => [holder.clone(), port.clone()],
            _ => {
                // It may have been made for the other mode.
                self.remove_device(vni, pairs)?;
                self.create([HOLDER_PREFIX, port_prefix].map(|it| format!("{it}{vni}")))?
            }
        };
        let vrf = domain.vrf.as_ref().map(|it| it.index);
        let mut repair = || {
            let mut has_changed = self.prepare(&holder, link(&holder))?;
            has_changed |= self.prepare(&port, port_settings(&port, mode))?;
            has_changed |= self.move_to(&holder, vrf)?;
            if mode == VipMode::Routed {
                has_changed |= self.move_to(&port, vrf)?;
            }
            for end in [&port, &holder].into_iter().filter(|it| !it.up) {
                self.set(link(end).up())?;
                has_changed = true;
            }
            Ok(has_changed)
        };
        let has_changed = repair().to(|| format!("set up {}", holder.name))?;
        let device = VipDevice {
            vni,
            holder: holder.interface(),
            port: port.interface(),
            vrf,
        };
        Ok((device, has_changed))
    }

    /// Deletes the VNI's pair with all that is on it, if there is one and it is this daemon's.
    pub fn remove_device(&mut self, vni: Vni, pairs: &VipDevices<'_>) -> Result<()> {
        let holder = pairs.get(vni, HOLDER_PREFIX).filter(|it| self.may_take(it));
        holder.map_or(Ok(()), |holder| {
            let deleted = self.requests.delete(DelLink(link(holder).build()));
            deleted.to(|| format!("delete {}", holder.name))
        })
    }

    fn create(&mut self, [holder, port]: [String; 2]) -> Result<[Device; 2]> {
        let mut create = || {
            let pair = LinkVeth::new(&holder, &port).build();
            (self.requests).change(NewLink(pair), NLM_F_CREATE | NLM_F_EXCL)?;
            let mut find = |name| {
                let device = self.tables.device_named(name)?;
                device.ok_or_else(|| io::Error::from(io::ErrorKind::NotFound))
            };
            Ok([find(&holder)?, find(&port)?])
        };
        create().to(|| format!("add the veth pair {holder} and {port}"))
    }

    fn set<T>(&mut self, settings: LinkMessageBuilder<T>) -> io::Result<()> {
        self.requests.change(SetLink(settings.build()), 0)
    }

    /// Keeps a new end from ever speaking for an address. The mark comes last, and says that it is done.
    fn prepare(
        &mut self,
        end: &Device,
        settings: LinkMessageBuilder<LinkUnspec>,
    ) -> io::Result<bool> {
        if end.alias == self.owner.alias() {
            return Ok(false);
        }
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let no_address = LinkAttribute::AfSpecUnspec(vec![no_address]);
        match self.set(link(end).append_extra_attribute(no_address)) {
            // The host has no IPv6.
            Err(error) if errno(&error) == Some(libc::EAFNOSUPPORT) => {}
            result => result?,
        }
        self.set(settings.arp(false).alias(self.owner.alias()))?;
        Ok(true)
    }

    fn move_to(&mut self, end: &Device, vrf: Option<u32>) -> io::Result<bool> {
        if end.master == vrf {
            return Ok(false);
        }
        self.set(link(end).controller(vrf.unwrap_or(0)))?;
        Ok(true)
    }
}

fn port_settings(port: &Device, mode: VipMode) -> LinkMessageBuilder<LinkUnspec> {
    match mode {
        VipMode::Bridged => link(port).address(PORT_MAC.0.into()),
        VipMode::Routed => {
            link(port).append_extra_attribute(LinkAttribute::Mode(LinkMode::Dormant))
        }
    }
}
