//! Every type of check reaches routed backends, in both families and both send modes.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::routed::{Prefix, RoutedLab, type5_ip};
use evpulse_lab::servers::{self, GrpcHealth, Nginx};
use evpulse_lab::{Certificates, Family, WAIT_TIMEOUT, plan, pool_config, wait_for};
use evpulse_tests::{
    DaemonExt, QUICK, SEND_MODES, add_firewall, addresses, disable_bridge_netfilter,
};

use crate::support::{start, tenant, web_pool};

/// Each type of check, with the port and protocol that it asks.
const CHECKS: [(u16, &str, &str); 9] = [
    (80, "tcp", "type = 'tcp'"),
    (80, "tcp", "type = 'icmp'"),
    (53, "udp", "type = 'udp'"),
    (8080, "tcp", "type = 'http', path = '/long', body = 'ready'"),
    (443, "tcp", "type = 'https', path = '/long', reuse = true"),
    (443, "tcp", "type = 'tls'"),
    (GrpcHealth::PORT, "tcp", "type = 'grpc'"),
    (
        80,
        "tcp",
        r#"type = 'expect', send = "\n", expect = '^[bp]1'"#,
    ),
    (
        53,
        "udp",
        "type = 'dns', name = 'web.example', record = 'A'",
    ),
];

/// Has a host check a station of another subnet and a backend behind a Type-5 route.
fn check_every_type(host: u8) -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[2])?;
    let certificates = Certificates::new(lab.spine(), "tls");
    certificates.add_authority("ca")?;
    certificates.issue("server", "ca", "DNS:web.example")?;
    let listen = Nginx::listen(8080, "") + &Nginx::listen(443, "ssl");
    let site = format!(
        "server {{ {listen} {} }}",
        Nginx::present(&certificates, "server")
    );
    let mut servers = Vec::new();
    for netns in [station.netns(), behind.netns()] {
        let nginx = Nginx::start(netns, &site)?;
        std::fs::write(
            nginx.server.dir().join("long"),
            "x".repeat(20_000) + "ready",
        )?;
        let dnsmasq = servers::dnsmasq(netns, "host-record=web.example,198.18.0.80\n")?;
        let grpc = GrpcHealth::start(netns, &certificates, "server")?;
        servers.push((nginx, dnsmasq, grpc));
    }

    let ips = Family::BOTH.map(|family| [station.ip(family), behind.ip(family)]);
    let mut pools = String::new();
    for (index, (port, protocol, keys)) in CHECKS.into_iter().enumerate() {
        let backends = ips.as_flattened().iter();
        let backends = Vec::from_iter(backends.map(|&ip| SocketAddr::new(ip, port)));
        pools += &pool_config(&format!("p{index}"), "blue", &backends);
        pools += &format!("protocol = '{protocol}'\ncheck = {{ {keys}, max_age = '20s' }}\n");
    }
    for (send, xdp_mode) in SEND_MODES
        .iter()
        .flat_map(|it| [(it, "native"), (it, "off")])
    {
        let tenant = tenant(&lab, host);
        let config = format!("[dataplane]\nxdp_mode = '{xdp_mode}'\n{tenant}{send}\n{pools}");
        let mut daemon = lab.host(host).start_daemon(&config)?;
        (daemon.wait_all_up()).with_context(|| format!("{send} with XDP {xdp_mode}"))?;
        let unused = if xdp_mode == "off" { "xdp" } else { "port" };
        let strays = daemon.count(&format!("/replies/{unused}"))?;
        ensure!(strays == 0, "{send}: {strays} replies came by {unused}");
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_source_in_one_subnet_makes_every_type_of_check() -> Result<()> {
    check_every_type(1)
}

#[test]
fn a_host_with_only_the_l3vni_makes_every_type_of_check() -> Result<()> {
    check_every_type(4)
}

#[test]
fn one_source_checks_the_local_and_remote_backends_of_every_subnet() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let places = [(&lab.near, 1), (&lab.near, 2), (&lab.far, 2), (&lab.far, 3)];
    let start_station = |(id, (subnet, host))| lab.backend(host, id).subnet(subnet).start();
    let stations: Vec<_> = (11..)
        .zip(places)
        .map(start_station)
        .collect::<Result<_>>()?;
    let web = addresses(&Vec::from_iter(&stations), 80);
    for send in SEND_MODES {
        let mut daemon = start(&lab, 2, send, &web)?;
        let status = daemon.status()?;
        let found = status
            .backends()
            .map(|it| (it.mac.is_some(), it.vteps.clone()));
        let (hv1, hv3) = (vec![lab.host(1).vtep()], vec![lab.host(3).vtep()]);
        let expected = [(true, hv1), (true, vec![]), (false, vec![]), (false, hv3)];
        let expected = expected.into_iter().flat_map(|it| [it.clone(), it]);
        ensure!(found.eq(expected), "{send}: {status:#?}");
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn open_closed_filtered_and_unrouted_backends_are_told_apart() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    station.filter(82)?;
    let absent = Family::BOTH.map(|family| SocketAddr::new(lab.far.ip(family, 99), 80));
    let [open, closed, filtered] = [80, 81, 82].map(|port| addresses(&[&station], port));
    let pool = web_pool(&[&open[..], &closed, &filtered, &absent].concat());
    for (host, send) in [1, 4]
        .into_iter()
        .flat_map(|it| SEND_MODES.map(|send| (it, send)))
    {
        let config = format!("{}{send}\n{pool}", tenant(&lab, host));
        let mut daemon = lab.host(host).start_daemon(&config)?;
        daemon.wait_backends(&open, "up", "ok")?;
        daemon.wait_backends(&closed, "down", "refused")?;
        daemon.wait_backends(&filtered, "down", "timeout")?;
        daemon.wait_backends(&absent, "down", "no-route")?;
        let faults = &daemon.status_json()?["host_faults"];
        ensure!(faults.is_null(), "hv{host}, {send}: {faults:#}");
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_tenant_gains_and_loses_its_l3vni_with_no_change_to_its_bridged_backends() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    // This host has no Type-2 route for the second, so only ARP and ND find it.
    let near = |host, id| lab.backend(host, id).subnet(&lab.near);
    let bridged = addresses(&[&near(2, 12).start()?, &near(1, 11).start()?], 80);
    let routed = addresses(&[&lab.backend(3, 13).subnet(&lab.far).start()?], 80);
    let with = tenant(&lab, 1) + &web_pool(&[&bridged[..], &routed].concat());
    let without = with.replace(&format!("l3vni = {}\n", lab.vrf.l3vni()), "");
    let daemon = lab.host(1).start_daemon(&without)?;
    for (config, state, reason) in [
        (&without, "down", "no-route"),
        (&with, "up", "ok"),
        (&without, "down", "no-route"),
    ] {
        daemon.reload(config)?;
        daemon.wait_backends(&routed, state, reason)?;
        daemon.ensure_always_up(&bridged)?;
    }
    Ok(())
}

#[test]
fn a_router_in_the_sources_own_subnet_may_answer_for_the_backends_behind_it() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let router = lab.backend(1, 11).subnet(&lab.near).start()?;
    let web = Family::BOTH.map(|family| SocketAddr::new(type5_ip(family, 7, 10), 80));
    for (family, address) in Family::BOTH.into_iter().zip(web) {
        let (ip, via) = (address.ip(), router.ip(family));
        router.netns().ip(&format!("address add {ip} dev lo"))?;
        lab.host(1)
            .netns()
            .ip(&format!("route add {ip} via {via}"))?;
        wait_for("the address", WAIT_TIMEOUT, || router.listen(address))?;
    }
    start(&lab, 1, "", &web).map(drop)
}

#[test]
fn a_vip_that_another_host_balances_is_checked_through_its_nat() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    let web = addresses(&[&station], 80);
    let vips = Family::BOTH.map(|family| SocketAddr::new(plan::vip(family, 10), 80));
    disable_bridge_netfilter(lab.host(1).netns())?;
    let _balancer = lab.host(1).start_daemon(&format!(
        "{}{}{}frontends = ['{}', '{}']\n[output.nftables]\n",
        tenant(&lab, 1),
        lab.near.source(1).snat_key(),
        web_pool(&web),
        vips[0],
        vips[1],
    ))?;
    for vip in vips {
        lab.vrf.advertise(1, Prefix::host(vip.ip()), true)?;
    }
    let check = QUICK.replace('{', r#"{ type = "expect", send = "\n", expect = "b13","#);
    for send in SEND_MODES {
        let (tenant, pool) = (tenant(&lab, 4), pool_config("vips", "blue", &vips));
        let config = format!("{tenant}{send}\n{pool}check = {check}\n");
        let mut daemon = lab.host(4).start_daemon(&config)?;
        daemon.wait_all_up()?;
        web.iter().try_for_each(|&it| station.stop(it))?;
        daemon.wait_backends(&vips, "down", "refused")?;
        web.iter().try_for_each(|&it| station.listen(it))?;
        daemon.wait_all_up()?;
        // The backend still answers its own checks, and the balancer's replies no longer return.
        add_firewall(
            lab.host(1).netns(),
            "inet",
            "forward",
            "ct status dnat ct direction reply drop",
        )?;
        daemon.wait_backends(&vips, "down", "timeout")?;
        lab.host(1).netns().nft("delete table inet firewall")?;
        daemon.stop()?;
    }
    Ok(())
}
