//! More checks than `max_rate` or the CPU allows, in several tenants.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use evpulse_engine::health_table::{HealthTable, PoolSpec, TableCommand};
use evpulse_engine::message::{HEARTBEAT_TIMEOUT, Instance, ProberCommand};
use evpulse_engine::packet::{Flags, TcpSegment};
use evpulse_engine::prober::{Egress, Prober, Setup, Wire};
use evpulse_engine::{Check, Fabric, Location, Mac, Pool, Reason, SendMode, State, Time, Vni};

use crate::invariants::detection_bound;
use crate::world::{ms, tenant_settings};

const TICK: Duration = Duration::from_millis(5);

/// Backends on this host that answer at once. Each pool has a port of its own.
#[derive(Default)]
struct Backends {
    syns: Vec<(Vni, TcpSegment)>,
    silent_ports: BTreeSet<u16>,
}

impl Fabric for Backends {
    fn neighbour(&self, _: Vni, _: IpAddr) -> Option<Mac> {
        Some(Mac([2, 0, 0, 0, 0, 0x11]))
    }

    fn locate(&self, _: Vni, _: Mac) -> Option<Location> {
        Some(Location::Local(5))
    }
}

impl Wire for Backends {
    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool {
        if let (Egress::Port(vni), Some((segment, _))) = (egress, TcpSegment::parse(frame)) {
            (self.syns).extend((segment.flags == Flags::Syn).then_some((vni, segment)));
        }
        true
    }
}

struct Host {
    now: Time,
    health_table: HealthTable,
    prober: Prober,
    backends: Backends,
    pools: u16,
    /// The probes that the CPU allows in a tick.
    budget: usize,
    heartbeat: Time,
    stretches: BTreeMap<u32, f32>,
    /// The probes sent to each pool.
    sent: BTreeMap<u16, usize>,
    /// The pools in which a backend has stopped being up.
    left: BTreeSet<u16>,
}

fn vni(number: u32) -> Vni {
    Vni::new(number).expect("a VNI")
}

impl Host {
    fn new() -> Self {
        let (instance, now) = (Instance(1), Time::ZERO + ms(100_000));
        let setup = Setup {
            instance,
            key: [1; 16],
            epoch: Duration::ZERO,
        };
        Self {
            now,
            health_table: HealthTable::new(instance),
            prober: Prober::new(setup, now),
            backends: Backends::default(),
            pools: 0,
            budget: usize::MAX,
            heartbeat: now,
            stretches: BTreeMap::new(),
            sent: BTreeMap::new(),
            left: BTreeSet::new(),
        }
    }

    fn command(&mut self, command: ProberCommand) {
        self.prober.apply(command, self.now, &mut self.backends);
    }

    /// Gives the port of the new pool.
    fn add_pool(&mut self, tenant: u32, size: u32, check: Check) -> u16 {
        self.pools += 1;
        let address = |n| SocketAddr::new(Ipv4Addr::from_bits(0xc612_0000 + n).into(), self.pools);
        let pool = Pool::new(
            self.pools.to_string().into(),
            "".into(),
            (0..size).map(address),
        );
        let checks = vec![check];
        let spec = PoolSpec {
            pool: Pool { checks, ..pool }.into(),
            vni: vni(tenant),
            send: SendMode::Port,
            drained: BTreeSet::new(),
        };
        let settings = tenant_settings(SendMode::Port, Time::ZERO);
        self.command(ProberCommand::Tenant(vni(tenant), Box::new(settings)));
        self.health_table.set_ready(vni(tenant), true, self.now);
        (self.health_table).put_pool(spec, None, &self.backends, self.now);
        self.pools
    }

    fn allow_cpu_for(&mut self, probes_per_second: usize) {
        self.budget = probes_per_second * TICK.as_millis() as usize / 1000;
    }

    /// Fails if the heartbeat stops.
    fn run(&mut self, span: Duration) {
        self.sent.clear();
        for _ in 0..span.as_millis() / TICK.as_millis() {
            self.now = self.now + TICK;
            self.tick();
            assert!(self.now.since(self.heartbeat) <= HEARTBEAT_TIMEOUT);
        }
    }

    fn tick(&mut self) {
        let now = self.now;
        self.health_table.settle(&self.backends, now);
        for command in self.health_table.take_commands(now) {
            if let TableCommand::Prober(command) = command {
                self.command(command);
            }
        }
        self.prober.expire(now, &mut self.backends, |_, _| 0);
        self.prober.transmit(now, self.budget, &mut self.backends);
        self.prober.transmitted(now, true);
        for (vni, syn) in std::mem::take(&mut self.backends.syns) {
            *self.sent.entry(syn.to_port).or_default() += 1;
            if !self.backends.silent_ports.contains(&syn.to_port) {
                let reply = syn.reply(Flags::SynAck, 1).frame();
                (self.prober).receive_from_port(vni, &reply, now, &mut self.backends);
            }
        }
        if let Some(batch) = self.prober.report_batch(now) {
            self.health_table.read(&batch, now);
            self.heartbeat = batch.progress.unwrap_or(self.heartbeat);
            self.stretches = batch
                .stretches
                .iter()
                .map(|it| (it.0.get(), it.1))
                .collect();
        }
        self.health_table.take_reviews();
        let transitions = self.health_table.take_transitions().into_iter();
        let left = transitions.filter(|it| it.from.state() == State::Up);
        self.left.extend(left.map(|it| it.address.port()));
    }

    fn count(&self, pool: u16, reason: Reason) -> usize {
        let view = self.health_table.pool(&pool.to_string(), self.now);
        let backends = view.expect("a pool").backends.into_iter();
        backends.filter(|it| it.reason == reason).count()
    }

    /// By how much the pool's intervals were stretched in the last run, which should have sent `due`.
    fn stretch(&self, pool: u16, due: usize) -> f32 {
        due as f32 / self.sent[&pool] as f32
    }
}

#[track_caller]
fn assert_near(value: f32, expected: f32) {
    assert!((value / expected - 1.0).abs() < 0.1, "{value}");
}

#[test]
fn a_first_round_takes_what_max_rate_allows_and_stops_neither_heartbeat_nor_other_checks() {
    let mut host = Host::new();
    host.command(ProberCommand::Limit(500));
    let old = host.add_pool(1, 100, Check::default());
    host.run(ms(2000));
    let new = host.add_pool(1, 6000, Check::tcp(ms(60_000)));
    host.run(ms(10_000));
    assert_near(host.sent.values().sum::<usize>() as f32, 5000.0);
    assert!(host.stretch(old, 1000) < 1.25);

    // A few new backends wait for no first round, in its tenant or in another.
    let small = [1, 2].map(|tenant| host.add_pool(tenant, 4, Check::tcp(ms(60_000))));
    host.run(ms(100));
    assert_eq!(small.map(|it| host.count(it, Reason::Ok)), [4, 4]);

    host.run(ms(8000));
    assert_eq!(host.count(new, Reason::Ok), 6000);
    assert_eq!(host.left, [].into());
}

#[test]
fn a_first_round_that_is_held_up_for_long_shows_as_a_stretch() {
    let mut host = Host::new();
    host.command(ProberCommand::Limit(100));
    host.add_pool(1, 2000, Check::tcp(ms(20_000)));
    host.run(ms(15_000));
    assert!(host.stretches[&1] > 1.5);
}

#[test]
fn with_half_the_cpu_all_intervals_double_and_the_status_says_so_while_it_lasts() {
    let mut host = Host::new();
    let sizes = [(50, 100), (500, 1000), (5000, 5000)];
    let pools = sizes.map(|(size, interval)| host.add_pool(1, size, Check::tcp(ms(interval))));
    host.run(ms(5000));
    assert_eq!(host.stretches, [].into());

    host.allow_cpu_for(1000);
    host.run(ms(20_000));
    host.run(ms(20_000));
    for (pool, due) in pools.into_iter().zip([10_000, 10_000, 20_000]) {
        assert_near(host.stretch(pool, due), 2.0);
    }
    assert_near(host.stretches[&1], 2.0);

    host.budget = usize::MAX;
    host.run(ms(3000));
    assert_eq!((host.stretches, host.left), ([].into(), [].into()));
}

#[test]
fn a_tenant_that_asks_for_ten_times_the_cpu_delays_no_other() {
    let mut host = Host::new();
    host.allow_cpu_for(1000);
    let small = [2, 3, 4].map(|tenant| host.add_pool(tenant, 100, Check::default()));
    let large = host.add_pool(1, 7000, Check::default());
    host.run(ms(15_000));
    host.run(ms(10_000));
    for pool in small {
        assert_eq!(host.sent[&pool], 1000);
    }
    assert_eq!(Vec::from_iter(host.stretches.keys()), [&1]);
    assert_near(host.stretches[&1], 10.0);
    // Its `max_age` is not stretched.
    assert_eq!(host.left, [large].into());
    assert_eq!(host.count(large, Reason::Timeout), 0);
}

#[test]
fn many_small_tenants_do_not_expire_a_large_one() {
    let mut host = Host::new();
    host.add_pool(1, 1000, Check::default());
    for tenant in 2..22 {
        host.add_pool(tenant, 50, Check::default());
    }
    host.run(ms(3000));
    host.allow_cpu_for(1000);
    host.run(ms(30_000));
    assert_eq!((host.stretches.len(), host.left), (21, [].into()));
}

#[test]
fn retries_go_before_regular_checks() {
    let mut host = Host::new();
    let failing = host.add_pool(1, 10, Check::default());
    host.add_pool(1, 1990, Check::default());
    host.run(ms(3000));
    host.allow_cpu_for(1000);
    host.run(ms(10_000));
    host.backends.silent_ports.insert(failing);
    // Only the first failed check waits for a stretched interval.
    host.run(detection_bound(&Check::default()) + ms(1100));
    assert_eq!(host.count(failing, Reason::Timeout), 10);
    assert_eq!(host.left, [failing].into());
}

#[test]
fn retries_without_end_expire_no_healthy_backend() {
    let mut host = Host::new();
    let (timeout, retry, fall) = (ms(10), ms(10), u8::MAX);
    let check = Check {
        timeout,
        retry,
        fall,
        ..Check::default()
    };
    let failing = host.add_pool(1, 400, check);
    host.add_pool(1, 400, Check::default());
    host.command(ProberCommand::Limit(1000));
    host.run(ms(3000));
    host.backends.silent_ports.insert(failing);
    host.run(ms(20_000));
    assert!(host.sent[&failing] > 10_000);
    assert!(host.left.is_subset(&[failing].into()));
}

#[test]
fn the_lowest_max_rate_keeps_the_heartbeat_and_a_loop_that_sends_nothing_does_not() {
    let mut host = Host::new();
    host.command(ProberCommand::Limit(1));
    host.add_pool(1, 50, Check::tcp(ms(60_000)));
    host.run(ms(30_000));
    host.budget = 0;
    for _ in 0..1200 {
        host.now = host.now + TICK;
        host.tick();
    }
    assert!(host.now.since(host.heartbeat) > HEARTBEAT_TIMEOUT);
}
