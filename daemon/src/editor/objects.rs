//! The running config, kept in step with its files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use evpulse_config::{Catalog, Kind, Loaded, Proposal, Spec};
use evpulse_engine::drains::{self, DrainsByPool, PoolFate};
use evpulse_engine::{ConfigChange, Drained, Origin, Pool, PoolName};

use crate::failure::{Cause, Failure};
use crate::message::{Configuration, Offers};
use crate::state::imports::ImportCache;
use crate::state::objects::{Drains, Write};
use crate::state::{DrainFile, Store};

pub struct Objects {
    catalog: Catalog,
    store: Store,
    drain_file: DrainFile,
    imports: ImportCache,
    /// Where each pool with drains came from when it last ran.
    drained_origins: HashMap<PoolName, Origin>,
    generation: u64,
    /// What control has not been told, if there is a new generation.
    changes: Option<Vec<ConfigChange>>,
    import_warnings: Vec<String>,
}

impl Objects {
    /// Joins what is stored, and what an earlier run had imported, to the config file.
    pub fn open(loaded: Loaded, state_dir: &Path, imports: PathBuf) -> anyhow::Result<Self> {
        let (store, mut catalog, mut changes) = Store::open_with(state_dir, loaded)?;
        let (imports, offers) = ImportCache::open(imports);
        changes.extend(catalog.import(offers));
        let drains = store.index().drains().clone().into_iter();
        changes.extend(drains.map(|(pool, drained)| ConfigChange::SetDrains(pool, drained)));
        let drain_file = DrainFile::open(state_dir)?;
        changes.extend(drain_file.changes());
        let mut objects = Self {
            catalog,
            store,
            drain_file,
            imports,
            drained_origins: HashMap::new(),
            generation: 0,
            changes: None,
            import_warnings: Vec::new(),
        };
        objects.follow_file(changes);
        Ok(objects)
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The pools that OVN has offered.
    pub fn ovn_pools(&self) -> Vec<Arc<Pool>> {
        let offered = self.catalog.offered().into_iter();
        offered
            .filter(|it| it.0 == Origin::Ovn)
            .map(|it| it.1.clone())
            .collect()
    }

    /// Counts the configs that control has been given.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// `None` for an object that is not stored.
    pub fn generation_of(&self, kind: Kind, name: &str) -> Option<u64> {
        self.store.index().generation_of(&(kind, name.to_owned()))
    }

    pub fn drains(&self) -> &Drains {
        self.store.index().drains()
    }

    pub fn drained(&self, pool: &str) -> Drained {
        self.drains().get(pool).cloned().unwrap_or_default()
    }

    /// What has changed since the last call.
    pub fn take_configuration(&mut self) -> Option<Configuration> {
        let changes = self.changes.take()?;
        self.generation += 1;
        Some(Configuration {
            generation: self.generation,
            host: self.catalog.host().clone(),
            changes,
            import_warnings: self.import_warnings.clone(),
        })
    }

    /// Checks, stores and runs objects of the API: all of them, or none.
    pub fn put(&mut self, incoming: Vec<Spec>, changed: Vec<Spec>) -> Result<(), Failure> {
        let proposal = self.catalog.propose(incoming)?;
        let fates = proposal
            .pools()
            .map(|pool| (&pool.name, PoolFate::Defined(pool)));
        let drained = self.drains_after(fates);
        self.commit(
            proposal,
            Write {
                put: changed,
                drained,
                ..Write::default()
            },
        )
    }

    pub fn delete(&mut self, kind: Kind, name: &str) -> Result<(), Failure> {
        let pool = (kind == Kind::Pool).then(|| PoolName::from(name));
        let drained = self.drains_after(pool.iter().map(|it| (it, PoolFate::Removed(Origin::Api))));
        let write = Write {
            deleted: vec![(kind, name.to_owned())],
            drained,
            ..Write::default()
        };
        self.commit(self.catalog.propose_removal(kind, name), write)
    }

    /// Replaces the drains of some pools.
    pub fn set_drains(&mut self, drained: Drains) -> Result<(), Failure> {
        self.commit(
            Proposal::default(),
            Write {
                drained,
                ..Write::default()
            },
        )
    }

    /// Says whether that is a change.
    pub fn set_host_drained(&mut self, is_drained: bool) -> Result<bool, Failure> {
        let stored = self.drain_file.set_host(is_drained);
        let is_change = stored.map_err(|it| storage_failure(it.context("nothing was changed")))?;
        if is_change {
            (self.changes.get_or_insert_default()).push(ConfigChange::SetHostDrained(is_drained));
        }
        Ok(is_change)
    }

    /// They are in force already, whatever the disk says.
    pub fn store_fleet_drains(&mut self, drains: Arc<DrainsByPool>) {
        if let Err(error) = self.drain_file.set_fleet(drains) {
            tracing::error!(
                "{error:#}; a restart will not know the fleet's drains until etcd answers"
            );
        }
    }

    fn commit(&mut self, proposal: Proposal, write: Write) -> Result<(), Failure> {
        self.store
            .write(&write, &self.catalog)
            .map_err(storage_failure)?;
        let changes = self.catalog.commit(proposal);
        self.queue_drains(write.drained);
        self.follow(changes);
        Ok(())
    }

    /// Checks a config file against the stored objects.
    pub fn propose_file(&mut self, loaded: Loaded) -> Result<Proposal, Failure> {
        let in_use = "the config file lacks a section that an imported pool uses; keep it until \
                      that pool is changed or deleted";
        (self.catalog.require_tls_sections_of_imports(&loaded))
            .map_err(|errors| Failure::invalid(in_use, errors))?;
        let stored = self.catalog.stored().collect();
        (self.catalog.propose_file(loaded, stored)).map_err(|errors| self.store.clash(errors))
    }

    pub fn commit_file(&mut self, proposal: Proposal) {
        let changes = self.catalog.commit(proposal);
        self.follow_file(changes);
    }

    pub fn import(&mut self, offers: Offers) {
        if offers.is_empty() {
            return;
        }
        let changes = self.catalog.import(offers.clone());
        self.imports.add(&offers, &self.catalog);
        if !changes.is_empty() || self.catalog.warnings() != self.import_warnings {
            self.follow(changes);
        }
    }

    /// A config file also decides whether anything can still import a pool that is missing.
    fn follow_file(&mut self, changes: Vec<ConfigChange>) {
        self.follow(changes);
        self.imports.compact(&self.catalog);
        let fate = PoolFate::Unknown {
            may_be_imported: self.catalog.may_import(),
        };
        let drained = self.store.index().drains().keys();
        let missing = drained.filter(|name| self.catalog.pool(name).is_none());
        self.drop_drains(self.drains_after(missing.map(|name| (name, fate))));
    }

    /// Queues what the catalog has changed, and the drains that go with it.
    fn follow(&mut self, changes: Vec<ConfigChange>) {
        let mut fates = HashMap::new();
        for change in &changes {
            match change {
                ConfigChange::PutPool(pool, listing) if self.has_drains(&pool.name) => {
                    self.drained_origins
                        .insert(pool.name.clone(), listing.origin);
                    fates.insert(&pool.name, PoolFate::Defined(pool));
                }
                ConfigChange::RemovePool(name) => {
                    let origin = self.drained_origins.remove(name);
                    fates.extend(origin.map(|origin| (name, PoolFate::Removed(origin))));
                }
                _ => {}
            }
        }
        let drained = self.drains_after(fates.into_iter());
        self.changes.get_or_insert_default().extend(changes);
        self.drop_drains(drained);

        let known = std::mem::replace(&mut self.import_warnings, self.catalog.warnings());
        for warning in self.import_warnings.iter().filter(|it| !known.contains(it)) {
            tracing::warn!("{warning}");
        }
    }

    fn has_drains(&self, pool: &str) -> bool {
        self.store.index().drains().contains_key(pool)
    }

    /// The remaining drains of those pools that lose some.
    fn drains_after<'a>(
        &self,
        fates: impl Iterator<Item = (&'a PoolName, PoolFate<'a>)>,
    ) -> Drains {
        let changed = fates.filter_map(|(name, fate)| {
            let drained = self.store.index().drains().get(name)?;
            let remaining = drains::remaining(drained, fate);
            (remaining != *drained).then(|| (name.clone(), remaining))
        });
        changed.collect()
    }

    /// A full disk is no reason to refuse the change that ends these drains.
    fn drop_drains(&mut self, drained: Drains) {
        if !drained.is_empty() {
            let write = Write {
                drained,
                ..Write::default()
            };
            self.store.write_or_defer(&write, &self.catalog);
            self.queue_drains(write.drained);
        }
    }

    fn queue_drains(&mut self, drains: Drains) {
        for (pool, drained) in drains {
            match self
                .catalog
                .origin(Kind::Pool, &pool)
                .filter(|_| !drained.is_empty())
            {
                Some(origin) => self.drained_origins.insert(pool.clone(), origin),
                None => self.drained_origins.remove(&pool),
            };
            (self.changes.get_or_insert_default()).push(ConfigChange::SetDrains(pool, drained));
        }
    }

    pub fn compact(&mut self) {
        self.store.compact(&self.catalog, false);
    }

    /// Leaves each file as one snapshot, so that an older release can start from it.
    pub fn close(&mut self) {
        self.store.compact(&self.catalog, true);
        self.imports.compact(&self.catalog);
    }
}

fn storage_failure(error: anyhow::Error) -> Failure {
    tracing::error!("{error:#}");
    Failure::new(Cause::Storage, format!("{error:#}"))
}
