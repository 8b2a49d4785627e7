//! A [`Failure`] in HTTP.

use axum::Json;
use axum::extract::rejection::{BytesRejection, PathRejection, QueryRejection};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use crate::failure::{Cause, Failure};

pub const MAX_BODY_BYTES: usize = 8 << 20;

const STATUS_CODES: [(Cause, StatusCode); 10] = [
    (Cause::Malformed, StatusCode::BAD_REQUEST),
    (Cause::TooLarge, StatusCode::PAYLOAD_TOO_LARGE),
    (Cause::ReadOnly, StatusCode::FORBIDDEN),
    (Cause::NotFound, StatusCode::NOT_FOUND),
    (Cause::WrongMethod, StatusCode::METHOD_NOT_ALLOWED),
    (Cause::Conflict, StatusCode::CONFLICT),
    (Cause::InvalidConfig, StatusCode::UNPROCESSABLE_ENTITY),
    (Cause::TooManyClients, StatusCode::TOO_MANY_REQUESTS),
    (Cause::Unavailable, StatusCode::SERVICE_UNAVAILABLE),
    (Cause::Storage, StatusCode::INSUFFICIENT_STORAGE),
];

pub(super) fn status_code(cause: Cause) -> StatusCode {
    let known = STATUS_CODES.iter().find(|it| it.0 == cause);
    known.map_or(StatusCode::INTERNAL_SERVER_ERROR, |it| it.1)
}

/// What an answer with this status code means.
pub fn cause_of(code: u16) -> Cause {
    let known = STATUS_CODES.iter().find(|it| it.1 == code);
    known.map_or(Cause::Unavailable, |it| it.0)
}

pub fn body_too_large() -> Failure {
    let limit = MAX_BODY_BYTES >> 20;
    let message = format!("a request has at most {limit} MiB; send the objects in several");
    Failure::new(Cause::TooLarge, message)
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (status_code(self.cause), Json(self.body)).into_response()
    }
}

impl From<QueryRejection> for Failure {
    fn from(rejection: QueryRejection) -> Self {
        Self::malformed(rejection.body_text())
    }
}

impl From<PathRejection> for Failure {
    fn from(rejection: PathRejection) -> Self {
        Self::malformed(rejection.body_text())
    }
}

impl From<BytesRejection> for Failure {
    fn from(rejection: BytesRejection) -> Self {
        match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => body_too_large(),
            _ => Self::malformed(rejection.body_text()),
        }
    }
}
