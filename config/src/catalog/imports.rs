//! Imported pools. They run beside the host's own, and one that does not fit is left out, so that
//! neither OVN nor the fleet can make the config invalid.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use evpulse_engine::{ConfigChange, Listing, Origin, Pool, PoolName, PoolOffer};

use super::{Catalog, is_imported};
use crate::draft::Draft;
use crate::error::Problems;
use crate::model::HostSettings;
use crate::pool::PoolSpec;
use crate::quota;

/// Of the pools that are left out, this many get a warning each.
pub(super) const SHOWN_WARNINGS: usize = 5;

struct Offer {
    pool: Arc<Pool>,
    /// At a limit, the pools that were offered first get the room.
    number: u64,
}

#[derive(Default)]
pub(super) struct Imports {
    /// If both offer a pool of one name, OVN's runs.
    offers: BTreeMap<(PoolName, Origin), Offer>,
    count: u64,
    /// Those that do not fit, and why some of them do not.
    refused: BTreeSet<PoolName>,
    causes: Vec<String>,
    /// OVN's pools in tenants that only other hosts of the fleet have. The node declares them.
    foreign: HashMap<PoolName, Arc<Pool>>,
}

pub(super) fn is_configured(origin: Origin, host: &HostSettings) -> bool {
    match origin {
        Origin::Ovn => !host.ovn.is_empty(),
        Origin::Fleet => host.fleet.is_some(),
        Origin::File | Origin::Api => false,
    }
}

impl Imports {
    pub fn any(&self) -> bool {
        !self.offers.is_empty()
    }

    fn get(&self, name: &PoolName) -> Option<(Origin, &Offer)> {
        let offer = |origin| Some((origin, self.offers.get(&(name.clone(), origin))?));
        offer(Origin::Ovn).or_else(|| offer(Origin::Fleet))
    }

    /// One of the host's own pools takes this name. Gives it back if an imported pool has it too.
    pub fn displace(&mut self, name: &PoolName) -> Option<PoolName> {
        self.foreign.remove(name);
        self.get(name).map(|_| name.clone())
    }

    /// Drops the offers of an origin that is no longer configured, and gives the names of all.
    pub fn keep_configured(&mut self, host: &HostSettings) -> BTreeSet<PoolName> {
        let names = self.offers.keys().map(|it| it.0.clone()).collect();
        self.offers.retain(|key, _| is_configured(key.1, host));
        names
    }
}

impl Catalog {
    /// Whether OVN or a fleet may yet bring a pool that is not here.
    pub fn may_import(&self) -> bool {
        [Origin::Ovn, Origin::Fleet]
            .into_iter()
            .any(|it| is_configured(it, &self.host))
    }

    /// Every pool that has been offered, whether or not it runs, oldest first.
    pub fn offered(&self) -> Vec<(Origin, &Arc<Pool>)> {
        let mut offers: Vec<_> = self.imports.offers.iter().collect();
        offers.sort_by_key(|(_, offer)| offer.number);
        offers
            .into_iter()
            .map(|(key, offer)| (key.1, &offer.pool))
            .collect()
    }

    /// Why some imported pools are not running.
    pub(super) fn import_warnings(&self) -> Vec<String> {
        let causes = &self.imports.causes;
        let shown = causes.iter().take(SHOWN_WARNINGS);
        let shown = shown.map(|cause| format!("an imported pool is not checked: {cause}"));
        let more =
            (causes.len() > SHOWN_WARNINGS).then(|| "more imported pools are not checked".into());
        shown.chain(more).collect()
    }

    /// Takes offers, and gives what has changed.
    pub fn import(&mut self, offers: Vec<(Origin, PoolOffer)>) -> Vec<ConfigChange> {
        let (imports, mut changed, mut frees_room) = (&mut self.imports, BTreeSet::new(), false);
        for (origin, offer) in offers {
            let withdrawn: Vec<_> = match offer {
                _ if !is_configured(origin, &self.host) => continue,
                PoolOffer::Put(pool) => {
                    let key = (pool.name.clone(), origin);
                    let old = imports.offers.get(&key);
                    if old.is_none_or(|old| old.pool != pool) {
                        frees_room |= old.is_some();
                        imports.count += 1;
                        let number = old.map_or(imports.count, |old| old.number);
                        changed.insert(pool.name.clone());
                        imports.offers.insert(key, Offer { pool, number });
                    }
                    continue;
                }
                PoolOffer::Withdraw(name) => vec![(name, origin)],
                PoolOffer::KeepOnly(kept) => (imports.offers.keys())
                    .filter(|key| key.1 == origin && !kept.contains(&key.0))
                    .cloned()
                    .collect(),
            };
            for key in withdrawn {
                frees_room |= imports.offers.remove(&key).is_some();
                changed.insert(key.0);
            }
        }
        self.admit(changed, frees_room)
    }

    /// Decides anew whether the imported pools with these names run. With `retry`, it also tries
    /// those that did not fit before.
    pub(super) fn admit(
        &mut self,
        mut names: BTreeSet<PoolName>,
        retry: bool,
    ) -> Vec<ConfigChange> {
        if retry {
            names.append(&mut self.imports.refused);
            self.imports.causes.clear();
        }
        let (mut candidates, mut changes) = (Vec::new(), Vec::new());
        for name in &names {
            let is_own = self
                .pools
                .get(name)
                .is_some_and(|it| !is_imported(it.listing));
            let is_foreign = |offer: &Offer| {
                self.host.fleet.is_some() && !self.tenants.contains_key(&offer.pool.tenant)
            };
            let mut foreign = None;
            match self.imports.get(name) {
                Some((origin, offer)) if !is_foreign(offer) => {
                    candidates.push((offer.number, origin, offer.pool.clone()));
                }
                Some((Origin::Ovn, offer)) if !is_own => foreign = Some(offer.pool.clone()),
                Some(_) if is_own => drop(self.imports.refused.insert(name.clone())),
                _ => {}
            }
            let was_foreign = self.imports.foreign.remove(name);
            if was_foreign != foreign {
                changes.push(match foreign.clone() {
                    Some(pool) => ConfigChange::PutPool(pool, listing(Origin::Ovn)),
                    None => ConfigChange::RemovePool(name.clone()),
                });
            }
            self.imports
                .foreign
                .extend(foreign.map(|pool| (name.clone(), pool)));
        }
        candidates.sort_by_key(|it| it.0);
        let admitted = self.fitting(&names, &candidates);
        for (_, origin, pool) in candidates {
            match admitted.contains(&pool.name) {
                true => changes.extend(self.put_pool(pool, listing(origin))),
                false => drop(self.imports.refused.insert(pool.name.clone())),
            }
        }
        for name in names.difference(&admitted) {
            if self
                .pools
                .get(name)
                .is_some_and(|it| is_imported(it.listing))
            {
                let removal = self.remove_pool(name);
                changes.extend(removal.filter(|_| !self.imports.foreign.contains_key(name)));
            }
        }
        changes
    }

    /// Those of `candidates` that fit beside the host's own pools and the imported ones that are not
    /// among `names`. At a limit, the ones that are running keep their place.
    fn fitting(
        &mut self,
        names: &BTreeSet<PoolName>,
        candidates: &[(u64, Origin, Arc<Pool>)],
    ) -> BTreeSet<PoolName> {
        if candidates.is_empty() {
            return BTreeSet::new();
        }
        let scope = self.scope(candidates.iter().map(|it| &*it.2)).into_iter();
        let settled =
            scope.filter(|it| !(is_imported(it.listing) && names.contains(&it.pool.name)));
        let pools: Vec<_> = settled.map(|it| self.pool_spec(it)).collect();
        let spec = |it: &(_, _, Arc<Pool>)| PoolSpec::of(&it.2, &self.document(it.1));
        let imports: Vec<_> = candidates.iter().map(spec).collect();
        let tenants = self.tenants_named(pools.iter().chain(&imports).map(PoolSpec::tenant));
        let draft = Draft {
            settings: self.settings.clone(),
            tenants: tenants.into_iter().map(|it| it.spec.clone()).collect(),
            pools,
        };
        let (fitting, causes) = fit(draft, imports, |name| self.pools.get(name).is_some());
        self.imports.causes.extend(causes);
        self.imports.causes.truncate(SHOWN_WARNINGS + 1);
        fitting
    }
}

/// Imported pools are listed by name.
fn listing(origin: Origin) -> Listing {
    Listing { origin, rank: 0 }
}

/// As many of `imports` as make a valid config with `draft`, and why the others do not.
fn fit(
    mut draft: Draft,
    mut imports: Vec<PoolSpec>,
    is_running: impl Fn(&str) -> bool,
) -> (BTreeSet<PoolName>, Vec<String>) {
    let (first, mut causes) = (draft.pools.len(), Vec::new());
    loop {
        let mut queue: Vec<_> = imports.iter().collect();
        queue.sort_by_key(|pool| !is_running(pool.name()));
        let excess = quota::excess(
            &draft.settings,
            (&draft.tenants, &draft.pools),
            queue.into_iter(),
        );
        let fitting = imports.iter().filter(|it| !excess.contains_key(it.name()));
        draft.pools.extend(fitting.cloned());
        let problems = Problems::default();
        let config = draft.check(&problems);
        let blamed = problems.blamed.take();
        let tried = draft.pools.split_off(first);
        match problems.finish(config) {
            Ok(_) => {
                causes.extend(imports.iter().filter_map(|pool| {
                    let (name, limit) = excess.get_key_value(pool.name())?;
                    Some(format!("pool {name:?} would exceed {limit}"))
                }));
                return (tried.iter().map(|it| it.name().into()).collect(), causes);
            }
            Err(errors) => causes.extend(errors.lines()),
        }
        let count = imports.len();
        imports.retain(|pool| !blamed.contains(pool.name()));
        if imports.len() == count {
            return (BTreeSet::new(), causes);
        }
    }
}
