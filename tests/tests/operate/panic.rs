//! A daemon with a dead thread must not go on looking alive.

use std::os::unix::process::ExitStatusExt;

use anyhow::Result;
use evpulse_lab::{Daemon, Lab, WAIT_TIMEOUT, wait_until};
use evpulse_tests::FrozenThread;
use nix::libc::{EBADF, SIGABRT};

/// The daemon has no way to ask for a panic, but tokio panics when its wait for events fails.
#[test]
fn a_panic_on_one_thread_is_logged_and_ends_the_process() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut daemon = Daemon::new(lab.host(1).netns(), "version = 1")?;
    daemon.start(&[])?;

    wait_until("the API's thread to wait for events", WAIT_TIMEOUT, || {
        FrozenThread::new(&daemon, "api")?.fail_epoll_wait(EBADF)
    })?;
    assert_eq!(daemon.wait_exit()?.signal(), Some(SIGABRT));
    let log = daemon.log();
    assert!(
        log.contains("thread 'api'") && log.contains("panicked"),
        "{log}"
    );
    Ok(())
}
