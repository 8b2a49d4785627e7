//! The tables, made from a sample of the status.

use serde_json::json;

use super::*;

#[test]
fn the_table_names_the_failed_check_and_the_certificate() {
    let sample = include_str!("../../../tests/interface/status.json");
    let mut status: serde_json::Value = serde_json::from_str(sample).unwrap();
    let backend = &mut status["pools"][0]["backends"][0];
    (backend["reason"], backend["detail"]) = ("status".into(), "HTTP 503".into());
    backend["failed_check"] = json!({"number": 2, "type": "https"});
    backend["certificate"] = json!({"trust": "unverified", "expires": "2027-01-31T12:00:00Z"});
    let mut table = Vec::new();
    write_status(&mut table, &serde_json::from_value(status).unwrap(), true).unwrap();
    let table = String::from_utf8(table).unwrap();
    for part in [
        "status (check 2, https: HTTP 503)",
        "CERTIFICATE",
        "unverified, until 2027-01-31",
    ] {
        assert!(table.contains(part), "no {part:?} in {table}");
    }
}

#[test]
fn the_table_gives_a_routed_backend_its_prefix_and_never_calls_it_local() {
    let sample = include_str!("../../../tests/interface/status.json");
    let mut status: serde_json::Value = serde_json::from_str(sample).unwrap();
    (status["tenants"][0]["l3vni"], status["tenants"][0]["vrf"]) = (5000.into(), "red".into());
    for backend in status["pools"][0]["backends"].as_array_mut().unwrap() {
        (backend["mac"], backend["vteps"]) = (json!(null), json!([]));
        backend["route"] = json!({"prefix": "198.19.0.0/24", "next_hops": [], "interface": "br2"});
    }
    let mut table = Vec::new();
    write_status(&mut table, &serde_json::from_value(status).unwrap(), true).unwrap();
    let table = anstream::adapter::strip_str(str::from_utf8(&table).unwrap()).to_string();
    let words = Vec::from_iter(table.split_whitespace()).join(" ");
    for part in [
        "VNI L3VNI VRF SOURCE",
        "5000 red",
        "MAC ROUTE VTEP",
        "- 198.19.0.0/24 br2",
    ] {
        assert!(words.contains(part), "no {part:?} in {table}");
    }
}

#[test]
fn a_policy_that_holds_for_one_family_names_it() {
    let sample = include_str!("../../../tests/interface/status.json");
    let mut status: Status = serde_json::from_str(sample).unwrap();
    let pool = &mut status.pools[0];
    pool.serving = Serving::Reject;
    assert_eq!(policy(pool), ", rejecting new connections for IPv6");
    pool.backends[0].selected = false;
    assert_eq!(policy(pool), ", rejecting new connections");
    pool.backends[1].selected = true;
    assert_eq!(policy(pool), ", rejecting new connections for IPv4");
}

/// The text for the sample of frontends, without its styles.
fn frontends_text() -> String {
    let sample = include_str!("../../../tests/interface/frontends.json");
    let mut text = Vec::new();
    write_status(&mut text, &serde_json::from_str(sample).unwrap(), true).unwrap();
    anstream::adapter::strip_str(str::from_utf8(&text).unwrap()).to_string()
}

#[test]
fn a_drained_host_comes_first_and_frontends_before_the_pools() {
    let expected = "\
drained: this host is drained, so it hands its VIPs over; `evpulse undrain --host` ends that

No tenant is configured.

FRONTEND              POOL  TENANT  CONNECTIONS  HERE     ANNOUNCED BY    STANDBY
203.0.113.10:5432     db    blue    served       drained  hv2             hv3,hv4
203.0.113.53:53/udp   dns   blue    refused      drained  nobody          -
[2001:db8::1]:53/udp  dns   blue    refused      -        not by evpulse  -
missing: VIP 203.0.113.10 in tenant blue: forwarding is off; turn it on

pool db in blue: online, 1 of 2 selected
  BACKEND           STATE  REASON  SELECTED       MAC  VTEP  RTT  AGE  CONNS
  198.18.0.11:5432  up     ok      yes            -    -     -    -    17
  198.18.0.12:5432  up     ok      idle (backup)  -    -     -    -    0

pool dns in blue: unknown, 0 of 0 selected, rejecting new connections
  it lists no backend, so new connections are refused
";
    assert_eq!(frontends_text(), expected);
}

#[test]
fn the_table_says_what_sends_the_rsts_on_any_uplink() {
    let sample = include_str!("../../../tests/interface/status.json");
    let mut status: serde_json::Value = serde_json::from_str(sample).unwrap();
    let nic = |reset| json!({"name": "eth0", "receive": "xdp-native", "queues": 1, "reset": reset});
    status["nics"] = json!(["xdp-tx", "af-xdp", "xdp-tx"].map(nic));
    let mut table = Vec::new();
    write_status(&mut table, &serde_json::from_value(status).unwrap(), true).unwrap();
    let table = anstream::adapter::strip_str(str::from_utf8(&table).unwrap()).to_string();
    let words = Vec::from_iter(table.split_whitespace()).join(" ");
    for part in ["RECEIVE RST", "xdp-native xdp-tx,af-xdp"] {
        assert!(words.contains(part), "no {part:?} in {table}");
    }
}
