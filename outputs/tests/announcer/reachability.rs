//! What clients reach at an announced address, and what the report says is missing.

use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_engine::vip::VipReport;
use evpulse_lab::{WAIT_TIMEOUT, wait_for};
use rustix::net::{AddressFamily, SocketType, ipproto, socket};

use crate::rig::*;

/// The kernel fills in the identifier and the checksum.
fn ping(ip: IpAddr) -> Result<()> {
    let (family, protocol, echo_request) = match ip {
        IpAddr::V4(_) => (AddressFamily::INET, ipproto::ICMP, 8),
        IpAddr::V6(_) => (AddressFamily::INET6, ipproto::ICMPV6, 128),
    };
    let socket = UdpSocket::from(socket(family, SocketType::DGRAM, Some(protocol))?);
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    socket.send_to(&[echo_request, 0, 0, 0, 0, 0, 0, 1], (ip, 0))?;
    socket.recv(&mut [0; 64])?;
    Ok(())
}

#[test]
fn with_nftables_alone_an_address_answers_ping_and_no_service_of_the_hosts() -> Result<()> {
    let (rig, all) = (Rig::new()?, [vips(), subnet_vips()].concat());
    let _service = rig.host().enter(|| Ok(TcpListener::bind("[::]:22")?))?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&all, for_seconds(600))?;
    rig.station.sysctl(&[("ipv4/ping_group_range", "0 0")])?;
    for &ip in &all {
        wait_for("an answer to ping", WAIT_TIMEOUT, || {
            rig.station.enter(|| ping(ip))
        })?;
        assert!(rig.connect(ip, 22).is_err(), "{ip}");
    }
    rig.wait_connects(&["198.19.0.1".parse()?], 22)?;

    for damage in [
        "flush ruleset",
        "flush table inet evpulse_vips",
        "flush set inet evpulse_vips main4",
    ] {
        rig.host().nft(damage)?;
        wait_for(&format!("the repair of `{damage}`"), WAIT_TIMEOUT, || {
            ensure!(rig.connect(all[0], 22).is_err());
            Ok(())
        })?;
    }
    run.stop(true);
    rig.announcer(OWNER, HAPROXY)?.announce(&all, FOR_EVER)?;
    rig.wait_connects(&all, 22)
}

#[test]
fn the_ports_of_an_address_that_the_operator_has_stay_open() -> Result<()> {
    let rig = Rig::new()?;
    let _service = rig.host().enter(|| Ok(TcpListener::bind("[::]:22")?))?;
    let [taken, free] = vips();
    rig.host().ip(&format!("address add {taken} dev lo"))?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.order(&[taken], FOR_EVER)?;
    run.announce(&[free], FOR_EVER)?;
    rig.wait_connects(&[taken], 22)
}

#[test]
fn the_report_names_a_missing_listener_a_device_that_is_down_and_forwarding() -> Result<()> {
    let rig = Rig::new()?;
    let says = |words: &'static str| move |it: &VipReport| matches!(&it.missing[..], [only] if only.contains(words) && it.is_impaired);
    let [ipv4, ipv6] = vips();
    let mut run = rig.announcer(OWNER, HAPROXY)?;
    let _ipv4 = rig.host().enter(|| Ok(TcpListener::bind("0.0.0.0:80")?))?;
    run.order(&vips(), FOR_EVER)?;
    run.wait(&[ipv6], says("nothing listens on [2001:db8:f::1]:80"))?;
    run.wait(&[ipv4], |it| it.missing.is_empty())?;
    rig.host().ip("link set vx5 down")?;
    run.wait(&[ipv4], says("vx5"))?;
    rig.host().ip("link set vx5 up")?;
    run.stop(false);

    rig.host()
        .sysctl(&[("ipv4/ip_forward", "0"), ("ipv6/conf/all/forwarding", "1")])?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.order(&vips(), FOR_EVER)?;
    run.wait(&[ipv4], says("set net.ipv4.ip_forward to 1"))?;
    run.wait(&[ipv6], |it| it.missing.is_empty() && !it.is_impaired)
}

#[test]
fn one_port_without_a_listener_is_named_and_does_not_impair_the_address() -> Result<()> {
    let rig = Rig::new()?;
    let _service = rig.host().enter(|| Ok(TcpListener::bind("[::]:80")?))?;
    let mut run = rig.announcer(OWNER, HAPROXY)?;
    run.ports.push(443);
    run.order(&vips(), FOR_EVER)?;
    run.wait(&vips(), |it| {
        matches!(&it.missing[..], [only] if only.contains(":443")) && !it.is_impaired
    })
}

#[test]
fn the_host_gets_the_replies_to_its_own_connections_to_an_address() -> Result<()> {
    let rig = Rig::new()?;
    let listen = || Ok((TcpListener::bind("[::]:80")?, UdpSocket::bind("[::]:80")?));
    let (_tcp, udp) = rig.station.enter(listen)?;
    udp.set_read_timeout(Some(WAIT_TIMEOUT))?;
    rig.host().nft(
        "table inet balancer {
             chain output {
                 type nat hook output priority -100
                 ip daddr 203.0.113.1 dnat ip to 198.19.0.11
                 ip6 daddr 2001:db8:f::1 dnat ip6 to 2001:db8:19::11
             }
             chain postrouting {
                 type nat hook postrouting priority 100
                 ct status dnat masquerade
             }
         }",
    )?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), FOR_EVER)?;
    for ip in vips() {
        let client = wait_for("a connection", WAIT_TIMEOUT, || {
            rig.host().enter(|| {
                let stream = TcpStream::connect_timeout(&(ip, 80).into(), Duration::from_secs(1))?;
                Ok(UdpSocket::bind((stream.local_addr()?.ip(), 0))?)
            })
        })?;
        client.set_read_timeout(Some(WAIT_TIMEOUT))?;
        client.send_to(b"?", (ip, 80))?;
        udp.send_to(b"!", udp.recv_from(&mut [0])?.1)?;
        assert_eq!(client.recv_from(&mut [0])?.1.ip(), ip);
    }
    Ok(())
}
