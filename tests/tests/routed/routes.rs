//! Backends follow their routes.

use anyhow::{Result, ensure};
use evpulse_lab::routed::{Prefix, RoutedLab};
use evpulse_lab::{Daemon, Family, pool_config};
use evpulse_tests::{DaemonExt, SEND_MODES, addresses};
use serde_json::{Value, json};

use crate::support::{both_families, start, tenant, wait_each, wait_up_behind};

/// Starts evpulse on hv1 with a check so slow that only a route can change a verdict during a test.
fn start_slow(lab: &RoutedLab, send: &str, backends: &[std::net::SocketAddr]) -> Result<Daemon> {
    let (tenant, pool) = (tenant(lab, 1), pool_config("web", "blue", backends));
    let check = "check = { interval = '1h', timeout = '5s', retry = '1h', fall = 9 }";
    let daemon = (lab.host(1)).start_daemon(&format!("{tenant}{send}\n{pool}{check}\n"))?;
    daemon.wait_all_up()?;
    Ok(daemon)
}

#[test]
fn a_withdrawal_takes_a_backend_out_with_no_failed_check() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[3])?;
    let web = both_families(&behind);
    for send in SEND_MODES {
        let mut daemon = start_slow(&lab, send, &web)?;
        behind.withdraw(3)?;
        daemon.wait_backends(&web, "down", "no-route")?;
        behind.announce(3)?;
        daemon.wait_all_up()?;
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_covering_route_through_the_same_vtep_keeps_no_withdrawn_backend_up() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    for family in Family::BOTH {
        lab.vrf.advertise(3, lab.far.prefix(family), true)?;
        lab.vrf.wait_route(Prefix::host(station.ip(family)), &[3])?;
    }
    let web = addresses(&[&station], 80);
    let daemon = start_slow(&lab, "", &web)?;
    let prefixes = Family::BOTH.map(|family| json!(lab.far.prefix(family).to_string()));
    station.remove()?;
    wait_each(&daemon, "the subnet's route", |backend| {
        prefixes.contains(&backend["route"]["prefix"]) && backend["state"] == "down"
    })
}

#[test]
fn a_backend_is_checked_anew_through_its_new_next_hop() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    let web = addresses(&[&station], 80);
    let daemon = start_slow(&lab, "", &web)?;
    wait_up_behind(&lab, &daemon, &[3])?;
    station.stop(web[0])?;
    station.move_to(2)?;
    daemon.wait_status("a check through hv2", |status| {
        let moved = |it: &evpulse_lab::BackendStatus| it.vteps == [lab.host(2).vtep()];
        let (closed, open) = (status.backend(web[0])?, status.backend(web[1])?);
        Ok(moved(closed) && !closed.selected && moved(open) && open.selected)
    })?;
    Ok(())
}

#[test]
fn direct_mode_names_the_vtep_of_an_ecmp_route_that_black_holes() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[2, 3])?;
    let web = both_families(&behind);
    let daemon = start(&lab, 1, SEND_MODES[1], &web)?;
    let reason_through = |backend: &Value, host| {
        let mut paths = backend["paths"].as_array().into_iter().flatten();
        let path = paths.find(|path| path["vtep"] == json!(lab.host(host).vtep()));
        path.map(|path| path["reason"].clone())
    };
    for (is_black_hole, reason) in [(true, "timeout"), (false, "ok")] {
        behind.black_hole(3, is_black_hole)?;
        wait_each(&daemon, &format!("{reason} through hv3"), |backend| {
            [2, 3].map(|host| reason_through(backend, host))
                == [json!("ok"), json!(reason)].map(Some)
        })?;
    }
    daemon.ensure_always_up(&web)?;
    ensure!(daemon.count("/replies/port")? == 0);
    Ok(())
}

#[test]
fn gaining_and_losing_one_next_hop_of_two_leaves_a_backend_up_behind_the_rest() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[2])?;
    let web = both_families(&behind);
    for send in SEND_MODES {
        let mut daemon = start(&lab, 1, send, &web)?;
        behind.announce(3)?;
        wait_up_behind(&lab, &daemon, &[2, 3])?;
        behind.withdraw(3)?;
        wait_up_behind(&lab, &daemon, &[2])?;
        // FRR 8.4 changes an IPv6 route by deleting it first.
        daemon.ensure_always_up(&web[..1])?;
        daemon.stop()?;
    }
    Ok(())
}
