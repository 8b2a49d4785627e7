//! Who gets into a fleet, under which name and with which source.

use std::fs;

use anyhow::Result;
use evpulse_lab::etcd::{Etcd, PASSWORD, observer_config};
use evpulse_lab::{Daemon, Family, Lab, VNI, config, pool_config};
use serde_json::json;

use crate::rig::{apply, fleet, wait_fleet, wait_said, wait_verdict};

#[test]
fn tls_and_a_password_let_a_host_in_and_each_fault_is_named() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start_secure(&lab)?;
    etcd.certify("other", None)?;
    let address = lab.add_backend(4, 14)?.address(Family::V4, 80);
    let good = observer_config(1) + &pool_config("web", "blue", &[address]) + &etcd.config();
    let daemon = lab.host(1).start_daemon(&good)?;
    wait_verdict(&daemon, address, "/votes", json!({"hv1": "up"}))?;

    // This voids the host's token, as time would.
    etcd.ctl(&["auth", "disable"])?;
    etcd.ctl(&["auth", "enable"])?;
    apply(&daemon, &pool_config("db", "blue", &[address]))?;

    for (config, cause) in [
        (
            good.replace("ca.pem", "other.pem"),
            "invalid peer certificate",
        ),
        (
            good.replace("ca.pem", "none.pem"),
            "cannot read the ca_file",
        ),
        (good.clone() + "prefix = '/other'", "permission denied"),
        (
            good.replace("etcd-client.", "etcd-other."),
            "etcd at https://",
        ),
    ] {
        daemon.write_config(&config)?;
        daemon.cli(&["reload"])?;
        wait_said(&daemon, &["fleet"], cause)?;
        assert_eq!(fleet(&daemon)?["member"], false);
        daemon.wait_backend(address, "up", "ok")?;
    }

    fs::write(etcd.file("password"), "wrong")?;
    daemon.reload(&good)?;
    wait_said(&daemon, &["fleet"], "invalid user ID or password")?;
    // The file is read at each attempt.
    fs::write(etcd.file("password"), PASSWORD)?;
    wait_verdict(&daemon, address, "/votes", json!({"hv1": "up"}))?;
    assert!(!daemon.log().contains(PASSWORD));
    Ok(())
}

#[test]
fn a_source_and_a_name_have_one_holder() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let address = lab.add_backend(4, 14)?.address(Family::V4, 80);
    let named = |name| {
        format!(
            "name = '{name}'\n{}{}",
            config("web", &[address]),
            etcd.config()
        )
    };
    let mut daemons = Vec::new();
    for (host, name) in [(1, "hv1"), (2, "hv2")] {
        daemons.push((host, Daemon::new(lab.host(host).netns(), &named(name))?));
    }
    daemons.iter_mut().try_for_each(|it| it.1.spawn(&[]))?;
    for (_, daemon) in &daemons {
        wait_verdict(daemon, address, "/state", json!("up"))?;
    }
    if daemons[0].1.status()?.tenant("blue")?.source != "advertised" {
        daemons.reverse();
    }
    let [(winner, holder), (loser, waiter)] = &mut daemons[..] else {
        unreachable!()
    };
    wait_said(
        waiter,
        &["status"],
        &format!("hv{winner} has claimed its MAC"),
    )?;
    assert_eq!(waiter.status()?.tenant("blue")?.source, "conflict");
    let links = lab.host(*loser).netns().ip("link show")?;
    assert!(!links.contains(&format!("evp{VNI}")), "{links}");

    let twin = format!("name = 'hv{loser}'\n{}", etcd.config());
    let twin = lab.host(3).start_daemon(&twin)?;
    wait_said(&twin, &["fleet"], "another host has the name")?;

    holder.stop()?;
    wait_verdict(
        waiter,
        address,
        "/votes",
        json!({format!("hv{loser}"): "up"}),
    )?;
    waiter.stop()?;
    wait_fleet(&twin, "/member", json!(true))
}
