//! Links, their bridge VLANs and their addresses.

use std::io;
use std::net::IpAddr;

use evpulse_engine::Mac;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{GetAddress, GetLink};
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkMessage};

use super::attributes::Bytes;
use super::framing::Message;
use super::neighbour::PROTOCOL;
use super::tables::TableReader;

/// The protocol number of an announced address. A `snat` address has [`PROTOCOL`].
pub(crate) const VIP_PROTOCOL: u8 = 230;

const IFINFOMSG: usize = 16;
const IFADDRMSG: usize = 8;
const IFA_PROTO: u16 = 11;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_LOCAL: u16 = 4;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_LOCAL6: u16 = 17;
const IFLA_VXLAN_COLLECT_METADATA: u16 = 25;
const IFLA_VRF_TABLE: u16 = 1;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const IFLA_BOND_SLAVE_AD_ACTOR_OPER_PORT_STATE: u16 = 7;
const IFLA_CARRIER_DOWN_COUNT: u16 = 48;
/// The bits of an LACP port that is in sync, collecting and distributing (IEEE 802.1AX).
const LACP_IN_SERVICE: u8 = 0b11_1000;
const IFLA_BRIDGE_VLAN_INFO: u16 = 2;
const IFLA_BRIDGE_VLAN_TUNNEL_INFO: u16 = 3;
const IFLA_BRIDGE_VLAN_TUNNEL_ID: u16 = 1;
const IFLA_BRIDGE_VLAN_TUNNEL_VID: u16 = 2;
const IFLA_BRIDGE_VLAN_TUNNEL_FLAGS: u16 = 3;
const BRIDGE_VLAN_INFO_PVID: u16 = 1 << 1;
const BRIDGE_VLAN_INFO_RANGE_END: u16 = 1 << 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Device {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub kind: Kind,
    /// Only an Ethernet device has one.
    pub mac: Option<Mac>,
    pub mtu: u32,
    pub up: bool,
    pub carrier: bool,
    pub master: Option<u32>,
    /// The device that this one is stacked on, if that is in our namespace.
    pub lower: Option<u32>,
    /// A member that its bond does not send on.
    pub standby: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Hardware,
    Bridge {
        vlan_aware: bool,
    },
    Vxlan(Vxlan),
    Vlan {
        id: u16,
        dot1q: bool,
    },
    Macvlan,
    Bond,
    Vrf {
        table: u32,
    },
    Tun,
    OtherSoftware,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vxlan {
    /// `None` on an `external` device, which carries many.
    pub vni: Option<u32>,
    pub udp_port: u16,
    pub local: Option<IpAddr>,
}

impl Device {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let ethernet = message.skip(2).u16()? == libc::ARPHRD_ETHER;
        let flags = message.skip(8).u32()?.cast_signed();
        let mut device = Self {
            index: message.skip(4).u32()?,
            up: flags & libc::IFF_UP != 0,
            carrier: flags & libc::IFF_LOWER_UP != 0,
            ..Self::default()
        };
        let mut lower_is_elsewhere = false;
        for (kind, value) in message.skip(IFINFOMSG).attributes() {
            match kind {
                libc::IFLA_IFNAME => device.name = value.text(),
                libc::IFLA_IFALIAS => device.alias = value.text(),
                libc::IFLA_ADDRESS if ethernet => device.mac = value.mac(),
                libc::IFLA_MTU => device.mtu = value.u32().unwrap_or(0),
                libc::IFLA_MASTER => device.master = value.u32(),
                libc::IFLA_LINK => device.lower = value.u32(),
                libc::IFLA_LINK_NETNSID => lower_is_elsewhere = true,
                libc::IFLA_LINKINFO => {
                    device.kind = Kind::parse(value);
                    device.standby = is_standby(value);
                }
                _ => {}
            }
        }
        // A veth names its peer in the same attribute.
        if lower_is_elsewhere || !matches!(device.kind, Kind::Vlan { .. } | Kind::Macvlan) {
            device.lower = None;
        }
        Some(device)
    }
}

/// What a device's bond says of it; nothing if it is in none.
fn bond_member_data(info: Bytes) -> Bytes {
    let master = info.get(libc::IFLA_INFO_SLAVE_KIND).map(Bytes::text);
    let data = info.get(libc::IFLA_INFO_SLAVE_DATA);
    data.filter(|_| master.as_deref() == Some("bond"))
        .unwrap_or_default()
}

fn is_standby(info: Bytes) -> bool {
    let data = bond_member_data(info);
    is_set(data, IFLA_BOND_SLAVE_STATE) || is_set(data, IFLA_BOND_SLAVE_MII_STATUS)
}

/// The parts of a link that change without an event, or ahead of it.
pub(crate) struct LinkStatus {
    pub is_running: bool,
    /// Its bond, if it has one, sends on it or could fail over to it.
    pub is_usable_by_bond: bool,
    pub carrier_losses: u32,
}

impl LinkStatus {
    fn parse(payload: &[u8]) -> Option<Self> {
        const RUNNING: i32 = libc::IFF_UP | libc::IFF_LOWER_UP | libc::IFF_RUNNING;
        let flags = Bytes(payload).skip(8).u32()?.cast_signed();
        let attributes = Bytes(payload).skip(IFINFOMSG);
        let member = bond_member_data(attributes.get(libc::IFLA_LINKINFO).unwrap_or_default());
        let lacp = member.get(IFLA_BOND_SLAVE_AD_ACTOR_OPER_PORT_STATE);
        let losses = attributes.get(IFLA_CARRIER_DOWN_COUNT);
        Some(Self {
            is_running: flags & RUNNING == RUNNING,
            is_usable_by_bond: !is_set(member, IFLA_BOND_SLAVE_MII_STATUS)
                && (lacp.and_then(Bytes::u8))
                    .is_none_or(|it| it & LACP_IN_SERVICE == LACP_IN_SERVICE),
            carrier_losses: losses.and_then(Bytes::u32).unwrap_or(0),
        })
    }
}

fn is_set(data: Bytes, kind: u16) -> bool {
    data.get(kind).and_then(Bytes::u8).unwrap_or(0) != 0
}

impl Kind {
    fn parse(info: Bytes) -> Self {
        let data = info.get(libc::IFLA_INFO_DATA).unwrap_or_default();
        let short = |kind| data.get(kind).and_then(Bytes::u16).unwrap_or(0);
        match info.get(libc::IFLA_INFO_KIND).map(Bytes::text).as_deref() {
            None | Some("dsa") => Self::Hardware,
            Some("bridge") => Self::Bridge {
                vlan_aware: is_set(data, IFLA_BR_VLAN_FILTERING),
            },
            Some("vxlan") => Self::Vxlan(Vxlan {
                vni: (data.get(IFLA_VXLAN_ID).and_then(Bytes::u32))
                    .filter(|_| !is_set(data, IFLA_VXLAN_COLLECT_METADATA)),
                udp_port: u16::from_be(short(IFLA_VXLAN_PORT)),
                local: [IFLA_VXLAN_LOCAL, IFLA_VXLAN_LOCAL6]
                    .into_iter()
                    .find_map(|kind| data.get(kind)?.ip()),
            }),
            Some("vlan") => Self::Vlan {
                id: short(IFLA_VLAN_ID),
                dot1q: i32::from(u16::from_be(short(IFLA_VLAN_PROTOCOL))) == libc::ETH_P_8021Q,
            },
            Some("macvlan") => Self::Macvlan,
            Some("bond") => Self::Bond,
            Some("vrf") => Self::Vrf {
                table: data.get(IFLA_VRF_TABLE).and_then(Bytes::u32).unwrap_or(0),
            },
            Some("tun") => Self::Tun,
            Some(_) => Self::OtherSoftware,
        }
    }
}

/// The VLANs of a bridge or of one of its ports.
#[derive(Debug, Default)]
pub(crate) struct Vlans {
    pub members: Vec<u16>,
    pub pvid: Option<u16>,
    /// VLANs with the VNIs that they map to.
    pub tunnels: Vec<(u16, u32)>,
}

impl Vlans {
    pub fn parse(payload: &[u8]) -> Option<(u32, Self)> {
        let message = Bytes(payload);
        let mut vlans = Self::default();
        let spec = message.skip(IFINFOMSG).get(libc::IFLA_AF_SPEC)?;
        for (kind, value) in spec.attributes() {
            match kind {
                IFLA_BRIDGE_VLAN_INFO => vlans.add_member(value),
                IFLA_BRIDGE_VLAN_TUNNEL_INFO => vlans.add_tunnel(value),
                _ => None,
            };
        }
        Some((message.skip(4).u32()?, vlans))
    }

    fn add_member(&mut self, info: Bytes) -> Option<()> {
        let (flags, vlan) = (info.u16()?, info.skip(2).u16()?);
        if flags & BRIDGE_VLAN_INFO_PVID != 0 {
            self.pvid = Some(vlan);
        }
        if flags & BRIDGE_VLAN_INFO_RANGE_END != 0 {
            self.members.extend((*self.members.last()?..vlan).skip(1));
        }
        self.members.push(vlan);
        Some(())
    }

    fn add_tunnel(&mut self, info: Bytes) -> Option<()> {
        let vni = info.get(IFLA_BRIDGE_VLAN_TUNNEL_ID)?.u32()?;
        let vlan = info.get(IFLA_BRIDGE_VLAN_TUNNEL_VID)?.u16()?;
        let flags = info.get(IFLA_BRIDGE_VLAN_TUNNEL_FLAGS).and_then(Bytes::u16);
        if flags.unwrap_or(0) & BRIDGE_VLAN_INFO_RANGE_END != 0 {
            let &(first_vlan, first_vni) = self.tunnels.last()?;
            self.tunnels
                .extend((first_vlan..vlan).zip(first_vni..vni).skip(1));
        }
        self.tunnels.push((vlan, vni));
        Some(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub device: u32,
    pub ip: IpAddr,
    pub prefix: u8,
    pub is_global: bool,
    /// It has our protocol number.
    pub is_marked: bool,
    /// It is announced by some daemon.
    pub is_vip: bool,
}

impl Address {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let message = Bytes(payload);
        let attributes = message.skip(IFADDRMSG);
        // Where there are both, IFA_ADDRESS is the peer's.
        let ip = attributes.get(libc::IFA_LOCAL);
        let protocol = attributes.get(IFA_PROTO).and_then(Bytes::u8);
        Some(Self {
            device: message.skip(4).u32()?,
            ip: ip.or_else(|| attributes.get(libc::IFA_ADDRESS))?.ip()?,
            prefix: message.skip(1).u8()?,
            is_global: message.skip(3).u8()? == libc::RT_SCOPE_UNIVERSE,
            is_marked: protocol == Some(PROTOCOL),
            is_vip: protocol == Some(VIP_PROTOCOL),
        })
    }
}

impl Message<'_> {
    /// Whether it tells of an announced address. Each of those is renewed every second.
    pub(crate) fn is_about_vip(&self) -> bool {
        matches!(self.kind, libc::RTM_NEWADDR | libc::RTM_DELADDR)
            && Address::parse(self.payload).is_some_and(|it| it.is_vip)
    }
}

fn link_message(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.extend(attributes);
    message
}

fn without_statistics() -> LinkAttribute {
    LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])
}

impl TableReader {
    pub fn device(&mut self, index: u32) -> io::Result<Option<Device>> {
        let request = link_message(index, [without_statistics()]);
        self.get(GetLink(request), Device::parse)
    }

    pub fn link_status(&mut self, index: u32) -> io::Result<Option<LinkStatus>> {
        let request = link_message(index, [without_statistics()]);
        self.get(GetLink(request), LinkStatus::parse)
    }

    pub fn device_named(&mut self, name: &str) -> io::Result<Option<Device>> {
        if !(1..libc::IFNAMSIZ).contains(&name.len()) {
            return Ok(None);
        }
        let name = LinkAttribute::IfName(name.to_owned());
        let request = link_message(0, [name, without_statistics()]);
        self.get(GetLink(request), Device::parse)
    }

    /// Every device, or those of one master.
    pub fn devices(&mut self, master: Option<u32>) -> io::Result<Vec<Device>> {
        let mut request = link_message(0, master.map(LinkAttribute::Controller));
        request.attributes.push(without_statistics());
        self.dump(GetLink(request), Device::parse)
    }

    pub fn vlans(&mut self) -> io::Result<Vec<(u32, Vlans)>> {
        let ranges = LinkAttribute::ExtMask(vec![LinkExtentMask::BrvlanCompressed]);
        let mut request = link_message(0, [ranges]);
        request.header.interface_family = AddressFamily::Bridge;
        self.dump(GetLink(request), Vlans::parse)
    }

    pub fn addresses(&mut self) -> io::Result<Vec<Address>> {
        self.dump(GetAddress(AddressMessage::default()), Address::parse)
    }
}
