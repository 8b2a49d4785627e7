//! What a segment lacks for its clients to reach a VIP.

use std::net::IpAddr;

use evpulse_engine::Family;
use evpulse_engine::vip::VIP_MAC_PREFIX;
use evpulse_netlink::Segment;

use crate::sysctl;

/// Says which setting keeps the holder device from answering ARP, if one does.
pub fn silencing_setting(segment: &Segment) -> Option<String> {
    let settings = [
        ("all", "arp_ignore", &[2, 3, 8][..], 1),
        ("all", "arp_filter", &[1], 0),
        (&segment.pair.holder.name, "arp_filter", &[1], 0),
    ];
    settings.into_iter().find_map(|(device, name, bad, good)| {
        let name = sysctl::of_interface(Family::V4, device, name);
        let value = sysctl::read(&name).filter(|it| bad.contains(it))?;
        Some(format!(
            "this host does not answer ARP for it while {name} is {value}; set that to {good}"
        ))
    })
}

/// A sentence for each thing to put right.
pub fn missing(ip: IpAddr, segment: &Segment, silencing_setting: Option<&str>) -> Vec<String> {
    let (svi, family) = (&segment.svi.name, Family::of(ip));
    let mut missing = Vec::from_iter(silencing_setting.filter(|_| ip.is_ipv4()).map(String::from));
    if !(segment.subnets.iter()).any(|it| Family::of(it.address()) == family) {
        missing.push(format!(
            "{svi} has no {family} address, so this host cannot answer clients; give it one in their subnet"
        ));
    } else if !segment.subnets.iter().any(|it| it.contains(ip)) {
        missing.push(format!(
            "it is in no subnet of {svi}, so only clients with an on-link route ask for it; take an \
             address in their subnet, or give the tenant an `l3vni`"
        ));
    }
    if segment.svi_mac.0[..2] == VIP_MAC_PREFIX {
        missing.push(format!(
            "the MAC of {svi} starts as those of VIPs do, so nothing that comes to it is balanced; give it another"
        ));
    }
    missing
}
