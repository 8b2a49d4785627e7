//! Where the fabric says a backend is, and how the underlay reaches it.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::{Mac, NextHops};

/// A sorted set of VTEP addresses. Clones share their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Vteps(Arc<[IpAddr]>);

impl FromIterator<IpAddr> for Vteps {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(vteps: I) -> Self {
        let mut vteps: Vec<IpAddr> = vteps.into_iter().collect();
        vteps.sort_unstable();
        vteps.dedup();
        Self(vteps.into())
    }
}

impl Deref for Vteps {
    type Target = [IpAddr];

    fn deref(&self) -> &[IpAddr] {
        &self.0
    }
}

/// Where a MAC is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// Behind the port of this host's bridge that has this interface index.
    Local(u32),
    /// Behind these VTEPs, of which there is at least one.
    Remote(Vteps),
}

impl Location {
    /// Empty for a MAC on this host.
    pub fn vteps(&self) -> &[IpAddr] {
        match self {
            Self::Local(_) => &[],
            Self::Remote(vteps) => vteps,
        }
    }
}

/// How frames reach a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Path {
    /// Through the port of this host's bridge that has this interface index.
    Local { mac: Mac, port: u32 },
    /// In the backend's own VNI, through any of these VTEPs. There is at least one.
    Bridged { mac: Mac, vteps: Vteps },
    /// By a route of this length, through any of these next hops. There is at least one.
    Routed {
        prefix_len: u8,
        gateway: Mac,
        next_hops: NextHops,
    },
    /// By a route of this length that ends on this host, at the interface that has this index.
    Forwarded {
        prefix_len: u8,
        gateway: Mac,
        interface: u32,
    },
}

impl Path {
    pub fn new(mac: Mac, location: Location) -> Self {
        match location {
            Location::Local(port) => Self::Local { mac, port },
            Location::Remote(vteps) => Self::Bridged { mac, vteps },
        }
    }

    /// What frames from the monitor port are addressed to: the backend, or this host's gateway.
    pub fn mac(&self) -> Mac {
        match *self {
            Self::Local { mac, .. } | Self::Bridged { mac, .. } => mac,
            Self::Routed { gateway, .. } | Self::Forwarded { gateway, .. } => gateway,
        }
    }

    /// Empty for a backend on this host.
    pub fn vteps(&self) -> Vteps {
        match self {
            Self::Local { .. } | Self::Forwarded { .. } => Vteps::default(),
            Self::Bridged { vteps, .. } => vteps.clone(),
            Self::Routed { next_hops, .. } => next_hops.vteps().clone(),
        }
    }

    /// `None` unless it follows a route, and empty if that ends on this host.
    pub fn next_hops(&self) -> Option<NextHops> {
        match self {
            Self::Local { .. } | Self::Bridged { .. } => None,
            Self::Routed { next_hops, .. } => Some(next_hops.clone()),
            Self::Forwarded { .. } => Some(NextHops::default()),
        }
    }

    /// `None` unless it follows a route.
    pub fn prefix_len(&self) -> Option<u8> {
        match *self {
            Self::Local { .. } | Self::Bridged { .. } => None,
            Self::Routed { prefix_len, .. } | Self::Forwarded { prefix_len, .. } => {
                Some(prefix_len)
            }
        }
    }

    /// The place among its VTEPs of the one that `other` has at `index`, if both paths send the
    /// same frames to it.
    pub fn place_of(&self, other: &Self, index: usize) -> Option<usize> {
        match (self, other) {
            (Self::Bridged { vteps: own, .. }, Self::Bridged { vteps, .. }) => own
                .binary_search(vteps.get(index)?)
                .ok()
                .filter(|_| self.mac() == other.mac()),
            (Self::Routed { next_hops: own, .. }, Self::Routed { next_hops, .. }) => {
                own.binary_search(next_hops.get(index)?).ok()
            }
            _ => None,
        }
    }
}

/// Who a backend's replies from the fabric must come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyFrom {
    /// Any MAC, bridged or routed.
    Any,
    /// This MAC, in the tenant's L2VNI.
    Station(Mac),
    /// The router MAC of one of these, in the tenant's L3VNI.
    Routers(NextHops),
}

/// One way out of this host towards a VTEP: all that the outer headers of a frame need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    /// The interface index of the NIC itself, below any bond or VLAN device.
    pub nic: u32,
    pub vlan: Option<u16>,
    pub source_mac: Mac,
    pub next_mac: Mac,
}
