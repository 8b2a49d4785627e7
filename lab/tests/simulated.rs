//! A lab that simulates BGP has the kernel rows that it would have with FRR.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::plan::{VXLAN_PORT, backend_mac};
use evpulse_lab::{
    Backend, Family, Lab, Routing, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, config, holds_for,
    wait_for, wait_until,
};

/// A simulated route takes a small part of this to arrive.
const NO_ROUTE_PERIOD: Duration = Duration::from_secs(1);

fn simulated() -> Result<Lab> {
    Lab::builder().simulate_bgp(true).build()
}

/// The rows that routes have caused on every host, with their flags.
fn remote_rows(lab: &Lab) -> Result<BTreeSet<String>> {
    let mut rows = BTreeSet::new();
    for host in lab.hosts() {
        let fdb = host.netns().bridge("fdb show")?;
        let neighbours = host.netns().ip("neighbour show nud all")?;
        let remote = |row: &&str| row.contains(" extern_learn ") || row.contains(" dst ");
        let remote = fdb.lines().chain(neighbours.lines()).filter(remote);
        rows.extend(remote.map(|row| format!("{}: {row}", host.name())));
    }
    Ok(rows)
}

/// A lab with FRR and a simulated one, which go through the same steps.
struct Comparison([Lab; 2]);

impl Comparison {
    fn new() -> Result<Self> {
        let frr = Lab::builder().routing(Routing::Frr).build()?;
        Ok(Self([frr, simulated()?]))
    }

    fn on_both<T>(&self, step: impl Fn(&Lab) -> Result<T>) -> Result<Vec<T>> {
        self.0.iter().map(step).collect()
    }

    /// Waits until both labs have the same rows, and `count` of them contain `text`.
    fn wait_same(&self, count: usize, text: &str) -> Result<()> {
        wait_for("both labs to have the same rows", WAIT_TIMEOUT, || {
            let (frr, simulated) = (remote_rows(&self.0[0])?, remote_rows(&self.0[1])?);
            ensure!(
                frr == simulated,
                "only FRR has {:#?}, and only the simulation has {:#?}",
                frr.difference(&simulated).collect::<Vec<_>>(),
                simulated.difference(&frr).collect::<Vec<_>>()
            );
            let found = frr.iter().filter(|row| row.contains(text)).count();
            ensure!(found == count, "{found} have {text:?} in {frr:#?}");
            Ok(())
        })
    }
}

/// Three hosts each have two FDB rows and two neighbour entries for a station of the fourth.
const ROWS_OF_A_STATION: usize = 3 * 4;

#[test]
fn a_backend_that_comes_moves_and_goes_has_the_rows_of_frr() -> Result<()> {
    let labs = Comparison::new()?;
    let mac = backend_mac(12).to_string();
    let backends = labs.on_both(|lab| lab.add_backend(2, 12))?;
    labs.wait_same(ROWS_OF_A_STATION, &mac)?;
    // The host that it moves to keeps a stale row on its VXLAN device.
    for host in [3, 2] {
        backends.iter().try_for_each(|it| it.move_to(host))?;
        labs.wait_same(ROWS_OF_A_STATION + 1, &mac)?;
    }
    backends.iter().try_for_each(Backend::remove)?;
    labs.wait_same(1, &mac)
}

#[test]
fn the_source_of_evpulse_has_the_rows_of_frr_until_it_is_withdrawn() -> Result<()> {
    let labs = Comparison::new()?;
    let mut daemons = labs.on_both(|lab| {
        let address = lab.add_backend(2, 12)?.address(Family::V4, 80);
        lab.host(1).start_daemon(&config("web", &[address]))
    })?;
    labs.wait_same(ROWS_OF_A_STATION, &SOURCE_MAC.to_string())?;
    labs.wait_same(3, &format!("{} dev ", SOURCE_IPS[1]))?;
    daemons.iter_mut().try_for_each(|daemon| daemon.stop())?;
    labs.wait_same(0, &SOURCE_MAC.to_string())
}

#[test]
fn an_svi_and_the_silent_backend_that_it_finds_have_the_rows_of_frr() -> Result<()> {
    let labs = Comparison::new()?;
    let backends = labs.on_both(|lab| {
        lab.host(1).add_svi(VNI)?;
        lab.backend(1, 11).silent().start()
    })?;
    labs.wait_same(3, "198.18.255.1 ")?;
    for backend in backends {
        let address = backend.address(Family::V4, 80);
        assert_eq!(backend.host().netns().request(address)?, "b11");
    }
    labs.wait_same(3, "198.18.0.11 ")
}

#[test]
fn a_vxlan_device_that_goes_and_returns_has_the_rows_of_frr() -> Result<()> {
    let labs = Comparison::new()?;
    labs.on_both(|lab| lab.add_backend(2, 12))?;
    labs.on_both(|lab| lab.host(1).netns().ip(&format!("link delete vx{VNI}")))?;
    labs.wait_same(0, "dst 192.0.2.1 ")?;
    labs.on_both(|lab| {
        lab.host(1).netns().ip(&format!(
            "link add vx{VNI} master br{VNI} type vxlan id {VNI} local 192.0.2.1 \
                 dstport {VXLAN_PORT} nolearning
             link set vx{VNI} up"
        ))
    })?;
    labs.wait_same(3, "dst 192.0.2.1 ")?;
    labs.wait_same(ROWS_OF_A_STATION, &backend_mac(12).to_string())
}

#[test]
fn a_dead_host_keeps_its_routes_until_it_is_revived() -> Result<()> {
    let lab = simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let routed = || Ok(!lab.host(1).vteps_of(VNI, backend.mac())?.is_empty());
    lab.host(2).kill()?;
    backend.remove()?;
    holds_for("the route stays", NO_ROUTE_PERIOD, routed)?;
    lab.host(2).revive()?;
    wait_until("the route to go", WAIT_TIMEOUT, || Ok(!routed()?))
}

#[test]
fn a_paused_spine_passes_no_route_on() -> Result<()> {
    let lab = simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let routed = || Ok(!lab.host(1).vteps_of(VNI, backend.mac())?.is_empty());
    lab.spine_router().pause(true)?;
    backend.remove()?;
    holds_for("the route stays", NO_ROUTE_PERIOD, routed)?;
    lab.spine_router().pause(false)?;
    wait_until("the route to go", WAIT_TIMEOUT, || Ok(!routed()?))
}

#[test]
fn what_needs_a_routing_daemon_is_refused() -> Result<()> {
    let with_bfd = Lab::builder().simulate_bgp(true).bfd(true).build();
    let bgp_table = simulated()?.host(1).has_route(SOURCE_MAC, None);
    for error in [with_bfd.err(), bgp_table.err()] {
        let error = format!("{error:?}");
        assert!(error.contains("simulates BGP"), "{error}");
    }
    Ok(())
}
