//! The reading half of the engine: the config, the fabric and the prober's reports go in; orders
//! and selections come out.
//!
//! Pools list monitors, and monitors belong to hosts. A host is one address in one tenant, and is
//! what gets resolved to a path. After any input, call [`HealthTable::settle`] and carry out
//! [`HealthTable::orders`].

mod hosts;
mod monitors;
mod pools;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use slab::Slab;

use self::hosts::Host;
use self::monitors::Monitor;
use self::pools::Pool;
pub use self::pools::{PoolSpec, SavedSelection};
pub use self::view::{BackendView, PoolView};
use crate::message::{Instance, ProberCommand};
use crate::rate::Rate;
use crate::tables::Owners;
use crate::timetable::Timetable;
use crate::{Check, Generation, Location, Mac, Map, Reason, Time, Vni, first_round};

type HostId = u32;
type MonitorId = u32;
type PoolId = u32;

/// Results are treated as expired this much early, so that outputs have let go of them in time.
const EXPIRY_MARGIN: Duration = Duration::from_millis(200);

const CROWD: usize = 64;

/// The kernel's tables, as far as the health table needs them.
pub trait Fabric {
    /// The MAC that a Type-2 route gives this address.
    fn neighbour(&self, vni: Vni, ip: IpAddr) -> Option<Mac>;
    fn locate(&self, vni: Vni, mac: Mac) -> Option<Location>;
}

#[derive(Clone, Debug)]
pub enum Order {
    /// For the prober. The filter must admit a [`ProberCommand::Session`]'s backend first.
    ProberCommand(ProberCommand),
    /// The filter should no longer admit this backend.
    Forget(Vni, SocketAddr),
}

/// A monitor has a new reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transition {
    pub vni: Vni,
    pub address: SocketAddr,
    /// What tells the monitor from others of that address.
    pub check: Check,
    pub from: Reason,
    pub to: Reason,
}

pub struct HealthTable {
    instance: Instance,
    /// Every definition and every path gets the next one, so that a reused session id misleads nobody.
    pub(crate) generation: Generation,
    /// Tenants whose source is advertised.
    ready: BTreeSet<Vni>,
    /// Netlink events were lost, so a missing path may not be missing.
    suspect: bool,

    hosts: Slab<Host>,
    hosts_by_ip: BTreeMap<Vni, Map<IpAddr, HostId>>,
    hosts_by_mac: BTreeSet<(Vni, Mac, HostId)>,
    questions: Timetable,
    question_limit: Rate,

    monitors: Slab<Monitor>,
    /// The monitor of each session.
    sessions: Owners,

    pools: Slab<Pool>,
    /// The pools in the order of the config.
    listed: Vec<PoolId>,
    reviews: Timetable,
    /// The pools have been configured anew since the last [`HealthTable::settle`].
    relisted: bool,

    /// When the first probes of the last crowd of new sessions will have gone.
    round_ends: Time,
    orders: Vec<Order>,
    transitions: Vec<Transition>,
}

impl HealthTable {
    pub fn new(instance: Instance) -> Self {
        Self {
            instance,
            generation: Generation::default(),
            ready: BTreeSet::new(),
            suspect: false,
            hosts: Slab::new(),
            hosts_by_ip: BTreeMap::new(),
            hosts_by_mac: BTreeSet::new(),
            questions: Timetable::default(),
            // Each one is a broadcast to the whole tenant.
            question_limit: Rate::new(1000, 256),
            monitors: Slab::new(),
            sessions: Owners::default(),
            pools: Slab::new(),
            listed: Vec::new(),
            reviews: Timetable::default(),
            relisted: false,
            round_ends: Time::ZERO,
            orders: Vec::new(),
            transitions: Vec::new(),
        }
    }

    /// Does what is due: questions, expiry and selection. True if any pool's selection changed, be
    /// it only its lease.
    pub fn settle(&mut self, now: Time) -> bool {
        while self.question_limit.ready_at() <= now
            && let Some((host, _)) = self.questions.pop(now)
        {
            self.question(host, now);
        }
        let mut changed = std::mem::take(&mut self.relisted);
        while let Some((pool, _)) = self.reviews.pop(now) {
            changed |= self.review(pool, now);
        }
        changed
    }

    /// When [`HealthTable::settle`] next has work.
    pub fn next_wake(&self) -> Option<Time> {
        let question = self.questions.earliest();
        let question = question.map(|due| self.question_limit.pace(due));
        question.into_iter().chain(self.reviews.earliest()).min()
    }

    /// What is to be done, in order.
    pub fn orders(&mut self, now: Time) -> Vec<Order> {
        let mut orders = std::mem::take(&mut self.orders);
        let starts =
            |order: &&Order| matches!(order, Order::ProberCommand(ProberCommand::Session(..)));
        let count = orders.iter().filter(starts).count();
        let mut window = first_round(count);
        // Crowds that come one after another share a round. A few movers need not wait for it.
        if count > CROWD {
            window = (window + self.round_ends.since(now)).min(first_round(usize::MAX));
            self.round_ends = now + window;
        }
        for order in &mut orders {
            if let Order::ProberCommand(ProberCommand::Session(_, session)) = order {
                session.within = window;
            }
        }
        orders
    }

    pub fn transitions(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.transitions)
    }

    fn next_generation(&mut self) -> Generation {
        self.generation = self.generation.next();
        self.generation
    }
}
