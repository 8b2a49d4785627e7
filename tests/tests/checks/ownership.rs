//! A source belongs to one host, and is never taken from whoever holds it.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::plan::backend_ip;
use evpulse_lab::{
    Backend, Daemon, Family, Lab, Mac, Routing, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT,
    holds_for, pool_config, tenant_config, wait_for, wait_until,
};
use evpulse_tests::{DaemonExt, QUICK, Recorder, Snapshot, addresses, config_with};

use crate::{PORT, bgp_lab_with_backend, lab_with_backend, quick, start_healthy};

/// Waits until hv2 sends frames for `mac` to host `owner`.
fn wait_owner(lab: &Lab, mac: Mac, owner: u8) -> Result<()> {
    wait_for(&format!("{mac} to be on hv{owner}"), WAIT_TIMEOUT, || {
        let vteps = lab.host(2).vteps_of(VNI, mac)?;
        ensure!(vteps == [lab.host(owner).vtep()], "it is behind {vteps:?}");
        Ok(())
    })
}

/// Starts evpulse with a config that several hosts share.
fn start_named(lab: &Lab, host: u8, config: &str) -> Result<Daemon> {
    lab.host(host)
        .start_daemon(&format!("name = \"hv{host}\"\n{config}"))
}

fn ensure_not_probing(daemon: &Daemon) -> Result<()> {
    for backend in daemon.status()?.backends() {
        let idle = backend.state == "unknown" && backend.checks == 0 && !backend.selected;
        ensure!(idle, "there is {backend:#?}");
    }
    Ok(())
}

#[test]
fn the_second_host_to_claim_a_source_waits_until_the_first_has_left() -> Result<()> {
    let (lab, web) = bgp_lab_with_backend()?;
    let (mut owner, mut owners_host) = (start_healthy(&lab, &quick(&web))?, 1);
    // BGP breaks ties by the VTEP's address, so the newcomer has the higher one and then the lower.
    for host in [3, 1] {
        wait_owner(&lab, SOURCE_MAC, owners_host)?;
        let mut recorder = Recorder::start(lab.host(host))?;
        let newcomer = lab.host(host).start_daemon(&quick(&web))?;
        newcomer.wait_source("conflict", &lab.host(owners_host).vtep().to_string())?;
        owner.wait_main_path()?;
        owner.ensure_always_up(&web)?;
        assert_eq!(owner.status()?.tenant("blue")?.source, "advertised");
        ensure_not_probing(&newcomer)?;
        let claim = format!("{PORT} lladdr {SOURCE_MAC}");
        assert_eq!(recorder.changes(&[&claim])?, [""; 0]);

        owner.stop()?;
        newcomer.wait_all_up()?;
        assert!(!recorder.changes(&[&claim])?.is_empty());
        (owner, owners_host) = (newcomer, host);
    }
    wait_owner(&lab, SOURCE_MAC, owners_host)
}

#[test]
fn of_two_hosts_that_claim_a_source_at_once_one_ends_up_with_it() -> Result<()> {
    let (lab, web) = bgp_lab_with_backend()?;
    let install = |host: u8| Daemon::new(lab.host(host).netns(), &quick(&web));
    let mut daemons = [(1, install(1)?), (3, install(3)?)];
    for (_, daemon) in &mut daemons {
        daemon.spawn(&[])?;
    }
    wait_for("one owner", WAIT_TIMEOUT, || {
        let place = lab.host(2).vteps_of(VNI, SOURCE_MAC)?;
        ensure!(place.len() == 1, "the source is behind {place:?}");
        daemons.iter().try_for_each(|(host, daemon)| {
            let (status, owns) = (daemon.status()?, place == [lab.host(*host).vtep()]);
            let state = if owns { "advertised" } else { "conflict" };
            let checking = status.backends().all(|backend| backend.state == "up");
            ensure!(
                status.tenant("blue")?.source == state && (checking || !owns),
                "{status:#?}"
            );
            Ok(())
        })
    })?;
    for (_, daemon) in &daemons {
        assert!(!daemon.log().contains("backend is down"));
    }
    Ok(())
}

#[test]
fn a_source_whose_route_is_taken_does_not_fight_and_blames_no_backend() -> Result<()> {
    // FRR 10 tells neither of two hosts with a sticky MAC about the other.
    let routing = match Routing::from_env()? {
        Routing::Frr10 => Routing::Frr,
        other => other,
    };
    let lab = Lab::builder().routing(routing).build()?;
    let web = addresses(&[&lab.add_backend(2, 12)?], 80);
    // Between sticky MACs, BGP prefers the lower VTEP.
    let station = lab.add_backend(1, 11)?;
    // The backend's host may get the competing route before evpulse does.
    let check = r#"{ interval = "100ms", fall = 40, max_age = "60s" }"#;

    // Each of the two advertises before it can hear of the other.
    lab.spine_router().pause(true)?;
    let daemon = lab.host(3).start_daemon(&config_with("", &web, check))?;
    daemon.wait_all_up()?;

    let row = format!("{SOURCE_MAC} dev {} master", station.host_port());
    let claimant = station.host();
    claimant
        .netns()
        .bridge(&format!("fdb add {row} static sticky"))?;
    wait_until("the claimant's route to be sent", WAIT_TIMEOUT, || {
        let session = lab
            .spine()
            .run(&format!("ss -Htn dst [{}]", claimant.vtep()))?;
        let unread = session.split_whitespace().nth(1);
        Ok(claimant.has_route(SOURCE_MAC, None)? && unread.is_some_and(|bytes| bytes != "0"))
    })?;
    // FRR gives a MAC to whichever route it hears last, so the claimant must hear none.
    claimant.router().pause(true)?;
    lab.spine_router().pause(false)?;
    daemon.wait_source("conflict", &claimant.vtep().to_string())?;
    // The BGP table, since FRR's FDB keeps a withdrawn MAC+IP route that it heard after the claimant's.
    let only_the_claimants = || {
        let routes = lab.host(2).router().mac_routes()?.into_iter();
        let routes = routes.filter(|route| route.mac == SOURCE_MAC.to_string());
        Ok(routes.map(|route| route.vtep).eq([claimant.vtep()]))
    };
    wait_until(
        "the source's routes to go",
        WAIT_TIMEOUT,
        only_the_claimants,
    )?;
    // That is longer than the longest wait before another try.
    holds_for(
        "the claimant keeps the route",
        Duration::from_secs(6),
        only_the_claimants,
    )?;

    claimant.netns().bridge(&format!("fdb delete {row}"))?;
    claimant.router().pause(false)?;
    daemon.wait_source("advertised", "")?;
    wait_owner(&lab, SOURCE_MAC, 3)?;
    daemon.wait_main_path()?;
    daemon.ensure_always_up(&web)
}

/// Gives a station one more address, with no DAD and no announcement, or takes it away.
fn hold(station: &Backend, ip: IpAddr, held: bool) -> Result<()> {
    let verb = if held { "add" } else { "delete" };
    let flags = if held && ip.is_ipv6() { "nodad" } else { "" };
    let line = format!("address {verb} {ip} dev {} {flags}", station.interface());
    station.netns().ip(&line).map(drop)
}

#[test]
fn an_address_that_a_station_holds_in_silence_is_not_advertised() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let mut recorder = Recorder::start(lab.host(1))?;
    for station in [lab.add_backend(1, 11)?, lab.add_backend(3, 13)?] {
        for ip in SOURCE_IPS {
            hold(&station, ip, true)?;
            let mut daemon = lab.host(1).start_daemon(&quick(&web))?;
            daemon.wait_source("conflict", &station.mac().to_string())?;
            daemon.wait_source("conflict", &ip.to_string())?;
            ensure_not_probing(&daemon)?;
            daemon.stop()?;
            hold(&station, ip, false)?;
        }
    }
    assert_eq!(recorder.changes(&[&SOURCE_MAC.to_string()])?, [""; 0]);
    Ok(())
}

#[test]
fn an_address_that_a_station_is_about_to_take_is_not_advertised() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let station = lab.add_backend(1, 11)?;
    let (ip, interface) = (SOURCE_IPS[1], station.interface());
    // Its Duplicate Address Detection takes 13 s, and until that ends it answers nobody.
    station.netns().sysctl(&[
        (&format!("ipv6/conf/{interface}/dad_transmits"), "255"),
        (&format!("ipv6/neigh/{interface}/retrans_time_ms"), "50"),
        // Else it waits up to a second to begin, and evpulse may rightly get there first.
        (
            &format!("ipv6/conf/{interface}/router_solicitation_delay"),
            "0",
        ),
    ])?;
    (station.netns()).ip(&format!("address add {ip}/64 dev {interface}"))?;
    let daemon = lab.host(1).start_daemon(&quick(&web))?;
    daemon.wait_source("conflict", &format!("{ip} belongs to {}", station.mac()))?;
    ensure_not_probing(&daemon)
}

#[test]
fn a_station_that_takes_the_address_later_is_named_and_no_backend_is_blamed() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let station = lab.add_backend(3, 13)?;
    // No probe is sent during a conflict, so the results must outlast it.
    let check = r#"{ interval = "100ms", fall = 5, max_age = "60s" }"#;
    let daemon = start_healthy(&lab, &config_with("", &web, check))?;

    for (family, ip) in Family::BOTH.into_iter().zip(SOURCE_IPS) {
        hold(&station, ip, true)?;
        // Its request for a neighbour shows evpulse that it has the address.
        let nobody = SocketAddr::new(backend_ip(family, 99), 9);
        station
            .netns()
            .enter(|| Ok(UdpSocket::bind((ip, 0))?.send_to(&[], nobody)?))?;
        daemon.wait_source("conflict", &station.mac().to_string())?;

        hold(&station, ip, false)?;
        daemon.wait_source("advertised", "")?;

        let checked = daemon.status()?;
        daemon.wait_status("enough checks for a verdict", |status| {
            let mut pairs = status.backends().zip(checked.backends());
            Ok(pairs.all(|(now, then)| now.checks > then.checks + 5))
        })?;
        daemon.ensure_always_up(&web)?;
    }
    Ok(())
}

#[test]
fn a_tenant_with_no_pool_or_another_owner_leaves_the_host_alone() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let shared = config_with("owner = \"hv3\"", &web, QUICK);
    let owner = start_named(&lab, 3, &shared)?;
    owner.wait_all_up()?;
    let before = Snapshot::take(lab.host(1))?;
    let mut recorder = Recorder::start(lab.host(1))?;

    let other = start_named(&lab, 1, &shared)?;
    other.wait_source("not-owner", "")?;
    owner.wait_main_path()?;
    ensure_not_probing(&other)?;
    other.reload(&tenant_config("blue", VNI))?;
    other.wait_source("idle", "")?;
    owner.wait_main_path()?;
    assert_eq!(recorder.changes(&[PORT])?, [""; 0]);
    before.wait_same(lab.host(1), &[&SOURCE_MAC.to_string()])?;
    owner.ensure_always_up(&web)
}

#[test]
fn a_tenant_that_loses_its_last_pool_gives_everything_back() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let before = Snapshot::take(lab.host(1))?;
    let daemon = start_healthy(&lab, &quick(&web))?;

    daemon.reload(&tenant_config("blue", VNI))?;
    daemon.wait_source("idle", "")?;
    before.wait_same(lab.host(1), &[])?;

    daemon.reload(&quick(&web))?;
    daemon.wait_all_up()?;
    daemon.wait_main_path()
}

#[test]
fn hosts_with_a_source_each_check_one_tenant_side_by_side() -> Result<()> {
    let (lab, web) = bgp_lab_with_backend()?;
    let mac = |host| Mac([2, 0x65, 0x76, 0, 0, host]);
    let source = |host| {
        let (mac, [ipv4, ipv6]) = (mac(host), Family::BOTH.map(|f| backend_ip(f, 250 + host)));
        format!("sources.hv{host} = {{ mac = \"{mac}\", ips = [\"{ipv4}\", \"{ipv6}\"] }}\n")
    };
    let (hosts, pool) = ([1, 3], pool_config("web", "blue", &web));
    let sources = hosts.map(source).concat();
    let shared =
        format!("[[tenant]]\nname = \"blue\"\nvni = {VNI}\n{sources}{pool}check = {QUICK}");

    let daemons = [
        start_named(&lab, 1, &shared)?,
        start_named(&lab, 3, &shared)?,
    ];
    start_named(&lab, 4, &shared)?.wait_source("not-owner", "")?;
    for (host, daemon) in hosts.into_iter().zip(&daemons) {
        wait_owner(&lab, mac(host), host)?;
        daemon.wait_all_up()?;
        daemon.wait_main_path()?;
    }
    daemons
        .iter()
        .try_for_each(|daemon| daemon.ensure_always_up(&web))
}
