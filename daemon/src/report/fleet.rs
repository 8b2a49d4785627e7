//! The fleet in the status, in explanations, and by itself.

use std::collections::HashMap;

use evpulse_engine::fleet::PoolVerdict;
use evpulse_engine::node::{FleetView, Node, RunningPool};
use evpulse_engine::{Reason, State, Time};

use crate::schema::{
    FleetBackend, FleetHost, FleetReason, FleetReport, FleetTotals, FleetVip, Verdict,
};

pub(super) fn backend(verdict: &PoolVerdict, index: usize) -> FleetBackend {
    let reason = verdict.reasons[index];
    let votes = verdict.observers.iter().map(|observer| {
        let state = observer.vote(index).map_or(State::Unknown, Reason::state);
        (observer.host.to_string(), state)
    });
    FleetBackend {
        state: reason.map_or(State::Unknown, Reason::state),
        reason: reason.map_or(FleetReason::NoQuorum, FleetReason::Agreed),
        selected: verdict.selection.members.get(index).is_selected(),
        votes: votes.collect(),
    }
}

/// The fleet's link in the explanation of the backend at `index`.
pub(super) fn explain(
    fleet: &FleetView,
    running: &RunningPool,
    index: usize,
    now: Time,
) -> (Verdict, String) {
    let Some(verdict) = &running.verdict else {
        let unknown = || "the fleet does not have the pool as it is defined here".to_owned();
        return (Verdict::Unused, fleet.absence(now).unwrap_or_else(unknown));
    };
    let votes = verdict.observers.iter().map(|it| match it.vote(index) {
        Some(vote) => format!("{} says {}/{vote}", it.host, vote.state()),
        None => format!("{} has not voted", it.host),
    });
    let votes = match votes.collect::<Vec<_>>() {
        none if none.is_empty() => "no host observes it".to_owned(),
        votes => votes.join(", "),
    };
    let old = fleet.absence(now);
    let old = old.map_or(String::new(), |it| format!("; that may be old, since {it}"));
    let FleetBackend { state, reason, .. } = backend(verdict, index);
    let verdict = match verdict.reasons[index] {
        Some(Reason::Ok) => Verdict::Ok,
        Some(Reason::Unmonitored | Reason::Disabled) => Verdict::Unused,
        _ => Verdict::Broken,
    };
    (verdict, format!("{state}/{reason}: {votes}{old}"))
}

pub(super) fn report(node: &Node, host: &str, now: Time) -> Option<FleetReport> {
    let (status, verdicts) = node.fleet().map(|it| (it.status(), it.verdicts()))?;
    let mut loads = HashMap::<&str, (usize, usize)>::new();
    let mut totals = FleetTotals::default();
    for verdict in verdicts.values() {
        for observer in &verdict.observers {
            let load = loads.entry(&observer.host).or_default();
            *load = (load.0 + 1, load.1 + verdict.reasons.len());
        }
        for (index, reason) in verdict.reasons.iter().enumerate() {
            match reason.map(Reason::state) {
                Some(State::Up) => totals.up += 1,
                Some(State::Down) => totals.down += 1,
                Some(State::Unknown) => totals.unchecked += 1,
                None => totals.no_quorum += 1,
            }
            totals.disputed += usize::from(verdict.is_disputed(index));
        }
    }
    let mut vips = HashMap::<&String, Vec<FleetVip>>::new();
    for (id, hosts) in status.vips.iter() {
        for host in hosts.announcers() {
            vips.entry(host).or_default().push(FleetVip {
                tenant: id.tenant.to_string(),
                address: id.address,
            });
        }
    }
    let hosts = status.hosts.iter().map(|(name, host)| {
        let (pools, backends) = loads.get(&**name).copied().unwrap_or_default();
        let tenants = host.tenants.iter();
        FleetHost {
            name: name.clone(),
            version: host.release.clone(),
            tenants: tenants
                .map(|(name, it)| (name.to_string(), it.part))
                .collect(),
            outputs: host.outputs.iter().cloned().collect(),
            pools,
            backends,
            drained: status.drained_hosts.contains(name),
            vips: vips.remove(name).unwrap_or_default(),
        }
    });
    let writers = status.writers.iter();
    Some(FleetReport {
        host: host.to_owned(),
        member: status.is_member(now),
        hosts: hosts.collect(),
        writers: writers.map(|(it, by)| (it.clone(), by.0.clone())).collect(),
        pools: verdicts.len(),
        backends: totals,
        writes: status.writes,
        warnings: node.fleet_warnings(now),
    })
}
