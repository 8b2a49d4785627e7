//! The link of `explain` that says whether the outputs can carry traffic to a backend, or for a frontend.

use std::net::IpAddr;
use std::time::Duration;

use evpulse_engine::Pool;

use super::explain::{Finding, listed};
use super::reporter::Reporter;
use crate::schema::Verdict;

/// An output that is further behind than this is not following the selection.
const MAX_OUTPUT_LAG: Duration = Duration::from_secs(5);

pub(super) fn outputs_link(daemon: &Reporter<'_>, pool: &Pool, backend: IpAddr) -> Finding {
    describe(daemon, pool, backend, |_| true)
}

/// Shared outputs have no part in a frontend.
pub(super) fn local_outputs_link(daemon: &Reporter<'_>, pool: &Pool, frontend: IpAddr) -> Finding {
    let local = daemon.outputs.local_names();
    describe(daemon, pool, frontend, |name| {
        local.iter().any(|it| it == name)
    })
}

/// `ip` gives the family.
fn describe(
    daemon: &Reporter<'_>,
    pool: &Pool,
    ip: IpAddr,
    includes: impl Fn(&str) -> bool,
) -> Finding {
    let tenant = daemon.node.tenant(&pool.tenant).map(AsRef::as_ref);
    let mut verdict = Verdict::Unused;
    let conditions = daemon.outputs.conditions().filter(|it| includes(it.0));
    let outputs = conditions.map(|(name, condition)| {
        let behind = (condition.lag > MAX_OUTPUT_LAG)
            .then(|| format!("{:.1} s behind", condition.lag.as_secs_f64()));
        let problem = condition.error.as_ref().or(behind.as_ref());
        let obstacles = (condition.warnings.iter()).filter(|it| it.stops(pool, tenant, ip));
        let obstacles = Vec::from_iter(obstacles.map(ToString::to_string)).join(". Also, ");
        if problem.is_some() || !obstacles.is_empty() {
            verdict = Verdict::Broken;
        } else if verdict == Verdict::Unused {
            verdict = Verdict::Ok;
        }
        let obstacles = Some(obstacles).filter(|it| !it.is_empty());
        let first = || condition.listed_warnings().next().map(ToString::to_string);
        match (problem, obstacles.or_else(first)) {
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
