//! Reading the config file again.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use evpulse_config::{Catalog, Kind};
use evpulse_engine::{Origin, Pool, Tenant};

use super::objects::Objects;
use crate::api::Listener;
use crate::failure::Failure;
use crate::priority;
use crate::schema::{Action, Change};

/// A file that is refused changes nothing.
pub fn reload(
    objects: &mut Objects,
    path: &Path,
    listener: &mut Listener,
) -> Result<Vec<Change>, Failure> {
    let loaded = evpulse_config::load_with(path, priority::lower)
        .map_err(|errors| Failure::invalid("the config file is not valid", errors))?;
    let listen = loaded.config.host.http.listen;
    let proposal = objects.propose_file(loaded)?;
    (listener.move_to(listen)).map_err(|error| Failure::conflict(format!("{error:#}")))?;
    let old = OwnObjects::of(objects.catalog());
    objects.commit_file(proposal);
    let new = OwnObjects::of(objects.catalog());
    let mut changes = compare(Kind::Tenant, old.tenants, new.tenants);
    changes.extend(compare(Kind::Pool, old.pools, new.pools));
    Ok(changes)
}

/// Logs each cause, and gives the warning for the status.
pub fn log_refusal(Failure { body, .. }: &Failure) -> Option<String> {
    let details = body.details.iter().flat_map(|errors| errors.lines());
    let causes: Vec<_> = details.chain([body.error.clone()]).collect();
    for cause in &causes {
        tracing::error!("reload refused, and the old config keeps running: {cause}");
    }
    causes
        .first()
        .map(|cause| format!("the last reload was refused: {cause}"))
}

/// The objects that are not imported, by name.
struct OwnObjects {
    tenants: BTreeMap<String, Arc<Tenant>>,
    pools: BTreeMap<String, Arc<Pool>>,
}

impl OwnObjects {
    fn of(catalog: &Catalog) -> Self {
        let config = catalog.config();
        let pools = config.pools.into_iter().filter(|pool| {
            matches!(
                catalog.origin(Kind::Pool, &pool.name),
                Some(Origin::File | Origin::Api)
            )
        });
        Self {
            tenants: config
                .tenants
                .into_iter()
                .map(|it| (it.name.to_string(), it))
                .collect(),
            pools: pools.map(|it| (it.name.to_string(), it)).collect(),
        }
    }
}

fn compare<T: PartialEq>(
    kind: Kind,
    mut old: BTreeMap<String, T>,
    new: BTreeMap<String, T>,
) -> Vec<Change> {
    let mut actions = BTreeMap::new();
    for (name, is) in new {
        match old.remove(&name) {
            None => actions.insert(name, Action::Created),
            Some(was) if was != is => actions.insert(name, Action::Updated),
            Some(_) => None,
        };
    }
    actions.extend(old.into_keys().map(|name| (name, Action::Deleted)));
    actions
        .into_iter()
        .map(|(name, action)| Change::new(kind, &name, action))
        .collect()
}
