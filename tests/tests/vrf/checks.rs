//! The steps in which backends are checked.

use anyhow::{Result, ensure};
use evpulse_lab::routed::{L3VNI, Prefix};
use evpulse_lab::{Daemon, Family, WAIT_TIMEOUT, wait_for};
use evpulse_tests::{DaemonExt, SEND_MODES};
use serde_json::{Value, json};

use crate::rig::{Rig, pool, reload, status, wait_each, wait_host_routes};

/// Returns hv1's daemon, in direct mode.
pub fn routed_backends_are_checked_in_both_modes(rig: &Rig) -> Result<Daemon> {
    let tenant = rig.near.tenant_config("blue", 1);
    let config = |send: &str| format!("{tenant}{send}\n{}", pool("blue", &rig.addresses()));
    let daemon = rig.lab.host(1).start_daemon(&config(SEND_MODES[0]))?;
    verdicts_follow_the_listeners(rig, &daemon)?;
    reload(&daemon, &config(SEND_MODES[1]))?;
    verdicts_follow_the_listeners(rig, &daemon)?;

    let tenant = &status(&daemon)?["tenants"][0];
    assert_eq!(tenant["vrf"], json!(rig.vrf.device()));
    assert_eq!(tenant["table"], rig.vrf.table());
    assert_eq!(tenant["router_mac"], rig.vrf.router_mac(1).to_string());
    for family in Family::BOTH {
        let has_route = |address, route: Value| {
            let what = format!("the route {route}");
            wait_each(&daemon, &[address], &what, |it| it["route"] == route)
        };
        let (type2, type5) = (rig.type2.address(family, 80), rig.type5.address(family, 80));
        has_route(rig.bridged.address(family, 80), Value::Null)?;
        has_route(type2, route(rig, Prefix::host(type2.ip()), &[2]))?;
        has_route(type5, route(rig, rig.type5.prefix(family), &[2, 3]))?;
    }
    Ok(daemon)
}

fn route(rig: &Rig, prefix: Prefix, hosts: &[u8]) -> Value {
    let hop = |&host: &u8| {
        let (vtep, mac) = (rig.lab.host(host).vtep(), rig.vrf.router_mac(host));
        json!({ "vtep": vtep, "router_mac": mac.to_string(), "vni": L3VNI })
    };
    json!({ "prefix": prefix.to_string(), "next_hops": Vec::from_iter(hosts.iter().map(hop)) })
}

/// All backends are on other hosts, so every reply must come by XDP.
fn verdicts_follow_the_listeners(rig: &Rig, daemon: &Daemon) -> Result<()> {
    daemon.wait_backends(&rig.addresses(), "up", "ok")?;
    rig.set_listening(false)?;
    daemon.wait_backends(&rig.addresses(), "down", "refused")?;
    rig.set_listening(true)?;
    daemon.wait_backends(&rig.addresses(), "up", "ok")?;
    let status = status(daemon)?;
    let replies = &status["replies"];
    ensure!(
        replies["xdp"].as_u64() > Some(0) && replies["port"] == 0,
        "the replies are {replies:#}"
    );
    assert_eq!(status["tenants"][0]["receive"], "xdp-native");
    Ok(())
}

pub fn a_black_hole_is_named(rig: &Rig, daemon: &Daemon) -> Result<()> {
    let wait_paths = |reasons: [&str; 2]| {
        let wanted = [2, 3].map(|host| json!(rig.lab.host(host).vtep()));
        let what = format!("the paths to be {reasons:?}");
        wait_each(daemon, &rig.type5_addresses(), &what, |backend| {
            let paths = backend["paths"].as_array().into_iter().flatten();
            let paths = paths.map(|it| (&it["vtep"], it["reason"].as_str()));
            paths.eq(wanted.iter().zip(reasons.map(Some)))
        })
    };
    rig.type5.black_hole(3, true)?;
    wait_paths(["ok", "timeout"])?;
    rig.type5.black_hole(3, false)?;
    wait_paths(["ok", "ok"])
}

/// It leaves the Type-5 prefix behind hv2 alone.
pub fn routes_are_followed(rig: &Rig, daemon: &Daemon) -> Result<()> {
    let backends = rig.type5_addresses();
    let wait_behind = |host| {
        let vteps = json!([rig.lab.host(host).vtep()]);
        wait_each(daemon, &backends, &format!("up behind {vteps}"), |it| {
            it["state"] == "up" && it["vteps"] == vteps
        })
    };
    daemon.wait_backends(&backends, "up", "ok")?;
    let transitions = || -> Result<Vec<_>> {
        let count = |&address| Ok(daemon.backend(address)?.transitions);
        backends.iter().map(count).collect()
    };
    let before = transitions()?;
    rig.type5.withdraw(2)?;
    wait_behind(3)?;
    ensure!(
        transitions()? == before,
        "losing one next hop of two changed a result"
    );
    rig.type5.withdraw(3)?;
    daemon.wait_backends(&backends, "down", "no-route")?;
    rig.type5.announce(2)?;
    wait_behind(2)
}

/// On hv3, which has only the L3VNI. Returns its daemon.
pub fn a_source_waits_for_its_holder(rig: &Rig) -> Result<Daemon> {
    let ips = rig.vrf.source(3).ips;
    let hold = |on| {
        let advertise = |ip| rig.vrf.advertise(2, Prefix::host(ip), on);
        ips.into_iter().try_for_each(advertise)
    };
    hold(true)?;
    wait_host_routes(&rig.vrf, ips, &[2])?;
    let tenant = rig.vrf.tenant_config("blue", 3);
    let config = |send: &str| format!("{tenant}{send}\n{}", pool("blue", &rig.addresses()));
    let daemon = rig.lab.host(3).start_daemon(&config(SEND_MODES[0]))?;
    let holder = rig.lab.host(2).vtep().to_string();
    wait_for("the source to give way", WAIT_TIMEOUT, || {
        let tenant = &status(&daemon)?["tenants"][0];
        let problem = tenant["problem"].as_str().unwrap_or_default();
        ensure!(
            tenant["source"] == "conflict" && problem.contains(&holder),
            "the tenant is {tenant:#}"
        );
        Ok(())
    })?;
    wait_host_routes(&rig.vrf, ips, &[2])?;
    assert_eq!(status(&daemon)?["probes"], 0);

    hold(false)?;
    wait_host_routes(&rig.vrf, ips, &[3])?;
    verdicts_follow_the_listeners(rig, &daemon)?;
    reload(&daemon, &config(SEND_MODES[1]))?;
    verdicts_follow_the_listeners(rig, &daemon)?;
    Ok(daemon)
}
