//! `objects.json` in the state directory. A write is on disk before it is acknowledged.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use evpulse_config::{Catalog, ConfigErrors, Document, Loaded, Spec, read_at_most};
use evpulse_engine::ConfigChange;

use super::journal::{self, Durability, Journal};
use super::objects::{Index, Write};
use crate::failure::Failure;

/// Twice a config's limit, since a stored object has its defaults written out.
const MAX_BYTES: usize = 256 << 20;
/// A file smaller than this is written whole, since a line would cost the disk a block too.
const WHOLE_FILE_BYTES: usize = 4096;
/// A compaction that has failed is tried again when the file has grown by this much.
const COMPACTION_RETRY_BYTES: u64 = 1 << 20;

/// Tells one version of a file from another.
type Stamp = (u64, u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path).ok()?;
    Some((file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
}

/// A state file that stays unusable however often the daemon is started.
#[derive(Debug, thiserror::Error)]
#[error(
    "the state file {0} is unusable and was left as it is; restore it, or move it away to start \
     without what the API stored"
)]
pub struct Unusable(pub(super) String);

pub struct Store {
    journal: Journal,
    index: Index,
    /// The file as this daemon last read or wrote it.
    known: Option<Stamp>,
    /// The index has a change that the file lacks, or the file ends in half a write.
    behind: bool,
    /// The file's length when it last could not be compacted.
    uncompacted: Option<u64>,
    /// Where messages place a stored object.
    origin: Arc<Document>,
}

impl Store {
    /// Reads what is stored. It creates nothing, so a daemon that is never written to needs no
    /// state directory.
    pub fn open(dir: &Path) -> anyhow::Result<(Self, Vec<Spec>)> {
        let path = dir.join("objects.json");
        let name = path.display().to_string();
        let mut store = Self {
            journal: Journal::new(std::path::absolute(&path)?, Durability::Synced),
            index: Index::default(),
            known: stamp(&path),
            behind: false,
            uncompacted: None,
            origin: Document::label(name.clone()),
        };
        let objects = match read_at_most(&path, MAX_BYTES) {
            Ok(text) => text
                .with_context(|| format!("it is larger than {} MiB", MAX_BYTES >> 20))
                .and_then(|text| store.load(&text))
                .context(Unusable(name))?,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(error).context(Unusable(name));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(error) => return Err(error).context(format!("cannot read the state file {name}")),
        };
        Ok((store, objects))
    }

    fn load(&mut self, text: &[u8]) -> anyhow::Result<Vec<Spec>> {
        let decoded = journal::decode(text)?;
        if !text[decoded.len..].trim_ascii().is_empty() {
            let path = self.journal.path().display();
            tracing::warn!(%path, "the state file ends in half a write, which is left out");
            self.behind = true;
        }
        self.journal.resume(&decoded);
        let (index, objects) = Index::replay(&decoded, &self.origin)?;
        self.index = index;
        Ok(objects)
    }

    /// Reads what is stored in `dir`, and joins it to a config file. Gives every object as a change.
    pub fn open_with(
        dir: &Path,
        loaded: Loaded,
    ) -> anyhow::Result<(Self, Catalog, Vec<ConfigChange>)> {
        let (store, objects) = Self::open(dir)?;
        let mut catalog = Catalog::new(&loaded, store.origin.clone());
        let proposal = catalog
            .propose_file(loaded, objects)
            .map_err(|it| store.clash(it))?;
        let changes = catalog.commit(proposal);
        Ok((store, catalog, changes))
    }

    /// For a config file that is valid only by itself.
    pub fn clash(&self, errors: ConfigErrors) -> Failure {
        let cause = format!(
            "the config file clashes with what was put through the API; change the file, or \
             remove those objects: by `evpulse delete` while a daemon runs, or with no daemon \
             all of them, by moving {} away",
            self.journal.path().display()
        );
        Failure::invalid(&cause, errors)
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Stores a write that `catalog` does not have yet. If it fails, nothing has changed.
    pub fn write(&mut self, write: &Write, catalog: &Catalog) -> anyhow::Result<()> {
        let line = self.index.encode_write(write)?;
        let takes_line =
            |len: u64| (WHOLE_FILE_BYTES..MAX_BYTES - line.len()).contains(&(len as usize));
        if self.behind || !self.journal.len().is_some_and(takes_line) {
            return self.write_snapshot(write, catalog);
        }
        self.change_file(|journal| journal.append(&line))?;
        self.index.apply(write);
        Ok(())
    }

    /// As [`Self::write`], for a change that takes effect whatever the disk says. If it cannot be
    /// stored now, the next write stores it.
    pub fn write_or_defer(&mut self, write: &Write, catalog: &Catalog) {
        if let Err(error) = self.write(write, catalog) {
            tracing::error!("{error:#}");
            self.index.apply(write);
            self.behind = true;
        }
    }

    /// Keeps the file in proportion to its objects. With `always`, it leaves only a snapshot, which
    /// every release can read.
    pub fn compact(&mut self, catalog: &Catalog, always: bool) {
        let retry_at = self.uncompacted.map(|len| len + COMPACTION_RETRY_BYTES);
        let is_due = match always {
            true => self.behind || self.journal.has_changes(),
            false => self.journal.is_overgrown() && self.journal.len() >= retry_at,
        };
        if is_due && let Err(error) = self.write_snapshot(&Write::default(), catalog) {
            self.uncompacted = self.journal.len();
            tracing::warn!("the state file was not compacted: {error:#}");
        }
    }

    fn write_snapshot(&mut self, write: &Write, catalog: &Catalog) -> anyhow::Result<()> {
        let mut index = self.index.clone();
        index.apply(write);
        let mut put: BTreeMap<_, _> = write.put.iter().map(|it| (it.key(), it)).collect();
        let stored = catalog
            .stored()
            .map(|old| put.remove(&old.key()).cloned().unwrap_or(old));
        let created = write
            .put
            .iter()
            .filter(|it| self.index.generation_of(&it.key()).is_none());
        let snapshot = index.encode(stored.chain(created.cloned()))?;
        ensure!(
            snapshot.len() < MAX_BYTES,
            "nothing was changed: {} would be larger than {} MiB, which is the limit",
            self.journal.path().display(),
            MAX_BYTES >> 20
        );
        self.change_file(|journal| {
            journal.path().parent().map_or(Ok(()), create_dir)?;
            journal.replace(&snapshot)
        })?;
        (self.index, self.behind, self.uncompacted) = (index, false, None);
        Ok(())
    }

    fn change_file(
        &mut self,
        change: impl FnOnce(&mut Journal) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let path = self.journal.path().to_owned();
        let (found, name) = (stamp(&path), path.display());
        ensure!(
            found.is_none() || found == self.known,
            "{name} was changed by another program, and is not overwritten; give each evpulse its \
             own --state-dir, and restart this one to read the file"
        );
        let changed = change(&mut self.journal);
        self.known = stamp(&path);
        changed.with_context(|| format!("nothing was changed: cannot write {name}"))
    }
}

/// Creates a directory so that it would survive a power cut.
pub(super) fn create_dir(dir: &Path) -> io::Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|it| !it.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o750).create(dir)?;
    let mut parents = missing.iter().filter_map(|made| made.parent());
    parents.try_for_each(|parent| File::open(parent)?.sync_all())
}
