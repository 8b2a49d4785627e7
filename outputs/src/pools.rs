//! An output's copy of the pools, and what has changed in it.

use std::collections::{BTreeMap, BTreeSet};

use evpulse_engine::output::{PoolState, PoolUpdate};
use evpulse_engine::{PoolName, Time};

#[derive(Debug, Default)]
pub struct Changes {
    /// Pools that were put or removed, or in which a lease or a wait has ended.
    pub changed: BTreeSet<PoolName>,
    /// Pools whose leases have moved. That changes nothing for a load balancer that keeps no lease.
    pub renewed: BTreeSet<PoolName>,
}

#[derive(Default)]
pub struct Pools {
    /// Each with when a lease or a wait of it next ends.
    states: BTreeMap<PoolName, (PoolState, Option<Time>)>,
    timers: BTreeSet<(Time, PoolName)>,
}

impl Pools {
    pub fn get(&self, name: &str) -> Option<&PoolState> {
        self.states.get(name).map(|it| &it.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PoolState> {
        self.states.values().map(|it| &it.0)
    }

    pub fn apply(&mut self, update: PoolUpdate, changes: &mut Changes, now: Time) {
        let name = update.name().clone();
        let (old, timer) = self.states.remove(&name).unzip();
        if let Some(at) = timer.flatten() {
            self.timers.remove(&(at, name.clone()));
        }
        let (state, changed) = match (update, old) {
            (PoolUpdate::Put(state), _) => (Some(state), true),
            (PoolUpdate::Renew(_, leases), Some(mut state)) => {
                let ends = [
                    timer.flatten(),
                    state.selection.leases().earliest(),
                    leases.earliest(),
                ];
                state.selection.renew(leases);
                (
                    Some(state),
                    ends.into_iter().flatten().any(|end| end <= now),
                )
            }
            (PoolUpdate::Renew(..) | PoolUpdate::Remove(_), _) => (None, true),
        };
        match changed {
            true => changes.changed.insert(name.clone()),
            false => changes.renewed.insert(name.clone()),
        };
        if let Some(state) = state {
            let timer = state.selection.next_change(now);
            self.timers.extend(timer.map(|at| (at, name.clone())));
            self.states.insert(name, (state, timer));
        }
    }

    /// Notes the pools in which a lease or a wait has ended. If the node has stalled, no update
    /// will come to say so.
    pub fn expire(&mut self, changes: &mut Changes, now: Time) {
        while let Some((_, name)) = self.timers.first().filter(|it| it.0 <= now) {
            let state = self.states[name].0.clone();
            self.apply(PoolUpdate::Put(state), changes, now);
        }
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.timers.first().map(|it| it.0)
    }
}

/// Updates that wait for their reader. Those of one pool are merged, so a slow reader costs no
/// more memory than the pools do.
#[derive(Default)]
pub(crate) struct PendingUpdates(BTreeMap<PoolName, PoolUpdate>);

impl PendingUpdates {
    pub fn push(&mut self, update: PoolUpdate) {
        match (self.0.get_mut(update.name()), update) {
            (Some(PoolUpdate::Put(state)), PoolUpdate::Renew(_, leases)) => {
                state.selection.renew(leases);
            }
            (_, update) => drop(self.0.insert(update.name().clone(), update)),
        }
    }

    pub fn take(&mut self) -> impl Iterator<Item = PoolUpdate> + use<> {
        std::mem::take(&mut self.0).into_values()
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::Reason;
    use evpulse_engine::selection::Leases;

    use super::*;
    use crate::testing::{Script, at};

    #[test]
    fn a_renewal_is_a_change_only_if_the_lease_had_ended() {
        let (mut pools, state) = (
            Pools::default(),
            Script::new("web", 1).select(&[Reason::Ok], 0),
        );
        pools.apply(PoolUpdate::Put(state), &mut Changes::default(), at(0));
        let mut renew = |now, until| {
            let (leases, mut changes) = (
                Leases {
                    v4: Some(at(until)),
                    v6: None,
                },
                Changes::default(),
            );
            pools.apply(
                PoolUpdate::Renew("web".into(), leases),
                &mut changes,
                at(now),
            );
            changes.changed.len()
        };
        assert_eq!([renew(1, 6), renew(7, 12), renew(8, 13)], [0, 1, 0]);
        let mut changes = Changes::default();
        assert_eq!(pools.next_expiry(), Some(at(13)));
        pools.expire(&mut changes, at(13));
        assert_eq!((changes.changed.len(), pools.next_expiry()), (1, None));
    }
}
