//! The health table: pools, the fabric and the prober's reports go in, and commands and selections
//! come out.
//!
//! Pools list monitors, and monitors belong to hosts. A host is one address in one tenant, and is
//! what gets resolved to a path. After any input, call [`HealthTable::settle`] and carry out
//! [`HealthTable::take_commands`].

mod closing;
mod definitions;
mod doubts;
mod fair_queue;
mod hosts;
mod lists;
mod monitors;
mod pools;
mod reply_macs;
mod reports;
mod review;
mod sessions;
mod solicitations;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use self::closing::ClosingBackends;
use self::definitions::Definitions;
use self::doubts::OtherVteps;
use self::hosts::{BackendAddress, ConfiguredMac};
use self::monitors::Monitor;
use self::pools::CheckedPool;
pub use self::pools::PoolSpec;
use self::reports::SessionFindings;
use self::solicitations::Solicitations;
pub use self::view::{BackendView, CertificateView, PoolView};
use crate::message::{Instance, ProberCommand, SessionId};
use crate::selection::SelectionChange;
use crate::tables::{Arena, Owners, Sets, id};
use crate::timetable::Timetable;
use crate::{
    Check, DataFailure, Detail, Fabric, Generation, LARGE_BATCH, Mac, Map, PoolName, Reason, Time,
    Vni, first_round,
};

id!(HostId);
id!(PoolId);
id!(pub MonitorId);

/// Results are treated as expired this much early, so that outputs have let go of them in time.
const EXPIRY_MARGIN: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub enum TableCommand {
    /// The filter must admit a [`ProberCommand::Session`]'s backend first.
    Prober(ProberCommand),
    /// The filter should no longer admit this backend.
    Forget(Vni, SocketAddr),
}

/// A monitor of some pool has a new reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transition {
    pub vni: Vni,
    pub address: SocketAddr,
    pub check: Arc<Check>,
    /// Whether some pool has other checks of the backend, so that passing this one is not enough.
    pub is_in_list: bool,
    pub from: Reason,
    pub to: Reason,
    pub detail: Option<Detail>,
    pub failure: Option<DataFailure>,
}

pub struct HealthTable {
    instance: Instance,
    /// Every definition and every path gets the next one, so that a reused session id misleads nobody.
    pub(crate) generation: Generation,
    /// Tenants whose source is advertised.
    ready: BTreeSet<Vni>,
    /// Tenants whose backends may reply from any MAC.
    any_mac: BTreeSet<Vni>,
    /// Netlink events were lost, so a missing path may not be missing.
    suspect: bool,
    other_vteps: BTreeMap<Vni, OtherVteps>,

    hosts: Arena<HostId, BackendAddress>,
    hosts_by_ip: BTreeMap<Vni, BTreeMap<IpAddr, HostId>>,
    hosts_by_mac: BTreeSet<(Vni, Mac, HostId)>,
    configured_macs: Map<(Vni, IpAddr), ConfiguredMac>,
    solicitations: Solicitations,

    definitions: Definitions,
    monitors: Arena<MonitorId, Monitor>,
    /// The pools of each monitor that has several.
    monitor_pools: Sets<MonitorId, PoolId>,
    /// The monitor of each session.
    sessions: Owners,
    closing: ClosingBackends,
    /// Only sessions whose checks carry data have any.
    findings: Map<SessionId, SessionFindings>,

    pools: Arena<PoolId, CheckedPool>,
    pools_by_name: Map<PoolName, PoolId>,
    /// Pools that were removed or replaced. They keep their monitors until the next settling, so
    /// that a monitor which moves to another pool never stops.
    retired: Vec<PoolId>,
    /// When each pool is next reviewed because a verdict has changed, or else to renew its lease.
    changes_due: Timetable<PoolId>,
    renewals_due: Timetable<PoolId>,
    recoveries_paced_until: Time,
    /// How much longer than their results the selections stand, once the daemon is stopping.
    grace: Duration,

    /// When the first probes of the last large batch of sessions will have gone.
    start_window_ends: Time,
    commands: Vec<TableCommand>,
    transitions: Vec<Transition>,
    reviews: Vec<(PoolName, SelectionChange)>,
}

impl HealthTable {
    pub fn new(instance: Instance) -> Self {
        Self {
            instance,
            generation: Generation::default(),
            ready: BTreeSet::new(),
            any_mac: BTreeSet::new(),
            suspect: false,
            other_vteps: BTreeMap::new(),
            hosts: Arena::default(),
            hosts_by_ip: BTreeMap::new(),
            hosts_by_mac: BTreeSet::new(),
            configured_macs: Map::default(),
            solicitations: Solicitations::default(),
            definitions: Definitions::default(),
            monitors: Arena::default(),
            monitor_pools: Sets::default(),
            sessions: Owners::default(),
            closing: ClosingBackends::default(),
            findings: Map::default(),
            pools: Arena::default(),
            pools_by_name: Map::default(),
            retired: Vec::new(),
            changes_due: Timetable::default(),
            renewals_due: Timetable::default(),
            recoveries_paced_until: Time::ZERO,
            grace: Duration::ZERO,
            start_window_ends: Time::ZERO,
            commands: Vec::new(),
            transitions: Vec::new(),
            reviews: Vec::new(),
        }
    }

    /// Does what is due: solicitations, expiry and selection.
    pub fn settle(&mut self, fabric: &impl Fabric, now: Time) {
        self.release_retired(fabric, now);
        while let Some(host) = self.solicitations.next(now) {
            self.solicit(host, now);
        }
        while let Some(backend) = self.closing.pop(now) {
            self.forget_if_unused(backend);
        }
        self.review_due(now);
    }

    /// When [`HealthTable::settle`] next has work.
    pub fn next_wake(&self) -> Option<Time> {
        let wakes = [
            self.solicitations.next_wake(),
            self.closing.next_wake(),
            self.changes_due.earliest(),
            self.renewals_due.earliest(),
        ];
        wakes.into_iter().flatten().min()
    }

    /// What is to be done, in order.
    pub fn take_commands(&mut self, now: Time) -> Vec<TableCommand> {
        let mut commands = std::mem::take(&mut self.commands);
        let sessions = commands.iter_mut().filter_map(|command| match command {
            TableCommand::Prober(ProberCommand::Session(_, session)) => Some(session),
            _ => None,
        });
        let sessions: Vec<_> = sessions.collect();
        let mut window = first_round(sessions.len());
        // A few backends that have moved need not wait for a large batch.
        if sessions.len() > LARGE_BATCH {
            window = (window + self.start_window_ends.since(now)).min(first_round(usize::MAX));
            self.start_window_ends = now + window;
        }
        for session in sessions {
            session.within = window;
        }
        commands
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.transitions)
    }

    /// The pools that were reviewed, each with what that did to its selection. A review follows
    /// each change of a verdict, a drain or a definition.
    pub fn take_reviews(&mut self) -> Vec<(PoolName, SelectionChange)> {
        std::mem::take(&mut self.reviews)
    }

    fn command(&mut self, command: ProberCommand) {
        self.commands.push(TableCommand::Prober(command));
    }

    fn next_generation(&mut self) -> Generation {
        self.generation = self.generation.next();
        self.generation
    }
}
