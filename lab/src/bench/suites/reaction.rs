//! How soon the nftables selection follows a start, a withdrawal and the death of a host.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::EVPULSE;
use crate::bench::checker::{Checker, Contender, POOL_SIZE};
use crate::bench::events::{Events, Selection};
use crate::bench::evpulse::Evpulse;
use crate::bench::farm::{HOMES, Member, OPEN_PORT};
use crate::bench::results::{Sheet, figure, percentile};
use crate::bench::{Bench, CHECKER};
use crate::plan::{self, Family, VNI};
use crate::pool_config;

const MOST_WITHDRAWALS: usize = 200;
const FAST_CHECK: &str =
    "check = { interval = \"100ms\", timeout = \"50ms\", retry = \"50ms\", fall = 3 }\n";

pub fn start(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    bench.each(EVPULSE, |contender| {
        let took = balancing(bench, contender, &[], |_, took| Ok(took))?;
        sheet.record(contender.name(), ("Start to all selected", "ms"), took);
        Ok(())
    })
}

pub fn withdrawal(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    let stride = (bench.options.backends as usize / MOST_WITHDRAWALS).max(4);
    let victims = || bench.farm.members().step_by(stride).take(MOST_WITHDRAWALS);
    bench.each(&[Contender::Port], |contender| {
        let delays = balancing(bench, contender, &[], |selection, _| {
            let kernel = Events::of_neighbours(bench.lab.host(CHECKER).netns())?;
            let withdraw = |victim: Member| {
                victim.withdraw(&bench.lab)?;
                let gone = kernel.withdrawal(victim.mac())?;
                let out = selection.wait("a withdrawn backend to leave", |selected| {
                    !selected.contains(&victim.ip())
                })?;
                millis(gone, out)
            };
            victims().map(withdraw).collect::<Result<Vec<_>>>()
        });
        bench.farm.advertise(&bench.lab)?;
        let delays = delays?;
        for (name, rank) in [("median", 50), ("99th percentile", 99), ("worst", 100)] {
            let measure = format!("Withdrawn to out, {name} of {}", delays.len());
            sheet.record(
                contender.name(),
                (&measure, "ms"),
                percentile(&delays, rank),
            );
        }
        Ok(())
    })
}

pub fn death(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    let host = bench.lab.host(HOMES[0]);
    let residents = (bench.farm.members()).filter(|member| member.host() == host.number());
    let count = bench.options.backends as usize * 1000 / 4096;
    let doomed: Vec<_> = residents.take(count).collect();
    bench.each(EVPULSE, |contender| {
        let took = balancing(bench, contender, &doomed, |selection, _| {
            let spine = Events::of_nftables(bench.lab.spine())?;
            host.kill()?;
            let out = selection.wait("a dead host's backends to leave", |selected| {
                !doomed.iter().any(|member| selected.contains(&member.ip()))
            });
            host.revive()?;
            millis(spine.commit()?, out?)
        })?;
        let measure = format!("Death to all {} out", figure(count as f64));
        sheet.record(contender.name(), (&measure, "ms"), took);
        Ok(())
    })
}

/// Runs `work` while evpulse balances over all backends, of which it checks `fast` more often.
/// `work` is also told how many milliseconds it took to select them all.
fn balancing<T>(
    bench: &Bench,
    contender: Contender,
    fast: &[Member],
    work: impl FnOnce(&mut Selection, f64) -> Result<T>,
) -> Result<T> {
    let others = bench.farm.members().filter(|member| !fast.contains(member));
    let others: Vec<_> = others.collect();
    let pools = (fast.chunks(POOL_SIZE).map(|pool| (pool, FAST_CHECK)))
        .chain(others.chunks(POOL_SIZE).map(|pool| (pool, "")));
    let mut config = "[output.nftables]\n".to_owned() + &Evpulse::tenant(contender, "blue", VNI);
    for (index, (pool, check)) in (0..).zip(pools) {
        let targets: Vec<_> = pool.iter().map(|one| one.address(OPEN_PORT)).collect();
        let frontend = SocketAddr::new(plan::vip(Family::V4, 10), 1000 + index);
        config += &pool_config(&format!("p{index}"), "blue", &targets);
        config += &format!("frontends = [\"{frontend}\"]\n{check}");
    }

    let netns = bench.lab.host(CHECKER).netns();
    let mut selection = Selection::watch(netns)?;
    let mut evpulse = Evpulse::spawn(bench, &config)?;
    let all_in = |selection: &mut Selection| {
        let everyone = bench.options.backends as usize;
        selection.wait("all backends", |selected| selected.len() == everyone)
    };
    let outcome = all_in(&mut selection).and_then(|ready| {
        // Checks settle into their regular turns, and the event falls anywhere among them.
        sleep(Duration::from_millis(fastrand::u64(1000..1100)));
        selection.catch_up()?;
        all_in(&mut selection)?;
        work(&mut selection, millis(evpulse.started, ready)?)
    });
    let stopped = evpulse.stop();
    // The table would keep conntrack on for the suites that follow.
    netns.nft("add table inet evpulse\ndelete table inet evpulse")?;
    stopped.and(outcome)
}

fn millis(cause: Instant, effect: Instant) -> Result<f64> {
    let span = effect.checked_duration_since(cause);
    let span = span.context("backends left the selection before they had cause to")?;
    Ok(1e3 * span.as_secs_f64())
}
