//! Backends that never finish, and tenants with more connections than they may have.

use evpulse_engine::message::HostFault;
use evpulse_engine::packet::{Flags, TcpSegment};
use evpulse_engine::stream::MAX_STREAMS_PER_TENANT;
use evpulse_engine::{Check, DataFailure, Malformed, Reason, SendMode, Step};

use crate::server::Behaviour::{AnswerAndClose, Hang, Repeat};
use crate::world::{VTEP, World, answer, http, ms, vni};

#[test]
fn an_endless_or_trickling_answer_costs_its_own_check_only() {
    let (status, head) = (&b"HTTP/1.1 200 OK\r\n"[..], &b"HTTP/1.1 200 OK\r\n\r\n"[..]);
    let header = [&b"X: "[..], &[b'x'; 8000], b"\r\n"].concat();
    let too_long = DataFailure::Malformed(Malformed::HeadersTooLong);
    let too_many = DataFailure::Malformed(Malformed::TooManySegments);
    let cases = [
        (status, header, 0, too_long),
        (head, vec![b'x'; 8000], 0, DataFailure::BodyLacksText),
        (
            head,
            vec![b'x'],
            50,
            DataFailure::TimedOut(Step::RestOfAnswer),
        ),
        (head, vec![b'x'], 0, too_many),
    ];
    for (first, rest, pause, failure) in cases {
        let check = http(|it| it.body = Some("ready".into()));
        let slow = Check {
            timeout: ms(3000),
            fall: 1,
            ..Check::new(check.kind.clone(), ms(3000))
        };
        let mut world = World::with(slow, Repeat(first.into(), rest, ms(pause)));
        world.add(1, check, AnswerAndClose(answer(200, b"ready")));
        for _ in 0..100 {
            world.run(ms(100));
            assert!(world.prober.active_streams() <= 3 && world.server().open_connections() <= 2);
        }
        assert_eq!(world.records[&0].findings.failure, Some(failure));
        assert_eq!(world.reason(0), failure.reason());
        assert_eq!(
            (world.reason(1), world.records[&1].failures),
            (Reason::Ok, 0)
        );
    }
}

#[test]
fn a_body_that_no_condition_needs_is_cut_off_after_the_verdict() {
    let head = b"HTTP/1.1 200 OK\r\n\r\n";
    for (rest, pause) in [(vec![b'x'; 8000], 0), (vec![b'x'], 50)] {
        let mut world = World::with(http(|_| {}), Repeat(head.into(), rest, ms(pause)));
        world.run(ms(10_000));
        assert_eq!(
            (world.reason(0), world.records[&0].failures),
            (Reason::Ok, 0)
        );
        assert!(world.server().resets >= 8 && world.server().open_connections() <= 2);
    }
}

#[test]
fn a_tenant_at_its_limit_of_connections_is_named_and_costs_no_other_a_check() {
    let mut world = World::new(1, SendMode::Direct, true);
    world.add(0, http(|_| {}), AnswerAndClose(answer(200, b"ok")));
    let hung = Check {
        timeout: ms(60_000),
        ..http(|_| {})
    };
    let ids = 1..=MAX_STREAMS_PER_TENANT as u32 + 10;
    ids.clone()
        .for_each(|id| world.add_session(vni(2), id, hung.clone()));
    for _ in 0..3000 {
        world.run(ms(1));
        // The second tenant's backends accept each connection, and say no more.
        for (_, frame) in std::mem::take(&mut world.sent) {
            let syn = TcpSegment::parse(&frame).filter(|it| it.0.flags == Flags::Syn);
            if let Some((syn, _)) = syn {
                world.receive(vni(2), &syn.reply(Flags::SynAck, 1).frame(), VTEP);
            }
        }
        assert!(world.prober.active_streams() <= MAX_STREAMS_PER_TENANT + 1);
    }
    assert_eq!(world.host_faults, [HostFault::ConnectionLimit(vni(2))]);
    assert!(ids.into_iter().all(|id| world.records[&id].failures == 0));
    assert_eq!(
        (world.reason(0), world.records[&0].failures),
        (Reason::Ok, 0)
    );
}

#[test]
fn port_checks_go_on_in_time_while_the_check_thread_is_behind() {
    let mut world = World::new(1, SendMode::Direct, true);
    world.stalled_until = world.now + ms(3000);
    (1..=1000).for_each(|id| world.add(id, http(|_| {}), AnswerAndClose(answer(200, b"ok"))));
    world.add(0, Check::tcp(ms(100)), AnswerAndClose(Vec::new()));
    world.run(ms(2900));
    assert!(world.prober.active_streams() < 300);
    assert!(world.records[&0].checks >= 26);
    assert_eq!(world.tally.lag.counts[1..].iter().sum::<u64>(), 0);
    world.run_until(ms(1000), |it| {
        (0..=1000).all(|id| it.reason(id) == Reason::Ok)
    });
    assert!(world.records.values().all(|it| it.failures == 0));
}

#[test]
fn checks_that_ask_for_four_times_the_check_threads_time_stretch_and_all_pass() {
    let mut world = World::new(1, SendMode::Direct, true);
    world.connection_costs[0] = ms(5);
    let check = Check::new(http(|_| {}).kind, ms(500));
    (0..400).for_each(|id| world.add(id, check.clone(), AnswerAndClose(answer(200, b"ok"))));
    let all_up = |world: &World| (0..400).all(|id| world.reason(id) == Reason::Ok);
    world.run_until(ms(3000), all_up);
    for _ in 0..100 {
        world.run(ms(100));
        assert!(all_up(&world));
    }
    assert!(world.records.values().all(|it| it.failures == 0));
    assert_eq!(world.tally.local_faults, 0);
    assert!(world.stretches.iter().map(|it| it.0).eq([vni(1)]));
}

#[test]
fn a_tenant_with_costly_checks_leaves_another_its_share_of_the_check_threads_time() {
    let mut world = World::new(1, SendMode::Direct, true);
    world.connection_costs = [ms(1) / 20, ms(10)];
    for id in 0..700 {
        let server = AnswerAndClose(answer(200, b"ok"));
        world.add_in(vni(1 + id / 400), id, http(|_| {}), server);
    }
    world.run(ms(10_000));
    assert!((0..400).all(|id| world.records[&id].checks >= 8));
    assert!(world.stretches.iter().map(|it| it.0).eq([vni(2)]));
    assert!(world.records.values().all(|it| it.failures == 0));
}

#[test]
fn segments_that_the_filter_drops_excuse_the_timeouts_of_connections_only() {
    let mut world = World::with(http(|_| {}), Hang);
    world.add_session(vni(1), 1, Check::default());
    for _ in 0..50 {
        world.wire.stream_losses += 1;
        world.run(ms(100));
    }
    assert_eq!(
        [world.reason(0), world.reason(1)],
        [Reason::Pending, Reason::Timeout]
    );
    world.run_until(ms(5000), |it| it.reason(0) == Reason::Timeout);
}
