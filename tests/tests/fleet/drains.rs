//! Whom a drain reaches, who holds it, and the drain that holds on every host.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{
    Client, Daemon, Family, Lab, VNI, WAIT_TIMEOUT, holds_for, plan, pool_config, wait_for,
};
use serde_json::{Value, json};

use crate::rig::{assert_refused, wait_fleet, wait_said, wait_verdict};

const DRAINED: &str = "198.18.0.11:80";

fn vip() -> SocketAddr {
    (plan::vip(Family::V4, 1), 80).into()
}

/// Every host balances `web`, which has b11 and b12. Only hv3 follows the fleet's verdicts.
fn config(host: u8, etcd: &Etcd) -> String {
    let backends = [11, 12].map(|id| (plan::backend_ip(Family::V4, id), 80).into());
    let view = if host == 3 { "fleet" } else { "host" };
    format!(
        "{}{}local_outputs = '{view}'\n[output.nftables]\n{}frontends = ['{}']
         check = {{ interval = '200ms', rise = 1, max_age = '20s' }}\n",
        observer_config(host),
        etcd.config(),
        pool_config("web", "blue", &backends),
        vip(),
    )
}

fn wait_serves(client: &Client, names: &[&str]) -> Result<()> {
    wait_for(&format!("{names:?} to be served"), WAIT_TIMEOUT, || {
        let answers = client.requests(vip(), 40)?;
        ensure!(answers.keys().eq(names), "got {answers:?}");
        Ok(())
    })
}

fn answer(daemon: &Daemon, args: &[&str]) -> Result<Value> {
    let text = daemon.cli(&[args, &["--json"]].concat())?;
    Ok(serde_json::from_str(&text)?)
}

/// A client of each of hv1 to hv3.
fn clients(lab: &Lab) -> Result<Vec<Client>> {
    let client = |host| {
        lab.host(host).add_svi(VNI)?;
        lab.add_client(host)
    };
    (1..=3).map(client).collect()
}

#[test]
fn a_drain_names_the_hosts_that_it_misses_and_one_of_the_fleet_waits_for_them_all() -> Result<()> {
    let lab = Lab::simulated()?;
    let (etcd, clients) = (Etcd::start(&lab)?, clients(&lab)?);
    let _backends = [lab.add_backend(4, 11)?, lab.add_backend(4, 12)?];
    let start = |host| lab.host(host).start_daemon(&config(host, &etcd));
    let [hv1, hv2, hv3] = [start(1)?, start(2)?, start(3)?];
    let votes = json!({"hv1": "up", "hv2": "up", "hv3": "up"});
    for daemon in [&hv1, &hv2, &hv3] {
        wait_verdict(daemon, DRAINED.parse()?, "/votes", votes.clone())?;
    }

    let outcome = answer(&hv1, &["drain", DRAINED])?;
    let reach = json!({
        "local_outputs": ["nftables"], "shared_outputs": [],
        "hosts": ["hv3"], "unreached_hosts": ["hv2"],
    });
    assert_eq!(outcome["reach"], reach);
    assert!(outcome["warnings"].to_string().contains("--fleet"));
    wait_serves(&clients[0], &["b12"])?;
    wait_serves(&clients[2], &["b12"])?;
    wait_serves(&clients[1], &["b11", "b12"])?;
    wait_said(&hv2, &["undrain", DRAINED], "web: still drained by hv1")?;
    let outcome = answer(&hv2, &["undrain", DRAINED])?;
    assert_eq!(outcome["changes"][0]["held_by"], json!(["hv1"]));
    let remedy = format!("run `evpulse undrain {DRAINED}` on hv1");
    assert!(outcome["warnings"].to_string().contains(&remedy));

    let mut held = wait_for("a connection to b11", WAIT_TIMEOUT, || {
        let mut connection = clients[1].open(vip())?;
        ensure!(connection.request()? == "b11");
        Ok(connection)
    })?;
    let outcome = answer(&hv1, &["drain", DRAINED, "--fleet"])?;
    assert_eq!(outcome["reach"]["hosts"], json!(["hv2", "hv3"]));
    wait_serves(&clients[1], &["b12"])?;
    wait_for("only hv2 to be awaited", WAIT_TIMEOUT, || {
        let outcome = hv1.cli(&["drain", DRAINED, "--fleet", "--wait", "0s"]);
        let error = format!("{:#}", outcome.expect_err("hv2 has a connection"));
        ensure!(
            error.contains("0s, connections may be left on hv2;"),
            "{error}"
        );
        Ok(())
    })?;
    wait_for("hv1 to be idle", WAIT_TIMEOUT, || {
        ensure!(etcd.ctl(&["get", "/evpulse/hosts/hv1"])?.contains(DRAINED));
        Ok(())
    })?;
    let revision = etcd.revision()?;
    holds_for("nothing is written", Duration::from_secs(3), || {
        Ok(etcd.revision()? == revision)
    })?;
    assert_eq!(held.request()?, "b11");
    drop(held);
    let said = hv1.cli(&["drain", DRAINED, "--fleet", "--wait", "1m"])?;
    assert!(said.contains("left on this host or on hv2, hv3"), "{said}");

    let said = hv1.cli(&["undrain", DRAINED])?;
    assert!(
        said.contains("undrained, but still drained by the fleet"),
        "{said}"
    );
    hv2.cli(&["undrain", DRAINED, "--fleet"])?;
    clients
        .iter()
        .try_for_each(|it| wait_serves(it, &["b11", "b12"]))?;
    assert_refused(
        hv1.cli(&["drain", "198.18.0.99", "--fleet"]),
        "no pool lists",
    );
    Ok(())
}

#[test]
fn a_drain_of_the_fleet_outlasts_a_reboot_and_etcds_data_and_reaches_a_new_host() -> Result<()> {
    let lab = Lab::simulated()?;
    let (mut etcd, clients) = (Etcd::start(&lab)?, clients(&lab)?);
    let _backends = [lab.add_backend(4, 11)?, lab.add_backend(4, 12)?];
    let hv1 = lab.host(1).start_daemon(&config(1, &etcd))?;
    wait_fleet(&hv1, "/member", json!(true))?;
    hv1.cli(&["drain", DRAINED, "--fleet"])?;
    let mut hv2 = lab.host(2).start_daemon(&config(2, &etcd))?;
    hv2.wait_all_up()?;
    wait_serves(&clients[1], &["b12"])?;
    wait_for("hv2 to store the drain", WAIT_TIMEOUT, || {
        ensure!(fs::read_to_string(hv2.state_dir().join("drains.json"))?.contains(DRAINED));
        Ok(())
    })?;

    etcd.wipe()?;
    hv2.kill()?;
    fs::remove_file(hv2.run_dir().join("handover.json"))?;
    hv2.start(&[])?;
    hv2.wait_all_up()?;
    wait_serves(&clients[1], &["b12"])?;
    assert_refused(
        hv2.cli(&["undrain", DRAINED, "--fleet"]),
        "cannot be changed now",
    );

    etcd.start_all()?;
    wait_for("the drain to be written again", WAIT_TIMEOUT, || {
        ensure!(
            etcd.ctl(&["get", "/evpulse/drains/web/+fleet"])?
                .contains(DRAINED)
        );
        Ok(())
    })?;
    wait_said(&hv2, &["undrain", DRAINED, "--fleet"], "web: undrained")?;
    (clients[..2].iter()).try_for_each(|it| wait_serves(it, &["b11", "b12"]))
}
