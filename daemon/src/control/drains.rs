//! Control's answers about drains.

use std::collections::BTreeSet;

use evpulse_engine::drains::{DrainHolder, DrainScope, DrainsByPool};
use evpulse_engine::node::Node;
use evpulse_engine::{Family, Pool, Time};
use evpulse_outputs::Outputs;

use crate::failure::Failure;
use crate::message::{DrainEffect, DrainRequest, DrainedBackends, PendingCount};
use crate::schema::{BackendConnections, Reach, Selector};

/// Of the pools that a drain leaves empty, this many get a warning each.
const SHOWN_VACANCIES: usize = 10;

pub fn answer(request: DrainRequest, node: &Node, outputs: &Outputs, now: Time) {
    // A client that has gone needs no answer.
    match request {
        DrainRequest::Counter(reply) => drop(reply.send(Ok(outputs.counter().cloned()))),
        DrainRequest::FindInFleet(selector, is_drain, reply) => {
            drop(reply.send(find_in_fleet(&selector, is_drain, node, now)));
        }
        DrainRequest::Effect(drained, reply) => {
            drop(reply.send(Ok(effect(&drained, node, outputs, now))));
        }
        DrainRequest::Connections(selector, reply) => {
            drop(reply.send(connections(&selector, node, outputs, now)));
        }
    }
}

/// The backends that `selector` means in `pools`, and their tenants.
fn find<'a>(
    selector: &Selector,
    pools: impl Iterator<Item = &'a Pool>,
) -> (DrainsByPool, BTreeSet<&'a str>) {
    let (mut found, mut tenants) = (DrainsByPool::new(), BTreeSet::new());
    for pool in pools {
        for index in selector.backends_in(pool) {
            let backends = found.entry(pool.name.clone()).or_default();
            backends.insert(pool.backends[index].address());
            tenants.insert(&*pool.tenant);
        }
    }
    (found, tenants)
}

fn find_in_fleet(
    selector: &Selector,
    is_drain: bool,
    node: &Node,
    now: Time,
) -> Result<DrainsByPool, Failure> {
    let fleet = node.fleet().ok_or_else(Failure::no_fleet)?;
    if let Some(absence) = fleet.absence(now) {
        return Err(Failure::fleet_unavailable(absence));
    }
    let (mut found, tenants) = find(selector, node.drainable_pools().map(|it| &**it));
    Failure::unless_one_tenant(selector, tenants)?;
    // Such a drain outlasts its backend and its pool, whose tenant is not known then.
    let finds_absent = !is_drain && selector.tenant.is_none() && found.is_empty();
    for (pool, drained) in node.fleet_drains().iter().filter(|_| finds_absent) {
        let is_meant = selector.pool.as_ref().is_none_or(|it| **it == **pool);
        for &backend in drained
            .iter()
            .filter(|&&it| is_meant && selector.backend.matches(it))
        {
            found.entry(pool.clone()).or_default().insert(backend);
        }
    }
    match found.is_empty() {
        true => Err(Failure::unlisted(selector)),
        false => Ok(found),
    }
}

fn effect(drained: &DrainedBackends, node: &Node, outputs: &Outputs, now: Time) -> DrainEffect {
    let DrainedBackends {
        ref backends,
        scope,
        is_drain,
    } = *drained;
    let uptakes = backends.iter();
    let uptakes = uptakes.map(|(pool, it)| node.drain_uptake((pool, *it), (scope, is_drain), now));
    let uptakes: Vec<_> = uptakes.collect();
    let holders = backends.iter().filter(|_| !is_drain);
    let mut effect = DrainEffect {
        is_complete: uptakes.iter().all(|it| it.local && it.fleet),
        receipt: match uptakes.iter().all(|it| it.local) {
            true => outputs.receipt(),
            false => outputs.receipt().void(),
        },
        holders: (holders.map(|(pool, it)| node.drain_holders(pool, *it))).collect(),
        vacancies: Vec::new(),
        warnings: Vec::new(),
        reach: None,
    };
    if is_drain {
        effect.vacancies = vacancies(drained, node, now);
        effect.reach = (node.fleet()).map(|_| reach(drained, node, outputs, &mut effect.warnings));
    }
    let absence = node.fleet().and_then(|it| it.absence(now));
    effect.warnings.extend(absence.map(|absence| {
        format!("{absence}; shared outputs and other hosts get the change when it is back")
    }));
    effect
}

/// A sentence for each pool and family that the drain leaves too few backends.
fn vacancies(drained: &DrainedBackends, node: &Node, now: Time) -> Vec<String> {
    let (mut sentences, mut seen) = (Vec::new(), BTreeSet::new());
    for (pool, backend) in &drained.backends {
        let family = Family::of(backend.ip());
        if !seen.insert((pool, family)) {
            continue;
        }
        let found = node.vacancies(pool, *backend, now);
        for (vacancy, place) in found.iter().zip(["", " by the fleet's verdict"]) {
            let warning = vacancy.as_ref();
            sentences.extend(warning.map(|it| it.warning((pool, *backend), place, drained.scope)));
        }
    }
    if let more @ 1.. = sentences.len().saturating_sub(SHOWN_VACANCIES) {
        sentences.truncate(SHOWN_VACANCIES);
        sentences.push(format!(
            "the same goes for {more} more; see `evpulse status`"
        ));
    }
    sentences
}

fn reach(
    drained: &DrainedBackends,
    node: &Node,
    outputs: &Outputs,
    warnings: &mut Vec<String>,
) -> Reach {
    let pools = drained.backends.iter().map(|it| &*it.0).collect();
    let reach = node.drain_reach(&pools, drained.scope);
    if !reach.own_view_hosts.is_empty() {
        warnings.push(format!(
            "the drain does not reach the local outputs of {}, which follow their own view; \
             drain with --fleet to reach every host",
            reach.own_view_hosts.join(", ")
        ));
    }
    if !reach.older_hosts.is_empty() {
        let hint = match drained.scope {
            DrainScope::Host => "",
            DrainScope::Fleet => ", since that release knows no --fleet",
        };
        warnings.push(format!(
            "the drain does not reach the local outputs of {} unless they follow the fleet{hint}; \
             run `evpulse drain` there",
            reach.older_hosts.join(", ")
        ));
    }
    let mut unreached_hosts = [reach.own_view_hosts, reach.older_hosts].concat();
    unreached_hosts.sort();
    Reach {
        local_outputs: outputs.local_names(),
        shared_outputs: reach.shared_outputs.into_iter().collect(),
        hosts: reach.hosts,
        unreached_hosts,
    }
}

fn connections(
    selector: &Selector,
    node: &Node,
    outputs: &Outputs,
    now: Time,
) -> Result<PendingCount, Failure> {
    let pools = node.pools(None).map(|it| &it.pool);
    let pools = pools.chain(node.drainable_pools());
    let (found, _) = find(selector, pools.map(|it| &**it));
    if found.is_empty() {
        return Err(Failure::unlisted(selector));
    }
    let (mut backends, mut is_behind) = (Vec::new(), false);
    for (pool, addresses) in &found {
        for &backend in addresses {
            let holders = node.drain_holders(pool, backend);
            let is_everywhere = holders.contains(&DrainHolder::Fleet);
            let drained = is_everywhere || node.holds_drain(pool, backend);
            is_behind |= drained && node.is_drained_locally(pool, backend, now) == Some(false);
            let mut report = BackendConnections {
                pool: pool.to_string(),
                backend,
                drained,
                connections: None,
                idle_hosts: Vec::new(),
                busy_hosts: Vec::new(),
                absent_hosts: match is_everywhere {
                    true => node.absent_balancers(pool, now),
                    false => Vec::new(),
                },
            };
            let peers = node.balancing_peers();
            for (name, host) in peers.filter(|it| is_everywhere && it.1.follows_fleet.is_some()) {
                match host.idle.get(pool).is_some_and(|it| it.contains(&backend)) {
                    true => report.idle_hosts.push(name.clone()),
                    false => report.busy_hosts.push(name.clone()),
                }
            }
            backends.push(report);
        }
    }
    let unsettled = "this host has just joined the fleet, and others may be on their way";
    Ok(PendingCount {
        backends,
        counter: outputs.counter().cloned(),
        receipt: match is_behind {
            true => outputs.receipt().void(),
            false => outputs.receipt(),
        },
        fleet_problem: node.fleet().and_then(|fleet| {
            let unsettled = (!fleet.status().settled).then(|| unsettled.to_owned());
            fleet.absence(now).or(unsettled)
        }),
    })
}
