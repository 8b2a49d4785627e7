//! Gathering the settings, tenants and pools of a config file and the files it includes.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use crate::assemble::assemble;
use crate::backups;
use crate::document::Document;
use crate::error::{ConfigErrors, Fault, Problems};
use crate::files::Files;
use crate::model::Config;
use crate::pool::PoolSpec;
use crate::settings::{Settings, read_version};
use crate::table::{Table, read_document};
use crate::tenant::TenantSpec;
use crate::{announced, include};

/// A config as it is written. Tenants and pools from elsewhere may be added before
/// [`Self::assemble`]. It holds on to the text of its documents, and serializes to a JSON config
/// with every default filled in and nothing to include.
#[derive(Clone, Debug, Serialize)]
pub struct Draft {
    #[serde(flatten)]
    pub(crate) settings: Settings,
    #[serde(rename = "tenant")]
    pub tenants: Vec<TenantSpec>,
    #[serde(rename = "pool")]
    pub pools: Vec<PoolSpec>,
}

impl Draft {
    /// Reads the file at `path` and those it includes, and assembles them.
    pub fn load(path: &Path) -> Result<(Self, Config), ConfigErrors> {
        let problems = Problems::default();
        let loaded = Self::read(path, &problems).and_then(|draft| {
            announced::require_output(&draft.settings.output, &draft.pools, &problems);
            backups::refuse_strays(&draft.settings.output, &draft.pools, &problems);
            let config = draft.check(&problems)?;
            Some((draft, config))
        });
        problems.finish(loaded)
    }

    /// Reads a document by itself, with no file behind it.
    pub fn parse(document: &Arc<Document>) -> Result<Self, ConfigErrors> {
        let problems = Problems::default();
        let draft = read_document(document, &problems, |top| Some(Self::read_top(top)));
        problems.finish(draft)
    }

    pub fn config_of(document: &Arc<Document>) -> Result<Config, ConfigErrors> {
        Self::parse(document)?.assemble()
    }

    fn read_top(top: &mut Table<'_>) -> Self {
        let settings = Settings::read(top);
        let (tenants, pools) = Self::read_objects(top);
        Self {
            settings,
            tenants,
            pools,
        }
    }

    /// Checks the tenants and pools against each other and the limits.
    pub fn assemble(&self) -> Result<Config, ConfigErrors> {
        let problems = Problems::default();
        let config = self.check(&problems);
        problems.finish(config)
    }

    pub(crate) fn check(&self, problems: &Problems) -> Option<Config> {
        assemble(&self.settings, &self.tenants, &self.pools, problems)
    }

    /// `None` if a file could not be parsed: checking the rest would blame it for what is missing.
    fn read(path: &Path, problems: &Problems) -> Option<Self> {
        let mut files = Files::new(problems);
        let main = files.open(path)?;
        // A write that failed leaves this, and a reload would take every pool away.
        if main.text.trim().is_empty() {
            let fault =
                Fault::new("the file is empty").help("to run with no tenant, write version = 1");
            problems.in_file(&main.name, fault);
            return None;
        }
        let folder = path.parent().unwrap_or(Path::new(""));
        let (mut draft, included) = read_document(&main, problems, |top| {
            Some((Self::read_top(top), include::read(top, folder)))
        })?;
        let mut complete = true;
        for path in included? {
            if files.has_read(&path) {
                continue;
            }
            let read = files.open(&path).and_then(|document| {
                read_document(&document, problems, |top| {
                    read_version(top);
                    let (tenants, pools) = Self::read_objects(top);
                    draft.tenants.extend(tenants);
                    draft.pools.extend(pools);
                    Some(())
                })
            });
            complete &= read.is_some();
        }
        complete.then_some(draft)
    }

    pub(crate) fn read_objects(top: &mut Table<'_>) -> (Vec<TenantSpec>, Vec<PoolSpec>) {
        let reader = top.reader;
        let tenants = top.items("tenant").into_iter();
        let tenants = tenants.filter_map(|node| reader.table("tenant", node, TenantSpec::read));
        let pools = top.items("pool").into_iter();
        let pools = pools.filter_map(|node| reader.table("pool", node, PoolSpec::read));
        (tenants.collect(), pools.collect())
    }
}
