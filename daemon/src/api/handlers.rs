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
use evpulse_config::{Document, Kind, Secrets, read_fleet_pools};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::answers::Read;
use super::bulk::{Queue, rows};
use super::clients::LIMITS;
use super::events::{Reader, lines};
use super::reading::{Reading, json};
use super::route::JSON;
use crate::failure::{Cause, Failure};
use crate::message::{Daemon, Edit, Job, Named, Request};
use crate::metrics::{self, Detail, Format};
use crate::schema::{Outcome, ProbeQuery, Selector, StatusQuery, any_case};

/// Of events, on each listener. One that stalls holds on to a whole snapshot.
pub const MAX_READERS: usize = 8;
/// Further bodies are left unread until one of these has been dealt with.
const MAX_UPLOADS: usize = 64;
pub const NDJSON: &str = "application/x-ndjson";

// Handlers unwrap these themselves, so that every refusal is in JSON.
pub type Query<T> = Result<extract::Query<T>, QueryRejection>;
type Name = Result<extract::Path<String>, PathRejection>;
pub type Answer<T> = Result<Json<T>, Failure>;

/// The places of the bodies that a listener holds.
#[derive(Clone)]
pub struct Uploads(Arc<Semaphore>);

impl Default for Uploads {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_UPLOADS)))
    }
}

pub struct Upload {
    text: Vec<u8>,
    _place: Option<OwnedSemaphorePermit>,
}

impl FromRequest<Daemon> for Upload {
    type Rejection = Failure;

    async fn from_request(mut request: extract::Request, _: &Daemon) -> Result<Self, Failure> {
        let uploads = request.extensions_mut().remove();
        let Uploads(places) = uploads.expect("the router adds it");
        let place = places.acquire_owned().await.ok();
        let body = tokio::time::timeout(LIMITS.stall, Bytes::from_request(request, &())).await;
        let late = format!("the body did not come within {:?}", LIMITS.stall);
        let body = body.map_err(|_| Failure::malformed(late))?;
        Ok(Self {
            text: body?.into(),
            _place: place,
        })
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
    mut reading: Reading,
    headers: HeaderMap,
    query: Query<Scrape>,
) -> Result<Response, Failure> {
    let detail = query?.detail;
    let accept = headers.get(header::ACCEPT).and_then(|it| it.to_str().ok());
    let format = Format::accepted(accept.unwrap_or_default());
    let render = move |readings| metrics::render(&readings, detail, format).into_bytes();
    let make = move |daemon: Daemon, queue: Queue| async move {
        let read = daemon.ask(|it| Request::Metrics(detail, it));
        if detail == Detail::Host {
            return read.await.map(render);
        }
        daemon.refresh_connections().await?;
        let turn = queue.turn().await?;
        let readings = read.await?;
        let rows = rows(&readings.status);
        turn.write(rows, move || render(readings)).await
    };
    let read = match detail {
        Detail::Host => Read::HostMetrics,
        Detail::Pool | Detail::Backend => Read::DetailedMetrics,
    };
    // However scrapers spell it, there are only a few answers to wait behind.
    reading.target = format!("metrics {detail:?}");
    reading.answer(read, format.media_type(), make).await
}

pub async fn status(reading: Reading, query: Query<StatusQuery>) -> Result<Response, Failure> {
    let query = query?.0;
    let make = |daemon: Daemon, queue: Queue| async move {
        daemon.refresh_connections().await?;
        let turn = queue.turn().await?;
        let status = daemon.ask(|it| Request::Status(query, it)).await?;
        turn.write(rows(&status), move || json(&status)).await
    };
    reading.answer(Read::Status, JSON, make).await
}

pub async fn explain(reading: Reading, query: Query<Selector>) -> Result<Response, Failure> {
    let query = query?.0;
    let get = async |daemon: Daemon| {
        daemon.refresh_connections().await?;
        daemon.ask(|it| Request::Explain(query, it)).await
    };
    reading.json(Read::Explanations, get).await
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
    reading: Reading,
    Extension(readers): Extension<Arc<Semaphore>>,
    _: NoQuery,
) -> Result<Response, Failure> {
    let permit = readers.try_acquire_owned().map_err(|_| {
        let message = format!("{MAX_READERS} clients are reading events, which is the limit");
        Failure::new(Cause::TooManyClients, message)
    })?;
    let (reader, snapshot) = Reader::start(reading).await?;
    let rest = stream::unfold((reader, permit), |(mut reader, permit)| async {
        Some((reader.next().await?, (reader, permit)))
    });
    Ok(streamed(stream::iter([snapshot]).chain(rest)))
}

pub async fn probe(daemon: State<Daemon>, query: Query<ProbeQuery>) -> Result<Response, Failure> {
    let request = crate::probe_request::read(&query?.0)?;
    let results = daemon.ask(|it| Request::Probe(request, it)).await?;
    Ok(streamed(stream::unfold(results, |mut results| async {
        Some((lines(&[results.recv().await?]).into(), results))
    })))
}

fn streamed(lines: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let body = Body::from_stream(lines.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, NDJSON)], body).into_response()
}

pub async fn list(
    reading: Reading,
    Extension(kind): Extension<Kind>,
    _: NoQuery,
) -> Result<Response, Failure> {
    let make = move |daemon: Daemon, queue: Queue| async move {
        let objects = daemon.submit(|reply| Job::List(kind, reply)).await?;
        queue.write(objects.len(), move || json(&objects)).await
    };
    reading.answer(Read::Objects, JSON, make).await
}

pub async fn show(
    reading: Reading,
    Extension(kind): Extension<Kind>,
    Extension(secrets): Extension<Secrets>,
    name: Name,
    _: NoQuery,
) -> Result<Response, Failure> {
    let name = name?.0;
    // The editor has written the spec already.
    let get = async move |daemon: Daemon| {
        daemon
            .submit(|reply| Job::Get(kind, name, secrets, reply))
            .await
    };
    reading.json(Read::Objects, get).await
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
    let edit = Edit::Put(named(*kind, name, query)?, body.text);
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
    daemon.edit(Edit::Apply(file, body.text)).await.map(Json)
}

pub async fn fleet(reading: Reading, _: NoQuery) -> Result<Response, Failure> {
    let get = async |daemon: Daemon| daemon.ask(Request::Fleet).await;
    reading.json(Read::Fleet, get).await
}

pub async fn apply_to_fleet(
    daemon: State<Daemon>,
    Extension(Parser(queue)): Extension<Parser>,
    query: Query<BodyName>,
    body: Upload,
) -> Answer<Outcome> {
    let file = query?.0.name();
    let read = || read_fleet_pools(&Document::new(file, body.text)?);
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

pub async fn reload(daemon: State<Daemon>, _: NoQuery) -> Answer<Outcome> {
    daemon.edit(Edit::Reload).await.map(Json)
}
