//! What the node knows, for the status, the metrics and new outputs.

use std::sync::Arc;

use super::{FleetView, Node, RunningPool, publisher};
use crate::dataplane::Dataplane;
use crate::fleet::PoolVerdict;
use crate::health_table::{BackendView, PoolView};
use crate::output::{Audience, PoolState};
use crate::selection::Selection;
use crate::vip::{VipId, VipView};
use crate::{SourceState, Tenant, Time, Vni};

impl Node {
    /// In the order of the config.
    pub fn tenants(&self) -> Vec<&Arc<Tenant>> {
        self.desired.listed_tenants()
    }

    pub fn tenant(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.desired.tenant(name)
    }

    pub fn tenant_with_vni(&self, vni: Vni) -> Option<&Arc<Tenant>> {
        self.desired.tenant_with_vni(vni)
    }

    /// How far the tenant's source has come, and what holds it up.
    pub fn source_state(&self, tenant: &Tenant) -> (SourceState, Option<String>) {
        let fleet = (self.fleet.as_ref()).filter(|it| it.presence.is_withheld(tenant.vni));
        let claim = fleet.map(|it| it.view.status().claims.get(&tenant.vni));
        match claim.map(|claim| claim.and_then(|it| it.other_holder.as_ref())) {
            _ if tenant.source.is_none() => (SourceState::NotOwner, None),
            Some(Some(holder)) => {
                let cause = format!("{holder} has claimed its MAC or an address in the fleet");
                (SourceState::Conflict, Some(cause))
            }
            Some(None) => (
                SourceState::Waiting,
                Some("claiming it in the fleet".into()),
            ),
            None => (self.dataplane.source(tenant.vni)).unwrap_or((SourceState::Idle, None)),
        }
    }

    pub fn pool(&self, name: &str) -> Option<&RunningPool> {
        self.pools.get(name)
    }

    /// In the order of the config, from `first` on.
    pub fn pools(
        &self,
        first: Option<&RunningPool>,
    ) -> impl Iterator<Item = &RunningPool> + use<'_> {
        self.pools.listed(first)
    }

    /// This host's results, with the fleet's selection where that is the one in force.
    pub fn pool_view(&self, running: &RunningPool, now: Time) -> Option<PoolView> {
        let mut view = match self.health_table.pool(&running.pool.name, now) {
            Some(view) if !self.follows_fleet(&running.pool.name) => return Some(view),
            Some(view) => view,
            None => PoolView {
                status: running.verdict.as_ref()?.status(),
                serving: running.verdict.as_ref()?.serving(),
                backends: running
                    .pool
                    .backends
                    .iter()
                    .map(BackendView::unprobed)
                    .collect(),
            },
        };
        let verdict = running.verdict.as_ref()?;
        for (backend, member) in view
            .backends
            .iter_mut()
            .zip(verdict.selection.members.iter())
        {
            (backend.selected, backend.drained) = (member.is_selected(), member.drained);
        }
        view.serving = verdict.serving();
        Some(view)
    }

    /// The selection that [`Self::pool_view`] shows.
    pub fn selection(&self, running: &RunningPool) -> Option<Selection> {
        match self.health_table.selection(&running.pool.name) {
            Some(own) if !self.follows_fleet(&running.pool.name) => Some(own),
            _ => Some(running.verdict.as_ref()?.selection.clone()),
        }
    }

    /// The verdict whose selection [`Self::selection`] gives, unless that is this host's own.
    pub fn deciding_verdict<'a>(&self, running: &'a RunningPool) -> Option<&'a PoolVerdict> {
        let decides = !running.roles.probe || self.follows_fleet(&running.pool.name);
        running.verdict.as_deref().filter(|_| decides)
    }

    /// What each of the pool's checks says of its backend at `index`, if this host probes that.
    pub fn check_views(&self, running: &RunningPool, index: usize, now: Time) -> Vec<BackendView> {
        (self.health_table).check_views(&running.pool.name, index, now)
    }

    /// Whether local outputs have the fleet's selection for the pool.
    pub(super) fn follows_fleet(&self, pool: &str) -> bool {
        let known = self.fleet().zip(self.pools.get(pool));
        known.is_some_and(|(fleet, running)| fleet.followed(running).is_some())
    }

    /// Every pool, for an output that is starting.
    pub fn pool_states(&self, audience: Audience, now: Time) -> Vec<PoolState> {
        match audience {
            Audience::Local => (self.pools.listed(None))
                .filter_map(|it| publisher::local_state(it, &self.health_table, self.fleet(), now))
                .collect(),
            Audience::Shared => (self.fleet().into_iter())
                .flat_map(|fleet| fleet.verdicts().values())
                .map(|verdict| publisher::shared_state(verdict))
                .collect(),
        }
    }

    /// The addresses that this host is to announce, by tenant and address.
    pub fn vips(&self, now: Time) -> impl Iterator<Item = (VipId, VipView)> {
        (self.vips.ids()).filter_map(move |id| Some((id.clone(), self.vip(id, now)?)))
    }

    pub fn vip(&self, id: &VipId, now: Time) -> Option<VipView> {
        (self.vips).view(id, (&self.settings.host, self.fleet.as_ref()), now)
    }

    /// After [`super::Input::HandOver`], when the node may be stopped. Each input may move it.
    pub fn hand_over_end(&self) -> Option<Time> {
        self.vips.hand_over_end()
    }

    pub fn is_host_drained(&self) -> bool {
        self.desired.is_host_drained()
    }

    pub fn monitor_count(&self) -> usize {
        self.health_table.monitor_count()
    }

    pub fn dataplane(&self) -> &Dataplane {
        &self.dataplane
    }

    pub fn fleet(&self) -> Option<&FleetView> {
        self.fleet.as_ref().map(|fleet| &fleet.view)
    }

    pub fn fleet_warnings(&self, now: Time) -> Vec<String> {
        let warnings = self.fleet.iter().flat_map(|fleet| {
            let own = fleet
                .view
                .absence(now)
                .into_iter()
                .chain(fleet.presence.warnings());
            own.chain(fleet.view.pool_warnings())
        });
        warnings.collect()
    }
}
