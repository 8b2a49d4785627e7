//! Answering requests: the status, the metrics' readings, and the way to the rest.

use std::time::Duration;

use axum::http::StatusCode;
use evpulse_engine::health_table::{BackendView, PoolView};
use evpulse_engine::message::{self, Reject};
use evpulse_engine::{Policy, Time, selection};

use super::Control;
use crate::api::{Failure, Health, Request, StatusQuery, pools_named};
use crate::clock;
use crate::config::Tenant;
use crate::metrics::{Census, Detail, Readings};
use crate::priority::YieldEvery;
use crate::status::{
    BackendStatus, Lag, OutputStatus, PathStatus, PoolReport, Replies, Serving, SourceState,
    Status, TenantStatus,
};

/// Heartbeats come each second.
const STALLED: Duration = Duration::from_secs(3);

impl Control {
    pub(super) fn answer(&mut self, request: Request) {
        self.read_report_batches();
        self.settle();
        let now = clock::now();
        // A client that has gone needs no answer.
        match request {
            Request::Status(_, reply) if reply.is_closed() => {}
            Request::Subscribe(reply) if reply.is_closed() => {}
            Request::Status(query, reply) => drop(reply.send(self.status(&query, now))),
            Request::Subscribe(reply) => drop(reply.send(self.subscribe(now))),
            Request::Explain(selector, reply) => drop(reply.send(self.explain(&selector, now))),
            Request::Probe(query, reply) => drop(reply.send(self.start_ping(query, now))),
            Request::Metrics(detail, reply) => drop(reply.send(Ok(self.readings(detail, now)))),
            Request::Health(reply) => drop(reply.send(Ok(self.health(now)))),
            Request::Fleet(reply) => drop(reply.send(self.fleet_report(now))),
            Request::Order(order, reply) => self.order(order, reply),
            Request::Configure(given, reply) => {
                self.apply(given);
                let _ = reply.send(Ok(self.generation));
            }
            Request::Refusal(refusal) => self.refusal = refusal,
        }
    }

    fn health(&self, now: Time) -> Health {
        let silence = now.since(self.progress);
        Health {
            healthy: silence <= STALLED,
            progress_age_ms: silence.as_millis() as u64,
        }
    }

    pub(super) fn status(&self, query: &StatusQuery, now: Time) -> Result<Status, Failure> {
        let mut status = self.overview(now);
        let places = pools_named(&self.config, query.pool.as_deref(), query.tenant.as_deref())?;
        if let Some(tenant) = &query.tenant {
            status.tenants.retain(|it| it.name == *tenant);
        }
        let (first, skipped) = match &query.cursor {
            Some(cursor) => self.resume(cursor)?,
            None => (0, 0),
        };
        let filtered = query.state.is_some() || query.backend.is_some();
        let mut room = query.limit.map_or(usize::MAX, usize::from);
        let mut yield_every = YieldEvery::default();
        for place in places.into_iter().filter(|&place| place >= first) {
            let Some(mut pool) = self.pool(place, now) else {
                continue;
            };
            yield_every.after(pool.backends.len());
            let all = std::mem::take(&mut pool.backends).into_iter().enumerate();
            let mut wanted = all.filter(|(index, it)| {
                (place, *index) >= (first, skipped)
                    && query.state.is_none_or(|state| state == it.state)
                    && query.backend.is_none_or(|only| only.matches(it.address))
            });
            pool.backends = wanted.by_ref().take(room).map(|it| it.1).collect();
            room -= pool.backends.len();
            let next = wanted.next();
            status.next = next.map(|(index, _)| format!("{index}:{}", pool.name));
            if !pool.backends.is_empty() || !(filtered || status.next.is_some()) {
                status.pools.push(pool);
            }
            if status.next.is_some() {
                break;
            }
        }
        Ok(status)
    }

    /// The places of the pool and the backend that a page starts with.
    fn resume(&self, cursor: &str) -> Result<(usize, usize), Failure> {
        let parts = cursor.split_once(':');
        let Some((Ok(index), name)) = parts.map(|(index, name)| (index.parse(), name)) else {
            let message = "a cursor is the `next` of an earlier answer";
            return Err(Failure::new(StatusCode::BAD_REQUEST, message));
        };
        let place = self.config.pools.iter().position(|it| it.name == name);
        let gone = || Failure::conflict("the cursor's pool has gone; start from the first page");
        Ok((place.ok_or_else(gone)?, index))
    }

    fn readings(&mut self, detail: Detail, now: Time) -> Readings {
        let mut status = self.overview(now);
        let mut pools = Vec::new();
        let mut yield_every = YieldEvery::default();
        for place in 0..self.config.pools.len() {
            let Some(mut view) = self.pool_view(place, now) else {
                continue;
            };
            yield_every.after(view.backends.len());
            pools.push(Census::of(&view.backends));
            if detail != Detail::Backend {
                view.backends = Vec::new();
            }
            status.pools.push(self.pool_report(place, view, now));
        }
        let outputs = self.publisher.conditions();
        Readings {
            status,
            pools,
            health: self.health(now),
            monitors: self.health_table.monitor_count(),
            reload_refused: self.refusal.is_some(),
            output_lags: outputs.map(|(_, condition)| condition.lag).collect(),
            tally: self.tally,
            meter: self.meter.read(),
            fleet: self.fleet_report(now).ok(),
        }
    }

    /// The status without its pools.
    fn overview(&self, now: Time) -> Status {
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
        Status {
            version: Status::VERSION,
            host: self.config.name.clone(),
            instance: format!("{:016x}", self.instance.0),
            generation: self.generation,
            tenants: self.tenants().collect(),
            pools: Vec::new(),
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
            timeouts: self.tally.timeouts,
            local_faults: self.tally.excused,
            outputs: outputs.collect(),
            warnings,
            next: None,
        }
    }

    fn warnings(&self, now: Time) -> Vec<String> {
        let silence = now.since(self.progress);
        let stalled = (silence > STALLED).then(|| {
            format!(
                "the probe loop has made no progress for {} s",
                silence.as_secs()
            )
        });
        let own = [stalled, self.refusal.clone(), self.handover_error.clone()];
        own.into_iter()
            .flatten()
            .chain(self.importer.refusals())
            .chain(self.uplinks.warnings())
            .chain(self.fleet_warnings(now))
            .collect()
    }

    pub(super) fn tenants(&self) -> impl Iterator<Item = TenantStatus> {
        let tenants = self.given.config.tenants.iter();
        tenants.map(|tenant| self.tenant(tenant))
    }

    fn tenant(&self, tenant: &Tenant) -> TenantStatus {
        let (source, problem) = match (self.withheld(tenant), self.sources.state(tenant.vni)) {
            _ if tenant.source.is_none() => (SourceState::NotOwner, None),
            (Some((state, cause)), _) => (state, Some(cause)),
            (None, None) => (SourceState::Idle, None),
            (None, Some(state)) => state,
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

    pub(super) fn pool(&self, place: usize, now: Time) -> Option<PoolReport> {
        Some(self.pool_report(place, self.pool_view(place, now)?, now))
    }

    fn pool_report(&self, place: usize, view: PoolView, now: Time) -> PoolReport {
        let (pool, backends) = (&self.config.pools[place], view.backends.into_iter());
        let backends = backends.enumerate().map(|(index, view)| BackendStatus {
            fleet: self.fleet_backend(place, index),
            ..backend_status(view, now)
        });
        PoolReport {
            name: pool.name.clone(),
            tenant: self.config.tenants[pool.tenant].name.clone(),
            status: view.status,
            serving: serving(view.serving),
            backends: backends.collect(),
        }
    }
}

pub(super) fn serving(serving: selection::Serving) -> Serving {
    match serving {
        selection::Serving::Healthy => Serving::Healthy,
        selection::Serving::Policy(Policy::Reject) => Serving::Reject,
        selection::Serving::Policy(Policy::All) => Serving::All,
        selection::Serving::Policy(Policy::Last) => Serving::Last,
    }
}

pub(super) fn backend_status(view: BackendView, now: Time) -> BackendStatus {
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
        drained: view.drained,
        weight: view.weight,
        mac: view.mac,
        vteps: view.vteps,
        rtt_us: view.rtt_us.map(u64::from),
        age_ms: view.checked_at.map(|at| now.since(at).as_millis() as u64),
        checks: view.checks,
        transitions: view.transitions.into(),
        paths: paths.collect(),
        fleet: None,
    }
}
