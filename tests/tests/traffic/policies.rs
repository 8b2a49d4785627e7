//! Selection: weights, pools with no check, and what `when_empty` and `when_stale` serve.

use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_lab::{Backend, Daemon, Family};

use crate::support::*;

const POLICIES: [&str; 3] = ["reject", "all", "last"];

/// A pool for each pair of `when_empty` and `when_stale`, all of the same three backends.
struct Matrix {
    rig: Rig,
    backends: [Backend; 3],
}

/// One pool of the [`Matrix`].
#[derive(Clone, Copy)]
struct Cell {
    vip: u8,
    when_empty: &'static str,
    when_stale: &'static str,
}

impl Matrix {
    fn new() -> Result<Self> {
        let (rig, backends) = Rig::new([(2, 11), (3, 12), (4, 13)])?;
        Ok(Self { rig, backends })
    }

    fn cells() -> impl Iterator<Item = Cell> {
        (0..9).map(|index| Cell {
            vip: index as u8 + 1,
            when_empty: POLICIES[index / 3],
            when_stale: POLICIES[index % 3],
        })
    }

    fn pools(&self, max_age: Duration) -> String {
        let pools = Self::cells().map(|cell| {
            let (empty, stale) = (cell.when_empty, cell.when_stale);
            let (name, all) = (format!("{empty}-{stale}"), self.backends.each_ref());
            pool(&name, cell.vip, &all, &expiring(max_age))
                + &format!("when_empty = \"{empty}\"\nwhen_stale = \"{stale}\"\n")
        });
        pools.collect()
    }

    fn wait_serves(&self, backends: &[&Backend]) -> Result<()> {
        Self::cells().try_for_each(|cell| self.rig.vip(cell.vip).wait_serves(backends))
    }

    /// What `policy` serves, if the last selection was `last`.
    fn under<'a>(&'a self, policy: &str, last: &[&'a Backend]) -> Vec<&'a Backend> {
        match policy {
            "all" => self.backends.iter().collect(),
            "last" => last.to_vec(),
            _ => Vec::new(),
        }
    }

    /// Fails unless every pool follows its `when_stale` right now.
    fn serves_stale(&self, last: &[&Backend]) -> Result<()> {
        Self::cells().try_for_each(|cell| {
            (self.rig.vip(cell.vip)).serves(&self.under(cell.when_stale, last))
        })
    }
}

/// Fails unless every pool has `status`, says that it serves by `policy`, and selects nobody.
fn ensure_status_reports(
    daemon: &Daemon,
    status: &str,
    policy: fn(Cell) -> &'static str,
) -> Result<()> {
    let report = daemon.status_json()?;
    for (index, cell) in Matrix::cells().enumerate() {
        let pool = &report["pools"][index];
        assert_eq!(pool["status"], status, "{pool:#}");
        assert_eq!(pool["serving"], policy(cell), "{pool:#}");
    }
    let status = daemon.status()?;
    assert!(status.backends().all(|it| !it.selected), "{status:#?}");
    Ok(())
}

fn wait_pools(daemon: &Daemon, wanted: &str) -> Result<()> {
    daemon.wait_status(&format!("every pool to be {wanted}"), |status| {
        Ok(status.pools.iter().all(|pool| pool.status == wanted))
    })?;
    Ok(())
}

#[test]
fn when_empty_decides_once_every_backend_is_down() -> Result<()> {
    let matrix = Matrix::new()?;
    let [first, second, third] = &matrix.backends;
    let daemon = matrix.rig.start(&matrix.pools(Duration::from_secs(60)))?;
    wait_pools(&daemon, "online")?;
    matrix.wait_serves(&[first, second, third])?;

    stop(second, HEALTH)?;
    third.filter(HEALTH)?;
    wait_health(&daemon, &[second], "down/refused")?;
    wait_health(&daemon, &[third], "down/timeout")?;
    wait_pools(&daemon, "degraded")?;
    matrix.wait_serves(&[first])?;

    stop(first, HEALTH)?;
    wait_health(&daemon, &[first, second], "down/refused")?;
    for cell in Matrix::cells() {
        (matrix.rig.vip(cell.vip)).wait_serves(&matrix.under(cell.when_empty, &[first]))?;
    }
    ensure_status_reports(&daemon, "error", |cell| cell.when_empty)?;

    listen(second, HEALTH)?;
    matrix.wait_serves(&[second])?;
    replies_came_by_xdp(&daemon)
}

#[test]
fn when_stale_decides_once_the_daemon_is_stuck_frozen_killed_or_stopped() -> Result<()> {
    let matrix = Matrix::new()?;
    let [first, second, down] = &matrix.backends;
    let last = [first, second];
    stop(down, HEALTH)?;
    let mut daemon = matrix.rig.start(&matrix.pools(MAX_AGE))?;
    matrix.wait_serves(&last)?;

    // With only its probe thread stuck, the daemon can still say what it knows.
    let stuck = FrozenThread::new(&daemon, "probe")?;
    sleep_past(Instant::now(), MAX_AGE);
    matrix.serves_stale(&last)?;
    wait_health(&daemon, &[first, second, down], "unknown/stale")?;
    ensure_status_reports(&daemon, "unknown", |cell| cell.when_stale)?;
    drop(stuck);
    matrix.wait_serves(&last)?;
    replies_came_by_xdp(&daemon)?;

    sleep_past(freeze(&daemon)?, MAX_AGE);
    matrix.serves_stale(&last)?;
    daemon.resume()?;
    matrix.wait_serves(&last)?;

    daemon.kill()?;
    sleep_past(Instant::now(), MAX_AGE);
    matrix.serves_stale(&last)?;

    // These results would last an hour, so it is SIGTERM that hands over.
    daemon.write_config(&balancer(&matrix.pools(Duration::from_secs(3600))))?;
    daemon.start(&[])?;
    matrix.wait_serves(&last)?;
    daemon.stop()?;
    matrix.serves_stale(&last)
}

#[test]
fn weights_share_out_connections_and_a_pool_with_no_check_serves_everyone() -> Result<()> {
    let (rig, [light, heavy]) = Rig::new([(2, 11), (3, 12)])?;
    let weighted = [(&light, 1), (&heavy, 3)].map(|(backend, weight)| {
        let entry = |family| {
            let address = backend.address(family, SERVICE);
            format!("{{ address = \"{address}\", weight = {weight} }},")
        };
        Family::BOTH.map(entry).concat()
    });
    let pools = pool("unchecked", 2, &[&light, &heavy], r#"type = "none""#)
        + "[[pool]]\nname = \"weighted\"\ntenant = \"blue\"\n"
        + &format!("backends = [{}]\n", weighted.concat())
        + &format!("check = {{ {} }}\n", expiring(MAX_AGE))
        + "when_stale = \"last\"\n"
        + &frontends(1);
    let mut daemon = rig.start(&pools)?;
    rig.vip(1).wait_serves(&[&light, &heavy])?;
    for family in Family::BOTH {
        // 600 are expected, and the bounds are 6.5 standard deviations away.
        let answers = rig.client.requests(frontend(family, 1), 800)?;
        assert!((520..=680).contains(&answers[heavy.name()]), "{answers:?}");
    }

    // Neither another pool's verdict nor the daemon's death means anything to it.
    stop(&heavy, HEALTH)?;
    rig.vip(1).wait_serves(&[&light])?;
    rig.vip(2).serves(&[&light, &heavy])?;
    let status = wait_health(&daemon, &[&light, &heavy], "unknown/unmonitored")?;
    let unchecked = status.pool("unchecked")?;
    assert_eq!(unchecked.status, "unknown");
    for backend in &unchecked.backends {
        assert!(backend.selected && backend.checks == 0, "{backend:?}");
    }
    replies_came_by_xdp(&daemon)?;
    daemon.stop()?;
    rig.vip(2).serves(&[&light, &heavy])
}
