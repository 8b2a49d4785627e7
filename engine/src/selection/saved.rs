//! What a pool leaves for the next run of the daemon.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Selector;
use crate::{Mac, PoolName, Time, Vni};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedSelection {
    pub pool: PoolName,
    pub vni: Vni,
    /// These stay selected until they have a verdict, but not beyond `until`.
    pub selected: Vec<SocketAddr>,
    pub until: Option<Time>,
    /// Those of `selected` whose result or wait ends earlier, each with when.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overdue: Vec<(SocketAddr, Time)>,
    /// Whether IPv4 and IPv6 had every backend down, which stands in the same way.
    pub empty: [bool; 2],
    /// What the policy `last` serves, if that is not `selected`.
    pub last: Option<Vec<SocketAddr>>,
    /// If that has a backup, what `last` goes back to when the backup fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_primaries: Option<Vec<SocketAddr>>,
    /// The MACs that only ARP or neighbour discovery gave, so that probes need not wait for those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub macs: Vec<(IpAddr, Mac)>,
}

/// A [`SavedSelection`] that is cheap to make and to keep, since it shares the pool's memory.
#[derive(Clone, Debug)]
pub struct PoolHandover {
    pub(crate) selector: Selector,
    pub(crate) vni: Vni,
    pub(crate) macs: Vec<(IpAddr, Mac)>,
}

impl PoolHandover {
    pub fn saved(&self) -> SavedSelection {
        SavedSelection {
            macs: self.macs.clone(),
            ..self.selector.saved(self.vni)
        }
    }
}
