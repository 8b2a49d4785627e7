//! What the node says of a drain.

use evpulse_engine::drains::DrainScope;
use evpulse_engine::node::Balancing;
use evpulse_engine::{MinHealthy, Pool};

use super::cluster::Cluster;
use super::host::*;
use crate::network::Backend;

/// Of a drain of backend 0 in `web`.
fn warning(pools: Vec<Pool>, crosses_families: bool, scope: DrainScope) -> String {
    let mut host = Host::running(1, backends(4), pools);
    host.reload(|it| it.crosses_families = crosses_families);
    host.configure([drain("web", [0])]);
    let backend = Backend::new(0, 2).address;
    let [own, _] = host.node.vacancies("web", backend, host.now());
    own.expect("a vacancy").warning(("web", backend), "", scope)
}

fn at_vip(name: &str, backends: &[u16], port: u16, announce: bool) -> Pool {
    Pool {
        frontends: vec![([203, 0, 113, 10], port).into()],
        announce,
        ..pool(name, backends.iter().copied())
    }
}

#[test]
fn a_warning_names_min_healthy_and_the_undrain_that_works() {
    let mut web = pool("web", [0, 2]);
    web.min_healthy = MinHealthy::Count(2);
    assert_eq!(
        warning(vec![web], false, DrainScope::Fleet),
        "pool web has too few healthy IPv4 backends left (min_healthy asks for 2), so new \
         connections are refused; `evpulse undrain --fleet` puts 198.18.0.0:80 back"
    );
}

#[test]
fn a_warning_says_what_this_host_does_in_place_of_refusing() {
    let web = |announce| at_vip("web", &[0, 1], 80, announce);
    let refused = "new connections are refused";
    let withdrawn = "this host cannot announce 203.0.113.10, which ends established connections that came to it";
    for (pools, crosses_families, effect) in [
        (vec![web(false)], false, refused),
        (
            vec![web(true)],
            true,
            "new connections go to its IPv6 backends",
        ),
        (vec![web(true)], false, withdrawn),
        (
            vec![web(true), at_vip("api", &[2], 81, false)],
            false,
            refused,
        ),
    ] {
        let said = warning(pools, crosses_families, DrainScope::Host);
        assert!(said.contains(&format!(", so {effect};")), "{said}");
    }
}

#[test]
fn a_warning_of_a_drain_on_every_host_says_that_the_address_leaves_them_all() {
    let web = at_vip("web", &[0], 80, true);
    let said = warning(vec![web], false, DrainScope::Fleet);
    assert!(
        said.contains("no host can announce 203.0.113.10,"),
        "{said}"
    );
}

#[test]
fn a_balancing_host_that_has_left_the_fleet_is_absent_until_it_is_back_or_forgotten() {
    let mut cluster = Cluster::new(1, 3, 1, &[put(pool("web", [0]))]);
    let absent = |cluster: &Cluster, later| {
        let node = &cluster.members[0].host.node;
        node.absent_balancers("web", cluster.now() + seconds(later))
    };
    (cluster.members[1].host).reload(|it| it.balancing = Balancing::AllPools);
    cluster.run_checking(seconds(1), |_| {});
    cluster.leave(1);
    cluster.leave(2);
    cluster.run_checking(seconds(1), |_| {});
    assert_eq!(absent(&cluster, 590), ["hv2"]);
    assert!(absent(&cluster, 600).is_empty());
    cluster.restart(1);
    cluster.run_checking(seconds(2), |_| {});
    assert!(absent(&cluster, 0).is_empty());
}
