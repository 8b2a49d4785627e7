//! A balancer on `hv1`, a client routed through it, and backends across the fabric.

mod held_replies;
mod requests;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Backend, Client, Daemon, Family, Host, Lab, Status, VNI, WAIT_TIMEOUT, plan, pool_config,
    tenant_config, wait_for, wait_until,
};

pub use evpulse_tests::{FrozenThread, freeze, sleep_past};
pub use held_replies::HeldReplies;
pub use requests::{Frontends, under_requests};

/// The port that requests go to.
pub const SERVICE: u16 = 80;
/// A second listener. A backend that fails its check here still answers requests by name, which
/// shows whether it gets any.
pub const HEALTH: u16 = 81;

/// A check with quick verdicts. A result or a lease that is not renewed expires during a test.
pub const QUICK: &str = r#"interval = "200ms", max_age = "5s""#;
/// The same, with results that outlast a restart of the daemon on a loaded machine.
pub const LASTING: &str = r#"interval = "200ms", max_age = "1m""#;
/// For the tests that wait for results to expire.
pub const MAX_AGE: Duration = Duration::from_secs(3);

pub struct Rig {
    pub lab: Lab,
    pub client: Client,
}

impl Rig {
    /// Builds a lab that simulates BGP. `places` has each backend's host and number.
    pub fn new<const N: usize>(places: [(u8, u8); N]) -> Result<(Self, [Backend; N])> {
        Self::on(Lab::simulated()?, places)
    }

    pub fn on<const N: usize>(lab: Lab, places: [(u8, u8); N]) -> Result<(Self, [Backend; N])> {
        lab.host(1).add_svi(VNI)?;
        let client = lab.add_client(1)?;
        let start = |&(host, id)| lab.backend(host, id).ports(&[SERVICE, HEALTH]).start();
        let backends: Vec<_> = places.iter().map(start).collect::<Result<_>>()?;
        let backends = std::array::from_fn(|index| backends[index].clone());
        Ok((Self { lab, client }, backends))
    }

    pub fn host(&self) -> &Host {
        self.lab.host(1)
    }

    /// Starts evpulse with the [`balancer`] of these pools.
    pub fn start(&self, pools: &str) -> Result<Daemon> {
        self.host().start_daemon(&balancer(pools))
    }

    pub fn vip(&self, id: u8) -> Frontends<'_> {
        Frontends::new(&self.client, id)
    }
}

/// A config with the tenant `blue` and the nftables output. `pools` may start with tenant keys.
pub fn balancer(pools: &str) -> String {
    format!("[output.nftables]\n{}{pools}", tenant_config("blue", VNI))
}

/// A pool of `blue`'s with the keys `check`. Keys that are appended to it join the table.
pub fn checked(name: &str, backends: &[SocketAddr], check: &str) -> String {
    pool_config(name, "blue", backends) + &format!("check = {{ {check} }}\n")
}

/// The same, for the service of `backends` behind a VIP, in both families.
pub fn pool(name: &str, vip: u8, backends: &[&Backend], check: &str) -> String {
    checked(name, &addresses(backends, SERVICE), check) + &frontends(vip)
}

/// The text of a pool, with the service of `backend` made a backup.
pub fn with_backup(pool: String, backend: &Backend) -> String {
    addresses(&[backend], SERVICE)
        .iter()
        .fold(pool, |pool, address| {
            let plain = format!("\"{address}\"");
            pool.replace(&plain, &format!("{{ address = {plain}, backup = true }}"))
        })
}

/// The key that puts a pool behind a VIP, in both families.
pub fn frontends(vip: u8) -> String {
    let [v4, v6] = Family::BOTH.map(|family| frontend(family, vip));
    format!("frontends = [\"{v4}\", \"{v6}\"]\n")
}

pub fn frontend(family: Family, vip: u8) -> SocketAddr {
    (plan::vip(family, vip), SERVICE).into()
}

/// A check of the [`HEALTH`] port whose results last for `max_age`.
pub fn expiring(max_age: Duration) -> String {
    let seconds = max_age.as_secs();
    format!(r#"port = {HEALTH}, interval = "200ms", max_age = "{seconds}s""#)
}

pub fn addresses(backends: &[&Backend], port: u16) -> Vec<SocketAddr> {
    let both = |backend: &&Backend| Family::BOTH.map(|family| backend.address(family, port));
    backends.iter().flat_map(both).collect()
}

/// Starts a backend's listeners on `port`, in both families.
pub fn listen(backend: &Backend, port: u16) -> Result<()> {
    let mut addresses = addresses(&[backend], port).into_iter();
    addresses.try_for_each(|address| backend.listen(address))
}

/// Undoes [`listen`].
pub fn stop(backend: &Backend, port: u16) -> Result<()> {
    let mut addresses = addresses(&[backend], port).into_iter();
    addresses.try_for_each(|address| backend.stop(address))
}

/// Makes a backend listen on `count` further ports, and returns their addresses in both families.
pub fn more_listeners(backend: &Backend, count: u16) -> Result<Vec<SocketAddr>> {
    let ports = 1000..1000 + count;
    ports.clone().try_for_each(|port| listen(backend, port))?;
    Ok(ports.flat_map(|port| addresses(&[backend], port)).collect())
}

/// Waits until the service of each of `backends` has this `state/reason` in both families.
pub fn wait_health(daemon: &Daemon, backends: &[&Backend], health: &str) -> Result<Status> {
    let addresses = addresses(backends, SERVICE);
    daemon.wait_status(&format!("{addresses:?} to be {health}"), |status| {
        addresses.iter().try_fold(true, |so_far, &address| {
            let backend = status.backend(address)?;
            Ok(so_far && format!("{}/{}", backend.state, backend.reason) == health)
        })
    })
}

/// Waits until each of `addresses` has had `count` further checks.
pub fn wait_checks(daemon: &Daemon, addresses: &[SocketAddr], count: u64) -> Result<Status> {
    let before = daemon.status()?;
    daemon.wait_status(&format!("{count} more checks"), |status| {
        addresses.iter().try_fold(true, |so_far, &address| {
            let checks = status.backend(address)?.checks;
            Ok(so_far && checks >= before.backend(address)?.checks + count)
        })
    })
}

/// Reloads, and returns the first status seen under the new config.
pub fn reload(daemon: &Daemon, config: &str) -> Result<Status> {
    let before = daemon.status()?.generation;
    daemon.reload(config)?;
    daemon.wait_status("the new config", |status| Ok(status.generation > before))
}

/// A counter of the status, by its JSON pointer.
pub fn counter(daemon: &Daemon, pointer: &str) -> Result<u64> {
    let status = daemon.status_json()?;
    let count = status.pointer(pointer).and_then(|count| count.as_u64());
    count.with_context(|| format!("status has no counter {pointer}"))
}

/// Whether one of the status's warnings contains `text`.
pub fn warns(daemon: &Daemon, text: &str) -> Result<bool> {
    Ok(daemon.status_json()?["warnings"].to_string().contains(text))
}

/// Fails unless replies have come, all of them by XDP.
pub fn replies_came_by_xdp(daemon: &Daemon) -> Result<()> {
    wait_until("a reply by XDP", WAIT_TIMEOUT, || {
        Ok(counter(daemon, "/replies/xdp")? > 0)
    })?;
    let by_port = counter(daemon, "/replies/port")?;
    ensure!(by_port == 0, "{by_port} replies came by the monitor port");
    Ok(())
}

/// Fails if any backend has ever been `down`, however briefly.
pub fn none_went_down(daemon: &Daemon) -> Result<()> {
    let log = daemon.log();
    ensure!(log.contains("backend is up"), "the log names no backend");
    let blame = |line: &&str| line.contains("backend is down") || line.contains(" down/");
    let blamed: Vec<_> = log.lines().filter(blame).collect();
    ensure!(blamed.is_empty(), "{blamed:#?}");
    Ok(())
}

/// Waits until the kernel has `backend` among those that are served, or no longer has. Unlike
/// [`Frontends::wait_serves`] it risks no request.
pub fn wait_slot(host: &Host, backend: SocketAddr, present: bool) -> Result<()> {
    let map = if backend.is_ipv4() { "tcp4" } else { "tcp6" };
    let slot = format!(": {} . {}", backend.ip(), backend.port());
    wait_for("the table to follow", WAIT_TIMEOUT, || {
        let map = (host.netns()).nft(&format!("list map inet evpulse {map}_serving"))?;
        ensure!(map.contains(&slot) == present, "it is {map}");
        Ok(())
    })
}
