//! The run directory: one daemon's lock on it, and the files in it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

/// A killed daemon holds its lock until the kernel has closed its sockets.
const LOCK_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct RunDir {
    path: PathBuf,
    _lock: File,
}

impl RunDir {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o750).create(path)?;
            let mut options = File::options();
            let lock = options.create(true).append(true).open(path.join("lock"))?;
            std::io::Result::Ok((path.canonicalize()?, lock))
        };
        let unusable = || format!("cannot use the run directory {}", path.display());
        let (path, mut lock) = open().with_context(unusable)?;
        let started = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
                Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_TIMEOUT => bail!(
                    "another evpulse (process {}) is running with the run directory {}; stop it, \
                     or choose another --run-dir",
                    fs::read_to_string(path.join("lock"))
                        .unwrap_or_default()
                        .trim(),
                    path.display()
                ),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        lock.set_len(0)
            .and_then(|()| writeln!(lock, "{}", std::process::id()))
            .with_context(unusable)?;
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Marks this daemon's ports and pins, so that it adopts its own and no other's.
    pub fn owner(&self) -> String {
        self.path.to_string_lossy().into_owned()
    }

    pub fn handover_path(&self) -> PathBuf {
        self.path.join("handover.json")
    }

    pub fn imports_path(&self) -> PathBuf {
        self.path.join("imports.json")
    }

    /// Has the next daemon start afresh.
    pub fn forget(&self) -> anyhow::Result<()> {
        for path in [self.handover_path(), self.imports_path()] {
            match fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed.with_context(|| format!("cannot remove {}", path.display()))?,
            }
        }
        Ok(())
    }
}
