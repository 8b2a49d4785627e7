//! What a handler needs to answer a read within its listener's limits.

use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::answers::{Answers, Read};
use super::bulk::Queue;
use super::clients::Clients;
use super::route::JSON;
use crate::failure::Failure;
use crate::message::Daemon;

#[derive(Clone)]
pub(super) struct Reading {
    pub daemon: Daemon,
    pub queue: Queue,
    pub answers: Answers,
    pub clients: Clients,
    /// What is asked for. Requests in which it is the same may share an answer.
    pub target: String,
}

impl FromRequestParts<Daemon> for Reading {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, daemon: &Daemon) -> Result<Self, Failure> {
        let given = &mut request.extensions;
        Ok(Self {
            daemon: daemon.clone(),
            queue: given.remove().expect("the router adds it"),
            answers: given.remove().expect("the router adds it"),
            clients: given.remove().expect("the listener adds it"),
            target: request.uri.to_string(),
        })
    }
}

impl Reading {
    /// `make` runs at most once for all who wait for this target in this media type.
    pub async fn answer<F>(
        self,
        read: Read,
        media_type: &'static str,
        make: impl FnOnce(Daemon, Queue) -> F,
    ) -> Result<Response, Failure>
    where
        F: Future<Output = Result<Vec<u8>, Failure>> + Send + 'static,
    {
        let key = (read, format!("{} {media_type}", self.target));
        let make = make(self.daemon, self.queue);
        let text = self.answers.shared(key, self.clients, make).await?;
        Ok(([(header::CONTENT_TYPE, media_type)], text).into_response())
    }

    /// The same, for a value that is quick to write as JSON.
    pub async fn json<T: Serialize, F>(
        self,
        read: Read,
        get: impl FnOnce(Daemon) -> F,
    ) -> Result<Response, Failure>
    where
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let make = |daemon, _| {
            let value = get(daemon);
            async { Ok(json(&value.await?)) }
        };
        self.answer(read, JSON, make).await
    }
}

pub(super) fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("every key is text")
}
