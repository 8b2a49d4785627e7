//! From the members' statuses to those of pools, listeners and load balancers.

use std::collections::{BTreeMap, BTreeSet};

use evpulse_engine::output::PoolState;
use evpulse_engine::{Pool, Time};

use super::status::{Level, Object, Status, Wanted, of_member};

/// The labelled objects, each with its children. Several pools of ours may be one of Octavia's.
#[derive(Default)]
pub struct Tree<'a> {
    wanted: Wanted,
    pools: BTreeMap<PoolNode<'a>, Vec<Option<Status>>>,
    listeners: BTreeMap<Object, BTreeSet<PoolNode<'a>>>,
    balancers: BTreeMap<Object, BalancerNode<'a>>,
}

/// A pool. One with no label is not written, but its parents still count it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum PoolNode<'a> {
    Labelled(Object),
    Unlabelled(&'a str),
}

#[derive(Default)]
struct BalancerNode<'a> {
    pools: BTreeSet<PoolNode<'a>>,
    listeners: BTreeSet<Object>,
}

impl<'a> Tree<'a> {
    /// `last` has the statuses that stand while a verdict is awaited.
    pub fn add(&mut self, state: &'a PoolState, last: &Wanted, now: Time) {
        let served = state.selection.served(now);
        let members = state.members(now).map(|(backend, member)| {
            let labels = backend.labels.as_deref();
            let object = labels.and_then(|labels| Level::Member.named_in(labels));
            let status = of_member(member, served.contains(&backend.address()));
            let status = status.or_else(|| *last.get(object.as_ref()?)?);
            if let Some(object) = object {
                let known = self.wanted.entry(object).or_default();
                *known = status.max(*known);
            }
            // One that is in service on its last verdict is no failure, whatever Octavia has.
            status.or(member.is_selected().then_some(Status::Online))
        });
        let members = members.collect();
        self.add_parents(&state.pool, members);
    }

    fn add_parents(&mut self, ours: &'a Pool, members: Vec<Option<Status>>) {
        let [pool, listener, balancer] = Level::OF_POOL.map(|level| level.named_in(&ours.labels));
        let pool = pool.map_or(PoolNode::Unlabelled(&ours.name), PoolNode::Labelled);
        self.pools.entry(pool.clone()).or_default().extend(members);
        if let Some(listener) = &listener {
            let pools = self.listeners.entry(listener.clone()).or_default();
            pools.insert(pool.clone());
        }
        if let Some(balancer) = balancer {
            let balancer = self.balancers.entry(balancer).or_default();
            balancer.pools.insert(pool);
            balancer.listeners.extend(listener);
        }
    }

    /// As `_get_current_operating_statuses` of ovn-octavia-provider 11 decides.
    pub fn roll_up(mut self, last: &Wanted) -> Wanted {
        let mut settle = |object: &Object, status: Option<Status>| {
            let status = status.or_else(|| *last.get(object)?);
            self.wanted.insert(object.clone(), status);
            status
        };
        let populated = self.balancers.values().map(|balancer| &balancer.pools);
        let populated = populated.filter(|pools| pools.iter().any(|it| !self.pools[it].is_empty()));
        let populated: BTreeSet<_> = populated.flatten().collect();

        let mut pools = BTreeMap::new();
        for (pool, members) in &self.pools {
            let status = match members.is_empty() && !populated.contains(pool) {
                true => Some(Status::Offline),
                false => of_pool(members),
            };
            let status = match pool {
                PoolNode::Labelled(object) => settle(object, status),
                PoolNode::Unlabelled(_) => status,
            };
            pools.insert(pool, status);
        }
        let mut listeners = BTreeMap::new();
        for (listener, children) in &self.listeners {
            let status = of_parent(children.iter().map(|pool| pools[pool]));
            listeners.insert(listener, settle(listener, status));
        }
        for (balancer, children) in &self.balancers {
            let children = children.listeners.iter();
            settle(balancer, of_parent(children.map(|it| listeners[it])));
        }
        self.wanted
    }
}

/// `None` if it depends on a member whose status is not known.
fn of_pool(members: &[Option<Status>]) -> Option<Status> {
    let failed = members.contains(&Some(Status::Error));
    let others = members.iter().flatten().any(|&it| it != Status::Error);
    match (failed, others) {
        (true, true) => Some(Status::Degraded),
        _ if members.contains(&None) => None,
        (true, false) => Some(Status::Error),
        (false, _) => Some(Status::Online),
    }
}

fn of_parent(children: impl Iterator<Item = Option<Status>> + Clone) -> Option<Status> {
    let has = |status| children.clone().any(|child| child == status);
    let worst_first = [Some(Status::Error), None, Some(Status::Degraded)];
    let worst = worst_first.into_iter().find(|&status| has(status));
    worst.unwrap_or(Some(Status::Online))
}
