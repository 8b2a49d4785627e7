//! One route: its handler, and the types of what it takes and gives.

use std::collections::BTreeSet;

use axum::Extension;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{self, MethodRouter};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::failure::Cause;
use crate::message::Daemon;
use crate::schema::Outcome;

pub(super) const JSON: &str = "application/json";

/// Makes the schema of a type, and defines the types that it refers to.
pub(super) type SchemaOf = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    pub method: Method,
    pub path: String,
    pub handler: MethodRouter<Daemon>,
    pub id: String,
    pub summary: String,
    pub query: Option<SchemaOf>,
    pub body: Option<SchemaOf>,
    pub success: Success,
    pub failures: BTreeSet<Cause>,
}

pub(super) struct Success {
    pub description: &'static str,
    pub media_types: &'static [&'static str],
    pub schema: SchemaOf,
}

impl Route {
    /// A route that answers with an [`Outcome`], unless it is given another answer.
    pub fn new<T: 'static>(method: Method, path: &str, handler: impl Handler<T, Daemon>) -> Self {
        let filter = method.clone().try_into().expect("a standard method");
        let mut failures = BTreeSet::from([Cause::Malformed, Cause::Unavailable]);
        failures.extend((method != Method::GET).then_some(Cause::ReadOnly));
        Self {
            method,
            path: path.to_owned(),
            handler: routing::on(filter, handler),
            id: String::new(),
            summary: String::new(),
            query: None,
            body: None,
            success: Success {
                description: "It is stored, and in force in the local outputs that are not pending",
                media_types: &[JSON],
                schema: SchemaGenerator::subschema_for::<Outcome>,
            },
            failures,
        }
    }

    /// Clients that are generated from the document name their functions after `id`.
    pub fn named(self, id: impl Into<String>, summary: impl Into<String>) -> Self {
        let (id, summary) = (id.into(), summary.into());
        Self {
            id,
            summary,
            ..self
        }
    }

    /// Gives the handler an [`Extension`].
    pub fn with<T: Clone + Send + Sync + 'static>(mut self, value: T) -> Self {
        self.handler = self.handler.layer(Extension(value));
        self
    }

    pub fn query<T: JsonSchema>(mut self) -> Self {
        self.query = Some(T::json_schema);
        self
    }

    /// Every body is a piece of config, in JSON or TOML.
    pub fn body<T: JsonSchema>(mut self) -> Self {
        self.body = Some(SchemaGenerator::subschema_for::<T>);
        self.fails([Cause::TooLarge, Cause::InvalidConfig])
    }

    pub fn answers<T: JsonSchema>(self, description: &'static str) -> Self {
        self.answers_in::<T>(&[JSON], description)
    }

    pub fn answers_in<T: JsonSchema>(
        mut self,
        media_types: &'static [&'static str],
        description: &'static str,
    ) -> Self {
        self.success = Success {
            description,
            media_types,
            schema: SchemaGenerator::subschema_for::<T>,
        };
        self
    }

    pub fn fails(mut self, causes: impl IntoIterator<Item = Cause>) -> Self {
        self.failures.extend(causes);
        self
    }
}
