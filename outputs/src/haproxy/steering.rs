//! Which of HAProxy's servers should be up, and what it takes to get them there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use evpulse_engine::output::PoolState;
use evpulse_engine::selection::{MemberState, Service, WaitCause};
use evpulse_engine::{PoolName, State, Time};

use super::runtime::{Change, Server};
use crate::output::SHOWN_WARNINGS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Health {
    Up,
    Down,
    /// HAProxy may have been serving it before we knew its pool, so it stays as it is.
    Awaited,
}

#[derive(Default)]
struct SteeredPool {
    backends: BTreeMap<SocketAddr, Health>,
    /// It is no longer configured, and what it had down is to be let up again.
    leaving: bool,
    /// It is an earlier run's, and only its name is known: any of its servers may have been put down.
    inherited: bool,
}

impl SteeredPool {
    /// A server with no port matches if only one backend has its IP address.
    fn health(&self, server: &Server<'_>) -> Option<Health> {
        if self.inherited {
            return Some(Health::Down);
        }
        let at = |port| Some(SocketAddr::new(server.ip?, port));
        let last = if server.port == 0 {
            u16::MAX
        } else {
            server.port
        };
        let mut matches = self.backends.range(at(server.port)?..=at(last)?);
        let (_, &health) = matches.next()?;
        matches.next().is_none().then_some(health)
    }
}

#[derive(Default)]
pub struct Steering {
    pools: BTreeMap<PoolName, SteeredPool>,
}

pub struct Corrections {
    /// Servers come up before others go down, so that a backend is never empty in between.
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
}

impl Steering {
    /// Takes over the pools of an earlier run. Those that this run lacks have been removed.
    pub fn inheriting(names: Vec<PoolName>) -> Self {
        let inherited = || SteeredPool {
            leaving: true,
            inherited: true,
            ..SteeredPool::default()
        };
        let pools = names.into_iter().map(|name| (name, inherited())).collect();
        Self { pools }
    }

    /// Takes a pool's new state, or with `None` its removal.
    pub fn follow(&mut self, name: &PoolName, state: Option<&PoolState>, now: Time) {
        let Some(state) = state else {
            self.pools
                .entry(name.clone())
                .and_modify(|pool| pool.leaving = true);
            return;
        };
        let served = state.selection.served(now);
        let is_new = |member: MemberState| matches!(member.service, Service::Awaiting(wait) if wait.cause == WaitCause::NewPool);
        let any_is_new = state.members(now).any(|it| is_new(it.1));
        let backends = state.members(now).map(|(backend, member)| {
            // With `min_healthy`, it may lack only the first verdicts of the others.
            let awaits_others = any_is_new && member.reason.state() == State::Up && !member.drained;
            let health = if served.contains(&backend.address()) {
                Health::Up
            } else if !backend.backup && (is_new(member) || awaits_others) {
                Health::Awaited
            } else {
                Health::Down
            };
            (backend.address(), health)
        });
        let pool = SteeredPool {
            backends: backends.collect(),
            ..SteeredPool::default()
        };
        self.pools.insert(name.clone(), pool);
    }

    pub fn remove_all(&mut self) {
        self.pools.values_mut().for_each(|pool| pool.leaving = true);
    }

    /// Forgets the pools that were removed, now that their servers have been let up.
    pub fn forget_removed(&mut self) {
        self.pools.retain(|_, pool| !pool.leaving);
    }

    pub fn plan(&self, servers: &[Server<'_>]) -> Corrections {
        let (mut changes, mut warnings) = (Vec::new(), Vec::new());
        let mut found = BTreeSet::new();
        for server in servers {
            let Some(pool) = self.pools.get(server.backend) else {
                continue;
            };
            found.insert(server.backend);
            // Leaving maintenance resets a server's health, so there is nothing to prepare.
            if server.in_maintenance {
                continue;
            }
            let name = || format!("{}/{}", server.backend, server.name);
            let mut warn = |cause| {
                if !pool.leaving && warnings.len() < SHOWN_WARNINGS {
                    warnings.push(format!(
                        "HAProxy's server {} is left alone: {cause}",
                        name()
                    ));
                }
            };
            let up = match (pool.health(server), server.checked) {
                (None, true) => continue,
                (None, false) => {
                    warn("nothing checks it; add its address and port to the pool");
                    continue;
                }
                (Some(_), true) => {
                    warn("it has a check of its own; remove `check` and `agent-check`");
                    continue;
                }
                (Some(Health::Up), _) if pool.leaving => continue,
                (Some(Health::Awaited), _) if !pool.leaving => continue,
                (Some(health), _) => health == Health::Up || pool.leaving,
            };
            if up != server.up {
                changes.push(Change { server: name(), up });
            }
        }
        changes.sort_by_key(|change| !change.up);
        // Some pools may be for other outputs, but if all are, this one does nothing.
        let mut staying = self.pools.iter().filter(|(_, pool)| !pool.leaving);
        if let Some((name, _)) = staying.next().filter(|_| found.is_empty()) {
            warnings.push(format!(
                "HAProxy has no backend with servers and the name of a pool, such as {name}; \
                 name them alike"
            ));
        }
        Corrections { changes, warnings }
    }
}
