//! What the node and the announcer tell each other of announced addresses.
//!
//! The node decides which addresses this host announces, and until when. The announcer looks for other
//! holders, writes the kernel's rows, and reports what is so.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use siphasher::sip::SipHasher13;

use crate::keywords::keywords;
use crate::{Mac, PoolName, Protocol, Tenant, TenantName, Time, Vni, Vteps};

/// The address of one or more frontends.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VipId {
    pub tenant: TenantName,
    pub address: IpAddr,
}

impl fmt::Display for VipId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in tenant {}", self.address, self.tenant)
    }
}

keywords! {
    /// How a tenant's addresses are announced.
    VipMode {
        /// One host holds each, with a MAC that moves with it.
        Bridged = "bridged",
        /// Every host that can serve one has a host route to it.
        Routed = "routed",
    }
}

impl VipMode {
    pub fn of(tenant: &Tenant) -> Self {
        tenant.l3vni.map_or(Self::Bridged, |_| Self::Routed)
    }
}

/// The first bytes of the MAC of every bridged VIP.
pub const VIP_MAC_PREFIX: [u8; 2] = [0x0e, 0x76];

/// The MAC of a bridged VIP. Every host and every release must work out the same.
pub fn vip_mac(vni: Vni, address: IpAddr) -> Mac {
    let hash = SipHasher13::new().hash(format!("{vni}/{address}").as_bytes());
    let ([a, b], [c, d, e, f]) = (VIP_MAC_PREFIX, (hash as u32).to_be_bytes());
    Mac([a, b, c, d, e, f])
}

/// All that the announcer needs to know of one address.
#[derive(Clone, Debug, PartialEq)]
pub struct VipOrder {
    pub tenant: Arc<Tenant>,
    /// The frontends at this address.
    pub ports: Arc<[(Protocol, u16)]>,
    /// The VTEPs of the fleet's hosts that have this address too, or had it when they died. A host route to
    /// any other VTEP is somebody else's. `None` outside a fleet, where that cannot be told.
    pub peers: Option<BTreeSet<IpAddr>>,
    pub role: VipRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VipRole {
    /// The daemon has just started. What an earlier run announced stays, and is not renewed.
    Undecided,
    /// It is not announced here. The announcer still looks for other holders.
    Standby,
    Announce {
        /// When it ends by itself; `None` if `when_stale` serves a backend.
        until: Option<Time>,
        /// Until then the fleet has elected this host, so it takes a bridged VIP's MAC from any
        /// other. Otherwise it gives way to a host that has the MAC and answers.
        elected_until: Option<Time>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VipReport {
    pub state: VipState,
    /// This host's VTEP address in the tenant.
    pub vtep: Option<IpAddr>,
    /// The other VTEPs that the kernel's rows for this address lead to.
    pub others: Vteps,
    /// What the operator must put right before clients can reach it, each a sentence.
    pub missing: Vec<String>,
    /// Some of that is this host's own fault, so another may do better.
    pub is_impaired: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum VipState {
    /// The first search for another holder has not ended.
    #[default]
    Checking,
    /// It is not announced here, and could be at once.
    Ready,
    /// The same, but another evpulse has its MAC, so only an elected host takes it.
    HeldByPeer,
    Announced,
    /// It belongs to somebody else, whom this names.
    Conflict(String),
    /// The kernel lacks the devices for it, or has refused a change.
    Failed(String),
}

/// The frontends of pools with `announce` that this host's load balancer has, and steers.
pub type FrontendsInForce = BTreeSet<(PoolName, SocketAddr)>;

keywords! {
    /// What this host does for an announced address.
    VipStatus {
        Announced = "announced",
        /// It still announces it, until another host has taken over.
        HandingOver = "handing-over",
        /// It could serve it, and another host holds it.
        Standby = "standby",
        /// It awaits first results, the search for another holder, or an election.
        Waiting = "waiting",
        /// No pool at the address serves a backend.
        NoBackend = "no-backend",
        /// The load balancer lacks its frontends.
        NoOutput = "no-output",
        /// `evpulse drain --host` is in force.
        Drained = "drained",
        /// It belongs to somebody else.
        Conflict = "conflict",
        Failed = "failed",
    }
}

/// An announced address, for the status.
#[derive(Clone, Debug, PartialEq)]
pub struct VipView {
    pub mode: VipMode,
    /// Of a bridged one.
    pub mac: Option<Mac>,
    pub status: VipStatus,
    /// Why it has that status, where the word does not say it all.
    pub cause: Option<String>,
    /// The hosts that announce it, as far as this one knows. Outside a fleet it knows only itself.
    pub announcers: Vec<String>,
    /// The other hosts of the fleet that could.
    pub standbys: Vec<String>,
    pub report: VipReport,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_is_local_unicast_and_differs_by_vni_and_address() {
        let macs = [(1, "203.0.113.10"), (2, "203.0.113.10"), (1, "2001:db8::1")]
            .map(|(vni, ip)| vip_mac(Vni::new(vni).unwrap(), ip.parse().unwrap()));
        assert!(macs.iter().all(|mac| mac.0[0] & 0b11 == 0b10));
        assert_eq!(BTreeSet::from(macs).len(), 3);
        // Hosts of two releases must agree, and clients keep it across an upgrade.
        assert_eq!(macs[0].to_string(), "0e:76:53:24:50:0a");
    }
}
