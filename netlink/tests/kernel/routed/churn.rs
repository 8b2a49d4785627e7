//! Many changes: lost events, dumps that race with them, and what they must leave alone.

use std::ops::Range;
use std::thread;

use evpulse_engine::FabricChange;
use evpulse_netlink::{Follower, Update};

use super::{restarted, routed_host, via, via6};
use crate::host::{BLUE, Host, sh};

fn addresses(number: u16) -> [String; 2] {
    let [high, low] = number.to_be_bytes();
    [
        format!("198.19.{high}.{low}"),
        format!("2001:db8:200::{number:x}"),
    ]
}

/// A host route in each family for each number.
fn batch(verb: &str, numbers: impl Iterator<Item = u16>, router: u8) -> String {
    let lines = numbers.map(addresses).map(|[v4, v6]| {
        format!(
            "route {verb} {v4} {}\nroute {verb} {v6} {}\n",
            via(router),
            via6(router)
        )
    });
    format!("ip -b - <<END\n{}END\n", lines.collect::<String>())
}

#[track_caller]
fn assert_ways(host: &Host, numbers: Range<u16>, expected: &str) {
    for address in numbers.flat_map(addresses) {
        let way = host.way(&address);
        assert!(way.ends_with(expected), "{address}: {way}");
    }
}

#[tokio::test]
async fn a_resync_ends_at_the_kernels_routes() {
    let mut host = routed_host(&batch("add", 0..600, 2), &[BLUE]).await;
    host.fabric.set_receive_buffer(4096).unwrap();
    sh(&(batch("del", 0..200, 2) + &batch("replace", 400..800, 3)));
    host.fabric.set_receive_buffer(64 << 20).unwrap();
    host.until("the resync", |host| {
        host.told.contains(&FabricChange::Resynced)
    })
    .await;
    assert_ways(&host, 0..200, "no route");
    assert_ways(&host, 200..400, "to 192.0.2.2");
    assert_ways(&host, 400..800, "to 192.0.2.3");
}

#[tokio::test]
async fn changes_during_the_first_reading_of_devices_are_not_lost() {
    drop(routed_host("true", &[]).await);
    // The changes come when the follower has subscribed, and first waits.
    let change = async { sh(&batch("add", 0..2000, 2)) };
    let (follower, _) = tokio::join!(biased; Follower::open("test"), change);
    let mut follower = follower.unwrap();
    follower.request_sync();
    while let Update::Changed(changes) = follower.next().await {
        assert!(!changes.contains(&FabricChange::Lost));
    }
}

#[tokio::test]
async fn changes_during_a_dump_hide_no_other_route() {
    drop(routed_host(&batch("add", 0..12_000, 2), &[]).await);
    // The kernel dumps IPv6 routes in the order of their addresses, so each deletion among the
    // first shifts all the rest.
    let script = batch("del", 0..500, 2) + &batch("add", 0..500, 2);
    let churner = thread::spawn(move || sh(&script.repeat(20)));
    let mut hosts = vec![restarted(&[BLUE]).await];
    while !churner.is_finished() && hosts.len() < 3 {
        hosts.push(restarted(&[BLUE]).await);
    }
    churner.join().unwrap();
    for mut host in hosts {
        host.catch_up().await;
        assert!(!host.told.contains(&FabricChange::Lost));
        assert_ways(&host, 0..12_000, "to 192.0.2.2");
    }
}

#[tokio::test]
async fn a_tenants_routes_and_nexthops_are_no_change_to_the_underlay() {
    let mut host = routed_host(
        "ip neigh add 192.0.2.2 lladdr 02:00:00:00:02:01 dev eth0",
        &[BLUE],
    )
    .await;
    host.route("192.0.2.2", 1).await;
    host.run(&format!(
        "ip nexthop add id 2 {}; ip nexthop add id 3 {}; ip nexthop add id 9 group 2/3
         ip route add 198.19.0.0/24 nhid 9; ip nexthop replace id 3 {}
         ip nexthop del id 2; ip nexthop del id 9",
        via(2),
        via(3),
        via(4)
    ))
    .await;
    let is_of_route = |it: &FabricChange| matches!(it, FabricChange::Route(BLUE, _));
    assert!(
        !host.told.is_empty() && host.told.iter().all(is_of_route),
        "{:?}",
        host.told
    );

    host.run("ip nexthop replace id 3 via 192.0.2.254 dev eth0")
        .await;
    assert!(host.told.contains(&FabricChange::Underlay));
}
