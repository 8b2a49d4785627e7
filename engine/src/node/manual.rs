//! `evpulse probe`: monitors that belong to no pool, and whose every result goes to whoever asked.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::desired::DesiredState;
use super::sources::CheckRate;
use crate::dataplane::Dataplane;
use crate::health_table::{BackendView, HealthTable, MonitorId};
use crate::{
    Check, CheckKind, Fabric, Family, Reason, SourceState, State, Tenant, TenantName, Time, Vni,
};

const MAX_PROBES: usize = 16;
const DEFAULT_COUNT: u64 = 3;
/// The prober merges results that come faster.
const INTERVALS_MS: std::ops::RangeInclusive<u64> = 500..=60_000;
/// How long a result may be overdue. It covers the propagation of a new source's route.
const RESULT_TIMEOUT: Duration = Duration::from_secs(20);
const NO_DAEMON: &str = "give --source-mac and --source-ip to probe without the daemon";

/// Chosen by whoever starts the probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProbeId(pub u64);

#[derive(Clone, Debug)]
pub struct ProbeRequest {
    pub vni: Vni,
    pub backend: SocketAddr,
    pub kind: CheckKind,
    pub count: Option<u64>,
    pub interval_ms: Option<u64>,
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProbeRefusal {
    #[error("{MAX_PROBES} probes are running, which is the limit")]
    TooMany,
    #[error("the interval is from 500 ms to 60 s, and the timeout at most the interval")]
    Timing,
    #[error("no tenant has VNI {0}; {NO_DAEMON}")]
    NoTenant(Vni),
    #[error("tenant {0:?} {1}")]
    NoSource(TenantName, String),
}

/// A probe's last event is [`Self::Finished`], [`Self::Refused`] or [`Self::NoResult`].
#[derive(Clone, Debug)]
pub enum ProbeEvent {
    Started,
    /// Results are numbered from 1.
    Result(u64, Box<ProbeReading>),
    Finished,
    /// It cannot start, or its tenant has changed so that it cannot go on.
    Refused(ProbeRefusal),
    NoResult(Box<ProbeReading>),
}

/// All that it takes to explain a probe's result, or its lack of one.
#[derive(Clone, Debug)]
pub struct ProbeReading {
    pub tenant: Arc<Tenant>,
    pub check: Check,
    pub view: BackendView,
    /// As [`super::Node::source_state`] gave it then. The source may go when the probe ends.
    pub source: (SourceState, Option<String>),
}

struct ManualProbe {
    tenant: Arc<Tenant>,
    backend: SocketAddr,
    check: Check,
    monitor: MonitorId,
    count: u64,
    /// The monitor's count of checks at the last result.
    checks: u64,
    results: u64,
    overdue_at: Time,
}

#[derive(Default)]
pub(super) struct ManualProbes {
    running: BTreeMap<ProbeId, ManualProbe>,
    pub events: VecDeque<(ProbeId, ProbeEvent)>,
    /// The tenants whose probes have started or ended since they were last taken.
    pub changed_tenants: Vec<TenantName>,
}

fn check_for(request: &ProbeRequest) -> Result<Check, ProbeRefusal> {
    let interval = request.interval_ms.unwrap_or(1000);
    let patience = request.kind.data().map_or(1000, |_| 2000);
    let timeout = request.timeout_ms.unwrap_or(interval.min(patience));
    if !INTERVALS_MS.contains(&interval) || !(1..=interval).contains(&timeout) {
        return Err(ProbeRefusal::Timing);
    }
    let usual = Check::tcp(Duration::from_millis(interval));
    Ok(Check {
        kind: request.kind.clone(),
        timeout: Duration::from_millis(timeout),
        // Each result is then the verdict.
        rise: 1,
        fall: 1,
        ..usual
    })
}

/// The tenant from which `backend` can be probed.
fn tenant_for(
    desired: &DesiredState,
    vni: Vni,
    backend: SocketAddr,
) -> Result<&Arc<Tenant>, ProbeRefusal> {
    let tenant = desired
        .tenant_with_vni(vni)
        .ok_or(ProbeRefusal::NoTenant(vni))?;
    let (ip, family) = (backend.ip(), Family::of(backend.ip()));
    let cause = match tenant.source {
        None => format!("has no source on this host; {NO_DAEMON}"),
        Some(source) if source.has(ip) => format!("has {ip} for its source"),
        Some(source) if source.ip(family).is_none() => format!("has no {family} source"),
        Some(_) => return Ok(tenant),
    };
    Err(ProbeRefusal::NoSource(tenant.name.clone(), cause))
}

impl ManualProbes {
    /// `is_withheld` tells of a tenant whether the fleet keeps this host from using its source.
    pub fn start(
        &mut self,
        (id, request): (ProbeId, ProbeRequest),
        desired: &DesiredState,
        is_withheld: impl Fn(Vni) -> bool,
        (table, fabric): (&mut HealthTable, &impl Fabric),
        now: Time,
    ) {
        let (vni, backend) = (request.vni, request.backend);
        let allowed = || {
            if self.running.len() == MAX_PROBES {
                return Err(ProbeRefusal::TooMany);
            }
            let (check, tenant) = (check_for(&request)?, tenant_for(desired, vni, backend)?);
            if is_withheld(vni) {
                let cause = format!("has no source on this host; {NO_DAEMON}");
                return Err(ProbeRefusal::NoSource(tenant.name.clone(), cause));
            }
            Ok((check, tenant.clone()))
        };
        let (check, tenant) = match allowed() {
            Ok(allowed) => allowed,
            Err(refusal) => return self.events.push_back((id, ProbeEvent::Refused(refusal))),
        };
        self.changed_tenants.push(tenant.name.clone());
        let probe = ManualProbe {
            monitor: table.add_monitor((vni, backend), check.clone(), tenant.send, fabric, now),
            count: request.count.unwrap_or(DEFAULT_COUNT),
            checks: 0,
            results: 0,
            overdue_at: now + check.timeout + RESULT_TIMEOUT,
            tenant,
            backend,
            check,
        };
        self.running.insert(id, probe);
        self.events.push_back((id, ProbeEvent::Started));
    }

    pub fn stop(&mut self, id: ProbeId, table: &mut HealthTable, now: Time) {
        if let Some(probe) = self.running.remove(&id) {
            table.remove_monitor(probe.monitor, now);
            self.changed_tenants.push(probe.tenant.name.clone());
        }
    }

    /// Moves each probe to its tenant's new definition, or ends it if it no longer fits.
    pub fn follow_tenants(
        &mut self,
        desired: &DesiredState,
        (table, fabric): (&mut HealthTable, &impl Fabric),
        now: Time,
    ) {
        let mut refused = Vec::new();
        for (&id, probe) in &mut self.running {
            match tenant_for(desired, probe.tenant.vni, probe.backend) {
                Ok(tenant) => {
                    if tenant.send != probe.tenant.send {
                        let target = (tenant.vni, probe.backend);
                        let new = table.add_monitor(
                            target,
                            probe.check.clone(),
                            tenant.send,
                            fabric,
                            now,
                        );
                        table.remove_monitor(std::mem::replace(&mut probe.monitor, new), now);
                        probe.checks = 0;
                    }
                    probe.tenant = tenant.clone();
                }
                Err(refusal) => refused.push((id, ProbeEvent::Refused(refusal))),
            }
        }
        self.end(refused, table, now);
    }

    /// Passes on new results, and ends the probes that are over.
    pub fn settle(&mut self, table: &mut HealthTable, dataplane: &Dataplane, now: Time) {
        let mut ended = Vec::new();
        for (&id, probe) in &mut self.running {
            let view = table.monitor_view(probe.monitor, &probe.backend.into(), now);
            let (checks, reason) = (view.checks, view.reason);
            let source = dataplane.source(probe.tenant.vni);
            let source = source.unwrap_or((SourceState::Waiting, None));
            let blocked = source.1.is_some();
            let reading = Box::new(ProbeReading {
                tenant: probe.tenant.clone(),
                check: probe.check.clone(),
                view,
                source,
            });
            if checks > probe.checks && reason.state() != State::Unknown {
                (probe.checks, probe.results) = (checks, probe.results + 1);
                probe.overdue_at =
                    now + probe.check.interval + probe.check.timeout + RESULT_TIMEOUT;
                (self.events).push_back((id, ProbeEvent::Result(probe.results, reading)));
                ended.extend((probe.results >= probe.count).then_some((id, ProbeEvent::Finished)));
            } else if blocked || reason == Reason::NoRoute || now >= probe.overdue_at {
                ended.push((id, ProbeEvent::NoResult(reading)));
            }
        }
        self.end(ended, table, now);
    }

    fn end(&mut self, last_events: Vec<(ProbeId, ProbeEvent)>, table: &mut HealthTable, now: Time) {
        for (id, event) in last_events {
            self.stop(id, table, now);
            self.events.push_back((id, event));
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.running.values().map(|probe| probe.overdue_at).min()
    }

    /// The probes a second that they send in a tenant, at most.
    pub fn probe_rate(&self, tenant: &str) -> CheckRate {
        let running = self.running.values();
        let running = running.filter(|it| *it.tenant.name == *tenant);
        running.map(|it| CheckRate::of(&it.check, 2)).sum()
    }
}
