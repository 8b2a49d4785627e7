//! The kernel's netlink messages, one after another. The seeds were recorded on a little-endian
//! machine, in a namespace with VNI 10100 and, for those with routes, L3VNI 5000.

use std::net::IpAddr;

use evpulse_engine::{Fabric, FabricView};
use evpulse_engine::{Location, Mac, RouteMatch, Source, Vni};
use evpulse_netlink::View;

/// True if they give some backend a path to another host.
pub fn messages(input: &[u8]) -> bool {
    let vni = Vni::new(10100).unwrap();
    bridges_to_a_backend(input, vni) | routes_to_a_backend(input, vni)
}

fn routes_to_a_backend(input: &[u8], vni: Vni) -> bool {
    let view = View::replay(input, vni, Vni::new(5000).ok());
    let known = view.known_vteps(vni);
    let mut remote = false;
    for number in 1..=4 {
        let source = Source {
            mac: Mac([2, 0, 0, 0, 0, number]),
            ipv4: Some([198, 19, number, 1].into()),
            ipv6: Some([0x2001, 0xdb8, 0x200, number.into(), 0, 0, 0, 1].into()),
        };
        drop((view.holder(vni, &source), view.is_advertised(vni, &source)));
        for ip in source.ips() {
            if let RouteMatch::Routed(path) = view.route(vni, ip) {
                assert!(path.prefix_len().is_some() && view.devices(vni).is_ok());
                assert!(path.vteps().iter().all(|vtep| known.contains(vtep)));
                remote |= !path.vteps().is_empty();
            }
        }
    }
    remote
}

fn bridges_to_a_backend(input: &[u8], vni: Vni) -> bool {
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
