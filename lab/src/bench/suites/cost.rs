//! What checking costs in CPU, memory and descriptors.

use std::net::SocketAddr;

use anyhow::{Result, ensure};

use super::{CORE_BUSY, CPU_PER_CHECK, EVERYONE, MEMORY, SCALES};
use crate::bench::checker::{Answer, Contender, Job};
use crate::bench::evpulse::Evpulse;
use crate::bench::farm::{CLOSED_PORT, HOMES, OPEN_PORT, SILENT_PORT};
use crate::bench::results::{Measure, Sheet, figure};
use crate::bench::trial::{Trial, Window};
use crate::bench::{Bench, CHECKER};
use crate::plan::{self, Family, Mac};
use crate::{PATIENCE, pool_config, wait_until};

const MEGABYTE: f64 = 1e6;
const FIRST_VNI: u32 = 20_000;
const PROCESS_TIME: Measure<'_> = ("Process time", "%");
const CORE_BY_STAT: Measure<'_> = ("Core busy by /proc/stat", "%");

pub fn of_checks(bench: &Bench, sheet: &mut Sheet, answer: Answer) -> Result<()> {
    let port = match answer {
        Answer::Accept => OPEN_PORT,
        Answer::Refuse => CLOSED_PORT,
        Answer::Ignore => SILENT_PORT,
    };
    let job = Job {
        answer,
        ..Job::new(bench.farm.targets(bench.options.backends, port))
    };
    bench.each(EVERYONE, |contender| {
        let trial = Trial::run(bench, contender, &job)?.flawless()?;
        record(sheet, contender.name(), &trial)
    })?;
    if answer == Answer::Accept {
        baseline(bench, sheet)?;
    }
    Ok(())
}

pub fn at_rest(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    bench.each(&[Contender::Port], |contender| {
        for monitors in [0, 10] {
            let job = Job::new(bench.farm.targets(monitors, OPEN_PORT));
            let window = Trial::run(bench, contender, &job)?.flawless()?.window;
            let subject = format!("{monitors} monitors");
            sheet.record(&subject, CORE_BUSY, 100.0 * window.busy);
            sheet.record(&subject, PROCESS_TIME, 100.0 * window.process);
        }
        baseline(bench, sheet)
    })
}

pub fn at_scale(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    let addresses = bench.options.backends;
    bench.each(&[Contender::Direct], |contender| {
        let mut smallest = None;
        for monitors in SCALES.map(|scale| scale * addresses) {
            let job = Job::new(bench.farm.targets(monitors, OPEN_PORT));
            let trial = Trial::run(bench, contender, &job)?.flawless()?;
            let [count, distinct] = [monitors, addresses].map(|number| figure(number.into()));
            let subject = format!("{count} monitors of {distinct} addresses");
            record(sheet, &subject, &trial)?;
            let bytes = trial.footprint.bytes();
            let base = *smallest.get_or_insert(bytes);
            if monitors > addresses {
                let each = (bytes - base) / f64::from(monitors - addresses);
                sheet.record(&subject, ("Memory for each further monitor", "B"), each);
            }
        }
        Ok(())
    })
}

/// Compares many tenants of one monitor each with one tenant of as many monitors.
pub fn of_tenants(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    let count = (bench.options.backends / 16).max(2);
    let vnis: Vec<_> = (0..count).map(|index| FIRST_VNI + index).collect();
    if sheet.rows.is_empty() {
        add_tenants(bench, &vnis)?;
    }
    let target = SocketAddr::new(plan::svi_ip(Family::V4, HOMES[0]), OPEN_PORT);
    bench.each(&[Contender::Port], |contender| {
        let job = Job::new(bench.farm.targets(count, OPEN_PORT));
        let one = Trial::run(bench, contender, &job)?.flawless()?;
        record(sheet, "1 tenant", &one)?;

        let subject = format!("{count} tenants");
        bench.show(&subject);
        let mut config = String::new();
        for (index, &vni) in vnis.iter().enumerate() {
            let tenant = format!("t{index}");
            config += &Evpulse::tenant(contender, &tenant, vni);
            config += &pool_config(&format!("p{index}"), &tenant, &[target]);
        }
        let evpulse = Evpulse::start(bench, &config)?;
        // Sources come one by one, and the first could make all the checks of a warm-up alone.
        evpulse.daemon.wait_all_up()?;
        let many = Trial::of(bench, Box::new(evpulse), &job, "many")?.flawless()?;
        record(sheet, &subject, &many)?;
        let more = (many.footprint.bytes() - one.footprint.bytes()) / MEGABYTE;
        sheet.record(&subject, ("Further memory", "MB"), more);
        Ok(())
    })
}

/// Adds tenants to the checking host and one other, whose own address is the backend in each.
fn add_tenants(bench: &Bench, vnis: &[u32]) -> Result<()> {
    bench.show("adding tenants");
    let [checker, home] = [CHECKER, HOMES[0]].map(|number| bench.lab.host(number));
    bench.lab.add_tenants(vnis, &[CHECKER, home.number()])?;
    // FRR misses an address that comes before it has taken in the address's VNI.
    wait_until("the tenants' VTEPs", 3 * PATIENCE, || {
        let rows = checker.netns().bridge("fdb show")?;
        let floods = |vni| rows.contains(&format!("{} dev {} ", Mac([0; 6]), checker.vxlan(vni)));
        Ok(vnis.iter().copied().all(floods))
    })?;
    let ip = plan::svi_ip(Family::V4, home.number());
    let address = |&vni| plan::add_tenant_address(ip, &home.bridge(vni));
    (home.netns()).ip(&vnis.iter().map(address).collect::<String>())?;
    wait_until("the tenants' routes", 3 * PATIENCE, || {
        let rows = (checker.netns()).ip(&format!("neighbour show to {ip} nud noarp"))?;
        Ok(rows.lines().count() == vnis.len())
    })
}

fn record(sheet: &mut Sheet, subject: &str, trial: &Trial) -> Result<()> {
    ensure!(trial.rate > 0.0, "the backends saw no check");
    let (window, footprint) = (&trial.window, trial.footprint);
    for (measure, value) in [
        (CPU_PER_CHECK, trial.micros_per_check()),
        (CORE_BUSY, 100.0 * window.busy),
        (CORE_BY_STAT, 100.0 * window.busy_by_stat),
        (PROCESS_TIME, 100.0 * window.process),
        (("Checks at the backends", "/s"), trial.rate),
        (("Checks by its own count", "/s"), trial.own_rate),
        (("RSS", "MB"), footprint.resident as f64 / MEGABYTE),
        (MEMORY, footprint.bytes() / MEGABYTE),
        (("Descriptors", ""), footprint.descriptors as f64),
    ] {
        sheet.record(subject, measure, value);
    }
    Ok(())
}

/// The core with no checker on it. This is reported, and subtracted from nothing.
fn baseline(bench: &Bench, sheet: &mut Sheet) -> Result<()> {
    bench.show("the core with no checker");
    let window = Window::measure(bench, None)?;
    sheet.record("no checker", CORE_BUSY, 100.0 * window.busy);
    sheet.record("no checker", CORE_BY_STAT, 100.0 * window.busy_by_stat);
    Ok(())
}
