//! Backends behind two leaves: EVPN multihoming and MLAG.

use anyhow::{Result, ensure};
use evpulse_lab::{Daemon, LEAVES, Lab, Redundancy, VNI, WAIT_TIMEOUT, wait_for, wait_until};
use serde_json::json;

use crate::rig::{NATIVE, addresses, stays_up, tenant, wait_up};

const SEND_MODES: [&str; 2] = ["port", "direct"];

fn wait_vteps(daemon: &Daemon, lab: &Lab, leaves: &[u8]) -> Result<()> {
    let vteps: Vec<_> = leaves.iter().map(|&leaf| lab.host(leaf).vtep()).collect();
    let what = format!("the paths to lead to {vteps:?}");
    daemon.wait_status(&what, |status| {
        Ok(status.backends().all(|backend| backend.vteps == vteps))
    })?;
    Ok(())
}

#[test]
fn a_multihomed_backend_is_checked_over_both_leaves_and_outlives_either_path() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let pair = lab.add_pair(Redundancy::Multihomed, 23)?;
    for send in SEND_MODES {
        let config = tenant(send, VNI, "", &addresses(pair.backend()));
        let mut daemon = lab.host(1).start_daemon(&config)?;
        wait_vteps(&daemon, &lab, &LEAVES)?;
        let start = wait_up(&daemon, NATIVE)?;
        for (leaf, other) in [(2, 3), (3, 2)] {
            let before = pair.received_through(leaf)?;
            wait_until("probes through the leaf", WAIT_TIMEOUT, || {
                Ok(pair.received_through(leaf)? > before + 10)
            })?;

            pair.withdraw(leaf)?;
            wait_vteps(&daemon, &lab, &[other])?;
            pair.black_hole(leaf)?;
            stays_up(&daemon, &start, NATIVE)?;

            pair.heal(leaf)?;
            pair.advertise(leaf)?;
            wait_vteps(&daemon, &lab, &LEAVES)?;
        }
        stays_up(&daemon, &start, NATIVE)?;

        LEAVES.iter().try_for_each(|&leaf| pair.withdraw(leaf))?;
        for address in addresses(pair.backend()) {
            daemon.wait_backend(address, "down", "no-route")?;
        }
        LEAVES.iter().try_for_each(|&leaf| pair.advertise(leaf))?;
        wait_up(&daemon, NATIVE)?;
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn direct_mode_names_the_leaf_that_black_holes() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let pair = lab.add_pair(Redundancy::Multihomed, 23)?;
    let [address, _] = addresses(pair.backend());
    let daemon = lab
        .host(1)
        .start_daemon(&tenant("direct", VNI, "", &[address]))?;
    let wait_paths = |second: [&str; 2]| {
        let expected = json!([
            { "vtep": lab.host(2).vtep(), "state": "up", "reason": "ok" },
            { "vtep": lab.host(3).vtep(), "state": second[0], "reason": second[1] },
        ]);
        wait_for(&format!("the paths {expected}"), WAIT_TIMEOUT, || {
            let paths = &daemon.status_json()?["pools"][0]["backends"][0]["paths"];
            ensure!(*paths == expected, "they are {paths}");
            Ok(())
        })
    };
    wait_paths(["up", "ok"])?;
    let start = wait_up(&daemon, NATIVE)?;

    pair.black_hole(3)?;
    wait_paths(["down", "timeout"])?;
    stays_up(&daemon, &start, NATIVE)?;
    pair.heal(3)?;
    wait_paths(["up", "ok"])?;

    LEAVES.iter().try_for_each(|&leaf| pair.black_hole(leaf))?;
    daemon.wait_backend(address, "down", "timeout").map(drop)
}

#[test]
fn replies_from_the_own_addresses_of_an_mlag_pair_count_only_with_any_vtep() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let pair = lab.add_pair(Redundancy::Anycast, 23)?;
    let backends = addresses(pair.backend());
    let strict = tenant("port", VNI, "", &backends);
    let daemon = lab.host(1).start_daemon(&strict)?;
    for address in backends {
        let backend = daemon.wait_backend(address, "down", "timeout")?;
        assert_eq!(backend.vteps, [pair.anycast_vtep()]);
    }
    let rejected = &daemon.status_json()?["rejected"];
    assert!(rejected["vtep"].as_u64() > Some(0), "{rejected}");

    for (generation, send) in (2..).zip(SEND_MODES) {
        daemon.reload(&tenant(send, VNI, "any_vtep = true", &backends))?;
        daemon.wait_status("the reload", |status| Ok(status.generation == generation))?;
        stays_up(&daemon, &wait_up(&daemon, NATIVE)?, NATIVE)?;
    }
    Ok(())
}
