//! Following the fabric as routes and devices come, go and change.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::plan::{VXLAN_PORT, backend_ip, backend_mac, bridge_mac};
use evpulse_lab::{
    Backend, Daemon, Family, Lab, Routing, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, pool_config,
    tenant_config, wait_for, wait_until,
};
use evpulse_tests::{DaemonExt, QUICK, SEND_MODES, addresses, config_with};

use crate::{PORT, lab_with_backend, quick, start_healthy};

/// With this check, only a change in the fabric can cause a probe or change a verdict, and a backend
/// that had to rise again never would.
const HOURLY: &str = r#"{ interval = "1h", retry = "100ms", rise = 255, fall = 255 }"#;

/// Makes a device whose link addresses have 16 bytes. Not every kernel has ip6tnl, so this is a tun
/// device that is given its type: TUNSETIFF, then TUNSETLINK with ARPHRD_TUNNEL6.
const ADD_IPV6_TUNNEL: &str = r#"ip tuntap add tunnel mode tun
    perl -e 'open T, "+<", "/dev/net/tun" and ioctl T, 0x400454ca, $r = pack "a16 s x22", "tunnel", 1
        and ioctl T, 0x400454cd, 769 or die $!'
    ip link set tunnel up"#;

/// Waits until hv1 has `backend` up, at the place where it is now.
fn wait_followed(daemon: &Daemon, backend: &Backend) -> Result<()> {
    let remote = (backend.host().number() != 1).then(|| backend.host().vtep());
    let path = (Some(backend.mac().to_string()), Vec::from_iter(remote));
    wait_for(
        &format!("{} to be up at {path:?}", backend.name()),
        WAIT_TIMEOUT,
        || {
            let status = daemon.status()?;
            addresses(&[backend], 80)
                .into_iter()
                .try_for_each(|address| {
                    let seen = status.backend(address)?;
                    let there = seen.mac == path.0 && seen.vteps == path.1;
                    ensure!(
                        there && seen.state == "up" && seen.selected,
                        "it is {seen:#?}"
                    );
                    Ok(())
                })
        },
    )
}

#[test]
fn port_mode_follows_a_backend_to_another_vtep_to_this_host_and_away() -> Result<()> {
    follows_moves(SEND_MODES[0])
}

#[test]
fn direct_mode_follows_a_backend_to_another_vtep_to_this_host_and_away() -> Result<()> {
    follows_moves(SEND_MODES[1])
}

fn follows_moves(send: &str) -> Result<()> {
    let lab = Lab::new()?;
    let backend = lab.add_backend(2, 12)?;
    let daemon = start_healthy(
        &lab,
        &config_with(send, &addresses(&[&backend], 80), HOURLY),
    )?;
    for host in [3, 1, 4] {
        let before = daemon.status()?;
        let replies = if host == 1 {
            "/replies/port"
        } else {
            "/replies/xdp"
        };
        let taken = daemon.count(replies)?;
        backend.move_to(host)?;
        wait_followed(&daemon, &backend)?;
        for (now, then) in daemon.status()?.backends().zip(before.backends()) {
            // The old result was voided, and a new check has replaced it.
            assert!(
                now.transitions >= then.transitions + 2,
                "{then:?} became {now:?}"
            );
            assert!(now.checks > then.checks, "{then:?} became {now:?}");
        }
        wait_until(&format!("{replies} to grow"), WAIT_TIMEOUT, || {
            Ok(daemon.count(replies)? > taken)
        })?;
    }
    Ok(())
}

#[test]
fn an_address_is_followed_to_a_new_mac_whether_a_route_or_arp_gave_the_old_one() -> Result<()> {
    let lab = Lab::new()?;
    let announced = lab.add_backend(2, 12)?;
    let remote = lab.backend(3, 13).silent().start()?;
    let local = lab.backend(1, 11).silent().start()?;
    let backends = [&announced, &remote, &local];
    let daemon = start_healthy(&lab, &quick(&addresses(&backends, 80)))?;

    for (backend, id) in backends.into_iter().zip(21..) {
        backend.set_mac(backend_mac(id))?;
    }
    announced.announce()?;
    for backend in backends {
        wait_followed(&daemon, backend)?;
    }
    daemon.wait_main_path()
}

#[test]
fn losing_the_macs_route_is_a_verdict_and_losing_only_the_addresses_is_not() -> Result<()> {
    let lab = Lab::simulated()?;
    let (local, remote) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let bystander = lab.add_backend(2, 22)?;
    let [leaving, staying] = [&[&local, &remote][..], &[&bystander]].map(|b| addresses(b, 80));
    let daemon = start_healthy(
        &lab,
        &config_with("", &[&leaving[..], &staying].concat(), HOURLY),
    )?;

    for ip in staying.iter().map(SocketAddr::ip) {
        let home = bystander.host();
        home.netns()
            .ip(&format!("neighbour delete {ip} dev {}", home.bridge(VNI)))?;
        wait_until(&format!("hv1 to forget {ip}"), WAIT_TIMEOUT, || {
            Ok(!lab.host(1).has_neighbour(VNI, ip, bystander.mac())?)
        })?;
    }
    local.remove()?;
    remote.remove()?;
    daemon.wait_backends(&leaving, "down", "no-route")?;
    let status = daemon.status()?;
    let selected = status.backends().filter(|backend| backend.selected);
    assert_eq!(
        Vec::from_iter(selected.map(|backend| backend.address)),
        staying
    );
    daemon.ensure_always_up(&staying)?;

    let reborn = lab.backend(3, 12).name("reborn").start()?;
    wait_followed(&daemon, &reborn)
}

#[test]
fn after_a_netlink_overflow_the_paths_are_the_kernels_deletions_included() -> Result<()> {
    let lab = Lab::new()?;
    let (kept, removed) = (lab.add_backend(2, 12)?, lab.add_backend(3, 13)?);
    let (moved, added) = (
        lab.add_backend(4, 14)?,
        lab.backend(4, 15).silent().start()?,
    );
    added.netns().ip("link set eth0 arp off")?;
    let [first, late] = [&[&kept, &removed, &moved][..], &[&added]].map(|b| addresses(b, 80));
    let config = config_with("", &[&first[..], &late[..1]].concat(), HOURLY);
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_backends(&first, "up", "ok")?;

    daemon.freeze()?;
    let host = lab.host(1);
    host.netns()
        .ip("link add churn up type veth peer name churn-peer")?;
    let churn = "neighbour add 198.19.0.1 lladdr 02:00:00:00:00:01 dev churn
                 neighbour delete 198.19.0.1 dev churn\n"
        .repeat(5000);
    wait_until("the daemon's socket to overflow", WAIT_TIMEOUT * 3, || {
        host.netns().ip(&churn)?;
        has_lost_events(daemon.pid()?)
    })?;
    removed.remove()?;
    moved.move_to(2)?;
    added.netns().ip("link set eth0 arp on")?;
    added.announce()?;
    wait_until("the withdrawal to reach hv1", WAIT_TIMEOUT, || {
        Ok(host.vteps_of(VNI, removed.mac())?.is_empty())
    })?;
    daemon.resume()?;

    daemon.wait_log("netlink events were lost")?;
    daemon.wait_backends(&addresses(&[&removed], 80), "down", "no-route")?;
    wait_followed(&daemon, &moved)?;
    daemon.wait_backend(late[0], "up", "ok")?;
    daemon.ensure_always_up(&addresses(&[&kept], 80))
}

/// Whether the kernel has dropped a message for one of a process's netlink sockets.
fn has_lost_events(pid: u32) -> Result<bool> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?;
    let open: Vec<_> = descriptors
        .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok())
        .collect();
    let sockets = fs::read_to_string(format!("/proc/{pid}/net/netlink"))?;
    Ok(sockets.lines().any(|row| {
        matches!(Vec::from_iter(row.split_whitespace())[..], [.., drops, inode]
            if drops != "0" && open.contains(&format!("socket:[{inode}]").into()))
    }))
}

#[test]
fn rows_that_lead_nowhere_are_no_path_and_harm_no_other_backend() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let host = lab.host(1);
    let (bridge, vxlan) = (host.bridge(VNI), host.vxlan(VNI));
    let nowhere = if host.vtep().is_ipv4() {
        "0.0.0.0"
    } else {
        "::"
    };
    let long_address = ["11"; 16].join(":");
    let add_odd_rows = |id: u8| {
        let (mac, ip) = (backend_mac(id), backend_ip(Family::V4, id));
        host.netns().run(&format!(
            "bridge fdb add {mac} dev {vxlan} dst {nowhere} self extern_learn dynamic
             bridge fdb append 00:00:00:00:00:00 dev {vxlan} dst {nowhere} self
             ip neighbour add {ip} lladdr {mac} dev {bridge} extern_learn nud noarp
             ip neighbour add 2001:db8:100::{id} lladdr {long_address} dev tunnel nud permanent"
        ))
    };
    let stranded = [98, 99].map(|id| SocketAddr::new(backend_ip(Family::V4, id), 80));

    // zebra-rs brings each new link up, and the type of one that is up cannot be changed.
    host.router().pause(true)?;
    host.netns().run(ADD_IPV6_TUNNEL)?;
    host.router().pause(false)?;
    // The daemon meets the first rows in its dump, and the second as events.
    add_odd_rows(98)?;
    let daemon = host.start_daemon(&quick(&[&web[..], &stranded].concat()))?;
    daemon.wait_backends(&web, "up", "ok")?;
    add_odd_rows(99)?;
    let long = host.netns().ip("neighbour show dev tunnel")?;
    assert_eq!(long.matches("lladdr 1111:1111:").count(), 2, "{long}");
    daemon.wait_backends(&stranded, "down", "no-route")?;
    daemon.wait_main_path()?;
    for address in stranded {
        let seen = daemon.backend(address)?;
        assert!(seen.vteps.is_empty() && seen.checks == 0, "{seen:?}");
    }
    daemon.ensure_always_up(&web)
}

#[test]
fn it_recovers_alone_when_its_rows_its_port_the_vxlan_device_or_the_bridge_go() -> Result<()> {
    let lab = Lab::simulated()?;
    let (local, remote) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let web = addresses(&[&local, &remote], 80);
    let daemon = start_healthy(&lab, &quick(&web))?;
    let (host, netns) = (lab.host(1), lab.host(1).netns());
    let (bridge, vxlan) = (host.bridge(VNI), host.vxlan(VNI));
    let wait_recovered = |backends: &[&Backend]| {
        wait_until("the source's rows", WAIT_TIMEOUT, || {
            let rows = netns.bridge(&format!("fdb show dev {PORT}"))?;
            Ok(rows.contains(&SOURCE_MAC.to_string())
                && host.has_neighbour(VNI, SOURCE_IPS[0], SOURCE_MAC)?
                && host.has_neighbour(VNI, SOURCE_IPS[1], SOURCE_MAC)?)
        })?;
        // A verdict from before the damage would prove nothing, so each has to change.
        for backend in backends {
            let addresses = &addresses(&[backend], 80);
            addresses
                .iter()
                .try_for_each(|&address| backend.stop(address))?;
            daemon.wait_backends(addresses, "down", "refused")?;
            addresses
                .iter()
                .try_for_each(|&address| backend.listen(address))?;
            daemon.wait_backends(addresses, "up", "ok")?;
        }
        anyhow::Ok(())
    };

    netns.bridge(&format!("fdb delete {SOURCE_MAC} dev {PORT} master"))?;
    wait_recovered(&[&remote])?;
    netns.ip(&format!("link delete {PORT}"))?;
    wait_recovered(&[&local, &remote])?;

    // zebra-rs does not give a new device the routes that it already has.
    let reachable = match lab.routing() {
        Routing::ZebraRs => vec![&local],
        _ => vec![&local, &remote],
    };
    let plug_in_vxlan = format!(
        "link set {vxlan} master {bridge}
         link set {vxlan} type bridge_slave learning off neigh_suppress on
         link set {vxlan} up"
    );
    netns.ip(&format!("link delete {vxlan}"))?;
    daemon.wait_source("waiting", &format!("no VXLAN device has VNI {VNI}"))?;
    netns.ip(&format!(
        "link add {vxlan} type vxlan id {VNI} local {} dstport {VXLAN_PORT} nolearning
         {plug_in_vxlan}",
        host.vtep()
    ))?;
    wait_recovered(&reachable)?;

    netns.ip(&format!("link delete {bridge}"))?;
    daemon.wait_source("waiting", &format!("{vxlan} is not in a bridge"))?;
    netns.ip(&format!(
        "link add {bridge} up address {} type bridge
         link set {vxlan} down
         {plug_in_vxlan}",
        bridge_mac(1, VNI)
    ))?;
    host.attach(&local.host_port(), VNI)?;
    wait_recovered(&reachable)
}

#[test]
fn started_before_the_bridge_exists_it_says_what_it_waits_for_and_then_starts() -> Result<()> {
    const LATE_VNI: u32 = 10200;
    let lab = Lab::simulated()?;
    let web = Family::BOTH.map(|family| SocketAddr::new(backend_ip(family, 12), 80));
    let config = tenant_config("red", LATE_VNI) + &pool_config("web", "red", &web);
    let daemon = lab
        .host(1)
        .start_daemon(&format!("{config}check = {QUICK}"))?;
    let cause = format!("no VXLAN device has VNI {LATE_VNI} (found {VNI})");
    daemon.wait_source("waiting", &cause)?;
    daemon.wait_log(&cause)?;
    daemon.wait_backends(&web, "unknown", "source-not-ready")?;

    lab.add_tenant(LATE_VNI)?;
    lab.backend(2, 12).tenant(LATE_VNI).start()?;
    daemon.wait_all_up()?;
    daemon.wait_main_path()
}
