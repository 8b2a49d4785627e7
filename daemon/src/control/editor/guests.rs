//! Imported pools. They run beside the host's own, and one that does not fit is left out, so that
//! no provider can make the config invalid.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use super::writes::drains_in;
use crate::config::fleet::Definition;
use crate::config::{Config, ConfigErrors, Document, Kind, Outline, PoolSpec, Spec};
use crate::imports::{Importer, Provider};
use crate::store::Drains;

/// Of the pools that are left out, this many get a warning each.
const SHOWN: usize = 5;

pub struct Guests {
    importer: Importer,
    /// Each provider's pools, in JSON.
    offers: BTreeMap<Provider, Vec<String>>,
    /// The provider of each that runs, by name.
    admitted: HashMap<String, Provider>,
    /// Those whose tenant only other hosts of the fleet have.
    pub foreign: Vec<Definition>,
    /// A copy of `offers`, so that a restart goes on checking before the providers answer.
    cache: PathBuf,
}

impl Guests {
    pub fn open(importer: Importer, cache: PathBuf) -> Self {
        let cached = fs::read(&cache)
            .ok()
            .and_then(|it| serde_json::from_slice(&it).ok());
        Self {
            importer,
            offers: cached.unwrap_or_default(),
            admitted: HashMap::new(),
            foreign: Vec::new(),
            cache,
        }
    }

    /// Takes the providers' news. True if there was any.
    pub fn fetch(&mut self) -> bool {
        let mut changed = false;
        for (provider, pools) in self.importer.take() {
            let pools: Vec<_> = pools.iter().map(ToString::to_string).collect();
            changed |= self.offers.get(&provider) != Some(&pools);
            self.offers.insert(provider, pools);
        }
        if changed {
            self.save();
        }
        changed
    }

    fn save(&self) {
        let draft = self.cache.with_extension("new");
        let write = || {
            fs::write(&draft, serde_json::to_vec(&self.offers)?)?;
            fs::rename(&draft, &self.cache)
        };
        if let Err(error) = write() {
            let _ = fs::remove_file(&self.cache);
            let path = self.cache.display();
            tracing::warn!("cannot write {path}: {error}; a restart will wait for imported pools");
        }
    }

    /// The names of the running pools that `provider` gave.
    pub fn of(&self, provider: Provider) -> impl Iterator<Item = String> {
        let admitted = self.admitted.iter().filter(move |it| *it.1 == provider);
        admitted.map(|(name, _)| name.clone())
    }

    pub fn provider_of(&self, kind: Kind, name: &str) -> Option<Provider> {
        self.admitted
            .get(name)
            .copied()
            .filter(|_| kind == Kind::Pool)
    }

    /// The config to run: `own`, whose objects `specs` gives, and the pools that fit beside them.
    pub fn join(
        &mut self,
        (outline, own): (&Outline, &Arc<Config>),
        specs: impl FnOnce() -> Result<Vec<Spec>, ConfigErrors>,
    ) -> Arc<Config> {
        let count = self.offers.len();
        self.offers
            .retain(|provider, _| provider.is_configured(own));
        if self.offers.len() < count {
            self.save();
        }
        let (mut guests, mut causes) = (Vec::new(), Vec::new());
        self.admitted.clear();
        self.foreign.clear();
        let tenants: HashSet<_> = own.tenants.iter().map(|it| it.name.as_str()).collect();
        let is_foreign = |pool: &PoolSpec| own.fleet.is_some() && !tenants.contains(pool.tenant());
        for (&provider, pools) in &self.offers {
            let origin = Document::label(provider.to_string());
            for json in pools {
                match Spec::restore(Kind::Pool, json, &origin) {
                    Ok(Spec::Pool(pool)) if is_foreign(&pool) => {
                        let imported = provider != Provider::Fleet;
                        self.foreign.extend(imported.then(|| Definition::of(&pool)));
                    }
                    // Two providers may tell of one pool.
                    Ok(Spec::Pool(pool)) if !self.admitted.contains_key(pool.name()) => {
                        self.admitted.insert(pool.name().to_owned(), provider);
                        guests.push(pool);
                    }
                    Ok(_) => {}
                    Err(errors) => causes.extend(errors.lines()),
                }
            }
        }
        let specs = (!guests.is_empty()).then(specs).and_then(Result::ok);
        let (joined, more) = specs
            .map(|it| outline.admit(it, guests))
            .unwrap_or_default();
        let running = joined.map_or_else(|| own.clone(), Arc::new);
        let names = running.pools[own.pools.len()..]
            .iter()
            .map(|pool| &pool.name);
        self.admitted = names
            .filter_map(|name| self.admitted.remove_entry(name))
            .collect();
        causes.extend(more);
        self.tell(causes);
        running
    }

    fn tell(&self, causes: Vec<String>) {
        let shown = causes.iter().take(SHOWN);
        let mut refusals: Vec<_> = shown
            .map(|cause| format!("an imported pool is not checked: {cause}"))
            .collect();
        if causes.len() > SHOWN {
            refusals.push("more imported pools are not checked".to_owned());
        }
        let known = self.importer.refusals();
        for refusal in refusals.iter().filter(|it| !known.contains(it)) {
            tracing::warn!("{refusal}");
        }
        self.importer.refuse(refusals);
    }

    /// The drains that still have a backend in `own`, or may have one in an imported pool. Those
    /// pools come and go, such as after a reboot, and a drain must outlast that.
    pub fn drains(own: &Config, drains: &Drains) -> Drains {
        let mut kept = drains_in(own, drains);
        if Provider::ALL.iter().any(|it| it.is_configured(own)) {
            let foreign = |name: &String| own.pools.iter().all(|pool| pool.name != *name);
            kept.extend(drains.clone().into_iter().filter(|(name, _)| foreign(name)));
        }
        kept
    }
}
