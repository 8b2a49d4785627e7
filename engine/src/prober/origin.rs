//! Where a frame was taken, and whether that is where its backend's replies come from.

use std::net::IpAddr;

use super::sessions::ProbeSession;
use super::tenant::ProberTenant;
use crate::message::Reject;
use crate::packet::Checksum;
use crate::{Mac, NextHops, Time, Vteps};

#[derive(Clone, Copy)]
pub enum Arrival {
    /// From this VTEP, at the time that the filter stamped on it.
    Nic(IpAddr, Time, Carrier),
    Port,
}

/// Which of its tenant's VNIs a frame came in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    L2vni,
    L3vni,
}

impl Arrival {
    pub fn vtep(self) -> Option<IpAddr> {
        match self {
            Self::Nic(vtep, ..) => Some(vtep),
            Self::Port => None,
        }
    }

    /// Only the filter knows whether the link was a software one. The port finishes checksums.
    pub fn check_checksum(self, checksum: Checksum) -> Result<(), Reject> {
        match (checksum, self) {
            (Checksum::Wrong, _) | (Checksum::Unfinished, Self::Port) => Err(Reject::Checksum),
            _ => Ok(()),
        }
    }
}

/// Whether a reply from `mac` came from where the session's backend is.
#[inline]
pub fn check_origin(
    tenant: &ProberTenant,
    session: &ProbeSession,
    mac: Mac,
    arrival: Arrival,
) -> Result<(), Reject> {
    let expected = Expected {
        mac: (!session.path.any_mac).then_some(session.mac),
        vteps: &session.path.vteps,
        next_hops: session.path.next_hops.as_ref(),
    };
    expected.check(tenant, mac, arrival)
}

/// Where a session's backend is, for a stream that may outlast the session.
pub struct ReplyOrigin {
    mac: Option<Mac>,
    vteps: Vteps,
    next_hops: Option<NextHops>,
}

impl ReplyOrigin {
    pub fn of(session: &ProbeSession) -> Self {
        Self {
            mac: (!session.path.any_mac).then_some(session.mac),
            vteps: session.path.vteps.clone(),
            next_hops: session.path.next_hops.clone(),
        }
    }

    pub fn is_remote(&self) -> bool {
        !self.vteps.is_empty()
    }

    /// As [`check_origin`].
    pub fn check(&self, tenant: &ProberTenant, mac: Mac, arrival: Arrival) -> Result<(), Reject> {
        let expected = Expected {
            mac: self.mac,
            vteps: &self.vteps,
            next_hops: self.next_hops.as_ref(),
        };
        expected.check(tenant, mac, arrival)
    }
}

struct Expected<'a> {
    /// Of a reply in the tenant's bridge: the backend's, or the gateway's if this host has routed
    /// it. With `None`, no MAC is checked.
    mac: Option<Mac>,
    vteps: &'a Vteps,
    next_hops: Option<&'a NextHops>,
}

impl Expected<'_> {
    #[inline]
    fn check(&self, tenant: &ProberTenant, from: Mac, arrival: Arrival) -> Result<(), Reject> {
        if self.mac.is_some() && !self.has_mac(from, arrival) {
            return Err(Reject::BackendMac);
        }
        let is_trusted =
            |vtep| !self.vteps.is_empty() && tenant.settings.trusted.binary_search(&vtep).is_ok();
        match arrival.vtep() {
            Some(vtep) if !(self.vteps.contains(&vtep) || is_trusted(vtep)) => Err(Reject::Vtep),
            _ => Ok(()),
        }
    }

    #[inline]
    fn has_mac(&self, from: Mac, arrival: Arrival) -> bool {
        match (arrival, self.next_hops) {
            (Arrival::Port, _) | (Arrival::Nic(.., Carrier::L2vni), None) => self.mac == Some(from),
            (Arrival::Nic(vtep, _, Carrier::L3vni), Some(hops)) => match hops.through(vtep) {
                Some(hop) => hop.router_mac == from,
                // A leaf behind an anycast VTEP answers from its own address.
                None => hops.iter().any(|hop| hop.router_mac == from),
            },
            (Arrival::Nic(..), _) => false,
        }
    }
}
