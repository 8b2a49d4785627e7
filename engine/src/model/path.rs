//! Where the fabric says a backend is, and how the underlay reaches it.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::Mac;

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
}

/// One VTEP of a path, and the MAC that frames through it are addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub vtep: IpAddr,
    pub mac: Mac,
}

impl Path {
    pub fn new(mac: Mac, location: Location) -> Self {
        match location {
            Location::Local(port) => Self::Local { mac, port },
            Location::Remote(vteps) => Self::Bridged { mac, vteps },
        }
    }

    pub fn mac(&self) -> Mac {
        match *self {
            Self::Local { mac, .. } | Self::Bridged { mac, .. } => mac,
        }
    }

    /// Empty for a backend on this host.
    pub fn vteps(&self) -> Vteps {
        match self {
            Self::Local { .. } => Vteps::default(),
            Self::Bridged { vteps, .. } => vteps.clone(),
        }
    }

    /// In the order of [`Self::vteps`].
    pub fn next_hops(&self) -> impl ExactSizeIterator<Item = NextHop> + Clone {
        let (mac, vteps) = match self {
            Self::Local { mac, .. } => (*mac, &[][..]),
            Self::Bridged { mac, vteps } => (*mac, &vteps[..]),
        };
        vteps.iter().map(move |&vtep| NextHop { vtep, mac })
    }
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
