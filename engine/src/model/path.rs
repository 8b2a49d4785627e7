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

/// Where a backend is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub mac: Mac,
    pub location: Location,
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
