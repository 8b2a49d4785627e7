//! The pools of all zones, and the offers that follow from a change to them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use evpulse_config::Ovn;
use evpulse_engine::{Pool, PoolName, PoolOffer};

use super::pools::SECTION_LABEL;
use crate::output::Importer;

type Sections = BTreeMap<String, BTreeMap<PoolName, Arc<Pool>>>;

pub struct ZonePools {
    importer: Importer,
    /// By the name of their section.
    sections: Mutex<Sections>,
}

impl ZonePools {
    /// Each section starts with those of `imported` that it gave the last run, so that they last
    /// until its own database answers, whichever answers first.
    pub fn new(importer: Importer, imported: Vec<Arc<Pool>>) -> Self {
        let mut sections = Sections::new();
        for pool in imported {
            if let Some(section) = pool.labels.get(SECTION_LABEL).cloned() {
                sections
                    .entry(section)
                    .or_default()
                    .insert(pool.name.clone(), pool);
            }
        }
        let sections = Mutex::new(sections);
        Self { importer, sections }
    }

    fn sections(&self) -> MutexGuard<'_, Sections> {
        self.sections.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Withdraws the pools of sections that have gone, and offers the others again.
    pub fn follow_config(&self, configured: &[Ovn]) {
        let mut sections = self.sections();
        sections.retain(|name, _| configured.iter().any(|section| section.name == *name));
        let pools = || sections.values().flat_map(BTreeMap::values);
        let kept = PoolOffer::KeepOnly(pools().map(|it| it.name.clone()).collect());
        (self.importer)(pools().cloned().map(PoolOffer::Put).chain([kept]).collect());
    }

    /// Makes `pools` those of a section, and offers what differs.
    pub fn set(&self, section: &str, pools: impl Iterator<Item = Pool>) {
        let (mut sections, mut offers) = (self.sections(), Vec::new());
        let known = sections.entry(section.to_owned()).or_default();
        let mut old = std::mem::take(known);
        for pool in pools {
            let pool = old
                .remove(&pool.name)
                .filter(|old| **old == pool)
                .unwrap_or_else(|| {
                    let pool = Arc::new(pool);
                    offers.push(PoolOffer::Put(pool.clone()));
                    pool
                });
            known.insert(pool.name.clone(), pool);
        }
        offers.extend(old.into_keys().map(PoolOffer::Withdraw));
        if !offers.is_empty() {
            (self.importer)(offers);
        }
    }
}
