//! Lost events, and dumps that race with changes.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::thread;

use evpulse_engine::{Fabric, FabricView};
use evpulse_engine::{FabricChange, Mac};
use evpulse_netlink::View;

use crate::host::{BACKEND, BLUE, Host, behind, mac, sh};
use crate::{BRIDGE, frr_route};

fn backend(number: u16) -> (Mac, IpAddr) {
    let [high, low] = number.to_be_bytes();
    (
        Mac([2, 1, 0, 0, high, low]),
        Ipv4Addr::new(198, 18, high, low).into(),
    )
}

fn batches(
    numbers: Range<u16>,
    fdb: impl Fn(Mac) -> String,
    neighbour: impl Fn(Mac, IpAddr) -> String,
) -> String {
    let backends = numbers.map(backend);
    let rows: String = backends.clone().map(|(mac, _)| fdb(mac)).collect();
    let neighbours: String = backends.map(|(mac, ip)| neighbour(mac, ip)).collect();
    format!("bridge -b - <<END\n{rows}END\nip -b - <<END\n{neighbours}END\n")
}

fn install(numbers: Range<u16>, vtep: &str) -> String {
    batches(
        numbers,
        |mac| frr_route(&mac.to_string(), &format!("dst {vtep}")).replace("bridge ", ""),
        |mac, ip| format!("neigh replace {ip} lladdr {mac} dev br0 extern_learn nud noarp\n"),
    )
}

fn withdraw(numbers: Range<u16>) -> String {
    batches(
        numbers,
        |mac| format!("fdb del {mac} dev vx0 master\nfdb del {mac} dev vx0 self\n"),
        |_, ip| format!("neigh del {ip} dev br0\n"),
    )
}

fn are_at(view: &View, numbers: Range<u16>, vtep: Option<&str>) -> bool {
    let location = vtep.and_then(|vtep| behind(&[vtep]));
    numbers.map(backend).all(|(mac, ip)| {
        view.locate(BLUE, mac) == location && view.neighbour(BLUE, ip) == vtep.map(|_| mac)
    })
}

/// Runs a script while nobody reads a socket that has room for only a few events.
async fn overflow(host: &mut Host, script: &str) {
    host.fabric.set_receive_buffer(4096).unwrap();
    host.told.clear();
    sh(script);
    host.fabric.set_receive_buffer(64 << 20).unwrap();
    host.until("the loss", |host| host.told.contains(&FabricChange::Lost))
        .await;
}

async fn until_resynced(host: &mut Host) {
    host.until("the resync", |host| {
        host.told.contains(&FabricChange::Resynced)
    })
    .await;
}

#[tokio::test]
async fn a_resync_ends_at_the_kernels_state_deletions_included() {
    let group = "ip nexthop add id 1 via 192.0.2.8 fdb; ip nexthop add id 2 via 192.0.2.9 fdb
        ip nexthop add id 9 group 1/2 fdb; bridge fdb append 00:00:00:00:00:00 dev vx0 dst 192.0.2.2\n";
    let setup = [
        BRIDGE,
        group,
        &frr_route(BACKEND, "nhid 9"),
        &install(0..900, "192.0.2.2"),
    ];
    let mut host = Host::new(&setup.concat(), &[BLUE]).await;
    assert!(are_at(host.view(), 0..900, Some("192.0.2.2")));

    let unseen = "ip nexthop del id 1; ip link set vx0 mtu 1400
        bridge fdb del 00:00:00:00:00:00 dev vx0 dst 192.0.2.2";
    let script = [&withdraw(0..300), &install(600..1200, "192.0.2.3"), unseen];
    overflow(&mut host, &script.concat()).await;
    until_resynced(&mut host).await;
    assert!(are_at(host.view(), 0..300, None));
    assert!(are_at(host.view(), 300..600, Some("192.0.2.2")));
    assert!(are_at(host.view(), 600..1200, Some("192.0.2.3")));
    assert_eq!(
        host.view().locate(BLUE, mac(BACKEND)),
        behind(&["192.0.2.9"])
    );
    assert!(host.view().flood_list(BLUE).is_empty());
    assert_eq!(host.devices(BLUE).mtu, 1400);
}

#[tokio::test]
async fn a_link_that_changes_while_the_backlog_drains_is_seen() {
    let mut host = Host::new(BRIDGE, &[BLUE]).await;
    host.fabric.set_receive_buffer(4 << 20).unwrap();
    host.told.clear();
    sh(&install(0..6000, "192.0.2.2"));
    // The kernel tells of a loss once, and then drops events in silence until the socket is empty.
    // These pauses give a survey that began at the loss the time to end before that.
    for _ in 0..4 {
        host.take_changes().await;
        thread::sleep(std::time::Duration::from_millis(100));
    }
    assert!(
        host.told.contains(&FabricChange::Lost) && !host.told.contains(&FabricChange::Resynced)
    );
    sh("ip link set vx0 mtu 1400");
    until_resynced(&mut host).await;
    assert_eq!(host.devices(BLUE).mtu, 1400);
}

#[tokio::test]
async fn a_second_resync_waits_a_second() {
    let mut host = Host::new(BRIDGE, &[BLUE]).await;
    let start = std::time::Instant::now();
    for script in [install(0..50, "192.0.2.2"), withdraw(0..50)] {
        overflow(&mut host, &script).await;
        until_resynced(&mut host).await;
    }
    assert!(start.elapsed().as_secs() >= 1);
    assert!(are_at(host.view(), 0..50, None));
}

#[tokio::test]
async fn deletions_during_a_resync_neither_return_nor_take_other_rows_along() {
    // The kernel dumps the newest rows first, so deleting those shifts all the rest.
    let (kept, deleted) = (0..3000, 3000..6000);
    let mut host = Host::new(
        &(BRIDGE.to_owned() + &install(0..6000, "192.0.2.2")),
        &[BLUE],
    )
    .await;
    overflow(&mut host, &install(6000..6050, "192.0.2.3")).await;
    host.told.clear();
    let script = withdraw(deleted.clone());
    let deleter = thread::spawn(move || sh(&script));
    until_resynced(&mut host).await;
    deleter.join().unwrap();
    host.catch_up().await;

    assert!(are_at(host.view(), deleted, None));
    for (mac, ip) in kept.map(backend) {
        assert!(!host.told.contains(&FabricChange::Mac(BLUE, mac)), "{mac}");
        assert!(
            !host.told.contains(&FabricChange::Neighbour(BLUE, ip)),
            "{ip}"
        );
    }
    host.until("the new rows", |host| {
        are_at(host.view(), 6000..6050, Some("192.0.2.3"))
    })
    .await;
}
