//! What the uplinks tell an operator.

use std::collections::BTreeMap;
use std::net::IpAddr;

use evpulse_ebpf::{DropReason, Filter, Rejected};
use evpulse_engine::{Nic, Vni};

use super::{Readiness, Uplinks};
use crate::config::XdpMode;
use crate::status::NicStatus;

const AT_PORT: &str =
    "replies are taken at the monitor port, where the VTEP that sent them cannot be checked";
const CUT_OFF: &str = "this host has no way to any VTEP, so timeouts count against no backend";

impl Uplinks {
    pub fn statuses(&self) -> Vec<NicStatus> {
        let statuses = self.nics.values().map(|uplink| NicStatus {
            name: uplink.nic.name.clone(),
            receive: self.receive(uplink.is_covered()),
            queues: uplink.queues,
            problem: uplink.problem.clone(),
        });
        statuses.collect()
    }

    pub(super) fn leak(&self) -> String {
        let effect = match self.settings.xdp_mode {
            XdpMode::Auto => "the VTEP that sent them cannot be checked",
            _ => "they do not count",
        };
        format!(
            "replies arrive on an interface without the filter, so {effect}; list every uplink in dataplane.interfaces"
        )
    }

    pub fn warnings(&self) -> Vec<String> {
        let summary = self.summary();
        let unfiltered = self.attach_mode().is_none() || self.problem.is_some();
        let unfiltered = unfiltered || self.nics.values().any(|uplink| !uplink.is_covered());
        let at_port = unfiltered && summary.readiness == Readiness::Ready && !self.vnis.is_empty();
        let warnings = [
            self.problem
                .as_ref()
                .map(|problem| format!("no XDP: {problem}")),
            at_port.then(|| AT_PORT.into()),
            self.leaks_until.map(|_| self.leak()),
            summary.cut_off.then(|| CUT_OFF.into()),
        ];
        warnings.into_iter().flatten().collect()
    }

    pub fn nics_towards(&self, vtep: IpAddr) -> Option<&[Nic]> {
        self.routes.nics_towards(vtep)
    }

    pub fn last_rejected(&self, vni: Vni) -> Option<Rejected> {
        self.filter.as_ref()?.last_rejected(vni)
    }

    /// The filter's drops, by reason.
    pub fn dropped(&self) -> BTreeMap<String, u64> {
        let counters = self
            .filter
            .as_ref()
            .map(Filter::counters)
            .unwrap_or_default();
        let count = |reason: DropReason| (reason.name().to_owned(), counters.dropped(reason));
        DropReason::ALL.into_iter().map(count).collect()
    }
}
