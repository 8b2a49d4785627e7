//! The source as a tenant's stations see it: it answers for its addresses, and for nothing else.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::plan::svi_ip;
use evpulse_lab::{Backend, Family, Lab, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, wait_for};
use evpulse_tests::{DaemonExt, Snapshot, addresses};

use crate::{PORT, lab_with_backend, quick, start_healthy};

const HOST_SERVICE: u16 = 8080;

#[test]
fn stations_near_and_far_resolve_the_source_and_cannot_take_its_address() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let (local, remote) = (lab.add_backend(1, 11)?, lab.add_backend(3, 13)?);
    // Otherwise hv3 would answer in evpulse's place, and an older kernel would hold DAD back.
    let vxlan = remote.host().vxlan(VNI);
    let flood = format!("link set dev {vxlan} neigh_suppress off");
    remote.host().netns().bridge(&flood)?;
    let here = lab
        .host(1)
        .netns()
        .run(&format!("bridge -d link show dev {vxlan}"))?;
    assert!(here.contains("neigh_suppress on"), "{here}");
    let daemon = start_healthy(&lab, &quick(&web))?;

    for station in [&local, &remote] {
        let (netns, interface) = (station.netns(), station.interface());
        for ip in SOURCE_IPS {
            // Only a solicited answer makes a neighbour reachable.
            wait_for(
                &format!("{} to resolve {ip}", station.name()),
                WAIT_TIMEOUT,
                || {
                    send_datagram(station, ip, "")?;
                    let row = netns.ip(&format!("neighbour show to {ip}"))?;
                    ensure!(
                        row.contains(&format!("{SOURCE_MAC} REACHABLE")),
                        "it has {row}"
                    );
                    Ok(())
                },
            )?;
        }

        // With one try, a stall of a second would let the address through.
        netns.sysctl(&[(&format!("ipv6/conf/{interface}/dad_transmits"), "30")])?;
        let ip = SOURCE_IPS[1];
        netns.ip(&format!("address add {ip}/64 dev {interface}"))?;
        wait_for(
            &format!("DAD to fail on {}", station.name()),
            WAIT_TIMEOUT,
            || {
                let row = netns.ip(&format!("address show to {ip}"))?;
                ensure!(row.contains("dadfailed"), "it has {row}");
                Ok(())
            },
        )?;
    }
    assert!(!daemon.log().contains("conflict"));
    daemon.ensure_always_up(&web)
}

#[test]
fn the_monitor_port_leaves_the_bridge_as_it_was() -> Result<()> {
    let lab = Lab::simulated_builder().mtu(9000).build()?;
    let web = addresses(&[&lab.add_backend(1, 11)?, &lab.add_backend(2, 12)?], 80);
    let host = lab.host(1);
    host.netns().ip(&format!(
        "neighbour add 198.18.0.77 lladdr 02:00:00:00:00:77 dev {} nud permanent",
        host.bridge(VNI)
    ))?;
    let before = Snapshot::take(host)?;

    let daemon = start_healthy(&lab, &quick(&web))?;
    daemon.wait_main_path()?;
    before.wait_same(host, &[PORT, &SOURCE_MAC.to_string(), ": eth0@"])?;
    let port = host.netns().ip(&format!("address show dev {PORT}"))?;
    assert!(!port.contains("inet"), "{port}");
    Ok(())
}

#[test]
fn the_hosts_services_cannot_be_reached_through_the_source() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let stations = [lab.add_backend(1, 11)?, lab.add_backend(3, 13)?];
    let host = lab.host(1);
    host.add_svi(VNI)?;
    let everywhere = (Ipv6Addr::UNSPECIFIED, HOST_SERVICE);
    let bind = || Ok((TcpListener::bind(everywhere)?, UdpSocket::bind(everywhere)?));
    let (_listener, inbox) = host.netns().enter(bind)?;
    inbox.set_read_timeout(Some(WAIT_TIMEOUT))?;
    let daemon = start_healthy(&lab, &quick(&web))?;

    for station in &stations {
        let connects = |ip, timeout| {
            let to = SocketAddr::new(ip, HOST_SERVICE);
            let connect = || Ok(TcpStream::connect_timeout(&to, timeout).is_ok());
            station.netns().enter(connect)
        };
        for (family, source) in Family::BOTH.into_iter().zip(SOURCE_IPS) {
            // The station uses the source's MAC as its way to the host's own address.
            let svi = svi_ip(family, 1);
            let detour = format!("{svi} lladdr {SOURCE_MAC} dev {}", station.interface());
            station.netns().ip(&format!("neighbour replace {detour}"))?;
            for ip in [source, svi] {
                send_datagram(station, ip, "through the source")?;
                assert!(!connects(ip, Duration::from_millis(200))?, "{ip}");
            }

            station.netns().ip(&format!("neighbour delete {detour}"))?;
            assert!(connects(svi, WAIT_TIMEOUT)?);
            send_datagram(station, svi, "through the SVI")?;
            let mut first = [0; 64];
            let length = inbox.recv(&mut first)?;
            assert_eq!(str::from_utf8(&first[..length])?, "through the SVI");
        }
    }
    daemon.ensure_always_up(&web)
}

fn send_datagram(station: &Backend, to: IpAddr, text: &str) -> Result<()> {
    station.netns().enter(|| {
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
        socket.send_to(text.as_bytes(), (to, HOST_SERVICE))?;
        Ok(())
    })
}
