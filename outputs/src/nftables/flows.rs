//! Ending the UDP flows whose backend is gone.
//!
//! A TCP connection to a dead backend fails, and its client makes another. A UDP flow lasts for as
//! long as its client keeps sending, so it would stay with that backend for ever.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_engine::output::PoolState;
use evpulse_engine::selection::MemberState;
use evpulse_engine::{Family, PoolName, Protocol, Reason, State, Time};

use super::background::Background;
use super::conntrack;
use super::layout::Layout;
use super::sets::Frontend;
use crate::output::Clock;
use crate::pools::Pools;

/// A sweep reads every UDP flow of the host, and sweeps take about 1 part in this of a core.
const SWEEP_SHARE: u32 = 10;
/// A flow that began during a commit may be entered after the sweep, so a second one follows.
const SECOND_SWEEP: Duration = Duration::from_millis(500);

type Backends = Arc<HashSet<SocketAddr>>;

/// The backends that keep their flows: those that are served, and those that may be well because
/// they are drained or have no verdict.
fn keeping_flows(state: &PoolState, now: Time) -> Backends {
    let is_gone =
        |it: MemberState| it.reason.state() == State::Down || it.reason == Reason::Disabled;
    let members = state
        .pool
        .backends
        .iter()
        .zip(state.selection.members.iter());
    let listed = members.filter(|it| !is_gone(it.1)).map(|it| it.0.address);
    Arc::new(listed.chain(state.selection.served(now)).collect())
}

#[derive(Default)]
pub struct Flows {
    pools: HashMap<PoolName, (Vec<Frontend>, Backends)>,
    changed: BTreeSet<PoolName>,
    /// How many sweeps remain, and when the next may start.
    sweeps_left: u8,
    not_before: Time,
    second_sweep_at: Time,
    /// It gives how long it took.
    sweep: Background<Duration>,
    pub failure: Option<String>,
}

impl Flows {
    pub fn change(&mut self, pool: &PoolName) {
        self.changed.insert(pool.clone());
    }

    /// Flows may have begun while the table was not translating them.
    pub fn sweep_all(&mut self) {
        self.sweeps_left = if self.pools.is_empty() { 0 } else { 2 };
    }

    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_running()
    }

    pub fn next_sweep(&self) -> Option<Time> {
        match self.sweeps_left {
            0 => None,
            1 => Some(self.not_before.max(self.second_sweep_at)),
            _ => Some(self.not_before),
        }
    }

    /// Call it when the kernel has the selections, so that a flow which starts again goes elsewhere.
    pub fn step(&mut self, layout: &Layout, pools: &Pools, clock: Clock) {
        let now = clock();
        for name in std::mem::take(&mut self.changed) {
            let old = self.pools.remove(&name);
            let placed = layout
                .pool(&name)
                .filter(|it| it.pool.protocol == Protocol::Udp);
            if let Some((placed, state)) = placed.zip(pools.get(&name)) {
                let new = (placed.frontends.clone(), keeping_flows(state, now));
                if old.is_none_or(|old| old.0 != new.0 || !old.1.is_subset(&new.1)) {
                    self.sweeps_left = 2;
                }
                self.pools.insert(name, new);
            }
        }
        if let Some(outcome) = self.sweep.finished() {
            self.not_before = now + *outcome.as_ref().unwrap_or(&SECOND_SWEEP) * SWEEP_SHARE;
            self.failure = outcome.err().map(|error| format!("{error:#}"));
            self.sweeps_left = self.sweeps_left.max(self.failure.is_some().into());
        }
        if !self.is_sweeping() && self.next_sweep().is_some_and(|due| due <= now) {
            (self.sweeps_left, self.second_sweep_at) = (self.sweeps_left - 1, now + SECOND_SWEEP);
            let frontends = self.pools.values().flat_map(|(frontends, backends)| {
                frontends
                    .iter()
                    .map(|&frontend| (frontend, backends.clone()))
            });
            let frontends = frontends.collect();
            self.sweep.start("udp-flows", move || {
                sweep(&frontends).context("cannot end the UDP flows of backends that have left")?;
                Ok(clock().since(now))
            });
        }
    }
}

/// This also ends flows that began before their frontend did, and so were never translated.
fn sweep(frontends: &HashMap<Frontend, Backends>) -> Result<()> {
    for family in Family::BOTH {
        if frontends.keys().all(|it| it.group().family != family) {
            continue;
        }
        let flows = conntrack::delete_udp(family, |frontend, backend| {
            (frontends.get(&frontend)).is_some_and(|kept| !kept.contains(&backend))
        })?;
        if flows > 0 {
            tracing::info!(flows, %family, "ended UDP flows whose backend has left");
        }
    }
    Ok(())
}
