//! What a fleet writes to etcd, and how soon it agrees, when a tenth of its monitors fail at once.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::Array;
use aya::programs::Xdp;
use serde_json::Value;

use super::MEMORY;
use crate::bench::backends::attach;
use crate::bench::figures::{Figures, figure};
use crate::bench::meter::{ResourceUse, process_time};
use crate::bench::{Bench, bpf};
use crate::etcd::{Etcd, observer_config};
use crate::{Daemon, WAIT_TIMEOUT, pool_config, wait_for};

const OBSERVERS: [u8; 3] = [1, 2, 3];
/// It has the backends, and a host that only follows the votes, as a writer does.
const BACKEND_HOST: u8 = 4;
const MONITORS_PER_BACKEND: usize = 10;
/// Of each backend. The responder can fail every tenth.
const PORTS: std::ops::Range<u16> = 100..140;
/// Small pools take the most writes.
const POOL_SIZE: usize = 8;
/// Three observers share two cores with etcd and the fabric.
const CHECK: &str = "check.interval = \"2s\"\n";

fn report(daemon: &Daemon) -> Result<Value> {
    Ok(serde_json::from_str(&daemon.cli(&["fleet", "--json"])?)?)
}

/// Waits until `daemon` has these verdicts and no other.
fn wait_verdicts(daemon: &Daemon, up: usize, down: usize, unanimous: bool) -> Result<()> {
    wait_for("the fleet's verdicts", 2 * WAIT_TIMEOUT, || {
        let it = &report(daemon)?["backends"];
        let agreed = !unanimous || it["disputed"] == 0;
        ensure!(
            it["up"] == up && it["down"] == down && agreed,
            "it has {it}"
        );
        Ok(())
    })
}

/// The keys that the observers have written, and etcd's transactions.
fn writes(observers: &[Daemon], etcd: &Etcd) -> Result<[f64; 2]> {
    let keys = |daemon| {
        report(daemon)?["writes"]
            .as_f64()
            .context("no count of writes")
    };
    let keys = observers.iter().map(keys).sum::<Result<_>>()?;
    Ok([keys, etcd.revision()? as f64])
}

pub fn mass_failure(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let lab = &bench.lab;
    let count = bench.options.backends as usize * MONITORS_PER_BACKEND;
    let ids = bench.backends.ids().filter(|id| id.host() == BACKEND_HOST);
    let targets = ids.flat_map(|id| PORTS.map(move |port| id.address(port)));
    let targets: Vec<SocketAddr> = targets.take(count).collect();
    let failing = targets.iter().filter(|it| it.port() % 10 == 0).count();

    let mut programs = bpf::compile(include_str!("../backends.c"), &lab.dir().join("fleet.o"))?;
    bpf::program::<Xdp>(&mut programs, "respond")?.load()?;
    for host in OBSERVERS {
        let port = &lab.host(host).uplinks()[0].spine_port;
        attach(&mut programs, "respond", lab.spine(), port)?;
    }
    let mut etcd = Etcd::start(lab)?;
    let pools = targets.chunks(POOL_SIZE).enumerate();
    let pools = pools.map(|(index, it)| pool_config(&format!("p{index}"), "blue", it) + CHECK);
    let rest = format!(
        "send = \"direct\"\n{}{}",
        etcd.config(),
        pools.collect::<String>()
    );
    let mut observers = Vec::new();
    for host in OBSERVERS {
        let start = || {
            lab.host(host)
                .start_daemon(&(observer_config(host) + &rest))
        };
        let shares_with_etcd = host == OBSERVERS[2];
        observers.push(match shares_with_etcd {
            true => start()?,
            false => bench.cores.pinned(start)?,
        });
    }
    let follower = format!("name = \"follower\"\n{}", etcd.config());
    let follower = lab.host(BACKEND_HOST).start_daemon(&follower)?;
    wait_for("the fleet to come to rest", 2 * WAIT_TIMEOUT, || {
        let revision = etcd.revision()?;
        sleep(Duration::from_secs(3));
        let fleet = report(&follower)?;
        let hosts = fleet["hosts"].as_array().into_iter().flatten();
        let observing = hosts.filter(|host| host["backends"] == count).count();
        ensure!(observing == OBSERVERS.len(), "it has {fleet:#}");
        ensure!(etcd.revision()? == revision, "it is still writing");
        Ok(())
    })?;
    wait_verdicts(&follower, count, 0, true)?;
    let label = format!("{} monitors", figure(count as f64));
    let mut record = |measure, value| figures.record(&label, measure, value);
    record(MEMORY, ResourceUse::of(follower.pid()?)?.bytes() / 1e6);

    let before = writes(&observers, &etcd)?;
    sleep(bench.options.window());
    let steady = writes(&observers, &etcd)?;
    record(("Keys written while steady", "keys"), steady[0] - before[0]);

    let mut switch = Array::try_from(programs.map_mut("failing").context("no such map")?)?;
    switch.set(0, 1_u32, 0)?;
    let failed = Instant::now();
    wait_verdicts(&follower, count - failing, failing, false)?;
    let decided = failed.elapsed().as_secs_f64();
    wait_verdicts(&follower, count - failing, failing, true)?;
    let unanimous = failed.elapsed().as_secs_f64();
    let after = writes(&observers, &etcd)?;
    let [keys, transactions] = [0, 1].map(|it| after[it] - steady[it]);
    record(("A tenth fail, to every verdict", "ms"), 1e3 * decided);
    record(("A tenth fail, to every vote", "ms"), 1e3 * unanimous);
    record(("Keys written for that", "keys"), keys);
    record(("Transactions for that", "transactions"), transactions);
    record(("Write rate over that time", "keys/s"), keys / unanimous);

    // Nobody asks the follower anything meanwhile, so its time goes to the votes alone.
    let idle = process_time(follower.pid()?)?;
    switch.set(0, 0, 0)?;
    wait_verdicts(&observers[0], count, 0, true)?;
    let spent = (process_time(follower.pid()?)? - idle).as_secs_f64();
    let keys = writes(&observers, &etcd)?[0] - after[0];
    record(("CPU to follow a key", "µs"), 1e6 * spent / keys);

    observers.iter_mut().try_for_each(Daemon::stop)?;
    etcd.wipe()
}
