//! What becomes of a fleet's VIPs when a host, etcd or the fabric fails.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::MEMBERS;
use evpulse_lab::vips::{Fault, Mode, VipLab};
use evpulse_lab::{WAIT_TIMEOUT, holds_for, wait_until};

use crate::rig::{lasting_pool, wait_all_ready, wait_served_among, web_pool};

/// Longer than the default lease, and than a holder's margin after it.
const BEYOND_THE_LEASE: Duration = Duration::from_secs(8);
/// Longer than an election waits for further candidates.
const BEYOND_AN_ELECTION: Duration = Duration::from_secs(3);

fn start(mode: Mode, pool: impl Fn(&VipLab) -> String) -> Result<VipLab> {
    let builder = VipLab::builder(mode).etcd(true).bfd(mode == Mode::Routed);
    let mut lab = builder.build()?;
    lab.start(&lab.config(&pool(&lab)))?;
    Ok(lab)
}

/// Fails unless exactly `hosts` have both addresses of the VIP for all of `period`.
fn ensure_held(lab: &VipLab, hosts: &[Vec<u8>], period: Duration) -> Result<()> {
    holds_for(&format!("{hosts:?} hold the VIPs"), period, || {
        let holders = lab.frontends(1, 80).map(|to| lab.holders(to.ip()));
        let holders = holders.into_iter().collect::<Result<Vec<_>>>()?;
        ensure!(holders == hosts, "{holders:?} do");
        Ok(true)
    })
}

fn each_fault_is_survived(mode: Mode) -> Result<()> {
    let mut lab = start(mode, web_pool)?;
    let web = lab.frontends(1, 80);
    let mut serving = wait_all_ready(&lab, &web)?;
    for fault in Fault::ALL {
        let (host, context) = (serving[0][0], || format!("with a host {}", fault.name()));
        let others = lab.balancers_but(host);
        let tally = lab.under_attempts(&web, |lab| {
            lab.inflict(host, fault)?;
            wait_served_among(lab, &web, &others).map(drop)
        });
        let tally = tally.with_context(context)?;
        println!("{}: {tally}", context());
        // Other tests rely on the tally to show a loss.
        ensure!(fault != Fault::CutOff || tally.lost().count() > 0);
        wait_until("the host to lose its addresses", WAIT_TIMEOUT, || {
            Ok(lab.holders(web[0].ip())? == others && lab.holders(web[1].ip())? == others)
        })
        .with_context(context)?;

        lab.heal(host, fault)?;
        serving = wait_all_ready(&lab, &web).with_context(context)?;
        if mode == Mode::Bridged {
            let stayed = [others.clone(), others];
            ensure_held(&lab, &stayed, BEYOND_AN_ELECTION).with_context(context)?;
        }
    }
    Ok(())
}

#[test]
fn a_bridged_vip_leaves_a_killed_frozen_or_cut_off_host_and_does_not_go_back() -> Result<()> {
    each_fault_is_survived(Mode::Bridged)
}

#[test]
fn a_routed_vip_leaves_a_killed_frozen_or_cut_off_host_and_returns_with_it() -> Result<()> {
    each_fault_is_survived(Mode::Routed)
}

#[test]
fn a_holder_keeps_its_vip_while_etcd_is_down_and_when_it_returns() -> Result<()> {
    let mut lab = start(Mode::Bridged, lasting_pool)?;
    let web = lab.frontends(1, 80);
    let holders = wait_all_ready(&lab, &web)?;
    let tally = lab.under_attempts(&web, |lab| {
        let mut etcd = lab.etcd.take().context("no etcd")?;
        (0..MEMBERS).try_for_each(|member| etcd.kill(member))?;
        ensure_held(lab, &holders, BEYOND_THE_LEASE)?;
        etcd.start_all()?;
        lab.etcd = Some(etcd);
        assert_eq!(wait_all_ready(lab, &web)?, holders);
        ensure_held(lab, &holders, BEYOND_THE_LEASE)
    })?;
    tally.ensure_all_served()
}

#[test]
fn after_a_partition_with_a_holder_on_each_side_the_elected_one_remains() -> Result<()> {
    // With this, a host that reaches no backend still has some to serve.
    let mut lab = start(Mode::Bridged, |lab| {
        lasting_pool(lab) + "when_empty = 'all'"
    })?;
    let web = lab.frontends(1, 80);
    let host = wait_all_ready(&lab, &web)?[0][0];
    let others = lab.balancers_but(host);
    lab.inflict(host, Fault::CutOff)?;
    let elected = wait_served_among(&lab, &web, &others)?;
    assert_eq!(lab.holders(web[0].ip())?, lab.balancers);

    lab.heal(host, Fault::CutOff)?;
    assert_eq!(wait_all_ready(&lab, &web)?, elected);
    // BGP may take longer than etcd to notice that the host is back.
    wait_until(
        "the old holder to have the new one's route",
        WAIT_TIMEOUT,
        || {
            let vteps = &lab.daemon(host).vip(web[0].ip())?["other_vteps"];
            Ok(vteps[0] == lab.host(others[0]).vtep().to_string())
        },
    )?;
    let tally = lab.under_attempts(&web, |lab| ensure_held(lab, &elected, BEYOND_AN_ELECTION))?;
    tally.ensure_none_lost()
}
