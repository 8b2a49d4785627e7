//! Announced addresses in front of HAProxy, which runs the shipped config.

use std::fs;

use anyhow::{Result, ensure};
use evpulse_lab::haproxy::Haproxy;
use evpulse_lab::vips::{Mode, VipLab};
use evpulse_tests::{relocate, repository};

use crate::rig::{lasting_pool, wait_all_ready, wait_served_among, wait_vip, with_vips};

fn start_haproxy(lab: &VipLab, host: u8) -> Result<Haproxy> {
    let netns = lab.host(host).netns();
    let mut haproxy = Haproxy::new(netns)?;
    let shipped = fs::read_to_string(repository("packaging/haproxy/announced.cfg"))?;
    let places = [
        ("/run/haproxy", &*haproxy.dir()),
        ("/usr/share/doc/evpulse", &repository("")),
    ];
    let mut config = with_vips(lab, &relocate(&shipped, &places)?);
    if lab.mode == Mode::Routed {
        for (own, name) in lab.balances_from(host).into_iter().zip(["-v4", "-v6"]) {
            netns.ip(&format!("address add {own} dev lo"))?;
            let with_source = |line: &str| match line.contains(name) {
                true => format!("{line} source {own}:0\n"),
                false => format!("{line}\n"),
            };
            config = config.lines().map(with_source).collect();
        }
    }
    fs::write(haproxy.config_path(), config)?;
    haproxy.start()?;
    Ok(haproxy)
}

fn vips_follow_haproxy(mode: Mode) -> Result<()> {
    let mut lab = VipLab::builder(mode).etcd(true).backends(3).build()?;
    let mut haproxies = [start_haproxy(&lab, 1)?, start_haproxy(&lab, 2)?];
    for (host, haproxy) in (1..).zip(&haproxies) {
        // The hosts share a file system, so each HAProxy has a socket of its own.
        let output = format!("[output.haproxy]\nsocket = {:?}\n", haproxy.socket());
        let config = output + &lab.base_config() + &lasting_pool(&lab);
        lab.install(host, &config)?.start(&[])?;
    }
    let web = lab.frontends(1, 80);
    let first = wait_all_ready(&lab, &web)?[0][0];
    let second = lab.balancers_but(first)[0];
    let backends = |lab: &VipLab| -> Result<Vec<_>> {
        let backend = |to| Ok(lab.ask(&lab.clients[0], to)?.backend);
        web.repeat(5).into_iter().map(backend).collect()
    };
    let choices = backends(&lab)?;

    let tally = lab.under_attempts(&web, |lab| {
        lab.daemon(first).cli(&["drain", "--host"])?;
        wait_served_among(lab, &web, &[second])?;
        ensure!(backends(lab)? == choices, "the client has other servers");
        lab.daemon(first).cli(&["undrain", "--host"])?;
        wait_all_ready(lab, &web).map(drop)
    })?;
    println!("a drain: {tally}");
    tally.ensure_none_lost()?;

    let haproxy = &mut haproxies[usize::from(second - 1)];
    haproxy.kill()?;
    wait_vip(lab.daemon(second), web[0].ip(), &["no-output"])?;
    wait_served_among(&lab, &web, &[first])?;
    assert_eq!(backends(&lab)?, choices);
    haproxy.start()?;
    wait_all_ready(&lab, &web).map(drop)
}

#[test]
fn a_bridged_vip_is_handed_over_and_leaves_a_dead_haproxy() -> Result<()> {
    vips_follow_haproxy(Mode::Bridged)
}

#[test]
fn a_routed_vip_is_handed_over_and_leaves_a_dead_haproxy() -> Result<()> {
    vips_follow_haproxy(Mode::Routed)
}
