//! The filter's own RSTs, beside those of a real prober that has the same secret.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use evpulse_ebpf::DropReason;
use evpulse_engine::message::{
    Health, Identity, Instance, ProberCommand, Route, Seed, SessionSpec, Stage, Tally,
    TenantSettings,
};
use evpulse_engine::packet::{Envelope, TcpSegment};
use evpulse_engine::prober::{Egress, Prober, Setup, Wire};
use evpulse_engine::{
    Check, CheckType, Family, Generation, Hop, Mac, NextHop, NextHops, ReplyFrom, SendMode, Time,
    Vni, Vteps,
};
use fastrand::Rng;
use rustix::event::{Timespec, epoll};

use crate::agreement::{checksums, mutate};
use crate::support::frame::{L3VNI, Reply, SOURCE, UDP_PORT, VNI};
use crate::support::host::{LOOPBACK, add_routing};
use crate::support::rig::{Layout, Rig, Verdict};
use crate::support::{good_reply, now, wait_until};

const XDP_TX: u32 = 3;
const SETUP: Setup = Setup {
    instance: Instance(1),
    key: *b"0123456789abcdef",
    epoch: Duration::from_secs(1_800_000_000),
};

#[derive(Default)]
struct Sent(Vec<Vec<u8>>);

impl Wire for Sent {
    fn send(&mut self, _: Egress, frame: &[u8]) -> bool {
        self.0.push(frame.to_vec());
        true
    }
}

/// A prober in direct mode that has one SYN in flight.
struct Probing {
    prober: Prober,
    now: Time,
    /// The SYN-ACK that it waits for.
    reply: Reply,
}

impl Probing {
    /// Probes the backend that sends `reply`, by the way that it comes.
    fn new(reply: &Reply) -> Self {
        Self::with(reply, |_, _| {})
    }

    fn with(reply: &Reply, edit: impl FnOnce(&mut SessionSpec, &mut Route)) -> Self {
        let (vtep, local) = (reply.outer.from, reply.outer.to);
        let mut now = now() - Duration::from_secs(1);
        let (mut prober, mut sent) = (Prober::new(SETUP, now), Sent::default());
        let tenant = TenantSettings {
            source: SOURCE,
            stage: Stage::Probing { spread_by: now },
            send: SendMode::Direct,
            udp_port: UDP_PORT,
            local: None,
            l3vni: Some(L3VNI),
            flood: Vteps::default(),
            trusted: Vteps::default(),
            peers: None,
            filtered: true,
            impaired: false,
        };
        let mut route = Route {
            source: local,
            hops: vec![Hop {
                nic: LOOPBACK,
                vlan: None,
                source_mac: Mac([2, 0, 0, 0, 0, 1]),
                next_mac: Mac([2, 0, 0, 0, 0, 2]),
            }],
            resets_in_xdp: true,
        };
        let (definition, path) = (Generation::default(), Generation::default());
        let mut session = SessionSpec {
            identity: Identity { definition, path },
            vni: VNI,
            address: SocketAddr::new(reply.inner.from, reply.from_port),
            reply_from: ReplyFrom::Station(reply.from_mac),
            to_mac: reply.from_mac,
            vteps: Vteps::from_iter([vtep]),
            next_hops: (reply.vni != VNI.get()).then(|| next_hops(reply, L3VNI.vni)),
            via: 0,
            check: Check {
                timeout: Check::MAX_TIMEOUT,
                ..Check::default()
            }
            .into(),
            seed: Seed::Fresh(Health::PENDING),
            within: Duration::ZERO,
        };
        edit(&mut session, &mut route);
        for command in [
            ProberCommand::Tenant(VNI, tenant.into()),
            ProberCommand::Route(vtep, Some(route)),
            ProberCommand::Session(0, session),
        ] {
            prober.apply(command, now, &mut sent);
        }
        while prober.transmit(now, 1, &mut sent) == 0 {
            now = prober.next_timer().unwrap();
        }
        prober.transmitted(now, true);
        let (syn, _) = TcpSegment::parse(Envelope::parse(&sent.0[0]).unwrap().inner).unwrap();
        let reply = reply.with(|reply| {
            (reply.to_port, reply.acknowledgement) = (syn.from_port, syn.sequence.wrapping_add(1));
        });
        Self { prober, now, reply }
    }

    /// What the prober sends when its socket has `frame`.
    fn answer_to(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        let mut sent = Sent::default();
        (self.prober).receive_from_nic(frame, self.now, self.now, &mut sent);
        sent.0
    }

    fn tally(&mut self) -> Tally {
        let later = self.now + Duration::from_secs(2);
        self.prober.report_batch(later).unwrap().tally
    }
}

fn next_hops(reply: &Reply, vni: Vni) -> NextHops {
    NextHops::from_iter([NextHop {
        vtep: reply.outer.from,
        router_mac: reply.from_mac,
        vni,
    }])
}

/// A SYN-ACK in each family of each header, bridged and routed.
fn plain_replies() -> Vec<Reply> {
    let families = Family::BOTH.map(|outer| Family::BOTH.map(|inner| Reply::new(outer, inner)));
    let bridged = families.into_iter().flatten();
    bridged.flat_map(|it| [it.as_routed(), it]).collect()
}

fn run(layout: Layout, test: fn(Rig)) {
    Rig::run(layout, |mut rig| {
        add_routing(&mut rig.filter);
        rig.filter.resets.set_secret(&SETUP);
        rig.filter.attachments.allow_transmit(LOOPBACK).unwrap();
        test(rig);
    });
}

/// The frame that the filter sends back for this one, if any.
fn reset_of(rig: &Rig, frame: &[u8]) -> Option<Vec<u8>> {
    let (code, left) = rig.runner.run(frame);
    (code == XDP_TX).then_some(left)
}

#[test]
fn the_filter_sends_the_rst_that_the_prober_would_and_the_check_counts() {
    run(Layout::Linear, |mut rig| {
        for reply in plain_replies() {
            for options in [0, 20] {
                let reply = reply.with(|it| it.tcp_options = vec![1; options]);
                let mut probing = Probing::new(&reply);
                let (frame, before) = (probing.reply.bytes(), now());
                let reset = reset_of(&rig, &frame).expect("an RST");

                let record = rig.filter.resets.next().expect("a record");
                assert!((before..=now()).contains(&record.at));
                let mut sent = Sent::default();
                probing.prober.receive_reset(&record, now(), &mut sent);
                assert_eq!((sent.0.len(), probing.tally().resets_in_xdp), (0, 1));
                assert_eq!(probing.answer_to(&frame), [reset], "{reply:?}");
                assert_eq!(rig.filter.resets.next(), None);
            }
        }
    });
}

#[test]
fn a_syn_ack_with_one_wrong_field_is_not_reset() {
    run(Layout::Linear, |mut rig| {
        let flip = |ip: &mut IpAddr| match ip {
            IpAddr::V4(ip) => *ip = (ip.to_bits() ^ 1).into(),
            IpAddr::V6(ip) => *ip = (ip.to_bits() ^ 1).into(),
        };
        type Flaw<'a> = &'a dyn Fn(&mut Reply);
        let flaws: [(Flaw<'_>, _); 10] = [
            (&|it| it.acknowledgement ^= 1, None),
            (&|it| it.to_port ^= 1, None),
            (&|it| flip(&mut it.outer.from), None),
            (&|it| it.flags = 0x14, None),
            (&|it| it.flags |= 0x01, Some(DropReason::TcpFlags)),
            (&|it| it.from_mac.0[5] ^= 1, Some(DropReason::BackendMac)),
            (&|it| it.from_port ^= 1, Some(DropReason::UnknownBackend)),
            (
                &|it| flip(&mut it.inner.from),
                Some(DropReason::UnknownBackend),
            ),
            (&|it| it.checksum = Some(1), Some(DropReason::TcpChecksum)),
            (&|it| it.payload = vec![0; 200], Some(DropReason::Oversized)),
        ];
        for reply in plain_replies() {
            let reply = Probing::new(&reply).reply;
            for (flaw, dropped) in flaws {
                let verdict = dropped.map_or(Verdict::Redirect, Verdict::Drop);
                rig.expect(&reply.with(flaw), verdict);
            }
            rig.expect(&reply.with(|it| it.vni += 1), Verdict::Pass);
            assert_eq!(rig.filter.resets.next(), None);
            assert!(reset_of(&rig, &reply.bytes()).is_some());
            assert!(rig.filter.resets.next().is_some());
        }
    });
}

#[test]
fn an_unusual_frame_is_left_to_the_prober() {
    run(Layout::Linear, |rig| {
        for reply in plain_replies() {
            let reply = Probing::new(&reply).reply;
            rig.expect(&reply.with(|it| it.vlan = Some(7)), Verdict::Redirect);
            let with_options = reply.with(|it| it.inner.extensions = vec![60]);
            rig.expect(&with_options, Verdict::Redirect);
            let mut to_group = reply.bytes();
            to_group[0] |= 1;
            assert_eq!(rig.verdict_on(&to_group), Verdict::Redirect);
        }
    });
    for layout in [Layout::EmptyLinearPart, Layout::PartlyLinear] {
        run(layout, |rig| {
            let reply = Probing::new(&good_reply()).reply;
            let with_options = reply.with(|it| it.tcp_options = vec![1; 40]);
            (0..200).for_each(|_| rig.expect(&with_options, Verdict::Redirect));
        });
    }
}

#[test]
fn a_syn_ack_that_the_prober_must_answer_has_a_token_that_the_filter_cannot_verify() {
    run(Layout::Linear, |rig| {
        let (bridged, routed) = (good_reply(), good_reply().as_routed());
        let http = Check::new(CheckType::Http.into(), Duration::from_secs(1));
        let remote_vni = Vni::new(L3VNI.vni.get() + 1).unwrap();
        for mut probing in [
            Probing::with(&bridged, |session, _| session.check = http.into()),
            Probing::with(&bridged, |_, route| route.resets_in_xdp = false),
            // Its RST must go in another VNI than the SYN-ACK came in.
            Probing::with(&routed, |session, _| {
                session.next_hops = Some(next_hops(&routed, remote_vni));
            }),
        ] {
            rig.expect(&probing.reply, Verdict::Redirect);
            probing.answer_to(&probing.reply.bytes());
            assert_eq!(probing.tally().nic_replies, 1);
        }
    });
}

#[test]
fn nothing_is_sent_from_a_nic_that_may_not_or_without_a_daemon() {
    run(Layout::Linear, |mut rig| {
        let reply = Probing::new(&good_reply()).reply;
        let mode = evpulse_ebpf::AttachMode::Generic;
        (rig.filter.attachments.attach(LOOPBACK, false, mode)).unwrap();
        rig.expect(&reply, Verdict::Redirect);

        rig.filter.attachments.allow_transmit(LOOPBACK).unwrap();
        assert!(reset_of(&rig, &reply.bytes()).is_some());
        rig.socket = None;
        rig.expect(&reply, Verdict::Pass);
    });
}

#[test]
fn when_the_records_are_not_read_syn_acks_go_to_the_socket() {
    run(Layout::Linear, |mut rig| {
        let reply = Probing::new(&good_reply()).reply;
        let frame = reply.bytes();
        let sent = (0..10_000).map_while(|_| reset_of(&rig, &frame)).count();
        assert!((1000..10_000).contains(&sent), "{sent}");
        rig.expect(&reply, Verdict::Redirect);
        assert_eq!(rig.filter.resets.by_ref().count(), sent);
        assert!(reset_of(&rig, &frame).is_some());
    });
}

#[test]
fn replays_draw_no_more_rsts_than_the_rate_of_their_source() {
    run(Layout::Linear, |mut rig| {
        (rig.filter.entries.set_source(VNI, UDP_PORT, &SOURCE, 1)).unwrap();
        let (frame, start) = (Probing::new(&good_reply()).reply.bytes(), now());
        for _ in 0..3000 {
            reset_of(&rig, &frame);
            rig.filter.resets.next();
        }
        let (sent, burst) = (rig.filter.resets.total(), 1024);
        let most = burst + now().since(start).as_secs() + 1;
        assert!((burst..=most).contains(&sent), "{sent}");
        let dropped = rig.filter.entries.counters().dropped(DropReason::RateLimit);
        assert_eq!(sent + dropped, 3000);
    });
}

#[test]
fn a_record_wakes_a_reader_that_asks_for_it() {
    run(Layout::Linear, |mut rig| {
        let frame = Probing::new(&good_reply()).reply.bytes();
        // An edge-triggered set learns only of wake-ups.
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        let ring = rig.filter.resets.as_fd();
        epoll::add(&set, ring, epoll::EventData::new_u64(0), flags).unwrap();
        let is_woken = || {
            let mut events = Vec::with_capacity(1);
            let room = rustix::buffer::spare_capacity(&mut events);
            let timeout = Timespec::try_from(Duration::from_millis(50)).unwrap();
            epoll::wait(&set, room, Some(&timeout)).unwrap() > 0
        };
        reset_of(&rig, &frame);
        assert!(!is_woken());
        assert_eq!(rig.filter.resets.by_ref().count(), 1);

        rig.filter.resets.set_wakeup(true);
        reset_of(&rig, &frame);
        wait_until("the reader is woken", is_woken);
    });
}

/// `SEED=2` tries other frames.
#[test]
fn of_mutated_frames_the_filter_resets_only_those_that_the_prober_would() {
    run(Layout::Linear, |mut rig| {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        let (mut rng, mut resets, mut others) = (Rng::with_seed(seed), 0, 0);
        for reply in plain_replies() {
            let mut probing = Probing::new(&reply.with(|it| it.tcp_options = vec![1; 4]));
            for _ in 0..2500 {
                let mut inner = probing.reply.inner_frame();
                (0..rng.usize(..2)).for_each(|_| mutate(&mut inner, &mut rng));
                if rng.u8(..8) > 0 {
                    checksums::mend(&mut inner);
                }
                let mut frame = probing.reply.around(&inner);
                (0..rng.usize(..2)).for_each(|_| mutate(&mut frame, &mut rng));
                let Some(reset) = reset_of(&rig, &frame) else {
                    others += 1;
                    continue;
                };
                resets += 1;
                assert!(rig.filter.resets.next().is_some());
                // The outer MACs and this host's own address are taken from the frame.
                let essence = |frame| Envelope::parse(frame).map(|it| (it.to, it.vni, it.inner));
                let own = probing.answer_to(&frame);
                assert_eq!(
                    Vec::from_iter(own.iter().map(|it| essence(it))),
                    [essence(&reset)],
                    "seed {seed}: {frame:02x?}"
                );
            }
        }
        assert!(resets > 5000 && others > 5000, "{resets} and {others}");
    });
}
