//! The run directory: one daemon's lock on it, and what that daemon leaves for the next.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use evpulse_engine::Time;
use evpulse_engine::health_table::SavedSelection;
use serde::{Deserialize, Serialize};

use crate::clock;

/// A killed daemon holds its lock until the kernel has closed its sockets.
const LOCK_PATIENCE: Duration = Duration::from_millis(1500);
/// Leaves half of the clock's range. At its end, source ports would stop moving and no probe be sent.
const LATEST_EPOCH: Duration = Duration::from_nanos(u64::MAX / 2);

/// `handover.json`. It means nothing after a reboot, and losing it costs only a moment of
/// `when_stale`, so it is never synced to disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover {
    version: u32,
    boot: String,
    /// See [`evpulse_engine::prober::Setup::epoch`].
    pub epoch: Duration,
    /// The outputs that the daemon wrote, and the selection that they have or are about to get.
    pub outputs: Vec<String>,
    pub pools: Vec<SavedSelection>,
}

impl Handover {
    const VERSION: u32 = 1;

    /// The same for two daemons only if one has the other's lock, so that the other is dead.
    pub fn installation(&self, run_dir: &RunDir) -> String {
        format!("{}:{}", self.boot.trim(), run_dir.owner())
    }

    fn new() -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            version: Self::VERSION,
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            epoch: wall.saturating_sub(clock::now().since(Time::ZERO)),
            outputs: Vec::new(),
            pools: Vec::new(),
        }
    }
}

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
                Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_PATIENCE => bail!(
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

    /// What the last daemon of this boot left, or else a fresh start.
    pub fn take_over(&self) -> Handover {
        let (path, fresh) = (self.handover_path(), Handover::new());
        let read = || {
            let left: Handover = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(left.epoch <= LATEST_EPOCH, "its epoch is out of range");
            Ok(left)
        };
        match read() {
            Ok(left) if (left.version, &left.boot) == (fresh.version, &fresh.boot) => left,
            Ok(_) => fresh,
            Err(error) => {
                let absent = |error: &std::io::Error| error.kind() == ErrorKind::NotFound;
                if !error.downcast_ref().is_some_and(absent) {
                    tracing::warn!(path = %path.display(), %error, "starting without the last selection");
                }
                fresh
            }
        }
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

    pub fn leave(&self, handover: &Handover) -> anyhow::Result<()> {
        replace(&self.handover_path(), handover)
    }
}

/// Writes a file of the run directory whole. If that fails it is removed, since an old one could
/// bring back a backend that has failed or left since.
pub fn replace(path: &Path, contents: &impl Serialize) -> anyhow::Result<()> {
    let draft = path.with_extension("new");
    let write = || {
        fs::write(&draft, serde_json::to_vec(contents)?)?;
        fs::rename(&draft, path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(path)))
        .with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_is_taken_over_unless_it_would_stop_the_clock() -> anyhow::Result<()> {
        let dir = tempfile::tempdir()?;
        let run_dir = RunDir::lock(dir.path())?;
        for (seconds, kept) in [(7, true), (20_000_000_000, false)] {
            let epoch = Duration::from_secs(seconds);
            run_dir.leave(&Handover {
                epoch,
                ..Handover::new()
            })?;
            assert_eq!(run_dir.take_over().epoch == epoch, kept);
        }
        Ok(())
    }
}
