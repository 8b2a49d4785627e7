//! Devices, neighbours and MACs, followed by event.

use std::collections::HashSet;

use evpulse_engine::{Fabric, FabricView};
use evpulse_engine::{FabricChange, Location};

use crate::host::{BACKEND, BLUE, Host, RED, behind, ip, mac};
use crate::{BRIDGE, blue_host, frr_neighbour, frr_route, zebra_rs_route};

/// Runs a script that must leave the backend at `expected`, and say so.
async fn moves(host: &mut Host, script: &str, expected: Option<Location>) {
    host.run(script).await;
    assert_eq!(host.view().locate(BLUE, mac(BACKEND)), expected, "{script}");
    assert!(
        host.told.contains(&FabricChange::Mac(BLUE, mac(BACKEND))),
        "{script}"
    );
}

#[tokio::test]
async fn a_device_whose_alias_is_not_utf_8_is_found() {
    let alias = r#"ip link set br0 alias "$(printf 'B\374ro')""#;
    let host = Host::new(&[BRIDGE, alias].concat(), &[BLUE]).await;
    assert_eq!(host.devices(BLUE).bridge.name, "br0");
}

#[tokio::test]
async fn a_vni_says_what_it_is_waiting_for() {
    let mut host = Host::new("", &[]).await;
    host.fabric.watch([(BLUE, None)]);
    for (script, error) in [
        ("", "no VXLAN device has VNI 10100 (found none)"),
        (
            "ip link add vx2 type vxlan id 10200 dstport 4789",
            "no VXLAN device has VNI 10100 (found 10200)",
        ),
        (
            "ip link add vx0 mtu 9000 up type vxlan id 10100 local 2001:db8::1 dstport 8472",
            "VXLAN device vx0 is not in a bridge",
        ),
        (
            "ip link add br0 type bridge; ip link set vx0 master br0",
            "br0 is down",
        ),
    ] {
        host.run(script).await;
        assert_eq!(host.view().devices(BLUE).unwrap_err().to_string(), error);
    }
    host.run("ip link set br0 up").await;
    host.until_read(&[BLUE]).await;
    let devices = host.devices(BLUE);
    assert_eq!(
        (&*devices.bridge.name, &*devices.vxlan.name),
        ("br0", "vx0")
    );
    assert_eq!(
        (devices.vlan, devices.mtu, devices.udp_port),
        (None, 9000, 8472)
    );
    assert_eq!(devices.local, Some(ip("2001:db8::1")));
}

#[tokio::test]
async fn a_backend_is_followed_between_vteps_to_this_host_and_away() {
    let mut host = blue_host().await;
    for vtep in ["192.0.2.2", "192.0.2.3"] {
        moves(
            &mut host,
            &frr_route(BACKEND, &format!("dst {vtep}")),
            behind(&[vtep]),
        )
        .await;
    }
    let (arrive, here) = (
        format!("bridge fdb replace {BACKEND} dev vm0 master static"),
        Some(Location::Local(host.index("vm0"))),
    );
    moves(&mut host, &arrive, here).await;
    moves(
        &mut host,
        &frr_route(BACKEND, "dst 192.0.2.4"),
        behind(&["192.0.2.4"]),
    )
    .await;
    let withdraw =
        format!("bridge fdb del {BACKEND} dev vx0 master; bridge fdb del {BACKEND} dev vx0 self");
    moves(&mut host, &withdraw, None).await;
}

#[tokio::test]
async fn a_self_row_alone_is_remote_unless_it_names_no_vtep() {
    let mut host = blue_host().await;
    moves(
        &mut host,
        &zebra_rs_route(BACKEND, "192.0.2.2"),
        behind(&["192.0.2.2"]),
    )
    .await;
    moves(&mut host, &frr_route(BACKEND, "dst 0.0.0.0"), None).await;
    assert!(host.view().known_vteps(BLUE).is_empty());
}

#[tokio::test]
async fn only_installed_neighbours_with_a_usable_mac_count() {
    let mut host = blue_host().await;
    for address in ["198.18.0.11", "2001:db8:100::11"] {
        let replace = |rest: &str| format!("ip neigh replace {address} dev br0 {rest}");
        for unusable in [
            replace("nud failed"),
            replace("lladdr 01:00:5e:00:00:01 nud permanent"),
            replace(&format!("lladdr {BACKEND} nud stale")),
            format!("ip neigh del {address} dev br0"),
        ] {
            host.run(&frr_neighbour(address, BACKEND)).await;
            assert_eq!(host.view().neighbour(BLUE, ip(address)), Some(mac(BACKEND)));
            host.run(&unusable).await;
            assert_eq!(host.view().neighbour(BLUE, ip(address)), None, "{unusable}");
            assert!(
                host.told
                    .contains(&FabricChange::Neighbour(BLUE, ip(address)))
            );
        }
    }
}

#[tokio::test]
async fn known_vteps_are_the_flood_list_and_those_that_rows_name() {
    let mut host = blue_host().await;
    let flood = |verb, vtep| format!("bridge fdb {verb} 00:00:00:00:00:00 dev vx0 dst {vtep}\n");
    host.run(&(flood("append", "192.0.2.2") + &flood("append", "192.0.2.3")))
        .await;
    host.run(&frr_route(BACKEND, "dst 192.0.2.2")).await;
    assert!(!host.told.contains(&FabricChange::Vteps(BLUE)));
    host.run(&flood("del", "192.0.2.2")).await;
    assert!(host.told.contains(&FabricChange::Vteps(BLUE)));
    assert_eq!(*host.view().flood_list(BLUE), [ip("192.0.2.3")]);
    assert_eq!(
        *host.view().known_vteps(BLUE),
        [ip("192.0.2.2"), ip("192.0.2.3")]
    );
}

#[tokio::test]
async fn a_nexthop_group_is_followed_and_its_reused_id_is_not() {
    let mut host = blue_host().await;
    let group = "ip nexthop add id 1 via 192.0.2.2 fdb; ip nexthop add id 2 via 192.0.2.3 fdb
        ip nexthop add id 9 group 1/2 fdb\n";
    let both = behind(&["192.0.2.2", "192.0.2.3"]);
    let install = group.to_owned() + &frr_route(BACKEND, "nhid 9");
    moves(&mut host, &install, both.clone()).await;
    assert_eq!(
        Host::open("test", &[BLUE])
            .await
            .view()
            .locate(BLUE, mac(BACKEND)),
        both
    );
    moves(
        &mut host,
        "ip nexthop replace id 9 group 2 fdb",
        behind(&["192.0.2.3"]),
    )
    .await;
    moves(&mut host, "ip nexthop replace id 9 group 1/2 fdb", both).await;
    moves(&mut host, "ip nexthop del id 2", behind(&["192.0.2.2"])).await;
    moves(&mut host, &format!("ip nexthop del id 1; {group}"), None).await;
    assert!(host.view().known_vteps(BLUE).is_empty());
}

#[tokio::test]
async fn this_hosts_own_macs_and_addresses_are_in_the_tenant() {
    let mut host = blue_host().await;
    host.run(&format!(
        "ip addr add 198.18.0.1/24 dev br0
         ip link add gateway link br0 address {BACKEND} up type macvlan
         ip addr add 2001:db8:100::1/64 dev gateway nodad"
    ))
    .await;
    assert!(host.told.contains(&FabricChange::Devices(BLUE)));
    let here = Some(Location::Local(host.index("br0")));
    for own in ["02:00:00:00:0b:01", BACKEND] {
        assert_eq!(host.view().locate(BLUE, mac(own)), here);
    }
    let expected = [(ip("198.18.0.1"), 24), (ip("2001:db8:100::1"), 64)];
    assert_eq!(host.view().addresses(BLUE), expected);
}

#[tokio::test]
async fn recreated_devices_start_with_their_own_rows() {
    let mut host = blue_host().await;
    host.run(&(frr_route(BACKEND, "dst 192.0.2.2") + &frr_neighbour("198.18.0.11", BACKEND)))
        .await;
    let (old, route) = (host.devices(BLUE), frr_route(BACKEND, "dst 192.0.2.3"));
    host.run(&format!("ip link del vx0; ip link del br0 {BRIDGE}{route}"))
        .await;
    host.until_read(&[BLUE]).await;
    assert_ne!(host.devices(BLUE), old);
    assert_eq!(
        host.view().locate(BLUE, mac(BACKEND)),
        behind(&["192.0.2.3"])
    );
    assert_eq!(host.view().neighbour(BLUE, ip("198.18.0.11")), None);
}

#[tokio::test]
async fn tenants_with_the_same_mac_are_apart_and_only_watched_ones_are_told_of() {
    let mut host = blue_host().await;
    let red = |script: &str| {
        script
            .replace("br0", "br1")
            .replace("vx0", "vx1")
            .replace("10100", "10200")
    };
    host.run(&red(BRIDGE)).await;
    host.run(&red(&frr_route(BACKEND, "dst 192.0.2.3"))).await;
    assert_eq!(host.told, HashSet::new());
    host.run(&frr_route(BACKEND, "dst 192.0.2.2")).await;
    host.fabric.watch([(BLUE, None), (RED, None)]);
    host.until_read(&[RED]).await;
    assert_eq!(
        host.view().locate(BLUE, mac(BACKEND)),
        behind(&["192.0.2.2"])
    );
    assert_eq!(
        host.view().locate(RED, mac(BACKEND)),
        behind(&["192.0.2.3"])
    );
    host.fabric.watch([(RED, None)]);
    assert_eq!(host.view().locate(BLUE, mac(BACKEND)), None);
}
