//! What probes need before they can go: each tenant's source, and the filter on the uplinks.
//!
//! Whatever can wait for the kernel is a job, and its [`Completion`] comes back later. So a
//! kernel that is slow delays only the sources and NICs that are being set up.

mod backoff;
mod command;
mod link_wait;
mod nic;
mod routes;
mod source;
mod sources;
mod spare_wait;
mod teardown;
mod uplinks;
mod wanted;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

pub use self::command::*;
pub use self::link_wait::{
    LINK_WAIT_LIMIT, LinkQuery, LinkReading, LinkReport, LinkState, LinkWait,
};
pub use self::nic::NicState;
use self::source::Context;
use self::sources::Sources;
pub use self::teardown::{TEARDOWN_LIMIT, Teardown, TeardownStep, retaining_teardown_limit};
pub use self::uplinks::Uplinks;
pub use self::wanted::WantedSource;
use crate::burst::{drain_shrinking, pop_shrinking};
use crate::health_table::{HealthTable, TableCommand};
use crate::message::ProberCommand;
use crate::{DataplaneSettings, FabricChange, FabricView, Mac, SourceState, Time, Vni};

type Commands = VecDeque<Command>;

pub struct Dataplane {
    sources: Sources,
    uplinks: Uplinks,
    random: fastrand::Rng,
    commands: Commands,
    /// Netlink events were lost, and the view is not true again yet.
    view_is_suspect: bool,
    /// The health table has been told to take no path as withdrawn, because of an uplink's restart.
    keeps_paths: bool,
}

impl Dataplane {
    /// A monitor port of ours that no tenant wants was left by an earlier run, and is removed.
    pub fn new(seed: u64, fabric: &impl FabricView, now: Time) -> Self {
        Self {
            sources: Sources::new(fabric.ports(), now),
            uplinks: Uplinks::new(now),
            random: fastrand::Rng::with_seed(seed),
            commands: Commands::new(),
            view_is_suspect: false,
            keeps_paths: false,
        }
    }

    fn split<'a>(
        &'a mut self,
        health_table: &'a mut HealthTable,
        now: Time,
    ) -> (&'a mut Sources, Context<'a>) {
        let context = Context {
            health_table,
            uplinks: &mut self.uplinks,
            random: &mut self.random,
            commands: &mut self.commands,
            now,
        };
        (&mut self.sources, context)
    }

    pub fn configure(&mut self, settings: &DataplaneSettings, table: &mut HealthTable, now: Time) {
        let limit = ProberCommand::Limit(settings.max_rate);
        self.commands.push_back(Command::Prober(limit));
        if self.uplinks.configure(settings) {
            let (sources, mut context) = self.split(table, now);
            sources.pause_all(&mut context);
        }
    }

    /// Says, for some VNIs, which source this host should advertise there, if any.
    pub fn want(&mut self, wanted: BTreeMap<Vni, Option<WantedSource>>, now: Time) {
        let mut regrouped = false;
        for (vni, wanted) in wanted {
            regrouped |= self.uplinks.serve(vni, wanted.as_ref().map(|it| it.send));
            let before = self.sources.get(vni).and_then(|it| it.wanted()?.l3vni);
            regrouped |= before != wanted.as_ref().and_then(|it| it.l3vni);
            if wanted.as_ref().is_some_and(|it| it.carries_data) {
                self.uplinks.want_long_frames();
                self.uplinks.admit_data(vni, &mut self.commands);
            }
            self.sources.want(vni, wanted, now);
        }
        if regrouped {
            let l3vni = |vni| self.sources.get(vni)?.wanted()?.l3vni;
            let watched = self.uplinks.vnis().map(|vni| (vni, l3vni(vni)));
            self.commands.push_back(Command::Watch(watched.collect()));
        }
    }

    /// Call it before the health table hears of the change.
    pub fn fabric_changed(
        &mut self,
        change: FabricChange,
        table: &mut HealthTable,
        fabric: &impl FabricView,
        now: Time,
    ) {
        // Without its devices, a tenant's paths are unknown rather than withdrawn.
        if let FabricChange::Devices(vni) = change
            && fabric.devices(vni).is_err()
        {
            let (sources, mut context) = self.split(table, now);
            sources.pause(vni, &mut context);
        }
        if let FabricChange::Lost | FabricChange::Resynced = change {
            self.view_is_suspect = change == FabricChange::Lost;
        }
        self.sources.fabric_changed(change, now);
        self.uplinks.fabric_changed(change);
    }

    /// The prober heard `mac` claim the source's address `ip`, or speak with the source's MAC.
    pub fn address_conflict(&mut self, vni: Vni, ip: Option<IpAddr>, mac: Mac, now: Time) {
        let holder = match ip {
            Some(ip) => format!("{ip} belongs to {mac}, which claims it"),
            None => format!("another host is using {mac}"),
        };
        (self.sources).update(vni, |source| source.report_claim(holder, now));
    }

    /// A reply from the fabric reached a monitor port.
    pub fn bypassed(&mut self) {
        self.uplinks.bypassed();
    }

    pub fn complete(
        &mut self,
        completion: Completion,
        table: &mut HealthTable,
        fabric: &impl FabricView,
        now: Time,
    ) {
        let (sources, mut context) = self.split(table, now);
        match completion {
            Completion::SourceJob(vni, outcome) => {
                sources.update(vni, |source| source.complete(outcome, fabric, &mut context));
            }
            Completion::EntryRefused(vni, cause) => {
                sources.update(vni, |source| source.fail(cause, &mut context));
            }
            Completion::FilterJob(outcome) => self.uplinks.complete(outcome, now),
            Completion::Attached(nics) => self.uplinks.take_attached(nics),
            Completion::Link(reading) => self.uplinks.take_link(reading, &mut self.commands, now),
            Completion::Routes(routes) => self.uplinks.take_routes(routes, &mut self.commands),
        }
    }

    /// Takes the steps that are due. True if the state of a source or an uplink may have changed.
    pub fn settle(&mut self, table: &mut HealthTable, fabric: &impl FabricView, now: Time) -> bool {
        (self.uplinks).reserve(table.monitor_count(), &mut self.commands);
        let stepped = self.uplinks.next_wake().is_some_and(|due| due <= now);
        if stepped && self.uplinks.step(fabric, &mut self.commands, now) {
            self.sources.wake_all(now);
        }
        if stepped {
            self.keep_paths_during_restart(table, fabric, now);
        }
        let has_failed = stepped && self.uplinks.take_late_failure();
        let (sources, mut context) = self.split(table, now);
        if has_failed {
            sources.pause_all(&mut context);
        }
        sources.step(fabric, &mut context) || stepped
    }

    /// When the only uplink restarts, its BGP sessions end and take every path with them.
    fn keep_paths_during_restart(
        &mut self,
        table: &mut HealthTable,
        fabric: &impl FabricView,
        now: Time,
    ) {
        let kept = std::mem::replace(&mut self.keeps_paths, self.uplinks.may_have_lost_routes());
        if self.keeps_paths {
            table.suspect();
        } else if kept && !self.view_is_suspect {
            table.resynced(fabric, now);
        }
    }

    /// Queues the health table's commands behind those of the sources.
    pub fn forward(&mut self, commands: Vec<TableCommand>) {
        self.commands
            .extend(drain_shrinking(commands).map(|it| match it {
                TableCommand::Prober(command) => Command::Prober(command),
                TableCommand::Forget(vni, address) => {
                    Command::Filter(FilterChange::RemoveBackend(vni, address))
                }
            }));
    }

    pub fn poll(&mut self) -> Option<Command> {
        pop_shrinking(&mut self.commands)
    }

    pub fn next_wake(&self) -> Option<Time> {
        let wakes = [self.sources.next_wake(), self.uplinks.next_wake()];
        wakes.into_iter().flatten().min()
    }

    /// The state of the VNI's source and what holds it up. `None` if none is wanted.
    pub fn source(&self, vni: Vni) -> Option<(SourceState, Option<String>)> {
        self.sources.get(vni)?.state()
    }

    /// Every VNI in which the kernel may have rows of ours.
    pub fn vnis(&self) -> Vec<Vni> {
        self.sources.vnis()
    }

    pub fn uplinks(&self) -> &Uplinks {
        &self.uplinks
    }
}
