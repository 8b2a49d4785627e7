//! Neighbour entries and FDB rows, which share one message.

use std::net::IpAddr;
use std::ops::ControlFlow;
use std::{fmt, io};

use evpulse_engine::Mac;
use netlink_packet_core::Nla;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::GetNeighbour;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage,
};

use super::attributes::Bytes;
use super::tables::TableReader;

/// The protocol of our neighbours and routes. Neither Linux nor iproute2 assigns this number.
pub(crate) const PROTOCOL: u8 = 229;

const NDMSG: usize = 12;
const NDA_MASTER: u16 = 9;
const NDA_SRC_VNI: u16 = 11;
const NDA_PROTOCOL: u16 = 12;
pub(super) const NDA_NH_ID: u16 = 13;
const NUD_VALID: u16 = libc::NUD_PERMANENT
    | libc::NUD_NOARP
    | libc::NUD_REACHABLE
    | libc::NUD_PROBE
    | libc::NUD_STALE
    | libc::NUD_DELAY;

/// Where a VXLAN device sends a MAC's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Vtep(IpAddr),
    Nexthop(u32),
}

/// A row of the neighbour table, of a bridge's FDB or of a VXLAN device's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    pub is_fdb: bool,
    pub device: u32,
    state: u16,
    flags: NeighbourFlags,
    protocol: u8,
    pub ip: Option<IpAddr>,
    pub mac: Option<Mac>,
    /// The bridge, in a bridge's row.
    pub master: Option<u32>,
    pub vlan: Option<u16>,
    pub source_vni: Option<u32>,
    pub nexthop: Option<u32>,
}

impl Entry {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let family = i32::from(message.u8()?);
        let mut entry = Self {
            is_fdb: family == libc::AF_BRIDGE,
            device: message.skip(4).u32()?,
            state: message.skip(8).u16()?,
            flags: NeighbourFlags::from_bits_retain(message.skip(10).u8()?),
            ..Self::default()
        };
        for (kind, value) in message.skip(NDMSG).attributes() {
            match kind {
                libc::NDA_DST => entry.ip = value.ip(),
                libc::NDA_LLADDR => entry.mac = value.mac(),
                libc::NDA_VLAN => entry.vlan = value.u16().filter(|&vlan| vlan != 0),
                NDA_MASTER => entry.master = value.u32(),
                NDA_SRC_VNI => entry.source_vni = value.u32(),
                NDA_PROTOCOL => entry.protocol = value.u8().unwrap_or(0),
                NDA_NH_ID => entry.nexthop = value.u32(),
                _ => {}
            }
        }
        let known = matches!(family, libc::AF_BRIDGE | libc::AF_INET | libc::AF_INET6);
        (known && !entry.flags.contains(NeighbourFlags::Proxy)).then_some(entry)
    }

    /// A neighbour's MAC, if it has one that frames can be sent to.
    pub fn resolved(&self) -> Option<Mac> {
        self.mac
            .filter(|mac| mac.is_unicast() && self.state & NUD_VALID != 0)
    }

    pub fn target(&self) -> Option<Target> {
        let vtep = self.ip.map(Target::Vtep);
        self.nexthop.map(Target::Nexthop).or(vtep)
    }

    pub fn is_external(&self) -> bool {
        self.flags.contains(NeighbourFlags::ExtLearned)
    }

    pub fn is_sticky(&self) -> bool {
        self.flags.contains(NeighbourFlags::Sticky)
    }

    pub fn is_permanent(&self) -> bool {
        self.state & libc::NUD_PERMANENT != 0
    }

    pub fn is_reachable(&self) -> bool {
        self.state == libc::NUD_REACHABLE
    }

    pub fn is_static(&self) -> bool {
        self.state & libc::NUD_NOARP != 0
    }

    /// Whether the kernel has stopped confirming this neighbour, and would if it were used.
    pub fn is_idle(&self) -> bool {
        let idle = [libc::NUD_NONE, libc::NUD_STALE, libc::NUD_FAILED];
        idle.contains(&self.state) && !self.is_external()
    }

    /// The protocol alone proves little: it survives a replacement that names none.
    pub fn is_marked(&self) -> bool {
        self.protocol == PROTOCOL && self.is_permanent() && !self.is_external()
    }
}

/// The answer to a lookup, as rtnetlink has decoded it.
impl From<NeighbourMessage> for Entry {
    fn from(message: NeighbourMessage) -> Self {
        let mut entry = Self {
            is_fdb: message.header.family == AddressFamily::Bridge,
            device: message.header.ifindex,
            state: message.header.state.into(),
            flags: message.header.flags,
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                // An FDB row's VTEP comes as bytes, since the row has no IP family.
                NeighbourAttribute::Destination(_) => entry.ip = Bytes(&value(&attribute)).ip(),
                NeighbourAttribute::LinkLayerAddress(bytes) => entry.mac = Bytes(&bytes).mac(),
                NeighbourAttribute::Vlan(vlan) if vlan != 0 => entry.vlan = Some(vlan),
                NeighbourAttribute::Controller(bridge) => entry.master = Some(bridge),
                NeighbourAttribute::SourceVni(vni) => entry.source_vni = Some(vni),
                NeighbourAttribute::Protocol(protocol) => entry.protocol = protocol.into(),
                other if other.kind() == NDA_NH_ID => entry.nexthop = Bytes(&value(&other)).u32(),
                _ => {}
            }
        }
        entry
    }
}

fn value(attribute: &NeighbourAttribute) -> Vec<u8> {
    let mut value = vec![0; attribute.value_len()];
    attribute.emit_value(&mut value);
    value
}

/// Names one row.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Selector {
    Neighbour {
        device: u32,
        ip: IpAddr,
    },
    /// A row of the bridge that `port` is in. A lookup finds it on any port.
    Bridged {
        port: u32,
        vlan: Option<u16>,
        mac: Mac,
    },
    Tunnelled {
        vxlan: u32,
        vni: u32,
        mac: Mac,
    },
}

impl Selector {
    pub fn message(self) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        let (header, attributes) = (&mut message.header, &mut message.attributes);
        match self {
            Self::Neighbour { device, ip } => {
                let (family, address) = match ip {
                    IpAddr::V4(ip) => (AddressFamily::Inet, NeighbourAddress::Inet(ip)),
                    IpAddr::V6(ip) => (AddressFamily::Inet6, NeighbourAddress::Inet6(ip)),
                };
                (header.family, header.ifindex) = (family, device);
                attributes.push(NeighbourAttribute::Destination(address));
            }
            Self::Bridged { port, vlan, mac } => {
                (header.family, header.ifindex) = (AddressFamily::Bridge, port);
                header.flags = NeighbourFlags::Controller;
                attributes.push(NeighbourAttribute::LinkLayerAddress(mac.0.into()));
                attributes.extend(vlan.map(NeighbourAttribute::Vlan));
            }
            Self::Tunnelled { vxlan, vni, mac } => {
                (header.family, header.ifindex) = (AddressFamily::Bridge, vxlan);
                header.flags = NeighbourFlags::Own;
                attributes.push(NeighbourAttribute::LinkLayerAddress(mac.0.into()));
                // A lookup names the source VNI so; a row reports it as NDA_SRC_VNI.
                attributes.push(NeighbourAttribute::Vni(vni));
            }
        }
        message
    }
}

/// The neighbours of one device, or of all.
fn neighbour_dump(device: Option<u32>) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message
        .attributes
        .extend(device.map(NeighbourAttribute::IfIndex));
    message
}

/// The FDB rows of one bridge and its ports, or of all.
fn fdb_dump(bridge: Option<u32>) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = AddressFamily::Bridge;
    message
        .attributes
        .extend(bridge.map(NeighbourAttribute::Controller));
    message
}

impl TableReader {
    /// The neighbours that bear our mark, on one device or on all.
    pub fn marked_neighbours(&mut self, device: Option<u32>) -> io::Result<Vec<Entry>> {
        self.dump(GetNeighbour(neighbour_dump(device)), |payload| {
            Entry::parse(payload).filter(Entry::is_marked)
        })
    }

    pub fn neighbours(&mut self, device: u32) -> io::Result<Vec<Entry>> {
        self.dump(GetNeighbour(neighbour_dump(Some(device))), Entry::parse)
    }

    /// The static rows that a bridge has for this port.
    pub fn static_rows(&mut self, port: u32) -> io::Result<Vec<Entry>> {
        let mut request = fdb_dump(None);
        request.header.ifindex = port;
        self.dump(GetNeighbour(request), |payload| {
            Entry::parse(payload).filter(|row| row.master.is_some() && row.is_static())
        })
    }

    /// The rows that tell a VXLAN device where to flood.
    pub fn flood_rows(&mut self, vxlan: u32) -> io::Result<Vec<Entry>> {
        let mut request = fdb_dump(None);
        request.header.ifindex = vxlan;
        self.dump(GetNeighbour(request), |payload| {
            Entry::parse(payload).filter(|row| row.mac == Some(Mac::ZERO))
        })
    }

    /// Hands over a bridge's FDB and then a device's neighbours; `None` stands for all.
    /// Returns whether the kernel took both dumps to be whole.
    pub fn stream_entries(
        &mut self,
        bridge: Option<u32>,
        device: Option<u32>,
        mut each: impl FnMut(Entry) -> ControlFlow<()>,
    ) -> io::Result<bool> {
        let mut each =
            |payload: &[u8]| Entry::parse(payload).map_or(ControlFlow::Continue(()), &mut each);
        Ok(
            self.stream(&GetNeighbour(fdb_dump(bridge)).into(), &mut each)?
                && self.stream(&GetNeighbour(neighbour_dump(device)).into(), &mut each)?,
        )
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Neighbour { ip, .. } => write!(f, "neighbour {ip}"),
            Self::Bridged { mac, .. } | Self::Tunnelled { mac, .. } => write!(f, "FDB row {mac}"),
        }
    }
}
