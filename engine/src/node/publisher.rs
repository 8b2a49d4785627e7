//! What the local outputs and the next run of the daemon are told of each pool.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::fleet::FleetView;
use super::message::{Action, HandoverChange};
use super::pools::RunningPool;
use crate::fleet::PoolVerdict;
use crate::health_table::HealthTable;
use crate::output::{Audience, PoolState, PoolUpdate};
use crate::selection::{Leases, Selection, SelectionChange};
use crate::{Map, PoolName, Time};

/// Whose selection the local outputs have for a pool.
enum Published {
    Own,
    Fleet(Arc<PoolVerdict>),
}

#[derive(Default)]
pub(super) struct Publisher {
    published: Map<PoolName, Published>,
    saved: BTreeSet<PoolName>,
}

/// The pool as local outputs should have it. `None` if they should not have it.
pub(super) fn local_state(
    running: &RunningPool,
    table: &HealthTable,
    fleet: Option<&FleetView>,
    now: Time,
) -> Option<PoolState> {
    let own = table
        .selection(&running.pool.name)
        .filter(|_| running.roles.balance)?;
    let followed = fleet.and_then(|fleet| Some((fleet.followed(running)?, fleet.settings().lease)));
    Some(PoolState {
        pool: running.pool.clone(),
        tenant: running.tenant.clone(),
        // Each renewal of the fleet's lease renews this one, so it must outlast those.
        selection: followed.map_or(own, |(verdict, lease)| leased(verdict, now + lease)),
    })
}

/// The fleet's selection, which has no lease of its own, with one that ends at `until`.
pub(super) fn leased(verdict: &PoolVerdict, until: Time) -> Selection {
    let lease = verdict.record.pool.is_checked().then_some(until);
    let mut selection = verdict.selection.clone();
    selection.renew(Leases {
        v4: lease,
        v6: lease,
    });
    selection
}

pub(super) fn shared_state(verdict: &PoolVerdict) -> PoolState {
    PoolState {
        pool: verdict.record.pool.clone(),
        tenant: None,
        selection: verdict.selection.clone(),
    }
}

impl Publisher {
    /// What the next run must be told of a pool. `table` is `None` if selections are not saved.
    pub fn save(
        &mut self,
        name: &PoolName,
        change: SelectionChange,
        table: Option<&HealthTable>,
    ) -> Option<Action> {
        let known = table.and_then(|table| Some((table, table.selection(name)?)));
        let change = match (known, change) {
            (None, _) => self.saved.remove(name).then_some(HandoverChange::Remove)?,
            (Some((table, _)), _)
                if self.saved.insert(name.clone()) || change == SelectionChange::Changed =>
            {
                HandoverChange::Put(Box::new(table.handover(name)?))
            }
            (Some((_, own)), SelectionChange::Renewed) => {
                HandoverChange::Renew(own.leases().earliest())
            }
            (Some(_), _) => return None,
        };
        Some(Action::Save(name.clone(), change))
    }

    /// `change` is what has happened to this host's own selection, or to the pool's definition.
    pub fn publish(
        &mut self,
        (name, running): (&PoolName, Option<&RunningPool>),
        change: SelectionChange,
        (table, fleet): (&HealthTable, Option<&FleetView>),
        actions: &mut VecDeque<Action>,
        now: Time,
    ) {
        let state = running.and_then(|it| local_state(it, table, fleet, now));
        let (Some(running), Some(state)) = (running, state) else {
            if self.published.remove(name).is_some() {
                actions.push_back(Action::Output(
                    Audience::Local,
                    PoolUpdate::Remove(name.clone()),
                ));
            }
            return;
        };
        let source = match fleet.and_then(|fleet| fleet.followed(running)) {
            Some(verdict) => Published::Fleet(verdict.clone()),
            None => Published::Own,
        };
        let earlier = self.published.get(name);
        let change = earlier.map_or(SelectionChange::Changed, |_| change);
        let for_outputs = match (earlier, &source) {
            (Some(Published::Own), Published::Own) => change,
            (Some(Published::Fleet(old)), Published::Fleet(new)) if Arc::ptr_eq(old, new) => {
                change.max(SelectionChange::Renewed)
            }
            _ => SelectionChange::Changed,
        };
        self.published.insert(name.clone(), source);
        let update = match for_outputs {
            SelectionChange::None => return,
            SelectionChange::Renewed => PoolUpdate::Renew(name.clone(), state.selection.leases()),
            SelectionChange::Changed => PoolUpdate::Put(state),
        };
        actions.push_back(Action::Output(Audience::Local, update));
    }
}
