//! The `[[ovn]]` sections.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use evpulse_engine::{Check, MinHealthy, Policy, TenantName};
use rustls_pki_types::ServerName;
use serde::{Serialize, Serializer};

use crate::address::BackendPattern;
use crate::error::{Fault, nearest, quoted};
use crate::limits::MAX_SOCKET_BYTES;
use crate::node::Value;
use crate::table::Table;
use crate::{duration, pool, value};

const TLS_FILES: &[&str] = &["key_file", "cert_file", "ca_file"];
const SOUTHBOUND_PORT: u16 = 6642;
const IC_SOUTHBOUND_PORT: u16 = 6646;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Leaves room for the rest of a pool's name.
const MAX_ZONE_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Ovn {
    /// What the names of its pools begin with.
    pub name: String,
    #[serde(flatten)]
    pub database: Database,
    pub zone: String,
    /// It need not be a tenant of this host, which may only write for a fleet.
    pub tenant: TenantName,
    pub when_empty: Policy,
    pub when_stale: Policy,
    /// A count is cut to the number of each VIP's backends.
    #[serde(skip_serializing_if = "pool::is_default")]
    pub min_healthy: MinHealthy,
    /// The backends that are backups, behind whichever VIP.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub backups: Vec<BackendPattern>,
    #[serde(with = "duration")]
    pub retry: Duration,
    /// For its UDP checks: whether silence counts only while the host answers an ICMP echo.
    pub echo: bool,
    /// The tenant's source and `snat` addresses on all hosts, which no backend may have.
    #[serde(skip)]
    pub reserved: BTreeSet<IpAddr>,
    /// The names of the config's `[tls.NAME]` sections, which a row's check may use.
    #[serde(skip)]
    pub tls_sections: BTreeSet<String>,
}

impl Ovn {
    pub fn is_backup(&self, backend: SocketAddr) -> bool {
        self.backups.iter().any(|it| it.matches(backend))
    }

    /// Whether `name` could be a slip for its zone.
    pub fn resembles_zone(&self, name: &str) -> bool {
        nearest(name, &[&self.zone]).is_some()
    }
}

/// A Southbound database, and how to reach it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Database {
    /// The one server, or those of a cluster.
    pub southbound: Vec<Remote>,
    /// The same for the interconnect's Southbound database. There are none without ovn-ic.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ic_southbound: Vec<Remote>,
    #[serde(flatten)]
    pub tls: Option<Tls>,
    /// How long a server may be silent.
    #[serde(with = "duration")]
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Tls {
    pub key_file: PathBuf,
    pub cert_file: PathBuf,
    pub ca_file: PathBuf,
    /// Without it, any certificate from the authority will do, as in OVN.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Remote {
    Unix(PathBuf),
    Network { tls: bool, host: String, port: u16 },
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Network { tls, host, port } => {
                let method = if *tls { "ssl" } else { "tcp" };
                match host.contains(':') {
                    true => write!(f, "{method}:[{host}]:{port}"),
                    false => write!(f, "{method}:{host}:{port}"),
                }
            }
        }
    }
}

impl Serialize for Remote {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

pub(crate) fn read(top: &mut Table<'_>) -> Vec<Ovn> {
    let reader = top.reader;
    let (mut sections, mut names) = (Vec::new(), HashSet::new());
    let mut zones = HashMap::<String, HashSet<Remote>>::new();
    for node in top.items("ovn") {
        let Some(new) = reader.table("ovn", node, read_one) else {
            continue;
        };
        let (servers, taken) = (
            &new.database.southbound,
            zones.entry(new.zone.clone()).or_default(),
        );
        let fault = if servers.iter().any(|server| taken.contains(server)) {
            Fault::new(format!("zone {} is given twice", quoted(&new.zone)))
                .help("a zone has one tenant; give each tenant a zone of its own")
        } else if !names.insert(new.name.clone()) {
            Fault::new(format!("two sections are called {}", quoted(&new.name)))
                .help("give each a name of its own; the default is its zone")
        } else {
            taken.extend(servers.iter().cloned());
            sections.push(new);
            continue;
        };
        reader.report(node.span(), fault.of("ovn"));
    }
    sections
}

fn read_one(table: &mut Table<'_>) -> Option<Ovn> {
    table.require(&["southbound", "zone", "tenant"]);
    let database = read_database(table);
    let zone = table.get("zone", short_name);
    let tenant = table.get("tenant", value::name);
    let name = table.get("name", short_name);
    let (when_empty, when_stale) = pool::read_policies(table);
    let min_healthy = table.get("min_healthy", pool::min_healthy);
    let backups = table.set("backups", |value| {
        let text = value::text(value, "an address, with or without a port")?;
        text.parse::<BackendPattern>().map_err(Fault::new)
    });
    let waits = Duration::from_millis(1)..=Check::MAX_INTERVAL;
    let retry = table.get("retry", duration::within(waits));
    let echo = table.get("echo", value::flag);
    Some(Ovn {
        name: name.or_else(|| zone.clone())?,
        database: database?,
        zone: zone?,
        tenant: tenant?.into(),
        when_empty,
        when_stale,
        min_healthy: min_healthy.unwrap_or_default(),
        backups: backups.into_iter().map(|it| it.value).collect(),
        retry: retry.unwrap_or(Check::default().retry),
        echo: echo.unwrap_or(true),
        reserved: BTreeSet::new(),
        tls_sections: BTreeSet::new(),
    })
}

/// The servers that `key` lists, or `None` if one is wrong.
fn read_servers(
    table: &mut Table<'_>,
    key: &'static str,
    default_port: u16,
) -> Option<Vec<Remote>> {
    let reader = table.reader;
    let given = table.find(key);
    let items = table.items(key).into_iter();
    let lists = items.map(|node| {
        Some(
            reader
                .parse(key, node, |it| remotes(it, default_port))?
                .value,
        )
    });
    let lists: Option<Vec<_>> = lists.collect::<Vec<_>>().into_iter().collect();
    let servers = lists?.concat();
    if let Some(span) = given.filter(|_| servers.is_empty()) {
        reader.report(span, Fault::new("it lists no server").of(key));
    }
    Some(servers)
}

fn read_database(table: &mut Table<'_>) -> Option<Database> {
    let southbound = read_servers(table, "southbound", SOUTHBOUND_PORT);
    let ic_southbound = read_servers(table, "ic_southbound", IC_SOUTHBOUND_PORT);
    let secure = |remote: &Remote| matches!(remote, Remote::Network { tls: true, .. });
    let servers = southbound.as_ref().zip(ic_southbound.as_ref());
    let secure = servers.map(|(own, interconnect)| own.iter().chain(interconnect).any(secure));
    if secure == Some(true) {
        table.require(TLS_FILES);
    }
    let for_tls = || match secure {
        Some(false) => Err(Fault::new("it has no use without an ssl: server")
            .help("write the servers in southbound as ssl:HOST:PORT, or remove this key")),
        _ => Ok(()),
    };
    let mut file = |key| table.get(key, |it| for_tls().and(value::path(it)));
    let (key, cert_file, ca_file) = (file("key_file"), file("cert_file"), file("ca_file"));
    let server_name = table.get("server_name", |it| for_tls().and(host(&value::name(it)?)));
    let timeouts = Duration::from_secs(1)..=Duration::from_secs(600);
    let timeout = table.get("timeout", duration::within(timeouts));
    let tls = || {
        Some(Tls {
            key_file: key?,
            cert_file: cert_file?,
            ca_file: ca_file?,
            server_name,
        })
    };
    Some(Database {
        southbound: southbound?,
        ic_southbound: ic_southbound?,
        tls: tls(),
        timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
    })
}

fn short_name(value: Value<'_>) -> Result<String, Fault> {
    match value::name(value)? {
        name if name.len() <= MAX_ZONE_BYTES => Ok(name),
        _ => Err(Fault::new(format!(
            "it is longer than {MAX_ZONE_BYTES} bytes"
        ))),
    }
}

/// One server, or several with commas between them, as in OVN's own `ovn-remote`.
fn remotes(value: Value<'_>, default_port: u16) -> Result<Vec<Remote>, Fault> {
    let text = value::text(value, "a server like \"tcp:192.0.2.9:6642\"")?;
    let items = text.split(',').filter(|item| !item.trim().is_empty());
    items
        .map(|item| remote(&value::label(Value::Text(item.into()))?, default_port))
        .collect()
}

fn remote(text: &str, default_port: u16) -> Result<Remote, Fault> {
    let wrong = |help: &str| Fault::new(format!("{} is not a server", quoted(text))).help(help);
    let (method, place) = text.split_once(':').unwrap_or_default();
    let tls = match method.to_ascii_lowercase().as_str() {
        "unix" if !place.starts_with('/') => return Err(wrong("give the socket's whole path")),
        "unix" if place.len() > MAX_SOCKET_BYTES => {
            let help = format!("a socket's path has at most {MAX_SOCKET_BYTES} bytes");
            return Err(wrong(&help));
        }
        "unix" => return Ok(Remote::Unix(place.into())),
        "tcp" => false,
        "ssl" => true,
        _ => return Err(wrong("write unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT")),
    };
    let (name, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
        Some((name, port)) => (name, Some(port)),
        None => (place, None),
    };
    let inside = name.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let host = match inside {
        Some(ip) if ip.parse::<Ipv6Addr>().is_ok() => ip.to_owned(),
        _ if name.contains(':') => return Err(wrong("write an IPv6 address as [2001:db8::9]")),
        _ => host(name)?,
    };
    let port = port.map_or(Ok(default_port), |it| value::port(Value::Text(it.into())));
    let port = port.map_err(|fault| fault.of("port"))?;
    Ok(Remote::Network { tls, host, port })
}

fn host(text: &str) -> Result<String, Fault> {
    match ServerName::try_from(text) {
        Ok(_) => Ok(text.to_owned()),
        Err(_) => Err(Fault::new(format!(
            "{} is neither a host name nor an IP address",
            quoted(text)
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::Document;
    use crate::error::Problems;
    use crate::table::read_document;

    fn section(southbound: &str, rest: &str) -> String {
        format!("[[ovn]]\nsouthbound = {southbound}\nzone = 'evpn'\ntenant = 'blue'\n{rest}\n")
    }

    fn parse(text: &str) -> Result<Vec<Ovn>, String> {
        let problems = Problems::default();
        let document = Document::new("test.toml", text.into()).unwrap();
        let sections = read_document(&document, &problems, |top| Some(read(top)));
        (problems.finish(sections)).map_err(|errors| errors.lines().join("\n"))
    }

    #[test]
    fn servers_are_written_as_for_ovn_or_as_a_list() {
        let text = section(
            "['tcp:sb1, TCP:[2001:db8::9],', 'tcp:192.0.2.9:7', 'unix:/a']",
            "",
        );
        let sections = parse(&text).unwrap();
        let servers = sections[0].database.southbound.iter();
        assert_eq!(
            Vec::from_iter(servers.map(Remote::to_string)).join(" "),
            "tcp:sb1:6642 tcp:[2001:db8::9]:6642 tcp:192.0.2.9:7 unix:/a"
        );
    }

    #[test]
    fn the_interconnect_has_a_default_port_of_its_own() {
        let text = section("'tcp:sb1'", "ic_southbound = 'tcp:ic1,tcp:ic2:7'");
        let sections = parse(&text).unwrap();
        let servers = sections[0]
            .database
            .ic_southbound
            .iter()
            .map(Remote::to_string);
        assert_eq!(Vec::from_iter(servers), ["tcp:ic1:6646", "tcp:ic2:7"]);
    }

    #[test]
    fn each_mistake_is_named() {
        let plain = section("'tcp:sb1'", "");
        for (text, cause) in [
            (section("'/run/sb.sock'", ""), "write unix:PATH"),
            (section("'ptcp:6642'", ""), "write unix:PATH"),
            (section("'unix:sb.sock'", ""), "whole path"),
            (section("'tcp:2001:db8::9:6642'", ""), "[2001:db8::9]"),
            (section("'tcp:sb1:0'", ""), "from 1 to 65535"),
            (section("'tcp::6642'", ""), "neither a host name"),
            (section("[]", ""), "lists no server"),
            (section("'ssl:sb1'", ""), "\"ca_file\" is missing"),
            (section("'tcp:sb1'", "ca_file = '/ca'"), "without an ssl:"),
            (section("'ssl:sb1'", "ca_file = 'ca'"), "not an absolute"),
            (
                section("'tcp:sb1'", "ic_southbound = []"),
                "ic_southbound: it lists no server",
            ),
            (
                section("'tcp:sb1'", "ic_southbound = 'ssl:ic1'"),
                "\"ca_file\" is missing",
            ),
            (plain.repeat(2), "given twice"),
            (
                plain.clone() + &section("'tcp:sb2'", ""),
                "a name of its own",
            ),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.contains(cause), "{text}\n{error}");
        }
        let named = plain + &section("'tcp:sb2'", "name = 'east'");
        assert_eq!(parse(&named).unwrap().len(), 2);
    }
}
