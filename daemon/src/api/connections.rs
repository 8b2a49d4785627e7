//! A listener's connections. They share the daemon's descriptors with its ports and files, so their
//! number is limited, and none is kept for a client that does nothing.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, header};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::task::JoinSet;

pub use super::clients::Limits;
use super::clients::{Client, Clients};
use super::stream::WatchedStream;
use crate::failure::{Cause, Failure};

/// Requests for this path are answered however many others there are.
pub(super) const HEALTH_PATH: &str = "/healthz";
/// Of a request's head, and of the events that wait in a connection.
const BUFFER_BYTES: usize = 32 << 10;
/// After this many, the new connections get to read their requests, before later ones close them.
const ACCEPTS_PER_TURN: usize = 32;

/// Serves until it is dropped, which closes every connection.
pub async fn serve(mut listener: impl Listener, router: Router, limits: Limits) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new());
    http.header_read_timeout(limits.idle);
    http.max_buf_size(BUFFER_BYTES);
    let (clients, mut tasks) = (Clients::new(limits), JoinSet::new());
    loop {
        for _ in 0..ACCEPTS_PER_TURN {
            let (stream, _) = listener.accept().await;
            while tasks.try_join_next().is_some() {}
            let (client, closed) = clients.add().await;
            let stream = WatchedStream::new(stream, client.clone(), limits.stall);
            let (router, asking) = (router.clone(), client.clone());
            let service = service_fn(move |it| answer(it, router.clone(), asking.clone()));
            let connection = http.serve_connection(TokioIo::new(stream), service);
            tasks.spawn(async move {
                tokio::select! {
                    _ = connection => client.remove(),
                    _ = closed => {}
                }
            });
        }
        tokio::task::yield_now().await;
    }
}

async fn answer(
    mut request: Request<Incoming>,
    router: Router,
    client: Client,
) -> Result<Response, Infallible> {
    let router = TowerToHyperService::new(router);
    if request.uri().path() == HEALTH_PATH {
        let response = client.check_health(router.call(request)).await?;
        // Otherwise clients that check without a pause could hold every connection.
        return Ok(match client.clients.is_full() {
            true => closing(response),
            false => response,
        });
    }
    request.extensions_mut().insert(client.clients.clone());
    let Some(admission) = client.admit().await else {
        let message = "this listener is answering as many requests as it can; try again";
        return Ok(closing(Failure::new(Cause::Unavailable, message)));
    };
    let response = router.call(request).await?;
    // The body keeps the admission. Mapping its errors, unlike its frames, keeps its length known.
    let keep = move |error| {
        let _kept = &admission;
        error
    };
    Ok(response.map(|body| Body::new(body.map_err(keep))))
}

fn closing(answer: impl IntoResponse) -> Response {
    ([(header::CONNECTION, "close")], answer).into_response()
}
