//! The routed part of a tenant: its L3VNI, and the routes that lead through it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;

use super::{Family, Interface, Mac, Path, Vni, Vteps};

/// This host's end of an L3VNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct L3vni {
    pub vni: Vni,
    /// Routed frames leave with this MAC, and come to it.
    pub router_mac: Mac,
    pub udp_port: u16,
    /// This host's VTEP address, if the VXLAN device names one.
    pub local: Option<IpAddr>,
}

/// How this host routes for a tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routing {
    pub l3vni: L3vni,
    /// The L3VNI's bridge, or that one's device for its VLAN.
    pub svi: Interface,
    /// `None` if the tenant's routes are in the main table.
    pub vrf: Option<Interface>,
    pub table: u32,
    /// The MAC of the tenant's own SVI, through which the monitor port's frames are routed. For a
    /// tenant that has only the L3VNI, it is the router MAC.
    pub gateway: Mac,
}

/// What a tenant's routing table says of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteMatch {
    /// It is to be found in the tenant's L2VNI, or the routes are not read yet.
    OwnVni,
    /// A [`Path::Routed`] or a [`Path::Forwarded`].
    Routed(Path),
    NoRoute,
}

/// A VTEP that a route leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NextHop {
    pub vtep: IpAddr,
    pub router_mac: Mac,
    /// The VNI that it takes the route's packets in, which need not be this host's L3VNI.
    pub vni: Vni,
}

/// A route's next hops, one for each VTEP and in their order. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NextHops(Arc<(Box<[NextHop]>, Vteps)>);

impl NextHops {
    pub fn vteps(&self) -> &Vteps {
        &self.0.1
    }

    pub fn through(&self, vtep: IpAddr) -> Option<&NextHop> {
        self.iter().find(|hop| hop.vtep == vtep)
    }
}

impl FromIterator<NextHop> for NextHops {
    fn from_iter<I: IntoIterator<Item = NextHop>>(hops: I) -> Self {
        let mut hops = Vec::from_iter(hops);
        hops.sort_unstable();
        hops.dedup_by_key(|hop| hop.vtep);
        let vteps = hops.iter().map(|hop| hop.vtep).collect();
        Self(Arc::new((hops.into(), vteps)))
    }
}

impl Deref for NextHops {
    type Target = [NextHop];

    fn deref(&self) -> &[NextHop] {
        &self.0.0
    }
}

/// A network's address and length. The bits beyond the length are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Prefix {
    address: IpAddr,
    length: u8,
}

impl Prefix {
    /// The prefix of this length that holds `ip`. A length beyond the family's gives a host route.
    pub fn new(ip: IpAddr, length: u8) -> Self {
        let length = length.min(Self::host(ip).length);
        let address = *addresses_around(ip, length).start();
        Self { address, length }
    }

    pub const fn host(address: IpAddr) -> Self {
        let length = if address.is_ipv4() { 32 } else { 128 };
        Self { address, length }
    }

    /// The prefix of a default route.
    pub const fn all(family: Family) -> Self {
        let address = match family {
            Family::V4 => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            Family::V6 => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        };
        Self { address, length: 0 }
    }

    pub const fn address(self) -> IpAddr {
        self.address
    }

    pub const fn length(self) -> u8 {
        self.length
    }

    pub fn addresses(self) -> RangeInclusive<IpAddr> {
        addresses_around(self.address, self.length)
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        self.addresses().contains(&ip)
    }
}

/// The addresses that share their first `length` bits with `ip`.
fn addresses_around(ip: IpAddr, length: u8) -> RangeInclusive<IpAddr> {
    match ip {
        IpAddr::V4(ip) => {
            let rest = Ipv4Addr::from_bits(u32::MAX.unbounded_shr(length.into()));
            (ip & !rest).into()..=(ip | rest).into()
        }
        IpAddr::V6(ip) => {
            let rest = Ipv6Addr::from_bits(u128::MAX.unbounded_shr(length.into()));
            (ip & !rest).into()..=(ip | rest).into()
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn a_prefix_holds_its_first_and_last_address_and_no_other_family() {
        let prefix = Prefix::new(ip("198.19.7.9"), 23);
        assert_eq!(prefix.to_string(), "198.19.6.0/23");
        assert_eq!(prefix.addresses(), ip("198.19.6.0")..=ip("198.19.7.255"));
        assert!(Prefix::all(Family::V6).contains(ip("ffff::1")));
        assert!(!Prefix::all(Family::V6).contains(ip("198.19.6.0")));
        assert!(!Prefix::all(Family::V4).contains(ip("::")));
        let host = ip("2001:db8::1");
        assert_eq!(Prefix::new(host, 128).addresses(), host..=host);
    }
}
