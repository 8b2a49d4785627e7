//! A fleet on the release goes over to announced addresses, host by host.

use anyhow::{Context, Result, ensure};
use evpulse_lab::vips::{Mode, VipLab};
use evpulse_lab::{Daemon, VNI, WAIT_TIMEOUT, evpulse_binary, wait_for};
use serde_json::json;

use crate::release_binary;
use crate::reports::{self, items};

const CHECK: &str = "check.max_age = '20s'\n";

/// Waits until a host is a member, and counts both hosts' votes on the pool `old`.
fn wait_both_votes(daemon: &Daemon) -> Result<()> {
    wait_for("both hosts' votes", WAIT_TIMEOUT, || {
        let status = reports::get(daemon, "/v1/status?pool=old")?;
        let votes = &status["pools"][0]["backends"][0]["fleet"]["votes"];
        ensure!(*votes == json!({"hv1": "up", "hv2": "up"}), "{status:#}");
        Ok(())
    })
}

fn upgrade(lab: &mut VipLab, host: u8, config: &str) -> Result<()> {
    let daemon = lab.daemon_mut(host);
    daemon.stop()?;
    daemon.set_binary(evpulse_binary()?);
    daemon.write_config(config)?;
    daemon.start(&["--retain"])?;
    wait_both_votes(daemon)
}

#[test]
#[ignore = "needs the release: make matrix ARGS=mixed-fleet"]
fn the_release_is_undisturbed_by_announcing_hosts_and_then_becomes_one() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Bridged).etcd(true).build()?;
    let backends = lab.backend_addresses(80);
    let old = lab.pool("old", 1, 80, &backends) + CHECK;
    let before = lab.config(&old.replace("announce = true\n", ""));
    let after = before.clone() + &lab.pool("new", 2, 80, &backends) + CHECK;
    let [by_hand, announced] = [1, 2].map(|id| lab.frontends(id, 80));
    for host in [1, 2] {
        let daemon = lab.install(host, &before)?;
        daemon.set_binary(release_binary()?);
        daemon.start(&["--retain"])?;
    }
    for to in by_hand {
        let (vip, svi) = (to.ip(), lab.host(1).bridge(VNI));
        (lab.host(1).netns()).ip(&format!("address add {vip} dev {svi} preferred_lft 0"))?;
        lab.wait_served_by(to, &[1])?;
    }
    wait_both_votes(lab.daemon(1))?;

    let tally = lab.under_attempts(&by_hand, |lab| {
        upgrade(lab, 2, &after)?;
        for to in announced {
            assert_eq!(lab.wait_holder(to)?, 2);
        }
        let etcd = lab.etcd.as_ref().context("no etcd")?;
        let routes = json!({"version": 1, "tenants": {}}).to_string();
        etcd.ctl(&["put", "/evpulse/routes/hv9", &routes])?;
        let keys = etcd.ctl(&["get", "--prefix", "--keys-only", "/evpulse/"])?;
        ensure!(keys.contains(&announced[0].ip().to_string()), "{keys}");
        wait_both_votes(lab.daemon(1))
    })?;
    tally.ensure_none_lost()?;
    // It cannot read the pool that has `announce`, and finds no fault with any other key.
    wait_for("the release to warn of one pool", WAIT_TIMEOUT, || {
        let warnings = &lab.daemon(1).status_json()?["warnings"];
        let is_of_the_pool = warnings.to_string().contains("pools/new is ignored");
        ensure!(items(warnings).count() == 1 && is_of_the_pool, "{warnings}");
        Ok(())
    })?;

    let tally = lab.under_attempts(&[by_hand, announced].concat(), |lab| {
        upgrade(lab, 1, &after)?;
        for to in announced {
            assert_eq!(lab.wait_holder_and_standbys(to)?, 2);
        }
        lab.daemon(2).cli(&["drain", "--host"])?;
        (announced.iter()).try_for_each(|&to| lab.wait_served_by(to, &[1]))
    })?;
    println!("{tally}");
    tally.ensure_none_lost()
}
