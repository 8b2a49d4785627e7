//! Whether FRR advertises SVIs. Frames to one that it does not are flooded to every VTEP.
//!
//! What FRR advertises leaves no trace in this host's kernel, and another host's SVI has the same rows
//! as any station. So the findings rest on what the other hosts do, and say how sure they are.

use std::collections::BTreeSet;
use std::net::IpAddr;

use evpulse_engine::{Fabric, FabricView, Family, Location, Mac, VniDevices};
use evpulse_netlink::{AddressTables, Neighbour, View};
use evpulse_outputs::sysctl;

use super::report::{Check, Level, Report};
use super::tenant::{Backend, Place, Tenant};
use crate::cli::output::counted;

const LINES: [&str; 3] = [
    "router bgp ASN",
    " address-family l2vpn evpn",
    "  advertise-svi-ip",
];

pub fn examine(
    tenant: &Tenant,
    backends: &[Backend],
    (devices, view): (&VniDevices, &View),
    tables: &AddressTables,
    report: &mut Report,
) {
    let vteps = view.flood_list(tenant.vni).len();
    let Some(svi) = (devices.svi.as_ref()).filter(|_| vteps > 0 && !tenant.has_only_l3vni()) else {
        return;
    };
    let neighbours = tables.neighbours(svi.index);
    let (svi, vni) = (&svi.name, tenant.vni);
    let mut add = |level, message: String, hosts: &str| {
        let remedy = format!(
            "unless `vtysh -c 'show evpn vni {vni}'` has \"Advertise-svi-macip: Yes\", add these \
             lines to FRR on {hosts}; an anycast gateway needs l3vni and snat instead"
        );
        let lines = LINES.map(String::from).into();
        report.add_with_lines(Check::Frr, level, tenant.about(message), &remedy, lines);
    };

    // A station on this host gets its FDB row with its answer, and an anycast gateway's MAC is ours.
    let is_flooded = |it: &&Neighbour| it.is_reachable && view.locate(vni, it.mac).is_none();
    if let Some(Neighbour { ip, mac, .. }) = neighbours.iter().find(is_flooded) {
        let message = format!(
            "{ip} answers from {mac}, which has no FDB row, so frames to it are flooded to every \
             VTEP; it is probably another host's SVI that is not advertised"
        );
        return add(Level::Warning, message, "that host and this one");
    }

    // In a routed tenant, replies follow the host route of `snat`.
    let is_bridged = |it: &Backend| matches!(it.place, Place::Bridged(_));
    if tenant.l3vni.is_some()
        || !tenant.is_balanced
        || !backends.iter().any(is_bridged)
        || view.addresses(vni).is_empty()
    {
        return;
    }
    let flooding = format!("replies to {svi}'s MAC are flooded to every VTEP");
    if has_remote_svi(neighbours, backends, |mac| view.locate(vni, mac)) {
        let message = format!("other hosts seem to advertise their SVIs, so {svi} probably is too");
        report.ok(Check::Frr, tenant.about(message));
    } else if has_automatic_link_local_address(svi) {
        let vteps = counted(vteps, "other VTEP");
        let message = format!(
            "no SVI of the {vteps} has a row here, so {svi} is probably not advertised either, and \
             {flooding}"
        );
        add(Level::Warning, message, "every host");
    } else {
        let message =
            format!("the kernel does not show whether {svi} is advertised; if not, {flooding}");
        add(Level::Skipped, message, "this host");
    }
}

/// FRR advertises an SVI's link-local address with the rest. It knows that of an ordinary station
/// only if the station has used it towards an SVI.
fn has_remote_svi(
    neighbours: &[Neighbour],
    backends: &[Backend],
    locate: impl Fn(Mac) -> Option<Location>,
) -> bool {
    let backends = BTreeSet::from_iter(backends.iter().filter_map(|it| match it.place {
        Place::Local(mac) | Place::Bridged(mac) => Some(mac),
        Place::Routed | Place::Forwarded => None,
    }));
    neighbours.iter().any(|it| {
        it.is_installed
            && matches!(it.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
            && !backends.contains(&it.mac)
            && matches!(locate(it.mac), Some(Location::Remote(_)))
    })
}

/// If this host's SVI has one, the other hosts' are taken to have one too, even with no other address.
fn has_automatic_link_local_address(svi: &str) -> bool {
    const NO_AUTOMATIC_ADDRESS: u64 = 1;
    let setting = |name| sysctl::read(&sysctl::of_interface(Family::V6, svi, name));
    setting("disable_ipv6") == Some(0) && setting("addr_gen_mode") != Some(NO_AUTOMATIC_ADDRESS)
}
