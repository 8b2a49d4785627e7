use evpulse_engine::{DnsCheck, Protocol, Rcode, RecordType};

use crate::*;

const NAME: &[u8] = b"\x03www\x07example\0";
const ANSWER: u16 = 0x8180;
const TRUNCATED: u16 = 0x0200;

fn check(record: RecordType, answer: Option<&str>) -> DataCheck {
    let check = DnsCheck {
        name: "www.example.".into(),
        record,
        rcode: Rcode::NoError,
        answer: answer.map(Into::into),
    };
    DataCheck {
        transport: Protocol::Udp,
        ..DataCheck::plain(Application::Dns(check))
    }
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// Each record is its type and its data, under the name of the question.
fn message(flags: u16, asked: u16, records: &[(u16, &[u8])]) -> Vec<u8> {
    let header = words(&[TOKEN as u16, flags, 1, records.len() as u16, 0, 0]);
    let mut message = [&header, NAME, &words(&[asked, 1])].concat();
    for (kind, data) in records {
        message.extend(words(&[0xc00c, *kind, 1, 0, 60, data.len() as u16]));
        message.extend(*data);
    }
    message
}

#[test]
fn the_query_has_the_token_for_its_id_and_asks_for_recursion() {
    assert_eq!(
        sent(&mut start(&check(RecordType::Srv, None))),
        message(0x0100, 33, &[])
    );
    let root = DataCheck::plain(Application::Dns(DnsCheck::default()));
    assert_eq!(
        sent(&mut start(&root)),
        b"\0\x11\xab\xcd\x01\0\0\x01\0\0\0\0\0\0\0\0\x06\0\x01"
    );
}

#[test]
fn a_check_of_the_records_allows_a_longer_datagram() {
    let query = sent(&mut start(&check(RecordType::Txt, Some("a"))));
    assert_eq!(query[10..12], [0, 1]);
    assert!(query.ends_with(&[&[0][..], &words(&[41, 1232, 0, 0, 0])].concat()));
}

#[test]
fn a_datagram_that_answers_something_else_is_ignored() {
    let mut it = start(&check(RecordType::A, None));
    let right = message(ANSWER, 1, &[]);
    // The id, the flag of a response, the name, the type and the class.
    for (at, bit) in [(1, 1), (2, 0x80), (13, 1), (26, 2), (28, 2)] {
        let mut wrong = right.clone();
        wrong[at] ^= bit;
        assert_eq!(give(&mut it, wrong), WAITING, "{at}");
    }
    for length in 0..right.len() {
        assert_eq!(give(&mut it, &right[..length]), WAITING);
    }
    let mut other_case = right;
    other_case[13] = b'W';
    assert_eq!(give(&mut it, other_case), PASSED);
}

#[test]
fn the_response_code_must_be_the_checks() {
    let mut check = check(RecordType::A, None);
    let judge = |check: &DataCheck, rcode| give(&mut start(check), message(ANSWER | rcode, 1, &[]));
    assert_eq!(
        judge(&check, 2),
        failed(DataFailure::Rcode(Rcode::ServFail))
    );
    assert_eq!(
        judge(&check, 10),
        failed(DataFailure::Rcode(Rcode::NotZone))
    );
    assert_eq!(judge(&check, 15), malformed(Malformed::Dns));
    let bare = words(&[TOKEN as u16, ANSWER | 5, 0, 0, 0, 0]);
    assert_eq!(
        give(&mut start(&check), bare),
        failed(DataFailure::Rcode(Rcode::Refused))
    );

    if let Application::Dns(dns) = &mut check.application {
        dns.rcode = Rcode::NxDomain;
    }
    assert_eq!(judge(&check, 3), PASSED);
    assert_eq!(judge(&check, 0), failed(DataFailure::Rcode(Rcode::NoError)));
}

#[test]
fn each_type_of_record_is_compared_by_what_it_holds() {
    let ipv6 = words(&[0xfd00, 0, 0, 0, 0, 0, 0, 7]);
    let soa = [&b"\x02ns\xc0\x10\x04root\xc0\x10"[..], &[0; 20]].concat();
    let cases: [(_, _, &[u8], _, _); 10] = [
        (RecordType::A, 1, &[10, 0, 0, 7], "10.0.0.7", "10.0.0.8"),
        (RecordType::Aaaa, 28, &ipv6, "fd00::7", "fd00::8"),
        (
            RecordType::Cname,
            5,
            b"\x03WEB\xc0\x10",
            "web.example.",
            "web.",
        ),
        (
            RecordType::Ns,
            2,
            b"\x02ns\xc0\x10",
            "NS.example",
            "ns.example.com",
        ),
        (RecordType::Ptr, 12, b"\x01a\x01b\0", "a.b.", "b."),
        (
            RecordType::Mx,
            15,
            b"\0\x0a\x02mx\xc0\x10",
            "mx.example.",
            "example.",
        ),
        (
            RecordType::Srv,
            33,
            b"\0\x01\0\x02\0\x50\xc0\x0c",
            "www.example.",
            ".",
        ),
        (RecordType::Soa, 6, &soa, "ns.example.", "root.example."),
        (RecordType::Txt, 16, b"\x02ab\x02cd", "abcd", "abc"),
        (RecordType::Txt, 16, b"\x02ab\x02cd", "cd", "CD"),
    ];
    for (record, kind, data, right, wrong) in cases {
        let answer = message(ANSWER, kind, &[(5, b"\x05alias\0"), (kind, data)]);
        let judge = |wanted| give(&mut start(&check(record, Some(wanted))), &answer);
        assert_eq!(judge(right), PASSED, "{right}");
        assert_eq!(judge(wrong), failed(DataFailure::RecordMissing), "{wrong}");
    }
}

#[test]
fn a_name_that_points_at_itself_matches_nothing() {
    let answer = message(ANSWER, 5, &[(5, &[0xc0, 41])]);
    assert_eq!(answer.len(), 43);
    let mut it = start(&check(RecordType::Cname, Some("a.")));
    assert_eq!(give(&mut it, answer), failed(DataFailure::RecordMissing));
}

#[test]
fn truncation_fails_only_a_check_that_needs_what_is_missing() {
    let judge = |flags, wanted| {
        let answer = message(flags, 1, &[(1, &[10, 0, 0, 7]), (1, &[10, 0, 0, 8])]);
        give(
            &mut start(&check(RecordType::A, wanted)),
            &answer[..answer.len() - 1],
        )
    };
    let cut = ANSWER | TRUNCATED;
    assert_eq!(judge(cut, None), PASSED);
    assert_eq!(judge(cut, Some("10.0.0.7")), PASSED);
    assert_eq!(
        judge(cut, Some("10.0.0.8")),
        malformed(Malformed::DnsTruncated)
    );
    assert_eq!(judge(ANSWER, Some("10.0.0.8")), malformed(Malformed::Dns));
}

#[test]
fn over_tcp_the_first_message_must_be_the_answer() {
    let mut check = check(RecordType::A, Some("10.0.0.7"));
    check.transport = Protocol::Tcp;
    for (asked, expected) in [(1, PASSED), (2, malformed(Malformed::Dns))] {
        let answer = message(ANSWER, asked, &[(1, &[10, 0, 0, 7])]);
        let framed = [words(&[answer.len() as u16]), answer].concat();
        assert_eq!(answered(&check, framed), expected);
    }
}
