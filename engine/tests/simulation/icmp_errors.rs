//! Firewalls that reject probes with ICMP errors, on hosts that limit the rate of those.

use std::net::SocketAddr;
use std::time::Duration;

use evpulse_engine::IcmpCause::{PortUnreachable, Prohibited};
use evpulse_engine::Reason::{Ok, Refused, Timeout};
use evpulse_engine::message::Reject;
use evpulse_engine::packet::{Flags, Form, Message, TcpSegment};
use evpulse_engine::{Check, CheckKind, Detail, Mac, Reason, SendMode};

use crate::network::{Backend, Listener, carried, vtep};
use crate::world::{World, ms, pool};

const SEND_MODES: [SendMode; 2] = [SendMode::Port, SendMode::Direct];
const UDP: CheckKind = CheckKind::Udp { echo: true };

/// Open backends of both families, on this host and on another, that have come up.
fn four_backends(kind: CheckKind, interval: Duration, send: SendMode) -> World {
    let backends = Vec::from_iter((0..4).map(|it| Backend::new(it, 1 + (it / 2) as u8)));
    let check = Check {
        kind,
        ..Check::tcp(interval)
    };
    let spec = pool(&backends, check, send);
    let mut world = World::new(1, backends, vec![spec]);
    world.run(ms(10_000));
    world
}

fn set_all(world: &mut World, change: impl FnMut(&mut Backend)) {
    world.network.backends.iter_mut().for_each(change);
}

fn verdicts(world: &World) -> Vec<(Reason, Option<Detail>)> {
    let views = world.backends().into_iter();
    views
        .map(|it| (it.reason, it.detail_of_verdict()))
        .collect()
}

/// Runs for `span`, and fails if any backend has one of these reasons meanwhile.
#[track_caller]
fn run_without(world: &mut World, span: Duration, reasons: &[Reason]) {
    let end = world.now() + span;
    while world.now() < end {
        world.run(ms(40));
        for view in world.backends() {
            assert!(!reasons.contains(&view.reason), "{view:?}");
        }
    }
}

#[test]
fn a_rejected_probe_is_refused_steadily_and_named() {
    for (kind, detail) in [
        (CheckKind::Tcp, Detail::Icmp(Prohibited)),
        (CheckKind::Icmp, Detail::Icmp(Prohibited)),
        (CheckKind::Udp { echo: false }, Detail::Icmp(Prohibited)),
        (UDP, Detail::EchoRejected(Prohibited)),
    ] {
        for send in SEND_MODES {
            for interval in [100, 1000].map(ms) {
                let mut world = four_backends(kind.clone(), interval, send);
                // An error then overtakes no other.
                set_all(&mut world, |it| {
                    (it.listener, it.delay) = (Listener::Rejected, ms(0))
                });
                run_without(&mut world, ms(5000), &[Timeout]);
                run_without(&mut world, ms(30_000), &[Timeout, Ok]);
                let case = format!("{kind:?} {send:?} {interval:?}");
                assert_eq!(verdicts(&world), [(Refused, Some(detail)); 4], "{case}");
                assert_eq!(world.tally.rejected, [0; Reject::ALL.len()], "{case}");
                assert_eq!(world.tally.timeouts, 0, "{case}");

                set_all(&mut world, |it| it.listener = Listener::Open);
                world.run(ms(15_000));
                assert!(
                    world
                        .backends()
                        .iter()
                        .all(|it| (it.reason, it.detail) == (Ok, None))
                );
            }
        }
    }
}

#[test]
fn the_detail_goes_when_the_firewall_drops_instead_or_the_port_refuses() {
    for (listener, reason) in [(Listener::Silent, Timeout), (Listener::Closed, Refused)] {
        let mut world = four_backends(CheckKind::Tcp, ms(200), SendMode::Port);
        set_all(&mut world, |it| it.listener = Listener::Rejected);
        world.run(ms(20_000));
        set_all(&mut world, |it| it.listener = listener);
        world.run(ms(11_000));
        assert!(
            world
                .backends()
                .iter()
                .all(|it| (it.reason, it.detail) == (reason, None))
        );
    }
}

#[test]
fn a_closed_udp_port_stays_refused_where_echoes_are_dropped() {
    let mut world = four_backends(UDP, ms(100), SendMode::Port);
    set_all(&mut world, |it| {
        (it.listener, it.ignores_echoes) = (Listener::Closed, true)
    });
    world.run(ms(5000));
    run_without(&mut world, ms(30_000), &[Timeout, Ok]);
    let detail = Some(Detail::Icmp(PortUnreachable));
    assert_eq!(verdicts(&world), [(Refused, detail); 4]);
}

#[test]
fn a_closed_udp_port_times_out_as_soon_as_its_echoes_stop() {
    let mut world = four_backends(UDP, ms(100), SendMode::Port);
    set_all(&mut world, |it| it.listener = Listener::Closed);
    world.run(ms(10_000));
    set_all(&mut world, |it| it.listener = Listener::Silent);
    world.run(ms(1000));
    assert_eq!(verdicts(&world), [(Timeout, None); 4]);
}

#[test]
fn ports_that_share_a_hosts_rate_limit_never_go_back_to_timeout() {
    for send in SEND_MODES {
        let backend = Backend {
            listener: Listener::Rejected,
            ..Backend::new(0, 2)
        };
        let mut spec = pool(&[], Check::default(), send);
        let on_port = |port| SocketAddr::new(backend.address.ip(), port).into();
        spec.pool.backends = (1000..1030).map(on_port).collect();
        let mut world = World::new(1, vec![backend], vec![spec]);
        let mut before = world.reasons();
        for _ in 0..1200 {
            world.run(ms(100));
            let now = world.reasons();
            assert!(
                before
                    .iter()
                    .zip(&now)
                    .all(|it| it.0 != &Refused || it.1 == &Refused)
            );
            before = now;
        }
        assert!(before.contains(&Refused));
    }
}

/// A silent backend on host 2 with a verdict for each check, and the SYN that it has just been sent.
fn awaiting_reply(place: usize, send: SendMode) -> (World, TcpSegment) {
    let silent = |number| Backend {
        listener: Listener::Silent,
        ..Backend::new(number, 2)
    };
    let backends = vec![silent(0), silent(1)];
    let check = Check {
        fall: 1,
        ..Check::default()
    };
    let spec = pool(&backends[place..=place], check, send);
    let mut world = World::new(1, backends, vec![spec]);
    world.run(ms(5000));
    let syn = next_segment(&mut world, Flags::Syn);
    (world, syn)
}

fn next_segment(world: &mut World, flags: Flags) -> TcpSegment {
    world.network.sent.clear();
    loop {
        world.run(ms(1));
        if let Some(sent) = world.network.sent.iter().find(|it| it.2.flags == flags) {
            return sent.2;
        }
    }
}

fn deliver(world: &mut World, error: Message, host: u8) {
    (world.network).schedule(world.now() + ms(1), carried(error.frame(), host));
    world.run(ms(10));
}

#[test]
fn an_error_that_is_wrong_in_one_field_is_no_refusal() {
    type Flaw = fn(&mut Message, &mut u8);
    let flaws: [(Flaw, Reject); 7] = [
        (
            |error, _| error.token = error.token.wrapping_sub(1),
            Reject::Acknowledgement,
        ),
        (|error, _| error.token ^= 1 << 31, Reject::Acknowledgement),
        (|error, _| error.to_port ^= 1, Reject::Acknowledgement),
        (|error, _| error.from_port += 1, Reject::UnknownBackend),
        (
            |error, _| error.form = Form::PORT_UNREACHABLE,
            Reject::UnknownBackend,
        ),
        (|error, _| error.from_mac = Mac([2; 6]), Reject::BackendMac),
        (|_, host| *host = 3, Reject::Vtep),
    ];
    for place in [0, 1] {
        for (flaw, reject) in flaws {
            let (mut world, syn) = awaiting_reply(place, SendMode::Direct);
            let good = Message::rejecting(&syn, Prohibited);
            let (mut wrong, mut host) = (good, 2);
            flaw(&mut wrong, &mut host);
            deliver(&mut world, wrong, host);
            assert_eq!(verdicts(&world), [(Timeout, None)], "{wrong:?}");

            // The right one counts, and only once.
            for _ in 0..2 {
                deliver(&mut world, good, 2);
                assert_eq!(world.reasons(), [Refused]);
            }
            world.run(ms(2000));
            let mut expected = [0; Reject::ALL.len()];
            (expected[reject as usize], expected[Reject::Late as usize]) = (1, 1);
            assert_eq!(
                (world.tally.rejected, world.tally.nic_replies),
                (expected, 1)
            );
        }
    }
}

#[test]
fn an_error_from_in_front_of_the_backend_is_named_as_such() {
    let (mut world, syn) = awaiting_reply(0, SendMode::Direct);
    let mut error = Message::rejecting(&syn, Prohibited);
    if let Form::Error(error) = &mut error.form {
        error.sender = Some(vtep(2));
    }
    deliver(&mut world, error, 2);
    let detail = Detail::IcmpFromAnotherAddress(Prohibited);
    assert_eq!(verdicts(&world), [(Refused, Some(detail))]);
}

#[test]
fn a_rejected_syn_is_reset_only_where_conntrack_may_have_seen_it() {
    for (send, resets) in SEND_MODES.into_iter().zip([1, 0]) {
        let (mut world, syn) = awaiting_reply(0, send);
        world.network.sent.clear();
        deliver(&mut world, Message::rejecting(&syn, Prohibited), 2);
        let sent = world.network.sent.iter();
        let sent = Vec::from_iter(sent.map(|it| (it.2.flags, it.2.from_port, it.2.sequence)));
        let reset = (Flags::Rst, syn.from_port, syn.sequence.wrapping_add(1));
        assert_eq!(sent, vec![reset; resets]);
    }
}

#[test]
fn an_error_from_this_hosts_bridge_refuses_only_a_probe_that_crossed_it() {
    for (send, reason, bypassed) in [(SendMode::Port, Refused, 0), (SendMode::Direct, Timeout, 1)] {
        let (mut world, syn) = awaiting_reply(0, send);
        deliver(&mut world, Message::rejecting(&syn, Prohibited), 1);
        world.run(ms(1500));
        let count = world.tally.rejected[Reject::Bypassed as usize];
        assert_eq!((world.reasons(), count), (vec![reason], bypassed));
    }
}

#[test]
fn an_error_about_the_reset_explains_a_silence_and_fails_no_check() {
    let (mut world, _) = awaiting_reply(0, SendMode::Port);
    let reset = next_segment(&mut world, Flags::Rst);
    deliver(&mut world, Message::rejecting(&reset, Prohibited), 2);
    world.run(ms(1500));
    assert_eq!(
        verdicts(&world),
        [(Refused, Some(Detail::Icmp(Prohibited)))]
    );

    set_all(&mut world, |it| it.listener = Listener::Open);
    world.run(ms(5000));
    let reset = next_segment(&mut world, Flags::Rst);
    deliver(&mut world, Message::rejecting(&reset, Prohibited), 2);
    run_without(&mut world, ms(2000), &[Refused]);
    assert_eq!(world.backends()[0].detail, None);
    assert_eq!(world.tally.rejected, [0; Reject::ALL.len()]);
}
