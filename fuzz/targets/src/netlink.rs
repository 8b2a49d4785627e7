//! The kernel's netlink messages, one after another. The seeds were recorded on a little-endian
//! machine, in a namespace with VNI 10100.

use std::net::IpAddr;

use evpulse_engine::{Fabric, FabricView};
use evpulse_engine::{Location, Mac, Vni};
use evpulse_netlink::View;

/// True if they give some backend a path to another host.
pub fn messages(input: &[u8]) -> bool {
    let vni = Vni::new(10100).unwrap();
    let view = View::replay(input, vni, None);
    drop((view.nics("eth0"), view.ports(), view.addresses(vni)));
    let known = view.known_vteps(vni);
    assert!(view.flood_list(vni).iter().all(|vtep| known.contains(vtep)));
    assert!(
        !known
            .iter()
            .any(|it| it.is_multicast() || it.is_unspecified())
    );

    let mut remote = false;
    for number in 1..=4 {
        let announced = view.neighbour(vni, IpAddr::from([198, 18, 0, number]));
        for mac in announced.into_iter().chain([Mac([2, 0, 0, 0, 0, number])]) {
            if let Some(Location::Remote(vteps)) = view.locate(vni, mac) {
                assert!(!vteps.is_empty() && vteps.iter().all(|vtep| known.contains(vtep)));
                remote = true;
            }
        }
    }
    remote
}
