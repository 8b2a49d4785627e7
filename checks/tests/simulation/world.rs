//! The two threads of one host, and the network to its backends.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use evpulse_checks::Runner;
use evpulse_engine::message::{
    Health, HostFault, Identity, Instance, Outcome, ProberCommand, Seed, SessionId, SessionSpec,
    Stage, Tally, TenantSettings,
};
use evpulse_engine::packet::{Ends, Outer, Payload};
use evpulse_engine::prober::{Egress, Prober, Setup, Wire};
use evpulse_engine::stream::{Batch, StreamCommand};
use evpulse_engine::{
    Application, Check, DataCheck, Findings, Generation, Hop, HttpCheck, Mac, Reason, ReplyFrom,
    SendMode, Source, Time, Vni, Vteps,
};

use crate::server::{Behaviour, PORT, Server};

pub const SOURCE_MAC: Mac = Mac([2, 0x65, 0x76, 0, 0, 1]);
pub const BACKEND_MAC: Mac = Mac([2, 0xbe, 0, 0, 0, 1]);
pub const VTEP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const FIRST_BACKEND: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
const ETHERNET_HEADER: usize = 14;
const VXLAN_HEADER: usize = 8;
/// The world moves in these steps, and a frame takes one each way.
const STEP: Duration = Duration::from_millis(1);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SEEDS").map_or(3, |it| it.parse().unwrap())
}

pub fn answer(status: u16, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

/// At an interval of a second, which is its timeout too.
pub fn check(check: DataCheck) -> Check {
    Check::new(check.into(), ms(1000))
}

pub fn http(change: impl FnOnce(&mut HttpCheck)) -> Check {
    let mut http = HttpCheck::default();
    change(&mut http);
    check(DataCheck::plain(Application::Http(http)))
}

/// The chance of each fault, for each frame in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    /// A frame that is reordered is up to 8 ms late.
    pub reordering: f64,
}

/// A frame from its inner Ethernet header on.
#[derive(Clone)]
pub enum InTransit {
    ToBackend(Vec<u8>),
    FromBackend(Vec<u8>),
}

#[derive(Default)]
pub struct Sent {
    frames: Vec<(Egress, Vec<u8>)>,
    pub stream_losses: u64,
}

impl Wire for Sent {
    fn stream_losses(&mut self, _: Vni) -> u64 {
        self.stream_losses
    }

    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool {
        self.frames.push(match egress {
            Egress::Tunnel { .. } => (egress, frame[VXLAN_HEADER..].into()),
            Egress::Port(_) | Egress::Nic(_) => (egress, frame.into()),
        });
        true
    }
}

/// What has been reported of one session.
#[derive(Clone, Default)]
pub struct Record {
    pub outcome: Option<Outcome>,
    pub findings: Findings,
    pub checks: u32,
    pub failures: u32,
}

pub struct World {
    pub now: Time,
    pub prober: Prober,
    pub servers: BTreeMap<SessionId, Server>,
    pub records: BTreeMap<SessionId, Record>,
    pub tally: Tally,
    pub host_faults: Vec<HostFault>,
    pub stretches: Vec<(Vni, f32)>,
    pub faults: Faults,
    /// Where the servers are, and where sessions that are added look for them.
    pub vtep: Ipv4Addr,
    /// Decides which frames are lost, beside those that `faults` takes.
    pub drops: Box<dyn FnMut(&InTransit) -> bool>,
    /// Every frame that has left the prober.
    pub sent: Vec<(Egress, Vec<u8>)>,
    /// The check thread does nothing before this time.
    pub stalled_until: Time,
    /// How long the check thread works on each connection, by tenant.
    pub connection_costs: [Duration; 2],
    /// Whether the filter takes replies, rather than the monitor port.
    filtered: bool,
    /// Of each server.
    tenants: BTreeMap<IpAddr, Vni>,
    runner: Runner,
    commands: VecDeque<Batch<StreamCommand>>,
    in_transit: BTreeMap<Time, Vec<InTransit>>,
    random: fastrand::Rng,
    pub wire: Sent,
}

pub fn vni(number: u32) -> Vni {
    Vni::new(number).unwrap()
}

pub fn backend_ip(id: SessionId) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_BACKEND.to_bits() + id)
}

impl World {
    /// It has the tenants 1 and 2.
    pub fn new(seed: u64, send: SendMode, filtered: bool) -> Self {
        let now = Time::ZERO + Duration::from_secs(1000);
        let setup = Setup {
            instance: Instance(seed),
            key: u128::from(seed).to_ne_bytes(),
            epoch: Duration::ZERO,
        };
        let mut world = Self {
            now,
            prober: Prober::new(setup, now),
            servers: BTreeMap::new(),
            records: BTreeMap::new(),
            tally: Tally::default(),
            host_faults: Vec::new(),
            stretches: Vec::new(),
            faults: Faults::default(),
            drops: Box::new(|_| false),
            sent: Vec::new(),
            stalled_until: Time::ZERO,
            connection_costs: [Duration::ZERO; 2],
            filtered,
            tenants: BTreeMap::new(),
            vtep: VTEP,
            runner: Runner::default(),
            commands: VecDeque::new(),
            in_transit: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
            wire: Sent::default(),
        };
        let settings = TenantSettings {
            source: Source {
                mac: SOURCE_MAC,
                ipv4: Some(Ipv4Addr::new(198, 18, 0, 250)),
                ipv6: None,
            },
            stage: Stage::Probing { spread_by: now },
            send,
            udp_port: 4789,
            l3vni: None,
            local: None,
            flood: Vteps::default(),
            trusted: Vteps::default(),
            peers: None,
            filtered,
            impaired: false,
        };
        for number in [1, 2] {
            world.apply(ProberCommand::Tenant(vni(number), settings.clone().into()));
        }
        world
    }

    /// One backend, which direct mode reaches and the filter covers.
    pub fn with(check: Check, behaviour: Behaviour) -> Self {
        let mut world = Self::new(0, SendMode::Direct, true);
        world.add(0, check, behaviour);
        world
    }

    pub fn apply(&mut self, command: ProberCommand) {
        self.prober.apply(command, self.now, &mut self.wire);
    }

    pub fn stop(&mut self) {
        self.prober.stop(&mut self.wire);
    }

    pub fn add(&mut self, id: SessionId, check: Check, behaviour: Behaviour) {
        self.add_in(vni(1), id, check, behaviour);
    }

    pub fn add_in(&mut self, vni: Vni, id: SessionId, check: Check, behaviour: Behaviour) {
        (self.servers).insert(id, Server::new(backend_ip(id), behaviour));
        self.tenants.insert(backend_ip(id).into(), vni);
        self.add_session(vni, id, check);
    }

    pub fn add_session(&mut self, vni: Vni, id: SessionId, check: Check) {
        self.add_session_to(id, vni, id, check);
    }

    /// Adds a session for the backend of the session `backend`.
    pub fn add_session_to(&mut self, backend: SessionId, vni: Vni, id: SessionId, check: Check) {
        let (definition, path) = (Generation::default(), Generation::default());
        let session = SessionSpec {
            identity: Identity { definition, path },
            vni,
            address: SocketAddr::new(backend_ip(backend).into(), PORT),
            reply_from: ReplyFrom::Station(BACKEND_MAC),
            next_hops: None,
            to_mac: BACKEND_MAC,
            vteps: Vteps::from_iter([IpAddr::from(self.vtep)]),
            via: 0,
            within: check.interval,
            check: check.into(),
            seed: Seed::Fresh(Health::PENDING),
        };
        self.apply(ProberCommand::Session(id, session));
        self.records.insert(id, Record::default());
    }

    pub fn server(&mut self) -> &mut Server {
        self.servers.get_mut(&0).unwrap()
    }

    pub fn reason(&self, id: SessionId) -> Reason {
        (self.records[&id].outcome).map_or(Reason::Pending, |it| it.reason(self.now))
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        while self.now < end {
            self.step();
        }
    }

    /// Gives the time that it took.
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Duration {
        let start = self.now;
        while !done(self) {
            assert!(self.now.since(start) < limit, "not within {limit:?}");
            self.step();
        }
        self.now.since(start)
    }

    fn step(&mut self) {
        self.now = self.now + STEP;
        let now = self.now;
        for frame in self.in_transit.remove(&now).unwrap_or_default() {
            match frame {
                InTransit::ToBackend(frame) => self.reach_backend(&frame),
                InTransit::FromBackend(frame) => {
                    let from = Payload::parse(&frame).unwrap().0.ends.from();
                    self.receive(self.tenants[&from], &frame, self.vtep);
                }
            }
        }
        let busy = self.servers.iter().filter(|it| it.1.open_connections() > 0);
        for id in busy.map(|it| *it.0).collect::<Vec<_>>() {
            self.poll_server(id, None);
        }

        self.prober.expire(now, &mut self.wire, |_, _| 0);
        self.prober.transmit(now, usize::MAX, &mut self.wire);
        self.prober.transmitted(now, true);
        self.commands.extend(self.prober.stream_commands());
        if self.stalled_until <= now {
            self.run_check_thread();
        }
        for (egress, frame) in std::mem::take(&mut self.wire.frames) {
            let is_astray = matches!(egress, Egress::Tunnel { to, .. } if to.ip() != self.vtep);
            if frame.starts_with(&BACKEND_MAC.0) && !is_astray {
                self.transmit(InTransit::ToBackend(frame.clone()));
            }
            self.sent.push((egress, frame));
        }
        self.read_reports();
    }

    /// Hands back what it has been working on, and takes the next commands.
    fn run_check_thread(&mut self) {
        let now = self.now;
        loop {
            if let Some(events) = self.runner.poll(now) {
                self.prober.take_stream_events(&events, now, &mut self.wire);
            }
            let mut work = Duration::ZERO;
            if self.commands.is_empty() {
                return;
            }
            for commands in self.commands.drain(..) {
                for (command, bytes) in commands.iter() {
                    self.runner.handle(command, bytes, now + work);
                    if let StreamCommand::Open(_, opening) = command {
                        work += self.connection_costs[opening.vni.get() as usize - 1];
                    }
                }
            }
            if !work.is_zero() {
                return self.stalled_until = now + work;
            }
        }
    }

    fn read_reports(&mut self) {
        let Some(batch) = self.prober.report_batch(self.now) else {
            return;
        };
        (self.tally, self.host_faults) = (batch.tally, batch.host_faults);
        self.stretches = batch.stretches;
        for report in batch.reports {
            let record = self.records.get_mut(&report.session).unwrap();
            record.checks = report.outcome.sequence;
            record.failures += u32::from(report.outcome.health.failures() > 0);
            record.outcome = Some(report.outcome);
        }
        for (id, findings) in batch.findings {
            self.records.get_mut(&id).unwrap().findings = findings;
        }
    }

    fn transmit(&mut self, frame: InTransit) {
        if (self.drops)(&frame) || self.random.f64() < self.faults.loss {
            return;
        }
        for _ in 0..1 + usize::from(self.random.f64() < self.faults.duplication) {
            let is_late = self.random.f64() < self.faults.reordering;
            let steps = 1 + u32::from(is_late) * self.random.u32(1..=8);
            let frames = self.in_transit.entry(self.now + STEP * steps).or_default();
            frames.push(frame.clone());
        }
    }

    fn reach_backend(&mut self, frame: &[u8]) {
        if let Some(IpAddr::V4(ip)) = Payload::parse(frame).map(|it| it.0.ends.to()) {
            let id = ip.to_bits() - FIRST_BACKEND.to_bits();
            self.poll_server(id, Some(&frame[ETHERNET_HEADER..]));
        }
    }

    fn poll_server(&mut self, id: SessionId, packet: Option<&[u8]>) {
        let server = self.servers.get_mut(&id);
        for packet in server.map_or(Vec::new(), |it| it.poll(packet, self.now)) {
            let frame = [&SOURCE_MAC.0[..], &BACKEND_MAC.0, &[8, 0], &packet].concat();
            self.transmit(InTransit::FromBackend(frame));
        }
    }

    /// Gives the prober a TCP or UDP frame that has come from `vtep`.
    pub fn receive(&mut self, vni: Vni, frame: &[u8], vtep: Ipv4Addr) {
        let (now, wire) = (self.now, &mut self.wire);
        if !self.filtered {
            return self.prober.receive_from_port(vni, frame, now, wire);
        }
        let mut whole = Payload::parse(frame).unwrap().0.frame().unwrap();
        whole.prepend_vxlan(vni);
        whole.prepend_outer(&Outer {
            hop: Hop {
                nic: 1,
                vlan: None,
                source_mac: Mac([2; 6]),
                next_mac: Mac([4; 6]),
            },
            ends: Ends::V4(vtep, Ipv4Addr::new(192, 0, 2, 1)),
            udp_port: 4789,
            entropy: 0,
        });
        // It goes in as it was, even with a wrong checksum.
        let whole = [&whole[..whole.len() - frame.len()], frame].concat();
        self.prober.receive_from_nic(&whole, now, now, wire);
    }
}
