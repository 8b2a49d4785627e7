//! The addresses that a host has in a tenant: its source, and its `snat` addresses.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::IpAddr;

use evpulse_engine::{Family, Mac};
use serde::Serialize;

use crate::document::Span;
use crate::error::Fault;
use crate::table::{Located, Table};
use crate::value;

/// The first byte of a default MAC, which makes it unicast and locally administered.
const DEFAULT_MAC_PREFIX: u8 = 0x0e;
/// The largest prime that fits in the other five bytes.
const DEFAULT_MAC_MODULUS: u128 = (1 << 40) - 87;

/// What one host has. A part that was written wrongly is left empty.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct SourceSpec {
    pub mac: Option<Mac>,
    pub ips: Vec<Located<IpAddr>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub snat: Vec<Located<IpAddr>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AddressUse {
    Source,
    Snat,
}

/// One address of a source or of `snat`. It is displayed as what holds it.
#[derive(Clone, Copy)]
pub(crate) struct OwnAddress<'a> {
    pub ip: IpAddr,
    pub span: Span,
    pub used_as: AddressUse,
    /// Its entry in `sources`.
    pub host: Option<&'a str>,
    pub tenant: &'a str,
}

impl fmt::Display for OwnAddress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.used_as {
            AddressUse::Source => "source",
            AddressUse::Snat => "snat",
        };
        write!(f, "the {what} of tenant {:?}", self.tenant)?;
        self.host.map_or(Ok(()), |host| write!(f, " on {host:?}"))
    }
}

/// The MAC of a source at `ip` in a tenant with only an L3VNI, unless it is given one.
///
/// That MAC never leaves the host. It follows from the address because a fleet lets only one host
/// claim each MAC.
fn default_source_mac(ip: IpAddr) -> Mac {
    let bits = match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let [.., a, b, c, d, e] = (bits % DEFAULT_MAC_MODULUS).to_be_bytes();
    Mac([DEFAULT_MAC_PREFIX, a, b, c, d, e])
}

impl SourceSpec {
    pub fn read(table: &mut Table<'_>, mac_key: &'static str, ips_key: &'static str) -> Self {
        let mac = table.get(mac_key, value::mac);
        let span = table.find(ips_key);
        let ips = read_one_of_each_family(table, ips_key, "a source");
        if let Some(span) = span.filter(|_| ips.as_ref().is_some_and(Vec::is_empty)) {
            let fault = Fault::new("the list is empty")
                .help("give an IPv4 address, an IPv6 address, or one of each");
            table.reader.report(span, fault.of(ips_key));
        }
        let snat = read_one_of_each_family(table, "snat", "a host's snat");
        Self {
            mac,
            ips: ips.unwrap_or_default(),
            snat: snat.unwrap_or_default(),
        }
    }

    /// No router forwards a packet to a link-local address (RFC 3927 section 2.7, RFC 4291 section
    /// 2.5.6). So `snat` cannot be one, nor can the source of a routed tenant.
    pub fn refuse_link_local(&self, table: &Table<'_>, ips_key: &'static str, is_routed: bool) {
        let sources = self
            .ips
            .iter()
            .filter(|_| is_routed)
            .map(|ip| (ips_key, ip));
        for (key, ip) in sources.chain(self.snat.iter().map(|ip| ("snat", ip))) {
            let is_link_local = match ip.value {
                IpAddr::V4(ip) => ip.is_link_local(),
                IpAddr::V6(ip) => ip.is_unicast_link_local(),
            };
            if is_link_local {
                let fault = Fault::new(format!("{} is a link-local address", ip.value))
                    .help("use an address to which replies can be routed");
                table.reader.report(ip.span, fault.of(key));
            }
        }
    }

    pub fn default_mac(&mut self) {
        let default = self.ips.first().map(|ip| default_source_mac(ip.value));
        self.mac = self.mac.or(default);
    }
}

/// IPv4 comes first. `None` if the list has a problem.
fn read_one_of_each_family(
    table: &mut Table<'_>,
    key: &'static str,
    holder: &str,
) -> Option<Vec<Located<IpAddr>>> {
    let reader = table.reader;
    let before = reader.problems.count();
    let mut ips: Vec<Located<IpAddr>> = Vec::new();
    for ip in table.set(key, value::ip) {
        let family = Family::of(ip.value);
        if ips.iter().any(|other| Family::of(other.value) == family) {
            let fault = Fault::new(format!("{} is a second {family} address", ip.value))
                .help(format!("{holder} has at most one address in each family"));
            reader.report(ip.span, fault.of(key));
        } else {
            ips.push(ip);
        }
    }
    ips.sort_unstable_by_key(|ip| ip.value);
    (reader.problems.count() == before).then_some(ips)
}

/// Reads `sources`. Addresses are compared later, with those of the L3VNI's other tenants.
pub(crate) fn read_for_each_host(
    table: &mut Table<'_>,
    mac_is_optional: bool,
) -> BTreeMap<String, Located<SourceSpec>> {
    let reader = table.reader;
    let span = table.find("sources");
    let before = reader.problems.count();
    let sources = table.map("sources", |node| {
        let value = reader.table("sources", node, |table| {
            table.require(if mac_is_optional {
                &["ips"]
            } else {
                &["mac", "ips"]
            });
            Some(SourceSpec::read(table, "mac", "ips"))
        })?;
        let span = node.span();
        Some(Located { value, span })
    });
    if let Some(span) = span.filter(|_| sources.is_empty() && reader.problems.count() == before) {
        let fault = Fault::new("sources: it names no host")
            .help("write sources.HOST = { mac = \"...\", ips = [\"...\"] } for each host");
        reader.report(span, fault);
    }
    let mut holders = HashMap::new();
    for (host, Located { value, span }) in &sources {
        let name = format!("the name {:?}", host.to_ascii_lowercase());
        for part in value.mac.map(String::from).into_iter().chain([name]) {
            if let Some(other) = holders.insert(part.clone(), host) {
                reader.report(*span, shared_by_hosts(other, host, &part));
            }
        }
    }
    sources
}

pub(crate) fn shared_by_hosts(one: &str, other: &str, part: &str) -> Fault {
    Fault::new(format!("sources: {one:?} and {other:?} both have {part}"))
        .help("give each host a name, a MAC and addresses of its own")
}

/// Host names have no letter case (RFC 4343).
pub(crate) fn same_host(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other)
}
