//! What a failed check found, in an operator's words. None of it is a header's value or a `send`.

use std::time::Duration;

use evpulse_engine::health_table::BackendView;
use evpulse_engine::{
    Application, Check, DataFailure, Detail, ExpectCheck, Expected, IcmpCause, MAX_HEADER_BYTES,
    Malformed, Protocol, Step, TlsFailure,
};
use time::OffsetDateTime;

/// The most of a user's own text that is quoted.
const QUOTED_CHARS: usize = 60;

/// More about the reason of `view`, which is the result of `check`.
pub fn of_verdict(view: &BackendView, check: Option<&Check>) -> Option<String> {
    let failure = view.failure_of_verdict().zip(check);
    let failure = failure.map(|(failure, check)| failure_words(failure, check));
    failure.or_else(|| view.detail_of_verdict().map(words))
}

pub fn words(detail: Detail) -> String {
    let (cause, qualifier) = match detail {
        Detail::Icmp(cause) => (cause, ""),
        Detail::IcmpFromAnotherAddress(cause) => (cause, " from another address"),
        Detail::EchoRejected(cause) => (cause, " for the echo request"),
    };
    let cause = match cause {
        IcmpCause::NetworkUnreachable => "network unreachable",
        IcmpCause::HostUnreachable => "host unreachable",
        IcmpCause::ProtocolUnreachable => "protocol unreachable",
        IcmpCause::PortUnreachable => "port unreachable",
        IcmpCause::Prohibited => "administratively prohibited",
        IcmpCause::Unreachable => "destination unreachable",
        IcmpCause::TimeExceeded => "time exceeded",
        IcmpCause::ParameterProblem => "parameter problem",
    };
    format!("ICMP {cause}{qualifier}")
}

pub fn remedy(detail: Detail) -> &'static str {
    match detail {
        Detail::Icmp(_) => "let the source through its firewall, and through that of its host",
        Detail::IcmpFromAnotherAddress(_) => "look at the firewall or router in front of it",
        Detail::EchoRejected(_) => {
            "let the source through its firewall, or if that rejects only echo requests, set \
             echo = false in the check"
        }
    }
}

pub fn failure_words(failure: DataFailure, check: &Check) -> String {
    let data = check.kind.data();
    let application = data.map(|it| &it.application);
    let (http, dns) = match application {
        Some(Application::Http(http)) => (Some(http), None),
        Some(Application::Dns(dns)) => (None, Some(dns)),
        _ => (None, None),
    };
    let wanted = |text: Option<&String>| text.map_or("what it must".into(), |it| quoted(it));
    match failure {
        DataFailure::TimedOut(step) => {
            let is_udp = data.is_some_and(|it| it.transport == Protocol::Udp);
            let missing = match step {
                _ if is_udp => "no answer",
                Step::TlsHandshake => "connected, but no TLS handshake",
                Step::Answer => "connected, but no answer",
                Step::RestOfAnswer => "the answer began, but did not end",
            };
            format!("{missing} within {}", duration(check.timeout))
        }
        DataFailure::Closed(step) => format!("the connection was closed {}", moment(step)),
        DataFailure::Reset(step) => format!("the connection was reset {}", moment(step)),
        DataFailure::Malformed(malformed) => malformed_words(malformed),
        DataFailure::Tls(failure) => tls_words(failure),
        DataFailure::HttpStatus(code) => format!("HTTP {code}"),
        DataFailure::BodyLacksText => {
            let text = wanted(http.and_then(|it| it.body.as_ref()));
            format!("the body lacks {text}")
        }
        DataFailure::BodyMismatch => {
            let regex = wanted(http.and_then(|it| it.body_regex.as_ref()));
            format!("the body does not match {regex}")
        }
        DataFailure::Unexpected => match application {
            Some(Application::Expect(ExpectCheck {
                expect: Some(expected),
                ..
            })) => unexpected_words(expected),
            _ => "the answer is not the expected one".into(),
        },
        DataFailure::NotServing(status) => match status {
            0 => "gRPC health UNKNOWN".into(),
            2 => "gRPC health NOT_SERVING".into(),
            3 => "gRPC health SERVICE_UNKNOWN".into(),
            _ => format!("gRPC health {status}"),
        },
        DataFailure::GrpcStatus(code) => match GRPC_STATUSES.get(usize::from(code)) {
            Some(name) => format!("gRPC status {name}"),
            None => format!("gRPC status {code}"),
        },
        DataFailure::Rcode(rcode) => format!("DNS {rcode}"),
        DataFailure::RecordMissing => {
            let answer = wanted(dns.and_then(|it| it.answer.as_ref()));
            format!("no record of the answer holds {answer}")
        }
    }
}

/// In the order of their numbers.
const GRPC_STATUSES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

fn moment(step: Step) -> &'static str {
    match step {
        Step::TlsHandshake => "during the TLS handshake",
        Step::Answer => "before any answer",
        Step::RestOfAnswer => "before the end of the answer",
    }
}

fn unexpected_words(expected: &Expected) -> String {
    match expected {
        Expected::Regex(regex) => format!("the answer does not match {}", quoted(regex)),
        Expected::Bytes(bytes) => {
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("the answer lacks the bytes {}", quoted(&hex))
        }
    }
}

fn malformed_words(malformed: Malformed) -> String {
    let words = match malformed {
        Malformed::NotHttp => "the answer is not HTTP",
        Malformed::HttpHeaders => "the HTTP headers are malformed",
        Malformed::HeadersTooLong => {
            return format!("the HTTP headers exceed {} KiB", MAX_HEADER_BYTES >> 10);
        }
        Malformed::HttpBody => "the length or the chunks of the HTTP body are malformed",
        Malformed::NotHttp2 => "the backend does not speak HTTP/2",
        Malformed::Http2 => "the answer is not valid HTTP/2",
        Malformed::Grpc => "the answer is not that of a gRPC health service",
        Malformed::Dns => "the answer is not valid DNS",
        Malformed::DnsTruncated => "the DNS answer was truncated",
        Malformed::Flood => "the backend sent too much that is not an answer",
        Malformed::TooManySegments => "the answer came in too many segments",
    };
    words.into()
}

fn tls_words(failure: TlsFailure) -> String {
    match failure {
        TlsFailure::Expired(at) => format!("the certificate expired on {}", date(at)),
        TlsFailure::NotValidBefore(at) => {
            format!("the certificate is not valid before {}", date(at))
        }
        TlsFailure::WrongName => "the certificate is for another name".into(),
        TlsFailure::UnknownAuthority => "the certificate is from an unknown authority".into(),
        TlsFailure::BadCertificate => "the certificate is invalid".into(),
        TlsFailure::Alert(number) => match alert_name(number) {
            Some(name) => format!("TLS alert {name}"),
            None => format!("TLS alert {number}"),
        },
        TlsFailure::NotTls => "the answer is not TLS".into(),
        TlsFailure::Handshake => "the TLS handshake failed".into(),
    }
}

/// RFC 8446 section 6, and RFC 5246 for those that only TLS 1.2 has.
fn alert_name(number: u8) -> Option<&'static str> {
    Some(match number {
        0 => "close_notify",
        10 => "unexpected_message",
        20 => "bad_record_mac",
        22 => "record_overflow",
        30 => "decompression_failure",
        40 => "handshake_failure",
        42 => "bad_certificate",
        43 => "unsupported_certificate",
        44 => "certificate_revoked",
        45 => "certificate_expired",
        46 => "certificate_unknown",
        47 => "illegal_parameter",
        48 => "unknown_ca",
        49 => "access_denied",
        50 => "decode_error",
        51 => "decrypt_error",
        70 => "protocol_version",
        71 => "insufficient_security",
        80 => "internal_error",
        86 => "inappropriate_fallback",
        90 => "user_canceled",
        100 => "no_renegotiation",
        109 => "missing_extension",
        110 => "unsupported_extension",
        112 => "unrecognized_name",
        113 => "bad_certificate_status_response",
        115 => "unknown_psk_identity",
        116 => "certificate_required",
        120 => "no_application_protocol",
        _ => return None,
    })
}

/// A user's text, in quotes and with nothing that a terminal would obey.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

pub fn duration(span: Duration) -> String {
    match span.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        millis => format!("{} s", millis as f64 / 1000.0),
    }
}

/// A time in seconds since 1970, unless RFC 3339 cannot spell it.
pub fn timestamp(seconds: i64) -> Option<OffsetDateTime> {
    let time = OffsetDateTime::from_unix_timestamp(seconds).ok();
    time.filter(|it| it.year() >= 0)
}

/// In UTC.
pub fn date(seconds: i64) -> String {
    timestamp(seconds).map_or("an impossible date".into(), |it| it.date().to_string())
}

#[cfg(test)]
mod tests {
    use evpulse_engine::{CheckType, DataCheck, HttpCheck};

    use super::*;

    fn with_body(body: &str) -> Check {
        let application = Application::Http(HttpCheck {
            body: Some(body.into()),
            ..HttpCheck::default()
        });
        Check::new(DataCheck::plain(application).into(), Duration::from_secs(5))
    }

    #[test]
    fn failures_say_what_happened() {
        let cases = [
            (DataFailure::HttpStatus(503), "HTTP 503"),
            (DataFailure::BodyLacksText, r#"the body lacks "ready""#),
            (
                DataFailure::Tls(TlsFailure::Expired(1_769_903_999)),
                "the certificate expired on 2026-01-31",
            ),
            (
                DataFailure::Tls(TlsFailure::Expired(i64::MIN)),
                "the certificate expired on an impossible date",
            ),
            (
                DataFailure::TimedOut(Step::Answer),
                "connected, but no answer within 2 s",
            ),
            (
                DataFailure::Tls(TlsFailure::Alert(116)),
                "TLS alert certificate_required",
            ),
            (DataFailure::Tls(TlsFailure::Alert(255)), "TLS alert 255"),
            (DataFailure::GrpcStatus(12), "gRPC status UNIMPLEMENTED"),
            (DataFailure::GrpcStatus(17), "gRPC status 17"),
        ];
        for (failure, wanted) in cases {
            assert_eq!(failure_words(failure, &with_body("ready")), wanted);
        }
    }

    #[test]
    fn a_timeout_over_udp_claims_no_connection() {
        let dns = DataCheck {
            transport: Protocol::Udp,
            ..DataCheck::plain(Application::Dns(Default::default()))
        };
        let timed_out = |kind, millis| {
            let check = Check::new(kind, Duration::from_millis(millis));
            failure_words(DataFailure::TimedOut(Step::Answer), &check)
        };
        assert_eq!(timed_out(dns.into(), 1500), "no answer within 1.5 s");
        assert_eq!(
            timed_out(CheckType::Dns.into(), 250),
            "connected, but no answer within 250 ms"
        );
    }

    #[test]
    fn a_users_text_is_escaped_and_cut() {
        let words = |body: &str| failure_words(DataFailure::BodyLacksText, &with_body(body));
        assert_eq!(words("a\"\n\x1b"), r#"the body lacks "a\"\n\u{1b}""#);
        let cut = format!("the body lacks \"{}\"...", "é".repeat(QUOTED_CHARS));
        assert_eq!(words(&"é".repeat(5000)), cut);
    }
}
