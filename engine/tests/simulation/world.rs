//! A health table and a prober, driven as the daemon drives them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use evpulse_engine::health_table::{BackendView, HealthTable, Order, PoolSpec};
use evpulse_engine::message::{
    Instance, Notice, ProberCommand, ReportBatch, Route, Stage, Tally, TenantSettings,
};
use evpulse_engine::packet::Segment;
use evpulse_engine::prober::{Prober, Setup};
use evpulse_engine::selection::{Selection, Target};
use evpulse_engine::{Check, Hop, Mac, Policy, Reason, SendMode, Time, Vteps};

use crate::network::{Backend, HOP, Network, SOURCE, VNI, vtep};

/// How long a message takes from one thread to the other.
pub const LATENCY: Duration = Duration::from_millis(2);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub struct World {
    pub network: Network,
    pub health_table: HealthTable,
    prober: Prober,
    pub pools: Vec<PoolSpec>,
    /// What an output was last given.
    pub published: Vec<Selection>,
    /// The replies that the prober has been handed, with their times of arrival.
    pub delivered: Vec<(Time, usize, Segment)>,
    pub prober_frozen_until: Time,
    pub board_frozen_until: Time,
    /// The rings drop every reply until then.
    pub overflowing_until: Time,
    /// As of the last report batch.
    pub tally: Tally,
    losses: u64,
    plans: VecDeque<(Time, ProberCommand)>,
    report_batches: VecDeque<(Time, ReportBatch)>,
    runs: u8,
}

/// A pool of all the backends.
pub fn pool(backends: &[Backend], check: Check, send: SendMode) -> PoolSpec {
    let target = |backend: &Backend| Target {
        address: backend.address,
        weight: 1,
    };
    PoolSpec {
        name: "web".into(),
        vni: VNI,
        send,
        targets: backends.iter().map(target).collect(),
        macs: Vec::new(),
        check: Some(check),
        when_empty: Policy::Reject,
        when_stale: Policy::Reject,
        drained: BTreeSet::new(),
        disabled: BTreeSet::new(),
    }
}

fn halves(run: u8, now: Time) -> (HealthTable, Prober) {
    let instance = Instance(run.into());
    let setup = Setup {
        instance,
        key: [run; 16],
        epoch: Duration::ZERO,
    };
    (HealthTable::new(instance), Prober::new(setup, now))
}

impl World {
    pub fn new(seed: u64, backends: Vec<Backend>, pools: Vec<PoolSpec>) -> Self {
        let network = Network::new(seed, backends);
        let (health_table, prober) = halves(0, network.now);
        let mut world = Self {
            network,
            health_table,
            prober,
            pools,
            published: Vec::new(),
            delivered: Vec::new(),
            prober_frozen_until: Time::ZERO,
            board_frozen_until: Time::ZERO,
            overflowing_until: Time::ZERO,
            tally: Tally::default(),
            losses: 0,
            plans: VecDeque::new(),
            report_batches: VecDeque::new(),
            runs: 0,
        };
        world.restart();
        world
    }

    pub fn now(&self) -> Time {
        self.network.now
    }

    /// Kills the daemon and starts another. The old one's report batches stay in the channel.
    pub fn restart(&mut self) {
        let (now, memories) = (self.now(), self.health_table.memories());
        self.runs += 1;
        (self.health_table, self.prober) = halves(self.runs, now);
        self.plans.clear();
        self.health_table
            .configure(self.pools.clone(), &memories, &self.network, now);
        let route = Route {
            source: vtep(1),
            hops: vec![HOP, Hop { nic: 3, ..HOP }],
        };
        for host in 2..=4 {
            self.plans
                .push_back((now, ProberCommand::Route(vtep(host), Some(route.clone()))));
        }
        self.advertise(now);
        self.health_table.set_ready(VNI, true, now);
        self.settle();
    }

    pub fn advertise(&mut self, spread_by: Time) {
        let plan = TenantSettings {
            source: SOURCE,
            stage: Stage::Probing { spread_by },
            send: self.pools[0].send,
            udp_port: 4789,
            local: Some(vtep(1)),
            flood: Vteps::default(),
            trusted: Vteps::default(),
            peers: None,
            filtered: true,
            impaired: false,
        };
        self.plans
            .push_back((self.now(), ProberCommand::Tenant(VNI, Box::new(plan))));
    }

    pub fn reload(&mut self) {
        self.health_table
            .configure(self.pools.clone(), &[], &self.network, self.network.now);
        self.settle();
    }

    /// Changes a backend, and tells the health table as netlink would.
    pub fn change(&mut self, place: usize, change: impl FnOnce(&mut Backend)) {
        let (now, backend) = (self.now(), &mut self.network.backends[place]);
        let old_mac: Mac = backend.mac;
        change(backend);
        let ip = backend.address.ip();
        self.health_table
            .neighbour_changed(VNI, ip, &self.network, now);
        self.health_table
            .mac_changed(VNI, old_mac, &self.network, now);
        self.settle();
    }

    pub fn backends(&self) -> Vec<BackendView> {
        self.health_table
            .pool(0, self.now())
            .expect("a pool")
            .backends
    }

    pub fn reasons(&self) -> Vec<Reason> {
        self.backends()
            .iter()
            .map(|backend| backend.reason)
            .collect()
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now() + span;
        while self.now() < end {
            self.step(end);
        }
    }

    /// Goes to the next event, or to `end`.
    pub fn step(&mut self, end: Time) {
        let arrival = self.network.arrivals.keys().next().map(|key| key.0);
        let prober = [
            Some(self.prober.next_wake()),
            arrival,
            self.plans.front().map(|plan| plan.0),
        ];
        let health_table = [
            self.health_table.next_wake(),
            self.report_batches
                .front()
                .map(|report_batch| report_batch.0),
        ];
        let prober = prober
            .into_iter()
            .flatten()
            .map(|at| at.max(self.prober_frozen_until));
        let health_table = health_table
            .into_iter()
            .flatten()
            .map(|at| at.max(self.board_frozen_until));
        let now = prober
            .chain(health_table)
            .fold(end, Time::min)
            .max(self.now());
        self.network.now = now;
        if now >= self.prober_frozen_until {
            self.probe(now);
        }
        if now >= self.board_frozen_until {
            self.control(now);
        }
    }

    fn probe(&mut self, now: Time) {
        while let Some((_, plan)) = self.plans.pop_front_if(|plan| plan.0 <= now) {
            self.prober.apply(plan, now, &mut self.network);
        }
        while let Some(entry) = self
            .network
            .arrivals
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
        {
            let ((at, _), arrival) = entry.remove_entry();
            if at < self.overflowing_until {
                self.losses += 1;
                continue;
            }
            self.delivered
                .extend(arrival.answers.map(|(place, reply)| (at, place, reply)));
            match arrival.at_nic {
                true => self
                    .prober
                    .receive_from_nic(&arrival.frame, at, now, &mut self.network),
                false => self
                    .prober
                    .receive_from_port(VNI, &arrival.frame, now, &mut self.network),
            }
        }
        self.prober
            .expire(now, &mut self.network, |_, _| self.losses);
        self.prober.transmit(now, 128, &mut self.network);
        self.prober.transmitted(now, true);
        self.report_batches.extend(
            self.prober
                .report_batch(now)
                .map(|report_batch| (now + LATENCY, report_batch)),
        );
    }

    fn control(&mut self, now: Time) {
        while let Some((_, report_batch)) = self
            .report_batches
            .pop_front_if(|report_batch| report_batch.0 <= now)
        {
            self.health_table.read(&report_batch, now);
            self.tally = report_batch.tally;
            for notice in report_batch.notices {
                if let Notice::Heard(news) = notice {
                    self.health_table.heard(news, &self.network, now);
                }
            }
        }
        self.settle();
    }

    pub fn settle(&mut self) {
        if self.health_table.settle(self.now()) {
            self.published = self.health_table.selections();
        }
        self.health_table.transitions();
        for order in self.health_table.orders(self.network.now) {
            if let Order::ProberCommand(plan) = order {
                self.plans.push_back((self.now() + LATENCY, plan));
            }
        }
    }
}
