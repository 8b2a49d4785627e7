//! Gathering the settings, tenants and pools of a config file and the files it includes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use glob::Pattern;
use serde::Serialize;

use super::assemble::assemble;
use super::document::{Document, too_large};
use super::error::{ConfigErrors, Fault, Problems, quoted};
use super::limits::MAX_CONFIG_BYTES;
use super::model::Config;
use super::pool::PoolSpec;
use super::settings::{Settings, read_version};
use super::table::{Table, read_document};
use super::tenant::TenantSpec;
use super::value;

/// A config as it is written. Tenants and pools from elsewhere may be added before
/// [`Self::assemble`]. It holds on to the text of its documents, and serializes to a JSON config
/// with every default filled in and nothing to include.
#[derive(Clone, Debug, Serialize)]
pub struct Draft {
    #[serde(flatten)]
    pub(super) settings: Settings,
    #[serde(rename = "tenant")]
    pub tenants: Vec<TenantSpec>,
    #[serde(rename = "pool")]
    pub pools: Vec<PoolSpec>,
}

impl Draft {
    /// Reads the file at `path` and those it includes, and assembles them.
    pub fn load(path: &Path) -> Result<(Self, Config), ConfigErrors> {
        let problems = Problems::default();
        let mut files = Files {
            problems: &problems,
            seen: HashSet::new(),
            room: MAX_CONFIG_BYTES,
        };
        let loaded = Self::read(path, &mut files).and_then(|draft| {
            let config = assemble(&draft, &problems)?;
            Some((draft, config))
        });
        problems.finish(loaded)
    }

    /// The config that a document makes by itself, with no file behind it.
    pub fn config_of(document: &Arc<Document>) -> Result<Config, ConfigErrors> {
        let problems = Problems::default();
        let draft = read_document(document, &problems, |top| Some(Self::read_top(top)));
        problems.finish(draft)?.assemble()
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
        let config = assemble(self, &problems);
        problems.finish(config)
    }

    /// `None` if a file could not be parsed: checking the rest would blame it for what is missing.
    fn read(path: &Path, files: &mut Files<'_>) -> Option<Self> {
        let problems = files.problems;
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
            Some((Self::read_top(top), read_includes(top, folder)))
        })?;
        let mut complete = true;
        for path in included? {
            if files.seen.contains(&identity(&path)) {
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

    pub(super) fn read_objects(top: &mut Table<'_>) -> (Vec<TenantSpec>, Vec<PoolSpec>) {
        let reader = top.reader;
        let tenants = top.items("tenant").into_iter();
        let tenants = tenants.filter_map(|node| reader.table("tenant", node, TenantSpec::read));
        let pools = top.items("pool").into_iter();
        let pools = pools.filter_map(|node| reader.table("pool", node, PoolSpec::read));
        (tenants.collect(), pools.collect())
    }
}

/// The files that `include` names, or `None` if some of them cannot be told.
fn read_includes(top: &mut Table<'_>, folder: &Path) -> Option<Vec<PathBuf>> {
    let reader = top.reader;
    let expand = |node| {
        reader.parse("include", node, |value| {
            let pattern = value::text(value, "a file name or pattern in quotes")?;
            matches(folder, &pattern)
                .map_err(|cause| Fault::new(format!("{}: {cause}", quoted(&pattern))))
        })
    };
    let found: Vec<_> = top.items("include").into_iter().map(expand).collect();
    let found: Option<Vec<_>> = found.into_iter().collect();
    Some(found?.into_iter().flat_map(|paths| paths.value).collect())
}

fn matches(folder: &Path, pattern: &str) -> anyhow::Result<Vec<PathBuf>> {
    // A pattern may match nothing, but a file that is named must be there.
    if !pattern.contains(['*', '?', '[']) {
        let path = folder.join(pattern);
        anyhow::ensure!(!path.metadata()?.is_dir(), "it is a folder; add /*.toml");
        return Ok(vec![path]);
    }
    let folder = folder.to_str().map(Pattern::escape);
    let folder = folder.ok_or_else(|| anyhow::anyhow!("the config's path is not UTF-8"))?;
    let pattern = Path::new(&folder).join(pattern);
    let mut paths = Vec::new();
    for path in glob::glob(&pattern.to_string_lossy())? {
        let path = path?;
        // Editors keep their lock and swap files under names like these.
        let name = path.file_name().unwrap_or_default();
        if !name.as_encoded_bytes().starts_with(b".") && !path.is_dir() {
            paths.push(path);
        }
    }
    Ok(paths)
}

/// The files of one config, which share its size limit.
struct Files<'a> {
    problems: &'a Problems,
    seen: HashSet<PathBuf>,
    room: usize,
}

impl Files<'_> {
    fn open(&mut self, path: &Path) -> Option<Arc<Document>> {
        self.seen.insert(identity(path));
        let name = path.display().to_string();
        let fault = match read_at_most(path, self.room) {
            Ok(Some(bytes)) => {
                self.room -= bytes.len();
                return Document::decode(name, bytes, self.problems);
            }
            Ok(None) => too_large(),
            Err(error) => Fault::new(format!("cannot read the file: {error}")),
        };
        self.problems.in_file(&name, fault);
        None
    }
}

fn identity(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// `None` if the file has more than `limit` bytes. A pipe does not tell its size beforehand.
fn read_at_most(path: &Path, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let file = File::open(path)?;
    let size = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    if size > limit {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(size);
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Some(bytes).filter(|bytes| bytes.len() <= limit))
}
