//! Reading files within a size limit.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::decode::too_large;
use crate::document::Document;
use crate::error::{Fault, Problems};
use crate::limits::MAX_CONFIG_BYTES;

/// The files of one config, which share its size limit.
pub(crate) struct Files<'a> {
    problems: &'a Problems,
    seen: HashSet<PathBuf>,
    room: usize,
}

impl<'a> Files<'a> {
    pub fn new(problems: &'a Problems) -> Self {
        Self {
            problems,
            seen: HashSet::new(),
            room: MAX_CONFIG_BYTES,
        }
    }

    /// Under this name or another.
    pub fn has_read(&self, path: &Path) -> bool {
        self.seen.contains(&identity(path))
    }

    pub fn open(&mut self, path: &Path) -> Option<Arc<Document>> {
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
pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let file = File::open(path)?;
    let size = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    if size > limit {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(size);
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Some(bytes).filter(|bytes| bytes.len() <= limit))
}
