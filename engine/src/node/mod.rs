//! The whole control plane, as a state machine.
//!
//! Give it each [`Input`] with [`Node::handle`], carry out every [`Action`] that [`Node::poll`]
//! then gives, and send [`Input::Timer`] at [`Node::next_timer`]. An input marks the pools and
//! tenants that it concerns, and only those are looked at, so a change to one pool costs that pool.

mod desired;
mod drains;
mod fleet;
mod manual;
mod message;
mod pools;
mod publisher;
mod queries;
mod settle;
mod sources;
mod vips;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::desired::{Changed, DesiredState};
pub use self::drains::DrainUptake;
use self::fleet::FleetMember;
pub use self::fleet::FleetView;
use self::manual::ManualProbes;
pub use self::manual::{ProbeEvent, ProbeId, ProbeReading, ProbeRefusal, ProbeRequest};
pub use self::message::*;
use self::pools::RunningPools;
pub use self::pools::{Roles, RunningPool};
use self::publisher::Publisher;
use self::sources::{DataRates, SourceVnis};
use self::vips::Vips;
use crate::burst::pop_shrinking;
use crate::dataplane::Dataplane;
use crate::fleet::{FleetCommand, FleetUpdate};
use crate::health_table::{HealthTable, Transition};
use crate::message::{Instance, Notice, ReportBatch};
use crate::output::{Audience, PoolState, PoolUpdate, WriterRole};
use crate::selection::{SavedSelection, SelectionChange};
use crate::{ConfigChange, FabricChange, FabricView, Map, PoolName, TenantName, Time};

pub struct Node {
    settings: NodeSettings,
    desired: DesiredState,
    pools: RunningPools,
    health_table: HealthTable,
    dataplane: Dataplane,
    source_vnis: SourceVnis,
    data_rates: DataRates,
    fleet: Option<FleetMember>,
    manual: ManualProbes,
    publisher: Publisher,
    vips: Vips,
    /// What an earlier run left, until the first config has been taken.
    saved: Map<PoolName, SavedSelection>,
    due: Due,
    actions: VecDeque<Action>,
    /// They wait apart, since there can be one for each monitor and an action is far larger.
    transitions: VecDeque<Transition>,
}

/// What the inputs have left for the next settling.
#[derive(Default)]
struct Due {
    /// Pools whose definition, drains, tenant or verdict may have changed.
    pools: BTreeSet<PoolName>,
    /// Pools whose local outputs may need an update, with what is known to have changed.
    updates: BTreeMap<PoolName, SelectionChange>,
    /// Tenants whose source may have changed.
    sources: BTreeSet<TenantName>,
}

impl Due {
    fn update(&mut self, pool: PoolName, change: SelectionChange) {
        let known = self.updates.entry(pool).or_insert(change);
        *known = change.max(*known);
    }
}

impl Node {
    /// The first input must be the whole config. Its pools go on from those that are `saved`.
    pub fn new(
        instance: Instance,
        saved: Vec<SavedSelection>,
        fabric: &impl FabricView,
        now: Time,
    ) -> Self {
        Self {
            settings: NodeSettings::default(),
            desired: DesiredState::default(),
            pools: RunningPools::default(),
            health_table: HealthTable::new(instance),
            dataplane: Dataplane::new(instance.0, fabric, now),
            source_vnis: SourceVnis::default(),
            data_rates: DataRates::default(),
            fleet: None,
            manual: ManualProbes::default(),
            publisher: Publisher::default(),
            vips: Vips::default(),
            saved: saved.into_iter().map(|it| (it.pool.clone(), it)).collect(),
            due: Due::default(),
            actions: VecDeque::new(),
            transitions: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, input: Input<'_>, fabric: &impl FabricView, now: Time) {
        let table = &mut self.health_table;
        match input {
            Input::Configure(settings, changes) => self.configure(settings, changes, fabric, now),
            Input::Fabric(changes) => self.follow_fabric(changes, fabric, now),
            Input::Reports(batches) => batches
                .iter()
                .for_each(|it| self.read_reports(it, fabric, now)),
            Input::Completed(completion) => {
                self.dataplane.complete(completion, table, fabric, now);
                self.tenants_changed();
            }
            Input::Fleet(update) => self.follow_fleet(update, fabric, now),
            Input::SharedOutputs(outputs) => {
                if let Some(fleet) = &mut self.fleet {
                    fleet.set_outputs(outputs);
                }
            }
            Input::Vips(reports) => {
                for (id, report) in reports {
                    self.vips.take_report(id, report, now);
                }
            }
            Input::InForce(frontends) => self.vips.set_in_force(frontends),
            Input::HandOver => self.vips.hand_over(now),
            Input::StartProbe(id, request) => {
                let fleet = self.fleet.as_ref();
                let withheld = |vni| fleet.is_some_and(|it| it.presence.is_withheld(vni));
                (self.manual).start((id, request), &self.desired, withheld, (table, fabric), now);
            }
            Input::StopProbe(id) => self.manual.stop(id, table, now),
            Input::Timer => {}
            Input::Stop(grace) => return self.stop(grace, fabric, now),
        }
        self.settle(fabric, now);
    }

    pub fn poll(&mut self) -> Option<Action> {
        // Selections go first, since a long run of commands must not hold up a lease.
        pop_shrinking(&mut self.actions)
            .or_else(|| pop_shrinking(&mut self.transitions).map(Action::Transition))
            .or_else(|| self.dataplane.poll().map(Action::Dataplane))
    }

    pub fn next_timer(&self) -> Option<Time> {
        let timers = [
            self.health_table.next_wake(),
            self.dataplane.next_wake(),
            self.manual.next_wake(),
            self.data_rates.next_wake(),
            self.vips.next_wake(),
            self.fleet.as_ref().and_then(FleetMember::next_wake),
            (!self.due.sources.is_empty()).then_some(Time::ZERO),
        ];
        timers.into_iter().flatten().min()
    }

    fn configure(
        &mut self,
        settings: Option<NodeSettings>,
        changes: Vec<ConfigChange>,
        fabric: &impl FabricView,
        now: Time,
    ) {
        let (mut tenants, mut declared) = (BTreeSet::new(), BTreeSet::new());
        for change in changes {
            match self.desired.apply(change) {
                Changed::Tenant(name) => tenants.insert(name),
                Changed::Pool(name) => declared.insert(name),
                Changed::FleetDrains => continue,
                Changed::HostDrain => {
                    self.vips.host_changed();
                    continue;
                }
            };
        }
        if let Some(settings) = settings {
            self.set_settings(settings, now);
            declared.extend(self.desired.pool_names());
            tenants.extend(self.desired.tenants().map(|it| it.name.clone()));
        }
        if self.fleet.is_some() {
            let commands = declared.iter().flat_map(|name| {
                let drained = self.desired.drains(name).cloned().unwrap_or_default();
                [
                    FleetCommand::Declare(name.clone(), self.desired.own_pool(name).cloned()),
                    FleetCommand::SetDrains(name.clone(), drained),
                ]
            });
            self.actions.extend(commands.map(Action::Fleet));
        }
        self.due.pools.extend(declared);
        if !tenants.is_empty() {
            self.follow_tenants(tenants, fabric, now);
        }
    }

    fn set_settings(&mut self, settings: NodeSettings, now: Time) {
        (self.dataplane).configure(&settings.dataplane, &mut self.health_table, now);
        let session = settings.fleet.map(|it| it.session);
        if session.is_none() || session != self.settings.fleet.map(|it| it.session) {
            let known = session.map(|_| self.fleet_drains().clone());
            self.desired.fleet_drains.inherit(known.unwrap_or_default());
        }
        if let Some(old) = self
            .fleet
            .take_if(|it| Some(it.view.settings().session) != session)
        {
            for name in old.view.verdicts().keys() {
                let removal = PoolUpdate::Remove(name.clone());
                self.actions
                    .push_back(Action::Output(Audience::Shared, removal));
                self.due.pools.insert(name.clone());
            }
        }
        if let Some(fleet_settings) = settings.fleet {
            let fleet = (self.fleet).get_or_insert_with(|| FleetMember::new(fleet_settings));
            fleet.view.set_settings(fleet_settings);
            fleet.presence.configure(&settings);
            fleet.recheck_presence();
            fleet.forget_roles();
            let observers = FleetCommand::SetObservers(fleet_settings.observers);
            self.actions.push_back(Action::Fleet(observers));
            self.due.pools.extend(fleet.view.verdicts().keys().cloned());
        }
        self.vips.host_changed();
        self.settings = settings;
    }

    fn follow_tenants(
        &mut self,
        tenants: BTreeSet<TenantName>,
        fabric: &impl FabricView,
        now: Time,
    ) {
        let verdicts = self.fleet.iter().flat_map(|it| it.view.verdicts().values());
        let pools = self
            .desired
            .pools()
            .chain(verdicts.map(|it| &it.record.pool));
        let pools = pools.filter(|pool| tenants.contains(&pool.tenant));
        self.due.pools.extend(pools.map(|pool| pool.name.clone()));
        self.due.sources.extend(tenants);
        let any_mac = self.desired.tenants().filter(|it| it.any_mac);
        (self.health_table).set_any_mac(any_mac.map(|it| it.vni).collect());
        (self.manual).follow_tenants(&self.desired, (&mut self.health_table, fabric), now);
        if self.fleet.is_some() {
            let sources = self
                .desired
                .tenants()
                .filter_map(|it| Some((it.vni, it.source?)));
            (self.actions).push_back(Action::Fleet(FleetCommand::SetSources(sources.collect())));
        }
        self.withhold_sources(fabric);
        self.tenants_changed();
    }

    fn tenants_changed(&mut self) {
        self.actions.push_back(Action::TenantsChanged);
        self.fleet
            .iter_mut()
            .for_each(FleetMember::recheck_presence);
    }

    fn withhold_sources(&mut self, fabric: &impl FabricView) {
        if let Some(fleet) = &mut self.fleet {
            let changed = (fleet.presence).withhold(&self.desired, fleet.view.status(), fabric);
            self.due.sources.extend(changed);
        }
    }

    fn follow_fabric(&mut self, changes: Vec<FabricChange>, fabric: &impl FabricView, now: Time) {
        let table = &mut self.health_table;
        for change in changes {
            self.dataplane.fabric_changed(change, table, fabric, now);
            let vnis = match change {
                FabricChange::Devices(vni) | FabricChange::Vteps(vni) => vec![vni],
                FabricChange::Resynced => self.desired.tenants().map(|it| it.vni).collect(),
                _ => Vec::new(),
            };
            for vni in vnis.into_iter().filter(|&it| fabric.devices(it).is_ok()) {
                table.set_vtep_count(vni, fabric.known_vteps(vni).len(), now);
            }
            match change {
                FabricChange::Devices(vni) => table.tenant_changed(vni, fabric, now),
                FabricChange::Neighbour(vni, ip) => table.neighbour_changed(vni, ip, fabric, now),
                FabricChange::Mac(vni, mac) => table.mac_changed(vni, mac, fabric, now),
                FabricChange::Route(vni, prefix) => table.route_changed(vni, prefix, fabric, now),
                FabricChange::Lost => table.suspect(),
                FabricChange::Resynced => table.resynced(fabric, now),
                FabricChange::Vteps(_) | FabricChange::Underlay => {}
            }
        }
        // The view may have lost VTEPs in changes that are still to come.
        self.fleet
            .iter_mut()
            .for_each(FleetMember::recheck_presence);
    }

    fn read_reports(&mut self, batch: &ReportBatch, fabric: &impl FabricView, now: Time) {
        self.health_table.read(batch, now);
        if let Some((fleet, progress)) = self.fleet.as_mut().zip(batch.progress) {
            (self.actions).push_back(Action::Fleet(FleetCommand::Progress(progress)));
            fleet.recheck_presence();
        }
        for &notice in &batch.notices {
            match notice {
                Notice::Heard(advert) => self.health_table.take_advert(advert, fabric, now),
                Notice::Solicited(vni, ip) => self.health_table.solicitation_sent(vni, ip),
                Notice::AddressProbed(vni, ip) => self.health_table.address_probed(vni, ip, now),
                Notice::AddressConflict(vni, ip, mac) => {
                    self.dataplane.address_conflict(vni, ip, mac, now);
                }
                Notice::StrayClaim(vni, ip, mac) => {
                    let tenant = self.desired.tenant_with_vni(vni).map_or("", |it| &it.name);
                    tracing::warn!(
                        tenant, %vni,
                        "{mac} used the source's address {ip} but does not answer for it, so the source stays"
                    );
                }
                Notice::Bypassed => self.dataplane.bypassed(),
            }
        }
    }

    fn follow_fleet(&mut self, update: FleetUpdate, fabric: &impl FabricView, now: Time) {
        let Some(fleet) = &mut self.fleet else {
            return;
        };
        for (name, verdict) in update.verdicts {
            if !self.settings.shared_outputs.is_empty() {
                let update = match &verdict {
                    Some(verdict) => PoolUpdate::Put(publisher::shared_state(verdict)),
                    None => PoolUpdate::Remove(name.clone()),
                };
                self.actions
                    .push_back(Action::Output(Audience::Shared, update));
            }
            fleet.view.set_verdict(&name, verdict);
            self.due.pools.insert(name);
        }
        (self.due.pools).extend(self.desired.fleet_drains.follow(&update.status));
        self.vips.review_all();
        let old = fleet.view.set_status(update.status, now);
        let new = fleet.view.status();
        if new.has_joined && !(old.has_joined && old.newer_pools.is_subset(&new.newer_pools)) {
            fleet.offers.review_inherited();
        }
        let sources_changed = (&old.claims, old.unreachable) != (&new.claims, new.unreachable);
        if sources_changed || old.peer_vteps != new.peer_vteps {
            self.withhold_sources(fabric);
            self.tenants_changed();
        }
    }

    /// Local outputs get this host's own view. A shared output that no other host can take over is
    /// handed to `when_stale`, unless there is a grace.
    fn stop(&mut self, grace: Option<Duration>, fabric: &impl FabricView, now: Time) {
        self.fleet.iter_mut().for_each(|fleet| fleet.view.stop());
        self.settle(fabric, now);
        self.health_table.hand_over(grace, now);
        self.publish(now);
        self.vips.stop(grace.is_some());
        self.review_vips(now);
        let Some(FleetMember { view, .. }) = &self.fleet else {
            return;
        };
        let host = &self.settings.host;
        for &output in &self.settings.shared_outputs {
            if grace.is_some() || view.has_successor(host, output) {
                (self.actions).push_back(Action::Role(output, WriterRole::Standby));
            }
        }
        let lapsed = view.verdicts().values().map(|verdict| PoolState {
            selection: publisher::leased(verdict, Time::ZERO),
            ..publisher::shared_state(verdict)
        });
        let updates = lapsed.map(|state| Action::Output(Audience::Shared, PoolUpdate::Put(state)));
        self.actions.extend(updates);
    }
}
