use evpulse_engine::{MAX_BODY_BYTES, Secret, Step};

use crate::http2_server::*;
use crate::*;

pub fn http2(change: impl FnOnce(&mut HttpCheck)) -> DataCheck {
    http(|it| {
        it.http2 = true;
        change(it);
    })
}

fn connect(check: &DataCheck) -> (Conversation, Server) {
    let mut client = start(check);
    let server = Server::new(&mut client);
    (client, server)
}

fn goodbye(last_stream: u8, code: u8) -> Vec<u8> {
    frame(GOAWAY, 0, 0, &[0, 0, 0, last_stream, 0, 0, 0, code])
}

#[test]
fn the_request_has_no_header_that_http2_forbids() {
    let (mut client, mut server) = connect(&http2(|it| {
        it.path = "/a?b".into();
        it.headers = vec![
            ("Keep-Alive".into(), Secret::new("5")),
            ("X-Key".into(), Secret::new("k")),
        ];
    }));
    let request = server.answer(&mut client, 200, "");
    assert_eq!(request.uri(), "http://10.0.0.1:8080/a?b");
    let headers = request.headers().iter();
    let headers: Vec<_> =
        (headers.map(|(name, it)| (name.as_str(), it.to_str().unwrap()))).collect();
    assert_eq!(
        headers,
        [
            ("user-agent", USER_AGENT),
            ("accept", "*/*"),
            ("x-key", "k")
        ]
    );
}

#[test]
fn an_answer_is_judged_and_the_connection_ends_with_goaway() {
    for (status, body, expected) in [
        (200, "ready", PASSED),
        (200, "busy", failed(DataFailure::BodyLacksText)),
        (503, "ready", failed(DataFailure::HttpStatus(503))),
    ] {
        let (mut client, mut server) = connect(&http2(|it| it.body = Some("ready".into())));
        server.answer(&mut client, status, body);
        assert_eq!(outcome(&mut client), expected);
        assert!(server.has_ended);
    }
}

#[test]
fn a_check_that_times_out_cancels_its_stream_and_says_goodbye() {
    let (mut client, mut server) = connect(&http2(|_| ()));
    let _request = server.accept(&mut client);
    assert_eq!(client.time_out(), DataFailure::TimedOut(Step::Answer));
    let cancel = frame(RST_STREAM, 0, 1, &[0, 0, 0, 8]);
    assert_eq!(sent(&mut client), [cancel, goodbye(0, 0)].concat());
}

#[test]
fn a_kept_connection_carries_more_than_its_first_window() {
    let (mut client, mut server) = connect(&http2(|it| it.reuse = true));
    for _ in 0..20 {
        server.answer(&mut client, 200, &"-".repeat(MAX_BODY_BYTES));
        assert_eq!(outcome(&mut client), KEPT);
        client.ask_again();
    }
    server.answer(&mut client, 200, &"-".repeat(MAX_BODY_BYTES + 1));
    assert_eq!(outcome(&mut client), (Some(Ok(())), Next::Reset));
}

#[test]
fn a_kept_connection_answers_pings_and_obeys_goaway() {
    let (mut client, mut server) = connect(&http2(|it| it.reuse = true));
    server.answer(&mut client, 200, "");
    assert_eq!(outcome(&mut client), KEPT);
    assert_eq!(
        give(&mut client, frame(PING, 0, 0, b"12345678")),
        (None, Next::Keep)
    );
    assert_eq!(sent(&mut client), frame(PING, 1, 0, b"12345678"));
    server.connection.graceful_shutdown();
    server.talk(&mut client);
    assert_eq!(outcome(&mut client), (None, Next::Close));
}

#[test]
fn an_answer_after_goaway_counts_but_ends_the_connection() {
    let answer = script(&[goodbye(1, 0), headers(END_STREAM, &[(":status", "200")])]);
    assert_eq!(answered(&http2(|it| it.reuse = true), answer), PASSED);
}

#[test]
fn interim_answers_tiny_frames_and_trailers_are_accepted() {
    let answer = script(&[
        headers(0, &[(":status", "103")]),
        headers(0, &[(":status", "200")]),
        frame(DATA, 0, 1, b"-").repeat(5000),
        frame(DATA, 0, 1, b"!"),
        headers(END_STREAM, &[("a", "b")]),
    ]);
    assert_eq!(
        answered(&http2(|it| it.body_regex = Some("-!$".into())), answer),
        PASSED
    );
}

#[test]
fn each_way_of_not_answering_has_its_failure() {
    let reset = |code| frame(RST_STREAM, 0, 1, &[0, 0, 0, code]);
    for (answer, expected) in [
        (
            b"HTTP/1.1 400 Bad Request\r\n\r\n".into(),
            malformed(Malformed::NotHttp2),
        ),
        (script(&[reset(13)]), malformed(Malformed::NotHttp2)),
        (
            script(&[reset(2)]),
            failed(DataFailure::Reset(Step::Answer)),
        ),
        (
            script(&[goodbye(0, 0)]),
            failed(DataFailure::Closed(Step::Answer)),
        ),
        (script(&[goodbye(0, 1)]), malformed(Malformed::Http2)),
        (
            script(&[frame(DATA, 0, 0, b"a")]),
            malformed(Malformed::Http2),
        ),
        (
            script(&[frame(DATA, 0, 1, &[0; 16_385])]),
            malformed(Malformed::Http2),
        ),
        (
            script(&[headers(END_STREAM, &[("a", "b")])]),
            malformed(Malformed::Http2),
        ),
    ] {
        assert_eq!(
            answered(&http2(|_| ()), &answer),
            expected,
            "{}",
            answer.escape_ascii()
        );
    }
}

#[test]
fn a_flood_that_demands_replies_is_cut_off() {
    for demand in [frame(PING, 0, 0, &[0; 8]), frame(SETTINGS, 0, 0, &[])] {
        let mut client = start(&http2(|_| ()));
        for segment in script(&[demand.repeat(20_000)]).chunks(1220) {
            client.receive(segment);
        }
        assert_eq!(outcome(&mut client), refused(Malformed::Flood));
        assert!(client.output().len() < 40_000);
    }
}

#[test]
fn an_endless_header_block_is_counted_and_cut_off() {
    // Each byte names a whole field of the static table.
    let fields = [0x90; 4000];
    let mut client = start(&http2(|_| ()));
    let begun = script(&[
        frame(HEADERS, 0, 1, &[0x88]),
        frame(CONTINUATION, 0, 1, &fields),
    ]);
    assert_eq!(give(&mut client, begun), WAITING);
    assert!(client.held_bytes() > 200_000);
    let more = frame(CONTINUATION, 0, 1, &fields).repeat(100);
    assert_eq!(give(&mut client, more).0, malformed(Malformed::Http2).0);
    assert_eq!(client.held_bytes(), 0);
}

/// h2 panics if anything but headers is first in a stream's queue, so no order may bring that about.
#[test]
fn frames_in_any_order_pass_only_with_a_final_status() {
    let frames = [
        headers(0, &[(":status", "200")]),
        headers(END_STREAM, &[(":status", "200")]),
        headers(0, &[(":status", "101")]),
        headers(0, &[(":status", "103")]),
        headers(END_STREAM, &[(":status", "103")]),
        headers(0, &[(":status", "500"), ("content-length", "x")]),
        headers(0, &[(":status", "500"), ("connection", "close")]),
        headers(END_STREAM, &[("a", "b")]),
        frame(DATA, 0, 1, b"a"),
        frame(DATA, END_STREAM, 1, b""),
        frame(RST_STREAM, 0, 1, &[0; 4]),
        goodbye(0, 0),
    ];
    let (check, count) = (http2(|it| it.reuse = true), frames.len());
    for number in 0..count.pow(3) {
        let order = [1, count, count * count].map(|place| number / place % count);
        let mut client = start(&check);
        client.receive(&script(&order.map(|index| frames[index].clone())));
        client.peer_closed();
        let has_passed = client.take_verdict().unwrap().is_ok();
        assert!(!has_passed || order.iter().any(|&it| it < 2), "{order:?}");
        assert!(has_passed || order[0] >= 2, "{order:?}");
    }
}
