//! Announced addresses in the status, and the warnings about them.

use std::collections::HashMap;

use evpulse_engine::vip::{VipId, VipMode, VipState, VipView};

use super::reporter::Reporter;
use crate::schema::{FrontendStatus, VipSummary};

const SHOWN_WARNINGS: usize = 10;

/// Without its frontends.
pub(super) fn summary(id: &VipId, view: VipView) -> VipSummary {
    let is_announced_elsewhere = match view.mode {
        // The FDB row of a host that has died stays, so only an answer counts.
        VipMode::Bridged => view.report.state == VipState::HeldByPeer,
        VipMode::Routed => !view.report.others.is_empty(),
    };
    VipSummary {
        tenant: id.tenant.to_string(),
        address: id.address,
        mode: view.mode,
        mac: view.mac,
        status: view.status,
        cause: view.cause,
        unannounced: view.announcers.is_empty() && !is_announced_elsewhere,
        announcers: view.announcers,
        standbys: view.standbys,
        other_vteps: view.report.others.to_vec(),
        missing: view.report.missing,
        frontends: Vec::new(),
    }
}

pub(super) fn all(daemon: &Reporter<'_>) -> Vec<VipSummary> {
    let views = daemon.node.vips(daemon.now);
    views.map(|(id, view)| summary(&id, view)).collect()
}

/// A frontend of a pool without `announce` is reached at an announced address too.
pub(super) fn add_frontends(daemon: &Reporter<'_>, vips: &mut [VipSummary]) {
    if vips.is_empty() {
        return;
    }
    let lists = vips.iter_mut();
    let mut lists: HashMap<_, _> = lists
        .map(|it| ((it.tenant.as_str(), it.address), &mut it.frontends))
        .collect();
    for running in daemon.node.pools(None) {
        let (pool, mut supply) = (&running.pool, None);
        for &address in &pool.frontends {
            let Some(list) = lists.get_mut(&(&*pool.tenant, address.ip())) else {
                continue;
            };
            let supply = supply.get_or_insert_with(|| daemon.supply(running));
            list.push(FrontendStatus {
                address,
                protocol: pool.protocol,
                pool: pool.name.to_string(),
                serving: supply.as_ref().map_or(0, |it| it.serving(address.ip())),
            });
        }
    }
}

pub(super) fn warnings(vips: &[VipSummary]) -> Vec<String> {
    let mut faults = vips.iter().filter_map(VipSummary::fault);
    let shown = faults.by_ref().take(SHOWN_WARNINGS);
    let mut warnings = Vec::from_iter(shown.map(|(fault, remedy)| format!("{fault}; {remedy}")));
    if let more @ 1.. = faults.count() {
        let prefix = VipSummary::WARNING_PREFIX;
        warnings.push(format!(
            "{prefix}warnings are left out for {more} more; `evpulse status` has each one's status"
        ));
    }
    warnings
}

#[cfg(test)]
pub(super) mod tests {
    use evpulse_engine::vip::{VipReport, VipStatus};

    use super::*;

    pub fn vip(mode: VipMode, status: VipStatus, edit: impl Fn(&mut VipView)) -> VipSummary {
        let id = VipId {
            tenant: "blue".into(),
            address: [203, 0, 113, 10].into(),
        };
        let mut view = VipView {
            mode,
            mac: None,
            status,
            cause: None,
            announcers: Vec::new(),
            standbys: Vec::new(),
            report: VipReport::default(),
        };
        edit(&mut view);
        summary(&id, view)
    }

    fn with_row(view: &mut VipView) {
        view.report.others = [[192, 0, 2, 2].into()].into_iter().collect();
    }

    #[test]
    fn a_drained_host_warns_only_if_no_other_announces() {
        let warned =
            |mode, edit: fn(&mut VipView)| warnings(&[vip(mode, VipStatus::Drained, edit)]);
        let warning = [
            "VIP 203.0.113.10 in tenant blue is announced by no host: this host is drained; \
             run `evpulse undrain --host`",
        ];
        assert_eq!(warned(VipMode::Routed, |_| {}), warning);
        assert_eq!(warned(VipMode::Routed, with_row), [""; 0]);
        assert_eq!(warned(VipMode::Bridged, with_row), warning);
        let answers = |it: &mut VipView| it.report.state = VipState::HeldByPeer;
        assert_eq!(warned(VipMode::Bridged, answers), [""; 0]);
        let named = |it: &mut VipView| it.announcers.push("hv2".into());
        assert_eq!(warned(VipMode::Bridged, named), [""; 0]);
    }

    #[test]
    fn a_conflict_or_a_failure_warns_whoever_announces_and_waiting_does_not() {
        let named = |it: &mut VipView| {
            it.announcers.push("hv2".into());
            it.cause = Some("the cause".into());
        };
        for status in [VipStatus::Conflict, VipStatus::Failed] {
            let warnings = warnings(&[vip(VipMode::Bridged, status, named)]);
            assert!(warnings[0].contains(": the cause; "), "{warnings:?}");
        }
        let waiting = vip(VipMode::Bridged, VipStatus::Waiting, |_| {});
        assert!(waiting.unannounced && warnings(&[waiting]).is_empty());
    }

    #[test]
    fn a_standby_warns_if_the_holder_does_not_announce() {
        let warnings = warnings(&[vip(VipMode::Bridged, VipStatus::Standby, with_row)]);
        assert!(warnings[0].contains("is announced by no host"));
    }

    #[test]
    fn warnings_beyond_ten_are_counted() {
        let warnings = warnings(&vec![vip(VipMode::Routed, VipStatus::Failed, |_| {}); 1024]);
        assert_eq!(warnings.len(), 11);
        assert!(warnings[10].contains("1014 more"));
    }
}
