//! Pools that another system defines, on their way from whoever reads them to the editor.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::api::Job;
use crate::config::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Provider {
    Ovn,
    Fleet,
}

crate::status::display_as_serialized!(Provider);

impl Provider {
    pub const ALL: [Self; 2] = [Self::Ovn, Self::Fleet];

    pub fn is_configured(self, config: &Config) -> bool {
        match self {
            Self::Ovn => !config.ovn.is_empty(),
            Self::Fleet => config.fleet.is_some(),
        }
    }
}

/// Each provider's pools, written as for the API.
pub type Offers = BTreeMap<Provider, Vec<Value>>;

#[derive(Debug, Default)]
struct Shelf {
    offers: Offers,
    /// What OVN offered the last run, until its output has taken it.
    cached_ovn: Vec<String>,
    refusals: Vec<String>,
}

/// The default one has no editor behind it, and its offers go nowhere.
#[derive(Clone, Debug, Default)]
pub struct Importer {
    shelf: Arc<Mutex<Shelf>>,
    editor: Option<mpsc::Sender<Job>>,
}

impl Importer {
    pub fn new(editor: mpsc::Sender<Job>) -> Self {
        Self {
            shelf: Arc::default(),
            editor: Some(editor),
        }
    }

    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces all pools of `provider`. It never waits: they show in a later config.
    pub fn set(&self, provider: Provider, pools: Vec<Value>) {
        self.shelf().offers.insert(provider, pools);
        if let Some(editor) = &self.editor {
            // An editor whose queue is full looks at the shelf after its next job.
            let _ = editor.try_send(Job::Import);
        }
    }

    pub fn keep_cached_ovn(&self, pools: Vec<String>) {
        self.shelf().cached_ovn = pools;
    }

    /// The pools that run until OVN's output offers others. It can be had once.
    pub fn take_cached_ovn(&self) -> Vec<Value> {
        let pools = std::mem::take(&mut self.shelf().cached_ovn);
        pools
            .iter()
            .filter_map(|it| serde_json::from_str(it).ok())
            .collect()
    }

    /// What has been offered since the last call.
    pub fn take(&self) -> Offers {
        std::mem::take(&mut self.shelf().offers)
    }

    /// Why some of the pools are not running.
    pub fn refusals(&self) -> Vec<String> {
        self.shelf().refusals.clone()
    }

    pub fn refuse(&self, refusals: Vec<String>) {
        self.shelf().refusals = refusals;
    }
}
