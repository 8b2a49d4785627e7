//! A routed tenant's addresses: what FRR is told, how they end by themselves, and their repair.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::haproxy::Haproxy;
use evpulse_lab::routed::Prefix;
use evpulse_lab::vips::{Fault, Mode, VipLab};
use evpulse_lab::{Family, VNI, WAIT_TIMEOUT, holds_for, pool_config, wait_for, wait_until};
use evpulse_tests::QUICK;
use serde_json::Value;

use crate::rig::{wait_vip, web_pool};

/// The BGP updates that a host has sent, once a second has passed with none.
fn updates_sent(lab: &VipLab, host: u8) -> Result<u64> {
    let count = || {
        let shown = lab.host(host).router().command("show bgp neighbors json")?;
        let neighbours: serde_json::Map<_, _> = serde_json::from_str(&shown)?;
        let sent = |it: &Value| it["messageStats"]["updatesSent"].as_u64();
        let sum: Option<u64> = neighbours.values().map(sent).sum();
        sum.filter(|&it| it > 0)
            .with_context(|| format!("no updates in {shown}"))
    };
    wait_for("BGP to be quiet", WAIT_TIMEOUT, || {
        let before = count()?;
        holds_for("BGP is quiet", Duration::from_secs(1), || {
            Ok(count()? == before)
        })?;
        Ok(before)
    })
}

fn wait_served_by(lab: &VipLab, frontends: &[SocketAddr], hosts: &[u8]) -> Result<()> {
    (frontends.iter()).try_for_each(|&to| lab.wait_served_by(to, hosts))
}

fn wait_holders(lab: &VipLab, frontends: &[SocketAddr], hosts: &[u8]) -> Result<()> {
    frontends.iter().try_for_each(|to| {
        let what = format!("{hosts:?} to have {}", to.ip());
        wait_until(&what, WAIT_TIMEOUT, || Ok(lab.holders(to.ip())? == hosts))
    })
}

#[test]
fn an_address_outlasts_a_frozen_or_killed_daemon_only_if_when_stale_serves() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).build()?;
    let mut pools = String::new();
    for (id, policy) in (1..).zip(["reject", "last", "all"]) {
        pools += &lab.pool(policy, id, 80, &lab.backend_addresses(80));
        pools += &format!("check = {QUICK}\nwhen_stale = \"{policy}\"\n");
    }
    lab.start(&lab.config(&pools))?;
    let leased = lab.frontends(1, 80);
    let lasting = [lab.frontends(2, 80), lab.frontends(3, 80)].concat();
    for fault in [Fault::Freeze, Fault::Kill] {
        wait_served_by(&lab, &[&leased, &lasting[..]].concat(), &[1, 2])?;
        lab.inflict(1, fault)?;
        wait_holders(&lab, &leased, &[2])?;
        wait_served_by(&lab, &leased, &[2])?;
        wait_served_by(&lab, &lasting, &[1, 2])?;
        if fault == Fault::Freeze {
            lab.heal(1, fault)?;
        }
    }
    lab.daemon(1).cli(&["cleanup"])?;
    wait_served_by(&lab, &lasting, &[2])?;
    let left = lab.host(1).netns().run("ip link; nft list tables")?;
    assert!(!left.contains("evp"), "{left}");
    Ok(())
}

#[test]
fn renewals_a_restart_and_a_repair_of_the_table_tell_bgp_nothing() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).balancers(1).build()?;
    lab.install(1, &lab.config(&web_pool(&lab)))?
        .start(&["--retain"])?;
    let web = lab.frontends(1, 80);
    wait_served_by(&lab, &web, &[1])?;
    let before = updates_sent(&lab, 1)?;
    let tally = lab.under_attempts(&web, |lab| {
        lab.daemon_mut(1).stop()?;
        lab.daemon_mut(1).start(&[])?;
        // That is longer than a lifetime.
        holds_for("it has the addresses", Duration::from_secs(6), || {
            Ok(lab.holders(web[0].ip())? == [1])
        })
    })?;
    tally.ensure_none_lost()?;
    // A withdrawn address lingers on this device.
    for ip in Family::BOTH.map(|it| lab.vip(it, 2)) {
        (lab.host(1).netns()).ip(&format!("address add {ip} dev evpw{VNI}"))?;
    }
    lab.host(1).netns().nft("flush ruleset")?;
    wait_served_by(&lab, &web, &[1])?;
    assert_eq!(updates_sent(&lab, 1)?, before);

    lab.host(1).netns().ip(&format!("link delete evpv{VNI}"))?;
    wait_holders(&lab, &web, &[1])?;
    wait_served_by(&lab, &web, &[1])?;
    lab.daemon_mut(1).stop()?;
    let left = lab.host(1).netns().run("ip link; nft list tables")?;
    assert!(
        !left.contains("evpv") && !left.contains("evpulse_vips"),
        "{left}"
    );
    Ok(())
}

#[test]
fn a_fleet_serves_an_address_in_a_subnet_and_takes_none_that_somebody_has() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).etcd(true).build()?;
    let subnet = lab.subnet.clone().context("there is no subnet")?;
    let neighbour = lab.add_client_in(&subnet, 4, 110)?;
    let in_subnet = |id| Family::BOTH.map(|it| SocketAddr::new(subnet.ip(it, id), 80));
    let (free, stations, strangers) = (in_subnet(201), in_subnet(11), lab.frontends(1, 80));
    let on_stranger = |verb| {
        let lines = strangers.map(|it| format!("address {verb} {} dev lo", Prefix::host(it.ip())));
        lines.join("\n")
    };
    lab.host(4).netns().ip(&on_stranger("add"))?;
    for to in strangers {
        (subnet.vrf()).wait_route(Prefix::host(to.ip()), &[4])?;
    }
    let frontends = [
        free,
        stations.map(|it| SocketAddr::new(it.ip(), 81)),
        strangers,
    ]
    .concat();
    let frontends = Vec::from_iter(frontends.iter().map(SocketAddr::to_string));
    let backends = Family::BOTH.map(|it| lab.backends[1].address(it, 80));
    let pool = pool_config("web", "blue", &backends);
    lab.start(&lab.config(&format!(
        "{pool}frontends = {frontends:?}\nannounce = true\ncheck = {QUICK}\n"
    )))?;

    wait_served_by(&lab, &free, &[1, 2])?;
    for to in free {
        wait_for("the subnet to be served", WAIT_TIMEOUT, || {
            lab.ask(&neighbour, to)
        })?;
    }
    let stranger = lab.host(4).vtep().to_string();
    for (taken, words) in [(stations, "it belongs to"), (strangers, &*stranger)] {
        for (to, host) in taken.into_iter().zip([1, 2]) {
            let vip = wait_vip(lab.daemon(host), to.ip(), &["conflict"])?;
            ensure!(vip["cause"].to_string().contains(words), "{vip:#}");
        }
    }
    wait_holders(&lab, &stations, &[])?;
    lab.host(4).netns().ip(&on_stranger("delete"))?;
    wait_served_by(&lab, &strangers, &[1, 2])
}

#[test]
fn haproxy_has_an_address_announced_while_it_has_the_pools_backend() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).balancers(1).build()?;
    let mut haproxy = Haproxy::new(lab.host(1).netns())?;
    let (web, backend) = (
        lab.frontends(1, 80),
        lab.backends[0].address(Family::V4, 80),
    );
    let (source, socket, path) = (
        lab.balances_from(1)[0],
        haproxy.socket(),
        haproxy.config_path(),
    );
    lab.host(1)
        .netns()
        .ip(&format!("address add {source} dev lo"))?;
    let write_config = |name: &str| {
        let config = format!(
            "global\n stats socket {} level admin expose-fd listeners
             defaults\n timeout connect 5s\n timeout client 5s\n timeout server 5s
             listen {name}\n bind {} transparent\n bind {} transparent
              server one {backend} source {source}:0\n",
            socket.display(),
            web[0],
            web[1]
        );
        fs::write(&path, config)
    };
    write_config("web")?;
    haproxy.start()?;
    let output = format!("[output.haproxy]\nsocket = {socket:?}\n");
    lab.start(&(output + &lab.base_config() + &web_pool(&lab)))?;
    wait_served_by(&lab, &web, &[1])?;
    let before = updates_sent(&lab, 1)?;
    haproxy.reload()?;
    assert_eq!(updates_sent(&lab, 1)?, before);

    write_config("other")?;
    haproxy.reload()?;
    wait_vip(lab.daemon(1), web[0].ip(), &["no-output"])?;
    let vrf = lab.subnet.as_ref().context("there is no subnet")?.vrf();
    for to in web {
        vrf.wait_route(Prefix::host(to.ip()), &[])?;
    }
    wait_holders(&lab, &web, &[])
}

#[test]
fn etcd_has_a_hosts_routed_addresses_until_it_stops_without_them() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).etcd(true).build()?;
    let frontends = lab.frontends(1, 80);
    let pool = lab.pool("web", 1, 80, &lab.backend_addresses(80));
    lab.start(&lab.config(&pool))?;
    wait_served_by(&lab, &frontends, &[1, 2])?;
    lab.daemon_mut(1).stop()?;
    lab.inflict(2, Fault::Kill)?;
    let etcd = lab.etcd.as_ref().context("no etcd")?;
    let routes = wait_for("the dead host's lease to end", WAIT_TIMEOUT, || {
        ensure!(etcd.ctl(&["get", "/evpulse/hosts/hv2"])?.trim().is_empty());
        etcd.ctl(&["get", "--prefix", "/evpulse/routes/"])
    })?;
    ensure!(
        routes.contains("routes/hv2") && !routes.contains("routes/hv1"),
        "{routes}"
    );
    for to in frontends {
        ensure!(routes.contains(&format!("\"{}\"", to.ip())), "{routes}");
    }
    Ok(())
}
