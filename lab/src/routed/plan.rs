//! The address plan of a routed lab. Every VRF has the same addresses.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result};

use crate::plan::{Family, Mac, VNI, same_digits};

/// The first VRF's L3VNI. Further VRFs have the numbers after it.
pub const L3VNI: u32 = 5000;
/// The anycast gateway's MAC, in every subnet and on every host.
pub const GATEWAY_MAC: Mac = Mac([2, 0xaa, 0, 0, 0, 1]);
/// A range that is numbered like a subnet and lies on no bridge, for host routes.
pub const NO_SUBNET: u8 = 99;

/// A network, such as 198.19.1.0/24.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    pub network: IpAddr,
    pub length: u8,
}

impl Prefix {
    /// The /32 or /128 of an address.
    pub fn host(network: IpAddr) -> Self {
        let length = if network.is_ipv4() { 32 } else { 128 };
        Self { network, length }
    }

    pub fn is_host(self) -> bool {
        self == Self::host(self.network)
    }

    /// The /24 or /64 that begins at `network`.
    fn lan(network: IpAddr) -> Self {
        let length = if network.is_ipv4() { 24 } else { 64 };
        Self { network, length }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.network, self.length)
    }
}

impl FromStr for Prefix {
    type Err = anyhow::Error;

    /// An address with no length is a host's.
    fn from_str(text: &str) -> Result<Self> {
        let parse = || -> Result<Self> {
            Ok(match text.split_once('/') {
                None => Self::host(text.parse()?),
                Some((network, length)) => Self {
                    network: network.parse()?,
                    length: length.parse()?,
                },
            })
        };
        parse().with_context(|| format!("{text:?} is not a prefix"))
    }
}

/// The L2VNI of a subnet: 10100 + N in the first VRF, 10200 + N in the second.
pub const fn subnet_vni(l3vni: u32, subnet: u8) -> u32 {
    VNI + (l3vni - L3VNI) * 100 + subnet as u32
}

/// 198.18.N.ID or 2001:db8:10N::ID. The gateway's ID is 1.
pub const fn subnet_ip(family: Family, subnet: u8, id: u8) -> IpAddr {
    let v6 = [0x100 | same_digits(subnet), 0, same_digits(id)];
    family.pick([198, 18, subnet, id], v6)
}

/// 198.18.N.0/24 or 2001:db8:10N::/64.
pub fn subnet_prefix(family: Family, subnet: u8) -> Prefix {
    Prefix::lan(subnet_ip(family, subnet, 0))
}

/// 198.19.N.ID or 2001:db8:200:N::ID, behind a Type-5 route.
pub const fn type5_ip(family: Family, number: u8, id: u8) -> IpAddr {
    let v6 = [0x200, same_digits(number), same_digits(id)];
    family.pick([198, 19, number, id], v6)
}

/// 198.19.N.0/24 or 2001:db8:200:N::/64.
pub fn type5_prefix(family: Family, number: u8) -> Prefix {
    Prefix::lan(type5_ip(family, number, 0))
}

/// What evpulse on one host probes and balances from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub mac: Mac,
    /// IPv4, then IPv6.
    pub ips: [IpAddr; 2],
    /// IPv4, then IPv6.
    pub snat: [IpAddr; 2],
}

impl Source {
    /// For hv1: 02:65:76:00:00:01, the addresses with the ID 251, and for `snat` those with 241.
    pub fn new(subnet: u8, host: u8) -> Self {
        let both = |id| Family::BOTH.map(|family| subnet_ip(family, subnet, id));
        Self {
            mac: Mac([0x02, 0x65, 0x76, 0, 0, host]),
            ips: both(250 + host),
            snat: both(240 + host),
        }
    }

    /// The tenant keys `source_mac` and `source_ips`.
    pub fn keys(&self) -> String {
        let (mac, [ipv4, ipv6]) = (self.mac, self.ips);
        format!("source_mac = \"{mac}\"\nsource_ips = [\"{ipv4}\", \"{ipv6}\"]\n")
    }

    /// The tenant key `snat`.
    pub fn snat_key(&self) -> String {
        let [ipv4, ipv6] = self.snat;
        format!("snat = [\"{ipv4}\", \"{ipv6}\"]\n")
    }
}
