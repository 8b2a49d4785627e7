//! UDP and ICMP checks, against hosts that ration their errors.

use std::net::SocketAddr;
use std::time::Duration;

use evpulse_engine::Reason::{Ok, Refused, Timeout};
use evpulse_engine::message::Reject;
use evpulse_engine::packet::{Ends, Form, Message};
use evpulse_engine::{Check, CheckKind, Mac, SendMode, State};

use crate::network::{Backend, Listener, VNI, carried};
use crate::world::{World, ms, pool};

const INTERVALS_MS: [u64; 5] = [50, 200, 1000, 1100, 5000];

fn check(kind: CheckKind, interval: Duration) -> Check {
    Check {
        kind,
        ..Check::tcp(interval)
    }
}

/// One host with UDP ports from 1000 on, of which the first `closed` are closed.
fn one_host(closed: u16, open: u16, interval: Duration, edit: impl FnOnce(&mut Backend)) -> World {
    let mut backend = Backend::new(0, 2);
    backend.closed_ports = (1000..1000 + closed).collect();
    edit(&mut backend);
    let mut spec = pool(
        &[],
        check(CheckKind::Udp { echo: true }, interval),
        SendMode::Port,
    );
    let on_port = |port| SocketAddr::new(backend.address.ip(), port).into();
    spec.pool.backends = (1000..1000 + closed + open).map(on_port).collect();
    World::new(1, vec![backend], vec![spec])
}

/// Runs for `span`, and fails if a closed port is ever up or an open one down.
fn run_truthfully(world: &mut World, span: Duration) {
    let end = world.now() + span;
    while world.now() < end {
        world.run(ms(100));
        for view in world.backends() {
            let closed = world.network.backends[0]
                .closed_ports
                .contains(&view.address.port());
            let wrong = if closed { State::Up } else { State::Down };
            assert_ne!(view.reason.state(), wrong, "{view:?}");
        }
    }
}

/// Runs until the next UDP or ICMP probe has been sent.
fn next_message(world: &mut World) -> Message {
    world.network.last_message = None;
    while world.network.last_message.is_none() {
        world.run(ms(1));
    }
    world.network.last_message.unwrap()
}

fn time_until(world: &mut World, done: impl Fn(&World) -> bool) -> Duration {
    let start = world.now();
    while !done(world) && world.now().since(start) < ms(600_000) {
        world.run(ms(50));
    }
    world.now().since(start)
}

#[test]
fn each_kind_tells_an_open_port_from_a_closed_one_and_a_dead_host() {
    for send in [SendMode::Port, SendMode::Direct] {
        for (kind, verdicts) in [
            (CheckKind::Udp { echo: true }, [Ok, Refused, Timeout]),
            (CheckKind::Udp { echo: false }, [Ok, Refused, Ok]),
            (CheckKind::Icmp, [Ok, Ok, Timeout]),
        ] {
            // Each listener in both families, on this host and on another.
            let backend = |number: u16| Backend {
                listener: [Listener::Open, Listener::Closed, Listener::Silent]
                    [usize::from(number / 4)],
                ..Backend::new(number, 1 + (number / 2 % 2) as u8)
            };
            let backends: Vec<_> = (0..12).map(backend).collect();
            let spec = pool(&backends, check(kind.clone(), ms(1000)), send);
            let mut world = World::new(1, backends, vec![spec]);
            world.run(ms(30_000));
            assert_eq!(
                world.reasons(),
                verdicts.map(|it| [it; 4]).concat(),
                "{kind:?}"
            );
            assert!(world.backends().iter().all(|view| view.transitions == 1));
            assert_eq!(world.tally.rejected, [0; Reject::ALL.len()]);
            assert!(world.network.sent.is_empty(), "TCP was sent");
        }
    }
}

#[test]
fn closed_ports_that_share_a_ration_stay_down_and_open_ones_stay_up() {
    for interval in INTERVALS_MS.map(ms) {
        for (closed, open) in [(1, 0), (1, 1), (8, 1), (20, 20)] {
            let mut world = one_host(closed, open, interval, |_| {});
            run_truthfully(&mut world, ms(90_000));
            let expected = [vec![Refused; closed.into()], vec![Ok; open.into()]].concat();
            assert_eq!(world.reasons(), expected, "{interval:?}");
            let transitions: Vec<_> = world.backends().iter().map(|it| it.transitions).collect();
            assert_eq!(transitions, vec![1; expected.len()], "{interval:?}");

            // The next run finds the ration spent.
            world.restart();
            run_truthfully(&mut world, ms(10_000));
        }
    }
}

/// The bounds are those of docs/health.md.
#[test]
fn a_port_is_followed_beside_closed_ones() {
    for interval in INTERVALS_MS.map(ms) {
        for closed in [1, 2, 8] {
            let mut world = one_host(closed, 1, interval, |_| {});
            for port in 0..closed {
                world.run(ms(20_000 + 370 * u64::from(port)));
                let is = |reason| move |world: &World| world.reasons()[usize::from(port)] == reason;
                world.network.backends[0]
                    .closed_ports
                    .remove(&(1000 + port));
                let rose = time_until(&mut world, is(Ok));
                world.run(ms(20_000));
                world.network.backends[0].closed_ports.insert(1000 + port);
                let fell = time_until(&mut world, is(Refused));
                assert!(
                    rose <= interval * 4 + ms(3000) * (u32::from(closed) + 1),
                    "{rose:?}"
                );
                assert!(fell <= interval + ms(5000), "{fell:?}");
            }
        }
    }
}

#[test]
fn ports_that_close_and_open_together_are_all_followed() {
    let mut world = one_host(0, 40, ms(1000), |_| {});
    let all = |reason| move |world: &World| world.reasons() == [reason; 40];
    world.run(ms(10_000));
    world.network.backends[0].closed_ports = (1000..1040).collect();
    let fell = time_until(&mut world, all(Refused));
    run_truthfully(&mut world, ms(30_000));
    world.network.backends[0].closed_ports.clear();
    let rose = time_until(&mut world, all(Ok));
    assert!(
        fell <= ms(3000) * 40 && rose <= ms(10_000),
        "{fell:?} {rose:?}"
    );
}

#[test]
fn a_closed_port_settles_down_under_limits_that_cannot_be_seen() {
    // Others use up the host's global ration; or its own limit is stricter than Linux's default.
    for (lost, spacing) in [(0.5, ms(1000)), (0.0, ms(5000))] {
        let mut world = one_host(1, 0, ms(1000), |backend| {
            (backend.errors_lost, backend.error_spacing) = (lost, spacing);
        });
        world.run(ms(180_000));
        let before = world.backends()[0].transitions;
        run_truthfully(&mut world, ms(600_000));
        assert_eq!(
            (world.reasons(), world.backends()[0].transitions),
            (vec![Refused], before)
        );
    }
}

#[test]
fn one_refusal_does_not_bring_a_port_down() {
    for interval in INTERVALS_MS.map(ms) {
        let mut world = one_host(0, 1, interval, |_| {});
        world.run(ms(10_000));
        world.network.backends[0].closed_ports.insert(1000);
        while world.network.refusals == 0 {
            world.run(ms(1));
        }
        world.network.backends[0].closed_ports.clear();
        world.run(ms(20_000));
        assert_eq!(
            (world.reasons(), world.backends()[0].transitions),
            (vec![Ok], 1)
        );
    }
}

#[test]
fn silence_is_no_success_while_this_host_drops_replies() {
    let mut world = one_host(1, 0, ms(1000), |_| {});
    world.pools[0].pool.checks[0] = Check {
        kind: CheckKind::Udp { echo: false },
        ..world.pools[0].pool.checks[0].clone()
    };
    world.reload();
    world.run(ms(5000));
    world.overflowing_until = world.now() + ms(20_000);
    run_truthfully(&mut world, ms(30_000));
    assert_eq!(world.reasons(), [Refused]);
}

#[test]
fn a_reply_that_is_wrong_in_one_field_is_rejected_for_that_reason() {
    type Flaw = fn(&mut Message, &mut u8);
    let flaws: [(Flaw, Option<Reject>); 8] = [
        (|_, _| {}, None),
        (|reply, _| reply.token ^= 2, Some(Reject::Acknowledgement)),
        (
            |reply, _| reply.token ^= 1 << 31,
            Some(Reject::Acknowledgement),
        ),
        (|reply, _| reply.to_port ^= 1, Some(Reject::Acknowledgement)),
        (
            |reply, _| reply.from_port += 1,
            Some(Reject::UnknownBackend),
        ),
        (
            |reply, _| reply.from_mac = Mac([2; 6]),
            Some(Reject::BackendMac),
        ),
        (
            |reply, _| reply.ends = Ends::new(reply.ends.from(), reply.ends.from()).unwrap(),
            Some(Reject::Malformed),
        ),
        (|_, host| *host = 3, Some(Reject::Vtep)),
    ];
    // With no true reply, each kind has the verdict that the false one would reverse.
    for (kind, form, verdicts) in [
        (CheckKind::Icmp, Form::EchoReply, [Timeout, Ok]),
        (
            CheckKind::Udp { echo: true },
            Form::EchoReply,
            [Timeout, Ok],
        ),
        (
            CheckKind::Udp { echo: false },
            Form::PORT_UNREACHABLE,
            [Ok, Refused],
        ),
    ] {
        for (place, (flaw, reject)) in [0, 1]
            .into_iter()
            .flat_map(|it| flaws.map(|flaw| (it, flaw)))
        {
            let silent = |number| Backend {
                listener: Listener::Silent,
                ..Backend::new(number, 2)
            };
            let backends = vec![silent(0), silent(1)];
            let check = Check {
                rise: 1,
                fall: 1,
                ..check(kind.clone(), ms(1000))
            };
            let spec = pool(&backends[place..=place], check, SendMode::Direct);
            let mut world = World::new(1, backends, vec![spec]);
            world.run(ms(5000));
            let (probe, mut host) = (next_message(&mut world), 2);
            let mut reply = probe.reply(form);
            flaw(&mut reply, &mut host);
            let mut expected = [0; Reject::ALL.len()];
            reject.inspect(|&reason| expected[reason as usize] = 2);
            // A good one counts once, and not for a later probe.
            expected[Reject::Late as usize] = reject.map_or(1, |_| 0);
            for verdict in [verdicts[usize::from(reject.is_none())], verdicts[0]] {
                let checks = world.backends()[0].checks;
                world
                    .network
                    .schedule(world.now() + ms(1), carried(reply.frame(), host));
                world.run(ms(900));
                assert_eq!(world.reasons(), [verdict], "{reply:?}");
                assert!(world.backends()[0].checks > checks);
                world.run(ms(5100));
            }
            assert_eq!(world.tally.rejected, expected, "{reply:?}");
        }
    }
}

#[test]
fn a_reply_from_any_mac_must_still_have_the_vtep_and_the_token() {
    let backends = vec![Backend {
        listener: Listener::Silent,
        ..Backend::new(0, 2)
    }];
    let spec = pool(&backends, check(CheckKind::Icmp, ms(1000)), SendMode::Port);
    let mut world = World::new(1, backends, vec![spec]);
    for (any_mac, host, flipped, reject) in [
        (false, 2, 0, Some(Reject::BackendMac)),
        (true, 3, 0, Some(Reject::Vtep)),
        (true, 2, 2, Some(Reject::Acknowledgement)),
        (true, 2, 0, None),
        (false, 2, 0, Some(Reject::BackendMac)),
    ] {
        let vnis = any_mac.then_some(VNI).into_iter().collect();
        world.health_table.set_any_mac(vnis);
        world.run(ms(5000));
        let mut reply = next_message(&mut world).reply(Form::EchoReply);
        (reply.from_mac, reply.token) = (Mac([2; 6]), reply.token ^ flipped);
        let mut expected = world.tally;
        match reject {
            Some(reason) => expected.rejected[reason as usize] += 1,
            None => expected.nic_replies += 1,
        }
        (world.network).schedule(world.now() + ms(1), carried(reply.frame(), host));
        world.run(ms(2000));
        assert_eq!(
            (world.tally.rejected, world.tally.nic_replies),
            (expected.rejected, expected.nic_replies)
        );
    }
}

#[test]
fn a_starved_prober_keeps_an_open_port_up() {
    let mut world = one_host(0, 1, ms(1000), |_| {});
    world.run(ms(5000));
    for _ in 0..100 {
        world.prober_frozen_until = world.now() + ms(330);
        world.run(ms(331));
        assert_eq!(world.reasons(), [Ok]);
    }
}
