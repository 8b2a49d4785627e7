//! The keys of an `http` or `https` check.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use evpulse_engine::{HttpCheck, Secret};
use http::uri::PathAndQuery;
use http::{HeaderName, Method};
use rustls_pki_types::ServerName;

use super::write::refuse_placeholder;
use super::{dns, pattern, status};
use crate::error::{Fault, quoted};
use crate::limits::{MAX_HEADERS, MAX_NAME_BYTES, MAX_REQUEST_BYTES};
use crate::node::Value;
use crate::table::Table;
use crate::value;

/// They say where a message ends or what becomes of the connection, which the client decides.
const FRAMING_HEADERS: &[&str] = &[
    "connection",
    "content-length",
    "http2-settings",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub(super) fn read(table: &mut Table<'_>) -> HttpCheck {
    let default = HttpCheck::default();
    let path = table.get("path", path).unwrap_or(default.path);
    let method = table.get("method", method).unwrap_or(default.method);
    let has_body = || match method.as_str() {
        "HEAD" => Err(Fault::new("the answer to HEAD has no body")
            .help("remove this key, or set method = \"GET\"")),
        _ => Ok(()),
    };
    let check = HttpCheck {
        host: table.get("host", host),
        headers: read_headers(table),
        status: status::read(table).unwrap_or(default.status),
        body: table.get("body", |it| has_body().and(pattern::text(it))),
        body_regex: table.get("body_regex", |it| has_body().and(pattern::regex(it))),
        http2: table.get("http2", value::flag).unwrap_or(default.http2),
        reuse: table.get("reuse", value::flag).unwrap_or(default.reuse),
        path,
        method,
    };
    let headers = check.headers.iter();
    let header_bytes = headers.map(|(name, value)| name.len() + value.expose().len());
    let size = check.path.len() + header_bytes.sum::<usize>();
    if size > MAX_REQUEST_BYTES {
        let fault = Fault::new(format!(
            "the path and the headers have {size} bytes, and the limit is {MAX_REQUEST_BYTES}"
        ));
        table.reader.report(table.span, fault.of("check"));
    }
    check
}

fn method(value: Value<'_>) -> Result<String, Fault> {
    let written = value::label(value)?;
    let method = written.to_ascii_uppercase();
    match method.parse::<Method>() {
        Ok(Method::CONNECT) => Err(Fault::new("CONNECT asks for a tunnel, not for a path")
            .help("use a method like \"GET\", \"HEAD\" or \"OPTIONS\"")),
        Ok(_) => Ok(method),
        Err(_) => Err(
            Fault::new(format!("{} is not an HTTP method", quoted(&written)))
                .help("write one word like \"GET\"; the path has a key of its own"),
        ),
    }
}

fn path(value: Value<'_>) -> Result<String, Fault> {
    let path = value::text(value, "a path like \"/healthz\"")?;
    let wrong =
        |cause: &str, help: &str| Fault::new(format!("{} {cause}", quoted(&path))).help(help);
    if !path.starts_with('/') {
        return Err(match path.contains("://") {
            // A URL may hold a password, so it is not repeated.
            true => Fault::new("this is a whole URL").help(
                "write only what follows the host; type, host and port are keys of their own",
            ),
            false => wrong("does not start with a slash", "write it like \"/healthz\""),
        });
    }
    let is_plain = |c: char| {
        c.is_ascii_graphic() && c != '#' && PathAndQuery::try_from(format!("/{c}")).is_ok()
    };
    let suspects = path.chars().filter(|c| !c.is_ascii_alphanumeric());
    if let Some(odd) = suspects.take(MAX_REQUEST_BYTES).find(|c| !is_plain(*c)) {
        let bytes = odd.to_string().into_bytes();
        let encoded: String = bytes.iter().map(|byte| format!("%{byte:02X}")).collect();
        let cause = format!("has the character {odd:?}, which a request cannot carry");
        return Err(wrong(&cause, &format!("write it as {encoded}")));
    }
    Ok(path.into_owned())
}

/// A name or an address, with or without a port, as a `Host` header has it.
fn host(value: Value<'_>) -> Result<String, Fault> {
    let host = value::name(value)?;
    if host.parse::<Ipv6Addr>().is_ok() {
        return Ok(format!("[{host}]"));
    }
    let (name, port) = match host.rsplit_once(':').filter(|_| !host.ends_with(']')) {
        Some((name, port)) => (name, Some(port)),
        None => (host.as_str(), None),
    };
    let is_name = match name.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(inside) => inside.parse::<Ipv6Addr>().is_ok(),
        None => !name.contains(':') && ServerName::try_from(name).is_ok(),
    };
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok_and(|it| it > 0);
    if is_name && port.is_none_or(is_port) {
        return Ok(host);
    }
    let fault = Fault::new(format!("{} is not a host", quoted(&host)));
    Err(fault.help(match host.is_ascii() {
        true => {
            "write it like \"www.example.com\" or \"www.example.com:8080\", with no scheme or path"
        }
        false => dns::PUNYCODE_HELP,
    }))
}

fn read_headers(table: &mut Table<'_>) -> Vec<(String, Secret)> {
    let reader = table.reader;
    let Some(node) = table.node("headers") else {
        return Vec::new();
    };
    let report = |span, fault: Fault| reader.report(span, fault.of("headers"));
    let entries = match node.value() {
        Value::Table(entries) if entries.len() <= MAX_HEADERS => entries,
        Value::Table(_) | Value::Oversized => {
            let cause = format!("a check has at most {MAX_HEADERS} headers");
            report(node.span(), Fault::new(cause));
            return Vec::new();
        }
        other => {
            let help = "write it like headers = { Accept = \"text/plain\" }";
            report(node.span(), value::expected("a table", &other).help(help));
            return Vec::new();
        }
    };
    let mut headers = BTreeMap::new();
    for entry in entries.into_iter().filter(|it| !it.node.is_null()) {
        let name = match header_name(entry.key.trim()) {
            Ok(name) => name,
            Err(fault) => {
                report(entry.key_span, fault);
                continue;
            }
        };
        let value = reader.parse(&format!("headers: {name}"), entry.node, header_value);
        let header = (
            name.to_owned(),
            value.map(|it| it.value).unwrap_or_default(),
        );
        if headers.insert(name.to_ascii_lowercase(), header).is_some() {
            let fault = Fault::new(format!("the header {name} is given twice"));
            let help = "give it once, with commas between its values";
            report(entry.key_span, fault.help(help));
        }
    }
    headers.into_values().collect()
}

fn header_name(name: &str) -> Result<&str, Fault> {
    let is_token = |byte: u8| HeaderName::from_bytes(&[byte]).is_ok();
    // What follows a wrong character may be the value, so it is not repeated.
    if let Some(end) = name.bytes().position(|byte| !is_token(byte)) {
        let (start, odd) = (quoted(&name[..end]), name[end..].chars().next());
        let odd = odd.unwrap_or_default();
        let cause = format!("the name that starts with {start} has the character {odd:?}");
        return Err(Fault::new(cause).help("a name has letters, digits and dashes, and no colon"));
    }
    match name.to_ascii_lowercase().as_str() {
        "" => Err(Fault::new("a name cannot be empty")),
        _ if name.len() > MAX_NAME_BYTES => Err(Fault::new(format!(
            "a name is longer than {MAX_NAME_BYTES} bytes"
        ))),
        "host" => Err(Fault::new(format!("{name} cannot be set here"))
            .help("set the check's own key host instead")),
        lower if FRAMING_HEADERS.contains(&lower) => Err(Fault::new(format!(
            "{name} cannot be set, since evpulse frames the request and manages the connection"
        ))
        .help("remove it; reuse = true keeps a connection open")),
        _ => Ok(name),
    }
}

/// No message repeats the value.
fn header_value(value: Value<'_>) -> Result<Secret, Fault> {
    let text = match value::as_text(value) {
        Value::Text(text) => text,
        other => return Err(value::expected("text in quotes", &other)),
    };
    if text.contains(['\r', '\n']) {
        return Err(Fault::new("the value has a line break")
            .help("remove it; text that was read from a file often ends with one"));
    }
    if text.contains(|c: char| c.is_control() && c != '\t') {
        return Err(Fault::new("the value has a control character"));
    }
    refuse_placeholder(&text)?;
    Ok(Secret::new(text.trim_matches([' ', '\t'])))
}
