//! Following one backend from the source to the outputs, to find where the chain breaks.

use std::net::SocketAddr;
use std::time::Duration;

use evpulse_engine::health_table::BackendView;
use evpulse_engine::node::ProbeReading;
use evpulse_engine::{
    Backend, Check, CheckKind, Detail, Fabric, IcmpCause, Reason, SourceState, State, Tenant, Time,
};
use evpulse_netlink::port_name;

use super::reporter::Reporter;
use super::{detail, fleet};
use crate::failure::Failure;
use crate::schema::{ChainLink, Explanation, Explanations, ProbeLine, Selector, Serving, Verdict};

const MAX_EXPLAINED: usize = 64;
/// An output that is further behind than this is not following the selection.
const MAX_OUTPUT_LAG: Duration = Duration::from_secs(5);

const UNCHECKED: &str = "the pool has no check, so nothing is sent";

type Finding = (Verdict, String);

/// A backend that this host probes, or would.
struct Target<'a> {
    tenant: &'a Tenant,
    source: (SourceState, Option<String>),
    check: Option<&'a Check>,
    /// The backends of its pool, any of which may give its MAC.
    siblings: &'a [Backend],
    view: &'a BackendView,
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
            check: Some(check),
            siblings: &[],
            view,
            now,
        }
    }

    fn ago(&self, time: Time) -> String {
        format!("{:.1} s ago", self.now.since(time).as_secs_f64())
    }

    /// What fails beside a backend that is up has not broken its chain.
    fn fault(&self, detail: String) -> Finding {
        match self.view.reason.state() {
            State::Up => (Verdict::Ok, detail),
            _ => (Verdict::Broken, detail),
        }
    }
}

fn link(name: &str, (verdict, detail): Finding) -> ChainLink {
    ChainLink {
        name: name.to_owned(),
        verdict,
        detail,
    }
}

fn listed(items: impl Iterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    items.join(", ")
}

pub fn explain(daemon: &Reporter<'_>, selector: &Selector) -> Result<Explanations, Failure> {
    let (node, now) = (daemon.node, daemon.now);
    let (mut backends, mut omitted) = (Vec::new(), 0);
    for running in daemon.pools((&selector.pool, &selector.tenant), None)? {
        let (pool, mut indexes) = (&running.pool, selector.backends_in(&running.pool));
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
                Some(tenant) => {
                    let (check, siblings) = (pool.checks.first(), &*pool.backends);
                    checking(
                        daemon,
                        &Target {
                            tenant,
                            source: node.source_state(tenant),
                            check,
                            siblings,
                            view,
                            now,
                        },
                    )
                }
                None => unsent(UNCHECKED),
            };
            let votes = node
                .fleet()
                .map(|it| fleet::explain(it, running, index, now));
            chain.extend(votes.map(|it| link("fleet", it)));
            chain.push(link("selection", selection(view, whole.serving.into())));
            chain.push(link("outputs", outputs_link(daemon)));
            let broken = chain.iter().find(|it| it.verdict == Verdict::Broken);
            backends.push(Explanation {
                backend: view.address,
                pool: pool.name.to_string(),
                tenant: pool.tenant.to_string(),
                state: view.reason.state(),
                reason: view.reason,
                detail: view.detail_of_verdict().map(detail::words),
                selected: view.selected,
                broken: broken.map(|link| link.name.clone()),
                chain,
            });
        }
    }
    match backends.is_empty() {
        true => Err(Failure::unlisted(selector)),
        false => Ok(Explanations { backends, omitted }),
    }
}

/// The line for a result of `evpulse probe`.
pub fn probe_result(daemon: &Reporter<'_>, sequence: u64, reading: &ProbeReading) -> ProbeLine {
    let view = &reading.view;
    let rejected = rejection(daemon, &Target::of(reading, daemon.now), &reading.check);
    ProbeLine::Result {
        sequence,
        reason: view.reason,
        detail: view.detail_of_verdict().map(detail::words),
        rtt_us: view.rtt_us,
        mac: view.mac,
        vteps: view.vteps.to_vec(),
        rejected: rejected.filter(|_| view.reason == Reason::Timeout),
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
    let Some(check) = it.check else {
        let unchecked = UNCHECKED.to_owned();
        return vec![link("probes", (Verdict::Unused, unchecked))];
    };
    let findings = [
        ("source", source_link(daemon, it)),
        ("mac", mac_link(daemon, it)),
        ("vtep", vtep_link(daemon, it)),
        ("underlay", underlay_link(daemon, it)),
        ("replies", replies_link(daemon, it, check)),
        ("probes", probes(it, check)),
    ];
    let mut chain = Vec::from(findings.map(|(name, it)| link(name, it)));
    if let Some(finding) = host_link(daemon, it) {
        chain.insert(chain.len() - 2, link("host", finding));
    }
    chain
}

/// This link is left out unless something on this host is losing probes, or is late with them.
fn host_link(daemon: &Reporter<'_>, it: &Target<'_>) -> Option<Finding> {
    let (faults, vni) = (&daemon.run.host_faults, Some(it.tenant.vni));
    let losses = faults.on_path(daemon.node, it.tenant, !it.view.vteps.is_empty());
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
            let place = format!("VNI {vni} at {port}; replies by {receive}");
            return (
                Verdict::Ok,
                format!("{} is advertised in {place}", source.mac),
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
        let detail = format!("no Type-2 route has {ip}, and nothing answers {protocol}{yet}");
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
    match rejection(daemon, it, check) {
        Some(detail) if it.view.reason == Reason::Refused => (Verdict::Ok, detail),
        Some(detail) => it.fault(detail),
        None => (Verdict::Ok, "none is known to have been rejected".into()),
    }
}

fn outputs_link(daemon: &Reporter<'_>) -> Finding {
    let mut verdict = Verdict::Unused;
    let outputs = daemon.outputs.conditions().map(|(name, condition)| {
        let behind = (condition.lag > MAX_OUTPUT_LAG)
            .then(|| format!("{:.1} s behind", condition.lag.as_secs_f64()));
        let problem = condition.error.or(behind);
        if verdict != Verdict::Broken {
            verdict = problem.as_ref().map_or(Verdict::Ok, |_| Verdict::Broken);
        }
        match (problem, condition.warnings.first()) {
            (Some(problem), _) => format!("{name}: {problem}"),
            (None, Some(warning)) => format!("{name} has the selection, but {warning}"),
            (None, None) => format!("{name} has the selection"),
        }
    });
    match listed(outputs) {
        detail if detail.is_empty() => (verdict, "none is configured".into()),
        detail => (verdict, detail),
    }
}

fn probed(it: &Target<'_>, check: &Check) -> SocketAddr {
    let address = it.view.address;
    SocketAddr::new(address.ip(), check.port.unwrap_or(address.port()))
}

fn probes(it: &Target<'_>, check: &Check) -> Finding {
    let view = it.view;
    let Some(at) = view.checked_at else {
        return match view.reason {
            Reason::NoRoute | Reason::SourceNotReady => (Verdict::Unused, "none is sent".into()),
            _ => (Verdict::Broken, "none has completed yet".into()),
        };
    };
    let (port, failures) = (probed(it, check).port(), view.failures);
    let timeout = check.timeout;
    // A closed UDP port is the one cause of an ICMP error that is not a firewall's or a router's.
    let is_closed_port = matches!(check.kind, CheckKind::Udp { .. })
        && view.detail == Some(Detail::Icmp(IcmpCause::PortUnreachable));
    let error = view.detail.filter(|_| failures > 0 && !is_closed_port);
    let last = match (&check.kind, failures, view.rtt_us) {
        _ if let Some(error) = error => format!("it was refused with {}", detail::words(error)),
        _ if is_closed_port && failures > 0 => {
            format!("UDP port {port} was unreachable, so nothing listens there")
        }
        (CheckKind::Tcp | CheckKind::Data(_), 0, Some(rtt)) => {
            format!("port {port} answered in {rtt} us")
        }
        (CheckKind::Tcp | CheckKind::Data(_), 0, None) => format!("port {port} passed"),
        (CheckKind::Tcp | CheckKind::Data(_), _, Some(_)) => {
            format!("port {port} refused, so nothing listens there")
        }
        (CheckKind::Tcp | CheckKind::Data(_), _, None) => {
            format!("port {port} did not answer in {timeout:?}")
        }
        (CheckKind::Udp { .. }, 0, Some(rtt)) => {
            format!("UDP port {port} did not refuse, and its host answered an echo in {rtt} us")
        }
        (CheckKind::Udp { .. }, 0, None) => format!("UDP port {port} did not refuse"),
        (CheckKind::Udp { .. }, _, Some(_)) => format!("UDP port {port} was refused"),
        (CheckKind::Icmp, _, Some(rtt)) => format!("it answered an echo in {rtt} us"),
        (CheckKind::Udp { .. } | CheckKind::Icmp, _, None) => {
            format!("it answered no echo in {timeout:?}")
        }
    };
    let streak = match (view.reason, failures) {
        (Reason::Stale, _) => "; that has expired, by a fault of this host".to_owned(),
        (Reason::Ok, 0) => String::new(),
        (_, 0) => format!("; it takes {} successes in a row", check.rise),
        (_, u8::MAX) => format!("; {failures} or more failures in a row"),
        (Reason::Refused | Reason::Timeout, _) => format!("; {failures} failed in a row"),
        _ => format!("; {failures} failed in a row, of {} to go down", check.fall),
    };
    let remedy = match view.reason {
        Reason::Timeout if failures > 0 && matches!(check.kind, CheckKind::Udp { .. }) => {
            "; if its firewall drops echo requests, let them in or set echo = false in the check"
        }
        Reason::Timeout if failures > 0 => {
            "; look at its firewall, and at its host's route to the source"
        }
        _ => "",
    };
    let remedy = error.map_or(remedy.to_owned(), |it| format!("; {}", detail::remedy(it)));
    let loss = match view.loss {
        Some(loss) if loss > 0.0 && failures == 0 => {
            format!("; {:.1}% of recent probes were lost", 100.0 * loss)
        }
        _ => String::new(),
    };
    let detail = format!(
        "{} done; {} {last}{streak}{loss}{remedy}",
        view.checks,
        it.ago(at)
    );
    it.fault(detail)
}

fn selection(view: &BackendView, serving: Serving) -> Finding {
    let detail = match (view.selected, view.drained, serving) {
        (true, ..) => {
            return (
                Verdict::Ok,
                format!("selected, with weight {}", view.weight),
            );
        }
        _ if view.reason == Reason::Disabled => "disabled; `enabled = true` puts it back",
        (_, true, _) => "drained; `evpulse undrain` puts it back",
        (.., Serving::Healthy) => "not selected; other backends serve the pool",
        (.., Serving::Reject) => "not selected; the pool rejects new connections",
        (.., Serving::All) => "not selected, but the pool falls back to all its backends",
        (.., Serving::Last) => "not selected; the pool falls back to its last selection",
    };
    (Verdict::Broken, detail.to_owned())
}
