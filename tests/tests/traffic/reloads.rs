//! Reloads by SIGHUP, under continuous requests.

use anyhow::Result;
use evpulse_lab::{Family, WAIT_TIMEOUT, wait_until};

use crate::support::*;

#[test]
fn twenty_reloads_fail_no_request_and_select_no_dead_backend() -> Result<()> {
    let (rig, [first, second, dead]) = Rig::new([(2, 11), (3, 12), (4, 13)])?;
    let live = [&first, &second];
    stop(&dead, SERVICE)?;
    // Each round retimes `web` and gives it a new dead backend. Every other one gives `plain` its
    // first check, whose monitors no other pool shares.
    let config = |round: u16| {
        let mut backends = addresses(&[&first, &second, &dead], SERVICE);
        backends.extend(addresses(&[&dead], 2000 + round));
        let check = format!(r#"interval = "{}ms", max_age = "1m""#, 200 + round);
        let plain = match round % 2 {
            0 => r#"type = "none""#.to_owned(),
            _ => expiring(WAIT_TIMEOUT),
        };
        let web = checked("web", &backends, &check) + &frontends(1);
        balancer(&(web + &pool("plain", 2, &live, &plain)))
    };
    let daemon = rig.host().start_daemon(&config(0))?;
    let vips = [rig.vip(1), rig.vip(2)];
    vips.iter().try_for_each(|vip| vip.wait_serves(&live))?;
    let mut before = wait_health(&daemon, &[&dead], "down/refused")?;

    let requests = under_requests(&vips, &live, |traffic| {
        for round in 1..=20 {
            let after = reload(&daemon, &config(round))?;
            for address in addresses(&[&first, &second, &dead], SERVICE) {
                let (old, new) = (before.backend(address)?, after.backend(address)?);
                let kept = new.state == old.state && new.transitions == 1;
                assert!(kept && new.checks >= old.checks, "{old:?} became {new:?}");
            }
            let newcomer = dead.address(Family::V6, 2000 + round);
            assert!(!after.backend(newcomer)?.selected);
            traffic.flow()?;
            before = daemon.wait_status("the newcomer's first check", |status| {
                Ok(status.backend(newcomer)?.checks > 0)
            })?;
        }
        Ok(())
    })?;
    println!("{requests} requests over 20 reloads, none failed");

    listen(&dead, SERVICE)?;
    vips[0].wait_serves(&[&first, &second, &dead])?;
    replies_came_by_xdp(&daemon)
}

#[test]
fn a_bad_config_is_refused_whole() -> Result<()> {
    let (rig, [old, new]) = Rig::new([(2, 11), (3, 12)])?;
    let daemon = rig.start(&pool("web", 1, &[&old], QUICK))?;
    rig.vip(1).wait_serves(&[&old])?;
    let generation = daemon.status()?.generation;

    // Each has a sound change before its fault, which must not be applied either.
    let sound = balancer(&pool("web", 1, &[&new], QUICK));
    let faults = [
        ("when_empty = \"sometimes\"".to_owned(), "sometimes"),
        (pool("clash", 1, &[&old], QUICK), "203.0.113.1"),
        ("[[pool".to_owned(), "expected"),
    ];
    under_requests(&[rig.vip(1)], &[&old], |traffic| {
        for (fault, named) in &faults {
            let refusals = || daemon.log().matches("reload refused").count();
            let before = refusals();
            daemon.reload(&format!("{sound}{fault}"))?;
            wait_until("a refusal", WAIT_TIMEOUT, || {
                Ok(refusals() > before && warns(&daemon, named)?)
            })?;
            let status = wait_checks(&daemon, &addresses(&[&old], SERVICE), 1)?;
            assert_eq!(status.generation, generation);
            traffic.flow()?;
        }
        Ok(())
    })?;
    assert!(warns(&daemon, "reload was refused")?);

    reload(&daemon, &sound)?;
    rig.vip(1).wait_serves(&[&new])?;
    assert!(!warns(&daemon, "reload was refused")?);
    replies_came_by_xdp(&daemon)
}
