//! Pools as a fleet passes them around.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::document::Document;
use super::error::{ConfigErrors, Fault, Problems};
use super::model::Pool;
use super::pool::PoolSpec;
use super::settings::read_version;
use super::table::read_document;

/// A pool apart from any host's config.
#[derive(Clone, Debug, PartialEq)]
pub struct Definition {
    pub tenant: String,
    /// Its `tenant` means nothing.
    pub pool: Pool,
    /// See [`shape`].
    pub shape: u64,
}

/// The same for two pools exactly if each backend's result in one holds for the backend at that
/// place in the other. It may differ between builds.
pub fn shape(tenant: &str, pool: &Pool) -> u64 {
    let mut hasher = DefaultHasher::new();
    (tenant, &pool.check).hash(&mut hasher);
    for backend in &pool.backends {
        (backend.address, backend.mac, backend.enabled).hash(&mut hasher);
    }
    hasher.finish()
}

impl Definition {
    pub fn new(tenant: &str, pool: &Pool) -> Self {
        Self {
            tenant: tenant.to_owned(),
            shape: shape(tenant, pool),
            pool: Pool {
                tenant: 0,
                ..pool.clone()
            },
        }
    }

    pub fn of(spec: &PoolSpec) -> Self {
        Self::new(spec.tenant(), &spec.in_tenant(0))
    }

    pub fn spec(&self) -> PoolSpec {
        PoolSpec::of(&self.pool, &self.tenant, &Document::label(String::new()))
    }

    /// The pools of a document that holds nothing else.
    pub fn read_all(document: &Arc<Document>) -> Result<Vec<Self>, ConfigErrors> {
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
            Some(specs.iter().map(Self::of).collect())
        });
        problems.finish(pools)
    }
}
