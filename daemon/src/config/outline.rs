//! Changing a running config object by object, without keeping the text that it came from.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::assemble::assemble;
use super::document::Document;
use super::draft::Draft;
use super::error::{ConfigErrors, Problems};
use super::model::Config;
use super::pool::PoolSpec;
use super::quota;
use super::settings::{Settings, read_version};
use super::table::{Table, read_document};
use super::tenant::TenantSpec;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Tenant,
    Pool,
}

/// A tenant or a pool.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Spec {
    Tenant(TenantSpec),
    Pool(PoolSpec),
}

impl Spec {
    /// Reads a document that holds the keys of one object.
    pub fn parse(kind: Kind, document: &Arc<Document>) -> Result<Self, ConfigErrors> {
        match kind {
            Kind::Tenant => TenantSpec::parse(document).map(Self::Tenant),
            Kind::Pool => PoolSpec::parse(document).map(Self::Pool),
        }
    }

    /// The keys of one object of `kind`, or else what an included file may hold.
    fn read(kind: Option<Kind>, top: &mut Table<'_>) -> Option<Vec<Self>> {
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

    /// Reads back what a spec serialized to. Messages will place it in `origin`.
    pub fn restore(kind: Kind, json: &str, origin: &Arc<Document>) -> Result<Self, ConfigErrors> {
        let mut spec = Self::parse(kind, &Document::new(&origin.name, json.into())?)?;
        match &mut spec {
            Self::Tenant(tenant) => tenant.document = origin.clone(),
            Self::Pool(pool) => pool.document = origin.clone(),
        }
        Ok(spec)
    }

    /// What tells it from every other object.
    pub fn key(&self) -> (Kind, String) {
        match self {
            Self::Tenant(tenant) => (Kind::Tenant, tenant.name().to_owned()),
            Self::Pool(pool) => (Kind::Pool, pool.name().to_owned()),
        }
    }

    /// As JSON, with every default filled in.
    pub fn json(&self) -> String {
        json(self)
    }
}

fn json(spec: &impl Serialize) -> String {
    serde_json::to_string(spec).expect("a spec's keys are all text")
}

/// What a [`Config`] lacks of the draft that it was assembled from. Pools, which are the bulk of a
/// draft, can be had back from the config.
#[derive(Clone, Debug)]
pub struct Outline {
    settings: Settings,
    /// Each of the config's tenants, in JSON.
    tenants: Vec<String>,
}

impl Outline {
    pub fn of(draft: &Draft) -> Self {
        Self {
            settings: draft.settings.clone(),
            tenants: draft.tenants.iter().map(json).collect(),
        }
    }

    /// The objects of `config` for which `origin` gives a document to place messages in.
    pub fn specs<'a>(
        &self,
        config: &Config,
        origin: impl Fn(Kind, &str) -> Option<&'a Arc<Document>>,
    ) -> Result<Vec<Spec>, ConfigErrors> {
        let mut specs = Vec::new();
        for (tenant, json) in config.tenants.iter().zip(&self.tenants) {
            if let Some(origin) = origin(Kind::Tenant, &tenant.name) {
                specs.push(Spec::restore(Kind::Tenant, json, origin)?);
            }
        }
        for pool in &config.pools {
            if let Some(origin) = origin(Kind::Pool, &pool.name) {
                let tenant = &config.tenants[pool.tenant].name;
                specs.push(Spec::Pool(PoolSpec::of(pool, tenant, origin)));
            }
        }
        Ok(specs)
    }

    /// Reads one object of `kind`, or else several. If a value is wrong, it also reports how the
    /// rest would clash with the `running` objects, as is done for a file.
    pub fn read(
        &self,
        kind: Option<Kind>,
        document: &Arc<Document>,
        running: impl FnOnce() -> Result<Vec<Spec>, ConfigErrors>,
    ) -> Result<Vec<Spec>, ConfigErrors> {
        let problems = Problems::default();
        let incoming = read_document(document, &problems, |top| Spec::read(kind, top));
        if let Some(incoming) = incoming.as_ref().filter(|_| problems.count() > 0) {
            let replaced: HashSet<_> = incoming.iter().map(Spec::key).collect();
            let mut specs = running()?;
            specs.retain(|spec| !replaced.contains(&spec.key()));
            specs.extend_from_slice(incoming);
            assemble(&self.draft(specs), &problems);
        }
        problems.finish(incoming)
    }

    /// The config that these settings make with `specs` for its objects.
    pub fn assemble(&self, specs: Vec<Spec>) -> Result<(Self, Config), ConfigErrors> {
        let draft = self.draft(specs);
        Ok((Self::of(&draft), draft.assemble()?))
    }

    /// The config that `own` makes with as many of `imports` as fit, and why the others do not. At a
    /// limit, the `seated` ones keep their place.
    pub fn admit(
        &self,
        own: Vec<Spec>,
        mut imports: Vec<PoolSpec>,
        seated: impl Fn(&str) -> bool,
    ) -> (Option<Config>, Vec<String>) {
        let mut draft = self.draft(own);
        let first = draft.pools.len();
        let mut causes = Vec::new();
        loop {
            let mut queue: Vec<_> = imports.iter().collect();
            queue.sort_by_key(|pool| !seated(pool.name()));
            let excess = quota::excess(&draft, queue.into_iter());
            let fitting = imports.iter().filter(|it| !excess.contains_key(it.name()));
            draft.pools.extend(fitting.cloned());
            let problems = Problems::default();
            let config = assemble(&draft, &problems);
            let blamed = problems.blamed.take();
            match problems.finish(config) {
                Ok(config) => {
                    causes.extend(imports.iter().filter_map(|pool| {
                        let (name, limit) = excess.get_key_value(pool.name())?;
                        Some(format!("pool {name:?} would exceed {limit}"))
                    }));
                    return (Some(config), causes);
                }
                Err(errors) => causes.extend(errors.lines()),
            }
            draft.pools.truncate(first);
            let count = imports.len();
            imports.retain(|pool| !blamed.contains(pool.name()));
            if imports.len() == count {
                return (None, causes);
            }
        }
    }

    fn draft(&self, specs: Vec<Spec>) -> Draft {
        let mut draft = Draft {
            settings: self.settings.clone(),
            tenants: Vec::new(),
            pools: Vec::new(),
        };
        for spec in specs {
            match spec {
                Spec::Tenant(tenant) => draft.tenants.push(tenant),
                Spec::Pool(pool) => draft.pools.push(pool),
            }
        }
        draft
    }
}
