//! What is said of routed tenants: a backend's route, and the links of `explain` that follow it.

use std::net::IpAddr;

use evpulse_engine::health_table::BackendView;
use evpulse_engine::{
    Fabric, FabricView, Family, Path, Prefix, Reason, RouteMatch, Routing, SendMode, Tenant,
};
use evpulse_netlink::View;
use evpulse_outputs::sysctl;

use super::explain::{Finding, Target, listed};
use super::remedy;
use crate::schema::{NextHopStatus, RouteStatus, Verdict};

pub(super) fn status(view: &BackendView, fabric: &View) -> Option<RouteStatus> {
    let path = view.path.as_ref()?;
    let prefix = Prefix::new(view.address.ip(), path.prefix_len()?);
    let next_hops = path.next_hops()?;
    let next_hops = next_hops.iter().map(|hop| NextHopStatus {
        vtep: hop.vtep,
        router_mac: hop.router_mac,
        vni: hop.vni,
    });
    Some(RouteStatus {
        prefix: prefix.to_string(),
        next_hops: next_hops.collect(),
        interface: match *path {
            Path::Forwarded { interface, .. } => Some(interface_name(fabric, interface)),
            Path::Local { .. } | Path::Bridged { .. } | Path::Routed { .. } => None,
        },
    })
}

fn interface_name(fabric: &View, index: u32) -> String {
    (fabric.nic(index)).map_or_else(|| format!("#{index}"), |it| it.name)
}

pub(super) fn routing<'a>(tenant: &Tenant, fabric: &'a View) -> Option<&'a Routing> {
    tenant.l3vni?;
    fabric.devices(tenant.vni).ok()?.routing.as_ref()
}

/// For a message: `VRF red (table 1001)`, or `the main table`.
pub fn table_name(routing: &Routing) -> String {
    match &routing.vrf {
        Some(vrf) => format!("VRF {} (table {})", vrf.name, routing.table),
        None => "the main table".to_owned(),
    }
}

/// For a message: the L3VNI's device, table and router MAC.
pub fn describe(routing: &Routing) -> String {
    format!(
        "L3VNI {} is on {} in {}, with router MAC {}",
        routing.l3vni.vni,
        routing.svi.name,
        table_name(routing),
        routing.l3vni.router_mac
    )
}

/// Whether the backend is to be found by a route, even if it has none now.
pub(super) fn is_routed(it: &Target<'_>, fabric: &View) -> bool {
    match &it.view.path {
        Some(path) => path.prefix_len().is_some(),
        None if it.tenant.l3vni.is_none() || it.view.mac.is_some() => false,
        None => {
            it.tenant.has_only_l3vni()
                || fabric.route(it.tenant.vni, it.view.address.ip()) != RouteMatch::OwnVni
        }
    }
}

/// `None` for a tenant that has no L3VNI.
pub(super) fn l3vni_link(it: &Target<'_>, fabric: &View) -> Option<Finding> {
    it.tenant.l3vni?;
    if it.tenant.source.is_none() {
        return Some((Verdict::Unused, "it is not looked at on this host".into()));
    }
    Some(match fabric.devices(it.tenant.vni) {
        Ok(devices) => (Verdict::Ok, describe(devices.routing.as_ref()?)),
        Err(error) => {
            let remedy = remedy::for_devices(&error, it.tenant.l3vni);
            (Verdict::Broken, format!("{error}; {remedy}"))
        }
    })
}

pub(super) fn route_link(it: &Target<'_>, fabric: &View) -> Finding {
    let Some(routing) = routing(it.tenant, fabric) else {
        return (Verdict::Unused, "there is no table to look in".into());
    };
    let (ip, table) = (it.view.address.ip(), table_name(routing));
    if let Some(route) = status(it.view, fabric) {
        let prefix = route.prefix;
        let way = match (route.interface, it.tenant.send) {
            (Some(interface), _) => format!("this host forwards probes to {interface}"),
            (None, SendMode::Port) => {
                format!("this host routes probes as gateway {}", routing.gateway)
            }
            (None, SendMode::Direct) => "probes go straight to each next hop".to_owned(),
        };
        return (Verdict::Ok, format!("{prefix} in {table}; {way}"));
    }
    if it.view.reason == Reason::SourceNotReady {
        return (Verdict::Unused, "not known".into());
    }
    let flag = if ip.is_ipv6() { " -6" } else { "" };
    let vrf = routing.vrf.as_ref().map(|it| format!(" vrf {}", it.name));
    let underlay = match vrf {
        None => {
            ". In the main table, a route out of anything but a VNI's bridge counts as underlay"
        }
        Some(_) => "",
    };
    let vrf = vrf.unwrap_or_default();
    let detail = format!(
        "{table} has no route to {ip} with a resolved EVPN next hop; compare \
         `ip{flag} route show{vrf} match {ip}` with `vtysh -c 'show bgp l2vpn evpn route'`, and \
         see that the backend's host advertises it{underlay}"
    );
    (Verdict::Broken, detail)
}

pub(super) fn next_hops_link(it: &Target<'_>) -> Finding {
    let hops = match &it.view.path {
        Some(Path::Routed { next_hops, .. }) => next_hops,
        Some(_) => return (Verdict::Unused, "the route ends on this host".into()),
        None => return (Verdict::Unused, "there is no route to follow".into()),
    };
    let hops = hops.iter().map(|hop| {
        let result = it.view.paths.iter().find(|path| path.0 == hop.vtep);
        let result = result.map_or(String::new(), |path| format!("{}, ", path.1));
        format!(
            "{} ({result}router MAC {}, VNI {})",
            hop.vtep, hop.router_mac, hop.vni
        )
    });
    (Verdict::Ok, format!("behind {}", listed(hops)))
}

/// For a backend that is not found in a tenant with no `l3vni`.
pub(super) fn l3vni_hint(it: &Target<'_>, fabric: &View) -> Option<String> {
    if it.tenant.l3vni.is_some() {
        return None;
    }
    let ip = it.view.address.ip();
    let own = fabric.addresses(it.tenant.vni).into_iter();
    let own = own.filter(|own| Family::of(own.0) == Family::of(ip));
    let subnets = Vec::from_iter(own.map(|(own, length)| Prefix::new(own, length)));
    match subnets.as_slice() {
        [] => Some("If it is in another subnet, set the tenant's l3vni".to_owned()),
        _ if subnets.iter().any(|subnet| subnet.contains(ip)) => None,
        _ => Some(format!(
            "It is outside {}, so set the tenant's l3vni to reach it by a route",
            listed(subnets.iter())
        )),
    }
}

/// Whether a backend on another host has answered by way of a route, in the family of `ip`.
pub(super) fn has_answered(view: &BackendView, ip: IpAddr) -> bool {
    matches!(view.path, Some(Path::Routed { .. }))
        && Family::of(view.address.ip()) == Family::of(ip)
        && view.rtt_us.is_some()
}

/// The likely causes when a routed backend is silent, and no other of its pool answers.
pub(super) fn silence_causes(it: &Target<'_>) -> Option<String> {
    let ip = it.view.address.ip();
    let is_remote = match it.view.path.as_ref()? {
        Path::Local { .. } | Path::Bridged { .. } => return None,
        Path::Routed { .. } if it.pool_views.iter().any(|it| has_answered(it, ip)) => return None,
        Path::Routed { .. } => true,
        Path::Forwarded { .. } => false,
    };
    let forwarding = (!is_remote || it.tenant.send == SendMode::Port).then(|| {
        format!(
            "forwarding is off here (`sysctl {}`)",
            sysctl::forwarding(Family::of(ip))
        )
    });
    let way_back = is_remote.then(|| match it.tenant.has_only_l3vni() {
        true => "the source's host route is not redistributed (`redistribute kernel`)".to_owned(),
        false => "the backend's host has no route to the source".to_owned(),
    });
    let causes = Vec::from_iter(forwarding.into_iter().chain(way_back)).join(", or that ");
    Some(format!(
        "unless other routed backends answer, it is likely that {causes}, which `evpulse doctor` \
         looks into; otherwise look at the backend's firewall"
    ))
}
