//! The keepalived.conf of docs/migrating.md, and the config that takes its place.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use evpulse_lab::vips::{Keepalived, Mode, VipLab};
use evpulse_lab::{Family, WAIT_TIMEOUT, wait_for};
use evpulse_tests::Guide;

use crate::rig::{wait_vip, with_etcd};

#[test]
fn the_migration_guides_config_takes_a_vip_over_once_keepalived_has_stopped() -> Result<()> {
    let builder = VipLab::builder(Mode::Bridged).etcd(true);
    let mut lab = builder.backends(3).clients(8).build()?;
    // The page names such files only in its first part.
    let places = [("/etc/evpulse", &*lab.dir())];
    let mut guide = Guide::read("migrating.md", &places)?.split_off("keepalived")?;
    let (netns, file) = (lab.host(1).netns(), lab.dir().join("guide.conf"));
    fs::write(&file, guide.take("keepalived")?)?;
    // Not every kernel has IPVS, so only the file's VRRP is tested.
    let file = file.display();
    netns.run(&format!("keepalived --config-test --vrrp -f {file}"))?;

    let web = lab.frontend(Family::V4, 1, 80);
    let keepalived = Keepalived::start(&lab, 1, web)?;
    assert_eq!(lab.wait_holder(web)?, 1);
    lab.start(&with_etcd(&lab, &guide.take("toml")?)?)?;
    for &host in &lab.balancers {
        wait_vip(lab.daemon(host), web.ip(), &["conflict"])?;
    }
    assert_eq!(lab.wait_holder(web)?, 1);
    keepalived.remove()?;
    lab.wait_holder_and_standbys(web)?;

    wait_backends(&lab, &["b11", "b12"])?;
    let first = &lab.backends[0];
    first.stop(first.address(Family::V4, 80))?;
    wait_backends(&lab, &["b12", "b13"])?;
    guide.finish()
}

/// Waits until the clients have exactly these backends among them.
fn wait_backends(lab: &VipLab, names: &[&str]) -> Result<()> {
    let web = lab.frontend(Family::V4, 1, 80);
    wait_for(&format!("{names:?} to serve"), WAIT_TIMEOUT, || {
        let backends = lab.clients.iter().map(|it| Ok(lab.ask(it, web)?.backend));
        let backends = backends.collect::<Result<BTreeSet<_>>>()?;
        ensure!(backends.iter().eq(names), "{backends:?} do");
        Ok(())
    })
}
