//! The kernel's devices and routes, as far as decisions depend on them.

use std::net::IpAddr;

use super::{Hop, Location, Mac, Prefix, RouteMatch, Routing, Source, Vni, Vteps};

/// The kernel's tables, as far as they say where backends are.
pub trait Fabric {
    /// The MAC that a Type-2 route gives this address.
    fn neighbour(&self, vni: Vni, ip: IpAddr) -> Option<Mac>;
    fn locate(&self, vni: Vni, mac: Mac) -> Option<Location>;

    /// The longest match in the table of the tenant's L3VNI, if it has one.
    fn route(&self, _vni: Vni, _ip: IpAddr) -> RouteMatch {
        RouteMatch::OwnVni
    }
}

/// All that the engine reads of the kernel. The answers come from a copy, so none of them waits.
pub trait FabricView: Fabric {
    /// Succeeds once the VNI is watched, its devices are up and its rows are read.
    fn devices(&self, vni: Vni) -> Result<&VniDevices, DevicesError>;
    fn flood_list(&self, vni: Vni) -> Vteps;
    /// The flood list and every VTEP that a row names, in the tenant's L3VNI too.
    fn known_vteps(&self, vni: Vni) -> Vteps;
    /// Whoever else has the source's MAC or one of its addresses.
    fn holder(&self, vni: Vni, source: &Source) -> Option<SourceHolder>;
    /// Whether the source's FDB row and all its neighbours are in place, and its host routes if the
    /// tenant has only an L3VNI.
    fn is_advertised(&self, vni: Vni, source: &Source) -> bool;
    /// The index of our monitor port, if it is up and in the VNI's bridge and VLAN.
    fn port(&self, vni: Vni) -> Option<u32>;
    /// The VNIs, watched or not, that have a monitor port of ours.
    fn ports(&self) -> Vec<Vni>;
    /// Why the VNI's monitor port cannot be ours, if another program's device has its name.
    fn port_obstacle(&self, vni: Vni) -> Option<String>;
    fn interface(&self, name: &str) -> Option<Interface>;
    /// The NICs below an interface: itself, a VLAN's parent, or a bond's members.
    fn nics(&self, name: &str) -> Result<Vec<Nic>, String>;
}

/// A part of the kernel's view that has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FabricChange {
    /// Its devices, their addresses or its monitor port changed, or its rows are now read.
    /// Anything about this VNI may differ, with no further change to say so.
    Devices(Vni),
    Neighbour(Vni, IpAddr),
    /// Its rows changed, or the nexthop group that they name.
    Mac(Vni, Mac),
    /// The longest match for any address within the prefix may differ.
    Route(Vni, Prefix),
    /// The flood list or the set of known VTEPs changed.
    Vteps(Vni),
    /// A route to a VTEP, or the NICs below an interface, may have changed.
    Underlay,
    /// Events were dropped, and the view is suspect until `Resynced`.
    Lost,
    /// The view is true again. Look at everything.
    Resynced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
}

/// The devices that carry a VNI on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VniDevices {
    pub vni: Vni,
    pub bridge: Interface,
    pub vxlan: Interface,
    /// Whether the VXLAN device is `external`: it takes each frame's VNI from the bridge.
    pub external: bool,
    /// The VNI's VLAN, on a VLAN-aware bridge.
    pub vlan: Option<u16>,
    /// The device that has the VNI's neighbours: the bridge, or its device for the VLAN. With none,
    /// a source is advertised by its MAC alone.
    pub svi: Option<Interface>,
    /// The bridge's MTU.
    pub mtu: u32,
    /// A bridge follows its smallest port, so ours must grow when the VXLAN device does.
    pub port_mtu: u32,
    pub udp_port: u16,
    /// This host's VTEP address, if the VXLAN device names one.
    pub local: Option<IpAddr>,
    /// `None` unless the tenant has an L3VNI.
    pub routing: Option<Routing>,
}

impl VniDevices {
    /// Whether these are the devices of the L3VNI itself, so that the source is a host route.
    pub fn is_l3vni(&self) -> bool {
        (self.routing.as_ref()).is_some_and(|routing| routing.l3vni.vni == self.vni)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DevicesError {
    #[error("no VXLAN device has VNI {vni} (found {})", list(.found))]
    NoDevice { vni: Vni, found: Vec<Vni> },
    #[error("VXLAN device {0} is not in a bridge")]
    NoBridge(String),
    #[error("VXLAN device {vxlan} has no PVID on the VLAN-aware bridge {bridge}")]
    NoVlan { vxlan: String, bridge: String },
    #[error("VNI {vni} has no interface to route through; add one for VLAN {vlan} on {bridge}")]
    NoSvi { vni: Vni, bridge: String, vlan: u16 },
    #[error(
        "{svi} is in {}, but L3VNI {l3vni} is in {}; put both in one VRF, or correct `l3vni`",
        name_vrf(.vrf.as_deref()),
        name_vrf(.l3_vrf.as_deref())
    )]
    OtherVrf {
        svi: String,
        /// `None` stands for the default VRF.
        vrf: Option<String>,
        l3vni: Vni,
        l3_vrf: Option<String>,
    },
    #[error("{0} is down")]
    Down(String),
    #[error("the kernel's tables for VNI {0} are not read yet")]
    NotRead(Vni),
}

fn name_vrf(vrf: Option<&str>) -> String {
    vrf.map_or_else(|| "the default VRF".into(), |name| format!("VRF {name}"))
}

fn list(vnis: &[Vni]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<String> = vnis.iter().take(SHOWN).map(Vni::to_string).collect();
    match vnis.len() {
        0 => "none".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}

/// A device to attach XDP to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub index: u32,
    pub name: String,
    /// A veth or the like, on which checksums may arrive unfinished.
    pub software: bool,
    pub mtu: u32,
}

/// The ways from this host to a VTEP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnderlayRoute {
    /// The outer source address.
    pub source: IpAddr,
    /// The ways out that are live and resolved. There may be none.
    pub hops: Vec<Hop>,
    /// Where replies can arrive: the NICs of every next hop, standby or without carrier too.
    pub nics: Vec<Nic>,
}

/// Somebody else who has a source's MAC or one of its addresses.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SourceHolder {
    #[error("{mac} is behind {}", name_vteps(.vteps))]
    Remote { mac: Mac, vteps: Vteps },
    #[error("{mac} is on bridge port {port}")]
    Port { mac: Mac, port: String },
    #[error("{mac} is the address of this host's {device}")]
    HostMac { mac: Mac, device: String },
    #[error("{ip} is an address of this host's {device}")]
    HostAddress { ip: IpAddr, device: String },
    #[error("{ip} belongs to {mac}{}", name_place(.vteps))]
    Neighbour { ip: IpAddr, mac: Mac, vteps: Vteps },
    /// A host route would take the address from any station there, and none shows in the table.
    #[error(
        "{ip} is in {subnet} on this host's {device}; with only l3vni, take the source from outside all subnets"
    )]
    Subnet {
        ip: IpAddr,
        subnet: Prefix,
        device: String,
    },
    /// It leads to these VTEPs, or else out of this device, or nowhere.
    #[error("{ip} has a host route {}", name_way(.vteps, .device.as_deref()))]
    HostRoute {
        ip: IpAddr,
        vteps: Vteps,
        device: Option<String>,
    },
}

fn name_way(vteps: &[IpAddr], device: Option<&str>) -> String {
    match (vteps, device) {
        ([], Some(device)) => format!("out of {device}"),
        ([], None) => "that is not evpulse's".into(),
        _ => format!("to {}", name_vteps(vteps)),
    }
}

fn name_vteps(vteps: &[IpAddr]) -> String {
    let names: Vec<String> = vteps.iter().map(IpAddr::to_string).collect();
    match names.as_slice() {
        [] => "another VTEP".into(),
        [only] => format!("VTEP {only}"),
        _ => format!("VTEPs {}", names.join(", ")),
    }
}

fn name_place(vteps: &[IpAddr]) -> String {
    match vteps {
        [] => String::new(),
        _ => format!(", which is behind {}", name_vteps(vteps)),
    }
}
