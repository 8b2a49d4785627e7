//! The fleet in the status, in explanations, and by itself.

use std::collections::HashMap;

use evpulse_engine::health_table::PoolView;
use evpulse_engine::selection::Serving;
use evpulse_engine::{PoolStatus, Reason, State, Time};

use super::{Control, Member, isolated, no_fleet};
use crate::api::{Failure, Verdict};
use crate::config::Tenant;
use crate::fleet::Ruling;
use crate::status::{
    FleetBackend, FleetHost, FleetReason, FleetReport, FleetTotals, Part, SourceState,
};

/// Of the pools that differ from the fleet's, this many get a warning each.
const SHOWN: usize = 3;

fn backend(ruling: &Ruling, place: usize) -> FleetBackend {
    let verdict = ruling.verdicts[place];
    let votes = ruling.seats.iter().map(|seat| {
        let state = seat.vote(place).map_or(State::Unknown, Reason::state);
        (seat.host.to_string(), state)
    });
    FleetBackend {
        state: verdict.map_or(State::Unknown, Reason::state),
        reason: verdict.map_or(FleetReason::NoQuorum, FleetReason::Agreed),
        selected: ruling.selection.members[place].selected,
        votes: votes.collect(),
    }
}

fn is_disputed(ruling: &Ruling, place: usize) -> bool {
    let votes = || ruling.seats.iter().filter_map(|seat| seat.vote(place));
    let says = |state| votes().any(|vote| vote.state() == state);
    says(State::Up) && says(State::Down)
}

/// Gives `view` the fleet's selection in place of the health table's.
fn select(view: &mut PoolView, ruling: &Ruling) {
    let (members, pool) = (&ruling.selection.members, &ruling.entry.definition.pool);
    for (backend, member) in view.backends.iter_mut().zip(&**members) {
        (backend.selected, backend.drained) = (member.selected, member.drained);
    }
    let failed = |reason: Reason| reason.state() == State::Down || reason == Reason::Disabled;
    view.serving = match members.iter().any(|member| member.selected) {
        true => Serving::Healthy,
        false if members.iter().all(|it| it.drained || failed(it.reason)) => {
            Serving::Policy(pool.when_empty)
        }
        false => Serving::Policy(pool.when_stale),
    };
}

fn pool_status(ruling: &Ruling) -> PoolStatus {
    let verdicts = ruling.verdicts.iter();
    let verdicts = verdicts.filter(|&&verdict| verdict != Some(Reason::Disabled));
    PoolStatus::of(verdicts.map(|verdict| verdict.map_or(State::Unknown, Reason::state)))
}

impl Member {
    fn absence(&self, now: Time) -> Option<String> {
        let cause = self.view.problem.as_deref();
        let cause = cause.unwrap_or("it has yet to get or renew its lease");
        (!self.view.is_member(now)).then(|| format!("this host is not in the fleet: {cause}"))
    }
}

impl Control {
    /// The ruling on a running pool that only other hosts check.
    fn delegated(&self, place: usize) -> Option<&Ruling> {
        let ruling = self.member.as_ref()?.ruling(place)?;
        let checked = ruling.entry.definition.pool.check.is_some();
        (checked && self.config.pools[place].check.is_none()).then_some(ruling)
    }

    pub(in crate::control) fn is_delegated(&self, place: usize) -> bool {
        self.delegated(place).is_some()
    }

    /// The health table's view of a running pool, with the fleet's selection where that is in force.
    pub(in crate::control) fn pool_view(&self, place: usize, now: Time) -> Option<PoolView> {
        let mut view = self.health_table.pool(place, now)?;
        if let Some(ruling) = self.delegated(place) {
            view.status = pool_status(ruling);
        }
        if let Some(ruling) = self.delegated(place).or(self.followed(place, now)) {
            select(&mut view, ruling);
        }
        Some(view)
    }

    pub(in crate::control) fn fleet_backend(
        &self,
        pool: usize,
        place: usize,
    ) -> Option<FleetBackend> {
        Some(backend(self.member.as_ref()?.ruling(pool)?, place))
    }

    /// The link of an explanation.
    pub(in crate::control) fn fleet_link(
        &self,
        (pool, place): (usize, usize),
        now: Time,
    ) -> Option<(Verdict, String)> {
        let member = self.member.as_ref()?;
        let Some(ruling) = member.ruling(pool) else {
            let unknown = || "the fleet does not have the pool as it is defined here".to_owned();
            return Some((Verdict::Unused, member.absence(now).unwrap_or_else(unknown)));
        };
        let votes = ruling.seats.iter().map(|seat| match seat.vote(place) {
            Some(vote) => format!("{} says {}/{vote}", seat.host, vote.state()),
            None => format!("{} has not voted", seat.host),
        });
        let votes = match votes.collect::<Vec<_>>() {
            none if none.is_empty() => "no host observes it".to_owned(),
            votes => votes.join(", "),
        };
        let old = member.absence(now);
        let old = old.map_or(String::new(), |it| format!("; that may be old, since {it}"));
        let FleetBackend { state, reason, .. } = backend(ruling, place);
        let verdict = match ruling.verdicts[place] {
            Some(Reason::Ok) => Verdict::Ok,
            Some(Reason::Unmonitored | Reason::Disabled) => Verdict::Unused,
            _ => Verdict::Broken,
        };
        Some((verdict, format!("{state}/{reason}: {votes}{old}")))
    }

    /// The state of a source that the fleet keeps this host from using, and why.
    pub(in crate::control) fn withheld(&self, tenant: &Tenant) -> Option<(SourceState, String)> {
        let member = self.member.as_ref()?;
        member.withheld.get(&tenant.vni)?;
        let claim = member.view.claims.get(&tenant.vni);
        Some(match claim.and_then(|claim| claim.1.as_ref()) {
            Some(rival) => {
                let cause = format!("{rival} has claimed its MAC or an address in the fleet");
                (SourceState::Conflict, cause)
            }
            None => (SourceState::Waiting, "claiming it in the fleet".to_owned()),
        })
    }

    pub(in crate::control) fn fleet_warnings(&self, now: Time) -> Vec<String> {
        let Some(member) = &self.member else {
            return Vec::new();
        };
        let tenants = member.abilities.tenants.iter();
        let cut_off = tenants.filter(|it| it.1.part == Part::Isolated);
        let differing = member.plan.differing.iter().take(SHOWN).map(|pool| {
            let ruling = member.view.rulings.get(pool);
            let author = ruling.and_then(|it| it.entry.host.as_deref());
            let author = author.unwrap_or("`evpulse apply --fleet`");
            format!("pool {pool:?} has other backends or another check in the fleet, by {author}")
        });
        let own = member.absence(now).into_iter();
        let own = own.chain(cut_off.map(|it| isolated(it.0))).chain(differing);
        own.chain(member.view.warnings.iter().cloned()).collect()
    }

    pub(in crate::control) fn fleet_report(&self, now: Time) -> Result<FleetReport, Failure> {
        let member = self.member.as_ref().ok_or_else(no_fleet)?;
        let view = &member.view;
        let mut loads = HashMap::<&str, (usize, usize)>::new();
        let mut totals = FleetTotals::default();
        for ruling in view.rulings.values() {
            for seat in &ruling.seats {
                let load = loads.entry(&seat.host).or_default();
                *load = (load.0 + 1, load.1 + ruling.verdicts.len());
            }
            for (place, verdict) in ruling.verdicts.iter().enumerate() {
                match verdict.map(Reason::state) {
                    Some(State::Up) => totals.up += 1,
                    Some(State::Down) => totals.down += 1,
                    Some(State::Unknown) => totals.unchecked += 1,
                    None => totals.no_quorum += 1,
                }
                totals.disputed += usize::from(is_disputed(ruling, place));
            }
        }
        let hosts = view.hosts.iter().map(|(name, host)| {
            let (pools, backends) = loads.get(&**name).copied().unwrap_or_default();
            let tenants = host.tenants.iter();
            FleetHost {
                name: name.clone(),
                version: host.release.clone(),
                tenants: tenants.map(|(name, it)| (name.clone(), it.part)).collect(),
                outputs: host.outputs.iter().cloned().collect(),
                pools,
                backends,
            }
        });
        let writers = view.writers.iter();
        Ok(FleetReport {
            host: self.config.name.clone(),
            member: view.is_member(now),
            hosts: hosts.collect(),
            writers: writers.map(|(it, by)| (it.clone(), by.0.clone())).collect(),
            pools: view.rulings.len(),
            backends: totals,
            writes: view.writes,
            warnings: self.fleet_warnings(now),
        })
    }
}
