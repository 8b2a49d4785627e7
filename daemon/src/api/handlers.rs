//! What each route does: it reads the request, asks control or the editor, and writes the answer.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{self, FromRequest, FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use evpulse_config::{Document, Kind, read_fleet_pools};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::bulk::{Queue, rows};
use super::connections::LIMITS;
use super::events::{Reader, lines};
use crate::failure::{Cause, Failure};
use crate::message::{Daemon, Edit, Job, Named, Request};
use crate::metrics::{self, Detail, Format};
use crate::schema::{
    Explanations, FleetReport, Object, Outcome, ProbeQuery, Selector, StatusQuery, any_case,
};

/// Of events, on each listener. One that stalls holds on to a whole snapshot.
pub const MAX_READERS: usize = 8;
pub const NDJSON: &str = "application/x-ndjson";

// Handlers unwrap these themselves, so that every refusal is in JSON.
type Query<T> = Result<extract::Query<T>, QueryRejection>;
type Name = Result<extract::Path<String>, PathRejection>;
type Answer<T> = Result<Json<T>, Failure>;

pub struct Upload(Vec<u8>);

impl FromRequest<Daemon> for Upload {
    type Rejection = Failure;

    async fn from_request(request: extract::Request, _: &Daemon) -> Result<Self, Failure> {
        let body = tokio::time::timeout(LIMITS.stall, Bytes::from_request(request, &())).await;
        let late = format!("the body did not come within {:?}", LIMITS.stall);
        let body = body.map_err(|_| Failure::malformed(late))?;
        Ok(Self(body?.into()))
    }
}

pub async fn health(daemon: State<Daemon>, _: NoQuery) -> Result<Response, Failure> {
    let health = daemon.ask(Request::Health).await?;
    if health.healthy {
        return Ok(Json(health).into_response());
    }
    let age = health.progress_age_ms;
    let message = format!("the probe loop has made no progress for {age} ms");
    Err(Failure::new(Cause::Unavailable, message))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scrape {
    /// What gets series of its own; by default the host.
    #[serde(default, deserialize_with = "any_case")]
    detail: Detail,
}

pub async fn scrape(
    daemon: State<Daemon>,
    queue: Extension<Queue>,
    headers: HeaderMap,
    query: Query<Scrape>,
) -> Result<Response, Failure> {
    let detail = query?.detail;
    let accept = headers.get(header::ACCEPT).and_then(|it| it.to_str().ok());
    let format = Format::accepted(accept.unwrap_or_default());
    let read = daemon.ask(|it| Request::Metrics(detail, it));
    let text = if detail == Detail::Host {
        metrics::render(&read.await?, detail, format)
    } else {
        let turn = queue.turn().await?;
        let readings = read.await?;
        let rows = rows(&readings.status);
        let render = move || metrics::render(&readings, detail, format);
        turn.write(rows, render).await?
    };
    Ok(([(header::CONTENT_TYPE, format.media_type())], text).into_response())
}

pub async fn status(
    daemon: State<Daemon>,
    queue: Extension<Queue>,
    query: Query<StatusQuery>,
) -> Result<Response, Failure> {
    let query = query?.0;
    let turn = queue.turn().await?;
    let status = daemon.ask(|it| Request::Status(query, it)).await?;
    let rows = rows(&status);
    turn.write(rows, || Json(status).into_response()).await
}

pub async fn explain(daemon: State<Daemon>, query: Query<Selector>) -> Answer<Explanations> {
    let query = query?.0;
    daemon.ask(|it| Request::Explain(query, it)).await.map(Json)
}

/// For a route that takes no parameter: one that is given was meant to do something.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoQuery {}

impl FromRequestParts<Daemon> for NoQuery {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, _: &Daemon) -> Result<Self, Failure> {
        Ok(extract::Query::try_from_uri(&request.uri)?.0)
    }
}

pub async fn events(
    State(daemon): State<Daemon>,
    Extension(queue): Extension<Queue>,
    Extension(readers): Extension<Arc<Semaphore>>,
    _: NoQuery,
) -> Result<Response, Failure> {
    let permit = readers.try_acquire_owned().map_err(|_| {
        let message = format!("{MAX_READERS} clients are reading events, which is the limit");
        Failure::new(Cause::TooManyClients, message)
    })?;
    let (reader, snapshot) = Reader::start(daemon, queue).await?;
    let rest = stream::unfold((reader, permit), |(mut reader, permit)| async {
        Some((reader.next().await?, (reader, permit)))
    });
    Ok(streamed(stream::iter([snapshot]).chain(rest)))
}

pub async fn probe(daemon: State<Daemon>, query: Query<ProbeQuery>) -> Result<Response, Failure> {
    let query = query?.0;
    let results = daemon.ask(|it| Request::Probe(query, it)).await?;
    Ok(streamed(stream::unfold(results, |mut results| async {
        Some((lines(&[results.recv().await?]), results))
    })))
}

fn streamed(lines: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let body = Body::from_stream(lines.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, NDJSON)], body).into_response()
}

pub async fn list(
    daemon: State<Daemon>,
    Extension(kind): Extension<Kind>,
    _: NoQuery,
) -> Answer<Vec<Object>> {
    daemon
        .submit(|reply| Job::List(kind, reply))
        .await
        .map(Json)
}

pub async fn show(
    daemon: State<Daemon>,
    kind: Extension<Kind>,
    name: Name,
    _: NoQuery,
) -> Answer<Object> {
    let name = name?.0;
    daemon
        .submit(|reply| Job::Get(*kind, name, reply))
        .await
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    /// Only if the object has this one; 0 if it must not exist.
    generation: Option<u64>,
}

fn named(kind: Kind, name: Name, query: Query<Expected>) -> Result<Named, Failure> {
    Ok(Named {
        kind,
        name: name?.0,
        expected: query?.generation,
    })
}

pub async fn put(
    daemon: State<Daemon>,
    kind: Extension<Kind>,
    name: Name,
    query: Query<Expected>,
    body: Upload,
) -> Answer<Outcome> {
    let edit = Edit::Put(named(*kind, name, query)?, body.0);
    daemon.edit(edit).await.map(Json)
}

pub async fn delete(
    daemon: State<Daemon>,
    kind: Extension<Kind>,
    name: Name,
    query: Query<Expected>,
) -> Answer<Outcome> {
    daemon
        .edit(Edit::Delete(named(*kind, name, query)?))
        .await
        .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BodyName {
    /// What messages call the body.
    file: Option<String>,
}

impl BodyName {
    fn name(self) -> String {
        self.file.unwrap_or_else(|| "request".to_owned())
    }
}

/// Bodies for the fleet are parsed one at a time, as the editor's are, since that takes many times
/// their size in memory.
#[derive(Clone, Default)]
pub struct Parser(Queue);

pub async fn apply(daemon: State<Daemon>, query: Query<BodyName>, body: Upload) -> Answer<Outcome> {
    let file = query?.0.name();
    daemon.edit(Edit::Apply(file, body.0)).await.map(Json)
}

pub async fn fleet(daemon: State<Daemon>, _: NoQuery) -> Answer<FleetReport> {
    daemon.ask(Request::Fleet).await.map(Json)
}

pub async fn apply_to_fleet(
    daemon: State<Daemon>,
    Extension(Parser(queue)): Extension<Parser>,
    query: Query<BodyName>,
    body: Upload,
) -> Answer<Outcome> {
    let file = query?.0.name();
    let read = || read_fleet_pools(&Document::new(file, body.0)?);
    let pools = queue.turn().await?.run(read).await??;
    if pools.is_empty() {
        return Err(Failure::malformed("there is no pool to apply"));
    }
    let request = evpulse_fleet::Request::Apply(pools);
    daemon
        .ask(|it| Request::ChangeFleet(request, it))
        .await
        .map(Json)
}

pub async fn delete_from_fleet(
    daemon: State<Daemon>,
    name: Name,
    query: Query<Expected>,
) -> Answer<Outcome> {
    let request = evpulse_fleet::Request::Delete(name?.0.into(), query?.generation);
    daemon
        .ask(|it| Request::ChangeFleet(request, it))
        .await
        .map(Json)
}

pub async fn drain<const ON: bool>(
    daemon: State<Daemon>,
    query: Query<Selector>,
) -> Answer<Outcome> {
    daemon.edit(Edit::Drain(query?.0, ON)).await.map(Json)
}

pub async fn reload(daemon: State<Daemon>, _: NoQuery) -> Answer<Outcome> {
    daemon.edit(Edit::Reload).await.map(Json)
}
