//! The `[fleet]` section.

use std::path::PathBuf;
use std::time::Duration;

use evpulse_engine::node::Follow;
use http::Uri;
use serde::Serialize;

use crate::error::{Fault, quoted};
use crate::node::Value;
use crate::table::Table;
use crate::{duration, value};

const DEFAULT_OBSERVERS: u8 = 3;
const MAX_OBSERVERS: u8 = 15;
const DEFAULT_PREFIX: &str = "/evpulse/";
const DEFAULT_LEASE: Duration = Duration::from_secs(5);
/// A shorter lease would not outlast the move to another member of etcd.
const LEASES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(4)..=Duration::from_secs(600);
const VIEWS: &[(&str, Follow)] = &[("host", Follow::Host), ("fleet", Follow::Fleet)];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fleet {
    pub etcd: Vec<String>,
    /// How many hosts check each pool that this host gives the fleet.
    pub observers: u8,
    pub local_outputs: Follow,
    /// It ends in a slash.
    pub prefix: String,
    /// Whole seconds.
    #[serde(with = "duration")]
    pub lease: Duration,
    #[serde(flatten)]
    pub credentials: Credentials,
}

/// The files are read at each connection, so they can be replaced while the daemon runs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Credentials {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cert_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_file: Option<PathBuf>,
}

pub(crate) fn read(table: &mut Table<'_>) -> Option<Fleet> {
    let reader = table.reader;
    table.require(&["etcd"]);
    let (listed, before) = (table.find("etcd"), reader.problems.count());
    let etcd = table.set("etcd", endpoint);
    if let Some(span) = listed.filter(|_| etcd.is_empty() && reader.problems.count() == before) {
        let fault = Fault::new("the list is empty").help("give the URL of each member");
        reader.report(span, fault.of("etcd"));
    }
    let secured = ["ca_file", "cert_file"].map(|key| table.find(key).is_some());
    let plain = etcd.iter().find(|it| it.value.starts_with("http://"));
    if let Some(plain) = plain.filter(|_| secured.contains(&true)) {
        let fault = Fault::new(format!("{} would not use the certificates", plain.value));
        reader.report(plain.span, fault.help("write https://").of("etcd"));
    }
    for [one, other] in [["cert_file", "key_file"], ["user", "password_file"]] {
        if table.find(one).or(table.find(other)).is_some() {
            table.require(&[one, other]);
        }
    }
    let observers = table.get("observers", value::integer(1..=MAX_OBSERVERS));
    let local_outputs = table.get("local_outputs", value::keyword(VIEWS));
    let prefix = table.get("prefix", value::name);
    let prefix = prefix.as_deref().unwrap_or(DEFAULT_PREFIX);
    let lease = table.get("lease", |value| match duration::within(LEASES)(value)? {
        lease if lease.subsec_nanos() == 0 => Ok(lease),
        _ => Err(Fault::new("etcd counts a lease in whole seconds")),
    });
    Some(Fleet {
        etcd: etcd.into_iter().map(|endpoint| endpoint.value).collect(),
        observers: observers.unwrap_or(DEFAULT_OBSERVERS),
        local_outputs: local_outputs.unwrap_or(Follow::Host),
        prefix: format!("{}/", prefix.trim_end_matches('/')),
        lease: lease.unwrap_or(DEFAULT_LEASE),
        credentials: Credentials {
            ca_file: table.get("ca_file", value::path),
            cert_file: table.get("cert_file", value::path),
            key_file: table.get("key_file", value::path),
            user: table.get("user", value::name),
            password_file: table.get("password_file", value::path),
        },
    })
}

fn endpoint(value: Value<'_>) -> Result<String, Fault> {
    const EXAMPLE: &str = "a URL like \"https://etcd1:2379\"";
    let text = value::text(value, EXAMPLE)?;
    let url = text.parse::<Uri>().ok().and_then(|url| {
        let scheme = url
            .scheme_str()
            .filter(|it| ["http", "https"].contains(it))?;
        let authority = url.authority()?;
        let (host, port) = (authority.host(), authority.port_u16()?);
        let bare = url.path() == "/" && url.query().is_none() && !text.contains('@');
        (bare && !host.is_empty() && port != 0).then(|| format!("{scheme}://{host}:{port}"))
    });
    url.ok_or_else(|| {
        Fault::new(format!("{} is not {EXAMPLE}", quoted(&text)))
            .help("give http:// or https://, a host and a port, and nothing else")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Document, Draft};

    fn fleet(keys: &str) -> Result<Fleet, String> {
        let document = Document::new("test", format!("[fleet]\n{keys}").into()).unwrap();
        let config = Draft::config_of(&document).map_err(|errors| errors.lines().join("\n"));
        Ok(config?.host.fleet.clone().unwrap())
    }

    #[test]
    fn one_url_is_enough() {
        let fleet = fleet("etcd = 'https://[2001:db8::1]:2379/'\nprefix = '/a'").unwrap();
        assert_eq!(fleet.etcd, ["https://[2001:db8::1]:2379"]);
        assert_eq!((fleet.observers, &*fleet.prefix), (3, "/a/"));
    }

    #[test]
    fn each_mistake_is_named() {
        for (keys, cause) in [
            ("", "\"etcd\" is missing"),
            ("etcd = []", "the list is empty"),
            ("etcd = 'etcd1:2379'", "is not a URL"),
            ("etcd = 'https://etcd1'", "is not a URL"),
            ("etcd = 'https://me:secret@etcd1:2379'", "is not a URL"),
            ("etcd = 'http://a:1'\nca_file = '/ca'", "would not use"),
            ("etcd = 'https://a:1'\nca_file = 'ca'", "not an absolute"),
            ("etcd = 'https://a:1'\nkey_file = '/k'", "\"cert_file\" is"),
            ("etcd = 'https://a:1'\nuser = 'me'", "\"password_file\" is"),
            ("etcd = 'https://a:1'\nobservers = 0", "from 1 to 15"),
            ("etcd = 'https://a:1'\nlease = '4.5s'", "whole seconds"),
        ] {
            let error = fleet(keys).unwrap_err();
            assert!(error.contains(cause), "{keys}: {error}");
        }
    }
}
