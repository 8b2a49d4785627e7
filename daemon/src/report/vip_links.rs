//! The links of `explain` that follow an announced address from this host into the fabric.

use evpulse_engine::node::FleetView;
use evpulse_engine::vip::{VipMode, VipStatus};
use evpulse_engine::{Family, Prefix, Tenant, Time};
use evpulse_netlink::View;

use super::explain::{Finding, listed};
use super::route;
use crate::schema::{Verdict, VipSummary};

/// It is not broken while another host announces the address in place of this one.
pub(super) fn announcement(vip: &VipSummary) -> Finding {
    let form = match (vip.mode, vip.mac) {
        (VipMode::Bridged, Some(mac)) => format!("with the MAC {mac}"),
        _ => format!("as the host route {}", Prefix::host(vip.address)),
    };
    let by = match (&vip.announcers[..], &vip.other_vteps[..]) {
        _ if vip.unannounced => "no host announces it".to_owned(),
        ([], []) => format!("another host announces it {form}"),
        ([], vteps) => format!("it is announced {form} behind {}", listed(vteps.iter())),
        (hosts, _) => format!("it is announced {form} by {}", listed(hosts.iter())),
    };
    let Some((cause, remedy)) = vip.hindrance() else {
        let role = match vip.status {
            VipStatus::HandingOver => "; this host goes on until another has taken over",
            VipStatus::Standby => "; this host stands by",
            _ => "",
        };
        let cause = vip.cause.as_ref().map(|it| format!(" ({it})"));
        return (
            Verdict::Ok,
            format!("{by}{role}{}", cause.unwrap_or_default()),
        );
    };
    let verdict = match vip.unannounced || vip.fault().is_some() {
        true => Verdict::Broken,
        false => Verdict::Ok,
    };
    let remedy = match vip.status {
        // The links before this one have it.
        VipStatus::NoBackend | VipStatus::NoOutput => String::new(),
        _ => format!("; {remedy}"),
    };
    match vip.status {
        VipStatus::Conflict if vip.announcers.is_empty() => (
            verdict,
            format!("this host does not take it: {cause}{remedy}"),
        ),
        _ if vip.unannounced => (verdict, format!("{by}: {cause}{remedy}")),
        _ => (verdict, format!("{by}, but not here: {cause}{remedy}")),
    }
}

/// Who would take over.
pub(super) fn fleet(vip: &VipSummary, fleet: Option<&FleetView>, now: Time) -> Finding {
    let Some(fleet) = fleet else {
        let detail = match vip.mode {
            VipMode::Routed => {
                "a routed tenant needs none: each host that can serve it announces it"
            }
            VipMode::Bridged => {
                "there is none, so another host takes it only when nothing answers for it; with \
                 [fleet], etcd elects the holder"
            }
        };
        return (Verdict::Unused, detail.to_owned());
    };
    if let Some(absence) = fleet.absence(now) {
        let detail = format!("{absence}; meanwhile a host that announces it goes on doing so");
        return (Verdict::Unused, detail);
    }
    let mut detail = match (&vip.standbys[..], vip.announcers.len()) {
        ([], 2..) => "if one of its hosts fails, the others take its clients".to_owned(),
        ([], _) if vip.status == VipStatus::Standby => "only this host could take over".to_owned(),
        ([], _) => "no other host could take over".to_owned(),
        (hosts, _) => format!("{} could take over", listed(hosts.iter())),
    };
    let drained = &fleet.status().drained_hosts;
    if !drained.is_empty() {
        detail += &format!("; drained: {}", listed(drained.iter()));
    }
    (Verdict::Ok, detail)
}

/// This host's kernel shows what other hosts advertise, and never what this one does.
pub(super) fn frr(vip: &VipSummary, tenant: &Tenant, fabric: &View) -> Finding {
    let needs = match (vip.mode, vip.mac) {
        (VipMode::Bridged, Some(mac)) => format!(
            "`advertise-all-vni`; `vtysh -c 'show evpn mac vni {} mac {mac}'` shows the holder",
            tenant.vni
        ),
        _ => {
            let family = Family::of(vip.address).to_string().to_lowercase();
            let table = route::routing(tenant, fabric).map(route::table_name);
            format!(
                "`redistribute connected` and `advertise {family} unicast` for {}; \
                 `evpulse doctor` gives the lines",
                table.as_deref().unwrap_or("the tenant's VRF")
            )
        }
    };
    if vip.lacks_peers_routes() {
        let hosts = listed(vip.announcers.iter());
        let detail = format!("no route for it has come from {hosts}; FRR there needs {needs}");
        (Verdict::Broken, detail)
    } else if vip.other_vteps.is_empty() || vip.is_announced_here() {
        let detail = format!("the kernel does not show what FRR advertises. It needs {needs}");
        (Verdict::Unused, detail)
    } else {
        let vteps = listed(vip.other_vteps.iter());
        (Verdict::Ok, format!("its route has come from {vteps}"))
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::vip::VipView;

    use super::super::vips::tests::vip;
    use super::*;

    #[test]
    fn the_announcement_is_broken_only_if_nobody_makes_it_or_this_host_is_at_fault() {
        let by_peer = |it: &mut VipView| it.announcers.push("hv2".into());
        let route = "it is announced as the host route 203.0.113.10/32 by hv2";
        let drained = "this host is drained; run `evpulse undrain --host`";
        assert_eq!(
            announcement(&vip(VipMode::Routed, VipStatus::Drained, by_peer)),
            (Verdict::Ok, format!("{route}, but not here: {drained}"))
        );
        assert_eq!(
            announcement(&vip(VipMode::Routed, VipStatus::Drained, |_| {})),
            (Verdict::Broken, format!("no host announces it: {drained}"))
        );
        let failed = announcement(&vip(VipMode::Routed, VipStatus::Failed, by_peer));
        assert_eq!(failed.0, Verdict::Broken);
    }
}
