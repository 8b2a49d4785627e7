//! From a command line to the check that it runs.

use clap::Parser;
use evpulse_config::read_check;

use super::*;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: Args,
}

/// The words of `line` are separated by single spaces.
fn query(line: &str) -> Result<ProbeQuery, String> {
    let words = ["probe", "--vni", "7"].into_iter().chain(line.split(' '));
    let command = Command::try_parse_from(words).map_err(|it| it.to_string())?;
    command.args.query()
}

fn request(line: &str) -> Result<ProbeRequest, String> {
    probe_request::read(&query(line)?).map_err(|it| it.to_string())
}

#[test]
fn a_url_and_options_make_the_check_that_a_config_would() {
    use Protocol::{Tcp, Udp};
    let cases = [
        ("198.18.0.1:81", 81, Tcp, json!({"type": "tcp"})),
        ("--udp 198.18.0.1:81", 81, Udp, json!({"type": "udp"})),
        ("--icmp 198.18.0.1", 7, Tcp, json!({"type": "icmp"})),
        ("HTTP://198.18.0.1", 80, Tcp, json!({"type": "http"})),
        ("tls://198.18.0.1/", 443, Tcp, json!({"type": "tls"})),
        ("dns://198.18.0.1", 53, Udp, json!({"type": "dns"})),
        (
            "http://[2001:db8::1]:8080/a?b=c#d --status 2xx,404 --body ok --http2 -H A:b:c",
            8080,
            Tcp,
            json!({"type": "http", "path": "/a?b=c", "status": "200-299, 404", "body": "ok",
                   "http2": true, "headers": {"A": "b:c"}}),
        ),
        (
            r#"https://198.18.0.1?a --host a.test --tls own --check {"method":"HEAD"}"#,
            443,
            Tcp,
            json!({"type": "https", "path": "/?a", "host": "a.test", "tls": "own", "method": "HEAD"}),
        ),
        (
            "grpc://198.18.0.1/shop.Cart --tls true --server-name a.test",
            443,
            Tcp,
            json!({"type": "grpc", "service": "shop.Cart", "tls": true, "server_name": "a.test"}),
        ),
        (
            "dns://198.18.0.1/a.test",
            53,
            Udp,
            json!({"type": "dns", "name": "a.test", "record": "A"}),
        ),
        (
            "dns://198.18.0.1:5353/a.test?type=txt --tcp",
            5353,
            Tcp,
            json!({"type": "dns", "name": "a.test", "record": "TXT"}),
        ),
        (
            "--udp 198.18.0.1:7 --send ping --expect -pong",
            7,
            Udp,
            json!({"type": "expect", "send": "ping", "expect": "-pong"}),
        ),
    ];
    for (line, port, protocol, check) in cases {
        let request = request(line).unwrap_or_else(|error| panic!("{line}: {error}"));
        let wanted = read_check(&check.to_string(), protocol).unwrap().kind;
        assert_eq!(
            (request.backend.port(), request.kind),
            (port, wanted),
            "{line}"
        );
    }
}

#[test]
fn what_an_older_daemon_can_probe_is_asked_without_the_newer_parameters() {
    for line in ["198.18.0.1:80", "--udp 198.18.0.1:53", "--icmp 198.18.0.1"] {
        let query = query(line).unwrap();
        assert_eq!((query.check, query.protocol), (None, None), "{line}");
    }
}

#[test]
fn bad_usage_is_refused_with_its_cause() {
    for (line, cause) in [
        ("http://www.example.com/", "--host or --server-name"),
        ("ftp://198.18.0.1/", "the scheme must be"),
        ("http://me:word@198.18.0.1/", "Authorization"),
        ("http://198.18.0.1:99999/", "port"),
        ("http://198.18.0.1:0/", "port"),
        ("http://224.0.0.1/", "multicast"),
        ("tls://198.18.0.1/path", "no path"),
        ("grpc://198.18.0.1/a?b", "/SERVICE"),
        ("dns://198.18.0.1/a?class=CH", "?type=RECORD"),
        ("dns://198.18.0.1/a?type=B", "record"),
        ("http://198.18.0.1/ --udp", "http cannot go over UDP"),
        ("http://198.18.0.1/ --status 99", "status"),
        ("http://198.18.0.1/ --send x", "only expect checks"),
        ("198.18.0.1:80 --body x", "only http and https checks"),
        ("http://198.18.0.1/ -H A", "NAME: VALUE"),
        ("http://198.18.0.1/ -H A:b -H A:c", "given twice"),
        ("http://198.18.0.1/ --check [1]", "one JSON object"),
        (r#"http://198.18.0.1/ --check {"path":"/b"}"#, "given twice"),
        (r#"198.18.0.1:80 --check {"port":81}"#, "cannot have port"),
        (r#"198.18.0.1:80 --check {"interval":"5s"}"#, "cannot have"),
        ("https://198.18.0.1/ --ca-file a.pem", "--source-ip"),
    ] {
        let error = request(line).err().unwrap_or_default();
        assert!(error.contains(cause), "{line}: {error:?}");
    }
}

#[test]
fn a_refused_header_is_not_repeated() {
    for header in ["A:hunter2\nB:c", "hunter2"] {
        let error = request(&format!("http://198.18.0.1/ -H {header}")).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}
