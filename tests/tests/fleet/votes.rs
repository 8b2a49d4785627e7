//! Observers that disagree, and what each output makes of that.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::etcd::observer_config;
use evpulse_lab::{Family, Lab, VNI, WAIT_TIMEOUT, holds_for, plan, wait_until};
use serde_json::json;

use crate::rig::{Rig, backend, wait_fleet, wait_said, wait_verdict};

#[test]
fn a_backend_that_one_observer_cannot_reach_stays_selected() -> Result<()> {
    let rig = Rig::new(Lab::simulated()?)?;
    let pool = rig.pool() + "frontends = ['203.0.113.10:80']\n[output.nftables]\n";
    let rest = rig.octavia.output_config() + &pool;
    let hv1 = rig.lab.host(1);
    hv1.add_svi(VNI)?;
    let daemons = rig.observers(&rest)?;
    rig.wait_all_votes_up(&daemons)?;
    let (source, port) = (plan::backend_ip(Family::V4, 241), rig.failing.port());
    rig.backend.netns().nft(&format!(
        "table inet shun {{ chain in {{
           type filter hook input priority 0; ip saddr {source} tcp dport {port} drop; }}; }}"
    ))?;

    let votes = json!({"hv1": "down", "hv2": "up", "hv3": "up"});
    let verdict = json!({"state": "up", "reason": "ok", "selected": true, "votes": votes});
    for daemon in &daemons {
        wait_verdict(daemon, rig.failing, "", verdict.clone())?;
    }
    wait_said(&daemons[1], &["status"], "hv1=down,hv2=up,hv3=up")?;
    wait_said(
        &daemons[1],
        &["fleet"],
        "2 up, 0 down, 0 without quorum, 1 disputed",
    )?;
    let failing = rig.failing.to_string();
    let said = "up/ok: hv1 says down/timeout, hv2 says up/ok, hv3 says up/ok";
    wait_said(&daemons[1], &["explain", &failing], said)?;
    let metrics = daemons[1].get("/metrics?detail=backend", WAIT_TIMEOUT)?;
    for series in [
        "evpulse_fleet_disputed 1\n".to_owned(),
        format!("backend=\"{failing}\",observer=\"hv1\"}} 0\n"),
        format!("backend=\"{failing}\",observer=\"hv2\"}} 1\n"),
    ] {
        assert!(metrics.contains(&series), "no {series} in {metrics}");
    }

    // A steady fleet writes nothing, however it disagrees.
    let revision = rig.etcd.revision()?;
    holds_for("nothing is written", Duration::from_secs(6), || {
        Ok(rig.etcd.revision()? == revision)
    })?;
    assert_eq!(rig.history("failing")?, ["ONLINE"]);

    // hv1's own traffic keeps off the backend, until it is told to follow the fleet.
    let client = rig.lab.add_client(1)?;
    let vip = "203.0.113.10:80".parse()?;
    rig.backend.netns().nft(&format!(
        "table inet count {{ chain in {{
           type filter hook input priority 1; ip saddr != 198.18.0.240/29 tcp dport {port} counter; }}; }}"
    ))?;
    let reaches_failing = || {
        (0..20).try_for_each(|_| client.request(vip).map(drop))?;
        let counter = rig.backend.netns().nft("list table inet count")?;
        anyhow::Ok(!counter.contains("packets 0 "))
    };
    assert!(!reaches_failing()?);
    assert_eq!(backend(&daemons[0], rig.failing)?["selected"], false);
    let follow = "local_outputs = 'fleet'\n";
    daemons[0].reload(&(observer_config(1) + &rig.etcd.config() + follow + &rest))?;
    wait_until("traffic to follow the fleet", WAIT_TIMEOUT, reaches_failing)?;
    assert_eq!(backend(&daemons[0], rig.failing)?["selected"], true);

    // A drain on any host reaches the writer, and the events of a host that follows the fleet.
    let events = (rig.lab.host(1).netns())
        .spawn("events", &mut daemons[0].command(&["events", "--json"]))?;
    let said = |text| wait_until(text, WAIT_TIMEOUT, || Ok(events.log().contains(text)));
    said("snapshot")?;
    daemons[2].cli(&["drain", &failing])?;
    for daemon in &daemons {
        wait_verdict(daemon, rig.failing, "/selected", json!(false))?;
    }
    rig.octavia.wait(&[("failing", "DRAINING")])?;
    said(r#""selected":false,"drained":true"#)?;
    let said = daemons[0].cli(&["undrain", &failing])?;
    assert!(said.contains("still drained by hv3"), "{said}");
    daemons[2].cli(&["undrain", &failing])?;
    wait_verdict(&daemons[0], rig.failing, "/selected", json!(true))
}

#[test]
fn an_observer_that_loses_the_fabric_abstains() -> Result<()> {
    let rig = Rig::new(Lab::frr()?.build()?)?;
    let daemons = rig.observers(&(rig.octavia.output_config() + &rig.pool()))?;
    rig.wait_all_votes_up(&daemons)?;
    // Two of the three would be a majority for `down`.
    for host in [2, 3].map(|number| rig.lab.host(number)) {
        host.netns().nft(
            "table inet mute { chain in {
               type filter hook input priority 0; tcp sport 179 tcp flags & syn == syn drop;
               tcp dport 179 tcp flags & syn == syn drop; }; }",
        )?;
        host.router().command("clear bgp *")?;
        wait_verdict(&daemons[0], rig.steady, "/state", json!("up"))?;
        let place = format!("/hosts/{}/tenants/blue", host.number() - 1);
        wait_fleet(&daemons[0], &place, json!("isolated"))?;
    }
    wait_verdict(&daemons[0], rig.steady, "/votes", json!({"hv1": "up"}))?;
    daemons[2].wait_backend(rig.steady, "down", "no-route")?;
    wait_said(&daemons[2], &["status"], "this host is isolated")?;

    for host in [2, 3] {
        rig.lab.host(host).netns().nft("delete table inet mute")?;
    }
    rig.wait_all_votes_up(&daemons)?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    Ok(())
}
