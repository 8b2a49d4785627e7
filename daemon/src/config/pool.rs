//! One pool, as it is written.

use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{Check, CheckType, Policy};
use serde::Serialize;

use super::document::{Document, Span};
use super::error::{ConfigErrors, Fault, Problems};
use super::limits::MAX_WEIGHT;
use super::model::{Backend, Labels, Pool, Protocol};
use super::node::Node;
use super::table::{Located, Reader, Table, read_document, subject};
use super::{check, value};

const POLICIES: &[(&str, Policy)] = &[
    ("reject", Policy::Reject),
    ("all", Policy::All),
    ("last", Policy::Last),
];
const PROTOCOLS: &[(&str, Protocol)] = &[("tcp", Protocol::Tcp), ("udp", Protocol::Udp)];
const DEFAULT_WEIGHT: u16 = 1;

/// A pool that is right in itself. It serializes to JSON that [`Self::parse`] reads back.
#[derive(Clone, Debug, Serialize)]
pub struct PoolSpec {
    #[serde(skip)]
    pub(super) document: Arc<Document>,
    pub(super) name: Located<String>,
    pub(super) tenant: Located<String>,
    pub(super) protocol: Protocol,
    pub(super) backends: Vec<Located<Backend>>,
    pub(super) frontends: Vec<Located<SocketAddr>>,
    when_empty: Policy,
    when_stale: Policy,
    #[serde(with = "check")]
    pub(super) check: Option<Check>,
    labels: Labels,
}

impl PoolSpec {
    /// Reads a document that holds the keys of one pool.
    pub fn parse(document: &Arc<Document>) -> Result<Self, ConfigErrors> {
        let problems = Problems::default();
        let pool = read_document(document, &problems, Self::read);
        problems.finish(pool)
    }

    pub fn name(&self) -> &str {
        &self.name.value
    }

    pub fn tenant(&self) -> &str {
        &self.tenant.value
    }

    pub(super) fn read(table: &mut Table<'_>) -> Option<Self> {
        let reader = table.reader;
        let name = table.name("pool");
        table.require(&["tenant", "backends"]);
        let tenant = table.located("tenant", value::name);
        let backends = table.items("backends").into_iter();
        let mut backends = backends.filter_map(|it| read_backend(reader, it)).collect();
        reader.drop_repeats("backends", &mut backends, |backend| backend.address);
        let frontends = table.set("frontends", value::endpoint);
        let (when_empty, when_stale) = read_policies(table);
        // Each of the protocol and the check's type is the default of the other.
        let protocol = table.get("protocol", value::keyword(PROTOCOLS));
        let kind = match protocol {
            Some(Protocol::Udp) => CheckType::Udp,
            Some(Protocol::Tcp) | None => CheckType::Tcp,
        };
        let check = table.table("check", |table| Some(check::read(table, kind)));
        let check = check.unwrap_or(Some(Check {
            kind: kind.into(),
            ..Check::default()
        }));
        let protocol = protocol.unwrap_or(match check.map(|check| check.kind.check_type()) {
            Some(CheckType::Udp) => Protocol::Udp,
            _ => Protocol::Tcp,
        });
        let labels = read_labels(table);
        Some(Self {
            document: Arc::clone(reader.document),
            name: name?,
            tenant: tenant?,
            protocol,
            backends,
            frontends,
            when_empty,
            when_stale,
            check,
            labels,
        })
    }

    pub(super) fn report(&self, problems: &Problems, span: Span, fault: impl FnOnce() -> Fault) {
        let fault = || fault().of(&subject("pool", self.name()));
        problems.at_with(&self.document, span, fault);
        self.blame(problems);
    }

    /// Marks the pool as one with a problem, which need not be reported of it.
    pub(super) fn blame(&self, problems: &Problems) {
        if !problems.blamed.borrow().contains(self.name()) {
            problems.blamed.borrow_mut().insert(self.name().to_owned());
        }
    }

    /// The spec that gave `pool`. Messages will place it in `origin`.
    pub(super) fn of(pool: &Pool, tenant: &str, origin: &Arc<Document>) -> Self {
        Self {
            document: Arc::clone(origin),
            name: Located::nowhere(pool.name.clone()),
            tenant: Located::nowhere(tenant.to_owned()),
            protocol: pool.protocol,
            backends: pool
                .backends
                .iter()
                .cloned()
                .map(Located::nowhere)
                .collect(),
            frontends: pool
                .frontends
                .iter()
                .copied()
                .map(Located::nowhere)
                .collect(),
            when_empty: pool.when_empty,
            when_stale: pool.when_stale,
            check: pool.check,
            labels: pool.labels.clone(),
        }
    }

    /// The pool, given its tenant's place in the config.
    pub(super) fn in_tenant(&self, tenant: usize) -> Pool {
        Pool {
            name: self.name().to_owned(),
            tenant,
            protocol: self.protocol,
            backends: self.backends.iter().map(|it| it.value.clone()).collect(),
            frontends: self.frontends.iter().map(|it| it.value).collect(),
            when_empty: self.when_empty,
            when_stale: self.when_stale,
            check: self.check,
            labels: self.labels.clone(),
        }
    }
}

/// `when_empty`, and `when_stale`, whose default it is.
pub(super) fn read_policies(table: &mut Table<'_>) -> (Policy, Policy) {
    let when_empty = table.get("when_empty", value::keyword(POLICIES));
    let when_empty = when_empty.unwrap_or_default();
    let when_stale = table.get("when_stale", value::keyword(POLICIES));
    (when_empty, when_stale.unwrap_or(when_empty))
}

fn read_backend<'a>(reader: &'a Reader<'a>, node: Node<'a>) -> Option<Located<Backend>> {
    let value = if node.is_table() {
        reader.table("backends", node, |table| {
            table.require(&["address"]);
            let address = table.get("address", value::endpoint);
            let mac = table.get("mac", value::mac);
            let weight = table.get("weight", value::integer(1..=MAX_WEIGHT));
            let enabled = table.get("enabled", value::flag);
            let labels = read_labels(table);
            Some(Backend {
                address: address?,
                mac,
                weight: weight.unwrap_or(DEFAULT_WEIGHT),
                enabled: enabled.unwrap_or(true),
                labels: (!labels.is_empty()).then(|| Box::new(labels)),
            })
        })?
    } else {
        Backend {
            address: reader.parse("backends", node, value::endpoint)?.value,
            mac: None,
            weight: DEFAULT_WEIGHT,
            enabled: true,
            labels: None,
        }
    };
    let span = node.span();
    Some(Located { value, span })
}

fn read_labels(table: &mut Table<'_>) -> Labels {
    let reader = table.reader;
    table.map("labels", |node| {
        Some(reader.parse("labels", node, value::label)?.value)
    })
}
