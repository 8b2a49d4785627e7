//! The schema of a pool's `check`. The config reader takes the real thing, so that errors have lines.
#![expect(dead_code, reason = "only the schemas are used")]

use std::collections::BTreeMap;

use evpulse_engine::{ProxyProtocol, Rcode, RecordType};
use schemars::{JsonSchema, Schema};

/// In the schema of an answer, schemars takes every field to be present, if only as null.
pub fn require_nothing(schema: &mut Schema) {
    schema.remove("required");
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum Checks {
    One(Box<Check>),
    List(#[schemars(length(min = 1, max = 8))] Vec<Check>),
}

/// One health check. A key that names types belongs to those types only.
#[derive(JsonSchema)]
#[schemars(transform = require_nothing)]
pub struct Check {
    /// By default the pool's protocol.
    #[schemars(extend("enum" = [
        "tcp", "udp", "icmp", "http", "https", "grpc", "tls", "expect", "dns", "none", null,
    ]))]
    r#type: Option<String>,
    /// By default each backend's own.
    port: Option<u16>,
    /// A duration like `500ms`, as are `timeout`, `retry` and `max_age`.
    interval: Option<String>,
    timeout: Option<String>,
    retry: Option<String>,
    max_age: Option<String>,
    rise: Option<u8>,
    fall: Option<u8>,
    /// `udp`: whether silence passes only while the host answers an ICMP echo.
    echo: Option<bool>,
    /// `http`, `https`: by default `/`.
    path: Option<String>,
    /// `http`, `https`: by default `GET`.
    method: Option<String>,
    /// `http`, `https`: the `Host` header; by default the backend's address.
    host: Option<String>,
    /// `http`, `https`: the read-only listener gives each value as `(hidden)`.
    headers: Option<BTreeMap<String, String>>,
    /// `http`, `https`: the codes that pass; by default `200-399`.
    status: Option<StatusCodes>,
    /// `http`, `https`: text that the body must contain.
    body: Option<String>,
    /// `http`, `https`: a regular expression that the body must match.
    body_regex: Option<String>,
    /// `http`, `https`.
    http2: Option<bool>,
    /// `http`, `https`, `grpc`: whether the connection is kept for the next check.
    reuse: Option<bool>,
    /// `grpc`: by default empty, for the server as a whole.
    service: Option<String>,
    /// `expect`: the read-only listener gives this or `send_hex` as a `send` of `(hidden)`.
    send: Option<String>,
    /// `expect`: in place of `send`.
    send_hex: Option<String>,
    /// `expect`: a regular expression that the answer must match.
    expect: Option<String>,
    /// `expect`: bytes that the answer must contain, in place of `expect`.
    expect_hex: Option<String>,
    /// `dns`: by default `.`.
    name: Option<String>,
    /// `dns`: by default `SOA`.
    record: Option<RecordType>,
    /// `dns`: by default `NOERROR`.
    rcode: Option<Rcode>,
    /// `dns`: what one record of the answer must hold.
    answer: Option<String>,
    /// Any check that carries data over TCP, as are `server_name` and `proxy_protocol`.
    tls: Option<Tls>,
    server_name: Option<String>,
    proxy_protocol: Option<ProxyProtocol>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
enum StatusCodes {
    One(StatusItem),
    List(Vec<StatusItem>),
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
enum StatusItem {
    Code(u16),
    /// Like `200, 204`, `200-299` or `2xx`.
    Text(String),
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
enum Tls {
    /// With `true`, the certificate is not verified.
    Flag(bool),
    /// The name of a `[tls.NAME]` section of the config file.
    Section(String),
}
