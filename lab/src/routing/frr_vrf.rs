//! The lines of FRR's configuration for a routed lab.

use super::{AS_NUMBER, VrfSpec};
use crate::plan::{self, Family};
use crate::routed::Prefix;

/// Route maps that let only host routes be redistributed, and no VTEP's.
pub(super) fn route_maps() -> String {
    let map = |family, ip, all, length| {
        let loopbacks = plan::loopbacks(family);
        format!(
            "{ip} prefix-list hosts seq 1 deny {loopbacks} le {length}\n\
             {ip} prefix-list hosts seq 2 permit {all} ge {length}\n\
             route-map {ip}-hosts permit 1\n match {ip} address prefix-list hosts\nexit\n"
        )
    };
    map(Family::V4, "ip", "0.0.0.0/0", 32) + &map(Family::V6, "ipv6", "::/0", 128)
}

/// Makes a VNI the L3VNI of a VRF. These lines are zebra's.
pub(super) fn l3vni(vrf: &VrfSpec) -> String {
    match &vrf.device {
        Some(device) => format!("vrf {device}\nvni {}\nexit-vrf", vrf.l3vni),
        None => format!("vni {}", vrf.l3vni),
    }
}

/// Turns the VRF's unicast routes into Type-5 routes.
pub(super) fn instance(vrf: &VrfSpec, router_id: std::net::IpAddr) -> String {
    format!(
        "{}\nbgp router-id {router_id}\nno bgp network import-check\n\
         address-family l2vpn evpn\nadvertise ipv4 unicast\nadvertise ipv6 unicast",
        router(vrf)
    )
}

pub(super) fn redistribute(vrf: &VrfSpec, on: bool) -> String {
    let no = if on { "" } else { "no " };
    let family = |(name, ip)| {
        format!(
            "\naddress-family {name} unicast\n\
             {no}redistribute kernel route-map {ip}-hosts\n\
             {no}redistribute connected route-map {ip}-hosts\nexit-address-family"
        )
    };
    router(vrf) + &[("ipv4", "ip"), ("ipv6", "ipv6")].map(family).concat()
}

pub(super) fn network(vrf: &VrfSpec, prefix: Prefix, on: bool) -> String {
    let no = if on { "" } else { "no " };
    let version = if prefix.network.is_ipv4() { 4 } else { 6 };
    format!(
        "{}\naddress-family ipv{version} unicast\n{no}network {prefix}",
        router(vrf)
    )
}

fn router(vrf: &VrfSpec) -> String {
    match &vrf.device {
        Some(device) => format!("router bgp {AS_NUMBER} vrf {device}"),
        None => format!("router bgp {AS_NUMBER}"),
    }
}
