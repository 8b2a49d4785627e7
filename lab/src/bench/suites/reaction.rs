//! How soon the nftables selection follows a start, a withdrawal and the death of a host.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::EVPULSE;
use crate::bench::backends::{BACKEND_HOSTS, BackendId, OPEN_PORT};
use crate::bench::checker::{Checker, CheckerKind, POOL_SIZE};
use crate::bench::events::Events;
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::{Figures, figure, percentile};
use crate::bench::nftables::{self, TableWatch};
use crate::bench::{Bench, CHECKER};
use crate::plan::{self, Family, VNI};
use crate::pool_config;

pub const MAX_WITHDRAWALS: usize = 200;
const FAST_CHECK: &str =
    "check = { interval = \"100ms\", timeout = \"50ms\", retry = \"50ms\", fall = 3 }\n";

pub fn start(bench: &Bench, figures: &mut Figures) -> Result<()> {
    bench.each(EVPULSE, |kind| {
        let took = balancing(bench, kind, &[], |_, took| Ok(took))?;
        figures.record(kind.name(), ("Start to all selected", "ms"), took);
        Ok(())
    })
}

pub fn withdrawal(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let stride = (bench.options.backends as usize / MAX_WITHDRAWALS).max(4);
    let withdrawn = || bench.backends.ids().step_by(stride).take(MAX_WITHDRAWALS);
    bench.each(&[CheckerKind::Port], |kind| {
        let delays = balancing(bench, kind, &[], |table, _| {
            time_withdrawals(bench, table, withdrawn(), Duration::ZERO)
        });
        bench.backends.advertise(&bench.lab)?;
        record_delays(figures, kind.name(), "Withdrawn to out", &delays?);
        Ok(())
    })
}

/// Withdraws the routes of `ids` one by one, with a random pause of `pause` to twice that before
/// each. Gives the milliseconds from the kernel's losing each to its leaving nftables.
pub fn time_withdrawals(
    bench: &Bench,
    table: &mut TableWatch,
    ids: impl Iterator<Item = BackendId>,
    pause: Duration,
) -> Result<Vec<f64>> {
    let kernel = Events::of_neighbours(bench.lab.host(CHECKER).netns())?;
    let withdraw = |id: BackendId| {
        let address = id.address(OPEN_PORT);
        sleep(pause.mul_f64(1.0 + fastrand::f64()));
        table.catch_up()?;
        table.wait("a backend to withdraw", |it| it.contains(address))?;
        id.withdraw(&bench.lab)?;
        let gone = kernel.withdrawal(id.mac())?;
        let out = table.wait("a withdrawn backend to leave", |it| !it.contains(address))?;
        millis(gone, out)
    };
    ids.map(withdraw).collect()
}

pub fn record_delays(figures: &mut Figures, label: &str, what: &str, delays: &[f64]) {
    for (name, rank) in [("median", 50), ("99th percentile", 99), ("worst", 100)] {
        let measure = format!("{what}, {name} of {}", delays.len());
        figures.record(label, (&measure, "ms"), percentile(delays, rank));
    }
}

pub fn death(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let host = bench.lab.host(BACKEND_HOSTS[0]);
    let on_host = (bench.backends.ids()).filter(|id| id.host() == host.number());
    let count = bench.options.backends as usize * 1000 / 4096;
    let failing: Vec<_> = on_host.take(count).collect();
    bench.each(EVPULSE, |kind| {
        let took = balancing(bench, kind, &failing, |table, _| {
            let spine = Events::of_nftables(bench.lab.spine())?;
            host.kill()?;
            let out = table.wait("a dead host's backends to leave", |selected| {
                !failing
                    .iter()
                    .any(|id| selected.contains(id.address(OPEN_PORT)))
            });
            host.revive()?;
            millis(spine.commit()?, out?)
        })?;
        let measure = format!("Death to all {} out", figure(count as f64));
        figures.record(kind.name(), (&measure, "ms"), took);
        Ok(())
    })
}

/// Runs `work` while evpulse balances over all backends, of which it checks `fast` more often.
/// `work` is also told how many milliseconds it took to select them all.
fn balancing<T>(
    bench: &Bench,
    kind: CheckerKind,
    fast: &[BackendId],
    work: impl FnOnce(&mut TableWatch, f64) -> Result<T>,
) -> Result<T> {
    let others = bench.backends.ids().filter(|id| !fast.contains(id));
    let others: Vec<_> = others.collect();
    let pools = (fast.chunks(POOL_SIZE).map(|pool| (pool, FAST_CHECK)))
        .chain(others.chunks(POOL_SIZE).map(|pool| (pool, "")));
    let mut config = "[output.nftables]\n".to_owned() + &Evpulse::tenant(kind, "blue", VNI);
    for (index, (pool, check)) in (0..).zip(pools) {
        let targets: Vec<_> = pool.iter().map(|one| one.address(OPEN_PORT)).collect();
        let frontend = SocketAddr::new(plan::vip(Family::V4, 10), 1000 + index);
        config += &pool_config(&format!("p{index}"), "blue", &targets);
        config += &format!("frontends = [\"{frontend}\"]\n{check}");
    }

    let netns = bench.lab.host(CHECKER).netns();
    let mut table = TableWatch::start(netns)?;
    let mut evpulse = Evpulse::spawn(bench, &config)?;
    let all_in = |table: &mut TableWatch| {
        let all = bench.options.backends as usize;
        table.wait("all backends", |selected| selected.count() == all)
    };
    let outcome = all_in(&mut table).and_then(|ready| {
        // Checks settle into their regular turns, and the event falls anywhere among them.
        sleep(Duration::from_millis(fastrand::u64(1000..1100)));
        table.catch_up()?;
        all_in(&mut table)?;
        work(&mut table, millis(evpulse.started, ready)?)
    });
    let stopped = evpulse.stop();
    nftables::delete_table(netns)?;
    stopped.and(outcome)
}

fn millis(cause: Instant, effect: Instant) -> Result<f64> {
    let span = effect.checked_duration_since(cause);
    let span = span.context("backends left the selection before they had cause to")?;
    Ok(1e3 * span.as_secs_f64())
}
