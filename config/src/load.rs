//! Loading a config file without keeping its text.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;

use evpulse_engine::{Pool, Tenant};

use crate::document::Document;
use crate::draft::Draft;
use crate::error::ConfigErrors;
use crate::model::Config;
use crate::settings::Settings;
use crate::tenant::TenantSpec;

/// A config file that is valid, with what it takes to check other objects against it.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    /// Where messages place its objects.
    pub(crate) origin: Arc<Document>,
    pub(crate) settings: Settings,
    /// One for each of the config's tenants.
    pub(crate) tenants: Vec<TenantSpec>,
}

impl Loaded {
    /// A copy of `config`, which `draft` gave, that shares no memory with either. Messages call it `name`.
    pub fn new(name: String, draft: &Draft, config: &Config) -> Self {
        let origin = Document::label(name);
        let copy_tenant = |it: &Arc<Tenant>| Tenant {
            name: it.name.to_string().into(),
            ..Tenant::clone(it)
        };
        let tenants: Vec<_> = config
            .tenants
            .iter()
            .map(copy_tenant)
            .map(Arc::new)
            .collect();
        let names: HashMap<_, _> = tenants.iter().map(|it| (&*it.name, &it.name)).collect();
        let copy_pool = |it: &Arc<Pool>| Pool {
            name: it.name.to_string().into(),
            tenant: names[&*it.tenant].clone(),
            ..Pool::clone(it)
        };
        Self {
            config: Config {
                host: Arc::new((*config.host).clone()),
                pools: config.pools.iter().map(copy_pool).map(Arc::new).collect(),
                tenants: tenants.clone(),
            },
            settings: draft.settings.clone(),
            tenants: draft
                .tenants
                .iter()
                .map(|it| it.placed_in(&origin))
                .collect(),
            origin,
        }
    }
}

/// Reads and checks the file at `path` and those it includes.
pub fn load(path: &Path) -> Result<Loaded, ConfigErrors> {
    load_with(path, || {})
}

/// As [`load`], on a thread that calls `prepare` first.
///
/// Parsing takes many times the memory of the result, and the allocator cannot give back a heap
/// while anything above the freed part lives. So a thread with a heap of its own does the work, and
/// frees all of it once the caller has taken a copy.
pub fn load_with(path: &Path, prepare: fn()) -> Result<Loaded, ConfigErrors> {
    let copy = |read: &Result<(Draft, Config), ConfigErrors>| match read {
        Ok((draft, config)) => Ok(Loaded::new(path.display().to_string(), draft, config)),
        Err(errors) => Err(errors.clone()),
    };
    let (lend, borrow) = mpsc::sync_channel(1);
    let (give_back, returned) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("config".into());
        let worker = worker.spawn_scoped(scope, move || {
            prepare();
            let _ = lend.send(Draft::load(path));
            drop(returned.recv());
        });
        let (Ok(worker), Ok(read)) = (worker, borrow.recv()) else {
            return copy(&Draft::load(path));
        };
        let loaded = copy(&read);
        let _ = give_back.send(read);
        let _ = worker.join();
        loaded
    })
}
