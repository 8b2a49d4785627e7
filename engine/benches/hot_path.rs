//! What the engine spends on each check, in virtual time and with no I/O.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use evpulse_engine::health_table::{HealthTable, PoolSpec, TableCommand};
use evpulse_engine::message::{Instance, ProberCommand, Route, Stage, TenantSettings};
use evpulse_engine::packet::{Ends, Envelope, Flags, Frame, Outer, TcpSegment};
use evpulse_engine::prober::{Egress, Prober, Setup, Wire};
use evpulse_engine::{Fabric, Hop, Location, Mac, Pool, SendMode, Source, Time, Vni, Vteps};

const VNI: Vni = match Vni::new(10100) {
    Ok(vni) => vni,
    Err(_) => unreachable!(),
};
const SOURCE_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 250);
const SOURCE_MAC: Mac = Mac([2, 0x65, 0x76, 0, 0, 1]);
const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const REMOTE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const FIRST_BACKEND: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const UDP_PORT: u16 = 4789;
const HOP: Hop = Hop {
    nic: 2,
    vlan: None,
    source_mac: Mac([2, 0, 0, 0, 0, 1]),
    next_mac: Mac([2, 0, 0, 0, 0, 2]),
};
/// As in the daemon's probe loop.
const BATCH: usize = 64;
const POOL_SIZE: usize = 64;

/// Every address has a MAC of its own behind one VTEP.
struct OneRemoteHost(Vteps);

impl Fabric for OneRemoteHost {
    fn neighbour(&self, _: Vni, ip: IpAddr) -> Option<Mac> {
        let IpAddr::V4(ip) = ip else { return None };
        let [a, b, c, d] = ip.octets();
        Some(Mac([2, 1, a, b, c, d]))
    }

    fn locate(&self, _: Vni, _: Mac) -> Option<Location> {
        Some(Location::Remote(self.0.clone()))
    }
}

/// Frames copied back to back, as into a ring.
#[derive(Default)]
struct Ring {
    bytes: Vec<u8>,
    length: usize,
}

impl Wire for Ring {
    fn send(&mut self, _: Egress, frame: &[u8]) -> bool {
        self.length = frame.len();
        self.bytes.extend_from_slice(frame);
        true
    }
}

fn tunnelled(segment: &TcpSegment, from: Ipv4Addr, to: Ipv4Addr) -> Frame {
    let mut frame = segment.frame();
    frame.prepend_vxlan(VNI);
    frame.prepend_outer(&Outer {
        hop: HOP,
        ends: Ends::V4(from, to),
        udp_port: UDP_PORT,
        entropy: 0,
    });
    frame
}

fn parse(frame: &[u8]) -> TcpSegment {
    let envelope = Envelope::parse(frame).expect("a VXLAN frame");
    TcpSegment::parse(envelope.inner).expect("a TCP segment").0
}

fn answer(syn: TcpSegment) -> Frame {
    let reply = syn.reply(Flags::SynAck, 1);
    tunnelled(&reply, REMOTE, LOCAL)
}

/// The time that each half of the engine took over some checks.
#[derive(Default)]
struct Cost {
    checks: u64,
    prober: Duration,
    health_table: Duration,
}

/// Both halves of the engine, checking healthy backends in direct mode once a second.
struct Rig {
    health_table: HealthTable,
    prober: Prober,
    fabric: OneRemoteHost,
    ring: Ring,
    now: Time,
    probes: u64,
}

impl Rig {
    fn new(monitors: u32) -> Self {
        let (instance, now) = (Instance(1), Time::ZERO + Duration::from_secs(1000));
        let setup = Setup {
            instance,
            key: [7; 16],
            epoch: Duration::ZERO,
        };
        let (mut health_table, mut prober) = (HealthTable::new(instance), Prober::new(setup, now));
        let fabric = OneRemoteHost(Vteps::from_iter([REMOTE.into()]));
        health_table.set_ready(VNI, true, now);
        for pool in pools(monitors) {
            health_table.put_pool(pool, None, &fabric, now);
        }

        let tenant = TenantSettings {
            source: Source {
                mac: SOURCE_MAC,
                ipv4: Some(SOURCE_IP),
                ipv6: None,
            },
            stage: Stage::Probing { spread_by: now },
            send: SendMode::Direct,
            udp_port: UDP_PORT,
            l3vni: None,
            local: Some(LOCAL.into()),
            flood: fabric.0.clone(),
            trusted: Vteps::default(),
            peers: None,
            filtered: true,
            impaired: false,
        };
        let route = Route {
            source: LOCAL.into(),
            hops: vec![HOP],
            resets_in_xdp: true,
        };
        let mut ring = Ring::default();
        prober.apply(ProberCommand::Tenant(VNI, Box::new(tenant)), now, &mut ring);
        prober.apply(
            ProberCommand::Route(REMOTE.into(), Some(route)),
            now,
            &mut ring,
        );
        for command in health_table.take_commands(now) {
            if let TableCommand::Prober(command) = command {
                prober.apply(command, now, &mut ring);
            }
        }
        let mut rig = Self {
            health_table,
            fabric,
            prober,
            ring,
            now,
            probes: 0,
        };
        rig.run(2 * u64::from(monitors));
        rig
    }

    /// Makes at least this many checks, and reads their reports.
    fn run(&mut self, checks: u64) -> Cost {
        let mut cost = Cost::default();
        while cost.checks < checks || cost.health_table.is_zero() {
            self.now = self.now.max(self.prober.next_wake());
            self.turn(&mut cost);
        }
        cost
    }

    /// One turn of the probe loop. The backends' work is not timed.
    fn turn(&mut self, cost: &mut Cost) {
        let (prober, ring, now) = (&mut self.prober, &mut self.ring, self.now);
        ring.bytes.clear();
        let start = Instant::now();
        let sent = prober.transmit(now, BATCH, ring) as u64;
        prober.transmitted(now, true);
        cost.prober += start.elapsed();
        cost.checks += sent;
        self.probes += sent;

        let syns = ring.bytes.chunks(ring.length.max(1));
        let replies: Vec<_> = syns.map(parse).map(answer).collect();
        let start = Instant::now();
        for reply in &replies {
            prober.receive_from_nic(reply, now, now, ring);
        }
        let report_batch = prober.report_batch(now);
        cost.prober += start.elapsed();

        if let Some(report_batch) = report_batch {
            assert_eq!(report_batch.tally.nic_replies, self.probes);
            let start = Instant::now();
            self.health_table.read(&report_batch, now);
            self.health_table.settle(&self.fabric, now);
            black_box(self.health_table.take_transitions());
            black_box(self.health_table.take_reviews());
            cost.health_table += start.elapsed();
        }
    }
}

fn pools(monitors: u32) -> Vec<PoolSpec> {
    let address = |index| (Ipv4Addr::from_bits(FIRST_BACKEND.to_bits() + index), 80).into();
    let targets: Vec<_> = (0..monitors).map(address).collect();
    let pool = |(index, targets): (usize, &[SocketAddr])| PoolSpec {
        pool: Pool::new(format!("p{index}").into(), "blue".into(), targets.to_vec()).into(),
        vni: VNI,
        send: SendMode::Direct,
        drained: BTreeSet::new(),
    };
    targets.chunks(POOL_SIZE).enumerate().map(pool).collect()
}

fn checks(criterion: &mut Criterion) {
    for monitors in [4096, 262_144] {
        let mut rig = None;
        let mut measure = |name, half: fn(&Cost) -> Duration| {
            let id = BenchmarkId::new(name, monitors);
            criterion.bench_with_input(id, &monitors, |bencher, &monitors| {
                let rig = rig.get_or_insert_with(|| Rig::new(monitors));
                bencher.iter_custom(|wanted| {
                    let cost = rig.run(wanted);
                    half(&cost).mul_f64(wanted as f64 / cost.checks as f64)
                });
            });
        };
        measure("probe, reply and reset", |cost| cost.prober);
        measure("read a report", |cost| cost.health_table);
    }
}

fn frames(criterion: &mut Criterion) {
    let syn = TcpSegment {
        from_mac: SOURCE_MAC,
        to_mac: HOP.next_mac,
        ends: Ends::V4(SOURCE_IP, FIRST_BACKEND),
        from_port: 40_000,
        to_port: 80,
        sequence: 1,
        acknowledgement: 0,
        flags: Flags::Syn,
    };
    criterion.bench_function("build a SYN in VXLAN", |bencher| {
        bencher.iter(|| tunnelled(black_box(&syn), LOCAL, REMOTE));
    });
    let reply = answer(syn);
    criterion.bench_function("parse a SYN-ACK in VXLAN", |bencher| {
        bencher.iter(|| {
            let envelope = Envelope::parse(black_box(&reply));
            envelope.and_then(|envelope| TcpSegment::parse(envelope.inner))
        });
    });
}

criterion_group!(benches, frames, checks);
criterion_main!(benches);
