use std::time::Duration;

use evpulse_engine::{
    Application, Check, CheckType, DataCheck, Expected, Pool, Protocol, ProxyProtocol, Rcode,
    RecordType,
};
use serde_json::{Value, json};

use crate::{Document, Draft, Kind, Spec, pool_json, read_check, read_fleet_pools, restore_pool};

const POOL: &str = "[[pool]]\nname = 'web'\ntenant = 'blue'\nbackends = ['198.18.0.11:80']\n";
const TENANT: &str = "[[tenant]]\nname = 'blue'\nvni = 1\n\
                      source_mac = '02:65:76:00:00:01'\nsource_ips = ['198.18.0.241']\n";

fn try_pool(keys: &str) -> Result<Pool, crate::ConfigErrors> {
    let document = Document::new("test", format!("{POOL}{keys}").into())?;
    Ok(read_fleet_pools(&document)?.remove(0))
}

/// The pool with these further keys, which must also read back from its JSON.
fn pool(keys: &str) -> Pool {
    let pool = try_pool(keys).unwrap_or_else(|errors| panic!("{errors}"));
    let restored = restore_pool(&pool_json(&pool), "stored").unwrap();
    assert_eq!((&restored.object, restored.unknown_keys), (&pool, vec![]));
    pool
}

fn data(check: &str) -> DataCheck {
    let pool = pool(&format!("check = {{ {check} }}"));
    DataCheck::clone(pool.checks[0].kind.data().unwrap())
}

fn written(check: &str) -> Value {
    let json = pool_json(&pool(&format!("check = {{ {check} }}")));
    serde_json::from_str::<Value>(&json).unwrap()["check"].take()
}

#[track_caller]
fn assert_one_problem(keys: &str, cause: &str) {
    let lines = try_pool(keys).expect_err(keys).lines();
    assert!(
        lines.len() == 1 && lines[0].contains(cause),
        "{keys}: {lines:#?}"
    );
}

#[track_caller]
fn assert_each_refused(check_type: &str, cases: &[(&str, &str)]) {
    for (keys, cause) in cases {
        assert_one_problem(
            &format!("check = {{ type = '{check_type}', {keys} }}"),
            cause,
        );
    }
}

#[test]
fn a_type_alone_has_the_defaults_of_the_model() {
    for (word, check_type) in super::TYPES {
        let checks = pool(&format!("check.type = '{word}'\ncheck.interval = '5s'")).checks;
        let expected = check_type.map(|it| Check::new(it.into(), Duration::from_secs(5)));
        assert_eq!(checks, Vec::from_iter(expected), "{word}");
    }
}

#[test]
fn one_check_of_an_older_type_is_written_as_older_releases_read_it() {
    let times =
        r#""interval":"1s","timeout":"500ms","retry":"200ms","rise":2,"fall":3,"max_age":"5s""#;
    for (keys, check) in [
        ("", format!(r#"{{"type":"tcp",{times}}}"#)),
        (
            "check = [{ type = 'icmp' }]",
            format!(r#"{{"type":"icmp",{times}}}"#),
        ),
        (
            "check = { type = 'udp', port = 53 }",
            format!(r#"{{"type":"udp","port":53,"echo":true,{times}}}"#),
        ),
        ("check.type = 'none'", r#"{"type":"none"}"#.into()),
    ] {
        let json = pool_json(&pool(keys));
        assert!(
            json.ends_with(&format!(r#","check":{check},"labels":{{}}}}"#)),
            "{json}"
        );
    }
}

#[test]
fn every_key_of_an_http_check_is_read_and_written() {
    let keys = "type = 'HTTP', port = 8443, path = ' /a?b=%20 ', method = 'post', \
                host = 'www.example.com:8443', headers = { x-b = 2, Authorization = ' Bearer é ' }, \
                status = 204, body = ' ok', body_regex = '^\\d+$', http2 = true, reuse = true, \
                tls = 'internal', server_name = 'API.example.com', proxy_protocol = 'V2'";
    let expected = json!({
        "type": "https", "port": 8443, "path": "/a?b=%20", "method": "POST",
        "host": "www.example.com:8443", "headers": {"Authorization": "Bearer é", "x-b": "2"},
        "status": "204", "body": " ok", "body_regex": "^\\d+$", "http2": true, "reuse": true,
        "tls": "internal", "server_name": "api.example.com", "proxy_protocol": "v2",
        "interval": "1s", "timeout": "1s", "retry": "200ms", "rise": 2, "fall": 3, "max_age": "5s",
    });
    assert_eq!(written(keys), expected);
    assert_eq!(
        written("type = 'http', host = '2001:db8::1'")["host"],
        "[2001:db8::1]"
    );
    assert_eq!(data("type = 'http', tls = 'true'"), data("type = 'https'"));
}

#[test]
fn the_keys_of_the_other_types_are_read() {
    let grpc = data("type = 'grpc', service = 'a.B', reuse = true, proxy_protocol = 'v1'");
    assert!(matches!(&grpc.application, Application::Grpc(it) if it.service == "a.B" && it.reuse));
    assert_eq!(
        (grpc.tls, grpc.proxy_protocol),
        (None, Some(ProxyProtocol::V1))
    );

    let expect = |keys: &str| match data(&format!("type = 'expect', {keys}")).application {
        Application::Expect(it) => (it.send.expose().to_vec(), it.expect),
        other => panic!("{other:?}"),
    };
    assert_eq!(
        expect(r#"send = "PING\r\n", expect = '^\+PONG'"#),
        (b"PING\r\n".into(), Some(Expected::Regex(r"^\+PONG".into())))
    );
    assert_eq!(
        expect("send_hex = '00 fF0a 0x10', expect_hex = 'de:ad'"),
        (
            vec![0, 255, 10, 16],
            Some(Expected::Bytes(vec![0xde, 0xad]))
        )
    );
    let placeholder = format!("send_hex = '{}'", hex::encode(super::write::HIDDEN));
    assert_eq!(expect(&placeholder).0, super::write::HIDDEN.as_bytes());

    let keys = "type = 'dns', name = 'WWW.Example.com', record = 'aaaa', answer = '2001:DB8:0::1'";
    let Application::Dns(dns) = data(keys).application else {
        panic!("it is no DNS check");
    };
    assert_eq!(
        (&*dns.name, dns.record, dns.rcode, dns.answer.as_deref()),
        (
            "www.example.com.",
            RecordType::Aaaa,
            Rcode::NoError,
            Some("2001:db8::1")
        )
    );
    assert_eq!(
        written("type = 'dns', rcode = 'nxdomain'")["rcode"],
        "NXDOMAIN"
    );
    let text = written("type = 'dns', record = 'TXT', answer = 'v=spf1 -All'");
    assert_eq!(text["answer"], "v=spf1 -All");
}

#[test]
fn status_is_read_in_each_form() {
    for (status, codes) in [
        ("200", "200"),
        ("200.0", "200"),
        ("'200, 204'", "200, 204"),
        ("'204 200,'", "200, 204"),
        ("'200 - 299'", "200-299"),
        ("'200\u{2013}204'", "200-204"),
        ("'2XX'", "200-299"),
        ("'2xx-3xx'", "200-399"),
        ("[404, '2xx', '301-302,308']", "200-299, 301-302, 308, 404"),
    ] {
        let check = written(&format!("type = 'http', status = {status}"));
        assert_eq!(check["status"], codes, "{status}");
    }
}

#[test]
fn a_list_is_read_from_either_spelling() {
    let inline = pool("check = [{ interval = '100ms' }, { type = 'http', interval = '5s' }]");
    let tables =
        "[[pool.check]]\ninterval = '100ms'\n[[pool.check]]\ntype = 'http'\ninterval = '5s'";
    assert_eq!(inline, pool(tables));
    let types = inline.checks.iter().map(|it| it.kind.check_type());
    assert!(types.eq([CheckType::Tcp, CheckType::Http]));
}

#[test]
fn expect_and_dns_go_over_the_protocol_of_the_pool() {
    use Protocol::{Tcp, Udp};
    for (keys, protocol, transport) in [
        ("check.type = 'dns'", Tcp, Tcp),
        ("protocol = 'udp'\ncheck.type = 'dns'", Udp, Udp),
        (
            "protocol = 'udp'\ncheck = { type = 'expect', send = 'a' }",
            Udp,
            Udp,
        ),
        ("protocol = 'udp'\ncheck.type = 'https'", Udp, Tcp),
        ("check = [{ type = 'dns' }, { type = 'udp' }]", Udp, Udp),
    ] {
        let pool = pool(keys);
        let found = pool.checks[0].kind.data().unwrap().transport;
        assert_eq!((pool.protocol, found), (protocol, transport), "{keys}");
    }
}

#[test]
fn each_mistake_in_a_list_is_named() {
    let ports = |count| Vec::from_iter((1..=count).map(|it| format!("{{ port = {it} }}")));
    assert_eq!(
        pool(&format!("check = [{}]", ports(8).join(",")))
            .checks
            .len(),
        8
    );
    for (list, cause) in [
        ("", "the list is empty"),
        (
            &ports(9).join(","),
            "there are 9 checks, and a pool has at most 8",
        ),
        ("{}, { type = 'none' }", "\"none\" cannot be listed"),
        (
            "{ type = 'https' }, { type = 'http', tls = true }",
            "listed twice",
        ),
        ("{ type = 'http' }, { type = 'http', path = 'a' }", "slash"),
        (
            "{ type = 'tcp' }, { type = 'udp' }",
            "protocol is ambiguous",
        ),
        ("'http'", "expected a table, found text"),
    ] {
        assert_one_problem(&format!("check = [{list}]"), cause);
    }
}

#[test]
fn a_key_of_another_type_names_the_types_that_have_it() {
    for (keys, cause) in [
        (
            "path = '/'",
            "path: only http and https checks have this key",
        ),
        (
            "type = 'tls', reuse = true",
            "only http, https and grpc checks",
        ),
        ("type = 'http', expect = 'ok'", "only expect checks"),
        ("type = 'grpc', name = 'a'", "only dns checks"),
        (
            "type = 'icmp', tls = true",
            "only http, https, grpc, tls, expect and dns",
        ),
        ("type = 'dns', echo = true", "only a UDP check"),
        ("type = 'htpp', path = '/'", "did you mean \"http\"?"),
        ("type = 'http', header = {}", "did you mean \"headers\"?"),
    ] {
        assert_one_problem(&format!("check = {{ {keys} }}"), cause);
    }
}

#[test]
fn each_mistake_in_an_http_check_is_named() {
    let many = Vec::from_iter((0..65).map(|it| format!("h{it} = 'a'"))).join(",");
    assert_each_refused(
        "http",
        &[
            ("path = 'healthz'", "does not start with a slash"),
            ("path = 'http://a/b'", "a whole URL"),
            ("path = '/a b'", "write it as %20"),
            ("path = \"/a\\r\\nb\"", "write it as %0D"),
            ("path = '/é'", "write it as %C3%A9"),
            ("path = '/a#b'", "write it as %23"),
            (
                &format!("path = '/{}'", "a".repeat(8192)),
                "8193 bytes, and the limit is 8192",
            ),
            ("method = 'GET /'", "is not an HTTP method"),
            ("method = ''", "is not an HTTP method"),
            ("method = 'connect'", "tunnel"),
            ("host = 'http://a'", "is not a host"),
            ("host = 'a b'", "is not a host"),
            ("host = 'a:0'", "is not a host"),
            ("host = 'bücher.example'", "xn--"),
            ("headers = ['A: b']", "expected a table, found a list"),
            (
                "headers.A = \"b\\n\"",
                "headers: A: the value has a line break",
            ),
            ("headers.A = \"b\\u0000\"", "control character"),
            ("headers.A = ['b']", "expected text"),
            ("headers.A = '(hidden)'", "read-only listener"),
            ("headers.'A b' = 'c'", "has the character ' '"),
            ("headers.'' = 'c'", "cannot be empty"),
            ("headers.HOST = 'a'", "own key host"),
            ("headers.Content-Length = 0", "Content-Length cannot be set"),
            ("headers.transfer-encoding = 'chunked'", "cannot be set"),
            ("headers.Connection = 'close'", "cannot be set"),
            ("headers = { A = 'b', a = 'c' }", "given twice"),
            (&format!("headers = {{ {many} }}"), "at most 64 headers"),
            ("status = 99", "not a status code"),
            ("status = '6xx'", "not a status code"),
            ("status = '20x'", "not a status code"),
            ("status = '200-'", "not a status code"),
            ("status = '299-200'", "write \"200-299\""),
            ("status = '1xx'", "no answer could pass"),
            ("status = []", "lists no code"),
            ("body = ''", "it is empty"),
            (
                &format!("body = '{}'", "a".repeat(1025)),
                "the limit is 1024",
            ),
            ("method = 'head', body = 'ok'", "HEAD has no body"),
            ("method = 'HEAD', body_regex = 'ok'", "HEAD has no body"),
            (
                "body_regex = '(ok'",
                "not a regular expression: unclosed group",
            ),
            ("body_regex = '(a{1000}){1000}'", "more than 256 KiB"),
            ("server_name = 'a'", "no use without TLS"),
            ("tls = true, server_name = 'a:443'", "not a host name"),
            ("tls = [], server_name = 'a'", "the name of a [tls.NAME]"),
            ("proxy_protocol = true", "one of v1, v2"),
        ],
    );
    for check_type in ["https", "tls"] {
        assert_each_refused(check_type, &[("tls = false", "always uses TLS")]);
    }
}

#[test]
fn each_mistake_in_an_expect_or_dns_check_is_named() {
    assert_each_refused(
        "expect",
        &[
            ("send = 'a', send_hex = '61'", "send is given too"),
            ("expect = 'a', expect_hex = '61'", "expect is given too"),
            ("send_hex = '6 1'", "odd number"),
            ("send_hex = '6g'", "not a hexadecimal digit"),
            ("send_hex = 61", "expected text in quotes"),
            ("expect_hex = ' '", "it is empty"),
            ("expect = '+PONG'", "not a regular expression"),
            ("send = '(hidden)'", "read-only listener"),
            (
                &format!("send = '{}'", "a".repeat(8193)),
                "the limit over TCP is 8192",
            ),
        ],
    );
    assert_each_refused(
        "dns",
        &[
            ("name = 'a..b'", "no label before it"),
            ("name = 'a b'", "the character ' '"),
            ("name = 'bücher.example'", "xn--"),
            (&format!("name = '{}'", "a".repeat(64)), "at most 63"),
            (&format!("name = '{}aa'", "a.".repeat(126)), "at most 253"),
            ("record = 'AAA', answer = '::1'", "did you mean \"AAAA\"?"),
            ("rcode = 0", "one of NOERROR"),
            ("answer = '192.0.2.1'", "set record = \"A\""),
            ("record = 'A', answer = '::1'", "set record = \"AAAA\""),
            ("record = 'A', answer = 'a.example'", "holds an address"),
            (
                "record = 'MX', answer = '10 a.example'",
                "without its numbers",
            ),
            ("rcode = 'REFUSED', answer = 'a'", "has no answer"),
        ],
    );
}

#[test]
fn udp_takes_one_datagram_and_no_tls() {
    let over_udp = |keys: &str| format!("protocol = 'udp'\ncheck = {{ {keys} }}");
    let send = |bytes| format!("type = 'expect', send = '{}'", "a".repeat(bytes));
    pool(&over_udp(&send(1200)));
    for (keys, cause) in [
        (&*send(1201), "the limit over UDP is 1200"),
        (&send(0), "nothing to send"),
        ("type = 'expect'", "nothing to send"),
        ("type = 'dns', tls = true", "TLS needs TCP"),
        (
            "type = 'dns', proxy_protocol = 'v2'",
            "the PROXY protocol needs TCP",
        ),
    ] {
        assert_one_problem(&over_udp(keys), cause);
    }
}

#[test]
fn no_error_shows_a_secret() {
    for keys in [
        "check = { type = 'http', headers = { A = \"s3cret\\n\" } }",
        "check = { type = 'http', headers = { A = 's3cret' }, path = 'a' }",
        "check = { type = 'http', headers = { 'A: s3cret' = '' } }",
        "check = { type = 'http', headers = 'A: s3cret' }",
        "check = { type = 'http', header = { A = 's3cret' } }",
        "check = { type = 'http', path = 'http://me:s3cret@a/' , headers = {} }",
        "check = { send = 's3cret' }",
        "chek = { type = 'expect', send = 's3cret' }",
        "headers = { A = 's3cret' }",
        "check = { type = 'expect', send_hex = 's3cret' }",
        "[pool.check]\ntype = 'http'\n[pool.check.headers]\nA = \"s3cret",
        "[pool.check]\ntype = 'expect'\nsend = \"\"\"\ncheck\ns3cret\\q\"\"\"",
    ] {
        let errors = try_pool(keys).expect_err(keys);
        let shown = format!("{errors} {errors:?} {:?}", errors.lines());
        assert!(
            !shown.contains("s3cret") && shown.contains("test:"),
            "{shown}"
        );
    }
    let later = format!("check = {{ type = 'expect', send = 's3cret' }}\n{POOL}colour = 1");
    assert!(
        try_pool(&later)
            .unwrap_err()
            .to_string()
            .contains("colour = 1")
    );
}

#[test]
fn a_spec_with_hidden_secrets_shows_none_and_cannot_be_put_back() {
    let pool = pool(
        "check = [{ type = 'http', headers.A = 's3cret' }, { type = 'expect', send = 's3cret' }, \
         { type = 'expect', send_hex = '00c0ffee' }]",
    );
    let origin = Document::label("stored".into());
    let restored = Spec::restore(Kind::Pool, &pool_json(&pool), &origin);
    let spec = restored
        .unwrap()
        .object
        .with_secrets(super::Secrets::Hidden);
    let json = spec.json();
    assert!(
        !json.contains("s3cret") && !json.contains("c0ffee"),
        "{json}"
    );
    let errors = restore_pool(&json, "copy").err().unwrap();
    assert_eq!(errors.problems.len(), 3);
}

#[test]
fn a_single_check_is_read_from_json() {
    let check = read_check(r#"{"type": "dns"}"#, Protocol::Udp).unwrap();
    assert_eq!(check.kind.data().unwrap().transport, Protocol::Udp);
    let errors = read_check(r#"{"type": "none"}"#, Protocol::Tcp).unwrap_err();
    assert!(errors.lines()[0].contains("not a check that can be run"));
}

#[test]
fn limits_count_every_check_of_a_list() {
    let problems = |host: &str, tenant: &str, list: &str| {
        let text = format!("{host}\n{TENANT}{tenant}\n{POOL}check = [{list}]");
        let config = Draft::config_of(&Document::new("test", text.into()).unwrap());
        config
            .err()
            .map(|it| it.lines().join("\n"))
            .unwrap_or_default()
    };
    let two = "{ interval = '100ms' }, { type = 'http', interval = '200ms' }";
    assert_eq!(
        problems("dataplane.max_rate = 15", "max_monitors = 2", two),
        ""
    );
    assert!(problems("dataplane.max_rate = 14", "", two).contains("15 probes a second"));
    assert!(problems("", "max_monitors = 1", two).contains("would have 2 monitors"));
    // The backend's own port is 80, so these share a monitor.
    assert_eq!(problems("", "max_monitors = 1", "{}, { port = 80 }"), "");
}

#[test]
fn the_classes_of_an_expression_are_ascii_so_that_usual_ones_fit_the_limit() {
    let with = |expression| {
        try_pool(&format!(
            "check = {{ type = 'http', body_regex = '{expression}' }}"
        ))
    };
    assert!(with(r"version: \w{40}").is_ok());
    assert!(with(r"(?u)version: \w{40}").is_err());
}
