//! The link of `explain` that says whether the outputs can carry traffic to a backend.

use std::net::IpAddr;
use std::time::Duration;

use evpulse_engine::{Family, Pool};

use super::explain::{Finding, listed};
use super::reporter::Reporter;
use crate::schema::Verdict;

/// An output that is further behind than this is not following the selection.
const MAX_OUTPUT_LAG: Duration = Duration::from_secs(5);

pub(super) fn outputs_link(daemon: &Reporter<'_>, pool: &Pool, backend: IpAddr) -> Finding {
    let is_routed = (daemon.node.tenant(&pool.tenant)).is_some_and(|it| it.l3vni.is_some());
    let mut verdict = Verdict::Unused;
    let outputs = daemon.outputs.conditions().map(|(name, condition)| {
        let behind = (condition.lag > MAX_OUTPUT_LAG)
            .then(|| format!("{:.1} s behind", condition.lag.as_secs_f64()));
        let problem = condition.error.or(behind);
        let warnings = condition.warnings.iter().map(String::as_str);
        let obstacles =
            warnings.filter(|it| name == "nftables" && stops(it, pool, is_routed, backend));
        let obstacles = Vec::from_iter(obstacles).join(". Also, ");
        if problem.is_some() || !obstacles.is_empty() {
            verdict = Verdict::Broken;
        } else if verdict == Verdict::Unused {
            verdict = Verdict::Ok;
        }
        let obstacles = Some(&obstacles).filter(|it| !it.is_empty());
        match (problem, obstacles.or(condition.warnings.first())) {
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

/// Whether a warning of the nftables output bears on connections to this backend. One about a tenant
/// starts with its name, and one about a family names only that.
fn stops(warning: &str, pool: &Pool, is_routed: bool, backend: IpAddr) -> bool {
    let family = Family::of(backend);
    let is_balanced = (pool.frontends.iter()).any(|it| Family::of(it.ip()) == family);
    let names = |family: Family| warning.contains(&family.to_string());
    let is_of_family = names(family) || !Family::BOTH.into_iter().any(names);
    let about_tenant = warning.strip_prefix(&format!("tenant {}", pool.tenant));
    let is_of_pool = match about_tenant {
        None if warning.starts_with("bridge netfilter is on") => is_routed,
        None => warning.contains("forwarding is off"),
        Some(rest) if rest.contains("(pool ") => rest.contains(&format!("(pool {})", pool.name)),
        Some(rest) if let Some(rest) = rest.strip_prefix(" cannot have the frontend ") => {
            (pool.frontends.iter()).any(|it| rest.starts_with(&format!("{it},")))
        }
        Some(rest) => rest.starts_with(':') || rest.starts_with(" cannot "),
    };
    is_balanced && is_of_family && is_of_pool
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_warning_about_the_pool_its_tenant_or_the_host_stops_it_in_that_family() {
        let pool =
            r#"{"name": "web", "tenant": "blue", "backends": [], "frontends": "203.0.113.10:80"}"#;
        let pool = evpulse_config::restore_pool(pool, "test").unwrap().object;
        for (warning, expected) in [
            ("tenant blue: masquerading gives IPv4 connections", true),
            ("tenant blue: masquerading gives IPv6 connections", false),
            ("tenant blue2: masquerading gives IPv4 connections", false),
            ("tenant blue cannot be balanced on this host", true),
            (
                "tenant blue cannot have the frontend 203.0.113.10:80, since",
                true,
            ),
            (
                "tenant blue cannot have the frontend 203.0.113.10:8080, since",
                false,
            ),
            (
                "tenant blue: this host has no route to 198.18.0.11 (pool web)",
                true,
            ),
            (
                "tenant blue: this host has no route to 198.18.0.11 (pool db)",
                false,
            ),
            ("IPv4 forwarding is off", true),
            ("bridge netfilter is on, so an IPv4 client", true),
        ] {
            let backend = [198, 18, 0, 11].into();
            assert_eq!(stops(warning, &pool, true, backend), expected, "{warning}");
        }
    }
}
