//! Whether a change costs as much in a large config as in a small one, with nftables.

mod balancer;
mod cpu_per_change;
mod pools;

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::balancer::Balancer;
use self::cpu_per_change::{ChangeKind, CostMeter, SETTLE_TIME};
use self::pools::{Pools, RARE_INTERVAL};
use super::reaction::{MAX_WITHDRAWALS, record_delays, time_withdrawals};
use crate::bench::Bench;
use crate::bench::checker::CheckerKind;
use crate::bench::figures::{Figures, figure};
use crate::bench::process_cost::BytesWritten;

/// The most checks a second beside which withdrawals are timed.
const BUSY_CHECK_RATE: u32 = 40_960;
const PAUSE_BEFORE_WITHDRAWAL: Duration = Duration::from_millis(10);
const MEGABYTE: f64 = 1e6;

pub fn at_every_size(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let mut sizes = bench.options.sizes.clone();
    sizes.sort_unstable();
    sizes.dedup();
    let (smallest, largest) = (sizes[0], sizes[sizes.len() - 1]);
    let pools = Pools::new(bench.options.backends, smallest, largest)?;
    bench.each(&[CheckerKind::Direct], |_| {
        let measure = |&size: &u32| at_size(bench, figures, &pools, size);
        let costs = sizes.iter().map(measure).collect::<Result<Vec<_>>>()?;
        if let [first, .., last] = &costs[..] {
            let [largest, smallest] = [largest, smallest].map(|size| figure(size.into()));
            let label = format!("{largest} over {smallest} backends");
            for (kind, (first, last)) in ChangeKind::ALL.iter().zip(first.iter().zip(last)) {
                let measure = kind.measure();
                if first.min(*last) > 0.0 {
                    figures.record(&label, (&measure, "times"), last / first);
                } else {
                    bench.note(&format!(
                        "{measure}: no ratio, since idle noise hides the cost"
                    ));
                }
            }
        }
        one_by_one(bench, figures, &pools)
    })
}

/// Gives the microseconds of CPU for each of [`ChangeKind::ALL`].
fn at_size(bench: &Bench, figures: &mut Figures, pools: &Pools, size: u32) -> Result<Vec<f64>> {
    let label = format!("{} backends", figure(size.into()));
    bench.show(&format!("{label}: start"));
    let mut balancer = Balancer::start(bench, &pools.config(size, RARE_INTERVAL))?;
    let all = size as usize;
    let loaded = (balancer.table).wait("every backend", |it| it.count() == all)?;
    let (cpu, took) = (balancer.cpu_time()?, loaded - balancer.evpulse.started);
    figures.record(
        &label,
        ("CPU from start to all in nftables", "s"),
        cpu.as_secs_f64(),
    );
    figures.record(
        &label,
        ("Of that, loading nftables", "s"),
        balancer.nftables_cpu_time()?.as_secs_f64(),
    );
    figures.record(
        &label,
        ("Time from start to all in nftables", "s"),
        took.as_secs_f64(),
    );

    let timeouts_before = balancer.evpulse.totals()?.timeouts;
    let mut meter = CostMeter::start(&balancer)?;
    let mut costs = Vec::new();
    for kind in ChangeKind::ALL {
        let measure = kind.measure();
        bench.show(&format!("{label}: {measure}"));
        let cost = meter.measure(bench, &mut balancer, pools, kind)?;
        for (detail, micros) in [
            ("", cost.net),
            (": idle CPU subtracted", cost.idle),
            (": uncertainty of that", cost.idle_uncertainty),
        ] {
            figures.record(&label, (&format!("{measure}{detail}"), "µs"), micros);
        }
        costs.push(cost.net);
    }
    // A timeout brings the checks behind its VTEP forward, which would count as a change's cost.
    let timeouts = balancer.evpulse.totals()?.timeouts - timeouts_before;
    figures.record(&label, ("Timeouts during the changes", ""), timeouts as f64);

    bench.show(&format!("{label}: withdrawals"));
    let mut withdraw = |balancer: &mut Balancer<'_>, half, what: &str| {
        let ids = pools.to_withdraw(half).take(MAX_WITHDRAWALS);
        let delays = time_withdrawals(bench, &mut balancer.table, ids, PAUSE_BEFORE_WITHDRAWAL)?;
        record_delays(figures, &label, what, &delays);
        anyhow::Ok(())
    };
    withdraw(&mut balancer, 0, "Withdrawn to out, idle")?;
    let interval = Duration::from_secs(size.div_ceil(BUSY_CHECK_RATE).into());
    let rate = balancer.check_every(interval, &pools.config(size, interval))?;
    withdraw(&mut balancer, 1, "Withdrawn to out, while checking")?;
    figures.record(&label, ("Rate of checks while checking", "/s"), rate);

    balancer.stop()?;
    bench.backends.advertise(&bench.lab)?;
    Ok(costs)
}

/// Adds pools to a daemon that has none, each as soon as the last is acknowledged. Nothing is
/// subtracted from these figures.
fn one_by_one(bench: &Bench, figures: &mut Figures, pools: &Pools) -> Result<()> {
    let count = bench.options.pools;
    let label = format!("{} pools", figure(count.into()));
    bench.show(&format!("{label}, one by one"));
    let mut balancer = Balancer::start(bench, &Pools::empty_config())?;
    balancer.wait_answering()?;
    let pid = balancer.evpulse.daemon.pid()?;
    let (cpu_before, bytes_before) = (balancer.cpu_time()?, BytesWritten::by(pid)?);
    let mut backends = 0;
    for number in 0..count {
        backends += balancer.put_pool(pools, number)?.len();
    }
    (balancer.table).wait("every new backend", |it| it.count() == backends)?;
    sleep(SETTLE_TIME);
    let (cpu, bytes) = (balancer.cpu_time()? - cpu_before, BytesWritten::by(pid)?);
    let by_calls = bytes.by_calls - bytes_before.by_calls;
    let to_disk = bytes.to_disk - bytes_before.to_disk;
    ensure!(by_calls > 0, "the kernel counted no write");
    for (measure, value) in [
        (("CPU to add them one by one", "s"), cpu.as_secs_f64()),
        (
            ("Written for that, by all write calls", "MB"),
            by_calls as f64 / MEGABYTE,
        ),
        (
            ("Written for that, in pages to the disk", "MB"),
            to_disk as f64 / MEGABYTE,
        ),
    ] {
        figures.record(&label, measure, value);
    }
    balancer.stop()
}
