//! Identifiers on the wire: VNIs, MACs, endpoints and the probe source.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The source ports of probes. A source is no kernel address, so it shares them with nobody.
pub const PROBE_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;

/// An address and a port. A `SocketAddr` is 12 bytes larger, for an IPv6 flow label and scope that
/// no backend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "SocketAddr")]
pub struct Endpoint {
    ip: IpAddr,
    port: u16,
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        let (ip, port) = (address.ip(), address.port());
        Self { ip, port }
    }
}

impl From<Endpoint> for SocketAddr {
    #[inline]
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.ip, endpoint.port)
    }
}

/// A VXLAN network identifier. It identifies a tenant, too.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "u32")]
#[schemars(inline)]
pub struct Vni(u32);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a VNI is between 1 and 16777215, and {0} is not")]
pub struct VniError(u32);

impl Vni {
    pub const fn new(value: u32) -> Result<Self, VniError> {
        match value {
            1..=0x00ff_ffff => Ok(Self(value)),
            _ => Err(VniError(value)),
        }
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

impl TryFrom<u32> for Vni {
    type Error = VniError;

    fn try_from(value: u32) -> Result<Self, VniError> {
        Self::new(value)
    }
}

impl fmt::Display for Vni {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub struct Mac(pub [u8; 6]);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a MAC address; write it like 02:65:76:00:00:01")]
pub struct MacError(String);

impl Mac {
    pub const BROADCAST: Self = Self([0xff; 6]);
    pub const ZERO: Self = Self([0; 6]);

    /// Whether one station can own this address.
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self != Self::ZERO
    }

    /// Whether it is a VRRP virtual router's, for IPv4 or for IPv6 (RFC 9568 7.3).
    pub fn is_vrrp(self) -> bool {
        matches!(self.0, [0x00, 0x00, 0x5e, 0x00, 0x01 | 0x02, _])
    }
}

impl FromStr for Mac {
    type Err = MacError;

    /// Takes the colon, dash and Cisco dotted spellings, in either letter case.
    fn from_str(text: &str) -> Result<Self, MacError> {
        let spelled_with = |separator: char, digits: usize| {
            let groups = text.trim().split(separator);
            let well_formed = groups.clone().count() * digits == 12
                && groups.clone().all(|group| {
                    group.len() == digits && group.bytes().all(|byte| byte.is_ascii_hexdigit())
                });
            well_formed.then(|| groups.collect::<String>())
        };
        let value = [(':', 2), ('-', 2), ('.', 4)]
            .into_iter()
            .find_map(|(separator, digits)| spelled_with(separator, digits))
            .and_then(|hex| u64::from_str_radix(&hex, 16).ok())
            .ok_or_else(|| MacError(text.to_owned()))?;
        let [_, _, octets @ ..] = value.to_be_bytes();
        Ok(Self(octets))
    }
}

impl TryFrom<String> for Mac {
    type Error = MacError;

    fn try_from(text: String) -> Result<Self, MacError> {
        text.parse()
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub const fn of(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// The MAC and addresses that a tenant reserves for probing, at most one in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub mac: Mac,
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
}

impl Source {
    pub fn ip(&self, family: Family) -> Option<IpAddr> {
        match family {
            Family::V4 => self.ipv4.map(IpAddr::V4),
            Family::V6 => self.ipv6.map(IpAddr::V6),
        }
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> + use<> {
        Family::BOTH
            .map(|family| self.ip(family))
            .into_iter()
            .flatten()
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.ip(Family::of(ip)) == Some(ip)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_mac_spelling_gives_the_same_address() {
        for text in ["02:65:76:0a:00:ff", "02-65-76-0A-00-FF", " 0265.760a.00ff "] {
            assert_eq!(
                text.parse(),
                Ok(Mac([2, 0x65, 0x76, 0x0a, 0, 0xff])),
                "{text}"
            );
        }
    }

    #[test]
    fn malformed_macs_are_refused() {
        for text in [
            "",
            "02:65:76:00:00",
            "02:65-76:00:00:01",
            "+2:65:76:00:00:01",
            "é265.7600.001",
        ] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_vni_has_24_bits_and_is_not_zero() {
        assert!(Vni::new(0).is_err());
        assert!(Vni::new(1 << 24).is_err());
        assert_eq!(Vni::new((1 << 24) - 1).map(Vni::get), Ok(16_777_215));
    }
}
