//! A lab that simulates BGP has the kernel rows that it would have with FRR.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::plan::{VXLAN_PORT, backend_mac};
use evpulse_lab::routed::{L3VNI, Prefix, RoutedLab, Tables};
use evpulse_lab::{
    Backend, Connection, Family, Lab, Routing, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, config,
    holds_for, wait_for, wait_until,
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
        for family in ["-4", "-6"] {
            let routes =
                (host.netns()).run(&format!("ip {family} -oneline route show proto bgp"))?;
            rows.extend(
                routes
                    .lines()
                    .map(|row| format!("{}: {}", host.name(), without_nexthop_id(row))),
            );
        }
    }
    Ok(rows)
}

/// A route, with `N` for the number of its nexthop object and with its next hops in order.
fn without_nexthop_id(route: &str) -> String {
    let mut parts: Vec<_> = route.split('\\').map(str::trim).collect();
    parts[1..].sort_unstable();
    let mut words: Vec<_> = parts.iter().flat_map(|part| part.split(' ')).collect();
    if let Some(at) = words.iter().position(|&word| word == "nhid") {
        words[at + 1] = "N";
    }
    words.join(" ")
}

/// A lab with FRR and a simulated one, which go through the same steps.
struct Comparison<L>([L; 2]);

impl Comparison<RoutedLab> {
    fn routed() -> Result<Self> {
        let builder = || Lab::builder().routed(Tables::Main);
        let frr = RoutedLab::build(builder().routing(Routing::Frr))?;
        let simulated = RoutedLab::build(builder().simulate_bgp(true))?;
        (1..=4).try_for_each(|host| simulated.vrf.advertise_spare_prefixes(host))?;
        Ok(Self([frr, simulated]))
    }
}

impl Comparison<Lab> {
    fn new() -> Result<Self> {
        let frr = Lab::builder().routing(Routing::Frr).build()?;
        Ok(Self([frr, simulated()?]))
    }
}

impl<L: Borrow<Lab>> Comparison<L> {
    fn on_both<T>(&self, step: impl Fn(&L) -> Result<T>) -> Result<Vec<T>> {
        self.0.iter().map(step).collect()
    }

    /// Waits until both labs have the same rows, and `count` of them contain `text`.
    fn wait_same(&self, count: usize, text: &str) -> Result<()> {
        wait_for("both labs to have the same rows", WAIT_TIMEOUT, || {
            let (frr, simulated) = (
                remote_rows(self.0[0].borrow())?,
                remote_rows(self.0[1].borrow())?,
            );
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
/// In a routed lab, four hosts each have the two spare prefixes of the other three.
const SPARE_ROUTES: usize = 4 * 2 * 3;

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
fn a_backend_in_a_subnet_has_the_rows_of_frr() -> Result<()> {
    let labs = Comparison::routed()?;
    let backends = labs.on_both(|lab| lab.backend(3, 13).subnet(&lab.far).start())?;
    labs.wait_same(3, "198.18.1.13 nhid N via 192.0.2.3 ")?;
    labs.wait_same(3, "2001:db8:101::13 nhid N via ::ffff:192.0.2.3 ")?;
    backends.iter().try_for_each(|it| it.move_to(2))?;
    labs.wait_same(3, "198.18.1.13 nhid N via 192.0.2.2 ")?;
    backends.iter().try_for_each(Backend::remove)?;
    labs.wait_same(SPARE_ROUTES, " nhid ")
}

#[test]
fn a_prefix_behind_two_hosts_has_the_rows_of_frr() -> Result<()> {
    let labs = Comparison::routed()?;
    let backends = labs.on_both(|lab| lab.add_prefix_backend(&lab.vrf, 1, &[2, 3]))?;
    labs.wait_same(2 * 2, " nexthop via ")?;
    backends.iter().try_for_each(|it| it.move_to(4))?;
    labs.wait_same(3, "198.19.1.0/24 nhid N via 192.0.2.4 ")?;
    backends.iter().try_for_each(|it| it.withdraw(4))?;
    labs.wait_same(SPARE_ROUTES, " nhid ")
}

#[test]
fn redistributed_host_routes_and_addresses_have_the_rows_of_frr() -> Result<()> {
    let labs = Comparison::routed()?;
    labs.on_both(|lab| {
        let ([ipv4, ipv6], bridge) = (lab.near.source(1).snat, lab.near.bridge());
        lab.host(1).netns().ip(&format!(
            "address add {ipv4}/32 dev {bridge}\naddress add {ipv6}/128 dev {bridge} nodad"
        ))?;
        let route = |ip| format!("route add {ip} dev br{L3VNI} proto 77\n");
        lab.host(4)
            .netns()
            .ip(&lab.vrf.source(4).ips.map(route).concat())
    })?;
    labs.wait_same(SPARE_ROUTES + 4 * 3, " nhid ")?;
    labs.on_both(|lab| lab.vrf.redistribute(4, false))?;
    labs.wait_same(SPARE_ROUTES + 2 * 3, " nhid ")
}

#[test]
fn a_client_reaches_routed_backends_with_and_without_frr() -> Result<()> {
    let reach = |lab: &RoutedLab| {
        let client = lab.add_client_in(&lab.near, 1, 101)?;
        let station = lab.backend(3, 13).subnet(&lab.far).start()?;
        let behind = lab.add_prefix_backend(&lab.vrf, 1, &[3, 4])?;
        for family in Family::BOTH {
            assert_eq!(client.request(station.address(family, 80))?, "b13");
            assert_eq!(client.request(behind.address(family, 80))?, "p1");
        }
        behind.black_hole(3, true)?;
        behind.withdraw(4)?;
        let address = behind.address(Family::V4, 80);
        assert!(Connection::open(client.netns(), address, NO_ROUTE_PERIOD).is_err());
        behind.black_hole(3, false)?;
        assert_eq!(client.request(address)?, "p1");
        station.remove()?;
        lab.vrf
            .wait_route(Prefix::host(station.ip(Family::V6)), &[])
    };
    Comparison::routed()?.on_both(reach).map(drop)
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
