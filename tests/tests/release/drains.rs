//! The drains that the release does not know, in a fleet and a state directory that it shares.

use anyhow::{Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{Family, Lab, VNI, WAIT_TIMEOUT, pool_config, wait_for};

use crate::{install_release, release_binary, reports};

#[test]
#[ignore = "needs the release: make matrix ARGS=mixed-fleet"]
fn a_drain_of_the_fleet_is_in_the_releases_verdict_and_names_the_host_that_it_may_miss()
-> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let backend = lab.add_backend(4, 11)?;
    let address = backend.address(Family::V4, 80);
    let config = |host| {
        let pool = pool_config("web", "blue", &[address]) + "frontends = ['203.0.113.1:80']\n";
        observer_config(host) + &etcd.config() + "[output.nftables]\n" + &pool
    };
    lab.host(1).add_svi(VNI)?;
    let mut new = lab.host(1).start_daemon(&config(1))?;
    let mut old = install_release(lab.host(2).netns(), &config(2))?;
    old.start(&[])?;
    let wait_selected = |is_selected: bool| {
        wait_for("the release's verdict", WAIT_TIMEOUT, || {
            let status = reports::get(&old, "/v1/status")?;
            let verdict = &status["pools"][0]["backends"][0]["fleet"];
            ensure!(verdict["votes"]["hv1"] == "up" && verdict["selected"] == is_selected);
            Ok(())
        })
    };
    wait_selected(true)?;
    let drain = new.cli(&["drain", &address.to_string(), "--fleet", "--wait"]);
    let said = format!("{:#}", drain.expect_err("hv2 cannot be asked"));
    for phrase in [
        "does not reach the local outputs of hv2",
        "count the connections on hv2",
    ] {
        assert!(said.contains(phrase), "{said}");
    }
    wait_selected(false)?;

    new.cli(&["drain", "--host"])?;
    new.stop()?;
    new.set_binary(release_binary()?);
    new.start(&[])?;
    new.wait_backend(address, "up", "ok").map(drop)
}
