//! Matches, and the devices that they need.

use evpulse_engine::{Fabric, FabricChange, FabricView, NextHop, Path, RouteMatch};

use super::{L3, ROUTER_MAC, restarted, routed_host, router, via, via6};
use crate::host::{BLUE, Host, RED, ip, mac};

const V4: &str = "198.19.0.11";
const V6: &str = "2001:db8:200::11";

#[tokio::test]
async fn a_route_gives_the_vtep_the_router_mac_and_this_hosts_gateway() {
    let script = format!(
        "ip route add 198.19.0.0/24 {}; ip route add 2001:db8:200::/64 {}
         ip route add 198.19.1.0/24 via inet6 ::ffff:192.0.2.2 dev br5 onlink",
        via(2),
        via6(2)
    );
    let host = routed_host(&script, &[BLUE, L3]).await;
    let hop = NextHop {
        vtep: ip("192.0.2.2"),
        router_mac: mac("02:00:00:00:05:02"),
        vni: L3,
    };
    for (vni, gateway) in [(BLUE, mac("02:00:00:00:0b:01")), (L3, mac(ROUTER_MAC))] {
        for (address, prefix_len) in [(V4, 24), (V6, 64), ("198.19.1.1", 24)] {
            let path = Path::Routed {
                prefix_len,
                gateway,
                next_hops: [hop].into_iter().collect(),
            };
            assert_eq!(
                host.view().route(vni, ip(address)),
                RouteMatch::Routed(path)
            );
        }
        let routing = host.devices(vni).routing.unwrap();
        assert_eq!(
            (&*routing.svi.name, routing.table, routing.vrf),
            ("br5", 254, None)
        );
        assert_eq!(
            (routing.l3vni.router_mac, routing.gateway),
            (mac(ROUTER_MAC), gateway)
        );
        let vteps = ["192.0.2.2", "192.0.2.3", "192.0.2.4"].map(ip);
        assert_eq!(*host.view().known_vteps(vni), vteps);
    }
    let bridged = Host::open("test", &[BLUE]).await;
    assert_eq!(
        (bridged.way(V4), bridged.devices(BLUE).routing),
        ("own VNI".into(), None)
    );
}

#[tokio::test]
async fn the_longest_match_wins_and_then_the_lowest_metric() {
    let families = [
        (V4, "0.0.0.0/0", "198.19.0.0/24", via as fn(u8) -> String),
        (V6, "::/0", "2001:db8:200::/64", via6),
    ];
    for (address, default, prefix, via) in families {
        let script = format!("ip route add unreachable {default} metric 4278198272");
        let mut host = routed_host(&script, &[BLUE]).await;
        let length = &prefix[prefix.len() - 3..];
        for (command, expected) in [
            (
                format!("add {default} {} metric 20", via(2)),
                "/0 to 192.0.2.2".into(),
            ),
            (
                format!("add {prefix} {} metric 30", via(3)),
                format!("{length} to 192.0.2.3"),
            ),
            (
                format!("add {prefix} {} metric 20", via(4)),
                format!("{length} to 192.0.2.4"),
            ),
            (
                format!("replace {prefix} {} metric 20", via(2)),
                format!("{length} to 192.0.2.2"),
            ),
            (
                format!("replace blackhole {prefix} metric 20"),
                "no route".into(),
            ),
            (
                format!("del {prefix} metric 20"),
                format!("{length} to 192.0.2.3"),
            ),
            (format!("del {prefix}"), "/0 to 192.0.2.2".into()),
            (format!("del {default} metric 20"), "no route".into()),
        ] {
            host.expect(&format!("ip route {command}"), address, &expected)
                .await;
        }
    }
}

#[tokio::test]
async fn ipv6_multipath_is_followed_hop_by_hop() {
    let mut host = routed_host("", &[BLUE]).await;
    let route = |verb, hops: &[u8]| {
        let hops: String = hops
            .iter()
            .map(|&it| format!(" nexthop {}", via6(it)))
            .collect();
        format!("ip -6 route {verb} 2001:db8:200::/64{hops}")
    };
    for (script, expected) in [
        (route("add", &[2]), "/64 to 192.0.2.2"),
        (route("append", &[3]), "/64 to 192.0.2.2 192.0.2.3"),
        (route("del", &[2]), "/64 to 192.0.2.3"),
        (route("replace", &[2, 4]), "/64 to 192.0.2.2 192.0.2.4"),
        (route("del", &[]), "no route"),
    ] {
        host.expect(&script, V6, expected).await;
    }
}

#[tokio::test]
async fn nexthop_groups_are_followed_with_or_without_compat_mode() {
    for mode in [1, 0] {
        let script = format!(
            "echo {mode} > /proc/sys/net/ipv4/nexthop_compat_mode
             ip nexthop add id 2 {}; ip nexthop add id 3 {}; ip nexthop add id 9 group 2/3
             ip route add 198.19.0.0/24 nhid 9; ip route add 198.19.0.0/16 {}",
            via(2),
            via(3),
            via(2)
        );
        let mut host = routed_host(&script, &[BLUE]).await;
        assert_eq!(host.way(V4), "/24 to 192.0.2.2 192.0.2.3");
        let same_id_again = format!(
            "ip nexthop del id 3; ip nexthop add id 3 {}; ip nexthop add id 9 group 3",
            via(3)
        );
        for (script, expected) in [
            (
                format!("ip nexthop replace id 3 {}", via(4)),
                "/24 to 192.0.2.2 192.0.2.4",
            ),
            ("ip nexthop del id 2".into(), "/24 to 192.0.2.4"),
            // The group goes with its last member, and the route with the group.
            (same_id_again, "/16 to 192.0.2.2"),
            (
                "ip route add 198.19.0.0/24 nhid 3".into(),
                "/24 to 192.0.2.3",
            ),
            (
                "ip nexthop del id 9; ip nexthop replace id 3 blackhole".into(),
                "no route",
            ),
            (
                format!("ip nexthop replace id 3 {}", via(4)),
                "/24 to 192.0.2.4",
            ),
        ] {
            host.expect(&script, V4, expected).await;
        }
    }
}

#[tokio::test]
async fn a_hop_counts_only_while_its_router_mac_has_a_neighbour_and_a_row() {
    let script = format!(
        "ip route add 198.19.0.0/24 nexthop {} nexthop {}",
        via(2),
        via(5)
    );
    let mut host = routed_host(&script, &[BLUE]).await;
    host.expect(&router(5), V4, "/24 to 192.0.2.2 192.0.2.5")
        .await;
    assert!(host.told.contains(&FabricChange::Vteps(BLUE)));
    host.expect("ip neigh del 192.0.2.2 dev br5", V4, "/24 to 192.0.2.5")
        .await;
    host.expect(
        "bridge fdb del 02:00:00:00:05:05 dev vx5 self",
        V4,
        "no route",
    )
    .await;
    assert!(!host.view().known_vteps(BLUE).contains(&ip("192.0.2.5")));
    let is_of_l3vni =
        |it: &FabricChange| matches!(it, FabricChange::Mac(L3, _) | FabricChange::Vteps(L3));
    assert!(!host.told.iter().any(is_of_l3vni), "{:?}", host.told);
}

#[tokio::test]
async fn routes_that_the_kernel_removes_in_silence_are_gone() {
    let script = format!("ip route add 198.19.0.0/16 {}", via(2));
    let mut host = routed_host(&script, &[BLUE]).await;
    let add = |way: &str| format!("ip route add 198.19.0.0/24 {way}");
    let object = format!(
        "ip nexthop add id 7 via 198.18.1.9 dev br1; {}",
        add("nhid 7")
    );
    for (route, way, removal) in [
        (
            add("dev br1"),
            "/24 out of br1",
            "ip link set br1 down; ip link set br1 up",
        ),
        (object, "/24 out of br1", "ip link set vx1 down"),
        (
            add("dev br1"),
            "/24 out of br1",
            "ip addr del 198.18.1.1/24 dev br1",
        ),
        (
            add(&(via(3) + " src 198.18.0.1")),
            "/24 to 192.0.2.3",
            "ip addr del 198.18.0.1/24 dev br0",
        ),
    ] {
        host.expect(&route, V4, way).await;
        host.expect(removal, V4, "/16 to 192.0.2.2").await;
    }
}

#[tokio::test]
async fn what_ends_on_this_host_is_forwarded_and_the_underlay_is_no_route() {
    let script = "ip route add default via 192.0.2.254; ip route add 198.19.0.0/24 via 198.18.0.9";
    let mut host = routed_host(script, &[BLUE, L3]).await;
    for (address, from_blue, from_l3vni) in [
        ("198.18.0.11", "own VNI", "/24 out of br0"),
        ("2001:db8:100::11", "own VNI", "/64 out of br0"),
        ("198.18.1.11", "/24 out of br1", "/24 out of br1"),
        ("198.18.1.1", "/32 out of br1", "/32 out of br1"),
        (V4, "/24 out of br0", "/24 out of br0"),
        ("192.0.2.2", "no route", "no route"),
        ("203.0.113.1", "no route", "no route"),
    ] {
        assert_eq!(host.way(address), from_blue, "{address}");
        assert_eq!(host.way_in(L3, address), from_l3vni, "{address}");
    }
    host.expect(
        "ip addr add 203.0.113.1/32 dev lo",
        "203.0.113.1",
        "/32 out of lo",
    )
    .await;
}

#[tokio::test]
async fn an_svi_without_an_address_still_has_its_stations() {
    let mut host = routed_host("", &[BLUE, L3]).await;
    host.expect("ip addr del 198.18.0.1/24 dev br0", V4, "own VNI")
        .await;
    assert_eq!([host.way(V6), host.way_in(L3, V4)], ["no route"; 2]);
    let route = format!("ip route add 198.19.0.0/24 {}", via(2));
    host.expect(&route, V4, "/24 to 192.0.2.2").await;
}

#[tokio::test]
async fn a_tenant_waits_for_the_devices_of_its_l3vni() {
    let mut host = routed_host("", &[BLUE]).await;
    for (script, cause) in [
        ("ip link set br5 down", "br5 is down"),
        (
            "ip link set vx5 nomaster",
            "VXLAN device vx5 is not in a bridge",
        ),
        (
            "ip link del vx5",
            "no VXLAN device has VNI 5000 (found 10100, 10200)",
        ),
    ] {
        host.run(script).await;
        assert!(host.told.contains(&FabricChange::Devices(BLUE)));
        assert_eq!(host.view().devices(BLUE).unwrap_err().to_string(), cause);
        assert_eq!(host.way(V4), "no route");
    }
    let script = format!(
        "ip link add vx5 master br5 up type vxlan id 5000 dstport 4789 nolearning
         ip link set br5 up; {} ip route add 198.19.0.0/24 {}",
        router(2),
        via(2)
    );
    host.expect(&script, V4, "/24 to 192.0.2.2").await;
    host.until_read(&[BLUE]).await;
}

#[tokio::test]
async fn tenants_come_and_go_on_a_shared_l3vni() {
    routed_host(&format!("ip route add 198.19.0.0/24 {}", via(2)), &[]).await;
    let mut host = restarted(&[BLUE]).await;
    host.fabric
        .watch([BLUE, RED, L3].map(|vni| (vni, Some(L3))));
    host.until("the new tenants", |host| {
        [RED, L3]
            .iter()
            .all(|&vni| host.was_told_of(vni, V4) && host.view().devices(vni).is_ok())
    })
    .await;
    host.fabric.watch([(BLUE, None), (RED, Some(L3))]);
    host.run(&format!("ip route replace 198.19.0.0/24 {}", via(3)))
        .await;
    assert!(host.was_told_of(RED, V4) && !host.was_told_of(BLUE, V4));
    assert_eq!(
        [host.way_in(RED, V4), host.way(V4)],
        ["/24 to 192.0.2.3", "own VNI"]
    );
}

#[tokio::test]
async fn a_tenant_that_gains_an_l3vni_keeps_its_stations_while_the_routes_are_read() {
    routed_host("", &[]).await;
    let mut host = Host::open("test", &[BLUE]).await;
    host.fabric.watch([(BLUE, Some(L3))]);
    assert!(host.view().devices(BLUE).is_err());
    assert_eq!(host.way("198.18.0.11"), "own VNI");
}
