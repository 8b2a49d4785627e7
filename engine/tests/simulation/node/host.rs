//! A node and a prober, connected as the daemon connects them, with an output that keeps what it is told.

mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::dataplane::Command;
use evpulse_engine::message::Instance;
use evpulse_engine::node::{Action, Balancing, HandoverChange, Input, Node, NodeSettings};
use evpulse_engine::output::{Audience, PoolState, PoolUpdate};
use evpulse_engine::packet::Envelope;
use evpulse_engine::prober::{Prober, Setup};
use evpulse_engine::selection::SavedSelection;
use evpulse_engine::vip::{VipId, VipOrder};
use evpulse_engine::{
    ConfigChange, FabricChange, Listing, Origin, Pool, PoolName, SendMode, SourceState, Tenant,
    Time, Vni,
};

use self::view::View;
use super::kernel::Kernel;
use crate::network::{Backend, Network, SOURCE, VNI};

pub const LISTING: Listing = Listing {
    origin: Origin::Api,
    rank: 0,
};

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn backends(count: u16) -> Vec<Backend> {
    (0..count)
        .map(|number| Backend::new(number, 2 + (number % 3) as u8))
        .collect()
}

pub fn tenant(name: &str, vni: Vni) -> Tenant {
    Tenant {
        name: name.into(),
        vni,
        source: Some(SOURCE),
        send: SendMode::Port,
        udp_port: None,
        any_vtep: false,
        any_mac: false,
        ingress: Vec::new(),
        mark: None,
        l3vni: None,
        snat: Vec::new(),
    }
}

/// A pool in `blue` of the backends with these numbers.
pub fn pool(name: &str, numbers: impl IntoIterator<Item = u16>) -> Pool {
    let addresses = numbers.into_iter().map(|it| Backend::new(it, 2).address);
    Pool::new(name.into(), "blue".into(), addresses)
}

pub fn put(pool: Pool) -> ConfigChange {
    ConfigChange::PutPool(Arc::new(pool), LISTING)
}

pub fn drain(pool: &str, numbers: impl IntoIterator<Item = u16>) -> ConfigChange {
    let addresses = numbers.into_iter().map(|it| Backend::new(it, 2).address);
    ConfigChange::SetDrains(pool.into(), addresses.collect())
}

pub fn balancing_alone() -> NodeSettings {
    NodeSettings {
        host: "hv1".into(),
        has_local_outputs: true,
        balancing: Balancing::AllPools,
        ..NodeSettings::default()
    }
}

pub struct Host {
    pub node: Node,
    pub kernel: Kernel,
    prober: Prober,
    settings: NodeSettings,
    /// Every change so far, which is the config that a restart reads.
    config: Vec<ConfigChange>,
    runs: u8,
    vteps: Option<u8>,
    pub local: BTreeMap<PoolName, PoolState>,
    pub shared: BTreeMap<PoolName, PoolState>,
    saved: BTreeMap<PoolName, SavedSelection>,
    pub vip_orders: BTreeMap<VipId, VipOrder>,
    /// Every action since a test last cleared it.
    pub actions: Vec<Action>,
}

fn start(run: u8, saved: Vec<SavedSelection>, kernel: &Kernel) -> (Node, Prober) {
    let (instance, now) = (Instance(run.into()), kernel.network.now);
    let setup = Setup {
        instance,
        key: [run; 16],
        epoch: Duration::ZERO,
    };
    (
        Node::new(instance, saved, kernel, now),
        Prober::new(setup, now),
    )
}

impl Host {
    /// It has the tenant `blue` beside `changes`, and has done nothing yet.
    pub fn new(network: Network, settings: NodeSettings, mut changes: Vec<ConfigChange>) -> Self {
        let kernel = Kernel::new(network);
        let (node, prober) = start(0, Vec::new(), &kernel);
        changes.insert(
            0,
            ConfigChange::PutTenant(Arc::new(tenant("blue", VNI)), LISTING),
        );
        let mut host = Self {
            node,
            kernel,
            prober,
            settings,
            config: changes,
            runs: 0,
            vteps: None,
            local: BTreeMap::new(),
            shared: BTreeMap::new(),
            saved: BTreeMap::new(),
            vip_orders: BTreeMap::new(),
            actions: Vec::new(),
        };
        host.restart();
        host
    }

    /// A host in no fleet, with the first results of its `pools`.
    pub fn running(
        seed: u64,
        backends: Vec<Backend>,
        pools: impl IntoIterator<Item = Pool>,
    ) -> Self {
        let changes = pools.into_iter().map(put).collect();
        let mut host = Self::new(Network::new(seed, backends), balancing_alone(), changes);
        host.run(seconds(8));
        host.actions.clear();
        host
    }

    pub fn now(&self) -> Time {
        self.kernel.network.now
    }

    /// Kills the daemon and starts another. The outputs keep what they have.
    pub fn restart(&mut self) {
        self.runs = self.runs.wrapping_add(1);
        self.kernel.forget_daemon();
        let saved = std::mem::take(&mut self.saved).into_values().collect();
        (self.node, self.prober) = start(self.runs, saved, &self.kernel);
        self.handle(Input::Configure(
            Some(self.settings.clone()),
            self.config.clone(),
        ));
    }

    pub fn configure(&mut self, changes: impl IntoIterator<Item = ConfigChange>) {
        let changes = Vec::from_iter(changes);
        self.config.extend(changes.clone());
        self.handle(Input::Configure(None, changes));
    }

    pub fn reload(&mut self, edit: impl FnOnce(&mut NodeSettings)) {
        edit(&mut self.settings);
        self.handle(Input::Configure(Some(self.settings.clone()), Vec::new()));
    }

    /// Changes a backend, and tells the node as netlink would.
    pub fn change(&mut self, number: u16, change: impl FnOnce(&mut Backend)) {
        let backend = &mut self.kernel.network.backends[usize::from(number)];
        change(backend);
        let (ip, mac) = (backend.address.ip(), backend.mac);
        self.handle(Input::Fabric(vec![
            FabricChange::Neighbour(VNI, ip),
            FabricChange::Mac(VNI, mac),
        ]));
    }

    /// Another host takes the source's MAC in a VNI, or gives it up.
    pub fn set_conflict(&mut self, vni: Vni, taken: bool) {
        self.kernel.conflicts.retain(|it| *it != vni);
        self.kernel.conflicts.extend(taken.then_some(vni));
        self.handle(Input::Fabric(vec![FabricChange::Mac(vni, SOURCE.mac)]));
    }

    /// From now on it knows this many VTEPs, its own included.
    pub fn set_vteps(&mut self, count: u8) {
        self.vteps = Some(count);
        self.handle(Input::Fabric(vec![FabricChange::Vteps(VNI)]));
    }

    pub fn handle(&mut self, input: Input<'_>) {
        let (now, kernel, vteps) = (self.now(), &self.kernel, self.vteps);
        self.node.handle(input, &View { kernel, vteps }, now);
        while let Some(action) = self.node.poll() {
            self.actions.push(action.clone());
            match action {
                Action::Dataplane(Command::Prober(command)) => {
                    self.prober.apply(command, now, &mut self.kernel.network);
                }
                Action::Dataplane(command) => self.kernel.execute(command),
                Action::Output(Audience::Local, update) => apply(&mut self.local, update),
                Action::Output(Audience::Shared, update) => apply(&mut self.shared, update),
                Action::Save(name, HandoverChange::Put(it)) => {
                    drop(self.saved.insert(name, it.saved()))
                }
                Action::Save(name, HandoverChange::Renew(until)) => {
                    self.saved.get_mut(&name).expect("it was put").until = until;
                }
                Action::Save(name, HandoverChange::Remove) => drop(self.saved.remove(&name)),
                Action::Vip(id, Some(order)) => drop(self.vip_orders.insert(id, order)),
                Action::Vip(id, None) => drop(self.vip_orders.remove(&id)),
                _ => {}
            }
        }
    }

    /// The numbers of the backends that the local output sends the pool's connections to.
    pub fn served(&self, pool: &str) -> Vec<u16> {
        served(&self.local[pool], self.now())
    }

    pub fn source_state(&self, tenant: &str) -> SourceState {
        self.node
            .source_state(self.node.tenant(tenant).expect("a tenant"))
            .0
    }

    /// The pools that an output or the saved selection has been told more of than a new lease.
    pub fn touched_pools(&self) -> BTreeSet<&str> {
        let names = self.actions.iter().filter_map(|action| match action {
            Action::Output(_, PoolUpdate::Renew(..))
            | Action::Save(_, HandoverChange::Renew(_)) => None,
            Action::Output(_, update) => Some(&**update.name()),
            Action::Save(name, _) => Some(&**name),
            _ => None,
        });
        names.collect()
    }

    pub fn run(&mut self, span: Duration) {
        self.run_checking(span, |_| {});
    }

    /// Calls `check` on both sides of every step, so that it sees each lease at its oldest.
    pub fn run_checking(&mut self, span: Duration, mut check: impl FnMut(&Self)) {
        let (end, mut steps_at_once) = (self.now() + span, 0);
        while self.now() < end {
            let network = &self.kernel.network;
            let events = [
                Some(self.prober.next_wake()),
                network.arrivals.keys().next().map(|key| key.0),
                self.kernel.next_completion(),
                self.node.next_timer(),
                (!self.kernel.changes.is_empty()).then_some(Time::ZERO),
            ];
            let next = events
                .into_iter()
                .flatten()
                .fold(end, Time::min)
                .max(self.now());
            steps_at_once = if next == self.now() {
                steps_at_once + 1
            } else {
                0
            };
            assert!(steps_at_once < 1000, "it never rests");
            self.kernel.network.now = next;
            check(self);
            self.step(next);
            check(self);
        }
    }

    fn step(&mut self, now: Time) {
        let reaches_port = self
            .kernel
            .links
            .iter()
            .any(|it| !it.has_filter || it.sockets.is_none());
        let (network, filtered) = (
            &mut self.kernel.network,
            self.kernel.filtered_sources.contains(&VNI),
        );
        while let Some(entry) = network
            .arrivals
            .first_entry()
            .filter(|it| it.key().0 <= now)
        {
            let arrival = entry.remove();
            match arrival.at_nic {
                true if reaches_port => {
                    let inner = Envelope::parse(&arrival.frame).expect("VXLAN").inner;
                    self.prober.receive_from_port(VNI, inner, now, network);
                }
                true if filtered => self
                    .prober
                    .receive_from_nic(&arrival.frame, now, now, network),
                true => {}
                false => self
                    .prober
                    .receive_from_port(VNI, &arrival.frame, now, network),
            }
        }
        self.prober.expire(now, network, |_, _| 0);
        self.prober.transmit(now, 128, network);
        self.prober.transmitted(now, true);
        if let Some(batch) = self.prober.report_batch(now) {
            self.handle(Input::Reports(&[batch]));
        }
        let completion = self.kernel.complete();
        if !self.kernel.changes.is_empty() {
            let changes = std::mem::take(&mut self.kernel.changes);
            self.handle(Input::Fabric(changes));
        }
        if let Some(completion) = completion {
            self.handle(Input::Completed(completion));
        }
        if self.node.next_timer().is_some_and(|due| due <= now) {
            self.handle(Input::Timer);
        }
    }
}

/// The numbers of the backends that take new connections, in order.
pub fn served(state: &PoolState, now: Time) -> Vec<u16> {
    let numbers = state
        .selection
        .served(now)
        .into_iter()
        .map(|it| match it.ip() {
            std::net::IpAddr::V4(ip) => ip.to_bits() as u16,
            std::net::IpAddr::V6(ip) => ip.to_bits() as u16,
        });
    Vec::from_iter(BTreeSet::from_iter(numbers))
}

fn apply(states: &mut BTreeMap<PoolName, PoolState>, update: PoolUpdate) {
    match update {
        PoolUpdate::Put(state) => drop(states.insert(state.pool.name.clone(), state)),
        PoolUpdate::Renew(name, leases) => states
            .get_mut(&name)
            .expect("it was put")
            .selection
            .renew(leases),
        PoolUpdate::Remove(name) => drop(states.remove(&name)),
    }
}
