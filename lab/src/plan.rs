//! The address plan. Every lab has the same one, from ranges reserved for tests and documentation.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The tenant that every lab has.
pub const VNI: u32 = 10100;
/// Hosts are numbered from 1 to this.
pub const HOSTS: u8 = 4;
/// The spine's number, where a host's is expected.
pub const SPINE: u8 = 254;
pub const VXLAN_PORT: u16 = 4789;

/// The MAC reserved for evpulse's source.
pub const SOURCE_MAC: Mac = Mac([0x02, 0x65, 0x76, 0, 0, 1]);
/// The addresses reserved for evpulse's source: IPv4, then IPv6.
pub const SOURCE_IPS: [IpAddr; 2] = [backend_ip(Family::V4, 250), backend_ip(Family::V6, 250)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(crate) const fn pick(self, v4: [u8; 4], v6: [u16; 3]) -> IpAddr {
        match self {
            Self::V4 => IpAddr::V4(Ipv4Addr::from_octets(v4)),
            Self::V6 => IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, v6[0], v6[1], 0, 0, 0, v6[2])),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

/// Turns 250 into 0x250, so that a number reads the same in IPv4, IPv6 and MAC addresses.
pub(crate) const fn same_digits(number: u8) -> u16 {
    let number = number as u16;
    ((number / 100) << 8) | ((number / 10 % 10) << 4) | (number % 10)
}

/// A node's loopback address, which for a host is its VTEP: 192.0.2.N or 2001:db8::N.
pub const fn loopback(family: Family, node: u8) -> IpAddr {
    family.pick([192, 0, 2, node], [0, 0, same_digits(node)])
}

/// The network that holds every loopback address.
pub const fn loopbacks(family: Family) -> &'static str {
    match family {
        Family::V4 => "192.0.2.0/24",
        Family::V6 => "2001:db8::/64",
    }
}

/// The host's end and the spine's end of an uplink, in a /31 or a /127.
pub fn uplink_ips(family: Family, host: u8, link: u8) -> [IpAddr; 2] {
    [2, 3].map(|end| {
        let end = link * 2 + end;
        family.pick(
            [198, 51, 100, host * 16 + end],
            [1, host.into(), end.into()],
        )
    })
}

/// 198.18.0.ID or 2001:db8:100::ID, in every tenant.
pub const fn backend_ip(family: Family, id: u8) -> IpAddr {
    family.pick([198, 18, 0, id], [0x100, 0, same_digits(id)])
}

/// 02:00:00:00:00:11 for backend 11, in every tenant.
pub const fn backend_mac(id: u8) -> Mac {
    let [high, low] = same_digits(id).to_be_bytes();
    Mac([2, 0, 0, 0, high, low])
}

/// A host's own address in a tenant: 198.18.255.N or 2001:db8:100::ff0N.
pub const fn svi_ip(family: Family, host: u8) -> IpAddr {
    family.pick([198, 18, 255, host], [0x100, 0, 0xff00 | host as u16])
}

/// The network and prefix length of every tenant.
pub const fn tenant_network(family: Family) -> (IpAddr, u8) {
    let length = match family {
        Family::V4 => 16,
        Family::V6 => 64,
    };
    (backend_ip(family, 0), length)
}

/// A tenant's VLAN on a VLAN-aware bridge: 100 for VNI 10100.
pub const fn vlan(vni: u32) -> u32 {
    vni % 2000
}

pub const fn bridge_mac(host: u8, vni: u32) -> Mac {
    let [_, a, b, c] = vni.to_be_bytes();
    Mac([2, 0xbb, a, b, c, host])
}

/// The host's end and the client's end of a client's link, in a /31 or a /127.
pub fn client_ips(family: Family, client: u16) -> [IpAddr; 2] {
    let [high, low] = client.to_be_bytes();
    [2, 3].map(|end| family.pick([100, 64 + high, low, end], [0xc, client, end.into()]))
}

/// An address for a frontend: 203.0.113.ID or 2001:db8:f::ID.
pub const fn vip(family: Family, id: u8) -> IpAddr {
    family.pick([203, 0, 113, id], [0xf, 0, same_digits(id)])
}

/// The `ip -batch` line that gives `device` an address, usable at once.
pub(crate) fn add_address(ip: IpAddr, length: u8, device: &str) -> String {
    let flags = if ip.is_ipv6() { " nodad" } else { "" };
    format!("address replace {ip}/{length} dev {device}{flags}\n")
}

/// The same for one end of a point-to-point link.
pub(crate) fn add_link_address(ip: IpAddr, device: &str) -> String {
    match ip {
        IpAddr::V4(_) => add_address(ip, 31, device),
        IpAddr::V6(v6) => add_address(ip, 127, device) + &add_link_local(v6, device),
    }
}

/// Lab interfaces make up no addresses, yet neighbour discovery needs a link-local one.
pub(crate) fn add_link_local(global: Ipv6Addr, device: &str) -> String {
    let ip = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, global.segments()[7]);
    add_address(ip.into(), 64, device)
}

/// The same for an address in a tenant's network.
pub(crate) fn add_tenant_address(ip: IpAddr, device: &str) -> String {
    let family = if ip.is_ipv4() { Family::V4 } else { Family::V6 };
    add_lan_address(ip, tenant_network(family).1, device)
}

/// The same for an address in a network of any size.
pub(crate) fn add_lan_address(ip: IpAddr, length: u8, device: &str) -> String {
    match ip {
        IpAddr::V4(_) => add_address(ip, length, device),
        IpAddr::V6(v6) => add_address(ip, length, device) + &add_link_local(v6, device),
    }
}
