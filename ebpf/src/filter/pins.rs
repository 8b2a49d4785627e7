//! The folder on bpffs whose pins keep links attached while no daemon runs.
//!
//! Only links are pinned. Maps go with their program, so a new daemon never reads an old layout.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{AttachMode, syscall};
use crate::error::{Context, Error, Result};

fn is_on_bpffs(path: &Path) -> bool {
    const BPF_FS_MAGIC: u32 = 0xcafe_4a11;
    let mut file_systems = path
        .ancestors()
        .filter_map(|path| rustix::fs::statfs(path).ok());
    file_systems
        .next()
        .is_some_and(|found| found.f_type as u32 == BPF_FS_MAGIC)
}

/// Where the daemon called `name` keeps its pins, if /sys/fs/bpf is a bpffs.
///
/// Interface indices mean nothing outside their network namespace, so each has its own folder.
/// Only root may write to the top of a bpffs, so a folder `evpulse` is used if one was made there.
pub fn pin_dir(name: &str) -> Option<PathBuf> {
    let root = ["/sys/fs/bpf/evpulse", "/sys/fs/bpf"].map(Path::new);
    let root = root.into_iter().find(|root| root.is_dir())?;
    let namespace = fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
    // bpffs allows no dot in a name.
    let name = name.replace(['.', '/'], "_");
    is_on_bpffs(root).then(|| root.join(format!("{name}-{namespace}")))
}

/// A pin folder, locked against other daemons.
pub struct Pins {
    dir: PathBuf,
    lock: File,
}

impl Pins {
    /// `None` if `dir` is not on a bpffs that we may write to.
    pub fn open(dir: &Path) -> Result<Option<Self>> {
        if !is_on_bpffs(dir) {
            return Ok(None);
        }
        let action = &format!("keep pins in {}", dir.display());
        let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        let lock = match created.and_then(|()| File::open(dir)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(None),
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => return Ok(None),
            opened => opened.doing(action)?,
        };
        let dir = dir.to_owned();
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::PinsInUse(dir)),
            locked => locked.doing(action).map(|()| Some(Self { dir, lock })),
        }
    }

    fn path(&self, nic: u32, mode: AttachMode) -> PathBuf {
        self.dir.join(format!("{}-{nic}", mode.name()))
    }

    /// The links that are pinned here. Other files are not ours.
    pub fn links(&self) -> io::Result<Vec<(u32, AttachMode, OwnedFd)>> {
        let parse = |name: &str| {
            let (mode, nic) = name.split_once('-')?;
            let mut modes = [AttachMode::Native, AttachMode::Generic].into_iter();
            Some((nic.parse().ok()?, modes.find(|known| known.name() == mode)?))
        };
        let mut links = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            if let Some((nic, mode)) = entry.file_name().to_str().and_then(parse) {
                links.push((nic, mode, syscall::open_pin(&entry.path())?));
            }
        }
        Ok(links)
    }

    pub fn add(&self, nic: u32, mode: AttachMode, link: BorrowedFd<'_>) -> io::Result<()> {
        syscall::pin(link, &self.path(nic, mode))
    }

    pub fn remove(&self, nic: u32, mode: AttachMode) -> io::Result<()> {
        match fs::remove_file(self.path(nic, mode)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        // This fails, as it should, while pins are left.
        let _ = fs::remove_dir(&self.dir);
        // A child between fork and exec shares the descriptor, so closing it is not enough.
        let _ = self.lock.unlock();
    }
}
