use super::*;
use crate::ovn::testing::{balancer, monitor, section};
use serde_json::{Value, json};

fn grouped(replica: &Replica, section: &Ovn) -> (Vec<RowGroup>, Vec<String>) {
    group(replica, section, &mut CheckReader::default()).unwrap()
}

fn row(host: u8, interval: &str) -> Value {
    json!({"initial": monitor(host, "fabric", &[["interval", interval]])})
}

#[test]
fn a_zone_just_past_a_limit_is_refused() {
    let vips = [1, 2].map(|port| json!([format!("203.0.113.1:{port}"), "198.18.0.1:80"]));
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": row(1, "1"), "b": row(1, "1"), "c": row(1, "2")},
        "Load_Balancer": {"lb": {"initial": {"vips": ["map", vips]}}},
    }));
    let error = |limits| {
        group_within(&replica, &section(""), &mut CheckReader::default(), limits)
            .err()
            .map(|it| it.to_string())
    };
    assert_eq!(error([4, 6]), None);
    assert_eq!(error([3, 6]).unwrap(), "it has over 3 pools");
    assert_eq!(error([4, 5]).unwrap(), "its pools have over 5 backends");
}

#[test]
fn backups_and_min_healthy_are_for_a_whole_vip() {
    let vips = [
        ["203.0.113.1:80", "198.18.0.1:80,198.18.0.2:80"],
        ["203.0.113.2:80", "198.18.0.2:80,198.18.0.3:80"],
    ];
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": row(1, "1"), "b": row(2, "1"), "c": row(3, "2")},
        "Load_Balancer": {"lb": {"initial": {"vips": ["map", vips]}}},
    }));
    let section = &section("min_healthy = 3\nbackups = ['198.18.0.2', '198.18.0.1:81']");
    let summary = |group: &RowGroup| {
        let pool = group.to_pool(section);
        let backends = pool.backends.iter().map(|it| [it.backup, it.enabled]);
        json!([pool.min_healthy, Vec::from_iter(backends)])
    };
    assert_eq!(
        Vec::from_iter(grouped(&replica, section).0.iter().map(summary)),
        [
            json!([2, [[false, true], [true, true]]]),
            json!([1, [[true, false]]]),
            json!([1, [[false, true]]]),
        ]
    );
}

#[test]
fn when_empty_is_for_a_whole_vip_and_never_for_a_part_of_one() {
    let vips = json!([
        "map",
        [
            ["203.0.113.1:80", "198.18.0.1:80"],
            [
                "203.0.113.2:80",
                "198.18.0.1:80,198.18.0.2:80,198.18.0.3:80"
            ],
        ]
    ]);
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": row(1, "1"), "b": row(2, "2"), "c": row(3, "2"), "d": row(4, "2")},
        "Load_Balancer": {"lb": {"initial": {"vips": vips}}},
    }));
    let section = section("when_empty = 'all'");
    let summary = |pool: &RowGroup| {
        json!([
            pool.name,
            pool.rows.len(),
            pool.to_pool(&section).when_empty
        ])
    };
    assert_eq!(
        Vec::from_iter(grouped(&replica, &section).0.iter().map(summary)),
        [
            json!(["ovn-z-tcp-203.0.113.1:80", 1, "all"]),
            json!(["ovn-z-tcp-203.0.113.2:80", 2, "reject"]),
            json!(["ovn-z-tcp-203.0.113.2:80-2", 1, "reject"]),
            json!(["ovn-z-tcp-v4.4", 1, "reject"]),
        ]
    );
}

#[test]
fn a_row_at_the_source_of_any_host_is_left_out_of_its_pool() {
    let backends = "198.18.0.1:80,198.18.0.241:80,198.18.0.242:80";
    let vips = json!(["map", [["203.0.113.1:80", backends]]]);
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": row(1, "1"), "b": row(241, "1"), "c": row(242, "1")},
        "Load_Balancer": {"lb": {"initial": {"vips": vips}}},
    }));
    let (pools, warning) = grouped(&replica, &section(""));
    assert_eq!(
        pools[0].to_pool(&section("")).backends,
        [SocketAddr::from(([198, 18, 0, 1], 80)).into()]
    );
    let cause = "2 of its rows cannot be checked, such as b: 198.18.0.241 belongs to a source";
    assert!(warning[0].ends_with(cause));
}

/// Each pool's name without its start, its rows, and its `when_empty`.
fn layout(replica: &Replica) -> Vec<String> {
    let section = section("when_empty = 'all'");
    let summary = |group: &RowGroup| {
        let rows = Vec::from_iter(group.rows.iter().map(|it| &*it.1)).join(" ");
        let name = group.name.trim_start_matches("ovn-z-tcp-203.0.113.");
        format!("{name}: {rows}: {:?}", group.to_pool(&section).when_empty)
    };
    grouped(replica, &section).0.iter().map(summary).collect()
}

fn checked(host: u8, logical_port: &str, check: &str) -> Value {
    json!({"initial": monitor(host, logical_port, &[["evpulse-check", check]])})
}

#[test]
fn a_row_that_names_its_load_balancer_is_in_the_pools_of_no_other() {
    let http = r#"{"type":"http"}"#;
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {
            "a1": checked(1, "lb-web", http), "a2": checked(2, "lb-web", http),
            "b1": checked(1, "web-2", "{}"), "b3": checked(3, "web-2", "{}"),
            "c1": checked(1, "web2", http),
        },
        "Load_Balancer": {
            "a": {"initial": balancer("web", 1, &[1, 2])},
            "b": {"initial": balancer("web-2", 2, &[1, 3])},
            "same VIP": {"initial": balancer("web2", 1, &[1])},
            "unchecked": {"initial": balancer("eb", 4, &[1, 2])},
        },
    }));
    assert_eq!(
        layout(&replica),
        ["1:80: a1 a2: All", "1:80-2: c1: All", "2:80: b1 b3: All"]
    );
}

#[test]
fn rows_without_our_options_keep_their_pools_and_names() {
    let plain = json!({"initial": monitor(1, "web", &[])});
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": plain, "b1": checked(1, "api", "{}"), "b2": checked(2, "api", "{}")},
        "Load_Balancer": {
            "a": {"initial": balancer("web", 1, &[1])},
            "b": {"initial": balancer("api", 2, &[1, 2])},
        },
    }));
    assert_eq!(
        layout(&replica),
        ["1:80: a: All", "2:80: a: All", "2:80-2: b1 b2: All"]
    );
}

#[test]
fn a_backend_with_a_port_of_its_own_is_in_a_further_pool() {
    let ports = [["evpulse-ports", "198.18.0.1:80=8080,198.18.0.2:80=80"]];
    let row = |host| json!({"initial": monitor(host, "fabric", &ports)});
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": row(1), "b": row(2), "c": row(3)},
        "Load_Balancer": {"lb": {"initial": balancer("web", 1, &[1, 2, 3])}},
    }));
    assert_eq!(layout(&replica), ["1:80: b c: Reject", "1:80-2: a: Reject"]);
}

#[test]
fn a_bad_option_is_named_once_with_its_vip_or_else_its_row() {
    let bad = r#"{"\u001b":1}"#;
    let mut replica = Replica::default();
    replica.take(json!({
        "Service_Monitor": {"a": checked(1, "x", bad), "b": checked(2, "x", bad), "c": checked(3, "x", "[]")},
        "Load_Balancer": {"lb": {"initial": balancer("web", 1, &[1, 2])}},
    }));
    let warnings = grouped(&replica, &section("")).1;
    let [of_vip, of_row] = &warnings[..] else {
        panic!("{warnings:?}");
    };
    let start =
        r#"zone "z": options:evpulse-check of VIP 203.0.113.1:80 is ignored: unknown key "\u{1b}""#;
    assert!(of_vip.starts_with(start), "{of_vip}");
    assert!(
        of_row.contains("of row c is ignored: check: the list is empty"),
        "{of_row}"
    );
}
