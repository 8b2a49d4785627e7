//! A pool's checks as JSON that reads back as the same checks.

use evpulse_engine::{
    Application, Check, CheckKind, DataCheck, ExpectCheck, Expected, HttpCheck, Protocol, Secret,
};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::Checks;
use crate::duration::spell;
use crate::error::Fault;

/// Stands for a header's value or for `send` where they must not be shown.
pub(super) const HIDDEN: &str = "(hidden)";

pub(super) fn refuse_placeholder(text: &str) -> Result<(), Fault> {
    match text.trim() == HIDDEN {
        true => Err(Fault::new(format!(
            "{HIDDEN:?} is what the read-only listener shows in place of a value"
        ))
        .help("write the value itself, or read the pool through the Unix socket")),
        false => Ok(()),
    }
}

/// Whether header values and `send` are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrets {
    Shown,
    Hidden,
}

/// One check is a table rather than a list, which is the only form that older releases read.
#[derive(Clone, Debug)]
pub(crate) struct WrittenChecks {
    pub list: Checks,
    pub secrets: Secrets,
}

impl Serialize for WrittenChecks {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let written = |check| WrittenCheck(check, self.secrets);
        match &self.list[..] {
            [] => out.collect_map([("type", "none")]),
            [only] => written(&only.value).serialize(out),
            list => out.collect_seq(list.iter().map(|it| written(&it.value))),
        }
    }
}

struct WrittenCheck<'a>(&'a Check, Secrets);

impl Serialize for WrittenCheck<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(check, secrets) = *self;
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("type", &check.kind.check_type())?;
        optional(&mut map, "port", &check.port)?;
        match &check.kind {
            CheckKind::Tcp | CheckKind::Icmp => {}
            CheckKind::Udp { echo } => map.serialize_entry("echo", echo)?,
            CheckKind::Data(data) => write_data(&mut map, data, secrets)?,
        }
        map.serialize_entry("interval", &spell(check.interval))?;
        map.serialize_entry("timeout", &spell(check.timeout))?;
        map.serialize_entry("retry", &spell(check.retry))?;
        map.serialize_entry("rise", &check.rise)?;
        map.serialize_entry("fall", &check.fall)?;
        map.serialize_entry("max_age", &spell(check.max_age))?;
        map.end()
    }
}

fn optional<M: SerializeMap>(
    map: &mut M,
    key: &str,
    value: &Option<impl Serialize>,
) -> Result<(), M::Error> {
    (value.iter()).try_for_each(|value| map.serialize_entry(key, value))
}

fn write_data<M: SerializeMap>(
    map: &mut M,
    check: &DataCheck,
    secrets: Secrets,
) -> Result<(), M::Error> {
    match &check.application {
        Application::Http(http) => write_http(map, http, secrets)?,
        Application::Grpc(grpc) => {
            map.serialize_entry("service", &grpc.service)?;
            map.serialize_entry("reuse", &grpc.reuse)?;
        }
        Application::Handshake => {}
        Application::Expect(expect) => write_expect(map, expect, secrets)?,
        Application::Dns(dns) => {
            map.serialize_entry("name", &dns.name)?;
            map.serialize_entry("record", &dns.record)?;
            map.serialize_entry("rcode", &dns.rcode)?;
            optional(map, "answer", &dns.answer)?;
        }
    }
    match &check.tls {
        Some(tls) => {
            match &tls.profile {
                Some(section) => map.serialize_entry("tls", section)?,
                None => map.serialize_entry("tls", &true)?,
            }
            optional(map, "server_name", &tls.server_name)?;
        }
        None if check.transport == Protocol::Tcp => map.serialize_entry("tls", &false)?,
        None => {}
    }
    optional(map, "proxy_protocol", &check.proxy_protocol)
}

fn write_http<M: SerializeMap>(
    map: &mut M,
    check: &HttpCheck,
    secrets: Secrets,
) -> Result<(), M::Error> {
    map.serialize_entry("path", &check.path)?;
    map.serialize_entry("method", &check.method)?;
    optional(map, "host", &check.host)?;
    map.serialize_entry("headers", &WrittenHeaders(&check.headers, secrets))?;
    map.serialize_entry("status", &check.status.to_string())?;
    optional(map, "body", &check.body)?;
    optional(map, "body_regex", &check.body_regex)?;
    map.serialize_entry("http2", &check.http2)?;
    map.serialize_entry("reuse", &check.reuse)
}

struct WrittenHeaders<'a>(&'a [(String, Secret)], Secrets);

impl Serialize for WrittenHeaders<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(name, value)| match self.1 {
            Secrets::Shown => (name, String::from_utf8_lossy(value.expose())),
            Secrets::Hidden => (name, HIDDEN.into()),
        }))
    }
}

fn write_expect<M: SerializeMap>(
    map: &mut M,
    check: &ExpectCheck,
    secrets: Secrets,
) -> Result<(), M::Error> {
    let send = check.send.expose();
    let is_binary = |c: char| c.is_control() && !"\r\n\t".contains(c);
    let text = str::from_utf8(send).ok();
    match text.filter(|text| !text.contains(is_binary) && refuse_placeholder(text).is_ok()) {
        _ if send.is_empty() => {}
        _ if secrets == Secrets::Hidden => map.serialize_entry("send", HIDDEN)?,
        Some(text) => map.serialize_entry("send", text)?,
        None => map.serialize_entry("send_hex", &hex::encode(send))?,
    }
    match &check.expect {
        Some(Expected::Regex(pattern)) => map.serialize_entry("expect", pattern),
        Some(Expected::Bytes(bytes)) => map.serialize_entry("expect_hex", &hex::encode(bytes)),
        None => Ok(()),
    }
}
