//! What the health table knows, for those who ask. Expiry is applied at the moment of asking.

use std::net::{IpAddr, SocketAddr};

use super::lists::deciding_check;
use super::reports::SessionFindings;
use super::{EXPIRY_MARGIN, HealthTable, MonitorId};
use crate::selection::Serving;
use crate::{
    Backend, Check, DataCheck, DataFailure, Detail, Mac, Path, PoolStatus, Reason, State,
    StepTimes, Time, Vteps,
};

#[derive(Clone, Debug)]
pub struct PoolView {
    pub status: PoolStatus,
    /// If the families differ, that of the one which has no healthy backend.
    pub serving: Serving,
    pub backends: Vec<BackendView>,
}

/// With a list of checks, it shows the one at `check`. Its counts are those of all together.
#[derive(Clone, Debug)]
pub struct BackendView {
    pub address: SocketAddr,
    pub weight: u16,
    pub reason: Reason,
    /// The index of the pool's check that has this reason.
    pub check: usize,
    /// Of the last failure, which need not have made a verdict yet.
    pub detail: Option<Detail>,
    /// The same, for a check that carries data.
    pub failure: Option<DataFailure>,
    /// Of the last check, if it carried data and any step ended.
    pub steps: Option<StepTimes>,
    /// With a list of checks, the one that expires first.
    pub certificate: Option<CertificateView>,
    pub selected: bool,
    pub drained: bool,
    /// `None` for a backend behind a route.
    pub mac: Option<Mac>,
    pub path: Option<Path>,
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

/// The last certificate that a backend has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CertificateView {
    pub is_verified: bool,
    /// In seconds since 1970. `None` if its dates cannot be read.
    pub expires: Option<i64>,
}

impl CertificateView {
    fn of(check: &DataCheck, findings: &SessionFindings) -> Option<Self> {
        let is_checked = check.tls.as_ref()?.profile.is_some();
        let expires = findings.last.certificate_expires;
        (expires.is_some() || findings.has_passed_handshake).then_some(Self {
            is_verified: is_checked && findings.has_passed_handshake,
            expires,
        })
    }
}

impl BackendView {
    pub fn failure_of_verdict(&self) -> Option<DataFailure> {
        self.failure.filter(|it| it.reason() == self.reason)
    }

    /// One view from that of each of `checks`.
    fn of_list(checks: &[Check], mut views: Vec<Self>) -> Self {
        let deciding = deciding_check(checks, views.iter().map(|it| it.reason));
        let mut list = views.remove(deciding);
        for view in views {
            list.checks += view.checks;
            list.transitions = list.transitions.saturating_add(view.transitions);
            if list.reason == Reason::Ok {
                list.steps = list.steps.or(view.steps);
            }
            let certificates = list.certificate.into_iter().chain(view.certificate);
            list.certificate = certificates.min_by_key(|it| it.expires.unwrap_or(i64::MAX));
            for (path, (_, reason)) in list.paths.iter_mut().zip(view.paths) {
                if path.1.state() != State::Down && reason != Reason::Ok {
                    path.1 = reason;
                }
            }
        }
        list
    }

    pub fn detail_of_verdict(&self) -> Option<Detail> {
        self.detail.filter(|detail| detail.reason() == self.reason)
    }

    /// A backend that this host does not probe.
    pub(crate) fn unprobed(backend: &Backend) -> Self {
        Self {
            address: backend.address(),
            weight: backend.weight,
            reason: match backend.enabled {
                true => Reason::Unmonitored,
                false => Reason::Disabled,
            },
            check: 0,
            detail: None,
            failure: None,
            steps: None,
            certificate: None,
            selected: false,
            drained: false,
            mac: None,
            path: None,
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
            let mut view = match pool.monitors(index) {
                Ok(&[monitor]) => self.monitor_view(monitor, backend, now),
                Ok(monitors) => {
                    let views = self.monitor_views(monitors, backend, now);
                    BackendView::of_list(&pool.spec.pool.checks, views)
                }
                Err(_) => BackendView::unprobed(backend),
            };
            view.drained = pool.spec.drained.contains(&backend.address());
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

    /// What each of the pool's checks says of its backend at `index`. Empty if that is not probed.
    pub fn check_views(&self, name: &str, index: usize, now: Time) -> Vec<BackendView> {
        self.find_pool(name).map_or(Vec::new(), |pool| {
            let monitors = pool.monitors(index).unwrap_or_default();
            self.monitor_views(monitors, &pool.spec.pool.backends[index], now)
        })
    }

    fn monitor_views(&self, ids: &[MonitorId], backend: &Backend, now: Time) -> Vec<BackendView> {
        let view = |(check, &id)| BackendView {
            check,
            ..self.monitor_view(id, backend, now)
        };
        ids.iter().enumerate().map(view).collect()
    }

    /// What the monitor says of `backend`, apart from any selection.
    pub fn monitor_view(&self, id: MonitorId, backend: &Backend, now: Time) -> BackendView {
        let monitor = &self.monitors[id];
        let host = &self.hosts[monitor.host];
        let outcome = monitor.best(now).map(|session| session.outcome);
        let outcome = outcome.filter(|outcome| outcome.expiry().is_some());
        let findings = self.findings_of(monitor, now);
        let check = &self.definitions[monitor.definition].check;
        let tls = check.kind.data().zip(findings);
        let vteps = host.path.as_ref().map(Path::vteps).unwrap_or_default();
        let sessions = (monitor.sessions.iter()).filter(|_| monitor.sessions.len() > 1);
        let verdicts = sessions.map(|session| session.outcome.reason(now + EXPIRY_MARGIN));
        BackendView {
            address: backend.address(),
            weight: backend.weight,
            reason: self.verdict(monitor, now),
            check: 0,
            detail: outcome.and_then(|outcome| outcome.detail),
            failure: findings.and_then(|it| it.last.failure),
            steps: (findings.map(|it| it.last.steps)).filter(|&it| it != StepTimes::default()),
            certificate: tls.and_then(|(check, findings)| CertificateView::of(check, findings)),
            selected: false,
            drained: false,
            mac: host.mac,
            path: host.path.clone(),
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
