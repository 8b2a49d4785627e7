//! Loss, reordering, duplication and forgery within a connection, and this host's own delays.

use std::net::Ipv4Addr;

use evpulse_engine::message::Reject;
use evpulse_engine::packet::Payload;
use evpulse_engine::{
    Application, Check, DataCheck, ExpectCheck, Expected, Mac, Protocol, Reason, Secret, SendMode,
};

use crate::server::Behaviour::{AnswerAndClose, AnswerAndWait, Greet};
use crate::world::{Faults, InTransit, VTEP, World, answer, check, http, ms, seeds, vni};

/// It passes only if every byte of a body of several windows comes once and in order.
fn exact_body(reuse: bool) -> (Check, Vec<u8>) {
    let body = String::from_iter((0..2500).map(|number| format!("{number},")));
    let answer = answer(200, body.as_bytes());
    let check = http(|it| {
        (it.body, it.reuse) = (Some(body), reuse);
        // The request takes several segments too.
        it.headers = vec![("X-Long".into(), Secret::new([b'x'; 3000]))];
    });
    (check, answer)
}

fn expect(send: &[u8], expect: &str, transport: Protocol) -> Check {
    let application = Application::Expect(ExpectCheck {
        send: Secret::new(send),
        expect: Some(Expected::Regex(expect.into())),
    });
    check(DataCheck {
        transport,
        ..DataCheck::plain(application)
    })
}

/// Half of the backends keep their connections.
fn under(faults: Faults, seed: u64, seconds: u64) -> World {
    let send = [SendMode::Port, SendMode::Direct][seed as usize % 2];
    let mut world = World::new(seed, send, seed % 3 != 2);
    world.faults = faults;
    for id in 0..4 {
        let (check, answer) = exact_body(id % 2 == 1);
        let check = Check::new(check.kind, ms(2000));
        world.add(
            id,
            check,
            [AnswerAndClose, AnswerAndWait][id as usize % 2](answer),
        );
    }
    world.run_until(ms(10_000), |it| {
        (0..4).all(|id| it.reason(id) == Reason::Ok)
    });
    for _ in 0..seconds * 10 {
        world.run(ms(100));
        for id in 0..4 {
            assert_eq!(world.reason(id), Reason::Ok, "seed {seed}");
            let failure = world.records[&id].findings.failure;
            assert!(
                failure.is_none_or(|it| it.reason() == Reason::Timeout),
                "seed {seed}: {failure:?}"
            );
        }
    }
    for server in world.servers.values() {
        assert!(server.requests.len() as u64 >= seconds / 3);
        assert!(server.requests.iter().all(|it| *it == server.requests[0]));
    }
    world
}

fn assert_no_check_fails(faults: Faults) {
    for seed in seeds() {
        let world = under(faults, seed, 20);
        assert!(
            world.records.values().all(|it| it.failures == 0),
            "seed {seed}"
        );
    }
}

#[test]
fn duplicates_fail_no_check() {
    assert_no_check_fails(Faults {
        duplication: 0.3,
        ..Faults::default()
    });
}

#[test]
fn reordering_fails_no_check() {
    assert_no_check_fails(Faults {
        reordering: 0.3,
        ..Faults::default()
    });
}

#[test]
fn loss_with_both_takes_no_backend_out_and_corrupts_no_byte() {
    for seed in seeds() {
        let (loss, duplication, reordering) = (0.03, 0.05, 0.05);
        under(
            Faults {
                loss,
                duplication,
                reordering,
            },
            seed,
            60,
        );
    }
}

#[test]
fn the_loss_of_any_one_frame_fails_no_check_and_leaves_no_connection() {
    let (long, long_answer) = exact_body(false);
    let cases = [
        (http(|_| {}), AnswerAndClose(answer(200, b"ok"))),
        (http(|_| {}), AnswerAndWait(answer(200, b"ok"))),
        (long, AnswerAndClose(long_answer)),
        (
            expect(b"", "^220 ", Protocol::Tcp),
            Greet(b"220 ready\r\n".into()),
        ),
    ];
    for (check, behaviour) in cases {
        for lost in 0..40 {
            let check = Check {
                interval: ms(5000),
                max_age: ms(20_000),
                ..check.clone()
            };
            let mut world = World::with(check, behaviour.clone());
            let mut numbers = 0..;
            world.drops = Box::new(move |_| numbers.next() == Some(lost));
            world.run_until(ms(6000), |it| it.records[&0].checks == 1);
            assert_eq!(world.reason(0), Reason::Ok, "frame {lost}");
            world.run_until(ms(1500), |it| it.servers[&0].open_connections() == 0);
        }
    }
}

#[test]
fn a_check_thread_that_is_late_takes_no_backend_out() {
    let mut world = World::with(http(|_| {}), AnswerAndClose(answer(200, b"ok")));
    for _ in 0..5 {
        world.run_until(ms(2000), |it| it.prober.active_streams() == 0);
        world.stalled_until = world.now + ms(2500);
        world.run(ms(3000));
    }
    assert_eq!(
        (world.reason(0), world.records[&0].failures),
        (Reason::Ok, 0)
    );
    assert!(world.tally.local_faults >= 5);
}

#[test]
fn a_check_thread_that_has_stalled_keeps_no_backend_up() {
    let mut world = World::with(http(|_| {}), AnswerAndClose(answer(200, b"ok")));
    world.run_until(ms(1100), |it| it.reason(0) == Reason::Ok);
    world.stalled_until = world.now + ms(60_000);
    world.run_until(ms(5001), |it| it.reason(0) == Reason::Stale);
}

/// The frame with the backend's answer, which is kept from the prober.
fn held_answer(world: &mut World) -> Vec<u8> {
    let (keep, kept) = std::sync::mpsc::channel();
    world.drops = Box::new(move |frame| match frame {
        InTransit::FromBackend(frame) if frame.ends_with(b"ok") => {
            let _ = keep.send(frame.clone());
            true
        }
        _ => false,
    });
    world.run_until(ms(5100), |it| !it.servers[&0].requests.is_empty());
    kept.try_recv().unwrap()
}

#[test]
fn an_answer_counts_only_with_its_tenant_path_checksum_and_acknowledgement() {
    let mut world = World::with(http(|_| {}), AnswerAndWait(answer(200, b"ok")));
    let genuine = held_answer(&mut world);
    let (payload, _) = Payload::parse(&genuine).unwrap();
    let mut other_token = payload.bytes.to_vec();
    other_token[8] ^= 1;
    let mut corrupt = genuine.clone();
    *corrupt.last_mut().unwrap() ^= 1;
    let from_mac = Mac([2; 6]);
    world.receive(vni(2), &genuine, VTEP);
    world.receive(vni(1), &genuine, Ipv4Addr::new(192, 0, 2, 3));
    world.receive(vni(1), &corrupt, VTEP);
    for forged in [
        Payload {
            from_mac,
            ..payload
        },
        Payload {
            bytes: &other_token,
            ..payload
        },
    ] {
        world.receive(vni(1), &forged.frame().unwrap(), VTEP);
    }
    world.run(ms(150));
    assert_eq!(world.reason(0), Reason::Pending);

    world.receive(vni(1), &genuine, VTEP);
    world.run_until(ms(10), |it| it.reason(0) == Reason::Ok);
    for reason in [
        Reject::Malformed,
        Reject::Vtep,
        Reject::Checksum,
        Reject::BackendMac,
    ] {
        assert_eq!(world.tally.rejected[reason as usize], 1, "{reason:?}");
    }
}

#[test]
fn an_answer_after_the_deadline_does_not_count_and_is_reset() {
    let check = Check {
        interval: ms(5000),
        retry: ms(5000),
        fall: 1,
        ..http(|_| {})
    };
    let mut world = World::with(check, AnswerAndWait(answer(200, b"ok")));
    let late = held_answer(&mut world);
    world.run_until(ms(1100), |it| it.reason(0) == Reason::Timeout);
    world.receive(vni(1), &late, VTEP);
    world.run(ms(300));
    assert_eq!(
        (world.records[&0].checks, world.server().open_connections()),
        (1, 0)
    );
}

#[test]
fn a_datagram_is_sent_again_at_half_the_timeout_from_a_port_that_follows_no_order() {
    let mut world = World::new(1, SendMode::Direct, true);
    world.add_session(vni(1), 0, expect(b"ping", "^pong", Protocol::Udp));
    let mut ports = Vec::new();
    for checks in 1..=8 {
        world.sent.clear();
        world.run_until(ms(1100), |it| it.sent.len() == 1);
        let wait = world.run_until(ms(510), |it| it.sent.len() == 2);
        assert!(wait >= ms(500) && world.sent[0] == world.sent[1]);
        let request = world.sent[0].1.clone();
        let (request, _) = Payload::parse(&request).unwrap();
        let answer = Payload {
            from_mac: request.to_mac,
            to_mac: request.from_mac,
            ends: request.ends.reversed(),
            from_port: request.to_port,
            to_port: request.from_port,
            bytes: b"pong",
            ..request
        };
        world.receive(vni(1), &answer.frame().unwrap(), VTEP);
        world.run_until(ms(300), |it| it.records[&0].checks == checks);
        ports.push(request.from_port);
    }
    assert_eq!(
        (world.reason(0), world.records[&0].failures),
        (Reason::Ok, 0)
    );
    let steps = ports.windows(2).map(|pair| pair[0].abs_diff(pair[1]));
    assert!(steps.filter(|&step| step > 2000).count() >= 4, "{ports:?}");
    world.run_until(ms(4600), |it| it.reason(0) == Reason::Timeout);
}
