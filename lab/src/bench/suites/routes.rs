//! What a large routing table that keeps changing costs a daemon with a routed tenant.
//!
//! It has two namespaces of its own, whose rows are written as FRR writes them. A routing daemon would
//! need more than a core for so many routes.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::bench::Bench;
use crate::bench::checker::{Checker, CheckerKind, Job};
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::{Figures, figure};
use crate::bench::meter::{ResourceUse, peak_resident, reset_peak_resident};
use crate::bench::trial::{Window, warm_up};
use crate::{Daemon, Netns, SOURCE_MAC, WAIT_TIMEOUT, pool_config, wait_for};

/// The table's size with the default number of backends.
const ROUTES: u64 = 100_000;
const DEFAULT_BACKENDS: u64 = 4096;
const CHANGE_INTERVAL: Duration = Duration::from_millis(1);
const MEGABYTE: f64 = 1e6;

const L3VNI: u32 = 5000;
const SOURCE: &str = "198.18.99.250";
const BACKENDS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
const PORT: u16 = 80;
/// The checking host is router 1, and router 2 has the backends. The others have only routes.
const ROUTERS: std::ops::Range<u32> = 2..34;

/// The checking host, and the host of its backends.
struct Hosts {
    checker: Netns,
    _listener: TcpListener,
}

fn add_l3vni(router: u32) -> String {
    format!(
        "address add 192.0.2.{router}/24 dev eth0
         link add br5000 address {} up type bridge
         link add vx5000 master br5000 up type vxlan id {L3VNI} local 192.0.2.{router} dstport 4789 nolearning\n",
        router_mac(router)
    )
}

fn router_mac(router: u32) -> String {
    format!("02:bb:00:00:00:{router:02x}")
}

/// Gives a host the rows of another's router MAC, and a nexthop object for it in each family.
fn add_routers(host: &Netns, routers: impl Iterator<Item = u32>) -> Result<()> {
    let (mut ip, mut fdb) = (String::new(), String::new());
    for router in routers {
        let (vtep, mac) = (format!("192.0.2.{router}"), router_mac(router));
        fdb += &format!("fdb add {mac} dev vx5000 dst {vtep} self extern_learn\n");
        fdb += &format!("fdb add {mac} dev vx5000 master extern_learn\n");
        for (id, gateway) in [
            (router, vtep.clone()),
            (100 + router, format!("::ffff:{vtep}")),
        ] {
            ip += &format!(
                "neighbour add {gateway} lladdr {mac} dev br5000 extern_learn nud noarp\n"
            );
            ip += &format!("nexthop add id {id} via {gateway} dev br5000 onlink\n");
        }
    }
    host.bridge(&fdb)?;
    host.ip(&ip).map(drop)
}

impl Hosts {
    fn build(bench: &Bench, name: &str) -> Result<Self> {
        let checker = bench.lab.add_netns(&format!("{name}-checker"))?;
        let peer = bench.lab.add_netns(&format!("{name}-peer"))?;
        let peer_name = peer.name();
        checker.ip(&format!(
            "link add eth0 up type veth peer name eth0 netns {peer_name}"
        ))?;
        peer.ip("link set eth0 up")?;
        peer.tool("ethtool -K eth0 tx off", "")?;
        checker.enable_forwarding()?;
        checker.ip(&add_l3vni(1))?;
        peer.ip(&add_l3vni(2))?;
        peer.tool("ethtool -K br5000 tx off", "")?;
        add_routers(&checker, ROUTERS)?;
        add_routers(&peer, 1..2)?;
        peer.ip(&format!(
            "route add local {BACKENDS}/16 dev lo\nroute add {SOURCE} nhid 1"
        ))?;

        let mut script = format!("route add {BACKENDS}/16 nhid 2 metric 20\n");
        // Each router shares a group with the next, in each family.
        for id in ROUTERS.skip(1).flat_map(|router| [router, 100 + router]) {
            script += &format!("nexthop add id {} group {}/{id}\n", 1000 + id, id - 1);
        }
        // The routers that do not exist are not asked for.
        for router in ROUTERS.skip(1) {
            script += &format!(
                "neighbour add 192.0.2.{router} lladdr {} dev eth0\n",
                router_mac(router)
            );
        }
        checker.ip(&script)?;
        let _listener = peer.enter(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?))?;
        Ok(Self { checker, _listener })
    }
}

/// An `ip` command for one of the table's host routes, of which every second one is IPv6.
fn route(verb: &str, number: u32, way: u32) -> String {
    let (address, first_id): (IpAddr, _) = match number % 2 {
        0 => (Ipv4Addr::from_bits(0x6440_0000 + number).into(), 0),
        _ => (
            Ipv6Addr::from_bits((0x2001_0db8_0300 << 80) + u128::from(number)).into(),
            100,
        ),
    };
    // Half of the ways are groups.
    let routers = ROUTERS.len() as u32 - 1;
    let id = first_id + ROUTERS.start + 1 + way % routers + 1000 * (way / routers % 2);
    match verb {
        "delete" => format!("route delete {address} metric 20\n"),
        _ => format!("route {verb} {address} nhid {id} proto bgp metric 20\n"),
    }
}

/// Withdraws, adds and moves routes at random, one at a time, until `done`. Gives the changes a second.
fn churn(host: &Netns, routes: u32, done: &AtomicBool) -> Result<f64> {
    let mut ip = host.command("ip");
    let mut ip = ip.args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    let mut input = ip.stdin.take().context("ip has no input")?;
    let (start, mut count) = (Instant::now(), 0);
    while !done.load(Ordering::Relaxed) {
        let (withdrawn, moved) = (fastrand::u32(..routes), fastrand::u32(..routes));
        for (verb, number) in [
            ("delete", withdrawn),
            ("add", withdrawn),
            ("replace", moved),
        ] {
            sleep((start + count * CHANGE_INTERVAL).saturating_duration_since(Instant::now()));
            input.write_all(route(verb, number, fastrand::u32(..)).as_bytes())?;
            count += 1;
        }
    }
    drop(input);
    ensure!(ip.wait()?.success(), "ip refused a change to the routes");
    Ok(f64::from(count) / start.elapsed().as_secs_f64())
}

/// What one daemon cost. Shares of a core are in percent, and memory is in MB.
struct Cost {
    core: f64,
    process: f64,
    memory: f64,
    peak: f64,
}

fn measure(bench: &Bench, host: &Netns, job: &Job) -> Result<Cost> {
    let config = format!(
        "[[tenant]]\nname = 'blue'\nl3vni = {L3VNI}\nsource_mac = '{SOURCE_MAC}'\nsource_ips = ['{SOURCE}']\n{}",
        pool_config("p0", "blue", &job.targets)
    );
    let mut evpulse = Evpulse::launch(bench, Daemon::new(host, &config)?)?;
    wait_for("evpulse to answer", WAIT_TIMEOUT, || evpulse.totals())
        .with_context(|| evpulse.daemon.log())?;
    evpulse.daemon.wait_all_up()?;
    warm_up(&evpulse, job)?;
    let pid = evpulse.pid()?;
    let window = Window::measure(bench, Some(pid))?;
    let resources = ResourceUse::of(pid)?;
    let false_results = evpulse.false_results(job)?;
    ensure!(false_results == 0, "{false_results} false results");

    // The kernel removes this route in silence, so only a new reading of the table shows that it is gone.
    let backend = job.targets[0];
    host.ip(&format!(
        "link add spare up type bridge\nroute add {} dev spare",
        backend.ip()
    ))?;
    evpulse.daemon.wait_backend(backend, "down", "no-route")?;
    reset_peak_resident(pid)?;
    host.ip("link set spare down")?;
    evpulse.daemon.wait_backend(backend, "up", "ok")?;
    let peak = peak_resident(pid)? + resources.bpf;
    host.ip("link delete spare")?;
    let log = evpulse.daemon.log();
    ensure!(!log.contains("events were lost"), "it fell behind:\n{log}");
    evpulse.stop()?;
    Ok(Cost {
        core: 100.0 * window.busy,
        process: 100.0 * window.process,
        memory: resources.bytes() / MEGABYTE,
        peak: peak as f64 / MEGABYTE,
    })
}

pub fn under_churn(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let size = u64::from(bench.options.backends);
    let routes = (ROUTES * size / DEFAULT_BACKENDS) as u32;
    let backend =
        |number| SocketAddr::from((Ipv4Addr::from_bits(BACKENDS.to_bits() + number), PORT));
    let job = Job::new((1..=(size / 16) as u32).map(backend).collect());
    bench.each(&[CheckerKind::Port], |_| {
        let round = figures.rows.first().map_or(0, |row| row.samples.len());
        let hosts = Hosts::build(bench, &format!("routes{round}"))?;
        let host = &hosts.checker;
        bench.show("an empty table");
        let empty = measure(bench, host, &job)?;

        let label = format!("{} routes", figure(routes.into()));
        bench.show(&label);
        host.ip(&(0..routes)
            .map(|it| route("add", it, it / 2))
            .collect::<String>())?;
        let done = AtomicBool::new(false);
        let (full, rate) = scope(|threads| {
            let churner = threads.spawn(|| churn(host, routes, &done));
            let full = measure(bench, host, &job);
            done.store(true, Ordering::Relaxed);
            (
                full,
                churner.join().map_err(|_| anyhow!("the changes stopped")),
            )
        });
        let (full, rate) = (full?, rate??);
        // The routes go with their device.
        host.ip("link delete br5000")?;

        for (label, cost) in [("empty table", &empty), (&label, &full)] {
            figures.record(label, super::CORE_BUSY, cost.core);
            figures.record(label, ("Process time", "%"), cost.process);
            figures.record(label, super::MEMORY, cost.memory);
            figures.record(
                label,
                ("Peak memory while it is read again", "MB"),
                cost.peak,
            );
        }
        for (measure, value) in [
            (("Changes made", "/s"), rate),
            (("Further core time", "%"), full.core - empty.core),
            (("Further process time", "%"), full.process - empty.process),
            (("Further memory", "MB"), full.memory - empty.memory),
            (
                ("Further memory at the peak", "MB"),
                full.peak - empty.memory,
            ),
        ] {
            figures.record(&label, measure, value);
        }
        Ok(())
    })
}
