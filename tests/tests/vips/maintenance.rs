//! Planned work on each host of a fleet in turn loses no new connection.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use evpulse_lab::vips::{Mode, Tally, VipLab};
use evpulse_lab::{WAIT_TIMEOUT, wait_until};

use crate::rig::{lasting_pool, wait_all_ready, wait_served_among, wait_vip};

fn start(mode: Mode, args: &[&str]) -> Result<(VipLab, [SocketAddr; 2])> {
    let mut lab = VipLab::builder(mode).etcd(true).build()?;
    // A restart must fit into the lease, also on a busy machine.
    let config = lab.config(&lasting_pool(&lab));
    let config = config.replace("[fleet]\n", "[fleet]\nlease = '10s'\n");
    for host in lab.balancers.clone() {
        lab.install(host, &config)?.start(args)?;
    }
    let web = lab.frontends(1, 80);
    wait_all_ready(&lab, &web)?;
    Ok((lab, web))
}

/// Does `work` to each host in turn, under steady attempts.
fn on_each_host(
    lab: &mut VipLab,
    what: &str,
    work: impl Fn(&mut VipLab, u8) -> Result<()>,
) -> Result<Tally> {
    let web = lab.frontends(1, 80);
    let tally = lab.under_attempts(&web, |lab| {
        (lab.balancers.clone().into_iter()).try_for_each(|host| work(lab, host))
    });
    let tally = tally.and_then(|it| it.ensure_none_lost().map(|()| it));
    let tally = tally.with_context(|| format!("in {what} of each host"))?;
    println!("{what} of each host: {tally}");
    Ok(tally)
}

fn wait_left(lab: &VipLab, host: u8) -> Result<()> {
    let (web, others) = (lab.frontends(1, 80), lab.balancers_but(host));
    wait_until("the host to give up its addresses", WAIT_TIMEOUT, || {
        Ok(lab.holders(web[0].ip())? == others && lab.holders(web[1].ip())? == others)
    })?;
    wait_served_among(lab, &web, &others).map(drop)
}

fn hand_over(mode: Mode) -> Result<()> {
    let (mut lab, web) = start(mode, &[])?;
    on_each_host(&mut lab, "a drain", |lab, host| {
        lab.daemon(host).cli(&["drain", "--host"])?;
        wait_left(lab, host)?;
        lab.daemon(host).cli(&["undrain", "--host"])?;
        wait_all_ready(lab, &web).map(drop)
    })?;
    on_each_host(&mut lab, "a stop", |lab, host| {
        lab.daemon_mut(host).stop()?;
        wait_left(lab, host)?;
        lab.daemon_mut(host).start(&[])?;
        wait_all_ready(lab, &web).map(drop)
    })
    .map(drop)
}

#[test]
fn a_drain_and_a_stop_lose_no_new_connection_when_bridged() -> Result<()> {
    hand_over(Mode::Bridged)
}

#[test]
fn a_drain_and_a_stop_lose_no_new_connection_when_routed() -> Result<()> {
    hand_over(Mode::Routed)
}

/// An upgrade is such a restart. tests/release has one from a build that is really older.
fn restart(mode: Mode) -> Result<()> {
    let (mut lab, web) = start(mode, &["--retain"])?;
    let before = wait_all_ready(&lab, &web)?;
    let open = |to| lab.clients[0].open(to);
    let established = web.repeat(8).into_iter().map(open);
    let established = established.collect::<Result<Vec<_>>>()?;
    let tally = on_each_host(&mut lab, "a restart", |lab, host| {
        lab.daemon_mut(host).stop()?;
        lab.daemon_mut(host).start(&["--retain"])?;
        for to in web {
            wait_vip(lab.daemon(host), to.ip(), &["announced", "standby"])?;
        }
        lab.daemon(host).wait_all_up()?;
        assert_eq!(wait_all_ready(lab, &web)?, before);
        Ok(())
    })?;
    tally.ensure_all_served()?;
    for (to, hosts) in web.into_iter().zip(before) {
        assert_eq!(tally.sources(to).len(), hosts.len(), "{to} has moved");
    }
    (established.into_iter()).try_for_each(|mut it| it.request().map(drop))
}

#[test]
fn a_restart_with_retain_moves_no_vip_and_loses_no_connection_when_bridged() -> Result<()> {
    restart(Mode::Bridged)
}

#[test]
fn a_restart_with_retain_moves_no_vip_and_loses_no_connection_when_routed() -> Result<()> {
    restart(Mode::Routed)
}
