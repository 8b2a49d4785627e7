//! Which drains outlast a change to their pool.

use crate::{Drained, Origin, Pool};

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
            let listed = pool.backends.iter().map(|backend| backend.address);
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
    use std::net::SocketAddr;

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
