//! How the host itself would forward to an address.

use evpulse_netlink::{HostDevices, HostRoutes, Reachability};
use tokio::task::spawn_blocking;

use crate::host::{Host, ip};

#[tokio::test]
async fn each_kind_of_route_has_its_own_answer() {
    let script = "
        ip link add svi up type veth peer name bare; ip link set bare up
        ip addr add 198.18.0.1/24 dev svi
        ip route add 198.18.1.0/24 dev bare; ip route add 2001:db8:100::/64 dev svi
        ip route add unreachable 198.18.2.0/24
        ip rule add fwmark 7 table 7; ip route add default dev svi table 7";
    let _host = Host::new(script, &[]).await;
    spawn_blocking(assert_answers).await.unwrap();
}

fn assert_answers() {
    let devices = HostDevices::read().unwrap();
    let mut routes = HostRoutes::open(&devices).unwrap();
    for (to, mark, expected) in [
        ("198.18.0.1", None, Reachability::Reachable),
        ("198.18.0.11", None, Reachability::Reachable),
        ("198.18.1.11", None, Reachability::NoSourceAddress),
        ("2001:db8:100::11", None, Reachability::NoSourceAddress),
        ("198.18.2.11", None, Reachability::NoRoute),
        ("198.18.3.11", None, Reachability::NoRoute),
        ("198.18.3.11", Some(7), Reachability::OnlyDefaultRoute),
    ] {
        assert_eq!(routes.reachability(ip(to), mark), expected, "{to} {mark:?}");
    }
}
