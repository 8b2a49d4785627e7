//! Advertising a source, and conflicts over it.

use std::collections::HashSet;

use evpulse_engine::FabricView;
use evpulse_engine::Source;
use evpulse_netlink::Error;

use crate::host::{BACKEND, BLUE, Host, SOURCE, mac, sh, source};
use crate::{blue_host, frr_neighbour, frr_route, zebra_rs_route};

fn rows() -> String {
    sh(
        "{ bridge fdb show; ip neigh show nud all; } | grep -E '02:65:76|02:00:00:00:00:11|[.:]25[01] ' | sort",
    )
}

async fn joined_host() -> Host {
    let mut host = blue_host().await;
    host.join(BLUE).await;
    host
}

/// Ways in which somebody else can have the source, and how each is named.
fn conflicts() -> [(String, String); 6] {
    let remote = format!("{SOURCE} is behind VTEP 192.0.2.3");
    [
        (frr_route(SOURCE, "dst 192.0.2.3"), remote.clone()),
        (zebra_rs_route(SOURCE, "192.0.2.3"), remote),
        (
            format!("bridge fdb replace {SOURCE} dev vm0 master static"),
            format!("{SOURCE} is on bridge port vm0"),
        ),
        (
            format!(
                "bridge fdb del {SOURCE} dev evp10100 master || true; ip link set vm0 address {SOURCE}"
            ),
            format!("{SOURCE} is the address of this host's vm0"),
        ),
        (
            frr_route(BACKEND, "dst 192.0.2.3") + &frr_neighbour("2001:db8:100::250", BACKEND),
            format!("2001:db8:100::250 belongs to {BACKEND}, which is behind VTEP 192.0.2.3"),
        ),
        (
            format!("ip neigh replace 198.18.0.250 lladdr {BACKEND} dev br0"),
            format!("198.18.0.250 belongs to {BACKEND}"),
        ),
    ]
}

fn holder(host: &Host) -> Option<String> {
    host.view()
        .holder(BLUE, &source())
        .map(|holder| holder.to_string())
}

#[tokio::test]
async fn a_source_is_a_sticky_row_and_permanent_neighbours_until_withdrawn() {
    let mut host = joined_host().await;
    assert!(!host.view().is_advertised(BLUE, &source()));
    host.advertise(BLUE, &source()).await.unwrap();
    let shown = rows();
    assert!(
        shown.contains(&format!("{SOURCE} dev evp10100 sticky master br0 static")),
        "{shown}"
    );
    assert_eq!(
        shown.matches(&format!("lladdr {SOURCE} PERMANENT")).count(),
        2
    );
    assert!(host.view().is_advertised(BLUE, &source()));
    assert_eq!(holder(&host), None);

    host.run("ip neigh del 198.18.0.250 dev br0").await;
    assert!(!host.view().is_advertised(BLUE, &source()));
    host.advertise(BLUE, &source()).await.unwrap();
    assert_eq!(rows(), shown);
    host.kernel.withdraw(BLUE).await.unwrap();
    assert_eq!(rows(), "");
}

#[tokio::test]
async fn a_held_source_is_refused_and_nothing_is_written() {
    for (script, expected) in conflicts() {
        let mut host = joined_host().await;
        host.run(&script).await;
        assert_eq!(holder(&host), Some(expected.clone()));
        let before = rows();
        let result = host.advertise(BLUE, &source()).await;
        assert!(
            matches!(&result, Err(Error::Conflict(by)) if by.to_string() == expected),
            "{result:?}"
        );
        assert_eq!(rows(), before);
    }
}

#[tokio::test]
async fn a_later_conflict_is_noticed_and_its_rows_survive_our_withdrawal() {
    for (script, expected) in conflicts() {
        let mut host = joined_host().await;
        host.advertise(BLUE, &source()).await.unwrap();
        host.run(&script).await;
        assert_eq!(holder(&host), Some(expected.clone()));
        host.kernel.withdraw(BLUE).await.unwrap();
        host.catch_up().await;
        assert_eq!(holder(&host), Some(expected));
        let shown = rows();
        assert!(
            !shown.contains("evp10100") && !shown.contains(&format!("lladdr {SOURCE}")),
            "{shown}"
        );
    }
}

#[tokio::test]
async fn an_address_of_this_host_is_held() {
    let mut host = joined_host().await;
    host.run("ip addr add 198.18.0.250/24 dev br0").await;
    let expected = "198.18.0.250 is an address of this host's br0";
    assert_eq!(holder(&host).unwrap(), expected);
    assert_eq!(
        host.advertise(BLUE, &source())
            .await
            .unwrap_err()
            .to_string(),
        expected
    );
}

#[tokio::test]
async fn a_self_row_older_than_ours_is_no_conflict() {
    let mut host = joined_host().await;
    let moved_here = format!("bridge fdb replace {SOURCE} dev evp10100 master static sticky");
    host.run(&(frr_route(SOURCE, "dst 192.0.2.3") + &moved_here))
        .await;
    assert_eq!(holder(&host), None);
    assert_eq!(holder(&Host::open("test", &[BLUE]).await), None);
    host.advertise(BLUE, &source()).await.unwrap();
}

#[tokio::test]
async fn what_the_kernel_learnt_of_a_departed_station_is_no_conflict() {
    let mut host = joined_host().await;
    host.run(&format!(
        "ip neigh add 198.18.0.250 lladdr {BACKEND} dev br0 nud stale
         ip neigh add 2001:db8:100::250 dev br0 nud failed
         bridge fdb add {BACKEND} dev vm0 master static"
    ))
    .await;
    assert!(holder(&host).is_some());
    assert!(host.advertise(BLUE, &source()).await.is_err());
    host.run(&format!("bridge fdb del {BACKEND} dev vm0 master"))
        .await;
    assert_eq!(holder(&host), None);
    host.advertise(BLUE, &source()).await.unwrap();
    assert!(host.view().is_advertised(BLUE, &source()));
}

#[tokio::test]
async fn a_restart_adopts_the_same_source_and_replaces_an_older_one() {
    joined_host()
        .await
        .advertise(BLUE, &source())
        .await
        .unwrap();
    let mut host = Host::open("test", &[BLUE]).await;
    host.run("").await;
    host.advertise(BLUE, &source()).await.unwrap();
    assert_eq!(host.told, HashSet::new());

    let new_address = Source {
        ipv4: "198.18.0.251".parse().ok(),
        ..source()
    };
    let new_mac = Source {
        mac: mac("02:65:76:00:00:02"),
        ..new_address
    };
    for (newer, gone) in [(new_address, "198.18.0.250"), (new_mac, SOURCE)] {
        let mut host = Host::open("test", &[BLUE]).await;
        assert_eq!(host.view().holder(BLUE, &newer), None);
        host.advertise(BLUE, &newer).await.unwrap();
        assert!(host.view().is_advertised(BLUE, &newer));
        assert!(!rows().contains(gone));
    }
}

#[tokio::test]
async fn a_failed_advertisement_undoes_itself() {
    let mut host = joined_host().await;
    // Below this MTU a device has no IPv6, so the last of the three rows fails.
    host.run("ip link set br0 mtu 1200").await;
    let error = host
        .advertise(BLUE, &source())
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("cannot add neighbour 2001:db8:100::250 to br0"),
        "{error}"
    );
    assert_eq!(rows(), "");
}

#[tokio::test]
async fn neighbours_orphaned_by_deleted_devices_are_removed() {
    for (deletion, restart) in [
        ("evp10100", false),
        ("evp10100", true),
        ("vx0", false),
        ("vx0", true),
    ] {
        let mut host = joined_host().await;
        host.advertise(BLUE, &source()).await.unwrap();
        sh(&format!("ip link del {deletion}"));
        assert_ne!(rows(), "");
        if restart {
            host = Host::open("test", &[]).await;
        }
        host.kernel.withdraw(BLUE).await.unwrap();
        assert_eq!(rows(), "", "{deletion} {restart}");
    }
}

#[tokio::test]
async fn cleanup_removes_all_that_is_ours_and_no_more() {
    let mut host = joined_host().await;
    host.run(&frr_neighbour("198.18.0.251", BACKEND)).await;
    let before = rows();
    for (deletion, ports) in [("", &[BLUE][..]), ("ip link del evp10100", &[])] {
        host.advertise(BLUE, &source()).await.unwrap();
        sh(deletion);
        assert_eq!(
            Host::open("test", &[])
                .await
                .kernel
                .cleanup()
                .await
                .unwrap(),
            ports
        );
        assert_eq!(rows(), before);
        host.join(BLUE).await;
    }
}

#[tokio::test]
async fn a_source_can_be_withdrawn_after_its_bridge_is_gone() {
    let mut host = joined_host().await;
    host.advertise(BLUE, &source()).await.unwrap();
    host.run("ip link del br0").await;
    host.kernel.withdraw(BLUE).await.unwrap();
    assert_eq!(rows(), "");
}
