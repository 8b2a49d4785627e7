//! The NICs that the last run changed. While one of them restarts it may have no routes, and then
//! nothing else shows that it is an uplink.

use std::fs;
use std::path::{Path, PathBuf};

fn path(run_dir: &Path) -> PathBuf {
    run_dir.join("uplinks")
}

/// Interface indexes, which last as long as a run directory does: until the host boots.
pub fn read(run_dir: &Path) -> Vec<u32> {
    let text = fs::read_to_string(path(run_dir)).unwrap_or_default();
    text.lines().filter_map(|it| it.parse().ok()).collect()
}

/// A failure only costs the next run its wait.
pub fn write(run_dir: &Path, nics: impl IntoIterator<Item = u32>) {
    let text: String = nics.into_iter().map(|it| format!("{it}\n")).collect();
    if let Err(error) = fs::write(path(run_dir), text) {
        tracing::warn!("cannot write {}: {error}", path(run_dir).display());
    }
}

pub fn forget(run_dir: &Path) {
    let _ = fs::remove_file(path(run_dir));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_list_is_read_back_until_it_is_forgotten() -> std::io::Result<()> {
        let dir = tempfile::tempdir()?;
        write(dir.path(), [2, 3, 4]);
        write(dir.path(), [2, 13]);
        assert_eq!(read(dir.path()), [2, 13]);
        forget(dir.path());
        assert!(read(dir.path()).is_empty());
        Ok(())
    }
}
