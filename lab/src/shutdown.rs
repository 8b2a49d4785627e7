//! Keeps the clean-up after a signal apart from the making of namespaces and processes.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

/// The signal handler locks this and never unlocks it, so that nothing is made during its clean-up.
pub(crate) static SHUTDOWN: RwLock<()> = RwLock::new(());

/// Delays the clean-up after a signal while a namespace or a process is made. A thread must not
/// call this while it holds the guard.
pub(crate) fn delay_shutdown() -> RwLockReadGuard<'static, ()> {
    SHUTDOWN.read().unwrap_or_else(PoisonError::into_inner)
}
