//! One zone's rows: the pools that they make, and which of them have the wrong status.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use evpulse_config::Ovn;
use evpulse_engine::output::PoolState;
use evpulse_engine::selection::MemberState;
use evpulse_engine::{PoolName, Time};

use super::checks::inherited;
use super::pools::RowGroup;
use super::replica::Replica;
use super::row::{ONLINE, Uuid};
use super::verdict::Tally;

#[derive(Default)]
pub struct ZoneRows {
    groups: BTreeMap<PoolName, RowGroup>,
    /// The pools that each row is in, and its address there.
    memberships: HashMap<Uuid, Vec<(PoolName, SocketAddr)>>,
    /// The rows whose status may be wrong.
    unchecked: BTreeSet<Uuid>,
    /// The rows that are in no running pool, and until when they wait for one.
    without_pool: HashMap<Uuid, Time>,
    timeouts: BTreeSet<(Time, Uuid)>,
}

/// Each backend's state, and whether it is served.
type Members = HashMap<SocketAddr, (MemberState, bool)>;

fn members(state: &PoolState, now: Time) -> Members {
    let served = state.selection.served(now);
    let members = state.members(now);
    members
        .map(|(it, member)| (it.address, (member, served.contains(&it.address))))
        .collect()
}

impl ZoneRows {
    pub fn set_groups(&mut self, groups: Vec<RowGroup>) {
        self.memberships.clear();
        for group in &groups {
            for (address, uuid) in &group.rows {
                let memberships = self.memberships.entry(uuid.clone()).or_default();
                memberships.push((group.name.clone(), *address));
            }
        }
        self.groups = groups.into_iter().map(|it| (it.name.clone(), it)).collect();
    }

    pub fn recheck_all(&mut self, replica: &Replica) {
        self.without_pool
            .retain(|uuid, _| replica.rows.contains_key(uuid));
        self.unchecked = replica.rows.keys().cloned().collect();
    }

    pub fn recheck_rows(&mut self, rows: &[Uuid]) {
        self.unchecked.extend(rows.iter().cloned());
    }

    pub fn recheck_pools(&mut self, pools: &BTreeSet<PoolName>) {
        let groups = pools.iter().filter_map(|name| self.groups.get(name));
        (self.unchecked).extend(groups.flat_map(|it| &it.rows).map(|row| row.1.clone()));
    }

    /// A new writer waits for pools afresh, however long it has stood by.
    pub fn restart_waits(&mut self) {
        (self.without_pool, self.timeouts) = Default::default();
    }

    /// The rows whose status is wrong, each with the right one. Those that enter service come first,
    /// so that a VIP is not emptied between two transactions.
    pub fn changes(
        &mut self,
        (section, replica): (&Ovn, &Replica),
        running: &BTreeMap<PoolName, PoolState>,
        now: Time,
    ) -> Vec<(Uuid, &'static str)> {
        while self.timeouts.first().is_some_and(|it| it.0 <= now) {
            self.unchecked
                .extend(self.timeouts.pop_first().map(|it| it.1));
        }
        let (mut known, mut changes) = (HashMap::new(), Vec::new());
        for uuid in std::mem::take(&mut self.unchecked) {
            let Some(row) = replica.rows.get(&uuid).filter(|it| it.is_in(&section.zone)) else {
                continue;
            };
            let mut tally = Tally::default();
            for (pool, address) in self.memberships.get(&uuid).into_iter().flatten() {
                // A pool that still runs other checks under this name has no verdict on the row.
                let is_current = |it: &&PoolState| *it.pool.checks == *self.groups[pool].checks;
                let state = || running.get(pool).filter(is_current);
                let members =
                    (known.entry(pool)).or_insert_with(|| state().map(|it| members(it, now)));
                match members.as_ref().and_then(|it| it.get(address)) {
                    Some(&(_, served)) if section.is_backup(*address) => tally.count_backup(served),
                    Some(&(member, served)) => tally.count(member, served),
                    None => {}
                }
            }
            if tally.is_empty() {
                let waits = self.without_pool.entry(uuid.clone());
                let until = *waits.or_insert_with(|| now + inherited(row, section).check().max_age);
                let is_backup = row.service().is_ok_and(|it| section.is_backup(it.1));
                if now < until && !is_backup {
                    tally.await_pool();
                    self.timeouts.insert((until, uuid.clone()));
                }
            } else {
                self.without_pool.remove(&uuid);
            }
            let status = tally.status(row, section.when_stale);
            if row.status != status {
                changes.push((uuid, status));
            }
        }
        // A row is right only when the server has said so.
        self.unchecked.extend(changes.iter().map(|it| it.0.clone()));
        changes.sort_by_key(|(_, status)| *status != ONLINE);
        changes
    }
}
