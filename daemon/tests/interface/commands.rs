//! The binary: what it prints, and its exit status.

use std::fs::File;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{BLUE, FULL, Folder, api, valid};

fn evpulse(dir: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse"));
    command
        .args(args)
        .current_dir(dir)
        .env_clear()
        .env("EVPULSE_RUN_DIR", dir);
    command
}

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn validate_sums_up_a_config_or_prints_it() {
    let folder = Folder::new();
    let text = FULL.replace("name = \"hv1\"", "name = \"hv2\"");
    folder.write("a.toml", &text);
    let mut validate = evpulse(folder.0.path(), &["validate", "--config", "a.toml"]);
    let summary = "a.toml is valid: 2 tenants, 2 pools, 4 backends\n\
                   this host, \"hv2\", leaves 1 tenant to other hosts\n";
    assert_eq!(outcome(&mut validate), (0, summary.into(), String::new()));
    let (code, json, _) = outcome(validate.arg("--json"));
    assert_eq!(code, 0);
    assert_eq!(valid(&json), valid(text));
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["pool"][0]["check"]["interval"], "1500ms");
    assert_eq!(json["pool"][1]["when_stale"], "reject");
}

#[test]
fn a_bad_config_or_bad_usage_exits_with_2() {
    let folder = Folder::new();
    folder.write("a.toml", BLUE.replace("10100", "0"));
    for (args, cause) in [
        (["validate", "--config", "a.toml"], "a.toml:3:7"),
        (["validate", "--config", "b.toml"], "cannot read the file"),
        (["validate", "--confg", "a.toml"], "--config"),
    ] {
        let (code, out, error) = outcome(&mut evpulse(folder.0.path(), &args));
        assert_eq!((code, out.as_str()), (2, ""));
        assert!(error.contains(cause) && !error.contains('\x1b'), "{error}");
    }
    let args = ["validate", "--config", "a.toml", "--json"];
    let (code, out, _) = outcome(&mut evpulse(folder.0.path(), &args));
    let json: Value = serde_json::from_str(&out).unwrap();
    assert_eq!((code, &json["problems"][0]["line"]), (2, &Value::from(3)));
}

#[test]
fn status_prints_tenants_then_pools_then_warnings() {
    let dir = TempDir::new().unwrap();
    let _server = api::serve(dir.path());
    let expected = "\
TENANT  VNI    SOURCE      SEND    RECEIVE     PROBLEM
blue    10100  advertised  port    xdp-native
青      7      waiting     direct  port        no VXLAN device has VNI 7

pool web in blue: degraded, 1 of 3 selected
  BACKEND            STATE  REASON    SELECTED  MAC                VTEP                          RTT    AGE
  198.18.0.11:80     up     ok        yes       02:00:00:00:00:11  192.0.2.2,192.0.2.3(timeout)  84us   0.3s
  [2001:db8::12]:80  down   refused   drained   02:00:00:00:00:12  local                         1.2ms  1m05s
  198.18.0.13:80     down   no-route  no        -                  -                             -      -

pool a&b = c/é in 青: error, 0 of 0 selected, rejecting new connections

warning: NIC eth1: its driver has no native XDP
warning: output nftables: nft said  [2Jno
warning: the conntrack table is nearly full
";
    let printed = outcome(&mut evpulse(dir.path(), &["status"]));
    assert_eq!(printed, (0, expected.into(), String::new()));
    let (_, json, _) = outcome(&mut evpulse(dir.path(), &["status", "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), api::sample());
}

#[test]
fn status_of_one_pool_takes_any_name() {
    let dir = TempDir::new().unwrap();
    let _server = api::serve(dir.path());
    let (code, out, _) = outcome(&mut evpulse(dir.path(), &["status", "a&b = c/é"]));
    assert!(
        code == 0 && out.contains("pool a&b") && !out.contains("blue"),
        "{out}"
    );
    let missing = outcome(&mut evpulse(dir.path(), &["status", "db"]));
    assert_eq!(
        missing,
        (1, String::new(), "error: there is no pool \"db\"\n".into())
    );
}

#[test]
fn status_says_when_no_daemon_is_running() {
    let (absent, killed) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    // A file that nobody listens on is refused as a dead daemon's socket is.
    File::create(evpulse::api::socket_path(killed.path())).unwrap();
    for dir in [absent.path(), killed.path()] {
        let dir = dir.to_str().unwrap();
        let (code, _, error) = outcome(&mut evpulse(absent.path(), &["status", "--run-dir", dir]));
        assert_eq!(code, 1);
        assert!(
            error.contains(&format!("no daemon is running at {dir}/api.sock")),
            "{error}"
        );
    }
}

#[test]
fn a_daemon_that_hangs_up_is_a_failure() {
    let dir = TempDir::new().unwrap();
    let listener = UnixListener::bind(evpulse::api::socket_path(dir.path())).unwrap();
    std::thread::spawn(move || drop(listener.accept()));
    let (code, _, error) = outcome(&mut evpulse(dir.path(), &["status"]));
    assert!(
        code == 1 && error.contains("cannot talk to the daemon"),
        "{error}"
    );
}

#[test]
fn colour_follows_the_environment() {
    let dir = TempDir::new().unwrap();
    let _server = api::serve(dir.path());
    let mut status = evpulse(dir.path(), &["status"]);
    assert!(
        outcome(status.env("CLICOLOR_FORCE", "1"))
            .1
            .contains("\x1b[32mup\x1b[0m")
    );
    assert!(!outcome(status.env("NO_COLOR", "1")).1.contains('\x1b'));
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let folder = Folder::new();
    folder.write("a.toml", FULL);
    let mut validate = evpulse(
        folder.0.path(),
        &["validate", "--json", "--config", "a.toml"],
    );
    let (_, closed) = std::io::pipe().unwrap();
    assert_eq!(
        outcome(validate.stdout(closed)),
        (0, String::new(), String::new())
    );
    let full = File::options().write(true).open("/dev/full").unwrap();
    let (code, _, error) = outcome(validate.stdout(full));
    assert!(code == 1 && error.contains("No space left"), "{error}");
}

#[test]
fn with_json_every_failure_is_json() {
    let dir = TempDir::new().unwrap();
    for (args, expected, cause) in [
        (&["status"][..], 1, "no daemon"),
        (&["events"], 1, "no daemon"),
        (&["reload"], 1, "no daemon"),
        (&["explain", "198.18.0.11"], 1, "no daemon"),
        (&["probe", "--vni", "7", "198.18.0.11:80"], 1, "no daemon"),
        (
            &["probe", "--vni", "7", "http://198.18.0.11"],
            1,
            "no daemon",
        ),
        (&["probe", "--vni", "7", "http://example.com"], 2, "--host"),
        (
            &["probe", "--vni", "7", "dns://198.18.0.11/a..b"],
            2,
            "not a domain name",
        ),
        (&["apply", "absent.toml"], 1, "cannot read absent.toml"),
        (&["doctor", "--config", "absent.toml"], 2, "not valid"),
        (&["delete", "pool", " "], 2, "a name cannot be empty"),
        (&["status", "--stat"], 2, "--stat"),
    ] {
        let (code, out, _) = outcome(evpulse(dir.path(), args).arg("--json"));
        let json: Value = serde_json::from_str(&out).expect(&out);
        assert_eq!(code, expected, "{args:?}");
        assert!(json["error"].as_str().unwrap().contains(cause), "{json}");
    }
}
