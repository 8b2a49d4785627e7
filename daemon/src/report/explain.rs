//! Following one backend from the source to the outputs, to find where the chain breaks.

use std::net::SocketAddr;
use std::slice;

use evpulse_engine::health_table::BackendView;
use evpulse_engine::node::ProbeReading;
use evpulse_engine::{Backend, Check, Fabric, Prefix, Reason, SourceState, State, Tenant, Time};
use evpulse_netlink::port_name;

use super::outputs_link::outputs_link;
use super::probes_link::probes;
use super::reporter::Reporter;
use super::selection_link::selection_link;
use super::{detail, fleet, frontend, pools, route};
use crate::failure::Failure;
use crate::schema::{
    ChainLink, CheckNumber, Explanation, Explanations, ProbeLine, Selector, Verdict,
};

const MAX_EXPLAINED: usize = 64;

const UNCHECKED: &str = "the pool has no check, so nothing is sent";

pub(super) type Finding = (Verdict, String);

/// A backend that this host probes, or would.
#[derive(Clone)]
pub(super) struct Target<'a> {
    pub tenant: &'a Tenant,
    source: (SourceState, Option<String>),
    checks: &'a [Check],
    /// What each of `checks` says.
    check_views: &'a [BackendView],
    /// The backends of its pool, any of which may give its MAC.
    siblings: &'a [Backend],
    /// What is known of `siblings`.
    pub pool_views: &'a [BackendView],
    pub view: &'a BackendView,
    now: Time,
}

impl<'a> Target<'a> {
    fn of(reading: &'a ProbeReading, now: Time) -> Self {
        let ProbeReading {
            source,
            tenant,
            check,
            view,
        } = reading;
        Self {
            tenant,
            source: source.clone(),
            checks: slice::from_ref(check),
            check_views: slice::from_ref(view),
            siblings: &[],
            pool_views: &[],
            view,
            now,
        }
    }

    pub fn ago(&self, time: Time) -> String {
        format!("{:.1} s ago", self.now.since(time).as_secs_f64())
    }

    /// What fails beside a backend that is up has not broken its chain.
    pub fn fault(&self, detail: String) -> Finding {
        match self.view.reason.state() {
            State::Up => (Verdict::Ok, detail),
            _ => (Verdict::Broken, detail),
        }
    }
}

pub(super) fn link(name: &str, (verdict, detail): Finding) -> ChainLink {
    ChainLink {
        name: name.to_owned(),
        check: None,
        verdict,
        detail,
    }
}

pub(super) fn first_broken(chain: &[ChainLink]) -> Option<String> {
    let broken = chain.iter().find(|it| it.verdict == Verdict::Broken);
    broken.map(|link| link.name.clone())
}

pub(super) fn listed(items: impl Iterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    items.join(", ")
}

pub fn explain(daemon: &Reporter<'_>, selector: &Selector) -> Result<Explanations, Failure> {
    let (node, now) = (daemon.node, daemon.now);
    let (mut backends, mut frontends, mut omitted) = (Vec::new(), Vec::new(), 0);
    for running in daemon.pools((&selector.pool, &selector.tenant), None)? {
        let (pool, mut indexes) = (&running.pool, selector.backends_in(&running.pool));
        for address in selector.frontends_in(pool) {
            match frontends.len() < MAX_EXPLAINED {
                true => frontends.extend(frontend::explain(daemon, running, address)),
                false => omitted += 1,
            }
        }
        omitted += indexes
            .drain(indexes.len().min(MAX_EXPLAINED - backends.len())..)
            .count();
        let Some(whole) = indexes.first().and_then(|_| node.pool_view(running, now)) else {
            continue;
        };
        for index in indexes {
            let view = &whole.backends[index];
            let unsent = |detail: &str| vec![link("probes", (Verdict::Unused, detail.into()))];
            let mut chain = match &running.tenant {
                _ if running.is_delegated() => unsent("other hosts of the fleet check it"),
                Some(tenant) => checking(
                    daemon,
                    &Target {
                        tenant,
                        source: node.source_state(tenant),
                        checks: &pool.checks,
                        check_views: &node.check_views(running, index, now),
                        siblings: &pool.backends,
                        pool_views: &whole.backends,
                        view,
                        now,
                    },
                ),
                None => unsent(UNCHECKED),
            };
            let votes = node
                .fleet()
                .map(|it| fleet::explain(it, running, index, now));
            chain.extend(votes.map(|it| link("fleet", it)));
            let selection = selection_link(daemon, running, index, &whole);
            chain.push(link("selection", selection));
            chain.push(link(
                "outputs",
                outputs_link(daemon, pool, view.address.ip()),
            ));
            backends.push(Explanation {
                backend: view.address,
                pool: pool.name.to_string(),
                tenant: pool.tenant.to_string(),
                state: view.reason.state(),
                reason: view.reason,
                detail: detail::of_verdict(view, pool.checks.get(view.check)),
                failed_check: pools::failed_check(pool, view),
                selected: view.selected,
                broken: first_broken(&chain),
                chain,
            });
        }
    }
    match backends.is_empty() && frontends.is_empty() {
        true => Err(Failure::unlisted(selector)),
        false => Ok(Explanations {
            backends,
            frontends,
            omitted,
        }),
    }
}

/// The line for a result of `evpulse probe`.
pub fn probe_result(daemon: &Reporter<'_>, sequence: u64, reading: &ProbeReading) -> ProbeLine {
    let view = &reading.view;
    let rejected = rejection(daemon, &Target::of(reading, daemon.now), &reading.check);
    ProbeLine::Result {
        sequence,
        reason: view.reason,
        detail: detail::of_verdict(view, Some(&reading.check)),
        rtt_us: view.rtt_us,
        steps_us: view.steps.map(Into::into),
        certificate: view.certificate.map(pools::certificate),
        mac: view.mac,
        route: route::status(view, daemon.fabric),
        vteps: view.vteps.to_vec(),
        rejected: rejected.filter(|_| view.reason == Reason::Timeout && view.steps.is_none()),
    }
}

/// Why `evpulse probe` has had no result.
pub fn probe_failure(daemon: &Reporter<'_>, reading: &ProbeReading) -> String {
    let mut chain = checking(daemon, &Target::of(reading, daemon.now)).into_iter();
    let broken = chain.find(|link| link.verdict == Verdict::Broken);
    broken.map_or("no probe completes".into(), |it| {
        format!("{}: {}", it.name, it.detail)
    })
}

/// The links from the source to the result of the probes.
fn checking(daemon: &Reporter<'_>, it: &Target<'_>) -> Vec<ChainLink> {
    if it.view.reason == Reason::Disabled {
        let disabled = "the backend is disabled, so nothing is sent".to_owned();
        return vec![link("probes", (Verdict::Unused, disabled))];
    }
    let Some(check) = it.checks.get(it.view.check) else {
        let unchecked = UNCHECKED.to_owned();
        return vec![link("probes", (Verdict::Unused, unchecked))];
    };
    let [first, second] = match route::is_routed(it, daemon.fabric) {
        true => [
            ("route", route::route_link(it, daemon.fabric)),
            ("vtep", route::next_hops_link(it)),
        ],
        false => [
            ("mac", mac_link(daemon, it)),
            ("vtep", vtep_link(daemon, it)),
        ],
    };
    let findings = [
        ("source", source_link(daemon, it)),
        first,
        second,
        ("underlay", underlay_link(daemon, it)),
        ("replies", replies_link(daemon, it, check)),
    ];
    let l3vni = route::l3vni_link(it, daemon.fabric).map(|finding| ("l3vni", finding));
    let findings = l3vni.into_iter().chain(findings);
    let mut chain = Vec::from_iter(findings.map(|(name, it)| link(name, it)));
    if let Some(finding) = host_link(daemon, it) {
        chain.insert(chain.len() - 1, link("host", finding));
    }
    for (check, view) in it.checks.iter().zip(it.check_views) {
        let finding = probes(&Target { view, ..it.clone() }, check);
        chain.push(ChainLink {
            check: (it.checks.len() > 1).then(|| CheckNumber::of(view.check, check)),
            ..link("probes", finding)
        });
    }
    chain
}

/// This link is left out unless something on this host is losing probes, or is late with them.
fn host_link(daemon: &Reporter<'_>, it: &Target<'_>) -> Option<Finding> {
    let (faults, vni) = (&daemon.run.host_faults, Some(it.tenant.vni));
    let losses = faults.on_path(daemon.node, daemon.fabric, it.tenant, it.view);
    let is_cause = match it.view.reason {
        Reason::Stale | Reason::Pending | Reason::PathChanged => true,
        Reason::Timeout => !losses.is_empty(),
        _ => false,
    };
    let all = losses.into_iter().chain(faults.overload(daemon.node, vni));
    let detail = all.reduce(|text, next| format!("{text}. Also, {next}"))?;
    Some(match is_cause {
        true => (Verdict::Broken, detail),
        false => (Verdict::Ok, detail),
    })
}

fn source_link(daemon: &Reporter<'_>, it: &Target<'_>) -> Finding {
    let vni = it.tenant.vni;
    let detail = match (it.tenant.source, &it.source) {
        (None, _) => "the tenant's owner or sources leave it to other hosts".to_owned(),
        (Some(source), (SourceState::Advertised, _)) => {
            let (port, receive) = (port_name(vni), daemon.node.dataplane().uplinks().receive());
            let mac = source.mac;
            let form = match it.tenant.l3vni {
                None => format!("{mac} is advertised in VNI {vni}"),
                Some(_) if it.tenant.has_only_l3vni() => {
                    let routes = listed(source.ips().map(Prefix::host));
                    format!("it is a host route ({routes}) in L3VNI {vni}")
                }
                Some(_) => format!("{mac} is advertised as a Type-2 route in VNI {vni}"),
            };
            return (
                Verdict::Ok,
                format!("{form} at {port}; replies by {receive}"),
            );
        }
        (_, (state, Some(problem))) => format!("{state}: {problem}"),
        _ => "it is not advertised yet".to_owned(),
    };
    (Verdict::Broken, detail)
}

fn mac_link(daemon: &Reporter<'_>, it: &Target<'_>) -> Finding {
    let ip = it.view.address.ip();
    let protocol = if ip.is_ipv4() { "ARP" } else { "ND" };
    let Some(mac) = it.view.mac else {
        let yet = match it.view.reason {
            Reason::SourceNotReady => return (Verdict::Unused, "not known".into()),
            Reason::NoRoute => "; is the backend running, and in this VNI?",
            _ => " yet",
        };
        let mut detail = format!("no Type-2 route has {ip}, and nothing answers {protocol}{yet}");
        if it.view.reason == Reason::NoRoute {
            detail.extend(route::l3vni_hint(it, daemon.fabric).map(|hint| format!(" {hint}")));
        }
        return (Verdict::Broken, detail);
    };
    let configured = |other: &Backend| other.mac == Some(mac);
    let origin = match daemon.fabric.neighbour(it.tenant.vni, ip) {
        Some(_) => "from a Type-2 route".to_owned(),
        None if it.siblings.iter().any(configured) => "from the config".to_owned(),
        None => format!("from {protocol} or an earlier route"),
    };
    (Verdict::Ok, format!("{mac}, {origin}"))
}

fn vtep_link(daemon: &Reporter<'_>, it: &Target<'_>) -> Finding {
    let view = it.view;
    let Some(mac) = view.mac else {
        return (Verdict::Unused, "there is no MAC to look up".into());
    };
    let detail = match daemon.fabric.locate(it.tenant.vni, mac) {
        None => {
            return it.fault(format!(
                "the forwarding database has no entry for {mac}: its route was withdrawn, or \
                     has not come"
            ));
        }
        Some(_) if view.vteps.is_empty() => "on this host".to_owned(),
        Some(_) if view.paths.is_empty() => format!("behind {}", listed(view.vteps.iter())),
        Some(_) => {
            let paths = view.paths.iter();
            let paths = paths.map(|(vtep, reason)| format!("{vtep} ({reason})"));
            format!("behind {}", listed(paths))
        }
    };
    (Verdict::Ok, detail)
}

fn underlay_link(daemon: &Reporter<'_>, it: &Target<'_>) -> Finding {
    if it.view.vteps.is_empty() {
        return (Verdict::Unused, "there is no VTEP to reach".into());
    }
    let ways = it.view.vteps.iter().map(|&vtep| {
        let nics = daemon.node.dataplane().uplinks().nics_towards(vtep);
        (
            vtep,
            nics.map(|nics| listed(nics.iter().map(|it| &it.name))),
        )
    });
    let ways: Vec<_> = ways.collect();
    let detail = listed(ways.iter().map(|(vtep, nics)| match nics {
        Some(nics) if nics.is_empty() => format!("{vtep} has a route"),
        Some(nics) => format!("{vtep} is reached by {nics}"),
        None => format!("this host has no route to {vtep}"),
    }));
    match ways.iter().any(|(_, nics)| nics.is_some()) {
        true => (Verdict::Ok, detail),
        false => it.fault(detail),
    }
}

/// A rejection that is recent enough to bear on the backend's result.
fn rejection(daemon: &Reporter<'_>, it: &Target<'_>, check: &Check) -> Option<String> {
    let (at, cause) =
        daemon
            .run
            .rejections
            .last(daemon.filter, it.tenant.vni, probed(it, check))?;
    (it.now.since(at) <= check.max_age)
        .then(|| format!("a reply was rejected {} for {cause}", it.ago(at)))
}

fn replies_link(daemon: &Reporter<'_>, it: &Target<'_>, check: &Check) -> Finding {
    let has_answered = it.view.reason == Reason::Refused || it.view.failure_of_verdict().is_some();
    match rejection(daemon, it, check) {
        Some(detail) if has_answered => (Verdict::Ok, detail),
        Some(detail) => it.fault(detail),
        None => (Verdict::Ok, "none is known to have been rejected".into()),
    }
}

pub(super) fn probed(it: &Target<'_>, check: &Check) -> SocketAddr {
    let address = it.view.address;
    SocketAddr::new(address.ip(), check.port.unwrap_or(address.port()))
}
