//! Whether this host routes the probes of a routed tenant.

use std::net::IpAddr;

use evpulse_engine::{Family, Prefix, SendMode, VniDevices};
use evpulse_netlink::View;
use evpulse_outputs::sysctl;

use super::report::{Check, Level, Report};
use super::tenant::{Answer, Backend, Place, Tenant};

const STRICT_RP_FILTER: u64 = 1;

pub fn examine(
    tenant: &Tenant,
    backends: &[Backend],
    (devices, view): (&VniDevices, &View),
    report: &mut Report,
) {
    let Some(svi) = devices.svi.as_ref().map(|it| it.name.as_str()) else {
        return;
    };
    // A backend that answers needs nothing more. One of this host's own addresses is such a one.
    let needs_routing = |it: &&Backend| match it.place {
        Place::Routed => tenant.send == SendMode::Port,
        Place::Forwarded => it.answer == Answer::Silence,
        Place::Local(_) | Place::Bridged(_) => false,
    };
    for family in Family::BOTH {
        let mut routed = backends.iter().filter(needs_routing);
        let Some(backend) = routed.find(|it| Family::of(it.ip) == family) else {
            continue;
        };
        if let Some(setting) = forwarding_to_turn_on(backend.ip, svi) {
            let message = tenant.about(format_args!(
                "{family} forwarding is off, so this host does not route probes to {}",
                backend.ip
            ));
            let remedy = format!("run `sysctl {setting}=1`, and keep that in /etc/sysctl.d");
            report.add(Check::Routing, Level::Broken, message, &remedy);
        }
        if family == Family::V4 {
            rp_filter(tenant, svi, view, report);
        }
    }
}

/// IPv4 is forwarded by the setting of the interface that it comes in by.
fn forwarding_to_turn_on(ip: IpAddr, svi: &str) -> Option<String> {
    let whole_host = sysctl::forwarding(Family::of(ip)).to_owned();
    let deciding = match ip {
        IpAddr::V4(_) => sysctl::of_interface(Family::V4, svi, "forwarding"),
        IpAddr::V6(_) => whole_host.clone(),
    };
    let is_off = |name: &String| sysctl::read(name) == Some(0);
    is_off(&deciding).then(|| [whole_host, deciding].into_iter().find(is_off))?
}

/// It matters only for a source that this host has no route to through the SVI. A source in a tenant
/// with only the L3VNI always has one.
fn rp_filter(tenant: &Tenant, svi: &str, view: &View, report: &mut Report) {
    let Some(source) = tenant.source.and_then(|it| it.ip(Family::V4)) else {
        return;
    };
    let mut own = view.addresses(tenant.vni).into_iter();
    if tenant.has_only_l3vni() || own.any(|(ip, length)| Prefix::new(ip, length).contains(source)) {
        return;
    }
    let settings = ["all", svi].map(|it| sysctl::of_interface(Family::V4, it, "rp_filter"));
    if settings.iter().filter_map(|it| sysctl::read(it)).max() == Some(STRICT_RP_FILTER) {
        let message = tenant.about(format_args!(
            "the source {source} is in no subnet of {svi}, so strict rp_filter drops its routed probes"
        ));
        let remedy = format!(
            "give the source an address in the subnet of {svi}, or run `sysctl {}=0`",
            settings.join("=0 ")
        );
        report.add(Check::Routing, Level::Broken, message, &remedy);
    }
}
