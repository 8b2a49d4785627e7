//! What the running daemon says of the addresses that it announces.

use evpulse_engine::vip::VipStatus;

use super::report::{Check, Level, Report};
use crate::cli::frontends::HOST_DRAINED;
use crate::schema::Status;

pub fn examine(status: &Status, report: &mut Report) {
    if let Some((state, remedy)) = HOST_DRAINED.split_once("; ")
        && status.host_drained
    {
        report.add(Check::Vips, Level::Warning, state, remedy);
    }
    for vip in &status.vips {
        let explain = format!("then run `evpulse explain {}`", vip.address);
        for missing in &vip.missing {
            let (problem, remedy) = missing.split_once("; ").unwrap_or((missing, &explain));
            let message = format!("{}: {problem}", vip.title());
            report.add(Check::Vips, Level::Broken, message, remedy);
        }
        match (vip.fault(), vip.status) {
            (Some((fault, _)), VipStatus::Failed) => {
                let remedy = "mend that, and any device that is named above; evpulse keeps trying";
                report.add(Check::Vips, Level::Broken, fault, remedy);
            }
            (Some((fault, remedy)), VipStatus::Conflict) => {
                report.add(Check::Vips, Level::Broken, fault, &remedy);
            }
            (Some((fault, remedy)), _) => report.add(Check::Vips, Level::Warning, fault, &remedy),
            (None, status) if vip.missing.is_empty() => {
                report.ok(Check::Vips, format!("{}: {status}", vip.title()));
            }
            (None, _) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_drain_and_an_unannounced_address_warn_and_what_is_missing_is_broken() {
        let sample = include_str!("../../../tests/interface/frontends.json");
        let mut report = Report::default();
        examine(&serde_json::from_str(sample).unwrap(), &mut report);
        let report = json!(report);
        let findings = report["findings"].as_array().unwrap().iter();
        assert_eq!(
            Vec::from_iter(findings.map(|it| json!([it["level"], it["remedy"]]))),
            [
                json!(["warning", "`evpulse undrain --host` ends that"]),
                json!(["broken", "turn it on"]),
                json!(["warning", "run `evpulse undrain --host`"]),
            ]
        );
    }
}
