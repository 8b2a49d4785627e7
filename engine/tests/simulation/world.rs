//! A health table and a prober, driven as the daemon drives them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use evpulse_engine::health_table::{BackendView, HealthTable, PoolSpec, TableCommand};
use evpulse_engine::message::{
    HostFault, Instance, Notice, ProberCommand, ReportBatch, Route, Stage, Tally, TenantSettings,
};
use evpulse_engine::packet::{Envelope, Flags, TcpSegment};
use evpulse_engine::prober::{Prober, ResetReply, Setup};
use evpulse_engine::selection::{SavedSelection, Selection, Target};
use evpulse_engine::{Check, Hop, Mac, Pool, PoolName, Prefix, Reason, SendMode, Time, Vteps};

use crate::network::{Arrival, Backend, HOP, Network, SOURCE, VNI, vtep};
use crate::router::{L3VNI, own_end};

/// How long a message takes from one thread to the other.
pub const LATENCY: Duration = Duration::from_millis(2);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub struct World {
    pub network: Network,
    pub health_table: HealthTable,
    pub prober: Prober,
    pub pools: Vec<TestPool>,
    /// What an output was last given.
    pub published: Vec<Selection>,
    /// The replies that the prober has been handed, with their times of arrival.
    pub delivered: Vec<(Time, usize, TcpSegment)>,
    pub prober_frozen_until: Time,
    pub control_frozen_until: Time,
    /// The rings drop every reply until then.
    pub overflowing_until: Time,
    /// The filter answers every SYN-ACK from the fabric by itself, whatever its token.
    pub filter_resets: bool,
    /// As of the last report batch.
    pub tally: Tally,
    pub host_faults: Vec<HostFault>,
    losses: u64,
    commands: VecDeque<(Time, ProberCommand)>,
    report_batches: VecDeque<(Time, ReportBatch)>,
    /// The pools that the health table has.
    configured: BTreeSet<PoolName>,
    runs: u8,
}

/// A pool, and how its tenant sends.
#[derive(Clone)]
pub struct TestPool {
    pub pool: Pool,
    pub send: SendMode,
}

impl TestPool {
    pub fn index_of(&self, target: &Target) -> Option<usize> {
        (self.pool.backends.iter()).position(|it| it.address() == target.address)
    }
}

/// A pool of all the backends.
pub fn pool(backends: &[Backend], check: Check, send: SendMode) -> TestPool {
    let addresses = backends.iter().map(|backend| backend.address);
    let pool = Pool {
        checks: vec![check],
        ..Pool::new("web".into(), "blue".into(), addresses)
    };
    TestPool { pool, send }
}

pub fn tenant_settings(send: SendMode, spread_by: Time) -> TenantSettings {
    TenantSettings {
        source: SOURCE,
        stage: Stage::Probing { spread_by },
        send,
        udp_port: 4789,
        l3vni: Some(own_end(L3VNI)),
        local: Some(vtep(1)),
        flood: Vteps::default(),
        trusted: Vteps::default(),
        peers: None,
        filtered: true,
        impaired: false,
    }
}

fn reset_reply(arrival: &Arrival, at: Time) -> Option<ResetReply> {
    let (_, segment) = arrival.answers.filter(|it| it.1.flags == Flags::SynAck)?;
    let Envelope { from, vni, .. } = Envelope::parse(&arrival.frame)?;
    Some(ResetReply {
        at,
        vni,
        vtep: from,
        segment,
    })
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
    pub fn new(seed: u64, backends: Vec<Backend>, pools: Vec<TestPool>) -> Self {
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
            control_frozen_until: Time::ZERO,
            overflowing_until: Time::ZERO,
            filter_resets: false,
            tally: Tally::default(),
            host_faults: Vec::new(),
            losses: 0,
            commands: VecDeque::new(),
            report_batches: VecDeque::new(),
            configured: BTreeSet::new(),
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
        let handovers = self
            .configured
            .iter()
            .filter_map(|it| self.health_table.handover(it));
        let (now, saved) = (self.now(), Vec::from_iter(handovers.map(|it| it.saved())));
        self.runs += 1;
        (self.health_table, self.prober) = halves(self.runs, now);
        self.commands.clear();
        self.configure(&saved);
        let route = Route {
            source: vtep(1),
            hops: vec![HOP, Hop { nic: 3, ..HOP }],
            resets_in_xdp: true,
        };
        for host in 2..=4 {
            self.commands
                .push_back((now, ProberCommand::Route(vtep(host), Some(route.clone()))));
        }
        self.advertise(now);
        self.health_table.set_ready(VNI, true, now);
        self.settle();
    }

    pub fn advertise(&mut self, spread_by: Time) {
        self.set_tenant(tenant_settings(self.pools[0].send, spread_by));
    }

    pub fn set_tenant(&mut self, command: TenantSettings) {
        self.commands
            .push_back((self.now(), ProberCommand::Tenant(VNI, Box::new(command))));
    }

    fn configure(&mut self, saved: &[SavedSelection]) {
        for name in std::mem::take(&mut self.configured) {
            if self.pools.iter().all(|it| it.pool.name != name) {
                self.health_table.remove_pool(&name);
            }
        }
        for TestPool { pool, send } in self.pools.clone() {
            self.configured.insert(pool.name.clone());
            let saved = saved.iter().find(|saved| saved.pool == pool.name);
            let spec = PoolSpec {
                pool: pool.into(),
                vni: VNI,
                send,
                drained: BTreeSet::new(),
            };
            (self.health_table).put_pool(spec, saved, &self.network, self.network.now);
        }
    }

    pub fn reload(&mut self) {
        self.configure(&[]);
        self.settle();
    }

    /// Changes a backend, and tells the health table as netlink would.
    pub fn change(&mut self, place: usize, change: impl FnOnce(&mut Backend)) {
        let (now, backend) = (self.now(), &mut self.network.backends[place]);
        let old_mac: Mac = backend.mac;
        change(backend);
        let (ip, table) = (backend.address.ip(), &mut self.health_table);
        match backend.prefix_len {
            Some(length) => table.route_changed(VNI, Prefix::new(ip, length), &self.network, now),
            None => table.neighbour_changed(VNI, ip, &self.network, now),
        }
        self.health_table
            .mac_changed(VNI, old_mac, &self.network, now);
        self.settle();
    }

    pub fn backends(&self) -> Vec<BackendView> {
        self.health_table
            .pool(&self.pools[0].pool.name, self.now())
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
            self.commands.front().map(|command| command.0),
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
            .map(|at| at.max(self.control_frozen_until));
        let now = prober
            .chain(health_table)
            .fold(end, Time::min)
            .max(self.now());
        self.network.now = now;
        if now >= self.prober_frozen_until {
            self.probe(now);
        }
        if now >= self.control_frozen_until {
            self.control(now);
        }
    }

    fn probe(&mut self, now: Time) {
        while let Some((_, command)) = self.commands.pop_front_if(|command| command.0 <= now) {
            self.prober.apply(command, now, &mut self.network);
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
            if let Some(reply) = reset_reply(&arrival, at).filter(|_| self.filter_resets) {
                self.prober.receive_reset(&reply, now, &mut self.network);
                continue;
            }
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
            (self.tally, self.host_faults) = (report_batch.tally, report_batch.host_faults);
            for notice in report_batch.notices {
                let table = &mut self.health_table;
                match notice {
                    Notice::Heard(advert) => table.take_advert(advert, &self.network, now),
                    Notice::Solicited(vni, ip) => table.solicitation_sent(vni, ip),
                    Notice::AddressProbed(vni, ip) => table.address_probed(vni, ip, now),
                    _ => {}
                }
            }
        }
        self.settle();
    }

    pub fn settle(&mut self) {
        self.health_table.settle(&self.network, self.network.now);
        if !self.health_table.take_reviews().is_empty() {
            let names = self.pools.iter().map(|it| &it.pool.name);
            self.published = names
                .filter_map(|it| self.health_table.selection(it))
                .collect();
        }
        self.health_table.take_transitions();
        for command in self.health_table.take_commands(self.network.now) {
            if let TableCommand::Prober(command) = command {
                self.commands.push_back((self.now() + LATENCY, command));
            }
        }
    }
}
