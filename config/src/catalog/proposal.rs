//! Checking and committing a change to the host's own objects.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use evpulse_engine::{ConfigChange, Listing, Origin, Pool, PoolName, TenantName};

use super::imports::is_configured;
use super::index::IndexedPool;
use super::{Catalog, TenantEntry, is_imported, listed};
use crate::document::Document;
use crate::draft::Draft;
use crate::error::{ConfigErrors, Problems};
use crate::load::Loaded;
use crate::model::{Config, HostSettings};
use crate::pool::PoolSpec;
use crate::settings::Settings;
use crate::spec::{Kind, Spec};
use crate::table::read_document;
use crate::tenant::TenantSpec;
use crate::tls;

/// A change that is valid, for as long as no other is committed.
#[derive(Default)]
pub struct Proposal {
    settings: Option<(Settings, Arc<HostSettings>)>,
    tenants: Vec<TenantEntry>,
    pools: Vec<(Arc<Pool>, Listing)>,
    removed_tenants: Vec<TenantName>,
    removed_pools: Vec<PoolName>,
}

impl Proposal {
    /// The settings of a config file.
    pub fn host(&self) -> Option<&Arc<HostSettings>> {
        self.settings.as_ref().map(|it| &it.1)
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.iter().map(|it| &it.0)
    }
}

/// Puts each of `incoming` in the place of the object of its name, or else at the end. A name that
/// comes twice is added the second time, and checking reports it.
fn merge<T>(objects: &mut Vec<T>, incoming: Vec<T>, name: impl Fn(&T) -> &str) {
    let names = objects.iter().map(|it| name(it).to_owned());
    let mut places: HashMap<_, _> = names.zip(0..).collect();
    for object in incoming {
        match places.remove(name(&object)) {
            Some(place) => objects[place] = object,
            None => objects.push(object),
        }
    }
}

fn split(specs: Vec<Spec>) -> (Vec<TenantSpec>, Vec<PoolSpec>) {
    let (mut tenants, mut pools) = (Vec::new(), Vec::new());
    for spec in specs {
        match spec {
            Spec::Tenant(tenant) => tenants.push(tenant),
            Spec::Pool(pool) => pools.push(pool),
        }
    }
    (tenants, pools)
}

impl Catalog {
    /// Reads one object of `kind`, or else several. If a value is wrong, it also reports how the
    /// rest would clash with the running objects, as is done for a file.
    pub fn read(
        &self,
        kind: Option<Kind>,
        document: &Arc<Document>,
    ) -> Result<Vec<Spec>, ConfigErrors> {
        let problems = Problems::default();
        let incoming = read_document(document, &problems, |top| Spec::read(kind, top));
        if let Some(incoming) = incoming.as_ref().filter(|_| problems.count() > 0) {
            self.draft_with(incoming.clone()).check(&problems);
        }
        problems.finish(incoming)
    }

    /// `incoming` among those of the host's own objects that they could clash with.
    fn draft_with(&self, incoming: Vec<Spec>) -> Draft {
        let (tenants, pools) = split(incoming);
        // A tenant that changes can make any of its pools clash with any other. A new one's
        // addresses can clash with the pools of the others in its L3VNI.
        let l3vnis: HashSet<_> = tenants.iter().filter_map(TenantSpec::l3vni).collect();
        let shares_l3vni =
            |it: &TenantEntry| it.spec.l3vni().is_some_and(|it| l3vnis.contains(&it));
        let whole = tenants
            .iter()
            .any(|it| self.tenants.contains_key(it.name()))
            || (!l3vnis.is_empty() && self.tenants.values().any(shares_l3vni));
        let scope = match whole {
            true => listed(self.pools.all()),
            false => self.scope(
                pools
                    .iter()
                    .map(PoolSpec::to_pool)
                    .collect::<Vec<_>>()
                    .iter(),
            ),
        };
        let scope = scope.into_iter().filter(|it| !is_imported(it.listing));
        let mut draft = Draft {
            settings: self.settings.clone(),
            tenants: Vec::new(),
            pools: scope.map(|it| self.pool_spec(it)).collect(),
        };
        merge(&mut draft.pools, pools, PoolSpec::name);
        let running = match tenants.is_empty() {
            true => self.tenants_named(draft.pools.iter().map(PoolSpec::tenant)),
            false => self.listed_tenants(),
        };
        draft.tenants = running.into_iter().map(|it| it.spec.clone()).collect();
        merge(&mut draft.tenants, tenants, TenantSpec::name);
        draft
    }

    /// Checks objects that the API is to store. None may have the name of another origin's object.
    pub fn propose(&mut self, incoming: Vec<Spec>) -> Result<Proposal, ConfigErrors> {
        let keys: HashSet<_> = incoming.iter().map(Spec::key).collect();
        let draft = self.draft_with(incoming);
        let config = draft.assemble()?;
        let mut proposal = Proposal::default();
        self.add_stored(&mut proposal, &draft, config, |kind, name| {
            keys.contains(&(kind, name.into()))
        });
        Ok(proposal)
    }

    /// Adds to `proposal` the objects of `config` that `are_stored`. `draft` gave `config`.
    fn add_stored(
        &mut self,
        proposal: &mut Proposal,
        draft: &Draft,
        config: Config,
        are_stored: impl Fn(Kind, &str) -> bool,
    ) {
        for (spec, tenant) in draft.tenants.iter().zip(config.tenants) {
            if are_stored(Kind::Tenant, &tenant.name) {
                proposal.tenants.push(TenantEntry {
                    listing: self.stored_listing(Kind::Tenant, &tenant.name),
                    spec: spec.placed_in(&self.store),
                    tenant,
                });
            }
        }
        for pool in config.pools {
            if are_stored(Kind::Pool, &pool.name) {
                let listing = self.stored_listing(Kind::Pool, &pool.name);
                proposal.pools.push((pool, listing));
            }
        }
    }

    /// An object keeps its place when it is replaced.
    fn stored_listing(&mut self, kind: Kind, name: &str) -> Listing {
        let origin = Origin::Api;
        let known = self.listing(kind, name).filter(|it| it.origin == origin);
        known.unwrap_or_else(|| {
            self.next_rank += 1;
            Listing {
                origin,
                rank: self.next_rank,
            }
        })
    }

    /// A tenant must have no pools left.
    pub fn propose_removal(&self, kind: Kind, name: &str) -> Proposal {
        let mut proposal = Proposal::default();
        match kind {
            Kind::Tenant => proposal.removed_tenants.push(name.into()),
            Kind::Pool => proposal.removed_pools.push(name.into()),
        }
        proposal
    }

    /// Checks a config file that is to replace the last, together with what the API has `stored`.
    pub fn propose_file(
        &mut self,
        loaded: Loaded,
        stored: Vec<Spec>,
    ) -> Result<Proposal, ConfigErrors> {
        let Loaded {
            config,
            origin,
            settings,
            tenants,
        } = loaded;
        let mut from_api = Proposal::default();
        if !stored.is_empty() {
            let keys: HashSet<_> = stored.iter().map(Spec::key).collect();
            let (stored_tenants, stored_pools) = split(stored);
            let pools = config.pools.iter().map(|pool| PoolSpec::of(pool, &origin));
            let draft = Draft {
                settings: settings.clone(),
                tenants: tenants.iter().cloned().chain(stored_tenants).collect(),
                pools: pools.chain(stored_pools).collect(),
            };
            let whole = draft.assemble()?;
            self.add_stored(&mut from_api, &draft, whole, |kind, name| {
                keys.contains(&(kind, name.into()))
            });
        }

        let listings = (0..).map(|rank| Listing {
            origin: Origin::File,
            rank,
        });
        let tenants = tenants
            .into_iter()
            .zip(config.tenants)
            .zip(listings.clone());
        let tenants = tenants.map(|((spec, tenant), listing)| TenantEntry {
            spec,
            tenant,
            listing,
        });
        let tenants: Vec<_> = tenants.chain(from_api.tenants).collect();
        let pools: Vec<_> = config
            .pools
            .into_iter()
            .zip(listings)
            .chain(from_api.pools)
            .collect();
        let kept_tenants: HashSet<_> = tenants.iter().map(|it| &it.tenant.name).collect();
        let kept_pools: HashSet<_> = pools.iter().map(|it| &it.0.name).collect();
        let own_pools = self.pools.all().filter(|it| !is_imported(it.listing));
        Ok(Proposal {
            removed_tenants: self
                .tenants
                .keys()
                .filter(|it| !kept_tenants.contains(it))
                .cloned()
                .collect(),
            removed_pools: own_pools
                .map(|it| &it.pool.name)
                .filter(|it| !kept_pools.contains(it))
                .cloned()
                .collect(),
            settings: Some((settings, config.host)),
            tenants,
            pools,
        })
    }

    /// Fails if a config file lacks a `[tls.NAME]` section that a running imported pool uses. That
    /// pool would stop running, and leave the outputs.
    pub fn require_tls_sections_of_imports(&self, loaded: &Loaded) -> Result<(), ConfigErrors> {
        let (settings, config) = (&loaded.settings, &loaded.config);
        let keeps_running = |it: &&IndexedPool| {
            it.pool.carries_data()
                && is_configured(it.listing.origin, &config.host)
                && config.tenant_of(&it.pool).is_some()
                && config.pools.iter().all(|own| own.name != it.pool.name)
        };
        let problems = Problems::default();
        if self
            .host
            .tls
            .keys()
            .any(|it| !settings.tls.contains_key(it))
        {
            let imports = listed(self.pools.all().filter(keeps_running));
            let imports: Vec<_> = imports.into_iter().map(|it| self.pool_spec(it)).collect();
            tls::check_names(&settings.tls, &imports, &problems);
        }
        problems.finish(Some(()))
    }

    /// Gives what has changed, which includes the imported pools that now fit or no longer do.
    pub fn commit(&mut self, proposal: Proposal) -> Vec<ConfigChange> {
        let mut changes = Vec::new();
        let host_changed = proposal.settings.is_some()
            || !(proposal.tenants.is_empty() && proposal.removed_tenants.is_empty());
        if let Some((settings, _)) = proposal.settings {
            self.settings = settings;
        }
        for name in proposal.removed_tenants {
            self.tenants.remove(&name);
            changes.push(ConfigChange::RemoveTenant(name));
        }
        for mut entry in proposal.tenants {
            let old = self
                .tenants
                .get(&entry.tenant.name)
                .filter(|old| old.tenant == entry.tenant);
            if let Some(old) = old {
                entry.tenant = old.tenant.clone();
            }
            if old.is_none_or(|old| old.listing != entry.listing) {
                changes.push(ConfigChange::PutTenant(entry.tenant.clone(), entry.listing));
            }
            self.tenants.insert(entry.tenant.name.clone(), entry);
        }
        let frees_room = !proposal.removed_pools.is_empty()
            || proposal
                .pools
                .iter()
                .any(|it| self.pools.get(&it.0.name).is_some());
        let mut to_readmit = BTreeSet::new();
        if !host_changed && self.imports.any() {
            let scope = self
                .scope(proposal.pools.iter().map(|it| &*it.0))
                .into_iter();
            to_readmit.extend(
                scope
                    .filter(|it| is_imported(it.listing))
                    .map(|it| it.pool.name.clone()),
            );
        }
        for name in &proposal.removed_pools {
            changes.extend(self.remove_pool(name));
        }
        for (pool, listing) in proposal.pools {
            to_readmit.extend(self.imports.displace(&pool.name));
            changes.extend(self.put_pool(pool, listing));
        }
        if host_changed {
            let host = self
                .settings
                .on_host(|name| Some(&self.tenants.get(name)?.spec));
            if host != *self.host {
                self.host = Arc::new(host);
            }
            to_readmit = self.imports.keep_configured(&self.host);
        }
        changes.extend(self.admit(to_readmit, frees_room || host_changed));
        changes
    }
}
