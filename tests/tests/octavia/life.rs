//! A load balancer from its creation to its deletion, driven through the API.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::octavia::Octavia;
use evpulse_lab::{
    Client, Family, Lab, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, holds_for, plan, wait_for,
    wait_until,
};
use evpulse_tests::DaemonExt;
use serde_json::{Value, json};

use crate::{DEGRADED, ERROR, Ids, NO_MONITOR, ONLINE, WEB, api, put, quick};

const LATE_VNI: u32 = 10200;
const LATE: Ids = Ids {
    members: ["late-m11", "late-m12"],
    parents: ["late-pool", "late-listener", "late-lb"],
};

fn tenant(name: &str, vni: u32) -> Value {
    json!({ "name": name, "vni": vni, "source_mac": SOURCE_MAC.to_string(), "source_ips": SOURCE_IPS })
}

fn wait_serves(client: &Client, frontends: &[SocketAddr], backends: &[&str]) -> Result<()> {
    wait_for("the frontends to follow", WAIT_TIMEOUT, || {
        frontends.iter().try_for_each(|&frontend| {
            let answers = client.requests(frontend, 40)?;
            ensure!(answers.keys().eq(backends), "{frontend} gave {answers:?}");
            Ok(())
        })
    })
}

#[test]
fn octavia_follows_a_load_balancer_through_its_life() -> Result<()> {
    let lab = Lab::new()?;
    let host = lab.host(1);
    host.add_svi(VNI)?;
    let client = lab.add_client(1)?;
    let (b11, b12) = (lab.add_backend(2, 11)?, lab.add_backend(3, 12)?);
    let (a11, a12) = (b11.address(Family::V4, 80), b12.address(Family::V4, 80));
    let [vip, floating] = [10, 20].map(|id| SocketAddr::new(plan::vip(Family::V4, id), 80));
    let octavia = Octavia::new(host.netns())?;
    let daemon = host.start_daemon(&(octavia.output_config() + "[output.nftables]\n"))?;

    // A pool with no check.
    WEB.create(&octavia)?;
    put(&daemon, "tenants", &tenant("blue", VNI))?;
    let mut web = WEB.pool("web", "blue");
    web["frontends"] = json!([vip]);
    put(&daemon, "pools", &web)?;
    octavia.wait(&WEB.statuses([NO_MONITOR; 2], ONLINE))?;
    assert_eq!(daemon.metric("evpulse_probes_total")?, 0.0);

    // It gets a check. Members fail and recover, and are drained and disabled.
    web["check"] = quick();
    put(&daemon, "pools", &web)?;
    octavia.wait(&WEB.statuses([ONLINE; 2], ONLINE))?;
    b11.stop(a11)?;
    octavia.wait(&WEB.statuses([ERROR, ONLINE], DEGRADED))?;
    b12.filter(80)?;
    octavia.wait(&WEB.statuses([ERROR; 2], ERROR))?;
    b11.listen(a11)?;
    octavia.wait(&WEB.statuses([ONLINE, ERROR], DEGRADED))?;
    b12.unfilter(80)?;
    octavia.wait(&WEB.statuses([ONLINE; 2], ONLINE))?;
    api(&daemon, "POST", &format!("/v1/drain?backend={a11}"), None)?;
    octavia.wait(&WEB.statuses(["DRAINING", ONLINE], ONLINE))?;
    api(&daemon, "POST", &format!("/v1/undrain?backend={a11}"), None)?;
    web["backends"][1]["enabled"] = false.into();
    put(&daemon, "pools", &web)?;
    octavia.wait(&WEB.statuses([ONLINE, "OFFLINE"], ONLINE))?;
    web["backends"][1]["enabled"] = true.into();
    put(&daemon, "pools", &web)?;
    octavia.wait(&WEB.statuses([ONLINE; 2], ONLINE))?;

    // A floating IP is a second frontend on the same two monitors.
    let before = daemon.backend(a11)?;
    web["frontends"] = json!([vip, floating]);
    put(&daemon, "pools", &web)?;
    wait_serves(&client, &[vip, floating], &["b11", "b12"])?;
    b12.stop(a12)?;
    octavia.wait(&WEB.statuses([ONLINE, ERROR], DEGRADED))?;
    wait_serves(&client, &[vip, floating], &["b11"])?;
    assert_eq!(daemon.metric("evpulse_monitors")?, 2.0);
    let after = daemon.backend(a11)?;
    assert!(after.checks > before.checks && after.transitions == before.transitions);

    // Another load balancer's network is not on this host yet.
    lab.add_tenants(&[LATE_VNI], &[2, 3, 4])?;
    LATE.create(&octavia)?;
    put(&daemon, "tenants", &tenant("green", LATE_VNI))?;
    let mut late = LATE.pool("late", "green");
    late["check"] = json!({ "interval": "200ms", "max_age": "3s" });
    put(&daemon, "pools", &late)?;
    octavia.wait(&LATE.statuses([ERROR; 2], ERROR))?;
    assert_eq!(daemon.status()?.tenant("green")?.source, "waiting");
    lab.add_tenants(&[LATE_VNI], &[1])?;
    host.router().relearn()?;
    for (host, id) in [(2, 11), (4, 12)] {
        let backend = lab.backend(host, id).tenant(LATE_VNI);
        backend.name(&format!("green{id}")).start()?;
    }
    octavia.wait(&LATE.statuses([ONLINE; 2], ONLINE))?;

    // Everything is deleted: one load balancer in Octavia first, and one here first.
    let ip = lab.routing().advertises_ips().then_some(SOURCE_IPS[0]);
    let advertised = || lab.host(2).has_route(SOURCE_MAC, ip);
    assert!(advertised()?);
    octavia.sql(
        "DELETE FROM member WHERE pool_id = 'pool'; DELETE FROM listener WHERE id = 'listener';
         DELETE FROM pool WHERE id = 'pool'; DELETE FROM load_balancer WHERE id = 'lb';",
    )?;
    api(&daemon, "DELETE", "/v1/pools/web", None)?;
    api(&daemon, "DELETE", "/v1/pools/late", None)?;
    octavia.wait(&LATE.statuses([NO_MONITOR; 2], ONLINE))?;
    assert_eq!(octavia.statuses()?.len(), 5);
    wait_until("the sources to be withdrawn", WAIT_TIMEOUT, || {
        let tenants = daemon.status()?.tenants;
        Ok(!advertised()? && tenants.iter().all(|tenant| tenant.source == "idle"))
    })?;
    for name in ["blue", "green"] {
        api(&daemon, "DELETE", &format!("/v1/tenants/{name}"), None)?;
    }
    wait_for("the host to hold nothing of them", WAIT_TIMEOUT, || {
        let left =
            (host.netns()).run("ip -oneline link; bridge fdb; ip neighbour; nft list ruleset")?;
        let traces = [" evp1", &SOURCE_MAC.to_string(), "203.0.113."];
        let trace = traces.iter().find(|trace| left.contains(**trace));
        ensure!(trace.is_none(), "{trace:?} is in {left}");
        let status = daemon.status_json()?;
        ensure!(
            status["outputs"]
                .as_array()
                .into_iter()
                .flatten()
                .all(|it| it["error"].is_null())
        );
        ensure!(!status["warnings"].to_string().contains("listener"));
        Ok(())
    })?;
    assert_eq!(daemon.metric("evpulse_monitors")?, 0.0);
    let probes = daemon.metric("evpulse_probes_total")?;
    holds_for("no probe is sent", Duration::from_secs(2), || {
        Ok(daemon.metric("evpulse_probes_total")? == probes)
    })
}
