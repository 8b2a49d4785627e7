use evpulse_engine::{ExpectCheck, Expected, MAX_BODY_BYTES, Protocol, Secret, Step};

use crate::*;

pub fn check(transport: Protocol, expect: Option<Expected>) -> DataCheck {
    let send = Secret::new("PING\r\n");
    DataCheck {
        transport,
        ..DataCheck::plain(Application::Expect(ExpectCheck { send, expect }))
    }
}

fn pong(transport: Protocol) -> DataCheck {
    check(transport, Some(Expected::Regex(r"^\+PONG\r\n$".into())))
}

#[test]
fn it_passes_at_the_match_while_the_connection_stays_open() {
    assert_eq!(sent(&mut start(&pong(Protocol::Tcp))), b"PING\r\n");
    assert_eq!(answered(&pong(Protocol::Tcp), "+PONG\r\n"), PASSED);
    let bytes = check(Protocol::Tcp, Some(Expected::Bytes(vec![0xff, 0, 1])));
    assert_eq!(answered(&bytes, [7, 0xff, 0xff, 0, 1, 9]), PASSED);
}

#[test]
fn with_nothing_expected_any_answer_passes_but_silence_does_not() {
    assert_eq!(answered(&check(Protocol::Tcp, None), "?"), PASSED);
    assert_eq!(give(&mut start(&check(Protocol::Udp, None)), ""), PASSED);
    let mut silent = start(&check(Protocol::Tcp, None));
    assert_eq!(give(&mut silent, ""), WAITING);
    silent.peer_closed();
    assert_eq!(
        outcome(&mut silent),
        failed(DataFailure::Closed(Step::Answer))
    );
}

#[test]
fn a_wrong_answer_is_called_wrong_however_it_ends() {
    let [mut closed, mut late, mut endless] = [(); 3].map(|()| {
        let mut it = start(&pong(Protocol::Tcp));
        assert_eq!(give(&mut it, "-LOADING\r\n"), WAITING);
        it
    });
    closed.peer_closed();
    assert_eq!(outcome(&mut closed), failed(DataFailure::Unexpected));
    assert_eq!(late.time_out(), DataFailure::Unexpected);
    let cut_off = (Some(Err(DataFailure::Unexpected)), Next::Reset);
    assert_eq!(give(&mut endless, vec![0; MAX_BODY_BYTES]), cut_off);
}

#[test]
fn a_backend_that_goes_on_after_the_match_is_reset() {
    let mut it = start(&check(Protocol::Tcp, None));
    assert_eq!(give(&mut it, "a"), PASSED);
    assert_eq!(give(&mut it, vec![0; MAX_BODY_BYTES]), (None, Next::Close));
    assert_eq!(give(&mut it, "a"), (None, Next::Reset));
}

#[test]
fn over_udp_the_first_datagram_is_the_whole_answer() {
    assert_eq!(give(&mut start(&pong(Protocol::Udp)), "+PONG\r\n"), PASSED);
    let wrong = failed(DataFailure::Unexpected);
    assert_eq!(give(&mut start(&pong(Protocol::Udp)), "+PO"), wrong);
}
