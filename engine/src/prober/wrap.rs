//! Tests of counters at their ends, which a simulation would take years to reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::sessions::ProbeSession;
use super::{Egress, Prober, Setup, Wire};
use crate::health_table::{BackendView, HealthTable, PoolSpec, TableCommand};
use crate::message::{Instance, ProberCommand, ReportBatch, Stage, TenantSettings};
use crate::packet::{Flags, TcpSegment};
use crate::{Fabric, Generation, Location, Mac, Pool, Reason, SendMode, Source, Time, Vni, Vteps};

const BACKEND: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 11));

/// The tenant's network: one backend, behind this VTEP.
struct Network {
    vtep: u8,
    sent: Vec<TcpSegment>,
}

impl Fabric for Network {
    fn neighbour(&self, _: Vni, _: IpAddr) -> Option<Mac> {
        Some(Mac([2, 0, 0, 0, 0, 0x11]))
    }

    fn locate(&self, _: Vni, _: Mac) -> Option<Location> {
        let vtep = IpAddr::from([192, 0, 2, self.vtep]);
        Some(Location::Remote(Vteps::from_iter([vtep])))
    }
}

impl Wire for Network {
    fn send(&mut self, _: Egress, frame: &[u8]) -> bool {
        self.sent.extend(TcpSegment::parse(frame).map(|it| it.0));
        true
    }
}

struct Rig {
    vni: Vni,
    health_table: HealthTable,
    prober: Prober,
    network: Network,
    now: Time,
}

impl Rig {
    fn new(generation: Generation) -> Self {
        let (vni, instance, now) = (Vni::new(100).unwrap(), Instance(1), Time::ZERO);
        let setup = Setup {
            instance,
            key: [1; 16],
            epoch: Duration::ZERO,
        };
        let mut rig = Self {
            vni,
            health_table: HealthTable::new(instance),
            prober: Prober::new(setup, now),
            network: Network {
                vtep: 2,
                sent: Vec::new(),
            },
            now,
        };
        rig.health_table.generation = generation;
        let address = SocketAddr::new(BACKEND, 80);
        let pool = PoolSpec {
            pool: Pool::new("web".into(), "blue".into(), [address]).into(),
            vni,
            send: SendMode::Port,
            drained: Default::default(),
        };
        rig.health_table.put_pool(pool, None, &rig.network, now);
        rig.health_table.set_ready(vni, true, now);
        let tenant = TenantSettings {
            source: Source {
                mac: Mac([2, 0, 0, 0, 0, 1]),
                ipv4: Some(Ipv4Addr::new(198, 18, 0, 250)),
                ipv6: None,
            },
            stage: Stage::Probing { spread_by: now },
            send: SendMode::Port,
            udp_port: 4789,
            local: None,
            l3vni: None,
            flood: Vteps::default(),
            peers: Default::default(),
            trusted: Vteps::default(),
            filtered: false,
            impaired: false,
        };
        (rig.prober).apply(
            ProberCommand::Tenant(vni, Box::new(tenant)),
            now,
            &mut rig.network,
        );
        rig
    }

    fn session(&mut self) -> &mut ProbeSession {
        &mut self.prober.sessions[0]
    }

    fn view(&self) -> BackendView {
        self.health_table
            .pool("web", self.now)
            .unwrap()
            .backends
            .remove(0)
    }

    /// Runs until the next SYN has left.
    fn probe(&mut self) -> TcpSegment {
        for command in self.health_table.take_commands(self.now) {
            if let TableCommand::Prober(command) = command {
                self.prober.apply(command, self.now, &mut self.network);
            }
        }
        loop {
            self.now = self.now.max(self.prober.next_timer().unwrap());
            self.prober.expire(self.now, &mut self.network, |_, _| 0);
            let sent = self.prober.transmit(self.now, 1, &mut self.network);
            self.prober.transmitted(self.now, true);
            if sent > 0 {
                return self.network.sent.pop().unwrap();
            }
        }
    }

    /// Answers a SYN, and gives the report batch that follows.
    fn answer(&mut self, syn: &TcpSegment, flags: Flags) -> ReportBatch {
        let reply = syn.reply(flags, 0);
        (self.prober).receive_from_port(self.vni, &reply.frame(), self.now, &mut self.network);
        // By then even a result that changes nothing is due.
        self.now = self.now + Duration::from_millis(250);
        self.prober.report_batch(self.now).unwrap()
    }

    fn check(&mut self, flags: Flags) -> ReportBatch {
        let syn = self.probe();
        let report_batch = self.answer(&syn, flags);
        self.health_table.read(&report_batch, self.now);
        report_batch
    }
}

#[test]
fn reports_keep_their_order_and_their_count_when_their_numbers_wrap() {
    let mut rig = Rig::new(Generation::default());
    rig.check(Flags::SynAck);
    let mut last_up = None;
    for skipped_to in [1 << 30, 2 << 30, 3 << 30, u32::MAX - 1] {
        rig.session().outcome.sequence = skipped_to;
        last_up = Some(rig.check(Flags::SynAck));
    }
    assert_eq!(rig.view().checks, u64::from(u32::MAX));
    for reason in [Reason::Ok, Reason::Ok, Reason::Refused] {
        rig.check(Flags::RstAck);
        assert_eq!(rig.view().reason, reason);
    }
    rig.health_table.read(&last_up.unwrap(), rig.now);
    let view = rig.view();
    assert_eq!((view.reason, view.checks), (Reason::Refused, (1 << 32) + 2));
}

#[test]
fn a_report_from_the_last_generation_is_void_in_the_first() {
    // The monitor's definition takes the last generation but one, and its path the last.
    let mut rig = Rig::new(Generation::before_the_last(2));
    let syn = rig.probe();
    let old = rig.answer(&syn, Flags::SynAck);
    assert_eq!(old.reports[0].identity.path.next(), Generation::default());

    rig.network.vtep = 3;
    let mac = rig.view().mac.unwrap();
    rig.health_table
        .mac_changed(rig.vni, mac, &rig.network, rig.now);
    rig.health_table.read(&old, rig.now);
    assert_eq!(rig.view().reason, Reason::Pending);
    let new = rig.check(Flags::SynAck);
    assert_eq!(new.reports[0].session, old.reports[0].session);
    assert_eq!(rig.view().reason, Reason::Ok);
}

#[test]
fn the_highest_tcp_sequence_number_is_acknowledged_and_reset_with_zero() {
    let mut rig = Rig::new(Generation::default());
    let mut syn = rig.probe();
    (syn.sequence, rig.session().sequence) = (u32::MAX, u32::MAX);
    let report_batch = rig.answer(&syn, Flags::SynAck);
    rig.health_table.read(&report_batch, rig.now);
    assert_eq!(rig.view().reason, Reason::Ok);
    let reset = rig.network.sent.pop().unwrap();
    assert_eq!((reset.flags, reset.sequence), (Flags::Rst, 0));
}

#[test]
fn streaks_longer_than_a_byte_can_count_change_no_verdict() {
    let mut rig = Rig::new(Generation::default());
    for (flags, reason) in [
        (Flags::RstAck, Reason::Refused),
        (Flags::SynAck, Reason::Ok),
    ] {
        // The choice of next hop moves on with each timeout, and wraps too.
        for _ in 0..300 {
            rig.probe();
        }
        for check in 0..600 {
            rig.check(flags);
            assert!(check < 2 || rig.view().reason == reason, "{check}");
        }
    }
    assert_eq!(rig.view().transitions, 2);
}
