//! One tenant, as it is written for every host.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use evpulse_engine::{Mac, SendMode, Source, Tenant, Vni};
use serde::Serialize;

use crate::document::{Document, Span};
use crate::error::{Fault, Problems};
use crate::limits::MAX_MONITORS;
use crate::source::{self, AddressUse, OwnAddress, SourceSpec, same_host};
use crate::table::{Located, Table, subject};
use crate::value;

const SEND_MODES: &[(&str, SendMode)] = &[("port", SendMode::Port), ("direct", SendMode::Direct)];

/// A tenant that is right in itself. It serializes to JSON that reads back as the same tenant.
#[derive(Clone, Debug, Serialize)]
pub struct TenantSpec {
    #[serde(skip)]
    pub(crate) document: Arc<Document>,
    pub(crate) name: Located<String>,
    /// `None` if it has only an L3VNI. Also beside a problem, so that the tenant's pools can be
    /// checked all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) vni: Option<Located<Vni>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) l3vni: Option<Located<Vni>>,
    /// No `vni` was written, right or wrong.
    #[serde(skip)]
    pub(crate) lacks_l2vni: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_mac: Option<Mac>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    source_ips: Vec<Located<IpAddr>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    snat: Vec<Located<IpAddr>>,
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

impl TenantSpec {
    pub fn name(&self) -> &str {
        &self.name.value
    }

    pub(crate) fn read(table: &mut Table<'_>) -> Option<Self> {
        let name = table.name("tenant");
        table.require_unless("vni", "l3vni");
        let lacks_l2vni = table.find("vni").is_none();
        let vni = table.located("vni", value::vni);
        let l3vni = read_l3vni(table, vni.as_ref());
        match (
            table.find("sources"),
            table.find("source_mac").or(table.find("source_ips")),
        ) {
            (None, _) if lacks_l2vni => table.require(&["source_ips"]),
            (None, _) => table.require(&["source_mac", "source_ips"]),
            (Some(_), Some(span)) => {
                let fault = Fault::new("it has both sources and source_mac or source_ips")
                    .help("keep sources for a source on each host, or the other two for one host");
                table.reader.report(span, fault);
            }
            (Some(_), None) => {}
        }
        let has_owner = table.find("owner").is_some();
        let mut source = SourceSpec::read(table, "source_mac", "source_ips");
        let mut sources = source::read_for_each_host(table, lacks_l2vni);
        source.refuse_link_local(table, "source_ips", l3vni.is_some());
        for source in sources.values() {
            (source.value).refuse_link_local(table, "ips", l3vni.is_some());
        }
        if let Some(snat) = source.snat.first()
            && let Some(fault) = shared_snat_fault(&sources, has_owner)
        {
            table.reader.report(snat.span, fault.of("snat"));
        }
        if lacks_l2vni {
            source.default_mac();
            sources.values_mut().for_each(|it| it.value.default_mac());
        }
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
            l3vni,
            lacks_l2vni,
            source_mac: source.mac,
            source_ips: source.ips,
            snat: source.snat,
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

    pub(crate) fn l3vni(&self) -> Option<Vni> {
        self.l3vni.as_ref().map(|it| it.value)
    }

    /// The MAC and addresses of each source, after the name of its host if it has one.
    pub(crate) fn sources(
        &self,
    ) -> impl Iterator<Item = (Option<&str>, Option<Mac>, &[Located<IpAddr>])> {
        let shared = (None, self.source_mac, self.source_ips.as_slice());
        let per_host = self.sources.iter().map(|(host, Located { value, .. })| {
            (Some(host.as_str()), value.mac, value.ips.as_slice())
        });
        per_host.chain(self.sources.is_empty().then_some(shared))
    }

    /// The source addresses of all hosts, and then their `snat` addresses.
    pub(crate) fn own_addresses(&self) -> impl Iterator<Item = OwnAddress<'_>> {
        let sources = self
            .sources()
            .map(|(host, _, ips)| (AddressUse::Source, host, ips));
        let snat = (self.sources.iter())
            .map(|(host, it)| (Some(host.as_str()), &it.value.snat))
            .chain([(None, &self.snat)])
            .map(|(host, ips)| (AddressUse::Snat, host, ips.as_slice()));
        sources.chain(snat).flat_map(move |(used_as, host, ips)| {
            ips.iter().map(move |ip| OwnAddress {
                ip: ip.value,
                span: ip.span,
                used_as,
                host,
                tenant: &self.name.value,
            })
        })
    }

    /// A host that has no source in the tenant has no such address either.
    fn snat_on(&self, host: &str) -> Vec<IpAddr> {
        if self.source_on(host).is_none() {
            return Vec::new();
        }
        let here = self.own_addresses().filter(|it| {
            it.used_as == AddressUse::Snat && it.host.is_none_or(|name| same_host(name, host))
        });
        here.map(|it| it.ip).collect()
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
            match ip.value {
                IpAddr::V4(ip) => source.ipv4 = Some(ip),
                IpAddr::V6(ip) => source.ipv6 = Some(ip),
            }
        }
        is_here(self.owner.as_deref()).then_some(source)
    }

    pub(crate) fn on_host(&self, host: &str) -> Option<Tenant> {
        Some(Tenant {
            name: self.name().into(),
            vni: self.vni.as_ref().or(self.l3vni.as_ref())?.value,
            l3vni: self.l3vni(),
            snat: self.snat_on(host),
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

fn read_l3vni(table: &mut Table<'_>, vni: Option<&Located<Vni>>) -> Option<Located<Vni>> {
    table.located("l3vni", |value| match value::vni(value)? {
        l3vni if vni.is_some_and(|vni| vni.value == l3vni) => {
            Err(Fault::new(format!("{l3vni} is also the tenant's vni"))
                .help("vni is the L2VNI; leave it out on a host that has only the L3VNI"))
        }
        l3vni => Ok(l3vni),
    })
}

/// Why a `snat` of the whole tenant cannot stand beside these `sources`.
fn shared_snat_fault(
    sources: &BTreeMap<String, Located<SourceSpec>>,
    has_owner: bool,
) -> Option<Fault> {
    let cause = match sources.iter().find(|it| !it.1.value.snat.is_empty()) {
        Some((host, _)) => format!("sources.{host} has one too"),
        None if sources.len() > 1 && !has_owner => {
            format!("all {} hosts in sources would have it", sources.len())
        }
        None => return None,
    };
    Some(Fault::new(cause).help("give each host addresses of its own, in sources.HOST.snat"))
}
