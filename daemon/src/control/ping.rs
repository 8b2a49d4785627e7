//! `evpulse probe`: a ping is a pool of one backend that the health table checks like any other, and that
//! no output, status or log is told of.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use evpulse_engine::{Check, Family, Policy, Reason, Time, Vni};
use tokio::sync::mpsc;

use super::Control;
use super::explain::Subject;
use crate::api::{Failure, ProbeLine, ProbeQuery, Verdict};
use crate::config::{Backend, Config, Labels, Pool, Protocol};

const MAX_PINGS: usize = 16;
const DEFAULT_COUNT: u64 = 3;
/// The prober merges results that come faster.
const INTERVALS_MS: std::ops::RangeInclusive<u64> = 500..=60_000;
/// How long a result may be overdue. It covers the spreading of a new source's route.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Ping {
    vni: Vni,
    /// Its `tenant` follows the running config.
    pool: Pool,
    check: Check,
    count: u64,
    /// The health table's count of checks at the last result.
    checks: u64,
    results: u64,
    overdue: Time,
    lines: mpsc::Sender<ProbeLine>,
}

#[derive(Default)]
pub struct Pings {
    running: Vec<Ping>,
    started: u32,
}

impl Pings {
    /// `config` with a pool for each ping after its own. A ping that no longer fits it ends.
    pub fn added_to(&mut self, config: &Arc<Config>) -> Arc<Config> {
        self.running.retain_mut(|ping| {
            let tenant = tenant_for(config, ping.vni, ping.pool.backends[0].address);
            let tenant = tenant.map(|place| ping.pool.tenant = place);
            tenant.map_err(|it| ping.fail(it.body.error)).is_ok()
        });
        let mut config = config.clone();
        for ping in &self.running {
            Arc::make_mut(&mut config).pools.push(ping.pool.clone());
        }
        config
    }

    pub fn own(&self, check: &Check) -> bool {
        self.running.iter().any(|ping| ping.check == *check)
    }
}

impl Ping {
    fn fail(&self, cause: String) {
        let _ = self.lines.try_send(ProbeLine::Failed { cause });
    }
}

/// The place of the tenant from which `backend` can be probed.
fn tenant_for(config: &Config, vni: Vni, backend: SocketAddr) -> Result<usize, Failure> {
    let remedy = "give --source-mac and --source-ip to probe without the daemon";
    let Some(place) = config.tenants.iter().position(|it| it.vni == vni) else {
        let message = format!("no tenant has VNI {vni}; {remedy}");
        return Err(Failure::new(StatusCode::NOT_FOUND, message));
    };
    let (tenant, ip) = (&config.tenants[place], backend.ip());
    let cause = match (tenant.source, Family::of(ip)) {
        (None, _) => format!("has no source on this host; {remedy}"),
        (Some(source), _) if source.has(ip) => format!("has {ip} for its source"),
        (Some(source), Family::V4) if source.ipv4.is_none() => "has no IPv4 source".to_owned(),
        (Some(source), Family::V6) if source.ipv6.is_none() => "has no IPv6 source".to_owned(),
        _ => return Ok(place),
    };
    Err(Failure::conflict(format!(
        "tenant {:?} {cause}",
        tenant.name
    )))
}

fn check_for(query: ProbeQuery, number: u32) -> Result<Check, Failure> {
    let interval = query.interval_ms.unwrap_or(1000);
    let timeout = query.timeout_ms.unwrap_or(interval.min(1000));
    if !INTERVALS_MS.contains(&interval) || !(1..=interval).contains(&timeout) {
        let message = "the interval is from 500 ms to 60 s, and the timeout at most the interval";
        return Err(Failure::new(StatusCode::BAD_REQUEST, message));
    }
    let usual = Check::tcp(Duration::from_millis(interval));
    Ok(Check {
        kind: query.kind.map_or(usual.kind, Into::into),
        timeout: Duration::from_millis(timeout),
        // Each result is then the verdict.
        rise: 1,
        fall: 1,
        // A check like no other gets a monitor of its own.
        max_age: usual.max_age + Duration::from_nanos(number.into()),
        ..usual
    })
}

impl Control {
    pub(super) fn start_ping(
        &mut self,
        query: ProbeQuery,
        now: Time,
    ) -> Result<mpsc::Receiver<ProbeLine>, Failure> {
        if self.pings.running.len() == MAX_PINGS {
            let message = format!("{MAX_PINGS} probes are running, which is the limit");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        self.pings.started = self.pings.started % 999_999 + 1;
        let check = check_for(query, self.pings.started)?;
        let pool = Pool {
            // No name in a config has a control character.
            name: format!("\n{}", self.pings.started),
            tenant: tenant_for(&self.config, query.vni, query.backend)?,
            protocol: Protocol::Tcp,
            backends: vec![Backend {
                address: query.backend,
                mac: None,
                weight: 1,
                enabled: true,
                labels: None,
            }],
            frontends: Vec::new(),
            when_empty: Policy::Reject,
            when_stale: Policy::Reject,
            check: Some(check),
            labels: Labels::new(),
        };
        let (lines, results) = mpsc::channel(64);
        self.pings.running.push(Ping {
            vni: query.vni,
            pool,
            check,
            count: query.count.map_or(DEFAULT_COUNT, |it| it.get().into()),
            checks: 0,
            results: 0,
            overdue: now + PATIENCE,
            lines,
        });
        self.configure(&[], now);
        Ok(results)
    }

    /// Passes on new results, and ends the pings that are over.
    pub(super) fn tend_pings(&mut self, now: Time) {
        let mut running = std::mem::take(&mut self.pings.running);
        let (before, mut places) = (running.len(), self.config.pools.len()..);
        running.retain_mut(|ping| places.next().is_some_and(|at| self.tend(ping, at, now)));
        self.pings.running = running;
        if self.pings.running.len() < before {
            self.configure(&[], now);
        }
    }

    /// Whether the ping goes on.
    fn tend(&self, ping: &mut Ping, place: usize, now: Time) -> bool {
        let Some(view) = (self.health_table.pool(place, now)).and_then(|mut it| it.backends.pop())
        else {
            return false;
        };
        let subject = Subject {
            tenant: &self.config.tenants[ping.pool.tenant],
            pool: &ping.pool,
            view: &view,
            now,
        };
        let reason = view.reason;
        if view.checks > ping.checks && reason.state() != evpulse_engine::State::Unknown {
            let rejected = self.rejection(&subject, ping.check);
            (ping.checks, ping.results) = (view.checks, ping.results + 1);
            ping.overdue = now + ping.check.interval + PATIENCE;
            let line = ProbeLine::Result {
                sequence: ping.results,
                reason,
                rtt_us: view.rtt_us,
                mac: view.mac,
                vteps: view.vteps.to_vec(),
                rejected: rejected.filter(|_| reason == Reason::Timeout),
            };
            return ping.lines.try_send(line).is_ok() && ping.results < ping.count;
        }
        let blocked = (self.sources.state(ping.vni)).is_some_and(|(_, cause)| cause.is_some());
        if blocked || reason == Reason::NoRoute || now > ping.overdue {
            let mut chain = self.checking(&subject).into_iter();
            let broken = chain.find(|link| link.verdict == Verdict::Broken);
            let cause = broken.map(|link| format!("{}: {}", link.name, link.detail));
            ping.fail(cause.unwrap_or_else(|| "no probe completes".to_owned()));
            return false;
        }
        !ping.lines.is_closed()
    }
}
