//! A prober with two tenants that use the same addresses, and a record of what it sends.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use evpulse_engine::message::{
    Health, Identity, Instance, ProberCommand, Seed, SessionSpec, Stage, Tally, TenantSettings,
};
use evpulse_engine::packet::{Ends, Envelope, Frame, Outer};
use evpulse_engine::prober::{Egress, Prober, Setup, Wire};
use evpulse_engine::{
    Check, CheckKind, Generation, Hop, Mac, ReplyFrom, SendMode, Source, Time, Vni, Vteps,
};

use crate::edit::Edit;

pub const SOURCE: Source = Source {
    mac: Mac([2, 0x65, 0x76, 0, 0, 1]),
    ipv4: Some(Ipv4Addr::new(10, 1, 0, 250)),
    ipv6: Some(Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, 0x250)),
};
pub const BACKEND_MAC: Mac = Mac([2, 0xbe, 0, 0, 0, 0x11]);
pub const BACKENDS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(10, 1, 0, 11)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, 0x11)),
];
/// In each family, the backends' VTEP and this host's.
const UNDERLAYS: [Ends; 2] = [
    Ends::V4(Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(192, 0, 2, 1)),
    Ends::V6(
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2),
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1),
    ),
];
const UDP_PORT: u16 = 4789;

/// Each frame that was sent, out of its tunnel if it had one.
#[derive(Default)]
pub struct Sent(pub Vec<(Vni, Vec<u8>)>);

impl Wire for Sent {
    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool {
        self.0.push(match egress {
            Egress::Port(vni) => (vni, frame.into()),
            Egress::Tunnel { to, .. } => {
                assert!(UNDERLAYS.iter().any(|it| it.from() == to.ip()), "{to}");
                let vni = u32::from_be_bytes([0, frame[4], frame[5], frame[6]]);
                (Vni::new(vni).unwrap(), frame[8..].into())
            }
            Egress::Nic(_) => unreachable!("the prober was given no route"),
        });
        true
    }
}

pub struct Rig {
    pub prober: Prober,
    pub now: Time,
    pub probes: Sent,
    tally: Tally,
}

impl Rig {
    /// The bits of `options` choose how the tenants are set up.
    pub fn new(options: u8, kinds: &[CheckKind]) -> Self {
        let bit = |bit: u8| options >> bit & 1 == 1;
        let now = Time::ZERO + Duration::from_secs(1000);
        let setup = Setup {
            instance: Instance(1),
            key: [7; 16],
            epoch: Duration::ZERO,
        };
        let mut rig = Self {
            prober: Prober::new(setup, now),
            now,
            probes: Sent::default(),
            tally: Tally::default(),
        };
        let vteps: Vteps = UNDERLAYS.iter().map(|ends| ends.from()).collect();
        let mut plans = Vec::new();
        for vni in [1, 2].map(|vni| Vni::new(vni).unwrap()) {
            let tenant = TenantSettings {
                source: SOURCE,
                stage: [Stage::Probing { spread_by: now }, Stage::Asking][usize::from(bit(0))],
                send: [SendMode::Port, SendMode::Direct][usize::from(bit(1))],
                udp_port: UDP_PORT,
                l3vni: None,
                local: None,
                flood: vteps.clone(),
                trusted: Vteps::default(),
                peers: (!bit(2)).then(|| vteps.clone()),
                filtered: bit(3),
                impaired: false,
            };
            plans.push(ProberCommand::Tenant(vni, tenant.into()));
            for (kind, ip) in kinds.iter().flat_map(|kind| BACKENDS.map(|ip| (kind, ip))) {
                let (definition, path) = (Generation::default(), Generation::default());
                let session = SessionSpec {
                    identity: Identity { definition, path },
                    vni,
                    address: SocketAddr::new(ip, 80),
                    reply_from: ReplyFrom::Station(BACKEND_MAC),
                    next_hops: None,
                    to_mac: BACKEND_MAC,
                    vteps: [vteps.clone(), Vteps::default()][usize::from(bit(7))].clone(),
                    via: 0,
                    check: Check {
                        kind: kind.clone(),
                        ..Check::default()
                    }
                    .into(),
                    seed: Seed::Fresh(Health::PENDING),
                    within: Duration::ZERO,
                };
                plans.push(ProberCommand::Session(plans.len() as u32, session));
            }
        }
        for plan in plans {
            rig.prober.apply(plan, now, &mut rig.probes);
        }
        rig.wait(Duration::from_millis(100));
        rig
    }

    /// Lets time pass, and then takes one turn of the probe loop.
    pub fn wait(&mut self, span: Duration) {
        self.now = self.now + span;
        self.prober.expire(self.now, &mut self.probes, |_, _| 0);
        self.prober.transmit(self.now, 128, &mut self.probes);
        self.prober.transmitted(self.now, true);
        if let Some(report_batch) = self.prober.report_batch(self.now) {
            self.tally = report_batch.tally;
        }
    }

    /// How many replies have counted.
    pub fn finish(&mut self) -> u64 {
        self.wait(Duration::from_secs(2));
        self.tally.nic_replies + self.tally.port_replies
    }

    /// Delivers `frame` as `edit` changes it. It gives the tenant that got it, the frame inside the
    /// tunnel, and what the prober sent in return, all of which must stay in that tenant.
    pub fn deliver<const N: usize>(
        &mut self,
        vni: Vni,
        frame: Frame<N>,
        edit: &Edit,
    ) -> Option<Delivery> {
        let (mut sent, now) = (Sent::default(), self.now);
        let (vni, frame) = if edit.is(Edit::BY_PORT) {
            let frame = edit.apply(&frame, 0);
            self.prober.receive_from_port(vni, &frame, now, &mut sent);
            (vni, frame)
        } else {
            let whole = wrap(vni, frame.clone(), edit);
            let whole = edit.apply(&whole, whole.len() - frame.len());
            self.prober.receive_from_nic(&whole, now, now, &mut sent);
            let Some(envelope) = Envelope::parse(&whole) else {
                assert_eq!(sent.0, []);
                return None;
            };
            (envelope.vni, envelope.inner.into())
        };
        assert!(sent.0.iter().all(|(to, _)| *to == vni));
        let answers = sent.0.into_iter().map(|(_, frame)| frame).collect();
        Some(Delivery {
            vni,
            frame,
            answers,
        })
    }
}

pub struct Delivery {
    pub vni: Vni,
    pub frame: Vec<u8>,
    pub answers: Vec<Vec<u8>>,
}

fn wrap<const N: usize>(vni: Vni, mut frame: Frame<N>, edit: &Edit) -> Frame<N> {
    frame.prepend_vxlan(vni);
    frame.prepend_outer(&Outer {
        hop: Hop {
            nic: 1,
            vlan: edit.is(Edit::TAGGED).then_some(100),
            source_mac: Mac([2; 6]),
            next_mac: Mac([4; 6]),
        },
        ends: UNDERLAYS[usize::from(edit.is(Edit::OVER_IPV6))],
        udp_port: UDP_PORT,
        entropy: 0,
    });
    frame
}
