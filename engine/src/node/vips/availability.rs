//! Whether this host can serve an address, and for how long.

use std::net::IpAddr;

use crate::output::PoolState;
use crate::selection::Choice;
use crate::vip::FrontendsInForce;
use crate::{Family, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Availability {
    /// The output has not said yet what it has.
    Unknown,
    NoOutput,
    NoBackend,
    /// No backend is served, and some await a verdict.
    Awaiting,
    Until(Time),
    /// It rests on no lease, or `when_stale` serves a backend.
    Lasting,
}

#[derive(Clone, Copy)]
pub(super) struct LocalOutput<'a> {
    pub in_force: &'a FrontendsInForce,
    /// It is taken to have every frontend.
    pub is_catching_up: bool,
    pub crosses_families: bool,
}

impl Availability {
    /// The best of the `pools` that have a frontend at `address`.
    pub fn of(
        address: IpAddr,
        pools: &[PoolState],
        output: Option<LocalOutput<'_>>,
        now: Time,
    ) -> Self {
        let Some(output) = output else {
            return Self::Unknown;
        };
        let is_in_force = |PoolState { pool, .. }: &PoolState| {
            let mut frontends = pool.frontends.iter().filter(|it| it.ip() == address);
            output.is_catching_up
                || frontends.any(|&it| output.in_force.contains(&(pool.name.clone(), it)))
        };
        if !pools.iter().any(is_in_force) {
            return Self::NoOutput;
        }
        // The output tells only of the pools with `announce`.
        let pools = pools
            .iter()
            .filter(|it| !it.pool.announce || is_in_force(it));
        let each = pools.map(|state| {
            let families = Family::BOTH.into_iter();
            let families =
                families.filter(|&it| output.crosses_families || it == Family::of(address));
            let served = families.filter_map(|it| Self::of_choice(state.selection.of(it), now));
            served
                .max()
                .unwrap_or(match state.selection.awaits_verdict(now) {
                    true => Self::Awaiting,
                    false => Self::NoBackend,
                })
        });
        each.max().unwrap_or(Self::NoOutput)
    }

    fn of_choice(choice: &Choice, now: Time) -> Option<Self> {
        let mut changes = choice.ends().filter(|&end| end > now);
        let end = changes.find(|&end| choice.at(end).is_empty());
        (!choice.at(now).is_empty()).then(|| end.map_or(Self::Lasting, Self::Until))
    }

    pub fn serves(self) -> bool {
        matches!(self, Self::Until(_) | Self::Lasting)
    }

    pub fn end(self) -> Option<Time> {
        match self {
            Self::Until(end) => Some(end),
            _ => None,
        }
    }
}
