use evpulse_config::{pool_json, restore_pool};
use evpulse_engine::Pool;
use serde_json::{Value, json};

use super::*;
use crate::ovn::testing::section;

const BACKEND: &str = "198.18.0.12:80";

fn row(protocol: Protocol, options: &[(&str, &str)]) -> Row {
    let mut row = Row::default();
    row.protocol = protocol;
    row.options = (options.iter().map(|it| (it.0.into(), it.1.into()))).collect();
    row
}

/// The row's checks as the API shows them, and what is said of its bad options.
fn read(row: &Row, backend: &str) -> (Value, String) {
    let section = section("retry = '2s'\necho = false\n[tls.internal]");
    let backend = backend.parse().unwrap();
    let (checks, bad) = CheckReader::default().read(row, backend, &section);
    let pool = Pool {
        protocol: inherited(row, &section).protocol,
        checks: checks.to_vec(),
        ..Pool::new("web".into(), "blue".into(), [backend])
    };
    let json = pool_json(&pool);
    assert_eq!(restore_pool(&json, "ovn").unwrap().object, pool);
    let bad = bad.iter().map(|it| format!("{}: {}", it.key, it.cause));
    let pool: Value = serde_json::from_str(&json).unwrap();
    (pool["check"].clone(), String::from_iter(bad))
}

fn good(protocol: Protocol, options: &[(&str, &str)]) -> Value {
    let (check, bad) = read(&row(protocol, options), BACKEND);
    assert_eq!(bad, "");
    check
}

#[test]
fn options_are_brought_within_the_limits_of_a_check() {
    for (given, expected) in [
        (["", "", "", ""], [5, 3, 1, 1]),
        (["1", "20", "3", "4"], [1, 1, 3, 4]),
        (["0", "-1", "0", "soon"], [1, 1, 1, 1]),
        (["99999", "99999", "256", "1000"], [3600, 60, 255, 255]),
    ] {
        let keys = ["interval", "timeout", "success_count", "failure_count"];
        let row = row(Protocol::Tcp, &Vec::from_iter(keys.into_iter().zip(given)));
        let it = inherited(&row, &section("")).check();
        let (interval, timeout) = (it.interval.as_secs(), it.timeout.as_secs());
        assert_eq!(
            [interval, timeout, it.rise.into(), it.fall.into()],
            expected
        );
    }
}

#[test]
fn each_key_replaces_its_counterpart_and_the_others_are_inherited() {
    let ovn = [("interval", "4"), ("timeout", "9"), ("failure_count", "5")];
    for (text, expected) in [
        ("{}", json!(["4s", "4s", "2s", 1, 5, "16s"])),
        (
            r#"{"interval":"1s"}"#,
            json!(["1s", "1s", "1s", 1, 5, "5s"]),
        ),
        (
            r#"{"interval":"10s"}"#,
            json!(["10s", "9s", "2s", 1, 5, "39s"]),
        ),
        (
            r#"{"type":"http","timeout":"1s","retry":"4s","rise":3,"fall":2}"#,
            json!(["4s", "1s", "4s", 3, 2, "13s"]),
        ),
    ] {
        let check = good(Protocol::Tcp, &[&ovn[..], &[(CHECK_KEY, text)]].concat());
        let keys = ["interval", "timeout", "retry", "rise", "fall", "max_age"];
        assert_eq!(json!(keys.map(|key| &check[key])), expected, "{text}");
    }
}

#[test]
fn without_a_type_it_is_the_rows_protocol() {
    for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Icmp] {
        let check = good(protocol, &[(CHECK_KEY, r#"{"rise":2}"#)]);
        assert_eq!(check["type"], protocol.word());
    }
}

#[test]
fn a_udp_check_inherits_the_sections_echo() {
    for (text, echo) in [("{}", false), (r#"{"echo":true}"#, true)] {
        assert_eq!(good(Protocol::Udp, &[(CHECK_KEY, text)])["echo"], echo);
    }
}

#[test]
fn any_type_of_check_goes_with_either_protocol() {
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        for written in [
            json!({"type": "http", "path": "/healthz", "method": "GET", "status": "200-204",
                "host": "www.example.com", "port": 8080, "retry": "5s"}),
            json!({"type": "https", "tls": "internal"}),
            json!({"type": "tls", "retry": "5s"}),
            json!({"type": "icmp", "retry": "5s"}),
            json!({"type": "tcp"}),
            json!({"type": "udp", "port": 53}),
            json!({"type": "none"}),
        ] {
            let check = good(protocol, &[(CHECK_KEY, &written.to_string())]);
            for (key, value) in written.as_object().unwrap() {
                assert_eq!(check[key], *value, "{written}");
            }
        }
    }
}

#[test]
fn a_bad_check_is_named_and_leaves_ovns_own() {
    let padded = |bytes: usize| format!("{{{}}}", " ".repeat(bytes - 2));
    let own = good(Protocol::Tcp, &[(CHECK_KEY, &padded(MAX_CHECK_BYTES))]);
    for (text, cause) in [
        ("", "invalid JSON"),
        ("type = 'http'", "invalid JSON"),
        (r#""http""#, "a table"),
        ("[]", "the list is empty"),
        (r#"{"type":"htp"}"#, r#"did you mean "http"?"#),
        (r#"{"type":"http","pth":"/"}"#, r#"unknown key "pth""#),
        (r#"{"retry":"6s"}"#, "6s is longer than the interval, 5s"),
        (
            r#"{"type":"https","tls":"other"}"#,
            "no section [tls.other]",
        ),
        (
            r#"[{"type":"none"},{}]"#,
            "cannot be listed with other checks",
        ),
        (&padded(MAX_CHECK_BYTES + 1), "longer than 8 KiB"),
    ] {
        let (check, bad) = read(&row(Protocol::Tcp, &[(CHECK_KEY, text)]), BACKEND);
        assert!(
            bad.starts_with(CHECK_KEY) && bad.contains(cause),
            "{text}: {bad}"
        );
        assert_eq!(check, own);
    }
}

#[test]
fn a_listed_backend_is_checked_at_its_own_port() {
    let ports = "198.18.0.12:80=8080, [2001:db8::12]:80=8081,198.18.0.14:80=80";
    let list = r#"[{"port":1},{"port":2},{"type":"icmp"}]"#;
    let row = row(Protocol::Tcp, &[(CHECK_KEY, list), (PORTS_KEY, ports)]);
    for (backend, expected) in [
        (BACKEND, json!([8080, null])),
        ("[2001:db8::12]:80", json!([8081, null])),
        ("198.18.0.14:80", json!([80, null])),
        ("198.18.0.12:81", json!([1, 2, null])),
    ] {
        let checks = read(&row, backend).0;
        let ports = checks
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["port"].clone());
        assert_eq!(Value::from_iter(ports), expected, "{backend}");
    }
}

#[test]
fn bad_ports_are_named_and_ignored() {
    for (text, cause) in [
        ("198.18.0.12:80", "is not ADDRESS:PORT=PORT"),
        ("198.18.0.12=8080", "198.18.0.12"),
        ("198.18.0.12:80=0", "is not a port"),
        ("198.18.0.12:80=1,198.18.0.12:80=2", "is given two ports"),
        (&",".repeat(MAX_PORTS_BYTES + 1), "longer than 32 KiB"),
    ] {
        let options = [(CHECK_KEY, r#"{"port":9}"#), (PORTS_KEY, text)];
        let (check, bad) = read(&row(Protocol::Tcp, &options), BACKEND);
        assert!(
            bad.starts_with(PORTS_KEY) && bad.contains(cause),
            "{text}: {bad}"
        );
        assert_eq!(check["port"], 9);
    }
}

#[test]
fn a_misspelt_option_is_named() {
    for key in [
        "evpulse_check",
        "evpulse-checks",
        "Evpulse-check",
        "evpulse-port",
    ] {
        let (_, bad) = read(&row(Protocol::Tcp, &[(key, "{}")]), BACKEND);
        assert!(
            bad.starts_with(key) && bad.ends_with("evpulse-check and evpulse-ports"),
            "{key}: {bad}"
        );
    }
}

#[test]
fn a_text_is_parsed_once_for_as_long_as_rows_have_it() {
    let (mut reader, section) = (CheckReader::default(), section(""));
    let row = row(Protocol::Tcp, &[(CHECK_KEY, r#"{"type":"http"}"#)]);
    let mut after_sweeps = |count| {
        (0..count).for_each(|_| reader.sweep());
        reader.read(&row, BACKEND.parse().unwrap(), &section).0
    };
    let first = after_sweeps(0);
    let kept = [0, 1, 2].map(|count| Arc::ptr_eq(&first, &after_sweeps(count)));
    assert_eq!(kept, [true, true, false]);
}
