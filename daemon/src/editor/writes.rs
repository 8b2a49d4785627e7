//! The API's writes. Each is checked, then stored, then run. `file` is the config file.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use evpulse_config::{Document, Kind, Spec};
use evpulse_engine::{Drained, Origin};

use super::objects::Objects;
use crate::failure::{Cause, Failure};
use crate::message::Named;
use crate::schema::{Action, Change, Selector};
use crate::state::objects::Drains;

type Changes = Result<Vec<Change>, Failure>;

pub fn put(objects: &mut Objects, file: &Path, named: &Named, body: Vec<u8>) -> Changes {
    let specs = (objects.catalog()).read(Some(named.kind), &Document::new("request", body)?)?;
    let mut names = specs.iter().map(|spec| spec.key().1);
    if let Some(name) = names.find(|name| *name != named.name) {
        let message = format!("the path names {:?}, and the body {name:?}", named.name);
        return Err(Failure::malformed(message));
    }
    require_writable(objects, file, named.kind, &named.name)?;
    require_generation(objects, named)?;
    apply(objects, file, specs)
}

/// Puts all of `incoming`, or none.
pub fn apply(objects: &mut Objects, file: &Path, incoming: Vec<Spec>) -> Changes {
    // A generator that failed leaves this, and success would hide that.
    if incoming.is_empty() {
        return Err(Failure::malformed(
            "there is no tenant and no pool to apply",
        ));
    }
    let (mut changes, mut changed, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for spec in &incoming {
        let (kind, name) = spec.key();
        require_writable(objects, file, kind, &name)?;
        // A name that comes twice counts as new, so that checking reports it.
        let old = objects
            .catalog()
            .spec(kind, &name)
            .filter(|_| seen.insert(spec.key()));
        let action = match old {
            None => Action::Created,
            Some(old) if old.json() == spec.json() => Action::Unchanged,
            Some(_) => Action::Updated,
        };
        changed.extend((action != Action::Unchanged).then(|| spec.clone()));
        changes.push(Change::new(kind, &name, action));
    }
    if !changed.is_empty() {
        objects.put(incoming, changed)?;
    }
    for change in &mut changes {
        change.generation = objects.generation_of(change.kind, &change.name);
    }
    Ok(changes)
}

pub fn delete(objects: &mut Objects, file: &Path, named: &Named) -> Changes {
    let (kind, name) = (named.kind, named.name.as_str());
    (objects.catalog().origin(kind, name)).ok_or_else(|| Failure::missing(kind, name))?;
    require_writable(objects, file, kind, name)?;
    require_generation(objects, named)?;
    if kind == Kind::Tenant {
        let mut users = objects.catalog().pools().filter(|it| *it.tenant == *name);
        if let Some(pool) = users.next() {
            return Err(Failure::conflict(format!(
                "tenant {name:?} still has pools ({} in all); delete them first, such as {:?}",
                users.count() + 1,
                pool.name
            )));
        }
    }
    objects.delete(kind, name)?;
    Ok(vec![Change::new(kind, name, Action::Deleted)])
}

/// Drains, or with `false` undrains.
pub fn drain(objects: &mut Objects, selector: &Selector, on: bool) -> Changes {
    match drain_listed(objects, selector, on) {
        Err(unlisted) if !on && unlisted.cause == Cause::NotFound => {
            let changes = undrain_absent(objects, selector)?;
            (!changes.is_empty()).then_some(changes).ok_or(unlisted)
        }
        changes => changes,
    }
}

/// An imported pool keeps its drains while it is away. Its tenant is not known then.
fn undrain_absent(objects: &mut Objects, selector: &Selector) -> Changes {
    let (mut changes, mut drains) = (Vec::new(), Drains::new());
    for (pool, drained) in objects.drains() {
        let is_meant =
            selector.tenant.is_none() && selector.pool.as_ref().is_none_or(|it| **it == **pool);
        let (undrained, kept): (Drained, _) =
            (drained.iter()).partition(|&&it| is_meant && selector.backend.matches(it));
        drains.extend((!undrained.is_empty()).then(|| (pool.clone(), kept)));
        changes.extend(undrained.into_iter().map(|address| Change {
            backend: Some(address),
            ..Change::new(Kind::Pool, pool, Action::Undrained)
        }));
    }
    if !drains.is_empty() {
        objects.set_drains(drains)?;
    }
    Ok(changes)
}

fn drain_listed(objects: &mut Objects, selector: &Selector, on: bool) -> Changes {
    let catalog = objects.catalog();
    let exists = |kind, name: &str| catalog.origin(kind, name).is_some();
    Failure::unless_known(&selector.pool, &selector.tenant, exists)?;
    let (mut changes, mut drains, mut tenants) = (Vec::new(), Drains::new(), BTreeSet::new());
    for pool in catalog.pools_near(selector.backend.ip()) {
        let mut drained = objects.drained(&pool.name);
        for index in selector.backends_in(pool) {
            let address = pool.backends[index].address();
            let action = match on {
                true if drained.insert(address) => Action::Drained,
                false if drained.remove(&address) => Action::Undrained,
                _ => Action::Unchanged,
            };
            let backend = Some(address);
            changes.push(Change {
                backend,
                ..Change::new(Kind::Pool, &pool.name, action)
            });
            tenants.insert(&*pool.tenant);
        }
        if drained != objects.drained(&pool.name) {
            drains.insert(pool.name.clone(), drained);
        }
    }
    if changes.is_empty() {
        return Err(Failure::unlisted(selector));
    }
    Failure::unless_one_tenant(selector, tenants)?;
    if !drains.is_empty() {
        objects.set_drains(drains)?;
    }
    Ok(changes)
}

fn require_writable(objects: &Objects, file: &Path, kind: Kind, name: &str) -> Result<(), Failure> {
    let message = match objects.catalog().origin(kind, name) {
        None | Some(Origin::Api) => return Ok(()),
        Some(Origin::File) => {
            format!(
                "{kind} {name:?} is from the config file; edit {} and reload",
                file.display()
            )
        }
        Some(origin @ (Origin::Ovn | Origin::Fleet)) => {
            format!("{kind} {name:?} is imported from {origin}; change it there")
        }
    };
    Err(Failure::new(Cause::ReadOnly, message))
}

/// The "compare" of compare-and-set.
fn require_generation(objects: &Objects, named: &Named) -> Result<(), Failure> {
    let (kind, name) = (named.kind, &named.name);
    let message = match (named.expected, objects.generation_of(kind, name)) {
        (None, _) | (Some(0), None) => return Ok(()),
        (Some(expected), Some(actual)) if expected == actual => return Ok(()),
        (Some(expected), None) => {
            format!("{kind} {name:?} does not exist, so it has no generation {expected}")
        }
        (Some(expected), Some(actual)) => {
            format!("{kind} {name:?} has generation {actual}, not {expected}; read it again")
        }
    };
    Err(Failure::conflict(message))
}
