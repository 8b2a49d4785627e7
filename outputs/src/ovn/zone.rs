//! One zone's rows: the pools that they make, and the status that each should have.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use evpulse_config::Ovn;
use evpulse_engine::output::PoolState;
use evpulse_engine::selection::MemberState;
use evpulse_engine::{PoolName, Time};

use super::checks::inherited;
use super::pools::RowGroup;
use super::replica::Replica;
use super::row::{OFFLINE, Uuid};
use super::verdict::Tally;
use super::writer::RowStatus;

/// How long a pool's new checks may take to be run. After that, other checks are those of the pool's
/// author in a fleet, which may have another config or release, and their verdicts count.
const REDEFINITION_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ZoneRows {
    groups: BTreeMap<PoolName, RowGroup>,
    /// The pools whose checks have just changed, and until when verdicts of other checks are void.
    redefined: HashMap<PoolName, Time>,
    /// The pools that each row is in, and its address there.
    memberships: HashMap<Uuid, Vec<(PoolName, SocketAddr)>>,
    /// The rows whose status may be wrong.
    unchecked: BTreeSet<Uuid>,
    /// They are all the rows.
    all_unchecked: bool,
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
        .map(|(it, member)| (it.address(), (member, served.contains(&it.address()))))
        .collect()
}

impl ZoneRows {
    pub fn set_groups(&mut self, groups: Vec<RowGroup>, now: Time) {
        // A host that does not write never takes its unchecked rows.
        self.end_timeouts(now);
        self.memberships.clear();
        self.redefined.retain(|_, until| now < *until);
        for group in &groups {
            if (self.groups.get(&group.name)).is_some_and(|old| old.checks != group.checks) {
                let until = now + REDEFINITION_WAIT;
                self.redefined.insert(group.name.clone(), until);
                (self.timeouts).extend(group.rows.iter().map(|row| (until, row.1.clone())));
            }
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
        self.all_unchecked = true;
    }

    pub fn recheck_rows(&mut self, rows: impl IntoIterator<Item = Uuid>) {
        self.unchecked.extend(rows);
    }

    pub fn recheck_pools(&mut self, pools: &BTreeSet<PoolName>) {
        let groups = pools.iter().filter_map(|name| self.groups.get(name));
        (self.unchecked).extend(groups.flat_map(|it| &it.rows).map(|row| row.1.clone()));
    }

    /// A new writer waits for pools afresh, however long it has stood by.
    pub fn restart_waits(&mut self) {
        self.without_pool.clear();
    }

    fn end_timeouts(&mut self, now: Time) {
        while self.timeouts.first().is_some_and(|it| it.0 <= now) {
            self.unchecked
                .extend(self.timeouts.pop_first().map(|it| it.1));
        }
    }

    /// Takes the rows whose status may be wrong, and says whether those are all the rows.
    pub fn take_unchecked(&mut self, now: Time) -> (Vec<Uuid>, bool) {
        self.end_timeouts(now);
        let rows = std::mem::take(&mut self.unchecked).into_iter().collect();
        (rows, std::mem::take(&mut self.all_unchecked))
    }

    /// The right status of each of `rows` that is in the zone.
    pub fn decide(
        &mut self,
        rows: &[Uuid],
        (section, replica): (&Ovn, &mut Replica),
        running: &BTreeMap<PoolName, PoolState>,
        now: Time,
    ) -> Vec<RowStatus> {
        let (mut known, mut decided) = (HashMap::new(), Vec::new());
        for uuid in rows.iter().cloned() {
            let Some(row) = replica
                .rows
                .get_mut(&uuid)
                .filter(|it| it.is_in(&section.zone))
            else {
                continue;
            };
            let mut tally = Tally::default();
            for (pool, address) in self.memberships.get(&uuid).into_iter().flatten() {
                let is_current = |it: &&PoolState| {
                    self.redefined.get(pool).is_none_or(|until| now >= *until)
                        || *it.pool.checks == *self.groups[pool].checks
                };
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
            // A row that was born offline shows no change when that becomes its verdict.
            row.predated &= status != OFFLINE;
            decided.push(RowStatus { uuid, status });
        }
        decided
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::Reason;
    use serde_json::json;

    use super::*;
    use crate::ovn::checks::CheckReader;
    use crate::ovn::pools::group;
    use crate::ovn::row::ONLINE;
    use crate::ovn::testing::{monitor, section};
    use crate::testing::{Script, at};

    #[test]
    fn a_host_that_never_writes_keeps_no_timeout_that_has_passed() {
        let (section, mut rows) = (section(""), ZoneRows::default());
        for number in 1..100 {
            let row = monitor(1, "fabric", &[["interval", &number.to_string()]]);
            let mut replica = Replica::default();
            replica.take(json!({"Service_Monitor": {"a": {"initial": row}}}));
            let (groups, _) = group(&replica, &section, &mut CheckReader::default()).unwrap();
            rows.set_groups(groups, at(number * 60));
        }
        assert_eq!(rows.timeouts.len(), 1);
    }

    #[test]
    fn a_verdict_of_other_checks_counts_only_once_the_new_ones_have_had_time_to_run() {
        let (section, mut replica, mut rows) =
            (section(""), Replica::default(), ZoneRows::default());
        let mut row = monitor(1, "fabric", &[]);
        row["status"] = json!(OFFLINE);
        replica.take(json!({"Service_Monitor": {"a": {"initial": row}}}));
        let groups = |replica: &Replica| {
            group(replica, &section, &mut CheckReader::default())
                .unwrap()
                .0
        };
        let pool = groups(&replica)[0].to_pool(&section);
        let running = [(pool.name.clone(), Script::of(pool).select(&[Reason::Ok], 0))].into();
        let mut status = |replica: &mut Replica, now| {
            rows.set_groups(groups(replica), at(now));
            rows.decide(&["a".into()], (&section, replica), &running, at(now))[0].status
        };
        assert_eq!(status(&mut replica, 0), ONLINE);
        let options = json!(["map", [["evpulse-check", r#"{"type":"http"}"#]]]);
        replica.take(json!({"Service_Monitor": {"a": {"modify": {"options": options}}}}));
        assert_eq!(
            [0, 2, 3].map(|now| status(&mut replica, now)),
            [OFFLINE, OFFLINE, ONLINE]
        );
    }
}
