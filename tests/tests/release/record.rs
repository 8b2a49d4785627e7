//! Writes the fixtures from a fleet that runs the release.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::octavia::Octavia;
use evpulse_lab::ovn::Central;
use evpulse_lab::{Daemon, Family, Lab, WAIT_TIMEOUT, holds_for, pool_config, wait_for};
use serde_json::{Value, json};

use crate::fixtures::{self, RECORDED_BOOT_ID};
use crate::reports::{self, items};
use crate::{apply, install_release};

/// The long interval gives its pool a `max_age` that no test outlasts.
const OVN_LOAD_BALANCER: &str = r#"
    ovn-nbctl lr-add gateway -- set Logical_Router gateway options:chassis=hv1
    ovn-nbctl lb-add shop 203.0.113.9:80 198.18.0.12:84,198.18.0.13:84 tcp
    ovn-nbctl lr-lb-add gateway shop
    ovn-nbctl --wait=sb --id=@check create Load_Balancer_Health_Check vip='"203.0.113.9:80"' \
        options:interval=1200 -- set Load_Balancer shop health_check=@check \
        ip_port_mappings:198.18.0.{12,13}=fabric:198.18.0.250:evpn"#;
const RECORD_KINDS: [&str; 7] = [
    "epoch", "hosts/", "sources/", "writers/", "pools/", "votes/", "drains/",
];

#[test]
#[ignore = "rewrites the fixtures: make matrix ARGS=record-fixtures"]
fn the_release_stores_every_kind_of_object() -> Result<()> {
    let lab = Lab::new()?;
    let add = |host: u8| lab.backend(host, 10 + host).ports(&[80, 81, 82, 83, 84]);
    let [b12, b13, _] = [add(2).start()?, add(3).start()?, add(4).start()?];
    b12.listen_udp(b12.address(Family::V4, 53))?;
    let etcd = Etcd::start(&lab)?;
    let octavia = Octavia::new(lab.spine())?;
    let ovn = Central::start(lab.spine())?;
    ovn.run(OVN_LOAD_BALANCER)?;
    let start = |host, config: String| {
        let mut daemon = install_release(lab.host(host).netns(), &config)?;
        daemon.start(&["--retain"]).map(|()| daemon)
    };

    let fleet = etcd.config() + "lease = '30s'\n";
    let hv2_pools = fixtures::read("input/hv2.toml")?;
    let hv2_rest = hv2_pools + &octavia.output_config() + &fleet;
    let hv2 = start(2, observer_config(2) + &hv2_rest)?;
    wait_for("hv2 to offer its pools", WAIT_TIMEOUT, || {
        ensure!(reports::get(&hv2, "/v1/fleet")?["pools"] == 2);
        Ok(())
    })?;
    let _hv3 = start(3, observer_config(3) + &fleet)?;
    let mut hv1 = start(1, fixtures::hv1_config(ovn.unix(), "")?)?;
    let mut follower = start(4, fixtures::follower_config(&octavia.socket(), &fleet))?;

    apply(&hv1, &[], &fixtures::read("input/api.toml")?)?;
    // This leaves the store's generation above that of every object.
    apply(&hv1, &[], &pool_config("deleted", "blue", &[]))?;
    hv1.cli(&["delete", "pool", "deleted"])?;
    // It joins only now, since a fleet goes on listing a deleted pool for a while.
    hv1.reload(&fixtures::hv1_config(ovn.unix(), &fleet)?)?;
    apply(&hv2, &["--fleet"], &fixtures::read("input/fleet.toml")?)?;
    // The pools of these come from the file, the API, the fleet and OVN.
    for backend in [
        "198.18.0.14:80",
        "[2001:db8:100::14]:443",
        "198.18.0.14:83",
        "198.18.0.13:84",
    ] {
        wait_for("a drain", WAIT_TIMEOUT, || hv1.cli(&["drain", backend]))?;
    }
    let failing = b13.address(Family::V4, 81);
    hv1.wait_backend(failing, "up", "ok")?;
    b13.stop(failing)?;
    hv1.wait_backend(failing, "down", "refused")?;
    wait_at_rest(&hv1, &etcd)?;

    let table = reports::nftables_backends(lab.host(1).netns())?;
    save_json("reported/nftables.json", &table)?;
    save_json("reported/objects.json", &reports::objects(&hv1)?)?;
    save_json("reported/selections.json", &reports::selections(&hv1)?)?;
    save_json("reported/fleet.json", &reports::fleet(&follower)?)?;
    follower.stop()?;
    save_records(&etcd)?;
    hv1.stop()?;
    for (name, path) in [
        ("state/objects.json", hv1.state_dir().join("objects.json")),
        ("run/handover.json", hv1.run_dir().join("handover.json")),
        ("run/imports.json", hv1.run_dir().join("imports.json")),
    ] {
        save(name, &fs::read_to_string(path)?)?;
    }
    Ok(())
}

/// Waits until every backend that can have a verdict has one, and etcd is no longer written to.
fn wait_at_rest(daemon: &Daemon, etcd: &Etcd) -> Result<()> {
    daemon.wait_status("every verdict", |status| {
        Ok(status.backends().all(|it| it.reason != "pending"))
    })?;
    wait_for("the fleet to come to rest", WAIT_TIMEOUT, || {
        let revision = etcd.revision()?;
        holds_for("nothing is written", Duration::from_secs(6), || {
            Ok(etcd.revision()? == revision)
        })
    })
}

fn save_records(etcd: &Etcd) -> Result<()> {
    // Both listings are in the order of the keys. The second has them in Base64.
    let text = etcd.ctl(&["get", "--prefix", "/evpulse/"])?;
    let details = etcd.ctl(&["get", "--prefix", "/evpulse/", "--write-out=json"])?;
    let details: Value = serde_json::from_str(&details)?;
    let mut lines = text.lines();
    let record = |details: &Value| {
        let (key, value) = lines.next().zip(lines.next())?;
        Some(json!({"key": key, "leased": details["lease"].is_number(), "value": value}))
    };
    let records: Option<Value> = items(&details["kvs"]).map(record).collect();
    for kind in RECORD_KINDS {
        let recorded = text.contains(&format!("/evpulse/{kind}"));
        ensure!(recorded, "the release wrote no {kind} record");
    }
    save_json("etcd.json", &records.context("etcd's listings differ")?)
}

fn save_json(name: &str, value: &Value) -> Result<()> {
    save(name, &format!("{value:#}\n"))
}

fn save(name: &str, text: &str) -> Result<()> {
    let path = fixtures::path(name);
    fs::create_dir_all(path.parent().context("a fixture has no folder")?)?;
    let text = text.replace(&fixtures::boot_id()?, RECORDED_BOOT_ID);
    Ok(fs::write(path, text)?)
}
