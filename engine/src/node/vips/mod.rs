//! Which addresses this host announces.
//!
//! An address is looked at when a pool at it is published, when the announcer or the output reports on
//! it, and when the fleet's status changes. `availability` says whether it can be served, and `role` what
//! follows from that.

mod availability;
mod role;
mod view;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::availability::{Availability, LocalOutput};
use self::role::{Decision, HAND_OVER_TIMEOUT, HostCondition, InFleet, RoleHistory, Situation};
use super::fleet::FleetMember;
use super::message::{Action, NodeSettings};
use crate::fleet::{AnnouncerRecord, Standing, TenantVips, VipHosts};
use crate::output::PoolState;
use crate::vip::{FrontendsInForce, VipId, VipMode, VipOrder, VipReport, VipState};
use crate::{Pool, PoolName, Time};

/// How long the fabric has to follow a withdrawal, before a stopping host's outputs stop serving.
const WITHDRAWAL_TIME: Duration = Duration::from_secs(1);

/// How long an announced address outlasts a new pool's absence from the output, as after a renaming.
const OUTPUT_CATCH_UP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Vips {
    by_id: BTreeMap<VipId, Vip>,
    /// The address of each frontend that this host balances, announced or not.
    frontends: BTreeSet<(VipId, PoolName)>,
    in_force: Option<FrontendsInForce>,
    due: BTreeSet<VipId>,
    timers: BTreeSet<(Time, VipId)>,
    stop: Option<Stop>,
    /// When the last address stopped being announced.
    withdrawn_at: Option<Time>,
    /// The fleet may not have all the standings.
    is_record_due: bool,
}

#[derive(Clone, Copy)]
enum Stop {
    HandingOver { deadline: Time },
    Now { retains: bool },
}

struct Vip {
    history: RoleHistory,
    report: VipReport,
    /// Until then the output may lack a pool that is new at the address.
    catch_up_end: Time,
    /// The last decision, and the order that it gave.
    decided: Option<(Decision, VipOrder)>,
}

/// The parts of the node that a review reads.
pub(super) struct NodeParts<'a, F> {
    pub settings: &'a NodeSettings,
    pub is_drained: bool,
    pub fleet: Option<&'a FleetMember>,
    /// Gives a pool as local outputs have it.
    pub pool_state: F,
}

fn addresses(pool: &Pool) -> impl Iterator<Item = VipId> {
    pool.frontends.iter().map(|frontend| VipId {
        tenant: pool.tenant.clone(),
        address: frontend.ip(),
    })
}

impl Vips {
    /// A pool that this host balanced, or balances now, has been defined anew.
    pub fn replace_pool(&mut self, old: Option<&Pool>, new: Option<&Pool>, now: Time) {
        if let Some(pool) = new.filter(|it| old.is_none_or(|old| old.frontends != it.frontends)) {
            for id in addresses(pool) {
                let vip = self.by_id.get_mut(&id).filter(|it| it.is_announced());
                vip.into_iter()
                    .for_each(|it| it.catch_up_end = now + OUTPUT_CATCH_UP);
            }
        }
        if let Some(pool) = old {
            for id in addresses(pool) {
                self.frontends.remove(&(id, pool.name.clone()));
            }
            self.pool_changed(pool);
        }
        if let Some(pool) = new {
            (self.frontends).extend(addresses(pool).map(|id| (id, pool.name.clone())));
        }
    }

    pub fn pool_changed(&mut self, pool: &Pool) {
        if pool.announce || !self.by_id.is_empty() {
            let announced = |id: &VipId| pool.announce || self.by_id.contains_key(id);
            self.due.extend(addresses(pool).filter(announced));
        }
    }

    /// The host's drain, its settings or the fleet's status have changed.
    pub fn review_all(&mut self) {
        self.due.extend(self.by_id.keys().cloned());
    }

    /// The same, for a change that the fleet must hear of even if it changes no standing.
    pub fn host_changed(&mut self) {
        self.is_record_due = true;
        self.review_all();
    }

    pub fn set_in_force(&mut self, frontends: FrontendsInForce) {
        self.in_force = Some(frontends);
        self.review_all();
    }

    pub fn take_report(&mut self, id: VipId, report: VipReport, now: Time) {
        let Some(vip) = self.by_id.get_mut(&id) else {
            return;
        };
        if vip.is_announced() && report.state != VipState::Announced {
            self.withdrawn_at = Some(now);
        }
        (vip.report, self.is_record_due) = (report, true);
        self.due.insert(id);
    }

    pub fn hand_over(&mut self, now: Time) {
        let deadline = now + HAND_OVER_TIMEOUT + WITHDRAWAL_TIME * 2;
        self.stop = Some(Stop::HandingOver { deadline });
        self.review_all();
    }

    /// When the hand-over before a stop is over, as things stand.
    pub fn hand_over_end(&self) -> Option<Time> {
        let Some(Stop::HandingOver { deadline }) = self.stop else {
            return None;
        };
        Some(match self.by_id.values().any(Vip::is_announced) {
            true => deadline,
            false => (self.withdrawn_at)
                .map_or(Time::ZERO, |at| at + WITHDRAWAL_TIME)
                .min(deadline),
        })
    }

    pub fn stop(&mut self, retains: bool) {
        self.stop = Some(Stop::Now { retains });
        self.review_all();
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.timers.first().map(|it| it.0)
    }

    /// Decides anew for the addresses that are due, and orders what differs.
    pub fn review(
        &mut self,
        node: &NodeParts<'_, impl Fn(&PoolName) -> Option<PoolState>>,
        actions: &mut VecDeque<Action>,
        now: Time,
    ) {
        while self.next_wake().is_some_and(|due| due <= now) {
            self.due.extend(self.timers.pop_first().map(|it| it.1));
        }
        for id in std::mem::take(&mut self.due) {
            let mut vip = self.by_id.remove(&id);
            let earlier = vip.as_mut().and_then(|it| it.decided.take());
            if let Some(due) = earlier.as_ref().and_then(|it| it.0.review_at) {
                self.timers.remove(&(due, id.clone()));
            }
            let mut vip = vip.unwrap_or_else(|| Vip::new(now));
            vip.decided = self.decide(&id, &mut vip, node, now);

            let [was, is] = [&earlier, &vip.decided].map(|it| it.as_ref().map(|it| &it.1));
            if was != is {
                actions.push_back(Action::Vip(id.clone(), is.cloned()));
            }
            let modes = [was, is].map(|it| it.map(|order| VipMode::of(&order.tenant)));
            let [was, is] = [&earlier, &vip.decided].map(|it| it.as_ref().map(|it| it.0));
            self.is_record_due |=
                modes[0] != modes[1] || was.map(|it| it.candidacy) != is.map(|it| it.candidacy);
            if was.map(|it| it.status) != is.map(|it| it.status) {
                view::log(&id, is.map(|it| it.status), &vip.report.state);
            }
            if let Some(decision) = is {
                (self.timers).extend(decision.review_at.map(|due| (due, id.clone())));
                self.by_id.insert(id, vip);
            }
        }
    }

    /// `None` if no pool announces the address.
    fn decide(
        &self,
        id: &VipId,
        vip: &mut Vip,
        node: &NodeParts<'_, impl Fn(&PoolName) -> Option<PoolState>>,
        now: Time,
    ) -> Option<(Decision, VipOrder)> {
        let names = self.frontends.range((id.clone(), PoolName::from(""))..);
        let names = names.take_while(|it| it.0 == *id);
        let pools: Vec<_> = names.filter_map(|it| (node.pool_state)(&it.1)).collect();
        let tenant = pools.iter().find(|it| it.pool.announce)?.tenant.clone()?;

        let unknown = VipHosts::default();
        let fleet = node.fleet.map(|fleet| InFleet {
            name: &node.settings.host,
            status: fleet.view.status(),
            hosts: fleet.view.status().vips.get(id).unwrap_or(&unknown),
            is_isolated: fleet.presence.is_isolated(&id.tenant),
        });
        let catch_up_end = Some(vip.catch_up_end).filter(|&end| end > now);
        let output = self.in_force.as_ref().map(|in_force| LocalOutput {
            in_force,
            is_catching_up: catch_up_end.is_some(),
            crosses_families: node.settings.crosses_families,
        });
        let situation = Situation {
            mode: VipMode::of(&tenant),
            availability: Availability::of(id.address, &pools, output, now),
            state: &vip.report.state,
            is_impaired: vip.report.is_impaired,
            is_seen_elsewhere: !vip.report.others.is_empty(),
            host: match self.stop {
                Some(Stop::Now { retains }) if !retains || node.is_drained => {
                    HostCondition::Stopped
                }
                Some(Stop::Now { .. }) => HostCondition::Restarting,
                Some(Stop::HandingOver { .. }) => HostCondition::Leaving,
                None if node.is_drained => HostCondition::Drained,
                None => HostCondition::Running,
            },
            fleet,
        };
        let mut decision = vip.history.decide(&situation, now);
        decision.review_at = decision.review_at.into_iter().chain(catch_up_end).min();

        let member = fleet.filter(|it| it.status.is_member(now));
        let ports = pools.iter().flat_map(|PoolState { pool, .. }| {
            let frontends = pool.frontends.iter().filter(|it| it.ip() == id.address);
            frontends.map(|it| (pool.protocol, it.port()))
        });
        let order = VipOrder {
            tenant,
            ports: ports.collect(),
            peers: member.map(|it| it.hosts.vteps.clone()),
            role: decision.role,
        };
        Some((decision, order))
    }

    /// What the fleet must be told, if that may have changed. The inner `None` is nothing to tell.
    pub fn take_record(&mut self, drained: bool) -> Option<Option<Arc<AnnouncerRecord>>> {
        std::mem::take(&mut self.is_record_due).then(|| {
            let mut tenants = BTreeMap::new();
            for (id, vip) in &self.by_id {
                let Some((decision, order)) = &vip.decided else {
                    continue;
                };
                let tenant = tenants.entry(id.tenant.clone()).or_insert(TenantVips {
                    mode: VipMode::of(&order.tenant),
                    vtep: None,
                    addresses: BTreeMap::new(),
                });
                tenant.vtep = tenant.vtep.or(vip.report.vtep);
                let standing = Standing {
                    candidacy: decision.candidacy,
                    announces: vip.is_announced(),
                };
                tenant.addresses.insert(id.address, standing);
            }
            (drained || !tenants.is_empty()).then(|| Arc::new(AnnouncerRecord { drained, tenants }))
        })
    }
}

impl Vip {
    fn new(now: Time) -> Self {
        Self {
            history: RoleHistory::new(now),
            report: VipReport::default(),
            catch_up_end: Time::ZERO,
            decided: None,
        }
    }

    fn is_announced(&self) -> bool {
        self.report.state == VipState::Announced
    }
}
