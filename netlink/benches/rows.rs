//! What it costs to take in FDB rows and neighbours with this crate's parser and with rtnetlink.
//! Both only decode the events. Of a dump, the follower also builds its view. Needs root.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/host/mod.rs"]
mod host;

use std::fs;
use std::time::{Duration, Instant};

use evpulse_engine::{Fabric, FabricChange, Mac};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use netlink_packet_route::AddressFamily;
use netlink_sys::AsyncSocket;
use rtnetlink::MulticastGroup;
use rustix::net::sockopt;

use self::host::{BLUE, Host, sh};

/// Each has a neighbour, a row in the bridge and a row in the VXLAN device.
const BACKENDS: u16 = 30_000;
const ROWS: usize = 3 * BACKENDS as usize;
const BRIDGE: &str = "
    ip link add br0 up type bridge
    ip link add vx0 master br0 up type vxlan id 10100 local 192.0.2.1 dstport 4789 nolearning";

fn mac(backend: u16) -> Mac {
    let [high, low] = backend.to_be_bytes();
    Mac([2, 1, 0, 0, high, low])
}

fn install_rows() {
    let (mut fdb, mut neighbours) = (String::new(), String::new());
    for backend in 0..BACKENDS {
        let (mac, [high, low]) = (mac(backend), backend.to_be_bytes());
        fdb += &format!("fdb add {mac} dev vx0 dst 192.0.2.2 self extern_learn dynamic\n");
        fdb += &format!("fdb add {mac} dev vx0 master extern_learn\n");
        let ip = format!("198.18.{high}.{low}");
        neighbours += &format!("neigh add {ip} lladdr {mac} dev br0 extern_learn nud noarp\n");
    }
    sh(&format!(
        "bridge -b - <<END\n{fdb}END\nip -b - <<END\n{neighbours}END\n"
    ));
}

fn peak_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|it| *it != "VmHWM:");
    words.nth(1).unwrap().parse().unwrap()
}

/// Prints the time for each row and the growth of peak memory, and returns what `work` keeps.
async fn measure<T>(name: &str, work: impl Future<Output = T>) -> T {
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let (before, start) = (peak_kib(), Instant::now());
    let kept = work.await;
    let per_row: Duration = start.elapsed() / ROWS as u32;
    let growth = (peak_kib() - before) as f64 / 1024.0;
    println!("{name:<20} {per_row:>8.2?} per row {growth:>6.1} MiB");
    kept
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    // It watches no VNI, so it keeps no row.
    let mut host = Host::new(BRIDGE, &[]).await;
    let (mut connection, handle, events) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Neigh]).unwrap();
    let socket = connection.socket_mut().socket_ref();
    sockopt::set_socket_recv_buffer_size_force(socket, 256 << 20).unwrap();
    // Both sockets queue the events, and neither is read until all are there.
    install_rows();

    measure("events, follower", host.fabric.sync()).await;
    host.take_changes().now_or_never();
    assert!(!host.told.contains(&FabricChange::Lost));
    let second = measure("dump, follower", Host::open("bench", &[BLUE])).await;
    assert!((0..BACKENDS).all(|it| second.view().locate(BLUE, mac(it)).is_some()));

    tokio::spawn(connection);
    measure("events, rtnetlink", events.take(ROWS).count()).await;
    let dump = |family| handle.neighbours().get().set_address_family(family);
    let rows = dump(AddressFamily::Bridge).execute();
    let rows = rows.chain(dump(AddressFamily::Inet).execute());
    let count = rows.try_fold(0, async |count, _| Ok(count + 1));
    assert!(measure("dump, rtnetlink", count).await.unwrap() >= ROWS);
}
