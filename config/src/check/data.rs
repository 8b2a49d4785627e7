//! The keys of a check that carries data: what its type says, and how it connects.

use evpulse_engine::{Application, DataCheck, GrpcCheck, Protocol, ProxyProtocol, TlsOptions};
use rustls_pki_types::ServerName;

use super::{dns, expect, http};
use crate::error::{Fault, quoted};
use crate::node::Value;
use crate::table::Table;
use crate::value;

const PROXY_VERSIONS: &[(&str, ProxyProtocol)] =
    &[("v1", ProxyProtocol::V1), ("v2", ProxyProtocol::V2)];

/// The keys that only some types have, with those types.
const KEYS_BY_TYPES: &[(&str, &[&str])] = &[
    (
        "http and https",
        &[
            "path",
            "method",
            "host",
            "headers",
            "status",
            "body",
            "body_regex",
            "http2",
        ],
    ),
    ("http, https and grpc", &["reuse"]),
    ("grpc", &["service"]),
    ("expect", &["send", "send_hex", "expect", "expect_hex"]),
    ("dns", &["name", "record", "rcode", "answer"]),
    (
        "http, https, grpc, tls, expect and dns",
        &["tls", "server_name", "proxy_protocol"],
    ),
];

/// `usual` is a check of the written type with its defaults, and `protocol` is the pool's.
pub(super) fn read(table: &mut Table<'_>, usual: &DataCheck, protocol: Protocol) -> DataCheck {
    let (application, transport) = match usual.application {
        Application::Http(_) => (Application::Http(http::read(table)), Protocol::Tcp),
        Application::Grpc(_) => (Application::Grpc(read_grpc(table)), Protocol::Tcp),
        Application::Handshake => (Application::Handshake, Protocol::Tcp),
        Application::Expect(_) => (Application::Expect(expect::read(table, protocol)), protocol),
        Application::Dns(_) => (Application::Dns(dns::read(table)), protocol),
    };
    let tls = read_tls(table, usual, transport);
    let proxy_protocol = table.get("proxy_protocol", |value| {
        require_tcp("the PROXY protocol", transport)?;
        value::keyword(PROXY_VERSIONS)(value)
    });
    DataCheck {
        application,
        transport,
        tls,
        proxy_protocol,
    }
}

/// Takes the keys that the check's own type has left, and reports them if `report` is set.
pub(super) fn take_keys_of_other_types(table: &mut Table<'_>, report: bool) {
    for (types, keys) in KEYS_BY_TYPES {
        for key in *keys {
            if let Some(span) = table.discard(key).filter(|_| report) {
                let fault = Fault::new(format!("only {types} checks have this key"));
                let fault = fault.help("remove it, or change the check's type");
                table.reader.report(span, fault.of(key));
            }
        }
    }
}

fn read_grpc(table: &mut Table<'_>) -> GrpcCheck {
    GrpcCheck {
        service: table.get("service", value::label).unwrap_or_default(),
        reuse: table.get("reuse", value::flag).unwrap_or_default(),
    }
}

fn require_tcp(what: &str, transport: Protocol) -> Result<(), Fault> {
    match transport {
        Protocol::Tcp => Ok(()),
        Protocol::Udp => Err(Fault::new(format!(
            "{what} needs TCP, and this check goes over the pool's protocol, which is UDP"
        ))
        .help("remove this key")),
    }
}

fn read_tls(table: &mut Table<'_>, usual: &DataCheck, transport: Protocol) -> Option<TlsOptions> {
    let is_given = table.find("tls").is_some();
    let written = table.get("tls", |value| match tls_choice(value)? {
        None if usual.tls.is_some() => Err(Fault::new(format!(
            "a check of type \"{}\" always uses TLS",
            usual.check_type()
        ))
        .help("remove this key, or set type to \"http\" or \"tcp\"")),
        None => Ok(None),
        options => require_tcp("TLS", transport).and(Ok(options)),
    });
    let is_wrong = is_given && written.is_none();
    let options = written.unwrap_or_else(|| usual.tls.clone());
    let server_name = table.get("server_name", |value| {
        if options.is_none() && !is_wrong {
            return Err(Fault::new("it has no use without TLS")
                .help("set tls = true or tls = \"NAME\", or remove this key"));
        }
        server_name(value)
    });
    Some(TlsOptions {
        server_name,
        ..options?
    })
}

/// `None` for `tls = false`.
fn tls_choice(value: Value<'_>) -> Result<Option<TlsOptions>, Fault> {
    let name = match value {
        Value::Bool(flag) => return Ok(flag.then(TlsOptions::default)),
        Value::Text(_) | Value::Number(_) => value::name(value::as_text(value))?,
        other => {
            let what = "true, false or the name of a [tls.NAME] section";
            return Err(value::expected(what, &other));
        }
    };
    Ok(match value::flag(Value::Text(name.as_str().into())) {
        Ok(flag) => flag.then(TlsOptions::default),
        Err(_) => Some(TlsOptions {
            profile: Some(name),
            server_name: None,
        }),
    })
}

fn server_name(value: Value<'_>) -> Result<String, Fault> {
    let name = value::name(value)?;
    let inside = name.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let bare = inside.unwrap_or(&name);
    if ServerName::try_from(bare).is_ok() {
        return Ok(bare.to_ascii_lowercase());
    }
    let fault = Fault::new(format!(
        "{} is not a host name or an IP address",
        quoted(&name)
    ));
    Err(fault.help(match name.is_ascii() {
        true => "write one name like \"www.example.com\", with no scheme, port or wildcard",
        false => dns::PUNYCODE_HELP,
    }))
}
