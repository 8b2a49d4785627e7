//! Routes to VTEPs.

use evpulse_engine::FabricView;
use evpulse_engine::dataplane::{LinkQuery, LinkState};
use evpulse_engine::{FabricChange, Hop};

use crate::BRIDGE;
use crate::host::{BLUE, Host, ip, mac, sh};

const VTEP: &str = "192.0.2.2";

/// Two uplinks. Their far ends have link-local addresses, which answer solicitations.
async fn two_uplinks(routes: &str) -> Host {
    let setup = "ip addr add 192.0.2.1/32 dev lo
        for n in 1 2; do
            ip link add up$n address 02:00:00:00:01:0$n type veth peer name far$n address 02:00:00:00:02:0$n
            ip link set up$n addrgenmode none up; ip link set far$n addrgenmode none up
            ip addr add fe80::1:$n/64 dev up$n nodad; ip addr add fe80::2:$n/64 dev far$n nodad
        done\n";
    Host::new(&[BRIDGE, setup, routes].concat(), &[BLUE]).await
}

fn hop(host: &Host, uplink: u8) -> Hop {
    Hop {
        nic: host.index(&format!("up{uplink}")),
        vlan: None,
        source_mac: mac(&format!("02:00:00:00:01:0{uplink}")),
        next_mac: mac(&format!("02:00:00:00:02:0{uplink}")),
    }
}

#[tokio::test]
async fn every_live_next_hop_is_found_and_resolved() {
    let objects =
        "ip nexthop add id 1 via fe80::2:1 dev up1; ip nexthop add id 2 via fe80::2:2 dev up2
        ip nexthop add id 9 group 1/2; ip route add 192.0.2.0/24 nhid 9";
    for (vtep, routes) in [
        (
            VTEP,
            "ip route add 192.0.2.2 nexthop via inet6 fe80::2:1 dev up1 nexthop via inet6 fe80::2:2 dev up2",
        ),
        (VTEP, objects),
        (
            VTEP,
            &format!("echo 0 > /proc/sys/net/ipv4/nexthop_compat_mode; {objects}"),
        ),
        (
            "2001:db8::2",
            "ip addr add 2001:db8::1 dev lo
             ip route add 2001:db8::2 nexthop via fe80::2:1 dev up1 nexthop via fe80::2:2 dev up2",
        ),
    ] {
        let mut host = two_uplinks(routes).await;
        let route = host.route(vtep, 2).await;
        assert_eq!(
            route.source,
            ip(&format!("{}1", vtep.strip_suffix('2').unwrap()))
        );
        assert!(route.hops.contains(&hop(&host, 1)) && route.hops.contains(&hop(&host, 2)));
        let nics: Vec<_> = route
            .nics
            .iter()
            .map(|nic| (&*nic.name, nic.software))
            .collect();
        assert_eq!(nics, [("up1", true), ("up2", true)]);

        sh("ip link set far1 down");
        assert_eq!(host.route(vtep, 1).await.hops, [hop(&host, 2)], "{routes}");
    }
}

#[tokio::test]
async fn only_what_bears_on_a_route_is_an_underlay_change() {
    let neighbour =
        |rest| format!("ip neigh replace 192.0.2.2 dev up1 lladdr 02:00:00:00:02:{rest}");
    let mut host = two_uplinks(&format!(
        "ip route add 192.0.2.0/24 dev up1; {}",
        neighbour("01")
    ))
    .await;
    sh("ip tuntap add vm0 mode tap; ip link set vm0 master br0 up");
    let route = host
        .kernel
        .route(ip(VTEP), Some(ip("192.0.2.1")))
        .await
        .unwrap();
    assert_eq!(route.hops, [hop(&host, 1)]);
    assert!(sh("ip neigh show 192.0.2.2").contains("PERMANENT"));
    for (script, matters) in [
        (neighbour("01 nud reachable"), false),
        (
            "ip neigh add 192.0.2.77 dev up1 lladdr 02:00:00:00:00:77".into(),
            false,
        ),
        ("ip route add 203.0.113.0/24 dev up2".into(), false),
        (
            "ip link set vm0 mtu 1400; ip addr add 198.18.0.1/24 dev br0".into(),
            false,
        ),
        (neighbour("09"), true),
        ("ip link set up1 mtu 1400".into(), true),
        ("ip route add 192.0.2.0/30 dev up2".into(), true),
    ] {
        host.run(&script).await;
        assert_eq!(
            host.told.contains(&FabricChange::Underlay),
            matters,
            "{script}"
        );
    }
}

#[tokio::test]
async fn an_unusable_uplink_is_named() {
    let host = two_uplinks("ip route add 192.0.2.9 dev br0").await;
    for (vtep, expected) in [
        (
            VTEP,
            "cannot find a route to VTEP 192.0.2.2: Network is unreachable",
        ),
        ("192.0.2.9", "cannot use br0 as an uplink: it is a bridge"),
    ] {
        let error = host
            .kernel
            .route(ip(vtep), None)
            .await
            .unwrap_err()
            .to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    for name in ["eth9", "", "a-name-too-long-for-linux"] {
        let error = host.view().nics(name).unwrap_err().to_string();
        assert_eq!(error, format!("there is no interface named {name}"));
    }
    assert_eq!(host.view().nics("up1").unwrap()[0].name, "up1");
}

#[tokio::test]
async fn a_link_is_routed_only_while_a_route_to_a_vtep_leads_over_it() {
    let both = "ip route replace 192.0.2.2 \
        nexthop via inet6 fe80::2:1 dev up1 nexthop via inet6 fe80::2:2 dev up2";
    let mut host = two_uplinks(both).await;
    host.route(VTEP, 2).await;
    let query = LinkQuery {
        nic: host.view().nic(host.index("up1")).unwrap(),
        vteps: vec![(ip("192.0.2.99"), None), (ip(VTEP), None)],
    };
    let read = async |host: &Host| host.kernel.link_state(query.clone()).await.unwrap();
    let (state, losses) = read(&host).await.unwrap();
    assert_eq!(state, LinkState::Routed);

    sh("ip route replace 192.0.2.2 via inet6 fe80::2:2 dev up2");
    assert_eq!(read(&host).await, Some((LinkState::Up, losses)));
    sh("ip link set far1 down");
    assert_eq!(read(&host).await, Some((LinkState::Down, losses + 1)));
    sh("ip link del up1");
    assert_eq!(read(&host).await, None);
}
