//! Connections on a network that works: verdicts, closing, reuse, and the way that frames take.

use std::net::Ipv4Addr;

use evpulse_engine::message::ProberCommand;
use evpulse_engine::packet::Payload;
use evpulse_engine::prober::Egress;
use evpulse_engine::{Check, DataFailure, Reason, SendMode, Step, StepTimes};

use crate::server::Behaviour::{AnswerAndClose, AnswerAndWait, AnswerOnce, Hang, Refuse};
use crate::world::{BACKEND_MAC, World, answer, http, ms, vni};

fn has_ended(world: &World) -> bool {
    world.prober.active_streams() == 0 && world.servers[&0].open_connections() == 0
}

#[test]
fn a_backend_goes_down_for_each_cause_and_up_again_on_every_path() {
    let causes = [
        (
            AnswerAndClose(answer(503, b"")),
            Reason::Status,
            Some(DataFailure::HttpStatus(503)),
        ),
        (
            AnswerAndClose(Vec::new()),
            Reason::Protocol,
            Some(DataFailure::Closed(Step::Answer)),
        ),
        (
            Hang,
            Reason::Timeout,
            Some(DataFailure::TimedOut(Step::Answer)),
        ),
        (Refuse, Reason::Refused, None),
    ];
    for send in [SendMode::Port, SendMode::Direct] {
        for filtered in [false, true] {
            let mut world = World::new(1, send, filtered);
            world.add(0, http(|_| {}), AnswerAndClose(answer(200, b"ok")));
            for (behaviour, reason, failure) in causes.clone() {
                world.run_until(ms(3100), |it| it.reason(0) == Reason::Ok);
                assert_eq!(world.records[&0].findings.failure, None);
                let healthy = std::mem::replace(&mut world.server().behaviour, behaviour);
                world.run_until(ms(4600), |it| it.reason(0) == reason);
                assert_eq!(world.records[&0].findings.failure, failure);
                world.server().behaviour = healthy;
            }
            assert_eq!(world.tally.rejected.iter().sum::<u64>(), 0);
        }
    }
}

#[test]
fn each_step_has_the_time_for_which_it_waited_for_the_backend() {
    let mut world = World::with(http(|_| {}), AnswerAndClose(answer(200, b"")));
    world.run_until(ms(1100), |it| it.servers[&0].open_connections() == 1);
    world.stalled_until = world.now + ms(100);
    world.run_until(ms(200), |it| it.reason(0) == Reason::Ok);
    let (connect, tls, answer) = (2000, 0, 2000);
    assert_eq!(
        world.records[&0].findings.steps,
        StepTimes {
            connect,
            tls,
            answer
        }
    );
    assert_eq!(world.records[&0].outcome.unwrap().rtt_us, 2000);
}

#[test]
fn a_connection_ends_with_a_fin_whoever_closes_first_and_whatever_the_verdict() {
    let long = answer(200, &[b'x'; 60_000]);
    let behaviours = [
        AnswerAndClose(answer(200, b"ok")),
        AnswerAndWait(answer(200, b"ok")),
        AnswerAndWait(answer(503, &[b'x'; 20_000])),
        AnswerAndClose(long),
    ];
    for behaviour in behaviours {
        let mut world = World::with(http(|_| {}), behaviour);
        world.run(ms(5000));
        world.run_until(ms(100), has_ended);
        let server = world.server();
        assert!(server.accepted >= 4);
        assert_eq!((server.requests.len(), server.resets), (server.accepted, 0));
    }
}

#[test]
fn a_short_check_takes_three_frames_from_this_host() {
    let mut world = World::with(http(|_| {}), AnswerAndClose(answer(200, b"ok")));
    world.run_until(ms(1100), |it| it.reason(0) == Reason::Ok);
    world.run_until(ms(100), has_ended);
    assert_eq!(world.sent.len(), 3);
}

#[test]
fn in_port_mode_a_connection_goes_on_by_the_way_that_its_syn_ack_came() {
    for filtered in [false, true] {
        let mut world = World::new(1, SendMode::Port, filtered);
        world.add(0, http(|_| {}), AnswerAndClose(answer(200, b"ok")));
        world.run_until(ms(1100), |it| it.reason(0) == Reason::Ok);
        let (to_backend, to_conntrack): (Vec<_>, Vec<_>) =
            (world.sent.iter()).partition(|it| it.1.starts_with(&BACKEND_MAC.0));
        let by_bridge = to_backend.iter().map(|it| matches!(it.0, Egress::Port(_)));
        assert_eq!(Vec::from_iter(by_bridge), [true, !filtered, !filtered]);
        let is_reset = |frame| Payload::parse(frame).unwrap().0.tcp().unwrap().rst();
        let resets = to_conntrack.iter().filter(|it| is_reset(&it.1));
        assert_eq!(resets.count(), usize::from(filtered));
    }
}

#[test]
fn a_reused_connection_outlasts_the_round_of_source_ports() {
    let mut world = World::with(
        http(|it| it.reuse = true),
        AnswerAndWait(answer(200, b"ok")),
    );
    world.run_until(ms(1100), |it| it.reason(0) == Reason::Ok);
    let port = Payload::parse(&world.sent[0].1).unwrap().0.from_port;
    world.run(ms(134_000));
    // Port checks of the same backend meet every source port in turn.
    (1..=5).for_each(|id| world.add_session_to(0, vni(1), id, Check::tcp(ms(10))));
    world.sent.clear();
    world.run(ms(3000));
    let segments = world.sent.iter().map(|it| Payload::parse(&it.1).unwrap().0);
    let ports = Vec::from_iter(
        segments
            .filter(|it| it.tcp().unwrap().syn())
            .map(|it| it.from_port),
    );
    assert!(ports.contains(&(port - 1)) && ports.contains(&(port + 1)) && !ports.contains(&port));
    assert_eq!(
        (world.records[&0].failures, world.server().accepted),
        (0, 1)
    );
    assert!(world.server().requests.len() >= 137);
}

#[test]
fn a_kept_connection_is_replaced_after_five_minutes() {
    let check = Check::new(http(|it| it.reuse = true).kind, ms(30_000));
    let mut world = World::with(check, AnswerAndWait(answer(200, b"ok")));
    world.run_until(ms(31_000), |it| it.servers[&0].accepted == 1);
    let age = world.run_until(ms(361_000), |it| it.servers[&0].accepted == 2);
    assert!(age >= ms(300_000));
    assert_eq!((world.records[&0].failures, world.server().resets), (0, 0));
}

#[test]
fn a_kept_connection_that_the_server_ends_costs_no_check() {
    for behaviour in [AnswerOnce, AnswerAndClose] {
        let mut world = World::with(http(|it| it.reuse = true), behaviour(answer(200, b"ok")));
        world.run(ms(10_000));
        assert!(world.records[&0].checks >= 8);
        assert_eq!(world.records[&0].failures, 0);
    }
}

#[test]
fn a_session_that_ends_lets_its_request_be_answered_and_then_closes() {
    let ends: [fn(&mut World); 2] = [World::stop, |it| it.apply(ProberCommand::Retire(0))];
    for end in ends {
        for requests_answered in [0, 1] {
            let behaviour = AnswerAndWait(answer(200, b"ok"));
            let mut world = World::with(http(|it| it.reuse = true), behaviour);
            world.run_until(ms(1100), |it| it.prober.active_streams() == 1);
            world.run(ms(100 * requests_answered));
            end(&mut world);
            world.run_until(ms(20), has_ended);
            assert_eq!(
                (world.server().requests.len(), world.server().resets),
                (1, 0)
            );
        }
    }
}

#[test]
fn a_suspended_tenant_resets_its_connections_and_sends_nothing_more() {
    for behaviour in [Hang, AnswerAndWait(answer(200, b"ok"))] {
        let mut world = World::with(http(|it| it.reuse = true), behaviour);
        world.run_until(ms(1100), |it| !it.servers[&0].requests.is_empty());
        world.run(ms(100));
        world.sent.clear();
        world.apply(ProberCommand::Suspend(vni(1)));
        world.run(ms(3000));
        assert_eq!((world.sent.len(), world.server().resets), (1, 1));
        assert!(has_ended(&world) && world.prober.in_flight() == 0);
    }
}

#[test]
fn a_kept_connection_is_closed_where_its_backend_has_moved_to() {
    for send in [SendMode::Port, SendMode::Direct] {
        let (mut world, check) = (World::new(1, send, true), http(|it| it.reuse = true));
        world.add(0, check.clone(), AnswerAndWait(answer(200, b"ok")));
        world.run(ms(2500));
        world.vtep = Ipv4Addr::new(192, 0, 2, 3);
        world.apply(ProberCommand::Retire(0));
        world.add_session(vni(1), 0, check);
        world.run(ms(2500));
        let server = world.server();
        assert_eq!(
            (server.accepted, server.open_connections(), server.resets),
            (2, 1, 0)
        );
    }
}
