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
    let mut verdict = Verdict::Unused;
    let outputs = daemon.outputs.conditions().map(|(name, condition)| {
        let behind = (condition.lag > MAX_OUTPUT_LAG)
            .then(|| format!("{:.1} s behind", condition.lag.as_secs_f64()));
        let problem = condition.error.or(behind);
        let warnings = condition.warnings.iter().map(String::as_str);
        let obstacles = warnings.filter(|it| name == "nftables" && stops(it, pool, backend));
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
fn stops(warning: &str, pool: &Pool, backend: IpAddr) -> bool {
    let family = Family::of(backend);
    let is_balanced = (pool.frontends.iter()).any(|it| Family::of(it.ip()) == family);
    let names = |family: Family| warning.contains(&family.to_string());
    let is_of_family = names(family) || !Family::BOTH.into_iter().any(names);
    let about_tenant = warning.strip_prefix(&format!("tenant {}", pool.tenant));
    let is_of_pool = match about_tenant {
        None => warning.contains("forwarding is off"),
        Some(rest) if rest.contains("(pool ") => rest.contains(&format!("(pool {})", pool.name)),
        Some(rest) if let Some(rest) = rest.strip_prefix(" cannot have the frontend ") => {
            (pool.frontends.iter()).any(|it| rest.starts_with(&format!("{it},")))
        }
        Some(rest) => rest.starts_with(':') || rest.starts_with(" cannot "),
    };
    is_balanced && is_of_family && is_of_pool
}
