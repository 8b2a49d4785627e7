use der::asn1::AnyRef;
use der::{Decode, Encode, Tag};
use evpulse_engine::{Protocol, ProxyProtocol, Step, TlsFailure, TlsOptions};
use rustls::version::{TLS12, TLS13};
use rustls::{HandshakeKind, ServerConfig, SupportedProtocolVersion};

use crate::http2::http2;
use crate::http2_server::{END_STREAM, headers, script};
use crate::tls_server::*;
use crate::*;

const NAME: &str = "shop.example";
static VERSIONS: [&SupportedProtocolVersion; 2] = [&TLS12, &TLS13];

fn handshake() -> DataCheck {
    DataCheck::plain(Application::Handshake)
}

fn unverified(mut check: DataCheck) -> Monitor {
    check.tls = Some(TlsOptions::default());
    Monitor::new(check)
}

fn verified(mut check: DataCheck, name: Option<&str>, authority: &Identity) -> Monitor {
    check.tls = Some(TlsOptions {
        profile: Some(PROFILE.into()),
        server_name: name.map(Into::into),
    });
    let mut monitor = Monitor::new(check);
    monitor.set_profile(authority.profile(None));
    monitor
}

fn authority_and_server() -> (Identity, Identity) {
    let authority = Identity::new("authority", None);
    let server = Identity::new(NAME, Some(&authority));
    (authority, server)
}

fn any_server(version: &'static SupportedProtocolVersion) -> ServerConfig {
    Identity::new(NAME, None).server(version, None)
}

fn tls_failure(failure: TlsFailure) -> Outcome {
    failed(DataFailure::Tls(failure))
}

#[track_caller]
fn is_resumed(monitor: &mut Monitor, server: &ServerConfig) -> bool {
    let mut link = monitor.connect(server);
    assert_eq!(link.outcome(), PASSED);
    assert_eq!(link.client.certificate_expires(), Some(NOT_AFTER));
    link.server.handshake_kind() == Some(HandshakeKind::Resumed)
}

#[test]
fn https_passes_and_ends_with_close_notify() {
    for version in VERSIONS {
        let mut link = unverified(http(|_| ())).connect(&any_server(version));
        assert!(link.request.starts_with(b"GET / HTTP/1.1\r\n"));
        assert!(!link.client.is_handshaking() && !link.got_close_notify);
        assert_eq!(link.answer("HTTP/1.1 204 None\r\n\r\n"), PASSED);
        assert!(link.got_close_notify);
    }
}

#[test]
fn a_body_may_end_with_close_notify_or_without() {
    for notifies in [true, false] {
        let check = http(|it| it.body_regex = Some("!$".into()));
        let mut link = unverified(check).connect(&any_server(&TLS13));
        let answer = format!("HTTP/1.0 200 OK\r\n\r\n{}!", "-".repeat(60_000));
        assert_eq!(link.answer(answer), WAITING);
        match notifies {
            true => link.server.send_close_notify(),
            false => link.client.peer_closed(),
        }
        link.talk();
        assert_eq!((link.outcome(), link.got_close_notify), (PASSED, true));
    }
}

#[test]
fn a_kept_connection_outlives_key_updates() {
    let mut link = unverified(http(|it| it.reuse = true)).connect(&any_server(&TLS13));
    let request = link.request.clone();
    for _ in 0..3 {
        assert_eq!(link.answer("HTTP/1.1 204 None\r\n\r\n"), KEPT);
        link.server.refresh_traffic_keys().unwrap();
        link.talk();
        link.client.ask_again();
        link.talk();
    }
    assert_eq!(link.request, request.repeat(4));
}

#[test]
fn a_greeting_is_heard_through_tls() {
    let mut link = unverified(expect::check(Protocol::Tcp, None)).connect(&any_server(&TLS13));
    assert_eq!(link.request, b"PING\r\n");
    assert_eq!(link.answer("+PONG"), PASSED);
}

#[test]
fn the_proxy_header_goes_before_the_handshake() {
    let mut check = handshake();
    check.proxy_protocol = Some(ProxyProtocol::V1);
    let hello = sent(&mut unverified(check).start().unwrap());
    assert!(hello.starts_with(b"PROXY TCP4 10.0.0.250 10.0.0.1 40000 8080\r\n\x16\x03"));
}

#[test]
fn sni_is_the_server_name_or_else_the_host_but_never_an_address() {
    for (server_name, host, expected) in [
        (Some("a.example"), Some("b.example"), Some("a.example")),
        (None, Some("b.example:8443"), Some("b.example")),
        (None, Some("[fd00::1]:8443"), None),
        (None, None, None),
    ] {
        let mut check = http(|it| it.host = host.map(Into::into));
        check.tls = Some(TlsOptions {
            profile: None,
            server_name: server_name.map(Into::into),
        });
        let link = Monitor::new(check).connect(&any_server(&TLS13));
        assert_eq!(
            (link.server.server_name(), link.server.is_handshaking()),
            (expected, false)
        );
    }
}

#[test]
fn http2_needs_the_servers_agreement() {
    let mut server = any_server(&TLS13);
    for protocols in [vec![], vec![b"http/1.1".into()]] {
        server.alpn_protocols = protocols;
        let mut link = unverified(http2(|_| ())).connect(&server);
        assert_eq!(
            (link.outcome(), link.request),
            (malformed(Malformed::NotHttp2), vec![])
        );
    }
    server.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
    let mut link = unverified(http2(|_| ())).connect(&server);
    assert!(link.request.starts_with(b"PRI * HTTP/2.0"));
    assert_eq!(
        link.answer(script(&[headers(END_STREAM, &[(":status", "200")])])),
        PASSED
    );
    assert!(link.got_close_notify);
}

#[test]
fn each_fault_of_a_certificate_is_named() {
    let (authority, server) = authority_and_server();
    let (stranger, impostor) = (
        Identity::new("other", None),
        Identity::new("authority", None),
    );
    for version in VERSIONS {
        let server = server.server(version, None);
        for (name, authority, time, expected) in [
            (Some(NAME), &authority, NOW, PASSED),
            (
                Some("a.example"),
                &authority,
                NOW,
                tls_failure(TlsFailure::WrongName),
            ),
            (None, &authority, NOW, tls_failure(TlsFailure::WrongName)),
            (
                Some(NAME),
                &stranger,
                NOW,
                tls_failure(TlsFailure::UnknownAuthority),
            ),
            (
                Some(NAME),
                &impostor,
                NOW,
                tls_failure(TlsFailure::BadCertificate),
            ),
            (
                Some(NAME),
                &authority,
                NOT_AFTER + 1,
                tls_failure(TlsFailure::Expired(NOT_AFTER)),
            ),
            (
                Some(NAME),
                &authority,
                1,
                tls_failure(TlsFailure::NotValidBefore(NOT_BEFORE)),
            ),
        ] {
            let mut monitor = verified(handshake(), name, authority);
            monitor.set_time(time);
            assert_eq!(monitor.connect(&server).outcome(), expected);
        }
    }
}

#[test]
fn with_no_name_the_certificate_must_be_for_the_backends_address() {
    let authority = Identity::new("authority", None);
    let server = Identity::new("10.0.0.1", Some(&authority)).server(&TLS13, None);
    assert_eq!(
        verified(handshake(), None, &authority)
            .connect(&server)
            .outcome(),
        PASSED
    );
}

#[test]
fn a_self_signed_certificate_can_be_its_own_authority() {
    let own = Identity::new(NAME, None);
    for (name, time, expected) in [
        (NAME, NOW, PASSED),
        ("a.example", NOW, tls_failure(TlsFailure::WrongName)),
        (
            NAME,
            NOT_AFTER + 1,
            tls_failure(TlsFailure::Expired(NOT_AFTER)),
        ),
        (NAME, 1, tls_failure(TlsFailure::NotValidBefore(NOT_BEFORE))),
    ] {
        let mut monitor = verified(handshake(), Some(name), &own);
        monitor.set_time(time);
        assert_eq!(
            monitor.connect(&own.server(&TLS13, None)).outcome(),
            expected
        );
    }
}

#[test]
fn a_trusted_certificate_without_its_key_does_not_pass() {
    let (authority, genuine) = authority_and_server();
    let mut thief = Identity::new(NAME, None);
    thief.certificate = genuine.certificate;
    for version in VERSIONS {
        let mut link =
            verified(handshake(), Some(NAME), &authority).connect(&thief.server(version, None));
        assert_eq!(link.outcome(), tls_failure(TlsFailure::BadCertificate));
    }
}

#[test]
fn unverified_an_expired_certificate_of_version_1_passes_and_its_date_is_read() {
    let mut identity = Identity::new(NAME, None);
    let sequence = |fields: &[AnyRef]| {
        let fields: Vec<_> = fields.iter().flat_map(|it| it.to_der().unwrap()).collect();
        AnyRef::new(Tag::Sequence, &fields)
            .unwrap()
            .to_der()
            .unwrap()
    };
    let parts = Vec::<AnyRef>::from_der(&identity.certificate).unwrap();
    let fields: Vec<AnyRef> = parts[0].decode_as().unwrap();
    // Version 1 has neither the version, which is first, nor the extensions, which are last.
    let signed = sequence(&fields[1..fields.len() - 1]);
    identity.certificate = sequence(&[AnyRef::from_der(&signed).unwrap(), parts[1], parts[2]]);
    for version in VERSIONS {
        let mut monitor = unverified(handshake());
        monitor.set_time(NOT_AFTER + 1);
        assert!(!is_resumed(&mut monitor, &identity.server(version, None)));
    }
}

#[test]
fn a_server_that_demands_a_certificate_passes_only_with_the_right_one() {
    let (authority, server) = authority_and_server();
    let right = Identity::new("client", Some(&authority));
    let wrong = Identity::new("client", Some(&Identity::new("other", None)));
    for version in VERSIONS {
        for check in [handshake(), http(|_| ())] {
            for (client, alert) in [
                (Some(&right), None),
                (Some(&wrong), Some(48)),
                (None, Some(116)),
            ] {
                let mut monitor = verified(check.clone(), Some(NAME), &authority);
                monitor.set_profile(authority.profile(client));
                let mut link = monitor.connect(&server.server(version, Some(&authority)));
                let expected = alert.map_or(PASSED, |it| tls_failure(TlsFailure::Alert(it)));
                assert_eq!(link.answer("HTTP/1.1 204 None\r\n\r\n"), expected);
            }
        }
    }
}

#[test]
fn with_no_ticket_a_servers_close_shows_that_it_accepted_our_certificate() {
    let (authority, server) = authority_and_server();
    let client = Identity::new("client", Some(&authority));
    let mut server = server.server(&TLS13, Some(&authority));
    server.send_tls13_tickets = 0;
    let closed = failed(DataFailure::Closed(Step::TlsHandshake));
    for (client, expected) in [(Some(&client), PASSED), (None, closed)] {
        let mut monitor = verified(handshake(), Some(NAME), &authority);
        monitor.set_profile(authority.profile(client));
        let mut link = Link::new(monitor.start().unwrap(), &server);
        link.round_trip();
        assert_eq!(link.outcome(), WAITING);
        link.client.peer_closed();
        assert_eq!(link.outcome(), expected);
    }
}

#[test]
fn a_handshake_that_goes_wrong_says_how() {
    let start = || unverified(http(|_| ())).start().unwrap();
    for (answer, failure) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], TlsFailure::NotTls),
        (b"\x15\x03\x03\0\x02\x02\x28", TlsFailure::Alert(40)),
        (b"\x16\x03\x03\0\x04\x0e\0\0\0", TlsFailure::Handshake),
    ] {
        assert_eq!(give(&mut start(), answer), tls_failure(failure));
    }
    assert_eq!(
        start().time_out(),
        DataFailure::TimedOut(Step::TlsHandshake)
    );
    let mut reset = start();
    reset.peer_reset();
    assert_eq!(
        outcome(&mut reset),
        failed(DataFailure::Reset(Step::TlsHandshake))
    );
}

#[test]
fn a_missing_or_useless_profile_is_this_hosts_trouble() {
    let mut check = handshake();
    check.tls = Some(TlsOptions {
        profile: Some(PROFILE.into()),
        server_name: None,
    });
    let mut monitor = Monitor::new(check);
    assert!(monitor.start().is_err());
    monitor.set_profile(Default::default());
    assert!(monitor.start().is_err());
    monitor.set_profile(Identity::new("authority", None).profile(None));
    assert!(monitor.start().is_ok());
}

#[test]
fn a_session_is_resumed_for_five_minutes_at_most() {
    for version in VERSIONS {
        let (mut monitor, server) = (unverified(handshake()), any_server(version));
        let resumed = [0, 1, 120, 239, 300, 301, 0].map(|seconds| {
            monitor.set_time(NOW + seconds);
            is_resumed(&mut monitor, &server)
        });
        assert_eq!(resumed, [false, true, true, true, false, true, false]);
    }
}

#[test]
fn another_monitor_does_not_take_the_session() {
    let (mut monitor, server) = (unverified(handshake()), any_server(&TLS13));
    assert!(!is_resumed(&mut monitor, &server));
    let first = std::mem::take(&mut monitor.resumption);
    assert!(!is_resumed(&mut monitor, &server));
    monitor.resumption = first;
    assert!(is_resumed(&mut monitor, &server));
}

#[test]
fn resuming_does_not_hide_that_the_certificate_has_expired() {
    let (authority, server) = authority_and_server();
    for version in VERSIONS {
        let server = server.server(version, None);
        let mut monitor = verified(handshake(), Some(NAME), &authority);
        monitor.set_time(NOT_AFTER - 1);
        assert!(!is_resumed(&mut monitor, &server) && is_resumed(&mut monitor, &server));
        monitor.set_time(NOT_AFTER + 1);
        let mut link = monitor.connect(&server);
        assert_eq!(link.outcome(), tls_failure(TlsFailure::Expired(NOT_AFTER)));
        assert_eq!(link.client.certificate_expires(), Some(NOT_AFTER));
    }
}

#[test]
fn a_reload_ends_a_session_only_if_its_profile_has_changed() {
    let (authority, server) = authority_and_server();
    let server = server.server(&TLS13, None);
    let mut monitor = verified(handshake(), Some(NAME), &authority);
    assert!(!is_resumed(&mut monitor, &server));
    monitor.set_profile(authority.profile(None));
    assert!(is_resumed(&mut monitor, &server));
    monitor.set_profile(Identity::new("other", None).profile(None));
    assert_eq!(
        monitor.connect(&server).outcome(),
        tls_failure(TlsFailure::UnknownAuthority)
    );
}

#[test]
fn a_session_with_a_huge_certificate_is_not_kept() {
    let mut identity = Identity::new(NAME, None);
    identity.certificate = vec![0; 40_000];
    for version in VERSIONS {
        let (mut monitor, server) = (unverified(handshake()), identity.server(version, None));
        for _ in 0..2 {
            let mut link = monitor.connect(&server);
            assert_eq!(link.outcome(), PASSED);
            assert_eq!(link.server.handshake_kind(), Some(HandshakeKind::Full));
        }
    }
}

#[test]
fn a_flood_of_tickets_is_cut_off() {
    let mut server = any_server(&TLS13);
    server.send_tls13_tickets = 1000;
    let mut link = unverified(http(|_| ())).connect(&server);
    assert_eq!(link.outcome(), refused(Malformed::Flood));
}
