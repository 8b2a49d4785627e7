//! What the health table knows, for those who ask. Expiry is applied at the moment of asking.

use std::net::{IpAddr, SocketAddr};

use super::pools::Pool;
use super::{EXPIRY_MARGIN, HealthTable};
use crate::selection::Serving;
use crate::{Location, Mac, PoolStatus, Reason, Time, Vteps};

#[derive(Clone, Debug)]
pub struct PoolView {
    pub status: PoolStatus,
    /// If the families differ, that of the one which has no healthy backend.
    pub serving: Serving,
    pub backends: Vec<BackendView>,
}

#[derive(Clone, Debug)]
pub struct BackendView {
    pub address: SocketAddr,
    pub weight: u16,
    pub reason: Reason,
    pub selected: bool,
    pub drained: bool,
    pub mac: Option<Mac>,
    pub vteps: Vteps,
    pub rtt_us: Option<u32>,
    pub checked_at: Option<Time>,
    pub checks: u64,
    /// Since the last success.
    pub failures: u8,
    pub transitions: u32,
    /// The verdict through each VTEP, where they are checked apart.
    pub paths: Vec<(IpAddr, Reason)>,
}

impl HealthTable {
    /// A count that moves whenever the selection of the pool at this place is looked at again,
    /// which follows each change of a verdict. It starts over when the pool's spec changes.
    pub fn reviewed(&self, place: usize) -> Option<u32> {
        Some(self.pools[*self.listed.get(place)? as usize].reviewed)
    }

    /// The pool at this place in the config.
    pub fn pool(&self, place: usize, now: Time) -> Option<PoolView> {
        let pool = &self.pools[*self.listed.get(place)? as usize];
        let backends: Vec<_> = (0..pool.spec.targets.len())
            .map(|place| self.backend(pool, place, now))
            .collect();
        let enabled = backends.iter().filter(|it| it.reason != Reason::Disabled);
        let status = PoolStatus::of(enabled.map(|it| it.reason.state()));
        let serving = pool
            .selector
            .choosers
            .iter()
            .filter_map(|chooser| chooser.serving());
        let serving = serving.max_by_key(|&serving| serving != Serving::Healthy);
        Some(PoolView {
            status,
            serving: serving.unwrap_or(Serving::Policy(pool.spec.when_empty)),
            backends,
        })
    }

    fn backend(&self, pool: &Pool, place: usize, now: Time) -> BackendView {
        let monitor = pool.monitor(place).map(|id| &self.monitors[id as usize]);
        let reason = monitor.map_or_else(|reason| reason, |monitor| self.verdict(monitor, now));
        let monitor = monitor.ok();
        let host = monitor.map(|monitor| &self.hosts[monitor.host as usize]);
        let member = pool.member(place, reason, None, now);
        let best = monitor.and_then(|monitor| monitor.best(now));
        let outcome = best
            .map(|session| session.outcome)
            .filter(|o| o.expiry().is_some());
        let vteps = match host.and_then(|host| host.location.as_ref()) {
            Some(Location::Remote(vteps)) => vteps.clone(),
            _ => Vteps::default(),
        };
        let sessions = monitor
            .map(|monitor| &monitor.sessions)
            .filter(|sessions| sessions.len() > 1);
        let verdicts = sessions.into_iter().flatten();
        let verdicts = verdicts.map(|session| session.outcome.reason(now + EXPIRY_MARGIN));
        BackendView {
            address: member.target.address,
            weight: member.target.weight,
            reason,
            selected: member.selected,
            drained: member.drained,
            mac: host.and_then(|host| host.mac),
            rtt_us: outcome.map(|outcome| outcome.rtt_us).filter(|&rtt| rtt > 0),
            checked_at: outcome.map(|outcome| outcome.checked_at),
            checks: monitor.map_or(0, |monitor| monitor.checks),
            failures: outcome.map_or(0, |outcome| outcome.health.failures()),
            transitions: monitor.map_or(0, |monitor| monitor.transitions),
            paths: vteps.iter().copied().zip(verdicts).collect(),
            vteps,
        }
    }
}
