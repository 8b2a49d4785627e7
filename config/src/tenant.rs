//! One tenant, as it is written for every host.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use evpulse_engine::{Family, Mac, SendMode, Source, Tenant, Vni};
use serde::Serialize;

use crate::document::{Document, Span};
use crate::error::{Fault, Problems};
use crate::limits::MAX_MONITORS;
use crate::table::{Located, Table, subject};
use crate::value;

const SEND_MODES: &[(&str, SendMode)] = &[("port", SendMode::Port), ("direct", SendMode::Direct)];

/// A tenant that is right in itself. It serializes to JSON that reads back as the same tenant.
#[derive(Clone, Debug, Serialize)]
pub struct TenantSpec {
    #[serde(skip)]
    pub(crate) document: Arc<Document>,
    pub(crate) name: Located<String>,
    /// `None` only beside a problem, so that the tenant's pools can be checked all the same.
    pub(crate) vni: Option<Located<Vni>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_mac: Option<Mac>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    source_ips: Vec<IpAddr>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sources: BTreeMap<String, Located<SourceSpec>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    send: SendMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    udp_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_monitors: Option<u32>,
    any_vtep: bool,
    /// Left out while it is false, so that the release ce8c78c can still read a stored tenant.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    any_mac: bool,
    pub(crate) ingress: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mark: Option<u32>,
}

/// A source. A part that was written wrongly is left empty.
#[derive(Clone, Debug, Default, Serialize)]
struct SourceSpec {
    mac: Option<Mac>,
    ips: Vec<IpAddr>,
}

impl TenantSpec {
    pub fn name(&self) -> &str {
        &self.name.value
    }

    pub(crate) fn read(table: &mut Table<'_>) -> Option<Self> {
        let name = table.name("tenant");
        table.require(&["vni"]);
        let vni = table.located("vni", value::vni);
        match (
            table.find("sources"),
            table.find("source_mac").or(table.find("source_ips")),
        ) {
            (None, _) => table.require(&["source_mac", "source_ips"]),
            (Some(_), Some(span)) => {
                let fault = Fault::new("it has both sources and source_mac or source_ips")
                    .help("keep sources for a source on each host, or the other two for one host");
                table.reader.report(span, fault);
            }
            (Some(_), None) => {}
        }
        let source = SourceSpec::read(table, "source_mac", "source_ips");
        let sources = read_sources(table);
        let owner = table.get("owner", |value| {
            let owner = value::name(value)?;
            if sources.is_empty() || sources.keys().any(|host| same_host(host, &owner)) {
                return Ok(owner);
            }
            Err(Fault::new(format!("{owner:?} has no entry in sources")))
        });
        let send = table.get("send", value::keyword(SEND_MODES));
        let udp_port = table.get("udp_port", value::port);
        let max_monitors = table.get("max_monitors", value::integer(0..=MAX_MONITORS));
        let any_vtep = table.get("any_vtep", value::flag);
        let any_mac = table.get("any_mac", value::flag);
        let ingress = table.set("ingress", value::interface);
        let mark = table.get("mark", value::integer(1..=u32::MAX));
        Some(Self {
            document: Arc::clone(table.reader.document),
            name: name?,
            vni,
            source_mac: source.mac,
            source_ips: source.ips,
            sources,
            owner,
            send: send.unwrap_or_default(),
            udp_port,
            max_monitors,
            any_vtep: any_vtep.unwrap_or(false),
            any_mac: any_mac.unwrap_or(false),
            ingress: ingress.into_iter().map(|name| name.value).collect(),
            mark,
        })
    }

    /// A copy that messages place in `origin`, and that does not keep its text alive.
    pub(crate) fn placed_in(&self, origin: &Arc<Document>) -> Self {
        Self {
            document: origin.clone(),
            ..self.clone()
        }
    }

    pub(crate) fn report(&self, problems: &Problems, span: Span, fault: impl FnOnce() -> Fault) {
        let fault = || fault().of(&subject("tenant", self.name()));
        problems.at_with(&self.document, span, fault);
    }

    /// The MAC and addresses of each source, after the name of its host if it has one.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (Option<&str>, Option<Mac>, &[IpAddr])> {
        let shared = (None, self.source_mac, self.source_ips.as_slice());
        let per_host = self.sources.iter().map(|(host, Located { value, .. })| {
            (Some(host.as_str()), value.mac, value.ips.as_slice())
        });
        per_host.chain(self.sources.is_empty().then_some(shared))
    }

    pub(crate) fn source_on(&self, host: &str) -> Option<Source> {
        let is_here = |name: Option<&str>| name.is_none_or(|name| same_host(name, host));
        let (_, mac, ips) = self.sources().find(|(name, ..)| is_here(*name))?;
        let mut source = Source {
            mac: mac?,
            ipv4: None,
            ipv6: None,
        };
        for ip in ips {
            match *ip {
                IpAddr::V4(ip) => source.ipv4 = Some(ip),
                IpAddr::V6(ip) => source.ipv6 = Some(ip),
            }
        }
        is_here(self.owner.as_deref()).then_some(source)
    }

    pub(crate) fn on_host(&self, host: &str) -> Option<Tenant> {
        Some(Tenant {
            name: self.name().into(),
            vni: self.vni.as_ref()?.value,
            l3vni: None,
            snat: Vec::new(),
            source: self.source_on(host),
            send: self.send,
            udp_port: self.udp_port,
            any_vtep: self.any_vtep,
            any_mac: self.any_mac,
            ingress: self.ingress.clone(),
            mark: self.mark,
        })
    }
}

impl SourceSpec {
    fn read(table: &mut Table<'_>, mac_key: &'static str, ips_key: &'static str) -> Self {
        let reader = table.reader;
        let mac = table.get(mac_key, value::mac);
        let span = table.find(ips_key);
        let before = reader.problems.count();
        let mut ips: Vec<IpAddr> = Vec::new();
        for ip in table.set(ips_key, value::ip) {
            let family = Family::of(ip.value);
            if ips.iter().any(|other| Family::of(*other) == family) {
                let fault = Fault::new(format!("{} is a second {family} address", ip.value))
                    .help("a source has at most one address in each family");
                reader.report(ip.span, fault.of(ips_key));
            } else {
                ips.push(ip.value);
            }
        }
        if reader.problems.count() > before {
            ips.clear();
        } else if let Some(span) = span.filter(|_| ips.is_empty()) {
            let fault = Fault::new("the list is empty")
                .help("give an IPv4 address, an IPv6 address, or one of each");
            reader.report(span, fault.of(ips_key));
        }
        ips.sort_unstable();
        Self { mac, ips }
    }
}

fn read_sources(table: &mut Table<'_>) -> BTreeMap<String, Located<SourceSpec>> {
    let reader = table.reader;
    let span = table.find("sources");
    let before = reader.problems.count();
    let sources = table.map("sources", |node| {
        let value = reader.table("sources", node, |table| {
            table.require(&["mac", "ips"]);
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
        let addresses = value.ips.iter().map(IpAddr::to_string);
        for part in addresses.chain(value.mac.map(String::from)).chain([name]) {
            if let Some(other) = holders.insert(part.clone(), host) {
                let fault = Fault::new(format!("sources: {other:?} and {host:?} both have {part}"))
                    .help("give each host a name, a MAC and addresses of its own");
                reader.report(*span, fault);
            }
        }
    }
    sources
}

/// Host names have no letter case (RFC 4343).
fn same_host(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other)
}
