//! `imports.json`: the pools that OVN and the fleet have offered, so that a restart goes on checking
//! them before either answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use evpulse_config::{Catalog, pool_json, restore_pool};
use evpulse_engine::{Origin, PoolName, PoolOffer};
use serde::{Deserialize, Serialize};

use super::journal::{self, Durability, Journal};

/// Each origin's pools, each as a text of JSON.
type Snapshot = BTreeMap<Origin, Vec<String>>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum SavedOffer {
    Put(String),
    Withdraw(PoolName),
    KeepOnly(BTreeSet<PoolName>),
}

/// The offers that the file holds, in order. A pool that cannot be read waits for its origin.
pub fn decode(text: &[u8]) -> serde_json::Result<Vec<(Origin, PoolOffer)>> {
    let file = journal::decode(text)?;
    let mut offers = Vec::new();
    for (origin, pools) in serde_json::from_str::<Snapshot>(file.snapshot)? {
        offers.extend(
            pools
                .into_iter()
                .map(|json| (origin, SavedOffer::Put(json))),
        );
    }
    for line in file.changes {
        offers.extend(serde_json::from_str::<Vec<_>>(line)?);
    }
    let restore = |(origin, offer): (Origin, _)| {
        let offer = match offer {
            SavedOffer::Put(json) => {
                PoolOffer::Put(Arc::new(restore_pool(&json, origin.word()).ok()?.object))
            }
            SavedOffer::Withdraw(name) => PoolOffer::Withdraw(name),
            SavedOffer::KeepOnly(names) => PoolOffer::KeepOnly(names),
        };
        Some((origin, offer))
    };
    Ok(offers.into_iter().filter_map(restore).collect())
}

pub struct ImportCache(Journal);

impl ImportCache {
    /// Gives the offers that an earlier run left.
    pub fn open(path: PathBuf) -> (Self, Vec<(Origin, PoolOffer)>) {
        let offers = fs::read(&path).ok().and_then(|text| decode(&text).ok());
        (
            Self(Journal::new(path, Durability::Cached)),
            offers.unwrap_or_default(),
        )
    }

    /// Adds `offers`, which `catalog` has taken.
    pub fn add(&mut self, offers: &[(Origin, PoolOffer)], catalog: &Catalog) {
        let saved = offers.iter().map(|(origin, offer)| {
            let offer = match offer {
                PoolOffer::Put(pool) => SavedOffer::Put(pool_json(pool)),
                PoolOffer::Withdraw(name) => SavedOffer::Withdraw(name.clone()),
                PoolOffer::KeepOnly(names) => SavedOffer::KeepOnly(names.clone()),
            };
            (*origin, offer)
        });
        self.write(Some(saved.collect()), catalog);
    }

    /// Leaves only a snapshot, which every release can read, if there is a file at all.
    pub fn compact(&mut self, catalog: &Catalog) {
        if self.0.path().exists() {
            self.write(None, catalog);
        }
    }

    fn write(&mut self, line: Option<Vec<(Origin, SavedOffer)>>, catalog: &Catalog) {
        let snapshot = || {
            let mut snapshot = Snapshot::new();
            for (origin, pool) in catalog.offered() {
                snapshot.entry(origin).or_default().push(pool_json(pool));
            }
            snapshot
        };
        if let Err(error) = self.0.update(line.as_ref(), snapshot) {
            let path = self.0.path().display();
            tracing::warn!("cannot write {path}: {error}; a restart will wait for imported pools");
        }
    }
}
