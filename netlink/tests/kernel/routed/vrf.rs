//! What needs a kernel with VRFs, bridge VLAN filtering and 802.1Q.

use evpulse_engine::{Fabric, FabricChange, FabricView, NextHop, RouteMatch};

use super::{DEVICES, L3, restarted, router, via, via6};
use crate::BRIDGE;
use crate::host::{BLUE, Host, RED, ip, mac, sh, source, vni};

const V4: &str = "198.19.0.11";

/// Blue and its L3VNI are in one VRF, whose table needs more than a byte. Red and L3VNI 6000 are in another.
async fn host_with_two_vrfs() -> Host {
    let script = format!(
        "{BRIDGE}{DEVICES}
         ip link add blue up type vrf table 1001; ip link add red up type vrf table 2
         ip link add br6 master red up type bridge
         ip link add vx6 master br6 up type vxlan id 6000 dstport 4789 nolearning
         ip link set br0 master blue; ip link set br5 master blue; ip link set br1 master red
         ip route add unreachable default metric 4278198272 vrf blue
         ip neigh add 192.0.2.2 lladdr 02:00:00:00:02:01 dev eth0\n{}",
        router(2)
    );
    drop(Host::new(&script, &[]).await);
    let tenants = [(BLUE, Some(L3)), (L3, Some(L3)), (RED, Some(vni(6000)))];
    Host::open_routed("test", &tenants).await
}

#[tokio::test]
#[ignore = "needs VRF support; make matrix runs it"]
async fn each_vrf_has_its_own_routes() {
    let mut host = host_with_two_vrfs().await;
    let routing = host.devices(BLUE).routing.unwrap();
    assert_eq!((routing.table, &*routing.vrf.unwrap().name), (1001, "blue"));
    host.route("192.0.2.2", 1).await;

    let script = format!(
        "ip route add default {} metric 20 vrf blue; ip route add ::/0 {} vrf blue
         ip route add 198.19.0.0/24 dev br1 vrf red; ip route add {V4} dev eth0",
        via(2),
        via6(2)
    );
    host.expect(&script, V4, "/0 to 192.0.2.2").await;
    assert!(!host.told.contains(&FabricChange::Underlay));
    assert_eq!(host.way("2001:db8:200::11"), "/0 to 192.0.2.2");
    assert_eq!(host.way_in(RED, V4), "own VNI");
    // These are this host's addresses, but in other VRFs.
    assert_eq!(
        [host.way("198.18.1.1"), host.way("192.0.2.1")],
        ["/0 to 192.0.2.2"; 2]
    );
    assert_eq!(restarted(&[BLUE]).await.way(V4), "/0 to 192.0.2.2");

    let guest = "ip link add vm0 master blue up type veth peer name guest0
        ip route add 198.19.0.0/16 dev vm0 vrf blue";
    for (script, expected) in [
        (guest, "/16 out of vm0"),
        ("ip route add 198.19.0.0/24 dev br1 vrf blue", "no route"),
        ("ip addr add 198.19.0.11/32 dev blue", "/32 out of blue"),
        (
            "ip addr flush dev blue; ip route del 198.19.0.0/24 vrf blue",
            "/16 out of vm0",
        ),
        ("ip link set vm0 nomaster", "/0 to 192.0.2.2"),
    ] {
        host.expect(script, V4, expected).await;
    }

    host.run("ip link set br0 nomaster").await;
    assert_eq!(
        host.view().devices(BLUE).unwrap_err().to_string(),
        "br0 is in the default VRF, but L3VNI 5000 is in VRF blue; put both in one VRF, or correct `l3vni`"
    );
}

#[tokio::test]
#[ignore = "needs VRF support; make matrix runs it"]
async fn only_a_holder_in_the_sources_own_vrf_counts() {
    let mut host = host_with_two_vrfs().await;
    host.join(L3).await;
    host.run("ip addr flush dev br0").await;
    host.run("ip addr add 198.18.0.250/32 dev lo; ip route add 2001:db8:100::250 dev br1 vrf red")
        .await;
    for (route, address) in [(via(2), "198.18.0.250"), (via6(2), "2001:db8:100::250")] {
        host.run(&format!(
            "ip addr flush dev lo to 198.18.0.250; ip route add {address} {route} vrf blue"
        ))
        .await;
        let expected = format!("{address} has a host route to VTEP 192.0.2.2");
        assert_eq!(
            host.advertise(L3, &source()).await.unwrap_err().to_string(),
            expected
        );
        host.run(&format!(
            "ip route del {address} vrf blue; ip addr add 198.18.0.250/32 dev lo"
        ))
        .await;
    }
    assert_eq!(host.view().holder(L3, &source()), None);
    host.advertise(L3, &source()).await.unwrap();
    assert!(host.view().is_advertised(L3, &source()));
    let routes = || sh("ip route show table all proto 229");
    assert_eq!(routes().matches("dev br5 table 1001").count(), 2);
    Host::open("test", &[])
        .await
        .kernel
        .cleanup()
        .await
        .unwrap();
    assert_eq!(routes(), "");
}

#[tokio::test]
#[ignore = "needs VRF and VLAN support; make matrix runs it"]
async fn one_external_device_carries_both_vnis() {
    let script = "
        ip link add blue up type vrf table 1001
        ip link add br0 address 02:00:00:00:0b:01 up type bridge vlan_filtering 1
        ip link add vx0 master br0 up type vxlan external local 192.0.2.1 dstport 4789 nolearning
        bridge link set dev vx0 vlan_tunnel on learning off
        for pair in 100:10100 500:5000; do
            bridge vlan add dev br0 vid ${pair%:*} self; bridge vlan add dev vx0 vid ${pair%:*}
            bridge vlan add dev vx0 vid ${pair%:*} tunnel_info id ${pair#*:}
        done
        ip link add vlan100 link br0 master blue up type vlan id 100
        ip addr add 198.18.0.1/24 dev vlan100";
    let mut host = Host::new(script, &[]).await;
    host.fabric.watch([(BLUE, Some(L3))]);
    assert_eq!(
        host.view().devices(BLUE).unwrap_err().to_string(),
        "VNI 5000 has no interface to route through; add one for VLAN 500 on br0"
    );

    let through_svi = "
        ip link add vlan500 link br0 master blue up type vlan id 500
        bridge fdb add 02:00:00:00:05:02 dev vx0 vlan 500 master extern_learn
        bridge fdb add 02:00:00:00:05:02 dev vx0 dst 192.0.2.2 src_vni 5000 self extern_learn
        ip neigh add 192.0.2.2 lladdr 02:00:00:00:05:02 dev vlan500 extern_learn nud noarp
        ip route add 198.19.0.0/16 via 192.0.2.2 dev vlan500 onlink vrf blue";
    host.expect(through_svi, V4, "/16 to 192.0.2.2").await;

    let hop = "encap ip id 6000 dst 192.0.2.3 via 192.0.2.3 dev vx0 onlink";
    let neighbour =
        "ip neigh add 192.0.2.3 lladdr 02:00:00:00:05:03 dev vx0 extern_learn nud noarp";
    let expected = [NextHop {
        vtep: ip("192.0.2.3"),
        router_mac: mac("02:00:00:00:05:03"),
        vni: vni(6000),
    }];
    sh(&format!("ip nexthop add id 3 {hop}"));
    for way in [hop, "nhid 3"] {
        let route = format!("ip route replace 198.19.0.0/24 vrf blue {way}");
        host.run(&route).await;
        assert_eq!(host.way(V4), "no route");
        host.expect(neighbour, V4, "/24 to 192.0.2.3").await;
        for host in [&host, &restarted(&[BLUE]).await] {
            let RouteMatch::Routed(path) = host.view().route(BLUE, ip(V4)) else {
                panic!("{}", host.way(V4));
            };
            assert_eq!(*path.next_hops().unwrap(), expected);
            assert_eq!(
                *host.view().known_vteps(BLUE),
                ["192.0.2.2", "192.0.2.3"].map(ip)
            );
        }
        host.expect("ip neigh del 192.0.2.3 dev vx0", V4, "no route")
            .await;
    }
}
