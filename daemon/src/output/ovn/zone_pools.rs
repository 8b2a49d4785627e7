//! The pools of all zones, which the importer takes in one piece.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use super::pools::SECTION_LABEL;
use crate::config::Config;
use crate::imports::{Importer, Provider};

pub struct ZonePools {
    importer: Importer,
    /// By the name of their section.
    pools: Mutex<BTreeMap<String, Vec<Value>>>,
}

impl ZonePools {
    pub fn new(importer: Importer) -> Self {
        let pools = Mutex::default();
        Self { importer, pools }
    }

    fn pools(&self) -> MutexGuard<'_, BTreeMap<String, Vec<Value>>> {
        self.pools.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops the pools of sections that have gone. At a start each section has those of the last
    /// run, so that they last until its own database answers, whichever answers first.
    pub fn follow_config(&self, config: &Config) {
        let mut all = self.pools();
        for pool in self.importer.take_cached_ovn() {
            if let Some(section) = pool["labels"][SECTION_LABEL].as_str() {
                all.entry(section.to_owned()).or_default().push(pool);
            }
        }
        all.retain(|name, _| config.ovn.iter().any(|section| section.name == *name));
        self.import(&all);
    }

    pub fn set(&self, zones: Vec<(String, Vec<Value>)>) {
        let mut all = self.pools();
        all.extend(zones);
        self.import(&all);
    }

    pub fn clear(&self) {
        self.pools().clear();
    }

    fn import(&self, all: &BTreeMap<String, Vec<Value>>) {
        let pools = all.values().flatten().cloned().collect();
        self.importer.set(Provider::Ovn, pools);
    }
}
