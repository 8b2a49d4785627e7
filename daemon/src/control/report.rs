//! Building the status.

use std::time::Duration;

use evpulse_engine::board::BackendView;
use evpulse_engine::message::{self, Reject};
use evpulse_engine::{Policy, Time, selection};

use super::Control;
use crate::clock;
use crate::config::Tenant;
use crate::status::{
    BackendStatus, Lag, OutputStatus, PathStatus, PoolReport, Replies, Serving, SourceState,
    Status, TenantStatus,
};

/// Heartbeats come each second.
const STALLED: Duration = Duration::from_secs(3);

impl Control {
    /// With every pool, or only the one named; `None` if there is no such pool.
    pub(super) fn status(&self, only: Option<&str>) -> Option<Status> {
        let now = clock::now();
        let pools = self.config.pools.iter().enumerate();
        let pools = pools.filter(|(_, pool)| only.is_none_or(|name| pool.name == name));
        let pools: Vec<_> = pools
            .filter_map(|(place, _)| self.pool(place, now))
            .collect();
        if only.is_some() && pools.is_empty() {
            return None;
        }

        let mut rejected = self.uplinks.dropped();
        for reject in Reject::ALL {
            *rejected.entry(reject.name().to_owned()).or_default() +=
                self.tally.rejected[reject as usize];
        }
        let mut warnings = self.warnings(now);
        let outputs = self.publisher.conditions().map(|(name, condition)| {
            warnings.extend(condition.warnings);
            OutputStatus {
                name: name.to_owned(),
                error: condition.error,
            }
        });
        Some(Status {
            version: Status::VERSION,
            host: self.config.name.clone(),
            instance: format!("{:016x}", self.instance.0),
            generation: self.generation,
            tenants: self.config.tenants.iter().map(|t| self.tenant(t)).collect(),
            pools,
            nics: self.uplinks.statuses(),
            probes: self.tally.probes,
            lag: Lag {
                bounds_ms: message::Lag::BOUNDS_MS.to_vec(),
                counts: self.tally.lag.counts.to_vec(),
            },
            replies: Replies {
                xdp: self.tally.nic_replies,
                port: self.tally.port_replies,
            },
            rejected,
            local_faults: self.tally.excused,
            outputs: outputs.collect(),
            warnings,
        })
    }

    fn warnings(&self, now: Time) -> Vec<String> {
        let silence = now.since(self.progress);
        let stalled = (silence > STALLED).then(|| {
            format!(
                "the probe loop has made no progress for {} s",
                silence.as_secs()
            )
        });
        let own = [
            stalled,
            self.reloader.refusal.clone(),
            self.handover_error.clone(),
        ];
        own.into_iter()
            .flatten()
            .chain(self.uplinks.warnings())
            .collect()
    }

    fn tenant(&self, tenant: &Tenant) -> TenantStatus {
        let (source, problem) = match self.sources.state(tenant.vni) {
            _ if tenant.source.is_none() => (SourceState::NotOwner, None),
            None => (SourceState::Idle, None),
            Some(state) => state,
        };
        TenantStatus {
            name: tenant.name.clone(),
            vni: tenant.vni,
            source,
            receive: self.uplinks.summary().receive,
            send: tenant.send,
            problem,
        }
    }

    fn pool(&self, place: usize, now: Time) -> Option<PoolReport> {
        let (pool, view) = (&self.config.pools[place], self.board.pool(place, now)?);
        let backends = view.backends.into_iter();
        Some(PoolReport {
            name: pool.name.clone(),
            tenant: self.config.tenants[pool.tenant].name.clone(),
            status: view.status,
            serving: match view.serving {
                selection::Serving::Healthy => Serving::Healthy,
                selection::Serving::Policy(Policy::Reject) => Serving::Reject,
                selection::Serving::Policy(Policy::All) => Serving::All,
                selection::Serving::Policy(Policy::Last) => Serving::Last,
            },
            backends: backends.map(|view| backend(view, now)).collect(),
        })
    }
}

fn backend(view: BackendView, now: Time) -> BackendStatus {
    let paths = view.paths.into_iter().map(|(vtep, reason)| PathStatus {
        vtep,
        state: reason.state(),
        reason,
    });
    BackendStatus {
        address: view.address,
        state: view.reason.state(),
        reason: view.reason,
        selected: view.selected,
        weight: view.weight,
        mac: view.mac,
        vteps: view.vteps,
        rtt_us: view.rtt_us.map(u64::from),
        age_ms: view.checked_at.map(|at| now.since(at).as_millis() as u64),
        checks: view.checks,
        transitions: view.transitions.into(),
        paths: paths.collect(),
    }
}
