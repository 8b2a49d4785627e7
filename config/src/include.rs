//! Finding the files that `include` names.
//!
//! `glob::glob` would do, but for a search that it cannot bound: two links that lead back to their
//! own folder keep it busy for good.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use glob::Pattern;

use crate::error::{Fault, quoted};
use crate::limits::MAX_SEARCHED;
use crate::table::Table;
use crate::value;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The files that `include` names, or `None` if some of them cannot be told.
pub(crate) fn read(top: &mut Table<'_>, folder: &Path) -> Option<Vec<PathBuf>> {
    let mut search = Search::default();
    let (mut paths, mut complete) = (Vec::new(), true);
    for node in top.items("include") {
        let found = top.reader.parse("include", node, |value| {
            let pattern = value::text(value, "a file name or pattern in quotes")?;
            let found = search.files(folder, &pattern);
            found.map_err(|cause| Fault::new(format!("{}: {cause:#}", quoted(&pattern))))
        });
        match found {
            Some(found) => paths.extend(found.value),
            None if search.searched > MAX_SEARCHED => return None,
            None => complete = false,
        }
    }
    complete.then_some(paths)
}

#[derive(Default)]
struct Search {
    /// The names that have been looked at.
    searched: usize,
}

impl Search {
    fn files(&mut self, folder: &Path, pattern: &str) -> anyhow::Result<Vec<PathBuf>> {
        // A pattern may match nothing, but a file that is named must be there.
        let paths = if pattern.contains(WILDCARDS) {
            self.matches(folder, pattern)?
        } else {
            let path = folder.join(pattern);
            ensure!(!path.metadata()?.is_dir(), "it is a folder; add /*.toml");
            vec![path]
        };
        // A reload would wait for its writer, and every write to the API for that reload.
        for path in &paths {
            let is_pipe = path.metadata().is_ok_and(|it| it.file_type().is_fifo());
            ensure!(!is_pipe, "{} is a pipe, not a file", path.display());
        }
        Ok(paths)
    }

    fn matches(&mut self, folder: &Path, pattern: &str) -> anyhow::Result<Vec<PathBuf>> {
        ensure!(
            !Path::new(pattern).ends_with("**"),
            "** stands for folders; add /*.toml"
        );
        let mut paths = vec![folder.to_owned()];
        for part in Path::new(pattern) {
            let part = part.to_string_lossy();
            if part == "**" {
                paths = self.with_subfolders(paths)?;
            } else if part.contains(WILDCARDS) {
                let pattern = Pattern::new(&part)?;
                for folder in std::mem::take(&mut paths) {
                    paths.extend(self.list(&folder, |name| pattern.matches(name))?);
                }
            } else {
                paths.iter_mut().for_each(|path| path.push(&*part));
                // A folder that may not be read is not one that has nothing.
                let denied = |error: io::Error| error.kind() == ErrorKind::PermissionDenied;
                paths.retain(|path| path.symlink_metadata().err().is_none_or(denied));
            }
        }
        paths.retain(|path| !or_here(path).is_dir());
        paths.sort_unstable();
        Ok(paths)
    }

    /// The folders among `paths` and below them, each once however many links lead to it.
    fn with_subfolders(&mut self, mut paths: Vec<PathBuf>) -> anyhow::Result<Vec<PathBuf>> {
        let (mut folders, mut seen) = (Vec::new(), HashSet::new());
        while let Some(path) = paths.pop() {
            let folder = or_here(&path).metadata().ok().filter(|it| it.is_dir());
            if folder.is_some_and(|it| seen.insert((it.dev(), it.ino()))) {
                paths.extend(self.list(&path, |_| true)?.into_iter().rev());
                folders.push(path);
            }
        }
        Ok(folders)
    }

    /// The `wanted` entries of `folder` in order; none if it is no folder.
    fn list(
        &mut self,
        folder: &Path,
        wanted: impl Fn(&str) -> bool,
    ) -> anyhow::Result<Vec<PathBuf>> {
        let unreadable = || format!("cannot read the folder {}", or_here(folder).display());
        let entries = match fs::read_dir(or_here(folder)) {
            Err(error) if error.kind() != ErrorKind::PermissionDenied && !folder.is_dir() => {
                return Ok(Vec::new());
            }
            entries => entries.with_context(unreadable)?,
        };
        let mut paths = Vec::new();
        for entry in entries {
            self.searched += 1;
            ensure!(
                self.searched <= MAX_SEARCHED,
                "the patterns lead through more than {MAX_SEARCHED} files and folders, which is \
                 the limit"
            );
            let name = entry.with_context(unreadable)?.file_name();
            let text = name.to_string_lossy();
            // Editors keep their lock and swap files under names like these.
            if !text.starts_with('.') && wanted(&text) {
                paths.push(folder.join(name));
            }
        }
        paths.sort_unstable();
        Ok(paths)
    }
}

/// The folder of a config that is named without one is the empty path, which cannot be opened.
fn or_here(path: &Path) -> &Path {
    match path.as_os_str().is_empty() {
        true => Path::new("."),
        false => path,
    }
}
