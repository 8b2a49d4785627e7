//! One pool, as it is written.

use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::{
    Backend, Balance, Check, Family, Labels, MinHealthy, Policy, Pool, Protocol, TenantName,
};
use serde::Serialize;

use crate::check::{Secrets, WrittenChecks};
use crate::document::{Document, Span};
use crate::error::{Fault, Problems, quoted};
use crate::limits::{MAX_ITEMS, MAX_WEIGHT};
use crate::node::{Node, Value};
use crate::table::{Located, Reader, Table, subject};
use crate::{announced, check, value};

const POLICIES: &[(&str, Policy)] = &[
    ("reject", Policy::Reject),
    ("all", Policy::All),
    ("last", Policy::Last),
];
const PROTOCOLS: &[(&str, Protocol)] = &[("tcp", Protocol::Tcp), ("udp", Protocol::Udp)];
const BALANCES: &[(&str, Balance)] = &[
    ("random", Balance::Random),
    ("source-ip", Balance::SourceIp),
    ("source-ip-port", Balance::SourceIpPort),
];
const DEFAULT_WEIGHT: u16 = 1;

/// A pool that is right in itself. It serializes to JSON that reads back as the same pool.
#[derive(Clone, Debug, Serialize)]
pub struct PoolSpec {
    #[serde(skip)]
    pub(crate) document: Arc<Document>,
    pub(crate) name: Located<String>,
    pub(crate) tenant: Located<String>,
    pub(crate) protocol: Protocol,
    pub(crate) backends: Vec<Located<Backend>>,
    pub(crate) frontends: Vec<Located<SocketAddr>>,
    /// Where it is set, if it is true. This and the next two are left out at their defaults, since
    /// the release ce8c78c cannot read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) announce: Option<Located<bool>>,
    #[serde(skip_serializing_if = "is_default")]
    balance: Balance,
    #[serde(skip_serializing_if = "is_default")]
    min_healthy: MinHealthy,
    when_empty: Policy,
    when_stale: Policy,
    pub(crate) check: WrittenChecks,
    labels: Labels,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl PoolSpec {
    pub fn name(&self) -> &str {
        &self.name.value
    }

    pub fn tenant(&self) -> &str {
        &self.tenant.value
    }

    pub(crate) fn checks(&self) -> impl Iterator<Item = &Check> {
        self.check.list.iter().map(|it| &it.value)
    }

    /// The frontends whose addresses it announces.
    pub(crate) fn announced(&self) -> &[Located<SocketAddr>] {
        self.announce.as_ref().map_or(&[], |_| &self.frontends)
    }

    pub(crate) fn read(table: &mut Table<'_>) -> Option<Self> {
        let reader = table.reader;
        let name = table.name("pool");
        table.require(&["tenant", "backends"]);
        let tenant = table.located("tenant", value::name);
        let problems_before = reader.problems.count();
        let backends = table.items("backends").into_iter();
        let mut backends = backends.filter_map(|it| read_backend(reader, it)).collect();
        reader.drop_repeats("backends", &mut backends, |backend| backend.address());
        let frontends = table.set("frontends", value::endpoint);
        // What is missing from a list with a mistake in it is no second mistake.
        let lists_are_whole = reader.problems.count() == problems_before;
        let announce = table.located("announce", value::flag).filter(|it| it.value);
        if let Some(announce) = announce.as_ref().filter(|_| lists_are_whole) {
            announced::check_frontends(reader, announce.span, &frontends);
        }
        // A record of a later release may have the key, and is read without it.
        if reader.problems.skipped_keys.is_none()
            && let Some(span) = table.discard("backup")
        {
            let fault = Fault::new("backup is a key of a backend, not of a pool");
            let example =
                r#"backends = ["198.18.0.11:80", { address = "198.18.0.12:80", backup = true }]"#;
            reader.report(span, fault.help(format!("write {example}")));
        }
        let balance = table.get("balance", value::keyword(BALANCES));
        let min_healthy = table.get("min_healthy", |value| match min_healthy(value)? {
            MinHealthy::Count(count @ 2..) if lists_are_whole => reachable(count, &backends),
            other => Ok(other),
        });
        let (when_empty, when_stale) = read_policies(table);
        let protocol = table.get("protocol", value::keyword(PROTOCOLS));
        let (checks, protocol) = check::read(table, protocol);
        let labels = read_labels(table);
        Some(Self {
            document: Arc::clone(reader.document),
            name: name?,
            tenant: tenant?,
            protocol,
            backends,
            frontends,
            announce,
            balance: balance.unwrap_or_default(),
            min_healthy: min_healthy.unwrap_or_default(),
            when_empty,
            when_stale,
            check: WrittenChecks {
                list: checks,
                secrets: Secrets::Shown,
            },
            labels,
        })
    }

    pub(crate) fn report(&self, problems: &Problems, span: Span, fault: impl FnOnce() -> Fault) {
        let fault = || fault().of(&subject("pool", self.name()));
        problems.at_with(&self.document, span, fault);
        self.blame(problems);
    }

    /// Marks the pool as one with a problem, which need not be reported of it.
    pub(crate) fn blame(&self, problems: &Problems) {
        if !problems.blamed.borrow().contains(self.name()) {
            problems.blamed.borrow_mut().insert(self.name().to_owned());
        }
    }

    /// The spec that gave `pool`. Messages will place it in `origin`.
    pub(crate) fn of(pool: &Pool, origin: &Arc<Document>) -> Self {
        Self {
            document: Arc::clone(origin),
            name: Located::nowhere(pool.name.to_string()),
            tenant: Located::nowhere(pool.tenant.to_string()),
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
            announce: pool.announce.then_some(Located::nowhere(true)),
            balance: pool.balance,
            min_healthy: pool.min_healthy,
            when_empty: pool.when_empty,
            when_stale: pool.when_stale,
            check: WrittenChecks {
                list: pool.checks.iter().cloned().map(Located::nowhere).collect(),
                secrets: Secrets::Shown,
            },
            labels: pool.labels.clone(),
        }
    }

    pub fn to_pool(&self) -> Pool {
        self.in_tenant(self.tenant().into())
    }

    /// The pool, sharing the name of its tenant with the tenant's other pools.
    pub(crate) fn in_tenant(&self, tenant: TenantName) -> Pool {
        Pool {
            name: self.name().into(),
            tenant,
            protocol: self.protocol,
            backends: self.backends.iter().map(|it| it.value.clone()).collect(),
            frontends: self.frontends.iter().map(|it| it.value).collect(),
            announce: self.announce.is_some(),
            balance: self.balance,
            min_healthy: self.min_healthy,
            when_empty: self.when_empty,
            when_stale: self.when_stale,
            checks: self.checks().cloned().collect(),
            labels: self.labels.clone(),
        }
    }
}

/// `when_empty`, and `when_stale`, whose default it is.
pub(crate) fn read_policies(table: &mut Table<'_>) -> (Policy, Policy) {
    let when_empty = table.get("when_empty", value::keyword(POLICIES));
    let when_empty = when_empty.unwrap_or_default();
    let when_stale = table.get("when_stale", value::keyword(POLICIES));
    (when_empty, when_stale.unwrap_or(when_empty))
}

pub(crate) fn min_healthy(value: Value<'_>) -> Result<MinHealthy, Fault> {
    const FORMS: &str = "a count from 1, like 2, or a share from \"1%\" to \"100%\"";
    let text = value::text(value::as_text(value), FORMS)?;
    let number = |text: &str| Value::Text(text.to_owned().into());
    let parsed = match text.strip_suffix('%') {
        Some(percent) => value::integer(1..=100)(number(percent)).map(MinHealthy::Percent),
        None => value::integer(1..=MAX_ITEMS as u32)(number(&text)).map(MinHealthy::Count),
    };
    parsed.map_err(|_| Fault::new(format!("{} is not {FORMS}", quoted(&text))))
}

/// Refuses a count that the pool would fall short of with every backend healthy.
fn reachable(count: u32, backends: &[Located<Backend>]) -> Result<MinHealthy, Fault> {
    let enabled_in = |family| {
        let backends = backends.iter().map(|it| &it.value);
        let mut backends =
            (backends.filter(|it| Family::of(it.address().ip()) == family)).peekable();
        backends.peek()?;
        Some((backends.filter(|it| it.enabled).count(), family))
    };
    let has = match Family::BOTH
        .into_iter()
        .filter_map(enabled_in)
        .min_by_key(|it| it.0)
    {
        Some((enabled, _)) if enabled >= count as usize => return Ok(MinHealthy::Count(count)),
        Some((1, family)) => format!("1 enabled {family} backend"),
        Some((enabled, family)) => format!("{enabled} enabled {family} backends"),
        None => "no backend".to_owned(),
    };
    Err(
        Fault::new(format!("{count} can never be met: the pool has {has}")).help(
            "add backends, lower it, or give a share like \"50%\"; each family is counted apart",
        ),
    )
}

fn read_backend<'a>(reader: &'a Reader<'a>, node: Node<'a>) -> Option<Located<Backend>> {
    let value = if node.is_table() {
        reader.table("backends", node, |table| {
            table.require(&["address"]);
            let address = table.get("address", value::endpoint);
            let mac = table.get("mac", value::mac);
            let weight = table.get("weight", value::integer(1..=MAX_WEIGHT));
            let enabled = table.get("enabled", value::flag);
            let backup = table.get("backup", value::flag);
            let labels = read_labels(table);
            Some(Backend {
                endpoint: address?.into(),
                mac,
                weight: weight.unwrap_or(DEFAULT_WEIGHT),
                enabled: enabled.unwrap_or(true),
                backup: backup.unwrap_or(false),
                labels: (!labels.is_empty()).then(|| Box::new(labels)),
            })
        })?
    } else {
        Backend::from(reader.parse("backends", node, value::endpoint)?.value)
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
