//! Connections through a frontend to backends on other hosts, with anycast gateways and `snat`.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::routed::{Prefix, RoutedLab, Source};
use evpulse_lab::{Client, Daemon, Family, WAIT_TIMEOUT, plan, pool_config, wait_for};
use evpulse_tests::{addresses, disable_bridge_netfilter};

fn frontend(family: Family) -> SocketAddr {
    (plan::vip(family, 1), 80).into()
}

/// Its results outlast a restart of the daemon on a loaded machine.
fn balancer(tenant: &str, backends: &[SocketAddr]) -> String {
    let [v4, v6] = Family::BOTH.map(frontend);
    format!(
        "[output.nftables]\nmasquerade = true\n{tenant}\n{}frontends = [\"{v4}\", \"{v6}\"]\n\
         check = {{ interval = \"200ms\", max_age = \"1m\" }}\n",
        pool_config("web", "blue", backends)
    )
}

/// One backend in hv1's subnet, one in a subnet that hv1 lacks, and one behind a Type-5 route.
fn add_backends(lab: &RoutedLab) -> Result<Vec<SocketAddr>> {
    let near = lab.backend(2, 12).subnet(&lab.near).start()?;
    let far = lab.backend(3, 13).subnet(&lab.far).start()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[2, 3])?;
    let behind = Family::BOTH.map(|family| behind.address(family, 80));
    Ok([&addresses(&[&near, &far], 80)[..], &behind].concat())
}

fn wait_snat_routes(lab: &RoutedLab, source: Source, via: &[u8]) -> Result<()> {
    let mut routes = source.snat.into_iter().map(Prefix::host);
    routes.try_for_each(|it| lab.vrf.wait_route(it, via))
}

/// No request may fail once the table has every backend.
fn reaches_every_backend(lab: &RoutedLab, host: u8, client: &Client) -> Result<()> {
    for (family, map) in Family::BOTH.into_iter().zip(["tcp4", "tcp6"]) {
        wait_for("three backends in the table", WAIT_TIMEOUT, || {
            let list = format!("list map inet evpulse {map}_serving");
            let slots = lab.host(host).netns().nft(&list)?;
            let slots = slots.split("elements").nth(1).unwrap_or_default();
            ensure!(slots.matches(" : ").count() >= 3, "it has {slots}");
            Ok(())
        })?;
        let answers = client.requests(frontend(family), 90)?;
        ensure!(answers.keys().eq(["b12", "b13", "p1"]), "{answers:?}");
    }
    Ok(())
}

fn wait_status_text(daemon: &Daemon, text: &str, is_there: bool) -> Result<()> {
    wait_for("the status to follow", WAIT_TIMEOUT, || {
        let status = daemon.status_json()?.to_string();
        ensure!(status.contains(text) == is_there, "it is {status}");
        Ok(())
    })
}

#[test]
fn snat_inside_or_outside_the_backends_subnet_brings_replies_back() -> Result<()> {
    let lab = RoutedLab::frr()?;
    let backends = add_backends(&lab)?;
    let client = lab.add_client_in(&lab.near, 1, 101)?;
    let tenant = lab.near.tenant_config("blue", 1);
    let daemon = lab.host(1).start_daemon(&balancer(&tenant, &backends))?;
    daemon.wait_all_up()?;
    wait_status_text(&daemon, "is an anycast address", true)?;

    let (inside, outside) = (lab.near.source(1), lab.vrf.source(1));
    for (source, former) in [(inside, outside), (outside, inside)] {
        daemon.reload(&balancer(&(tenant.clone() + &source.snat_key()), &backends))?;
        wait_snat_routes(&lab, source, &[1])?;
        wait_snat_routes(&lab, former, &[])?;
        reaches_every_backend(&lab, 1, &client)?;
        wait_status_text(&daemon, "anycast", false)?;
    }
    Ok(())
}

#[test]
fn snat_outlasts_a_crash_and_goes_with_cleanup() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let backends = add_backends(&lab)?;
    // The client's packets too come over the L3VNI, which is all that hv4 has.
    let client = lab.add_client_in(&lab.far, 3, 101)?;
    for vip in Family::BOTH.map(|family| Prefix::host(frontend(family).ip())) {
        lab.vrf.advertise(4, vip, true)?;
        lab.vrf.wait_route(vip, &[4])?;
    }
    let host = lab.host(4).netns();
    // Bridge netfilter, where its module is loaded, would drop what goes back into the L3VNI.
    disable_bridge_netfilter(host)?;
    let source = lab.vrf.source(4);
    let tenant = lab.vrf.tenant_config("blue", 4) + &source.snat_key();
    let mut daemon = lab.host(4).start_daemon(&balancer(&tenant, &backends))?;
    wait_snat_routes(&lab, source, &[4])?;
    reaches_every_backend(&lab, 4, &client)?;

    let open = |family| client.open(frontend(family));
    let mut connections = [open(Family::V4)?, open(Family::V6)?];
    let mut still_answer = || {
        connections
            .iter_mut()
            .try_for_each(|it| it.request().map(drop))
    };
    daemon.kill()?;
    still_answer()?;
    daemon.start(&[])?;
    daemon.wait_all_up()?;
    still_answer()?;
    daemon.stop()?;
    still_answer()?;

    daemon.cli(&["cleanup"])?;
    wait_snat_routes(&lab, source, &[])
}

#[test]
fn a_second_host_with_the_same_snat_names_the_first_and_waits_for_it() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let backends = add_backends(&lab)?;
    let source = lab.vrf.source(1);
    let first_tenant = lab.near.tenant_config("blue", 1);
    let config = balancer(&(first_tenant.clone() + &source.snat_key()), &backends);
    let first = lab.host(1).start_daemon(&config)?;
    wait_snat_routes(&lab, source, &[1])?;

    let tenant = lab.vrf.tenant_config("blue", 4) + &source.snat_key();
    let second = lab.host(4).start_daemon(&balancer(&tenant, &backends))?;
    let holder = format!("another host route for it, via {}", lab.host(1).vtep());
    wait_status_text(&second, &holder, true)?;
    wait_snat_routes(&lab, source, &[1])?;

    first.reload(&balancer(&first_tenant, &backends))?;
    wait_snat_routes(&lab, source, &[4])?;
    wait_status_text(&second, &holder, false)
}
