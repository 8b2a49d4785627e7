//! Who can hold a drain, and which drains outlast a change to their pool.

mod fleet;
mod vacancy;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

pub(crate) use self::fleet::FleetDrains;
pub(crate) use self::vacancy::Fate;
pub use self::vacancy::Vacancy;
use crate::{Drained, Origin, Pool, PoolName};

/// Only pools that have drains are in it.
pub type DrainsByPool = BTreeMap<PoolName, Drained>;

/// Where a drain is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainScope {
    Host,
    /// In etcd, for every host.
    Fleet,
}

/// Whose undrain ends a drain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DrainHolder {
    Fleet,
    Host(String),
}

impl DrainHolder {
    /// How to end its drain of `backend`.
    pub fn remedy(&self, backend: SocketAddr) -> String {
        match self {
            Self::Fleet => format!("run `evpulse undrain {backend} --fleet`"),
            Self::Host(host) => format!("run `evpulse undrain {backend}` on {host}"),
        }
    }
}

impl fmt::Display for DrainHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fleet => f.write_str("the fleet"),
            Self::Host(host) => f.write_str(host),
        }
    }
}

/// The fleet's outputs, and the other live hosts that may balance a drained backend.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DrainReach {
    pub shared_outputs: BTreeSet<String>,
    /// Their local outputs get the drain.
    pub hosts: Vec<String>,
    /// Their local outputs follow their own view, which only a drain of the whole fleet enters.
    pub own_view_hosts: Vec<String>,
    /// Their release knows no such drain, and does not say whose view it follows.
    pub older_hosts: Vec<String>,
}

/// What has become of a pool that has drains.
#[derive(Clone, Copy, Debug)]
pub enum PoolFate<'a> {
    Defined(&'a Pool),
    /// It is no longer where it came from.
    Removed(Origin),
    /// It has not been seen since the start. `may_be_imported` says that OVN or a fleet is configured.
    Unknown {
        may_be_imported: bool,
    },
}

/// A backend that has left its pool must not be drained when it returns. But an imported pool that
/// is missing has not told of its backends: the fleet may have moved it to other hosts, or OVN's
/// database may be empty until it is restored.
pub fn remaining(drained: &Drained, fate: PoolFate<'_>) -> Drained {
    match fate {
        PoolFate::Defined(pool) => {
            let listed = pool.backends.iter().map(|backend| backend.address());
            listed.filter(|it| drained.contains(it)).collect()
        }
        PoolFate::Removed(Origin::Ovn | Origin::Fleet)
        | PoolFate::Unknown {
            may_be_imported: true,
        } => drained.clone(),
        PoolFate::Removed(Origin::File | Origin::Api) | PoolFate::Unknown { .. } => Drained::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_waits_for_an_imported_pool_and_ends_with_its_backend() {
        let [one, two] = [1, 2].map(|host| SocketAddr::from(([198, 18, 0, host], 80)));
        let pool = |address| Pool::new("web".into(), "blue".into(), [address]);
        let stays = |fate: PoolFate<'_>| !remaining(&[one].into(), fate).is_empty();
        assert!(stays(PoolFate::Defined(&pool(one))));
        assert!(!stays(PoolFate::Defined(&pool(two))));
        let origins = [Origin::File, Origin::Api, Origin::Ovn, Origin::Fleet];
        let removals = origins.map(|origin| stays(PoolFate::Removed(origin)));
        assert_eq!(removals, [false, false, true, true]);
        for may_be_imported in [false, true] {
            assert_eq!(
                stays(PoolFate::Unknown { may_be_imported }),
                may_be_imported
            );
        }
    }
}
