//! Tenants and pools one by one, as the API takes them and as they are stored.

use std::fmt;
use std::sync::Arc;

use evpulse_engine::Pool;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::check::Secrets;
use crate::document::Document;
use crate::draft::Draft;
use crate::error::{ConfigErrors, Fault, Problems};
use crate::pool::PoolSpec;
use crate::settings::read_version;
use crate::table::{Table, read_document};
use crate::tenant::TenantSpec;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Tenant,
    Pool,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A tenant or a pool.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Spec {
    Tenant(TenantSpec),
    Pool(PoolSpec),
}

/// What was read back from storage, which a newer release may have written.
pub struct Restored<T> {
    pub object: T,
    /// The keys that this release does not know, each in quotes. They are left out of `object`.
    pub unknown_keys: Vec<String>,
}

fn restore<T>(
    json: &str,
    origin: &str,
    read: impl FnOnce(&mut Table<'_>) -> Option<T>,
) -> Result<Restored<T>, ConfigErrors> {
    let mut problems = Problems::skipping_unknown_keys();
    let object = read_document(&Document::new(origin, json.into())?, &problems, read);
    let unknown_keys = problems
        .skipped_keys
        .take()
        .unwrap_or_default()
        .into_inner();
    let object = problems.finish(object)?;
    Ok(Restored {
        object,
        unknown_keys,
    })
}

impl Spec {
    /// The keys of one object of `kind`, or else what an included file may hold.
    pub(crate) fn read(kind: Option<Kind>, top: &mut Table<'_>) -> Option<Vec<Self>> {
        match kind {
            Some(Kind::Tenant) => Some(vec![Self::Tenant(TenantSpec::read(top)?)]),
            Some(Kind::Pool) => Some(vec![Self::Pool(PoolSpec::read(top)?)]),
            None => {
                read_version(top);
                let (tenants, pools) = Draft::read_objects(top);
                let tenants = tenants.into_iter().map(Self::Tenant);
                Some(tenants.chain(pools.into_iter().map(Self::Pool)).collect())
            }
        }
    }

    /// Reads back what [`Self::json`] gave. Messages will place it in `origin`.
    pub fn restore(
        kind: Kind,
        json: &str,
        origin: &Arc<Document>,
    ) -> Result<Restored<Self>, ConfigErrors> {
        restore(json, &origin.name, |top| {
            let mut spec = Self::read(Some(kind), top)?.pop()?;
            match &mut spec {
                Self::Tenant(tenant) => tenant.document = origin.clone(),
                Self::Pool(pool) => pool.document = origin.clone(),
            }
            Some(spec)
        })
    }

    /// What tells it from every other object.
    pub fn key(&self) -> (Kind, String) {
        match self {
            Self::Tenant(tenant) => (Kind::Tenant, tenant.name().to_owned()),
            Self::Pool(pool) => (Kind::Pool, pool.name().to_owned()),
        }
    }

    /// Decides whether [`Self::json`] gives each header's value and `send`, or a placeholder.
    #[must_use]
    pub fn with_secrets(mut self, secrets: Secrets) -> Self {
        if let Self::Pool(pool) = &mut self {
            pool.check.secrets = secrets;
        }
        self
    }

    /// As JSON, with every default filled in.
    pub fn json(&self) -> String {
        serde_json::to_string(self).expect("a spec's keys are all text")
    }
}

/// A pool as JSON, with every default filled in.
pub fn pool_json(pool: &Pool) -> String {
    Spec::Pool(PoolSpec::of(pool, &Document::label(String::new()))).json()
}

/// Reads back what [`pool_json`] gave. Messages call it `origin`.
pub fn restore_pool(json: &str, origin: &str) -> Result<Restored<Pool>, ConfigErrors> {
    restore(json, origin, |top| Some(PoolSpec::read(top)?.to_pool()))
}

/// The pools of a document that is applied to a fleet, and so holds nothing else.
pub fn read_fleet_pools(document: &Arc<Document>) -> Result<Vec<Pool>, ConfigErrors> {
    let problems = Problems::default();
    let pools = read_document(document, &problems, |top| {
        let reader = top.reader;
        read_version(top);
        if let Some(node) = top.node("tenant") {
            let fault = Fault::new("a tenant belongs to a host, not to the fleet");
            reader.report(node.span(), fault.help("apply it on each host"));
        }
        let nodes = top.items("pool").into_iter();
        let specs = nodes.filter_map(|node| reader.table("pool", node, PoolSpec::read));
        let specs: Vec<_> = specs.collect();
        let mut names = specs.iter().map(|spec| spec.name.clone()).collect();
        reader.drop_repeats("pool", &mut names, String::clone);
        Some(specs.iter().map(PoolSpec::to_pool).collect())
    });
    problems.finish(pools)
}
