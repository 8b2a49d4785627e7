//! The status and the metrics' readings.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use evpulse_config::{HostSettings, Kind};
use evpulse_ebpf::{DropReason, Entries};
use evpulse_engine::health_table::PoolView;
use evpulse_engine::message::{self, HEARTBEAT_TIMEOUT, Instance, Reject, ReportBatch, Tally};
use evpulse_engine::node::{Node, RunningPool};
use evpulse_engine::{Fabric, Family, Pool, Tenant, Time, Vni};
use evpulse_netlink::View;
use evpulse_outputs::{Connections, Outputs};

use super::host_faults::HostFaults;
use super::rejections::Rejections;
use super::supply::Supply;
use super::{fleet, pools, vips};
use crate::failure::Failure;
use crate::metrics::{BackendCounts, Detail, Meter, Readings};
use crate::priority::YieldEvery;
use crate::schema::{
    FleetReport, Health, Lag, OutputStatus, PoolReport, Replies, Status, StatusQuery,
};

/// What the status says of this run, beyond what the node knows.
pub struct RunStatus {
    pub instance: Instance,
    pub host: Arc<HostSettings>,
    pub generation: u64,
    /// Why the config file is not the running one.
    pub reload_refusal: Option<String>,
    pub import_warnings: Vec<String>,
    /// The probe thread's last heartbeat, and its totals.
    progress: Time,
    tally: Tally,
    pub(super) rejections: Rejections,
    pub(super) host_faults: HostFaults,
}

impl RunStatus {
    pub fn new(instance: Instance, host: Arc<HostSettings>, now: Time) -> Self {
        Self {
            instance,
            host,
            generation: 0,
            reload_refusal: None,
            import_warnings: Vec::new(),
            progress: now,
            tally: Tally::default(),
            rejections: Rejections::default(),
            host_faults: HostFaults::default(),
        }
    }

    pub fn record(&mut self, batch: &ReportBatch, node: &Node, fabric: &View) {
        self.host_faults.record(batch, node, fabric);
        self.progress = batch.progress.unwrap_or(self.progress);
        self.tally = batch.tally;
        self.rejections.record(&batch.rejections);
    }
}

/// The daemon at one moment.
pub struct Reporter<'a> {
    pub node: &'a Node,
    pub fabric: &'a View,
    pub filter: Option<&'a Entries>,
    pub outputs: &'a Outputs,
    pub run: &'a RunStatus,
    pub handover_error: Option<String>,
    pub now: Time,
}

impl Reporter<'_> {
    pub fn health(&self) -> Health {
        let age = self.now.since(self.run.progress);
        Health {
            healthy: age <= HEARTBEAT_TIMEOUT,
            progress_age_ms: age.as_millis() as u64,
        }
    }

    /// The VNI by which the node knows the tenant that is to probe `ip`, given its L2VNI or L3VNI.
    /// Of several in one L3VNI, it is the one that has `ip` in its L2VNI, or else the first that can.
    pub fn probing_vni(&self, vni: Vni, ip: IpAddr) -> Vni {
        let unfitness = |tenant: &Tenant| {
            let source = tenant.source.and_then(|it| it.ip(Family::of(ip)));
            let is_elsewhere = self.fabric.neighbour(tenant.vni, ip).is_none();
            (source.is_none(), is_elsewhere, tenant.vni != vni)
        };
        let tenants = self.node.tenants().into_iter();
        let sharing = tenants.filter(|it| it.l3vni == Some(vni));
        sharing
            .min_by_key(|it| unfitness(it))
            .map_or(vni, |it| it.vni)
    }

    /// The pool of this name, or else all pools from `first` on. Fails if the pool or the tenant
    /// that is named does not exist.
    pub(super) fn pools(
        &self,
        (pool, tenant): (&Option<String>, &Option<String>),
        first: Option<&RunningPool>,
    ) -> Result<impl Iterator<Item = &RunningPool> + use<'_>, Failure> {
        Failure::unless_known(pool, tenant, |kind, name| match kind {
            Kind::Pool => self.node.pool(name).is_some(),
            Kind::Tenant => self.node.tenant(name).is_some(),
        })?;
        let order = |it: &RunningPool| (it.listing, it.pool.name.clone());
        let named = pool.as_ref().and_then(|name| self.node.pool(name));
        let named = named.filter(|it| first.is_none_or(|first| order(first) <= order(it)));
        let all = pool.is_none().then(|| self.node.pools(first));
        Ok(named.into_iter().chain(all.into_iter().flatten()))
    }

    pub(super) fn supply(&self, running: &RunningPool) -> Option<Supply> {
        Supply::of(self.node, &self.run.host, running, self.now)
    }

    /// Whether the load balancer has this frontend of a pool with `announce`.
    pub(super) fn is_in_force(&self, pool: &Pool, frontend: SocketAddr) -> bool {
        let in_force = self.outputs.in_force();
        in_force.is_some_and(|it| it.contains(&(pool.name.clone(), frontend)))
    }

    fn pool(
        &self,
        running: &RunningPool,
        (view, supply): (PoolView, Option<&Supply>),
        connections: Option<&Connections>,
    ) -> PoolReport {
        let shortages = supply.map(Supply::shortages).unwrap_or_default();
        let mut pool = pools::pool(running, (view, shortages), self.fabric, self.now);
        for backend in &mut pool.backends {
            backend.connections = connections.and_then(|it| it.of(&pool.name, backend.address));
        }
        pool
    }

    pub fn status(&self, query: &StatusQuery) -> Result<Status, Failure> {
        let mut status = self.overview();
        if let Some(tenant) = &query.tenant {
            status.tenants.retain(|it| it.name == *tenant);
            status.vips.retain(|it| it.tenant == *tenant);
        }
        if query.cursor.is_some() {
            status.vips.clear();
        }
        vips::add_frontends(self, &mut status.vips);
        if let Some(pool) = &query.pool {
            (status.vips).retain(|vip| vip.frontends.iter().any(|it| it.pool == *pool));
        }
        let connections = self.outputs.connections();
        let cursor = query
            .cursor
            .as_ref()
            .map(|it| self.resume(it))
            .transpose()?;
        let listed = self.pools((&query.pool, &query.tenant), cursor.map(|it| it.0))?;
        let filtered = query.state.is_some() || query.backend.is_some();
        let mut room = query.limit.map_or(usize::MAX, usize::from);
        let mut yield_every = YieldEvery::default();
        for running in listed.filter(|it| query.includes(&it.pool)) {
            let Some(view) = self.node.pool_view(running, self.now) else {
                continue;
            };
            let supply = self.supply(running);
            let mut pool = self.pool(running, (view, supply.as_ref()), connections.as_deref());
            yield_every.after(pool.backends.len());
            let skipped = cursor
                .filter(|it| std::ptr::eq(it.0, running))
                .map_or(0, |it| it.1);
            let all = std::mem::take(&mut pool.backends).into_iter().enumerate();
            let mut wanted = all.skip(skipped).filter(|(_, it)| {
                query.state.is_none_or(|state| state == it.state)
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

    /// The pool that a page starts with, and the index of its first backend there.
    fn resume(&self, cursor: &str) -> Result<(&RunningPool, usize), Failure> {
        let parts = cursor.split_once(':');
        let Some((Ok(index), name)) = parts.map(|(index, name)| (index.parse(), name)) else {
            return Err(Failure::malformed(
                "a cursor is the `next` of an earlier answer",
            ));
        };
        let gone = || Failure::conflict("the cursor's pool has gone; start from the first page");
        Ok((self.node.pool(name).ok_or_else(gone)?, index))
    }

    pub fn readings(&self, detail: Detail, meter: Meter) -> Readings {
        let (mut status, mut counts) = (self.overview(), Vec::new());
        // Asking for them has them counted, which a default scrape must not cost.
        let connections = (detail >= Detail::Pool)
            .then(|| self.outputs.connections())
            .flatten();
        let mut yield_every = YieldEvery::default();
        for running in self.node.pools(None) {
            let Some(mut view) = self.node.pool_view(running, self.now) else {
                continue;
            };
            yield_every.after(view.backends.len());
            let supply = self.supply(running);
            let of_backends = view.backends.iter().filter_map(|backend| {
                connections
                    .as_ref()?
                    .of(&running.pool.name, backend.address)
            });
            counts.push(BackendCounts::of(
                &view.backends,
                supply.as_ref().is_some_and(Supply::serves_backups),
                of_backends.reduce(|sum, count| sum + count),
            ));
            if detail != Detail::Backend {
                view.backends = Vec::new();
            }
            let pool = self.pool(running, (view, supply.as_ref()), connections.as_deref());
            status.pools.push(pool);
        }
        Readings {
            status,
            pools: counts,
            health: self.health(),
            monitors: self.node.monitor_count(),
            reload_refused: self.run.reload_refusal.is_some(),
            output_lags: self.outputs.conditions().map(|(_, it)| it.lag).collect(),
            tally: self.run.tally,
            meter,
            fleet: self.fleet(),
        }
    }

    pub fn fleet(&self) -> Option<FleetReport> {
        fleet::report(self.node, &self.run.host.name, self.now)
    }

    /// The status without its pools and frontends.
    fn overview(&self) -> Status {
        let (run, tally) = (self.run, &self.run.tally);
        let counters = self.filter.map(Entries::counters).unwrap_or_default();
        let dropped = DropReason::ALL.map(|it| (it.name().to_owned(), counters.dropped(it)));
        let mut rejected = std::collections::BTreeMap::from(dropped);
        for reject in Reject::ALL {
            *rejected.entry(reject.name().to_owned()).or_default() +=
                tally.rejected[reject as usize];
        }
        let host_faults = run.host_faults.list(self.node, self.fabric);
        let vips = vips::all(self);
        let mut warnings = self.warnings();
        warnings.extend(vips::warnings(&vips));
        warnings.extend(host_faults.iter().map(ToString::to_string));
        let outputs = self.outputs.conditions().map(|(name, condition)| {
            warnings.extend(condition.listed_warnings().map(ToString::to_string));
            OutputStatus {
                name: name.to_owned(),
                error: condition.error,
            }
        });
        Status {
            version: Status::VERSION,
            host: run.host.name.clone(),
            instance: format!("{:016x}", run.instance.0),
            generation: run.generation,
            host_drained: self.node.is_host_drained(),
            tenants: pools::tenants(self.node, self.fabric).collect(),
            vips,
            pools: Vec::new(),
            nics: self.node.dataplane().uplinks().nics(),
            probes: tally.probes,
            resends: tally.resends,
            stretch: run.host_faults.stretches(self.node),
            host_faults,
            lag: Lag {
                bounds_ms: message::Lag::BOUNDS_MS.to_vec(),
                counts: tally.lag.counts.to_vec(),
            },
            replies: Replies {
                xdp: tally.nic_replies,
                reset_in_xdp: Some(tally.resets_in_xdp),
                port: tally.port_replies,
            },
            rejected,
            timeouts: tally.timeouts,
            local_faults: tally.local_faults,
            outputs: outputs.collect(),
            warnings,
            next: None,
        }
    }

    fn warnings(&self) -> Vec<String> {
        let health = self.health();
        let stalled = (!health.healthy).then(|| {
            format!(
                "the probe loop has made no progress for {} s",
                health.progress_age_ms / 1000
            )
        });
        let own = [
            stalled,
            self.run.host_faults.overload(self.node, None),
            self.run.reload_refusal.clone(),
            self.handover_error.clone(),
            crate::logging::loss(),
        ];
        own.into_iter()
            .flatten()
            .chain(self.run.import_warnings.clone())
            .chain(self.node.dataplane().uplinks().warnings())
            .chain(self.node.fleet_warnings(self.now))
            .collect()
    }
}
