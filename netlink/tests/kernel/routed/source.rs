//! A source's host routes, and other holders in the routing table.

use evpulse_engine::{FabricChange, FabricView, Prefix, Source, Vni};
use evpulse_netlink::Error;

use super::{L3, restarted, routed_host, via, via6};
use crate::host::{BLUE, Host, ip, sh, source};

const OUR_ROUTES: &str = "198.18.0.250 dev br5 scope link metric 4194305000 \n\
    blackhole 198.18.0.250 metric 4194305002 \n\
    2001:db8:100::250 dev br5 metric 4194305000 pref medium\n";
const SNAT: &str = "198.18.0.241 dev br5 proto 229 metric 4194305001";

fn marked_routes() -> String {
    sh("ip route show proto 229; ip -6 route show proto 229")
}

fn marked_rows() -> String {
    sh("{ bridge fdb show; ip neigh show; } | grep 02:65:76 || true")
}

async fn joined_host(vni: Vni) -> Host {
    // A source that is a host route must lie outside the host's subnets.
    let script = ["", "ip addr flush dev br0"][usize::from(vni == L3)];
    let mut host = routed_host(script, &[vni]).await;
    host.join(vni).await;
    host
}

#[tokio::test]
async fn a_host_route_takes_no_address_from_a_subnet_of_this_host() {
    for (address, subnet, device) in [
        ("198.18.0.1/24", "198.18.0.0/24", "br0"),
        ("2001:db8:100::1/64", "2001:db8:100::/64", "br1"),
        ("198.18.0.1/16", "198.18.0.0/16", "eth0"),
    ] {
        let mut host = joined_host(L3).await;
        assert_eq!(holder(&host, L3), None);
        host.run(&format!("ip addr add {address} dev {device}"))
            .await;
        let holder = holder(&host, L3).unwrap_or_default();
        let expected = format!("is in {subnet} on this host's {device}");
        assert!(holder.contains(&expected), "{holder}");
    }
}

fn holder(host: &Host, vni: Vni) -> Option<String> {
    let holder = host.view().holder(vni, &source());
    holder.map(|holder| holder.to_string())
}

/// Ways in which somebody else can have the source's address in the VRF, and how each is named.
fn conflicts() -> [(String, &'static str); 5] {
    [
        (
            format!("ip route add 198.18.0.250 {} metric 20", via(2)),
            "198.18.0.250 has a host route to VTEP 192.0.2.2",
        ),
        (
            format!(
                "ip -6 nexthop add id 3 {}; ip route add 2001:db8:100::250 nhid 3",
                via6(3)
            ),
            "2001:db8:100::250 has a host route to VTEP 192.0.2.3",
        ),
        (
            "ip route add 198.18.0.250 dev br1 metric 5000".into(),
            "198.18.0.250 has a host route out of br1",
        ),
        (
            "ip route add 198.18.0.250 dev br5 proto 229 metric 1".into(),
            "198.18.0.250 has a host route out of br5",
        ),
        (
            "ip addr add 198.18.0.250/32 dev lo".into(),
            "198.18.0.250 is an address of this host's lo",
        ),
    ]
}

#[tokio::test]
async fn with_only_an_l3vni_a_source_is_host_routes_until_withdrawn() {
    let mut host = joined_host(L3).await;
    host.advertise(L3, &source()).await.unwrap();
    assert_eq!(marked_routes(), OUR_ROUTES);
    assert!(host.view().is_advertised(L3, &source()));
    assert_eq!(holder(&host, L3), None);
    assert_eq!(host.way_in(L3, "198.18.0.250"), "no route");

    for (kind, address) in [
        ("", "2001:db8:100::250"),
        ("", "198.18.0.250"),
        ("blackhole", "198.18.0.250"),
    ] {
        host.run(&format!("ip route del {kind} {address}")).await;
        assert!(host.was_told_of(L3, address) && !host.view().is_advertised(L3, &source()));
        assert_eq!(holder(&host, L3), None);
        host.advertise(L3, &source()).await.unwrap();
        assert_eq!(marked_routes(), OUR_ROUTES);
    }
    host.kernel.withdraw(L3).await.unwrap();
    assert_eq!(marked_routes() + &marked_rows(), "");
}

#[tokio::test]
async fn with_both_vnis_a_source_has_no_route_and_an_echo_of_it_is_no_holder() {
    let mut host = joined_host(BLUE).await;
    host.run(&format!(
        "ip route add 198.18.0.250 dev br0; ip route add 2001:db8:100::250 {}",
        via6(1)
    ))
    .await;
    assert_eq!(holder(&host, BLUE), None);
    host.advertise(BLUE, &source()).await.unwrap();
    assert!(host.view().is_advertised(BLUE, &source()));
    assert_eq!(marked_routes(), "");
}

#[tokio::test]
async fn an_address_held_in_the_vrf_is_refused_and_nothing_is_written() {
    for vni in [L3, BLUE] {
        for (script, expected) in conflicts() {
            let mut host = joined_host(vni).await;
            host.run(&script).await;
            assert_eq!(holder(&host, vni).as_deref(), Some(expected));
            let before = marked_routes();
            let result = host.advertise(vni, &source()).await;
            assert!(
                matches!(&result, Err(Error::Conflict(by)) if by.to_string() == expected),
                "{expected}: {result:?}"
            );
            assert_eq!(marked_routes() + &marked_rows(), before);
        }
    }
}

#[tokio::test]
async fn a_host_route_that_only_shares_a_nexthop_object_is_no_holder() {
    let mut host = joined_host(L3).await;
    host.run(&format!(
        "ip -6 nexthop add id 3 {}; ip route add ::/0 nhid 3; ip route add 2001:db8:200::11 nhid 3
         ip route get 2001:db8:200::11",
        via6(3)
    ))
    .await;
    host.advertise(L3, &source()).await.unwrap();
}

#[tokio::test]
async fn a_later_holder_is_noticed_and_outlasts_our_withdrawal() {
    for (script, expected) in conflicts() {
        let mut host = joined_host(L3).await;
        host.advertise(L3, &source()).await.unwrap();
        host.run(&script).await;
        assert_eq!(holder(&host, L3).as_deref(), Some(expected));
        host.kernel.withdraw(L3).await.unwrap();
        host.catch_up().await;
        assert_eq!(holder(&host, L3).as_deref(), Some(expected));
        assert!(!marked_routes().contains("419430500"));
    }
}

#[tokio::test]
async fn a_restart_adopts_the_routes_and_replaces_an_older_sources() {
    joined_host(L3)
        .await
        .advertise(L3, &source())
        .await
        .unwrap();
    let mut host = restarted(&[L3]).await;
    assert!(host.view().is_advertised(L3, &source()));
    host.run("").await;
    host.advertise(L3, &source()).await.unwrap();
    assert!(!host.was_told_of(L3, "198.18.0.250"), "{:?}", host.told);

    let newer = Source {
        ipv4: "198.18.0.251".parse().ok(),
        ..source()
    };
    restarted(&[L3]).await.advertise(L3, &newer).await.unwrap();
    assert_eq!(marked_routes(), OUR_ROUTES.replace(".250", ".251"));
}

#[tokio::test]
async fn after_a_restart_the_routes_are_removed_and_those_for_snat_stay() {
    for (deletion, cleans_up) in [
        ("", false),
        ("", true),
        ("ip link del evp5000", false),
        ("ip link del evp5000", true),
    ] {
        let mut host = joined_host(L3).await;
        sh(&format!("ip route add {SNAT}"));
        let before = marked_routes();
        host.advertise(L3, &source()).await.unwrap();
        sh(deletion);
        let kernel = Host::open("test", &[]).await.kernel;
        match cleans_up {
            true => drop(kernel.cleanup().await.unwrap()),
            false => kernel.withdraw(L3).await.unwrap(),
        }
        assert_eq!(marked_routes() + &marked_rows(), before);
    }
}

#[tokio::test]
async fn a_spare_route_that_outlasts_its_device_is_removed() {
    for restarts in [false, true] {
        let mut host = joined_host(L3).await;
        host.advertise(L3, &source()).await.unwrap();
        sh("ip link del br5");
        assert!(marked_routes().starts_with("blackhole"));
        if restarts {
            host = Host::open("test", &[]).await;
        }
        host.kernel.withdraw(L3).await.unwrap();
        assert_eq!(marked_routes(), "");
    }
}

#[tokio::test]
async fn another_daemon_leaves_the_routes_alone() {
    joined_host(L3)
        .await
        .advertise(L3, &source())
        .await
        .unwrap();
    let other = Host::open("other", &[]).await;
    other.kernel.withdraw(L3).await.unwrap();
    other.kernel.cleanup().await.unwrap();
    assert_eq!(marked_routes(), OUR_ROUTES);
}

#[tokio::test]
async fn the_routes_stay_while_the_port_is_put_back_in_its_bridge() {
    let mut host = joined_host(L3).await;
    host.advertise(L3, &source()).await.unwrap();
    host.run("ip link set evp5000 nomaster").await;
    assert_eq!((host.view().port(L3), holder(&host, L3)), (None, None));
    let port = host.index("evp5000");
    host.kernel.join(port, &host.devices(L3)).await.unwrap();
    host.run("").await;
    assert_eq!(marked_routes(), OUR_ROUTES);
    host.advertise(L3, &source()).await.unwrap();
    assert!(host.view().is_advertised(L3, &source()));
    let rewritten = FabricChange::Route(L3, Prefix::host(ip("198.18.0.250")));
    assert!(!host.told.contains(&rewritten));
}

#[tokio::test]
async fn a_route_that_cannot_be_added_undoes_the_advertisement() {
    let mut host = joined_host(L3).await;
    // A lookup does not show a route that refuses, and this one has our metric.
    sh("ip route add unreachable 2001:db8:100::250 metric 4194305000");
    let error = host.advertise(L3, &source()).await.unwrap_err().to_string();
    assert!(
        error.starts_with("cannot add the route to 2001:db8:100::250 in table 254"),
        "{error}"
    );
    assert_eq!(marked_routes() + &marked_rows(), "");
    let expected = "2001:db8:100::250 has a host route that is not evpulse's";
    assert_eq!(holder(&host, L3).as_deref(), Some(expected));
}
