//! Pools: configuring them without a gap in service, and reviewing their selection.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::monitors::Definition;
use super::{EXPIRY_MARGIN, Fabric, HealthTable, MonitorId, PoolId};
use crate::selection::{Chooser, Member, Rules, Selection, Selector, Target};
use crate::{Check, Family, Mac, Map, Policy, Reason, SendMode, Time, Vni};

/// A large pool rests this long for each member between reviews, which keeps them a small part of
/// the time when thousands of backends change at once.
const REST_PER_MEMBER: Duration = Duration::from_nanos(500);
/// Stands in for the monitor of a disabled target. No monitor has this id.
const NO_MONITOR: MonitorId = MonitorId::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolSpec {
    pub name: String,
    pub vni: Vni,
    pub send: SendMode,
    pub targets: Arc<[Target]>,
    /// The MACs that the config gives.
    pub macs: Vec<(IpAddr, Mac)>,
    pub check: Option<Check>,
    pub when_empty: Policy,
    pub when_stale: Policy,
    pub drained: BTreeSet<SocketAddr>,
    /// These are neither probed nor served.
    pub disabled: BTreeSet<SocketAddr>,
}

/// What a pool leaves to its successor, across a reload or a restart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedSelection {
    pub pool: String,
    pub vni: Vni,
    /// These stay selected until they have a verdict, but not beyond `until`.
    pub selected: Vec<SocketAddr>,
    pub until: Option<Time>,
    /// Whether IPv4 and IPv6 had every backend down, which stands in the same way.
    pub empty: [bool; 2],
    /// What the policy `last` serves, if that is not `selected`.
    pub last: Option<Vec<SocketAddr>>,
}

pub struct Pool {
    pub spec: PoolSpec,
    /// The monitor of each target; empty if there is no check.
    monitors: Vec<MonitorId>,
    /// The targets that are selected on their predecessor's word.
    held: BTreeSet<usize>,
    held_until: Time,
    pub selector: Selector,
    rests_until: Time,
    /// How often it has been reviewed. It wraps.
    pub reviewed: u32,
}

impl Pool {
    /// The monitor of the target at `place`, or why it has none.
    pub fn monitor(&self, place: usize) -> Result<MonitorId, Reason> {
        match self.monitors.get(place) {
            Some(&id) if id != NO_MONITOR => Ok(id),
            _ if self
                .spec
                .disabled
                .contains(&self.spec.targets[place].address) =>
            {
                Err(Reason::Disabled)
            }
            _ => Err(Reason::Unmonitored),
        }
    }

    /// The target at `place`, whose monitor says `reason` on a result that lasts until `expires`.
    pub fn member(&self, place: usize, reason: Reason, expires: Option<Time>, now: Time) -> Member {
        let target = self.spec.targets[place];
        let held = reason.awaits_verdict()
            && self.held_until > now + EXPIRY_MARGIN
            && self.held.contains(&place);
        let drained = self.spec.drained.contains(&target.address);
        Member {
            target,
            reason,
            drained,
            selected: !drained && (held || matches!(reason, Reason::Ok | Reason::Unmonitored)),
            expires: if held { Some(self.held_until) } else { expires },
        }
    }

    fn memory(&self, until: Option<Time>) -> SavedSelection {
        let addresses = |list: fn(&Chooser) -> &[Target]| -> Vec<_> {
            let targets = self.selector.choosers.iter().flat_map(list);
            targets.map(|target| target.address).collect()
        };
        let differs = self
            .selector
            .choosers
            .iter()
            .any(|c| c.last() != c.selected());
        SavedSelection {
            pool: self.spec.name.clone(),
            vni: self.spec.vni,
            selected: addresses(Chooser::selected),
            until,
            empty: self.selector.choosers.each_ref().map(Chooser::is_empty),
            last: differs.then(|| addresses(Chooser::last)),
        }
    }

    /// When what it serves on its predecessor's word runs out.
    fn hold(&self) -> Option<Time> {
        let empty = self
            .selector
            .choosers
            .iter()
            .any(|c| c.empty_until().is_some());
        (empty || !self.held.is_empty()).then_some(self.held_until)
    }
}

impl HealthTable {
    /// Replaces the pools. `memories` are those of an earlier run of the daemon, if this is a start.
    pub fn configure(
        &mut self,
        specs: Vec<PoolSpec>,
        memories: &[SavedSelection],
        fabric: &impl Fabric,
        now: Time,
    ) {
        let key = |spec: &PoolSpec| (spec.vni, spec.name.clone());
        let listed = std::mem::take(&mut self.listed).into_iter();
        let mut old: Map<_, _> = listed
            .map(|id| (key(&self.pools[id as usize].spec), id))
            .collect();
        let memories: Map<_, _> = memories
            .iter()
            .map(|memory| ((memory.vni, memory.pool.clone()), memory))
            .collect();
        let macs: Map<_, _> = specs
            .iter()
            .flat_map(|spec| spec.macs.iter().map(|&(ip, mac)| ((spec.vni, ip), mac)))
            .collect();
        self.configure_macs(&macs, fabric, now);

        // New pools come before old ones go, so that the monitors which they share never stop.
        let mut replaced = Vec::new();
        for spec in specs {
            let id = match old.remove(&key(&spec)) {
                Some(id) if self.pools[id as usize].spec == spec => id,
                Some(id) => {
                    self.review(id, now);
                    replaced.push(id);
                    let pool = &self.pools[id as usize];
                    let memory = pool.memory(pool.hold());
                    self.add_pool(spec, Some(id), Some(&memory), &macs, fabric, now)
                }
                None => {
                    let memory = memories.get(&key(&spec)).copied();
                    self.add_pool(spec, None, memory, &macs, fabric, now)
                }
            };
            self.listed.push(id);
        }
        for id in replaced.into_iter().chain(old.into_values()) {
            self.reviews.cancel(id);
            for monitor in self.pools.remove(id as usize).monitors.into_iter().rev() {
                self.release(monitor, id);
            }
        }
        self.relisted = true;
    }

    fn configure_macs(&mut self, macs: &Map<(Vni, IpAddr), Mac>, fabric: &impl Fabric, now: Time) {
        let mut changed = Vec::new();
        for (id, host) in &mut self.hosts {
            let mac = macs.get(&(host.vni, host.ip)).copied();
            if std::mem::replace(&mut host.configured, mac) != mac {
                changed.push(id as u32);
            }
        }
        for id in changed {
            self.resolve(id, fabric, now);
        }
    }

    fn add_pool(
        &mut self,
        spec: PoolSpec,
        predecessor: Option<PoolId>,
        memory: Option<&SavedSelection>,
        macs: &Map<(Vni, IpAddr), Mac>,
        fabric: &impl Fabric,
        now: Time,
    ) -> PoolId {
        let id = self.pools.vacant_key() as PoolId;
        let mut monitors = Vec::new();
        if let Some(check) = spec.check {
            let definition = Definition {
                check: Arc::new(Check {
                    port: None,
                    ..check
                }),
                send: spec.send,
            };
            monitors.reserve_exact(spec.targets.len());
            for target in spec.targets.iter() {
                if spec.disabled.contains(&target.address) {
                    monitors.push(NO_MONITOR);
                    continue;
                }
                let address = (spec.vni, target.address.ip());
                let host = self.host(address, macs.get(&address).copied(), fabric, now);
                let port = check.port.unwrap_or(target.address.port());
                let monitor = self.monitor((host, port), &definition, predecessor, now);
                self.monitors[monitor as usize].pools.insert(id);
                monitors.push(monitor);
            }
        }

        let places = |list: fn(&SavedSelection) -> &[SocketAddr]| {
            let wanted: BTreeSet<_> = memory.map_or(&[][..], list).iter().collect();
            let targets = spec.targets.iter().enumerate();
            targets.filter(move |(_, target)| wanted.contains(&target.address))
        };
        let held = places(|memory| &memory.selected).map(|(place, _)| place);
        let last = places(|memory| memory.last.as_ref().unwrap_or(&memory.selected))
            .map(|(_, target)| *target);
        let last: Vec<_> = last
            .filter(|target| !spec.drained.contains(&target.address))
            .collect();
        let max_age = spec.check.map_or(Duration::ZERO, |check| check.max_age);
        let held_until = memory
            .and_then(|memory| memory.until)
            .unwrap_or(now + max_age);
        let pool = Pool {
            monitors,
            held: held.collect(),
            held_until,
            selector: Selector {
                choosers: Family::BOTH.map(|family| {
                    let empty = memory.is_some_and(|memory| memory.empty[family as usize]);
                    Chooser::new(family, &last, empty.then_some(held_until))
                }),
                standings: Arc::default(),
            },
            rests_until: now,
            reviewed: 0,
            spec,
        };
        self.pools.insert(pool);
        self.review(id, now);
        id
    }

    pub(super) fn review_soon(&mut self, id: PoolId, now: Time) {
        // A pool that is still being added is reviewed when it is whole.
        let Some(pool) = self.pools.get(id as usize) else {
            return;
        };
        let at = pool.rests_until.max(now);
        if self.reviews.get(id).is_none_or(|due| at < due) {
            self.reviews.set(id, at);
        }
    }

    /// Expires the pool's old results and selects anew. True if the selection changed.
    pub(super) fn review(&mut self, id: PoolId, now: Time) -> bool {
        let count = self.pools[id as usize].spec.targets.len();
        let mut members = Vec::with_capacity(count);
        for place in 0..count {
            let (reason, expires) = match self.pools[id as usize].monitor(place) {
                Ok(monitor) => {
                    self.judge(monitor, now);
                    let monitor = &self.monitors[monitor as usize];
                    let expiry = monitor
                        .best(now)
                        .and_then(|session| session.outcome.expiry());
                    (
                        monitor.reason,
                        expiry.filter(|&at| at > now + EXPIRY_MARGIN),
                    )
                }
                Err(reason) => (reason, None),
            };
            members.push(self.pools[id as usize].member(place, reason, expires, now));
        }

        let pool = &mut self.pools[id as usize];
        pool.held
            .retain(|&place| members[place].selected && members[place].reason.awaits_verdict());
        let rules = Rules {
            when_empty: pool.spec.when_empty,
            when_stale: pool.spec.when_stale,
            horizon: pool.spec.check.map(|check| now + check.max_age),
            cut_off: now + EXPIRY_MARGIN,
        };
        let changed = pool.selector.select(&members, &pool.spec.targets, rules);

        pool.reviewed = pool.reviewed.wrapping_add(1);
        pool.rests_until = now + REST_PER_MEMBER * count as u32;
        let expiries = members.iter().filter_map(|member| member.expires);
        match expiries.chain(rules.horizon).chain(pool.hold()).min() {
            Some(expiry) => self.reviews.set(id, next_review(expiry, now)),
            None => self.reviews.cancel(id),
        }
        changed
    }

    /// Each pool's selection, in the order of the config.
    pub fn selections(&self) -> Vec<Selection> {
        let pools = self.listed.iter().map(|&id| &self.pools[id as usize]);
        pools.map(|pool| pool.selector.selection()).collect()
    }

    /// What the next run of the daemon needs in order to leave outputs as they are.
    pub fn memories(&self) -> Vec<SavedSelection> {
        let pools = self.listed.iter().map(|&id| &self.pools[id as usize]);
        pools
            .map(|pool| {
                let leases = pool
                    .selector
                    .choosers
                    .iter()
                    .filter_map(|c| c.choice().lease);
                pool.memory(leases.min())
            })
            .collect()
    }

    /// Ends the health table's work, and sets what outputs are left with. With a `grace`, selections stand
    /// that much longer than their results would; without, each pool falls to `when_stale` now.
    pub fn hand_over(&mut self, grace: Option<Duration>, now: Time) {
        for id in self.listed.clone() {
            self.review(id, now);
            let pool = &mut self.pools[id as usize];
            // A selection that is itself on loan from the last run has had its extension.
            let limit = pool.hold();
            for chooser in &mut pool.selector.choosers {
                match grace {
                    Some(grace) => chooser.extend(grace, limit),
                    None => chooser.lapse(),
                }
            }
            if grace.is_none() {
                let standings = pool.selector.standings.iter();
                pool.selector.standings = standings.map(|it| it.expired()).collect();
            }
        }
    }
}

/// Early enough to renew a lease that ends at `expiry`, or to expire its result in time; and on a
/// grid, so that pools are reviewed together and outputs are written once for all.
fn next_review(expiry: Time, now: Time) -> Time {
    let step = EXPIRY_MARGIN / 2;
    let steps = (expiry.since(now).as_nanos() / step.as_nanos() / 3).clamp(1, 64) as u32;
    (now + Duration::from_nanos(1)).rounded_up(step * (1 << steps.ilog2()))
}
