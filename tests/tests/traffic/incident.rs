//! Hosts that die. In a known OVN incident a hypervisor stalled, died, and came back without its
//! VM, whose last result kept it in service throughout.

use anyhow::Result;
use evpulse_lab::{Family, Lab, VNI, WAIT_TIMEOUT, wait_until};

use crate::support::*;

fn the_incident(bfd: bool) -> Result<()> {
    let lab = Lab::builder().bfd(bfd).build()?;
    let (rig, [steady, victim, witness]) = Rig::on(lab, [(2, 11), (3, 12), (3, 13)])?;
    let (vip, doomed) = (rig.vip(1), rig.lab.host(3));
    let web = |max_age| {
        let check = expiring(max_age);
        pool("web", 1, &[&steady, &victim], &check) + &pool("witness", 2, &[&witness], &check)
    };
    let daemon = rig.start(&web(MAX_AGE))?;
    vip.wait_serves(&[&steady, &victim])?;

    // The checker stalls, and the host dies unseen. Nobody is served on the old results.
    let frozen = freeze(&daemon)?;
    doomed.kill()?;
    sleep_past(frozen, MAX_AGE);
    vip.serves(&[])?;

    // The checker wakes. Only BFD takes the dead host's routes away.
    daemon.resume()?;
    let verdict = if bfd { "down/no-route" } else { "down/timeout" };
    wait_health(&daemon, &[&victim, &witness], verdict)?;
    let routed = || anyhow::Ok(!rig.host().vteps_of(VNI, victim.mac())?.is_empty());
    assert_eq!(routed()?, !bfd);
    // From here on no request may fail, so results must outlast a loaded machine's pauses.
    reload(&daemon, &balancer(&web(WAIT_TIMEOUT)))?;
    vip.wait_serves(&[&steady])?;

    // The host comes back without the backend, as its other backend shows.
    let address = victim.address(Family::V4, SERVICE);
    let before = daemon.backend(address)?.transitions;
    under_requests(&[vip], &[&steady], |_| {
        victim.remove()?;
        doomed.revive()?;
        rig.vip(2).wait_serves(&[&witness])?;
        wait_until("the route to go", WAIT_TIMEOUT, || Ok(!routed()?))?;
        wait_health(&daemon, &[&victim], "down/no-route").map(drop)
    })?;
    let after = daemon.backend(address)?;
    assert!(!after.selected && after.transitions == before, "{after:?}");

    // The backend comes back.
    let reborn = rig.lab.backend(3, 12).name("b12-reborn");
    let reborn = reborn.ports(&[SERVICE, HEALTH]).start()?;
    wait_health(&daemon, &[&reborn], "up/ok")?;
    vip.wait_serves(&[&steady, &reborn])?;
    replies_came_by_xdp(&daemon)
}

#[test]
fn a_dead_hosts_backend_stays_out_until_it_answers_again_without_bfd() -> Result<()> {
    the_incident(false)
}

#[test]
fn a_dead_hosts_backend_stays_out_until_it_answers_again_with_bfd() -> Result<()> {
    the_incident(true)
}

#[test]
fn a_timeout_brings_forward_the_other_checks_behind_its_vtep() -> Result<()> {
    let (rig, [sentinel, neighbour, elsewhere]) = Rig::new([(2, 11), (2, 12), (3, 13)])?;
    let others = more_listeners(&elsewhere, 4)?;
    // Monitors with one interval share turns, so each pair has an interval of its own.
    let apart = |(pair, minutes)| {
        let check = format!(r#"interval = "{minutes}m""#);
        checked(&format!("every-{minutes}"), pair, &check)
    };
    let pairs: String = others.chunks(2).zip([43, 47, 53, 59]).map(apart).collect();
    let daemon = rig.start(
        &(pool("often", 1, &[&sentinel], r#"interval = "500ms""#)
            + &pool("rarely", 2, &[&neighbour, &elsewhere], r#"interval = "1h""#)
            + &pairs),
    )?;
    daemon.wait_all_up()?;
    rig.vip(2).wait_serves(&[&neighbour, &elsewhere])?;
    let checks_elsewhere = || -> Result<u64> {
        let status = daemon.status()?;
        let checks = |&address| Ok(status.backend(address)?.checks);
        others.iter().map(checks).sum()
    };
    let before = checks_elsewhere()?;

    rig.lab.host(2).kill()?;
    wait_health(&daemon, &[&sentinel, &neighbour], "down/timeout")?;
    rig.vip(2).wait_serves(&[&elsewhere])?;
    // The regular turn of one pair may have come meanwhile, but not that of all eight.
    let extra = checks_elsewhere()? - before;
    assert!(extra <= 2, "{extra} checks behind another VTEP");
    replies_came_by_xdp(&daemon)
}
