//! From what the inputs have marked to actions, in this order: each pool's roles, the sources, the
//! health table, the outputs, the fleet, the announced addresses.

use std::sync::Arc;

use super::message::Action;
use super::pools::{Roles, RunningPool};
use super::{Node, publisher, sources, vips};
use crate::burst::drain_shrinking;
use crate::fleet::FleetCommand;
use crate::health_table::PoolSpec;
use crate::selection::SelectionChange;
use crate::{FabricView, Listing, Origin, PoolName, Time};

/// A pool that is shown only because this host may write it comes after all that it runs.
const SHOWN_ONLY: Listing = Listing {
    origin: Origin::Fleet,
    rank: u64::MAX,
};

impl Node {
    pub(super) fn settle(&mut self, fabric: &impl FabricView, now: Time) {
        while let Some(name) = self.due.pools.pop_first() {
            self.update_pool(&name, fabric, now);
        }
        self.saved = Default::default();
        self.update_sources(now);
        if self.dataplane.settle(&mut self.health_table, fabric, now) {
            self.tenants_changed();
        }
        self.health_table.settle(fabric, now);
        (self.manual).settle(&mut self.health_table, &self.dataplane, now);
        self.dataplane.forward(self.health_table.take_commands(now));
        self.publish(now);

        let transitions = self.health_table.take_transitions();
        self.transitions.extend(drain_shrinking(transitions));
        let events = self.manual.events.drain(..);
        (self.actions).extend(events.map(|(id, event)| Action::Probe(id, event)));
        self.due
            .sources
            .extend(self.manual.changed_tenants.drain(..));
        if let Some(fleet) = &mut self.fleet {
            for &output in &self.settings.shared_outputs {
                let role = fleet.view.role(&self.settings.host, output);
                self.actions.extend(fleet.set_role(output, role));
            }
            let withdrawal = (fleet.offers).withdraw_inherited(&fleet.view.status().newer_pools);
            self.actions.extend(withdrawal.map(Action::Offer));
            let (state, checks) = (
                (&self.desired, &self.pools),
                (&self.health_table, &self.dataplane),
            );
            if fleet.report(state, checks, fabric, &mut self.actions, now) {
                self.vips.review_all();
            }
        }
        self.review_vips(now);
    }

    pub(super) fn review_vips(&mut self, now: Time) {
        let (fleet, is_drained) = (self.fleet.as_ref(), self.desired.is_host_drained());
        let node = vips::NodeParts {
            settings: &self.settings,
            is_drained,
            fleet,
            pool_state: |name: &PoolName| {
                let running = self.pools.get(name)?;
                let balanced = Some(running).filter(|it| self.settings.balancing.covers(&it.pool));
                publisher::local_state(balanced?, &self.health_table, fleet.map(|it| &it.view), now)
            },
        };
        self.vips.review(&node, &mut self.actions, now);
        let record = fleet.and_then(|_| self.vips.take_record(is_drained));
        (self.actions).extend(record.map(FleetCommand::SetAnnouncer).map(Action::Fleet));
    }

    /// What this host should be doing with the pool `name`, if anything.
    fn wanted_pool(&self, name: &PoolName) -> Option<RunningPool> {
        let configured = self.desired.pool(name);
        let tenant = configured.and_then(|(pool, _)| self.desired.tenant(&pool.tenant));
        let (Some((pool, listing)), Some(tenant)) = (configured, tenant) else {
            let writes = !self.settings.shared_outputs.is_empty();
            let fleet = self.fleet.as_ref().filter(|_| writes)?;
            let verdict = fleet.view.verdicts().get(name)?;
            return Some(RunningPool {
                pool: verdict.record.pool.clone(),
                tenant: self.desired.tenant(&verdict.record.pool.tenant).cloned(),
                listing: SHOWN_ONLY,
                roles: Roles::default(),
                verdict: Some(verdict.clone()),
            });
        };
        let alone = Roles {
            probe: true,
            balance: true,
            vote: false,
        };
        let (mut roles, verdict) = self.fleet.as_ref().map_or((alone, None), |fleet| {
            let name = match listing.origin {
                Origin::Fleet => fleet.offers.fleet_name(name),
                Origin::File | Origin::Api | Origin::Ovn => name,
            };
            (fleet.view).roles(name, (pool, listing), self.settings.balancing)
        });
        roles.balance &= self.settings.has_local_outputs;
        Some(RunningPool {
            pool: pool.clone(),
            tenant: Some(tenant.clone()),
            listing,
            roles,
            verdict,
        })
    }

    fn update_pool(&mut self, name: &PoolName, fabric: &impl FabricView, now: Time) {
        let new = self.wanted_pool(name);
        let old = self.pools.set(name, new.clone());
        let [was, is] = [&old, &new].map(|it| it.as_ref().filter(|it| it.roles.balance));
        (self.vips).replace_pool(was.map(|it| &*it.pool), is.map(|it| &*it.pool), now);
        match &new {
            Some(RunningPool {
                pool,
                tenant: Some(tenant),
                roles,
                ..
            }) if roles.probe => {
                let spec = PoolSpec {
                    pool: pool.clone(),
                    vni: tenant.vni,
                    send: tenant.send,
                    drained: self.all_drains(pool),
                };
                (self.health_table).put_pool(spec, self.saved.get(name), fabric, now);
            }
            _ => self.health_table.remove_pool(name),
        }
        let tenants = [&old, &new].map(|it| it.as_ref().and_then(|it| it.tenant.as_ref()));
        (self.due.sources).extend(tenants.iter().flatten().map(|it| it.name.clone()));
        let change = match tenants[0].map(Arc::as_ptr) == tenants[1].map(Arc::as_ptr) {
            true => SelectionChange::None,
            false => SelectionChange::Changed,
        };
        self.due.update(name.clone(), change);
        self.update_fleet_pool(name, old.as_ref(), new.as_ref());
    }

    /// Brings the votes and the offers up to date with a pool's new roles.
    fn update_fleet_pool(
        &mut self,
        name: &PoolName,
        old: Option<&RunningPool>,
        new: Option<&RunningPool>,
    ) {
        let Some(fleet) = &mut self.fleet else {
            return;
        };
        for (running, votes) in [(old, false), (new, true)] {
            let voting = running.filter(|it| it.roles.vote);
            if let Some(verdict) = voting.and_then(|it| it.verdict.as_ref()) {
                fleet.votes.assign(&verdict.record.pool.name, name, votes);
            }
        }
        let differs = fleet.view.compare(name, new);
        let verdict = fleet.view.verdicts().get(name).map(|it| &**it);
        let renamed_before = fleet.offers.running_name(name).cloned();
        let offers = (fleet.offers).update(
            (name, verdict),
            differs,
            &self.desired,
            self.settings.balancing,
        );
        self.actions.extend(offers.into_iter().map(Action::Offer));
        // The fleet's version of a pool that runs under another name depends on the same verdict.
        let renamed = renamed_before
            .into_iter()
            .chain(fleet.offers.running_name(name).cloned());
        self.due.pools.extend(renamed.filter(|it| it != name));
    }

    /// In a fleet, any tenant may be given a check at any moment, so all sources are kept ready.
    fn update_sources(&mut self, now: Time) {
        let mut names = std::mem::take(&mut self.due.sources);
        names.extend(self.manual.changed_tenants.drain(..));
        names.extend(self.data_rates.take_ended(now));
        let changes = names.into_iter().map(|name| {
            let rate = self.pools.probe_rate(&name) + self.manual.probe_rate(&name);
            let rate = self.data_rates.with_closing(&name, rate, now);
            let tenant = self
                .desired
                .tenant(&name)
                .filter(|tenant| match &self.fleet {
                    Some(fleet) => !fleet.presence.is_withheld(tenant.vni),
                    None => !rate.is_zero(),
                });
            let max_rate = self.settings.dataplane.max_rate;
            let wanted = tenant.and_then(|it| Some((it.vni, sources::wanted(it, rate, max_rate)?)));
            (name, wanted)
        });
        let changes = self.source_vnis.by_vni(changes.collect());
        self.dataplane.want(changes, now);
    }

    pub(super) fn publish(&mut self, now: Time) {
        for (name, change) in self.health_table.take_reviews() {
            self.due.update(name, change);
        }
        if self
            .fleet
            .as_mut()
            .is_some_and(|it| it.view.update_following(now))
        {
            for running in self.pools.listed(None).filter(|it| it.verdict.is_some()) {
                self.due
                    .update(running.pool.name.clone(), SelectionChange::None);
            }
        }
        let has_outputs =
            self.settings.has_local_outputs || !self.settings.shared_outputs.is_empty();
        for (name, change) in std::mem::take(&mut self.due.updates) {
            // The saved selection goes first, so that it seldom has a backend that an output has dropped.
            let table = has_outputs.then_some(&self.health_table);
            self.actions
                .extend(self.publisher.save(&name, change, table));
            let running = self.pools.get(&name);
            running.inspect(|it| self.vips.pool_changed(&it.pool));
            let views = (&self.health_table, self.fleet.as_ref().map(|it| &it.view));
            (self.publisher).publish((&name, running), change, views, &mut self.actions, now);
            let voting = running.filter(|it| it.roles.vote && change == SelectionChange::Changed);
            if let Some((fleet, verdict)) = self
                .fleet
                .as_mut()
                .zip(voting.and_then(|it| it.verdict.as_ref()))
            {
                fleet.votes.results_changed(&verdict.record.pool.name);
            }
            self.actions.push_back(Action::PoolChanged(name));
        }
    }
}
