//! The demo. Each step checks what it shows, so the demo is a test too.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{
    Backend, Client, Daemon, Family, Host, Lab, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT,
    wait_for, wait_until,
};

use crate::setup::{BALANCER, DemoSetup, HTTP_PORT, PORT, frontend, http_frontend};

/// Enough that four backends all get some, even when the choice is random.
const REQUESTS: usize = 128;

pub fn run() -> Result<()> {
    // Fail before building a fabric for nothing.
    evpulse_lab::evpulse_binary()?;

    heading("Four hosts and a spine speak BGP EVPN, in network namespaces");
    let start = Instant::now();
    let lab = Lab::new()?;
    let setup = DemoSetup::add_to(&lab)?;
    show(&setup.describe());
    show(&format!(
        "\nVNI {VNI} converged in {:.1?}.",
        start.elapsed()
    ));

    heading(&format!("evpulse starts on hv{BALANCER}"));
    show(&setup.config());
    let mut daemon = lab.host(BALANCER).start_daemon(&setup.config())?;

    let witness = lab.host(3);
    heading(&format!(
        "Its probe source appears in the BGP table of {}",
        witness.name()
    ));
    show_source_routes(&lab, witness)?;

    heading("The backends come up");
    daemon.wait_all_up()?;
    show_status(&daemon)?;
    let accepted: usize = setup.backends.iter().map(Backend::accepted).sum();
    ensure!(accepted == 0, "the checks made {accepted} connections");
    show("\nNo application saw a connection: a check is SYN, SYN-ACK, RST.");

    heading("A client makes requests through the VIP");
    show_requests(&setup, None)?;

    fail_and_recover(&setup, &daemon, &setup.backends[1])?;
    freeze_and_resume(&setup, &daemon)?;
    answer_503_and_recover(&setup, &daemon, 2)?;

    heading("evpulse stops, and the lab is removed");
    daemon.stop()?;
    wait_until("the source's withdrawal", WAIT_TIMEOUT, || {
        let routes = witness.router().mac_routes()?;
        Ok(routes
            .iter()
            .all(|route| route.mac != SOURCE_MAC.to_string()))
    })?;
    show(&format!(
        "The source's routes are gone from {}.",
        witness.name()
    ));
    lab.close()?;
    show("To explore the same lab yourself, see docs/lab.md.");
    Ok(())
}

fn fail_and_recover(setup: &DemoSetup, daemon: &Daemon, victim: &Backend) -> Result<()> {
    let addresses = Family::BOTH.map(|family| victim.address(family, PORT));
    let await_verdict = |state, reason| {
        let start = Instant::now();
        for address in addresses {
            daemon.wait_backend(address, state, reason)?;
        }
        show(&format!(
            "{} is {state} after {:.1?}.\n\n",
            victim.name(),
            start.elapsed()
        ));
        anyhow::Ok(())
    };

    heading(&format!(
        "The listeners of {} die, and requests move off it",
        victim.name()
    ));
    addresses
        .into_iter()
        .try_for_each(|address| victim.stop(address))?;
    await_verdict("down", "refused")?;
    show_status(daemon)?;
    println!();
    show_requests(setup, Some(victim))?;

    heading("They come back, and so do the requests");
    addresses
        .into_iter()
        .try_for_each(|address| victim.listen(address))?;
    await_verdict("up", "ok")?;
    show_requests(setup, None)
}

/// `victim` is an index into the backends.
fn answer_503_and_recover(setup: &DemoSetup, daemon: &Daemon, victim: usize) -> Result<()> {
    heading("nginx starts on each backend, and a reload adds a pool with an HTTP check");
    let start_nginx = |backend: &Backend| {
        let (listen, switch) = (Nginx::listen(HTTP_PORT, ""), Nginx::UNLESS_FAILING);
        let site = format!(
            "server {{ {listen} {switch} return 200 {}; }}",
            backend.name()
        );
        Nginx::start(backend.netns(), &site)
    };
    let servers: Vec<_> = setup
        .backends
        .iter()
        .map(start_nginx)
        .collect::<Result<_>>()?;
    let (nginx, victim) = (&servers[victim], &setup.backends[victim]);
    let (name, address) = (victim.name(), victim.address(Family::V4, HTTP_PORT));
    let show_http_requests =
        |dead| show_shares(setup, http_frontend(), dead, Client::http_requests);
    show(&format!("{}\n", setup.http_pool().trim_start()));
    daemon.reload(&(setup.config() + &setup.http_pool()))?;
    daemon.wait_backend(address, "up", "ok")?;
    show_http_requests(None)?;

    heading(&format!(
        "{name} answers 503 behind its open port, and requests move off it"
    ));
    nginx.set_failing(true)?;
    daemon.wait_backend(address, "down", "status")?;
    show(&format!(
        "$ evpulse status app\n{}\n",
        daemon.cli(&["status", "app"])?
    ));
    show_http_requests(Some(victim))?;

    heading("It answers 200 again, and the requests return");
    nginx.set_failing(false)?;
    daemon.wait_backend(address, "up", "ok")?;
    show_http_requests(None)
}

fn freeze_and_resume(setup: &DemoSetup, daemon: &Daemon) -> Result<()> {
    heading("evpulse itself freezes, and its results expire in the kernel");
    daemon.freeze()?;
    let start = Instant::now();
    for vip in Family::BOTH.map(frontend) {
        wait_until(&format!("{vip} to refuse requests"), WAIT_TIMEOUT, || {
            let Err(error) = setup.client.request(vip) else {
                return Ok(false);
            };
            Ok(error.downcast::<io::Error>()?.kind() == io::ErrorKind::ConnectionRefused)
        })?;
    }
    show(&format!(
        "After {:.1?} the VIP refuses requests rather than trust old results.\n\
         (A pool with when_stale = \"last\" would keep serving.) evpulse resumes:\n\n",
        start.elapsed()
    ));
    daemon.resume()?;
    show_requests(setup, None)
}

fn show_source_routes(lab: &Lab, witness: &Host) -> Result<()> {
    let ips = if lab.routing().advertises_ips() {
        SOURCE_IPS.map(Some).to_vec()
    } else {
        vec![None]
    };
    for ip in ips {
        witness.wait_route(SOURCE_MAC, ip)?;
    }
    let mut routes = witness.router().mac_routes()?;
    routes.sort_by_key(|route| route.ip);
    for route in routes
        .iter()
        .filter(|route| route.mac == SOURCE_MAC.to_string())
    {
        ensure!(
            route.vtep == lab.host(BALANCER).vtep(),
            "the route leads astray: {route:?}"
        );
        let ip = route.ip.map_or("-".to_owned(), |ip| ip.to_string());
        show(&format!(
            "Type-2  {}  {ip:17}  via {}",
            route.mac, route.vtep
        ));
    }
    Ok(())
}

fn show_status(daemon: &Daemon) -> Result<()> {
    show(&format!("$ evpulse status\n{}", daemon.cli(&["status"])?));
    Ok(())
}

fn show_requests(setup: &DemoSetup, dead: Option<&Backend>) -> Result<()> {
    (Family::BOTH.map(frontend).into_iter())
        .try_for_each(|vip| show_shares(setup, vip, dead, Client::requests))
}

/// Shows that `requests` reach all backends but `dead`, with none failing.
fn show_shares(
    setup: &DemoSetup,
    vip: SocketAddr,
    dead: Option<&Backend>,
    requests: fn(&Client, SocketAddr, usize) -> Result<BTreeMap<String, usize>>,
) -> Result<()> {
    let names = || setup.backends.iter().map(Backend::name);
    let healthy = || names().filter(|&name| Some(name) != dead.map(Backend::name));
    // nftables follows the status by some milliseconds.
    let answers = wait_for(
        "requests to reach the healthy backends",
        WAIT_TIMEOUT,
        || {
            let answers = requests(&setup.client, vip, REQUESTS)?;
            ensure!(answers.keys().eq(healthy()), "they reached {answers:?}");
            Ok(answers)
        },
    )?;
    let share = |name| format!("  {name} {:>3}", answers.get(name).unwrap_or(&0));
    let shares: String = names().map(share).collect();
    show(&format!(
        "{REQUESTS} requests to {:20}{shares}",
        vip.to_string()
    ));
    Ok(())
}

fn heading(text: &str) {
    if io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        println!("\n\x1b[1m==> {text}\x1b[0m\n");
    } else {
        println!("\n==> {text}\n");
    }
}

fn show(text: &str) {
    for line in text.lines() {
        println!("{}", format!("    {line}").trim_end());
    }
}
