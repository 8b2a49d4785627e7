//! The API's routes and errors.

use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};

use super::{ErrorBody, Request};
use crate::status::Status;

/// How long control may take over a request.
const PATIENCE: Duration = Duration::from_secs(10);

type Control = mpsc::Sender<Request>;

pub(super) fn router(control: Control) -> Router {
    Router::new()
        .route("/v1/status", get(status))
        .fallback(async |uri: Uri| {
            Error(
                StatusCode::NOT_FOUND,
                format!("there is nothing at {}", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            Error(StatusCode::METHOD_NOT_ALLOWED, message)
        })
        .with_state(control)
}

struct Error(StatusCode, String);

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}

impl From<QueryRejection> for Error {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

/// Sends control a request and waits for its reply.
async fn ask<T>(
    control: &Control,
    request: impl FnOnce(oneshot::Sender<T>) -> Request,
) -> Result<T, Error> {
    let (reply, replied) = oneshot::channel();
    let exchange = async {
        control.send(request(reply)).await.ok()?;
        replied.await.ok()
    };
    let cause = match tokio::time::timeout(PATIENCE, exchange).await {
        Ok(Some(answer)) => return Ok(answer),
        Ok(None) => "the daemon is stopping".to_owned(),
        Err(_) => format!("the daemon did not answer in {PATIENCE:?}; see its log"),
    };
    Err(Error(StatusCode::SERVICE_UNAVAILABLE, cause))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatusQuery {
    pool: Option<String>,
}

async fn status(
    State(control): State<Control>,
    query: Result<Query<StatusQuery>, QueryRejection>,
) -> Result<Json<Status>, Error> {
    let Query(StatusQuery { pool }) = query?;
    let name = pool.clone().unwrap_or_default();
    let status = ask(&control, |reply| Request::Status { pool, reply }).await?;
    let missing = || Error(StatusCode::NOT_FOUND, format!("there is no pool {name:?}"));
    status.map(Json).ok_or_else(missing)
}
