//! What the running daemon's checks have found that the config or a certificate may be to blame for.

use evpulse_engine::{PoolStatus, Reason};
use time::{Duration, OffsetDateTime};

use super::report::{Check, Level, Report};
use crate::cli::status::full_reason;
use crate::schema::{PoolReport, Status};

/// The same as in the packaged alert.
const EXPIRY_NOTICE: Duration = Duration::days(14);

pub fn examine(status: &Status, now: OffsetDateTime, report: &mut Report) {
    for pool in &status.pools {
        answers(pool, report);
        certificates(pool, now, report);
    }
}

/// When every backend answers wrongly in the same way, the check may be what is wrong.
fn answers(pool: &PoolReport, report: &mut Report) {
    let mut checked = (pool.backends.iter()).filter(|it| it.reason != Reason::Disabled);
    let Some(first) = checked.next().filter(|_| pool.status == PoolStatus::Error) else {
        return;
    };
    let reason = full_reason(first);
    if first.steps_us.is_some() && checked.all(|it| full_reason(it) == reason) {
        let (name, address) = (&pool.name, first.address);
        let message = format!("pool {name}: every backend is down with {reason}");
        let remedy = format!("run `evpulse explain {address} --pool {name}`");
        report.add(Check::Backends, Level::Warning, message, &remedy);
    }
}

fn certificates(pool: &PoolReport, now: OffsetDateTime, report: &mut Report) {
    let backends = pool.backends.iter();
    let expiries = backends.filter_map(|it| Some((it.certificate?.expires?, it.address)));
    if let Some((expires, address)) = expiries.min().filter(|it| it.0 < now + EXPIRY_NOTICE) {
        let verb = if expires < now { "expired" } else { "expires" };
        let (name, date) = (&pool.name, expires.date());
        let message = format!("pool {name}: the certificate of {address} {verb} on {date}");
        let remedy = format!("renew it; `evpulse status {name}` has each backend's date");
        report.add(Check::Backends, Level::Warning, message, &remedy);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The warnings on 2027-01-15 about a pool whose backends have these details and expiries.
    fn warnings(backends: [(&str, &str); 2]) -> Vec<Value> {
        let backends = backends.map(|(detail, expires)| {
            json!({
                "address": "198.18.0.11:443", "state": "down", "reason": "status", "detail": detail,
                "failed_check": {"number": 2, "type": "https"}, "steps_us": {"connect": 90},
                "certificate": {"trust": "verified", "expires": format!("{expires}T00:00:00Z")},
                "selected": false, "drained": false, "weight": 1, "vteps": [],
                "checks": 9, "transitions": 1,
            })
        });
        let pools = json!([{
            "name": "web", "tenant": "blue", "status": "error", "serving": "reject",
            "backends": backends,
        }]);
        let status = Status {
            pools: serde_json::from_value(pools).unwrap(),
            ..Status::default()
        };
        let now = OffsetDateTime::from_unix_timestamp(1_800_000_000).unwrap();
        let mut report = Report::default();
        examine(&status, now, &mut report);
        let report = json!(report);
        let findings = report["findings"].as_array().unwrap().iter();
        findings.map(|it| it["message"].clone()).collect()
    }

    #[test]
    fn a_pool_whose_backends_all_fail_alike_is_named_with_its_check() {
        assert_eq!(
            warnings([("HTTP 404", "2028-01-01"); 2]),
            ["pool web: every backend is down with status (check 2, https: HTTP 404)"]
        );
    }

    #[test]
    fn the_first_certificate_to_expire_is_named_two_weeks_before() {
        let with = |date| warnings([("HTTP 404", "2028-01-01"), ("HTTP 503", date)]);
        assert_eq!(with("2027-01-30"), [""; 0]);
        assert_eq!(
            with("2027-01-28"),
            ["pool web: the certificate of 198.18.0.11:443 expires on 2027-01-28"]
        );
    }
}
