use super::*;
use crate::ovn::json::MAX_ROW_BYTES;

impl Replica {
    fn try_take(&mut self, tables: Value) -> Result<bool> {
        self.apply(&serde_json::value::to_raw_value(&tables)?)
    }

    pub fn take(&mut self, tables: Value) -> bool {
        self.try_take(tables).unwrap()
    }
}

fn row(ip: &str) -> Value {
    let options = json!(["map", [[ZONE_KEY, "evpn"], ["interval", "2"]]]);
    json!({"insert": {"ip": ip, "port": 80, "remote": true, "options": options}})
}

fn vips(kind: &str, backends: &str) -> Value {
    json!({"lb": {kind: {"vips": ["map", [["203.0.113.10:80", backends]]]}}})
}

#[test]
fn a_backend_that_comes_with_its_row_was_not_in_service() {
    let mut replica = Replica::default();
    replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
    replica.take(json!({
        BALANCERS: vips("modify", "198.18.0.1:80, 198.18.0.2:80"),
        MONITORS: {"old": row("198.18.0.1"), "new": row("198.18.0.2")},
    }));
    assert!(replica.rows["old"].predated && !replica.rows["new"].predated);
    assert_eq!(replica.listings.counts().len(), 2);
    replica.take(json!({BALANCERS: {"lb": {"delete": null}}}));
    assert!(replica.listings.counts().is_empty());
}

#[test]
fn serving_one_vip_does_not_put_a_backend_in_service_for_another() {
    let mut replica = Replica::default();
    let other = json!({"vips": ["map", [["203.0.113.11:80", "198.18.0.1:80"]]]});
    replica.take(json!({BALANCERS: {"unchecked": {"insert": other}}}));
    replica.take(json!({
        BALANCERS: vips("insert", "198.18.0.1:80"),
        MONITORS: {"a": row("198.18.0.1")},
    }));
    assert!(!replica.rows["a"].predated);
}

#[test]
fn a_difference_adds_changes_and_removes_options() {
    let mut replica = Replica::default();
    replica.take(json!({MONITORS: {"a": row("198.18.0.1")}}));
    let pairs = json!([["interval", "2"], ["timeout", "1"], [ZONE_KEY, "other"]]);
    assert!(replica.take(json!({MONITORS: {"a": {"modify": {"options": ["map", pairs]}}}})));
    assert!(!replica.take(json!({MONITORS: {"a": {"modify": {"status": "online"}}}})));
    let row = &replica.rows["a"];
    assert_eq!(
        json!(row.options),
        json!({ZONE_KEY: "other", "timeout": "1"})
    );
    assert!(row.is_in("other") && !row.is_in("evpn"));
}

#[test]
fn a_vip_that_moves_to_another_load_balancer_keeps_its_backends_in_service() {
    let mut replica = Replica::default();
    replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
    replica.take(json!({
        BALANCERS: {"lb": {"delete": null}, "next": vips("insert", "198.18.0.1:80")["lb"]},
        MONITORS: {"a": row("198.18.0.1")},
    }));
    assert!(replica.rows["a"].predated);
    assert_eq!(replica.listings.counts(), [1]);
}

#[test]
fn the_largest_zone_fits_and_what_goes_gives_its_room_back() {
    let mut replica = Replica::default();
    let (uuid, ip) = ("0".repeat(36), "2001:db8:1234:5678:9abc:def0:1234:5678");
    let options = ["interval", "timeout", "success_count", "failure_count"].map(|it| [it, "10"]);
    let mut new = row(ip);
    new["insert"]["options"][1] = [[ZONE_KEY, "evpn"]]
        .iter()
        .chain(&options)
        .map(|it| json!(it))
        .collect();
    let backends = Vec::from_iter((1..=8).map(|port| format!("[{ip}]:{port}"))).join(",");
    let rows = Value::from_iter((0..8).map(|it| (format!("{it}{uuid}"), new.clone())));
    replica.take(json!({MONITORS: rows, BALANCERS: vips("insert", &backends)}));
    assert!(
        replica.bytes * (262_144 / 8) <= MAX_BYTES,
        "{}",
        replica.bytes
    );

    replica.take(json!({BALANCERS: vips("modify", "198.18.0.1:80")}));
    let gone = json!({"delete": null});
    let rows = Value::from_iter(replica.rows.keys().map(|it| (&**it, gone.clone())));
    replica.take(json!({MONITORS: rows, BALANCERS: {"lb": gone}}));
    assert_eq!(replica.bytes, 0);
}

#[test]
fn rows_just_past_a_limit_are_refused() {
    for tables in [
        json!({MONITORS: {"a": row("198.18.0.1")}}),
        json!({BALANCERS: vips("insert", "198.18.0.1:80")}),
    ] {
        let after = |bytes| {
            let mut replica = Replica {
                bytes,
                ..Replica::default()
            };
            replica.try_take(tables.clone()).map(|_| replica.bytes)
        };
        let room = MAX_BYTES - after(0).unwrap();
        assert_eq!(after(room).unwrap(), MAX_BYTES);
        assert!(
            after(room + 1)
                .unwrap_err()
                .to_string()
                .contains("over 512 MiB of memory")
        );
    }
    let long = format!(
        r#"{{"{BALANCERS}":{{"lb":{{{}}}}}}}"#,
        " ".repeat(MAX_ROW_BYTES - 1)
    );
    let error = Replica::default().apply(&RawValue::from_string(long).unwrap());
    assert_eq!(
        error.unwrap_err().to_string(),
        "it sent a row of over 16 MiB"
    );
}

#[test]
fn a_backend_that_joins_a_checked_vip_is_new_when_its_mapping_comes() {
    let mut replica = Replica::default();
    replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80,198.18.0.2:80")}));
    replica.take(json!({MONITORS: {"first": row("198.18.0.1")}}));
    replica.note_checked_vips();
    replica.take(json!({BALANCERS: vips("modify", "198.18.0.1:80,198.18.0.2:80,198.18.0.3:80")}));
    replica.note_checked_vips();
    replica.take(json!({MONITORS: {"old": row("198.18.0.2"), "new": row("198.18.0.3")}}));
    assert!(replica.rows["old"].is_in_service() && !replica.rows["new"].is_in_service());
}

#[test]
fn an_offline_is_a_verdict_unless_the_row_was_seen_to_be_born_with_it() {
    let mut replica = Replica::default();
    replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
    let mut offline = row("198.18.0.1")["insert"].take();
    offline["status"] = json!(OFFLINE);
    replica.take(json!({MONITORS: {"born": {"insert": offline}, "found": {"initial": offline}}}));
    let in_service =
        |replica: &Replica| ["born", "found"].map(|it| replica.rows[it].is_in_service());
    assert_eq!(in_service(&replica), [true, false]);
    let cleared = json!(["set", []]);
    for (status, expected) in [
        (&cleared, [true, false]),
        (&json!(OFFLINE), [false, false]),
        (&cleared, [false, false]),
    ] {
        let change = json!({"modify": {"status": status}});
        replica.take(json!({MONITORS: {"born": change, "found": change}}));
        assert_eq!(in_service(&replica), expected);
    }
}

#[test]
fn a_row_that_is_made_anew_is_in_service_if_the_old_one_was_or_the_vip_was_unchecked_meanwhile() {
    for (status, unchecked_meanwhile, expected) in [
        (ONLINE, false, true),
        (OFFLINE, false, false),
        (OFFLINE, true, true),
    ] {
        let mut replica = Replica::default();
        replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
        replica.take(json!({MONITORS: {"old": row("198.18.0.1")}}));
        replica.take(json!({MONITORS: {"old": {"modify": {"status": status}}}}));
        replica.take(json!({MONITORS: {"old": {"delete": null}}}));
        if unchecked_meanwhile {
            replica.note_checked_vips();
        }
        replica.take(json!({MONITORS: {"new": row("198.18.0.1")}}));
        assert_eq!(replica.rows["new"].is_in_service(), expected, "{status}");
    }
}
