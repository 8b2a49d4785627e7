use evpulse_engine::{MAX_BODY_BYTES, MAX_HEADER_BYTES, ProxyProtocol, Secret, Step};

use crate::*;

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

fn with_length(body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{body}")
}

fn wanting(text: &str) -> DataCheck {
    http(|it| it.body = Some(text.into()))
}

fn matching(regex: &str) -> DataCheck {
    http(|it| it.body_regex = Some(regex.into()))
}

#[test]
fn the_request_names_the_backend_and_evpulse() {
    for (endpoints, host) in [(ipv4(), "10.0.0.1:8080"), (ipv6(), "[fd00::1]:8080")] {
        assert_eq!(
            sent_text(&mut try_start(&http(|_| ()), endpoints).unwrap()),
            format!(
                "GET / HTTP/1.1\r\nHost: {host}\r\nUser-Agent: {USER_AGENT}\r\nAccept: */*\r\n\
                 Connection: close\r\n\r\n"
            )
        );
    }
}

#[test]
fn a_checks_headers_replace_ours() {
    let check = http(|it| {
        it.method = "POST".into();
        it.path = "/a?b".into();
        it.host = Some("shop".into());
        it.headers = vec![("user-agent".into(), Secret::new("mine"))];
        it.reuse = true;
    });
    assert_eq!(
        sent_text(&mut start(&check)),
        "POST /a?b HTTP/1.1\r\nHost: shop\r\nAccept: */*\r\nContent-Length: 0\r\n\
         user-agent: mine\r\n\r\n"
    );
}

#[test]
fn a_check_that_validation_should_have_refused_is_not_run() {
    for check in [
        http(|it| it.headers = vec![("A".into(), Secret::new("b\r\nC: d"))]),
        http(|it| it.host = Some("a\nb".into())),
        http(|it| it.path = "/ HTTP/1.0\r\n".into()),
        matching("("),
        matching("(a{1000}){1000}"),
    ] {
        assert!(try_start(&check, ipv4()).is_err(), "{check:?}");
    }
}

#[test]
fn the_proxy_header_goes_first() {
    for (version, endpoints, header) in [
        (
            ProxyProtocol::V1,
            ipv4(),
            "PROXY TCP4 10.0.0.250 10.0.0.1 40000 8080\r\n",
        ),
        (
            ProxyProtocol::V1,
            ipv6(),
            "PROXY TCP6 fd00::250 fd00::1 40000 8080\r\n",
        ),
        (ProxyProtocol::V2, ipv4(), "\r\n\r\n\0\r\nQUIT\n\x20\0\0\0"),
    ] {
        let mut check = http(|_| ());
        check.proxy_protocol = Some(version);
        let request = sent_text(&mut try_start(&check, endpoints).unwrap());
        assert!(request.starts_with(&format!("{header}GET / ")), "{request}");
    }
}

#[test]
fn the_status_is_judged_at_the_headers_and_the_body_is_still_read() {
    for (status, verdict) in [(302, Ok(())), (503, Err(DataFailure::HttpStatus(503)))] {
        let mut it = start(&http(|_| ()));
        let head = format!("HTTP/1.1 {status} X\r\nContent-Length: 4\r\n\r\n");
        assert_eq!(give(&mut it, head), (Some(verdict), Next::Wait));
        assert_eq!(give(&mut it, "ab"), WAITING);
        assert_eq!(it.held_bytes(), 0);
        assert_eq!(give(&mut it, "cd"), (None, Next::Close));
    }
}

#[test]
fn some_answers_have_no_body_whatever_their_headers_say() {
    for (method, status) in [("HEAD", 200), ("GET", 204), ("GET", 304)] {
        let answer = format!("HTTP/1.1 {status} X\r\nContent-Length: 9\r\n\r\n");
        assert_eq!(
            answered(&http(|it| it.method = method.into()), answer),
            PASSED
        );
    }
}

#[test]
fn text_is_found_across_segments_and_chunks() {
    let answer = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\
                  7\r\nrea rea\r\n1\r\nd\r\n2\r\ny!\r\n0\r\n\r\n";
    assert_eq!(answered(&wanting("ready"), answer), PASSED);
    assert_eq!(
        answered(&wanting("ready?"), answer),
        failed(DataFailure::BodyLacksText)
    );
}

#[test]
fn a_search_for_text_does_not_hold_the_body() {
    let mut it = start(&wanting("ready"));
    it.receive(b"HTTP/1.0 200 OK\r\n\r\n");
    (0..50).for_each(|_| it.receive(&[b'x'; 1200]));
    assert!(it.held_bytes() < 32, "{}", it.held_bytes());
    assert_eq!(give(&mut it, "ready"), (Some(Ok(())), Next::Wait));
}

#[test]
fn an_expression_is_not_fooled_by_where_a_segment_ends() {
    let mismatch = failed(DataFailure::BodyMismatch);
    for (regex, body, expected) in [
        ("ok$", "ok", PASSED),
        ("ok$", "ok then", mismatch),
        (r"\bup\b", "upset", mismatch),
        (r"\bup\b", "setup", mismatch),
        (r"\bup\b", "upé", PASSED),
        (r"(?u)\bup\b", "upé", mismatch),
        (r"(?u)\bup\b", "is up—yes", PASSED),
        ("^up", "it is far from being up", mismatch),
        ("^$", "", PASSED),
        ("^$", "a", mismatch),
        ("a.*z", "--a-----------z--", PASSED),
    ] {
        assert_eq!(
            answered(&matching(regex), with_length(body)),
            expected,
            "{regex} {body}"
        );
    }
}

#[test]
fn an_expression_passes_before_the_body_ends() {
    let mut it = start(&matching(r"\bup\b"));
    assert_eq!(give(&mut it, "HTTP/1.0 200 OK\r\n\r\nup"), WAITING);
    assert_eq!(give(&mut it, "\n"), (Some(Ok(())), Next::Wait));
}

#[test]
fn text_and_expression_must_both_hold() {
    let check = http(|it| (it.body, it.body_regex) = (Some("a".into()), Some("[0-9]".into())));
    assert_eq!(answered(&check, with_length("1 a")), PASSED);
    assert_eq!(
        answered(&check, with_length("a")),
        failed(DataFailure::BodyMismatch)
    );
    assert_eq!(
        answered(&check, with_length("1")),
        failed(DataFailure::BodyLacksText)
    );
}

#[test]
fn a_body_is_read_up_to_its_limit() {
    let body = |length: usize| with_length(&format!("{}!", "-".repeat(length - 1)));
    assert_eq!(answered(&wanting("!"), body(MAX_BODY_BYTES)), PASSED);
    let long = body(MAX_BODY_BYTES + 1);
    let lacks = Some(Err(DataFailure::BodyLacksText));
    assert_eq!(answered(&wanting("!"), &long), (lacks, Next::Reset));
    assert_eq!(answered(&http(|_| ()), &long), (Some(Ok(())), Next::Reset));
}

#[test]
fn headers_are_read_up_to_their_limit() {
    let head = |length: usize| format!("HTTP/1.1 204 X\nA: {}\n\n", "b".repeat(length - 20));
    let check = http(|_| ());
    assert_eq!(answered(&check, head(MAX_HEADER_BYTES)), PASSED);
    let too_long = refused(Malformed::HeadersTooLong);
    assert_eq!(answered(&check, head(MAX_HEADER_BYTES + 1)), too_long);
    assert_eq!(
        answered(&check, "HTTP/1.1 100 Continue\r\n\r\n".repeat(13_000)),
        too_long
    );
}

#[test]
fn endless_framing_is_cut_off() {
    let mut it = start(&wanting("a"));
    it.receive(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;");
    assert_eq!(
        give(&mut it, vec![b'x'; 1 << 20]),
        refused(Malformed::Flood)
    );
}

#[test]
fn a_malformed_answer_says_which_part_is() {
    let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (answer, how) in [
        ("SSH-2.0", Malformed::NotHttp),
        ("HTTP/1.1 abc\r\n\r\n", Malformed::NotHttp),
        ("HTTP/1.1 099 X\r\n\r\n", Malformed::NotHttp),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
            Malformed::HttpHeaders,
        ),
        (&format!("{chunked}xyz\r\n"), Malformed::HttpBody),
        (
            &format!("{chunked}10000000000000000\r\n"),
            Malformed::HttpBody,
        ),
    ] {
        assert_eq!(answered(&wanting("a"), answer), malformed(how), "{answer}");
    }
}

#[test]
fn an_answer_that_stops_says_where() {
    for (answer, step) in [
        ("", Step::Answer),
        ("HTTP/1.1 2", Step::RestOfAnswer),
        (&OK[..OK.len() - 1], Step::RestOfAnswer),
    ] {
        let [mut closed, mut reset, mut late] = [(); 3].map(|()| {
            let mut it = start(&wanting("ok"));
            assert_eq!(give(&mut it, answer), WAITING);
            it
        });
        closed.peer_closed();
        assert_eq!(outcome(&mut closed), failed(DataFailure::Closed(step)));
        reset.peer_reset();
        assert_eq!(outcome(&mut reset), failed(DataFailure::Reset(step)));
        assert_eq!(late.time_out(), DataFailure::TimedOut(step));
        assert_eq!(give(&mut late, "k"), (None, Next::Close));
    }
}

#[test]
fn a_kept_connection_asks_the_same_again() {
    let mut it = start(&http(|it| it.reuse = true));
    let request = sent(&mut it);
    for _ in 0..40 {
        assert_eq!(give(&mut it, with_length(&"-".repeat(50_000))), KEPT);
        it.ask_again();
        assert_eq!(
            (sent(&mut it), outcome(&mut it)),
            (request.clone(), WAITING)
        );
    }
    let answer = OK.replace("200", "500");
    assert_eq!(give(&mut it, answer), failed(DataFailure::HttpStatus(500)));
}

#[test]
fn a_connection_is_kept_only_if_both_ends_want_it() {
    let reuse = http(|it| it.reuse = true);
    for (answer, expected) in [
        ("HTTP/1.1 204 X\r\n\r\n", KEPT),
        ("HTTP/1.1 204 X\r\nConnection: TE, Close\r\n\r\n", PASSED),
        ("HTTP/1.0 204 X\r\n\r\n", PASSED),
        ("HTTP/1.0 204 X\r\nConnection: Keep-Alive\r\n\r\n", KEPT),
        ("HTTP/1.1 204 X\r\n\r\nand more", PASSED),
    ] {
        assert_eq!(answered(&reuse, answer), expected, "{answer}");
    }
    assert_eq!(answered(&http(|_| ()), OK), PASSED);
}

#[test]
fn a_kept_connection_that_the_backend_closes_is_no_failure() {
    let mut it = start(&http(|it| it.reuse = true));
    assert_eq!(give(&mut it, OK), KEPT);
    it.peer_closed();
    assert_eq!(outcome(&mut it), (None, Next::Close));
}
