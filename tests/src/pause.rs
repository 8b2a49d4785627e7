//! Stopping the whole daemon or one of its threads, and waiting for a lease to end.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_lab::{Daemon, WAIT_TIMEOUT, wait_for, wait_until};
use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

/// The kernel counts a lease in its own ticks, from the moment that it is given it.
const LEASE_SLACK: Duration = Duration::from_millis(250);

/// Sleeps until a lease of `span` must be over if it began by `start`. What is asserted next has
/// one try: a loaded machine only makes that later, so the bound is tested and never flaky.
pub fn sleep_past(start: Instant, span: Duration) {
    std::thread::sleep((span + LEASE_SLACK).saturating_sub(start.elapsed()));
}

/// Sends SIGSTOP, and returns a time by which every thread had stopped.
pub fn freeze(daemon: &Daemon) -> Result<Instant> {
    daemon.freeze()?;
    wait_until("every thread of evpulse to stop", WAIT_TIMEOUT, || {
        threads(daemon)?.iter().try_fold(true, |so_far, (_, dir)| {
            Ok(so_far && fs::read_to_string(dir.join("status"))?.contains("State:\tT"))
        })
    })?;
    Ok(Instant::now())
}

/// One thread of the daemon, stopped as by a debugger until this is dropped.
pub struct FrozenThread(Pid);

impl FrozenThread {
    pub fn new(daemon: &Daemon, name: &str) -> Result<Self> {
        // A new thread has no name of its own until it first runs.
        let (thread, _) = wait_for(&format!("evpulse's thread {name}"), WAIT_TIMEOUT, || {
            named_thread(daemon, name)?.context("no thread has that name")
        })?;
        ptrace::seize(thread, ptrace::Options::empty())?;
        ptrace::interrupt(thread)?;
        waitpid(thread, Some(WaitPidFlag::__WALL))?;
        Ok(Self(thread))
    }

    /// Lets it go on, as if its `epoll_wait` had failed with `errno`. False if it was not in one.
    #[cfg(target_arch = "x86_64")]
    pub fn fail_epoll_wait(self, errno: i32) -> Result<bool> {
        use nix::libc::{SYS_epoll_pwait, SYS_epoll_wait};
        let mut registers = ptrace::getregs(self.0)?;
        let waits = [SYS_epoll_wait, SYS_epoll_pwait].contains(&registers.orig_rax.cast_signed());
        if waits {
            registers.rax = i64::from(-errno).cast_unsigned();
            ptrace::setregs(self.0, registers)?;
        }
        Ok(waits)
    }
}

impl Drop for FrozenThread {
    fn drop(&mut self) {
        let _ = ptrace::detach(self.0, None);
    }
}

/// The daemon's thread of this name, with its folder in `/proc`.
pub fn named_thread(daemon: &Daemon, name: &str) -> Result<Option<(Pid, PathBuf)>> {
    let is_named =
        |dir: &Path| fs::read_to_string(dir.join("comm")).is_ok_and(|it| it.trim() == name);
    Ok(threads(daemon)?.into_iter().find(|it| is_named(&it.1)))
}

/// Each thread, with its folder in `/proc`.
fn threads(daemon: &Daemon) -> Result<Vec<(Pid, PathBuf)>> {
    let entries = fs::read_dir(format!("/proc/{}/task", daemon.pid()?))?;
    entries
        .map(|entry| {
            let entry = entry?;
            let id = entry.file_name().to_string_lossy().parse()?;
            Ok((Pid::from_raw(id), entry.path()))
        })
        .collect()
}
