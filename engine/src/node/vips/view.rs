//! What the status and the log say of an announced address.

use super::Vips;
use crate::Time;
use crate::fleet::{Candidacy, VipHosts};
use crate::node::fleet::FleetMember;
use crate::vip::{VipId, VipMode, VipState, VipStatus, VipView, vip_mac};

impl Vips {
    pub fn ids(&self) -> impl Iterator<Item = &VipId> {
        self.by_id.keys()
    }

    pub fn view(
        &self,
        id: &VipId,
        (host, fleet): (&str, Option<&FleetMember>),
        now: Time,
    ) -> Option<VipView> {
        let vip = self.by_id.get(id)?;
        let (decision, order) = vip.decided.as_ref()?;
        let mode = VipMode::of(&order.tenant);
        let fleet = fleet.map(|it| &it.view);
        let absence = fleet.and_then(|it| it.absence(now));
        let hosts = fleet.and_then(|it| it.status().vips.get(id));
        let others = hosts.filter(|_| absence.is_none()).into_iter();
        let announcers = others.clone().flat_map(VipHosts::announcers);
        let mut announcers: Vec<_> = announcers.filter(|&it| it != host).cloned().collect();
        announcers.extend(vip.is_announced().then(|| host.to_owned()));
        announcers.sort();
        let able = others.flat_map(|it| it.with(Candidacy::Able));
        let standbys = able.filter(|&it| it != host && !announcers.contains(it));
        let cause = match (&vip.report.state, decision.status) {
            (VipState::Conflict(cause), VipStatus::Conflict)
            | (VipState::Failed(cause), VipStatus::Failed) => Some(cause.clone()),
            (_, VipStatus::Failed) => vip.report.missing.first().cloned(),
            (_, VipStatus::HandingOver) => absence,
            (VipState::Checking, VipStatus::Waiting) => Some("looking for another holder".into()),
            (_, VipStatus::Waiting)
                if matches!(decision.candidacy, Candidacy::Returning | Candidacy::Unable) =>
            {
                Some("its backends or its output have no result yet".into())
            }
            (_, VipStatus::Waiting) if mode == VipMode::Bridged && fleet.is_some() => {
                absence.or_else(|| Some("the fleet has yet to elect its holder".into()))
            }
            _ => None,
        };
        Some(VipView {
            mac: (mode == VipMode::Bridged).then(|| vip_mac(order.tenant.vni, id.address)),
            status: decision.status,
            standbys: standbys.cloned().collect(),
            report: vip.report.clone(),
            mode,
            cause,
            announcers,
        })
    }
}

pub(super) fn log(id: &VipId, status: Option<VipStatus>, state: &VipState) {
    let (tenant, address) = (&*id.tenant, id.address);
    let is_not = |cause: &str| tracing::warn!(tenant, "{address} is not announced here: {cause}");
    match (status, state) {
        (None, _) => tracing::info!(tenant, "{address} is no longer to be announced"),
        (Some(VipStatus::Announced), _) => tracing::info!(tenant, "announcing {address}"),
        (Some(VipStatus::HandingOver), _) => {
            tracing::info!(tenant, "handing {address} over to another host");
        }
        (Some(VipStatus::Standby), _) => {
            tracing::info!(
                tenant,
                "standing by for {address}, which another host holds"
            );
        }
        (Some(VipStatus::Drained), _) => {
            tracing::info!(
                tenant,
                "withdrew {address}, since this host is drained or stopping"
            );
        }
        (Some(VipStatus::NoBackend), _) => is_not("no pool at it serves a backend"),
        (Some(VipStatus::NoOutput), VipState::Announced) => {
            is_not("the load balancer has lost its frontends");
        }
        (Some(VipStatus::Conflict), VipState::Conflict(cause))
        | (Some(VipStatus::Failed), VipState::Failed(cause)) => is_not(cause),
        (Some(VipStatus::Failed), _) => {
            is_not("clients could not reach it, as `evpulse status` says")
        }
        _ => {}
    }
}
