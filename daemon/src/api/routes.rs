//! The API's routes. The router and docs/openapi.json are both made from this one list.

use std::sync::Arc;

use axum::extract::{self, DefaultBodyLimit};
use axum::http::{Method, Uri};
use axum::middleware::{self, Next};
use axum::response::IntoResponse;
use axum::{Extension, Router};
use evpulse_config::{Kind, Secrets};
use schemars::JsonSchema;
use tokio::sync::Semaphore;

use super::answers::Answers;
use super::bulk::Queue;
use super::connections::HEALTH_PATH;
use super::drains;
use super::failure::MAX_BODY_BYTES;
use super::handlers::{self, BodyName, Expected, MAX_READERS, NDJSON, Parser, Scrape, Uploads};
use super::route::Route;
use crate::failure::Cause::{
    self, Conflict, InvalidConfig, NotFound, ReadOnly, Storage, TooLarge, TooManyClients,
};
use crate::failure::Failure;
use crate::message::Daemon;
use crate::schema::{
    ConnectionReport, Event, Explanations, FleetReport, Health, HostOutcome, Object, ProbeLine,
    ProbeQuery, Selector, Spec, Status, StatusQuery,
};

pub(super) fn all() -> Vec<Route> {
    let tenants = objects(Kind::Tenant, "Tenant");
    let pools = objects(Kind::Pool, "Pool");
    let groups = [reports(), tenants, pools, changes(), fleet()];
    groups.into_iter().flatten().collect()
}

fn reports() -> Vec<Route> {
    vec![
        Route::new(Method::GET, HEALTH_PATH, handlers::health)
            .named("health", "Whether the probe loop is making progress")
            .answers::<Health>("It is"),
        Route::new(Method::GET, "/metrics", handlers::scrape)
            .named("metrics", "The metrics")
            .query::<Scrape>()
            .answers_in::<String>(
                &["application/openmetrics-text", "text/plain"],
                "In the format that Accept asks for",
            ),
        Route::new(Method::GET, "/v1/status", handlers::status)
            .named("status", "This host's view")
            .query::<StatusQuery>()
            .answers::<Status>("The status, or a page of it")
            .fails([NotFound, Conflict]),
        Route::new(Method::GET, "/v1/events", handlers::events)
            .named("events", "A snapshot, then changes and heartbeats")
            .answers_in::<Event>(&[NDJSON], "One event a line")
            .fails([TooManyClients]),
        Route::new(Method::GET, "/v1/explain", handlers::explain)
            .named(
                "explain",
                "Why a backend is in service or out, or a frontend cannot be reached",
            )
            .query::<Selector>()
            .answers::<Explanations>("A chain for each pool that lists it")
            .fails([NotFound]),
        Route::new(Method::GET, "/v1/connections", drains::connections)
            .named("connections", "Count a backend's open connections")
            .query::<Selector>()
            .answers::<ConnectionReport>("A figure for each pool that lists it")
            .fails([NotFound]),
        Route::new(Method::POST, "/v1/probe", handlers::probe)
            .named("probe", "Run a check of one address from a tenant's source")
            .query::<ProbeQuery>()
            .answers_in::<ProbeLine>(&[NDJSON], "One result a line")
            .fails([NotFound, Conflict, TooManyClients]),
    ]
}

/// `title` is the kind as it stands in the names of operations.
fn objects(kind: Kind, title: &str) -> Vec<Route> {
    let (all, one) = (format!("/v1/{kind}s"), format!("/v1/{kind}s/{{name}}"));
    let routes = [
        Route::new(Method::GET, &all, handlers::list)
            .named(
                format!("list{title}s"),
                format!("The {kind}s, without their specs"),
            )
            .answers::<Vec<Object>>("In the order of the status"),
        Route::new(Method::GET, &one, handlers::show)
            .named(format!("get{title}"), format!("A {kind}"))
            .answers::<Object>("With every default filled in; the read-only listener hides secrets")
            .fails([NotFound]),
        Route::new(Method::PUT, &one, handlers::put)
            .named(format!("put{title}"), format!("Add or replace a {kind}"))
            .query::<Expected>()
            .body::<Spec>()
            .fails([Conflict, Storage]),
        Route::new(Method::DELETE, &one, handlers::delete)
            .named(format!("delete{title}"), format!("Remove a {kind}"))
            .query::<Expected>()
            .fails([NotFound, Conflict, Storage]),
    ];
    routes.map(|route| route.with(kind)).into()
}

// The config reader takes these two bodies, so that errors have lines and columns.
#[derive(JsonSchema)]
#[schemars(inline)]
#[expect(dead_code, reason = "only its schema is used")]
struct AppliedObjects {
    tenant: Option<Vec<Spec>>,
    pool: Option<Vec<Spec>>,
}

#[derive(JsonSchema)]
#[schemars(inline)]
#[expect(dead_code, reason = "only its schema is used")]
struct FleetPools {
    pool: Vec<Spec>,
}

fn changes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/v1/apply", handlers::apply)
            .named("apply", "Put several objects, all or none")
            .query::<BodyName>()
            .body::<AppliedObjects>()
            .fails([Storage]),
        Route::new(Method::POST, "/v1/drain", drains::drain::<true>)
            .named("drain", "Take a backend out of the selection")
            .query::<Selector>()
            .fails([NotFound, Conflict, Storage]),
        Route::new(Method::POST, "/v1/undrain", drains::drain::<false>)
            .named("undrain", "Let a backend be selected again")
            .query::<Selector>()
            .fails([NotFound, Conflict, Storage]),
        Route::new(Method::POST, "/v1/host/drain", drains::drain_host::<true>)
            .named("drainHost", "Hand this host's announced frontends over")
            .answers::<HostOutcome>("It is stored, and the hand-over begins")
            .fails([Storage]),
        Route::new(
            Method::POST,
            "/v1/host/undrain",
            drains::drain_host::<false>,
        )
        .named("undrainHost", "Let this host announce frontends again")
        .answers::<HostOutcome>("It is stored")
        .fails([Storage]),
        Route::new(Method::POST, "/v1/reload", handlers::reload)
            .named("reload", "Read the config file again")
            .fails([Conflict, InvalidConfig]),
    ]
}

fn fleet() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/v1/fleet", handlers::fleet)
            .named("fleet", "The fleet's hosts, their load, and the writers")
            .answers::<FleetReport>("The fleet as this host sees it")
            .fails([Conflict]),
        Route::new(Method::POST, "/v1/fleet/apply", handlers::apply_to_fleet)
            .named(
                "applyToFleet",
                "Put up to 100 pools in the fleet, all or none. Generations are etcd's revisions",
            )
            .query::<BodyName>()
            .body::<FleetPools>()
            .fails([Conflict]),
        Route::new(
            Method::POST,
            "/v1/fleet/drain",
            drains::drain_in_fleet::<true>,
        )
        .named(
            "drainInFleet",
            "Take a backend out of the selection on every host",
        )
        .query::<Selector>()
        .fails([NotFound, Conflict, TooLarge]),
        Route::new(
            Method::POST,
            "/v1/fleet/undrain",
            drains::drain_in_fleet::<false>,
        )
        .named("undrainInFleet", "End a drain that holds on every host")
        .query::<Selector>()
        .fails([NotFound, Conflict]),
        Route::new(
            Method::DELETE,
            "/v1/fleet/pools/{name}",
            handlers::delete_from_fleet,
        )
        .named("deleteFleetPool", "Remove a pool from the fleet")
        .query::<Expected>()
        .fails([NotFound, Conflict]),
    ]
}

/// For the Unix socket, whose clients may read and write everything.
pub(super) fn trusted(daemon: Daemon, queue: Queue) -> Router {
    router(daemon, queue, Secrets::Shown)
}

fn router(daemon: Daemon, queue: Queue, secrets: Secrets) -> Router {
    let add = |router: Router<Daemon>, route: Route| router.route(&route.path, route.handler);
    (all().into_iter().fold(Router::new(), add))
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}", uri.path());
            Failure::new(NotFound, message)
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            Failure::new(Cause::WrongMethod, message)
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(Extension(queue))
        .layer(Extension(secrets))
        .layer(Extension(Answers::default()))
        .layer(Extension(Uploads::default()))
        .layer(Extension(Parser::default()))
        .layer(Extension(Arc::new(Semaphore::new(MAX_READERS))))
        .with_state(daemon)
}

/// The same routes for the network, where nobody is known.
pub(super) fn read_only(daemon: Daemon, queue: Queue) -> Router {
    router(daemon, queue, Secrets::Hidden).layer(middleware::from_fn(
        async |request: extract::Request, next: Next| match *request.method() {
            Method::GET | Method::HEAD => next.run(request).await,
            _ => {
                let message = "this listener is read-only; use the daemon's Unix socket";
                Failure::new(ReadOnly, message).into_response()
            }
        },
    ))
}
