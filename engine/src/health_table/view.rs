//! What the health table knows, for those who ask. Expiry is applied at the moment of asking.

use std::net::{IpAddr, SocketAddr};

use super::{EXPIRY_MARGIN, HealthTable, MonitorId};
use crate::selection::Serving;
use crate::{Backend, Detail, Location, Mac, PoolStatus, Reason, Time, Vteps};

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
    /// Of the last failure, which need not have made a verdict yet.
    pub detail: Option<Detail>,
    pub selected: bool,
    pub drained: bool,
    pub mac: Option<Mac>,
    pub vteps: Vteps,
    pub rtt_us: Option<u32>,
    /// The share of its recent probes that had no answer.
    pub loss: Option<f64>,
    pub checked_at: Option<Time>,
    pub checks: u64,
    /// Since the last success.
    pub failures: u8,
    pub transitions: u32,
    /// The verdict through each VTEP, where they are checked apart.
    pub paths: Vec<(IpAddr, Reason)>,
}

impl BackendView {
    pub fn detail_of_verdict(&self) -> Option<Detail> {
        self.detail.filter(|detail| detail.reason() == self.reason)
    }

    /// A backend that this host does not probe.
    pub(crate) fn unprobed(backend: &Backend) -> Self {
        Self {
            address: backend.address,
            weight: backend.weight,
            reason: match backend.enabled {
                true => Reason::Unmonitored,
                false => Reason::Disabled,
            },
            detail: None,
            selected: false,
            drained: false,
            mac: None,
            vteps: Vteps::default(),
            rtt_us: None,
            loss: None,
            checked_at: None,
            checks: 0,
            failures: 0,
            transitions: 0,
            paths: Vec::new(),
        }
    }
}

impl HealthTable {
    pub fn pool(&self, name: &str, now: Time) -> Option<PoolView> {
        let pool = self.find_pool(name)?;
        let backends = pool.spec.pool.backends.iter().enumerate();
        let backends = backends.map(|(index, backend)| {
            let mut view = match pool.monitor(index) {
                Ok(monitor) => self.monitor_view(monitor, backend, now),
                Err(_) => BackendView::unprobed(backend),
            };
            view.drained = pool.spec.drained.contains(&backend.address);
            view.selected = !view.drained
                && (pool.selector).would_select(index, view.reason, now + EXPIRY_MARGIN);
            view
        });
        let backends: Vec<_> = backends.collect();
        let enabled = backends.iter().filter(|it| it.reason != Reason::Disabled);
        Some(PoolView {
            status: PoolStatus::of(enabled.map(|it| it.reason.state())),
            serving: pool.selector.serving(),
            backends,
        })
    }

    /// What the monitor says of `backend`, apart from any selection.
    pub fn monitor_view(&self, id: MonitorId, backend: &Backend, now: Time) -> BackendView {
        let monitor = &self.monitors[id];
        let host = &self.hosts[monitor.host];
        let outcome = monitor.best(now).map(|session| session.outcome);
        let outcome = outcome.filter(|outcome| outcome.expiry().is_some());
        let vteps = match &host.location {
            Some(Location::Remote(vteps)) => vteps.clone(),
            _ => Vteps::default(),
        };
        let sessions = (monitor.sessions.iter()).filter(|_| monitor.sessions.len() > 1);
        let verdicts = sessions.map(|session| session.outcome.reason(now + EXPIRY_MARGIN));
        BackendView {
            address: backend.address,
            weight: backend.weight,
            reason: self.verdict(monitor, now),
            detail: outcome.and_then(|outcome| outcome.detail),
            selected: false,
            drained: false,
            mac: host.mac,
            rtt_us: outcome.map(|outcome| outcome.rtt_us).filter(|&rtt| rtt > 0),
            loss: outcome.and_then(|outcome| outcome.loss.ratio()),
            checked_at: outcome.map(|outcome| outcome.checked_at),
            checks: monitor.checks,
            failures: outcome.map_or(0, |outcome| outcome.health.failures()),
            transitions: monitor.transitions,
            paths: vteps.iter().copied().zip(verdicts).collect(),
            vteps,
        }
    }
}
