//! This host in each of its tenants: whether it may use its source, and whether its votes count.

use std::collections::{BTreeMap, BTreeSet};

use crate::dataplane::Dataplane;
use crate::fleet::{Abilities, CheckFeatures, FleetStatus, Participation, Presence, VtepPeak};
use crate::node::desired::DesiredState;
use crate::node::message::{Balancing, Follow, NodeSettings};
use crate::{FabricView, SourceState, TenantName, Time, Vni};

#[derive(Default)]
pub struct TenantPresence {
    /// The tenants whose source is another host's, or may be.
    withheld: BTreeSet<Vni>,
    peaks: BTreeMap<Vni, VtepPeak>,
    checks: CheckFeatures,
    balancing: Balancing,
    follows_fleet: bool,
    /// What the fleet was last told.
    abilities: Abilities,
}

fn isolation_warning(tenant: &str) -> String {
    format!(
        "tenant {tenant}: this host is isolated, having lost most of the VTEPs, and abstains while another host can observe"
    )
}

impl TenantPresence {
    pub fn configure(&mut self, settings: &NodeSettings) {
        self.checks = CheckFeatures::of_host(settings.tls_sections.iter().map(String::as_str));
        self.balancing = settings.balancing;
        self.follows_fleet = (settings.fleet).is_some_and(|it| it.local_outputs == Follow::Fleet);
    }

    pub fn is_withheld(&self, vni: Vni) -> bool {
        self.withheld.contains(&vni)
    }

    pub fn is_isolated(&self, tenant: &str) -> bool {
        let presence = self.abilities.tenants.get(tenant);
        presence.is_some_and(|it| it.part == Participation::Isolated)
    }

    /// Works out which sources this host may not use, and gives the tenants for which that is new.
    pub fn withhold(
        &mut self,
        desired: &DesiredState,
        status: &FleetStatus,
        fabric: &impl FabricView,
    ) -> Vec<TenantName> {
        let in_use: BTreeSet<_> = fabric.ports().into_iter().collect();
        let before = std::mem::take(&mut self.withheld);
        let changed = desired.tenants().filter(|tenant| {
            let claim = status.claims.get(&tenant.vni);
            let withheld = match claim.filter(|it| Some(it.source) == tenant.source) {
                _ if tenant.source.is_none() => false,
                Some(claim) => claim.other_holder.is_some(),
                // Local checks do not wait for an etcd that is down, nor stop for a restart.
                None => !status.unreachable && !in_use.contains(&tenant.vni),
            };
            self.withheld.extend(withheld.then_some(tenant.vni));
            withheld != before.contains(&tenant.vni)
        });
        changed.map(|tenant| tenant.name.clone()).collect()
    }

    /// What this host can do now, if the fleet has not been told.
    pub fn update(
        &mut self,
        desired: &DesiredState,
        (status, outputs): (&FleetStatus, &BTreeMap<&'static str, bool>),
        (dataplane, fabric): (&Dataplane, &impl FabricView),
        now: Time,
    ) -> Option<Abilities> {
        let (mut tenants, mut earlier_peaks) = (BTreeMap::new(), std::mem::take(&mut self.peaks));
        for tenant in desired.tenants() {
            let (Some(source), vni, name) = (tenant.source, tenant.vni, &tenant.name) else {
                continue;
            };
            let vteps = fabric.known_vteps(vni).len() as u32 + 1;
            let peers = status.peer_vteps.get(name).copied();
            let mut peak = earlier_peaks.remove(&vni).unwrap_or_default();
            let part = match (dataplane.source(vni), peak.is_isolated(vteps, peers, now)) {
                _ if self.is_withheld(vni) => Participation::Waiting,
                (Some((SourceState::Advertised, _)), false) => Participation::Observing,
                (Some((SourceState::Advertised, _)), true) => Participation::Isolated,
                _ => Participation::Waiting,
            };
            self.peaks.insert(vni, peak);
            let was = self.abilities.tenants.get(name).map(|it| it.part);
            if part == Participation::Isolated && was != Some(part) {
                tracing::warn!("{}", isolation_warning(name));
            }
            let presence = Presence {
                part,
                ipv4: source.ipv4.is_some(),
                ipv6: source.ipv6.is_some(),
                vteps,
            };
            tenants.insert(name.clone(), presence);
        }
        let abilities = Abilities {
            tenants,
            outputs: outputs.clone(),
            checks: self.checks.clone(),
            balancing: self.balancing,
            follows_fleet: self.follows_fleet,
        };
        (abilities != self.abilities).then(|| {
            self.abilities = abilities.clone();
            abilities
        })
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let tenants = self.abilities.tenants.iter();
        let isolated = tenants.filter(|it| it.1.part == Participation::Isolated);
        isolated.map(|it| isolation_warning(it.0))
    }
}
