//! The routes of drains, and of the connections that they wait for.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use evpulse_config::Kind;
use evpulse_engine::drains::{DrainHolder, DrainScope};
use tokio::time::{Instant, sleep, timeout};

use super::handlers::{Answer, NoQuery, Query};
use crate::clock;
use crate::failure::{Cause, Failure};
use crate::message::{
    Daemon, DrainEffect, DrainRequest, DrainedBackends, Edit, Job, OUTPUT_TIMEOUT, Request,
};
use crate::schema::{Action, Change, ConnectionReport, HostOutcome, Outcome, Selector};

/// How often control is asked whether a change has come back from etcd.
const ETCD_ECHO_POLL: Duration = Duration::from_millis(20);
/// After this, the answer has the last count rather than a new one.
const COUNT_TIMEOUT: Duration = Duration::from_secs(4);

pub async fn drain<const ON: bool>(
    daemon: State<Daemon>,
    query: Query<Selector>,
) -> Answer<Outcome> {
    let selector = query?.0;
    let edit = Edit::Drain(selector.clone(), ON);
    let outcome = match daemon.submit(|reply| Job::Edit(edit, reply)).await {
        Err(unlisted) if unlisted.cause == Cause::NotFound => {
            return Err(in_fleets_pools(&daemon, selector, ON, unlisted).await);
        }
        outcome => outcome?,
    };
    complete(&daemon, outcome, DrainScope::Host, ON).await
}

/// Adds to the refusal of a backend that this host lacks what the fleet has of it.
async fn in_fleets_pools(
    daemon: &Daemon,
    selector: Selector,
    is_drain: bool,
    unlisted: Failure,
) -> Failure {
    let find = |it| DrainRequest::FindInFleet(selector, is_drain, it).into();
    let Ok(found) = daemon.ask(find).await else {
        return unlisted;
    };
    let mut message = format!("{unlisted} on this host");
    if is_drain {
        message += ", but the fleet has it; drain it with --fleet";
        return Failure::new(Cause::NotFound, message);
    }
    let changes = found.iter().flat_map(|(pool, backends)| {
        backends.iter().map(|&backend| Change {
            backend: Some(backend),
            ..Change::new(Kind::Pool, pool, Action::Unchanged)
        })
    });
    let outcome = Outcome::new(0, changes.collect());
    if let Ok(outcome) = complete(daemon, outcome, DrainScope::Host, false).await {
        (outcome.warnings.iter()).for_each(|it| message += &format!("; {it}"));
    }
    Failure::new(Cause::NotFound, message)
}

pub async fn drain_in_fleet<const ON: bool>(
    daemon: State<Daemon>,
    query: Query<Selector>,
) -> Answer<Outcome> {
    let selector = query?.0;
    let find = |it| DrainRequest::FindInFleet(selector, ON, it).into();
    let request = evpulse_fleet::Request::Drain(daemon.ask(find).await?, ON);
    let outcome = daemon.ask(|it| Request::ChangeFleet(request, it)).await?;
    complete(&daemon, outcome, DrainScope::Fleet, ON).await
}

/// Waits a short while for a stored change to be in force, and adds what follows from it.
async fn complete(
    daemon: &Daemon,
    mut outcome: Outcome,
    scope: DrainScope,
    is_drain: bool,
) -> Answer<Outcome> {
    let changes = outcome.changes.iter();
    let drained = Arc::new(DrainedBackends {
        backends: (changes.filter_map(|it| Some((it.name.as_str().into(), it.backend?)))).collect(),
        scope,
        is_drain,
    });
    let deadline = Instant::now() + OUTPUT_TIMEOUT;
    let effect: DrainEffect = loop {
        let ask = |it| DrainRequest::Effect(drained.clone(), it).into();
        let effect = daemon.ask_after_edit(ask).await?;
        if effect.is_complete || Instant::now() >= deadline {
            break effect;
        }
        sleep(ETCD_ECHO_POLL).await;
    };
    if outcome
        .changes
        .iter()
        .any(|it| it.action == Action::Drained)
    {
        effect
            .vacancies
            .iter()
            .for_each(|it| tracing::warn!("{it}"));
    }
    outcome.warnings = effect.vacancies;
    let changes = outcome.changes.iter_mut().zip(&drained.backends);
    for ((change, (pool, backend)), holders) in changes.zip(effect.holders) {
        for holder in holders {
            let remedy = holder.remedy(*backend);
            let warning = format!("{holder} holds a drain of {backend} in pool {pool}; {remedy}");
            outcome.warnings.push(warning);
            match holder {
                DrainHolder::Fleet => change.held_by_fleet = true,
                DrainHolder::Host(host) => change.held_by.push(host),
            }
        }
    }
    outcome.warnings.extend(effect.warnings);
    outcome.reach = effect.reach;
    let pending = effect.receipt.pending(OUTPUT_TIMEOUT).await;
    outcome.pending = pending.into_iter().map(str::to_owned).collect();
    Ok(Json(outcome))
}

pub async fn drain_host<const ON: bool>(daemon: State<Daemon>, _: NoQuery) -> Answer<HostOutcome> {
    daemon.submit(|it| Job::DrainHost(ON, it)).await.map(Json)
}

pub async fn connections(
    daemon: State<Daemon>,
    query: Query<Selector>,
) -> Answer<ConnectionReport> {
    let (selector, asked_at) = (query?.0, clock::now());
    let ask = |it| DrainRequest::Connections(selector, it).into();
    let waiting = daemon.ask(ask).await?;
    let pending = waiting.receipt.pending(OUTPUT_TIMEOUT).await;
    let mut report = ConnectionReport {
        age_ms: None,
        pending: pending.into_iter().map(str::to_owned).collect(),
        problems: Vec::new(),
        fleet_problem: waiting.fleet_problem,
        backends: waiting.backends,
    };
    let Some(counter) = waiting.counter else {
        let problem = "this host has neither the nftables nor the HAProxy output";
        report.problems.push(problem.to_owned());
        return Ok(Json(report));
    };
    let (count, age_ms) = match timeout(COUNT_TIMEOUT, counter.after_change()).await {
        Ok(count) => (count, 0),
        Err(_) => {
            let Some(last) = counter.last() else {
                return Ok(Json(report));
            };
            let age = asked_at.since(last.counted_at);
            (last, age.as_millis() as u64 + 1)
        }
    };
    report.age_ms = Some(age_ms);
    let failures = count.failures();
    (report.problems).extend(failures.map(|(output, text)| format!("{output}: {text}")));
    for it in &mut report.backends {
        it.connections = count.of(&it.pool, it.backend);
    }
    Ok(Json(report))
}
