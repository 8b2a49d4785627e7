//! The table's sets and maps: their names, and the keys that frontends have in them.

use std::net::{IpAddr, SocketAddr};

use evpulse_engine::{Family, Protocol};

use super::netlink::octets;

/// Frontends whose keys have one shape, and which so share sets and chains. The protocol is here
/// rather than in each key because nft 1.0 lists keys of more than four fields wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Group {
    /// Whether the key starts with a conntrack zone.
    pub scoped: bool,
    pub protocol: Protocol,
    pub family: Family,
}

impl Group {
    /// The name of one of the group's sets or chains.
    pub fn name(self, part: &str) -> String {
        let version = match self.family {
            Family::V4 => 4,
            Family::V6 => 6,
        };
        let scoped = if self.scoped { "_scoped" } else { "" };
        format!("{}{version}{scoped}_{part}", self.protocol)
    }
}

/// The lists of backends that a frontend draws from, in the order in which they apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    Serving,
    /// What is left of `Serving` once its overdue members have expired.
    Remaining,
    Fallback,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Serving, Self::Remaining, Self::Fallback];
    /// Those that apply only while the frontend has a lease for them.
    pub const LEASED: [Self; 2] = [Self::Serving, Self::Remaining];
}

/// What a set of a group holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    Frontends,
    Marks,
    Ingress,
    /// The frontends of pools with `announce`, and what they have in place of `Ingress`.
    Announced,
    AnnouncedIngress,
    ZoneByInterface,
    ZoneByMark,
    ZoneOfErrors,
    Snat,
    /// The frontends that are in a VRF and not announced, and the addresses of all in a VRF.
    VrfFrontends,
    VrfAddresses,
    /// The interfaces by which their connections' packets may leave.
    VrfEgress,
    /// Those of their interfaces that have an address.
    VrfGateways,
    Slots(Tier),
    Leases(Tier),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SetId {
    /// Every tenant's mark.
    Marks,
    /// The TCP backends that have been given connections.
    BackendsInUse(Family),
    /// The addresses and ports to which a SYN has lately been repeated for want of an answer.
    Retried(Family),
    /// It has an element if one of those found no room.
    RetriedOverflow,
    /// The connections that this host has just begun in a VRF, and that were not translated.
    OwnAttempts,
    Of(Group, Part),
}

impl SetId {
    /// All copies share such a set, since the connections that it tells of outlast a copy.
    pub fn is_filled_by_kernel(self) -> bool {
        !matches!(self, Self::Marks | Self::Of(..))
    }

    pub fn name(self) -> String {
        let (group, part) = match self {
            Self::Marks => return "marks".into(),
            Self::BackendsInUse(Family::V4) => return "tcp4_backends_in_use".into(),
            Self::BackendsInUse(Family::V6) => return "tcp6_backends_in_use".into(),
            Self::Retried(Family::V4) => return "tcp4_retried".into(),
            Self::Retried(Family::V6) => return "tcp6_retried".into(),
            Self::RetriedOverflow => return "tcp_retried_overflow".into(),
            Self::OwnAttempts => return "own_attempts".into(),
            Self::Of(group, part) => (group, part),
        };
        group.name(match part {
            Part::Frontends => "frontends",
            Part::Marks => "marks",
            Part::Ingress => "ingress",
            Part::Announced => "announced",
            Part::AnnouncedIngress => "announced_ingress",
            Part::ZoneByInterface => "by_interface",
            Part::ZoneByMark => "by_mark",
            Part::ZoneOfErrors => "errors",
            Part::Snat => "snat",
            Part::VrfFrontends => "vrf_frontends",
            Part::VrfAddresses => "vrf_addresses",
            Part::VrfEgress => "vrf_egress",
            Part::VrfGateways => "vrf_gateways",
            Part::Slots(Tier::Serving) => "serving",
            Part::Slots(Tier::Remaining) => "remaining",
            Part::Slots(Tier::Fallback) => "fallback",
            Part::Leases(Tier::Serving) => "leases",
            Part::Leases(Tier::Remaining | Tier::Fallback) => "remaining_leases",
        })
    }
}

/// The table has a second copy of its sets and chains while it is being replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableCopy {
    Main,
    /// An interrupted load leaves its copy behind, so each has a number.
    Staging(u32),
}

impl TableCopy {
    const SUFFIX: &str = "_staging";

    /// What this copy calls a set or a chain.
    pub fn name(self, name: &str) -> String {
        match self {
            Self::Main => name.to_owned(),
            Self::Staging(number) => format!("{name}{}{number}", Self::SUFFIX),
        }
    }

    /// A staging copy that has none of these names.
    pub fn unused<'a>(names: impl Iterator<Item = &'a String>) -> Self {
        let numbers =
            names.filter_map(|name| name.rsplit_once(Self::SUFFIX)?.1.parse::<u32>().ok());
        Self::Staging(numbers.max().map_or(0, |last| last.wrapping_add(1)))
    }
}

/// A frontend as the table tells it from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frontend {
    pub protocol: Protocol,
    /// The conntrack zone of a tenant that has `ingress`.
    pub zone: Option<u16>,
    pub address: SocketAddr,
}

/// The kernel pads each field of a key to four bytes.
pub fn padded([a, b]: [u8; 2]) -> [u8; 4] {
    [a, b, 0, 0]
}

pub fn endpoint_bytes(address: SocketAddr) -> Vec<u8> {
    let mut bytes = octets(address.ip());
    bytes.extend(padded(address.port().to_be_bytes()));
    bytes
}

impl Frontend {
    pub fn group(self) -> Group {
        Group {
            scoped: self.zone.is_some(),
            protocol: self.protocol,
            family: Family::of(self.address.ip()),
        }
    }

    pub fn set(self, part: Part) -> SetId {
        SetId::Of(self.group(), part)
    }

    pub fn key(self) -> Vec<u8> {
        let zone = self.zone.iter().flat_map(|zone| padded(zone.to_ne_bytes()));
        zone.chain(endpoint_bytes(self.address)).collect()
    }

    /// The frontend that a key of `group` starts with, and the rest of the key.
    pub fn of_key(group: Group, key: &[u8]) -> Option<(Self, &[u8])> {
        let (zone, key) = key.split_at_checked(if group.scoped { 4 } else { 0 })?;
        let (ip, key): (IpAddr, _) = match group.family {
            Family::V4 => key
                .split_first_chunk::<4>()
                .map(|(ip, rest)| ((*ip).into(), rest))?,
            Family::V6 => key
                .split_first_chunk::<16>()
                .map(|(ip, rest)| ((*ip).into(), rest))?,
        };
        let (&[high, low, ..], rest) = key.split_first_chunk::<4>()?;
        let frontend = Self {
            protocol: group.protocol,
            zone: zone.first_chunk().map(|&zone| u16::from_ne_bytes(zone)),
            address: SocketAddr::new(ip, u16::from_be_bytes([high, low])),
        };
        Some((frontend, rest))
    }
}
