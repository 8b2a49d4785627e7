//! What checking costs in CPU, memory and descriptors.

use std::net::SocketAddr;

use anyhow::{Result, ensure};

use super::{ALL_CHECKERS, CORE_BUSY, CPU_PER_CHECK, MEMORY, SCALES};
use crate::bench::backends::{BACKEND_HOSTS, CLOSED_PORT, OPEN_PORT, SILENT_PORT};
use crate::bench::checker::{Answer, CheckerKind, Job};
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::{Figures, Measure, figure};
use crate::bench::trial::{Trial, Window};
use crate::bench::{Bench, CHECKER};
use crate::plan::{self, Family, Mac};
use crate::{WAIT_TIMEOUT, pool_config, wait_until};

const MEGABYTE: f64 = 1e6;
const FIRST_VNI: u32 = 20_000;
const PROCESS_TIME: Measure<'_> = ("Process time", "%");
const CORE_BY_STAT: Measure<'_> = ("Core busy by /proc/stat", "%");

pub fn of_checks(bench: &Bench, figures: &mut Figures, answer: Answer) -> Result<()> {
    let port = match answer {
        Answer::Accept => OPEN_PORT,
        Answer::Refuse => CLOSED_PORT,
        Answer::Ignore => SILENT_PORT,
    };
    let job = Job {
        answer,
        ..Job::new(bench.backends.targets(bench.options.backends, port))
    };
    bench.each(ALL_CHECKERS, |kind| {
        let trial = Trial::run(bench, kind, &job)?.without_false_results()?;
        record(figures, kind.name(), &trial)
    })?;
    if answer == Answer::Accept {
        baseline(bench, figures)?;
    }
    Ok(())
}

pub fn at_rest(bench: &Bench, figures: &mut Figures) -> Result<()> {
    bench.each(&[CheckerKind::Port], |kind| {
        for monitors in [0, 10] {
            let job = Job::new(bench.backends.targets(monitors, OPEN_PORT));
            let window = Trial::run(bench, kind, &job)?
                .without_false_results()?
                .window;
            let label = format!("{monitors} monitors");
            figures.record(&label, CORE_BUSY, 100.0 * window.busy);
            figures.record(&label, PROCESS_TIME, 100.0 * window.process);
        }
        baseline(bench, figures)
    })
}

pub fn at_scale(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let addresses = bench.options.backends;
    bench.each(&[CheckerKind::Direct], |kind| {
        let mut smallest = None;
        for monitors in SCALES.map(|scale| scale * addresses) {
            let job = Job::new(bench.backends.targets(monitors, OPEN_PORT));
            let trial = Trial::run(bench, kind, &job)?.without_false_results()?;
            let [count, distinct] = [monitors, addresses].map(|number| figure(number.into()));
            let label = format!("{count} monitors of {distinct} addresses");
            record(figures, &label, &trial)?;
            let bytes = trial.resources.bytes();
            let base = *smallest.get_or_insert(bytes);
            if monitors > addresses {
                let each = (bytes - base) / f64::from(monitors - addresses);
                figures.record(&label, ("Memory for each further monitor", "B"), each);
            }
        }
        Ok(())
    })
}

/// Compares many tenants of one monitor each with one tenant of as many monitors.
pub fn of_tenants(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let count = (bench.options.backends / 16).max(2);
    let vnis: Vec<_> = (0..count).map(|index| FIRST_VNI + index).collect();
    if figures.rows.is_empty() {
        add_tenants(bench, &vnis)?;
    }
    let target = SocketAddr::new(plan::svi_ip(Family::V4, BACKEND_HOSTS[0]), OPEN_PORT);
    bench.each(&[CheckerKind::Port], |kind| {
        let job = Job::new(bench.backends.targets(count, OPEN_PORT));
        let one = Trial::run(bench, kind, &job)?.without_false_results()?;
        record(figures, "1 tenant", &one)?;

        let label = format!("{count} tenants");
        bench.show(&label);
        let mut config = String::new();
        for (index, &vni) in vnis.iter().enumerate() {
            let tenant = format!("t{index}");
            config += &Evpulse::tenant(kind, &tenant, vni);
            config += &pool_config(&format!("p{index}"), &tenant, &[target]);
        }
        let evpulse = Evpulse::start(bench, &config)?;
        // Sources come one by one, and the first could make all the checks of a warm-up alone.
        evpulse.daemon.wait_all_up()?;
        let many = Trial::of(bench, Box::new(evpulse), &job, "many")?.without_false_results()?;
        record(figures, &label, &many)?;
        let more = (many.resources.bytes() - one.resources.bytes()) / MEGABYTE;
        figures.record(&label, ("Further memory", "MB"), more);
        Ok(())
    })
}

/// Adds tenants to the checking host and one other, whose own address is the backend in each.
fn add_tenants(bench: &Bench, vnis: &[u32]) -> Result<()> {
    bench.show("adding tenants");
    let [checker, backend_host] = [CHECKER, BACKEND_HOSTS[0]].map(|number| bench.lab.host(number));
    bench
        .lab
        .add_tenants(vnis, &[CHECKER, backend_host.number()])?;
    // FRR misses an address that comes before it has taken in the address's VNI.
    wait_until("the tenants' VTEPs", 3 * WAIT_TIMEOUT, || {
        let rows = checker.netns().bridge("fdb show")?;
        let floods = |vni| rows.contains(&format!("{} dev {} ", Mac([0; 6]), checker.vxlan(vni)));
        Ok(vnis.iter().copied().all(floods))
    })?;
    let ip = plan::svi_ip(Family::V4, backend_host.number());
    let address = |&vni| plan::add_tenant_address(ip, &backend_host.bridge(vni));
    (backend_host.netns()).ip(&vnis.iter().map(address).collect::<String>())?;
    wait_until("the tenants' routes", 3 * WAIT_TIMEOUT, || {
        let rows = (checker.netns()).ip(&format!("neighbour show to {ip} nud noarp"))?;
        Ok(rows.lines().count() == vnis.len())
    })
}

pub fn record(figures: &mut Figures, label: &str, trial: &Trial) -> Result<()> {
    ensure!(trial.rate > 0.0, "the backends saw no check");
    let (window, resources) = (&trial.window, trial.resources);
    for (measure, value) in [
        (CPU_PER_CHECK, trial.micros_per_check()),
        (CORE_BUSY, 100.0 * window.busy),
        (CORE_BY_STAT, 100.0 * window.busy_by_stat),
        (PROCESS_TIME, 100.0 * window.process),
        (("Checks at the backends", "/s"), trial.rate),
        (("Checks by its own count", "/s"), trial.own_rate),
        (
            ("Frames that the lab dropped", ""),
            trial.drops.total() as f64,
        ),
        (("RSS", "MB"), resources.resident as f64 / MEGABYTE),
        (MEMORY, resources.bytes() / MEGABYTE),
        (("Descriptors", ""), resources.descriptors as f64),
    ] {
        figures.record(label, measure, value);
    }
    Ok(())
}

/// The core with no checker on it. This is reported, and subtracted from nothing.
pub fn baseline(bench: &Bench, figures: &mut Figures) -> Result<()> {
    bench.show("the core with no checker");
    let window = Window::measure(bench, None)?;
    figures.record("no checker", CORE_BUSY, 100.0 * window.busy);
    figures.record("no checker", CORE_BY_STAT, 100.0 * window.busy_by_stat);
    Ok(())
}
