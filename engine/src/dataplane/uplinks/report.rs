//! What the uplinks tell an operator.

use std::net::IpAddr;

use super::jobs::Work;
use super::{Readiness, Uplinks};
use crate::dataplane::NicState;
use crate::dataplane::nic::Uplink;
use crate::{Nic, ResetBy, XdpMode};

const AT_PORT: &str =
    "replies are taken at the monitor port, where the VTEP that sent them cannot be checked";
const CUT_OFF: &str = "this host has no way to any VTEP, so timeouts count against no backend";

impl Uplinks {
    pub fn nics(&self) -> Vec<NicState> {
        let nics = self.nics.values().map(|uplink| NicState {
            name: uplink.link.nic.name.clone(),
            receive: self.receive_where(uplink.is_covered()),
            reset: Some(self.reset_by(uplink)),
            queues: uplink.queues,
            problem: uplink.problem.clone(),
        });
        nics.collect()
    }

    fn reset_by(&self, uplink: &Uplink) -> ResetBy {
        let is_tagged = self.routes.has_tagged_way_over(uplink.link.nic.index);
        match uplink.is_covered() {
            false => ResetBy::Kernel,
            true if self.settings.xdp_tx && uplink.transmits && !is_tagged => ResetBy::XdpTx,
            true => ResetBy::AfXdp,
        }
    }

    pub(super) fn bypass_warning(&self) -> String {
        let effect = match self.settings.xdp_mode {
            XdpMode::Auto => "the VTEP that sent them cannot be checked",
            _ => "they do not count",
        };
        match self.covers_all() {
            true => format!(
                "replies get round the filter, so {effect}; either they arrive on an interface without the filter (list every uplink in dataplane.interfaces), or a driver does not give them to it, as with a reply in several buffers before Linux 6.6 (lower the MTU, or try xdp_mode = \"generic\")"
            ),
            false => format!(
                "replies arrive on an interface without the filter, so {effect}; list every uplink in dataplane.interfaces"
            ),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let summary = self.summary();
        let unfiltered = self.settings.xdp_mode == XdpMode::Off || self.problem.is_some();
        let unfiltered = unfiltered || self.nics.values().any(|uplink| !uplink.is_covered());
        let at_port =
            unfiltered && summary.readiness == Readiness::Ready && !self.tenants.is_empty();
        let dropped = self.work.link_wait().filter(|wait| wait.has_dropped());
        let delayed = match &self.work {
            Work::AwaitingSpare { change, wait, .. } if wait.is_delaying() => Some(format!(
                "a change of the XDP filter may restart {}, so it waits for {} to carry traffic",
                change.1.nic.name,
                wait.names()
            )),
            _ => None,
        };
        let warnings = [
            self.problem
                .as_ref()
                .map(|problem| format!("no XDP: {problem}")),
            at_port.then(|| AT_PORT.into()),
            self.bypassed_until.map(|_| self.bypass_warning()),
            self.routes.cut_off().then(|| CUT_OFF.into()),
            delayed,
            dropped.map(|wait| {
                format!(
                    "the driver of {} has restarted the link for a change of the XDP filter; until it carries traffic again, timeouts count against no backend and no other uplink is changed",
                    wait.query().nic.name
                )
            }),
        ];
        warnings.into_iter().flatten().collect()
    }

    pub fn nics_towards(&self, vtep: IpAddr) -> Option<&[Nic]> {
        self.routes.nics_towards(vtep)
    }
}
