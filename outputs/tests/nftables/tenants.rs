//! Tenants that are scoped to interfaces, and so may use the same addresses.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use anyhow::Result;
use evpulse_lab::{Family, Lab, Netns, VNI, WAIT_TIMEOUT, plan};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use crate::rig::*;

/// Its zone would be that of [`VNI`], were they not moved apart.
const RED: u32 = VNI + 65535;
const CLIENT: u8 = 50;

/// Connects from `source` if given, with the socket's `mark`.
fn connect(
    netns: &Netns,
    source: Option<SocketAddr>,
    mark: u32,
    to: SocketAddr,
) -> Result<TcpStream> {
    netns.enter(|| {
        let family = match to.ip() {
            IpAddr::V4(_) => AddressFamily::INET,
            IpAddr::V6(_) => AddressFamily::INET6,
        };
        let socket = net::socket(family, SocketType::STREAM, None)?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(WAIT_TIMEOUT))?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(WAIT_TIMEOUT))?;
        nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Mark, &mark)?;
        source.map_or(Ok(()), |source| net::bind(&socket, &source))?;
        net::connect(&socket, &to)?;
        Ok(socket.into())
    })
}

fn ask(mut stream: &TcpStream) -> Result<String> {
    stream.write_all(b"who\n")?;
    let mut name = String::new();
    BufReader::new(stream).read_line(&mut name)?;
    Ok(name.trim().into())
}

#[test]
fn tenants_with_the_same_addresses_never_reach_each_others_backends() -> Result<()> {
    // zebra-rs advertises no VNI above 65535.
    let lab = Lab::frr()?.build()?;
    lab.add_tenant(RED)?;
    let host = lab.host(1);
    host.netns().disable_bridge_netfilter()?;
    let mut config = web();
    config.tenants.push(config.tenants[0].clone());
    config.pools.push(config.pools[0].clone());
    let mut sides = Vec::new();
    for (index, (vni, mark)) in [(VNI, 1), (RED, 2)].into_iter().enumerate() {
        host.add_svi_in_table(vni, mark)?;
        let backend = lab.backend(2, 11).tenant(vni).start()?;
        let client = lab.backend(3, CLIENT).tenant(vni).start()?;
        for (family, flag) in [(Family::V4, "-4"), (Family::V6, "-6")] {
            (client.netns()).ip(&format!(
                "route add default via {}",
                plan::svi_ip(family, 1)
            ))?;
            // A tenant's table leads nowhere else, not even to the VTEPs.
            (host.netns()).run(&format!(
                "ip {flag} route add unreachable default table {mark}"
            ))?;
            // Only the host's own connections need a route to the frontend.
            let (vip, bridge) = (plan::vip(family, 1), host.bridge(vni));
            (host.netns()).ip(&format!("route add {vip} dev {bridge} table {mark}"))?;
        }
        let tenant = &mut config.tenants[index];
        tenant.vni = vni.try_into()?;
        (tenant.ingress, tenant.mark) = (vec![host.bridge(vni)], Some(mark));
        tenant.name = format!("tenant{index}").into();
        config.pools[index].name = format!("pool{index}").into();
        config.pools[index].tenant = tenant.name.clone();
        sides.push((client, backend, mark));
    }
    // As on any host, the main table has a default route. It leads to neither tenant.
    let outside = lab.add_client(1)?;
    for family in Family::BOTH {
        let [_, gateway] = plan::client_ips(family, 1);
        host.netns().ip(&format!(
            "route add default via {gateway} dev {}",
            outside.host_port()
        ))?;
    }
    let mut balancer = Balancer::new();
    let mut reconcile = |snapshot| host.netns().enter(|| balancer.reconcile(&snapshot));
    reconcile(serving(&config, &[(11, 1)]))?;

    // Open together, and alike in every address and port.
    let mut lasting = Vec::new();
    for family in Family::BOTH {
        for (client, backend, _) in &sides {
            let source = Some(client.address(family, 4000));
            let stream = connect(client.netns(), source, 0, frontend(family, 1))?;
            assert_eq!(ask(&stream)?, backend.name());
            lasting.push((stream, backend.name()));
        }
    }
    // The host's own connections choose a tenant by their mark.
    for family in Family::BOTH {
        for (_, backend, mark) in &sides {
            let stream = connect(host.netns(), None, *mark, frontend(family, 1))?;
            assert_eq!(ask(&stream)?, backend.name());
        }
    }

    config.pools.reverse();
    let mut one_empty = serving(&config, &[(11, 1)]);
    one_empty.pools[0] = Default::default();
    reconcile(one_empty)?;
    for family in Family::BOTH {
        assert_eq!(sides[0].0.netns().request(frontend(family, 1))?, "b11");
        refused(sides[1].0.netns().request(frontend(family, 1)))?;
    }
    for (stream, name) in &lasting {
        assert_eq!(ask(stream)?, *name);
    }
    Ok(())
}

#[test]
fn a_scoped_frontend_takes_only_its_own_interfaces() -> Result<()> {
    let mut rig = Rig::new()?;
    let stranger = rig.lab.add_client(1)?;
    let mut config = web();
    config.tenants[0].ingress = vec![rig.client.host_port().into()];
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.serves(&["b11"])?;
    // From elsewhere the address is not a frontend, and is routed on like any other.
    for family in Family::BOTH {
        reached_decoy(stranger.request(frontend(family, 1)))?;
    }
    Ok(())
}

#[test]
fn path_mtu_discovery_reaches_the_backend_of_a_scoped_frontend() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut config = web();
    config.tenants[0].ingress = vec![rig.client.host_port().into()];
    let mut snapshot = serving(&config, &[(11, 1)]);
    let selection = &mut snapshot.pools[0];
    for choice in [&mut selection.v4, &mut selection.v6] {
        let mut targets = choice.serving.to_vec();
        targets[0].address.set_port(81);
        choice.serving = targets.into_iter().collect();
    }
    rig.reconcile(&snapshot)?;

    // The client becomes a router, with a narrow path to a far client that cannot tell.
    let (router, far) = (rig.client.netns(), rig.lab.add_netns("far")?);
    router.sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")])?;
    router.ip(&format!(
        "link add far up type veth peer name eth0 netns {}
         address add 10.0.0.1/24 dev far
         address add fd00::1/64 dev far nodad
         address add fe80::1/64 dev far nodad
         route add 10.0.0.2 dev far mtu lock 1300
         route add fd00::2 dev far mtu lock 1300",
        far.name()
    ))?;
    far.ip("link set eth0 up
            address add 10.0.0.2/24 dev eth0
            address add fd00::2/64 dev eth0 nodad
            route add default via 10.0.0.1
            route add default via fd00::1")?;
    for (family, network) in [(Family::V4, "10.0.0.0/24"), (Family::V6, "fd00::/64")] {
        let [_, via] = plan::client_ips(family, 2);
        rig.host().ip(&format!("route add {network} via {via}"))?;
        let backend = &rig.backends[0];
        let listener =
            (backend.netns()).enter(|| Ok(TcpListener::bind(backend.address(family, 81))?))?;
        let mut stream = connect(&far, None, 0, frontend(family, 1))?;
        let (mut server, _) = listener.accept()?;
        server.write_all(&[7; 4000])?;
        let mut received = [0; 4000];
        stream.read_exact(&mut received)?;
        assert_eq!(received, [7; 4000]);
    }
    Ok(())
}
