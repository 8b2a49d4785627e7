//! Whether FRR redistributes the host routes of a source, of `snat` and of announced frontends.
//!
//! This host's kernel does not show what FRR advertises, only whether answers come back.

use std::collections::BTreeMap;
use std::net::IpAddr;

use evpulse_engine::vip::VipStatus;
use evpulse_engine::{Family, Prefix, Routing, SourceState};
use evpulse_netlink::{AddressTables, View};
use evpulse_outputs::nftables::ConnectionCounts;

use super::report::{Check, Level, Report};
use super::tenant::{Answer, Backend, Place, Tenant};
use crate::cli::output::counted;
use crate::schema::VipSummary;

/// Fewer connections than this may just be waiting for their answer.
const MIN_UNANSWERED: usize = 3;

/// By `snat` address and backend.
pub type SnatConnections = BTreeMap<(IpAddr, IpAddr), ConnectionCounts>;

/// The kind of route that FRR takes a host route for.
#[derive(Clone, Copy, PartialEq)]
enum RouteKind {
    Kernel,
    Connected,
}

enum Evidence {
    Redistributed(String),
    ProbablyNot(String),
    /// There is none until the route is used.
    None,
    /// Only another host's kernel would show it.
    Elsewhere,
}

pub fn examine(
    tenant: &Tenant,
    backends: &[Backend],
    (routing, view): (&Routing, &View),
    tables: &AddressTables,
    connections: &SnatConnections,
    report: &mut Report,
) {
    for family in Family::BOTH {
        let backends = Vec::from_iter(backends.iter().filter(|it| Family::of(it.ip) == family));
        let mut kernel_routes_spread = false;
        let has_source = tenant.source.is_some_and(|it| it.ip(family).is_some());
        if tenant.has_only_l3vni() && (has_source || !backends.is_empty()) {
            let evidence = of_source(tenant, &backends);
            kernel_routes_spread = matches!(evidence, Evidence::Redistributed(_));
            let route = format!("the {family} source's host route");
            let lines = frr_lines(routing, family, RouteKind::Kernel);
            add(tenant, &route, evidence, lines, report);
        }
        let mut connected_routes_spread = false;
        let snat = tenant.snat.iter().find(|&&it| Family::of(it) == family);
        if let Some(&snat) = snat.filter(|_| tenant.is_balanced) {
            let mut own = view.addresses(tenant.vni).into_iter();
            let is_address = tables.is_own(snat)
                || own.any(|(ip, length)| Prefix::new(ip, length).contains(snat));
            let evidence = match of_snat(snat, &backends, connections) {
                Evidence::None if kernel_routes_spread && !is_address => {
                    Evidence::Redistributed("the source's is, by the same lines".into())
                }
                evidence => evidence,
            };
            connected_routes_spread = is_address && matches!(evidence, Evidence::Redistributed(_));
            let kind = match is_address {
                true => RouteKind::Connected,
                false => RouteKind::Kernel,
            };
            let route = format!("the host route of snat {snat}");
            add(
                tenant,
                &route,
                evidence,
                frr_lines(routing, family, kind),
                report,
            );
        }
        if tenant.announced.contains(&family) {
            let vips = tenant.vips.iter().copied();
            let vips = Vec::from_iter(vips.filter(|it| Family::of(it.address) == family));
            let route = format!("the host route of an announced {family} frontend");
            let evidence = of_vips(&vips, connected_routes_spread);
            let lines = frr_lines(routing, family, RouteKind::Connected);
            add(tenant, &route, evidence, lines, report);
        }
    }
}

/// The other hosts are taken to have the same lines as this one.
fn of_vips(vips: &[&VipSummary], connected_routes_spread: bool) -> Evidence {
    if let Some(vip) = vips.iter().find(|it| it.lacks_peers_routes()) {
        let (address, hosts) = (vip.address, vip.announcers.join(", "));
        Evidence::ProbablyNot(format!(
            "{address} is announced by {hosts}, and no route to it has come from there"
        ))
    } else if connected_routes_spread {
        Evidence::Redistributed("that of snat is, by the same lines".into())
    } else if (vips.iter()).any(|it| it.status != VipStatus::Conflict && !it.other_vteps.is_empty())
    {
        Evidence::Redistributed(
            "those of other hosts arrive, so this host's probably do too".into(),
        )
    } else {
        Evidence::Elsewhere
    }
}

fn of_source(tenant: &Tenant, backends: &[&Backend]) -> Evidence {
    let count = |place, answer| {
        let such = |it: &&&Backend| it.place == place && it.answer == answer;
        backends.iter().filter(such).count()
    };
    let is_advertised = (tenant.live).is_some_and(|it| it.source == SourceState::Advertised);
    let silent = count(Place::Routed, Answer::Silence);
    if count(Place::Routed, Answer::Given) > 0 {
        Evidence::Redistributed("backends on other hosts answer it".into())
    } else if silent == 0 || !is_advertised {
        Evidence::None
    } else {
        let contrast = match count(Place::Forwarded, Answer::Given) {
            0 => "though they could all be down",
            _ => "while backends on this host answer",
        };
        Evidence::ProbablyNot(format!(
            "every backend on another host is silent ({silent} of them), {contrast}"
        ))
    }
}

/// Only the backends on other hosts that answer their checks count.
fn of_snat(snat: IpAddr, backends: &[&Backend], connections: &SnatConnections) -> Evidence {
    let (mut answered, mut unanswered) = (0, 0);
    for backend in backends.iter().filter(|it| it.answer == Answer::Given) {
        if matches!(backend.place, Place::Routed | Place::Bridged(_))
            && let Some(counts) = connections.get(&(snat, backend.ip))
        {
            answered += counts.answered;
            unanswered += counts.unanswered;
        }
    }
    weigh(answered, unanswered)
}

/// An answered connection may be from before the route was lost, and an unanswered one from before
/// it was advertised, so the majority decides.
fn weigh(answered: usize, unanswered: usize) -> Evidence {
    if answered > 0 && answered >= unanswered {
        Evidence::Redistributed("backends on other hosts answer it".into())
    } else if unanswered >= MIN_UNANSWERED {
        Evidence::ProbablyNot(format!(
            "{unanswered} of {} from it to backends on other hosts have had no answer, although \
             those answer their checks",
            counted(answered + unanswered, "connection")
        ))
    } else {
        Evidence::None
    }
}

fn add(tenant: &Tenant, route: &str, evidence: Evidence, lines: Vec<String>, report: &mut Report) {
    let (level, message) = match evidence {
        Evidence::Redistributed(why) => {
            let message = format!("{route} is reached: {why}");
            return report.ok(Check::Frr, tenant.about(message));
        }
        Evidence::ProbablyNot(why) => (
            Level::Warning,
            format!("{route} is probably not redistributed: {why}"),
        ),
        Evidence::None => (
            Level::Skipped,
            format!("the kernel does not show whether {route} is redistributed until it is used"),
        ),
        Evidence::Elsewhere => (
            Level::Skipped,
            format!("only another host's routes show whether {route} is redistributed"),
        ),
    };
    let remedy = "see that FRR on this host has these lines; they also advertise the table's other \
                  routes of that kind, unless a route-map limits them";
    report.add_with_lines(Check::Frr, level, tenant.about(message), remedy, lines);
}

fn frr_lines(routing: &Routing, family: Family, kind: RouteKind) -> Vec<String> {
    let vrf = routing.vrf.as_ref().map(|it| format!(" vrf {}", it.name));
    let family = family.to_string().to_lowercase();
    let kind = match kind {
        RouteKind::Kernel => "kernel",
        RouteKind::Connected => "connected",
    };
    vec![
        format!("router bgp ASN{}", vrf.unwrap_or_default()),
        format!(" address-family {family} unicast"),
        format!("  redistribute {kind}"),
        " exit-address-family".to_owned(),
        " address-family l2vpn evpn".to_owned(),
        format!("  advertise {family} unicast"),
    ]
}

#[cfg(test)]
mod tests {
    use evpulse_engine::{Interface, L3vni, Mac, Vni};

    use super::*;

    #[test]
    fn the_majority_of_the_connections_says_whether_a_route_is_reached() {
        assert!(matches!(weigh(1, 8), Evidence::ProbablyNot(why) if why.starts_with("8 of 9 ")));
        assert!(matches!(weigh(0, 3), Evidence::ProbablyNot(_)));
        assert!(matches!(weigh(1, 0), Evidence::Redistributed(_)));
        assert!(matches!(weigh(8, 3), Evidence::Redistributed(_)));
        assert!(matches!(weigh(0, 0), Evidence::None));
        assert!(matches!(weigh(1, 2), Evidence::None));
    }

    #[test]
    fn the_lines_name_the_vrf_the_family_and_the_kind_of_route() {
        let interface = |name: &str| Interface {
            index: 1,
            name: name.to_owned(),
        };
        let routing = Routing {
            l3vni: L3vni {
                vni: Vni::new(5000).unwrap(),
                router_mac: Mac::ZERO,
                udp_port: 4789,
                local: None,
            },
            svi: interface("br5000"),
            vrf: Some(interface("red")),
            table: 1001,
            gateway: Mac::ZERO,
        };
        assert_eq!(
            frr_lines(&routing, Family::V6, RouteKind::Connected).join("\n"),
            "router bgp ASN vrf red\n address-family ipv6 unicast\n  redistribute connected\n \
             exit-address-family\n address-family l2vpn evpn\n  advertise ipv6 unicast"
        );
    }
}
