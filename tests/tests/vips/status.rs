//! What the commands and the metrics say of announced addresses.

use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use evpulse_lab::vips::{Mode, VipLab};
use evpulse_lab::{Daemon, Family, WAIT_TIMEOUT, wait_for};
use serde_json::json;

use crate::rig::{wait_vip, web_pool};

/// Waits until a command says each of `phrases`. Runs of white space count as one.
fn wait_said(daemon: &Daemon, args: &[&str], phrases: &[&str]) -> Result<()> {
    wait_for(&format!("{args:?} to say it"), WAIT_TIMEOUT, || {
        let said = String::from_utf8(daemon.command(args).output()?.stdout)?;
        let words = Vec::from_iter(said.split_whitespace()).join(" ");
        for phrase in phrases {
            ensure!(words.contains(phrase), "no {phrase:?} in\n{said}");
        }
        Ok(())
    })
}

fn wait_samples(daemon: &Daemon, detail: &str, samples: &[&str]) -> Result<()> {
    wait_for("the metrics to have them", WAIT_TIMEOUT, || {
        let metrics = daemon.get(&format!("/metrics?detail={detail}"), WAIT_TIMEOUT)?;
        for sample in samples {
            let has = |line: &str| line.strip_prefix("evpulse_") == Some(sample);
            ensure!(metrics.lines().any(has), "no {sample} in\n{metrics}");
        }
        Ok(())
    })
}

#[test]
fn a_fleet_shows_who_holds_a_bridged_vip_who_stands_by_and_who_is_drained() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Bridged).etcd(true).build()?;
    lab.start(&lab.config(&web_pool(&lab)))?;
    let web = lab.frontend(Family::V4, 1, 80);
    let first = lab.wait_holder(web)?;
    let second = lab.balancers_but(first)[0];
    let (holder, standby, vip) = (lab.daemon(first), lab.daemon(second), web.ip());
    let explain = ["explain", &web.to_string()];

    let row = format!("{web} web blue served announced hv{first} hv{second}");
    wait_said(holder, &["status"], &[&row])?;
    let entry = wait_vip(holder, vip, &["announced"])?;
    let frontend = json!({"address": web, "protocol": "tcp", "pool": "web", "serving": 2});
    assert_eq!(entry["frontends"], json!([frontend]));
    let mac = entry["mac"].as_str().context("it has no MAC")?;
    let by = format!("it is announced with the MAC {mac} by hv{first}");
    let successor = format!("hv{second} could take over");
    wait_said(holder, &explain, &[&by, &successor, "No link is broken."])?;
    let stands_by = format!("{by}; this host stands by");
    let said = [&stands_by, "its route has come from", "No link is broken."];
    wait_said(standby, &explain, &said)?;

    holder.cli(&["drain", "--host"])?;
    let row = format!("{web} web blue served drained hv{second} -");
    wait_said(
        holder,
        &["status"],
        &["drained: this host is drained", &row],
    )?;
    let drained = format!("drained: hv{first} hands its VIPs over");
    wait_said(standby, &["fleet"], &[&drained, &vip.to_string()])?;
    let samples = [
        "host_drained 1",
        "fleet_drained_hosts 1",
        "vips_unannounced 0",
    ];
    wait_samples(holder, "host", &samples)?;

    let backend = lab.backend_addresses(80)[0].to_string();
    standby.cli(&["drain", &backend])?;
    let remedy = format!("run `evpulse undrain {backend}` on hv{second}");
    wait_said(
        holder,
        &["explain", &backend],
        &["selected, with weight 1", &remedy],
    )?;
    standby.cli(&["drain", &backend, "--fleet"])?;
    wait_said(holder, &["explain", &backend], &["drained by the fleet"])
}

#[test]
fn a_routed_vip_shows_its_connections_what_frr_needs_and_that_nobody_announces_it() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed)
        .etcd(true)
        .backends(1)
        .build()?;
    lab.start(&lab.config(&web_pool(&lab)))?;
    let web = lab.frontend(Family::V4, 1, 80);
    let peer = lab.daemon(2);
    peer.cli(&["drain", "--host"])?;
    lab.wait_served_by(web, &[1])?;
    let (daemon, vip, backend) = (lab.daemon(1), web.ip(), lab.backend_addresses(80)[0]);
    let explain = ["explain", &vip.to_string()];
    let route = format!("it is announced as the host route {vip}/32 by hv1");
    let said = [&route, "`redistribute connected`", "No link is broken."];
    wait_said(daemon, &explain, &said)?;
    let said = [
        "an announced IPv4 frontend is redistributed",
        "redistribute connected",
    ];
    wait_said(daemon, &["doctor"], &said)?;

    let connect = || Ok(TcpStream::connect_timeout(&web, WAIT_TIMEOUT)?);
    let _open = [(); 3].map(|()| lab.clients[0].netns().enter(connect));
    wait_for("the last column to have them", WAIT_TIMEOUT, || {
        let said = daemon.cli(&["status"])?;
        let row = said.lines().find(|it| it.contains(&backend.to_string()));
        let has_count = row.is_some_and(|it| it.ends_with(" 3"));
        ensure!(said.contains(" CONNS\n") && has_count, "{said}");
        Ok(())
    })?;
    let labels = r#"tenant="blue",pool="web""#;
    let of_pool = format!("pool_connections{{{labels}}} 3");
    let of_backend = format!("backend_connections{{{labels},backend=\"{backend}\"}} 3");
    let here = format!("vip_announced_here{{tenant=\"blue\",address=\"{vip}\"}} 1");
    wait_samples(daemon, "backend", &[&of_pool, &of_backend, &here])?;

    // Only a host that does not announce it can see that the route is missing.
    wait_said(peer, &explain, &["its route has come from"])?;
    lab.host(1)
        .router()
        .configure("router bgp\naddress-family ipv4 unicast\nno redistribute connected")?;
    wait_said(
        peer,
        &explain,
        &[
            "no route for it has come from hv1",
            "first broken link is frr",
        ],
    )?;
    wait_said(
        peer,
        &["doctor"],
        &["frontend is probably not redistributed"],
    )?;

    daemon.cli(&["drain", &backend.to_string()])?;
    let row = format!("{web} web blue refused no-backend nobody");
    let warning = format!("warning: VIP {vip} in tenant blue is announced by no host");
    wait_said(daemon, &["status"], &[&row, &warning])?;
    let said = [
        "every IPv4 backend is drained",
        "first broken link is selection",
    ];
    wait_said(daemon, &explain, &said)?;
    let samples = ["vips_unannounced 1", "pools_refusing{cause=\"drained\"} 1"];
    wait_samples(daemon, "host", &samples)
}
