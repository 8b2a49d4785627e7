//! A connection attempt that has had no answer is still new.

use std::thread;

use anyhow::Result;
use evpulse_lab::{Backend, Connection, Daemon, Family, WAIT_TIMEOUT, wait_until};

use crate::support::*;

/// Only the first backend is served, and its service drops SYNs while its check passes.
fn attempts_leave_a_backend_that_goes_down(
    rig: &Rig,
    daemon: &Daemon,
    [first, second]: &[Backend; 2],
) -> Result<()> {
    stop(second, HEALTH)?;
    rig.vip(1).wait_serves(&[first])?;
    first.filter(SERVICE)?;
    thread::scope(|scope| {
        let attempts = Family::BOTH.map(|family| {
            let client = rig.client.netns();
            let to = frontend(family, 1);
            scope.spawn(move || Connection::open(client, to, WAIT_TIMEOUT)?.request())
        });
        wait_until("both attempts", WAIT_TIMEOUT, || {
            let sockets = rig.client.netns().run("ss -Htn state syn-sent")?;
            Ok(sockets.lines().count() == attempts.len())
        })?;
        listen(second, HEALTH)?;
        wait_health(daemon, &[second], "up/ok")?;
        stop(first, HEALTH)?;
        for attempt in attempts {
            assert_eq!(attempt.join().expect("it does not panic")?, second.name());
        }
        Ok(())
    })
}

fn pools([first, second]: &[Backend; 2]) -> String {
    let check = format!("port = {HEALTH}, {LASTING}");
    pool("web", 1, &[first, second], &check)
}

#[test]
fn an_attempt_leaves_a_backend_that_goes_down() -> Result<()> {
    let (rig, backends) = Rig::new([(2, 11), (3, 12)])?;
    let daemon = rig.start(&pools(&backends))?;
    attempts_leave_a_backend_that_goes_down(&rig, &daemon, &backends)?;
    assert!(!warns(&daemon, "conntrack")?);
    Ok(())
}
