//! Tenants, pools and backends, as the status and the events show them.

use evpulse_engine::health_table::{BackendView, CertificateView, PoolView};
use evpulse_engine::node::{Node, RunningPool};
use evpulse_engine::{Pool, Reason, State, Time};
use evpulse_netlink::View;

use super::{detail, fleet, route};
use crate::schema::{
    BackendStatus, Certificate, CheckNumber, PathStatus, PoolReport, Shortage, TenantStatus, Trust,
};

pub fn tenants(node: &Node, fabric: &View) -> impl Iterator<Item = TenantStatus> {
    let receive = node.dataplane().uplinks().receive();
    node.tenants().into_iter().map(move |tenant| {
        let (source, problem) = node.source_state(tenant);
        let routing = route::routing(tenant, fabric);
        TenantStatus {
            name: tenant.name.to_string(),
            vni: tenant.vni,
            l3vni: tenant.l3vni,
            vrf: routing.and_then(|it| Some(it.vrf.as_ref()?.name.clone())),
            table: routing.map(|it| it.table),
            router_mac: routing.map(|it| it.l3vni.router_mac),
            snat: tenant.snat.clone(),
            source,
            receive,
            send: tenant.send,
            problem,
        }
    })
}

pub fn pool(
    running: &RunningPool,
    (view, shortages): (PoolView, Vec<Shortage>),
    fabric: &View,
    now: Time,
) -> PoolReport {
    let backends = view.backends.into_iter().enumerate();
    PoolReport {
        name: running.pool.name.to_string(),
        tenant: running.pool.tenant.to_string(),
        frontends: running.pool.frontends.clone(),
        protocol: (!running.pool.frontends.is_empty()).then_some(running.pool.protocol),
        status: view.status,
        serving: view.serving.into(),
        shortages,
        backends: backends
            .map(|(index, view)| backend(running, index, view, fabric, now))
            .collect(),
    }
}

/// Which check of a list has taken the backend down.
pub fn failed_check(pool: &Pool, view: &BackendView) -> Option<CheckNumber> {
    let has_failed = view.reason.state() == State::Down && view.reason != Reason::NoRoute;
    let check = pool.checks.get(view.check)?;
    (has_failed && pool.checks.len() > 1).then(|| CheckNumber::of(view.check, check))
}

pub fn certificate(view: CertificateView) -> Certificate {
    Certificate {
        trust: match view.is_verified {
            true => Trust::Verified,
            false => Trust::Unverified,
        },
        expires: view.expires.and_then(detail::timestamp),
    }
}

pub fn backend(
    running: &RunningPool,
    index: usize,
    view: BackendView,
    fabric: &View,
    now: Time,
) -> BackendStatus {
    let detail = detail::of_verdict(&view, running.pool.checks.get(view.check));
    let failed_check = failed_check(&running.pool, &view);
    let route = route::status(&view, fabric).map(Box::new);
    let paths = view.paths.into_iter().map(|(vtep, reason)| PathStatus {
        vtep,
        state: reason.state(),
        reason,
    });
    BackendStatus {
        address: view.address,
        state: view.reason.state(),
        reason: view.reason,
        detail,
        failed_check,
        selected: view.selected,
        drained: view.drained,
        backup: running.pool.backends[index].backup,
        weight: view.weight,
        connections: None,
        mac: view.mac,
        route,
        vteps: view.vteps,
        rtt_us: view.rtt_us.map(u64::from),
        steps_us: view.steps.map(Into::into),
        certificate: view.certificate.map(certificate),
        loss: view.loss,
        age_ms: view.checked_at.map(|at| now.since(at).as_millis() as u64),
        checks: view.checks,
        transitions: view.transitions.into(),
        paths: paths.collect(),
        fleet: running.verdict.as_ref().map(|it| fleet::backend(it, index)),
    }
}
