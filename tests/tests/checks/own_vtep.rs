//! A host whose kernel VXLAN device only holds the routes, as where Open vSwitch carries the traffic.

use std::net::{Ipv6Addr, UdpSocket};

use anyhow::{Result, ensure};
use evpulse_lab::{Daemon, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, wait_for};
use evpulse_tests::{
    DaemonExt, OWN_VTEP, QUICK, addresses, config_with, lab_with_unused_vxlan_port,
};

use crate::with_xdp_mode;

#[test]
fn another_host_that_has_the_source_is_heard_before_its_route() -> Result<()> {
    let lab = lab_with_unused_vxlan_port()?;
    let web = addresses(&[&lab.add_backend(2, 12)?], 80);
    lab.spine_router().pause(true)?;
    let holder = lab.host(3).start_daemon(&config_with("", &web, QUICK))?;
    holder.wait_source("advertised", "")?;
    let config = config_with(OWN_VTEP, &web, QUICK);
    let newcomer = lab.host(1).start_daemon(&config)?;
    newcomer.wait_source("conflict", &format!("another host is using {SOURCE_MAC}"))?;
    lab.spine_router().pause(false)
}

#[test]
fn direct_mode_needs_no_traffic_from_the_kernels_vxlan_device() -> Result<()> {
    let lab = lab_with_unused_vxlan_port()?;
    let routed = lab.add_backend(2, 12)?;
    let silent = lab.backend(3, 13).silent().start()?;
    let web = addresses(&[&routed, &silent], 80);
    let config = config_with(OWN_VTEP, &web, QUICK);

    let mut daemon = Daemon::new(lab.host(1).netns(), &with_xdp_mode("off", &config))?;
    daemon.start(&[])?;
    daemon.wait_source("waiting", "replies need the XDP filter")?;
    daemon.stop()?;

    // A holder that no route names is found by ARP and by ND.
    let holder = lab.backend(4, 14).silent().start()?;
    let interface = holder.interface();
    daemon.write_config(&config)?;
    for (ip, rest) in SOURCE_IPS.into_iter().zip(["16", "64 nodad"]) {
        holder
            .netns()
            .ip(&format!("address add {ip}/{rest} dev {interface}"))?;
        daemon.start(&[])?;
        daemon.wait_source("conflict", &format!("{ip} belongs to {}", holder.mac()))?;
        daemon.stop()?;
        holder
            .netns()
            .ip(&format!("address flush to {ip} dev {interface}"))?;
    }
    holder.remove()?;

    // Neither backend can reply before it has resolved the source, and one must be resolved too.
    daemon.start(&[])?;
    daemon.wait_backends(&web, "up", "ok")?;
    daemon.wait_main_path()?;

    let (station, interface) = (routed.netns(), routed.interface());
    for ip in SOURCE_IPS {
        // Without an entry the station broadcasts its request. To confirm one it sends a unicast.
        let confirm = format!("replace {ip} lladdr {SOURCE_MAC} dev {interface} nud probe");
        for start in [format!("flush to {ip}"), confirm] {
            station.ip(&format!("neighbour {start}"))?;
            station.enter(|| {
                Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?.send_to(b"", (ip, 9))?)
            })?;
            wait_for(&format!("{ip} to be resolved"), WAIT_TIMEOUT, || {
                let row = station.ip(&format!("neighbour show to {ip}"))?;
                ensure!(
                    row.contains(&format!("{SOURCE_MAC} REACHABLE")),
                    "it has {row}"
                );
                Ok(())
            })?;
        }
    }

    routed.stop(web[0])?;
    daemon.wait_backend(web[0], "down", "refused")?;
    daemon.ensure_always_up(&web[1..])?;

    let ip = SOURCE_IPS[1];
    station.sysctl(&[(&format!("ipv6/conf/{interface}/dad_transmits"), "30")])?;
    station.ip(&format!("address add {ip}/64 dev {interface}"))?;
    wait_for("DAD to fail", WAIT_TIMEOUT, || {
        let row = station.ip(&format!("address show to {ip}"))?;
        ensure!(row.contains("dadfailed"), "it has {row}");
        Ok(())
    })?;

    let vxlan = lab.host(1).vxlan(VNI);
    let counter = format!("cat /sys/class/net/{vxlan}/statistics/rx_packets");
    assert_eq!(lab.host(1).netns().run(&counter)?.trim(), "0");
    Ok(())
}
